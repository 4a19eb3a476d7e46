"""Reads each token's bytes from the tokenizer's definition.

Decoding tokens one at a time would lose leading spaces and partial UTF-8 characters.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

# Byte-level BPE writes printable bytes as themselves, and the others as characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF_CHARACTER = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}

FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# WordPiece discards spaces. Closing punctuation and CJK usually have no space before them.
_NO_LEADING_SPACE = re.compile(r"[.,!?;:%)\]}'\-/\u3000-\u9fff\uff00-\uffef]")


def read_token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes of each token id. Control tokens and unused ids have empty bytes."""
    decode_name = _create_name_decoder(tokenizer)
    ids_by_name: dict[str, int] = tokenizer.get_vocab(with_added_tokens=True)
    token_bytes = [b""] * (max(ids_by_name.values()) + 1)
    for name, token in ids_by_name.items():
        token_bytes[token] = decode_name(name)
    for token, added_token in tokenizer.get_added_tokens_decoder().items():
        if added_token.special:
            token_bytes[token] = b""
    return token_bytes


def _create_name_decoder(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    definition = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else None
    steps = _flatten_decoder(definition) if definition else []
    if any(step["type"] == "ByteLevel" for step in steps):
        return _decode_byte_level
    has_byte_fallback = any(step["type"] == "ByteFallback" for step in steps)

    def decode_name(name: str) -> bytes:
        if has_byte_fallback and (byte := FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        for step in steps:
            name = _apply_decoder_step(step, name)
        # Without a decoder, the tokenizer joins tokens with spaces.
        return name.encode() if steps else b" " + name.encode()

    return decode_name


def _flatten_decoder(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] == "Sequence":
        return [inner for part in step["decoders"] for inner in _flatten_decoder(part)]
    return [step]


def _decode_byte_level(name: str) -> bytes:
    if " " not in name:
        try:
            return name.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        except UnicodeEncodeError:
            pass
    return name.encode()  # an added token, outside the byte alphabet


def _apply_decoder_step(step: dict[str, Any], name: str) -> str:
    """Apply one decoder `step` to `name`, as for a token in the middle of a text."""
    match step:
        case {"type": "Metaspace", "replacement": space_symbol}:
            return name.replace(space_symbol, " ")
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return name.replace(old, new)
        case {"type": "BPEDecoder", "suffix": suffix}:
            return name.replace(suffix, " ")
        case {"type": "WordPiece", "prefix": prefix} if name.startswith(prefix):
            return name.removeprefix(prefix)
        case {"type": "WordPiece"} if not _NO_LEADING_SPACE.match(name):
            return " " + name
    return name
