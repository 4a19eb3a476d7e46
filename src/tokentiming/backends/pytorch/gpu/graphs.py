"""Tree attention on transformers' model code, with one CUDA graph per row count bucket."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokentiming.arrays import Array
from tokentiming.backends.pytorch.devices import finalize_logits
from tokentiming.backends.pytorch.gpu.attention import KvPoolAttention
from tokentiming.backends.pytorch.gpu.capture import CaptureFunction, CudaGraphs, ForwardFunction
from tokentiming.backends.pytorch.gpu.kv_pool import KvPool, KvPoolCache
from tokentiming.backends.pytorch.gpu.layers import fuse_layers
from tokentiming.backends.pytorch.gpu.rows import ROW_BUCKETS, BatchTables
from tokentiming.backends.pytorch.probe import compute_relative_error, get_logit_tolerance
from tokentiming.backends.pytorch.tree_attention import install_tree_attention, run_tree_forward
from tokentiming.errors import summarize_error
from tokentiming.runtime.backend import (
    BackendCapabilities,
    SequenceInput,
    get_output_indices,
    split_by_sequence,
)

logger = logging.getLogger(__name__)
_cuda: Any = torch.cuda  # incomplete type annotations


class GraphModel:
    """A back end for one device.

    The constructor modifies `model` in place: it installs tree attention and fuses layers.
    """

    def __init__(
        self,
        model: Any,
        capabilities: BackendCapabilities,
        capture_factory: Callable[[torch.device], CaptureFunction] = CudaGraphs,
    ) -> None:
        self.capabilities = replace(
            capabilities, description=f"{capabilities.description}, as graphs"
        )
        self._model = install_tree_attention(model)
        self._eager_capabilities = capabilities
        self._capture_factory = capture_factory
        fuse_layers(model)
        self._device = model.device
        self._kv_pool = KvPool(model.device)
        self._reallocation_count = 0
        # Keyed by row count.
        self._graphs: dict[int, tuple[KvPoolAttention, ForwardFunction]] = {}
        self._out_of_memory_buckets: set[int] = set()  # row counts whose capture failed
        self._capture: CaptureFunction | None = capture_factory(self._device)
        for row_count in ROW_BUCKETS:  # warm-up
            if row_count <= capabilities.max_context:
                # Arbitrary ids, above the special and byte tokens that start many vocabularies.
                tokens = [token % capabilities.vocab_size for token in range(260, 260 + row_count)]
                self.compute_logits([SequenceInput.from_chain(self.create_cache(), tokens, 1)])

    def create_cache(self) -> KvPoolCache:
        return KvPoolCache(self._kv_pool)

    @torch.inference_mode()
    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Array]:
        tables = BatchTables.from_sequences(sequences, self._kv_pool)
        self._kv_pool.upload_key_table(tables.key_table)
        # A reallocation invalidates the addresses in the captured graphs.
        if self._kv_pool.reallocation_count != self._reallocation_count and self._capture:
            self._graphs, self._capture = {}, self._capture_factory(self._device)
            self._reallocation_count = self._kv_pool.reallocation_count
        output_rows = torch.tensor(get_output_indices(sequences), device=self._device)
        row_count = len(tables.row_table)
        needs_capture = (
            row_count not in self._graphs and row_count not in self._out_of_memory_buckets
        )
        if self._capture and row_count in ROW_BUCKETS and needs_capture:
            with _use_grouped_experts(self._model.config.get_text_config(decoder=True)):
                self._capture_graph(self._capture, tables)
        if row_count in self._graphs:
            attention, replay = self._graphs[row_count]
            attention.load_tables(tables)
            logits = replay()[output_rows]
        else:
            logits = self._run_forward_pass(KvPoolAttention(tables, self._kv_pool), output_rows)
        return split_by_sequence(finalize_logits(logits), sequences)

    def _run_forward_pass(
        self, attention: KvPoolAttention, output_rows: Tensor | int = 0
    ) -> Tensor:
        """Return the logits of `output_rows`, or of all rows if `output_rows` is 0."""
        with _cuda.device_of(attention.tokens):  # Triton launches on the current device
            return run_tree_forward(
                self._model, attention.tokens, attention.positions, attention, output_rows
            )

    def _capture_graph(self, capture: CaptureFunction, tables: BatchTables) -> None:
        """Capture on padding rows and verify on `tables`, to detect values baked into the graph.

        A forward pass over `tables` is idempotent: a repetition overwrites the KV pool entries
        of the first pass with equal keys and values.
        """
        attention = KvPoolAttention(tables, self._kv_pool)
        row_count = len(tables.row_table)
        expected = self._run_forward_pass(attention).float().cpu().numpy()
        if not np.isfinite(expected).all():  # caused by a request's input; retry on a later pass
            return
        try:
            attention.load_tables(BatchTables.create_padding(row_count))
            replay = capture(partial(self._run_forward_pass, attention))
            attention.load_tables(tables)
            error = compute_relative_error(replay().float().cpu().numpy(), expected)
            if error > get_logit_tolerance(self._model.dtype):
                raise ArithmeticError(f"a graph's logits are off by {error:.1%}")
        except torch.OutOfMemoryError:  # the other graphs remain valid
            self._out_of_memory_buckets.add(row_count)
        except Exception as failure:  # model code can raise any exception during capture
            cause = summarize_error(failure)
            logger.warning("%s runs without graphs: %s", type(self._model).__name__, cause)
            self._graphs, self._capture, self.capabilities = {}, None, self._eager_capabilities
        else:
            self._graphs[row_count] = attention, replay


@contextmanager
def _use_grouped_experts(config: Any) -> Iterator[None]:
    """Force `grouped_mm`, since `batched_mm` copies an expert's weights for each row.

    transformers may otherwise select `batched_mm` during capture. On a GPU where `grouped_mm`
    cannot be captured, the model runs without graphs.
    """
    original_implementation = config._experts_implementation
    if original_implementation in ("auto", "batched_mm"):
        config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        config._experts_implementation = original_implementation
