"""Attention over the KV pool: kernel launches and their block sizes."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokentiming.backends.pytorch.gpu import kernels
from tokentiming.backends.pytorch.gpu.kv_pool import KvPool
from tokentiming.backends.pytorch.gpu.rows import BatchTables
from tokentiming.backends.pytorch.tree_attention import AttentionLayer

# Blocks of these sizes fit the shared memory of every GPU since Ampere.
_TILE_BYTES, _KEY_BLOCK_BYTES = 32 << 10, 16 << 10
_MAX_SPLITS = 32


@dataclass(frozen=True)
class Rotation:
    """The RMS norm and RoPE that the `store_kv` kernel applies to queries and keys."""

    cos: Tensor | None = None  # [row, dim]
    sin: Tensor | None = None
    query_norm: Tensor | None = None  # the weights of an RMS norm for each head
    key_norm: Tensor | None = None
    epsilon: float = 0.0


class KvPoolAttention:
    """An `Attention` whose inputs have static addresses, so that a CUDA graph can capture it."""

    def __init__(self, tables: BatchTables, kv_pool: KvPool) -> None:
        self._kv_pool = kv_pool
        self._row_table = torch.tensor(tables.row_table, device=kv_pool.key_table.device)
        self.tokens, self.positions = self._row_table[:, 0], self._row_table[:, 1]

    def load_tables(self, tables: BatchTables) -> None:
        self._row_table.copy_(torch.from_numpy(tables.row_table))

    def compute_attention(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: Rotation | None = None,
    ) -> Tensor:
        layer_kv = self._kv_pool.get_layer_kv(layer.index, key)
        (row_count, head_count, dim), kv_head_count = query.shape, key.shape[1]
        group_size, dim_block = head_count // kv_head_count, max(next_power_of_2(dim), 16)
        launch_arguments = {"DIM": dim, "DIM_BLOCK": dim_block, **kernels.LAUNCH_OPTIONS}
        rotated_query = query.new_empty(query.shape) if rotation else query
        kernels.store_kv[row_count, kv_head_count](
            *_get_tensor_and_strides(query), *_get_tensor_and_strides(key),
            *_get_tensor_and_strides(value), rotated_query, layer_kv, layer_kv.shape[2],
            self._row_table, **vars(rotation or Rotation()),
            GROUP=group_size, GROUP_BLOCK=next_power_of_2(group_size), **launch_arguments,
            num_warps=2,
        )  # fmt: skip

        block_config = _select_block_config(row_count * group_size, dim_block * layer_kv.itemsize)
        tile_count = cdiv(row_count * group_size, block_config["TILE"])
        split_count = _select_split_count(tile_count * kv_head_count, query.device)
        partial_outputs = query.new_empty(
            row_count, head_count, split_count, dim, dtype=torch.float32
        )
        log_sums = partial_outputs.new_empty(row_count, head_count, split_count)
        output = query.new_empty(query.shape)
        kernels.compute_split_attention[split_count, kv_head_count, tile_count](
            *_get_tensor_and_strides(rotated_query), layer_kv, layer_kv.shape[2], self._row_table,
            row_count, self._kv_pool.key_table, partial_outputs, log_sums, layer.scale,
            WINDOW=layer.window or None, CAP=layer.soft_cap, GROUP=group_size, **launch_arguments,
            **block_config,
        )  # fmt: skip
        kernels.merge_splits[(row_count * head_count,)](
            partial_outputs, log_sums, layer.sinks, output,
            HEADS=head_count, SPLITS=split_count, **launch_arguments,
            num_warps=cdiv(split_count, 8),
        )  # fmt: skip
        return output


def _get_tensor_and_strides(heads: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    return heads, heads.stride()[:2]


def _select_block_config(query_count: int, head_bytes: int) -> dict[str, int]:
    """Return the query tile size, key block size and launch options of one Triton program."""
    tile_size = max(min(next_power_of_2(query_count), _TILE_BYTES // head_bytes, 128), 16)
    key_block = max(min(_KEY_BLOCK_BYTES // head_bytes, 64), 16)
    return {
        "TILE": tile_size,
        "KEY_BLOCK": key_block,
        "num_warps": max(tile_size // 16, 4),
        "num_stages": 3,
    }


@cache
def _select_split_count(program_count: int, device: torch.device) -> int:
    """Split the keys across programs when `program_count` is too small to saturate the GPU."""
    multiprocessor_count = (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 2
    )
    return min(
        next_power_of_2(max(2 * multiprocessor_count // program_count, 1) + 1) // 2, _MAX_SPLITS
    )
