"""A repository on the Hugging Face hub. Files in the hub's cache are used without a request."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from glob import escape
from pathlib import Path

import huggingface_hub  # its attributes are imported on first use
from huggingface_hub import constants

from tokentiming.checkpoints.huggingface.hub_cache import Snapshot, find_cached_snapshot
from tokentiming.errors import InputError, summarize_error

REPOSITORY_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# poll() takes milliseconds as a 32-bit integer, so a longer timeout raises OverflowError.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000

# Set at import, since transformers also downloads with these timeouts.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return (
            find_cached_snapshot(self.name)
            if REPOSITORY_NAME_PATTERN.fullmatch(self.name)
            else None
        )

    def list_cached_files(self) -> list[str]:
        return list_files(self.snapshot.path, "**/*") if self.snapshot else []

    def fetch_listing(self) -> list[str]:
        """Request the file names of the latest revision."""
        with self._translate_errors():
            return huggingface_hub.HfApi().list_repo_files(self.name)

    def download_files(self, files: Iterable[str], use_latest: bool = False) -> Path:
        """Return a snapshot directory that has all `files`, downloading the missing ones.

        With `use_latest`, the latest revision replaces the cached one, for later calls too.
        """
        snapshot, files = None if use_latest else self.snapshot, list(files)
        if snapshot and all((snapshot.path / file).exists() for file in files):
            return snapshot.path
        revision, patterns = snapshot.path.name if snapshot else None, list(map(escape, files))
        with self._translate_errors():
            directory = Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=revision, allow_patterns=patterns
                )
            )
            # If a request fails, snapshot_download can return the cached snapshot unchanged.
            if missing_files := [file for file in files if not (directory / file).exists()]:
                raise FileNotFoundError(f"the hub did not send {missing_files[0]}")
        self.snapshot = find_cached_snapshot(self.name)
        return directory

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub library and its HTTP client share no base class
            raise InputError(f"Cannot load {self.name!r} {_describe_error(error)}.") from error


def list_files(directory: Path, pattern: str) -> list[str]:
    return sorted(
        path.relative_to(directory).as_posix() for path in directory.glob(pattern) if path.is_file()
    )


def _describe_error(error: BaseException) -> str:
    """Return the cause in parentheses, followed by the remedy if one is known."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it wraps the failed request's error
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return "(the repository is gated); request access on the hub, and run: hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "(the hub has no such repository, or it is private); check the name, or log in"
    if not _is_writable(Path(constants.HF_HUB_CACHE)):
        return f"({constants.HF_HUB_CACHE} cannot be written to); set HF_HOME"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "(HF_HUB_OFFLINE is set, and the cache is not known to have all its files); unset it"
    return f"(the download failed: {summarize_error(error)})"


def _is_writable(directory: Path) -> bool:
    existing_ancestor = next(
        path for path in (directory, *directory.parents) if os.access(path, os.F_OK)
    )
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)
