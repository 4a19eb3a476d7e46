"""Queries the hub's cache through huggingface_hub, without a request.

Importing those functions imports the HTTP client and the whole hub API, which would slow every
start. So each result is memoized on disk until a file in the repository's cache directory changes.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

# A model loads without these, but generates different text.
_OPTIONAL_FILES = ("tokenizer_config.json", "chat_template.jinja", "generation_config.json")


@dataclass(frozen=True)
class Snapshot:
    path: Path
    listing: list[str] | None  # all files of the revision; some clients do not cache this
    # The _OPTIONAL_FILES that are neither cached nor recorded as absent.
    unresolved_files: list[str]


def find_cached_snapshot(name: str) -> Snapshot | None:
    """Return the cached snapshot of the repository's main branch. It can be incomplete."""
    if not any(Path(constants.HF_HUB_CACHE).glob(f"*{name.rpartition('/')[2]}")):
        return None  # skips the import for Ollama's names, which are looked up here first
    key = hashlib.sha256(os.fsencode(f"{Path(constants.HF_HUB_CACHE).absolute()}\0{name}"))
    memo_path = Path(constants.HF_ASSETS_CACHE, "tokentiming", f"{key.hexdigest()[:32]}.json")
    with suppress(OSError, TypeError, ValueError):  # the memo is missing or corrupt
        fingerprint, path, listing, unresolved_files = json.loads(memo_path.read_bytes())
        if fingerprint == _compute_fingerprint(Path(path)):
            return Snapshot(Path(path), listing, unresolved_files)
    if not (path := _query_snapshot_path(name)):
        return None
    snapshot = _query_snapshot(name, path)
    with suppress(OSError):  # the memo is optional, and a partial write is not valid JSON
        memo = [_compute_fingerprint(path), str(path), snapshot.listing, snapshot.unresolved_files]
        if path == _query_snapshot_path(name):  # no other process changed the revision meanwhile
            memo_path.parent.mkdir(parents=True, exist_ok=True)
            memo_path.write_text(json.dumps(memo))
    return snapshot


def _query_snapshot_path(name: str) -> Path | None:
    with suppress(OSError, ValueError):  # not cached, or an invalid name
        return Path(
            huggingface_hub.snapshot_download(name, ignore_patterns="*", local_files_only=True)
        )
    return None


def _query_snapshot(name: str, path: Path) -> Snapshot:
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    listing, revision = None, path.name
    with suppress(CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(name, revision=revision)
        listing = [file.path for file in tree]
    unresolved_files = [
        file
        for file in _OPTIONAL_FILES
        if huggingface_hub.try_to_load_from_cache(name, file, revision=revision) is None
    ]
    return Snapshot(path, listing, unresolved_files)


def _compute_fingerprint(snapshot_path: Path) -> str:
    """Hash the path, size and modification time of every cached file of the repository."""
    statuses = sorted(
        (str(path), status.st_size, status.st_mtime_ns)
        for path in snapshot_path.parents[1].rglob("*")
        for status in (path.lstat(),)
    )
    return hashlib.sha256(ascii(statuses).encode()).hexdigest()
