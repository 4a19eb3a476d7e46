import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from tokentiming.cli import flags
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import print_stderr, read_text_argument, write_stdout
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.alignment.explanation import Explanation

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def align(
    command: Context,
    text: Annotated[str | None, Argument(help="Read from stdin if left out, or -.")] = None,
    model: flags.Model = None,
    draft: flags.Draft = None,
    band: Annotated[int, Option(min=0, help="The half-width of the Sakoe-Chiba band.")] = 8,
    plot: Annotated[Path | None, Option(help="Also draw it, as PNG, SVG or PDF.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    as_json: flags.Json = False,
) -> None:
    """Show how two tokenizers' tokens for a text are aligned. No weights are loaded."""
    text = read_text_argument(text, "text")
    model, (draft,) = flags.resolve_model_names(model, [draft])
    if draft is None:
        raise InputError("There is no draft to align with; name one with -d.")
    if plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"Cannot draw {plot}; end --plot with {', '.join(_PLOT_SUFFIXES)}.")
        flags.lock_new_outputs(command, plot, flag="--plot")

    with suspend_gc():
        from tokentiming.alignment.explanation import explain_alignment
        from tokentiming.alignment.vocabulary import Vocabulary
        from tokentiming.engine.loader import Loader

    loader = Loader(trust_remote_code=trust_remote_code)
    draft_vocabulary, target_vocabulary = (
        Vocabulary(loader.load_tokenizer(name)) for name in (draft, model)
    )
    explanation = explain_alignment(text, draft_vocabulary, target_vocabulary, band)
    if as_json:
        cells = [[*cell, cost] for cell, cost in explanation.costs.items()]
        write_stdout(json.dumps(vars(explanation) | {"costs": cells}) + "\n")
    else:
        write_stdout(
            "".join(f"{line.rstrip()}\n" for line in _format_explanation(explanation, text))
        )
    if plot:
        from tokentiming.cli.align_plot import plot_alignment

        plot_alignment(explanation, Path(draft).name, Path(model).name).savefig(
            plot, bbox_inches="tight", dpi=150
        )
        print_stderr(f"Wrote {plot}")


def _format_explanation(explanation: "Explanation", text: str) -> Iterator[str]:
    from rich.cells import cell_len, set_cell_size

    yield "Draft   " + " | ".join(explanation.draft)
    yield "Target  " + " | ".join(explanation.proxy)
    if explanation.text != text:
        yield (
            f"The draft's tokens change the text to {explanation.text!r}, and the target encodes "
            "that."
        )
    yield "\nThe cheapest cost to each cell: [n] is on the path, and . is outside the band.\n"
    label_width = max(map(cell_len, explanation.draft))
    cell_width = len(str(int(max(explanation.costs.values())))) + 2
    columns = range(len(explanation.proxy))
    yield " " * label_width + "".join(f"{j + 1:>{cell_width}} " for j in columns)
    for i, label in enumerate(explanation.draft):
        cells = [
            f"{explanation.costs[i, j]:g}" if (i, j) in explanation.costs else "." for j in columns
        ]
        marked = [f"[{c}]" if (i, j) in explanation.path else f"{c} " for j, c in enumerate(cells)]
        yield set_cell_size(label, label_width) + "".join(
            cell.rjust(cell_width + 1) for cell in marked
        )
    yield "\nEach target token takes the probability of a draft token:\n"
    label_width = max(map(cell_len, explanation.proxy))
    for j, (label, origin) in enumerate(zip(explanation.proxy, explanation.origins, strict=True)):
        aligned_count = sum(column == j for _, column in explanation.path)
        annotation = "  (a copy)" if explanation.origins.count(origin) > 1 else ""
        if aligned_count > 1:
            annotation = f"  (the last of {aligned_count})"
        marker = " *" * (j in explanation.strays)
        yield (
            f"{j + 1:>3}  {set_cell_size(label, label_width)}  <-  "
            f"{explanation.draft[origin]}{annotation}{marker}"
        )
    if explanation.strays:
        yield "\n* That token lies elsewhere in the text: edit distance makes short tokens cheap."
