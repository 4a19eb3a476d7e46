"""Builds the token-mixing sublayers: attention and the gated delta net."""

import math
from dataclasses import replace

import numpy as np

from tokentiming.checkpoints.families import rope
from tokentiming.checkpoints.families.layer_reader import LayerReader
from tokentiming.checkpoints.spec import (
    MAX_HEAD_DIM,
    Attention,
    DeltaNet,
    Indexer,
    Linear,
    Norm,
    NotFusedError,
)


def build_attention(
    layer: LayerReader, rotary_builder: rope.RotaryBuilder, source: Attention | None
) -> Attention:
    """Build the attention of `layer`. If `source` is set, reuse its keys and values."""
    config = layer.config
    family = layer.family
    head_count = layer.get_positive_int("num_attention_heads")
    kv_head_count = layer.get_positive_int("num_key_value_heads", head_count)
    head_dim = layer.get_positive_int("head_dim", layer.hidden_size // head_count)
    if head_count % kv_head_count or head_dim > MAX_HEAD_DIM:
        raise ValueError(f"{head_count} heads of {head_dim} cannot share {kv_head_count}")
    if source and (source.kv_head_count, source.head_dim) != (kv_head_count, head_dim):
        raise ValueError(f"the keys that layer {layer.index} shares have another shape")
    is_sliding = (
        family.is_sliding_layer(config, layer.index) and config.get("sliding_window") is not None
    )
    uses_rope = not layer.is_gpt2_like and family.is_rope_layer(config, layer.index)
    rotary = rotary_builder.get_rotary(config, head_dim, is_sliding) if uses_rope else None
    return Attention(
        input_projections=_load_qkv_projections(
            layer, head_count * head_dim, kv_head_count * head_dim, head_dim, shares_kv=bool(source)
        ),
        output_projection=layer.load_linear(
            "attn_output", layer.hidden_size, head_count * head_dim
        ),
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_dim=head_dim,
        scale=_compute_attention_scale(layer, head_dim),
        sliding_window=layer.get_positive_int("sliding_window") if is_sliding else None,
        rotary=rotary,
        head_norms=tuple(
            Norm(np.ones(head_dim, np.float32), layer.eps)
            if projection == "v"
            else layer.load_norm(f"attn_{projection}_norm", head_dim)
            for projection in family.head_norms[: 1 if source else None]
        ),
        sinks=layer.weights.load_floats("attn_sinks", head_count)
        if family.has_attention_sinks
        else None,
        is_gated=family.has_gated_attention,
        source=source,
        temperature=rope.get_attention_temperature(config),
        indexer=_build_indexer(layer, 2 * len(rotary.frequencies)) if rotary else None,
    )


def _build_indexer(layer: LayerReader, rotary_dim: int) -> Indexer | None:
    if layer.config["indexer_compress_ratio"] == 0:
        if layer.config["hc_count"]:  # as in llama.cpp, such a layer is dense
            layer.weights.ignore_modules("indexer")
        return None
    head_count, head_dim, block_size, budget = (
        layer.get_positive_int(f"indexer_{key}")
        for key in ("n_heads", "head_dim", "compress_ratio", "budget")
    )
    if not rotary_dim <= head_dim <= MAX_HEAD_DIM or budget % block_size:
        raise ValueError(
            f"an indexer has head_dim={head_dim} for rotary_dim={rotary_dim}, "
            f"and budget={budget} for block_size={block_size}"
        )
    sizes = {"indexer.q_proj": head_count * head_dim, "indexer.k_proj": head_dim}
    return Indexer(
        input_projections=tuple(layer.load_linears(sizes, "indexer.qk_proj")),
        query_norm=layer.load_norm("indexer.q_norm", head_dim),
        key_norm=layer.load_norm("indexer.k_norm", head_dim),
        head_count=head_count,
        head_dim=head_dim,
        block_size=block_size,
        top_k=budget // block_size,
    )


def _load_qkv_projections(
    layer: LayerReader, query_size: int, kv_size: int, head_dim: int, shares_kv: bool
) -> tuple[Linear, ...]:
    weights, is_gated = layer.weights, layer.family.has_gated_attention
    sizes = {"attn_q": query_size * (1 + is_gated), "attn_k": kv_size, "attn_v": kv_size}
    if shares_kv:
        # Some checkpoints store these unused tensors.
        weights.ignore_modules("attn_k", "attn_v", "attn_k_norm")
        if weights.has_tensor("attn_qkv"):
            return (layer.load_linears(sizes, "attn_qkv")[0],)
        return (layer.load_linear("attn_q", query_size),)
    if weights.has_tensor("attn_qkv") and not is_gated:
        return (layer.load_linear("attn_qkv", sum(sizes.values())),)
    if layer.config["attention_k_eq_v"] and not (layer.is_gguf and weights.has_tensor("attn_v")):
        query, key = layer.load_linear("attn_q", query_size), layer.load_linear("attn_k", kv_size)
        return query, key, key
    query, key, value = layer.load_linears(sizes, "attn_qkv")
    if not is_gated:
        return query, key, value
    head_slices = [query[start : start + head_dim] for start in range(0, 2 * query_size, head_dim)]
    # Each head's query is stored before its gate.
    return *head_slices[::2], key, value, *head_slices[1::2]


def _compute_attention_scale(layer: LayerReader, head_dim: int) -> float:
    config = layer.config
    if config["attention_multiplier"] is not None:
        return float(config["attention_multiplier"])
    scale = 1 / math.sqrt(head_dim) if config["scale_attn_weights"] else 1.0
    return scale / (layer.index + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def build_delta_net(layer: LayerReader) -> DeltaNet:
    weights, kernel_size = layer.weights, layer.get_positive_int("linear_conv_kernel_dim")
    key_head_count = layer.get_positive_int("linear_num_key_heads")
    key_dim = layer.get_positive_int("linear_key_head_dim")
    head_count = layer.get_positive_int("linear_num_value_heads")
    head_dim = layer.get_positive_int("linear_value_head_dim")
    if head_count % key_head_count or kernel_size < 2:
        raise ValueError(
            f"a delta net has {head_count} heads for {key_head_count} keys, and {kernel_size} taps"
        )
    if layer.activation != "silu":
        raise NotFusedError(f"a delta net with the activation {layer.activation!r}")
    channel_count = 2 * key_head_count * key_dim + head_count * head_dim
    qkv, gates = layer.load_linears(
        {"attn_qkv": channel_count, "attn_gate": head_count * head_dim}, "attn_qkv_gate"
    )
    beta_dt_projections = layer.load_linears(
        {"ssm_beta": head_count, "ssm_alpha": head_count}, "ssm_beta_alpha"
    )
    decay_parameters = weights.load_floats("ssm_a", head_count)
    return DeltaNet(
        input_projections=(
            qkv,
            *(replace(linear, is_quantizable=False) for linear in beta_dt_projections),
            gates,
        ),
        output_projection=layer.load_linear("ssm_out", layer.hidden_size, head_count * head_dim),
        convolution=layer.load_convolution("ssm_conv1d", channel_count, kernel_size),
        decay_rates=decay_parameters if layer.is_gguf else -np.exp(decay_parameters),
        dt_biases=weights.load_floats("ssm_dt", head_count, kind="bias"),
        norm=Norm(weights.load_floats("ssm_norm", head_dim), layer.eps),
        gate_activation="sigmoid" if layer.config.get("output_gate_type") == "sigmoid" else "silu",
        key_head_count=key_head_count,
        key_dim=key_dim,
        head_count=head_count,
        head_dim=head_dim,
        has_tiled_heads=layer.is_gguf,
    )
