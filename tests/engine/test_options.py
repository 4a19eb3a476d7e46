import json
import re
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import scripted, tiny
from tests.support.scripted import (
    ScriptedBackend,
    create_random_backend,
    create_reciting_backend,
    create_wrong_backend,
    get_outcome,
)
from tests.support.texts import CODE, ENGLISH
from tests.support.tokenizers import END_TOKEN_ID, train_tokenizer
from tokentiming import Engine, InputError

TOKENIZER, DRAFT_TOKENIZER = train_tokenizer(320), train_tokenizer(400)
FIXED_TREE_METHOD = "tree,nodes=8,depth=4"
ALLOWED_TOKENS = range(70, 76)
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["cat", "dog"]}},
    "required": ["ok", "kind"],
    "additionalProperties": False,
}


def generate_with_all_drafts(target, prompt, **options):
    """Assert that a perfect and a wrong draft both match the baseline; return the baseline."""
    options = {"max_tokens": 30, "logprobs": 2} | options
    baseline = scripted.create_engine(target).generate(prompt, method="none", **options)
    for draft in (target, create_wrong_backend(DRAFT_TOKENIZER)):
        result = scripted.create_engine(target, draft).generate(
            prompt, method=FIXED_TREE_METHOD, **options
        )
        assert get_outcome(result) == get_outcome(baseline)
    return baseline


@pytest.mark.parametrize("penalties", [(1.0, 0.0), (0.0, 0.4), (-0.5, 0.3)])
def test_presence_and_frequency_penalties_match_reference(penalties):
    target = create_random_backend(TOKENIZER, allowed_tokens=ALLOWED_TOKENS)
    presence, frequency = penalties
    token_ids = [70]
    for _ in range(30):
        logits = target.script(token_ids)
        for token, count in Counter(token_ids[1:]).items():
            logits[token] -= presence + frequency * count
        token_ids.append(int(logits.argmax()))
    result = generate_with_all_drafts(
        target, [70], presence_penalty=presence, frequency_penalty=frequency
    )
    assert result.token_ids == token_ids[1:] != generate_with_all_drafts(target, [70]).token_ids


def test_logit_bias_bans_most_frequent_draft_token():
    target = create_random_backend(TOKENIZER, allowed_tokens=ALLOWED_TOKENS)
    (top_token, _), *_ = Counter(generate_with_all_drafts(target, [70]).token_ids).most_common()
    assert (
        top_token
        not in generate_with_all_drafts(target, [70], logit_bias={top_token: -100}).token_ids
    )


def test_min_tokens_defers_end_tokens_and_stops():
    target = create_reciting_backend(TOKENIZER, "The cat sat")
    assert len(generate_with_all_drafts(target, "The").token_ids) < 12
    assert len(generate_with_all_drafts(target, "The", min_tokens=12).token_ids) > 12
    assert generate_with_all_drafts(target, "The", min_tokens=5, stop=" c").text.startswith(" cat")


def test_logprobs_come_from_target_for_drafted_and_sampled_tokens():
    target = create_random_backend(TOKENIZER)
    engine = scripted.create_engine(target, create_random_backend(TOKENIZER, noise_std=1))
    options = {"temperature": 0.5, "repetition_penalty": 1.2, "seed": 0, "max_tokens": 30}
    chunks, token_ids = list(engine.stream([5], logprobs=3, **options)), [5]
    assert {"draft", "target"} <= {chunk.source for chunk in chunks}
    for chunk in chunks:
        expected = torch.tensor(target.script(token_ids)).log_softmax(0)
        assert chunk.logprobs.logprob == pytest.approx(float(expected[chunk.token_id]), abs=1e-5)
        assert list(chunk.logprobs.top) == expected.topk(3).indices.tolist()
        token_ids.append(chunk.token_id)


def test_logits_processor_is_called_once_per_token_in_order():
    recorded_ids, target = [], create_random_backend(TOKENIZER)
    processors = [lambda ids, scores: recorded_ids.append(ids[0].tolist()) or scores]
    result = scripted.create_engine(target, target).generate(
        [5], max_tokens=20, logits_processors=processors
    )
    assert result.stats.accepted_tokens > 5
    assert recorded_ids == [[5, *result.token_ids[:count]] for count in range(20)]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 1}])
def test_constraints_reject_violating_draft_tokens(sampling):
    target = create_random_backend(TOKENIZER)
    result = generate_with_all_drafts(target, [5], json_schema=SCHEMA, max_tokens=400, **sampling)
    assert result.finish_reason == "stop"
    assert json.loads(result.text)["kind"] in ("cat", "dog")
    pattern = r"[a-z]{3}-\d{4}"
    assert re.fullmatch(
        pattern, generate_with_all_drafts(target, [5], regex=pattern, **sampling).text
    )


def test_nearly_correct_prediction_speeds_up_edit():
    engine = scripted.create_engine(create_reciting_backend(TOKENIZER, "Edit:\n" + CODE))
    baseline = engine.generate("Edit:\n", cache_salt="a")
    predicted = engine.generate(
        "Edit:\n", cache_salt="b", prediction=CODE.replace("sorted", "list")
    )
    assert predicted.text == baseline.text == CODE
    assert predicted.stats.tokens_per_pass > 3 * baseline.stats.tokens_per_pass


def test_chat_template_receives_kwargs():
    recorded_ids = []
    engine = scripted.create_engine(
        ScriptedBackend(TOKENIZER, lambda ids: recorded_ids.append(ids) or np.zeros(320))
    )
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    engine.generate(chat, chat_template_kwargs={"thinking": True})
    assert TOKENIZER.decode(recorded_ids[-1]) == "[user] Hi<end>[assistant](thinking)"


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.4},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[token] for token in range(1, 200)]},
        {"suppress_tokens": list(range(200)), "begin_suppress_tokens": list(range(300))},
        {"sequence_bias": [[[9], 5.0]], "repetition_penalty": 1.2},
        {"forced_eos_token_id": 0},
        {"eos_token_id": list(range(200)), "min_length": 9},
        {"temperature": 0.6, "top_p": 0.9},
    ],
)
def test_generation_config_is_applied_as_in_transformers(settings):
    model = tiny.create_model()
    vars(model.generation_config).update(settings, _from_model_config=False)
    engine = Engine(model, model, tokenizer=TOKENIZER, draft_tokenizer=TOKENIZER)
    result = engine.generate([9, 8, 7], max_tokens=25)
    assert result.token_ids == tiny.generate_greedy(model, [9, 8, 7], 25)


def test_unset_options_default_to_generation_config():
    config = {"do_sample": True, "temperature": 0.6, "top_k": 3, "max_new_tokens": 9}
    engine = scripted.create_engine(create_random_backend(TOKENIZER), config=config)
    explicit = scripted.create_engine(create_random_backend(TOKENIZER), config={}).generate(
        [5], seed=1, temperature=0.6, top_k=3, max_tokens=9
    )
    assert get_outcome(engine.generate([5], seed=1, top_k=None)) == get_outcome(explicit)
    assert engine.resolve_options({"temperature": 0}).temperature == 0


def test_unsupported_generation_config_setting_is_named_in_error():
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, ENGLISH),
        config={"num_beams": 4, "eos_token_id": END_TOKEN_ID},
    )
    with pytest.raises(InputError, match="num_beams=4"):
        engine.generate("The")
    del engine.generation_config["num_beams"]
    assert engine.generate("The").finish_reason == "stop"


@pytest.mark.parametrize(
    ("config", "ends", "last"), [({}, None, END_TOKEN_ID), ({"eos_token_id": END_TOKEN_ID}, [5], 5)]
)
def test_constrained_output_ends_with_request_end_token(config, ends, last):
    engine = scripted.create_engine(create_random_backend(TOKENIZER), config=config)
    result = engine.generate("a", regex="ab", end_token_ids=ends)
    assert (result.text[:2], result.token_ids[-1], result.finish_reason) == ("ab", last, "stop")


def test_stop_string_matches_control_token():
    engine = scripted.create_engine(create_reciting_backend(TOKENIZER, "The cat"), config={})
    result = engine.generate("The", stop="<end>", max_tokens=50)
    assert (result.text, result.finish_reason) == (" cat", "stop")
