"""Inspects, copies and replaces the modules of a transformers model."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_plain_linear(module: nn.Module) -> bool:
    """False for adapters, quantized layers and hooked modules, whose own `forward` must run."""
    return (
        type(module) in (nn.Linear, Conv1D)
        and not is_hooked(module)
        and type(getattr(module, "weight", None)) is nn.Parameter
    )


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def replace_modules(model: nn.Module, substitute: Callable[[Any], nn.Module]) -> None:
    """Replace each module with `substitute(module)`. A replaced module is freed immediately."""
    for parent in [module for module in model.modules() if any(module.children())]:
        for name, child in list(parent.named_children()):
            if (replacement := substitute(child)) is not child:
                setattr(parent, name, replacement)


def copy_model_structure(model: Any, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Copy the modules and config. Weights are shared unless `dtype` or `device` differs."""
    # accelerate's hooks hold offloaded weights.
    deepcopy_memo = {
        id(hook): hook for module in model.modules() if (hook := getattr(module, "_hf_hook", None))
    }
    if is_quantized(model):
        deepcopy_memo |= {id(item): item for item in _iter_quantized_state(model)}
    else:
        for weight in model.parameters():
            # Weights stored in higher precision than `model.dtype` retain their dtype.
            converted = weight.to(device, dtype if weight.dtype == model.dtype else None)
            deepcopy_memo[id(weight)] = (
                weight if converted is weight else nn.Parameter(converted.detach(), False)
            )
    model_copy = copy.deepcopy(model, deepcopy_memo)
    for module in set(model_copy.modules()).difference(model.modules()):
        module.training = False
    return model_copy if device is None else model_copy.to(device)


def _iter_quantized_state(model: nn.Module) -> Iterator[nn.Module | torch.Tensor]:
    """Quantized layers may store weights in buffers and move state on first use, so share them."""
    yield from model.parameters()
    for module in model.modules():
        is_custom_module = not type(module).__module__.startswith(
            ("torch.", "transformers.models.")
        )
        if is_custom_module and not any(module.children()):
            yield module
