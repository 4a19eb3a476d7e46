"""JSON input: one object a line, an array, or concatenated indented objects."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from tokentiming.batch.tables import Record
from tokentiming.errors import InputError

_CHUNK_LENGTH = 1 << 16  # characters
_ITEM_START = re.compile(r"[^\s,\ufeff]|\Z")
# Python writes a missing value as NaN, which would be invalid JSON in the output.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def parse_json_line(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return ValueError(f"{getattr(error, 'msg', error)}; write one JSON object a line.")


def read_json_values(file: IO[str]) -> Iterator[Record]:
    file.seek(0)
    text, number = file.read(_CHUNK_LENGTH).removeprefix("\ufeff").lstrip(), 0
    is_array, at_eof = text.startswith("["), False
    start = int(is_array)
    while True:
        start = next(_ITEM_START.finditer(text, start)).start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            cause = None if end < len(text) or at_eof else "a number may continue"
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
        if cause is None:
            number += 1
            yield number, value
            start = end
        elif not at_eof:
            chunk = file.read(max(_CHUNK_LENGTH, len(text) - start))
            text, start, at_eof = text[start:] + chunk, 0, not chunk
        elif text[start:].rstrip() == "]" * is_array:
            return
        else:
            raise InputError(f"has invalid JSON in item {number + 1} ({cause}); correct it.")


def reject_column_json(records: Iterator[Record]) -> None:
    """Refuse a file that is one object, such as {"data": [...]} or {"text": {"0": ...}}."""
    match list(islice(records, 2)):
        case [(_, dict(value))] if value and not value.keys() & {"messages", "turns"}:
            if all(isinstance(member, dict | list) for member in value.values()):
                raise InputError('has the whole table in one object; save it as orient="records".')
