from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from tokentiming import align, transfer

token_sequences = st.lists(st.text("abc", max_size=3), min_size=1, max_size=5)
STEPS = (1, 1), (1, 0), (0, 1)


def enumerate_paths(i, j, width):
    if (i, j) == (0, 0):
        yield [(0, 0)]
    elif min(i, j) >= 0 and abs(i - j) <= width:
        for di, dj in STEPS:
            yield from ([*path, (i, j)] for path in enumerate_paths(i - di, j - dj, width))


@given(token_sequences, token_sequences, st.none() | st.integers(0, 3))
def test_align_finds_minimum_cost_path_in_band(draft, proxy, band):
    def compute_path_cost(path):
        return sum(Levenshtein.distance(draft[i], proxy[j]) for i, j in path)

    width = 99 if band is None else max(band, abs(len(draft) - len(proxy)))
    paths = list(enumerate_paths(len(draft) - 1, len(proxy) - 1, width))
    actual_path = align(draft, proxy, band)
    assert actual_path in paths
    assert compute_path_cost(actual_path) == min(map(compute_path_cost, paths))


@given(token_sequences, token_sequences)
def test_transfer_assigns_monotonic_value_to_each_proxy_token(draft, proxy):
    source_indices = transfer(align(draft, proxy), range(len(draft)))
    assert len(source_indices) == len(proxy)
    assert all(a <= b for a, b in pairwise(source_indices))
    assert source_indices[-1] == len(draft) - 1


def test_ties_prefer_the_diagonal():
    assert align(["a", "a", "b"], ["a", "a", "c"]) == [(0, 0), (1, 1), (2, 2)]


def test_the_band_limits_the_path():
    draft, proxy = list("aaaab"), list("abbbb")
    assert max(i - j for i, j in align(draft, proxy, None)) == 3
    assert max(i - j for i, j in align(draft, proxy, 1)) == 1


def test_transfer_uses_last_value_for_many_to_one_and_copies_for_one_to_many():
    assert transfer(align([b"Scal", b"ing"], [b"Scaling"]), [0.5, 0.9]) == [0.9]
    assert transfer(align([b" 1945"], [b" ", b"1", b"9", b"4", b"5"]), [0.7]) == [0.7] * 5


def test_empty_sequence_has_empty_path():
    assert align([], ["a"]) == align(["a"], []) == []


def test_negative_band_is_rejected():
    with pytest.raises(ValueError, match="band is -1"):
        align(["a"], ["a"], -1)
