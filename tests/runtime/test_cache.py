from hypothesis import given
from hypothesis import strategies as st

from tokentiming.runtime.cache import Cache, count_common_prefix

short_lists = st.lists(st.integers(0, 1), max_size=40)


@given(short_lists, short_lists, short_lists)
def test_common_prefix_length_ends_at_first_difference(prefix, first, second):
    a, b = prefix + first, prefix + second
    length = count_common_prefix(a, b)
    assert a[:length] == b[:length]
    assert [*a, "end of a"][length] != [*b, "end of b"][length]


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=5), min_size=1, max_size=4))
def test_each_token_attends_to_exactly_its_ancestors(passes):
    cache, paths = Cache(), {-1: []}
    for choices in passes:
        slots = range(len(cache), len(cache) + len(choices))
        parents = [max(s - 1 - c % 4, 0) if s else -1 for s, c in zip(slots, choices, strict=True)]
        layout = cache.extend(slots, parents)
        for row, (slot, parent) in enumerate(zip(slots, parents, strict=True)):
            paths[slot] = [*paths[parent], slot]
            visible_slots = [
                *range(layout.shared_length),
                *(layout.attention_mask[row].nonzero()[0] + layout.shared_length),
            ]
            assert visible_slots == paths[slot]
            assert layout.new_positions[row] == len(paths[slot]) - 1
    longest = max(paths.values(), key=len)
    cache.rollback_to_prefix([*longest, 999])
    assert cache.tokens == longest
