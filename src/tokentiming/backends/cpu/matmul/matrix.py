"""A packed weight matrix, and the kernels that multiply rows by it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import (
    TileKernel,
    compile_helper,
    create_stack_allocator,
    select_units,
)
from tokentiming.backends.cpu.execution.buffers import DYNAMIC_ROWS, Buffers
from tokentiming.backends.cpu.execution.fusion import ColumnAccess, FusedStage, StageBuilder
from tokentiming.backends.cpu.execution.program import Program, Variable
from tokentiming.backends.cpu.matmul.activation_quantization import (
    QUANTIZED_GROUP_WORDS,
    Quantization,
    quantize_activations,
)
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE
from tokentiming.backends.cpu.matmul.dot_products import create_dot_product
from tokentiming.backends.cpu.matmul.float_tile import create_float_tile
from tokentiming.backends.cpu.matmul.integer_tile import create_integer_tile
from tokentiming.backends.cpu.matmul.panels import (
    PanelLayout,
    Panels,
    get_float32_encoder,
    get_row_lookup_kernel,
)
from tokentiming.backends.cpu.matmul.transcoding import get_block_format
from tokentiming.checkpoints.tensors import BF16, TensorFormat
from tokentiming.runtime.threads import LOCK

_STACK_TASKS_PER_THREAD = 12  # several, since experts receive different row counts
_TASK_BYTES = 128 << 10  # a task's weights stay in the L2 cache across all rows of a prefill

type InputEncoding = Quantization | TensorFormat | None  # None is float32


@dataclass(frozen=True, eq=False)
class Matrix:
    """`x @ weight.T + bias`, or a stack of `stack_size` such layers. Panels are read in order."""

    format: TensorFormat
    panels: Panels
    bias: Floats
    input_count: int
    stack_size: int = 1

    @property
    def output_count(self) -> int:
        return len(self.bias) // self.stack_size

    def get_stack(self) -> tuple[Panels, Floats]:
        """Return the weights as [matrix, panel, step of a tile's loop, bytes], and the biases."""
        panel_count, depth = len(self.panels) // self.stack_size, self.panels.shape[1]
        if self.format.is_float:
            depth *= len(PanelLayout.from_format(self.format).fields)
        stack = self.panels.reshape(self.stack_size, panel_count, depth, -1)
        return stack, self.bias.reshape(self.stack_size, -1)

    def __call__(self, x: Floats) -> Floats:
        """Multiply `x` by this matrix, in a standalone program."""
        program, buffers, inputs, out = self._standalone_program
        result = np.empty((len(x), self.output_count), np.float32)
        with LOCK:
            buffers.resize(len(x))
            inputs.array[:, : self.input_count] = x
            out.bind(result)
            program.run()
            buffers.free_memory()
            out.bind(_EMPTY_ARRAY)
        return result

    def dequantize_rows(self, row_indices: Ints) -> Floats:
        stages = StageBuilder(Program(), Buffers())
        out = stages.buffers.get_float_buffer("rows", self.input_count)
        stages.add_kernel(get_row_lookup_kernel(self.format), self.panels, row_indices, out)
        stages.buffers.resize(len(row_indices))
        stages.program.run()
        return out.array[:, : self.input_count]

    @cached_property
    def _standalone_program(self) -> tuple[Program, Buffers, Variable, Variable]:
        program, buffers, out = Program(), Buffers(), Variable(_EMPTY_ARRAY)
        inputs = buffers.get_float_buffer("inputs", self.input_count)
        add_matmul(StageBuilder(program, buffers), inputs, [self], out)
        return program, buffers, inputs, out


_EMPTY_ARRAY = np.empty((0, 0), np.float32)


def add_matmul(
    stages: StageBuilder,
    x: Variable,
    matrices: Sequence[Matrix],
    out: Variable,
    accumulate: bool = False,
) -> None:
    """Append kernels that write the concatenated outputs to `out`, or add them if `accumulate`.

    For a stack, each entry of `buffers.segments` selects the matrix for its rows.
    """
    encodings = [_get_input_encoding(matrix.format) for matrix in matrices]
    inputs = {
        encoding: _add_encoder(stages, x, matrices[0].input_count, encoding)
        for encoding in dict.fromkeys(encodings)
    }
    *first_columns, width = itertools.accumulate((m.output_count for m in matrices), initial=0)
    tile_columns, operands = first_columns, [(out, 0)]
    if first_columns == [0, width / 2]:  # the same columns of both, as a gated activation needs
        tile_columns, width = [0, 0], width // 2
        operands.append((out, width))
    elif any(column % GROUP_SIZE for column in first_columns):  # panels straddle tiles
        operands = []
    thread_count = stages.program.thread_count
    stage = FusedStage(
        stages.program,
        ColumnAccess(operands, width, GROUP_SIZE),
        shared_buffers=[out, *inputs.values()],
        max_unit=max(width // thread_count, GROUP_SIZE),
    )
    for matrix, encoding, *columns in zip(
        matrices, encodings, tile_columns, first_columns, strict=True
    ):
        stage.append_kernel(
            _get_matmul_kernel(matrix.format), inputs[encoding], stages.buffers.segments,
            *matrix.get_stack(), out, *columns, accumulate,
        )  # fmt: skip
    tasks_per_thread = (
        _STACK_TASKS_PER_THREAD
        if matrices[0].stack_size > 1
        else sum(matrix.panels.nbytes for matrix in matrices) // (_TASK_BYTES * thread_count)
    )
    stages.start_column_stage(stage, thread_count * max(tasks_per_thread, 1))


def _get_input_encoding(format: TensorFormat) -> InputEncoding:
    if not format.is_float:
        return create_dot_product(get_block_format(format)).quantization
    return BF16 if PanelLayout.from_format(format).is_paired else None


def _add_encoder(
    stages: StageBuilder, x: Variable, width: int, encoding: InputEncoding
) -> Variable:
    """Return a buffer with the first `width` columns of `x` in `encoding`."""
    if encoding is None:
        return x
    name, group_count = f"{id(x)} as {encoding}", -(-width // GROUP_SIZE)
    if isinstance(encoding, Quantization):
        shape: tuple[int, ...] = group_count, DYNAMIC_ROWS, QUANTIZED_GROUP_WORDS
        out = stages.buffers.get_buffer(name, shape, np.int32)
        kernel, arguments = quantize_activations, tuple(encoding)
    else:
        shape = DYNAMIC_ROWS, (group_count + 1) * GROUP_SIZE
        out = stages.buffers.get_buffer(name, shape, np.uint16)
        kernel, arguments = _convert_to_bfloat16, ()
    access = ColumnAccess([(x, 0), (out, 0)], width, GROUP_SIZE)
    stages.add_kernel(kernel, x, out, *arguments, access=access)
    return out


_to_bfloat16 = get_float32_encoder(BF16)


@TileKernel
def _convert_to_bfloat16(rows: range, columns: range, x: Floats, out: NDArray[np.uint16]) -> None:
    for row in rows:
        floats, converted = x[row, columns.start :], out[row, columns.start : columns.stop]
        for k in range(len(converted)):
            converted[k] = _to_bfloat16(floats[k])


@compile_helper
def _write_outputs(
    sums: Floats,
    bias: Floats,
    out: Floats,
    start_row: int,
    end_row: int,
    first_column: int,
    accumulate: int,
) -> None:
    """`len(bias)` is the number of the panel's outputs that are not padding."""
    for row in range(start_row, end_row):
        totals, result = sums[row - start_row], out[row, first_column:]
        for j in range(len(bias)):
            result[j] = totals[j] + bias[j] + (result[j] if accumulate else np.float32(0))


@cache
def _get_matmul_kernel(format: TensorFormat) -> TileKernel:
    multiply_panels = (
        _create_float_multiplier(format) if format.is_float else _create_integer_multiplier(format)
    )
    panel_width = PanelLayout.from_format(format).panel_width

    def multiply_matrix(
        rows: range, columns: range, x: NDArray[Any], segments: Ints, stack: Panels, biases: Floats,
        out: Floats, tile_column: int, first_column: int, accumulate: int,
    ) -> None:  # fmt: skip
        """The first output has index `tile_column` in `columns`, and `first_column` in `out`."""
        segment = 0
        while segments[segment, 2] <= rows.start:
            segment += 1
        matrix = segments[segment, 0]
        panel_indices = select_units(columns, tile_column, panel_width, stack.shape[1])
        multiply_panels(
            x, rows, stack[matrix], panel_indices, biases[matrix], out, first_column, accumulate
        )

    return TileKernel(multiply_matrix, format)


def _create_float_multiplier(format: TensorFormat) -> Any:
    multiply_tile = create_float_tile(format, PanelLayout.from_format(format).is_paired)
    tile_rows, width = isa.TILE_ROWS, isa.PANEL_WIDTH
    allocate_sums = create_stack_allocator(np.float32, tile_rows, width)

    def multiply_panels(
        x: NDArray[Any], rows: range, panels: Panels, panel_indices: range, bias: Floats,
        out: Floats, first_column: int, accumulate: int,
    ) -> None:  # fmt: skip
        sums, tile_count = allocate_sums(), -(-len(rows) // tile_rows)
        panel_bytes, stride = panels.strides[0], panels.strides[1]
        for index in panel_indices:
            start = index * width
            for tile_index in range(tile_count):
                start_row = rows.start + len(rows) * tile_index // tile_count
                end_row = rows.start + len(rows) * (tile_index + 1) // tile_count
                # The tiles divide the prefetching of the next panel, to keep the memory bus busy.
                prefetch_offset = (
                    panel_bytes + panel_bytes * tile_index // tile_count
                    if tile_count > 1
                    else isa.PREFETCH_DISTANCE
                )
                multiply_tile(
                    x[start_row:end_row], panels[index], sums, prefetch_offset, stride // tile_count
                )
                _write_outputs(
                    sums,
                    bias[start : start + width],
                    out,
                    start_row,
                    end_row,
                    first_column + start,
                    accumulate,
                )

    return compile_helper(multiply_panels, format, inline="always")


def _create_integer_multiplier(format: TensorFormat) -> Any:
    multiply_tile = create_integer_tile(format)
    tile_rows = isa.INTEGER_TILE_ROWS
    width = isa.INTEGER_PANEL_WIDTH
    allocate_sums = create_stack_allocator(np.float32, tile_rows, width)

    def multiply_panels(
        x: NDArray[Any], rows: range, panels: Panels, panel_indices: range, bias: Floats,
        out: Floats, first_column: int, accumulate: int,
    ) -> None:  # fmt: skip
        sums = allocate_sums()
        for start_row in range(rows.start, rows.stop, tile_rows):
            end_row = min(start_row + tile_rows, rows.stop)
            for index in panel_indices:
                start = index * width
                multiply_tile(x[:, start_row:end_row], panels[index], sums)
                _write_outputs(
                    sums,
                    bias[start : start + width],
                    out,
                    start_row,
                    end_row,
                    first_column + start,
                    accumulate,
                )

    return compile_helper(multiply_panels, format, inline="always")
