"""Our token ids and logits compared with llama.cpp's, on the same files."""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from scipy.special import log_softmax
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.setup import SMOLLM2
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.engine.loader import Loader
from tokentiming.runtime.backend import SequenceInput

CONTEXT_LENGTH, CHUNK_COUNT = 256, 6  # llama-perplexity scores the second half of each chunk
# llama-perplexity clips logits at 16 below the maximum, so only tokens within this gap count.
MAX_LOGIT_GAP = 12
QUANTIZATIONS = ("Q2_K", "IQ3_S", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q8_0")


def compare_token_ids(setup):
    """Compare our token ids with llama.cpp's, on the texts of its test vocabularies."""
    for inputs in sorted((setup.llama_cpp / "models").glob("ggml-vocab-*.gguf.inp")):
        if "bert" not in inputs.name:
            tokenizer = Loader().load_tokenizer(str(inputs.with_suffix("")))
            separator = "\n__ggml_vocab_test__\n"
            texts = inputs.read_bytes().decode().removesuffix(separator).split(separator)
            expected = inputs.with_suffix(".out").read_text().splitlines()
            match_count = sum(
                tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
                for text, line in zip(texts, expected, strict=True)
            )
            print(f"{inputs.stem}: {match_count} of {len(texts)} texts have the same ids")


def compute_llama_logits(executable, text, file):
    with tempfile.NamedTemporaryFile() as dump:
        command = [
            executable,
            "-m",
            file,
            "-f",
            text,
            "-c",
            CONTEXT_LENGTH,
            "--chunks",
            CHUNK_COUNT,
        ]
        command += ["--kl-divergence-base", dump.name]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        _, vocab_size, _, *tokens = np.fromfile(
            dump.name, np.int32, 3 + CHUNK_COUNT * CONTEXT_LENGTH, offset=8
        )
        rows = np.fromfile(dump.name, np.uint16, offset=20 + 4 * len(tokens))
    rows = rows.reshape(-1, vocab_size + vocab_size % 2 + 4)
    scales = rows[:, :2].copy().view(np.float32)
    return np.reshape(tokens, (CHUNK_COUNT, CONTEXT_LENGTH)), rows[:, 4 : 4 + vocab_size] * scales


@torch.inference_mode()
def compute_reference_logits(name, file, chunks):
    config, tensors = AutoConfig.from_pretrained(name), read_gguf(Path(file)).tensors
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    names, weights = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), {}
    for key, _ in model.named_parameters():
        weight = torch.from_numpy(tensors[names.get_name(key, [".weight"])].to_float32())
        if "q_proj" in key or "k_proj" in key:  # the converter interleaves each head's halves
            pair_count = config.hidden_size // config.num_attention_heads // 2
            weight = weight.view(-1, pair_count, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        weights[key] = weight
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    logits = model(
        torch.tensor(chunks).long(), logits_to_keep=CONTEXT_LENGTH // 2, use_cache=False
    ).logits
    return logits[:, :-1].flatten(0, 1).numpy()


def compute_our_logits(file, chunks):
    backend = Loader().load_target(file).backend
    batches = (
        [SequenceInput.from_chain(backend.create_cache(), chunk.tolist(), CONTEXT_LENGTH // 2)]
        for chunk in chunks
    )
    return np.concatenate([backend.compute_logits(sequences)[0][:-1] for sequences in batches])


def compute_mean_kl_divergence(reference, logits):
    total = 0
    for expected, row in zip(reference, logits, strict=True):
        is_included = expected > expected.max() - MAX_LOGIT_GAP
        expected, row = (
            log_softmax(scores[is_included].astype(float)) for scores in (expected, row)
        )
        total += np.exp(expected) @ (expected - row)
    return total / len(reference)


def measure_kl_divergence(setup):
    """Measure each engine's KL divergence from a file's dequantized weights, run in float32."""
    executable, text = setup.find_program("perplexity"), setup.output / "articles.txt"
    text.write_text(setup.read_articles(), encoding="utf-8")
    for file in (setup.find_gguf(SMOLLM2, quantization) for quantization in QUANTIZATIONS):
        chunks, llama_result = compute_llama_logits(executable, text, file)
        reference = compute_reference_logits(SMOLLM2, file, chunks)
        our_divergence, llama_result = (
            compute_mean_kl_divergence(reference, logits)
            for logits in (compute_our_logits(file, chunks), llama_result)
        )
        print(
            f"{Path(file).name}: ours {our_divergence:.6f}, llama.cpp's {llama_result:.6f}",
            flush=True,
        )
