"""Models with random weights, as files from llama.cpp's own converter and quantizer."""

import copy
import json
import subprocess
import sys
import tempfile
from itertools import batched
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.setup import SMOLLM2_135M
from tokentiming.backends.pytorch.loading import to_transformers_tokenizer
from tokentiming.engine.loader import Loader

QWEN4_NAME = "Qwen4-35B-A3B-4-layers"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_QWEN3_5 = {"linear_num_value_heads": 16, "num_attention_heads": 8, "num_key_value_heads": 2}
_GEMMA4 = {"num_key_value_heads": 1, "final_logit_softcapping": 30.0}
_DOUBLE_WIDE_MLP = {"use_double_wide_mlp": True}
_VOCABULARIES = {"gemma4_text": "gemma-4", "qwen3_5_moe_text": "qwen35"}  # of llama.cpp's tests
_QWEN4 = {"output_gate_type": "sigmoid", "partial_rotary_factor": 0.25, "ple_layer_ids": [2]}
_QWEN4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "split_ngram_parts": 1}

# The values in these checkpoints' configs that differ from transformers' defaults, as quoted by
# other projects.
FULL_SIZE_CONFIGS = {
    "Qwen3.5-2B": (
        "qwen3_5_text",
        _QWEN3_5
        | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
        | {"tie_word_embeddings": True},
    ),
    "gemma-4-E2B": (
        "gemma4_text",
        _GEMMA4
        | _DOUBLE_WIDE_MLP
        | {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
        | {"layer_types": ([_SLIDING] * 4 + [_FULL]) * 7, "num_kv_shared_layers": 20},
    ),
    "Qwen3-30B-A3B-16-layers": (
        "qwen3_moe",
        {"num_hidden_layers": 16, "head_dim": 128, "norm_topk_prob": True},
    ),
    # The sizes that are not published are transformers' defaults. The n-gram table has 1% of its
    # rows, and the vocabulary is cut too, so that the head does not outweigh the layers.
    QWEN4_NAME: (
        "qwen4_exp_text",
        _QWEN4
        | {
            "num_hidden_layers": 4,
            "vocab_size": 49152,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        }
        | {"ngram_vocab_size_base": 200_000, "max_position_embeddings": 262144},
    ),
}

_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_WINDOW = {"sliding_window": 24, "head_dim": 64}
_SMALL_GEMMA4 = _SMALL | _GEMMA4 | _WINDOW | {"vocab_size": 262144, "global_head_dim": 128}
_SMALL_GEMMA4 |= {"layer_types": [_SLIDING, _FULL] * 2, "num_key_value_heads": 2}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_KEYS_AS_VALUES |= {"hidden_size_per_layer_input": 0}
_SMALL_QWEN3_5 = _SMALL | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.5] * 24, "long_factor": [3.0 + index / 8 for index in range(24)]}
_LINEAR_ROPE = {_FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
_LINEAR_ROPE |= {_SLIDING: {"rope_type": "default", "rope_theta": 1e4}}
# llama.cpp rounds the bounds of YaRN's ramp even if a file disables that, as gpt-oss's does.
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_YARN |= {"truncate": True}
TINY_CONFIGS = {
    "gemma3": (
        "gemma3_text",
        _SMALL
        | _WINDOW
        | {"num_hidden_layers": 7, "query_pre_attn_scalar": 64, "rope_parameters": _LINEAR_ROPE},
    ),
    "phi3": ("phi3", _SMALL),
    "phi4-mini": (
        "phi3",
        _SMALL | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64},
    ),
    "granite": (
        "granite",
        _SMALL
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.4, "logits_scaling": 2.0},
    ),
    "qwen3_moe": ("qwen3_moe", _SMALL | _EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "gpt_oss": ("gpt_oss", _SMALL | _WINDOW | {"num_local_experts": 8, "rope_parameters": _YARN}),
    "qwen3_5": ("qwen3_5_text", _SMALL_QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _SMALL_QWEN3_5 | _EXPERTS | {"vocab_size": 151936}),
    "qwen4": (
        "qwen4_exp_text",
        _SMALL_QWEN3_5
        | _EXPERTS
        | _QWEN4
        | {"indexer_budget": 32, "indexer_n_heads": 16}
        | {"ngram_vocab_size_base": 1000, "ple_embed_dim": 256},
    ),
    "gemma4": ("gemma4_text", _SMALL_GEMMA4 | _KEYS_AS_VALUES),
    "gemma4-inputs": (
        "gemma4_text",
        _SMALL_GEMMA4 | _DOUBLE_WIDE_MLP | {"num_kv_shared_layers": 2},
    ),
    "gemma4-experts": (
        "gemma4_text",
        _SMALL_GEMMA4 | _KEYS_AS_VALUES | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    ),
}
# The 15 layers of Gemma 4 E2B that have a KV cache, and narrow weights for a fast prefill.
_CACHE_SHAPE_CONFIGS = {
    "gemma-4-E2B-cache": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
        | {"num_hidden_layers": 15, "layer_types": ([_SLIDING] * 4 + [_FULL]) * 3}
        | {"hidden_size_per_layer_input": 0},
    ),
}


def create_random_gguf(setup, name, quantization):
    """Return the GGUF file's path. The file is created once, and cached in `setup.output`."""
    file = setup.output / f"random-{name}-{quantization}.gguf"
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=setup.output) as directory:
            family, settings = (FULL_SIZE_CONFIGS | TINY_CONFIGS | _CACHE_SHAPE_CONFIGS)[name]
            _save_model(family, settings, Path(directory))
            _save_tokenizer(setup, family, Path(directory))
            bf16_file = Path(directory) / "whole.gguf"
            quantized_file = Path(directory) / "made.gguf"
            convert = [sys.executable, setup.llama_cpp / "convert_hf_to_gguf.py", directory]
            convert += ["--no-mtp"] if family.startswith(("qwen3_5", "qwen4")) else []
            _run_command(*convert, "--outtype", "bf16", "--outfile", bf16_file)
            _run_command(setup.find_program("quantize"), bf16_file, quantized_file, quantization)
            quantized_file.rename(file)
    return file


def dequantize_gguf(setup, file):
    float_file = setup.output / "dequantized.gguf"
    _run_command(setup.find_program("quantize"), "--allow-requantize", file, float_file, "F32")
    return float_file


def _save_model(family, settings, directory):
    """Save one shard at a time, since the model may be larger than memory."""
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **copy.deepcopy(settings), **ids)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(directory)
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    if family.startswith("qwen4"):
        shapes = _convert_qwen4_layout(model, shapes, directory)
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    torch.manual_seed(0)
    for shard_index, names in enumerate(batched(shapes, 12, strict=False)):
        shard = {name: _create_random_weight(config, name, shapes[name]) for name in names}
        save_file(shard, directory / f"model-{shard_index:05}.safetensors")


def _convert_qwen4_layout(model, shapes, directory):
    """Match the published checkpoints, and save the hash constants. Return the other shapes."""
    config_path, constants = directory / "config.json", {}
    config_path.write_text(config_path.read_text().replace("indexed_attention", _FULL))
    for name, module in model.named_modules():
        if name.endswith("ple_embedding"):
            constants |= {
                f"{name}.layer_multipliers": torch.randint(1 << 44, module.layer_multipliers.shape),
                f"{name}.ngram_heads_offsets": torch.tensor(module.head_offsets),
                f"{name}.ngram_heads_vocab_sizes": torch.tensor(module.head_vocab_sizes),
            }
    save_file(constants, directory / "model-constants.safetensors")
    return {
        name.replace("ngram_embedding.", "ngram_embedding.shard_0."): shape
        for name, shape in shapes.items()
        if name not in constants
    }


def _create_random_weight(config, name, shape):
    """Initialize a weight so that each matmul preserves the scale of its input."""
    weight, family = torch.empty(shape, dtype=torch.bfloat16), config.model_type
    if (
        "embed_tokens" in name
        and family in ("qwen3_moe", "qwen4_exp_text")
        and config.hidden_size > 256
    ):
        return weight.normal_(0, 4)  # otherwise all tokens soon route to the same experts
    if len(shape) > 1 and "bias" not in name:
        return weight.normal_(0, shape[-1] ** -0.5)
    if name.endswith("A_log"):
        return weight.uniform_(-4, 0)
    if name.endswith(("q_norm.weight", "k_norm.weight")) and family == "gemma4_text":
        return weight.normal_(0.35, 0.03)  # its attention scores have no other scaling
    is_offset = family.startswith(("qwen3_5", "qwen4", "gemma3")) and "attn.norm" not in name
    return weight.normal_(float("scal" in name or ("norm" in name and not is_offset)), 0.1)


def _save_tokenizer(setup, family, directory):
    """Save a tokenizer that the converter recognizes. The converter pads it to `vocab_size`."""
    if name := _VOCABULARIES.get(family):
        tokenizer = Loader().load_tokenizer(
            str(setup.llama_cpp / "models" / f"ggml-vocab-{name}.gguf")
        )
        return to_transformers_tokenizer(tokenizer).save_pretrained(directory)
    AutoTokenizer.from_pretrained(SMOLLM2_135M).save_pretrained(directory)
    config = directory / "tokenizer_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"})
    )


def _run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-2000:])
