"""The choice of draft size, on a simulated clock."""

import pytest

from tests.support import scripted
from tests.support.scripted import (
    TARGET_COSTS,
    ScriptedBackend,
    create_random_backend,
    create_reciting_backend,
    measure_slowdown,
)
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming.decoding.cost_model import CostModel
from tokentiming.drafting.guesser import SpeculationCosts
from tokentiming.runtime.costs import Costs

TOKENIZER, DRAFT_TOKENIZER = train_tokenizer(400), train_tokenizer(320)


def test_lookup_speeds_up_copying_after_random_text():
    random_script, copied_ids = create_random_backend(TOKENIZER).script, TOKENIZER.encode(ENGLISH)

    def compute_logits(token_ids):
        return (
            random_script(token_ids)
            if token_ids[0] == 5
            else scripted.create_one_hot_logits(400, copied_ids[len(token_ids) % len(copied_ids)])
        )

    engine = scripted.create_engine(ScriptedBackend(TOKENIZER, compute_logits))
    options = {"max_tokens": 150, "temperature": 1.0, "seed": 0}
    assert measure_slowdown(engine, [5], **options)[0] < 1.03
    assert measure_slowdown(engine, copied_ids, **options)[0] < 0.25


def test_nearly_correct_prediction_yields_long_drafts():
    engine = scripted.create_engine(create_reciting_backend(TOKENIZER, ENGLISH))
    prediction = ENGLISH[9:].replace("violent", "fierce")
    ratio, stats = measure_slowdown(engine, ENGLISH[:9], prediction=prediction)
    assert ratio < 0.2
    assert stats.tokens_per_pass > 6


def test_edit_wastes_few_draft_tokens_when_tokens_are_expensive():
    high_costs = Costs([1, 2, 4, 12, 48], [0.043, 0.048, 0.065, 0.17, 0.65], reading_s=0.013)
    ids, rejected_counts = DRAFT_TOKENIZER.encode(ENGLISH), []
    for edit_index in range(20, 200, 20):
        engine = scripted.create_engine(
            create_reciting_backend(DRAFT_TOKENIZER, ENGLISH), costs=high_costs
        )
        prediction = (
            f"{DRAFT_TOKENIZER.decode(ids[:edit_index])}#"
            f"{DRAFT_TOKENIZER.decode(ids[edit_index + 1 :])}"
        )
        stats = engine.generate(ids[:5], max_tokens=220, prediction=prediction).stats
        rejected_counts.append(stats.drafted_tokens - stats.accepted_tokens)
    assert max(rejected_counts) < 20


def test_tree_size_decreases_with_batch_size():
    def measure_draft_tokens_per_pass(batch_size):
        engine = scripted.create_engine(
            create_random_backend(TOKENIZER), create_random_backend(TOKENIZER, noise_std=2)
        )
        stats = [
            r.stats
            for r in engine.generate_batch([[i] for i in range(1, batch_size + 1)], max_tokens=60)
        ]
        return sum(s.drafted_tokens for s in stats) / sum(s.target_passes for s in stats)

    assert measure_draft_tokens_per_pass(1) > 4
    assert measure_draft_tokens_per_pass(16) < 1


def test_fastest_size_excludes_probable_tokens_that_lower_throughput():
    # The first three draft tokens add no cost; each later one is above break-even.
    extra_costs = [0, 0, 0, 0, 0.9, 1.8, 2.7]
    costs = SpeculationCosts(extra_costs, tokens_per_second=10, base_cost=1.0, request_count=1)
    assert (costs.maximize_net_gain([0.99] * 6)[0], costs.select_node_count([0.99] * 6)) == (6, 3)


def test_non_speculative_requests_do_not_lower_time_cost():
    engine = scripted.create_engine(
        create_reciting_backend(TOKENIZER, ENGLISH),
        create_reciting_backend(DRAFT_TOKENIZER, ENGLISH),
    )
    rates = []
    for method in ("tree", "none"):
        engine.generate("The light", max_tokens=60, method=method)
        costs = engine.scheduler.loop.cost_model.estimate_costs(1, 1)
        rates.append(costs.base_cost)
    assert 2 < rates[0] == rates[1]
    # The `none` request timed a non-speculative pass, so the cost per second is now accurate.
    assert costs.tokens_per_second == pytest.approx(rates[0] / TARGET_COSTS.seconds[0], rel=0.02)


def test_draft_token_cost_is_not_lower_during_prefill():
    cost_model = CostModel()
    for token_count in [8, 16, 56, 64] * 9:
        cost_model.cost_filter.record_timing(token_count, token_count * 0.01)
    assert cost_model.estimate_costs(8, 56).get_cost(8) == pytest.approx(
        cost_model.estimate_costs(8, 8).get_cost(8), rel=0.15
    )
