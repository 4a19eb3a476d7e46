"""Passes a loaded model's weights to the CPU kernels, as a whole model or per linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tokentiming.arrays import Floats
from tokentiming.backends.cpu.linear import LinearPacker
from tokentiming.backends.pytorch.modules import is_hooked, is_plain_linear, replace_modules
from tokentiming.checkpoints.families.spec_builder import build_spec
from tokentiming.checkpoints.huggingface.text_config import extract_text_config
from tokentiming.checkpoints.spec import Linear, NotFusedError, Spec
from tokentiming.checkpoints.tensors import BF16, F16, F32, INT64, Tensor

FORMATS = {torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16}


def build_model_spec(model: Any) -> Spec:
    """Build a `Spec` whose tensors are views of the weights of `model`."""
    config = extract_text_config(model.config.to_dict())
    for module in model.modules():
        is_custom_module = not type(module).__module__.startswith(("torch.nn.", "transformers."))
        if is_hooked(module) or is_custom_module:
            raise NotFusedError(f"a hook or a module of its own ({type(module).__name__})")
    weights = model.state_dict(keep_vars=True)
    return build_spec(config, {name: _to_tensor_view(weight) for name, weight in weights.items()})


def pack_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace each plain linear module whose weight has `dtype` with a `PackedLinear`."""
    packer = LinearPacker()

    def pack_module(module: Any) -> Any:
        weight = (
            _to_tensor_view(module.weight)
            if is_plain_linear(module) and module.weight.dtype == dtype
            else None
        )
        if weight is None:
            return module
        bias = None if module.bias is None else _to_tensor_view(module.bias)
        linear = Linear(weight.to_transposed() if isinstance(module, Conv1D) else weight, bias)
        return PackedLinear(packer.pack_linear(linear))

    replace_modules(model, pack_module)


def _to_tensor_view(weight: torch.Tensor) -> Tensor | None:
    if weight.dtype == torch.int64:
        return Tensor(INT64, weight.reshape(-1).numpy().view(INT64.element_dtype))
    if weight.dtype not in FORMATS or type(weight) not in (nn.Parameter, torch.Tensor):
        return None
    format = FORMATS[weight.dtype]
    return Tensor(
        format,
        weight.detach()
        .view(torch.int32 if format.block_bytes == 4 else torch.int16)
        .numpy()
        .view(format.element_dtype),
    )


class PackedLinear(nn.Module):
    def __init__(self, matrix: Callable[[Floats], Floats]) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = torch.from_numpy(self.matrix(x.reshape(-1, x.shape[-1]).float().numpy()))
        return out.reshape(*x.shape[:-1], out.shape[-1]).to(x.dtype)
