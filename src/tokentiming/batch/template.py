"""`--template`: a prompt with placeholders for a row's columns."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokentiming.batch.tables import normalize_name
from tokentiming.errors import InputError

_PLACEHOLDER = re.compile(r"(\{)?\{ *([^{}\n]*[^{}\s]) *\}(?(1)\})")
# Braces around anything else may be JSON, so they are replaced only if a column has that name.
_PLAIN_NAME = re.compile(r"\w[^\"':,]*")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._names = list(dict.fromkeys(match[2] for match in _PLACEHOLDER.finditer(text)))
        self.normalized_names = set(map(normalize_name, self._names))
        plain = list(filter(_PLAIN_NAME.fullmatch, self._names))
        self.columns = plain or [name for name in self._names if '"' not in name][:1]  # required
        if not self.columns:
            raise InputError("--template names no column; write one in braces, as in {text}.")

    def render_prompt(self, record: Mapping[str, Any]) -> str:
        cells = {normalize_name(name): value for name, value in record.items()}
        texts = {
            name: _format_value(record.get(name, cells[normalize_name(name)]))
            for name in self._names
            if normalize_name(name) in cells
        }
        if missing := [name for name in self.columns if name not in texts]:
            raise InputError(f"{missing[0]} is missing; add it, or correct --template.")
        if not any(map(str.strip, texts.values())):
            raise InputError(f"{self.columns[0]} is empty; give it a value.")
        return _PLACEHOLDER.sub(lambda match: texts.get(match[2], match[0]), self._text)


def _format_value(value: Any) -> str:
    return (value or "") if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
