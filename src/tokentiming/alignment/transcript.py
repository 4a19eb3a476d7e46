"""Incrementally encodes a growing text with the draft's tokenizer."""

import copy
import re
from collections.abc import Sequence

from tokentiming.alignment.vocabulary import Vocabulary

_UNSTABLE_BYTES = 16  # the minimum length of the suffix that may still be retokenized
_CONTEXT_BYTES = 24
_WORD_START = re.compile(rb" \S")
_LAST_WORD_START = re.compile(rb".*\S(?= \S)", re.DOTALL)
_INCOMPLETE_SUFFIX = re.compile(
    rb"(?: | ?[\xc2-\xf4]| ?[\xe0-\xf4][\x80-\xbf]| ?[\xf0-\xf4][\x80-\xbf]{2})\Z"
)


class Transcript:
    """Retokenizes only the text's tail, so the cost of `append` does not grow with the text."""

    def __init__(self, vocabulary: Vocabulary, initial_ids: Sequence[int], context: bytes) -> None:
        self.ids = list(initial_ids)
        self.committed_length = len(self.ids)  # later ids encode the tail, and may change
        self._vocabulary = vocabulary
        self._context = context
        self._tail = b""

    def copy(self) -> "Transcript":
        clone = copy.copy(self)
        clone.ids = list(self.ids)
        return clone

    @property
    def unencoded_suffix(self) -> bytes:
        """A trailing space or partial character with no token; it must begin the next token."""
        suffix_match = _INCOMPLETE_SUFFIX.search(self._tail[-4:])
        is_encoded = not suffix_match or self._vocabulary.decode_bytes(self.ids[-1:]).endswith(
            suffix_match[0][-1:]
        )
        return suffix_match[0] if suffix_match and not is_encoded else b""

    def get_suffix_bytes(self, max_token_count: int) -> list[bytes]:
        """Return the bytes of the last 1, 2, ... tokens, back to the start of the last word."""
        suffixes: list[bytes] = []
        available_count = len(self.ids) - max(self.committed_length, 1)
        for token_count in range(1, min(max_token_count, available_count) + 1):
            if not suffixes or not _WORD_START.match(suffixes[-1]):
                suffixes.append(self._vocabulary.decode_bytes(self.ids[-token_count:]))
        return suffixes

    def append(self, text: bytes) -> None:
        self._tail += text
        if len(self._tail) > 3 * _UNSTABLE_BYTES and (split_offset := self._find_commit_offset()):
            head, self._tail = self._tail[:split_offset], self._tail[split_offset:]
            self.ids[self.committed_length :] = self._encode_text(head)
            self.committed_length = len(self.ids)
            self._context = (self._context + head)[-_CONTEXT_BYTES:]
        self.ids[self.committed_length :] = self._encode_text(self._tail)

    def _encode_text(self, text: bytes) -> list[int]:
        return self._vocabulary.encode(text, self._context).ids

    def _find_commit_offset(self) -> int:
        """Return a word boundary near the tail's end, or a token boundary if it has no spaces."""
        tail = self._tail
        word = _LAST_WORD_START.match(tail, 0, len(tail) - _UNSTABLE_BYTES)
        if word and len(tail) - word.end() < 8 * _UNSTABLE_BYTES:
            return word.end()
        if len(tail) < 8 * _UNSTABLE_BYTES:
            return 0
        suffix_bytes = self._vocabulary.decode_bytes(self._encode_text(tail)[-8:])
        split_offset = max(0, len(tail) - max(len(suffix_bytes), _UNSTABLE_BYTES))
        # back to the start of a character
        while split_offset and 0x80 <= tail[split_offset] < 0xC0:
            split_offset -= 1
        return split_offset
