"""Estimates each draft's speedup on this machine, from one recording of the target."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tokentiming.alignment.translator import Translator
from tokentiming.bench.recording import Recording
from tokentiming.bench.replay import replay_recording
from tokentiming.bench.summary import compute_projected_speedup
from tokentiming.bench.timing import PassTimer
from tokentiming.drafting.tree import Tree
from tokentiming.engine.models import DraftModel, Target
from tokentiming.errors import InputError
from tokentiming.results import Stats, compute_tokens_per_pass

# Timings per candidate of a pass with and without draft tokens, spread over its completions.
_TIMING_COUNT = 8


@dataclass(frozen=True)
class Estimate:
    draft: str | None
    speedup: float  # over plain decoding
    tokens_per_pass: float
    weight_bytes: int
    overlap: float | None  # the fraction of the target's vocabulary that the draft shares


@dataclass
class _Candidate:
    draft: DraftModel | None
    replay_stats: Iterator[Stats]
    completion_stats: list[Stats] = field(default_factory=list)
    # Forward pass time: current / recorded.
    drift_ratios: list[float] = field(default_factory=list)


class Ranking:
    """Ranks drafts. Machine speed drifts, so interleave the candidates' replays.

    The target is timed again between replays.
    """

    def __init__(self, recording: Recording, target: Target) -> None:
        self._recording, self._vocabulary = recording, target.vocabulary
        context_lengths = [
            len(completion.prompt_ids) + generated_count
            for completion in recording.answers
            for generated_count in range(len(completion.token_ids))
        ]
        self._timer = PassTimer(target.backend, round(np.mean(context_lengths)))
        self._baseline_pass_times: list[float] = []
        self.candidates: dict[str | None, _Candidate] = {}
        self.add_candidate(None, None)

    def add_candidate(self, name: str | None, draft: DraftModel | None) -> None:
        replay_stats = replay_recording(
            self._recording, self._vocabulary, draft, Tree(), use_wall_time=True
        )
        self.candidates[name] = _Candidate(draft, replay_stats)

    def replay_next_completion(self, name: str | None) -> None:
        candidate, timer = self.candidates[name], self._timer
        if (stats := next(candidate.replay_stats)).guesser_failed:
            raise InputError(stats.note)
        candidate.completion_stats.append(stats)
        token_count = min(
            1 + round(stats.drafted_tokens / max(stats.target_passes, 1)), timer.max_token_count
        )
        timing_count = (
            _TIMING_COUNT * len(candidate.completion_stats) / len(self._recording.answers)
        )
        while len(candidate.drift_ratios) < timing_count:
            self._baseline_pass_times.append(timer.time_forward_pass(1))
            candidate.drift_ratios.append(
                timer.time_forward_pass(token_count)
                / float(self._recording.costs.estimate_forward_seconds(token_count))
            )

    def compute_estimates(self) -> list[Estimate]:
        """Return the estimates in descending order of speedup."""
        estimates = [self._estimate_candidate(*item) for item in self.candidates.items()]
        return sorted(estimates, key=lambda estimate: -estimate.speedup)

    def _estimate_candidate(self, name: str | None, candidate: _Candidate) -> Estimate:
        draft, relative_drift = candidate.draft, _compute_clipped_mean(candidate.drift_ratios) - 1
        completion_stats = [
            replace(stats, decode_s=stats.decode_s + stats.verify_s * relative_drift)
            for stats in candidate.completion_stats
        ]
        return Estimate(
            name,
            compute_projected_speedup(
                completion_stats, _compute_clipped_mean(self._baseline_pass_times)
            )
            or 1.0,
            compute_tokens_per_pass(completion_stats) or 1.0,
            draft.weight_bytes if draft else 0,
            Translator(draft.vocabulary, self._vocabulary).shared_token_fraction if draft else None,
        )


def _compute_clipped_mean(timings: list[float]) -> float:
    """Return the mean of `timings`, with outliers clipped to 1.5 times the median."""
    return float(np.minimum(timings, 1.5 * np.median(timings)).mean())
