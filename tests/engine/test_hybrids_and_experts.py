"""Common failure modes of speculative decoding, tested on hybrid and MoE models."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from tests.support import texts, tiny
from tests.support.scripted import get_outcome
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 70))
FIXED_TREE_METHOD = "tree,nodes=6,depth=5,int8=off"
SYSTEM_MESSAGE = {"role": "system", "content": texts.ENGLISH[:90]}


def save_model(model, directory, vocab_size=tiny.VOCAB_SIZE):
    model.save_pretrained(directory), train_tokenizer(vocab_size).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_moe", "qwen4_moe"])
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint_directories(architecture, tmp_path_factory):
    """The target (also the perfect draft), a noisy draft, and one with another tokenizer."""
    model = tiny.create_model(architecture, max_position_embeddings=1024)
    other = tiny.create_model(architecture, seed=1, vocab_size=448, max_position_embeddings=32)
    models = (
        (model, tiny.VOCAB_SIZE),
        (tiny.copy_with_noise(model, 0.02), tiny.VOCAB_SIZE),
        (other, 400),
    )
    return [
        save_model(model, tmp_path_factory.mktemp(architecture), vocab_size)
        for model, vocab_size in models
    ]


@pytest.fixture(scope="module")
def engines(checkpoint_directories):
    return [Engine(checkpoint_directories[0], draft) for draft in checkpoint_directories]


def assert_matches_baseline(engines, prompt, **options):
    options = {"max_tokens": 24, "logprobs": 2, "seed": 1} | options
    baseline = engines[0].generate(prompt, method="none", cache_sharing="none", **options)
    for engine in engines:
        chunks = list(engine.stream(prompt, method=FIXED_TREE_METHOD, **options))
        assert get_outcome(chunks[-1].result) == get_outcome(baseline)
        assert "".join(chunk.text for chunk in chunks) == baseline.text
        assert chunks[-1].result.stats.note is None
    return baseline


@pytest.mark.parametrize(
    "prompt", [[7], [7, 8], texts.EDGE_CASES, texts.JAPANESE, "It ended in 1945"]
)
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "min_p": 0.02}]
)
def test_short_and_unusual_prompts_match_non_speculative_output(engines, prompt, sampling):
    assert_matches_baseline(engines, prompt, **sampling)


def test_new_engine_matches_transformers(architecture, checkpoint_directories):
    expected = tiny.generate_greedy(
        tiny.create_model(architecture, max_position_embeddings=1024), PROMPT, 20
    )
    assert (
        Engine(checkpoint_directories[0]).generate(PROMPT, max_tokens=20, method="none").token_ids
        == expected
    )


def test_end_tokens_stops_and_limits_apply_at_each_offset_of_step(engines):
    complete = assert_matches_baseline(engines, PROMPT)
    for offset in range(1, 11):
        assert len(assert_matches_baseline(engines, PROMPT, max_tokens=offset).token_ids) == offset
        end_token_ids = complete.token_ids[offset : offset + 2]
        assert (
            assert_matches_baseline(engines, PROMPT, end_token_ids=end_token_ids).finish_reason
            == "stop"
        )
        assert_matches_baseline(
            engines, PROMPT, stop=[complete.text[offset + 4 :][:2], complete.text[offset:][:3]]
        )


def test_logits_options_and_grammar_match_non_speculative_output(engines):
    default_ids = assert_matches_baseline(engines, PROMPT).token_ids
    for options in (
        {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": 0.5},
        {"logit_bias": {default_ids[3]: -100}},
        {"end_token_ids": [default_ids[2]], "min_tokens": 9},
    ):
        assert assert_matches_baseline(engines, PROMPT, **options).token_ids != default_ids
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    result = assert_matches_baseline(engines, PROMPT, json_schema=schema, max_tokens=60)
    assert len(json.loads(result.text)) == 2


@pytest.mark.parametrize("length", [31, 32, 33, 200])
def test_target_and_draft_context_limits_are_respected(checkpoint_directories, length):
    engine = Engine(checkpoint_directories[0], checkpoint_directories[2], max_context=220)
    prompt = list(range(1, length + 1))
    baseline = engine.generate(prompt, method="none", max_tokens=500, end_token_ids=[])
    result = engine.generate(prompt, method=FIXED_TREE_METHOD, max_tokens=500, end_token_ids=[])
    assert get_outcome(result) == get_outcome(baseline)
    assert (result.finish_reason, length + len(result.token_ids)) == ("length", 220)
    assert result.stats.draft_passes > 9
    with pytest.raises(InputError, match=r"230.*220|220.*230"):
        engine.generate([7] * 230)


def test_batch_with_cancelled_request_equals_single_request_outputs(engines):
    prompts = [[7], PROMPT, list(range(1, 300)), [9, 8]]
    options = {"max_tokens": 20, "temperature": 0.8, "seed": 2, "logprobs": 1}
    expected = [
        get_outcome(engines[0].generate(prompt, method="none", **options)) for prompt in prompts
    ]
    for engine in engines:
        streams = [engine.stream(prompt, method=FIXED_TREE_METHOD, **options) for prompt in prompts]
        for stream in streams:
            next(stream)
        streams.pop(1).close()
        assert [get_outcome(list(stream)[-1].result) for stream in streams] == [
            expected[0],
            *expected[2:],
        ]
    unseeded = engines[1].generate_batch([PROMPT] * 10, max_tokens=9, temperature=1.0)
    assert len({result.text for result in unseeded}) > 1


def test_speculative_samples_follow_target_distribution(architecture, engines):
    options = {"max_tokens": 3, "temperature": 1.0, "top_k": 4, "method": FIXED_TREE_METHOD}
    options["logits_processors"] = [
        lambda text, scores: (
            scores + 99.0 * (torch.arange(tiny.VOCAB_SIZE) == 5) * (text.shape[1] == 2)
        )
    ]
    results = [engines[1].generate([7, 8], seed=seed, **options) for seed in range(200)]
    logits = tiny.compute_uncached_logits(
        tiny.create_model(architecture, max_position_embeddings=1024), [7, 8, 5]
    )
    top_tokens = np.argsort(-logits)[:4]
    counts = np.bincount([result.token_ids[1] for result in results], minlength=tiny.VOCAB_SIZE)[
        top_tokens
    ]
    weights = np.exp(logits[top_tokens].astype(float))
    assert chisquare(counts, 200 * weights / weights.sum()).pvalue > 1e-3


def test_draft_is_disabled_after_memory_error(checkpoint_directories, monkeypatch, proposer_errors):
    engine = Engine(checkpoint_directories[0], checkpoint_directories[1])
    stream = engine.stream(PROMPT, max_tokens=30, method="tree,nodes=6,depth=3")
    chunks = [next(stream) for _ in range(9)]
    monkeypatch.setattr(
        engine.draft.get_backend(int8=True), "compute_logits", lambda _: bytearray(1 << 60)
    )
    result = [*chunks, *stream][-1].result
    assert result.token_ids == engine.generate(PROMPT, max_tokens=30, method="none").token_ids
    assert "MemoryError" in result.stats.note
    assert isinstance(proposer_errors.pop(), MemoryError)


@pytest.mark.parametrize("sharing", ["tokens", "messages"])
def test_chat_reuses_cached_history_and_system_message(engines, sharing):
    engine, options = engines[1], {"cache_sharing": sharing, "cache_salt": sharing}
    chat = [SYSTEM_MESSAGE, {"role": "user", "content": texts.CODE[:60]}]

    def count_cached_tokens(messages):
        result = engine.generate(messages, max_tokens=12, method=FIXED_TREE_METHOD, **options)
        cold = engine.generate(messages, max_tokens=12, method="none", cache_sharing="none")
        assert result.token_ids == cold.token_ids
        return result.stats.cached_tokens

    def count_prompt_tokens(messages):
        return len(train_tokenizer(tiny.VOCAB_SIZE).apply_chat_template(messages)["input_ids"])

    assert count_cached_tokens(chat) == 0
    assert count_cached_tokens(chat) >= count_prompt_tokens(chat)
    # The history differs from the generated reply, as when a template drops the reasoning.
    later_messages = [
        *chat,
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": "Why?"},
    ]
    assert count_cached_tokens(later_messages) >= count_prompt_tokens(chat)
    assert count_cached_tokens(
        [SYSTEM_MESSAGE, {"role": "user", "content": "Hello"}]
    ) >= count_prompt_tokens([SYSTEM_MESSAGE])


def test_snapshot_is_created_at_end_of_shared_prefix(checkpoint_directories):
    prompts = [[*range(1, 301), *[token] * 40] for token in range(1, 6)]
    engine = Engine(checkpoint_directories[0])
    cached = [engine.generate(prompt, max_tokens=2).stats.cached_tokens for prompt in prompts]
    assert cached[2:] == [300] * 3
    batch = Engine(checkpoint_directories[0]).generate_batch(prompts, max_tokens=2)
    assert [result.stats.cached_tokens for result in batch] == [0, *[300] * 4]


def test_cache_hit_does_not_reveal_later_turns_of_another_caller(checkpoint_directories):
    def count_cached_tokens(turn_count):
        engine = Engine(checkpoint_directories[0])
        chat = [SYSTEM_MESSAGE, {"role": "user", "content": texts.CODE[:60]}]
        for turn in range(turn_count):
            later_messages = [
                {"role": "assistant", "content": "Yes"},
                {"role": "user", "content": "So?"},
            ]
            engine.generate(chat + later_messages * turn, max_tokens=2, cache_sharing="messages")
        return engine.generate(chat, max_tokens=2, cache_sharing="messages").stats.cached_tokens

    assert count_cached_tokens(1) == count_cached_tokens(2) == count_cached_tokens(5) > 0


def test_prompt_extending_completion_reuses_whole_cache(engines):
    prompt = [*PROMPT, 99]
    completion_ids = engines[0].generate(prompt, max_tokens=20, method=FIXED_TREE_METHOD).token_ids
    result = engines[0].generate([*prompt, *completion_ids, 5], max_tokens=2)
    assert result.stats.cached_tokens >= len(prompt) + len(completion_ids) - 1


def test_recurrent_states_count_against_cache_budget(tmp_path):
    directory = save_model(tiny.create_model("qwen3_5"), tmp_path)
    capabilities = Engine(directory).target.backend.capabilities
    # The bound is states * layers * floats per state * bytes per float.
    assert capabilities.bytes_per_request > 4 * 2 * (4 * 12 * 56) * 4
    request_bytes = capabilities.get_max_cache_bytes(6)
    engine, batch_sizes = Engine(directory, cache_bytes=3 * request_bytes), set()

    def record_batch_size(text, scores):
        batch_sizes.add(len(engine.scheduler.running))
        return scores

    engine.generate_batch(
        [[token] for token in range(1, 9)], max_tokens=5, logits_processors=[record_batch_size]
    )
    # Running requests may use four fifths of `cache_bytes`.
    assert max(batch_sizes) == 2
    assert len(engine.scheduler.prefix_cache._idle_entries) == 1


def test_long_prompt_logprobs_match_transformers(architecture, engines):
    ids = np.random.default_rng(0).integers(1, tiny.VOCAB_SIZE, 600).tolist()
    model = tiny.create_model(architecture, max_position_embeddings=1024)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(599), ids[1:]]
    baseline = engines[1].generate(ids, max_tokens=9)
    result = engines[1].generate(ids, max_tokens=9, prompt_logprobs=0)
    assert result.token_ids == baseline.token_ids
    actual = [entry.logprob for entry in result.prompt_logprobs]
    assert actual == pytest.approx(expected.tolist(), abs=0.01)
