from hypothesis import given
from hypothesis import strategies as st

from tokentiming.drafting.ngram_index import NgramIndex, NgramLookup

TOKEN_LISTS = st.lists(st.sampled_from([0, 1, 250_000]), max_size=60)


@given(TOKEN_LISTS, TOKEN_LISTS, TOKEN_LISTS)
def test_lookup_returns_latest_matches_of_each_length_for_any_prompt_boundary(
    prompt, output, suffix
):
    ids = list(prompt)
    lookup = NgramLookup(ids, NgramIndex(prompt))
    ids += output
    lookup.index_new_tokens()

    def get_match_length(position):
        max_length = min(position, len(suffix))
        return max(
            n
            for n in range(max_length + 1)
            if ids[position - n : position] == suffix[len(suffix) - n :]
        )

    positions = {
        position
        for min_length in (1, 2, 4, 8)
        for position in [
            position for position in range(len(ids)) if get_match_length(position) >= min_length
        ][-6:]
    }
    assert sorted(lookup.find_matches(suffix)) == sorted(
        (get_match_length(p), p, ids[p]) for p in positions
    )
    assert [token in lookup for token in (0, 1)] == [token in ids[:-1] for token in (0, 1)]
