"""A fake CUDA graph that replays the recorded operations on the recorded tensors."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNCHRONIZING_OPS = {
    "aten::item",
    "aten::_local_scalar_dense",
    "aten::is_nonzero",
    "aten::nonzero",
}


class Tape(TorchDispatchMode):
    def __init__(self, run):
        super().__init__()
        self._steps = []
        with self:
            self._output = run()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.name() in _SYNCHRONIZING_OPS:
            raise RuntimeError(f"{operation} would wait for the device during a capture")
        step = partial(operation, *args, **kwargs or {})
        self._steps.append((step, step()))
        return self._steps[-1][1]

    def __call__(self):
        for step, recorded_outputs in self._steps:
            for recorded, replayed in zip(
                tree_leaves(recorded_outputs), tree_leaves(step()), strict=True
            ):
                if (
                    isinstance(recorded, torch.Tensor)
                    and recorded.data_ptr() != replayed.data_ptr()
                ):
                    recorded.copy_(replayed)
        return self._output
