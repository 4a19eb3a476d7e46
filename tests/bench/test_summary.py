import pytest

from tokentiming.bench.samples import Benchmark, Sample, compute_rep_n
from tokentiming.bench.summary import summarize_benchmark


def create_sample(configuration, line, seconds, **fields):
    """Return an 11-token sample: the first arrives at 1 s, the rest evenly over `seconds`."""
    arrival_times = [1 + seconds * index / 10 for index in range(11)]
    return Sample(configuration, "task", line, 1, "", tokens=11, arrivals=arrival_times, **fields)


def test_speedups_are_paired_by_prompt_and_can_exclude_repetition_loops():
    samples = [create_sample("none", line, 10) for line in range(5)]
    samples += [create_sample("fast", line, seconds) for line, seconds in enumerate([4, 5, 6])]
    samples += [
        create_sample("fast", 3, 1, rep_n=0.9),
        Sample("fast", "task", 4, 1, "", error="broke"),
    ]
    fast_figures = summarize_benchmark(Benchmark({}, ["none", "fast"], [], {}, samples)).overall[
        "fast"
    ]
    assert (fast_figures.answers, fast_figures.errors, fast_figures.loops) == (4, 1, 1)
    assert fast_figures.tokens_per_s == fast_figures.speedup.value == pytest.approx(2.5)
    assert 10 / 6 <= fast_figures.speedup.low < 2.5 < fast_figures.speedup.high <= 10
    assert fast_figures.speedup_with_prompt.value == pytest.approx(44 / 20)
    assert fast_figures.speedup_without_loops.value == pytest.approx(2)
    assert (fast_figures.ttft_s, fast_figures.gap_s[0]) == pytest.approx((1, 0.4))


def test_rep_n_is_the_fraction_of_repeated_ngrams():
    assert compute_rep_n([1, 2, 3]) == compute_rep_n(range(50)) == 0
    assert compute_rep_n([1, 2] * 5) == pytest.approx(5 / 7)
