"""One pool for all requests' keys and values, in which a token's pool index never changes.

Each forward pass lists its requests' pool indices, so they need not be contiguous or ordered.
Retaining an accepted path and sharing a prefix therefore copy nothing.
"""

from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokentiming.arrays import Ints
from tokentiming.runtime.cache import Cache

SCRATCH_INDEX = 0  # the pool index that padding rows write to
_MIN_CAPACITY = 4096


def round_up_capacity(token_count: int) -> int:
    """Round up to 4096, 6144, 8192, 12288... Resizes are rare and leave under a third unused."""
    step = 1 << max((token_count - 1).bit_length() - 2, 0)
    return max(-(-token_count // step) * step, _MIN_CAPACITY)


class KvPool:
    def __init__(self, device: torch.device) -> None:
        self.capacity = _MIN_CAPACITY
        self.reallocation_count = 0  # how often the tensors' addresses have changed
        # A pool index is free once no live cache references it.
        self.caches = WeakSet["KvPoolCache"]()
        # The device copy of `BatchTables.key_table`.
        self.key_table = torch.zeros(1 << 18, 3, dtype=torch.int32, device=device)
        self._layers: dict[int, Tensor] = {}  # [2, head, pool_index, dim]

    def allocate_indices(self, token_count: int) -> Ints:
        """Return the lowest free pool indices. Growing the pool reallocates its tensors."""
        is_free = np.ones(self.capacity + token_count, np.bool_)
        is_free[SCRATCH_INDEX] = False
        for cache in self.caches:
            is_free[cache.pool_indices] = False
        pool_indices = np.flatnonzero(is_free)[:token_count]
        if pool_indices[-1] >= self.capacity:
            try:
                self._resize_layers(round_up_capacity(int(pool_indices[-1]) + 1))
            except torch.OutOfMemoryError:  # shorter requests can still run
                self._resize_layers(self.capacity)
                raise
        return pool_indices

    def upload_key_table(self, key_table: NDArray[np.int32]) -> None:
        """Each request lists a shared prefix again, so `key_table` can exceed `capacity`."""
        if len(key_table) > len(self.key_table):
            self.key_table = self.key_table.new_zeros(2 * len(key_table), 3)
            self.reallocation_count += 1
        self.key_table[: len(key_table)].copy_(torch.from_numpy(key_table))

    def get_layer_kv(self, layer_index: int, key: Tensor) -> Tensor:
        """Return a layer's KV tensor, allocated on first use with the heads and dtype of `key`."""
        if layer_index not in self._layers:
            self._layers[layer_index] = key.new_zeros(2, key.shape[1], self.capacity, key.shape[2])
        return self._layers[layer_index]

    def _resize_layers(self, capacity: int) -> None:
        """Resize one layer at a time, so that only one is ever duplicated in memory."""
        self.reallocation_count += 1
        for layer, layer_kv in self._layers.items():
            if capacity_delta := capacity - layer_kv.shape[2]:
                self._layers[layer] = torch.nn.functional.pad(layer_kv, (0, 0, 0, capacity_delta))
        self.capacity = capacity


class KvPoolCache(Cache):
    def __init__(self, kv_pool: KvPool) -> None:
        super().__init__()
        # Indexed by slot. The array is replaced, never modified in place.
        self.pool_indices: Ints = np.zeros(0, np.int64)
        self._kv_pool = kv_pool
        kv_pool.caches.add(self)

    def _compact_slots(self, length: int, path: list[int]) -> int:
        self.pool_indices = np.concatenate([self.pool_indices[:length], self.pool_indices[path]])
        return len(self.pool_indices)

    def _clone_tensors(self, slot_count: int) -> None:
        self._kv_pool.caches.add(self)
