import pytest

from tests.support import scripted
from tests.support.scripted import TARGET_COSTS, ScriptedBackend
from tests.support.tokenizers import train_tokenizer
from tokentiming.bench.questions import BUILT_IN_PROMPTS, read_benchmark_prompts
from tokentiming.bench.ranking import Ranking
from tokentiming.bench.recording import (
    RECORDING_BATCH_SIZE,
    RecordedCompletion,
    Recording,
    record_completions,
)
from tokentiming.bench.timing import PassTimer

TOKENIZER = train_tokenizer(320)
PROMPT = read_benchmark_prompts(BUILT_IN_PROMPTS)[0]
TIME_SCALE = 1e4  # makes the real time between forward passes negligible


@pytest.fixture
def engine():
    return scripted.create_engine(
        ScriptedBackend(
            TOKENIZER, lambda text: scripted.create_one_hot_logits(320, 50 + len(text) % 7)
        )
    )


def patch_pass_timer(monkeypatch, single_token_scale, multi_token_scale):
    def get_pass_time(_, token_count):
        return (
            TARGET_COSTS.estimate_forward_seconds(token_count)
            * TIME_SCALE
            * (single_token_scale if token_count == 1 else multi_token_scale)
        )

    monkeypatch.setattr(PassTimer, "time_forward_pass", get_pass_time)


def estimate_speedup(recording, engine):
    ranking = Ranking(recording, engine.target)
    ranking.replay_next_completion(None)
    return ranking.compute_estimates()[0]


@pytest.mark.parametrize(("plain", "guessed", "change"), [(2, 2, 1), (1, 2, 0.5), (0.8, 1, 0.8)])
def test_speedup_estimate_uses_current_pass_timings(engine, monkeypatch, plain, guessed, change):
    patch_pass_timer(monkeypatch, 1, 1)
    *_, recording = record_completions(engine, "cycler", [PROMPT], {"max_tokens": 200}, False)
    before = estimate_speedup(recording, engine)
    assert before.tokens_per_pass > before.speedup > 2

    patch_pass_timer(monkeypatch, plain, guessed)
    after = estimate_speedup(recording, engine)
    assert after.speedup == pytest.approx(before.speedup * change, rel=0.02)


def test_speedup_estimate_is_robust_to_one_timing_outlier(engine, monkeypatch):
    patch_pass_timer(monkeypatch, 1, 1)
    *_, recording = record_completions(engine, "cycler", [PROMPT], {"max_tokens": 200}, False)
    baseline = estimate_speedup(recording, engine)
    original_time = PassTimer.time_forward_pass
    outlier_factors = [100]
    monkeypatch.setattr(
        PassTimer,
        "time_forward_pass",
        lambda *a: original_time(*a) * (outlier_factors.pop() if outlier_factors else 1),
    )
    assert baseline.speedup < estimate_speedup(recording, engine).speedup < baseline.speedup * 1.1


@pytest.mark.parametrize(
    ("prompt", "limit", "context"), [(5, 4096, 96), (700, 4096, 705), (90, 101, 51)]
)
def test_target_is_timed_at_recorded_context_length(prompt, limit, context):
    target = ScriptedBackend(
        TOKENIZER, lambda text: scripted.create_one_hot_logits(320, 50), max_context=limit
    )
    completion = RecordedCompletion("", None, [7] * prompt, 0, [50] * 11, [[(50, 0.0)]] * 11)
    recording = Recording("", 320, limit, None, [], 0, TARGET_COSTS, [completion])
    Ranking(recording, scripted.create_engine(target).target)
    assert sum(target.passes) == context
    assert max(target.passes) <= target.capabilities.prefill_chunk


def test_long_recording_limits_target_cost_measurements(engine, monkeypatch):
    calls = []
    monkeypatch.setattr(
        PassTimer, "measure_costs", lambda *_, **__: calls.append(1) or TARGET_COSTS
    )
    snapshots = list(
        record_completions(
            engine, "cycler", [PROMPT] * 5 * RECORDING_BATCH_SIZE, {"max_tokens": 2}, False
        )
    )
    assert (len(snapshots), len(calls)) == (5, 3)
