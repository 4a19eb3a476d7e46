"""The bookkeeping of one sequence's cache, on any device: slots, ancestors and rollback."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Array, Ints

BLOCK_LENGTH = 256  # slots; the unit in which a cache allocates memory
DRAFT_SLOT_COUNT = 128  # slots that a cache's size includes for draft tokens
MAX_DRAFT_CONTEXT = 2048  # tokens; more cost a draft more in prefill and attention than they save
MAX_SNAPSHOTS = 4  # of a recurrent state or a sliding window; see `Cache.request_snapshots`


@dataclass(frozen=True)
class SlotLayout:
    """The cache slots of one forward pass's new tokens, and their attention mask."""

    shared_length: int  # lower slots are ancestors of every new token, with position = slot
    positions: Ints  # of the slots from `shared_length` on
    parents: list[int]  # of those slots, relative to `shared_length`; -1 is the last shared slot
    token_count: int  # of the new tokens, which occupy the last slots

    @property
    def slot_count(self) -> int:
        return self.shared_length + len(self.positions)

    @property
    def new_positions(self) -> Ints:
        return self.positions[-self.token_count :]

    @cached_property
    def attention_mask(self) -> NDArray[np.bool_]:
        """[token_count, slot_count - shared_length]: True at each token and its ancestors."""
        mask = np.eye(len(self.parents), dtype=np.bool_)
        for slot, parent in enumerate(self.parents):
            if parent >= 0:
                mask[slot] |= mask[parent]
        return mask[-self.token_count :]


class Cache:
    """One request's KV cache: a linear prefix of tokens, and branches of draft tokens.

    Each token has a slot. This class tracks the slots; a back end's subclass adds the tensors.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._branches: list[tuple[int, int]] = []  # (parent, position) of slots after the prefix

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prefix_length(self) -> int:
        """The number of leading slots that form a linear chain."""
        return len(self.tokens) - len(self._branches)

    @property
    def common_ancestor_count(self) -> int:
        """The number of leading slots that are ancestors of all later slots."""
        return min([self.prefix_length, *(parent + 1 for parent, _ in self._branches)])

    @property
    def has_limited_rollback(self) -> bool:
        """Whether a sliding window or a recurrent state limits rollback."""
        return False

    def is_valid_for(self, text_length: int) -> bool:
        """Whether the cached entries can be reused in a text of `text_length` tokens."""
        return True

    def get_hidden_states(self) -> Array:
        """Return the model's final hidden states, as an array-like [slot, hidden_size]."""
        raise NotImplementedError(f"{type(self).__name__} stores no hidden states.")

    def request_snapshots(self, prefix_lengths: Sequence[int]) -> None:
        """Hint that a later rollback may go to one of these lengths."""

    def set_unstable_suffix(self, token_count: int) -> None:
        """Hint that the text's last `token_count` tokens may still be replaced."""

    def get_restorable_length(self, length: int) -> int:
        """Return how many tokens would remain after a rollback to the first `length`."""
        return length

    def get_shareable_length(self, length: int) -> int:
        """Return how many of `length` tokens another caller may reuse. That caller sees the result.

        So it must not depend on how many tokens follow.
        """
        return length

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> SlotLayout:
        """Append `tokens` as children of the slots `parents` (-1 for a text's first token)."""
        first_slot = len(self)
        for token, parent in zip(tokens, parents, strict=True):
            if self._branches or parent != len(self) - 1:
                self._branches.append((parent, self._get_parent_and_position(parent)[1] + 1))
            self.tokens.append(token)
        shared_length = min(first_slot, min(parents) + 1, self.common_ancestor_count)
        links = [self._get_parent_and_position(slot) for slot in range(shared_length, len(self))]
        positions = np.array([position for _, position in links], dtype=np.int64)
        return SlotLayout(
            shared_length, positions, [parent - shared_length for parent, _ in links], len(tokens)
        )

    def rollback_to_prefix(self, token_ids: Sequence[int], uncached_count: int = 1) -> None:
        """Retain the longest cached path that matches `token_ids`, less `uncached_count` tokens.

        A back end may retain fewer tokens. The caller continues with `token_ids[len(cache):]`.
        """
        prefix = list(token_ids[: len(token_ids) - uncached_count])
        length = self.count_matching_prefix(prefix)
        path: list[int] = []
        for slot, (parent, position) in enumerate(self._branches, self.prefix_length):
            continues_path = parent == (path[-1] if path else length - 1)
            if continues_path and position < len(prefix) and self.tokens[slot] == prefix[position]:
                path.append(slot)
        self.tokens = prefix[: self._compact_slots(length, path)]
        self._branches = []

    def count_matching_prefix(self, token_ids: list[int]) -> int:
        """Return the number of leading `token_ids` that match the cached prefix."""
        return count_common_prefix(self.tokens[: self.prefix_length], token_ids)

    def fork_prefix(self, token_ids: list[int], uncached_count: int = 1) -> Self:
        """Return an independent copy of this cache, after `rollback_to_prefix`."""
        clone = copy.copy(self)
        shared_length = self.count_matching_prefix(token_ids[: len(token_ids) - uncached_count])
        clone._clone_tensors(len(self) if self._has_branch_at(shared_length) else shared_length)
        clone.rollback_to_prefix(token_ids, uncached_count)
        return clone

    def recover_after_interrupt(self, length: int) -> None:
        """Retain the first `length` tokens, which the interrupted forward pass did not modify."""
        self.rollback_to_prefix(self.tokens[:length], uncached_count=0)

    def free_speculative_buffers(self) -> None:
        """Free the speculative buffers of an idle cache."""

    def get_max_draft_depth(self, length: int) -> int | None:
        """Return the maximum draft depth after `length` tokens, or None if it is unlimited."""
        return None

    def _compact_slots(self, length: int, path: list[int]) -> int:
        """Move the slots of `path` to follow the first `length`; return how many slots remain."""
        return length + len(path)

    def _clone_tensors(self, slot_count: int) -> None:
        """Replace the tensors with copies of at least their first `slot_count` slots."""

    def _has_branch_at(self, length: int) -> bool:
        return any(parent == length - 1 for parent, _ in self._branches)

    def _get_parent_and_position(self, slot: int) -> tuple[int, int]:
        return (
            (slot - 1, slot)
            if slot < self.prefix_length
            else self._branches[slot - self.prefix_length]
        )


class LongRopeCache(Cache):
    """Under LongRoPE, a text of over `short_context` tokens uses other rotary frequencies.

    So the keys of a short text are invalid for a long one, and the reverse.
    """

    def __init__(self, short_context: int | None) -> None:
        """`short_context` is None for a model without LongRoPE."""
        super().__init__()
        self.is_long = False  # whether the cached keys are those of a long text
        self._short_context = short_context or math.inf

    def is_valid_for(self, text_length: int) -> bool:
        return self.is_long == (text_length > self._short_context)

    def rollback_to_prefix(self, token_ids: Sequence[int], uncached_count: int = 1) -> None:
        is_valid = self.is_valid_for(len(token_ids))
        super().rollback_to_prefix(token_ids, uncached_count if is_valid else len(token_ids))
        self.is_long = len(token_ids) > self._short_context

    def get_max_draft_depth(self, length: int) -> int | None:
        remaining = self._short_context - length
        return int(remaining) if 0 <= remaining < math.inf else None


def count_common_prefix(first: list[int], second: list[int]) -> int:
    """Return the number of leading items that `first` and `second` share."""
    min_length, max_length = 0, min(len(first), len(second))
    # Compare slices in C, and probe near the end, where the lists usually diverge.
    while min_length < max_length:
        middle = max_length - (max_length - min_length) // 8
        if first[min_length:middle] == second[min_length:middle]:
            min_length = middle
        else:
            max_length = middle - 1
    return min_length


def get_block_range(start: int, stop: int) -> range:
    """Return the indices of the blocks that contain the slots in [`start`, `stop`)."""
    return range(start // BLOCK_LENGTH, -(-stop // BLOCK_LENGTH))


def compute_slot_capacity(slot_count: int) -> int:
    """Round `slot_count` up to whole blocks."""
    return get_block_range(0, slot_count).stop * BLOCK_LENGTH
