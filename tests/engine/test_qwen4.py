"""Qwen4's hyper-connections, sparse attention, n-gram embedding and MTP head."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.cpu.kernels.attention import CHUNK_LENGTH
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.backends.pytorch.packed import build_model_spec
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.checkpoints.mapped_file import MappedFile
from tokentiming.checkpoints.spec import HyperConnection, Indexer, NgramEmbedding, NgramTable
from tokentiming.engine import loader
from tokentiming.runtime.backend import SequenceInput

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 70))
LONG_CONTEXT = {"max_position_embeddings": 4 * CHUNK_LENGTH}


def load_backend(spec):
    return start_loading_backend("tiny", spec, None, quantize=False)()


def save_model(model, directory):
    model.save_pretrained(directory), train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(directory)
    return directory


def measure_max_error(model, backend, prompt_length=60):
    nodes = tiny.iter_random_tree_logits(backend, step_count=4, prompt_length=prompt_length)
    return max(
        np.abs(logits - tiny.compute_uncached_logits(model, token_ids)).max()
        for token_ids, logits in nodes
    )


@pytest.mark.parametrize("name", ["qwen4", "qwen4_moe", "qwen4_exp"])
def test_node_logits_match_transformers_far_past_indexer_budget(name):
    model = tiny.create_model(name, **LONG_CONTEXT)
    backend = load_backend(build_model_spec(model))
    assert measure_max_error(model, backend, prompt_length=2 * CHUNK_LENGTH - 5) < 1e-3


@pytest.mark.parametrize(
    ("kind", "field", "corrupt"),
    [
        (HyperConnection, "norms", lambda norms: norms[::-1]),
        (Indexer, "top_k", lambda top_k: top_k + 1),
        (Indexer, "block_size", lambda block_size: block_size - 1),
        (Indexer, "key_norm", lambda norm: replace(norm, weight=norm.weight[::-1].copy())),
        (NgramTable, "multipliers", lambda multipliers: multipliers[::-1]),
        (NgramEmbedding, "convolution", lambda filters: filters[::3].copy()),
        (NgramEmbedding, "query_norms", lambda norms: norms[::-1]),
    ],
)
def test_logit_comparison_detects_injected_fault(kind, field, corrupt):
    model = tiny.create_model("qwen4_moe")
    spec = build_model_spec(model)
    for component in spec.find_components(kind):
        vars(component)[field] = corrupt(vars(component)[field])
    assert measure_max_error(model, load_backend(spec)) > 0.01


def test_tied_block_scores_select_same_blocks_in_every_pass():
    model = tiny.create_model(
        "qwen4", indexer_n_heads=1, indexer_budget=24
    )  # half the scores are 0
    tiny.assert_rows_are_independent(load_backend(build_model_spec(model)))


def test_ngrams_restart_after_end_token():
    model, token_ids = tiny.create_model("qwen4_exp"), [0, 5, 6, 0, 7, 8, 9, 3, 0, 0, 4, 5, 6]
    backend = load_backend(build_model_spec(model))
    sequence = SequenceInput.from_chain(backend.create_cache(), token_ids, len(token_ids))
    expected = model(torch.tensor([token_ids]), use_cache=False).logits[0].detach()
    np.testing.assert_allclose(backend.compute_logits([sequence])[0], expected, atol=1e-3)


def test_ngram_table_is_not_loaded_and_its_rows_are_prefetched_together(tmp_path, monkeypatch):
    backends = [
        Engine(
            save_model(tiny.create_model("qwen4_moe", ngram_vocab_size_base=size), tmp_path / name)
        ).target.backend
        for name, size in (("small", 90), ("large", 90_000))
    ]
    assert len({backend.capabilities.weight_bytes for backend in backends}) == 1
    calls = []

    def record_calls(name):
        method = getattr(MappedFile, name)
        monkeypatch.setattr(MappedFile, name, lambda *args: calls.append(name) or method(*args))

    record_calls("prefetch_rows"), record_calls("read_rows")
    backends[1].compute_logits([SequenceInput.from_chain(backends[1].create_cache(), PROMPT, 1)])
    assert calls == ["prefetch_rows"] * 4 + ["read_rows"] * 4  # one for each shard


@pytest.mark.parametrize("name", ["qwen4", "qwen4_moe"])
@pytest.mark.parametrize("merges", [None, {}], ids=["merged", "unmerged"])
def test_gguf_file_matches_transformers(name, merges, tmp_path):
    model = tiny.create_model(name)
    path = write_gguf(tmp_path / "m.gguf", model, merges=merges)
    assert ("blk.0.hc_ffn_down_inject.weight" in read_gguf(path).tensors) == (merges is None)
    assert measure_max_error(model, Engine(path).target.backend) < 1e-3


def test_sharded_gguf_file_with_mixed_types_matches_its_dequantized_weights(tmp_path):
    sizes = {"hidden_size": 128, "hc_lowrank": 32, "moe_intermediate_size": 32}
    sizes |= {"shared_expert_intermediate_size": 32, "indexer_budget": 256}
    model = tiny.create_model("qwen4_moe", num_experts_per_tok=4, **sizes)
    types = ("Q8_0", "IQ4_NL", "BF16", "Q5_0", "Q4_0")
    write_gguf(tmp_path / "m.gguf", model, types, merges={}, split_max_tensors=60)
    path = tmp_path / "m-00001-of-00002.gguf"
    tensors = {name: tensor.to_float32() for name, tensor in read_gguf(path).tensors.items()}
    float_path = write_gguf(tmp_path / "float.gguf", model, merges={}, tensors=tensors)
    backend, reference = (Engine(file).target.backend for file in (path, float_path))
    nodes, expected_nodes = map(tiny.iter_random_tree_logits, (backend, reference))
    errors = [
        np.std(logits - expected) / expected.std()
        for (_, logits), (_, expected) in zip(nodes, expected_nodes, strict=True)
    ]
    assert np.median(errors) < 0.1
    tiny.assert_rows_are_independent(backend)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ple.head_offsets", np.array([0, 97, 198, 10**6]), "do not fit their table"),
        ("ple.head_vocab_sizes", np.array([97, 0, 103, 107]), "do not fit their table"),
        ("ple.layer_multipliers", np.array([3, 5]), "damaged"),
        ("ple.layers", [0, 2], "2 layers with an n-gram embedding"),
        ("attention.indexer.top_k", 7, "budget=7"),
        ("hyper_connection.count", 2, "shape"),
    ],
)
def test_inconsistent_gguf_metadata_is_refused(key, value, message, tmp_path):
    model, changes = tiny.create_model("qwen4_moe"), {f"qwen4exp.{key}": value}
    with pytest.raises(InputError, match=message):
        Engine(write_gguf(tmp_path / "m.gguf", model, changes=changes))


def test_gguf_file_runs_on_cpu_where_auto_finds_gpu(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loader, "should_use_cpu_backend", lambda device: False)
    path = write_gguf(tmp_path / "m.gguf", tiny.create_model("qwen4"))
    assert Engine(path).target.backend.capabilities.description.startswith("fused")
    assert "runs on the CPU" in caplog.text
    with pytest.raises(InputError, match="only on the CPU"):
        Engine(path, device="cpu")  # which this test reports as a GPU


def test_tokenizer_loads_from_compatibility_subdirectory(tmp_path):
    model, tokenizer = tiny.create_model("qwen4"), train_tokenizer(tiny.VOCAB_SIZE)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path / "tokenizer-compat")
    expected = tiny.generate_greedy(model, tokenizer.encode("The war ended in"), 9)
    assert Engine(tmp_path).generate("The war ended in", max_tokens=9).token_ids == expected


class MtpHead(torch.nn.Module):
    """transformers has no MTP head for Qwen4. This one has llama.cpp's arithmetic."""

    def __init__(self, model):
        super().__init__()
        size, self.stream_count = model.config.hidden_size, model.config.hc_count
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1])])
        self.hyper_connection_mixer = copy.deepcopy(model.model.hyper_connection_mixer)
        norm_type = type(self.hyper_connection_mixer.hc_norm)
        self.pre_fc_norm_embedding = norm_type(size)
        self.pre_fc_norm_hidden = norm_type(size * self.stream_count)
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(size, size, False) for _ in range(2))
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.2)

    @torch.no_grad()
    def run_layer(self, model, token_ids, streams):
        """Return the logits and the streams, by running the head as the only layer of `model`."""
        embeddings = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor(token_ids)))
        streams = self.pre_fc_norm_hidden(streams).unflatten(-1, (self.stream_count, -1))
        inputs = (self.fc_embedding(embeddings)[:, None] + self.fc_hidden(streams)).flatten(1)
        clone = copy.deepcopy(model)
        clone.model.layers = copy.deepcopy(self.layers)
        clone.model.hyper_connection_mixer = copy.deepcopy(self.hyper_connection_mixer)
        clone.model.layers[0].register_forward_pre_hook(lambda _, args: (inputs[None], *args[1:]))
        return compute_logits_and_streams(clone, token_ids)


@torch.no_grad()
def compute_logits_and_streams(model, token_ids):
    streams = []
    mixer = model.model.hyper_connection_mixer
    with mixer.register_forward_pre_hook(lambda _, args: streams.append(args[0][0])):
        return model(torch.tensor([token_ids]), use_cache=False).logits[0], streams[0]


def save_with_head(model, head, directory):
    path = save_model(model, directory) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {f"mtp.{name}": w for name, w in head.state_dict().items()}, path)
    return directory


def write_gguf_with_head(model, head, directory):
    clone = copy.deepcopy(model)
    clone.model.layers[1] = head.layers[0]
    clone.model.hyper_connection_mixer = head.hyper_connection_mixer
    tensors = {
        name.replace("blk.1.", "blk.4.").replace("output_hc", "blk.4.nextn.hc_head"): t.to_float32()
        for name, t in read_gguf(write_gguf(directory / "head.gguf", clone)).tensors.items()
        if name.startswith(("blk.1.", "output_hc"))
    }
    inputs = {
        "eh_proj": torch.cat([head.fc_embedding.weight, head.fc_hidden.weight], 1),
        "enorm": head.pre_fc_norm_embedding.weight + 1,
        "hnorm": head.pre_fc_norm_hidden.weight + 1,
    }
    tensors |= {f"blk.4.nextn.{name}.weight": w.detach().numpy() for name, w in inputs.items()}
    changes = {"block_count": 5, "nextn_predict_layers": 1}
    changes["attention.compress_ratios"] = [0, 4, 0, 4, 4]
    changes = {f"qwen4exp.{key}": value for key, value in changes.items()}
    return write_gguf(directory / "m.gguf", model, changes=changes, tensors=tensors)


@pytest.mark.parametrize("save", [save_with_head, write_gguf_with_head])
def test_mtp_head_matches_reference_and_does_not_change_output(save, tmp_path):
    model = tiny.create_model("qwen4_moe")
    head = MtpHead(model)
    engine = Engine(save(model, head, tmp_path))
    backend = engine.target.backend
    cache, mtp_head = backend.create_cache(), backend.capabilities.mtp_head
    backend.compute_logits([SequenceInput.from_chain(cache, PROMPT[:-1], 0)])
    sequence = SequenceInput.from_chain(mtp_head.create_cache(), PROMPT[1:], len(PROMPT) - 1)
    (logits,) = mtp_head.compute_logits(
        [replace(sequence, hidden_states=cache.get_hidden_states())]
    )
    target_streams = compute_logits_and_streams(model, PROMPT[:-1])[1]
    expected_logits, expected_streams = head.run_layer(model, PROMPT[1:], target_streams)
    np.testing.assert_allclose(logits, expected_logits, atol=2e-3)
    np.testing.assert_allclose(sequence.cache.get_hidden_states(), expected_streams, atol=2e-3)

    options = {"max_tokens": 30, "logprobs": 1, "end_token_ids": []}
    result = engine.generate(PROMPT, method="tree,nodes=4,depth=3", **options)
    assert result.logprobs == engine.generate(PROMPT, method="none", **options).logprobs
    assert result.stats.draft_passes > 20
