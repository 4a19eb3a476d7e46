"""Parses the header of a GGUF file and maps its tensors, validating every size in the header.

The `gguf` package's reader takes seconds for a large vocabulary.
"""

import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokentiming.checkpoints.mapped_file import MappedFile
from tokentiming.checkpoints.tensors import (
    BF16,
    F16,
    F32,
    MXFP4,
    Q8_0,
    Tensor,
    TensorFormat,
    map_tensor,
)
from tokentiming.errors import InputError

SHARD_SUFFIX_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAX_HEADER_BYTES, MAX_ITEMS, MAX_ENTRIES = 256 << 20, 1 << 21, 1 << 16

_STRUCT_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING_TYPE, _ARRAY_TYPE = 8, 9
_FORMATS = {0: F32, 1: F16, 30: BF16, 8: Q8_0, 39: MXFP4} | {
    type_id: TensorFormat(name, block_size, block_bytes)
    for type_id, name, block_size, block_bytes in (
        (2, "Q4_0", 32, 18),
        (3, "Q4_1", 32, 20),
        (6, "Q5_0", 32, 22),
        (7, "Q5_1", 32, 24),
        (10, "Q2_K", 256, 84),
        (11, "Q3_K", 256, 110),
        (12, "Q4_K", 256, 144),
        (13, "Q5_K", 256, 176),
        (14, "Q6_K", 256, 210),
        (16, "IQ2_XXS", 256, 66),
        (17, "IQ2_XS", 256, 74),
        (18, "IQ3_XXS", 256, 98),
        (19, "IQ1_S", 256, 50),
        (20, "IQ4_NL", 32, 18),
        (21, "IQ3_S", 256, 110),
        (22, "IQ2_S", 256, 82),
        (23, "IQ4_XS", 256, 136),
        (29, "IQ1_M", 256, 56),
        (34, "TQ1_0", 256, 54),
        (35, "TQ2_0", 256, 66),
        (40, "NVFP4", 64, 36),
    )
}


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # numbers, strings, lists of strings, and NumPy arrays
    tensors: dict[str, Tensor]


def list_shard_names(name: str) -> list[str]:
    """Return the file names of all shards, from the `name` of any one shard."""
    if not (shard := SHARD_SUFFIX_PATTERN.search(name)):
        return [name]
    return [
        f"{name[: shard.start()]}-{shard_number:05}-of-{shard[2]}.gguf"
        for shard_number in range(1, max(int(shard[2]), 1) + 1)
    ]


def read_gguf(path: Path) -> GgufFile:
    """Read all shards of the file at `path`. The metadata comes from the first shard."""
    paths = [path.with_name(name) for name in list_shard_names(path.name)]
    for shard in paths[1:] and paths:
        if not shard.exists():
            raise InputError(
                f"The shard {shard} is missing; put all {len(paths)} in one directory."
            )
    shards = list(map(_read_shard, paths))
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    shard_count = shards[0].metadata.get("split.count", 0)
    if isinstance(shard_count, int) and max(shard_count, 1) != len(paths):
        raise InputError(
            f"{path} is one of {shard_count} shards; keep their names, which end as in "
            f"-00001-of-{shard_count:05}.gguf."
        )
    return GgufFile(shards[0].metadata, tensors)


def _read_shard(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path} is not a GGUF file; give one, or a model's directory.")
        return _HeaderParser(MappedFile(path)).parse_file()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except _CorruptFileError as error:
        raise InputError(f"{path} is damaged or truncated ({error}); download it again.") from error
    except NotImplementedError as error:
        raise InputError(
            f"{path} has {error}, which is not supported; choose another file."
        ) from error


class _CorruptFileError(Exception):
    pass


class _HeaderParser:
    def __init__(self, file: MappedFile) -> None:
        self._file, self._offset, self._end = file, 4, min(len(file), MAX_HEADER_BYTES)

    def parse_file(self) -> GgufFile:
        if (version := self._read_number("I")) not in (2, 3):
            raise NotImplementedError(
                "big-endian numbers" if version >> 24 else f"version {version}"
            )
        tensor_count, key_count = self._read_count(MAX_ENTRIES), self._read_count(MAX_ENTRIES)
        metadata = {
            self._read_strings(1)[0]: self._read_value(self._read_number("I"))
            for _ in range(key_count)
        }
        entries = [self._read_tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
            raise _CorruptFileError("its alignment is no power of two")
        data_offset, tensors, spans = self._offset + -self._offset % alignment, {}, []
        for name, shape, format, offset in entries:
            try:
                tensors[name] = map_tensor(self._file, data_offset + offset, format, shape)
            except ValueError as error:
                raise _CorruptFileError(f"{name[:80]!r} {error}") from error
            spans.append((offset, offset + tensors[name].data.nbytes, name))
        for (_, end, name), (begin, _, _) in pairwise([(0, 0, "the header"), *sorted(spans)]):
            if begin != end + -end % alignment:
                raise _CorruptFileError(
                    f"the size of {name[:80]!r} disagrees with where the next tensor starts"
                )
        return GgufFile(metadata, tensors)

    def _read_tensor_entry(self) -> tuple[str, tuple[int, ...], TensorFormat, int]:
        name, dimension_count = self._read_strings(1)[0], self._read_number("I")
        if dimension_count > 4:
            raise _CorruptFileError(f"a tensor claims {dimension_count} dimensions")
        shape = tuple(reversed([self._read_number("Q") for _ in range(dimension_count)]))
        return name, shape, _get_tensor_format(self._read_number("I")), self._read_number("Q")

    def _read_value(self, value_type: int) -> Any:
        if value_type == _STRING_TYPE:
            return self._read_strings(1)[0]
        if value_type != _ARRAY_TYPE:
            return self._read_number(_get_struct_code(value_type))
        value_type, count = self._read_number("I"), self._read_count(MAX_ITEMS)
        if value_type == _STRING_TYPE:
            return self._read_strings(count)
        dtype = np.dtype("<" + _get_struct_code(value_type))
        offset = self._consume_bytes(count * dtype.itemsize)
        return np.frombuffer(self._file, dtype, count, offset).copy()

    def _read_strings(self, count: int) -> list[str]:
        """Read `count` strings. This is the hot loop: tokens and merges total 400,000 strings."""
        file, offset, end_offset, strings = self._file, self._offset, self._end, []
        unpack_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = offset + 8
            if (
                start > end_offset
                or (offset := start + unpack_length(file, offset)[0]) > end_offset
            ):
                raise _CorruptFileError("a string runs past the end of its header")
            strings.append(file[start:offset].decode("utf-8", "replace"))
        self._offset = offset
        return strings

    def _read_count(self, max_count: int) -> int:
        if (count := int(self._read_number("Q"))) > max_count:
            raise _CorruptFileError(f"its header claims a list of {count} items")
        return count

    def _read_number(self, struct_code: str) -> Any:
        start = self._consume_bytes(struct.calcsize("<" + struct_code))
        return struct.unpack_from("<" + struct_code, self._file, start)[0]

    def _consume_bytes(self, byte_count: int) -> int:
        self._offset += byte_count
        if self._offset > self._end:
            raise _CorruptFileError("its header is truncated")
        return self._offset - byte_count


def _get_struct_code(value_type: int) -> str:
    if value_type not in _STRUCT_CODES:
        raise _CorruptFileError(f"its header has a value of the unknown kind {value_type}")
    return _STRUCT_CODES[value_type]


def _get_tensor_format(type_id: int) -> TensorFormat:
    if type_id not in _FORMATS:
        raise NotImplementedError(f"a tensor of type {type_id}")
    return _FORMATS[type_id]
