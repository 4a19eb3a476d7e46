"""LLVM values with Python's operators, so that emitted code reads like arithmetic."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tokentiming.backends.cpu.codegen import isa
from tokentiming.checkpoints.tensors import BF16, F32, TensorFormat

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT, HALF = ir.FloatType(), ir.HalfType()
_FLOAT16_MAX = 65504.0


class Value:
    """An LLVM scalar or vector. A Python number as an operand is broadcast to every lane."""

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int | None = getattr(raw.type, "count", None)
        self.element = raw.type.element if self.lanes else raw.type

    def __add__(self, other: "Operand") -> "Value":
        return self._emit_binary("fadd" if self.element == FLOAT else "add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._emit_binary("fsub" if self.element == FLOAT else "sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._emit_binary("fmul" if self.element == FLOAT else "mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._emit_binary("fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._emit_binary("udiv", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._emit_binary("urem", other)

    def __radd__(self, other: int) -> "Value":
        return self + other

    def __rmul__(self, other: int) -> "Value":
        return self * other

    def __and__(self, other: "Operand") -> "Value":
        return self._emit_binary("and_", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._emit_binary("or_", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._emit_binary("xor", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._emit_binary("shl", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._emit_binary("lshr", other)

    def make_constant(self, number: "Operand | list[int]") -> "Value":
        """Convert `number` to this value's type. A scalar, such as a loop index, is broadcast."""
        if isinstance(number, Value):
            is_index = self.lanes and not number.lanes
            return (
                number.cast("trunc", self.element).broadcast(self.lanes or 1)
                if is_index
                else number
            )
        lanes = [number] * self.lanes if self.lanes and not isinstance(number, list) else number
        return Value(self.builder, self.raw.type(lanes))

    def where(
        self, comparison: str, other: "Operand", then: "Operand", otherwise: "Value"
    ) -> "Value":
        compare = self.builder.fcmp_ordered if self.element == FLOAT else self.builder.icmp_signed
        condition = compare(comparison, self.raw, self.make_constant(other).raw)
        return self._wrap_value(
            self.builder.select(condition, otherwise.make_constant(then).raw, otherwise.raw)
        )

    def cast(self, opcode: str, element: ir.Type) -> "Value":
        """Cast each lane with the LLVM `opcode`: bitcast, zext, sext, trunc, sitofp and so on."""
        llvm_type = ir.VectorType(element, self.lanes) if self.lanes else element
        return self._wrap_value(getattr(self.builder, opcode)(self.raw, llvm_type))

    def view(self, element: ir.IntType) -> "Value":
        """Reinterpret the bits as a vector of `element` integers."""
        lanes = (self.lanes or 1) * self.element.width // element.width
        return self._wrap_value(self.builder.bitcast(self.raw, ir.VectorType(element, lanes)))

    def shuffle(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return self._wrap_value(self.builder.shuffle_vector(self.raw, (second or self).raw, order))

    def broadcast(self, lanes: int) -> "Value":
        """Broadcast this scalar to a vector of `lanes` lanes."""
        single_lane = self.builder.insert_element(
            ir.VectorType(self.element, 1)(None), self.raw, I32(0)
        )
        return self._wrap_value(single_lane).shuffle([0] * lanes)

    def call_intrinsic(self, name: str, *others: "Value", result: ir.Type | None = None) -> "Value":
        """Call an LLVM intrinsic. A trailing `*` in `name` expands to this value's type suffix."""
        if "*" in name:
            name = name.replace(
                "*", f"v{self.lanes}" * bool(self.lanes) + self.element.intrinsic_name
            )
        arguments = [value.raw for value in (self, *others)]
        signature = ir.FunctionType(result or self.raw.type, [value.type for value in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._wrap_value(self.builder.call(function, arguments))

    def gather_words(self, table: Sequence[int]) -> "Value":
        """Return `table[index]` for the 32-bit index in each lane."""
        builder, lanes = self.builder, self.lanes or 1
        name = f"table_{zlib.crc32(repr(table).encode()):08x}"
        constant = builder.module.globals.get(name) or cgutils.global_constant(
            builder, name, ir.ArrayType(I32, len(table))(list(table))
        )
        addresses = self.cast("zext", I64) * 4 + self._wrap_value(builder.ptrtoint(constant, I64))
        alignment, mask = I32(4), ir.VectorType(ir.IntType(1), lanes)([1] * lanes)
        pointers = addresses.cast("inttoptr", I32.as_pointer())
        return pointers.call_intrinsic(
            f"llvm.masked.gather.v{lanes}i32.v{lanes}p0",
            *map(self._wrap_value, (alignment, mask, self.raw)),
            result=self.raw.type,
        )

    def map_registers(self, function: Callable[..., "Value"], *others: "Value") -> "Value":
        """Apply `function` to each register of this vector and `others`, and join the results.

        LLVM splits a wide vector for its own instructions, but not for a processor's intrinsics.
        """
        lane_bits = 32 if self.element == FLOAT else self.element.width
        count = max((self.lanes or 1) * lane_bits // (32 * isa.INTEGER_LANES), 1)
        registers = zip(*(value._split_lanes(count) for value in (self, *others)), strict=True)
        parts = [function(*operands) for operands in registers]
        while len(parts) > 1:
            lanes = range(2 * (parts[0].lanes or 0))
            parts = [first.shuffle(lanes, second) for first, second in batched(parts, 2)]
        return parts[0]

    def add_optimization_barrier(self) -> "Value":
        """Pass this vector through empty inline assembly, so that LLVM cannot reorder its sums."""

        def emit_barrier(register: Value) -> Value:
            signature = ir.FunctionType(register.raw.type, [register.raw.type])
            barrier = self.builder.asm(signature, "", "=v,0", [register.raw], side_effect=True)
            return self._wrap_value(barrier)

        return self.map_registers(emit_barrier) if isa.HAS_PAIR_SUMS else self

    def multiply_add(self, factor: "Value", addend: "Value") -> "Value":
        return self.call_intrinsic("llvm.fmuladd.*", factor, addend)

    def to_float32(self, format: TensorFormat) -> "Value":
        """Convert the bits of floats in `format` to float32."""
        if format == F32:
            return self.cast("bitcast", FLOAT)
        if format == BF16:
            return (self.cast("zext", I32) << 16).cast("bitcast", FLOAT)
        if isa.HAS_FLOAT16:
            return self.cast("bitcast", HALF).cast("fpext", FLOAT)
        # LLVM would call a library that Numba lacks. Shift the fields, then rebias the exponent.
        return (self.cast("sext", I32) << 13 & ~(7 << 28)).cast("bitcast", FLOAT) * 2.0**112

    def to_format_bits(self, format: TensorFormat) -> "Value":
        """Return the bits of the nearest float in `format`, ties to even. Float16 saturates."""
        if format == F32:
            return self.cast("bitcast", I32)
        if format == BF16:
            return _shift_right_rounded(self.cast("bitcast", I32), 16).cast("trunc", I16)
        clamped = self.where(">", _FLOAT16_MAX, _FLOAT16_MAX, self)
        clamped = clamped.where("<", -_FLOAT16_MAX, -_FLOAT16_MAX, clamped)
        if isa.HAS_FLOAT16:
            return clamped.cast("fptrunc", HALF).cast("bitcast", I16)
        bits = (clamped * 2.0**-112).cast("bitcast", I32)
        return (_shift_right_rounded(bits, 13) & 0x7FFF | bits >> 16 & 0x8000).cast("trunc", I16)

    def _split_lanes(self, part_count: int) -> list["Value"]:
        lanes = range(self.lanes or 1)
        return [self.shuffle(part) for part in batched(lanes, len(lanes) // part_count)]

    def _emit_binary(self, name: str, other: "Operand") -> "Value":
        return self._wrap_value(
            getattr(self.builder, name)(self.raw, self.make_constant(other).raw)
        )

    def _wrap_value(self, raw: Any) -> "Value":
        return Value(self.builder, raw)


type Operand = Value | int | float


def _shift_right_rounded(bits: Value, bit_count: int) -> Value:
    return (bits + ((1 << bit_count - 1) - 1) + (bits >> bit_count & 1)) >> bit_count


def transpose_vectors(rows: list[Value]) -> list[Value]:
    """Return the columns of `rows`, whose count is a power of two, by repeated interleaving."""
    row_count = len(rows)
    while half := len(rows) // 2:
        width = rows[0].lanes or 0
        order = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
        rows = [
            first.shuffle(order, second) for first, second in zip(rows, rows[half:], strict=False)
        ]
    return [
        rows[0].shuffle(range(start, start + row_count))
        for start in range(0, rows[0].lanes or 0, row_count)
    ]


class Address:
    """A pointer with byte-offset arithmetic."""

    def __init__(self, builder: ir.IRBuilder, pointer: Any) -> None:
        self.builder, self.raw = builder, builder.bitcast(pointer, I8.as_pointer())

    def __add__(self, offset: Value | int) -> "Address":
        raw = offset.raw if isinstance(offset, Value) else I64(offset)
        return Address(self.builder, self.builder.gep(self.raw, [raw]))

    def load(self, element: ir.Type, lanes: int | None = None) -> Value:
        llvm_type = ir.VectorType(element, lanes) if lanes else element
        pointer = self.builder.bitcast(self.raw, llvm_type.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def store(self, value: Value) -> None:
        pointer = self.builder.bitcast(self.raw, value.raw.type.as_pointer())
        self.builder.store(value.raw, pointer, align=1)

    def prefetch(self) -> None:
        signature = ir.FunctionType(ir.VoidType(), [self.raw.type, I32, I32, I32])
        prefetch_intrinsic = cgutils.get_or_insert_function(
            self.builder.module, signature, "llvm.prefetch.p0"
        )
        locality = I32(4 - isa.PREFETCH_LEVEL)
        self.builder.call(prefetch_intrinsic, [self.raw, I32(0), locality, I32(1)])


def allocate_local(initial_value: Value, count: int = 1) -> Address:
    """Allocate a variable that LLVM promotes to registers, or a stack array of `count` values."""
    pointer = cgutils.alloca_once(initial_value.builder, initial_value.raw.type, count)
    initial_value.builder.store(initial_value.raw, pointer)
    return Address(initial_value.builder, pointer)


class VectorTable:
    """Rows of vectors on the stack, which can be indexed at run time."""

    def __init__(self, rows: list[list[Value]]) -> None:
        self._columns = [
            cgutils.alloca_once(vector.builder, vector.raw.type, len(rows)) for vector in rows[0]
        ]
        for index, row in enumerate(rows):
            for column, value in zip(self._columns, row, strict=True):
                value.builder.store(value.raw, value.builder.gep(column, [I64(index)]))

    def __getitem__(self, key: tuple[Value, int]) -> Value:
        builder, (row, column) = key[0].builder, key
        return Value(builder, builder.load(builder.gep(self._columns[column], [row.raw])))


class Array:
    """A Numba array argument of an intrinsic."""

    def __init__(self, context: Any, builder: ir.IRBuilder, array_type: Any, raw: Any) -> None:
        array = context.make_array(array_type)(context, builder, raw)
        self.start = Address(builder, array.data)
        self.shape, self.strides = (
            [
                Value(builder, size)
                for size in cgutils.unpack_tuple(builder, dimensions, array_type.ndim)
            ]
            for dimensions in (array.shape, array.strides)
        )

    def get_row_address(self, index: Value | int) -> Address:
        return self.start + self.strides[0] * index


def emit_if_equal(value: Value, expected: int) -> Any:
    """Return a context whose emitted code runs only if `value == expected`."""
    is_equal = value.builder.icmp_signed("==", value.raw, value.make_constant(expected).raw)
    return value.builder.if_then(is_equal)


@contextmanager
def emit_loop(count: Value) -> Iterator[Value]:
    """Emit a loop with unrolling disabled. Unrolling spills registers and doubles a tile's time."""
    builder = count.builder
    with cgutils.for_range(builder, count.raw) as ir_loop:
        yield Value(builder, ir_loop.index)
        last_block = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop_id = ir.MDValue(module, (), name=str(len(module.metadata)))
    loop_id.operands = (loop_id, hint)  # LLVM identifies a loop by this self-reference
    last_block.terminator.set_metadata("llvm.loop", loop_id)
