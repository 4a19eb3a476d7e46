"""Finds what followed earlier occurrences of a text's last tokens."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_MATCH_LENGTH = 64  # matches are measured up to this many tokens
_KEY_LENGTHS = (1, 2, 4, 8)
_MAX_OCCURRENCES = 6  # checked for each key, so that the cost does not grow with the text
# An index entry has the n-gram's hash in its upper 40 bits, and a position in the lower 24.
_MAX_POSITIONS = 1 << 24
_KEY_MASK = (1 << 64) - _MAX_POSITIONS
_HASH_FACTORS = [
    pow(0x9E3779B97F4A7C15, distance + 1, 1 << 40) * _MAX_POSITIONS for distance in range(8)
]


class NgramMatch(NamedTuple):
    """Sorts by `length` and then `position`, so the longest and most recent match is last."""

    length: int
    position: int  # the index of the token after the match
    token: int


class NgramIndex:
    """The end positions of a fixed text's n-grams. NumPy indexes a long text in milliseconds."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self.length, self.tokens = len(token_ids), frozenset(token_ids[:-1])
        tokens = np.array(token_ids[:_MAX_POSITIONS], np.uint64) + 1
        entries, by_length = np.arange(len(tokens), dtype=np.uint64), []
        for length, factor in enumerate(_HASH_FACTORS, 1):
            entries[length:] += tokens[:-length] * np.uint64(factor)
            if length in _KEY_LENGTHS:
                by_length.append(entries[length:].copy())
        # a memoryview, for fast scalar access
        self._entries = np.sort(np.concatenate(by_length)).data

    def find_recent_positions(self, key: int) -> list[int]:
        """Return the last _MAX_OCCURRENCES positions that follow the n-gram with `key`."""
        end = bisect_left(self._entries, key + _MAX_POSITIONS)
        entries = self._entries[max(end - _MAX_OCCURRENCES, 0) : end].tolist()
        return [entry - key for entry in entries if entry >= key]


class NgramLookup:
    """Finds matches in the growing list `token_ids`, whose prefix is in `prefix_index`."""

    def __init__(self, token_ids: list[int], prefix_index: NgramIndex) -> None:
        self._ids = token_ids
        self._prefix_index = prefix_index
        self._indexed_length = max(prefix_index.length, 1)
        # Maps a key to its positions after the indexed prefix.
        self._appended_positions: dict[int, list[int]] = defaultdict(list)
        self._appended_tokens: set[int] = set()
        self.index_new_tokens()

    def __contains__(self, token: int) -> bool:
        return token in self._prefix_index.tokens or token in self._appended_tokens

    def index_new_tokens(self) -> None:
        ids = self._ids
        for position in range(self._indexed_length, len(ids)):
            self._appended_tokens.add(ids[position - 1])
            preceding_ids = ids[max(position - len(_HASH_FACTORS), 0) : position]
            for _, key in _hash_suffix_ngrams(preceding_ids):
                self._appended_positions[key].append(position)
            self._indexed_length = position + 1

    def find_matches(self, suffix: Sequence[int]) -> Iterator[NgramMatch]:
        ids, key_lengths = self._ids, dict[int, int]()
        for key_length, key in _hash_suffix_ngrams(suffix):
            positions = self._appended_positions.get(key, [])[-_MAX_OCCURRENCES:]
            if len(positions) < _MAX_OCCURRENCES:
                positions = (self._prefix_index.find_recent_positions(key) + positions)[
                    -_MAX_OCCURRENCES:
                ]
            if not positions:  # longer n-grams contain this one, so they cannot match
                break
            key_lengths |= dict.fromkeys(positions, key_length)
        for position, key_length in key_lengths.items():
            limit = min(position, len(suffix), MAX_MATCH_LENGTH)
            length = min(key_length, limit)
            while length < limit and ids[position - length - 1] == suffix[-length - 1]:
                length += 1
            yield NgramMatch(length, position, ids[position])


def _hash_suffix_ngrams(suffix: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield (length, key) for the n-grams that end `suffix`, shortest first."""
    hash_value = 0
    for length, (token, factor) in enumerate(zip(reversed(suffix), _HASH_FACTORS, strict=False), 1):
        hash_value += (token + 1) * factor
        if length in _KEY_LENGTHS:
            yield length, hash_value & _KEY_MASK
