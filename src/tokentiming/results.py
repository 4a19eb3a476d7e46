"""The result types of a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

type FinishReason = Literal["stop", "length"]


@dataclass
class Stats:
    """Counters and timings of one request. A batched pass counts fully for each request in it."""

    prompt_tokens: int
    cached_tokens: int = 0  # prompt tokens reused from the prefix cache
    completion_tokens: int = 0
    target_passes: int = 0  # excludes the prefill, which yields the first token
    guessed_passes: int = 0  # target passes that verified at least one draft token
    draft_passes: int = 0
    drafted_tokens: int = 0  # draft tokens that the target verified
    accepted_tokens: int = 0
    ttft_s: float = 0.0
    decode_s: float = 0.0  # from the first token to the last; includes the next three fields
    draft_s: float = 0.0
    align_s: float = 0.0
    verify_s: float = 0.0
    guesser_failed: bool = False
    note: str | None = None  # why speculation was disabled or stopped early, if it was

    @property
    def tokens_per_pass(self) -> float:
        """Output tokens for each target pass; 1 without speculation."""
        return compute_tokens_per_pass([self]) or 1.0

    @property
    def tokens_per_s(self) -> float:
        """The decode throughput, measured from the first output token."""
        return (self.completion_tokens - 1) / self.decode_s if self.decode_s else 0.0


def compute_tokens_per_pass(stats: Sequence[Stats]) -> float | None:
    """Aggregate over requests. First tokens come from the prefill, and are excluded."""
    pass_count = sum(request_stats.target_passes for request_stats in stats)
    return (
        sum(request_stats.completion_tokens - 1 for request_stats in stats) / pass_count
        if pass_count
        else None
    )


@dataclass(frozen=True)
class Logprobs:
    """Natural logs of the target's own probabilities, before penalties and temperature."""

    logprob: float
    top: dict[int, float]  # by token id, in descending order of probability


@dataclass(frozen=True)
class Result:
    text: str  # without control tokens, and up to any stop string
    token_ids: list[int]  # new tokens only, a final end token included
    finish_reason: FinishReason
    stats: Stats
    seed: int  # reproduces this result, even if the request set no seed
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # from the prompt's second token on


@dataclass(frozen=True)
class Chunk:
    """One token of a stream."""

    text: str  # empty while a character is incomplete, or a stop string partially matches
    token_id: int
    source: str  # the proposer: draft, mtp, lookup, prediction or recycled; else target
    logprobs: Logprobs | None = None
    result: Result | None = None  # on the last chunk
