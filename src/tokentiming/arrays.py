"""Helpers for logits, which are NumPy arrays on a CPU and torch tensors on a GPU.

Most arithmetic has the same syntax for both. This module covers the operations that differ.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any  # a NumPy array or a torch tensor
type Floats = NDArray[np.float32]
type Ints = NDArray[np.int64]

_SUBSAMPLE_STRIDE = 64


def get_array_namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_host(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array. A tensor is copied, which synchronizes its device."""
    host_array: NDArray[Any] = array if isinstance(array, np.ndarray) else array.cpu().numpy()
    return host_array


def get_top_values(row: Array, count: int) -> Array:
    """Return the `count` largest values of `row`, in descending order."""
    if isinstance(row, np.ndarray):
        # A subsample's top values are a lower bound, which filters faster than a full partition.
        if len(subsample := row[::_SUBSAMPLE_STRIDE]) > 4 * count:
            row = row[row >= np.partition(subsample, -count)[-count]]
        return np.sort(np.partition(row, -count)[-count:])[::-1]
    return row.topk(count).values
