"""Derives per-layer settings for the families whose configs do not list them explicitly."""

from typing import Any

from tokentiming.checkpoints.families.family import FULL, LINEAR, SLIDING, Config
from tokentiming.checkpoints.families.rope import get_rope_parameters
from tokentiming.checkpoints.spec import NotFusedError

_GEMMA4_ROPES: dict[str, Config] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_PER_LAYER_KEYS = {"head_dim", "rotary_dim", "num_key_value_heads", "intermediate_size"}


def _has_layer_type(layer_type: str, config: Config, layer_index: int, default: bool) -> bool:
    layer_types = config.get("layer_types")
    if layer_types and layer_types[layer_index] not in (FULL, layer_type):
        raise NotFusedError(f"a layer of the kind {layer_types[layer_index]!r}")
    return bool(layer_types[layer_index] == layer_type if layer_types else default)


def get_layer_overrides(config: Config, layer_index: int) -> Config:
    """Return the layer's entry in `per_layer_config`, whose keys are ints or JSON strings."""
    per_layer_config = {
        int(key): settings for key, settings in (config.get("per_layer_config") or {}).items()
    }
    overrides: Config = per_layer_config.get(layer_index, {})
    if unknown_keys := sorted(overrides.keys() - _PER_LAYER_KEYS):
        raise NotFusedError(f"the setting {unknown_keys[0]!r} for a single layer")
    return overrides


def is_mistral_sliding_layer(config: Config, layer_index: int) -> bool:
    return _has_layer_type(SLIDING, config, layer_index, True)


def is_qwen_sliding_layer(config: Config, layer_index: int) -> bool:
    is_sliding_by_default = layer_index >= config["max_window_layers"]
    return config["use_sliding_window"] and _has_layer_type(
        SLIDING, config, layer_index, is_sliding_by_default
    )


def derive_qwen3_moe_layer_config(config: Config, layer_index: int) -> Config:
    is_dense = layer_index in (config["mlp_only_layers"] or ())
    return (
        {"num_experts": 0} if is_dense or (layer_index + 1) % config["decoder_sparse_step"] else {}
    )


def is_qwen3_5_recurrent_layer(config: Config, layer_index: int) -> bool:
    interval = config.get("full_attention_interval", 4)
    return _has_layer_type(LINEAR, config, layer_index, bool((layer_index + 1) % interval))


def is_qwen4_recurrent_layer(config: Config, layer_index: int) -> bool:
    layer_types = config.get("layer_types")
    is_indexed = layer_types and layer_types[layer_index] == "indexed_attention"
    return not is_indexed and is_qwen3_5_recurrent_layer(config, layer_index)


def derive_qwen4_layer_config(config: Config, layer_index: int) -> Config:
    """GGUF lists each layer's block size. Its last entry also serves a missing MTP head."""
    ratios = config.get("compress_ratios")
    return {"indexer_compress_ratio": ratios[min(layer_index, len(ratios) - 1)]} if ratios else {}


def is_smollm3_rope_layer(config: Config, layer_index: int) -> bool:
    rope_flags = config.get("no_rope_layers")
    return bool(
        rope_flags[layer_index]
        if rope_flags
        else (layer_index + 1) % config["no_rope_layer_interval"]
    )


def is_smollm3_sliding_layer(config: Config, layer_index: int) -> bool:
    is_sliding_by_default = config["use_sliding_window"] and not is_smollm3_rope_layer(
        config, layer_index
    )
    return _has_layer_type(SLIDING, config, layer_index, is_sliding_by_default)


def derive_phi3_layer_config(config: Config, layer_index: int) -> Config:
    """Early Phi-3 configs name LongRoPE scaling "su" or "yarn"."""
    rope = get_rope_parameters(config)
    is_longrope = rope.get("rope_type", rope.get("type")) in ("su", "yarn")
    return _build_rope_overrides({**rope, "rope_type": "longrope"}) if is_longrope else {}


def reject_mamba_layer(config: Config, layer_index: int) -> Config:
    layer_types = config.get("layer_types")
    if layer_types and layer_types[layer_index] not in ("attention", FULL):
        raise NotFusedError("Mamba layers")
    return {}


def is_gpt_oss_sliding_layer(config: Config, layer_index: int) -> bool:
    return _has_layer_type(SLIDING, config, layer_index, layer_index % 2 == 0)


def derive_gpt_oss_layer_config(config: Config, layer_index: int) -> Config:
    rope = get_rope_parameters(config) or _GPT_OSS_ROPE
    derived = {"hidden_act": "clamped_swiglu", "moe_intermediate_size": config["intermediate_size"]}
    return derived | _build_rope_overrides(rope)


def is_gemma3_sliding_layer(config: Config, layer_index: int) -> bool:
    pattern = config.get("sliding_window_pattern", 6)
    return _has_layer_type(SLIDING, config, layer_index, bool((layer_index + 1) % pattern))


def derive_gemma3_layer_config(config: Config, layer_index: int) -> Config:
    if is_gemma3_sliding_layer(config, layer_index):
        layer_type, theta, scaling = SLIDING, config.get("rope_local_base_freq", 1e4), None
    else:
        layer_type, theta, scaling = FULL, config.get("rope_theta", 1e6), config.get("rope_scaling")
    rope = {"rope_theta": theta} | ((config.get("rope_parameters") or {}).get(layer_type) or {})
    scale = {"attention_multiplier": config["query_pre_attn_scalar"] ** -0.5}
    return scale | _build_rope_overrides(rope | (scaling or {}))


def is_gemma4_sliding_layer(config: Config, layer_index: int) -> bool:
    return layer_index < config["num_hidden_layers"] - 1 and is_gemma3_sliding_layer(
        config, layer_index
    )


def derive_gemma4_layer_config(config: Config, layer_index: int) -> Config:
    is_sliding = is_gemma4_sliding_layer(config, layer_index)
    rope = (config.get("rope_parameters") or _GEMMA4_ROPES)[SLIDING if is_sliding else FULL]
    derived = {"attention_multiplier": 1.0} | _build_rope_overrides(rope)
    if is_sliding:
        derived["attention_k_eq_v"] = False
    elif "per_layer_config" not in config:
        derived["head_dim"] = config.get("global_head_dim", 512)
        kv_head_count = config.get("num_global_key_value_heads")
        if config["attention_k_eq_v"] and kv_head_count:
            derived["num_key_value_heads"] = kv_head_count
    first_shared_kv_layer = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    if config["use_double_wide_mlp"] and layer_index >= first_shared_kv_layer:
        derived["intermediate_size"] = 2 * config["intermediate_size"]
    return derived if config.get("enable_moe_block") else derived | {"num_experts": 0}


def _build_rope_overrides(rope: Config) -> dict[str, Any]:
    return {"rope_parameters": rope, "rope_scaling": None}
