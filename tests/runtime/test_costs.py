"""The cost model, on synthetic timings with known true costs."""

import numpy as np
import pytest

from tokentiming.runtime.backend import ExpertRouting
from tokentiming.runtime.costs import CostFilter, Costs

TRUE_COSTS = Costs([1, 6, 12], [0.1, 0.11, 0.2], 0.0)


def create_trained_filter(loads=(1, 1, 1)):
    cost_filter = CostFilter()
    for load in loads:
        for token_count in [1, 6, 12] * 10:
            cost_filter.record_timing(
                token_count, TRUE_COSTS.estimate_forward_seconds(token_count) * load
            )
    return cost_filter


def test_estimate_is_none_before_first_observation():
    assert CostFilter().estimate_costs() is None


def test_estimate_tracks_load_and_ignores_outlier():
    cost_filter = create_trained_filter((1, 1, 1, 1.5))
    cost_filter.record_timing(6, 5.0)
    np.testing.assert_allclose(
        cost_filter.estimate_costs().estimate_forward_seconds([1, 6, 12]),
        [0.15, 0.165, 0.3],
        rtol=0.1,
    )


@pytest.mark.parametrize("load", [0.4, 2.5])
def test_load_observed_at_one_size_scales_all_sizes(load):
    cost_filter = create_trained_filter()
    for _ in range(30):
        cost_filter.record_timing(6, 0.11 * load)
    expected = TRUE_COSTS.estimate_forward_seconds([1, 6, 12]) * load
    np.testing.assert_allclose(
        cost_filter.estimate_costs().estimate_forward_seconds([1, 6, 12]), expected, rtol=0.15
    )


def test_optimistic_estimate_decreases_for_long_unobserved_size():
    cost_filter = create_trained_filter()
    initial_estimate = cost_filter.estimate_costs(exploration_weight=1).estimate_forward_seconds(12)
    for _ in range(500):
        cost_filter.record_timing(6, 0.11)
    assert (
        cost_filter.estimate_costs(exploration_weight=1).estimate_forward_seconds(12)
        < 0.92 * initial_estimate
    )
    assert cost_filter.estimate_costs().estimate_forward_seconds(12) == pytest.approx(0.2, rel=0.05)


def test_estimated_cost_is_monotonic_in_token_count():
    rng, cost_filter = np.random.default_rng(0), CostFilter()
    for _ in range(300):
        cost_filter.record_timing(int(rng.integers(1, 600)), rng.choice([0, 1e-4, 0.1, 50]))
        seconds = cost_filter.estimate_costs(exploration_weight=1).estimate_forward_seconds(
            np.arange(1, 700)
        )
        assert np.isfinite(seconds).all()
        assert (np.diff(seconds) >= -1e-12 * seconds[1:]).all()


def test_moe_prior_cost_reflects_newly_activated_experts():
    def estimate_second_token_cost(routing):
        cost_filter = CostFilter(routing)
        cost_filter.record_timing(1, 1.0)
        return float(cost_filter.estimate_costs().estimate_forward_seconds(2)) - 1

    assert estimate_second_token_cost(None) < 0.03
    # Experts are 60% of the weights read per token; 15 in 16 of the second token's are new.
    assert estimate_second_token_cost(ExpertRouting(0.6, 1 / 16)) == pytest.approx(
        0.6 * 15 / 16, abs=0.03
    )
