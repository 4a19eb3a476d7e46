"""CUDA graph capture. This is the only module of the graph back end that requires a GPU."""

from collections.abc import Callable
from typing import Any

import torch

type ForwardFunction = Callable[[], torch.Tensor]
type CaptureFunction = Callable[[ForwardFunction], ForwardFunction]

_cuda: Any = torch.cuda  # incomplete type annotations


class CudaGraphs:
    """A `CaptureFunction` whose graphs share memory: any replay invalidates earlier outputs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool, self._stream = _cuda.graph_pool_handle(), _cuda.Stream(device)

    def __call__(self, run_forward: ForwardFunction) -> ForwardFunction:
        graph, stream = _cuda.CUDAGraph(), self._stream
        stream.wait_stream(_cuda.current_stream(self._device))
        # The outer context restores the stream even if the capture fails.
        with _cuda.device(self._device), _cuda.stream(stream):
            run_forward()  # libraries allocate a stream's workspace on first use
            with _cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                output = run_forward()
        _cuda.current_stream(self._device).wait_stream(stream)

        def replay_graph() -> torch.Tensor:
            graph.replay()
            return output

        return replay_graph
