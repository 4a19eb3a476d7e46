"""Converts GGUF tensors to transformers weights, inverting llama.cpp's converter."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
import transformers

from tokentiming.checkpoints.families.registry import FAMILIES
from tokentiming.checkpoints.families.weights import get_stored_tensor_name
from tokentiming.checkpoints.gguf.architectures import ARCHITECTURES
from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.tensors import Tensor

type LayerWeights = dict[str, torch.Tensor]  # keyed by name, such as "attn_q.weight"

_DEQUANTIZE_CHUNK_ELEMENTS = 4 << 20
_PER_HEAD_TENSORS = ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt")


def build_state_dict(checkpoint: GgufCheckpoint, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    names, weights = FAMILIES[config.model_type].names, {}
    prefix = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].base_model_prefix
    for layer, tensors in _group_tensors_by_layer(checkpoint).items():
        if layer is not None and layer >= config.num_hidden_layers:
            continue  # an MTP head
        dequantized = {key: _dequantize_tensor(tensor, dtype) for key, tensor in tensors.items()}
        key_prefix = f"{prefix}." if layer is None else f"{prefix}.{names['blk']}.{layer}."
        _restore_hf_layout(dequantized, config, is_layer=layer is not None)
        for key, weight in dequantized.items():
            if (name := get_stored_tensor_name(names, *key.rsplit(".", 1))) != key:
                weights[name if key == "output.weight" else key_prefix + name] = weight.to(dtype)
    return weights


def _group_tensors_by_layer(checkpoint: GgufCheckpoint) -> dict[int | None, dict[str, Tensor]]:
    canonical_names = {
        alias: base_name
        for base_name, alias in ARCHITECTURES[checkpoint.architecture].tensor_names.items()
    }
    layers = defaultdict[int | None, dict[str, Tensor]](dict)
    for name, tensor in checkpoint.file.tensors.items():
        if match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+)?", name):
            layer, base_name, suffix = match.groups("")
            layers[int(layer) if layer else None][
                canonical_names.get(base_name, base_name) + suffix
            ] = tensor
    return layers


def _dequantize_tensor(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert to `dtype`. Vectors stay in float32, since some are transformed afterwards."""
    if len(tensor.shape) == 1:
        return torch.from_numpy(tensor.to_float32())
    chunk_row_count = max(_DEQUANTIZE_CHUNK_ELEMENTS // math.prod(tensor.shape[1:]), 1)
    chunks = (
        tensor[start : start + chunk_row_count]
        for start in range(0, tensor.shape[0], chunk_row_count)
    )
    return torch.cat([torch.from_numpy(chunk.to_float32()).to(dtype) for chunk in chunks])


def _restore_hf_layout(weights: LayerWeights, config: Any, is_layer: bool) -> None:
    family = FAMILIES[config.model_type]
    # In Qwen3.5's names, attn_qkv is the delta net's projection, and attention has three.
    if "attn_output.weight" in weights and (
        "attn_qkv" not in family.names or family.has_gated_attention
    ):
        _split_qkv(
            weights, weights["attn_output.weight"].shape[1] * (1 + family.has_gated_attention)
        )
    for key, weight in weights.items():
        if key.startswith(("attn_q.", "attn_k.")) and config.rope_interleaved:
            pairs = weight.view(-1, config.head_dim // 2, 2, *weight.shape[1:])
            weights[key] = pairs.transpose(1, 2).flatten(0, 2)
        elif (
            key.endswith("norm.weight")
            and family.has_zero_centered_norms
            and key != "ssm_norm.weight"
        ):
            weights[key] = weight - 1
        elif is_layer and family.has_conv1d_weights:
            weights[key] = weight.t().contiguous()
    if "ffn_gate.weight" in weights and "ffn_gate" not in family.names:
        weights["ffn_up.weight"] = torch.cat(
            [weights.pop("ffn_gate.weight"), weights["ffn_up.weight"]]
        )
    if "ffn_gate_inp.weight" in weights:
        _restore_expert_layout(weights, family.has_interleaved_experts)
    if "ssm_out.weight" in weights:
        _restore_delta_net_layout(weights, config)


def _split_qkv(weights: LayerWeights, query_size: int) -> None:
    """Undo the converter's --fuse-qkv."""
    for suffix in ("weight", "bias"):
        if (fused := weights.pop(f"attn_qkv.{suffix}", None)) is not None:
            projections = fused[:query_size], *fused[query_size:].chunk(2)
            for letter, projection in zip("qkv", projections, strict=True):
                weights[f"attn_{letter}.{suffix}"] = projection


def _restore_expert_layout(weights: LayerWeights, interleaved: bool) -> None:
    for suffix in ("weight", "bias"):
        if f"ffn_gate_exps.{suffix}" in weights:
            halves = [
                weights.pop(f"ffn_{projection}_exps.{suffix}") for projection in ("gate", "up")
            ]
            weights[f"ffn_gate_up_exps.{suffix}"] = torch.stack(halves, 1 + interleaved).flatten(
                1, 2
            )
    for key in ("ffn_gate_up_exps.weight", "ffn_down_exps.weight") if interleaved else ():
        weights[key] = weights[key].mT.contiguous()
    if (key := "ffn_gate_inp_shexp.weight") in weights:
        weights[key] = weights[key].view(1, -1)


def _restore_delta_net_layout(weights: LayerWeights, config: Any) -> None:
    """Reorder the value heads so that those sharing a key head are adjacent."""
    key_head_count, value_head_count = config.linear_num_key_heads, config.linear_num_value_heads
    qk_size = 2 * key_head_count * config.linear_key_head_dim
    value_size = value_head_count * config.linear_value_head_dim

    def regroup_heads(weight: torch.Tensor) -> torch.Tensor:
        by_head = weight.reshape(value_head_count // key_head_count, key_head_count, -1)
        return by_head.transpose(0, 1).reshape(weight.shape)

    if (fused := weights.pop("attn_qkv_gate.weight", None)) is not None:
        weights["attn_qkv.weight"], weights["attn_gate.weight"] = (
            fused[:-value_size],
            fused[-value_size:],
        )
    if (fused := weights.pop("ssm_beta_alpha.weight", None)) is not None:
        weights["ssm_beta.weight"], weights["ssm_alpha.weight"] = fused.chunk(2)
    for key, weight in weights.items():
        if key.partition(".")[0] in _PER_HEAD_TENSORS:
            weights[key] = regroup_heads(weight)
        elif key in ("attn_qkv.weight", "ssm_conv1d.weight"):
            weights[key] = torch.cat([weight[:qk_size], regroup_heads(weight[qk_size:])])
    weights["ssm_out.weight"] = regroup_heads(weights["ssm_out.weight"].T).T.contiguous()
    weights["ssm_conv1d.weight"] = weights["ssm_conv1d.weight"][:, None]
    weights["ssm_a.weight"] = (-weights["ssm_a.weight"]).log()
