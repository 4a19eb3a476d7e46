"""Quantizes a matmul's inputs to int8, with a scale for each group of 32."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import TileKernel, define_intrinsic, select_units
from tokentiming.backends.cpu.codegen.vectors import FLOAT, I8, I32, Address, Array, Value
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE

# 32-bit sums start at the bits of this float, whose ULP is 1. So they can be read as floats without
# a conversion, and the multiply-add with the inputs' scale subtracts the bias.
_MAGIC_BIAS, MAGIC_BIAS_BITS = 1.5 * 2**23, 0x4B400000
# A quantized group is 8 words of int8 values, then: its scale; -_MAGIC_BIAS * scale; and a sum for
# the group, or for each half. That is the initial sum that cancels the weights' zero point, or if
# they have none, the float sum of the inputs, which multiplies the weights' offset.
SCALE_WORD, BIAS_CORRECTION_WORD, SUM_WORDS, QUANTIZED_GROUP_WORDS = 8, 9, (10, 11), 12


class Quantization(NamedTuple):
    """What a dot product needs of its inputs: the last arguments of `quantize_activations`."""

    zero_point: int  # of the weights
    sums_per_group: int = 1  # or 2
    # If set, two adjacent inputs sum to at most 126 before rounding, and so to 127 after it.
    limits_pair_sums: bool = False


def quantize_group(values: Value, extra_values: Value | None = None) -> tuple[Value, Value]:
    """Quantize 32 floats to [-127, 127]; return them and their scale, to which a NaN propagates.

    The scale also maps `extra_values` into that range.
    """
    magnitudes = (
        _get_magnitude_bits(values).call_intrinsic("llvm.smax.*", _get_magnitude_bits(extra_values))
        if extra_values
        else _get_magnitude_bits(values)
    )
    max_magnitude = magnitudes.call_intrinsic("llvm.vector.reduce.smax.*", result=I32)
    # 1 << 27 is the float32 encoding of 2**-111. This lower bound keeps 1 / scale finite.
    clamped_magnitude = max_magnitude.where("<", 1 << 27, 1 << 27, max_magnitude)
    scale = clamped_magnitude.cast("bitcast", FLOAT) * (1 / 127)
    # Clear the two low bits, so that scale * _MAGIC_BIAS is exact.
    scale = (scale.cast("bitcast", I32) & ~3).cast("bitcast", FLOAT)
    scaled = values * (scale.make_constant(1.0) / scale).broadcast(GROUP_SIZE)
    return (scaled + _MAGIC_BIAS).cast("bitcast", I32) - MAGIC_BIAS_BITS, scale


def broadcast_word(quantized_group: Address, index: int) -> Value:
    """Broadcast word `index` of a quantized group to every lane."""
    return (quantized_group + 4 * index).load(I32).broadcast(isa.INTEGER_PANEL_WIDTH)


def broadcast_float(quantized_group: Address, index: int) -> Value:
    return broadcast_word(quantized_group, index).cast("bitcast", FLOAT)


def _get_magnitude_bits(floats: Value) -> Value:
    return floats.cast("bitcast", I32) & 0x7FFFFFFF


def _sum_lanes(integers: Value) -> Value:
    return integers.call_intrinsic("llvm.vector.reduce.add.*", result=I32)


def _compute_initial_sum(integers: Value, zero_point: Value) -> Value:
    if not isa.HAS_PAIR_SUMS:
        return zero_point.make_constant(MAGIC_BIAS_BITS) - _sum_lanes(integers) * zero_point
    # There are two 16-bit sums per word: of each word's first two inputs, and of its last two.
    first_pair_sum, last_pair_sum = (
        _sum_lanes(integers.shuffle([lane for lane in range(16) if lane // 2 % 2 == side]))
        * zero_point
        * -1
        for side in (0, 1)
    )
    return last_pair_sum << 16 | first_pair_sum & 0xFFFF


@define_intrinsic()
def _write_quantized_group(
    inputs: Array, out: Array, zero_point: Value, sums_per_group: Value, limit_pair_sums: Value
) -> None:
    values = inputs.start.load(FLOAT, GROUP_SIZE)
    pair_sums = (values + values.shuffle([lane ^ 1 for lane in range(GROUP_SIZE)])) * (127 / 126)
    integers, scale = quantize_group(values, limit_pair_sums.where("!=", 0, pair_sums, values))
    first_half, second_half = (integers.shuffle(range(first, first + 16)) for first in (0, 16))
    parts = sums_per_group.where("==", 1, first_half + second_half, first_half), second_half
    out.start.store(integers.cast("trunc", I8))
    out.get_row_address(SCALE_WORD).store(scale)
    out.get_row_address(BIAS_CORRECTION_WORD).store(scale * -_MAGIC_BIAS)
    for word, part in zip(SUM_WORDS, parts, strict=True):
        input_sum = (_sum_lanes(part).cast("sitofp", FLOAT) * scale).cast("bitcast", I32)
        initial_sum = _compute_initial_sum(part, zero_point.cast("trunc", I32))
        out.get_row_address(word).store(zero_point.where("==", 0, input_sum, initial_sum))


@TileKernel
def quantize_activations(
    rows: range, columns: range, x: Floats, out: NDArray[np.int32], zero_point: int,
    sums_per_group: int, limit_pair_sums: int,
) -> None:  # fmt: skip
    """Quantize `x` into `out`, which is [group, row, QUANTIZED_GROUP_WORDS]."""
    for group in select_units(columns, 0, GROUP_SIZE, len(out)):
        for row in rows:
            inputs = x[row, group * GROUP_SIZE :]
            _write_quantized_group(
                inputs, out[group, row], zero_point, sums_per_group, limit_pair_sums
            )
