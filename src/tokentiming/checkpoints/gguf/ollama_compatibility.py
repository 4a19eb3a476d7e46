"""Translates the GGUF files of Ollama's converters to llama.cpp's keys and tensor names.

The translations follow Ollama's compatibility layer, `llama/compat/llama-ollama-compat.cpp`.
llama.cpp ignores unknown keys and our reader rejects them, so unused keys are removed too.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokentiming.checkpoints.gguf.reader import GgufFile
from tokentiming.errors import InputError

_TOKENIZER = "tokenizer.ggml."
_PRE_TOKENIZER = _TOKENIZER + "pre"
_BLOB_NAME = re.compile(r"sha256-[0-9a-f]+")

_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% set follows_system = loop.index0 == 1 and messages[0].role == 'system' %}"
    "{% if not follows_system %}"
    "{{ '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\\n' }}"
    "{% endif %}{{ message.content | trim }}"
    "{{ '\\n\\n' if loop.first and message.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
_GEMMA3_MARKER_KEYS = (
    "gemma3.mm.",
    "gemma3.rope.global.",
    "gemma3.rope.local.",
    _TOKENIZER + "add_padding",
)
_GEMMA3_SCALED_CONTEXT_LENGTH = 131072  # This length implies linear RoPE scaling by 8.
_GEMMA3_1B_LAYER_COUNT = 26
_GEMMA3_SPURIOUS_SOFTCAP = 30

_LLAMA3_END_OF_TEXT_ID, _LLAMA3_EOT_ID = 128001, 128009

_MISTRAL3_RENAMED_KEYS = {
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}

_QWEN35_VISION_KEYS = (
    "image_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    "mrope_sections",
    "rope.mrope_section",
    "rope.mrope_interleaved",
)
_UNUSED_KEYS = {
    "llama": ("attention.head_dim",),  # It duplicates attention.key_length.
    "mistral3": ("image_token_index", "spatial_merge_size"),
    "qwen35": _QWEN35_VISION_KEYS,
    "qwen35moe": _QWEN35_VISION_KEYS,
}
# Values that our reader assumes. Any other value stays in the metadata, and its key is rejected.
_ASSUMED_VALUES = {
    "mistral3.rope.scaling.mscale": (1,),
    "mistral3.rope.scaling.type": ("", "default"),
    "qwen3moe.norm_top_k_prob": (True,),
    "qwen35moe.norm_top_k_prob": (True,),
    "qwen35.ssm.v_head_reordered": (True,),
    "qwen35moe.ssm.v_head_reordered": (True,),
}

_QWEN35_TENSOR_RENAMES = {r"\.ssm_dt$": ".ssm_dt.bias"}
_TENSOR_RENAMES = {
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    "gptoss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "qwen35": _QWEN35_TENSOR_RENAMES,
    "qwen35moe": _QWEN35_TENSOR_RENAMES,
}
_UNUSED_TENSOR_PREFIXES = ("mtp.", "model.vision_tower.")


def translate_ollama_file(file: GgufFile, path: Path) -> GgufFile:
    """Return `file` in llama.cpp's conventions. llama.cpp's own files keep their meaning.

    Repairs that no marker in the file calls for apply only if `path` is an Ollama blob.
    """
    architecture = str(file.metadata.get("general.architecture"))
    metadata, tensors = dict(file.metadata), file.tensors
    is_blob = bool(_BLOB_NAME.fullmatch(path.name))
    if architecture == "gemma3":
        _repair_gemma3(metadata, file, is_blob)
    elif architecture == "gemma4" and metadata.get(_TOKENIZER + "model") == "llama":
        metadata[_TOKENIZER + "model"] = "gemma4"
    elif architecture == "gptoss":
        _repair_gpt_oss(metadata, file, path)
    elif architecture == "llama" and is_blob:
        _repair_llama3(metadata)
    elif architecture == "mistral3":
        _repair_mistral3(metadata, file, is_blob)
    for key in _UNUSED_KEYS.get(architecture, ()):
        metadata.pop(f"{architecture}.{key}", None)
    for key, values in _ASSUMED_VALUES.items():
        if _get_scalar(metadata, key) in values:
            del metadata[key]
    if renames := _TENSOR_RENAMES.get(architecture):
        tensors = {
            _rename_tensor(name, renames): tensor
            for name, tensor in tensors.items()
            if not name.startswith(_UNUSED_TENSOR_PREFIXES)
        }
    return GgufFile(metadata, tensors)


def _repair_gemma3(metadata: dict[str, Any], file: GgufFile, is_blob: bool) -> None:
    # The converter that wrote rope.global.freq_base also wrote a softcap of 30 for a config with
    # none. Ollama's migration of gemma3:1b keeps that softcap and removes the marker keys.
    is_1b = _get_scalar(metadata, "gemma3.block_count") == _GEMMA3_1B_LAYER_COUNT
    softcap_key = "gemma3.final_logit_softcapping"
    if _get_scalar(metadata, softcap_key) == _GEMMA3_SPURIOUS_SOFTCAP and (
        "gemma3.rope.global.freq_base" in metadata or (is_blob and is_1b)
    ):
        del metadata[softcap_key]
    has_marker = (
        _has_vision_tensors(file)
        or "gemma3.attention.layer_norm_rms_epsilon" not in metadata
        or any(key.startswith(_GEMMA3_MARKER_KEYS) for key in metadata)
    )
    if has_marker or is_blob:
        metadata.setdefault(_TOKENIZER + "add_space_prefix", False)
    if not has_marker:
        return
    defaults = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": metadata.pop("gemma3.rope.global.freq_base", 1e6),
        "rope.freq_base_swa": metadata.pop("gemma3.rope.local.freq_base", 1e4),
    }
    context_length = metadata.get("gemma3.context_length")
    if isinstance(context_length, int) and context_length >= _GEMMA3_SCALED_CONTEXT_LENGTH:
        defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    for key, value in defaults.items():
        metadata.setdefault(f"gemma3.{key}", value)
    metadata.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    # Image tokens at the end of the vocabulary have no embedding. The other token arrays are read
    # only up to the length of this one.
    tokens, embedding = metadata.get(_TOKENIZER + "tokens"), file.tensors.get("token_embd.weight")
    if isinstance(tokens, list) and embedding:
        metadata[_TOKENIZER + "tokens"] = tokens[: embedding.shape[0]]


def _repair_gpt_oss(metadata: dict[str, Any], file: GgufFile, path: Path) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in file.tensors:  # Its rows alternate between gate and up.
        raise InputError(
            f"{path} has interleaved ffn_gate_up_exps tensors, which are not supported; pull the "
            "model again."
        )
    for key in [key for key in metadata if key.startswith("gptoss.")]:
        metadata["gpt-oss." + key.removeprefix("gptoss.")] = metadata.pop(key)
    metadata |= {"general.architecture": "gpt-oss", _PRE_TOKENIZER: "gpt-4o"}
    metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
    gate = file.tensors.get("blk.0.ffn_gate_exps.weight")
    if gate and len(gate.shape) == 3:  # [expert_count, expert_feed_forward_length, hidden_size]
        metadata.setdefault("gpt-oss.expert_feed_forward_length", gate.shape[1])


def _repair_llama3(metadata: dict[str, Any]) -> None:
    tokens = metadata.get(_TOKENIZER + "tokens")
    if not isinstance(tokens, list) or tokens[_LLAMA3_EOT_ID:][:1] != ["<|eot_id|>"]:
        return
    _repair_pre_tokenizer(metadata, "llama-bpe")
    eos_key = _TOKENIZER + "eos_token_id"
    if _get_scalar(metadata, eos_key) in (None, _LLAMA3_END_OF_TEXT_ID):
        metadata[eos_key] = _LLAMA3_EOT_ID


def _repair_mistral3(metadata: dict[str, Any], file: GgufFile, is_blob: bool) -> None:
    legacy_keys = metadata.keys() & _MISTRAL3_RENAMED_KEYS
    for key in legacy_keys:
        metadata.setdefault(_MISTRAL3_RENAMED_KEYS[key], metadata.pop(key))
    if legacy_keys or is_blob or _has_vision_tensors(file):
        _repair_pre_tokenizer(metadata, "tekken")


def _repair_pre_tokenizer(metadata: dict[str, Any], pre_tokenizer: str) -> None:
    if _get_scalar(metadata, _PRE_TOKENIZER) in (None, "", "default"):
        metadata[_PRE_TOKENIZER] = pre_tokenizer


def _has_vision_tensors(file: GgufFile) -> bool:
    return any(name.startswith(("v.", "mm.")) for name in file.tensors)


def _get_scalar(metadata: Mapping[str, Any], key: str) -> float | str | None:
    """Return None for a missing key, and for an array, which cannot be compared with a scalar."""
    value = metadata.get(key)
    return value if isinstance(value, int | float | str) else None


def _rename_tensor(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name
