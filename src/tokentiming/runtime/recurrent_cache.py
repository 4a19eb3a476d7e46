"""The cache policy for recurrent layers, on any device.

Only committed tokens (see `snapshot_cache.py`) update the stored state. The layers' inputs are
saved for later tokens, and the next forward pass replays those that were accepted.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, Protocol, Self

from tokentiming.runtime.backend import SequenceInput
from tokentiming.runtime.cache import DRAFT_SLOT_COUNT, MAX_SNAPSHOTS
from tokentiming.runtime.snapshot_cache import SnapshotCache

MAX_IDLE_INPUTS = 16  # tokens whose saved inputs an idle cache retains
_MAX_IN_PLACE_TOKENS = 32


class Allocator[Handle](Protocol):
    """A `Handle` refers to device memory, which is freed with its last reference."""

    @property
    def initial_state(self) -> Handle: ...

    def allocate_state(self) -> Handle: ...

    def allocate_inputs(self) -> Handle:
        """Allocate memory for one token's inputs to all recurrent layers."""


class StateUpdate[Handle](NamedTuple):
    """One token's transition. An `int` `source` or `destination` is a scratch state's index."""

    row: int  # in the forward pass, or -1 for a replayed token
    inputs: Handle | None  # read if the token is replayed, and otherwise written
    source: Handle | int  # the state after its parent
    destination: Handle | int


def get_reserved_size(state_size: int, input_size: int) -> int:
    """Return the size of a cache's states and saved inputs, in the arguments' unit.

    A prefill writes a second state, and a forward pass saves the inputs of its draft tokens.
    """
    return (2 + MAX_SNAPSHOTS) * state_size + (MAX_IDLE_INPUTS + DRAFT_SLOT_COUNT) * input_size


class RecurrentCache[Handle](SnapshotCache):
    """A hybrid model's cache also derives from its back end's KV cache, after this class."""

    _state: Handle  # after the first `_committed_length` tokens
    _owns_state: bool  # False while a snapshot or another cache shares `_state`
    _inputs: dict[int, Handle]  # by slot, from `_committed_length` on

    def init_state(self, allocator: Allocator[Handle]) -> None:
        self._allocator = allocator
        self._snapshots = {0: allocator.initial_state}  # by prefix length
        self._restore_snapshot(0)

    def get_restorable_length(self, length: int) -> int:
        if length < self._committed_length:
            return max(end for end in self._snapshots if end <= length)
        return min(length, self._committed_length + len(self._inputs))

    def recover_after_interrupt(self, length: int) -> None:
        super().recover_after_interrupt(
            max(length, self._committed_length)
        )  # longer if the pass had finished

    def free_speculative_buffers(self) -> None:
        end = self._committed_length + MAX_IDLE_INPUTS
        self._inputs = {slot: inputs for slot, inputs in self._inputs.items() if slot < end}

    @contextmanager
    def plan_updates(
        self, sequence: SequenceInput, first_row: int
    ) -> Iterator[list[StateUpdate[Handle]]]:
        """Call after the slots of `sequence` were added, and run the forward pass inside."""
        allocator, first_slot = self._allocator, len(self) - len(sequence.tokens)
        start, end = self._committed_length, self._get_committable_length(sequence)
        uncommitted = range(max(first_slot, end), len(self))
        inputs = self._inputs | {slot: allocator.allocate_inputs() for slot in uncommitted}
        # A long prefill gets a new state, so that an interrupt does not lose the old one.
        is_in_place = self._owns_state and end - start <= _MAX_IN_PLACE_TOKENS
        old_state = self._state
        new_state = old_state if is_in_place or end == start else allocator.allocate_state()
        new_lengths = [n for n in self._requested_lengths[:MAX_SNAPSHOTS] if start < n <= end]
        old_lengths = self._rank_snapshots(start)[: MAX_SNAPSHOTS - len(new_lengths)]
        self._retain_snapshots([0, *old_lengths])
        snapshots = {length: allocator.allocate_state() for length in new_lengths}
        states: dict[int, Handle | int] = dict.fromkeys(range(start, end), new_state)  # by slot
        states |= {length - 1: state for length, state in (snapshots | {start: old_state}).items()}
        updates = [
            StateUpdate(
                first_row + slot - first_slot if slot >= first_slot else -1,
                inputs.get(slot),
                source,
                destination,
            )
            for slot, source, destination in self._assign_states(start, first_slot, states)
        ]
        if is_in_place and end > start:  # an interrupted pass would leave the state half written
            self._restore_snapshot(max(self._snapshots))
        yield updates
        if end > start:
            self._state, self._owns_state = snapshots.get(end, new_state), end not in snapshots
        self._committed_length = end
        self._inputs = {slot: saved for slot, saved in inputs.items() if slot >= end}
        self._snapshots = self._snapshots | snapshots
        self._commit_prefix(end)

    def _can_branch_at(self, length: int) -> bool:
        return False  # only a rollback restores a snapshot

    def _assign_states(
        self, start: int, first_slot: int, states: dict[int, Handle | int]
    ) -> Iterator[tuple[int, Handle | int, Handle | int]]:
        """Yield the new slots and their ancestors from `start` on, with source and destination.

        A last child overwrites its parent's scratch state, and all leaves share scratch state 0.
        """
        last_children, parents = dict[int, int](), dict[int, int]()
        for slot in reversed(range(start, len(self))):
            if slot >= first_slot or slot in last_children:
                parents[slot] = self._get_parent_and_position(slot)[0]
                last_children.setdefault(parents[slot], slot)
        scratch_indices = count(1)
        for slot, parent in reversed(parents.items()):
            source = states[parent]
            if slot not in states and slot in last_children:
                is_reusable = isinstance(source, int) and last_children[parent] == slot
                states[slot] = source if is_reusable else next(scratch_indices)
            yield slot, source, states.get(slot, 0)

    def _retain_snapshots(self, lengths: Container[int]) -> None:
        self._snapshots = {end: state for end, state in self._snapshots.items() if end in lengths}

    def _restore_snapshot(self, length: int) -> None:
        self._state, self._committed_length = self._snapshots[length], length
        self._owns_state, self._inputs = False, {}

    def fork_prefix(self, token_ids: list[int], uncached_count: int = 1) -> Self:
        self._owns_state = False
        return super().fork_prefix(token_ids, uncached_count)

    def _compact_slots(self, length: int, path: list[int]) -> int:
        restored_length = self.get_restorable_length(length)
        self._retain_snapshots(range(restored_length + 1))
        if restored_length < self._committed_length:
            self._restore_snapshot(restored_length)
        path = [slot for slot in path if restored_length == length and slot in self._inputs]
        retained = enumerate((*range(self._committed_length, restored_length), *path))
        self._inputs = {self._committed_length + i: self._inputs[slot] for i, slot in retained}
        return super()._compact_slots(restored_length, path)
