"""Selects the fastest back end that runs a loaded model correctly."""

import logging
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tokentiming.backends.cpu.linear import KERNEL_NAME
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.backends.placement import build_kv_cache_dtype_error
from tokentiming.backends.pytorch import packed, tree_attention
from tokentiming.backends.pytorch.devices import get_free_cuda_memory, get_input_device
from tokentiming.backends.pytorch.loading import to_torch_dtype
from tokentiming.backends.pytorch.modules import copy_model_structure, is_hooked, is_quantized
from tokentiming.backends.pytorch.native_cache import NativeCacheModel
from tokentiming.backends.pytorch.probe import Probe, get_logit_tolerance
from tokentiming.backends.pytorch.shapes import (
    estimate_cache_bytes_per_token,
    get_dtype_name,
    get_longrope_threshold,
    get_max_context,
    get_rope_settings_by_type,
)
from tokentiming.backends.pytorch.trees import TreeAttentionModel
from tokentiming.checkpoints.spec import NotFusedError
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.errors import InputError
from tokentiming.runtime.backend import Backend, BackendCapabilities

logger = logging.getLogger(__name__)

_ACCELERATOR_PREFILL_CHUNK = 1024


def build_backend(
    model: Any,
    dtype: TensorFormat | None,
    device: torch.device | None,
    int8: bool = False,
    quantize_cache: bool = False,
) -> Backend:
    """Build a back end without modifying `model`. A `dtype` or `device` of None uses the model's.

    `int8` lets the CPU back end quantize the weights, which suits a draft model. Only that back
    end supports `quantize_cache`.
    """
    try:
        return _select_verified_backend(
            model,
            to_torch_dtype(dtype) or model.dtype,
            device or model.device,
            int8,
            quantize_cache,
        )
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{type(model).__name__} does not fit on {device or model.device}; use device auto, a "
            "narrower dtype or a smaller model."
        ) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # its config or its own forward pass is not a text model's
        raise _build_unsupported_error(model, f"{type(error).__name__}: {error}") from error


def _select_verified_backend(
    model: Any, dtype: torch.dtype, device: torch.device, int8: bool, quantize_cache: bool
) -> Backend:
    changes_device = device.type != model.device.type or device.index not in (
        None,
        model.device.index,
    )
    if is_quantized(model) and (changes_device or dtype != model.dtype):
        raise InputError(
            f"This {type(model).__name__} is quantized, so it runs as it was loaded, in "
            f"{get_dtype_name(model.dtype)} on {model.device}; leave dtype and device at auto."
        )
    if changes_device:
        model = copy_model_structure(model, dtype, device)
    model_type = model.config.get_text_config(decoder=True).model_type
    supports_trees = tree_attention.supports_tree_attention(model.config)
    probe = _create_probe(model, model_type, supports_trees)
    compute_dtype = torch.float16 if is_quantized(model) else model.dtype
    tolerance = get_logit_tolerance(torch.int8 if int8 or quantize_cache else dtype, compute_dtype)
    reason = ""
    for factory in _iter_backend_factories(
        model, dtype, int8, quantize_cache, supports_trees, probe.vocab_size, is_copy=changes_device
    ):
        try:
            if (backend := factory()) is None:
                continue
            if (error := probe.measure_error(backend)) <= tolerance:
                return backend
            reason = f"its cached logits differ from its own forward pass by {error:.1%}"
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as failure:  # model code can raise any exception
            reason = f"{type(failure).__name__}: {failure}"
        backend = None  # free its weights before the next back end packs its own
        log_level = logging.WARNING if device.type == "cuda" and supports_trees else logging.INFO
        logger.log(log_level, "A back end for %s was rejected: %s", type(model).__name__, reason)
    raise _build_unsupported_error(model, reason)


def _build_unsupported_error(model: Any, reason: str) -> InputError:
    reason = textwrap.shorten(reason, 300)  # to one line
    return InputError(
        f"{type(model).__name__} cannot run as a causal language model with a cache ({reason}); "
        "choose another model."
    )


def _create_probe(model: Any, model_type: str, supports_trees: bool) -> Probe:
    model_copy = copy_model_structure(model, model.dtype)
    if not supports_trees:
        return Probe(model_copy, length=40)  # exceeds the number of recorded recurrent states
    # sdpa ignores soft caps and sinks; eager computes the scores in lower precision.
    model_copy.config._attn_implementation = (
        "eager" if model_type in ("gemma2", "gpt_oss") else "sdpa"
    )
    return Probe(model_copy, length=4)


def _iter_backend_factories(
    model: Any,
    dtype: torch.dtype,
    int8: bool,
    quantize_cache: bool,
    supports_trees: bool,
    vocab_size: int,
    is_copy: bool,
) -> Iterator[Callable[[], Backend | None]]:
    config, device_types = model.config, {weight.device.type for weight in model.parameters()}
    can_use_cpu_kernels = device_types == {"cpu"} and dtype in packed.FORMATS
    base_capabilities = BackendCapabilities(
        "trees",
        vocab_size,
        get_max_context(config),
        bytes_per_token=estimate_cache_bytes_per_token(config, dtype.itemsize),
        weight_bytes=model.num_parameters() * dtype.itemsize,
    )
    if get_input_device(model).type != "cpu":
        base_capabilities = replace(base_capabilities, prefill_chunk=_ACCELERATOR_PREFILL_CHUNK)
    if cuda_devices := {weight.device for weight in model.parameters() if weight.is_cuda}:
        get_free_memory = partial(get_free_cuda_memory, cuda_devices)
        base_capabilities = replace(base_capabilities, get_free_memory=get_free_memory)

    def build_transformers_backend(
        backend_factory: Callable[[Any, BackendCapabilities], Backend],
        capabilities: BackendCapabilities,
        should_pack: bool,
    ) -> Backend:
        model_copy = copy_model_structure(model, dtype)
        if should_pack:
            packed.pack_linears(model_copy, dtype)
        matmul_description = KERNEL_NAME if should_pack else f"torch on {get_input_device(model)}"
        return backend_factory(
            model_copy,
            replace(
                capabilities,
                description=(
                    f"{capabilities.description} {get_dtype_name(dtype)}, {matmul_description}"
                ),
            ),
        )

    if can_use_cpu_kernels:
        yield partial(_build_cpu_backend, model, dtype, int8, quantize_cache)
    if quantize_cache:
        raise build_kv_cache_dtype_error(f"this {type(model).__name__} runs in transformers")
    if supports_trees and device_types == {"cuda"} and _can_capture_graphs(model):
        graph_factory = partial(_build_graph_model, may_move_weights=is_copy)
        yield partial(build_transformers_backend, graph_factory, base_capabilities, False)
    pack_options = (True, False) if can_use_cpu_kernels else (False,)
    for should_pack in pack_options if supports_trees else ():
        yield partial(
            build_transformers_backend, TreeAttentionModel, base_capabilities, should_pack
        )
    for description, max_children in (("chains", 1), ("no speculation", 0)):
        capabilities = replace(
            base_capabilities,
            description=description,
            max_context=get_longrope_threshold(config) or base_capabilities.max_context,
            max_children=max_children,
        )
        for should_pack in pack_options:
            yield partial(build_transformers_backend, NativeCacheModel, capabilities, should_pack)


def _build_cpu_backend(
    model: Any, dtype: torch.dtype, int8: bool, quantize_cache: bool
) -> Backend | None:
    try:
        spec = packed.build_model_spec(model)
    except NotFusedError:
        return None
    name = type(model).__name__
    return start_loading_backend(name, spec, packed.FORMATS[dtype], int8, quantize_cache)()


def _build_graph_model(
    model: Any, capabilities: BackendCapabilities, may_move_weights: bool
) -> Backend:
    """The imports are lazy because they need Triton, which only some torch builds include."""
    from tokentiming.backends.pytorch.gpu.graphs import GraphModel
    from tokentiming.backends.pytorch.gpu.layers import stack_projections

    if may_move_weights:
        stack_projections(model)
    return GraphModel(model, capabilities)


def _can_capture_graphs(model: Any) -> bool:
    """A CUDA graph runs on one device without Python, so no hooks or dynamic RoPE scaling."""
    devices = {weight.device for weight in model.parameters()}
    dynamic_rope_types = get_rope_settings_by_type(model.config).keys() & {"dynamic", "longrope"}
    return len(devices) == 1 and not dynamic_rope_types and not any(map(is_hooked, model.modules()))
