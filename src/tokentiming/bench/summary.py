"""Computes metrics from benchmark samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokentiming.bench.samples import Benchmark, Sample
from tokentiming.results import Stats, compute_tokens_per_pass

_BOOTSTRAP_RESAMPLE_COUNT = 2000


class Ratio(NamedTuple):
    value: float
    low: float | None  # 95% bootstrap interval over prompts; None with fewer than three
    high: float | None


@dataclass(frozen=True)
class Metrics:
    """The metrics of one configuration on a set of prompts. None means that there is no data."""

    answers: int
    errors: int
    too_long: int
    guesser_failures: int  # completions that finished without speculation
    loops: int
    notes: list[str]
    same_text: int  # completions identical to the baseline's
    tokens: int
    tokens_per_s: float | None  # excluding the time to first token
    tokens_per_s_with_prompt: float | None
    speedup: Ratio | None
    speedup_with_prompt: Ratio | None
    speedup_without_loops: Ratio | None
    tokens_per_pass: float | None
    accept_rate: float | None
    ttft_s: float | None
    gap_s: tuple[float, float, float] | None  # inter-token latency: mean, p50, p99
    rep_n: float | None
    peak_bytes: int | None
    round_s: dict[str, float] | None  # draft, align, verify, rest


@dataclass(frozen=True)
class Summary:
    overall: dict[str, Metrics]  # by configuration
    tasks: dict[str, dict[str, Metrics]]  # by task, then configuration
    against_peers: dict[str, dict[str, Metrics]]  # by peer, then configuration
    drafts: dict[str, str]  # by configuration: the draft model's back end and precision


def summarize_benchmark(benchmark: Benchmark) -> Summary:
    samples, names = benchmark.samples, benchmark.arms
    engine_names = [name for name in names if name not in benchmark.peers]
    return Summary(
        overall=_compare_with_baseline(samples, names, names[0]),
        tasks={
            task: _compare_with_baseline([s for s in samples if s.task == task], names, names[0])
            for task in dict.fromkeys(sample.task for sample in samples)
        },
        against_peers={
            peer: _compare_with_baseline(samples, engine_names, peer) for peer in benchmark.peers
        },
        drafts=benchmark.drafts,
    )


def _compare_with_baseline(
    samples: Sequence[Sample], names: Sequence[str], baseline_name: str
) -> dict[str, Metrics]:
    baseline = [sample for sample in samples if sample.arm == baseline_name]
    return {
        name: _compute_metrics([sample for sample in samples if sample.arm == name], baseline)
        for name in names
    }


def _compute_metrics(samples: list[Sample], baseline: list[Sample]) -> Metrics:
    succeeded = [sample for sample in samples if not sample.error]
    baseline_by_key = {sample.key: sample for sample in baseline if not sample.error}
    pairs = [
        (sample, baseline_by_key[sample.key])
        for sample in succeeded
        if sample.key in baseline_by_key
    ]
    stats = [sample.stats for sample in succeeded if sample.stats]
    token_latencies = np.array(
        [latency for sample in succeeded for latency in np.diff(sample.arrivals)]
    )
    return Metrics(
        answers=len(succeeded),
        errors=sum(bool(sample.error) and not sample.too_long for sample in samples),
        too_long=sum(sample.too_long for sample in samples),
        guesser_failures=sum(entry.guesser_failed for entry in stats),
        notes=sorted({entry.note for entry in stats if entry.note}),
        loops=sum(sample.loops for sample in succeeded),
        same_text=sum(sample.text == baseline_sample.text for sample, baseline_sample in pairs),
        tokens=sum(sample.tokens for sample in succeeded),
        tokens_per_s=_divide_sums([_get_tokens_and_seconds(sample, False) for sample in succeeded]),
        tokens_per_s_with_prompt=_divide_sums(
            [_get_tokens_and_seconds(sample, True) for sample in succeeded]
        ),
        speedup=_compute_speedup(pairs, False),
        speedup_with_prompt=_compute_speedup(pairs, True),
        speedup_without_loops=_compute_speedup(
            [p for p in pairs if not (p[0].loops or p[1].loops)], False
        ),
        tokens_per_pass=compute_tokens_per_pass(stats),
        accept_rate=compute_accept_rate(stats),
        ttft_s=_divide_sums([(sample.arrivals[0], 1) for sample in succeeded]),
        gap_s=(token_latencies.mean(), *np.percentile(token_latencies, [50, 99]))
        if len(token_latencies)
        else None,
        rep_n=_divide_sums([(sample.rep_n, 1) for sample in succeeded]),
        peak_bytes=max(
            (sample.peak_bytes for sample in succeeded if sample.peak_bytes), default=None
        ),
        round_s=_compute_step_breakdown(stats),
    )


def compute_accept_rate(stats: Sequence[Stats]) -> float | None:
    return _divide_sums([(entry.accepted_tokens, entry.drafted_tokens) for entry in stats])


def _divide_sums(fractions: Sequence[tuple[float, float]]) -> float | None:
    total = sum(denominator for _, denominator in fractions)
    return sum(numerator for numerator, _ in fractions) / total if total else None


def _get_tokens_and_seconds(sample: Sample, with_prompt: bool) -> tuple[float, float]:
    """Return (token count, seconds). The tokens of the first arrival count as prefill."""
    first, last = sample.arrivals[0], sample.arrivals[-1]
    if with_prompt:
        return sample.tokens, last
    return (sample.tokens - sample.arrivals.count(first), last - first) if last > first else (0, 0)


def _compute_speedup(pairs: Sequence[tuple[Sample, Sample]], with_prompt: bool) -> Ratio | None:
    """Return the ratio of total tokens / total time between the two sides of `pairs`."""
    by_prompt = defaultdict[int, Any](int)  # a conversation's turns are resampled together
    for sample, baseline_sample in pairs:
        row = (
            *_get_tokens_and_seconds(sample, with_prompt),
            *_get_tokens_and_seconds(baseline_sample, with_prompt),
        )
        if all(row):
            by_prompt[sample.line] += np.array(row)
    tokens_and_seconds = np.array(list(by_prompt.values()))
    if not len(tokens_and_seconds):
        return None
    resamples = np.random.default_rng(0).integers(
        len(tokens_and_seconds), size=(_BOOTSTRAP_RESAMPLE_COUNT, len(tokens_and_seconds))
    )
    totals = np.array(
        [tokens_and_seconds.sum(0), *(tokens_and_seconds[indices].sum(0) for indices in resamples)]
    )
    ratios = totals[:, 0] / totals[:, 1] / (totals[:, 2] / totals[:, 3])
    lower_bound, upper_bound = (
        np.percentile(ratios[1:], [2.5, 97.5]).tolist()
        if len(tokens_and_seconds) > 2
        else (None, None)
    )
    return Ratio(float(ratios[0]), lower_bound, upper_bound)


def _compute_step_breakdown(stats: Sequence[Stats]) -> dict[str, float] | None:
    if not (step_count := sum(entry.target_passes for entry in stats)):
        return None
    phase_seconds = {
        phase: sum(getattr(entry, f"{phase}_s") for entry in stats) / step_count
        for phase in ("draft", "align", "verify")
    }
    return phase_seconds | {
        "rest": sum(entry.decode_s for entry in stats) / step_count - sum(phase_seconds.values())
    }


def compute_projected_speedup(stats: Sequence[Stats], baseline_pass_s: float) -> float | None:
    """Return the speedup of replayed completions over one `baseline_pass_s` per token."""
    seconds = sum(entry.decode_s for entry in stats)
    baseline_s = sum(entry.completion_tokens - 1 for entry in stats) * baseline_pass_s
    return baseline_s / seconds if seconds else None
