"""Triton kernels. `rows` and `keys` are the `BatchTables`; `stored` is one layer of a `KvPool`.

Arithmetic is in float32, except for matmul inputs. Block sizes are powers of two, so `DIM_BLOCK`
is `DIM` rounded up to a power of two. Triton eliminates a branch on `None` at compile time.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # explicit, because Triton's default is changing
_LOG2_E = constexpr(1.4426950408889634)  # the softmax uses exp2, which is faster than exp


@triton.jit
def _load_rotated_heads(
    heads: tensor, real: tensor, cos: tensor, sin: tensor, norm: tensor, epsilon: tensor,
    DIM: constexpr, DIM_BLOCK: constexpr,
) -> tensor:  # fmt: skip
    """Load the heads at the addresses `heads`, apply the RMS `norm` if any, then apply RoPE."""
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    paired_dim, dim_mask = (dim + DIM // 2) % DIM, dim < DIM
    x = tl.load(heads + dim, real & dim_mask, 0).to(tl.float32)
    y = tl.load(heads + paired_dim, real & dim_mask, 0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        x *= scale * tl.load(norm + dim, dim_mask, 0)
        y *= scale * tl.load(norm + paired_dim, dim_mask, 0)
    y = tl.where(dim < DIM // 2, -y, y)
    return x * tl.load(cos + dim, dim_mask, 0) + y * tl.load(sin + dim, dim_mask, 0)


@triton.jit
def store_kv(
    query: tensor, query_strides: tl.tuple, key: tensor, key_strides: tl.tuple, value: tensor,
    value_strides: tl.tuple, rotated_query: tensor, stored: tensor, capacity: tensor, rows: tensor,
    cos: tensor, sin: tensor, query_norm: tensor, key_norm: tensor, epsilon: tensor,
    GROUP: constexpr, GROUP_BLOCK: constexpr, DIM: constexpr, DIM_BLOCK: constexpr,
) -> None:  # fmt: skip
    """Store the key and value of one row and head. With `cos`, apply RoPE to key and queries."""
    row, head, kv_head_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    key += row * key_strides[0] + head * key_strides[1]
    value += row * value_strides[0] + head * value_strides[1]
    if cos is None:
        new_key = tl.load(key + dim, dim < DIM)
    else:
        cos, sin, group_index = cos + row * DIM, sin + row * DIM, tl.arange(0, GROUP_BLOCK)[:, None]
        new_key = _load_rotated_heads(key, dim < DIM, cos, sin, key_norm, epsilon, DIM, DIM_BLOCK)
        query += row * query_strides[0] + (head * GROUP + group_index) * query_strides[1]
        rotated = _load_rotated_heads(
            query, group_index < GROUP, cos, sin, query_norm, epsilon, DIM, DIM_BLOCK
        )
        rotated_query += ((row * kv_head_count + head) * GROUP + group_index) * DIM + dim
        tl.store(rotated_query, rotated, (group_index < GROUP) & (dim < DIM))
    pool_index = tl.load(rows + 5 * row + 2)
    stored += (head.to(tl.int64) * capacity + pool_index) * DIM + dim
    # 0 * NaN is NaN, so a non-finite value would propagate to other requests despite the mask.
    # Store the NaN in the key instead, where it affects only the rows that attend to it.
    new_value = tl.load(value + dim, dim < DIM, 0).to(stored.dtype.element_ty)
    is_finite = tl.abs(new_value.to(tl.float32)) < float("inf")
    tl.store(stored, tl.where(is_finite, new_key, float("nan")), dim < DIM)
    stored += kv_head_count.to(tl.int64) * capacity * DIM
    tl.store(stored, tl.where(is_finite, new_value, 0), dim < DIM)


@triton.jit(do_not_specialize=["row_count"])
def compute_split_attention(
    query: tensor, query_strides: tl.tuple, stored: tensor, capacity: tensor, rows: tensor,
    row_count: tensor, keys: tensor, parts: tensor, log_sums: tensor, scale: tensor,
    WINDOW: constexpr, CAP: constexpr, GROUP: constexpr, DIM: constexpr, DIM_BLOCK: constexpr,
    TILE: constexpr, KEY_BLOCK: constexpr,
) -> None:  # fmt: skip
    """Flash attention for a tile of queries that share a KV head, over one split of their keys.

    The key range is read from `rows`, so one graph serves every context length. Each split writes
    its partial output to `parts` and its base-2 log-sum-exp to `log_sums`, for `merge_splits`.
    """
    split, split_count = tl.program_id(0), tl.num_programs(0)
    head, kv_head_count = tl.program_id(1), tl.num_programs(1)
    tile = tl.num_programs(2) - 1 - tl.program_id(2)  # in prefill, the tiles with most keys first
    query_index = tile * TILE + tl.arange(0, TILE)
    row, query_head = query_index // GROUP, head * GROUP + query_index % GROUP
    row_mask, dim = row < row_count, tl.arange(0, DIM_BLOCK)[None, :]
    position = tl.load(rows + 5 * row + 1, row_mask, 0)
    first_key = tl.load(rows + 5 * row + 3, row_mask, 1 << 30)
    row_key = tl.load(rows + 5 * row + 4, row_mask, -1)
    if WINDOW is not None:  # a key's index in its request is at least its position
        first_key += tl.maximum(position - WINDOW + 1, 0)
    start, stop = tl.min(first_key), tl.max(row_key) + 1
    keys_per_split = tl.cdiv(tl.maximum(stop - start, 0), split_count * KEY_BLOCK) * KEY_BLOCK
    start += split * keys_per_split
    stop = tl.minimum(stop, start + keys_per_split)

    query += (row * query_strides[0] + query_head * query_strides[1])[:, None] + dim
    queries = tl.load(query, row_mask[:, None] & (dim < DIM), 0).to(stored.dtype.element_ty)
    stored_keys = stored + head.to(tl.int64) * capacity * DIM + dim
    stored_values = stored_keys + kv_head_count.to(tl.int64) * capacity * DIM
    max_score, weight_sum = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, DIM_BLOCK], tl.float32)
    for block_start in range(start, stop, KEY_BLOCK):
        key = block_start + tl.arange(0, KEY_BLOCK)
        offsets = tl.load(keys + 3 * key, key < stop, 0)[:, None] * DIM
        subtree_end = tl.load(keys + 3 * key + 2, key < stop, 0)
        visible = (key[None, :] <= row_key[:, None]) & (row_key[:, None] < subtree_end[None, :])
        if WINDOW is not None:
            key_position = tl.load(keys + 3 * key + 1, key < stop, 0)
            visible &= key_position[None, :] > position[:, None] - WINDOW
        block_keys = tl.load(stored_keys + offsets, dim < DIM, 0)
        scores = tl.dot(queries, tl.trans(block_keys), input_precision="ieee")
        if CAP is not None:
            scores = CAP / scale * (2 * tl.sigmoid(2 * scale / CAP * scores) - 1)  # tanh
        scores = tl.where(visible, scores * (scale * _LOG2_E), float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        values = tl.load(stored_values + offsets, dim < DIM, 0)
        output *= rescale[:, None]
        output = tl.dot(weights.to(values.dtype), values, output, input_precision="ieee")
        max_score, weight_sum = new_max_score, weight_sum * rescale + tl.sum(weights, 1)

    partial_index = (row * kv_head_count * GROUP + query_head) * split_count + split
    is_empty = weight_sum == 0
    weight_sum = tl.where(is_empty, 1, weight_sum)
    tl.store(
        log_sums + partial_index,
        tl.where(is_empty, float("-inf"), max_score + tl.log2(weight_sum)),
        row_mask,
    )
    output_mask = (row_mask & ~is_empty)[:, None] & (dim < DIM)
    tl.store(parts + partial_index[:, None] * DIM + dim, output / weight_sum[:, None], output_mask)


@triton.jit
def merge_splits(
    parts: tensor, log_sums: tensor, sinks: tensor, output: tensor, HEADS: constexpr,
    SPLITS: constexpr, DIM: constexpr, DIM_BLOCK: constexpr,
) -> None:  # fmt: skip
    """Combine the splits of one row and head, weighted by `log_sums`. A padding row yields 0."""
    index, dim = tl.program_id(0), tl.arange(0, DIM_BLOCK)
    partial_index = index * SPLITS + tl.arange(0, SPLITS)
    split_log_sums, sink = tl.load(log_sums + partial_index), -1e30
    if sinks is not None:
        sink = tl.load(sinks + index % HEADS).to(tl.float32) * _LOG2_E
    max_score = tl.maximum(tl.max(split_log_sums), sink)
    weights = tl.exp2(split_log_sums - max_score)
    load_mask = (split_log_sums != float("-inf"))[:, None] & (dim < DIM)[None, :]
    values = tl.load(parts + partial_index[:, None] * DIM + dim[None, :], load_mask, 0)
    merged = tl.sum(weights[:, None] * values, 0) / (tl.sum(weights) + tl.exp2(sink - max_score))
    tl.store(output + index * DIM + dim, merged, dim < DIM)


@triton.jit
def apply_gated_silu(
    gate: tensor, up: tensor, stride: tensor, output: tensor, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + row * stride + column, column < WIDTH).to(tl.float32)
    y = tl.load(up + row * stride + column, column < WIDTH).to(tl.float32)
    tl.store(output + row * WIDTH + column, x * tl.sigmoid(x) * y, column < WIDTH)
