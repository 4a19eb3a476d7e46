"""Extracts the language model's config from config.json, and checks that it can run fused."""

from collections.abc import Collection
from typing import Any

from tokentiming.checkpoints.families.family import Config
from tokentiming.checkpoints.families.registry import FAMILIES
from tokentiming.checkpoints.spec import NotFusedError

GENERATIVE_CLASS_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Default allowed values per setting; `Family.allowed_values` overrides them.
ALLOWED_VALUES: dict[str, Collection[Any] | None] = {
    "quant_method": [],
    "per_layer_config": [{}],
    "is_causal": [True],
    "add_cross_attention": [False],
    "is_encoder_decoder": [False],
    "do_layer_norm_before": [True],
    "_remove_final_layer_norm": [False],
    "layer_norm_elementwise_affine": [True],
}
# Multimodal model_type -> (text model's family, default of tie_word_embeddings).
_MULTIMODAL_FAMILIES = {
    "mistral3": ("mistral", True),
    **{name: (f"{name}_text", True) for name in ("gemma3", "gemma4", "gemma4_unified")},
    **{
        name: (f"{name}_text", False)
        for name in ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
    },
}


def extract_text_config(full_config: Config) -> Config:
    config = (
        _unwrap_multimodal_config(full_config)
        if full_config.get("model_type") in _MULTIMODAL_FAMILIES
        else full_config
    )
    if (family := FAMILIES.get(config.get("model_type", ""))) is None:
        raise NotFusedError(f"the family {config.get('model_type')!r}")
    for name in full_config.get("architectures") or []:
        if not name.endswith(GENERATIVE_CLASS_SUFFIXES):
            raise NotFusedError(f"the class {name}")
    for section in (full_config, config):
        quantization_config = section.get("quantization_config")
        section = {
            **section,
            "quant_method": quantization_config.get("quant_method", "")
            if quantization_config
            else None,
        }
        for key, values in {**ALLOWED_VALUES, **family.allowed_values}.items():
            if values is not None and section.get(key) not in (None, *values):
                raise NotFusedError(f"the setting {key}")
    if config.get("word_embed_proj_dim") not in (None, config.get("hidden_size")):
        raise NotFusedError("the setting word_embed_proj_dim")
    canonical_settings = {
        canonical_key: config[alias]
        for alias, canonical_key in family.config_aliases.items()
        if alias in config
    }
    return {**config, **canonical_settings, "rope_interleaved": False, "rotary_dim": None}


def _unwrap_multimodal_config(full_config: Config) -> Config:
    family, is_tied = _MULTIMODAL_FAMILIES[full_config["model_type"]]
    config = {"model_type": family, **full_config["text_config"]}
    is_tied = full_config.get("tie_word_embeddings", is_tied) or config.get(
        "tie_word_embeddings", False
    )
    return config | {"tie_word_embeddings": is_tied}
