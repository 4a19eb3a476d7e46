"""The requests of a forward pass, their rotary embedding, and writing to their KV caches."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.block_table import BlockTable
from tokentiming.backends.cpu.codegen.isa import PANEL_WIDTH
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    TileKernel,
    compile_helper,
    define_intrinsic,
    get_task_range,
    select_units,
    view_array_at,
)
from tokentiming.backends.cpu.codegen.vectors import I8, I32, Value
from tokentiming.backends.cpu.kernels.rowwise import f32
from tokentiming.backends.cpu.kv_cache import (
    KEY_SCALES,
    VALUE_SCALES,
    PanelCache,
    create_head_accessor,
)
from tokentiming.backends.cpu.matmul.float_tile import INT8
from tokentiming.backends.cpu.matmul.panels import get_float32_encoder
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.cache import BLOCK_LENGTH, SlotLayout

# One request's cache and `SlotLayout` in a forward pass. The first three fields are addresses.
# `blocks` is `BlockTable.addresses`.
# `visible` is `attention_mask`, `shared` is `shared_length`, and `long` is the cache's `is_long`.
_REQUEST_FIELDS = "blocks visible positions shared slots first_row rows long"
REQUEST_DTYPE = np.dtype([(name, np.int64) for name in _REQUEST_FIELDS.split()])
type Requests = NDArray[np.void]
_MIN_MAGNITUDE_BITS = np.float32(1e-12).view(np.int32)  # keeps an INT8 scale positive


def build_request_table(
    caches: Sequence[PanelCache],
    tables: Sequence[BlockTable],
    layouts: Sequence[SlotLayout],
    row_counts: Sequence[int],
) -> Requests:
    """Build one `REQUEST_DTYPE` record per request, for one of its cache's `tables`.

    A record covers the request's last `row_counts[index]` rows.
    """
    records, first_row = np.empty(len(caches), REQUEST_DTYPE), 0
    requests = zip(caches, tables, layouts, row_counts, strict=True)
    for index, (kv_cache, table, layout, row_count) in enumerate(requests):
        arrays = (
            table.addresses,
            layout.attention_mask[layout.token_count - row_count :],
            layout.positions,
        )
        sizes = (
            layout.shared_length,
            layout.slot_count,
            first_row,
            row_count,
            kv_cache.is_long,
        )
        records[index] = (*(array.ctypes.data for array in arrays), *sizes)
        first_row += row_count
    return records


@partial(compile_helper, inline="always")
def get_positions(request: Any) -> Any:
    """Return the positions of the slots after the shared ones."""
    return view_array_at(request.positions, np.int64, (request.slots - request.shared,))


@partial(compile_helper, inline="always")
def get_visibility(request: Any, row: int) -> Any:
    """Return whether each slot after the shared ones is the request's `row`, or its ancestor."""
    slot_count = request.slots - request.shared
    return view_array_at(request.visible + row * slot_count, np.bool_, (slot_count,))


@Kernel
def compute_rope_cos_sin(
    task_index: int,
    task_count: int,
    requests: Requests,
    frequencies: Floats,
    scale: float,
    position_offset: int,
    out: Floats,
) -> None:
    """Write cosines and sines as [row, 2, frequency]. `frequencies` is [is_long, frequency]."""
    for request_index in range(len(requests)):
        request = requests[request_index]
        for row in get_task_range(request.rows, task_index, task_count):
            position = f32(get_positions(request)[row - request.rows] + position_offset)
            cos_sin = out[request.first_row + row]
            for j in range(frequencies.shape[1]):
                angle = np.float64(position * frequencies[request.long, j])
                cos_sin[0, j], cos_sin[1, j] = math.cos(angle) * scale, math.sin(angle) * scale


@TileKernel
def apply_rope(
    rows: range, columns: range, qkv: Floats, first_column: int, head_count: int, head_dim: int,
    cos_sin: Floats, interleaved: int,
) -> None:  # fmt: skip
    """Rotate `head_count` heads of each row from `first_column` on, in place."""
    half = cos_sin.shape[2]
    for row in rows:
        cos, sin = cos_sin[row, 0], cos_sin[row, 1]
        for head_index in select_units(columns, first_column, head_dim, head_count):
            head = qkv[row, first_column + head_index * head_dim :]
            if interleaved:
                for j in range(half):
                    x, y = head[2 * j], head[2 * j + 1]
                    head[2 * j], head[2 * j + 1] = x * cos[j] - y * sin[j], y * cos[j] + x * sin[j]
            else:
                second_half = head[half:]
                for j in range(half):
                    x, y = head[j], second_half[j]
                    head[j], second_half[j] = x * cos[j] - y * sin[j], y * cos[j] + x * sin[j]


@define_intrinsic(types.uint8)
def _round_to_int8(x: Value) -> Value:
    """After adding 1.5 * 2**23, the mantissa's low bits are the nearest integer to `x`."""
    return (x + 1.5 * 2**23).cast("bitcast", I32).cast("trunc", I8)


@compile_helper
def _scale_to_int8_range(floats: Floats) -> np.float32:
    """Divide `floats` in place by the returned scale, so that the largest magnitude is 127."""
    # Compare the magnitudes' bits, since LLVM vectorizes only an integer maximum.
    max_bits: Any = _MIN_MAGNITUDE_BITS
    for d in range(len(floats)):
        max_bits = max(max_bits, np.int32(f32(floats[d]).view(np.int32) & 0x7FFFFFFF))
    scale = f32(np.int32(max_bits).view(np.float32) / f32(127))
    for d in range(len(floats)):
        floats[d] /= scale
    return scale


@cache
def get_kv_store_kernel(format: TensorFormat) -> TileKernel:
    """Return a kernel that writes keys and values to the caches, from head `first_head` on.

    In INT8 each key and each value has its own scale, so its bits depend on no other token.
    """
    get_head_kv, has_scales = create_head_accessor(format), format == INT8
    to_cache_format = _round_to_int8 if has_scales else get_float32_encoder(format)

    def store_kv(
        rows: range, columns: range, qkv: Floats, requests: Requests, first_head: int,
        head_count: int, kv_head_count: int, head_dim: int,
    ) -> None:  # fmt: skip
        key_column = head_count * head_dim
        for request_index in range(len(requests)):
            request = requests[request_index]
            end_row = request.first_row + request.rows
            # The keys' heads, and then the values' heads.
            for head in select_units(columns, key_column, head_dim, 2 * kv_head_count):
                cache_head, is_key = first_head + head % kv_head_count, head < kv_head_count
                for row in range(max(rows.start, request.first_row), min(rows.stop, end_row)):
                    block, slot = divmod(request.slots - end_row + row, BLOCK_LENGTH)
                    keys, values, scales = get_head_kv(request.blocks, block, cache_head, head_dim)
                    floats = qkv[row, key_column + head * head_dim :]
                    if has_scales:
                        scale = _scale_to_int8_range(floats[:head_dim])
                        scales[KEY_SCALES if is_key else VALUE_SCALES, slot] = scale
                    if is_key:
                        key = keys[slot // PANEL_WIDTH, :, slot % PANEL_WIDTH]
                        for d in range(head_dim):
                            key[d] = to_cache_format(floats[d])
                        continue
                    for panel in range(len(values)):
                        part, stored = floats[panel * PANEL_WIDTH :], values[panel, slot]
                        for d in range(min(PANEL_WIDTH, head_dim - panel * PANEL_WIDTH)):
                            stored[d] = to_cache_format(part[d])

    return TileKernel(store_kv, format)
