"""Terminal input and output. Control codes in generated text are escaped on a terminal."""

import io
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.bench.tables import Table


# In terminal columns. A word above _MAX_WORD_WIDTH is a name, and may be wrapped.
_MAX_TABLE_WIDTH, _MAX_WORD_WIDTH = 100, 20
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure_standard_streams() -> None:
    """Use UTF-8 for pipes and files. Python's default is the locale's, such as cp1252."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            errors = "strict" if stream is sys.stdin else stream.errors
            stream.reconfigure(encoding="utf-8", errors=errors)


def escape_control_codes(text: str) -> str:
    return _CONTROL_CODE.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_stderr(message: str) -> None:
    print(escape_control_codes(message), file=sys.stderr, flush=True)


def print_dimmed(text: str) -> None:
    """Print `text` to stderr, dimmed and without a trailing newline."""
    is_dimmed = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    escaped = escape_control_codes(text.replace("\r", ""))
    print(f"\x1b[2m{escaped}\x1b[0m" if is_dimmed else escaped, end="", file=sys.stderr, flush=True)


def write_stdout(text: str, colour: int | None = None) -> None:
    """Write `text` to stdout. A pipe or file gets it unescaped, as UTF-8, without `colour`."""
    if sys.stdout.isatty():
        escaped = escape_control_codes(text.replace("\r", ""))
        escaped = f"\x1b[{colour}m{escaped}\x1b[0m" if colour and escaped else escaped
        encoded = escaped.encode(sys.stdout.encoding, "replace")
    else:
        encoded = text.encode()
    sys.stdout.buffer.write(encoded)
    sys.stdout.buffer.flush()


def read_text_argument(argument: str | None, argument_name: str) -> str:
    """Return `argument`, or the contents of stdin if `argument` is "-" or None."""
    try:
        if argument == "-" or (argument is None and sys.stdin and not sys.stdin.isatty()):
            with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
                argument = stdin.read().removesuffix("\n")
        if not (argument or "").encode().strip():
            raise InputError(f"The {argument_name} is empty; give it as an argument or on stdin.")
    except UnicodeError as error:
        raise InputError(f"The {argument_name} is not UTF-8; convert it.") from error
    return argument or ""


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Show a progress bar on stderr. It refreshes only between items, so timings exclude it."""
    from rich.console import Console
    from rich.progress import track

    yield from track(
        items, description, total, auto_refresh=False, console=Console(stderr=True), transient=True
    )


def print_tables(tables: Iterable["Table"]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as RichTable

    width = (
        min(shutil.get_terminal_size().columns, _MAX_TABLE_WIDTH)
        if sys.stdout.isatty()
        else _MAX_TABLE_WIDTH
    )
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    for table in tables:
        names_and_widths = zip(table.header, _compute_column_widths(table, width), strict=True)
        columns = [
            Column(
                escape_control_codes(name),
                justify="right" if index else "left",
                overflow="fold",
                width=column_width,
            )
            for index, (name, column_width) in enumerate(names_and_widths)
        ]
        rich_table = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
        for row in table.rows:
            rich_table.add_row(*map(escape_control_codes, row))
        console.print(escape_control_codes(table.title), style="bold")
        console.print(rich_table)
        console.print(table.note + "\n" if table.note else "", style="dim")


def _compute_column_widths(table: "Table", width: int) -> list[int]:
    """Fit each column's longest word, then allocate the free width to cells before headers."""
    columns = list(zip(table.header, *table.rows, strict=True))
    widths = [max(len(word) for cell in column for word in cell.split(" ")) for column in columns]
    widths = [min(word, _MAX_WORD_WIDTH) for word in widths]
    for first_row in (1, 0):
        for index, column in enumerate(columns):
            free_width = width - sum(widths) - 2 * len(widths)
            missing_width = max(map(len, column[first_row:]), default=0) - widths[index]
            widths[index] += max(min(missing_width, free_width), 0)
    return widths
