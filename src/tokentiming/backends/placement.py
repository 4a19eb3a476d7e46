"""Decides whether a model runs on the CPU, without importing torch where possible."""

import ctypes
import logging
import sys
from functools import cache
from importlib.util import find_spec

from tokentiming.errors import InputError, require_torch

logger = logging.getLogger(__name__)


def check_device(device: object) -> None:
    if device not in ("auto", "cpu"):
        require_torch(f"The device {str(device)!r}")
        from tokentiming.backends.pytorch.devices import parse_device

        parse_device(str(device))


def check_kv_cache_dtype(kv_cache_dtype: object) -> None:
    if kv_cache_dtype not in ("auto", "int8"):
        raise InputError(f"Unknown kv_cache_dtype {kv_cache_dtype!r}; use auto or int8.")


def build_kv_cache_dtype_error(reason: str) -> InputError:
    return InputError(
        f"kv_cache_dtype int8 needs the fused CPU back end, but {reason}; use kv_cache_dtype auto."
    )


def should_use_cpu_backend(device: object) -> bool:
    """For a model that the CPU back end supports, `auto` never selects MPS, which is untested."""
    if device != "auto":
        return str(device).partition(":")[0] == "cpu"
    if not _may_have_gpu():
        return True
    from tokentiming.backends.pytorch.devices import parse_device

    return parse_device("auto").type in ("cpu", "mps")


def _may_have_gpu() -> bool:
    if find_spec("torch") is None:
        _warn_if_gpu_is_unused()
        return False
    if "torch" in sys.modules or has_nvidia_driver():
        return True
    from importlib.metadata import version

    return version("torch").partition("+")[2].startswith(("rocm", "xpu"))


@cache
def _warn_if_gpu_is_unused() -> None:
    if has_nvidia_driver():
        logger.warning(
            "This runs on the CPU, since the GPU needs torch; "
            'in a clone, run: pip install ".[torch]"'
        )


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
