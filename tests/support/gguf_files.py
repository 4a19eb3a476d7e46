"""Writes tiny models as GGUF files, with the `gguf` package's writer and its names for tensors."""

import json
import re

import gguf
import numpy as np
import torch

from tests.support import blocks, gguf_families, qwen4_gguf, tiny
from tests.support.tokenizers import train_tokenizer

_ARCHITECTURES = {"ministral3": "mistral3", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss", "qwen3_5_text": "qwen35"}
_ARCHITECTURES |= {"qwen3_5_moe_text": "qwen35moe", "gemma4_unified_text": "gemma4"}
_ARCHITECTURES |= {"qwen4_text": "qwen4exp", "qwen4_moe_text": "qwen4exp"}
# Multiples of every format's block length.
BLOCK_ALIGNED_SIZES = {"hidden_size": 256, "intermediate_size": 512}
QKV_MERGES = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}  # the converter's --fuse-qkv
DELTA_NET_MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_DEFAULT_MERGES = {
    "qwen35": DELTA_NET_MERGES,
    "qwen4exp": DELTA_NET_MERGES | qwen4_gguf.CONNECTION_MERGES,
}


def write_gguf(
    path, model=None, types=("F32",), changes=None, tensors=None, merges=None, **options
):
    """Write `model` to `path`, and replace its weights with their dequantized values.

    The matrices cycle through `types`. `changes` overrides metadata and `tensors` adds tensors; a
    value of None omits the entry. `merges` selects the tensors to concatenate; the default matches
    llama.cpp's converter.
    """
    model = model or tiny.create_model()
    architecture = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    metadata = _build_metadata(model.config, architecture) | _build_tokenizer_metadata(
        model.config.vocab_size
    )
    if architecture == "qwen4exp":
        metadata |= {f"qwen4exp.{k}": v for k, v in qwen4_gguf.build_metadata(model).items()}
    metadata |= {"general.architecture": architecture} | (changes or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            types_of_array = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(key, value.tolist(), *types_of_array)
        elif value is not None:
            writer.add_key_value(key, value, _get_value_type(value))
    entries = dict(_iter_quantized_tensors(model, architecture, types))
    if merges is None:
        merges = _DEFAULT_MERGES.get(architecture, {})
    _merge_tensors(entries, merges)
    entries |= {
        name: tensor if tensor is None else (tensor, None)
        for name, tensor in (tensors or {}).items()
    }
    for name, entry in entries.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def _get_value_type(value):
    """llama.cpp requires its counts and token ids to be unsigned."""
    is_unsigned = type(value) is int and value >= 0
    return gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)


def _merge_tensors(tensors, merges):
    """Concatenate the rows of each group of tensors that is complete and has one type."""
    for merged_part, parts in merges.items():
        for first_name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first_name.replace(parts[0], part) for part in parts]
            if {*names} <= tensors.keys() and len({tensors[name][1] for name in names}) == 1:
                arrays, types = zip(*map(tensors.pop, names), strict=True)
                tensors[first_name.replace(parts[0], merged_part)] = (
                    np.concatenate(arrays),
                    types[0],
                )


def _build_metadata(config, architecture):
    model_config = config
    config = config.per_layer_config[-1] if config.is_heterogeneous else config
    rope, head_count = getattr(config, "rope_parameters", None) or {}, config.num_attention_heads
    rope = rope.get("full_attention", rope)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": 4 * config.hidden_size
        if architecture == "gpt2"
        else getattr(config, "intermediate_size", None),
        "attention.head_count": head_count,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.value_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
        "attention.rope_pattern": [bool(flag) for flag in getattr(config, "no_rope_layers", ())]
        or None,
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "rope.freq_base": rope.get("rope_theta"),
    }
    if rope.get("rope_type") in ("yarn", "linear"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor", rope.get("attn_factor")),
            "rope.scaling.yarn_ext_factor": rope.get("extrapolation_factor"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_beta_slow": rope.get("beta_slow"),
            "rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    settings |= gguf_families.build_metadata(model_config, architecture)
    return {f"{architecture}.{key}": value for key, value in settings.items()}


def _build_tokenizer_metadata(size):
    tokenizer = train_tokenizer(size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(size)),
        "tokenizer.ggml.token_type": [3] + [1] * (size - 1),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _is_matrix(name, weight):
    return weight.dim() > 1 and not re.search("position|bias|conv1d|gate_inp", name)


@torch.no_grad()
def _iter_quantized_tensors(model, architecture, types):
    config = model.config
    if architecture == "qwen4exp":  # its other tensors are Qwen3.5's
        architecture = "qwen35moe" if hasattr(config, "num_experts") else "qwen35"
    architecture_id = next(
        type_name for type_name, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture
    )
    names = gguf.TensorNameMap(architecture_id, config.num_hidden_layers)
    yield from gguf_families.iter_rope_tensors(model, architecture)
    for index, (name, weight) in enumerate(gguf_families.iter_tensors(model, architecture, names)):
        view = weight
        if architecture == "gpt2" and name.startswith("blk") and weight.dim() == 2:
            view = weight.T
        if architecture in ("llama", "smollm3", "mistral3", "granite") and name.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):
            half = model.model.layers[0].self_attn.head_dim // 2
            view = weight.view(-1, 2, half, *weight.shape[1:]).transpose(1, 2)
        shape = view.shape if view.dim() <= 2 else weight.shape
        type_name = types[index % len(types)] if _is_matrix(name, weight) else "F32"
        data = blocks.quantize_weight(
            type_name, view.reshape(-1, shape[-1]).contiguous().numpy(), seed=index
        )
        data = data.reshape(*shape[:-1], -1)
        view.copy_(
            torch.tensor(gguf.dequantize(data, blocks.get_ggml_type(type_name))).reshape(view.shape)
        )
        yield name, (data, blocks.get_ggml_type(type_name))
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        yield "rope_freqs.weight", ((unscaled / scaled).numpy(), None)
