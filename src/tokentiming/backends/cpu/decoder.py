"""The CPU back end: a `Spec` as one program, so that a forward pass is one call from Python."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import cast

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.kv_cache import CacheShape, HybridCache, PanelCache, StateAllocator
from tokentiming.backends.cpu.ops import CpuGraph, CpuOps, PackFunction
from tokentiming.checkpoints.spec import Spec
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.backend import (
    BackendCapabilities,
    SequenceInput,
    get_output_indices,
    split_by_sequence,
)
from tokentiming.runtime.cache import SlotLayout
from tokentiming.runtime.lowering import lower_spec
from tokentiming.runtime.ngram_embeddings import read_ngram_embeddings
from tokentiming.runtime.recurrent_cache import get_reserved_size
from tokentiming.runtime.threads import LOCK

_MAX_SHORT_PASS_TOKENS = 4  # as in a draft model's step


class CpuBackend:
    """A token's logits depend, bit for bit, only on that token and its ancestors."""

    def __init__(
        self,
        spec: Spec,
        pack_stack: PackFunction,
        cache_format: TensorFormat,
        capabilities: BackendCapabilities,
    ) -> None:
        """`capabilities` describes the weights; the cache sizes and MTP head are added here."""
        self.graph = graph = CpuGraph(pack_stack, cache_format)
        self.short_pass_threads = graph.program.thread_count
        all_tokens, output_tokens = CpuOps(graph), CpuOps(graph)
        self.buffers = lower_spec(spec, all_tokens, output_tokens)
        self._all_token_buffers = all_tokens.buffers
        self._output_token_buffers = output_tokens.buffers
        self._hidden_state_buffers = (
            self._all_token_buffers if spec.mtp else self._output_token_buffers
        )
        self._position_limit = (
            spec.position_embedding.shape[0] if spec.position_embedding else np.inf
        )
        self._cache_shape = CacheShape.from_spec(spec, cache_format)
        state_size, input_size = graph.delta_nets.state_size, graph.delta_nets.input_size
        self._state_allocator = StateAllocator(state_size, input_size) if state_size else None
        self.capabilities = replace(
            self._cache_shape.add_sizes(capabilities),
            bytes_per_request=4 * get_reserved_size(state_size, input_size),
            mtp_head=CpuBackend(spec.mtp, pack_stack, cache_format, capabilities)
            if spec.mtp
            else None,
        )

    def create_cache(self) -> PanelCache:
        return (
            HybridCache(self._cache_shape, self._state_allocator)
            if self._state_allocator
            else PanelCache(self._cache_shape)
        )

    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Floats]:
        graph, caches = self.graph, [cast(PanelCache, sequence.cache) for sequence in sequences]
        token_ids = [token for sequence in sequences for token in sequence.tokens]
        for cache, sequence in zip(caches, sequences, strict=True):
            cache.check_parents(sequence)
        layouts = [
            sequence.cache.extend(sequence.tokens, sequence.parents) for sequence in sequences
        ]
        positions = [position for layout in layouts for position in layout.new_positions.tolist()]
        _check_range("token_id", token_ids, self.capabilities.vocab_size)
        _check_range("position", positions, self._position_limit)
        for cache, layout in zip(caches, layouts, strict=True):
            cache.reserve_slots(len(cache) - layout.token_count, len(cache))
        output_indices = get_output_indices(sequences)
        logits = np.empty((len(output_indices), self.capabilities.vocab_size), np.float32)
        row_counts = {
            self._all_token_buffers: [len(sequence.tokens) for sequence in sequences],
            self._output_token_buffers: [sequence.output_count for sequence in sequences],
        }
        with LOCK, ExitStack() as stack:
            for buffers, counts in row_counts.items():
                buffers.resize(sum(counts))
            graph.token_ids.bind(np.array(token_ids, np.int64))
            graph.positions.bind(np.array(positions, np.int64))
            graph.output_indices.bind(output_indices)
            graph.logits.bind(logits)
            graph.attention.bind(caches, layouts, row_counts)
            if self._state_allocator:
                self._bind_state_updates(sequences, stack)
            self._write_host_inputs(sequences, layouts)
            graph.program.run(self._select_thread_count(len(token_ids), caches))
            if self._cache_shape.hidden_size:
                self._save_hidden_states(caches, row_counts[self._hidden_state_buffers])
        for cache, sequence in zip(caches, sequences, strict=True):
            cache.slide_window(sequence)
        return split_by_sequence(logits, sequences)

    def _select_thread_count(self, token_count: int, caches: Sequence[PanelCache]) -> int:
        """A pass is short if it has few tokens, and reads less from the caches than of weights."""
        sizes = self.capabilities
        cache_bytes = sum(
            length * sizes.bytes_per_token
            + min(length, sizes.sliding_window) * sizes.sliding_bytes_per_token
            for length in map(len, caches)
        )
        is_short = token_count <= _MAX_SHORT_PASS_TOKENS
        is_short &= cache_bytes < sizes.weight_bytes
        return self.short_pass_threads if is_short else self.graph.program.thread_count

    def _bind_state_updates(self, sequences: Sequence[SequenceInput], stack: ExitStack) -> None:
        updates, first_row = [], 0
        for sequence in sequences:
            cache = cast(HybridCache, sequence.cache)
            updates += stack.enter_context(cache.plan_updates(sequence, first_row))
            first_row += len(sequence.tokens)
        self.graph.delta_nets.bind(updates)

    def _write_host_inputs(
        self, sequences: Sequence[SequenceInput], layouts: Sequence[SlotLayout]
    ) -> None:
        for ngram_table, buffer in self.buffers.ngram_embeddings.items():
            caches = [sequence.cache for sequence in sequences]
            embeddings = read_ngram_embeddings(ngram_table, caches, layouts)
            buffer.array[:, : ngram_table.embedding_size] = embeddings
        if self.buffers.layer_embeddings:
            # The table is half of such a model, so it stays on disk.
            table, buffer = self.buffers.layer_embeddings
            buffer.array[:, : table.shape[1]] = table.read_rows(self.graph.token_ids.array)
        if inputs := self.buffers.input_hidden_states:
            hidden_states = np.concatenate([sequence.hidden_states for sequence in sequences])
            inputs.array[:, : self._cache_shape.hidden_size] = hidden_states

    def _save_hidden_states(self, caches: Sequence[PanelCache], row_counts: list[int]) -> None:
        hidden_states = self.buffers.hidden_states.array[:, : self._cache_shape.hidden_size]
        for cache, row_count, end in zip(caches, row_counts, accumulate(row_counts), strict=True):
            rows = hidden_states[end - row_count : end]
            cache.row_tables["hidden"].write_rows(len(cache) - row_count, rows)


def _check_range(name: str, values: list[int], limit: float) -> None:
    """Raise unless all `values` are in [0, `limit`), since kernels do not check indices."""
    for value in (min(values), max(values)):
        if not 0 <= value < limit:
            raise IndexError(f"{name}={value} is outside [0, {limit}).")
