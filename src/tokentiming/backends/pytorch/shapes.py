"""Model properties that all torch back ends read from a transformers config."""

from typing import Any

import torch

from tokentiming.checkpoints.families import rope

_DEFAULT_MAX_CONTEXT = 1 << 20  # for recurrent and ALiBi models, whose configs set no limit


def get_max_context(config: Any) -> int:
    text_config = config.get_text_config(decoder=True)
    limit = getattr(text_config, "max_position_embeddings", None) or getattr(
        text_config, "max_seq_len", None
    )
    if not limit or limit < 0:
        return _DEFAULT_MAX_CONTEXT
    return rope.compute_context_limit(limit, get_rope_settings_by_type(config).get("yarn", {}))


def get_rope_settings_by_type(config: Any) -> dict[str | None, Any]:
    """Map `rope_type` to its settings. A model has one set, or one per layer type."""
    layer_parameters = [
        getattr(layer, "rope_parameters", None) or {} for layer in _get_layer_configs(config)
    ]
    return {
        settings.get("rope_type"): settings
        for parameters in layer_parameters
        for settings in (parameters, *parameters.values())
        if isinstance(settings, dict)
    }


def get_longrope_threshold(config: Any) -> int | None:
    """Return the length above which LongRoPE (Phi-3) changes the encoding of every position."""
    longrope_settings = get_rope_settings_by_type(config).get("longrope")
    return int(longrope_settings["original_max_position_embeddings"]) if longrope_settings else None


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def estimate_cache_bytes_per_token(config: Any, itemsize: int) -> int:
    """Estimate the KV cache size, assuming that every layer uses full attention."""
    element_count = 0
    for layer in _get_layer_configs(config):
        if isinstance(head_count := getattr(layer, "num_attention_heads", None), int):
            head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // head_count
            element_count += (
                2 * (getattr(layer, "num_key_value_heads", None) or head_count) * head_dim
            )
    return element_count * itemsize


def has_per_layer_config(config: Any) -> bool:
    return bool(config.get_text_config(decoder=True).is_heterogeneous)


def _get_layer_configs(config: Any) -> list[Any]:
    """Per-layer settings, such as Gemma 4's `head_dim`, are readable only from these configs."""
    text_config = config.get_text_config(decoder=True)
    if has_per_layer_config(config):
        return list(text_config.per_layer_config)
    return [text_config] * getattr(text_config, "num_hidden_layers", 1)
