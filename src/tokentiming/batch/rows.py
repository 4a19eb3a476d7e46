"""Converts each record of a prompt file to messages, options and pass-through columns."""

import json
import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tokentiming.batch.records import RecordReader, check_decoded, select_reader
from tokentiming.batch.row_options import is_option, parse_option
from tokentiming.batch.tables import Cells, normalize_name
from tokentiming.batch.template import Template
from tokentiming.engine.prompts import normalize_chat_messages
from tokentiming.errors import InputError
from tokentiming.options import RANDOM_SEED

type Json = dict[str, Any]

_ID_FIELDS = ("id", "question_id", "custom_id")
_IGNORED_BODY_FIELDS = {"model", "user", "metadata", "store", "stream", "service_tier"}


@dataclass
class Row:
    line: int
    id: Any = None
    messages: list[Json] = field(default_factory=list)  # up to the first completion
    later_turns: tuple[str, ...] = ()
    options: Json = field(default_factory=dict)  # the engine's, and `system` and `raw`
    columns: Json = field(default_factory=dict)
    stop_cell: str = ""  # unparsed, for the keys of stored output files
    error: str | None = None  # the reason that the row is invalid

    def derive_seed(self, base: int | None) -> int:
        """A seed that differs by line, and is the same in every run with that `base`."""
        return ((secrets.randbits(24) if base == RANDOM_SEED else base or 0) << 24) + self.line


@dataclass
class PromptFile:
    file: IO[str]
    path: Path
    template: Template | None = None
    option_columns: Collection[str] | None = None  # normalized names
    _reader: RecordReader | None = None

    def read_rows(self, report: Callable[[str], object] = lambda notice: None) -> Iterator[Row]:
        """Streams the rows from the top of the file, and calls `report` for skipped lines."""
        row, columns = None, self.template.columns if self.template else []
        try:
            self._reader = self._reader or select_reader(self.file, self.path, columns)
            for line, record in self._reader():
                if isinstance(record, Warning):
                    report(str(record))
                else:
                    row = self._parse_row(line, record)
                    yield row
            if row is None:
                raise InputError("contains no prompts; write one a line.")
        except UnicodeError as error:
            raise InputError(f"Cannot decode {self.path} ({error}); save it as UTF-8.") from error
        except InputError as error:
            raise InputError(f"{self.path} {error}") from error

    def _parse_row(self, line: int, record: Any) -> Row:
        record, delimiter = record if isinstance(record, Cells) else (record, None)
        if isinstance(record, str):
            record = {self.template.columns[0] if self.template else "prompt": record}
        if not isinstance(record, dict):
            cause = record if isinstance(record, ValueError) else "not a JSON object; write one."
            return Row(line, error=str(cause))
        fields = {normalize_name(name): value for name, value in record.items()}
        row = Row(line, next((fields[name] for name in _ID_FIELDS if name in fields), None))
        option_names = self._select_options(fields)
        try:
            check_decoded(json.dumps(record, ensure_ascii=False))
            if isinstance(record.get("body"), dict) and "custom_id" in record:
                record, row.options = _convert_openai_request(record)
                option_names = set(filter(is_option, record))
            self._fill_row(row, record, option_names, delimiter)
        except (ValueError, RecursionError) as error:
            row.error = str(error)
        return row

    def _select_options(self, names: Collection[str]) -> Collection[str]:
        placeholders = self.template.normalized_names if self.template else ()
        options = [name for name in names if is_option(name) and name not in placeholders]
        if options and self.template and self.option_columns is None:
            raise InputError(
                "has columns that could be data or options; add --option-columns "
                f"{','.join(options)} for options, or --option-columns none for data."
            )
        return options if self.option_columns is None else self.option_columns

    def _fill_row(
        self, row: Row, record: Json, option_names: Collection[str], delimiter: str | None
    ) -> None:
        prompt_fields = {}
        for column, value in record.items():
            name = normalize_name(column)
            is_chat = name in ("messages", "turns") and isinstance(value, list)
            if name in option_names:
                try:
                    row.options |= parse_option(name, value, delimiter)
                except InputError as error:  # the other fields still count, for resuming
                    row.error = row.error or str(error)
                row.stop_cell = value if delimiter and name == "stop" else row.stop_cell
            elif not self.template and (name == "prompt" or is_chat):
                prompt_fields[name] = value
            else:
                row.columns[column] = value
        fields = {"prompt": self.template.render_prompt(record)} if self.template else prompt_fields
        row.messages, row.later_turns = _build_messages(fields)
        normalize_chat_messages(row.messages)


def _build_messages(fields: Json) -> tuple[list[Json], tuple[str, ...]]:
    match fields:
        case {"messages": [_, *_] as messages} if all(isinstance(m, dict) for m in messages):
            return list(messages), ()
        case {"turns": [first, *later]} if all(isinstance(t, str) for t in (first, *later)):
            return [{"role": "user", "content": first}], tuple(later)
        case {"prompt": str(prompt)}:
            return [{"role": "user", "content": prompt}], ()
    raise ValueError("no prompt, messages or turns; add one, or use --template.")


def _convert_openai_request(record: Json) -> tuple[Json, Json]:
    """A line of an OpenAI batch file, as the fields of a plain row and additional options."""
    url, body = str(record.get("url", "/v1/chat/completions")), dict(record["body"])
    if not url.endswith(("/completions", "/responses")):
        raise ValueError(f"url is {url:.60}; only completions and responses are supported.")
    if (prompt := body.pop("input", None)) is not None:
        body["prompt" if isinstance(prompt, str) else "messages"] = prompt
    if isinstance(body.get("text"), dict):
        body["response_format"] = body.pop("text").get("format")
    if isinstance(body.get("logprobs"), bool):
        body["logprobs"] = body.pop("top_logprobs", 0) if body["logprobs"] else None
    for message in body["messages"] if isinstance(body.get("messages"), list) else ():
        if isinstance(message, dict) and message.get("role") == "developer":
            message["role"] = "system"
    body["system"] = body.pop("instructions", None)
    fields = {k: v for k, v in body.items() if v is not None and k not in _IGNORED_BODY_FIELDS}
    if unknown := [k for k in fields if not is_option(k) and k not in ("prompt", "messages")]:
        raise ValueError(f"body.{unknown[0]:.60} is not supported; remove it.")
    return fields, {"raw": True} if url.endswith("/v1/completions") else {}
