"""A model's attention stages: each layer's heads in the cache, and the kernels' request tables."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.execution.buffers import DYNAMIC_ROWS, Buffers
from tokentiming.backends.cpu.execution.fusion import ColumnAccess, FusedStage, StageBuilder
from tokentiming.backends.cpu.execution.program import Variable
from tokentiming.backends.cpu.execution.workers import COUNTER_STRIDE
from tokentiming.backends.cpu.kernels import attention, kv_store
from tokentiming.backends.cpu.kernels.indexer_stages import IndexerStages
from tokentiming.backends.cpu.kv_cache import HeadGroup, PanelCache
from tokentiming.checkpoints.spec import Attention, Rotary
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.runtime.cache import SlotLayout


class AttentionStages:
    def __init__(self, task_count: int, format: TensorFormat) -> None:
        self._head_counts = Counter[HeadGroup]()  # KV heads of the layers so far
        self._task_count, self._format = task_count, format
        self._first_heads: dict[Attention, int] = {}
        self._request_tables: dict[tuple[Buffers, HeadGroup], Variable] = {}
        self._cos_sin: dict[tuple[Buffers, Rotary, int], Variable] = {}
        self._indexers = IndexerStages(format)
        self._scratch, self._partials = (
            Variable(np.zeros((0,) * ndim, np.float32)) for ndim in (3, 4)
        )
        self._finished_counts = np.zeros(
            (attention.ITEMS_PER_TASK * task_count, COUNTER_STRIDE), np.int64
        )

    def bind(
        self,
        caches: Sequence[PanelCache],
        layouts: Sequence[SlotLayout],
        row_counts: dict[Buffers, list[int]],
    ) -> None:
        """`row_counts[buffers]` is the number of each request's last rows in `buffers`."""
        for (buffers, group), table in self._request_tables.items():
            kv_tables = [cache.kv_tables[group] for cache in caches]
            table.bind(
                kv_store.build_request_table(caches, kv_tables, layouts, row_counts[buffers])
            )
        self._indexers.bind(caches, layouts)
        max_head_dim = max((group.head_dim for group in self._head_counts), default=0)
        panel_count = -(-max_head_dim // isa.PANEL_WIDTH)
        width = panel_count * isa.PANEL_WIDTH + attention.PARTIAL_FIELD_COUNT
        unshared_count = max(len(layout.positions) for layout in layouts)
        score_count = attention.CHUNK_LENGTH + unshared_count + isa.PANEL_WIDTH
        if self._scratch.array.shape[2] < width + score_count:
            shape = self._task_count, isa.TILE_ROWS, width + -(-score_count // 128) * 128
            self._scratch.bind(np.zeros(shape, np.float32))
        chunk_count = -(-max(map(len, caches)) // attention.CHUNK_LENGTH)
        if self._partials.array.shape[1] < chunk_count:
            # A power of two, so that reallocation is rare.
            tile_count, chunk_count = (
                len(self._finished_counts),
                1 << (chunk_count - 1).bit_length(),
            )
            self._partials.bind(np.zeros((tile_count, chunk_count, isa.TILE_ROWS, width), "f4"))

    def add_layer(
        self, layer: Attention, stages: StageBuilder, qkv: Variable, out: Variable
    ) -> None:
        head_count, head_dim, group = layer.head_count, layer.head_dim, HeadGroup.from_layer(layer)
        new_kv_head_count = 0 if layer.source else layer.kv_head_count
        table = self._request_tables.setdefault(
            (stages.buffers, group), Variable(np.zeros(0, kv_store.REQUEST_DTYPE))
        )
        heads = ColumnAccess([(qkv, 0)], (head_count + 2 * new_kv_head_count) * head_dim, head_dim)
        if rotary := layer.rotary:
            rotation = self._get_cos_sin(stages, rotary, table), rotary.is_interleaved
            rotated_heads = 0, head_count + new_kv_head_count, head_dim
            stages.add_kernel(kv_store.apply_rope, qkv, *rotated_heads, *rotation, access=heads)
        first_head = self._first_heads.setdefault(layer.source or layer, self._head_counts[group])
        self._head_counts[group] += new_kv_head_count
        inputs = qkv, table, first_head, head_count, layer.kv_head_count, head_dim
        if new_kv_head_count:
            stages.add_kernel(kv_store.get_kv_store_kernel(self._format), *inputs, access=heads)
        is_selected = Variable(np.zeros((0, 0), np.bool_))
        if rotary and (indexer := layer.indexer):
            query_cos_sin = self._get_cos_sin(stages, rotary, table)
            key_cos_sin = self._get_cos_sin(stages, rotary, table, 1 - indexer.block_size)
            is_selected = self._indexers.add_layer(
                indexer, stages, qkv, layer.projection_size, query_cos_sin, key_cos_sin
            )
        sinks = np.full(head_count, -np.inf, np.float32) if layer.sinks is None else layer.sinks
        window = layer.sliding_window or 1 << 62  # full attention: longer than any sequence
        parameters = window, layer.scale, *layer.temperature, sinks, is_selected
        workspace = self._scratch, self._partials, self._finished_counts
        outputs = ColumnAccess([(out, 0)], head_count * head_dim, head_dim)
        stage = FusedStage(stages.program, outputs, shared_buffers=[qkv], max_unit=head_dim)
        kernel = attention.get_attention_kernel(self._format)
        stages.start_stage(stage, kernel, *inputs, *parameters, *workspace, out)

    def _get_cos_sin(
        self, stages: StageBuilder, rotary: Rotary, table: Variable, position_offset: int = 0
    ) -> Variable:
        """Return the cos/sin buffer of `rotary`, which the first layer that uses it computes."""
        if (key := (stages.buffers, rotary, position_offset)) not in self._cos_sin:
            short, long = rotary.frequencies, rotary.long_frequencies
            frequencies = np.stack([short, short if long is None else long])
            out = stages.buffers.get_buffer(
                f"cos sin {id(rotary)} {position_offset}", (DYNAMIC_ROWS, 2, len(short)), np.float32
            )
            stages.program.add_kernel(
                kv_store.compute_rope_cos_sin,
                table,
                frequencies,
                rotary.scale,
                position_offset,
                out,
            )
            self._cos_sin[key] = out
        return self._cos_sin[key]
