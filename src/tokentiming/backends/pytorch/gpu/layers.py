"""Replaces transformers' modules with fused ones that launch fewer kernels.

Each launch costs a few microseconds, which dominates a small draft model's step. A Llama layer
launches about thirty kernels in transformers, and ten here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv

from tokentiming.backends.pytorch.gpu import kernels
from tokentiming.backends.pytorch.gpu.attention import KvPoolAttention, Rotation
from tokentiming.backends.pytorch.modules import is_plain_linear, replace_modules
from tokentiming.backends.pytorch.tree_attention import AttentionLayer

_LLAMA_LAYERS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_SILU_BLOCK = 1024


def fuse_layers(model: nn.Module) -> None:
    replace_modules(model, _fuse_rms_norm)
    replace_modules(
        model, lambda module: _LlamaLayer(module) if _is_llama_layer(module) else module
    )


def stack_projections(model: nn.Module) -> None:
    """Make the weights of projections that share an input contiguous, so they need one matmul.

    Values are unchanged. Use this only on a model whose tensors are not shared with the caller.
    """
    for layer in filter(_is_llama_layer, model.modules()):
        for linears in _list_projection_groups(layer):
            stacked = torch.cat([linear.weight.detach() for linear in linears])
            weight_views = torch.split(stacked, [linear.out_features for linear in linears])
            for linear, weight_view in zip(linears, weight_views, strict=True):
                linear.weight.data = weight_view


def _fuse_rms_norm(module: Any) -> Any:
    """Use one kernel for an RMS norm; transformers' implementation launches eight."""
    has_norm_attributes = hasattr(module, "variance_epsilon") and hasattr(module, "weight")
    if not (type(module).__name__.endswith("RMSNorm") and has_norm_attributes):
        return module
    fused = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
    fused.weight = module.weight
    return fused


def _is_llama_layer(layer: Any) -> bool:
    layer_class = type(layer)
    if layer_class.__name__ not in _LLAMA_LAYERS or not layer_class.__module__.startswith(
        "transformers.models."
    ):
        return False
    inputs = [linear for linears in _list_projection_groups(layer) for linear in linears]
    outputs = layer.self_attn.o_proj, layer.mlp.down_proj
    return (
        all(map(is_plain_linear, (*inputs, *outputs)))
        and all(linear.bias is None for linear in outputs)
        and layer.mlp.config.hidden_act == "silu"
    )


def _list_projection_groups(layer: Any) -> list[Sequence[nn.Linear]]:
    return [
        (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
        (layer.mlp.gate_proj, layer.mlp.up_proj),
    ]


class _FusedProjections:
    """Linear layers that share an input. They run as one matmul if their weights are contiguous."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears, self._output_sizes = linears, [linear.out_features for linear in linears]
        self._weight = _get_concatenated_view([linear.weight.detach() for linear in linears])
        self._bias = (
            None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        )

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self._weight is None:
            return [linear(x) for linear in self._linears]
        return torch.split(nn.functional.linear(x, self._weight, self._bias), self._output_sizes, 1)


def _get_concatenated_view(weights: Sequence[Tensor]) -> Tensor | None:
    first, end_address = weights[0], weights[0].data_ptr()
    for weight in weights:
        is_adjacent = weight.data_ptr() == end_address and weight.is_contiguous()
        if (
            not is_adjacent
            or weight.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()
        ):
            return None
        end_address += weight.nbytes
    return first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride())


class _LlamaLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, attention = layer, layer.self_attn
        self._qkv, self._gate_up = map(_FusedProjections, _list_projection_groups(layer))
        config = attention.config
        window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", window)
        self._attention_layer = AttentionLayer(attention.layer_idx, attention.scaling, window)
        self._head_norms: tuple[Any, ...] = ()
        if hasattr(attention, "q_norm"):
            self._head_norms = attention.q_norm.weight, attention.k_norm.weight, config.rms_norm_eps

    def forward(
        self,
        hidden_states: Tensor,  # [1, row, hidden_size]
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention: KvPoolAttention,
        **_: Any,
    ) -> Tensor:
        layer, x = self.layer, hidden_states[0]
        cos, sin = (angles[0].contiguous() for angles in position_embeddings)
        query, key, value = (
            heads.view(len(x), -1, cos.shape[1]) for heads in self._qkv(layer.input_layernorm(x))
        )
        rotation = Rotation(cos, sin, *self._head_norms)
        attention_output = attention.compute_attention(
            self._attention_layer, query, key, value, rotation
        )
        x.addmm_(attention_output.flatten(1), layer.self_attn.o_proj.weight.T)
        gated = _apply_gated_silu(*self._gate_up(layer.post_attention_layernorm(x)))
        x.addmm_(gated, layer.mlp.down_proj.weight.T)
        return hidden_states


def _apply_gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    (row_count, width), output = gate.shape, gate.new_empty(gate.shape)
    kernels.apply_gated_silu[row_count, cdiv(width, _SILU_BLOCK)](
        gate, up, gate.stride(0), output, WIDTH=width, BLOCK=_SILU_BLOCK, **kernels.LAUNCH_OPTIONS
    )
    return output
