"""Norms, activations and sums. Each row's result is independent of the other rows."""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.codegen.jit import (
    TileKernel,
    compile_helper,
    define_intrinsic,
    select_units,
)
from tokentiming.backends.cpu.codegen.vectors import FLOAT, I32, Value
from tokentiming.backends.cpu.execution.fusion import ColumnAccess, Operand, StageBuilder
from tokentiming.backends.cpu.execution.program import Variable
from tokentiming.checkpoints.spec import Activation

f32 = np.float32
_jit_inline = partial(compile_helper, forceinline=True)


def emit_exp(x: Value) -> Value:
    """Emit e**x with relative error below 3e-7; exactly 0 below -87, for attention masks."""
    clipped = x.where(">", 88.0, 88.0, x.where("<", -87.0, -87.0, x))
    # Adding `rounding_bias` leaves the biased exponent in the low mantissa bits.
    rounding_bias = x.make_constant(1.5 * 2**23 + 127)
    exponent = clipped.multiply_add(x.make_constant(math.log2(math.e)), rounding_bias)
    power_of_two, remainder = exponent - rounding_bias, clipped
    for ln2_term in (-0.693359375, 2.1219444005469057e-4):  # of -ln 2
        remainder = power_of_two.multiply_add(x.make_constant(ln2_term), remainder)
    series = x.make_constant(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = series.multiply_add(remainder, x.make_constant(1 / math.factorial(power)))
    return x.where(
        "<", -87.0, 0.0, series * (exponent.cast("bitcast", I32) << 23).cast("bitcast", FLOAT)
    )


exp = define_intrinsic(types.float32)(emit_exp)


@partial(compile_helper, fastmath={"reassoc"})
def _compute_moments(row: Floats, width: int, center: np.float32) -> tuple[np.float32, np.float32]:
    total = square_sum = f32(0)
    for k in range(width):
        total += row[k] - center
        square_sum += (row[k] - center) * (row[k] - center)
    return total, square_sum


@partial(compile_helper, fastmath={"reassoc", "contract"})
def compute_dot_product(first: Floats, second: Floats) -> np.float32:
    total = f32(0)
    for k in range(len(first)):
        total += first[k] * second[k]
    return total


@TileKernel
def normalize_rows(
    rows: range, columns: range, x: Floats, x_column: int, out: Floats, out_column: int,
    group_count: int, weight: Floats, bias: Floats, eps: float, is_layer_norm: int,
) -> None:  # fmt: skip
    """Apply layer norm or RMS norm to `group_count` groups of each row, from `x_column` on."""
    width = len(weight)
    for row in rows:
        for group in select_units(columns, x_column, width, group_count):
            values = x[row, x_column + group * width :]
            normalized = out[row, out_column + group * width :]
            total = _compute_moments(values, width, f32(0))[0] if is_layer_norm else f32(0)
            mean = total / f32(width)
            variance = _compute_moments(values, width, mean)[1] / f32(width)
            scale = f32(1) / np.sqrt(variance + f32(eps))
            for k in range(width):
                normalized[k] = (values[k] - mean) * scale * weight[k] + bias[k]


@_jit_inline
def sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + exp(-x))


@_jit_inline
def silu(x: Any) -> Any:
    return x / (f32(1) + exp(-x))


@_jit_inline
def _tanh_gelu(x: Any) -> Any:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x / (f32(1) + exp(f32(-1.5957691216057308) * (x + f32(0.044715) * x * x * x)))


@_jit_inline
def _relu(x: Any) -> Any:
    return max(x, f32(0))


@_jit_inline
def _clamped_swish(x: Any) -> Any:
    clamped = f32(7) if x > 7 else x
    return clamped * sigmoid(f32(1.702) * clamped)


@_jit_inline
def _clamped_plus_one(x: Any) -> Any:
    return (f32(7) if x > 7 else f32(-7) if x < -7 else x) + f32(1)


@_jit_inline
def _identity(x: Any) -> Any:
    return x


# Activation name: (function of the gate, function of the factor that it multiplies).
_ACTIVATIONS = {
    "silu": (silu, _identity),
    "tanh_gelu": (_tanh_gelu, _identity),
    "relu": (_relu, _identity),
    "sigmoid": (sigmoid, _identity),
    "clamped_swiglu": (_clamped_swish, _clamped_plus_one),  # gpt-oss's
}


@cache
def get_activation_kernel(name: Activation, gated: bool) -> TileKernel:
    """Return a kernel that activates `x[:, x_column:]`, times `factor_rows` if `gated`."""
    gate_function, factor_function = _ACTIVATIONS[name]

    def apply_activation(
        rows: range, columns: range, x: Floats, x_column: int, factor_rows: Floats,
        factor_column: int, out: Floats, width: int,
    ) -> None:  # fmt: skip
        for row in rows:
            gates = x[row, x_column + columns.start :]
            factors = factor_rows[row, factor_column + columns.start :]
            result = out[row, columns.start : min(columns.stop, width)]
            for k in range(len(result)):
                activated = gate_function(gates[k])
                result[k] = activated * factor_function(factors[k]) if gated else activated

    return TileKernel(apply_activation, name, gated)


@TileKernel
def add_scaled_rows(
    rows: range, columns: range, out: Floats, out_column: int, out_scale: float, x: Floats,
    x_column: int, x_scale: float, width: int,
) -> None:  # fmt: skip
    """`out = out_scale * out + x_scale * x`. An `out_scale` of 0 ignores `out`."""
    for row in rows:
        values, total = x[row, x_column:], out[row, out_column:]
        for k in range(width):
            previous = f32(out_scale) * total[k] if out_scale else f32(0)
            total[k] = f32(x_scale) * values[k] + previous


@TileKernel
def apply_soft_cap(rows: range, columns: range, x: Floats, cap: float) -> None:
    """`cap * tanh(x / cap)`, in place."""
    for row in rows:
        values = x[row, columns.start : columns.stop]
        for k in range(len(values)):
            values[k] = f32(2 * cap) * (sigmoid(values[k] * f32(2 / cap)) - f32(0.5))


@TileKernel
def gather_rows(
    rows: range, columns: range, x: Floats, row_indices: Ints, out: Floats, accumulate: int
) -> None:
    """`out = x[row_indices]`, or `out += x[row_indices]` if `accumulate`."""
    for row in rows:
        values, destination = x[row_indices[row]], out[row]
        for k in range(len(values)):
            destination[k] = values[k] + (destination[k] if accumulate else f32(0))


@TileKernel
def add_gated(
    rows: range, columns: range, x: Floats, gates: Floats, gate_column: int, scale: float,
    out: Floats, out_column: int, width: int,
) -> None:  # fmt: skip
    for row in rows:
        values, total = x[row], out[row, out_column:]
        weight = f32(scale) * sigmoid(gates[row, gate_column])
        for k in range(width):
            total[k] += weight * values[k]


@TileKernel
def apply_similarity_gates(
    rows: range, columns: range, queries: Floats, keys: Floats, out: Floats, width: int,
    group_count: int,
) -> None:  # fmt: skip
    """See `Ops.apply_similarity_gates`. In `keys`, the value follows the last group."""
    for row in rows:
        value = keys[row, group_count * width :]
        for column in range(0, group_count * width, width):
            query, gated = queries[row, column : column + width], out[row, column:]
            similarity = compute_dot_product(query, keys[row, column:]) / f32(math.sqrt(width))
            weight = sigmoid(np.sign(similarity) * np.sqrt(max(abs(similarity), f32(1e-6))))
            for k in range(width):
                gated[k] = weight * value[k]


def add_activation(
    stages: StageBuilder, name: Activation, x: Operand, factors: Operand | None, out: Variable,
    width: int,
) -> None:  # fmt: skip
    kernel, factors = get_activation_kernel(name, gated=bool(factors)), factors or x
    access = ColumnAccess([x, factors, (out, 0)], width, unit=1)
    stages.add_kernel(kernel, *x, *factors, out, width, access=access)
