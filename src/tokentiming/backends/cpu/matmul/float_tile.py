"""The innermost loop of a matmul with float weights, emitted as LLVM vector code.

Each output is one running sum over the depth, in order, in its own lane. So a row's result does
not depend on the other rows, on the tile's height or on the number of threads.
"""

from functools import cache
from typing import Any

from llvmlite import ir

from tokentiming.backends.cpu.codegen.isa import (
    CACHE_LINE_BYTES,
    FLOAT_LANES,
    PANEL_WIDTH,
    TILE_ROWS,
)
from tokentiming.backends.cpu.codegen.jit import define_intrinsic
from tokentiming.backends.cpu.codegen.vectors import (
    FLOAT,
    I8,
    I32,
    Address,
    Array,
    Value,
    allocate_local,
    emit_if_equal,
    emit_loop,
)
from tokentiming.checkpoints.tensors import BF16, F32, TensorFormat

INT8 = TensorFormat("int8", 1, 1)  # signed bytes, whose scales the caller applies


class _FloatStep:
    """One loop iteration, on one row of a panel. Subclasses specialize it by format."""

    def __init__(self, format: TensorFormat) -> None:
        self.format, self.row_bytes = format, PANEL_WIDTH * format.block_bytes

    def load_weights(self, row: Address) -> list[Value]:
        halves = (row + offset for offset in (0, self.row_bytes // 2))
        bits = ir.IntType(8 * self.format.block_bytes)
        return [half.load(bits, FLOAT_LANES).to_float32(self.format) for half in halves]

    def add_product(self, total: Value, inputs: Value, weights: Value) -> Value:
        return inputs.cast("bitcast", FLOAT).multiply_add(weights, total)

    def reorder_outputs(self, sums: list[Value]) -> list[Value]:
        return sums

    def reorder_sums(self, outputs: list[Value]) -> list[Value]:
        """The inverse of `reorder_outputs`."""
        return outputs


class _Int8Step(_FloatStep):
    def load_weights(self, row: Address) -> list[Value]:
        halves = ((row + offset).load(I8, FLOAT_LANES) for offset in (0, FLOAT_LANES))
        return [half.cast("sext", I32).cast("sitofp", FLOAT) for half in halves]


class _Bfloat16Step(_FloatStep):
    """A bfloat16 is the top half of a float32: a shift gives the even outputs, a mask the odd."""

    def load_weights(self, row: Address) -> list[Value]:
        pairs = row.load(I32, FLOAT_LANES)
        return [half.cast("bitcast", FLOAT) for half in (pairs << 16, pairs & -1 << 16)]

    def reorder_outputs(self, sums: list[Value]) -> list[Value]:
        order = [output // 2 + output % 2 * FLOAT_LANES for output in range(PANEL_WIDTH)]
        return [
            sums[0].shuffle(lanes, sums[1]) for lanes in (order[:FLOAT_LANES], order[FLOAT_LANES:])
        ]

    def reorder_sums(self, outputs: list[Value]) -> list[Value]:
        return [outputs[0].shuffle(range(first, PANEL_WIDTH, 2), outputs[1]) for first in (0, 1)]


class _PairedBfloat16Step(_FloatStep):
    """AVX-512 BF16: inputs and weights both hold two steps of the depth in each word."""

    def add_product(self, total: Value, inputs: Value, weights: Value) -> Value:
        builder = total.builder
        pairs = [
            Value(builder, builder.bitcast(operand.raw, _BFLOAT_VECTOR))
            for operand in (inputs, weights)
        ]
        return total.call_intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", *pairs)


class _BfloatType(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_VECTOR = ir.VectorType(_BfloatType(), PANEL_WIDTH)


@cache
def create_float_tile(format: TensorFormat, paired: bool = False, accumulate: bool = False) -> Any:
    """Create `out[:, :PANEL_WIDTH] = inputs @ panel`, for 1 to TILE_ROWS rows of `inputs`.

    `panel` is [depth, PANEL_WIDTH]. Step k also prefetches as many bytes as it reads, at
    `prefetch_offset + k * prefetch_stride` from the panel's start.

    With `accumulate`, the sums continue from `out`, with the same bits as in one deeper panel.
    """
    step_type = {BF16: _Bfloat16Step, INT8: _Int8Step}.get(format, _FloatStep)
    step = _PairedBfloat16Step(F32) if paired else step_type(format)

    @define_intrinsic()
    def multiply_tile(
        inputs: Array, panel: Array, out: Array, prefetch_offset: Value, prefetch_stride: Value
    ) -> None:
        for row_count in range(1, TILE_ROWS + 1):
            with emit_if_equal(inputs.shape[0], row_count):
                _emit_tile(
                    step,
                    row_count,
                    accumulate,
                    inputs,
                    panel,
                    out,
                    prefetch_offset,
                    prefetch_stride,
                )

    return multiply_tile


def _emit_tile(
    step: _FloatStep,
    row_count: int,
    accumulate: bool,
    inputs: Array,
    panel: Array,
    out: Array,
    prefetch_offset: Value,
    prefetch_stride: Value,
) -> None:
    zero = Value(prefetch_offset.builder, ir.VectorType(FLOAT, FLOAT_LANES)(None))
    out_halves = [
        [out.get_row_address(row) + half * FLOAT_LANES * 4 for half in (0, 1)]
        for row in range(row_count)
    ]
    sums = []
    for halves in out_halves:
        initial_sums = [zero, zero]
        if accumulate:
            initial_sums = step.reorder_sums([half.load(FLOAT, FLOAT_LANES) for half in halves])
        sums.append([allocate_local(vector) for vector in initial_sums])
    with emit_loop(panel.shape[0]) as depth:
        for line in range(0, step.row_bytes, CACHE_LINE_BYTES):
            (panel.start + (prefetch_offset + depth * prefetch_stride + line)).prefetch()
        weights = step.load_weights(panel.start + depth * step.row_bytes)
        for row in range(row_count):
            broadcast_input = (
                (inputs.get_row_address(row) + depth * 4).load(I32).broadcast(FLOAT_LANES)
            )
            for total, half in zip(sums[row], weights, strict=True):
                total.store(step.add_product(total.load(FLOAT, FLOAT_LANES), broadcast_input, half))
    for row in range(row_count):
        outputs = step.reorder_outputs([total.load(FLOAT, FLOAT_LANES) for total in sums[row]])
        for address, vector in zip(out_halves[row], outputs, strict=True):
            address.store(vector)
