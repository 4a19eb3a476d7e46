"""Stop conditions, limits and streaming when one step yields many tokens."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import scripted
from tests.support.scripted import create_reciting_backend, get_outcome
from tests.support.texts import ENGLISH
from tests.support.tokenizers import END_TOKEN_ID, train_tokenizer
from tokentiming.decoding.detokenizer import Detokenizer

TOKENIZER = train_tokenizer(400)
DRAFT_TOKENIZER = train_tokenizer(320)
BYTE_TOKENIZER = train_tokenizer(257)
# Each token id is the token's bytes.
BYTE_VOCABULARY = SimpleNamespace(get_token_bytes=bytes, control_ids={}, control_names={})
DEEP_TREE_METHOD = "tree,nodes=16,depth=12"
TEXT_IDS = TOKENIZER.encode(ENGLISH)
PROMPT, COMPLETION = TEXT_IDS[:2], TOKENIZER.decode(TEXT_IDS[2:])


def generate_with_all_methods(engine, prompt, **options):
    """Assert that speculation, streamed or not, matches the baseline; return the baseline."""
    baseline = engine.generate(prompt, method="none", logprobs=1, **options)
    for method in (DEEP_TREE_METHOD, "slem,depth=12"):
        chunks = list(engine.stream(prompt, method=method, logprobs=1, **options))
        unstreamed = engine.generate(prompt, method=method, logprobs=1, **options)
        assert get_outcome(unstreamed) == get_outcome(chunks[-1].result) == get_outcome(baseline)
        assert "".join(chunk.text for chunk in chunks) == baseline.text
        assert [chunk.token_id for chunk in chunks] == baseline.token_ids
        assert [chunk.logprobs for chunk in chunks] == baseline.logprobs
        assert unstreamed.stats.accepted_tokens >= min(len(baseline.token_ids) - 3, 1)
    return baseline


@pytest.fixture
def engine():
    return scripted.create_engine(
        create_reciting_backend(TOKENIZER, ENGLISH),
        create_reciting_backend(DRAFT_TOKENIZER, ENGLISH),
    )


@pytest.mark.parametrize("offset", range(10))
def test_end_token_stops_generation_at_each_offset(offset):
    ids = TEXT_IDS[: 2 + offset]
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, ids), create_reciting_backend(DRAFT_TOKENIZER, ENGLISH)
    )
    result = generate_with_all_methods(engine, PROMPT)
    assert (result.token_ids, result.finish_reason) == ([*ids[2:], END_TOKEN_ID], "stop")


def test_each_of_several_end_tokens_stops_generation():
    for end_token_ids in ([TEXT_IDS[9], END_TOKEN_ID], [END_TOKEN_ID, TEXT_IDS[9]]):
        config = {"eos_token_id": end_token_ids}
        engine = scripted.create_engine(
            create_reciting_backend(TOKENIZER, ENGLISH),
            create_reciting_backend(DRAFT_TOKENIZER, ENGLISH),
            config,
        )
        assert (
            generate_with_all_methods(engine, PROMPT).token_ids
            == TEXT_IDS[2 : TEXT_IDS.index(TEXT_IDS[9], 2) + 1]
        )


@pytest.mark.parametrize("limit", range(1, 11))
def test_max_tokens_truncates_output(engine, limit):
    result = generate_with_all_methods(engine, PROMPT, max_tokens=limit)
    assert (result.token_ids, result.finish_reason) == (TEXT_IDS[2 : 2 + limit], "length")


@pytest.mark.parametrize(
    "stops", [["ee"], ["r climbed 2"], ["steps", "214"], ["214", "steps"], [" "]]
)
def test_earliest_stop_string_applies_within_and_across_tokens(engine, stops):
    result = generate_with_all_methods(engine, PROMPT, stop=stops)
    assert (result.text, result.finish_reason) == (
        COMPLETION[: min(map(COMPLETION.index, stops))],
        "stop",
    )


def test_stop_string_and_max_tokens_in_same_step_set_finish_reason(engine):
    required_count = len(engine.generate(PROMPT, stop="climbed").token_ids)
    assert (
        generate_with_all_methods(
            engine, PROMPT, stop="climbed", max_tokens=required_count
        ).finish_reason
        == "stop"
    )
    truncated = generate_with_all_methods(
        engine, PROMPT, stop="climbed", max_tokens=required_count - 1
    )
    assert (truncated.finish_reason, truncated.text) == (
        "length",
        TOKENIZER.decode(truncated.token_ids),
    )


def test_characters_split_across_tokens_are_decoded():
    text = "Aé漢👨‍👩‍👧 жz"
    engine = scripted.create_engine(
        create_reciting_backend(BYTE_TOKENIZER, text),
        create_reciting_backend(DRAFT_TOKENIZER, text),
    )
    assert generate_with_all_methods(engine, "A").text == text[1:]
    assert [chunk.text for chunk in engine.stream("A") if chunk.text] == list(text[1:])
    # A truncated character becomes U+FFFD, as in `tokenizer.decode`.
    assert generate_with_all_methods(engine, "A", max_tokens=4).text == "é\ufffd"


def test_literal_replacement_characters_are_emitted_immediately():
    detokenizer = Detokenizer(BYTE_VOCABULARY, ["x!"])
    pieces = [detokenizer.decode_token(bytes([byte])) for byte in "\ufffd".encode() * 200]
    assert pieces == ["", "", "\ufffd"] * 200


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_detokenizer_emits_exactly_the_text_before_first_stop(pieces, stops):
    detokenizer, emitted, text = Detokenizer(BYTE_VOCABULARY, stops), "", ""
    for index, piece in enumerate(pieces, 1):
        text += piece
        emitted += detokenizer.decode_token(piece.encode(), is_last=index == len(pieces))
        assert detokenizer.has_stopped == any(stop in text for stop in stops)
        if detokenizer.has_stopped:
            break
    assert emitted == text[: min((text.find(s) for s in stops if s in text), default=len(text))]


LONG_TEXT = ENGLISH + " " + ENGLISH[::-1]


@pytest.mark.parametrize("draft_tokens", [31, 32, 33, 200])
def test_draft_with_short_context_continues_drafting(draft_tokens):
    draft = create_reciting_backend(DRAFT_TOKENIZER, LONG_TEXT, max_context=32)
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, LONG_TEXT, max_context=256), draft
    )
    prompt = DRAFT_TOKENIZER.decode(DRAFT_TOKENIZER.encode(LONG_TEXT)[:draft_tokens])
    baseline = engine.generate(prompt, max_tokens=60, method="none")
    result = engine.generate(
        prompt, max_tokens=60, method="tree,nodes=8,depth=4,lookup=off,recycle=off"
    )
    assert get_outcome(result) == get_outcome(baseline)
    assert result.stats.tokens_per_pass > 2


def test_draft_window_is_prefilled_again_only_rarely():
    draft = create_reciting_backend(DRAFT_TOKENIZER, LONG_TEXT, max_context=192)
    engine = scripted.create_engine(create_reciting_backend(TOKENIZER, LONG_TEXT), draft)
    engine.generate(PROMPT, method="slem")
    assert (
        1
        <= sum(token_count > 32 for token_count in draft.passes)
        <= len(DRAFT_TOKENIZER.encode(LONG_TEXT)) / 50
    )


def test_generation_stops_at_target_context_limit():
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, LONG_TEXT, max_context=256),
        create_reciting_backend(DRAFT_TOKENIZER, LONG_TEXT),
    )
    result = generate_with_all_methods(engine, PROMPT, max_tokens=9999)
    assert (len(result.token_ids), result.finish_reason) == (254, "length")
    assert len(engine.generate([5] * 255).token_ids) == 1
    with pytest.raises(ValueError, match=r"300 tokens.*256"):
        engine.generate([5] * 300)
