"""The layout of packed weights, and the kernels that write and read it.

A panel holds the rows of `panel_width` outputs, block by block. A block has the same bytes as in
its file, split into fields of at most one word, and each field is interleaved across the outputs.
"""

from dataclasses import dataclass
from functools import cache
from itertools import batched, groupby
from operator import itemgetter
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    TileKernel,
    create_stack_allocator,
    define_intrinsic,
    get_task_range,
)
from tokentiming.backends.cpu.codegen.vectors import (
    FLOAT,
    I8,
    I32,
    Address,
    Array,
    Value,
    emit_loop,
    transpose_vectors,
)
from tokentiming.backends.cpu.matmul.blocks import GROUP_SIZE, Block
from tokentiming.backends.cpu.matmul.transcoding import TRANSCODERS, get_block_format
from tokentiming.backends.cpu.matmul.weight_quantization import write_int6_block
from tokentiming.checkpoints.tensors import BF16, MXFP4, TensorFormat

type Panels = NDArray[np.uint8]  # [panel, block, bytes]

_TRANSPOSE_ROWS = 8
_CHUNK_BYTES = 512  # of one row at a time, so that the destination stays in the L1 cache


@dataclass(frozen=True)
class PanelLayout:
    format: TensorFormat
    panel_width: int  # outputs per panel
    block_weights: int
    block_bytes: int
    fields: tuple[tuple[int, int], ...]  # (offset, size) of each field, in bytes
    is_paired: bool = False  # two bfloat16 share a field

    @staticmethod
    @cache
    def from_format(format: TensorFormat) -> "PanelLayout":
        if format.is_float:
            paired, size = format == BF16 and isa.HAS_BF16_DOT, GROUP_SIZE * format.block_bytes
            field_bytes = 4 if paired else format.block_bytes
            fields = tuple((offset, field_bytes) for offset in range(0, size, field_bytes))
            return PanelLayout(format, isa.PANEL_WIDTH, GROUP_SIZE, size, fields, paired)
        remainder_bytes = format.block_bytes % 4
        is_last = (TRANSCODERS.get(format.name) or get_block_format(format)).short_field_last
        words = [
            (offset, 4)
            for offset in range(0 if is_last else remainder_bytes, format.block_bytes - 3, 4)
        ]
        short = (
            [(format.block_bytes - remainder_bytes if is_last else 0, remainder_bytes)]
            if remainder_bytes
            else []
        )
        return PanelLayout(
            format, isa.INTEGER_PANEL_WIDTH, format.block_size, format.block_bytes, (*short, *words)
        )

    def get_packed_shape(self, output_count: int, input_count: int) -> tuple[int, int, int]:
        return (
            -(-output_count // self.panel_width),
            -(-input_count // self.block_weights),
            self.panel_width * self.block_bytes,
        )

    def get_field_addresses(
        self, unpacked: Address, packed: Address, lane: Value
    ) -> list[tuple[Address, Address, Any]]:
        """Return each field's address in an unpacked block and in a packed block, and its type."""
        return [
            (
                unpacked + offset,
                packed + offset * self.panel_width + lane * size,
                ir.IntType(8 * size),
            )
            for offset, size in self.fields
        ]

    def scatter_block(self, unpacked: Address, packed: Address, lane: Value) -> None:
        for source, target, field_type in self.get_field_addresses(unpacked, packed, lane):
            target.store(source.load(field_type))

    def scatter_rows(self, rows: list[Address], packed: Address, lane: Value) -> None:
        """`scatter_block` for adjacent lanes. Fields of equal size are transposed in registers."""
        for size, same_size_fields in groupby(self.fields, itemgetter(1)):
            for offsets in batched((offset for offset, _ in same_size_fields), 32 // size):
                vectors = [
                    (row + offsets[0]).load(ir.IntType(8 * size), len(offsets)) for row in rows
                ]
                for offset, column in zip(offsets, transpose_vectors(vectors), strict=True):
                    (packed + offset * self.panel_width + lane * size).store(column)


def _create_block_scatterer(layout: PanelLayout) -> Any:
    @define_intrinsic()
    def scatter_blocks(rows: Array, block: Value, packed: Array, lane: Value) -> None:
        """Pack `block` of the _TRANSPOSE_ROWS rows from `lane` on. The last row pads a panel."""
        last_row = rows.shape[0] - 1
        starts = [
            rows.get_row_address(last_row.where(">", lane + row, lane + row, last_row))
            + block * layout.block_bytes
            for row in range(_TRANSPOSE_ROWS)
        ]
        layout.scatter_rows(starts, packed.start, lane)

    return scatter_blocks


@cache
def get_block_copy_kernel(format: TensorFormat) -> Kernel:
    """Return a kernel that packs rows already in `format`, without changing their blocks."""
    layout = PanelLayout.from_format(format)
    width, chunk_blocks = layout.panel_width, _CHUNK_BYTES // layout.block_bytes
    scatter_blocks = _create_block_scatterer(layout)

    def copy_blocks(
        task_index: int, task_count: int, rows: NDArray[np.uint8], panels: Panels
    ) -> None:
        block_count = panels.shape[1]
        for panel in get_task_range(len(panels), task_index, task_count):
            for first_block in range(0, block_count, chunk_blocks):
                for lane in range(0, min(width, len(rows) - panel * width), _TRANSPOSE_ROWS):
                    for block in range(first_block, min(first_block + chunk_blocks, block_count)):
                        scatter_blocks(rows[panel * width :], block, panels[panel, block], lane)

    return Kernel(copy_blocks, format)


@cache
def get_transcoding_kernel(format: TensorFormat) -> Kernel:
    """Return a kernel that packs rows in `format` as the target of its `Transcoder`."""
    layout = PanelLayout.from_format(format)
    width, scatter_blocks = layout.panel_width, _create_block_scatterer(layout)
    allocate_block = create_stack_allocator(np.uint8, width * layout.block_bytes)

    @define_intrinsic()
    def transcode_block(source: Array, target: Array) -> None:
        blocks = Block(source.start, 0, width), Block(target.start, 0, width)
        TRANSCODERS[format.name].transcode_block(*blocks)

    def transcode_blocks(
        task_index: int, task_count: int, rows: NDArray[np.uint8], panels: Panels
    ) -> None:
        interleaved = allocate_block()
        for panel in get_task_range(len(panels), task_index, task_count):
            for block in range(panels.shape[1]):
                for lane in range(0, width, _TRANSPOSE_ROWS):
                    scatter_blocks(rows[panel * width :], block, interleaved, lane)
                transcode_block(interleaved, panels[panel, block])

    return Kernel(transcode_blocks, format)


@cache
def get_row_conversion_kernel(source: TensorFormat, target: TensorFormat) -> Kernel:
    """Return a kernel that packs strided float rows in `source` as `target`: floats or int6."""
    layout = PanelLayout.from_format(target)
    width = layout.panel_width
    chunk_blocks = _CHUNK_BYTES // source.block_bytes // GROUP_SIZE
    widen = get_float32_decoder(source)
    allocate_values = create_stack_allocator(np.float32, GROUP_SIZE)
    allocate_block = create_stack_allocator(np.uint8, layout.block_bytes)

    @define_intrinsic()
    def encode_block(values: Array, unpacked: Array, packed: Array, lane: Value) -> None:
        floats = values.start.load(FLOAT, GROUP_SIZE)
        if target.is_float:
            unpacked.start.store(floats.to_format_bits(target))
        else:
            write_int6_block(floats, unpacked.start)
        layout.scatter_block(unpacked.start, packed.start, lane)

    def convert_rows(task_index: int, task_count: int, rows: NDArray[Any], panels: Panels) -> None:
        values, unpacked, block_count = allocate_values(), allocate_block(), panels.shape[1]
        for panel in get_task_range(len(panels), task_index, task_count):
            for first_block in range(0, block_count, chunk_blocks):
                for lane in range(min(width, len(rows) - panel * width)):
                    for block in range(first_block, min(first_block + chunk_blocks, block_count)):
                        remaining = rows[panel * width + lane, block * GROUP_SIZE :]
                        for k in range(GROUP_SIZE):
                            values[k] = widen(remaining[k]) if k < len(remaining) else np.float32(0)
                        encode_block(values, unpacked, panels[panel, block], lane)

    return Kernel(convert_rows, source, target)


_MXFP4_WIDTH = PanelLayout.from_format(MXFP4).panel_width
_allocate_mxfp4_block = create_stack_allocator(np.uint8, MXFP4.block_bytes)


@define_intrinsic()
def _interleave_block(
    pairs: Array, scale: Value, unpacked: Array, packed: Array, lane: Value
) -> None:
    """A byte holds two adjacent weights in safetensors, and two weights 16 apart in GGUF."""
    stored = pairs.start.load(I8, 16)
    low_nibbles, high_nibbles = (
        (stored & 15).shuffle(
            [first + index // 2 + index % 2 * 16 for index in range(16)], stored >> 4
        )
        for first in (0, 8)
    )
    unpacked.start.store(scale)
    (unpacked.start + 1).store(low_nibbles | high_nibbles << 4)
    PanelLayout.from_format(MXFP4).scatter_block(unpacked.start, packed.start, lane)


@Kernel
def pack_split_mxfp4(
    task_index: int,
    task_count: int,
    rows: NDArray[np.uint8],
    scales: NDArray[np.uint8],
    panels: Panels,
) -> None:
    """Pack rows of `SPLIT_MXFP4` as MXFP4, with no change to any weight."""
    unpacked = _allocate_mxfp4_block()
    for row in get_task_range(len(rows), task_index, task_count):
        panel, lane = panels[row // _MXFP4_WIDTH], row % _MXFP4_WIDTH
        for block in range(len(panel)):
            _interleave_block(
                rows[row, 16 * block :], scales[row, block], unpacked, panel[block], lane
            )


@cache
def get_row_lookup_kernel(format: TensorFormat) -> TileKernel:
    """Return a kernel that dequantizes rows, so that the embedding and head can share a matrix."""
    layout = PanelLayout.from_format(format)
    width = layout.panel_width
    block_weights = layout.block_weights
    allocate_block = create_stack_allocator(np.uint8, layout.block_bytes)

    @define_intrinsic()
    def decode_block(packed: Array, lane: Value, unpacked: Array, out: Array) -> None:
        if not format.is_float:
            return _dequantize_block(
                format,
                Block(packed.start, lane, 1),
                out.start,
                lane.make_constant(block_weights // GROUP_SIZE),
            )
        for target, source, field_type in layout.get_field_addresses(
            unpacked.start, packed.start, lane
        ):
            target.store(source.load(field_type))
        out.start.store(
            unpacked.start.load(ir.IntType(8 * format.block_bytes), GROUP_SIZE).to_float32(format)
        )

    def lookup_rows(
        rows: range, columns: range, panels: Panels, row_indices: Ints, out: Floats
    ) -> None:
        unpacked = allocate_block()
        for row in rows:
            panel, lane = panels[row_indices[row] // width], row_indices[row] % width
            for block in range(len(panel)):
                decode_block(panel[block], lane, unpacked, out[row, block * block_weights :])

    return TileKernel(lookup_rows, format)


def _dequantize_block(format: TensorFormat, block: Block, out: Address, group_count: Value) -> None:
    block_format = get_block_format(format)
    with emit_loop(group_count) as group:
        indices = block_format.list_scale_indices(group)
        for index, words in zip(indices, batched(range(8), 8 // len(indices)), strict=True):
            scale = block_format.compute_scale(block, index).shuffle([0] * 4)
            offset = block_format.compute_offset(block, index)
            for word in words:
                integers = block_format.unpack_integers(block, group, word).view(I8)
                floats = (integers.cast("sext", I32) - block_format.zero_point).cast(
                    "sitofp", FLOAT
                )
                weights = floats * scale + (offset.shuffle([0] * 4) if offset else 0.0)
                (out + 16 * (8 * group + word)).store(weights)


@cache
def get_float32_decoder(format: TensorFormat) -> Any:
    """Return an intrinsic that converts the bits of a float in `format` to float32."""
    return define_intrinsic(types.float32)(lambda bits: bits.to_float32(format))


@cache
def get_float32_encoder(format: TensorFormat) -> Any:
    return define_intrinsic(types.uint32 if format.block_bytes == 4 else types.uint16)(
        lambda x: x.to_format_bits(format)
    )
