"""Packs tensors into matrices in chunks, and releases each chunk's memory-mapped pages."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tokentiming.backends.cpu.codegen.jit import Kernel
from tokentiming.backends.cpu.execution.arena import Arena
from tokentiming.backends.cpu.execution.program import Argument, Program
from tokentiming.backends.cpu.execution.workers import get_function_address
from tokentiming.backends.cpu.matmul.matrix import Matrix
from tokentiming.backends.cpu.matmul.panels import (
    PanelLayout,
    Panels,
    get_block_copy_kernel,
    get_row_conversion_kernel,
    get_transcoding_kernel,
    pack_split_mxfp4,
)
from tokentiming.backends.cpu.matmul.transcoding import TRANSCODERS
from tokentiming.checkpoints.spec import Linear
from tokentiming.checkpoints.tensors import Tensor, TensorFormat

_CHUNK_WEIGHTS = 4 << 20  # weights that one task packs
_MAX_PENDING_BYTES = 2 << 30  # per call from Python, to bound the latency of Ctrl-C
_FAULT_AROUND_BYTES = 2 << 20  # one page fault may map this much, even of a released tensor
_MADVISE: Any = hasattr(mmap, "MADV_DONTNEED") and ctypes.CDLL(None).madvise


class Packer:
    """Packs matrices lazily: their weights are valid once `flush_pending` has returned."""

    def __init__(self) -> None:
        self._arena, self._program, self._pending_bytes = Arena(), Program(), 0

    def pack_matrix(self, stack: Sequence[Linear], format: TensorFormat) -> Matrix:
        """`format` is a result of `select_runtime_format`."""
        (output_count, input_count), layout = stack[0].weight.shape, PanelLayout.from_format(format)
        panels = self._arena.allocate_zeros(
            (len(stack), *layout.get_packed_shape(output_count, input_count))
        )
        panels_per_chunk = max(_CHUNK_WEIGHTS // (layout.panel_width * input_count), 1)
        biases = np.zeros((len(stack), output_count), np.float32)
        for linear, packed, bias in zip(stack, panels, biases, strict=True):
            for first_panel in range(0, len(packed), panels_per_chunk):
                start_row = first_panel * layout.panel_width
                rows = linear.weight[start_row : start_row + panels_per_chunk * layout.panel_width]
                self._pack_chunk(rows, packed[first_panel : first_panel + panels_per_chunk], layout)
            if linear.bias:
                bias[:] = linear.bias.to_float32()
        return Matrix(
            format, panels.reshape(-1, *panels.shape[2:]), biases.ravel(), input_count, len(stack)
        )

    def flush_pending(self) -> None:
        self._program.run()
        self._program, self._pending_bytes = Program(), 0

    def _pack_chunk(self, rows: Tensor, panels: Panels, layout: PanelLayout) -> None:
        data, format = rows.data, rows.format
        is_whole_blocks = data.flags.c_contiguous and not rows.shape[1] % layout.block_weights
        if format.is_float and not (format == layout.format and is_whole_blocks):
            self._add_task(rows, get_row_conversion_kernel(format, layout.format), data, panels)
        elif rows.scales is not None:
            self._add_task(rows, pack_split_mxfp4, data, rows.scales, panels)
        elif format.name in TRANSCODERS:
            self._add_task(rows, get_transcoding_kernel(format), data, panels)
        else:
            self._add_task(rows, get_block_copy_kernel(format), data.view(np.uint8), panels)

    def _add_task(self, rows: Tensor, kernel: Kernel, *arguments: Argument) -> None:
        """Add a task that runs all of `kernel`, and then releases the pages of `rows`."""
        calls = [(*self._program.bind_call(kernel, *arguments), 0, 1)]
        if rows.file and _MADVISE:
            calls.append((get_function_address(_MADVISE), *_get_madvise_arguments(rows)))
        self._program.add_task(calls)
        self._pending_bytes += rows.data.nbytes
        if self._pending_bytes >= _MAX_PENDING_BYTES:
            self.flush_pending()


def release_pages(tensor: Tensor) -> None:
    if tensor.file and _MADVISE:
        _MADVISE(*map(ctypes.c_size_t, _get_madvise_arguments(tensor)))


def _get_madvise_arguments(tensor: Tensor) -> tuple[int, int, int]:
    """Return the `madvise` arguments that remove the pages of `tensor` from the resident set.

    The range never leaves the file's map, since `madvise` would erase anonymous memory.
    """
    assert tensor.file
    file_start, file_end = byte_bounds(np.frombuffer(tensor.file, np.uint8))
    data_start, data_end = byte_bounds(tensor.data)
    start = max(data_start - data_start % _FAULT_AROUND_BYTES, file_start)
    end = min(data_end + -data_end % _FAULT_AROUND_BYTES, file_end)
    return start, end - start, mmap.MADV_DONTNEED
