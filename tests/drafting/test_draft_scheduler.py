"""When the draft model runs and how much it prefills, on a simulated clock."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from tests.support import scripted
from tests.support.scripted import (
    TARGET_COSTS,
    ScriptedBackend,
    create_random_backend,
    create_reciting_backend,
    create_wrong_backend,
    measure_slowdown,
)
from tests.support.texts import CODE, ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming.alignment.translator import Translator
from tokentiming.drafting.proposers.draft_scheduler import DraftScheduler
from tokentiming.runtime.costs import CostFilter, Costs

TOKENIZER, DRAFT_TOKENIZER = train_tokenizer(400), train_tokenizer(320)
# Measured on two cores: a 3B target, where each draft token adds time, and a 135M draft.
CPU_COSTS = Costs([1, 2, 4, 8, 12, 48], [0.118, 0.125, 0.149, 0.232, 0.318, 1.18], 0.024)
CPU_DRAFT_COSTS = Costs([1, 4, 8, 48], [0.0098, 0.0135, 0.019, 0.066], 0.00135)


@pytest.mark.parametrize(("tokens", "costs"), [(128, scripted.DRAFT_COSTS), (600, TARGET_COSTS)])
def test_always_wrong_draft_costs_under_3_percent(tokens, costs):
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_wrong_backend(DRAFT_TOKENIZER), draft_costs=costs
    )
    ratio, stats = measure_slowdown(engine, "Once", max_tokens=tokens, temperature=1.0, seed=0)
    assert ratio < 1.03
    assert "paused" in stats.note


def test_accurate_draft_with_target_cost_costs_under_3_percent():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER), draft_costs=TARGET_COSTS
    )
    assert measure_slowdown(engine, "Once", max_tokens=600, temperature=1.0, seed=0)[0] < 1.03


@pytest.mark.parametrize(("gains", "should_continue"), [([-2.1, -0.7], True), ([-0.4] * 7, False)])
def test_drafting_pauses_after_repeated_losses_but_not_after_one_bad_step(gains, should_continue):
    scheduler = DraftScheduler(CostFilter())
    for time_saved in gains:
        scheduler.record_step(1, time_saved)
    assert scheduler.try_resume(0) == should_continue


def test_drafting_resumes_when_it_saves_time_again():
    random_script = create_random_backend(TOKENIZER).script
    reciting_script = create_reciting_backend(TOKENIZER, ENGLISH + CODE).script
    target = ScriptedBackend(
        TOKENIZER,
        lambda token_ids: (
            random_script(token_ids) if token_ids[0] == 5 else reciting_script(token_ids)
        ),
    )
    engine = scripted.create_engine(
        target, create_reciting_backend(DRAFT_TOKENIZER, ENGLISH + CODE)
    )
    assert "paused" in engine.generate([5], max_tokens=200, temperature=1.0, seed=0).stats.note
    sources = [chunk.source for chunk in engine.stream("The light")]
    assert sources[-60:].count("draft") > 20


@pytest.mark.parametrize(("has_single_edit", "should_draft"), [(True, False), (False, True)])
def test_draft_model_runs_for_diverged_prediction_but_not_for_single_edit(
    has_single_edit, should_draft
):
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, ENGLISH),
        create_reciting_backend(DRAFT_TOKENIZER, ENGLISH),
    )
    ids = TOKENIZER.encode(ENGLISH)
    suffix_ids = ids[41:] if has_single_edit else TOKENIZER.encode(CODE)
    prediction = TOKENIZER.decode(ids[5:40]) + "#" + TOKENIZER.decode(suffix_ids)
    stats = engine.generate(ids[:5], max_tokens=60, prediction=prediction).stats
    assert (stats.draft_passes > 0) == should_draft


def test_draft_model_is_skipped_when_batch_saturates_forward_pass():
    draft = create_random_backend(TOKENIZER, noise_std=2)
    engine = scripted.create_engine(create_random_backend(TOKENIZER), draft)
    for token_count, seconds in [(16, 0.2), (24, 0.3), (40, 0.5)] * 3:
        engine.scheduler.loop.cost_model.cost_filter.record_timing(token_count, seconds)
    engine.generate_batch([[i] for i in range(1, 17)], max_tokens=4)
    assert not draft.passes


def test_draft_model_no_better_than_lookup_is_paused():
    """The draft is often correct, but lookup proposes the same tokens at no cost."""
    ids, costs = TOKENIZER.encode(ENGLISH), Costs([1, 64], [0.04, 0.3], 0.005)
    rng = np.random.default_rng(0)
    text = [t for start in rng.integers(0, len(ids) - 6, 150) for t in ids[start : start + 6]]
    target = ScriptedBackend(
        TOKENIZER,
        lambda token_ids: scripted.create_one_hot_logits(400, text[len(token_ids) - len(ids)]),
    )
    engines = (
        scripted.create_engine(
            target, create_reciting_backend(TOKENIZER, ENGLISH), draft_costs=costs
        ),
        scripted.create_engine(target),
    )
    for salt in ("warm-up", "measured"):
        drafted, lookup_only = (
            engine.generate(ids, max_tokens=400, cache_salt=salt).stats for engine in engines
        )
        assert "paused" in drafted.note
    assert drafted.decode_s < 1.03 * lookup_only.decode_s


def measure_draft_prefill(seconds_per_token, *completion_lengths):
    """Return the draft's prefill token count for each chat turn, and the last turn's stats."""
    draft = create_random_backend(TOKENIZER, noise_std=0.5)
    costs = [0.004, 0.005, 0.005 + 56 * seconds_per_token]
    costs = Costs([1, 8, 64], costs, seconds_per_token)
    engine = scripted.create_engine(create_random_backend(TOKENIZER), draft, draft_costs=costs)
    ids, prefill_counts = np.random.default_rng(0).integers(1, 400, 1500).tolist(), []
    for max_tokens in completion_lengths:
        draft.passes.clear()
        result = engine.generate(ids, max_tokens=max_tokens, temperature=0.6, seed=0)
        ids += [*result.token_ids, 5, 6, 7]
        prefill_counts.append(sum(token_count for token_count in draft.passes if token_count >= 32))
    return prefill_counts, result.stats


@pytest.mark.parametrize(
    ("seconds_per_token", "tokens", "min_count", "max_count"),
    [(0.001, 12, 64, 110), (0.001, 128, 220, 320), (0.00002, 128, 1400, 1600)],
)
def test_draft_prefill_length_scales_with_completion_length(
    seconds_per_token, tokens, min_count, max_count
):
    """The prefill may take 2% of the completion's time, at 0.1 s per token."""
    (prefill_count,), stats = measure_draft_prefill(seconds_per_token, tokens)
    assert min_count <= prefill_count <= max_count
    assert stats.tokens_per_pass > 2


def test_next_chat_turn_reuses_cached_draft_window():
    (first, second), _ = measure_draft_prefill(0.001, 128, 128)
    assert (first > 150, second) == (True, 0)


def test_draft_prefills_suffix_of_long_chat_only_once():
    draft = create_random_backend(TOKENIZER, noise_std=0.5, max_context=8192)
    engine = scripted.create_engine(create_random_backend(TOKENIZER, max_context=8192), draft)
    ids, prefill_counts = np.random.default_rng(0).integers(1, 400, 7000).tolist(), []
    for _ in range(2):
        ids += [*engine.generate(ids, max_tokens=20, method="tree,depth=1").token_ids, 5, 6, 7]
        prefill_counts.append(sum(draft.passes) - sum(prefill_counts))
    assert 1300 < prefill_counts[0] < 2100
    assert prefill_counts[1] < 60


def test_requests_with_different_salts_share_draft_passes():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), draft := create_random_backend(TOKENIZER)
    )
    options = {"max_tokens": 20, "method": "tree,depth=2,nodes=2"}
    requests = [engine.prepare_request([5], options | {"cache_salt": salt}) for salt in "abc"]
    assert {result.stats.draft_passes for result in engine.run_requests(requests)} == {
        len(draft.passes)
    }


def test_stall_in_first_draft_pass_does_not_disable_drafting():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), draft := create_random_backend(TOKENIZER)
    )
    clock, compute_logits = engine.draft.scripted._clock, draft.compute_logits

    def compute_logits_with_stall(sequences):
        clock.now += 0 if draft.passes else 5
        return compute_logits(sequences)

    draft.compute_logits = compute_logits_with_stall
    prompt = np.random.default_rng(0).integers(1, 400, 700).tolist()
    assert (
        engine.generate(prompt, max_tokens=128, temperature=0.6, seed=0).stats.tokens_per_pass > 2
    )


def create_engine_with_initial_misses(miss_count):
    """The draft is wrong for `miss_count` steps after a 1-token prompt, and then accurate."""
    target, wrong_script = create_random_backend(TOKENIZER), create_wrong_backend(TOKENIZER).script
    draft = ScriptedBackend(
        TOKENIZER, lambda ids: (wrong_script if len(ids) < 2 + miss_count else target.script)(ids)
    )
    return scripted.create_engine(
        target, draft, costs=CPU_COSTS, draft_costs=CPU_DRAFT_COSTS
    ), target


@pytest.mark.parametrize("call_index", [0, 1, 2, 5])
@pytest.mark.parametrize(
    ("owner", "name"), [(ScriptedBackend, "compute_logits"), (Translator, "translate_tokens")]
)
def test_early_stall_in_draft_pass_or_host_work_does_not_pause(
    monkeypatch, owner, name, call_index
):
    """The prompt is short, so no prefill has timed the draft before its first step."""
    engine, target = create_engine_with_initial_misses(2)
    method, call_indices = getattr(owner, name), count()

    def call_with_stall(self, *arguments):
        if self is not target and next(call_indices) == call_index:
            engine.draft.scripted._clock.now += 5
        return method(self, *arguments)

    monkeypatch.setattr(owner, name, call_with_stall)
    stats = engine.generate([1], max_tokens=40, temperature=0.7, seed=0).stats
    assert next(call_indices) > call_index
    assert (stats.note, stats.tokens_per_pass > 2) == (None, True)


def test_run_of_initial_misses_does_not_pause_accurate_draft():
    engine, _ = create_engine_with_initial_misses(7)
    stats = engine.generate([1], max_tokens=60, temperature=0.7, seed=0).stats
    assert (stats.note, stats.accepted_tokens > 25) == (None, True)


def test_fixed_node_count_does_not_pause_accurate_draft():
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER)
    )
    stats = engine.generate(
        [1], max_tokens=200, temperature=0.6, seed=0, method="tree,nodes=5"
    ).stats
    assert (stats.note, stats.tokens_per_pass > 2) == (None, True)


def test_prefill_budget_grows_with_savings_and_shrinks_when_spent():
    scheduler = DraftScheduler(CostFilter())
    base_budget = scheduler.get_prefill_budget(128)
    for _ in range(8):
        scheduler.record_step(2, time_saved=1.0)
    assert scheduler.get_prefill_budget(128) == pytest.approx(base_budget + 4)
    assert scheduler.get_prefill_budget(32) == pytest.approx((base_budget + 4) / 4)
    scheduler.record_prefill(9)
    assert scheduler.get_prefill_budget(1000) == base_budget


def test_concurrent_prefills_are_not_restarted_when_the_budget_shrinks():
    draft = create_random_backend(TOKENIZER, noise_std=0.5)
    draft.capabilities = replace(draft.capabilities, prefill_chunk=40)
    draft_costs = Costs([1, 8, 64], [0.004, 0.005, 0.061], 0.001)
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), draft, draft_costs=draft_costs
    )
    engine.generate([5], max_tokens=200, temperature=0.6, seed=0)
    compute_logits, first_chunks = draft.compute_logits, []

    def record_first_chunks(sequences):
        first_chunks.extend(sequence for sequence in sequences if not len(sequence.cache))
        return compute_logits(sequences)

    draft.compute_logits = record_first_chunks
    prompts = np.random.default_rng(0).integers(1, 400, (4, 900)).tolist()
    engine.generate_batch(prompts, max_tokens=128, temperature=0.6, seed=0)
    assert len(first_chunks) == len(prompts)
