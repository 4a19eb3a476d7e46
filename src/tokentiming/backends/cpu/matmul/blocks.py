"""Quantized block formats: the offsets of each weight's integer and scale in a block.

In every format, `weight = scale * (integer - zero_point) + offset`, with a scale for each group of
32 weights or for each half group. Except for int6, the layouts are ggml's (`ggml-common.h`).
`transcoding.py` has the formats that get another layout at load.

A panel holds the blocks of several outputs, with their fields interleaved. So one load reads the
same field of each output, one per lane, and these functions unpack all lanes at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.vectors import (
    FLOAT,
    I8,
    I16,
    I32,
    Address,
    Value,
)
from tokentiming.checkpoints.tensors import F16, INT6

GROUP_SIZE = 32  # weights, which are 8 words of 4 integers
UNSIGNED_BIAS = 128  # converts a signed weight to the unsigned byte that x86 dot products require
_LOW_4_BITS, _LOW_2_BITS, LOW_BIT = 0x0F0F0F0F, 0x03030303, 0x01010101
_IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Block:
    """One block of a panel, for `lanes` outputs. Offsets are those of the block in the file."""

    def __init__(self, start: Address, first_lane: Value | int, lanes: int) -> None:
        self._start, self._first_lane, self._lanes = start, first_lane, lanes

    def load_word(self, offset: Value | int) -> Value:
        return self._get_field_address(offset, 4).load(I32, self._lanes)

    def load_bits(self, offset: Value | int, index: Value | int, bit_count: int) -> Value:
        """Load element `index` of the array of `bit_count`-bit integers at the word `offset`."""
        word = self.load_word(offset + index * bit_count // 32 * 4)
        return word >> index * bit_count % 32 & (1 << bit_count) - 1

    def load_short(self, offset: int) -> Value:
        return self._get_field_address(offset, 2).load(I16, self._lanes)

    def load_float16(self, offset: int) -> Value:
        """Load the float16 field at `offset`, as float32."""
        return self.load_short(offset).to_float32(F16)

    def load_paired_float16(self, offset: int, index: int) -> Value:
        """Load float16 number `index` (0 or 1) of the word at `offset`, as float32."""
        return self.load_bits(offset, index, 16).cast("trunc", I16).to_float32(F16)

    def load_byte(self, offset: int) -> Value:
        return self._get_field_address(offset, 1).load(I8, self._lanes).cast("zext", I32)

    def load_nibbles(self, offset: Value | int, word: int) -> Value:
        """Load four nibbles from the 16 bytes at `offset`; words 0 to 3 are the low nibbles."""
        return self.load_word(offset + word % 4 * 4) >> word // 4 * 4 & _LOW_4_BITS

    def load_bit_pairs(self, offset: int, group: Value, word: int) -> Value:
        """Load four 2-bit integers from the 64 bytes at `offset`; four groups share 32 bytes."""
        return self.load_word(offset + group // 4 * 32 + word * 4) >> group % 4 * 2 & _LOW_2_BITS

    def store_field(self, offset: Value | int, field: Value) -> None:
        self._get_field_address(offset, field.element.width // 8).store(field)

    def broadcast_float(self, number: float) -> Value:
        return Value(self._start.builder, FLOAT(number)).broadcast(self._lanes)

    def _get_field_address(self, offset: Value | int, size: int) -> Address:
        return self._start + offset * isa.INTEGER_PANEL_WIDTH + self._first_lane * size


@dataclass(frozen=True)
class BlockFormat:
    # (block, group, word) -> four bytes in each lane.
    unpack_integers: Callable[[Block, Value, int], Value]
    load_scale: Callable[[Block], Value]  # one float per block, like `load_offset`
    max_integer: int | None  # None if the integers are signed bytes
    zero_point: int = 0
    load_offset: Callable[[Block], Value] | None = None
    # In a block of several groups, each group or half group has integer multipliers for the scale
    # and the offset. A format with an offset has no zero point.
    load_subscale: Callable[[Block, Value], Value] | None = None
    load_suboffset: Callable[[Block, Value], Value] | None = None
    scales_per_group: int = 1
    has_wide_subscales: bool = False  # whether they can exceed 16 bits
    short_field_last: bool = False  # whether the `size % 4` remainder bytes end the block

    @property
    def is_signed(self) -> bool:
        return self.max_integer is None

    def unpack_unsigned(self, block: Block, group: Value, word: int) -> Value:
        """Return `unpack_integers`, plus UNSIGNED_BIAS if the integers are signed."""
        integers = self.unpack_integers(block, group, word)
        return integers ^ UNSIGNED_BIAS * LOW_BIT if self.is_signed else integers

    def list_scale_indices(self, group: Value) -> list[Value]:
        return [group * self.scales_per_group + half for half in range(self.scales_per_group)]

    def compute_scale(self, block: Block, index: Value) -> Value:
        """Return the scale of group or half group `index`."""
        if not self.load_subscale:
            return self.load_scale(block)
        return self.load_subscale(block, index).cast("sitofp", FLOAT) * self.load_scale(block)

    def compute_offset(self, block: Block, index: Value) -> Value | None:
        if self.load_offset and self.load_suboffset:
            return self.load_suboffset(block, index).cast("sitofp", FLOAT) * self.load_offset(block)
        return self.load_offset(block) if self.load_offset else None


def lookup_table(indices: Value, table: Sequence[int]) -> Value:
    return indices.map_registers(partial(_lookup_register, table))


def _lookup_register(table: Sequence[int], indices: Value) -> Value:
    index_bytes = indices.view(I8)
    repeated = index_bytes.make_constant(
        [table[lane % len(table)] for lane in range(index_bytes.lanes or 0)]
    )
    if isa.HAS_AVX2 and index_bytes.lanes in (32, 64):
        name = "avx2.pshuf.b" if index_bytes.lanes == 32 else "avx512.pshuf.b.512"
        return repeated.call_intrinsic(f"llvm.x86.{name}", index_bytes).view(I32)
    if isa.HAS_ARM_DOT and index_bytes.lanes == 16:
        return repeated.call_intrinsic("llvm.aarch64.neon.tbl1.*", index_bytes).view(I32)
    result = index_bytes.make_constant(0)
    for index, value in enumerate(table):
        result = index_bytes.where("==", index, value, result)
    return result.view(I32)


def _unpack_q5_integers(block: Block, offset: int, word: int) -> Value:
    """The word at `offset` holds each weight's fifth bit; the next 16 bytes hold the low four."""
    high_bits = block.load_word(offset).view(I8)
    low_bits = block.load_nibbles(offset + 4, word).view(I8)
    lanes = range(high_bits.lanes or 0)
    bit = high_bits.make_constant([1 << (word % 2 * 4 + lane % 4) for lane in lanes])
    fifth_bits = high_bits.shuffle([lane // 4 * 4 + word // 2 for lane in lanes]) & bit
    return fifth_bits.where("!=", 0, low_bits | 16, low_bits).view(I32)


def _load_k_nibbles(block: Block, offset: int, group: Value, word: int) -> Value:
    return block.load_word(offset + group // 2 * 32 + word * 4) >> group % 2 * 4 & _LOW_4_BITS


def _load_k_factor(index: int, block: Block, group: Value) -> Value:
    """Load a group's 6-bit scale (`index` 0) or minimum (`index` 1)."""
    packed = block.load_word(4 + 4 * index)
    upper_groups = block.load_word(12) >> 4 * index & _LOW_4_BITS | packed >> 2 & 0x30303030
    return group.where("<", 4, packed & 0x3F3F3F3F, upper_groups) >> group % 4 * 8 & 0xFF


def _create_k_quant_format(
    unpack_integers: Callable[[Block, Value, int], Value], max_integer: int
) -> BlockFormat:
    return BlockFormat(
        unpack_integers,
        _load_first_float16,
        max_integer,
        load_offset=lambda block: _load_second_float16(block) * -1.0,
        load_subscale=partial(_load_k_factor, 0),
        load_suboffset=partial(_load_k_factor, 1),
    )


def _unpack_q5_k_integers(block: Block, group: Value, word: int) -> Value:
    return (
        _load_k_nibbles(block, 48, group, word)
        | (block.load_word(16 + word * 4) >> group & LOW_BIT) << 4
    )


def _unpack_q6_k_integers(block: Block, group: Value, word: int) -> Value:
    half, quarter = group // 4, group % 4
    low_word = block.load_word(half * 64 + quarter % 2 * 32 + word * 4)
    low_bits = low_word >> quarter // 2 * 4 & _LOW_4_BITS
    return low_bits | block.load_bit_pairs(128, group, word) << 4


def _load_q6_k_subscale(block: Block, index: Value) -> Value:
    return block.load_bits(192, index, 8).cast("trunc", I8).cast("sext", I32)


def _load_iq4_xs_subscale(block: Block, group: Value) -> Value:
    low_bits = block.load_word(4) >> group * 4 & 15
    high_bits = block.load_word(0) >> 16 + group * 2 & 3
    return (low_bits | high_bits << 4) - 32


def _unpack_int6_integers(block: Block, _: Value, word: int) -> Value:
    """Three words hold 6-bit integers; their bytes' top two bits form a fourth word's integers."""
    stored = [block.load_word(2 + word // 4 * 12 + 4 * index) for index in range(3)]
    if word % 4 < 3:
        return stored[word % 4] & 0x3F3F3F3F
    return (
        stored[0] >> 6 & _LOW_2_BITS
        | stored[1] >> 4 & _LOW_2_BITS << 2
        | stored[2] >> 2 & _LOW_2_BITS << 4
    )


def _load_mxfp4_scale(block: Block) -> Value:
    """Return 2 ** (exponent - 127) / 2, since the values in `_DOUBLED_E2M1` are doubled."""
    exponent = block.load_byte(0)
    subnormal = exponent.make_constant(1 << 21) << (exponent & 1)
    return exponent.where("<", 2, subnormal, exponent - 1 << 23).cast("bitcast", FLOAT)


def _decode_e2m1(codes: Value) -> Value:
    """Return twice the value of each 4-bit float, plus the zero point 12."""
    return lookup_table(codes, [value + 12 for value in _DOUBLED_E2M1])


def _unpack_nvfp4_integers(block: Block, group: Value, word: int) -> Value:
    """Each half group has 8 bytes, whose low nibbles are its first 8 weights."""
    nibbles = block.load_word(4 + group * 16 + word // 4 * 8 + word % 2 * 4)
    return _decode_e2m1(nibbles >> word // 2 % 2 * 4 & _LOW_4_BITS)


def _load_nvfp4_subscale(block: Block, index: Value) -> Value:
    """Return an unsigned E4M3 float in units of 2**-9. The code for NaN, 0x7F, means 0."""
    code = block.load_bits(0, index, 8)
    exponent, mantissa = code >> 3 & 15, code & 7
    return code.where(
        "==", 0x7F, 0, exponent.where("==", 0, mantissa, (mantissa | 8) << exponent >> 1)
    )


def _load_leading_float16(block: Block) -> Value:
    return block.load_float16(0)


def _load_first_float16(block: Block) -> Value:
    return block.load_paired_float16(0, 0)


def _load_second_float16(block: Block) -> Value:
    return block.load_paired_float16(0, 1)


BLOCK_FORMATS = {
    "Q4_0": BlockFormat(
        lambda b, _, word: b.load_nibbles(2, word), _load_leading_float16, 15, zero_point=8
    ),
    "Q4_1": BlockFormat(
        lambda b, _, word: b.load_nibbles(4, word),
        _load_first_float16,
        15,
        load_offset=_load_second_float16,
    ),
    "Q5_0": BlockFormat(
        lambda b, _, word: _unpack_q5_integers(b, 2, word), _load_leading_float16, 31, zero_point=16
    ),
    "Q5_1": BlockFormat(
        lambda b, _, word: _unpack_q5_integers(b, 4, word),
        _load_first_float16,
        31,
        load_offset=_load_second_float16,
    ),
    "Q8_0": BlockFormat(lambda b, _, word: b.load_word(2 + word * 4), _load_leading_float16, None),
    "Q2_K": BlockFormat(
        lambda b, *indices: b.load_bit_pairs(16, *indices),
        lambda b: b.load_paired_float16(80, 0),
        3,
        load_offset=lambda b: b.load_paired_float16(80, 1) * -1.0,
        load_subscale=lambda b, index: b.load_bits(0, 2 * index, 4),
        load_suboffset=lambda b, index: b.load_bits(0, 2 * index + 1, 4),
        scales_per_group=2,
    ),
    "Q4_K": _create_k_quant_format(lambda b, *indices: _load_k_nibbles(b, 16, *indices), 15),
    "Q5_K": _create_k_quant_format(_unpack_q5_k_integers, 31),
    "Q6_K": BlockFormat(
        _unpack_q6_k_integers,
        lambda b: b.load_float16(208),
        63,
        zero_point=32,
        load_subscale=_load_q6_k_subscale,
        scales_per_group=2,
        short_field_last=True,
    ),
    "IQ4_NL": BlockFormat(
        lambda b, _, word: lookup_table(b.load_nibbles(2, word), _IQ4_NL_VALUES),
        _load_leading_float16,
        None,
    ),
    "IQ4_XS": BlockFormat(
        lambda b, group, word: lookup_table(b.load_nibbles(8 + 16 * group, word), _IQ4_NL_VALUES),
        _load_first_float16,
        None,
        load_subscale=_load_iq4_xs_subscale,
    ),
    "TQ2_0": BlockFormat(
        lambda b, *indices: b.load_bit_pairs(0, *indices),
        lambda b: b.load_float16(64),
        3,
        zero_point=1,
        short_field_last=True,
    ),
    "MXFP4": BlockFormat(
        lambda b, _, word: _decode_e2m1(b.load_nibbles(1, word)),
        _load_mxfp4_scale,
        24,
        zero_point=12,
    ),
    "NVFP4": BlockFormat(
        _unpack_nvfp4_integers,
        lambda b: b.broadcast_float(2.0**-10),
        24,
        zero_point=12,
        load_subscale=_load_nvfp4_subscale,
        scales_per_group=2,
        has_wide_subscales=True,
    ),
    INT6.name: BlockFormat(_unpack_int6_integers, _load_leading_float16, 63, zero_point=32),
}
