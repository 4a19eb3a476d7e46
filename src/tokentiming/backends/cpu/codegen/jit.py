"""JIT compilation of kernels.

A kernel is a function `(task_index, task_count, *arguments)` that runs one task of an operation.
A tile kernel is a function `(rows, columns, *arguments)` that runs an operation on two ranges.
All kernels share one C signature, so that a `Program` can call any of them without Python.
"""

import inspect
import zlib
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from tokentiming.arrays import Ints
from tokentiming.backends.cpu.codegen.vectors import I8, I64, Address, Array, Value
from tokentiming.kernel_cache import enable_disk_cache

# Numba's disk cache detects changes to a function's own file only, not to its callees' files.
_SOURCE_PATHS = sorted(Path(__file__).parents[1].rglob("*.py"))
SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))
# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}

# (dtype, ndim, layout) of an array, or a scalar's type.
type ArgumentType = tuple[np.dtype[Any], int, str] | type[int] | type[float]


function: Any
unpack: Any


def _call_kernel(words: Any, task_index: int, task_count: int) -> None:
    function(task_index, task_count, *unpack(words))  # noqa: F821


def _call_tile_kernel(words: Any, rows: int, columns: int) -> None:
    """A range is its start and its stop, as the halves of one word."""
    row_range = range(rows & 0xFFFFFFFF, rows >> 32)
    function(row_range, range(columns & 0xFFFFFFFF, columns >> 32), *unpack(words))  # noqa: F821


class Kernel:
    """A kernel, compiled on first use for each tuple of argument types."""

    _entry_code = _call_kernel.__code__

    def __init__(self, function: Callable[..., None], *variant: object) -> None:
        self._function = compile_helper(function, *variant)
        self._compiled: dict[tuple[ArgumentType, ...], CFunc] = {}

    def get_address(
        self, argument_types: tuple[ArgumentType, ...], on_compile: Callable[[], object]
    ) -> int:
        if argument_types not in self._compiled:
            # As globals, `function` and `unpack` are not in Numba's cache key, where they would
            # differ in each process.
            entry_globals = {
                "__name__": __name__,
                "function": self._function,
                "unpack": _create_unpacker(argument_types),
            }
            entry = FunctionType(self._entry_code, entry_globals)
            key = zlib.crc32(
                repr((self._function.__qualname__, argument_types)).encode(), SOURCE_CHECKSUM
            )
            entry.__qualname__ = f"{self._function.__name__}_{key:08x}"
            signature = (types.CPointer(types.int64), types.int64, types.int64), types.void
            compiled = enable_disk_cache(CFunc(entry, signature, {}, dict(_OPTIONS)))
            compiled.compile()
            self._compiled[argument_types] = compiled
            if not compiled.cache_hits:
                on_compile()
        return cast(int, self._compiled[argument_types].address)


class TileKernel(Kernel):
    _entry_code = _call_tile_kernel.__code__


def _create_unpacker(argument_types: tuple[ArgumentType, ...]) -> Any:
    """Create an intrinsic that decodes one 64-bit word per argument.

    A word is a scalar's bits, or the address of an array's descriptor: data, shape and strides.
    """
    scalar_types: dict[ArgumentType, Any] = {int: types.int64, float: types.float64}
    numba_types = [
        types.Array(numba.from_dtype(argument_type[0]), *argument_type[1:])
        if isinstance(argument_type, tuple)
        else scalar_types[argument_type]
        for argument_type in argument_types
    ]

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        def load_argument(word: Address, numba_type: Any) -> Any:
            if not isinstance(numba_type, types.Array):
                return word.load(context.get_value_type(numba_type)).raw
            descriptor = Address(builder, word.load(I8.as_pointer()).raw)
            sizes = [(descriptor + 8 * (1 + i)).load(I64).raw for i in range(2 * numba_type.ndim)]
            array = context.make_array(numba_type)(context, builder)
            item_type = context.get_data_type(numba_type.dtype)
            data = descriptor.load(item_type.as_pointer()).raw
            item_size = context.get_abi_sizeof(item_type)
            populate_array(
                array, data, sizes[: numba_type.ndim], sizes[numba_type.ndim :], item_size, None
            )
            return array._getvalue()

        words = Address(builder, values[0])
        arguments = [
            load_argument(words + 8 * index, numba_type)
            for index, numba_type in enumerate(numba_types)
        ]
        return context.make_tuple(builder, signature.return_type, arguments)

    return intrinsic(lambda _, words: (types.Tuple(numba_types)(words), generate_ir))


def compile_helper[Function: Callable[..., Any]](
    function: Function, *variant: object, **options: Any
) -> Function:
    """Compile a function that kernels call. `variant` gives each closure a distinct symbol."""
    function.__qualname__ += f"_{zlib.crc32(repr(variant).encode()):08x}"
    return cast(Function, numba.njit(**_OPTIONS, no_cfunc_wrapper=True, **options)(function))


def define_intrinsic(return_type: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a function that emits LLVM IR. Each of its arguments is an `Array` or a `Value`."""

    def wrap_emitter(emit: Callable[..., Any]) -> Any:
        def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            operands = [
                Array(context, builder, numba_type, raw)
                if isinstance(numba_type, types.Array)
                else Value(builder, raw)
                for numba_type, raw in zip(signature.args, values, strict=True)
            ]
            result = emit(*operands)
            if isinstance(result, tuple):
                return context.make_tuple(builder, return_type, [value.raw for value in result])
            return context.get_dummy_value() if result is None else result.raw

        def resolve_types(_: Any, *arguments: Any) -> Any:
            return return_type(*arguments), generate_ir

        context_parameter = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [context_parameter, *inspect.signature(emit).parameters.values()]
        cast(Any, resolve_types).__signature__ = inspect.Signature(parameters)
        return intrinsic(resolve_types)

    return wrap_emitter


@compile_helper
def get_task_range(item_count: int, task_index: int, task_count: int) -> range:
    """Return the contiguous range of `item_count` items that task `task_index` processes."""
    return range(item_count * task_index // task_count, item_count * (task_index + 1) // task_count)


@compile_helper
def select_units(columns: range, first_column: int, unit: int, unit_count: int) -> range:
    """Of `unit_count` units from `first_column` on, return those that start in `columns`."""
    start, stop = columns.start - first_column, columns.stop - first_column
    return range(max(-(-start // unit), 0), min(-(-stop // unit), unit_count))


def create_stack_allocator(dtype: type[np.generic], *shape: int) -> Any:
    """Create an intrinsic that allocates an uninitialized array of `shape` on the stack."""
    array_type = types.Array(numba.from_dtype(np.dtype(dtype)), len(shape), "C")

    def generate_ir(context: Any, builder: ir.IRBuilder, _signature: Any, _values: Any) -> Any:
        template, array = np.empty(shape, dtype), context.make_array(array_type)(context, builder)
        data = cgutils.alloca_once(builder, context.get_data_type(array_type.dtype), template.size)
        data.align = 64
        sizes, strides = (list(map(I64, values)) for values in (template.shape, template.strides))
        populate_array(array, data, sizes, strides, template.itemsize, None)
        return array._getvalue()

    return intrinsic(lambda _: (array_type(), generate_ir))


def _resolve_array_view(_typing: Any, address: Any, element: Any, shape: Any) -> Any:
    array_type = types.Array(element.dtype, len(shape), "C")

    def generate_ir(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        item_type = context.get_data_type(array_type.dtype)
        sizes = cgutils.unpack_tuple(builder, values[2])
        item_size = I64(context.get_abi_sizeof(item_type))
        strides = list(accumulate(reversed(sizes[1:]), builder.mul, initial=item_size))[::-1]
        data = builder.inttoptr(values[0], item_type.as_pointer())
        populate_array(array, data, sizes, strides, item_size, None)
        return array._getvalue()

    return array_type(address, element, types.UniTuple(types.int64, len(shape))), generate_ir


# Usage: view_array_at(address, np.float32, (row_count, width))
view_array_at = intrinsic(_resolve_array_view)


@define_intrinsic()
def call_function(address: Value, first: Value, second: Value, third: Value) -> None:
    """Call the C function at `address`, whose arguments each fit a register."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * 3)
    function_pointer = address.builder.inttoptr(address.raw, signature.as_pointer())
    address.builder.call(function_pointer, [first.raw, second.raw, third.raw])


@compile_helper
def run_tile_kernels(calls: Ints, rows: range, columns: range) -> None:
    """Each row of `calls` has the addresses of a `TileKernel` and of its arguments."""
    row_word, column_word = rows.start | rows.stop << 32, columns.start | columns.stop << 32
    for index in range(len(calls)):
        call_function(calls[index, 0], calls[index, 1], row_word, column_word)
