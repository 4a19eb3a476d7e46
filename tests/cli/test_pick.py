import json
import shlex
from types import SimpleNamespace

import pytest

from tests.support.scripted import TARGET_COSTS
from tokentiming.bench.timing import PassTimer
from tokentiming.cli.pick import DEFAULT_DRAFT_SIZES_GB, _select_default_drafts
from tokentiming.drafting.draft_model.runner import DraftRunner
from tokentiming.runtime.backend import BackendCapabilities


def test_candidates_are_ranked_and_failures_are_reported(run, model_directories, monkeypatch):
    target, other_draft = model_directories

    time_scale = 100  # makes the real run time of the tiny draft model negligible
    monkeypatch.setattr(
        PassTimer,
        "time_forward_pass",
        lambda _, token_count: time_scale * TARGET_COSTS.estimate_forward_seconds(token_count),
    )
    candidates = [other_draft, "./nowhere", target]
    arguments = ["pick", "-m", target, *candidates, "--limit", 3, "-n", 30, "--raw"]
    status, out, err = run(*arguments, "--json")
    report = json.loads(out)
    best, *others = report["ranking"]
    assert (status, best["draft"], best["overlap"]) == (0, target, 1)
    assert {entry["draft"] for entry in others} == {None, other_draft}
    assert best["tokens_per_pass"] > best["speedup"] > 2 > others[0]["speedup"] > 0.9
    assert list(report["failures"]) == ["./nowhere"]
    assert "Left out ./nowhere: Cannot load './nowhere' (there is no such file or directory)" in err
    assert "the estimates are rough" in err

    out = run(*arguments)[1]
    assert "no draft" in out
    assert run(*shlex.split(out.splitlines()[-1])[1:], "-n", 3)[0] == 0


def test_plain_decoding_is_recommended_if_no_draft_is_faster(run, model_directories, monkeypatch):
    monkeypatch.setattr(PassTimer, "time_forward_pass", lambda _, token_count: token_count * 1e-9)
    out = run(
        "pick", "-m", *model_directories, "--limit", 1, "-n", 9, "--raw", "--temperature", 0.5
    )[1]
    assert " -d none --method none --temperature 0.5 " in out.splitlines()[-1]


def test_drafts_run_round_robin_and_failed_draft_is_excluded(
    run, model_directories, monkeypatch, proposer_errors
):
    monkeypatch.setattr(
        PassTimer,
        "time_forward_pass",
        lambda _, token_count: 100 * TARGET_COSTS.estimate_forward_seconds(token_count),
    )
    target, other_draft = model_directories
    original_open, run_order = DraftRunner._create_state, []

    def open_or_fail(draft_runner, context):
        run_order.append(target if draft_runner.translator.is_identity else other_draft)
        if run_order.count(other_draft) == 2 and run_order[-1] == other_draft:
            raise MemoryError("no room")
        return original_open(draft_runner, context)

    monkeypatch.setattr(DraftRunner, "_create_state", open_or_fail)
    out = run("pick", "-m", target, other_draft, target, "--limit", 3, "-n", 9, "--raw", "--json")[
        1
    ]
    report = json.loads(out)
    assert run_order == [other_draft, target, other_draft, target, target]
    assert [entry["draft"] for entry in report["ranking"]] == [target, None]
    assert "no room" in report["failures"][other_draft]
    assert isinstance(proposer_errors.pop(), MemoryError)


def test_pick_fails_if_every_prompt_exceeds_context(run, model_directories, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 9000)
    status, _, err = run(
        "pick", "-m", *model_directories, "--prompts", tmp_path / "long.txt", "--raw"
    )
    assert (status, "Every prompt was skipped" in err) == (2, True)


def test_target_without_speculation_support_is_rejected_before_generation(
    run, model_directories, monkeypatch
):
    backend = SimpleNamespace(
        capabilities=BackendCapabilities("no speculation", 100, 100, max_children=0)
    )
    monkeypatch.setattr(
        "tokentiming.engine.loader.start_loading_backend", lambda *_, **_settings: lambda: backend
    )
    status, _, err = run("pick", "-m", *model_directories)
    assert (status, "no draft helps" in err) == (2, True)


@pytest.mark.parametrize(("gigabytes", "count"), [(0.2, 1), (1.06, 3), (5, 4)])
def test_default_candidates_depend_on_target_size(gigabytes, count):
    assert (
        _select_default_drafts("a/model", int(gigabytes * 1e9))
        == list(DEFAULT_DRAFT_SIZES_GB)[:count]
    )
