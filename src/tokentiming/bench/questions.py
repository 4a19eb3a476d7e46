"""The prompts for `bench`, `pick` and `record`, each with its task."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from tokentiming.batch.records import open_text_copy
from tokentiming.batch.rows import PromptFile, Row
from tokentiming.batch.template import Template
from tokentiming.errors import InputError

BUILT_IN_PROMPTS = Path(__file__).with_name("questions.jsonl")

# Spec-Bench counts MT-Bench's eight categories as one task.
_MT_BENCH_CATEGORIES = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


@dataclass
class BenchmarkPrompt(Row):
    """A row whose `options` are ignored, so that all measurements use the same options."""

    @property
    def task(self) -> str:
        task = str(self.columns.get("task") or self.columns.get("category") or "prompts")
        return (
            "conversation"
            if "question_id" in self.columns and task in _MT_BENCH_CATEGORIES
            else task
        )


def read_benchmark_prompts(
    path: Path,
    template: str | None = None,
    encoding: str | None = None,
    report: Callable[[str], object] = lambda notice: None,
) -> list[BenchmarkPrompt]:
    parsed_template = None if template is None else Template(template)
    with open_text_copy(path, encoding) as file:
        rows = list(PromptFile(file, path, parsed_template, option_columns=()).read_rows(report))
    for row in rows:
        if row.error:
            raise InputError(f"{path}, line {row.line}: {row.error}")
    return [BenchmarkPrompt(**vars(row)) for row in rows]


def interleave_tasks(prompts: Sequence[BenchmarkPrompt]) -> list[BenchmarkPrompt]:
    """Order `prompts` so that every prefix covers the tasks, and each task's range, evenly."""
    prompts_by_task = defaultdict(list)
    for prompt in prompts:
        prompts_by_task[prompt.task].append(prompt)
    golden_ratio = 0.6180339887498949
    shuffled = [
        [group[index] for index in sorted(range(len(group)), key=lambda i: i * golden_ratio % 1)]
        for group in prompts_by_task.values()
    ]
    return [prompt for prompt in chain(*zip_longest(*shuffled)) if prompt]
