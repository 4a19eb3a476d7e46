"""A byte-level interface to a tokenizer."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tokentiming.alignment.token_bytes import FALLBACK_BYTE, read_token_bytes
from tokentiming.errors import InputError

_CONTEXT_TOKENS = 6
_SPACED_WORD = re.compile(rb" [A-Za-z]+")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Encoding(NamedTuple):
    ids: list[int]
    is_canonical: bool  # False if the tokenizer would merge the text's start with its context


class Vocabulary:
    """Decodes tokens to bytes, and encodes bytes as the continuation of a text."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` has transformers' interface, and is not modified."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise InputError(
                f"{type(tokenizer).__name__} has no tokenizer.json definition to read token bytes "
                "from; convert it with the tokenizers library."
            )
        self._tokenizer = _clone_tokenizer(backend)
        self._tokenizer.encode_special_tokens = True  # encode control token names as plain text
        self.token_bytes = read_token_bytes(self._tokenizer)
        self.end_id: int | None = tokenizer.eos_token_id
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: id_ for id_, token in added_tokens.items()}
        self.control_names = {
            id_: token.content for id_, token in added_tokens.items() if token.special
        }
        self.control_ids = {name: token for token, name in self.control_names.items()}
        probe_encoding = self._tokenizer.encode("a")
        leading_special_count = [*probe_encoding.special_tokens_mask, 0].index(0)
        self.start_ids: list[int] = probe_encoding.ids[:leading_special_count]

    def __len__(self) -> int:
        return len(self.token_bytes)

    def get_token_bytes(self, token: int) -> bytes:
        """Return the bytes of `token`, or b"" for a padding id beyond the vocabulary."""
        return self.token_bytes[token] if token < len(self.token_bytes) else b""

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.get_token_bytes, ids))

    def decode_with_control_names(self, ids: Iterable[int]) -> bytes:
        """Like `decode_bytes`, but a control token yields its name."""
        return b"".join(
            self.get_token_bytes(i) or self.control_names.get(i, "").encode() for i in ids
        )

    def get_left_context(self, ids: Sequence[int]) -> bytes:
        """Return the last bytes of `ids`, as the `context` for encoding the text after them."""
        byte_strings = [self.get_token_bytes(token) for token in ids[-_CONTEXT_TOKENS:]]
        while b"" in byte_strings:
            del byte_strings[: byte_strings.index(b"") + 1]
        return b"".join(byte_strings) or b"\n"  # a control token acts as a line start

    def encode(self, text: bytes, context: bytes = b"") -> Encoding:
        """Encode `text` as the continuation of `context`, which is never retokenized.

        Either end of `text` may be inside a UTF-8 character.
        """
        context = context.lstrip(_CONTINUATION_BYTES)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        full_text, incomplete_bytes = decoder.decode(context + text), decoder.getstate()[0]
        if len(incomplete_bytes) >= len(text):
            return Encoding(self.encode_longest_match(text), True)
        ids, is_canonical = self._tokenize_text(full_text), True
        # Trailing whitespace is split differently at the end of a text, and this text will
        # continue.
        if full_text[-2:].isspace():
            *leading_ids, last_id = self._tokenize_text(full_text + "x") or [0]
            ids = leading_ids if self.token_bytes[last_id] == b"x" else ids
        if context:
            ids, is_canonical = self._strip_context_ids(
                context, text[: len(text) - len(incomplete_bytes)], ids
            )
        # a space merges with the next character
        if incomplete_bytes and self.decode_bytes(ids[-1:]) == b" ":
            ids, incomplete_bytes = ids[:-1], b" " + incomplete_bytes
        return Encoding(ids + self.encode_longest_match(incomplete_bytes), is_canonical)

    def encode_longest_match(self, text: bytes) -> list[int]:
        """Greedily encode bytes that may be invalid UTF-8, up to the first byte with no token."""
        ids, start = [], 0
        while byte_string := self._find_longest_token(text, start):
            ids.append(self.ids_by_bytes[byte_string])
            start += len(byte_string)
        return ids

    def find_tokens_extending(self, prefix: bytes) -> list[int]:
        """Return the ids of the tokens that start with `prefix` and are longer."""
        byte_strings, ids = self._sorted_tokens
        start = bisect_right(byte_strings, prefix)
        end = bisect_left(byte_strings, prefix + b"\xff\xff")
        return ids[start:end]

    def find_prefix_tokens(self, text: bytes) -> list[int]:
        """Return the ids of the tokens that `text` starts with, shortest first."""
        prefixes = (text[:end] for end in range(1, len(text) + 1))
        return [self.ids_by_bytes[prefix] for prefix in prefixes if prefix in self.ids_by_bytes]

    @cached_property
    def token_lengths(self) -> list[int]:
        return [len(byte_string) for byte_string in self.token_bytes]

    @cached_property
    def has_prefix_space(self) -> bool:
        """Whether encoding prepends a space that decoding strips, as in SentencePiece."""
        word_ids = (
            token
            for token, byte_string in enumerate(self.token_bytes)
            if _SPACED_WORD.fullmatch(byte_string)
        )
        return any(
            not self._tokenizer.decode([token]).startswith(" ") for token in islice(word_ids, 1)
        )

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """Maps bytes to a token id. A regular token takes precedence over a byte fallback."""
        ids: dict[bytes, int] = {}
        for token, byte_string in enumerate(self.token_bytes):
            existing_id = ids.setdefault(byte_string, token)
            if (
                byte_string
                and existing_id != token
                and FALLBACK_BYTE.match(self._tokenizer.id_to_token(existing_id) or "")
            ):
                ids[byte_string] = token
        ids.pop(b"", None)
        return ids

    @cached_property
    def _sorted_tokens(self) -> tuple[list[bytes], list[int]]:
        ids = sorted(range(len(self)), key=self.token_bytes.__getitem__)
        return [self.token_bytes[token] for token in ids], ids

    @cached_property
    def _max_token_length(self) -> int:
        return max(self.token_lengths)

    def _find_longest_token(self, text: bytes, start: int) -> bytes:
        ends = range(min(len(text), start + self._max_token_length), start, -1)
        return next((text[start:end] for end in ends if text[start:end] in self.ids_by_bytes), b"")

    def _tokenize_text(self, text: str) -> list[int]:
        """A long `text` uses the batch API, which has more overhead but releases the GIL."""
        if len(text) < 1000:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _strip_context_ids(self, context: bytes, text: bytes, ids: list[int]) -> Encoding:
        """Return the suffix of `ids`, the encoding of `context + text`, that encodes `text`."""
        first_index, byte_count = len(ids), 0
        while first_index and byte_count < len(text):
            first_index -= 1
            byte_count += len(self.token_bytes[ids[first_index]])
        if self.decode_bytes(ids[first_index:]).endswith(text):
            if byte_count == len(text):
                return Encoding(ids[first_index:], True)
            straddling_bytes = self.token_bytes[ids[first_index]][byte_count - len(text) :]
            return Encoding(
                self.encode_longest_match(straddling_bytes) + ids[first_index + 1 :], False
            )
        # The tokenizer changed the text, such as by lowercasing it or dropping an unknown
        # character.
        context_ids = self._tokenize_text(context.decode(errors="ignore"))
        mismatch_index = next(
            (i for i, (a, b) in enumerate(zip(context_ids, ids, strict=False)) if a != b), None
        )
        return Encoding(
            ids[len(context_ids) if mismatch_index is None else mismatch_index :],
            mismatch_index is None,
        )


def _clone_tokenizer(original: Any) -> Any:
    """Return a tokenizer with independent settings. It shares the model, which is slow to copy."""
    clone, added_tokens = Tokenizer(original.model), original.get_added_tokens_decoder()
    for component in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(clone, component, getattr(original, component))
    clone.add_tokens([added_tokens[token] for token in sorted(added_tokens)])
    return clone
