"""Detects the format of a prompt file, and streams its records."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from tokentiming.batch.json_records import parse_json_line, read_json_values, reject_column_json
from tokentiming.batch.tables import BARE_NAMES, Record, find_table, resolve_quoting
from tokentiming.errors import InputError

type RecordReader = Callable[[], Iterator[Record]]  # each call starts at the top of the file

_JSON_LINES_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
_HEAD_LENGTH = 1 << 16  # characters that decide the format
_JSON_START = re.compile(r'\s*(\{|\[\s*[{"])')
_MULTILINE_JSON = re.compile(r'\s*(\[\s*[{"\]]|\{\s*\n\s*")')


@contextmanager
def open_text_copy(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """A seekable copy, since `path` may be a pipe, or change during the job."""
    with tempfile.TemporaryFile() as copy:
        try:
            with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as source:
                shutil.copyfileobj(source, copy)
            copy.seek(0)
            encoding = encoding or json.detect_encoding(copy.read(4))
            file = io.TextIOWrapper(copy, encoding, "surrogateescape")
        except OSError as error:
            raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
        except LookupError as error:
            raise InputError(f"Unknown --encoding {encoding!r}; use one like cp1252.") from error
        yield file


def check_decoded(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise InputError("is not UTF-8; save the file as UTF-8, or set --encoding, as in cp1252.")


def select_reader(file: IO[str], path: Path, columns: Sequence[str]) -> RecordReader:
    """`columns` are those that the template requires, if there is one."""
    file.seek(0)
    head, suffix = file.read(_HEAD_LENGTH).removeprefix("\ufeff"), path.suffix.lower()
    if "\0" in head:
        raise InputError("is not text; from a spreadsheet, save it as CSV UTF-8.")
    is_table, is_text = suffix in _TABLE_SUFFIXES, suffix == ".txt"
    if suffix in (".json", *_JSON_LINES_SUFFIXES) or (
        not (is_table or is_text) and _JSON_START.match(head)
    ):
        read_json_lines = partial(_read_line_records, file, parse_json_line)
        reader = partial(read_json_values, file) if _MULTILINE_JSON.match(head) else read_json_lines
        if suffix not in _JSON_LINES_SUFFIXES and head.lstrip().startswith("{"):
            reject_column_json(reader())
        return reader
    required, first_line = columns or ["prompt"], head.lstrip().partition("\n")[0]
    table = find_table(head, required, is_table)
    if table and (not is_text or columns or len(table.header.cells) > 1):
        table = replace(table, read_lines=partial(_read_lines, file))
        return resolve_quoting(table, suffix == ".csv").read_records
    needs_header = is_table or len(columns) > 1 or (columns and "\t" in first_line)
    if first_line and (needs_header or BARE_NAMES.match(head)):
        check_decoded(head)
        advice = "correct --template" if columns else 'name a column, as in --template "{text}"'
        raise InputError(
            f"has no header with {', '.join(required)} ({first_line!r:.80}); {advice}."
        )
    return partial(_read_line_records, file, str)


def _read_lines(file: IO[str]) -> Iterator[str]:
    file.seek(0)
    return (line.removeprefix("\ufeff") for line in file)  # concatenated files each have a BOM


def _read_line_records(file: IO[str], parse: Callable[[str], object]) -> Iterator[Record]:
    lines = enumerate(map(str.strip, _read_lines(file)), 1)
    return ((number, parse(line)) for number, line in lines if line)
