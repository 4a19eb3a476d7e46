"""A model's indexer stages, which give its sparse attention layers their masks."""

from collections.abc import Sequence

import numpy as np

from tokentiming.backends.cpu.execution.fusion import StageBuilder
from tokentiming.backends.cpu.execution.program import Variable
from tokentiming.backends.cpu.kernels import indexer, kv_store, rowwise
from tokentiming.backends.cpu.kv_cache import PanelCache, get_indexer_format
from tokentiming.checkpoints.spec import Indexer
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.cache import SlotLayout

_TASKS_PER_THREAD = 8  # so that a task's keys stay in the L2 cache across the rows of a prefill


class IndexerStages:
    def __init__(self, cache_format: TensorFormat) -> None:
        self._is_selected = Variable(np.zeros((0, 0), np.bool_))
        self._format = get_indexer_format(cache_format)
        self._request_tables: dict[Indexer, Variable] = {}
        self._scores = Variable(np.zeros((0, 0), np.float32))  # [row, block]

    def bind(self, caches: Sequence[PanelCache], layouts: Sequence[SlotLayout]) -> None:
        if not self._request_tables:
            return
        row_counts = [layout.token_count for layout in layouts]
        for layer, requests in self._request_tables.items():
            tables = [cache.row_tables[layer] for cache in caches]
            requests.bind(kv_store.build_request_table(caches, tables, layouts, row_counts))
        slot_count = max(layout.slot_count for layout in layouts)
        block_count = slot_count // min(layer.block_size for layer in self._request_tables)
        self._is_selected.bind(np.empty((sum(row_counts), slot_count), np.bool_))
        self._scores.bind(np.empty((sum(row_counts), block_count), np.float32))

    def add_layer(
        self,
        layer: Indexer,
        stages: StageBuilder,
        qkv: Variable,
        query_column: int,
        query_cos_sin: Variable,
        key_cos_sin: Variable,
    ) -> Variable:
        """Return the [row, slot] mask, which is valid until the next layer's stages.

        `key_cos_sin` is for the first position of the block that a row completes.
        """
        kernels, program = indexer.get_indexer_kernels(self._format), stages.program
        key_column, norm = query_column + layer.head_count * layer.head_dim, layer.key_norm
        requests = self._request_tables[layer] = Variable(np.zeros(0, kv_store.REQUEST_DTYPE))
        keys, cache = (qkv, key_column), (requests, layer.head_dim, layer.block_size)
        queries = qkv, query_column, layer.head_count, layer.head_dim
        stages.add_kernel(kv_store.apply_rope, *queries, query_cos_sin, False)
        stages.add_kernel(kernels.store_keys, *cache, *keys, False)
        stages.end_stage()  # pooling reads other rows' keys
        stages.add_kernel(kernels.pool_keys, *cache, *keys)
        parameters = norm.weight, np.zeros_like(norm.weight), norm.eps, False
        stages.add_kernel(rowwise.normalize_rows, *keys, *keys, 1, *parameters)
        stages.add_kernel(kv_store.apply_rope, *keys, 1, layer.head_dim, key_cos_sin, False)
        stages.add_kernel(kernels.store_keys, *cache, *keys, True)
        selection = layer.top_k, self._scores
        program.add_kernel(
            kernels.score_blocks, *cache, qkv, query_column, layer.head_count, *selection,
            task_count=program.thread_count * _TASKS_PER_THREAD,
        )  # fmt: skip
        program.add_kernel(
            indexer.select_slots, requests, layer.block_size, *selection, self._is_selected
        )
        return self._is_selected
