"""Quantizes 32 float weights to one block of int6, as emitted vector code."""

from tokentiming.backends.cpu.codegen.vectors import FLOAT, I8, I32, Address, Value
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE
from tokentiming.checkpoints.tensors import F16


def write_int6_block(floats: Value, block: Address) -> None:
    integers, scale = _quantize_int6(floats)
    for half in (0, 1):
        three_words = integers.shuffle(range(16 * half, 16 * half + 12))
        fourth_word = integers.shuffle([16 * half + 12 + lane % 4 for lane in range(12)])
        bit_pairs = fourth_word >> fourth_word.make_constant([lane // 4 * 2 for lane in range(12)])
        (block + (2 + 12 * half)).store((three_words | bit_pairs << 6).cast("trunc", I8))
    block.store(scale.to_format_bits(F16))


def _quantize_int6(floats: Value) -> tuple[Value, Value]:
    """Quantize to [0, 63] with zero point 32. The largest magnitude maps to 0, the wider side."""
    minimum, maximum = (
        floats.call_intrinsic(f"llvm.vector.reduce.{reduction}.*", result=FLOAT)
        for reduction in ("fmin", "fmax")
    )
    scale = (minimum + maximum).where("<", 0.0, minimum, maximum) * (-1 / 32)
    inverse_scale = scale.where("==", 0.0, 0.0, scale.make_constant(1.0) / scale)
    scaled = floats * inverse_scale.broadcast(GROUP_SIZE) + 32.5  # zero point, plus 0.5 to round
    return scaled.where("<", 63.0, scaled, scaled.make_constant(63.0)).cast("fptosi", I32), scale
