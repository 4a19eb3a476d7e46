"""Real checkpoints with different tokenizers, in float32, against transformers."""

import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import texts, tiny
from tokentiming import Engine
from tokentiming.engine.loader import Loader
from tokentiming.results import compute_tokens_per_pass

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
PROMPTS = {
    "english": "The history of the bicycle begins in",
    "code": "def fibonacci(n):\n    ",
    "digits": "The war ended in 1945. The primes are 2, 3, 5, 7,",
    "cjk": "東京は日本の首都です。北京是中国的首都。東京は",
    "emoji": "Party time 🎉🎉 👨‍👩‍👧‍👦 🎉",
}
FIXED_TREE_METHOD = "tree,nodes=8,depth=3"


@pytest.fixture(
    scope="module", params=[(SMOLLM, DISTILGPT2), (GPT2, SMOLLM)], ids=["smollm", "gpt2"]
)
def pair(request):
    target, draft = request.param
    reference = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    return Engine(target, draft, dtype="float32", device="cpu"), reference


@pytest.mark.parametrize("kind", PROMPTS)
def test_greedy_ids_equal_transformers(pair, kind):
    engine, reference = pair
    tokenizer = engine.target.tokenizer
    expected = tiny.generate_greedy(reference, tokenizer.encode(PROMPTS[kind]), 24)
    for method in ("tree", FIXED_TREE_METHOD):
        result = engine.generate(PROMPTS[kind], max_tokens=24, method=method)
        assert result.token_ids == expected
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert result.stats.accepted_tokens > 0


@pytest.mark.parametrize("pair", [(SMOLLM, DISTILGPT2)], indirect=True, ids=["smollm"])
def test_prompt_longer_than_draft_context_is_still_drafted(pair):
    engine, reference = pair
    prompt = (texts.ENGLISH + texts.CODE) * 6 + "The best way to learn a language is"
    assert len(engine.draft.tokenizer.encode(prompt)) > 1024
    chunks = list(engine.stream(prompt, max_tokens=24, method=FIXED_TREE_METHOD + ",lookup=off"))
    expected = tiny.generate_greedy(reference, engine.target.tokenizer.encode(prompt), 24)
    assert chunks[-1].result.token_ids == expected
    assert "draft" in {chunk.source for chunk in chunks}


def test_node_logits_match_uncached_forward(pair):
    engine, reference = pair
    for text, logits in tiny.iter_random_tree_logits(engine.target.backend, step_count=3):
        np.testing.assert_allclose(logits, tiny.compute_uncached_logits(reference, text), atol=2e-3)


def test_seeded_sample_is_identical_with_and_without_speculation(pair):
    engine, _ = pair
    options = {"max_tokens": 24, "temperature": 0.8, "top_p": 0.95, "seed": 7}
    baseline = engine.generate("The war ended in", method="none", **options)
    for method in ("tree", FIXED_TREE_METHOD, "slem"):
        assert engine.generate("The war ended in", method=method, **options).text == baseline.text


@pytest.mark.parametrize("pair", [(SMOLLM, DISTILGPT2)], indirect=True, ids=["smollm"])
def test_chat_uses_template_and_stops_at_end_token(pair):
    engine, reference = pair
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = AutoTokenizer.from_pretrained(reference.name_or_path).apply_chat_template(
        chat, add_generation_prompt=True
    )["input_ids"]
    result = engine.generate(chat)
    assert result.token_ids == tiny.generate_greedy(reference, ids, 200)
    assert (result.finish_reason, result.token_ids[-1]) == ("stop", 2)
    assert "Paris" in result.text


def test_draft_prompt_omits_only_the_default_system_message():
    draft, user = Loader().load_draft(SMOLLM), {"role": "user", "content": "Hi"}
    user_turn = b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert draft.vocabulary.decode_with_control_names(draft.encode_chat([user], {})) == user_turn
    default_system_text = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    rendered = draft.vocabulary.decode_with_control_names(
        draft.encode_chat([{"role": "system", "content": default_system_text}, user], {})
    )
    assert rendered == f"<|im_start|>system\n{default_system_text}<|im_end|>\n".encode() + user_turn


@pytest.mark.parametrize(
    ("pair", "floors"),
    [((SMOLLM, DISTILGPT2), (2.39, 2.19, 1.61)), ((GPT2, SMOLLM), (2.85, 2.27, 1.57))],
    indirect=["pair"],
    ids=["smollm", "gpt2"],
)
def test_tokens_per_pass_does_not_regress(pair, floors):
    """Draft tokens never change the output, so only tokens per pass reveal a drafting bug.

    Each value in `floors` is 5% below the measured value.
    """
    engine = Engine.from_parts(pair[0].target, pair[0].draft)
    prompts = [PROMPTS[kind] for kind in ("english", "code", "digits")]
    draft_only_method = FIXED_TREE_METHOD + ",lookup=off,recycle=off"
    configurations = [
        (draft_only_method, 0.0),
        (draft_only_method, 0.8),
        ("tree,nodes=8,depth=0", 0.0),
    ]
    for (method, temperature), lower_bound in zip(configurations, floors, strict=True):
        results = engine.generate_batch(
            prompts, max_tokens=48, method=method, temperature=temperature, seed=0
        )
        assert compute_tokens_per_pass([result.stats for result in results]) > lower_bound


@pytest.mark.parametrize(("method", "min_rate"), [("paper", 0.8), ("paper,int8=off", 0.98)])
def test_distilgpt2_as_its_own_draft_is_accepted(run, method, min_rate):
    arguments = ["-m", DISTILGPT2, "-d", DISTILGPT2, "--raw", "-n", 60, "--method", method]
    _, _, stderr = run("generate", *arguments, "The war ended in")
    accepted, drafted = map(
        int, re.search(r"(\d+) of (\d+) draft tokens accepted", stderr).groups()
    )
    assert accepted >= min_rate * drafted > 0


def test_check_detects_the_bias_of_the_papers_method_by_default(run):
    arguments = ["-m", SMOLLM, "-d", DISTILGPT2, "--limit", 1, "-n", 2, "--method", "paper"]
    status, stdout, _ = run("check", *arguments)
    assert status == 1
    assert stdout.count("FAULT    frequencies") >= 2
