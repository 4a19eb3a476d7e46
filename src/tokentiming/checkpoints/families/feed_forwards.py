"""Builds the position-wise blocks: feed-forwards, experts and per-layer inputs."""

import math
from dataclasses import replace

import numpy as np

from tokentiming.checkpoints.families.layer_reader import LayerReader
from tokentiming.checkpoints.spec import (
    Block,
    ExpertLinears,
    Experts,
    FeedForward,
    LayerInput,
    Linear,
    Norm,
    Parallel,
)


def build_feed_forward_block(layer: LayerReader) -> Block:
    """Build the feed-forward block of `layer`, without its `post_norm`."""
    norm = layer.load_input_norm("ffn_norm", "hc_ffn")
    if not layer.config["num_experts"]:
        return Block(_build_dense_feed_forward(layer), norm)
    if not layer.family.has_parallel_dense_ffn:
        return Block(_build_experts(layer), norm)
    dense = Block(_build_dense_feed_forward(layer), norm, layer.load_norm("post_ffw_norm_1"))
    experts = Block(_build_gemma_experts(layer), None, layer.load_norm("post_ffw_norm_2"))
    return Block(Parallel((dense, experts)))


def _build_dense_feed_forward(
    layer: LayerReader, size_key: str = "intermediate_size", suffix: str = ""
) -> FeedForward:
    intermediate_size = layer.get_positive_int(size_key, 4 * layer.hidden_size)
    up_name = f"ffn_up{suffix}"
    if layer.is_gpt2_like:
        input_projections = [layer.load_linear(up_name, intermediate_size)]
    else:
        input_projections = layer.load_linears(
            {f"ffn_gate{suffix}": intermediate_size, up_name: intermediate_size}, fused_name=up_name
        )
    output_projection = layer.load_linear(f"ffn_down{suffix}", layer.hidden_size, intermediate_size)
    return FeedForward(tuple(input_projections), output_projection, layer.activation)


def _build_experts(layer: LayerReader) -> Experts:
    expert_count = layer.get_positive_int("num_experts")
    top_k = layer.get_positive_int("num_experts_per_tok")
    if top_k > expert_count:
        raise ValueError(f"a token cannot take {top_k} of {expert_count} experts")
    intermediate_size = layer.get_positive_int("moe_intermediate_size")
    is_interleaved = layer.family.has_interleaved_experts and not layer.is_gguf
    return Experts(
        router=replace(layer.load_linear("ffn_gate_inp", expert_count), is_quantizable=False),
        input_projections=_load_expert_input_projections(
            layer, expert_count, intermediate_size, is_interleaved
        ),
        output_projection=layer.weights.load_expert_linears(
            "ffn_down_exps", expert_count, layer.hidden_size, intermediate_size, is_interleaved
        ),
        activation=layer.activation,
        top_k=top_k,
        is_renormalized=bool(layer.config["norm_topk_prob"]),
        scales=np.ones(expert_count, np.float32),
        shared_expert=_build_shared_expert(layer)
        if layer.config["shared_expert_intermediate_size"]
        else None,
    )


def _load_expert_input_projections(
    layer: LayerReader, expert_count: int, intermediate_size: int, is_interleaved: bool
) -> tuple[ExpertLinears, ExpertLinears]:
    weights, hidden_size = layer.weights, layer.hidden_size
    if not weights.has_expert_linears("ffn_gate_up_exps"):
        gates = weights.load_expert_linears(
            "ffn_gate_exps", expert_count, intermediate_size, hidden_size
        )
        return gates, weights.load_expert_linears(
            "ffn_up_exps", expert_count, intermediate_size, hidden_size
        )
    gate_up_linears = weights.load_expert_linears(
        "ffn_gate_up_exps", expert_count, 2 * intermediate_size, hidden_size, is_interleaved
    )
    gate_rows, up_rows = (
        np.s_[::2, 1::2] if is_interleaved else np.s_[:intermediate_size, intermediate_size:]
    )
    return tuple(linear[gate_rows] for linear in gate_up_linears), tuple(
        linear[up_rows] for linear in gate_up_linears
    )


def _build_shared_expert(layer: LayerReader) -> tuple[FeedForward, Linear]:
    gate = layer.weights.load_tensor("ffn_gate_inp_shexp", 1, layer.hidden_size)
    dense = _build_dense_feed_forward(layer, "shared_expert_intermediate_size", "_shexp")
    return dense, Linear(gate, is_quantizable=False)


def _build_gemma_experts(layer: LayerReader) -> Experts:
    experts, weights = _build_experts(layer), layer.weights
    scale = weights.load_floats("ffn_gate_inp", layer.hidden_size, kind="scale") / math.sqrt(
        layer.hidden_size
    )
    return replace(
        experts,
        scales=weights.load_floats("ffn_down_exps", len(experts.output_projection), kind="scale"),
        norms=(Norm(scale, layer.eps), layer.load_norm("pre_ffw_norm_2")),
    )


class LayerInputBuilder:
    """Holds the tensors that all `LayerInput`s share. Constant factors are folded into the norm."""

    def __init__(self, model: LayerReader, vocab_size: int) -> None:
        self._input_size = model.get_positive_int("hidden_size_per_layer_input")
        column_count = self._input_size * model.get_positive_int("num_hidden_layers")
        self._table = model.weights.load_tensor("per_layer_token_embd", vocab_size, column_count)
        self._projection = model.load_linear("per_layer_model_proj", column_count)
        weight = model.load_norm("per_layer_proj_norm", self._input_size).weight
        self._norm = Norm(weight / math.sqrt(2), model.eps * model.hidden_size)

    def build_block(self, layer: LayerReader) -> Block:
        input_size, first_column = self._input_size, self._input_size * layer.index
        layer_input = LayerInput(
            table=self._table,
            first_column=first_column,
            scale=math.sqrt(input_size / 2),
            projection=self._projection[first_column : first_column + input_size],
            norm=self._norm,
            gate=layer.load_linear("inp_gate", input_size),
            output_projection=layer.load_linear("proj", layer.hidden_size, input_size),
            activation=layer.activation,
        )
        return Block(layer_input, post_norm=layer.load_norm("post_norm"))
