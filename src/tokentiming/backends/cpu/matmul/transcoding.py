"""The ggml formats that get another layout at load, with no change to any weight.

The IQ formats index a codebook of up to 2,048 vectors, which would cost a gather for each word of
each product. But their weights have at most 16 distinct values, so a code for each weight indexes
a table that fits a register. Q3_K and TQ1_0 get the same layout, since it unpacks faster.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import batched
from operator import or_

import numpy as np

from tokentiming.backends.cpu.codegen.vectors import I8, I16, I32, I64, Value, emit_loop
from tokentiming.backends.cpu.matmul.blocks import (
    BLOCK_FORMATS,
    GROUP_SIZE,
    LOW_BIT,
    Block,
    BlockFormat,
    lookup_table,
)
from tokentiming.checkpoints.tensors import TensorFormat

_GROUP_COUNT = 8  # of a block
_POWERS_OF_3 = int.from_bytes(bytes([1, 3, 9, 27, 81]), "little")


@dataclass(frozen=True)
class CodeLayout:
    """A float16 scale, a code for each subscale, and then `code_bits` words for each group."""

    code_bits: int  # of a weight: 2, 3 or 4
    subscale_bits: int = 0  # 0, 4 or 8
    scales_per_group: int = 1

    @property
    def block_bytes(self) -> int:
        return self._get_group_offset(_GROUP_COUNT)

    def load_subscale_code(self, block: Block, index: Value) -> Value:
        return block.load_bits(2, index, self.subscale_bits)

    def store_subscale_codes(self, block: Block, codes: list[Value]) -> None:
        for word, word_codes in enumerate(batched(codes, 32 // self.subscale_bits)):
            fields = (code << index * self.subscale_bits for index, code in enumerate(word_codes))
            block.store_field(2 + 4 * word, reduce(or_, fields))

    def load_codes(self, block: Block, group: Value, word: int) -> Value:
        fields = (
            block.load_word(self._get_group_offset(group) + 4 * index) >> shift & mask * LOW_BIT
            for index, shift, mask in self._list_bit_fields(word)
        )
        return reduce(or_, fields)

    def store_codes(self, block: Block, group: Value, words: list[Value]) -> None:
        packed = [words[0].make_constant(0)] * self.code_bits
        for word, codes in enumerate(words):
            for index, shift, mask in self._list_bit_fields(word):
                packed[index] |= (codes & mask * LOW_BIT) << shift
        for index, field in enumerate(packed):
            block.store_field(self._get_group_offset(group) + 4 * index, field)

    def _list_bit_fields(self, word: int) -> list[tuple[int, int, int]]:
        """Return the parts of the codes of `word`, as (packed word, right shift, byte mask)."""
        position, index = divmod(word, self.code_bits)
        if (position + 1) * self.code_bits <= 8:
            return [(index, position * self.code_bits, (1 << self.code_bits) - 1)]
        # The last two words of 3-bit codes share the top two bits of the three packed words.
        return [(index, 6, 0b011), (2, 4 + index, 0b100)]

    def _get_group_offset[Index: (Value, int)](self, group: Index) -> Index:
        subscale_bytes = _GROUP_COUNT * self.scales_per_group * self.subscale_bits // 8
        return group * 4 * self.code_bits + (2 + subscale_bytes)


@dataclass(frozen=True)
class Transcoder:
    """`read_*` decode a stored block into codes, and `create_block_format` gives their values."""

    name: str  # of the stored format
    layout: CodeLayout
    create_block_format: Callable[[CodeLayout], BlockFormat]
    read_codes: Callable[[Block, Value, int], Value]  # (block, group, word) -> four codes
    read_subscale_code: Callable[[Block, Value], Value] | None = None
    read_scale: Callable[[Block], Value] = lambda block: block.load_short(0)  # float16 bits
    short_field_last: bool = False  # of the stored block, as in `BlockFormat`

    @property
    def target(self) -> TensorFormat:
        block_size = _GROUP_COUNT * GROUP_SIZE
        return TensorFormat(f"transcoded {self.name}", block_size, self.layout.block_bytes)

    def transcode_block(self, source: Block, target: Block) -> None:
        target.store_field(0, scale := self.read_scale(source))
        group_count = Value(scale.builder, I64(_GROUP_COUNT))
        if self.read_subscale_code:
            indices = range(_GROUP_COUNT * self.layout.scales_per_group)
            codes = [self.read_subscale_code(source, group_count.make_constant(i)) for i in indices]
            self.layout.store_subscale_codes(target, codes)
        with emit_loop(group_count) as group:
            words = [self.read_codes(source, group, word) for word in range(8)]
            self.layout.store_codes(target, group, words)


def get_block_format(format: TensorFormat) -> BlockFormat:
    """Return how to unpack the panels of a quantized runtime `format`."""
    return _RUNTIME_FORMATS[format.name]


def _create_q3_k_format(layout: CodeLayout) -> BlockFormat:
    return BlockFormat(
        layout.load_codes,
        _load_scale,
        7,
        zero_point=4,
        load_subscale=lambda block, index: layout.load_subscale_code(block, index) - 32,
        scales_per_group=2,
    )


def _read_q3_k_codes(block: Block, group: Value, word: int) -> Value:
    high_bits = block.load_word(4 * word) >> group & LOW_BIT
    return block.load_bit_pairs(32, group, word) | high_bits << 2


def _read_q3_k_subscale(block: Block, index: Value) -> Value:
    low_bits = block.load_bits(96, index % 8 * 2 + index // 8, 4)
    return low_bits | block.load_bits(104, index % 4 * 4 + index // 4, 2) << 4


def _read_tq1_0_codes(block: Block, group: Value, word: int) -> Value:
    """A byte is a fraction of up to five ternary digits. Three runs of bytes hold the digits."""
    index = 8 * group + word
    offset, digit = index % 8 * 4, index // 8
    for first_index, first_offset, word_count in ((40, 32, 4), (60, 48, 1)):
        offset = index.where(">=", first_index, first_offset + index % word_count * 4, offset)
        digit = index.where(">=", first_index, (index - first_index) // word_count, digit)
    fractions = block.load_word(offset).view(I8) * (index.make_constant(_POWERS_OF_3) >> 8 * digit)
    return (fractions.cast("zext", I16) * 3 >> 8).cast("trunc", I8).view(I32)


def _create_sign_magnitude_format(
    magnitudes: Sequence[int], scale_factor: float, layout: CodeLayout
) -> BlockFormat:
    """A code is an index of `magnitudes`, and above it a sign bit. Subscales are odd numbers."""
    zero_point = max(magnitudes)
    table = [zero_point + sign * magnitude for sign in (1, -1) for magnitude in magnitudes]
    return BlockFormat(
        lambda *indices: lookup_table(layout.load_codes(*indices), table),
        partial(_load_scale, factor=scale_factor),
        max(table),
        zero_point,
        load_subscale=lambda block, index: 2 * layout.load_subscale_code(block, index) + 1,
        scales_per_group=layout.scales_per_group,
    )


_create_iq2_format = partial(_create_sign_magnitude_format, (8, 25, 43, 0), 1 / 8)


def _read_iq2_xxs_codes(block: Block, group: Value, word: int) -> Value:
    magnitudes = _lookup_grid("IQ2_XXS", block.load_bits(2 + 8 * group, word // 2, 8), word)
    signs = _complete_signs(block.load_word(6 + 8 * group) >> word // 2 * 7, word)
    return magnitudes | _spread_bits(signs) << 2


def _read_iq2_xs_codes(block: Block, group: Value, word: int) -> Value:
    field = block.load_bits(2, 4 * group + word // 2, 16)
    signs = _complete_signs(field >> 9, word)
    return _lookup_grid("IQ2_XS", field & 511, word) | _spread_bits(signs) << 2


def _read_iq2_s_codes(block: Block, group: Value, word: int) -> Value:
    index = 4 * group + word // 2
    entry = block.load_bits(2, index, 8) | block.load_bits(66, index, 2) << 8
    signs = block.load_bits(34, 8 * group + word, 4)
    return _lookup_grid("IQ2_S", entry, word) | _spread_bits(signs) << 2


def _read_iq3_xxs_codes(block: Block, group: Value, word: int) -> Value:
    magnitudes = _lookup_grid("IQ3_XXS", block.load_bits(2, 8 * group + word, 8), word)
    signs = _complete_signs(block.load_word(66 + 4 * group) >> word // 2 * 7, word)
    return magnitudes | _spread_bits(signs) << 3


def _read_iq3_s_codes(block: Block, group: Value, word: int) -> Value:
    index = 8 * group + word
    entry = block.load_bits(2, index, 8) | block.load_bits(66, index, 1) << 8
    return _lookup_grid("IQ3_S", entry, word) | _spread_bits(block.load_bits(74, index, 4)) << 3


def _create_iq1_s_format(layout: CodeLayout) -> BlockFormat:
    """A weight is `code - 1 + delta`. Bit 3 of a subscale's code is the sign of delta, ±1/8."""

    def load_suboffset(block: Block, group: Value) -> Value:
        delta_sign = layout.load_subscale_code(block, group) >> 3
        return _load_iq1_subscale(layout, block, group) * (2 * delta_sign + 7)

    return BlockFormat(
        layout.load_codes,
        _load_scale,
        2,
        load_offset=partial(_load_scale, factor=-1 / 8),
        load_subscale=partial(_load_iq1_subscale, layout),
        load_suboffset=load_suboffset,
    )


def _create_iq1_m_format(layout: CodeLayout) -> BlockFormat:
    """As IQ1_S, with a delta for each 8 weights. Its sign is bit 3 or 4 of a subscale's code."""

    def unpack_eighths(block: Block, group: Value, word: int) -> Value:
        delta_sign = layout.load_subscale_code(block, 2 * group + word // 4) & 8 << word // 2 % 2
        eighths = layout.load_codes(block, group, word) << 3
        return delta_sign.where("==", 0, eighths | 2 * LOW_BIT, eighths)

    return BlockFormat(
        unpack_eighths,
        partial(_load_scale, factor=1 / 8),
        18,
        zero_point=9,
        load_subscale=partial(_load_iq1_subscale, layout),
        scales_per_group=2,
    )


def _load_iq1_subscale(layout: CodeLayout, block: Block, index: Value) -> Value:
    return 2 * (layout.load_subscale_code(block, index) & 7) + 1


def _read_iq1_s_codes(block: Block, group: Value, word: int) -> Value:
    high_bits = block.load_bits(34, group, 16) >> word // 2 * 3 & 7
    entry = block.load_bits(2, 4 * group + word // 2, 8) | high_bits << 8
    return _lookup_grid("IQ1_S", entry, word)


def _read_iq1_m_codes(block: Block, group: Value, word: int) -> Value:
    index = 4 * group + word // 2
    entry = block.load_bits(0, index, 8) | (block.load_bits(32, index, 4) & 7) << 8
    return _lookup_grid("IQ1_M", entry, word)


def _read_iq1_m_subscale(block: Block, index: Value) -> Value:
    delta_signs = block.load_bits(32, index, 8)  # bits 3 and 7
    subscale = block.load_bits(48, index // 4, 16) >> index % 4 * 3 & 7
    return subscale | delta_signs & 8 | delta_signs >> 3 & 16


def _read_iq1_m_scale(block: Block) -> Value:
    """The scale is in the top nibbles of the four 16-bit fields that hold the subscales."""
    nibbles = (block.load_bits(48, 4 * field + 3, 4) << 4 * field for field in range(4))
    return reduce(or_, nibbles).cast("trunc", I16)


def _load_scale(block: Block, factor: float = 1.0) -> Value:
    return block.load_float16(0) * factor


def _lookup_grid(name: str, entry: Value, word: int) -> Value:
    """Return the four codes that `entry` of the codebook of format `name` has for `word`."""
    grid = _build_grid(name)
    return entry.gather_words(grid[word % len(grid)])


@cache
def _build_grid(name: str) -> list[list[int]]:
    """Return a codebook as [word, entry]. Each byte is a value's rank among the distinct values."""
    import gguf

    quantizer = getattr(gguf.quants, name)
    quantizer.init_grid()
    codes = np.searchsorted(quantizer.grid_map, quantizer.grid.reshape(quantizer.grid_shape))
    return list(codes.astype(np.uint8).view("<i4").T.tolist())


def _complete_signs(bits: Value, word: int) -> Value:
    """Return the signs of `word`, from 8 signs: the low 7 `bits`, and then their parity."""
    signs = bits & 0x7F
    return (signs | signs.call_intrinsic("llvm.ctpop.*") << 7) >> word % 2 * 4 & 15


def _spread_bits(nibble: Value) -> Value:
    """Move each of four bits to the lowest bit of its own byte."""
    return nibble * 0x00204081 & LOW_BIT


TRANSCODERS = {
    transcoder.name: transcoder
    for transcoder in (
        Transcoder(
            "Q3_K",
            CodeLayout(3, subscale_bits=8, scales_per_group=2),
            _create_q3_k_format,
            _read_q3_k_codes,
            _read_q3_k_subscale,
            lambda b: b.load_short(108),
            short_field_last=True,
        ),
        Transcoder(
            "TQ1_0",
            CodeLayout(2),
            lambda layout: BlockFormat(layout.load_codes, _load_scale, 2, zero_point=1),
            _read_tq1_0_codes,
            read_scale=lambda b: b.load_short(52),
            short_field_last=True,
        ),
        Transcoder(
            "IQ1_S",
            CodeLayout(2, subscale_bits=4),
            _create_iq1_s_format,
            _read_iq1_s_codes,
            lambda b, group: b.load_bits(34, group, 16) >> 12,
        ),
        Transcoder(
            "IQ1_M",
            CodeLayout(2, subscale_bits=8, scales_per_group=2),
            _create_iq1_m_format,
            _read_iq1_m_codes,
            _read_iq1_m_subscale,
            _read_iq1_m_scale,
        ),
        Transcoder(
            "IQ2_XXS",
            CodeLayout(3, subscale_bits=4),
            _create_iq2_format,
            _read_iq2_xxs_codes,
            lambda b, group: b.load_word(6 + 8 * group) >> 28,
        ),
        Transcoder(
            "IQ2_XS",
            CodeLayout(3, subscale_bits=4, scales_per_group=2),
            _create_iq2_format,
            _read_iq2_xs_codes,
            lambda b, index: b.load_bits(66, index, 4),
        ),
        Transcoder(
            "IQ2_S",
            CodeLayout(3, subscale_bits=4, scales_per_group=2),
            _create_iq2_format,
            _read_iq2_s_codes,
            lambda b, index: b.load_bits(74, index, 4),
        ),
        Transcoder(
            "IQ3_XXS",
            CodeLayout(4, subscale_bits=4),
            partial(_create_sign_magnitude_format, (2, 6, 10, 14, 18, 22, 26, 31), 1 / 2),
            _read_iq3_xxs_codes,
            lambda b, group: b.load_word(66 + 4 * group) >> 28,
        ),
        Transcoder(
            "IQ3_S",
            CodeLayout(4, subscale_bits=4),
            partial(_create_sign_magnitude_format, range(1, 16, 2), 1.0),
            _read_iq3_s_codes,
            lambda b, group: b.load_bits(106, group, 4),
        ),
    )
}
_RUNTIME_FORMATS = BLOCK_FORMATS | {
    transcoder.target.name: transcoder.create_block_format(transcoder.layout)
    for transcoder in TRANSCODERS.values()
}
