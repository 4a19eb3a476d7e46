"""A tensor in its storage format, as a view of a mapped file or of a loaded model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.checkpoints.mapped_file import MappedFile
from tokentiming.errors import InputError


@dataclass(frozen=True)
class TensorFormat:
    """A block of `block_size` consecutive weights of a row occupies `block_bytes` bytes.

    Most format names are GGUF's.
    """

    name: str
    block_size: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self in _DTYPES.values()

    @property
    def dtype_name(self) -> str:
        return next((dtype for dtype, format in _DTYPES.items() if format == self), self.name)

    @property
    def element_dtype(self) -> np.dtype[Any]:
        """The array dtype: an unsigned integer of the float's width, or uint8 for blocks."""
        return np.dtype(f"<u{self.block_bytes}" if self.is_float else np.uint8)


F32, F16, BF16 = TensorFormat("F32", 1, 4), TensorFormat("F16", 1, 2), TensorFormat("BF16", 1, 2)
Q8_0 = TensorFormat("Q8_0", 32, 34)
MXFP4, BYTES = TensorFormat("MXFP4", 32, 17), TensorFormat("U8", 1, 1)
INT64 = TensorFormat("I64", 1, 8)
# The safetensors layout, with the scales in a separate tensor.
SPLIT_MXFP4 = TensorFormat("split MXFP4", 32, 16)
INT6 = TensorFormat("int6", 32, 26)  # tokentiming's format for draft models
_DTYPES = {"float32": F32, "bfloat16": BF16, "float16": F16}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def parse_dtype(dtype: object) -> TensorFormat | None:
    """Parse a dtype name or a torch dtype. Return None for "auto", the model's dtype."""
    name = str(dtype).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name != "auto" and name not in _DTYPES:
        raise InputError(f"Unknown dtype {name!r}; use auto, {', '.join(_DTYPES)}.")
    return _DTYPES.get(name)


@dataclass(frozen=True, eq=False)
class Tensor:
    format: TensorFormat
    data: NDArray[Any]  # dtype: `format.element_dtype`
    file: MappedFile | None = None  # the file that `data` is a view of
    scales: NDArray[np.uint8] | None = None  # [..., block], for `SPLIT_MXFP4`

    def __post_init__(self) -> None:
        self.data.flags.writeable = False

    @property
    def shape(self) -> tuple[int, ...]:
        *leading_shape, element_count = self.data.shape
        block_count = element_count * self.data.itemsize // self.format.block_bytes
        return (*leading_shape, block_count * self.format.block_size)

    def __getitem__(self, rows: int | slice | NDArray[np.int64]) -> "Tensor":
        scales = None if self.scales is None else self.scales[rows]
        return Tensor(self.format, self.data[rows], self.file, scales)

    def read_rows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the rows at `indices` in float32. Raise OSError if the file was modified."""
        data = self.file.read_rows(self.data, indices.tolist()) if self.file else self.data[indices]
        return Tensor(self.format, data).to_float32()

    def to_transposed(self) -> "Tensor":
        return replace(self, data=self.data.mT)

    def to_float32(self) -> NDArray[np.float32]:
        """Return a float32 copy. Intended for vectors, or a few matrix rows at a time."""
        if self.format == BF16:
            return (self.data.astype(np.uint32, order="C") << 16).view(np.float32)
        if self.format.is_float:
            return self.data.view(f"<f{self.format.block_bytes}").astype(np.float32, order="C")
        import gguf

        return np.array(
            gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.format.name]), "f"
        )


def build_mxfp4_tensor(blocks: Tensor, scales: Tensor) -> Tensor:
    """Combine two uint8 tensors. `blocks` is [..., block, 16], two adjacent weights a byte."""
    data = blocks.data.reshape(*blocks.data.shape[:-2], -1)
    return Tensor(SPLIT_MXFP4, data, blocks.file, scales.data)


def map_tensor(
    file: MappedFile, offset: int, format: TensorFormat, shape: tuple[int, ...]
) -> Tensor:
    """Return a view of `file` at `offset`. Raise ValueError if `shape` does not fit."""
    *leading_shape, column_count = shape or (1,)
    if column_count % format.block_size:
        raise ValueError(f"has rows of {column_count}, which {format.name} cannot hold")
    element_count = (
        column_count // format.block_size * format.block_bytes // format.element_dtype.itemsize
    )
    try:
        data: NDArray[Any] = np.ndarray(
            (*leading_shape, element_count), format.element_dtype, file, offset
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError("ends past the end of the file") from error
    return Tensor(format, data, file)
