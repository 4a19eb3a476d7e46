"""A drafting bug affects only speed, so these tests measure tokens per pass."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.support import scripted, texts
from tests.support.scripted import ScriptedBackend, create_reciting_backend, get_outcome
from tests.support.tokenizers import (
    DRAFT_FAMILIES,
    TARGET_FAMILIES,
    get_cached_vocabulary,
    load_real_tokenizer,
    train_tokenizer,
)
from tokentiming import Tree, align

pytestmark = pytest.mark.slow

DEPTH = 8
DRAFT_ONLY = Tree(nodes=64, depth=DEPTH, lookup=False, recycle=False)
SAMPLES = {"english": texts.ENGLISH, "code": texts.CODE, "japanese": texts.JAPANESE}
# Texts that the lossy tokenizers can represent: no capitals, line breaks or unknown characters.
LOSSY_SAMPLES = {
    "xlm-roberta": {"english": texts.ENGLISH, "japanese": texts.JAPANESE},
    "bert": {"english": texts.ENGLISH.lower()},
}


def get_token_end_offsets(tokenizer, text):
    token_vocabulary = get_cached_vocabulary(tokenizer)
    ids = tokenizer.encode(text, add_special_tokens=False)
    ends = list(accumulate(len(token_vocabulary.get_token_bytes(token)) for token in ids))
    # Subtract any prefix space that the tokenizer added.
    return [end - ends[-1] + len(text.encode()) for end in ends]


def measure_attained_fraction(target, draft, text):
    """A step can at best yield the text of DEPTH correct draft tokens, plus one token."""
    ids = target.encode(text, add_special_tokens=False)
    engine = scripted.create_engine(
        create_reciting_backend(target, text), create_reciting_backend(draft, text)
    )
    chunks = list(engine.stream(ids[:3], max_tokens=len(ids) - 3, method=DRAFT_ONLY))
    assert chunks[-1].result.token_ids == ids[3:]
    target_ends = get_token_end_offsets(target, text)
    draft_ends = get_token_end_offsets(draft, text)
    attainable = 0
    for generated_length, chunk in enumerate(chunks[:-1], 4):
        # A step starts at this token.
        if chunk.source == "target":
            first = bisect_right(draft_ends, target_ends[generated_length - 1])
            covered_offset = draft_ends[min(first + DEPTH, len(draft_ends)) - 1]
            attainable += (
                min(bisect_right(target_ends, covered_offset) + 1, len(ids)) - generated_length
            )
    return (len(chunks) - 1) / attainable


@pytest.mark.parametrize("draft", DRAFT_FAMILIES)
@pytest.mark.parametrize("target", TARGET_FAMILIES)
def test_perfect_draft_yields_90_percent_of_attainable_tokens(target, draft):
    samples = LOSSY_SAMPLES.get(
        draft, SAMPLES | {"awkward": texts.EDGE_CASES.partition("<")[0].strip()}
    )
    fractions = {
        name: measure_attained_fraction(
            load_real_tokenizer(target), load_real_tokenizer(draft), text
        )
        for name, text in samples.items()
    }
    assert {name: fraction for name, fraction in fractions.items() if fraction < 0.9} == {}


@pytest.mark.parametrize("draft", DRAFT_FAMILIES)
@pytest.mark.parametrize("target", TARGET_FAMILIES)
@settings(max_examples=5)
@example(text=texts.EDGE_CASES)
@given(text=st.lists(st.text(min_size=1, max_size=8), min_size=2, max_size=4).map(" ".join))
def test_output_equals_non_speculative_decoding_for_any_text(target, draft, text):
    engine = scripted.create_engine(
        create_reciting_backend(load_real_tokenizer(target), "So " + text),
        create_reciting_backend(load_real_tokenizer(draft), "So " + text),
    )
    baseline = engine.generate("So", max_tokens=60, method="none")
    result = engine.generate("So", max_tokens=60, method="tree,nodes=8,depth=4")
    assert get_outcome(result) == get_outcome(baseline)
    assert result.stats.note is None


def test_draft_heals_partial_last_token():
    target = load_real_tokenizer("smollm2")
    draft = load_real_tokenizer("gpt2")
    text = "The war ended in 1945 at last"
    engine = scripted.create_engine(
        create_reciting_backend(target, text), create_reciting_backend(draft, text)
    )
    chunks = list(engine.stream("The war ended in 1", method=DRAFT_ONLY))
    assert [(c.text, c.source) for c in chunks[:3]] == [
        ("9", "target"),
        ("4", "draft"),
        ("5", "draft"),
    ]


@pytest.mark.parametrize("word_tokens", [[" un", "done"], [" un", "d", "one"], [" un", "do", "ne"]])
def test_draft_heals_with_a_token_that_ends_inside_the_text(word_tokens):
    """The draft's tokenizer encodes " undo" as one token, which the draft model never predicts."""
    target, draft = load_real_tokenizer("smollm2"), load_real_tokenizer("gpt2")
    target_ids, draft_ids = (
        [token for text in pieces for token in tokenizer.encode(text, add_special_tokens=False)]
        for tokenizer, pieces in (
            (target, ["It was", " un", "do", "ne", " at last"]),
            (draft, ["It was", *word_tokens, " at last"]),
        )
    )
    engine = scripted.create_engine(
        create_reciting_backend(target, target_ids), create_reciting_backend(draft, draft_ids)
    )
    chunks = list(engine.stream(target_ids[:3], method=DRAFT_ONLY))
    assert [(c.text, c.source) for c in chunks[:3]] == [
        ("do", "target"),
        ("ne", "draft"),
        (" at", "draft"),
    ]


def test_draft_input_has_one_bos_and_no_target_control_tokens():
    target = load_real_tokenizer("smollm2")
    draft = load_real_tokenizer("sentencepiece")
    draft_inputs = []
    recording_draft = ScriptedBackend(
        draft, lambda ids: draft_inputs.append(ids) or np.zeros(len(draft)), max_context=32
    )
    engine = scripted.create_engine(create_reciting_backend(target, texts.ENGLISH), recording_draft)
    draft_inputs.clear()
    engine.generate("<|im_start|>a <s> The lighthouse", max_tokens=50, method="slem,depth=1")
    assert all(ids[0] == draft.bos_token_id and ids.count(ids[0]) == 1 for ids in draft_inputs)
    assert draft.decode(draft_inputs[0][1:]).startswith("a <s> The lighthouse")


def test_draft_end_token_maps_to_target_end_token():
    target, draft = load_real_tokenizer("smollm2"), load_real_tokenizer("gpt2")
    engine = scripted.create_engine(
        create_reciting_backend(target, "a b c d"), create_reciting_backend(draft, "a b c d")
    )
    last = list(engine.stream("a", method="slem"))[-1]
    assert (last.token_id, last.source) == (target.eos_token_id, "draft")


def test_translation_handles_permuted_ids_without_special_tokens():
    target = train_tokenizer(257)
    names = sorted(target.get_vocab(), reverse=True)
    shuffled = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    shuffled.pre_tokenizer = target.backend_tokenizer.pre_tokenizer
    shuffled.decoder = decoders.ByteLevel()
    draft = PreTrainedTokenizerFast(tokenizer_object=shuffled)
    assert len(draft) == len(target)
    assert measure_attained_fraction(target, draft, texts.ENGLISH) >= 0.9


def test_transferred_probabilities_determine_tree_nodes():
    """The probabilities of two years add up on their common prefix and exceed a likelier word."""
    target, draft = load_real_tokenizer("smollm2"), load_real_tokenizer("gpt2")
    logits = np.full(len(draft), -40.0)
    for word, prob in {" 1945": 0.3, " 1918": 0.3, " peace": 0.4}.items():
        logits[draft.encode(word)] = np.log(prob)
    text, (last,) = "It ended in 1945.", draft.encode(" in")
    reciting_script = create_reciting_backend(draft, text).script
    uncertain_draft = ScriptedBackend(
        draft, lambda token_ids: logits if token_ids[-1] == last else reciting_script(token_ids)
    )
    engine = scripted.create_engine(create_reciting_backend(target, text), uncertain_draft)
    chunks = list(engine.stream("It ended", method="tree,nodes=1,depth=1,lookup=off,recycle=off"))
    assert (chunks[1].text, chunks[1].source) == (" ", "draft")


@pytest.mark.parametrize("method", ["tree,nodes=8,depth=4", "paper"])
def test_custom_aligner_and_band_are_used(method):
    RECORDED_BANDS.clear()
    engine = scripted.create_engine(
        create_reciting_backend(train_tokenizer(400), texts.ENGLISH),
        create_reciting_backend(train_tokenizer(320), texts.ENGLISH),
    )
    engine.generate("The light", max_tokens=9, method=f"{method},band=3,aligner={__name__}:spy")
    assert set(RECORDED_BANDS) == {3}


RECORDED_BANDS = []


def spy(draft, proxy, band):
    RECORDED_BANDS.append(band)
    return align(draft, proxy, band)
