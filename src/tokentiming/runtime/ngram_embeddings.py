"""Reads the rows of an `NgramTable` for a forward pass. The host does this for every device."""

from collections.abc import Sequence

import numpy as np

from tokentiming.arrays import Floats, Ints
from tokentiming.checkpoints.spec import NgramTable
from tokentiming.runtime.cache import Cache, SlotLayout


def read_ngram_embeddings(
    table: NgramTable, caches: Sequence[Cache], layouts: Sequence[SlotLayout]
) -> Floats:
    """Return [token, embedding_size] for the new tokens of `layouts`."""
    ngrams = [
        _get_ngram(table, cache, layout, slot)
        for cache, layout in zip(caches, layouts, strict=True)
        for slot in range(layout.slot_count - layout.token_count, layout.slot_count)
    ]
    hashes: Ints = np.bitwise_xor.accumulate(np.array(ngrams, np.int64) * table.multipliers, 1)[
        :, 1:
    ]
    head_hashes = hashes.repeat(len(table.first_rows) // hashes.shape[1], axis=1)
    row_indices = table.first_rows + head_hashes % table.row_counts
    return _read_rows(table, row_indices.ravel()).reshape(len(ngrams), -1)


def _get_ngram(table: NgramTable, cache: Cache, layout: SlotLayout, slot: int) -> list[int]:
    """Return the token in `slot`, and then its ancestors."""
    tokens, shared_length = [cache.tokens[slot]], layout.shared_length
    for _ in table.multipliers[1:]:
        is_shared = slot < shared_length
        slot = slot - 1 if is_shared else shared_length + layout.parents[slot - shared_length]
        is_padding = slot < 0 or table.boundary_token in tokens[1:]
        tokens.append(table.boundary_token if is_padding else cache.tokens[slot])
    return tokens


def _read_rows(table: NgramTable, row_indices: Ints) -> Floats:
    """Request all rows before reading any, so that a cold disk stalls the forward pass once."""
    shard_starts = np.cumsum([0, *(len(shard.data) for shard in table.shards)])
    shard_indices = np.searchsorted(shard_starts, row_indices, side="right") - 1
    row_indices = row_indices - shard_starts[shard_indices]
    masks = {table.shards[index]: shard_indices == index for index in set(shard_indices.tolist())}
    for shard, mask in masks.items():
        if shard.file:
            shard.file.prefetch_rows(shard.data, row_indices[mask].tolist())
    rows = np.empty((len(row_indices), table.shards[0].shape[1]), np.float32)
    for shard, mask in masks.items():
        rows[mask] = shard.read_rows(row_indices[mask])
    return rows
