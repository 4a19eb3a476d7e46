"""The innermost loops of a matmul with quantized weights, emitted as LLVM vector code.

The registers hold either a few rows' sums or one group's weights, so there are two loops. Both
apply the same arithmetic to a row: a block's groups are summed, and then scaled by the block's
factors. `dot_products.py` has what differs between processors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

from llvmlite import ir

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import define_intrinsic
from tokentiming.backends.cpu.codegen.vectors import (
    FLOAT,
    I32,
    Address,
    Array,
    Value,
    VectorTable,
    allocate_local,
    emit_if_equal,
    emit_loop,
)
from tokentiming.backends.cpu.matmul.activation_quantization import (
    QUANTIZED_GROUP_WORDS,
    SUM_WORDS,
    broadcast_float,
)
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE, Block
from tokentiming.backends.cpu.matmul.dot_products import GetWeights, create_dot_product
from tokentiming.backends.cpu.matmul.transcoding import get_block_format
from tokentiming.checkpoints.tensors import TensorFormat

_WIDTH = isa.INTEGER_PANEL_WIDTH


@cache
def create_integer_tile(format: TensorFormat) -> Any:
    """Create `sums[:row_count] = inputs @ panel`, for quantized `inputs` [group, row, word]."""
    # With 32 registers, only formats with suboffsets gain enough for the longer compilation.
    is_specialized = get_block_format(format).load_suboffset or not isa.HAS_AVX512
    heights = isa.REGISTER_HEIGHTS if is_specialized else range(0)

    @define_intrinsic()
    def multiply_tile(inputs: Array, panel: Array, sums: Array) -> None:
        height = inputs.shape[1]  # or 0, if it is not in `heights`
        height = height.where("<", heights.start, 0, height.where(">=", heights.stop, 0, height))
        with emit_if_equal(height, 0):
            _emit_weight_stationary(format, inputs, panel, sums.start)
        for row_count in heights:
            with emit_if_equal(height, row_count):
                _emit_output_stationary(format, inputs, panel, sums.start, row_count)

    return multiply_tile


def _emit_output_stationary(
    format: TensorFormat, inputs: Array, panel: Array, sums: Address, height: int
) -> None:
    first_row = inputs.shape[1].make_constant(0)
    totals = _Accumulators.allocate_zeroed(first_row, height)
    with emit_loop(panel.shape[0]) as index:
        block = _BlockMultiplier(format, inputs, panel, index)
        products = _Accumulators.allocate_zeroed(first_row, height)
        for group in _emit_group_loop(format, panel, index):
            block.add_group(group, partial(block.unpack_word, group), products)
        block.add_to_totals(products, totals, block.load_factors())
    for row, total in enumerate(totals.load_values()):
        (sums + row * 4 * _WIDTH).store(total)


def _emit_weight_stationary(
    format: TensorFormat, inputs: Array, panel: Array, sums: Address
) -> None:
    row_count, is_one_group = inputs.shape[1], format.block_size == GROUP_SIZE
    # Each row's products in the current block.
    pending = allocate_local(_make_zeros(row_count), isa.INTEGER_TILE_ROWS)
    with emit_loop(row_count) as row:
        for start in (sums, pending):
            _Accumulators.from_address(start, row, 1).store_zeros()
    with emit_loop(panel.shape[0]) as index:
        block = _BlockMultiplier(format, inputs, panel, index)
        factors = block.load_factors() if is_one_group else []
        for group in _emit_group_loop(format, panel, index):
            integers = [block.unpack_word(group, word) for word in range(8)]
            for batch in _emit_row_batches(row_count):
                products = (
                    _Accumulators.allocate_zeroed(*batch)
                    if is_one_group
                    else _Accumulators.from_address(pending, *batch)
                )
                block.add_group(group, integers.__getitem__, products)
                if is_one_group:
                    block.add_to_totals(products, _Accumulators.from_address(sums, *batch), factors)
        if not is_one_group:
            factors = block.load_factors()
            for batch in _emit_row_batches(row_count):
                products = _Accumulators.from_address(pending, *batch)
                block.add_to_totals(products, _Accumulators.from_address(sums, *batch), factors)
                products.store_zeros()


def _emit_group_loop(format: TensorFormat, panel: Array, index: Value) -> Iterator[Value]:
    """Emit a loop over the groups of block `index`, which prefetches one group's bytes for each."""
    start, group_count = panel.get_row_address(index), format.block_size // GROUP_SIZE
    group_bytes = format.block_bytes * isa.INTEGER_PANEL_WIDTH // group_count
    # Scales that end a block are read first, so their distance counts from the block's start.
    scales_offset = group_bytes * group_count * get_block_format(format).short_field_last
    distance = isa.PREFETCH_DISTANCE + scales_offset
    groups_per_step = min(group_count, 2)  # two groups share their bytes
    with emit_loop(index.make_constant(group_count // groups_per_step)) as step:
        for group in (step * groups_per_step + member for member in range(groups_per_step)):
            for line in range(0, group_bytes, isa.CACHE_LINE_BYTES):
                (start + (group * group_bytes + line + distance)).prefetch()
            yield group


def _emit_row_batches(row_count: Value) -> Iterator[tuple[Value, int]]:
    """Emit a loop for each of `isa.BATCH_HEIGHTS`, and yield its first row and its height."""
    first_row = row_count.make_constant(0)
    for height in isa.BATCH_HEIGHTS:
        batch_count = (row_count - first_row) // height
        with emit_loop(batch_count) as batch:
            yield first_row + batch * height, height
        first_row += batch_count * height


@dataclass(frozen=True)
class _Accumulators:
    first_row: Value
    addresses: list[Address]  # of a vector of floats for each row

    @staticmethod
    def allocate_zeroed(first_row: Value, height: int) -> "_Accumulators":
        zeros = _make_zeros(first_row)
        return _Accumulators(first_row, [allocate_local(zeros) for _ in range(height)])

    @staticmethod
    def from_address(start: Address, first_row: Value, height: int) -> "_Accumulators":
        addresses = [start + (first_row + row) * (4 * _WIDTH) for row in range(height)]
        return _Accumulators(first_row, addresses)

    def load_values(self) -> list[Value]:
        return [address.load(FLOAT, _WIDTH) for address in self.addresses]

    def store_zeros(self) -> None:
        for address in self.addresses:
            address.store(_make_zeros(self.first_row))

    def add_product(self, row: int, multiplicand: Value, multiplier: Value) -> None:
        address = self.addresses[row]
        total = multiplicand.multiply_add(multiplier, address.load(FLOAT, _WIDTH))
        address.store(total.add_optimization_barrier())


class _BlockMultiplier:
    """One block of a panel, and the inputs that it multiplies."""

    def __init__(self, format: TensorFormat, inputs: Array, panel: Array, index: Value) -> None:
        self._format = get_block_format(format)
        self._dot_product = create_dot_product(self._format)
        group_count = format.block_size // GROUP_SIZE
        self._inputs, self._first_group = inputs, index * group_count
        self._block = Block(panel.get_row_address(index), 0, _WIDTH)
        self._groups = [index.make_constant(group) for group in range(group_count)]
        self._subscales = VectorTable(list(map(self._load_subscales, self._groups)))

    def unpack_word(self, group: Value, word: int) -> Value:
        # Without the fence, LLVM hoists the loads and spills registers.
        group.builder.fence("acq_rel", "singlethread")
        if self._dot_product.has_unsigned_weights:
            return self._format.unpack_unsigned(self._block, group, word)
        return self._format.unpack_integers(self._block, group, word)

    def load_factors(self) -> list[Value]:
        """Return the scale and, if the format has one, the offset and each suboffset."""
        format, block = self._format, self._block
        if not format.load_offset:
            return [format.load_scale(block)]
        suboffsets = (
            format.load_suboffset(block, index) if format.load_suboffset else _make_ones(index)
            for group in self._groups
            for index in format.list_scale_indices(group)
        )
        return [
            format.load_scale(block),
            format.load_offset(block),
            *(suboffset.cast("sitofp", FLOAT) for suboffset in suboffsets),
        ]

    def add_group(self, group: Value, get_weights: GetWeights, products: _Accumulators) -> None:
        subscales = (
            [self._subscales[group, half] for half in range(self._format.scales_per_group)]
            if self._format.load_subscale
            else [self._dot_product.convert_subscale(_make_ones(group))]
        )
        rows = self._get_input_addresses(group, products)
        for term in self._dot_product.multiply_group(get_weights, subscales, rows):
            products.add_product(*term)

    def add_to_totals(
        self, products: _Accumulators, totals: _Accumulators, factors: list[Value]
    ) -> None:
        """Add the block's `products` and offsets to `totals`. `factors` is from `load_factors`."""
        terms = [products]
        if suboffsets := factors[2:]:
            terms.append(_Accumulators.allocate_zeroed(totals.first_row, len(totals.addresses)))
            parts = product(self._groups, SUM_WORDS[: self._format.scales_per_group])
            for (group, sum_word), suboffset in zip(parts, suboffsets, strict=True):
                for row, inputs in enumerate(self._get_input_addresses(group, totals)):
                    terms[1].add_product(row, broadcast_float(inputs, sum_word), suboffset)
        for row, address in enumerate(totals.addresses):
            total = address.load(FLOAT, _WIDTH)
            for term, factor in zip(terms, factors, strict=False):
                total = term.load_values()[row].multiply_add(factor, total)
            address.store(total)

    def _get_input_addresses(self, group: Value, rows: _Accumulators) -> list[Address]:
        row_bytes = 4 * QUANTIZED_GROUP_WORDS
        start = self._inputs.get_row_address(self._first_group + group) + rows.first_row * row_bytes
        return [start + row * row_bytes for row in range(len(rows.addresses))]

    def _load_subscales(self, group: Value) -> list[Value]:
        load_subscale = self._format.load_subscale
        return [
            self._dot_product.convert_subscale(load_subscale(self._block, index))
            for index in self._format.list_scale_indices(group)
            if load_subscale
        ]


def _make_zeros(builder_source: Value) -> Value:
    """Return negative zeros, so that LLVM may eliminate the first addition."""
    return Value(builder_source.builder, ir.VectorType(FLOAT, _WIDTH)([-0.0] * _WIDTH))


def _make_ones(builder_source: Value) -> Value:
    return Value(builder_source.builder, ir.VectorType(I32, _WIDTH)([1] * _WIDTH))
