import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import scripted
from tests.support.scripted import (
    ScriptedBackend,
    create_random_backend,
    create_reciting_backend,
    get_outcome,
)
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming.runtime.cache import Cache

TOKENIZER, DRAFT_TOKENIZER = train_tokenizer(400), train_tokenizer(320)
PROMPTS = ["A", "Some more", ENGLISH * 3, "And the last one."]
OPTIONS = {"max_tokens": 150, "temperature": 1.0, "seed": 4}


def create_draft_engine(**limits):
    return scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER, noise_std=1), **limits
    )


@pytest.fixture(scope="module")
def expected_outcomes():
    return [
        get_outcome(create_draft_engine().generate(prompt, method="none", **OPTIONS))
        for prompt in PROMPTS
    ]


def test_batch_shares_passes_and_survives_cancellation_of_one_request(expected_outcomes):
    target = create_random_backend(TOKENIZER)
    engine = scripted.create_engine(target, create_random_backend(TOKENIZER, noise_std=1))
    streams = [engine.stream(prompt, **OPTIONS) for prompt in PROMPTS]
    for stream in streams:
        next(stream)
    streams[1].close()
    results = [list(streams[index])[-1].result for index in (0, 2, 3)]
    assert [get_outcome(result) for result in results] == [
        expected_outcomes[0],
        *expected_outcomes[2:],
    ]
    assert len(target.passes) < sum(result.stats.target_passes for result in results) / 2


def test_batch_exceeding_cache_budget_is_queued():
    target, cached_counts = create_random_backend(TOKENIZER), []
    compute_logits = target.compute_logits
    target.compute_logits = lambda sequences: (
        cached_counts.append(sum(len(sequence.cache) for sequence in sequences))
        or compute_logits(sequences)
    )
    prompts, options = [[i] for i in range(1, 7)], OPTIONS | {"max_tokens": 300, "method": "none"}
    results = scripted.create_engine(target, cache_bytes=1024).generate_batch(prompts, **options)
    assert 300 < max(cached_counts) <= 1024
    assert [r.token_ids for r in results] == [
        create_draft_engine().generate(p, **options).token_ids for p in prompts
    ]


def test_concurrent_threads_get_single_request_outputs(expected_outcomes):
    engine = create_draft_engine()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, **OPTIONS), PROMPTS * 2))
    assert [get_outcome(result) for result in results] == expected_outcomes * 2


def test_abandoned_stream_is_cancelled_and_its_cache_is_freed():
    engine = create_draft_engine()
    stream = engine.stream("Once", **OPTIONS)
    for _ in range(9):
        next(stream)
    cache = weakref.ref(engine.scheduler.running[0].cache_entry.target)
    del stream
    engine.scheduler.prefix_cache.clear()
    assert cache() is None
    assert not engine.scheduler.running


def test_finished_requests_leak_no_objects():
    engine = create_draft_engine()

    def generate_and_count_objects():
        """Exclude entries of the token recycling table, which has its own size limit."""
        for seed in range(20):
            engine.generate("Once", max_tokens=8, seed=seed)
        gc.collect()
        return sum(not is_recycling_entry(item) for item in gc.get_objects())

    def is_recycling_entry(item):
        return type(item) is dict and {*map(type, (*item, *item.values()))} == {int, float}

    assert -generate_and_count_objects() + generate_and_count_objects() < 20


def test_failing_draft_is_disabled_and_reported_in_note(expected_outcomes, proposer_errors):
    base_script = create_random_backend(TOKENIZER, noise_std=1).script

    def compute_logits(token_ids):
        if len(token_ids) > 20:
            raise MemoryError("out of memory")
        return base_script(token_ids)

    result = scripted.create_engine(
        create_random_backend(TOKENIZER), ScriptedBackend(TOKENIZER, compute_logits)
    ).generate("A", **OPTIONS)
    assert get_outcome(result) == expected_outcomes[0]
    assert result.stats.accepted_tokens > 0
    assert "MemoryError: out of memory" in result.stats.note
    assert isinstance(proposer_errors.pop(), MemoryError)


def test_request_failure_does_not_affect_other_requests(expected_outcomes):
    engine = create_draft_engine()
    healthy = engine.stream("A", **OPTIONS)
    next(healthy)
    with pytest.raises(ZeroDivisionError):
        engine.generate("B", logits_processors=[lambda ids, scores: 1 / 0])
    assert get_outcome(list(healthy)[-1].result) == expected_outcomes[0]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
def test_engine_recovers_after_interrupted_pass(expected_outcomes, kind):
    base_script, failures = create_random_backend(TOKENIZER).script, [kind()]

    def compute_logits(token_ids):
        if len(token_ids) > 9 and failures:
            raise failures.pop()
        return base_script(token_ids)

    engine = scripted.create_engine(ScriptedBackend(TOKENIZER, compute_logits))
    with pytest.raises(kind):
        engine.generate("A", **OPTIONS)
    assert get_outcome(engine.generate("A", **OPTIONS)) == expected_outcomes[0]


def test_first_token_is_emitted_before_draft_prefill():
    draft = create_reciting_backend(DRAFT_TOKENIZER, ENGLISH)
    stream = scripted.create_engine(create_reciting_backend(TOKENIZER, ENGLISH), draft).stream(
        ENGLISH[:99]
    )
    next(stream)
    assert not draft.passes


def test_next_turn_prefills_only_new_tokens_under_same_salt():
    target = create_reciting_backend(TOKENIZER, ENGLISH)
    draft = create_reciting_backend(DRAFT_TOKENIZER, ENGLISH)
    engine, ids = scripted.create_engine(target, draft), TOKENIZER.encode(ENGLISH)
    engine.generate(ids[:100], max_tokens=20)
    target.passes.clear(), draft.passes.clear()
    result = engine.generate(ids[:125], max_tokens=20)
    assert result.token_ids == ids[125:145]
    assert (result.stats.cached_tokens, target.passes[0]) == (119, 6)
    assert max(draft.passes) < 32
    assert engine.generate(ids[:125], max_tokens=1, cache_salt="other").stats.cached_tokens == 0


def test_stream_finalized_during_admission_does_not_affect_new_request(expected_outcomes):
    target = create_random_backend(TOKENIZER)
    engine = scripted.create_engine(target)
    streams = [engine.stream("B", **OPTIONS)]
    next(streams[0])
    target.create_cache = lambda: streams.clear() or Cache()
    assert get_outcome(engine.generate("A", **OPTIONS)) == expected_outcomes[0]


def test_shared_prefix_of_batch_is_prefilled_once():
    target, ids = create_random_backend(TOKENIZER), TOKENIZER.encode(ENGLISH * 3)
    prompts, options = [[*ids, i] for i in range(1, 5)], OPTIONS | {"max_tokens": 5}
    results = scripted.create_engine(target).generate_batch(prompts, method="none", **options)
    assert sum(target.passes) < len(ids) + 4 * 6
    assert [r.stats.cached_tokens for r in results] == [0, *[len(ids)] * 3]
    assert [get_outcome(r) for r in results] == [
        get_outcome(create_draft_engine().generate(p, **options)) for p in prompts
    ]


def test_interleaved_conversations_each_retain_their_cache():
    engine, texts = create_draft_engine(), [[i] * 60 for i in range(1, 5)]
    for text in texts:
        text += engine.generate(text, max_tokens=9).token_ids
    for text in texts:
        assert engine.generate([*text, 7], max_tokens=2).stats.cached_tokens >= len(text) - 1


def test_idle_caches_are_evicted_for_running_requests():
    target, cached_counts = create_random_backend(TOKENIZER), []
    engine, compute_logits = scripted.create_engine(target, cache_bytes=1280), target.compute_logits

    def record_cache_usage(sequences):
        cached_counts.append(
            engine.scheduler.prefix_cache.byte_count
            + sum(len(sequence.cache) for sequence in sequences)
        )
        return compute_logits(sequences)

    target.compute_logits = record_cache_usage
    for token in range(1, 9):
        engine.generate([token] * 50, max_tokens=2)
    assert 256 < engine.scheduler.prefix_cache.byte_count <= 1280 // 4 + 256
    engine.generate([9] * 1100, max_tokens=9)
    assert max(cached_counts) <= 1280


def test_long_prefill_of_target_or_draft_does_not_block_other_requests():
    target, draft = create_random_backend(TOKENIZER), create_random_backend(TOKENIZER, noise_std=1)
    engine, method = scripted.create_engine(target, draft), "tree,nodes=4,depth=1"
    long_request, short_request = (
        engine.prepare_request(ids, {"max_tokens": 900, "method": method})
        for ids in ([7] * 2000, [8] * 9)
    )
    engine.scheduler.submit_requests([long_request, short_request])
    engine.scheduler.run_until(lambda: short_request.chunks)
    assert len(target.passes) == 1
    while long_request.context.stats.draft_passes == 0:
        target.passes.clear(), draft.passes.clear()
        engine.scheduler.run_until(lambda: target.passes)
        assert (target.passes[0] < 60, sum(draft.passes) < 280) == (True, True)
    assert not short_request.is_done
