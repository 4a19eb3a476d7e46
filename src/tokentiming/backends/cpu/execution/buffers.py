"""The intermediate arrays of a program's kernels, with one row for each token."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.backends.cpu.execution.arena import allocate_aligned_zeros
from tokentiming.backends.cpu.execution.program import Variable, describe_array
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE

DYNAMIC_ROWS = -1  # a placeholder for the row count in a shape


class Buffers:
    """Named buffers that persist between runs and are shared by all layers."""

    def __init__(self, max_segments: int = 1) -> None:
        # Each segment is the rows for one matrix of a stack: (matrix index, first row, end row).
        # The last entry is (segment count, row count). Only sorting rows makes several segments.
        self.segments = Variable(np.zeros((max_segments + 1, 3), np.int64))
        self.segments.array[-1, 0] = 1
        self._expert_buffers: dict[tuple[int, int], Buffers] = {}
        self._variables: dict[tuple[str, tuple[int, ...]], Variable] = {}
        self._memory: list[NDArray[Any]] = []
        # By row count: each variable's view of its memory, with that view's descriptor.
        self._views: dict[int, list[tuple[NDArray[Any], list[int]]]] = {}
        self._row_count = self._capacity = 0

    def get_float_buffer(self, name: str, width: int) -> Variable:
        """Return a float32 buffer whose rows are zero-padded to whole groups, plus one group.

        Without that group, rows a multiple of 4 KiB apart would evict each other from the L1 cache.
        """
        return self.get_buffer(
            f"{name} {width}",
            (DYNAMIC_ROWS, (-(-width // GROUP_SIZE) + 1) * GROUP_SIZE),
            np.float32,
        )

    def get_buffer(self, name: str, shape: tuple[int, ...], dtype: type[np.generic]) -> Variable:
        if (name, shape) not in self._variables:
            self._variables[name, shape] = Variable(np.empty(_resolve_shape(shape, 0), dtype))
        return self._variables[name, shape]

    def get_expert_buffers(self, experts_per_token: int, expert_count: int) -> "Buffers":
        """Return the buffers that have one row for each (token, selected expert) pair."""
        return self._expert_buffers.setdefault(
            (experts_per_token, expert_count), Buffers(expert_count)
        )

    def resize(self, row_count: int) -> None:
        if row_count == self._row_count:
            return
        self._row_count = -1  # stays invalid if the resize is interrupted
        if row_count not in self._views:
            views = [(view, describe_array(view)) for view in self._create_views(row_count)]
            self._views[row_count] = views
        for variable, view in zip(self._variables.values(), self._views[row_count], strict=True):
            variable.bind(*view)
        for (experts_per_token, _), expert_buffers in self._expert_buffers.items():
            expert_buffers.resize(row_count * experts_per_token)
        self._row_count = self.segments.array[0, 2] = self.segments.array[-1, 1] = row_count

    def free_memory(self) -> None:
        self._row_count = self._capacity = -1
        self._views.clear()
        self.resize(0)

    def _create_views(self, row_count: int) -> list[NDArray[Any]]:
        shapes = [_resolve_shape(shape, row_count) for _, shape in self._variables]
        if row_count > self._capacity:
            self._views.clear()
            self._memory = [
                allocate_aligned_zeros(math.prod(shape), variable.array.dtype)
                for variable, shape in zip(self._variables.values(), shapes, strict=True)
            ]
            self._capacity = row_count
        return [
            memory[: math.prod(shape)].reshape(shape)
            for memory, shape in zip(self._memory, shapes, strict=True)
        ]


def _resolve_shape(shape: tuple[int, ...], row_count: int) -> tuple[int, ...]:
    return tuple(row_count if size == DYNAMIC_ROWS else size for size in shape)
