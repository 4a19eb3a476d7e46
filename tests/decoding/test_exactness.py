"""Speculation changes the number of forward passes, never the output."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.support import scripted, tiny
from tests.support.scripted import (
    ScriptedBackend,
    create_random_backend,
    create_reciting_backend,
    create_wrong_backend,
    get_outcome,
)
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, Guesser, Guesses

pytestmark = pytest.mark.slow

TOKENIZER, DRAFT_TOKENIZER = train_tokenizer(320), train_tokenizer(400)
FIXED_TREE_METHOD = "tree,nodes=8,depth=4"
SAMPLING_OPTIONS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.1, "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("options", SAMPLING_OPTIONS)
@pytest.mark.parametrize("prompt", [[5], [5, 6], "A longer prompt."])
def test_seeded_output_is_identical_for_every_draft_and_method(prompt, options):
    options = options | {"max_tokens": 40, "seed": 3, "logprobs": 3}
    baseline = scripted.create_engine(create_random_backend(TOKENIZER)).generate(
        prompt, method="none", **options
    )
    drafts = (
        create_random_backend(TOKENIZER),
        create_random_backend(TOKENIZER, noise_std=2),
        create_random_backend(DRAFT_TOKENIZER),
        create_wrong_backend(DRAFT_TOKENIZER),
        None,
    )
    for draft in drafts:
        engine = scripted.create_engine(create_random_backend(TOKENIZER), draft)
        methods = ["tree", FIXED_TREE_METHOD] + ["slem"] * bool(draft)
        for method in methods + ["paper", "tli"] * bool(draft and "temperature" not in options):
            result = engine.generate(prompt, method=method, **options)
            assert get_outcome(result) == get_outcome(baseline)
            assert "stopped" not in (result.stats.note or "")


@pytest.mark.parametrize("right", range(7))
def test_output_and_stats_are_correct_for_each_accepted_length(right):
    ids = TOKENIZER.encode(ENGLISH)

    class CorrectPrefixGuesser(Guesser):
        def guess(self, contexts, costs):
            start = len(contexts[0].token_ids)
            return [Guesses.chain(ids[start : start + right] + [1] * (6 - right))]

    engine = scripted.create_engine(create_reciting_backend(TOKENIZER, ENGLISH))
    max_tokens = 1 + 5 * (right + 1)
    result = engine.generate(
        ids[:3], max_tokens=max_tokens, method=lambda pair: CorrectPrefixGuesser()
    )
    assert result.token_ids == ids[3 : 3 + max_tokens]
    assert (result.stats.target_passes, result.stats.accepted_tokens) == (5, 5 * right)


def test_invalid_draft_tokens_do_not_change_output():
    class InvalidGuesser(Guesser):
        def guess(self, contexts, costs):
            tree = Guesses.chain([7] * 500)
            tree.add(7, tree.add(10**9))
            tree.add(-5)
            return [tree]

    engine = scripted.create_engine(create_random_backend(TOKENIZER, max_context=32))
    result = engine.generate([5], method=lambda pair: InvalidGuesser())
    assert get_outcome(result) == get_outcome(engine.generate([5], method="none"))


def test_seeded_output_is_independent_of_cache_and_batch_and_unseeded_output_varies():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER, noise_std=1)
    )
    options = {"max_tokens": 30, "temperature": 1.0}
    cold, warm = (engine.generate("Once", seed=9, **options) for _ in range(2))
    batched = engine.generate_batch(["Twice upon", "Once", "a time"], seed=9, **options)[1]
    assert cold.token_ids == warm.token_ids == batched.token_ids
    unseeded = engine.generate_batch(["Once"] * 10, **options)
    assert len({tuple(result.token_ids) for result in unseeded}) == 10
    assert engine.generate("Once", seed=unseeded[0].seed, **options).text == unseeded[0].text


def test_tokens_without_bytes_have_independent_noise():
    logits = np.full(len(TOKENIZER) + 2, -40.0)
    logits[-2:] = 0  # two padding rows
    engine = scripted.create_engine(ScriptedBackend(TOKENIZER, lambda token_ids: logits))
    assert len(set(engine.generate([5], max_tokens=30, temperature=1.0, seed=0).token_ids)) == 2


def compute_p_value(counts, probs):
    assert counts.keys() <= {key for key, prob in probs.items() if prob > 0}
    keys = sorted((key for key in probs if probs[key] > 0), key=probs.get)
    rare_count = max(1, sum(probs[key] * counts.total() < 5 for key in keys))
    bins = [keys[:rare_count], *([key] for key in keys[rare_count:])]
    expected = np.array([sum(probs[key] for key in bin_keys) for bin_keys in bins])
    observed = [sum(counts[key] for key in bin_keys) for bin_keys in bins]
    return chisquare(observed, expected / expected.sum() * counts.total()).pvalue


@pytest.mark.parametrize(
    ("method", "exact"),
    [(FIXED_TREE_METHOD, True), ("slem", True), ("tli", True), ("paper", False)],
)
def test_uniform_target_with_skewed_draft_is_biased_only_by_paper_method(method, exact):
    def create_bernoulli_backend(tokenizer, probability):
        logits = np.full(len(tokenizer), -40.0)
        logits[[tokenizer.encode(character)[0] for character in "@#"]] = np.log(
            [probability, 1 - probability]
        )
        return ScriptedBackend(tokenizer, lambda token_ids: logits)

    engine = scripted.create_engine(
        create_bernoulli_backend(TOKENIZER, 0.5), create_bernoulli_backend(DRAFT_TOKENIZER, 0.9)
    )
    result = engine.generate("@", max_tokens=3000, temperature=1.0, seed=0, method=method)
    pairs = Counter(result.text[i : i + 2] for i in range(0, 3000, 2))
    assert (compute_p_value(pairs, dict.fromkeys(["@@", "@#", "#@", "##"], 0.25)) > 1e-3) == exact
    assert result.stats.accepted_tokens > 500


@pytest.mark.parametrize("method", [FIXED_TREE_METHOD, "tli"])
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0.7, "top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        (
            {"temperature": 1.3, "top_k": 5, "top_p": 0.7},
            [transformers.TopKLogitsWarper(5), transformers.TopPLogitsWarper(0.7)],
        ),
        ({"temperature": 0.5, "min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
    ],
)
def test_sequence_frequencies_match_the_exact_distribution(method, options, warpers):
    model, prompt = tiny.create_model(), [5, 6]
    exact = {(): 1.0}
    for _ in range(3):
        extended = {}
        for prefix, prob in exact.items():
            scores = torch.tensor(tiny.compute_uncached_logits(model, [*prompt, *prefix]))[None]
            scores = transformers.LogitsProcessorList(warpers)(
                None, scores / options["temperature"]
            )
            probs = scores[0].softmax(0)
            for (token,) in probs.nonzero().tolist():
                extended[*prefix, token] = prob * float(probs[token])
        exact = extended
    engine = Engine(
        model, tiny.copy_with_noise(model, 0.02), tokenizer=TOKENIZER, draft_tokenizer=TOKENIZER
    )
    request_options = (
        options | {"max_tokens": 3, "seed": seed, "method": method} for seed in range(1000)
    )
    results = engine.run_requests(
        [engine.prepare_request(prompt, options) for options in request_options]
    )
    assert compute_p_value(Counter(tuple(result.token_ids) for result in results), exact) > 1e-3
    assert sum(result.stats.accepted_tokens for result in results) > 200


@pytest.mark.parametrize(("target_padding", "draft_padding"), list(product([0, 8], repeat=2)))
@pytest.mark.parametrize("draft_tokenizer", [TOKENIZER, DRAFT_TOKENIZER], ids=["same", "other"])
def test_padded_vocabularies_do_not_change_output(draft_tokenizer, target_padding, draft_padding):
    def create_padded_backend(tokenizer, padding):
        base_script = create_reciting_backend(tokenizer, ENGLISH, padding).script

        # With padding, a padding token has the top logit at every seventh position.
        def compute_logits(token_ids):
            logits = base_script([token for token in token_ids if token < len(tokenizer)] or [1])
            logits[-1] += 30 * (padding and len(token_ids) % 7 == 0)
            return logits

        return ScriptedBackend(tokenizer, compute_logits)

    engine = scripted.create_engine(
        create_padded_backend(TOKENIZER, target_padding),
        create_padded_backend(draft_tokenizer, draft_padding),
    )
    baseline = engine.generate("The light", max_tokens=60, method="none")
    for method in (FIXED_TREE_METHOD, "slem", "tli", "paper"):
        result = engine.generate("The light", max_tokens=60, method=method)
        assert get_outcome(result) == get_outcome(baseline)
        assert result.stats.accepted_tokens > 0
        assert result.stats.note is None
