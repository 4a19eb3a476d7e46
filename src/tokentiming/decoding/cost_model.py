"""Estimates the cost of draft tokens from the measured times of the target's forward passes."""

import numpy as np

from tokentiming.drafting.guesser import SpeculationCosts
from tokentiming.runtime.backend import ExpertRouting
from tokentiming.runtime.costs import CostFilter

MAX_NODES = 128  # in one pass, over all requests
_OPTIMISM = 1.0  # standard deviations; see `CostFilter.estimate`
_DECAY = 0.97  # for each step, in the moving average of the token rate
_NODE_COUNTS = np.arange(MAX_NODES + 1)
_MIN_NODE_COSTS = 0.01 * _NODE_COUNTS  # in tokens; the overhead outside the forward pass


class CostModel:
    """Converts forward pass time into tokens, at the measured rate of output tokens a second."""

    def __init__(self, routing: ExpertRouting | None = None) -> None:
        self.cost_filter = CostFilter(routing)
        # Maps request_count to (output tokens, elapsed time in forward passes without draft
        # tokens).
        self._step_totals: dict[int, tuple[float, float]] = {}

    def estimate_costs(self, request_count: int, token_count: int) -> SpeculationCosts:
        """Return the costs for a forward pass that has `token_count` tokens before drafting."""
        # In a batch, exploring a larger forward pass costs more and gains less.
        if (pass_costs := self.cost_filter.estimate_costs(_OPTIMISM / request_count)) is None:
            return SpeculationCosts([0.0], 0.0)
        output_count, pass_count = self._step_totals.get(request_count, (0.0, 1.0))
        base_cost = max(output_count / pass_count, request_count)
        # Prefill tokens are excluded, since they would lower the cost of a second.
        tokens_per_second = base_cost / float(pass_costs.estimate_forward_seconds(request_count))
        seconds = pass_costs.estimate_forward_seconds(token_count + _NODE_COUNTS)
        node_costs = (seconds - seconds[0]) * tokens_per_second + _MIN_NODE_COSTS
        return SpeculationCosts(node_costs.tolist(), tokens_per_second, base_cost, request_count)

    def observe_step(self, request_count: int, output_count: int, seconds: float) -> None:
        """Store `seconds` in units of plain passes, so the rate is independent of machine speed."""
        if pass_costs := self.cost_filter.estimate_costs():
            pass_count = seconds / float(pass_costs.estimate_forward_seconds(request_count))
            old_output_count, old_pass_count = self._step_totals.get(request_count, (0.0, 0.0))
            self._step_totals[request_count] = (
                _DECAY * old_output_count + output_count,
                _DECAY * old_pass_count + pass_count,
            )
