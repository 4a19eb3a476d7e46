"""What llama.cpp's converter writes for the newer architectures, beyond the common keys."""

import math
import re

import numpy as np
import torch

from tests.support import qwen4_gguf

_NAME_REPLACEMENTS = {
    r"\.(sinks|layer_scalar|gate_up_proj|down_proj)$": r".\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"dt_bias$": "dt_proj.bias",
}
_SCALE_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def build_metadata(config, architecture):
    config_dict, layer_types = config.to_dict(), getattr(config, "layer_types", None)
    metadata = {}
    if expert_count := config_dict.get("num_experts") or config_dict.get("num_local_experts"):
        metadata["expert_count"] = expert_count
        metadata["expert_used_count"] = (
            config_dict.get("top_k_experts") or config_dict["num_experts_per_tok"]
        )
        metadata["expert_feed_forward_length"] = (
            config_dict.get("moe_intermediate_size") or config_dict["intermediate_size"]
        )
        metadata["expert_shared_feed_forward_length"] = config_dict.get(
            "shared_expert_intermediate_size"
        )
    if architecture == "granite":
        keys = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
        keys |= {f"{part}_scale": f"{part}_multiplier" for part in ("embedding", "residual")}
        metadata |= {key: config_dict[name] for key, name in keys.items()}
    if architecture in ("llama", "smollm3", "mistral3", "granite"):
        metadata["vocab_size"] = config_dict["vocab_size"]
    has_delta_nets = architecture in ("qwen35", "qwen35moe", "qwen4exp")
    if has_delta_nets or architecture in ("llama", "smollm3", "mistral3", "granite", "phi3"):
        dim = (
            config_dict.get("head_dim")
            or config_dict["hidden_size"] // config_dict["num_attention_heads"]
        )
        metadata["rope.dimension_count"] = int(
            dim * config_dict["rope_parameters"].get("partial_rotary_factor", 1)
        )
    if architecture == "phi3":
        original_length = metadata["rope.scaling.original_context_length"] = config_dict[
            "original_max_position_embeddings"
        ]
        if "long_factor" in config_dict["rope_parameters"]:
            log_ratio = math.log(
                config_dict["max_position_embeddings"] / original_length
            ) / math.log(original_length)
            metadata["rope.scaling.attn_factor"] = math.sqrt(1 + log_ratio)
    if architecture in ("gemma3", "gemma4", "gpt-oss", "phi3"):
        metadata["attention.sliding_window"] = config_dict["sliding_window"] or 0
    if architecture.startswith("gemma"):
        pattern = [layer_type != "full_attention" for layer_type in layer_types]
        # The converter omits Gemma 3's pattern, and llama.cpp then assumes a period of 6.
        if architecture == "gemma4" or pattern != [
            index % 6 < 5 for index in range(len(layer_types))
        ]:
            metadata["attention.sliding_window_pattern"] = pattern
        metadata["rope.freq_base_swa"] = config_dict["rope_parameters"]["sliding_attention"][
            "rope_theta"
        ]
        metadata["final_logit_softcapping"] = config_dict["final_logit_softcapping"]
    if architecture == "gemma4":
        metadata |= _build_gemma4_metadata(config, config_dict)
    if has_delta_nets:
        metadata |= _build_delta_net_metadata(config_dict) | {
            "attention.recurrent_layers": ["linear" in layer_type for layer_type in layer_types],
            "full_attention_interval": 4,
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    return metadata


def _build_gemma4_metadata(config, config_dict):
    layers = list(config.per_layer_config)
    first_shared = config_dict["num_hidden_layers"] - config_dict["num_kv_shared_layers"]
    is_wide = [
        config_dict["use_double_wide_mlp"] and index >= first_shared for index in range(len(layers))
    ]
    return {
        "feed_forward_length": _collapse_values(
            [config_dict["intermediate_size"] * (1 + wide) for wide in is_wide]
        ),
        "attention.head_count_kv": _collapse_values(
            [layer.num_key_value_heads for layer in layers]
        ),
        "attention.key_length_swa": layers[0].head_dim,
        "attention.value_length_swa": layers[0].head_dim,
        "rope.dimension_count_swa": layers[0].head_dim,
        "rope.dimension_count": layers[-1].head_dim,
        "attention.shared_kv_layers": config_dict["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config_dict.get("hidden_size_per_layer_input", 0),
    }


def _collapse_values(layer_values):
    """A value that all layers share is stored as a scalar."""
    return layer_values if len(set(layer_values)) > 1 else layer_values[0]


def _build_delta_net_metadata(config_dict):
    return {
        "ssm.conv_kernel": config_dict["linear_conv_kernel_dim"],
        "ssm.state_size": config_dict["linear_key_head_dim"],
        "ssm.group_count": config_dict["linear_num_key_heads"],
        "ssm.time_step_rank": config_dict["linear_num_value_heads"],
        "ssm.inner_size": config_dict["linear_num_value_heads"]
        * config_dict["linear_value_head_dim"],
    }


def iter_rope_tensors(model, architecture):
    rope = getattr(model.config, "rope_parameters", None) or {}
    for length in ("long", "short") if "long_factor" in rope else ():
        yield f"rope_factors_{length}.weight", (np.float32(rope[f"{length}_factor"]), None)
    if architecture == "gemma4":
        is_rotated = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        yield "rope_freqs.weight", (np.float32(np.where(is_rotated, 1, 1e30)), None)


def iter_tensors(model, architecture, names):
    """Yield (GGUF name, tensor). Sliced or transposed tensors are views of the model's weights."""
    weights = dict(model.named_parameters())
    weights |= {
        name: buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")
    }
    for name, weight in weights.items():
        if qwen4_gguf.is_qwen4_tensor(name):
            yield from qwen4_gguf.iter_tensors(name, weight.data, model.config)
            continue
        for pattern, replacement in _NAME_REPLACEMENTS.items():
            name = re.sub(pattern, replacement, name)
        for converted_name, view in _convert_tensor(name, weight.data, model.config, architecture):
            layer, _, suffix = converted_name.removeprefix("model.layers.").partition(".")
            scale = suffix in _SCALE_NAMES and f"blk.{layer}.{_SCALE_NAMES[suffix]}"
            yield scale or names.get_name(converted_name, try_suffixes=(".weight", ".bias")), view


def _convert_tensor(name, weight, config, architecture):
    is_hybrid = architecture.startswith("qwen35")
    if architecture == "gpt-oss" and ".experts." in name and weight.dim() == 3:
        weight = weight.mT
    if ".experts.gate_up" in name and architecture != "gemma4":
        halves = (
            (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        )
        return zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
    if ".linear_attn." in name and not name.endswith("norm.weight"):
        weight = _tile_value_heads(
            name, -weight.exp() if name.endswith("A_log") else weight, config
        )
    elif name.endswith("norm.weight") and ".linear_attn." not in name:
        weight = weight + 1 if is_hybrid or architecture == "gemma3" else weight
    return [(name, weight.squeeze() if "conv1d" in name else weight)]


def _tile_value_heads(name, weight, config):
    """Reorder the value heads that share a key head from adjacent to interleaved."""
    key_head_count, value_head_count = config.linear_num_key_heads, config.linear_num_value_heads
    axis = int("out_proj" in name)
    first = 2 * key_head_count * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    order = (
        torch.arange(first, weight.shape[axis])
        .view(key_head_count, value_head_count // key_head_count, -1)
        .transpose(0, 1)
    )
    return weight.index_select(axis, torch.cat([torch.arange(first), order.flatten()]))
