import pytest

from tests.support import scripted
from tests.support.scripted import DRAFT_COSTS, ScriptedDraft, create_random_backend
from tests.support.tokenizers import get_cached_vocabulary, train_tokenizer
from tokentiming.bench.questions import BUILT_IN_PROMPTS, read_benchmark_prompts
from tokentiming.bench.recording import Recording, record_completions
from tokentiming.bench.replay import replay_recording
from tokentiming.bench.timing import PassTimer
from tokentiming.drafting.methods import parse_method

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(320)
PROMPTS = read_benchmark_prompts(BUILT_IN_PROMPTS)[:12]


@pytest.fixture(params=[0.0, 0.7])
def recording(request, tmp_path, monkeypatch):
    monkeypatch.setattr(PassTimer, "measure_costs", lambda _: scripted.TARGET_COSTS)
    options = {"max_tokens": 100, "temperature": request.param, "top_p": 0.9}
    *_, final_recording = record_completions(
        scripted.create_engine(create_random_backend(TOKENIZER)), "babbler", PROMPTS, options, False
    )
    final_recording.save_json(tmp_path / "recording.json")
    return Recording.from_file(tmp_path / "recording.json")


def run_replay(recording, method):
    draft = ScriptedDraft(
        get_cached_vocabulary(TOKENIZER), create_random_backend(TOKENIZER, noise_std=2)
    )
    return list(
        replay_recording(
            recording, draft.vocabulary, draft, parse_method(method), lambda _: DRAFT_COSTS
        )
    )


@pytest.mark.parametrize(("method", "slack"), [("slem", 0), ("tree", 0.05)])
def test_replay_matches_live_target_pass_count(recording, method, slack):
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER, noise_std=2)
    )
    options = {"max_tokens": 100, "temperature": recording.temperature, "top_p": 0.9}
    live_results = [
        engine.generate(a.messages, seed=a.seed, method=method, **options)
        for a in recording.answers
    ]
    assert [result.token_ids for result in live_results] == [a.token_ids for a in recording.answers]
    pass_count = sum(stats.target_passes for stats in run_replay(recording, method))
    assert pass_count == pytest.approx(sum(r.stats.target_passes for r in live_results), rel=slack)
    assert sum(result.stats.accepted_tokens for result in live_results) > 50


def test_rejection_sampling_replays_only_at_temperature_zero(recording):
    if recording.temperature:
        with pytest.raises(ValueError, match="cannot be replayed"):
            run_replay(recording, "tli")
    else:
        assert run_replay(recording, "tli") == run_replay(recording, "slem")


def test_newer_recording_format_is_rejected_with_its_version(tmp_path):
    (tmp_path / "a.json").write_text('{"kind": "recording", "format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        Recording.from_file(tmp_path / "a.json")


def test_measured_costs_ignore_one_outlier_measurement(monkeypatch):
    timer = PassTimer(create_random_backend(TOKENIZER))
    for seconds_per_token in (0.02, 0.003, 0.003):
        monkeypatch.setattr(
            timer,
            "time_forward_pass",
            lambda token_count, seconds_per_token=seconds_per_token: (
                0.1 + seconds_per_token * (token_count - 1)
            ),
        )
        costs = timer.measure_costs()
    assert costs.estimate_forward_seconds([1, 8]) == pytest.approx([0.1, 0.121], rel=0.1)
