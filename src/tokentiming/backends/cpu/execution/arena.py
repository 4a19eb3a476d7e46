"""Memory for packed weights."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokentiming.backends.cpu.codegen.isa import CACHE_LINE_BYTES

_BLOCK_BYTES = 256 << 20  # untouched pages use no physical memory


def allocate_aligned_zeros(element_count: int, dtype: DTypeLike) -> NDArray[Any]:
    byte_count = element_count * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype)


class Arena:
    """A bump allocator over large blocks, for which NumPy requests huge pages."""

    def __init__(self) -> None:
        self._unallocated = np.zeros(0, np.uint8)

    def allocate_zeros(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        byte_count = math.prod(shape)
        if len(self._unallocated) < byte_count:
            self._unallocated = allocate_aligned_zeros(max(_BLOCK_BYTES, byte_count), np.uint8)
        allocation = self._unallocated[:byte_count]
        self._unallocated = self._unallocated[byte_count + -byte_count % CACHE_LINE_BYTES :]
        return allocation.reshape(shape)
