"""Converts GGUF metadata to transformers' model config and generation config."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tokentiming.checkpoints.gguf.architectures import ARCHITECTURES
from tokentiming.checkpoints.spec import NotFusedError

_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.rope_pattern": "no_rope_layers",
    "rope.dimension_count": "rotary_dim",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_IGNORED_KEYS = {
    # Tensor shapes determine these.
    "vocab_size",
    "attention.value_length",
    # llama.cpp applies this only for architectures that list it in `config_keys`.
    "attention.sliding_window",
    # These are read elsewhere, or have no effect.
    "rope.scaling.finetuned",
    "attention.causal",
    "pooling_type",
    "tensor_data_layout",
    # llama.cpp ignores these, and derives YaRN's attention scale from rope.scaling.factor.
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_ext_factor",
}
_IGNORED_IF_ZERO_KEYS = {"expert_count", "expert_used_count"}
_REQUIRED_KEYS = ("block_count", "context_length", "embedding_length", "attention.head_count")
_PER_LAYER_KEYS = ("intermediate_size", "num_key_value_heads")  # each may be a per-layer list

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "xtc_probability": "xtc_probability",
    "mirostat": "mirostat",
}


def build_model_config(metadata: Mapping[str, Any], architecture_name: str) -> dict[str, Any]:
    architecture = ARCHITECTURES[architecture_name]
    hyperparameters = _extract_hyperparameters(metadata, architecture_name)
    config_keys = {**_CONFIG_KEYS, **architecture.config_keys}
    config: dict[str, Any] = {
        "model_type": architecture.family,
        "num_key_value_heads": None,
        "head_dim": None,
        "tie_word_embeddings": True,
        "rope_interleaved": architecture.is_rope_interleaved,
        "rope_parameters": _build_rope_parameters(hyperparameters),
    } | {config_keys[key]: hyperparameters[key] for key in hyperparameters.keys() & config_keys}
    config["per_layer_config"] = per_layer_config = dict[int, dict[str, Any]]()
    for key in _PER_LAYER_KEYS:
        layer_values = config[key] if isinstance(config.get(key), list) else ()
        for layer_index, value in enumerate(layer_values):
            per_layer_config.setdefault(layer_index, {})[key] = value
    return {**config, **architecture.derive_config(config)}


def _build_rope_parameters(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, the default type is linear, and a missing or zero factor is 1."""
    rope = {"rope_theta": 1e4, "mscale": 1.0, "rope_type": "linear"}
    rope |= {_ROPE_KEYS[key]: hyperparameters[key] for key in hyperparameters.keys() & _ROPE_KEYS}
    is_unscaled = rope["rope_type"] in ("linear", "yarn") and not rope.get("factor")
    if is_unscaled or rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    return rope


def _extract_hyperparameters(metadata: Mapping[str, Any], architecture_name: str) -> dict[str, Any]:
    """Return the language model's keys, without the architecture prefix.

    An unknown key raises `NotFusedError`, since ignoring it could change the output.
    """
    architecture, prefix = ARCHITECTURES[architecture_name], f"{architecture_name}."
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise NotFusedError("weights under a Hadamard transform")
    hyperparameters = {
        key.removeprefix(prefix): _to_python_value(value)
        for key, value in metadata.items()
        if key.startswith(prefix) and not key.startswith(("vision.", "audio.", "mm."), len(prefix))
    }
    if legacy_factor := hyperparameters.pop("rope.scale_linear", None):
        hyperparameters.setdefault("rope.scaling.factor", legacy_factor)
    known_keys = {
        *_CONFIG_KEYS,
        *_ROPE_KEYS,
        *_IGNORED_KEYS,
        *architecture.config_keys,
        *architecture.ignored_keys,
    }
    for key, value in hyperparameters.items():
        if key not in known_keys and not (key in _IGNORED_IF_ZERO_KEYS and value == 0):
            raise NotFusedError(f"the setting {prefix + key[:80]!r}")
    epsilon_key = f"attention.layer_norm_{'' if architecture_name == 'gpt2' else 'rms_'}epsilon"
    intermediate_size_key = (
        "expert_feed_forward_length"
        if hyperparameters.get("expert_count")
        else "feed_forward_length"
    )
    for key in (*_REQUIRED_KEYS, intermediate_size_key, epsilon_key):
        if key not in hyperparameters:
            raise ValueError(f"it lacks {prefix}{key}")
    return hyperparameters


def build_generation_config(
    metadata: Mapping[str, Any], eos_token_ids: list[int]
) -> dict[str, Any]:
    raw_settings = {
        name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()
    }
    raw_settings["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    config = {
        name: _to_python_value(value) for name, value in raw_settings.items() if value is not None
    }
    # A negative value disables the setting.
    config |= {name: 0 for name in ("temperature", "top_k") if config.get(name, 0) < 0}
    if metadata.get("general.sampling.penalty_last_n") == 0:
        config.pop("repetition_penalty", None)
    return config | {"do_sample": bool(config.get("temperature")), "eos_token_id": eos_token_ids}


def _to_python_value(value: Any) -> Any:
    """Convert a float32 to its shortest round-trip decimal, and an array to a list."""
    if isinstance(value, float) and abs(value) < 1e38:
        return float(str(np.float32(value)))
    return value.tolist() if isinstance(value, np.ndarray) else value
