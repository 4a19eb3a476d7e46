"""Streams a completion to the terminal, and prints its statistics."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tokentiming.cli.terminal import print_dimmed, print_stderr, write_stdout
from tokentiming.results import Chunk, Result, Stats

if TYPE_CHECKING:
    from tokentiming.chat.turn import Event, Turn

# ANSI colour codes by token source. Tokens sampled without a draft have no colour.
_SOURCE_COLOURS = {"draft": 32, "mtp": 36, "lookup": 34, "prediction": 35, "recycled": 33}


def print_completion(
    chunks: Iterable[Chunk], show_source: bool, turn: "Turn | None" = None
) -> Result:
    """Print `chunks`. With `turn`, reasoning goes to stderr and only content to stdout."""
    source_counts = Counter[str]()
    colours = _SOURCE_COLOURS if show_source and not os.environ.get("NO_COLOR") else {}
    try:
        for chunk in chunks:
            if turn is None:
                write_stdout(chunk.text, colours.get(chunk.source))
            else:
                _print_events(turn.process_chunk(chunk), colours.get(chunk.source))
            source_counts[chunk.source] += 1
    finally:
        if source_counts:
            write_stdout("\n")
    if show_source:
        legend_colours = colours if sys.stderr.isatty() else {}
        legend = [
            f"\x1b[{legend_colours[name]}m{name} {count}\x1b[0m"
            if name in legend_colours
            else f"{name} {count}"
            for name, count in source_counts.most_common()
        ]
        print("Tokens by source:", ", ".join(legend), file=sys.stderr)
    assert chunk.result is not None
    return chunk.result


def _print_events(events: Iterable["Event"], colour: int | None) -> None:
    for kind, part, text in events:
        if part.kind != "thinking":
            write_stdout(text, colour)
        else:
            print_dimmed({"opened": "Thinking: ", "grew": text, "closed": "\n\n"}[kind])


def print_stats(stats: Stats, backend_description: str) -> None:
    prefill_count = stats.prompt_tokens - stats.cached_tokens
    parts = [
        f"{stats.completion_tokens} tokens at {stats.tokens_per_s:.1f} tokens/s",
        f"{stats.tokens_per_pass:.2f} per target pass",
        f"{stats.accepted_tokens} of {stats.drafted_tokens} draft tokens accepted",
        f"read {prefill_count} of {stats.prompt_tokens} prompt tokens in {stats.ttft_s:.2f} s",
        backend_description,
    ]
    print_stderr(" | ".join([*parts, stats.note] if stats.note else parts))
