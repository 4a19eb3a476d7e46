"""Attention over token trees, for all requests of a forward pass.

The context is split into chunks at fixed positions. Each chunk has its own softmax, and the chunks
are merged in order. So several threads can share one token, and no bit depends on how they do.

A token's result is also bit-identical for any cache slots of its ancestors: a masked slot has a
weight of exactly 0, values are summed in slot order, and weights are summed as integers.
"""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tokentiming.arrays import Floats, Ints
from tokentiming.backends.cpu.codegen.isa import PANEL_WIDTH, PREFETCH_DISTANCE, TILE_ROWS
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    compile_helper,
    define_intrinsic,
    get_task_range,
    run_tile_kernels,
)
from tokentiming.backends.cpu.codegen.vectors import (
    FLOAT,
    I32,
    I64,
    Array,
    Value,
    allocate_local,
    emit_loop,
)
from tokentiming.backends.cpu.execution.workers import add_to_counter
from tokentiming.backends.cpu.kernels.kv_store import Requests, get_positions, get_visibility
from tokentiming.backends.cpu.kernels.rowwise import emit_exp, exp, f32
from tokentiming.backends.cpu.kv_cache import KEY_SCALES, VALUE_SCALES, create_head_accessor
from tokentiming.backends.cpu.matmul.float_tile import INT8, create_float_tile
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.cache import BLOCK_LENGTH

CHUNK_LENGTH = BLOCK_LENGTH  # positions; only draft tokens extend a chunk into further blocks
ITEMS_PER_TASK = 2  # the context is split until each task has this many work items
# A chunk's partial result for one query is its weighted sum of values, and then these fields.
_MAX_SCORE, _WEIGHT_SUM = -2, -1
PARTIAL_FIELD_COUNT = 16  # with padding, which also keeps strides off multiples of 4 KiB
_FIXED_POINT_ONE = 2.0**30  # a softmax weight of 1 in fixed point
_LOWEST_SCORE = -3e38  # finite, so that a fully masked chunk has weights of 0 instead of NaN

_jit_inline = partial(compile_helper, inline="always")


@compile_helper
def _count_query_tiles(request: Any, group_size: int) -> int:
    """A query tile has up to TILE_ROWS queries that share a KV head, in row order."""
    return int(-(-request.rows * group_size // TILE_ROWS))


@compile_helper
def _find_end_slot(request: Any, end_position: int, end_slot: int) -> int:
    """Return `end_slot`, less the trailing slots whose position is at least `end_position`."""
    positions = get_positions(request)
    while end_slot > request.shared and positions[end_slot - 1 - request.shared] >= end_position:
        end_slot -= 1
    return end_slot if end_slot > request.shared else min(end_slot, end_position)


@compile_helper
def _mask_scores(
    scores: Floats, slots: range, request: Any, row: int, min_position: int, end_position: int
) -> None:
    """Mask all of `scores` for `slots` but the row's ancestors in the range of positions."""
    positions, is_visible = get_positions(request), get_visibility(request, row)
    for j in range(min(min_position, request.shared, slots.stop) - slots.start):
        scores[j] = -np.inf
    first_unshared = max(slots.start - request.shared, 0)
    positions, is_visible = positions[first_unshared:], is_visible[first_unshared:]
    unshared_scores = scores[max(request.shared - slots.start, 0) : len(slots)]
    for j in range(len(unshared_scores)):
        is_attended = is_visible[j] & (positions[j] >= min_position) & (positions[j] < end_position)
        unshared_scores[j] = unshared_scores[j] if is_attended else f32(-np.inf)
    for j in range(len(slots), len(scores)):
        scores[j] = -np.inf


@compile_helper
def _mask_unselected(scores: Floats, is_selected: NDArray[np.bool_]) -> None:
    for j in range(len(is_selected)):
        scores[j] = scores[j] if is_selected[j] else f32(-np.inf)


@compile_helper
def _find_selected_run(is_selected: NDArray[np.bool_], start: int, stop: int) -> tuple[int, int]:
    """Return the first run of slots in [`start`, `stop`) that any row selects; it may be empty."""
    if not is_selected.size:
        return start, stop
    for slot in range(start, stop):
        is_needed = False
        for row in range(len(is_selected)):
            is_needed |= is_selected[row, slot]
        if not is_needed and slot > start:
            return start, slot
        start += not is_needed
    return start, stop


@define_intrinsic(types.Tuple([types.int64, types.float32]))
def _exponentiate_scores(scores: Array) -> tuple[Value, Value]:
    """Set `scores` (whole panels) to exp(score - max); return the fixed-point sum and the max."""
    panel_count, first_panel = scores.shape[0] // PANEL_WIDTH, scores.start.load(FLOAT, PANEL_WIDTH)
    maxima = allocate_local(first_panel.make_constant(_LOWEST_SCORE))
    totals = allocate_local(first_panel.cast("bitcast", I32).cast("zext", I64) * 0)
    with emit_loop(panel_count) as panel:
        values = (scores.start + panel * (4 * PANEL_WIDTH)).load(FLOAT, PANEL_WIDTH)
        running_max = maxima.load(FLOAT, PANEL_WIDTH)
        maxima.store(values.where(">", running_max, values, running_max))
    lane_maxima = maxima.load(FLOAT, PANEL_WIDTH)
    max_score = lane_maxima.call_intrinsic("llvm.vector.reduce.fmax.*", result=FLOAT)
    with emit_loop(panel_count) as panel:
        address = scores.start + panel * (4 * PANEL_WIDTH)
        weights = emit_exp(address.load(FLOAT, PANEL_WIDTH) - max_score.broadcast(PANEL_WIDTH))
        address.store(weights)
        rounding_bias = weights.make_constant(0.5)  # `fptosi` truncates
        fixed_point = weights.multiply_add(weights.make_constant(_FIXED_POINT_ONE), rounding_bias)
        running_total = totals.load(I64, PANEL_WIDTH)
        totals.store(running_total + fixed_point.cast("fptosi", I32).cast("zext", I64))
    total = totals.load(I64, PANEL_WIDTH).call_intrinsic("llvm.vector.reduce.add.*", result=I64)
    return total, max_score


@compile_helper
def _merge_chunks(partials: Floats, query: int, sink: np.float32, out: Floats) -> None:
    """Write the result for `query` from `partials`, which is [chunk, query, field]."""
    max_score, total = sink, f32(0)
    for chunk in range(len(partials)):
        max_score = max(max_score, partials[chunk, query, _MAX_SCORE])
    for d in range(len(out)):
        out[d] = 0
    for chunk in range(len(partials)):
        partial_result = partials[chunk, query]
        factor = exp(partial_result[_MAX_SCORE] - max_score)
        total += factor * partial_result[_WEIGHT_SUM]
        for d in range(len(out)):
            out[d] += factor * partial_result[d]
    normalizer = f32(1) / (total + exp(sink - max_score))
    for d in range(len(out)):
        out[d] *= normalizer


@compile_helper
def _select_block_slots(slots: range, block: int) -> tuple[int, int, int]:
    """Return the start and stop of `slots` within `block`, and that start's index in `slots`."""
    first_slot = block * BLOCK_LENGTH
    start, stop = max(slots.start - first_slot, 0), min(slots.stop - first_slot, BLOCK_LENGTH)
    return start, stop, first_slot + start - slots.start


@compile_helper
def _scale_columns(rows: Floats, first_column: int, scales: Floats) -> None:
    for i in range(len(rows)):
        row = rows[i, first_column:]
        for j in range(len(scales)):
            row[j] *= scales[j]


def _create_chunk_attention(format: TensorFormat) -> Any:
    get_head_kv, has_scales = create_head_accessor(format), format == INT8
    multiply_tile = create_float_tile(format)
    accumulate_tile = create_float_tile(format, accumulate=True)
    prefetch_stride = PANEL_WIDTH * format.block_bytes

    def attend_to_chunk(
        request: Any, head: int, head_dim: int, window: int, query_indices: range, group_size: int,
        chunk: int, is_selected: NDArray[np.bool_], scratch: Floats, partials: Floats,
    ) -> None:  # fmt: skip
        """A row of `scratch` is a scaled query, and then space for its scores.

        `is_selected` has the rows of `query_indices`.
        """
        first_position, end_position = chunk * CHUNK_LENGTH, (chunk + 1) * CHUNK_LENGTH
        # A slot is never lower than its position.
        first_panel = max(first_position, request.shared + 1 - window) // PANEL_WIDTH
        last_slot = request.slots - request.rows + (query_indices.stop - 1) // group_size
        slots = range(
            first_panel * PANEL_WIDTH, _find_end_slot(request, end_position, last_slot + 1)
        )
        panel_count = -(-len(slots) // PANEL_WIDTH)
        blocks = range(slots.start // BLOCK_LENGTH, -(-slots.stop // BLOCK_LENGTH))
        for block in blocks:
            keys, _, scales = get_head_kv(request.blocks, block, head, head_dim)
            start, stop, index = _select_block_slots(slots, block)
            selection = is_selected[:, block * BLOCK_LENGTH :]
            for slot in range(start, stop, PANEL_WIDTH):
                run_start, run_stop = _find_selected_run(
                    selection, slot, min(slot + PANEL_WIDTH, stop)
                )
                if run_start == run_stop:
                    continue
                panel_scores = scratch[:, head_dim + index + slot - start :]
                panel_keys = keys[slot // PANEL_WIDTH]
                multiply_tile(scratch, panel_keys, panel_scores, PREFETCH_DISTANCE, prefetch_stride)
            if has_scales:
                _scale_columns(scratch, head_dim + index, scales[KEY_SCALES, start:stop])
        for i in range(len(scratch)):
            row = (query_indices.start + i) // group_size
            window_start = get_positions(request)[row - request.rows] + 1 - window
            scores = scratch[i, head_dim : head_dim + panel_count * PANEL_WIDTH]
            _mask_scores(
                scores, slots, request, row, max(window_start, first_position), end_position
            )
            if is_selected.size:
                first_row = query_indices.start // group_size
                _mask_unselected(scores, is_selected[row - first_row, slots.start : slots.stop])
            total, partials[i, _MAX_SCORE] = _exponentiate_scores(scores)
            partials[i, _WEIGHT_SUM] = f32(total) / f32(_FIXED_POINT_ONE)
            for d in range(head_dim):
                partials[i, d] = 0
        for block in blocks:
            _, values, scales = get_head_kv(request.blocks, block, head, head_dim)
            start, stop, index = _select_block_slots(slots, block)
            if has_scales:
                _scale_columns(scratch, head_dim + index, scales[VALUE_SCALES, start:stop])
            selection, run_stop = is_selected[:, block * BLOCK_LENGTH :], start
            while run_stop < stop:
                run_start, run_stop = _find_selected_run(selection, run_stop, stop)
                weights = scratch[:, head_dim + index + run_start - start :]
                for panel in range(len(values)):
                    run, sums = (
                        values[panel, run_start:run_stop],
                        partials[:, panel * PANEL_WIDTH :],
                    )
                    accumulate_tile(weights, run, sums, PREFETCH_DISTANCE, prefetch_stride)

    return _jit_inline(attend_to_chunk, format)


@cache
def get_attention_kernel(format: TensorFormat) -> Kernel:
    """Return the attention kernel, which runs `calls` on each head that it has written to `out`.

    `scratch` is [task, query, head_dim + score], and `partials` is [tile, chunk, query, field].
    `beta` and `period` are `Attention.temperature`. `is_selected` is an indexer's [row, slot] mask,
    or empty.
    """
    attend_to_chunk = _create_chunk_attention(format)

    def compute_attention(
        task_index: int, task_count: int, qkv: Floats, requests: Requests, first_head: int,
        head_count: int, kv_head_count: int, head_dim: int, window: int, scale: float, beta: float,
        period: int, sinks: Floats, is_selected: NDArray[np.bool_], scratch: Floats,
        partials: Floats, finished_counts: Ints, out: Floats, calls: Ints,
    ) -> None:  # fmt: skip
        group_size, total_tiles = head_count // kv_head_count, 0
        for request_index in range(len(requests)):
            total_tiles += kv_head_count * _count_query_tiles(requests[request_index], group_size)
        split_count = -(-ITEMS_PER_TASK * task_count // max(total_tiles, 1))
        # An item is one split of one query tile.
        for item in range(task_index, split_count * total_tiles, task_count):
            request_index, tile = 0, item % total_tiles
            while tile >= kv_head_count * _count_query_tiles(requests[request_index], group_size):
                tile -= kv_head_count * _count_query_tiles(requests[request_index], group_size)
                request_index += 1
            request = requests[request_index]
            tile_count = _count_query_tiles(request, group_size)
            kv_head = tile // tile_count
            queries = get_task_range(request.rows * group_size, tile % tile_count, tile_count)
            scaled_queries = scratch[task_index, : len(queries)]
            end_position = 0
            for i in range(len(queries)):
                row, member = divmod(queries.start + i, group_size)
                position = get_positions(request)[row - request.rows]
                end_position = max(end_position, position + 1)
                factor = f32(scale * (1 + beta * math.log1p(position // period)) if beta else scale)
                query = qkv[request.first_row + row, (kv_head * group_size + member) * head_dim :]
                scaled = scaled_queries[i]
                for d in range(head_dim):
                    scaled[d] = query[d] * factor

            first_chunk = max(request.shared + 1 - window, 0) // CHUNK_LENGTH
            chunk_count = -(-end_position // CHUNK_LENGTH) - first_chunk
            partials_index = item % total_tiles if split_count > 1 else task_index
            tile_partials = partials[partials_index, :chunk_count]
            selection = is_selected[request.first_row :][
                queries.start // group_size : -(-queries.stop // group_size)
            ]
            for chunk in get_task_range(chunk_count, item // total_tiles, split_count):
                attend_to_chunk(
                    request, first_head + kv_head, head_dim, window, queries, group_size,
                    first_chunk + chunk, selection, scaled_queries, tile_partials[chunk],
                )  # fmt: skip
            # The task that finishes a tile's last split merges its chunks.
            if add_to_counter(finished_counts[partials_index], 1) < split_count - 1:
                continue
            finished_counts[partials_index, 0] = 0
            for i in range(len(queries)):
                row, member = divmod(request.first_row * group_size + queries.start + i, group_size)
                head = kv_head * group_size + member
                start, stop = head * head_dim, (head + 1) * head_dim
                _merge_chunks(tile_partials, i, sinks[head], out[row, start:stop])
                run_tile_kernels(calls, range(row, row + 1), range(start, stop))

    return Kernel(compute_attention, format)
