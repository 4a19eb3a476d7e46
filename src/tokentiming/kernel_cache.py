"""Numba's disk cache, with a checksum on each entry. A corrupt entry is a cache miss.

Numba's own files have no checksum, so it would unpickle a corrupt one and run its machine code.
"""

import hashlib
import logging
import pickle
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

logger = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size


def enable_disk_cache(compiled: Any) -> Any:
    """Replace `compiled.enable_caching()`, for a `CFunc` or a dispatcher. Return `compiled`."""
    try:
        compiled._cache = _KernelCache(compiled.__wrapped__)
    except RuntimeError:  # Numba found no writable directory
        _warn_uncached()
    return compiled


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedFiles(
            Path(self.cache_path), self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except OSError:  # the disk is full or read-only
            _warn_uncached()


class _ChecksummedFiles:
    """One file for each key: a digest, then the pickled entry. There is no index file."""

    def __init__(self, directory: Path, function_name: str, source_stamp: object) -> None:
        self._directory, self._function_name = directory, function_name
        self._version = source_stamp, numba.__version__

    def load(self, key: object) -> Any:
        with suppress(OSError):
            content = self._get_path(key).read_bytes()
            digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if digest == self._compute_digest(key, payload):
                return pickle.loads(payload)
        return None

    def save(self, key: object, entry: object) -> None:
        payload, temporary_path = dumps(entry), self._directory / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary_path.write_bytes(self._compute_digest(key, payload) + payload)
            temporary_path.replace(self._get_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: object) -> Path:
        return self._directory / f"{self._function_name}.{zlib.crc32(repr(key).encode()):08x}.nbc"

    def _compute_digest(self, key: object, payload: bytes) -> bytes:
        """Hash the identity too, to reject an entry of another function, key or version."""
        identity = repr((self._function_name, key, self._version))
        return hashlib.sha256(identity.encode() + payload).digest()


@cache
def _warn_uncached() -> None:
    logger.warning(
        "Cannot write the kernel cache, so kernels compile at each start; "
        "set NUMBA_CACHE_DIR to a writable directory with free space."
    )
