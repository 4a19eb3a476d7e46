"""Formats a summary as text tables, for both the terminal and the HTML report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokentiming.bench.ranking import Estimate
from tokentiming.bench.samples import LOOP_THRESHOLD, REP_N
from tokentiming.bench.summary import (
    Metrics,
    Ratio,
    Summary,
    compute_accept_rate,
    compute_projected_speedup,
)
from tokentiming.results import Stats, compute_tokens_per_pass

type Columns = Mapping[str, Callable[[Metrics], str]]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def format_number(value: float | None, spec: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, spec)


def _format_ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.value:.2f}x" + (f" ({ratio.low:.2f}-{ratio.high:.2f})" if ratio.low else "")


def _format_milliseconds(*seconds: float) -> str:
    return " / ".join(f"{value * 1e3:.1f}" for value in seconds) or "-"


_RATIO_COLUMNS: Columns = {
    "Speedup": lambda f: _format_ratio(f.speedup),
    "Speedup with prompt": lambda f: _format_ratio(f.speedup_with_prompt),
}
_SPEED_COLUMNS: Columns = {
    "Tokens/s": lambda f: format_number(f.tokens_per_s, ".2f"),
    "With prompt": lambda f: format_number(f.tokens_per_s_with_prompt, ".2f"),
    **_RATIO_COLUMNS,
    "Tokens a pass": lambda f: format_number(f.tokens_per_pass, ".2f"),
    "Accept rate": lambda f: format_number(f.accept_rate, ".0%"),
}
_COST_COLUMNS: Columns = {
    "First token, s": lambda f: format_number(f.ttft_s, ".2f"),
    "Between tokens, ms: mean / p50 / p99": lambda f: _format_milliseconds(*f.gap_s or ()),
    "Step, ms: draft / align / verify / rest": lambda f: _format_milliseconds(
        *(f.round_s or {}).values()
    ),
    "Peak GB": lambda f: format_number(f.peak_bytes, ".2f", 1e-9),
}
_OUTPUT_COLUMNS: Columns = {
    "Answers": lambda f: str(f.answers),
    "Errors": lambda f: str(f.errors),
    "Too long": lambda f: str(f.too_long),
    "Guesser failed": lambda f: str(f.guesser_failures),
    "Same text": lambda f: str(f.same_text),
    f"Rep-{REP_N}": lambda f: format_number(f.rep_n, ".2f"),
    "Loops": lambda f: str(f.loops),
    "Speedup without loops": lambda f: _format_ratio(f.speedup_without_loops),
}


def _build_metrics_table(
    title: str, columns: Columns, metrics: Mapping[str, Metrics], note: str = ""
) -> Table:
    rows = [
        [configuration, *(format_cell(result) for format_cell in columns.values())]
        for configuration, result in metrics.items()
    ]
    return Table(title, ["Arm", *columns], rows, note)


def build_detail_tables(metrics: Mapping[str, Metrics]) -> list[Table]:
    return [
        _build_metrics_table(
            "Speed",
            _SPEED_COLUMNS,
            metrics,
            "From the first token on, unless it says with prompt. Brackets hold 95% intervals.",
        ),
        _build_metrics_table(
            "Costs",
            _COST_COLUMNS,
            metrics,
            "Peak memory is that of the whole process, with every arm's models, less mapped files.",
        ),
        _build_metrics_table(
            "Outputs",
            _OUTPUT_COLUMNS,
            metrics,
            f"An output loops if more than {LOOP_THRESHOLD:.0%} of its {REP_N}-grams are repeats.",
        ),
    ]


def format_conclusion(summary: Summary) -> str:
    """Describe the fastest speculative configuration in a sentence, including prefill time."""
    baseline, *others = summary.overall
    speculative_names = [
        configuration for configuration in others if configuration not in summary.against_peers
    ]
    if not speculative_names:
        return f"No arm made guesses, so the tables compare only {baseline} and any peers."
    ratios = {
        configuration: ratio
        for configuration in speculative_names
        if (ratio := summary.overall[configuration].speedup_with_prompt)
    }
    if not ratios:
        return f"No answer could be compared with {baseline}."
    configuration, ratio = max(ratios.items(), key=lambda item: item[1].value)
    best = summary.overall[configuration]
    if ratio.value <= 1:
        return (
            f"Nothing was faster than {baseline}; the best, {configuration}, ran at "
            f"{ratio.value:.2f}x, counting the prompt's time."
        )
    caveat = " (which may be chance)" if (ratio.low or 0) <= 1 else ""
    return (
        f"The fastest, {configuration}, answered {ratio.value:.2f}x as fast as {baseline}{caveat}, "
        f"counting the prompt's time, with the same text in {best.same_text} of {best.answers} "
        "answers."
    )


def build_overview_tables(summary: Summary) -> list[Table]:
    def build_task_row(task: str) -> list[str]:
        ratios = [metrics.speedup for metrics in list(summary.tasks[task].values())[1:]]
        return [task, *(f"{ratio.value:.2f}x" if ratio else "-" for ratio in ratios)]

    notes = [
        [configuration, note]
        for configuration, metrics in summary.overall.items()
        for note in metrics.notes
    ]
    return [
        *build_detail_tables(summary.overall),
        *build_draft_tables(summary.drafts),
        *([Table("Notes", ["Arm", "In some answers"], notes)] if notes else []),
        Table(
            "Speedup by task",
            ["Task", *list(summary.overall)[1:]],
            list(map(build_task_row, summary.tasks)),
        ),
        *(
            _build_metrics_table(f"Against {peer}", _RATIO_COLUMNS, metrics)
            for peer, metrics in summary.against_peers.items()
        ),
    ]


def build_draft_tables(drafts: Mapping[str, str]) -> list[Table]:
    rows = [[configuration, description] for configuration, description in drafts.items()]
    return [Table("Draft models", ["Arm", "Back end and precision"], rows)] if rows else []


def build_replay_table(
    stats_by_configuration: Mapping[str, Sequence[Stats]], baseline_pass_s: float
) -> Table:
    rows = []
    for configuration, stats in stats_by_configuration.items():
        speedup = compute_projected_speedup(stats, baseline_pass_s)
        pass_count = sum(entry.target_passes for entry in stats) or 1
        rows.append(
            [
                configuration,
                format_number(compute_tokens_per_pass(stats), ".2f"),
                format_number(compute_accept_rate(stats), ".0%"),
                format_number(sum(entry.drafted_tokens for entry in stats) / pass_count, ".1f"),
                format_number(sum(entry.draft_passes for entry in stats) / pass_count, ".1f"),
                "-" if speedup is None else f"{speedup:.2f}x",
                next((entry.note for entry in stats if entry.note), ""),
            ]
        )
    return Table(
        "Replay",
        header=[
            "Arm",
            "Tokens a pass",
            "Accept rate",
            "Draft tokens",
            "Draft passes",
            "Projected speedup",
            "Note",
        ],
        rows=rows,
        note="The projection counts the two models' passes, as measured at a short context, only.",
    )


def build_ranking_table(estimates: Sequence[Estimate]) -> Table:
    rows = [
        [
            estimate.draft or "no draft",
            f"{estimate.speedup:.2f}x",
            f"{estimate.tokens_per_pass:.2f}",
            format_number(estimate.weight_bytes or None, ".2f", 1e-9),
            format_number(estimate.overlap, ".0%"),
        ]
        for estimate in estimates
    ]
    return Table(
        "Drafts, best first",
        header=["Draft", "Expected speedup", "Tokens a pass", "Weights, GB", "Vocabulary overlap"],
        rows=rows,
        note="Estimated by replay, over plain decoding. tokentiming bench measures it.",
    )
