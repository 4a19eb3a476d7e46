"""A memory-mapped model file that detects being overwritten."""

import errno
import mmap
import os
import weakref
from collections.abc import Iterable
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


class MappedFile(mmap.mmap):
    """A read-only map. It holds the file open, so renaming or deleting the file is harmless.

    Writing to the file changes the map, and truncating it makes an access raise SIGBUS. So only
    loading accesses the map, and later reads use `read_rows`.
    """

    _file: FileIO
    _version: tuple[int, int]

    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self._file = FileIO(os.dup(file.fileno()))
        self._file.name = str(path)
        self._version = self._get_version()
        weakref.finalize(self, self._file.close)
        return self

    def check_unchanged(self) -> None:
        if self._get_version() != self._version:
            message = "the model file was modified while in use; load the model again"
            raise OSError(errno.ESTALE, message, self._file.name)

    def read_rows(self, matrix: NDArray[Any], indices: Iterable[int]) -> NDArray[Any]:
        """Return `matrix[indices]`, for a view of this map, through system calls.

        It is not thread-safe, since it moves the file's position.
        """
        rows = []
        for offset in self._get_row_offsets(matrix, indices):
            self._file.seek(offset)
            rows.append(self._file.read(matrix.shape[1] * matrix.itemsize))
        self.check_unchanged()
        return np.frombuffer(b"".join(rows), matrix.dtype).reshape(-1, matrix.shape[1])

    def prefetch_rows(self, matrix: NDArray[Any], indices: Iterable[int]) -> None:
        """Start reading `matrix[indices]` into the page cache, without waiting for the disk."""
        if hasattr(mmap, "MADV_WILLNEED"):  # not on Windows
            for offset in self._get_row_offsets(matrix, indices):
                padding = offset % mmap.PAGESIZE
                self.madvise(mmap.MADV_WILLNEED, offset - padding, padding + matrix.strides[0])

    def _get_row_offsets(self, matrix: NDArray[Any], indices: Iterable[int]) -> list[int]:
        start = matrix.ctypes.data - np.frombuffer(self, np.uint8).ctypes.data
        return [start + index * matrix.strides[0] for index in indices]

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
