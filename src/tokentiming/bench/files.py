"""The JSON files that `bench` and `record` write, each with a `kind` and a `format` version."""

import json
from pathlib import Path
from typing import Any

from tokentiming.errors import InputError
from tokentiming.outputs import write_atomically

FORMAT_VERSION = 1


def save_json_file(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_atomically(
        path, json.dumps({"kind": kind, "format": FORMAT_VERSION, **content}, ensure_ascii=True)
    )


def load_json_file(path: Path, kind: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.pop("kind", None) != kind:
        raise InputError(f"{path} is not a {kind} file; give one that tokentiming wrote, in UTF-8.")
    if (version := content.pop("format", None)) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this reads {FORMAT_VERSION}; upgrade tokentiming."
        )
    return content
