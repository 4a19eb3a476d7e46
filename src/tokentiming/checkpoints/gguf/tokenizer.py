"""Builds a tokenizer from GGUF metadata. It produces the same token ids as llama.cpp."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokentiming.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokentiming.checkpoints.tokenizer import Tokenizer
from tokentiming.errors import InputError

logger = logging.getLogger(__name__)

type Metadata = Mapping[str, Any]

_KEY_PREFIX = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file declares only one of several EOS tokens. These also end generation if they are added
# tokens.
_END_TOKENS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<EOT>",
}
_METASPACE = "\u2581"


def check_tokenizer_supported(metadata: Metadata, name: str) -> None:
    model = metadata.get(_KEY_PREFIX + "model", "none")
    pre_tokenizer_name = _get_pre_tokenizer_name(metadata)
    if model not in ("gpt2", "llama", "gemma4") or (
        model == "gpt2" and pre_tokenizer_name not in PRE_TOKENIZERS
    ):
        description = (
            f"pre-tokenizer {pre_tokenizer_name[:80]!r}"
            if model == "gpt2"
            else f"tokenizer {model[:80]!r}"
        )
        raise InputError(
            f"{name!r} has the unknown {description}; name the original model with --tokenizer "
            "(tokenizer= in Python)."
        )


def build_tokenizer(metadata: Metadata, name: str) -> Tokenizer:
    check_tokenizer_supported(metadata, name)
    model, pre_tokenizer_name = metadata[_KEY_PREFIX + "model"], _get_pre_tokenizer_name(metadata)
    if model == "gpt2" and not metadata.get(_KEY_PREFIX + "pre"):
        logger.warning(
            "%r has no tokenizer.ggml.pre, so llama.cpp's default pre-tokenizer is used, which "
            "can degrade the output; --tokenizer takes the original model's.",
            name,
        )
    tokens, token_types = metadata[_KEY_PREFIX + "tokens"], _get_token_types(metadata)
    vocabulary = {
        tokens[token_id]: token_id for token_id in np.flatnonzero(token_types != _UNUSED).tolist()
    }
    vocabulary.pop("", None)
    try:
        backend = (
            _build_byte_level_tokenizer(metadata, vocabulary)
            if model == "gpt2"
            else _build_sentencepiece_tokenizer(metadata, vocabulary, token_types)
        )
    except Exception as error:  # tokenizers raises a bare Exception
        raise ValueError(f"its vocabulary is unusable: {error}") from error
    role_ids = {role: _get_special_token_id(metadata, key) for key, role in _ROLES.items()}
    special_tokens = {
        role: tokens[token_id] for role, token_id in role_ids.items() if token_id is not None
    }
    backend.add_tokens(_build_added_tokens(metadata, token_types, role_ids["eos_token"]))
    adds_bos = metadata.get(
        _KEY_PREFIX + "add_bos_token",
        model != "gpt2" or PRE_TOKENIZERS[pre_tokenizer_name].adds_bos,
    )
    if (adds_bos or model == "gemma4") and role_ids["bos_token"] is not None:
        bos_entry = {
            "id": "start",
            "ids": [role_ids["bos_token"]],
            "tokens": [special_tokens["bos_token"]],
        }
        backend.post_processor = processors.TemplateProcessing(
            "start $A", special_tokens=[bos_entry]
        )
        return Tokenizer(
            backend,
            special_tokens,
            _get_chat_templates(metadata),
            chat_prefix=special_tokens["bos_token"],
        )
    return Tokenizer(backend, special_tokens, _get_chat_templates(metadata))


def find_eos_token_ids(metadata: Metadata) -> list[int]:
    declared_ids = [_get_special_token_id(metadata, key) for key in ("eos", "eot", "eom")]
    tokens = metadata.get(_KEY_PREFIX + "tokens", ())
    is_added = np.isin(_get_token_types(metadata), (_CONTROL, _USER_DEFINED))
    added_token_ids = {tokens[token_id]: token_id for token_id in np.flatnonzero(is_added).tolist()}
    # In gpt-oss, <|end|> ends one message and not the generation.
    end_tokens = _END_TOKENS if "<|return|>" in added_token_ids else _END_TOKENS | {"<|end|>"}
    detected_ids = [token_id for text, token_id in added_token_ids.items() if text in end_tokens]
    # Ollama's converters write this key.
    detected_ids += np.ravel(metadata.get(_KEY_PREFIX + "eos_token_ids", [])).astype(int).tolist()
    return list(
        dict.fromkeys(
            token_id for token_id in (*declared_ids, *detected_ids) if token_id is not None
        )
    )


def _get_pre_tokenizer_name(metadata: Metadata) -> Any:
    return metadata.get(_KEY_PREFIX + "pre") or "default"


def _get_token_types(metadata: Metadata) -> Any:
    token_count = len(metadata.get(_KEY_PREFIX + "tokens", ()))
    token_types = metadata.get(_KEY_PREFIX + "token_type", np.full(token_count, _NORMAL))
    return np.asarray(token_types, np.int64)[:token_count]


def _get_special_token_id(metadata: Metadata, role: str) -> int | None:
    default = (
        _SENTENCEPIECE_IDS.get(role) if metadata.get(_KEY_PREFIX + "model") == "llama" else None
    )
    token_id = metadata.get(f"{_KEY_PREFIX}{role}_token_id", default)
    return token_id if token_id in range(len(metadata.get(_KEY_PREFIX + "tokens", ()))) else None


def _build_added_tokens(
    metadata: Metadata, token_types: Any, eos_token_id: int | None
) -> list[AddedToken]:
    """Return the tokens that are never split. As in llama.cpp, Phi-3's strip trailing spaces."""
    tokens, model_name = metadata[_KEY_PREFIX + "tokens"], str(metadata.get("general.name")).lower()
    strips_whitespace = "phi-3" in model_name or "phi3" in model_name
    is_added = np.isin(token_types, (_UNKNOWN, _CONTROL, _USER_DEFINED))
    return [
        AddedToken(
            tokens[token_id],
            special=bool(token_types[token_id] != _USER_DEFINED)
            or token_id == eos_token_id
            or tokens[token_id] in _END_TOKENS,
            rstrip=strips_whitespace and tokens[token_id] not in ("<unk>", "<s>", "<|endoftext|>"),
            normalized=False,
        )
        for token_id in np.flatnonzero(is_added).tolist()
    ]


def _build_byte_level_tokenizer(
    metadata: Metadata, vocabulary: dict[str, int]
) -> tokenizers.Tokenizer:
    pre_tokenizer = PRE_TOKENIZERS[_get_pre_tokenizer_name(metadata)]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, _parse_merges(metadata), ignore_merges=pre_tokenizer.ignore_merges)
    )
    splits = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns
    ]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    backend.decoder = decoders.ByteLevel()
    if metadata.get(_KEY_PREFIX + "normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    return backend


def _build_sentencepiece_tokenizer(
    metadata: Metadata, vocabulary: dict[str, int], token_types: Any
) -> tokenizers.Tokenizer:
    has_scores = metadata[_KEY_PREFIX + "model"] == "llama"
    merges = (
        _derive_merges_from_scores(metadata, vocabulary, token_types)
        if has_scores
        else _parse_merges(metadata)
    )
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    normalizer_steps: list[Any] = [normalizers.Replace(" ", _METASPACE)]
    decoder_steps: list[Any] = [
        decoders.Replace(_METASPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if metadata.get(_KEY_PREFIX + "add_space_prefix", has_scores):
        normalizer_steps.append(normalizers.Prepend(_METASPACE))
        decoder_steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.decoder = decoders.Sequence(decoder_steps)
    return backend


def _parse_merges(metadata: Metadata) -> list[Any]:
    return [tuple(merge.rsplit(" ", 1)) for merge in metadata[_KEY_PREFIX + "merges"]]


def _derive_merges_from_scores(
    metadata: Metadata, vocabulary: dict[str, int], token_types: Any
) -> list[tuple[str, str]]:
    """SentencePiece merges the adjacent pair that forms the token with the highest score.

    Ties go to the leftmost pair, which is the one with the longest left side.
    """
    tokens, scores = metadata[_KEY_PREFIX + "tokens"], metadata[_KEY_PREFIX + "scores"].tolist()
    ranked_merges = [
        (-scores[token_id], -split_index, text[:split_index], text[split_index:])
        for token_id in np.flatnonzero(token_types == _NORMAL).tolist()
        for text in (tokens[token_id][:256],)
        for split_index in range(1, len(text))
        if text[:split_index] in vocabulary
        and text[split_index:] in vocabulary
        and text in vocabulary
    ]
    return [(left, right) for _, _, left, right in sorted(ranked_merges)]


def _get_chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    prefix, default = "tokenizer.chat_template.", metadata.get("tokenizer.chat_template")
    named_templates = {
        key.removeprefix(prefix): str(template)
        for key, template in metadata.items()
        if key.startswith(prefix)
    }
    if named_templates:
        return named_templates | ({"default": str(default)} if default else {})
    return str(default) if default else None
