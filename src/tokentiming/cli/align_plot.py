"""Plots an alignment: both token sequences, and the cost matrix with the optimal path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from rich.cells import cell_len

from tokentiming.alignment.explanation import Explanation

_FONTS = ("DejaVu Sans Mono", "Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "Symbola")
_DRAFT_COLOUR, _TARGET_COLOUR, _PATH_COLOUR = "#cfe3f5", "#fde3c4", "#c0392b"
_CELL_SIZE, _CHARACTER_WIDTH = 0.36, 0.085  # inches


def plot_alignment(explanation: Explanation, draft_name: str, target_name: str) -> Figure:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = [name for name in _FONTS if name in installed]
    style = {"family": fonts, "size": 10, "parse_math": False}
    draft, proxy = (
        _escape_missing_glyphs(row, fonts) for row in (explanation.draft, explanation.proxy)
    )
    width = max(
        _compute_label_widths(draft).sum(),
        _compute_label_widths(proxy).sum(),
        _CELL_SIZE * len(proxy),
    )
    heights = [1.5, 0.9 + _CHARACTER_WIDTH * max(map(cell_len, proxy)), _CELL_SIZE * len(draft)]
    figure = Figure((width, sum(heights)))
    grid = figure.add_gridspec(3, height_ratios=heights, left=0, right=1, top=1, bottom=0, hspace=0)
    _plot_token_rows(
        figure.add_subplot(grid[0]),
        explanation,
        {f"draft\n{draft_name.strip()}": draft, f"target\n{target_name.strip()}": proxy},
        style,
    )
    _plot_cost_matrix(figure.add_subplot(grid[2]), explanation, draft, proxy, style)
    return figure


def _escape_missing_glyphs(labels: Sequence[str], fonts: Sequence[str]) -> list[str]:
    """Replace each character that none of `fonts` supports with its code point."""
    faces = [font_manager.get_font(font_manager.findfont(name)) for name in fonts]
    supported = {c for c in "".join(labels) if any(face.get_char_index(ord(c)) for face in faces)}
    return ["".join(c if c in supported else f"‹{ord(c):X}›" for c in label) for label in labels]


def _compute_label_widths(labels: Sequence[str]) -> Any:
    return np.array([_CHARACTER_WIDTH * cell_len(label) + 0.18 for label in labels])


def _plot_token_rows(
    axes: Any, explanation: Explanation, rows: dict[str, list[str]], style: Any
) -> None:
    centres = []
    row_ys, row_colours = (1, 0), (_DRAFT_COLOUR, _TARGET_COLOUR)
    for (title, labels), y, colour in zip(rows.items(), row_ys, row_colours, strict=True):
        widths = _compute_label_widths(labels)
        centres.append((widths.cumsum() - widths / 2) / widths.sum())
        box = {"boxstyle": "round,pad=0.25", "facecolor": colour, "linewidth": 0}
        for x, label in zip(centres[-1], labels, strict=True):
            axes.text(x, y, label, ha="center", va="center", bbox=box, **style)
        axes.text(-0.02, y, title, ha="right", va="center", parse_math=False)
    for i, j in explanation.path:
        is_transfer = explanation.origins[j] == i
        arrow_style = {
            "arrowstyle": "->" if is_transfer else "-",
            "color": _PATH_COLOUR if is_transfer else "0.7",
        }
        axes.annotate("", (centres[1][j], 0.15), (centres[0][i], 0.85), arrowprops=arrow_style)
    axes.set(xlim=(0, 1), ylim=(-0.2, 1.25))
    axes.set_title("Arrows carry the draft's probabilities", loc="left", size=11)
    axes.set_axis_off()


def _plot_cost_matrix(
    axes: Any, explanation: Explanation, draft: list[str], proxy: list[str], style: Any
) -> None:
    costs, max_cost = np.full((len(draft), len(proxy)), np.nan), max(explanation.costs.values())
    for (i, j), cost in explanation.costs.items():
        costs[i, j] = cost
        circle = {"boxstyle": "circle,pad=0.2", "facecolor": _PATH_COLOUR, "linewidth": 0}
        path_style = {"bbox": circle, "color": "white"} if (i, j) in explanation.path else {}
        axes.text(j, i, f"{cost:g}", ha="center", va="center", size=8, **path_style)
    axes.imshow(costs, cmap="Greys", vmin=-0.25 * max_cost - 1, vmax=2 * max_cost + 4)
    axes.plot(*np.transpose(explanation.path)[::-1], color=_PATH_COLOUR)
    axes.set_xticks(range(len(proxy)), proxy, rotation=90, **style)
    axes.set_yticks(range(len(draft)), draft, **style)
    axes.tick_params(labeltop=True, labelbottom=False, length=0)
    axes.set_anchor("NW")
    axes.set_title(
        "The cheapest path by edit distance; white is outside the band", loc="left", size=11
    )
