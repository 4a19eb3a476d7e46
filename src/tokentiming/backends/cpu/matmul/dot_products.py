"""Each processor's instructions for multiplying one group of quantized weights by a few rows.

A vector has one 32-bit lane for each output of a panel, and may span several registers. Rows are
interleaved at each word, to hide the latency of dependent instructions. Integer sums are exact, so
a row's result does not depend on the other rows.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

from llvmlite import ir

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.vectors import FLOAT, I8, I16, I32, Address, Value
from tokentiming.backends.cpu.matmul.activation_quantization import (
    BIAS_CORRECTION_WORD,
    MAGIC_BIAS_BITS,
    SCALE_WORD,
    SUM_WORDS,
    Quantization,
    broadcast_float,
    broadcast_word,
)
from tokentiming.backends.cpu.matmul.blocks import UNSIGNED_BIAS, BlockFormat

type GetWeights = Callable[[int], Value]  # word index -> four weights in each lane
type Term = tuple[int, Value, Value]  # a row index, and two float factors of a term of its sum

_WORDS = range(8)  # of a group


class QuadProduct:
    """One instruction adds four products of bytes to a 32-bit sum: VNNI, and Arm's `sdot`.

    Portable code has the same arithmetic.
    """

    def __init__(self, block_format: BlockFormat) -> None:
        self.has_unsigned_weights = isa.HAS_VNNI
        is_biased = self.has_unsigned_weights and block_format.is_signed
        zero_point = UNSIGNED_BIAS if is_biased else block_format.zero_point
        self.quantization = Quantization(zero_point, block_format.scales_per_group)

    def convert_subscale(self, subscale: Value) -> Value:
        return subscale.cast("sitofp", FLOAT)

    def multiply_group(
        self, get_weights: GetWeights, subscales: list[Value], rows: list[Address]
    ) -> Iterator[Term]:
        for half, words in enumerate(batched(_WORDS, 8 // len(subscales))):
            sums = [broadcast_word(row, SUM_WORDS[half]) for row in rows]
            if not self.quantization.zero_point:
                sums = [total.make_constant(MAGIC_BIAS_BITS) for total in sums]
            for index, total in enumerate(self._add_words(sums, get_weights, words, rows)):
                scale, correction = (
                    broadcast_float(rows[index], word)
                    for word in (SCALE_WORD, BIAS_CORRECTION_WORD)
                )
                scaled = total.cast("bitcast", FLOAT).multiply_add(scale, correction)
                yield index, scaled, subscales[half]

    def _add_words(
        self, sums: list[Value], get_weights: GetWeights, words: Sequence[int], rows: list[Address]
    ) -> list[Value]:
        for word in words:
            weights = get_weights(word)
            sums = [
                total.map_registers(add_quad_products, weights, broadcast_word(row, word))
                for total, row in zip(sums, rows, strict=True)
            ]
        return sums


def add_quad_products(total: Value, weights: Value, inputs: Value) -> Value:
    """Add to each lane of `total` the dot product of its four weights and four inputs."""
    weights, inputs = weights.view(I8), inputs.view(I8)
    if isa.HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * isa.INTEGER_LANES}"
        return total.call_intrinsic(name, weights, inputs)
    if isa.HAS_ARM_DOT:
        return total.call_intrinsic("llvm.aarch64.neon.sdot.*.v16i8", weights, inputs)
    products = weights.cast("sext", I16) * inputs.cast("sext", I16)
    for first in range(4):
        total += products.shuffle(range(first, 4 * isa.INTEGER_LANES, 4)).cast("sext", I32)
    return total


class MatrixProduct(QuadProduct):
    """Arm's `smmla` multiplies two words of two rows by two outputs: twice the work of `sdot`."""

    def _add_words(
        self, sums: list[Value], get_weights: GetWeights, words: Sequence[int], rows: list[Address]
    ) -> list[Value]:
        if len(rows) % 2:
            return super()._add_words(sums, get_weights, words, rows)
        width = isa.INTEGER_PANEL_WIDTH
        lanes = range(2 * width)
        # A register of sums is [row, output], of inputs [row, word], and of weights [output, word].
        sum_order = [lane // 2 % 2 * width + lane // 4 * 2 + lane % 2 for lane in lanes]
        totals = [first.shuffle(sum_order, second) for first, second in batched(sums, 2)]
        for word in words[::2]:
            weight_order = [lane % 2 * width + lane // 2 for lane in lanes]
            weights = get_weights(word).shuffle(weight_order, get_weights(word + 1))
            for index, row_pair in enumerate(batched(rows, 2)):
                first, second = ((row + 4 * word).load(I32, 2) for row in row_pair)
                inputs = first.shuffle([lane % 4 for lane in lanes], second)
                totals[index] = totals[index].map_registers(_add_matrix_product, inputs, weights)
        return [
            total.shuffle([sum_order.index(row * width + output) for output in range(width)])
            for total in totals
            for row in (0, 1)
        ]


def _add_matrix_product(total: Value, inputs: Value, weights: Value) -> Value:
    name = "llvm.aarch64.neon.smmla.*.v16i8"
    return total.call_intrinsic(name, inputs.view(I8), weights.view(I8))


class PairProduct:
    """AVX2 and AVX-512 without VNNI add two products of bytes into 16 bits.

    The instruction that widens those sums also applies a group's integer scale. If a half group's
    sum can exceed 16 bits, each word's sum is widened immediately. Signed weights are biased by
    128, and then two products can fill 16 bits, so the inputs are quantized so that two adjacent
    ones sum to at most 127.
    """

    has_unsigned_weights = True

    def __init__(self, block_format: BlockFormat) -> None:
        is_signed = block_format.is_signed
        zero_point = self._zero_point = UNSIGNED_BIAS if is_signed else block_format.zero_point
        max_magnitude = max(zero_point, (block_format.max_integer or 0) - zero_point)
        # Partial 16-bit sums may wrap, but a final one must not. A word adds two products to each.
        max_word_count = 32767 // (max_magnitude * 127 * 2)
        self._widens_each_word = max_word_count < 4
        self._sum_count = 2 if 4 <= max_word_count < 8 else block_format.scales_per_group
        self._has_wide_subscales = block_format.has_wide_subscales
        # If each word is widened, the initial sum can overflow too, so `_sum_half` scales it.
        self.quantization = Quantization(
            1 if self._widens_each_word else zero_point,
            self._sum_count if zero_point else block_format.scales_per_group,
            limits_pair_sums=is_signed,
        )

    def convert_subscale(self, subscale: Value) -> Value:
        """Copy each subscale to both 16-bit halves of its lane, or convert a wide one to float."""
        if self._has_wide_subscales:
            return subscale.cast("sitofp", FLOAT)
        order = [lane // 2 * 2 for lane in range(2 * isa.INTEGER_PANEL_WIDTH)]
        return subscale.view(I16).shuffle(order).view(I32)

    def multiply_group(
        self, get_weights: GetWeights, subscales: list[Value], rows: list[Address]
    ) -> Iterator[Term]:
        dots: list[Value] = []
        for half in range(self._sum_count):
            subscale = subscales[half % len(subscales)]
            if self._has_wide_subscales:
                ones = subscale.cast("bitcast", I32).make_constant(0x00010001)
                sums = self._sum_half(get_weights, ones, rows, half)
                sums = [total.cast("sitofp", FLOAT) * subscale for total in sums]
            else:
                sums = self._sum_half(get_weights, subscale, rows, half)
            dots = [dot + total for dot, total in zip(dots, sums, strict=True)] if half else sums
        for index, (row, dot) in enumerate(zip(rows, dots, strict=True)):
            float_dot = dot if self._has_wide_subscales else dot.cast("sitofp", FLOAT)
            yield index, float_dot, broadcast_float(row, SCALE_WORD)

    def _sum_half(
        self, get_weights: GetWeights, subscale: Value, rows: list[Address], half: int
    ) -> list[Value]:
        """Return each row's 32-bit sum over one of the group's `_sum_count` parts."""
        subscale, word_count = subscale.view(I16), 8 // self._sum_count
        sums = dict[int, Value]()
        for index, row in enumerate(rows if self._zero_point else []):
            sums[index] = broadcast_word(row, SUM_WORDS[half]).view(I16)
            if self._widens_each_word:
                sums[index] = sums[index].map_registers(widen_pairs, subscale * self._zero_point)
        for word in _WORDS[half * word_count :][:word_count]:
            weights = get_weights(word)
            for index, row in enumerate(rows):
                total = weights.map_registers(multiply_pairs, broadcast_word(row, word))
                if self._widens_each_word:
                    total = total.map_registers(widen_pairs, subscale)
                total = total + sums[index] if index in sums else total
                sums[index] = total.add_optimization_barrier()
        return [
            total
            if self._widens_each_word
            else total.map_registers(widen_pairs, subscale).add_optimization_barrier()
            for total in sums.values()
        ]


def multiply_pairs(weights: Value, inputs: Value) -> Value:
    name = "avx512.pmaddubs.w.512" if isa.INTEGER_LANES == 16 else "avx2.pmadd.ub.sw"
    result = ir.VectorType(I16, 2 * isa.INTEGER_LANES)
    return weights.view(I8).call_intrinsic(f"llvm.x86.{name}", inputs.view(I8), result=result)


def widen_pairs(sums: Value, factors: Value) -> Value:
    name = "avx512.pmaddw.d.512" if isa.INTEGER_LANES == 16 else "avx2.pmadd.wd"
    result = ir.VectorType(I32, isa.INTEGER_LANES)
    return sums.call_intrinsic(f"llvm.x86.{name}", factors, result=result)


def create_dot_product(block_format: BlockFormat) -> QuadProduct | PairProduct:
    if isa.HAS_PAIR_SUMS:
        return PairProduct(block_format)
    return MatrixProduct(block_format) if isa.HAS_ARM_MATMUL else QuadProduct(block_format)
