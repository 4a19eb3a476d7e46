"""The cache policy for layers that discard their history, on any device.

A recurrent state or a sliding window cannot be rolled back freely. So only tokens that are known to
be in the text are committed, and a rollback past them resumes at one of a few snapshots.
"""

from collections.abc import Sequence

from tokentiming.runtime.backend import SequenceInput
from tokentiming.runtime.cache import BLOCK_LENGTH, MAX_SNAPSHOTS, Cache, get_block_range


class SnapshotCache(Cache):
    """Selects the committed length and the snapshots. A subclass stores what they need."""

    _committed_length = 0
    _requested_lengths: Sequence[int] = ()
    _snapshot_lengths: Sequence[int] = ()  # the empty prefix needs no snapshot
    _unstable_suffix_length = 0
    _text_length = 0  # the cache may hold only a prefix of the text

    def request_snapshots(self, prefix_lengths: Sequence[int]) -> None:
        self._requested_lengths = prefix_lengths

    def set_unstable_suffix(self, token_count: int) -> None:
        self._unstable_suffix_length = token_count

    def rollback_to_prefix(self, token_ids: Sequence[int], uncached_count: int = 1) -> None:
        super().rollback_to_prefix(token_ids, uncached_count)
        self._text_length = len(token_ids)
        self._committed_length = min(self._committed_length, len(self))
        self._snapshot_lengths = [end for end in self._snapshot_lengths if end <= len(self)]

    def check_parents(self, sequence: SequenceInput) -> None:
        """Raise IndexError if `sequence` branches off where the history has been discarded."""
        length = min(sequence.parents) + 1
        if length < self._committed_length and not self._can_branch_at(length):
            raise IndexError(
                f"Parent slot {length - 1} precedes committed_length={self._committed_length}."
            )

    def _can_branch_at(self, length: int) -> bool:
        return self.get_restorable_length(length) == length

    def _get_committable_length(self, sequence: SequenceInput) -> int:
        """Return the length that may be committed. Tokens without logits are never drafts."""
        prefill_length = (
            len(self) - sequence.output_count if sequence.output_count < len(sequence.tokens) else 0
        )
        stable_length = max(self._text_length, prefill_length) - self._unstable_suffix_length
        return min(max(self._committed_length, stable_length), self.common_ancestor_count)

    def _commit_prefix(self, length: int) -> None:
        self._committed_length = length
        self._snapshot_lengths = self._rank_snapshots(length)[:MAX_SNAPSHOTS]

    def _rank_snapshots(self, max_length: int) -> list[int]:
        """Return the restorable lengths to retain: the requested ones, then the longest others."""
        candidates = [*self._requested_lengths, *sorted(self._snapshot_lengths, reverse=True)]
        return [
            length
            for length in dict.fromkeys(candidates)
            if 0 < length <= max_length and self.get_restorable_length(length) == length
        ]


class SlidingWindowCache(SnapshotCache):
    """Sliding-window layers retain the blocks in the window of the text, and of each snapshot."""

    sliding_window = 0  # the longest of any layer, or 0 if all layers use full attention
    _evicted_blocks: frozenset[int] = frozenset()

    def get_restorable_length(self, length: int) -> int:
        while missing_blocks := self._evicted_blocks.intersection(self._get_window_blocks(length)):
            length = min(missing_blocks) * BLOCK_LENGTH
        return length

    def rollback_to_prefix(self, token_ids: Sequence[int], uncached_count: int = 1) -> None:
        super().rollback_to_prefix(token_ids, uncached_count)
        self._evicted_blocks &= set(get_block_range(0, len(self)))

    def get_shareable_length(self, length: int) -> int:
        snapshot_lengths = (end for end in self._snapshot_lengths if end <= length)
        return max(snapshot_lengths, default=0) if self.sliding_window else length

    def slide_window(self, sequence: SequenceInput) -> None:
        """Call after the forward pass of `sequence`, to evict the blocks that left the window."""
        if not self.sliding_window:
            return
        self._commit_prefix(self._get_committable_length(sequence))
        past_blocks = set(range(self._get_window_blocks(self._committed_length).start))
        snapshot_blocks = map(self._get_window_blocks, self._snapshot_lengths)
        blocks = past_blocks.difference(self._evicted_blocks, *snapshot_blocks)
        self._evicted_blocks |= blocks
        self._evict_window_blocks(blocks)

    def _get_window_blocks(self, length: int) -> range:
        """Return the blocks that the last of `length` tokens attends to."""
        return get_block_range(max(length - self.sliding_window, 0), length)

    def _evict_window_blocks(self, block_indices: set[int]) -> None:
        """Free these blocks of the sliding-window layers."""
