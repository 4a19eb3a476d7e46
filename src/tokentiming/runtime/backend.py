"""The interface between decoding and a model. This module does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Array, Ints
from tokentiming.runtime.cache import (
    BLOCK_LENGTH,
    DRAFT_SLOT_COUNT,
    MAX_SNAPSHOTS,
    Cache,
    compute_slot_capacity,
)
from tokentiming.runtime.resources import get_available_memory

_get_free_host_memory = partial(get_available_memory, include_swap=False)


@dataclass(frozen=True)
class SequenceInput:
    """One sequence's input to a forward pass."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # each token's parent slot; new slots start at len(cache)
    output_count: int  # logits are returned for the last `output_count` tokens
    hidden_states: Array | None = None  # [token, hidden_size], for a model that takes them as input

    @classmethod
    def from_chain(cls, cache: Cache, tokens: Sequence[int], output_count: int) -> "SequenceInput":
        """Build an input whose `tokens` extend the cached prefix as a linear chain."""
        return cls(cache, tokens, range(len(cache) - 1, len(cache) - 1 + len(tokens)), output_count)


@dataclass(frozen=True)
class ExpertRouting:
    """How expert routing increases the weights that a forward pass reads with its row count."""

    expert_weight_fraction: float = 0.0  # the experts' fraction of the weights that one row reads
    active_expert_fraction: float = 1.0  # the fraction of the experts that one row selects

    def estimate_weight_traffic(self, row_counts: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the weights read relative to one row, assuming uniformly random routing."""
        return (
            1
            - self.expert_weight_fraction
            + self.expert_weight_fraction
            * (1 - (1 - self.active_expert_fraction) ** row_counts)
            / self.active_expert_fraction
        )


@dataclass(frozen=True)
class BackendCapabilities:
    """A back end's limits, memory requirements and optional features."""

    description: str  # human-readable, such as "fused Q4_K, AVX2"
    vocab_size: int  # the width of its logits, padding included
    max_context: int
    max_children: int | None = None  # draft tokens per node: 1 allows a chain, 0 no speculation
    bytes_per_token: int = 0  # of cache, without `sliding_bytes_per_token`
    prefill_chunk: int = 240  # prompt tokens per forward pass
    weight_bytes: int = 0
    quantizes_activations: bool = False  # whether matmuls quantize activations to 8 bits
    bytes_per_request: int = 0  # of cache, independent of the sequence length
    routing: ExpertRouting = ExpertRouting()
    is_quantized_at_load: bool = False  # whether float weights were quantized, as a draft's are
    mtp_head: "Backend | None" = None  # if set, caches have `get_hidden_states`
    sliding_window: int = 0  # if set, sliding-window layers evict the tokens outside it
    sliding_bytes_per_token: int = 0  # of those layers' cache
    get_free_memory: Callable[[], int] = _get_free_host_memory  # on the device of its caches

    @property
    def uses_snapshots(self) -> bool:
        """Whether a cache discards history, so that a long rollback resumes at a snapshot."""
        return bool(self.bytes_per_request or self.sliding_window)

    def get_max_cache_bytes(self, token_count: int) -> int:
        """Return a bound on one cache's memory while its text has at most `token_count` tokens."""
        slot_count = compute_slot_capacity(token_count + DRAFT_SLOT_COUNT)
        return (
            self.bytes_per_request
            + self.bytes_per_token * slot_count
            + self.sliding_bytes_per_token * min(slot_count, self._max_sliding_slots)
        )

    @cached_property
    def _max_sliding_slots(self) -> int:
        """The text's window with a forward pass, and each snapshot's, at any block alignment."""
        pass_length = self.prefill_chunk + DRAFT_SLOT_COUNT
        return sum(
            compute_slot_capacity(self.sliding_window + extra_length) + BLOCK_LENGTH
            for extra_length in (pass_length, *[0] * MAX_SNAPSHOTS)
        )


class Backend(Protocol):
    """A model that computes logits for token trees."""

    capabilities: BackendCapabilities

    def create_cache(self) -> Cache: ...

    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Array]:
        """Append each sequence to its cache in one forward pass, and return its logits.

        Each array is float32, [output_count, vocab_size]. The call is synchronous, so it can be
        timed.
        """


def get_output_indices(sequences: Sequence[SequenceInput]) -> Ints:
    """Return the indices of the rows that need logits, in the concatenated `sequences`."""
    ends = zip(sequences, accumulate(len(sequence.tokens) for sequence in sequences), strict=True)
    return np.array(
        [row for sequence, end in ends for row in range(end - sequence.output_count, end)], np.int64
    )


def split_by_sequence(logits: Array, sequences: Sequence[SequenceInput]) -> list[Array]:
    ends = accumulate(sequence.output_count for sequence in sequences)
    return [
        logits[end - sequence.output_count : end]
        for sequence, end in zip(sequences, ends, strict=True)
    ]
