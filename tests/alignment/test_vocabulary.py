import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import texts
from tests.support.tokenizers import (
    DRAFT_FAMILIES,
    TARGET_FAMILIES,
    get_cached_vocabulary,
    load_real_tokenizer,
)
from tokentiming.alignment.transcript import Transcript

pytestmark = pytest.mark.slow

unicode_text = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="▁"), max_size=30
)


@pytest.mark.parametrize("family", TARGET_FAMILIES)
@given(text=unicode_text)
def test_token_bytes_match_tokenizer_decode(family, text):
    tokenizer = load_real_tokenizer(family)
    prefix_ids, ids = tokenizer.encode("So"), tokenizer.encode(text, add_special_tokens=False)
    expected = tokenizer.decode(prefix_ids + ids, skip_special_tokens=True)
    assert (
        "So" + get_cached_vocabulary(tokenizer).decode_bytes(ids).decode(errors="replace")
        == expected
    )


@pytest.mark.parametrize("family", ["gpt2", "sentencepiece", "tekken", "llama3", "qwen"])
@settings(max_examples=200)
@given(text=unicode_text, cuts=st.lists(st.integers(0, 60), min_size=2, max_size=2))
def test_encode_round_trips_bytes_after_context(family, text, cuts):
    """Both offsets in `cuts` may be inside a word or a UTF-8 sequence."""
    family_vocabulary = get_cached_vocabulary(load_real_tokenizer(family))
    data = text.encode()
    start, end = sorted(cuts)
    assert (
        family_vocabulary.decode_bytes(
            family_vocabulary.encode(data[start:end], b"So" + data[:start]).ids
        )
        == data[start:end]
    )


def test_text_that_merges_with_context_is_not_canonical():
    gpt2 = get_cached_vocabulary(load_real_tokenizer("gpt2"))
    assert gpt2.encode(b" re", b"over the").is_canonical
    assert not gpt2.encode(b"re", b"over the").is_canonical


def test_control_token_text_is_encoded_as_plain_text():
    gpt2 = get_cached_vocabulary(load_real_tokenizer("gpt2"))
    assert gpt2.end_id not in gpt2.encode(b"a <|endoftext|>").ids
    assert gpt2.end_id in load_real_tokenizer("gpt2").encode(
        "a <|endoftext|>"
    )  # the tokenizer is unmodified


def test_regular_token_is_preferred_over_byte_fallback_token():
    tokenizer = load_real_tokenizer("sentencepiece")
    assert (
        tokenizer.convert_ids_to_tokens(get_cached_vocabulary(tokenizer).ids_by_bytes[b"a"]) == "a"
    )


def test_extensions_are_longer_tokens_with_the_prefix():
    gpt2 = get_cached_vocabulary(load_real_tokenizer("gpt2"))
    expected_ids = [
        i for i, p in enumerate(gpt2.token_bytes) if p.startswith(b" the") and p != b" the"
    ]
    assert sorted(gpt2.find_tokens_extending(b" the")) == expected_ids


@pytest.mark.parametrize("family", DRAFT_FAMILIES)
@pytest.mark.parametrize("text", [texts.ENGLISH, texts.CODE, texts.JAPANESE * 2])
def test_incremental_transcript_equals_one_shot_encoding(family, text):
    tokenizer, data = load_real_tokenizer(family), text.encode()
    transcript = Transcript(get_cached_vocabulary(tokenizer), [], b"")
    for start in range(0, len(data), 5):
        transcript.append(data[start : start + 5])
    assert transcript.ids == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("unit", ["word ", "漢字", " ", "7"])
def test_transcript_reencodes_only_a_bounded_suffix(unit, monkeypatch):
    gpt2, encoded_lengths = get_cached_vocabulary(load_real_tokenizer("gpt2")), []
    encode = gpt2.encode
    monkeypatch.setattr(
        gpt2, "encode", lambda t, c: encoded_lengths.append(len(t + c)) or encode(t, c)
    )
    transcript = Transcript(gpt2, [], b"")
    for _ in range(1000):
        transcript.append(unit.encode())
    assert gpt2.decode_bytes(transcript.ids) == unit.encode() * 1000
    assert max(encoded_lengths) < 200
