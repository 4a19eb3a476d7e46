"""Describes a forward pass as two integer tables: its rows, and the keys that they attend to.

Keys are ordered by request, and within a request in depth-first preorder. A key's descendants
directly follow it, so two comparisons test whether it is a row's ancestor, without a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Ints
from tokentiming.backends.pytorch.gpu.kv_pool import SCRATCH_INDEX, KvPool, KvPoolCache
from tokentiming.runtime.backend import SequenceInput

ROW_BUCKETS = (8, 32, 64, 128)  # a longer pass is a prefill, which saturates the GPU anyway
_PADDING_ROW = (0, 0, SCRATCH_INDEX, 1 << 30, -1)  # a row that attends to no key


@dataclass(frozen=True)
class BatchTables:
    """The row and key tables of one forward pass, in host memory."""

    # [row, 5]: token, position, pool index, index of the request's first key, own key index
    row_table: NDArray[np.int32]
    # [key, 3]: pool index, position, key index after the last descendant
    key_table: NDArray[np.int32]

    @classmethod
    def create_padding(cls, row_count: int, key_count: int = 0) -> "BatchTables":
        return cls(
            np.full((row_count, 5), _PADDING_ROW, np.int32), np.empty((key_count, 3), np.int32)
        )

    @classmethod
    def from_sequences(cls, sequences: Sequence[SequenceInput], kv_pool: KvPool) -> "BatchTables":
        """Append `sequences` to their caches. The rows are padded to a size in `ROW_BUCKETS`."""
        token_count = sum(len(sequence.tokens) for sequence in sequences)
        pool_indices = kv_pool.allocate_indices(token_count)
        padded_row_count = next((size for size in ROW_BUCKETS if size >= token_count), token_count)
        tables = cls.create_padding(
            padded_row_count, token_count + sum(len(sequence.cache) for sequence in sequences)
        )
        first_row, first_key = 0, 0
        for sequence in sequences:
            tables._add_sequence(
                sequence,
                pool_indices[first_row : first_row + len(sequence.tokens)],
                first_row,
                first_key,
            )
            first_row, first_key = first_row + len(sequence.tokens), first_key + len(sequence.cache)
        return tables

    def _add_sequence(
        self, sequence: SequenceInput, pool_indices: Ints, first_row: int, first_key: int
    ) -> None:
        cache = cast(KvPoolCache, sequence.cache)
        layout = cache.extend(sequence.tokens, sequence.parents)
        cache.pool_indices = np.concatenate([cache.pool_indices, pool_indices])
        prefix_keys = self.key_table[first_key : first_key + layout.shared_length].T
        prefix_keys[0], prefix_keys[1] = (
            cache.pool_indices[: layout.shared_length],
            np.arange(layout.shared_length),
        )
        prefix_keys[2] = first_key + len(cache)
        key_indices, subtree_ends = _compute_preorder_indices(
            layout.parents, first_key + layout.shared_length
        )
        self.key_table.T[:, key_indices] = (
            cache.pool_indices[layout.shared_length :],
            layout.positions,
            subtree_ends,
        )
        rows = self.row_table[first_row : first_row + len(pool_indices)].T
        rows[:3] = sequence.tokens, layout.new_positions, pool_indices
        rows[3], rows[4] = first_key, key_indices[-len(pool_indices) :]


def _compute_preorder_indices(parents: Sequence[int], start: int) -> tuple[list[int], list[int]]:
    """Return each node's preorder index from `start`, and the index after its last descendant."""
    subtree_sizes = [1] * len(parents) + [0]  # the last entry is the root's (index -1)
    for node in reversed(range(len(parents))):
        subtree_sizes[parents[node]] += subtree_sizes[node]
    key_indices, subtree_ends = [], [0] * len(parents) + [start]
    for node, parent in enumerate(parents):
        key_indices.append(subtree_ends[parent])
        subtree_ends[node] = subtree_ends[parent] + 1
        subtree_ends[parent] += subtree_sizes[node]
    return key_indices, subtree_ends[:-1]
