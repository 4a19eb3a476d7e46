"""Device selection for a model's weights, inputs and logits."""

from collections.abc import Iterable
from typing import Any

import torch

from tokentiming.errors import InputError

_KV_CACHE_RESERVE_BYTES = 5 << 30


def parse_device(device: str | torch.device) -> torch.device:
    """`auto` selects the available accelerator (such as CUDA or MPS), or else the CPU."""
    if device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=torch.device(device)).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"Device {str(device)!r} is not available here; use auto or cpu."
        ) from error
    return torch.device(device)


def can_fit_on_device(model: Any, dtype: torch.dtype | None, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    weight_bytes = model.num_parameters() * (dtype or model.dtype).itemsize
    free_bytes, total_bytes = torch.cuda.mem_get_info(device.index)
    return bool(weight_bytes + min(_KV_CACHE_RESERVE_BYTES, total_bytes // 5) < free_bytes)


def get_free_cuda_memory(devices: Iterable[torch.device]) -> int:
    """Return the bytes that tensors can still take, including those that torch has cached."""
    return sum(
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
        for device in devices
    )


def get_input_device(model: Any) -> torch.device:
    """If the first weights are offloaded, accelerate's hooks expect inputs on the CPU."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device


def finalize_logits(logits: torch.Tensor) -> torch.Tensor:
    """Return a mutable float32 copy, and synchronize the device because callers time passes."""
    with torch.inference_mode(False):
        logits = logits.to(torch.float32, copy=True)
    if logits.is_cuda:
        torch.cuda.current_stream(logits.device).synchronize()
    return logits
