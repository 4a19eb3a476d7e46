"""Builds a directory's tokenizer with transformers, and caches it on disk for later startups.

transformers rebuilds some tokenizers by class, so `tokenizer.json` alone may tokenize differently.
It also imports torch if available, so a process that has not imported torch uses a subprocess.
"""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from tokentiming.checkpoints.huggingface.hub import list_files
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError, summarize_error

TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# Needed only if there is no tokenizer.json.
LEGACY_TOKENIZER_FILES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
_SUBPROCESS_SCRIPT = (
    f"import sys; sys.modules['torch'] = None; import {__name__} as m; m.serve(*sys.argv[1:])"
)


def load_cached_tokenizer(name: str, directory: Path) -> Tokenizer:
    cache_path = (
        Path(constants.HF_ASSETS_CACHE) / "tokentiming" / f"{_compute_fingerprint(directory)}.jsonl"
    )
    with suppress(Exception):  # missing or corrupt cache file; tokenizers raises a bare Exception
        return Tokenizer.from_serialized(cache_path.read_text("utf-8"))
    needs_subprocess = find_spec("torch") and "torch" not in sys.modules
    serialized = (
        _build_in_subprocess(name, directory)
        if needs_subprocess
        else _build_serialized_tokenizer(name, directory)
    )
    with suppress(OSError):  # the cache is optional
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.with_suffix(f".{os.getpid()}").write_text(serialized, "utf-8")
        cache_path.with_suffix(f".{os.getpid()}").replace(cache_path)
    return Tokenizer.from_serialized(serialized)


def load_transformers_tokenizer(name: str, source: str | Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub, json and tokenizers raise unrelated types
        raise build_loading_error(name, error) from error
    # transformers built an empty tokenizer from the config alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name!r} has no tokenizer files; save its tokenizer beside it.")
    return tokenizer


def build_loading_error(name: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{name!r} runs code of its own; if you trust it, pass --trust-remote-code "
            "(trust_remote_code=True in Python)."
        )
    return InputError(f"Cannot load {name!r} ({summarize_error(error)}).")


def serve(name: str, directory: str) -> None:
    """Entry point of `_SUBPROCESS_SCRIPT`: write the serialized tokenizer to stdout."""
    try:
        sys.stdout.buffer.write(_build_serialized_tokenizer(name, Path(directory)).encode())
    except InputError as error:
        sys.exit(f"\n{error}")


def _build_serialized_tokenizer(name: str, directory: Path) -> str:
    tokenizer = load_transformers_tokenizer(name, directory, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{name!r} has no tokenizer.json; convert its tokenizer with the tokenizers library."
        )
    return Tokenizer.serialize_tokenizer(tokenizer)


def _build_in_subprocess(name: str, directory: Path) -> str:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONIOENCODING": "utf-8",
    }
    command = [sys.executable, "-P", "-c", _SUBPROCESS_SCRIPT, name, str(directory)]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        error_message = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            error_message or f"Building the tokenizer of {name!r} was interrupted; try again."
        )
    return result.stdout.decode()


def _compute_fingerprint(directory: Path) -> str:
    """Hash the tokenizer files in `directory` and the installed transformers version."""
    transformers_init_path = Path(getattr(find_spec("transformers"), "origin", __file__))
    digest = hashlib.sha256(transformers_init_path.read_bytes())  # contains __version__
    for file in list_files(directory, "*") + list_files(directory, "additional_chat_templates/*"):
        if any(fnmatch(file, pattern) for pattern in (*TOKENIZER_FILES, *LEGACY_TOKENIZER_FILES)):
            digest.update(f"\0{file}\0".encode() + (directory / file).read_bytes())
    return digest.hexdigest()[:32]
