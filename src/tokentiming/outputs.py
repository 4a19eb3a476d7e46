"""Locks and atomically writes output files, so that no run overwrites another's data."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zlib import crc32

from filelock import FileLock, Timeout

from tokentiming.errors import InputError


@contextmanager
def lock_output_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` until the block exits or the process ends."""
    resolved_path = path.resolve()
    lock = FileLock(
        resolved_path.parent
        / f".{resolved_path.name[:50]}.{crc32(os.fsencode(resolved_path.name)):08x}.lock",
        timeout=0,
    )
    try:
        resolved_path.parent.stat()  # acquiring the lock would create a mistyped directory
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {path}; wait, or choose another path.") from error
    except OSError as error:
        raise _create_write_error(path, error) from error
    try:
        yield
    finally:
        with suppress(OSError):  # unlink before release, so the next run locks a new file
            Path(lock.lock_file).unlink()
        lock.release()


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Write `text` to a temporary file and rename it, so an interruption leaves `path` intact."""
    temporary_path = path.with_name(f".tokentiming-{secrets.token_hex(8)}")
    try:
        temporary_path.touch(exist_ok=False)
        if path.exists():
            shutil.copymode(path, temporary_path)
        with temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        temporary_path.replace(path)
    except OSError as error:
        raise _create_write_error(path, error) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _create_write_error(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path} ({error.strerror}); choose another path.")
