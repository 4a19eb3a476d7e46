"""The indexer of sparse attention, which selects the cache slots that each token attends to.

Each slot holds one indexer key. A token that completes a block stores the block's key, and any
other token stores its own, which only later tokens of the same block read. So a block's key follows
its last token through branches and rollbacks.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.codegen.jit import (
    Kernel,
    TileKernel,
    compile_helper,
    create_stack_allocator,
    get_task_range,
    view_array_at,
)
from tokentiming.backends.cpu.kernels.kv_store import Requests, get_positions, get_visibility
from tokentiming.backends.cpu.kernels.rowwise import compute_dot_product, f32
from tokentiming.backends.cpu.matmul.panels import get_float32_decoder, get_float32_encoder
from tokentiming.checkpoints.spec import MAX_HEAD_DIM
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.cache import BLOCK_LENGTH

_allocate_key = create_stack_allocator(np.float32, MAX_HEAD_DIM)


class IndexerKernels(NamedTuple):
    store_keys: TileKernel
    pool_keys: TileKernel
    score_blocks: Kernel


@compile_helper
def _locate_row(requests: Requests, row: int) -> tuple[int, int]:
    """Return the index of the request that has `row`, and the row's position."""
    index = 0
    while row >= requests[index].first_row + requests[index].rows:
        index += 1
    request = requests[index]
    return index, get_positions(request)[row - request.first_row - request.rows]


@compile_helper
def _find_key_address(request: Any, row: int, position: int, key_bytes: int) -> int:
    """Return the address of the key of the ancestor of `row` at `position`, or of its own."""
    index = position - request.shared  # a slot is never lower than its position
    positions, is_visible = get_positions(request), get_visibility(request, row - request.first_row)
    while index >= 0 and not (is_visible[index] and positions[index] == position):
        index += 1
    block, slot = divmod(request.shared + index, BLOCK_LENGTH)
    return int(view_array_at(request.blocks, np.int64, (block + 1,))[block] + slot * key_bytes)


@cache
def get_indexer_kernels(format: TensorFormat) -> IndexerKernels:
    encode, decode = get_float32_encoder(format), get_float32_decoder(format)
    dtype, item_bytes = format.element_dtype.type, format.block_bytes

    def store_keys(
        rows: range, columns: range, requests: Requests, head_dim: int, block_size: int,
        qkv: Floats, key_column: int, stores_block_keys: int,
    ) -> None:  # fmt: skip
        """Store the keys of the rows that complete a block, or else those of the other rows."""
        for row in rows:
            index, position = _locate_row(requests, row)
            if ((position + 1) % block_size == 0) == stores_block_keys:
                address = _find_key_address(requests[index], row, position, head_dim * item_bytes)
                stored = view_array_at(address, dtype, (head_dim,))
                key = qkv[row, key_column:]
                for d in range(head_dim):
                    stored[d] = encode(key[d])

    def pool_keys(
        rows: range, columns: range, requests: Requests, head_dim: int, block_size: int,
        qkv: Floats, key_column: int,
    ) -> None:  # fmt: skip
        """Replace each row's key with the mean of its block's keys so far."""
        for row in rows:
            index, position = _locate_row(requests, row)
            key = qkv[row, key_column:]
            for earlier in range(position - position % block_size, position):
                address = _find_key_address(requests[index], row, earlier, head_dim * item_bytes)
                stored = view_array_at(address, dtype, (head_dim,))
                for d in range(head_dim):
                    key[d] += decode(stored[d])
            for d in range(head_dim):
                key[d] /= f32(block_size)

    def score_blocks(
        task_index: int, task_count: int, requests: Requests, head_dim: int, block_size: int,
        qkv: Floats, query_column: int, head_count: int, top_k: int, scores: Floats,
    ) -> None:  # fmt: skip
        """Score the complete blocks of each row that has more than `top_k`."""
        key = _allocate_key()[:head_dim]
        for row in range(len(qkv)):
            index, position = _locate_row(requests, row)
            block_count = (position + 1) // block_size
            if block_count <= top_k:
                continue
            for block in get_task_range(block_count, task_index, task_count):
                last = (block + 1) * block_size - 1
                address = _find_key_address(requests[index], row, last, head_dim * item_bytes)
                stored = view_array_at(address, dtype, (head_dim,))
                for d in range(head_dim):
                    key[d] = decode(stored[d])
                score = f32(0)
                for head in range(head_count):
                    product = compute_dot_product(key, qkv[row, query_column + head * head_dim :])
                    score += product if product > 0 else f32(0)
                scores[row, block] = score

    return IndexerKernels(
        TileKernel(store_keys, format), TileKernel(pool_keys, format), Kernel(score_blocks, format)
    )


@compile_helper
def _count_at_least(scores: Floats, threshold: np.float32) -> int:
    count = 0
    for index in range(len(scores)):
        count += scores[index] >= threshold
    return count


@compile_helper
def _drop_low_scores(scores: Floats, top_k: int) -> None:
    """Set all but the `top_k` highest `scores` to -1. Of equal scores, the first are retained."""
    bits = np.int32(0)  # of the lowest retained score; non-negative floats sort like their bits
    for bit in range(30, -1, -1):
        candidate = np.int32(bits | 1 << bit)
        if _count_at_least(scores, candidate.view(np.float32)) >= top_k:
            bits = candidate
    threshold = np.int32(bits).view(np.float32)
    tie_count = top_k - _count_at_least(scores, np.int32(bits + 1).view(np.float32))
    for index in range(len(scores)):
        tie_count -= scores[index] == threshold
        if scores[index] < threshold or (scores[index] == threshold and tie_count < 0):
            scores[index] = -1


@Kernel
def select_slots(
    task_index: int, task_count: int, requests: Requests, block_size: int, top_k: int,
    scores: Floats, is_selected: NDArray[np.bool_],
) -> None:  # fmt: skip
    """Write `is_selected`, which is [row, slot]. Its value for a non-ancestor is arbitrary."""
    for row in get_task_range(len(is_selected), task_index, task_count):
        request_index, position = _locate_row(requests, row)
        request = requests[request_index]
        selection, block_count = is_selected[row], (position + 1) // block_size
        for slot in range(request.slots):
            selection[slot] = True
        if block_count <= top_k:
            continue
        block_scores, positions = scores[row, :block_count], get_positions(request)
        _drop_low_scores(block_scores, top_k)
        for block in range(block_count):
            for slot in range(block * block_size, min((block + 1) * block_size, request.shared)):
                selection[slot] = block_scores[block] >= 0
        for index in range(len(positions)):
            block = positions[index] // block_size
            if block < block_count:
                selection[request.shared + index] = block_scores[block] >= 0
