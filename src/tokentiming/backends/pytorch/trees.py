"""Tree attention on any device, with growable KV cache tensors for each request."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from tokentiming.arrays import Array
from tokentiming.backends.pytorch.devices import finalize_logits, get_input_device
from tokentiming.backends.pytorch.masked_attention import SDPA_BACKENDS, compute_masked_attention
from tokentiming.backends.pytorch.shapes import get_longrope_threshold
from tokentiming.backends.pytorch.tree_attention import (
    AttentionLayer,
    install_tree_attention,
    run_tree_forward,
)
from tokentiming.runtime.backend import (
    BackendCapabilities,
    SequenceInput,
    get_output_indices,
    split_by_sequence,
)
from tokentiming.runtime.cache import LongRopeCache, SlotLayout, compute_slot_capacity


class TensorCache(LongRopeCache):
    """For each layer, keys and values as [2, head, slot, dim]."""

    def __init__(self, short_context: int | None) -> None:
        super().__init__(short_context)
        self._layers: dict[int, Tensor] = {}

    def append_kv(self, layer: int, new_kv: Tensor) -> Tensor:
        """Store `new_kv` in the last slots, and return the keys and values of all slots."""
        first_new_slot = len(self) - new_kv.shape[2]
        cached_kv = self._layers.get(layer, new_kv[:, :, :0])
        if cached_kv.shape[2] < len(self):
            resized = new_kv.new_empty(
                2, new_kv.shape[1], compute_slot_capacity(len(self)), new_kv.shape[3]
            )
            resized[:, :, :first_new_slot] = cached_kv[:, :, :first_new_slot]
            cached_kv = self._layers[layer] = resized
        cached_kv[:, :, first_new_slot : len(self)] = new_kv
        return cached_kv[:, :, : len(self)]

    @torch.inference_mode()
    def _clone_tensors(self, slot_count: int) -> None:
        self._layers = {
            layer: cached_kv[:, :, :slot_count].clone() for layer, cached_kv in self._layers.items()
        }

    @torch.inference_mode()
    def _compact_slots(self, length: int, path: list[int]) -> int:
        for cached_kv in self._layers.values() if path else ():
            cached_kv[:, :, length : length + len(path)] = cached_kv[:, :, path]
        return length + len(path)


class _SequenceLayout:
    """The cache, layout and attention masks of one sequence in a forward pass."""

    def __init__(self, sequence: SequenceInput) -> None:
        self.cache = cast(TensorCache, sequence.cache)
        self.layout: SlotLayout = sequence.cache.extend(sequence.tokens, sequence.parents)
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}

    def get_mask(self, window: int | None, device: torch.device) -> Tensor:
        if (window, device) not in self._masks:
            layout = self.layout
            mask = np.pad(
                layout.attention_mask, ((0, 0), (layout.shared_length, 0)), constant_values=True
            )
            if window:
                positions = np.concatenate([np.arange(layout.shared_length), layout.positions])
                mask &= positions > layout.new_positions[:, None] - window
            self._masks[window, device] = torch.from_numpy(mask).to(device)
        return self._masks[window, device]


class _PerSequenceAttention:
    """The `Attention` of one forward pass, computed separately for each sequence."""

    def __init__(self, sequences: Sequence[SequenceInput]) -> None:
        self.sequence_layouts = [_SequenceLayout(sequence) for sequence in sequences]

    def compute_attention(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        token_counts, outputs = [entry.layout.token_count for entry in self.sequence_layouts], []
        new_kv = torch.split(torch.stack([key, value]).transpose(1, 2), token_counts, 2)
        sequences = zip(
            self.sequence_layouts, torch.split(query, token_counts), new_kv, strict=True
        )
        for entry, queries, sequence_kv in sequences:
            cached_kv = entry.cache.append_kv(layer.index, sequence_kv)
            mask = entry.get_mask(layer.window, key.device)
            outputs.append(compute_masked_attention(layer, queries, cached_kv, mask))
        return torch.cat(outputs).contiguous()


class _RowwiseRotary(nn.Module):
    """Selects LongRoPE factors per sequence; transformers uses the batch's largest position."""

    def __init__(self, rotary: nn.Module, short_context: int) -> None:
        super().__init__()
        self.rotary, self.short_context = rotary, short_context
        self.is_long_row = torch.zeros(0, dtype=torch.bool)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        short_cos_sin = self.rotary(x, position_ids.clamp(max=self.short_context - 1))
        long_cos_sin = self.rotary(
            x, nn.functional.pad(position_ids, (0, 1), value=self.short_context)
        )
        is_long = self.is_long_row.to(x.device)[:, None]
        return tuple(
            torch.where(is_long, a[:, :-1], b)
            for a, b in zip(long_cos_sin, short_cos_sin, strict=True)
        )


class TreeAttentionModel:
    """A back end for `tree_attention.FAMILIES` on any device. Construction mutates `model`."""

    def __init__(self, model: Any, capabilities: BackendCapabilities) -> None:
        self.capabilities = capabilities
        self._model = install_tree_attention(model)
        self._short_context = get_longrope_threshold(model.config)
        if self._short_context:
            model.model.rotary_emb = _RowwiseRotary(model.model.rotary_emb, self._short_context)

    def create_cache(self) -> TensorCache:
        return TensorCache(self._short_context)

    @torch.inference_mode()
    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Array]:
        attention, device = _PerSequenceAttention(sequences), get_input_device(self._model)
        sequence_layouts = attention.sequence_layouts
        positions = np.concatenate([entry.layout.new_positions for entry in sequence_layouts])
        if self._short_context:
            is_long_row = [
                entry.cache.is_long
                for entry in sequence_layouts
                for _ in range(entry.layout.token_count)
            ]
            self._model.model.rotary_emb.is_long_row = torch.tensor(is_long_row)
        tokens = torch.tensor(
            [token for sequence in sequences for token in sequence.tokens], device=device
        )
        # A NumPy array, because accelerate's hook would move a tensor to the first GPU.
        output_rows = get_output_indices(sequences)
        with sdpa_kernel(SDPA_BACKENDS):
            logits = run_tree_forward(
                self._model, tokens, torch.tensor(positions, device=device), attention, output_rows
            )
        output_logits = finalize_logits(logits) if logits.is_cuda else logits.float().cpu().numpy()
        return split_by_sequence(output_logits, sequences)
