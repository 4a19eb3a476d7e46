import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_gpu_benchmark_runs_with_tiny_shapes(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_benchmark.py", "--tiny"])
    runpy.run_path(Path(__file__).parents[2] / "scripts/gpu_benchmark.py", run_name="__main__")
    stdout = capsys.readouterr().out
    assert stdout.count("x the floor") == 16
    assert [int(count) > 3 for count in re.findall(r"with (\d+) guesses", stdout)] == [True] * 4
