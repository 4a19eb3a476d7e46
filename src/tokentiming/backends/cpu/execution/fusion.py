"""Fuses consecutive operations into one stage, so that threads synchronize less often.

A fused stage splits a buffer into tiles, and runs all its `TileKernel`s on one tile before the next
tile. A matmul or attention starts a stage whose tiles are ranges of columns. A later operation
joins it if it needs only its own tile, and otherwise starts a stage whose tiles are whole rows.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tokentiming.arrays import Ints
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    TileKernel,
    get_task_range,
    run_tile_kernels,
)
from tokentiming.backends.cpu.execution.buffers import Buffers
from tokentiming.backends.cpu.execution.program import Argument, Program, Variable

_ROW_UNIT = 4  # rows whose quantized groups fill whole cache lines
_ALL_COLUMNS = 2**31 - 1

type Operand = tuple[Variable, int]  # a tile's column c is this buffer's column c + offset


@dataclass(frozen=True)
class ColumnAccess:
    """A kernel works on each range of `unit` columns independently, up to column `width`."""

    # It may omit an array that no kernel of the stage writes, or that no other one accesses.
    operands: Iterable[Operand]
    width: int
    unit: int


class FusedStage:
    """With `access`, tiles are columns, and `max_unit` is the widest unit that they may get."""

    def __init__(
        self,
        program: Program,
        access: ColumnAccess | None = None,
        shared_buffers: Iterable[Variable] = (),
        max_unit: int = 0,
    ) -> None:
        """`shared_buffers` are accessed across tiles."""
        self.calls = Variable(np.zeros((0, 2), np.int64))  # for `run_tile_kernels`
        self.tiling = np.array([access.width, access.unit] if access else [0, 0], np.int64)
        self._program, self._max_unit, self._is_row_stage = program, max_unit, not access
        self._local_operands = set(access.operands if access else ())
        self._buffers = {*shared_buffers, *(buffer for buffer, _ in self._local_operands)}

    def append_kernel(self, kernel: TileKernel, *arguments: Argument) -> None:
        call = self._program.bind_call(kernel, *arguments)
        self.calls.bind(np.vstack([self.calls.array, call]))

    def try_admit(self, access: ColumnAccess | None) -> bool:
        """Return whether a kernel may be appended, and if so, widen the tiles for it."""
        if self._is_row_stage or not access:
            return self._is_row_stage
        width, unit = self.tiling.tolist()
        unit, operands = math.lcm(unit, access.unit), set(access.operands)
        has_hazard = any(buffer in self._buffers for buffer, _ in operands - self._local_operands)
        if has_hazard or access.width > width or unit > self._max_unit:
            return False
        self.tiling[1] = unit
        self._local_operands |= operands
        self._buffers |= {buffer for buffer, _ in operands}
        return True


class StageBuilder:
    """Appends the operations on one set of rows to a program."""

    def __init__(self, program: Program, buffers: Buffers) -> None:
        self.program, self.buffers = program, buffers
        self._stage, self._stage_end = FusedStage(program), -1

    def add_kernel(
        self, kernel: TileKernel, *arguments: Argument, access: ColumnAccess | None = None
    ) -> None:
        """Append a kernel whose rows are independent. Without `access`, it needs whole rows."""
        if self._stage_end != len(self.program) or not self._stage.try_admit(access):
            stage = FusedStage(self.program)
            self.start_stage(stage, _split_rows, self.buffers.segments)
        self._stage.append_kernel(kernel, *arguments)

    def end_stage(self) -> None:
        """Make the next kernel wait for all tiles of the kernels so far."""
        self._stage_end = -1

    def start_column_stage(self, stage: FusedStage, task_count: int) -> None:
        arguments = self.buffers.segments, stage.tiling
        self.start_stage(stage, _split_columns, *arguments, task_count=task_count)

    def start_stage(
        self, stage: FusedStage, kernel: Kernel, *arguments: Argument, task_count: int = 0
    ) -> None:
        """`kernel` chooses the tiles, and gets `stage.calls` as its last argument."""
        self.program.add_kernel(kernel, *arguments, stage.calls, task_count=task_count)
        self._stage, self._stage_end = stage, len(self.program)


@Kernel
def _split_rows(task_index: int, task_count: int, segments: Ints, calls: Ints) -> None:
    row_count = segments[-1, 1]
    for unit in get_task_range(-(-row_count // _ROW_UNIT), task_index, task_count):
        rows = range(unit * _ROW_UNIT, min((unit + 1) * _ROW_UNIT, row_count))
        run_tile_kernels(calls, rows, range(_ALL_COLUMNS))


@Kernel
def _split_columns(
    task_index: int, task_count: int, segments: Ints, tiling: Ints, calls: Ints
) -> None:
    """An item is one unit of one segment. A tile is a task's items in one segment."""
    unit = tiling[1]
    unit_count = -(-tiling[0] // unit)
    items = get_task_range(segments[-1, 0] * unit_count, task_index, task_count)
    for segment in range(items.start // unit_count, -(-items.stop // unit_count)):
        start = max(items.start - segment * unit_count, 0)
        stop = min(items.stop - segment * unit_count, unit_count)
        rows = range(segments[segment, 1], segments[segment, 2])
        if len(rows):
            run_tile_kernels(calls, rows, range(start * unit, stop * unit))
