"""Renders a benchmark as a self-contained HTML page."""

import base64
import io
import warnings
from collections import defaultdict
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from tokentiming.bench.samples import Benchmark
from tokentiming.bench.summary import Summary
from tokentiming.bench.tables import build_detail_tables, build_overview_tables, format_conclusion

_STYLE: Any = {
    "text.parse_math": False,  # dollar signs in names are literal
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render_report(benchmark: Benchmark, summary: Summary) -> str:
    loader = jinja2.PackageLoader("tokentiming.bench", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html.j2")
    samples_by_turn = defaultdict(list)
    for sample in sorted(benchmark.samples, key=lambda s: (s.key, benchmark.arms.index(s.arm))):
        samples_by_turn[sample.key].append(sample)
    with rc_context(_STYLE), warnings.catch_warnings():
        # Missing glyphs do not matter, since the browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        plots = {
            "Speedup over plain decoding": _to_data_url(_plot_speedups(summary)),
            "Time per decoding step": _to_data_url(_plot_step_times(summary)),
        }
    return template.render(
        benchmark=benchmark,
        verdict=format_conclusion(summary),
        tables=build_overview_tables(summary),
        tasks={task: build_detail_tables(metrics) for task, metrics in summary.tasks.items()},
        plots=plots,
        answers=samples_by_turn.values(),
    )


def _create_bar_chart(bar_count: int, label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, 0.9 + 0.36 * bar_count), layout="constrained")
    axes = figure.subplots()
    axes.invert_yaxis()
    axes.set_xlabel(label)
    return figure, axes


def _plot_speedups(summary: Summary) -> Figure:
    ratios = {
        configuration: metrics.speedup
        for configuration, metrics in summary.overall.items()
        if metrics.speedup
    }
    figure, axes = _create_bar_chart(
        len(ratios), "Tokens/s over that of plain decoding, with 95% intervals"
    )
    for configuration, (value, lower_bound, upper_bound) in ratios.items():
        axes.barh(
            configuration, value, color="#999" if configuration in summary.against_peers else "C0"
        )
        axes.hlines(configuration, lower_bound or value, upper_bound or value, color="black")
        axes.annotate(f"  {value:.2f}x", (upper_bound or value, configuration), va="center")
    axes.axvline(1, color="black", linewidth=0.6, linestyle="--")
    axes.margins(x=0.1)
    return figure


def _plot_step_times(summary: Summary) -> Figure:
    step_times = {
        configuration: metrics.round_s
        for configuration, metrics in summary.overall.items()
        if metrics.round_s
    }
    figure, axes = _create_bar_chart(len(step_times), "Milliseconds")
    left = np.zeros(len(step_times))
    for phase in ("verify", "draft", "align", "rest"):
        widths = np.array([breakdown[phase] * 1e3 for breakdown in step_times.values()])
        axes.barh(list(step_times), widths, left=left, label=phase)
        left = left + widths
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _to_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
