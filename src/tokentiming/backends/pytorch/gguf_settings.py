"""Builds a transformers config for a GGUF file whose architecture the CPU back end supports."""

from typing import Any

import transformers

from tokentiming.checkpoints.families.family import FULL, LINEAR, SLIDING
from tokentiming.checkpoints.families.registry import FAMILIES
from tokentiming.checkpoints.gguf import config as gguf_config
from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.spec import Attention, DeltaNet, FeedForward, LayerInput, Spec

type Settings = dict[str, Any]


def build_transformers_config(checkpoint: GgufCheckpoint) -> Any:
    """Combine the GGUF metadata with the settings inferred from the tensors in the spec."""
    spec = checkpoint.load_spec()
    settings = gguf_config.build_model_config(checkpoint.file.metadata, checkpoint.architecture)
    del settings["per_layer_config"]
    settings |= _infer_tensor_settings(spec)
    settings["rope_parameters"] = _convert_rope_parameters(settings["rope_parameters"], checkpoint)
    settings |= _get_family_overrides(settings, spec)
    if spec.position_embedding:
        del settings["rope_parameters"]
    family_names = {
        canonical_name: synonym
        for synonym, canonical_name in FAMILIES[settings["model_type"]].config_aliases.items()
    }
    return transformers.AutoConfig.for_model(
        **{family_names.get(key, key): value for key, value in settings.items()}
    )


def _infer_tensor_settings(spec: Spec) -> Settings:
    attentions = spec.find_components(Attention)
    first_attention = attentions[0]
    windows = [layer.sliding_window for layer in attentions if layer.sliding_window]
    settings = {
        "vocab_size": spec.embedding.shape[0],
        "tie_word_embeddings": spec.lm_head is spec.embedding,
        "num_key_value_heads": first_attention.kv_head_count,
        "head_dim": first_attention.head_dim,
        "attention_bias": bool(first_attention.input_projections[0].bias),
        "no_rope_layers": [int(bool(layer.rotary)) for layer in attentions],
        "sliding_window": windows[0] if windows else None,
    } | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    for feed_forward in spec.find_components(FeedForward)[:1]:
        settings |= {
            "intermediate_size": feed_forward.input_projections[0].output_size,
            "mlp_bias": bool(feed_forward.output_projection.bias),
        }
    return settings


def _convert_rope_parameters(rope: Settings, checkpoint: GgufCheckpoint) -> Settings:
    if FULL in rope:
        return {
            layer_type: _convert_rope_parameters(settings, checkpoint)
            for layer_type, settings in rope.items()
        }
    explicit_settings = {key: value for key, value in rope.items() if value is not None}
    rope = {"rope_type": "default"} | explicit_settings
    if rope["rope_type"] != "yarn":
        rope.pop("mscale", None)
    for context_type in ("long", "short") if rope["rope_type"] == "longrope" else ():
        factors = checkpoint.file.tensors[f"rope_factors_{context_type}.weight"]
        rope[f"{context_type}_factor"] = factors.to_float32().tolist()
    return rope


def _get_family_overrides(settings: Settings, spec: Spec) -> Settings:
    attentions = spec.find_components(Attention)
    layer_types = [SLIDING if attention.sliding_window else FULL for attention in attentions]
    match settings["model_type"]:
        case "ministral3":
            required_defaults = {
                "llama_4_scaling_beta": 0,
                "original_max_position_embeddings": spec.max_context_length,
            }
            return {"rope_parameters": required_defaults | settings["rope_parameters"]}
        case "phi3":
            return {
                "rope_parameters": _add_partial_rotary_factor(settings),
                "original_max_position_embeddings": spec.long_rope_threshold
                or spec.max_context_length,
            }
        case "granitemoehybrid":
            return {
                "attention_multiplier": attentions[0].scale,
                "layer_types": [FULL] * len(attentions),
                "num_local_experts": 0,
                "mamba_n_heads": 1,  # there are no Mamba layers, but their sizes must be consistent
            }
        case "gemma3_text":
            return {"layer_types": layer_types}
        case "gemma4_text":
            return {"layer_types": layer_types} | _get_gemma4_overrides(settings, spec)
        case "gpt_oss":
            return {
                "layer_types": layer_types,
                "intermediate_size": settings["moe_intermediate_size"],
            }
        case "qwen3_5_text" | "qwen3_5_moe_text":
            mixers = [block.sublayer for block in spec.blocks if block.writes_cache]
            return {
                "rope_parameters": _add_partial_rotary_factor(settings),
                "layer_types": [
                    LINEAR if isinstance(mixer, DeltaNet) else FULL for mixer in mixers
                ],
            }
    return {}


def _add_partial_rotary_factor(settings: Settings) -> Settings:
    rotary_fraction = (settings.get("rotary_dim") or settings["head_dim"]) / settings["head_dim"]
    return {**settings["rope_parameters"], "partial_rotary_factor": rotary_fraction}


def _get_gemma4_overrides(settings: Settings, spec: Spec) -> Settings:
    attentions = spec.find_components(Attention)
    mlp_shapes = {
        feed_forward.output_projection.weight.shape
        for feed_forward in spec.find_components(FeedForward)
    }
    return {
        "per_layer_config": {
            layer: {"head_dim": attention.head_dim, "num_key_value_heads": attention.kv_head_count}
            for layer, attention in enumerate(attentions)
            if not attention.sliding_window
        },
        "attention_k_eq_v": any(
            len(set(layer.input_projections)) < len(layer.input_projections) for layer in attentions
        ),
        "use_double_wide_mlp": len(mlp_shapes) > 1,
        "enable_moe_block": bool(settings.get("num_experts")),
        "vocab_size_per_layer_input": settings["vocab_size"]
        if spec.find_components(LayerInput)
        else 0,
    }
