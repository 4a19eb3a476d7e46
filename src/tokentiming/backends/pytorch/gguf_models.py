"""Loads a GGUF file as a transformers model, with every weight dequantized.

transformers' GGUF reader lacks some families that the CPU back end supports, and silently drops
the RoPE scaling of others. For all of these, this package supplies the config and the weights.
"""

import logging
import math
from typing import Any

import torch
import transformers

from tokentiming.backends.pytorch.gguf_settings import build_transformers_config
from tokentiming.backends.pytorch.gguf_weights import build_state_dict
from tokentiming.backends.pytorch.shapes import get_rope_settings_by_type
from tokentiming.checkpoints.gguf.architectures import ARCHITECTURES
from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.tensors import TensorFormat
from tokentiming.errors import InputError, summarize_error
from tokentiming.runtime.resources import require_memory

logger = logging.getLogger(__name__)


def build_loader_arguments(
    checkpoint: GgufCheckpoint, dtype: TensorFormat
) -> tuple[object, dict[str, Any]]:
    """Return the source and keyword arguments for `from_pretrained`, and log the memory needed."""
    if checkpoint.runs_only_on_cpu:
        raise InputError(
            f"{checkpoint.name!r} has the architecture {checkpoint.architecture!r}, which runs "
            "from a GGUF file only on the CPU's fused back end; for transformers or a GPU, "
            "use a safetensors checkpoint."
        )
    is_supported, name = checkpoint.architecture in ARCHITECTURES, checkpoint.name
    config = (
        build_transformers_config(checkpoint)
        if is_supported
        else _load_config_with_transformers(checkpoint)
    )
    size_bytes = dtype.block_bytes * sum(
        math.prod(tensor.shape) for tensor in checkpoint.file.tensors.values()
    )
    require_memory(name, size_bytes)
    logger.warning(
        "For torch, %s is unpacked to %s, which takes %.1f GB.",
        name,
        dtype.dtype_name,
        size_bytes / 1e9,
    )
    arguments = {"config": config, "dtype": getattr(torch, dtype.dtype_name)}
    if is_supported:
        return None, arguments | {
            "state_dict": build_state_dict(checkpoint, config, arguments["dtype"])
        }
    return checkpoint.path.parent, arguments | {
        "gguf_file": checkpoint.path.name,
        "quantization_config": transformers.GgufConfig(dequantize=True),
    }


def scale_rope_frequencies(model: Any, checkpoint: GgufCheckpoint) -> None:
    """Apply `rope_freqs.weight` (Llama 3, Gemma 4), a tensor that no config can represent."""
    if factors := checkpoint.file.tensors.get("rope_freqs.weight"):
        rotary = model.model.rotary_emb
        frequencies = getattr(rotary, "inv_freq", None)
        frequencies = rotary.full_attention_inv_freq if frequencies is None else frequencies
        frequencies /= torch.from_numpy(factors.to_float32()).to(frequencies.device)


def _load_config_with_transformers(checkpoint: GgufCheckpoint) -> Any:
    path, file, architecture = checkpoint.path, checkpoint.file, checkpoint.architecture
    try:
        if file.metadata.get("split.count", 0) > 1:
            raise NotImplementedError("it takes no shards")
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        is_scaled = file.metadata.get(f"{architecture}.rope.scaling.factor", 1) not in (0, 1)
        is_scaled |= any(name.startswith("rope_factors") for name in file.tensors)
        if "rope_freqs.weight" in file.tensors or (
            is_scaled and get_rope_settings_by_type(config).keys() <= {None, "default"}
        ):
            raise NotImplementedError("it would drop the rotary scaling")
    except Exception as error:  # transformers' reader can raise any exception
        raise InputError(
            f"{checkpoint.name!r} has the architecture {architecture[:80]!r}, and transformers "
            f"cannot read it ({summarize_error(error)}); choose another file."
        ) from error
    return config
