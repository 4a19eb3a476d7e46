"""One request's keys and values, stored in blocks of panels for the float tile."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.block_table import BlockTable, RowTable
from tokentiming.backends.cpu.codegen.isa import PANEL_WIDTH
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    compile_helper,
    get_task_range,
    view_array_at,
)
from tokentiming.backends.cpu.execution.arena import allocate_aligned_zeros
from tokentiming.backends.cpu.execution.program import run_kernel
from tokentiming.backends.cpu.matmul.float_tile import INT8
from tokentiming.checkpoints.spec import Attention, Indexer, Spec
from tokentiming.checkpoints.tensors import F16, F32, TensorFormat
from tokentiming.runtime.backend import BackendCapabilities
from tokentiming.runtime.cache import BLOCK_LENGTH, DRAFT_SLOT_COUNT, LongRopeCache
from tokentiming.runtime.recurrent_cache import RecurrentCache
from tokentiming.runtime.snapshot_cache import SlidingWindowCache

KEY_SCALES, VALUE_SCALES = 0, 1  # the rows of a head's scales


class HeadGroup(NamedTuple):
    """The KV heads of all layers that have these settings share one `BlockTable`."""

    head_dim: int
    is_sliding: bool

    @classmethod
    def from_layer(cls, layer: Attention) -> Self:
        return cls(layer.head_dim, bool((layer.source or layer).sliding_window))


@dataclass(frozen=True)
class CacheShape:
    head_counts: Mapping[HeadGroup, int]
    format: TensorFormat
    sliding_window: int  # the longest of any layer, or 0
    hidden_size: int  # 0 unless the final hidden states are stored
    rotary_switch: int | None
    indexers: list[Indexer]

    @classmethod
    def from_spec(cls, spec: Spec, format: TensorFormat) -> Self:
        layers, head_counts = spec.find_components(Attention), Counter[HeadGroup]()
        for layer in layers:
            head_counts[HeadGroup.from_layer(layer)] += 0 if layer.source else layer.kv_head_count
        window = max((layer.sliding_window or 0 for layer in layers), default=0)
        hidden_size = spec.residual_size if spec.mtp or spec.mtp_input else 0
        indexers = spec.find_components(Indexer)
        return cls(head_counts, format, window, hidden_size, spec.long_rope_threshold, indexers)

    def add_sizes(self, capabilities: BackendCapabilities) -> BackendCapabilities:
        """Return `capabilities` with the sizes of a `PanelCache` of this shape."""
        indexer_size = sum(indexer.head_dim for indexer in self.indexers)
        indexer_bytes = indexer_size * get_indexer_format(self.format).block_bytes
        bytes_by_sliding = {False: 4 * self.hidden_size + indexer_bytes, True: 0}
        for group, head_count in self.head_counts.items():
            head_bytes = _get_head_bytes(group.head_dim, self.format)
            bytes_by_sliding[group.is_sliding] += head_count * head_bytes // BLOCK_LENGTH
        return replace(
            capabilities,
            bytes_per_token=bytes_by_sliding[False],
            sliding_bytes_per_token=bytes_by_sliding[True],
            sliding_window=self.sliding_window,
        )


class KvTable(BlockTable):
    """A block has, for each head in turn, the arrays that `create_head_accessor` describes."""

    def __init__(self, head_count: int, head_dim: int, format: TensorFormat) -> None:
        super().__init__((head_count, _get_head_bytes(head_dim, format)), np.uint8)
        self._head_count, self._head_dim, self._format = head_count, head_dim, format

    def move_slots(self, old_slots: list[int], first_new_slot: int) -> None:
        heads = self.addresses.ctypes.data, self._head_count, self._head_dim
        kernel = _get_move_kernel(self._format)
        run_kernel(kernel, *heads, np.array(old_slots, np.int64), first_new_slot)


class PanelCache(SlidingWindowCache, LongRopeCache):
    """Every table follows the slots through growth, rollback and forks."""

    def __init__(self, shape: CacheShape) -> None:
        super().__init__(shape.rotary_switch)
        self.sliding_window = shape.sliding_window
        self.kv_tables = {
            group: KvTable(head_count, group.head_dim, shape.format)
            for group, head_count in shape.head_counts.items()
        }
        self.row_tables: dict[str | Indexer, RowTable] = {
            indexer: RowTable(indexer.head_dim, get_indexer_format(shape.format).dtype_name)
            for indexer in shape.indexers
        }
        if shape.hidden_size:
            self.row_tables["hidden"] = RowTable(shape.hidden_size)

    @property
    def _tables(self) -> list[BlockTable]:
        return [*self.kv_tables.values(), *self.row_tables.values()]

    def get_hidden_states(self) -> RowTable:
        table = self.row_tables["hidden"]
        table.row_count = len(self)
        return table

    def reserve_slots(self, start: int, stop: int) -> None:
        for table in self._tables:
            table.reserve_slots(start, stop)

    def _clone_tensors(self, slot_count: int) -> None:
        self.kv_tables = {group: table.fork_table() for group, table in self.kv_tables.items()}
        self.row_tables = {name: table.fork_table() for name, table in self.row_tables.items()}

    def _compact_slots(self, length: int, path: list[int]) -> int:
        if (restored_length := self.get_restorable_length(length)) < length:
            length, path = restored_length, []
        end = length + len(path)
        for table in self._tables:
            if path != list(range(length, end)):
                table.reserve_slots(length, end)
                table.move_slots(path, length)
            table.truncate_slots(end + DRAFT_SLOT_COUNT)
        return end

    def _evict_window_blocks(self, block_indices: set[int]) -> None:
        for group, table in self.kv_tables.items():
            if group.is_sliding:
                table.free_blocks(block_indices)


class StateAllocator:
    """Allocates float32 arrays for the delta nets of all layers."""

    def __init__(self, state_size: int, input_size: int) -> None:
        self._state_size, self._input_size = state_size, input_size
        self.initial_state = self.allocate_state()

    def allocate_state(self) -> Floats:
        return allocate_aligned_zeros(self._state_size, np.float32)

    def allocate_inputs(self) -> Floats:
        return np.empty(self._input_size, np.float32)


class HybridCache(RecurrentCache[Floats], PanelCache):
    def __init__(self, shape: CacheShape, allocator: StateAllocator) -> None:
        super().__init__(shape)
        self.init_state(allocator)


def get_indexer_format(cache_format: TensorFormat) -> TensorFormat:
    return F32 if cache_format == F32 else F16


def _get_head_bytes(head_dim: int, format: TensorFormat) -> int:
    return int(_get_head_offsets(head_dim, format.block_bytes, format == INT8)[-1])


@register_jitable  # type: ignore[untyped-decorator]
def _get_head_offsets(head_dim: int, item_bytes: int, has_scales: bool) -> tuple[int, int, int]:
    """Return the byte offsets of a head's values, its scales and its end, within one block."""
    values = BLOCK_LENGTH * head_dim * item_bytes
    scales = values + BLOCK_LENGTH * -(-head_dim // PANEL_WIDTH) * PANEL_WIDTH * item_bytes
    return values, scales, scales + has_scales * 2 * BLOCK_LENGTH * 4


@cache
def create_head_accessor(format: TensorFormat) -> Any:
    dtype, item_bytes, has_scales = format.element_dtype.type, format.block_bytes, format == INT8

    def get_head_kv(
        table_address: int, block: int, head: int, head_dim: int
    ) -> tuple[NDArray[Any], NDArray[Any], Floats]:
        """Return one head's arrays in one block. `table_address` points to `KvTable.addresses`.

        Keys are [slot // PANEL_WIDTH, head_dim, PANEL_WIDTH], and values are
        [head_dim // PANEL_WIDTH, slot, PANEL_WIDTH]. Scales are [2, slot], and only INT8 has them.
        """
        values_offset, scales_offset, size = _get_head_offsets(head_dim, item_bytes, has_scales)
        start = view_array_at(table_address, np.int64, (block + 1,))[block] + head * size
        key_shape = BLOCK_LENGTH // PANEL_WIDTH, head_dim, PANEL_WIDTH
        value_shape = -(-head_dim // PANEL_WIDTH), BLOCK_LENGTH, PANEL_WIDTH
        return (
            view_array_at(start, dtype, key_shape),
            view_array_at(start + values_offset, dtype, value_shape),
            view_array_at(start + scales_offset, np.float32, (2 * has_scales, BLOCK_LENGTH)),
        )

    return compile_helper(get_head_kv, format)


@cache
def _get_move_kernel(format: TensorFormat) -> Kernel:
    get_head_kv = create_head_accessor(format)

    def move_slots(
        task_index: int, task_count: int, table_address: int, head_count: int, head_dim: int,
        old_slots: Ints, first_new_slot: int,
    ) -> None:  # fmt: skip
        for head in get_task_range(head_count, task_index, task_count):
            for index in range(len(old_slots)):
                old_block, old = divmod(old_slots[index], BLOCK_LENGTH)
                new_block, new = divmod(first_new_slot + index, BLOCK_LENGTH)
                old_keys, old_values, old_scales = get_head_kv(
                    table_address, old_block, head, head_dim
                )
                keys, values, scales = get_head_kv(table_address, new_block, head, head_dim)
                source = old_keys[old // PANEL_WIDTH, :, old % PANEL_WIDTH]
                destination = keys[new // PANEL_WIDTH, :, new % PANEL_WIDTH]
                for d in range(head_dim):
                    destination[d] = source[d]
                for panel in range(len(values)):
                    for d in range(PANEL_WIDTH):
                        values[panel, new, d] = old_values[panel, old, d]
                for row in range(len(scales)):
                    scales[row, new] = old_scales[row, old]

    return Kernel(move_slots, format)
