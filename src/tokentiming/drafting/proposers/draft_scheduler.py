"""The drafting policy: a model's forward pass runs if it should save more time than it takes.

The expected saving is that of a typical model. So the scheduler also measures the real saving, and
pauses a model that loses time. Costs are in tokens, as in `SpeculationCosts`.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from tokentiming.drafting.guesser import SpeculationCosts
from tokentiming.drafting.tree_builder import TreeBuilder
from tokentiming.runtime.costs import CostFilter, Costs

_TOP_TOKEN_PROBABILITY = 0.6  # of a typical model's best token after a node
_TYPICAL_DEPTH = 2  # of the chain that a typical model contributes to a step
_TYPICAL_PASS_COST = 0.15  # of a typical model's forward pass, relative to the target's
_HOST_TIME_WINDOW = 9  # steps in the median of the host time
_STALL_RATIO = 1.5  # time beyond this multiple of the prediction is a stall, not the model's cost

_FIRST_ALLOWANCE, _LATER_ALLOWANCE = 2.75, 1.0  # what a trial may lose, beyond what chance explains
_MAX_BALANCE = 20.0  # so that old savings cannot hide a model that has stopped helping
_RETRY_BUDGET_PER_TOKEN = 0.015  # funds new trials of a paused model
_DECAY_PER_TOKEN = 0.995  # of a trial's statistics

# Lookup covers the whole prompt, so a model needs only a suffix, though more context helps it. For
# a typical answer, its prefill may take a fraction of the answer's time and of its past savings.
_TYPICAL_ANSWER_LENGTH, _PREFILL_FRACTION, _SAVINGS_FRACTION = 128, 0.02, 0.5


@dataclass
class _Trial:
    """The time saved from when the model starts, or resumes, until it is paused."""

    balance: float  # the allowance plus the time saved
    step_count: float = 0.0
    mean: float = 0.0  # of the time saved in one step
    variance: float = 0.0  # of `balance`

    @property
    def margin(self) -> float:
        """The loss that remains until `balance` is negative by two standard deviations."""
        return self.balance + 2 * math.sqrt(self.variance)

    @property
    def has_failed(self) -> bool:
        return self.margin <= 0

    def record_step(self, token_count: int, time_saved: float) -> None:
        decay = _DECAY_PER_TOKEN**token_count
        self.balance = min(self.balance + time_saved, _MAX_BALANCE)
        self.step_count = self.step_count * decay + 1
        deviation = time_saved - self.mean
        self.mean += deviation / self.step_count
        self.variance = self.variance * decay + deviation * (time_saved - self.mean)


class DraftScheduler:
    """Schedules one model for all requests."""

    def __init__(self, cost_filter: CostFilter) -> None:
        """`cost_filter` has the timings of the model's forward passes."""
        self._cost_filter = cost_filter
        # As of the model's last step. Earlier timings are dominated by first-use costs.
        self._timings: Costs | None = None
        # For each forward pass: expanding, re-encoding and aligning.
        self._host_seconds = deque([0.0], maxlen=_HOST_TIME_WINDOW)
        self._trial, self._retry_budget = _Trial(_FIRST_ALLOWANCE), -_FIRST_ALLOWANCE
        self._unspent_savings = 0.0  # the time saved, less the cost of prefills

    @property
    def max_pass_count(self) -> int:
        """The limit on a step's forward passes: one for each token of the trial's margin.

        The first pass shows whether the model helps, and further ones raise the cost of a miss. So
        a small margin lasts for many steps, and a short run of misses cannot exhaust it.
        """
        return max(math.floor(self._trial.margin), 1)

    def select_requests(
        self, builders: Sequence[TreeBuilder], costs: SpeculationCosts
    ) -> list[TreeBuilder]:
        """Return the requests whose first forward pass saves the most time.

        The model helps a request only if the other proposers miss its next token.
        """
        miss_probs = {builder: builder.estimate_miss_probability() for builder in builders}
        ranked = sorted(builders, key=miss_probs.__getitem__, reverse=True)
        savings, miss_total = [0.0], 0.0
        for count, builder in enumerate(ranked, 1):
            miss_total += miss_probs[builder]
            typical_probs = [
                _TOP_TOKEN_PROBABILITY ** (1 + node // count)
                for node in range(_TYPICAL_DEPTH * count)
            ]
            benefit = costs.maximize_net_gain(typical_probs)[1] * miss_total / count
            # Capped, since a model that never ran again could not correct a slow timing.
            cost = min(self._estimate_pass_cost(count, costs), _TYPICAL_PASS_COST * costs.base_cost)
            savings.append(benefit - cost)
        return ranked[: savings.index(max(savings))]

    def should_expand(
        self, node_probs: list[float], frontier_probs: list[float], costs: SpeculationCosts
    ) -> bool:
        """Whether a typical child for each frontier node saves the time of a forward pass."""
        child_probs = [prob * _TOP_TOKEN_PROBABILITY for prob in frontier_probs]
        benefit = costs.maximize_net_gain(sorted(node_probs + child_probs, reverse=True))[1]
        benefit -= costs.maximize_net_gain(sorted(node_probs, reverse=True))[1]
        return benefit > self._estimate_pass_cost(len(frontier_probs), costs)

    def try_resume(self, prefill_cost: float) -> bool:
        """Return whether the model is active.

        A paused model resumes once the retry budget covers its loss, a new allowance, and the
        `prefill_cost` of the text that it missed.
        """
        cost = _LATER_ALLOWANCE - self._trial.balance + prefill_cost
        if self._trial.has_failed and self._retry_budget >= cost:
            self._trial, self._retry_budget = _Trial(_LATER_ALLOWANCE), self._retry_budget - cost
        return not self._trial.has_failed

    def get_prefill_budget(self, remaining_tokens: int) -> float:
        budget_per_token = (
            _PREFILL_FRACTION + _SAVINGS_FRACTION * self._unspent_savings / _TYPICAL_ANSWER_LENGTH
        )
        return budget_per_token * min(remaining_tokens, _TYPICAL_ANSWER_LENGTH)

    def record_prefill(self, cost: float) -> None:
        """Deduct `cost`, so that long prefills continue only while the model saves time."""
        self._unspent_savings = max(self._unspent_savings - cost, 0)

    def record_passes(
        self, token_counts: list[int], seconds: float, host_seconds: float, costs: SpeculationCosts
    ) -> float:
        """Return the cost of a step's forward passes, which took `seconds` with their host work.

        A stall, such as a lazily built table or a graph capture, is excluded. It would distort the
        timings that include it, so it is detected with the prediction from before the step.
        """
        predicted_cost = sum(self._estimate_pass_cost(count, costs) for count in token_counts)
        self._timings = self._cost_filter.estimate_costs()
        self._host_seconds.append(host_seconds / len(token_counts))
        return min(seconds * costs.tokens_per_second, _STALL_RATIO * predicted_cost)

    def record_step(self, token_count: int, time_saved: float | None) -> None:
        """`time_saved` is None if the model did not run in this step."""
        if time_saved is not None:
            self._trial.record_step(token_count, time_saved)
            self._unspent_savings = min(max(self._unspent_savings + time_saved, 0), _MAX_BALANCE)
        if self._trial.has_failed or self._retry_budget < _MAX_BALANCE:
            self._retry_budget += token_count * _RETRY_BUDGET_PER_TOKEN

    def _estimate_pass_cost(self, token_count: int, costs: SpeculationCosts) -> float:
        if self._timings is None:
            return _TYPICAL_PASS_COST * costs.base_cost
        forward_seconds = float(self._timings.estimate_forward_seconds(token_count))
        return (forward_seconds + median_low(self._host_seconds)) * costs.tokens_per_second


def estimate_baseline_cost(builder: TreeBuilder, model: str, sampled_tokens: list[int]) -> float:
    """Return what a step's tokens would have cost without `model`.

    A token that another proposer has costs only its verification. Any other costs a forward pass.
    """
    costs, node_count, miss_count = builder.costs, 0, 0
    for candidates, sampled_token in builder.match_candidates(sampled_tokens):
        proposed_tokens = []
        if candidates:
            others = candidates.remove_model(model)
            probs = zip(others.tokens, builder.ranker.predict_probs(others), strict=True)
            proposed_tokens = [
                token for token, prob in probs if prob > costs.break_even_probability
            ]
        node_count += len(proposed_tokens)
        miss_count += sampled_token not in proposed_tokens
    return (
        node_count * costs.break_even_probability
        + miss_count * costs.base_cost / costs.request_count
    )
