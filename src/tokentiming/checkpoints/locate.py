"""Resolves a path, a hub name or an Ollama name to a checkpoint."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.gguf.reader import list_shard_names
from tokentiming.checkpoints.gguf.selection import (
    find_matching_files,
    select_directory_file,
    select_repository_file,
)
from tokentiming.checkpoints.huggingface import hub
from tokentiming.checkpoints.huggingface.checkpoint import HfCheckpoint, is_snapshot_complete
from tokentiming.checkpoints.ollama.store import find_ollama_checkpoint
from tokentiming.errors import InputError

type Checkpoint = HfCheckpoint | GgufCheckpoint

_NON_GGUF_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "adapter_config.json")


def locate_checkpoint(name: str) -> Checkpoint:
    """Resolve `name`. GGUF files are downloaded immediately, and other weights on first use."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - an unknown user's ~ is no error
    if path.is_file():
        return GgufCheckpoint(name, path)
    tag = name.rpartition(":")[2] if ":" in path.name and not path.is_dir() else ""
    untagged_name, directory = (text.removesuffix(f":{tag}") for text in (name, str(path)))
    if untagged_name and Path(directory).is_dir():
        files = hub.list_files(Path(directory), "*") + hub.list_files(Path(directory), "*/*.gguf")
        if tag or _has_only_gguf(files):
            return GgufCheckpoint(name, Path(directory, select_directory_file(name, files, tag)))
        return HfCheckpoint(name, Path(directory))
    if name.startswith((".", "/", "~")) or (name.lower().endswith(".gguf") and not tag):
        raise InputError(
            f"Cannot load {name!r} (there is no such file or directory); check the path."
        )
    repository = hub.Repository(re.sub(r"^(hf|huggingface)\.co/", "", untagged_name))
    if (tag or not repository.snapshot) and (checkpoint := find_ollama_checkpoint(name)):
        return checkpoint
    if not hub.REPOSITORY_NAME_PATTERN.fullmatch(repository.name) or (
        tag and "/" not in repository.name
    ):
        raise InputError(
            f"Cannot load {name!r} (it is not a file, a directory or a hub name, and Ollama does "
            "not have it); check the name."
        )
    return _locate_on_hub(name, repository, tag)


def _locate_on_hub(name: str, repository: hub.Repository, tag: str) -> Checkpoint:
    """Cached files take precedence. Only a listing from the hub selects the latest revision."""
    cached_files = repository.list_cached_files()
    files = repository.snapshot.listing if repository.snapshot else None
    if (tag or _has_only_gguf(files or cached_files)) and find_matching_files(cached_files, tag):
        return _download_gguf(name, repository, cached_files, tag, use_latest=False)
    if files is None and is_snapshot_complete(repository):
        files = cached_files
    if use_latest := bool(tag) or files is None:
        files = repository.fetch_listing()
    if tag or _has_only_gguf(files or ()):
        return _download_gguf(name, repository, files or (), tag, use_latest)
    return HfCheckpoint.from_hub(repository, files or (), use_latest)


def _download_gguf(
    name: str, repository: hub.Repository, files: Sequence[str], tag: str, use_latest: bool
) -> GgufCheckpoint:
    file = select_repository_file(name, files, tag)
    return GgufCheckpoint(
        name, repository.download_files(list_shard_names(file), use_latest) / file
    )


def _has_only_gguf(files: Sequence[str]) -> bool:
    has_other_weights = any(
        fnmatch(file, pattern) for file in files for pattern in _NON_GGUF_PATTERNS
    )
    return not has_other_weights and any(file.lower().endswith(".gguf") for file in files)
