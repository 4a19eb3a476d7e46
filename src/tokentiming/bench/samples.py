"""Benchmark data: one sample per configuration and turn, and the settings of the run."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokentiming.bench import files
from tokentiming.results import Stats

REP_N = 4
LOOP_THRESHOLD = 0.5  # an output loops if the fraction of repeated 4-grams exceeds this


def compute_rep_n(token_ids: Sequence[int]) -> float:
    """Return the fraction of n-grams that repeat an earlier one."""
    ngrams = [tuple(token_ids[i : i + REP_N]) for i in range(len(token_ids) - REP_N + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


@dataclass(frozen=True)
class Sample:
    arm: str
    task: str
    line: int
    turn: int
    prompt: str
    text: str = ""
    tokens: int = 0
    arrivals: list[float] = field(default_factory=list)
    rep_n: float = 0.0
    peak_bytes: int | None = None  # for the whole process; None for a server
    stats: Stats | None = None
    error: str | None = None
    too_long: bool = False

    @property
    def key(self) -> tuple[int, int]:
        return self.line, self.turn

    @property
    def loops(self) -> bool:
        return self.rep_n > LOOP_THRESHOLD


@dataclass
class Benchmark:
    settings: dict[str, Any]
    arms: list[str]  # configuration names; the first is the baseline
    peers: list[str]  # the configurations that are other engines
    machine: dict[str, Any] = field(default_factory=lambda: describe_machine())
    samples: list[Sample] = field(default_factory=list)
    complete: bool = False
    # By configuration: the draft model's back end and precision.
    drafts: dict[str, str] = field(default_factory=dict)

    def save_json(self, path: Path, summary: dict[str, Any] | None = None) -> None:
        files.save_json_file(path, "benchmark", asdict(self) | {"summary": summary})


def describe_machine() -> dict[str, Any]:
    import psutil

    from tokentiming.runtime.threads import get_thread_count

    torch = sys.modules.get("torch")  # imported only if a model or a peer uses it
    packages = ["tokentiming", "transformers", "numba", *["torch"] * bool(torch)]
    cpuinfo = Path("/proc/cpuinfo")
    name_match = (
        re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    )
    return {
        "date": date.today().isoformat(),
        "processor": name_match[1] if name_match else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "threads": get_thread_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        if torch
        else [],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    } | {name: version(name) for name in packages}
