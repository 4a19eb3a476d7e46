"""Maps the tensors of a safetensors file. The `safetensors` package copies them, or needs torch."""

import json
from pathlib import Path

from tokentiming.checkpoints.mapped_file import MappedFile
from tokentiming.checkpoints.tensors import BF16, BYTES, F16, F32, INT64, Tensor, map_tensor
from tokentiming.errors import InputError, summarize_error

_FORMATS = {format.name: format for format in (F32, F16, BF16, BYTES, INT64)}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, Tensor | None]:
    """Return the tensors by name. A tensor whose dtype is not in `_FORMATS` maps to None."""
    try:
        file = MappedFile(path)
        data_offset = 8 + int.from_bytes(file[:8], "little")
        if data_offset > min(len(file), _MAX_HEADER_BYTES):
            raise ValueError("its header is truncated")
        entries = json.loads(file[8:data_offset])
        entries.pop("__metadata__", None)
        tensors: dict[str, Tensor | None] = dict.fromkeys(entries)
        for name, entry in entries.items():
            if format := _FORMATS.get(entry["dtype"]):
                begin, end = entry["data_offsets"]
                tensor = tensors[name] = map_tensor(
                    file, data_offset + begin, format, tuple(entry["shape"])
                )
                if begin < 0 or tensor.data.nbytes != end - begin:
                    raise ValueError(f"the size of {name!r} disagrees with its shape")
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot load {path} ({summarize_error(error)}); download it again."
        ) from error
    return tensors
