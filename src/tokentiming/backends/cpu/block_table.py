"""Per-slot storage in blocks, so that a cache grows, shrinks and forks without being copied."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokentiming.arrays import Ints
from tokentiming.backends.cpu.execution.arena import allocate_aligned_zeros
from tokentiming.runtime.cache import BLOCK_LENGTH, get_block_range


class BlockTable(ABC):
    """One array for every BLOCK_LENGTH slots. Forks share a block until one of them writes it."""

    def __init__(self, block_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.addresses: Ints = np.zeros(0, np.int64)  # by block index, for kernels
        self._block_shape, self._dtype = block_shape, dtype
        self._blocks: dict[int, NDArray[Any]] = {}
        self._forks = WeakSet([self])  # all tables that may share blocks with this one

    def fork_table(self) -> Self:
        clone = copy.copy(self)
        clone.addresses, clone._blocks = self.addresses.copy(), dict(self._blocks)
        self._forks.add(clone)
        return clone

    def reserve_slots(self, start: int, stop: int) -> None:
        """Make the slots in [`start`, `stop`) writable."""
        indices = get_block_range(start, stop)
        if (missing_count := indices.stop - len(self.addresses)) > 0:
            self.addresses = np.pad(self.addresses, (0, missing_count))
        for index in indices:
            old_block = self._blocks.get(index)
            if old_block is None or self._is_shared(index):
                block = allocate_aligned_zeros(math.prod(self._block_shape), self._dtype)
                block = block.reshape(self._block_shape)
                if old_block is not None:
                    block[:] = old_block
                self._blocks[index], self.addresses[index] = block, block.ctypes.data

    def free_blocks(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._blocks.pop(index, None)

    def truncate_slots(self, slot_count: int) -> None:
        """Free the blocks after the first `slot_count` slots."""
        self.free_blocks(range(get_block_range(0, slot_count).stop, len(self.addresses)))

    @abstractmethod
    def move_slots(self, old_slots: list[int], first_new_slot: int) -> None:
        """Copy `old_slots` to consecutive reserved slots, of which none is after its source."""

    def _is_shared(self, index: int) -> bool:
        block = self._blocks[index]
        return sum(fork._blocks.get(index) is block for fork in self._forks) > 1


class RowTable(BlockTable):
    """A row of floats for each slot. It is indexed like an array, but a read returns a copy."""

    def __init__(self, width: int, dtype: DTypeLike = np.float32) -> None:
        super().__init__((BLOCK_LENGTH, width), dtype)
        self.row_count = 0

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, slots: slice | Sequence[int]) -> NDArray[np.float32]:
        slots = range(len(self))[slots] if isinstance(slots, slice) else slots
        rows = [self._blocks[slot // BLOCK_LENGTH][slot % BLOCK_LENGTH] for slot in slots]
        return np.array(rows, np.float32).reshape(-1, self._block_shape[1])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def write_rows(self, first_slot: int, rows: NDArray[np.float32]) -> None:
        for slot, row in enumerate(rows, first_slot):
            self._blocks[slot // BLOCK_LENGTH][slot % BLOCK_LENGTH] = row

    def move_slots(self, old_slots: list[int], first_new_slot: int) -> None:
        self.write_rows(first_new_slot, self[old_slots])
