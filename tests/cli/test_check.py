import sys

import pytest

from tokentiming import Guesser
from tokentiming.backends.cpu.decoder import CpuBackend
from tokentiming.bench.check import Checker
from tokentiming.decoding import loop

pytestmark = pytest.mark.slow


@pytest.fixture
def run_check(run, model_directories):
    def run_command(method):
        arguments = [
            "-m",
            model_directories[0],
            "-d",
            model_directories[0],
            "--limit",
            1,
            "-n",
            12,
            "--samples",
            150,
        ]
        return run("check", *arguments, "--method", method)[:2]

    return run_command


@pytest.mark.parametrize("method", ["tree", "slem", "tli"])
def test_exact_methods_pass_check(run_check, method):
    status, out = run_check(method)
    assert (status, out.splitlines()[-1]) == (0, "Faults found: 0")


def test_injected_fault_is_detected_by_all_three_checks(run_check, monkeypatch):
    original_verify = loop._verify_draft_tree

    def verify_with_bias(request, tree, logits):
        if tree:  # bias verification toward accepting the last draft token
            logits[1 + tree.parents[-1], tree.tokens[-1]] += 3
        return original_verify(request, tree, logits)

    monkeypatch.setattr(loop, "_verify_draft_tree", verify_with_bias)
    status, out = run_check("tree,nodes=4,depth=1,noise=off")
    assert status == 1
    assert {line.split()[1] for line in out.splitlines() if line.startswith("FAULT")} == {
        "greedy",
        "seeded",
        "frequencies",
    }


def test_near_tie_is_reported_with_logit_gap_and_is_not_a_fault(run_check, monkeypatch):
    original_compute_logits = CpuBackend.compute_logits

    def compute_biased_logits(self, sequences):
        logits = original_compute_logits(self, sequences)
        for row in (row for rows in logits for row in rows):
            row[row.argsort()[-2]] += 0.5
        return logits

    monkeypatch.setattr(CpuBackend, "compute_logits", compute_biased_logits)
    assert run_check("none")[0] == 1
    monkeypatch.setattr(Checker, "_compute_tolerance", lambda self, logit: 0.5)
    status, out = run_check("none")
    assert status == 0
    assert out.startswith("near-tie")
    assert "logit gap of 0." in out


class Broken(Guesser):
    def __init__(self, pair):
        pass

    def guess(self, contexts, costs):
        raise ArithmeticError("no idea")


def test_method_that_raises_fails_check_and_is_reported_by_bench(run_check, run, model_directories):
    status, out = run_check(f"{__name__}:Broken")
    assert (status, "ArithmeticError: no idea" in out) == (1, True)
    _, out, _ = run(
        "bench", "-m", model_directories[0], "--method", f"{__name__}:Broken", "-n", 4, "--limit", 1
    )
    assert "ArithmeticError: no idea" in out


@pytest.mark.parametrize(
    ("command", "missing", "extra"),
    [("check", "scipy.stats", "bench"), ("bench", "httpx", "bench"), ("serve", "uvicorn", "serve")],
)
def test_missing_extra_is_reported_before_model_loading(run, monkeypatch, command, missing, extra):
    for name in ("tokentiming.bench.check", "tokentiming.bench.configurations"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    status, _, err = run(command, "-m", ".")  # an empty directory
    assert status == 2
    assert f'pip install ".[{extra}]"' in err
