"""The JSONL that `generate --prompts` writes, and that a later run resumes."""

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokentiming.batch.rows import Json, Row
from tokentiming.errors import InputError
from tokentiming.outputs import write_atomically

_RECORD_PREFIXES = (b'{"line": 0, "id": ', b'{"line": 0, "text": "', b'{"line": 0, "error": "')


@dataclass
class OutputFile:
    """Each record has a `key`, a hash of its row and of the settings that determine the text.

    Format 1 hashes only the seed among a row's options. Format 2 adds `columns`. Format 3 adds
    `model_fingerprint`, which replaces the models' names in the key.
    """

    path: Path
    settings: Json
    legacy_settings: Json  # for formats 1 and 2
    get_fingerprint: Callable[[], str]
    formats: bytearray = field(default_factory=bytearray)  # of each line's stored record, or 0

    def get_stored_format(self, row: Row) -> int:
        return self.formats[row.line] if row.line < len(self.formats) else 0

    def is_outdated(self, row: Row) -> bool:
        """Whether its stored record ignored or misread its options."""
        number = self.get_stored_format(row)
        return number > 0 and (bool(row.error) or _list_options(row)[number - 1] != row.options)

    def resume_job(self, rows: Iterable[Row]) -> None:
        """Verifies the stored records. Removes error records and a truncated last line."""
        keys, id_hashes = array("Q"), array("q")  # by line, with a key for each format
        settings = self.legacy_settings, self.legacy_settings, self.settings
        for row in rows:
            gap = row.line - len(id_hashes)
            id_hashes.extend([0] * gap + [hash(str(row.id))])
            keys.extend(
                [0] * 3 * gap + [*map(_compute_key, [row] * 3, _list_options(row), settings)]
            )
        if not self.path.exists():
            write_atomically(self.path, "")
        self.formats, byte_count = bytearray(len(id_hashes)), 0
        for text, record in self._read_completions():
            line, fingerprint = record["line"], record.get("model_fingerprint")
            index = 2 if fingerprint else int("columns" in record)
            is_match = (
                0 < line < len(id_hashes) and record["key"] == f"{keys[3 * line + index]:016x}"
            )
            if not is_match or ("id" in record and hash(str(record["id"])) != id_hashes[line]):
                raise InputError(
                    f"{self.path} answers line {line} for another prompt, model or options, or "
                    "under another id; change --output."
                )
            if fingerprint and fingerprint != self.get_fingerprint():
                raise InputError(
                    f"{self.path} was written with other model files; change --output."
                )
            self.formats[line], byte_count = index + 1, byte_count + len(text.encode())
        if byte_count != self.path.stat().st_size:
            write_atomically(self.path, (text for text, _ in self._read_completions()))

    def append_record(self, row: Row, fields: Json) -> None:
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(self.format_record(row, fields))

    def format_record(self, row: Row, fields: Json) -> str:
        head = {"line": row.line} | ({} if row.id is None else {"id": row.id})
        model = {} if "error" in fields else {"model_fingerprint": self.get_fingerprint()}
        key = f"{_compute_key(row, row.options, self.settings):016x}"
        return json.dumps({**head, **fields, "columns": row.columns, **model, "key": key}) + "\n"

    def _read_completions(self) -> Iterator[tuple[str, Json]]:
        """The text and the value of each record that is not an error."""
        truncated_line = 0  # allowed only at the end
        with self.path.open("rb") as file:
            lines = enumerate(map(bytes.strip, file), 1)
            for number, line in ((number, line) for number, line in lines if line):
                try:
                    text = line.decode("utf-8-sig")
                    record = json.loads(text)
                except (ValueError, RecursionError):
                    record = None
                if record is None and not truncated_line and _is_record_prefix(line):
                    truncated_line = number
                elif truncated_line or not _is_output_record(record):
                    raise InputError(
                        f"{self.path}, line {truncated_line or number}, is not an answer that "
                        "tokentiming wrote; change --output."
                    )
                elif "error" not in record:
                    yield f"{text}\n", record


def _list_options(row: Row) -> list[Json]:
    """The row's options, as formats 1 to 3 read them."""
    format_2 = dict(row.options)
    if (cell := row.stop_cell) and isinstance(row.options.get("stop"), str):
        format_2["stop"] = cell if cell[0] == "[" else re.sub(r"\\n(?![a-z])", "\n", cell)
    return [{k: v for k, v in row.options.items() if k == "seed"}, format_2, row.options]


def _compute_key(row: Row, options: Json, settings: Json) -> int:
    others = {name: value for name, value in options.items() if name != "seed"}
    request = [row.messages, row.later_turns, options.get("seed"), *filter(None, [others])]
    digest = hashlib.sha256(json.dumps([request, settings], sort_keys=True).encode()).digest()
    return int.from_bytes(digest[:8])


def _is_output_record(record: Any) -> bool:
    """A completion's key is verified later. An error record is deleted, so it must be exact."""
    match record:
        case {"line": int(), "key": str(key), "error": str()}:
            names = [name for name in record if name not in ("id", "columns")]
            return names == ["line", "error", "key"] and bool(re.fullmatch("[0-9a-f]{16}", key))
        case {"line": int(), "key": str()}:
            return "error" not in record
    return False


def _is_record_prefix(line: bytes) -> bool:
    start = re.sub(rb"\d+", b"0", line[:64], count=1)
    return any(start.startswith(prefix) or prefix.startswith(start) for prefix in _RECORD_PREFIXES)
