"""CSV and TSV: the header rule and the quoting rule, as docs/batch.md states them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

from tokentiming.errors import InputError

type Record = tuple[int, Any]  # a row number, and a value, a Warning or a ValueError

_NO_DELIMITER = "\x1f"  # in a single column, commas and semicolons are text
_OPTIONAL_QUOTING = ("\t", _NO_DELIMITER)
_MAX_TITLE_ROWS = 30
_NAME = r'"?[^\W\d][\w -]*"?'
BARE_NAMES = re.compile(rf"\s*{_NAME}([,;\t|]{_NAME})+(\n|\Z)")  # prose has ", " between words


class Cells(NamedTuple):
    by_column: dict[str, str]
    delimiter: str


class _CsvRow(NamedTuple):
    number: int = 0  # from 1, as in a spreadsheet
    cells: Sequence[str] = ()
    location: str = ""  # "line 2", or "lines 2 to 4"
    is_malformed: bool = False

    @property
    def width(self) -> int:
        """The number of non-empty cells."""
        return sum(bool(cell.strip()) for cell in self.cells) + self.is_malformed


@dataclass(frozen=True)
class Table:
    read_lines: Callable[[], Iterable[str]]
    delimiter: str
    header: _CsvRow = _CsvRow()  # noqa: RUF009, it is immutable
    is_quoted: bool = True

    def read_records(self) -> Iterator[Record]:
        names, has_multiline_row = _deduplicate_names(self.header.cells), False
        for number, cells, location, is_malformed in self.parse_rows():
            if number < self.header.number:
                yield number, Warning(f"Skipped {location}, above the header.")
            elif cells == self.header.cells:  # concatenated files repeat the header
                yield number, Warning(f"Skipped {location}, the header {cells!r:.80}.")
            elif is_malformed:
                yield number, ValueError(f"a quote in {location} is not closed or not doubled.")
            elif any(map(str.strip, cells[len(names) :])):
                yield number, ValueError(f"more cells than the header in {location}; add quotes.")
            else:
                if not has_multiline_row and (has_multiline_row := "\n" in "".join(cells)):
                    yield number, Warning(f"Quoted cells span lines, first in {location}.")
                columns = zip(names, [*cells, *[""] * len(names)], self.header.cells, strict=False)
                record = {name: cell for name, cell, raw in columns if raw.strip() or cell}
                yield number, Cells(record, self.delimiter)

    def parse_rows(self) -> Iterator[_CsvRow]:
        """The non-empty rows."""
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            self.read_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.delimiter not in _OPTIONAL_QUOTING,
            strict=True,
        )
        for number in count(1):
            first = reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = None
            last = reader.line_num
            location = f"lines {first} to {last}" if last > first else f"line {first}"
            if (row := _CsvRow(number, cells or [], location, cells is None)).width:
                yield row

    def is_rectangular(self) -> bool:
        header = self.header
        rows = (row for row in self.parse_rows() if row.number >= header.number)
        return next(rows) == header and all(len(row.cells) == len(header.cells) for row in rows)


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_table(head: str, required: Sequence[str], has_table_suffix: bool) -> Table | None:
    """The table whose header is the first row in `head` with the `required` columns."""
    required, matches = list(map(normalize_name, required)), []
    for delimiter in (_NO_DELIMITER, *",;\t|"):
        table = Table(lambda: io.StringIO(head), delimiter)
        rows = [_CsvRow(), *islice(table.parse_rows(), _MAX_TITLE_ROWS + 1), _CsvRow()]
        for above, row, below in zip(rows, rows[1:], rows[2:], strict=False):
            starts_table = not above.number and (len(row.cells) == 1 or BARE_NAMES.match(head))
            is_tabular = has_table_suffix or starts_table or len(below.cells) == len(row.cells) > 1
            if is_tabular and set(required) <= set(map(normalize_name, row.cells)):
                matches.append((replace(table, header=row), above))
    if not matches:
        return None
    table, above = min(matches, key=lambda m: (m[0].header.number, -len(m[0].header.cells)))
    header, names = table.header, list(map(normalize_name, table.header.cells))
    if duplicates := [name for name in required if names.count(name) > 1]:
        raise InputError(f"has two columns named {duplicates[0]!r}; rename one.")
    if header.width == 1 and (wider := [t.header for t, _ in matches if t.header.width > 1]):
        raise InputError(f"has headers in {header.location} and {wider[0].location}; remove one.")
    if above.number == header.number - 1 and above.width >= header.width:
        raise InputError(
            f"has a possible header in {header.location}, but {above.location} could be data; "
            "put a header on the first line, or an empty line after the title."
        )
    return table


def resolve_quoting(table: Table, has_csv_suffix: bool) -> Table:
    """Tab-separated and single-column files may be unquoted: select the mode that parses."""
    if table.delimiter not in _OPTIONAL_QUOTING:
        return table
    unquoted = replace(table, is_quoted=False)
    if (unquoted_fits := unquoted.is_rectangular()) != table.is_rectangular():
        return unquoted if unquoted_fits else table
    for row in () if has_csv_suffix else table.parse_rows():
        if any("\n" in cell and (unquoted_fits or "\t" in cell) for cell in row.cells):
            raise InputError(
                f"is ambiguous: {row.location} are one row if quotes enclose cells, and several "
                'if not; for one, name the file .csv, and for several, write "a as """a".'
            )
    return table


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    unique: dict[str, None] = {}
    for index, name in enumerate(map(str.strip, names), 1):
        unique[name if name and name not in unique else f"{name or 'column'}_{index}"] = None
    return list(unique)
