"""Proposes tokens from a draft model or an MTP head, if its forward passes save time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokentiming.drafting.candidates import MODEL_COLUMNS, FeatureTable
from tokentiming.drafting.draft_model.draft_tree import DraftTree, ProxyNode
from tokentiming.drafting.draft_model.runner import DraftRunner, DraftState
from tokentiming.drafting.guesser import Context, Scope, SpeculationCosts, VerificationResult
from tokentiming.drafting.pair import Clock
from tokentiming.drafting.proposers.draft_scheduler import DraftScheduler, estimate_baseline_cost
from tokentiming.drafting.tree_builder import TreeBuilder

_MAX_DEPTH = 16


class ModelProposer:
    def __init__(self, runner: DraftRunner, clock: Clock, depth: int | None) -> None:
        """With a `depth`, the model runs that many forward passes, regardless of cost."""
        self._runner, self._clock, self._depth = runner, clock, depth
        self._scheduler = DraftScheduler(runner.cost_filter)
        # From `propose_tokens` to `observe_result`: the builder, and the model's cost.
        self._pending = WeakKeyDictionary[Scope, tuple[TreeBuilder, float]]()

    def propose_tokens(self, builders: Sequence[TreeBuilder], costs: SpeculationCosts) -> None:
        selected = builders if self._depth else []
        if self._depth is None:
            selected = self._scheduler.select_requests(builders, costs)
        ready_builders = {
            state: builder
            for builder in selected
            if (state := self._prepare_state(builder.context, costs, len(builders) > 1))
        }
        if ready_builders:
            cost = self._draft_trees(ready_builders, costs) / len(ready_builders)
            for builder in ready_builders.values():
                self._pending[builder.context.request_scope] = builder, cost

    def observe_result(self, context: Context, result: VerificationResult) -> None:
        builder, model_cost = self._pending.pop(context.request_scope, (None, 0.0))
        tokens, time_saved = result.sampled_tokens, None
        if builder and self._is_adaptive(builder.costs):
            baseline_cost = estimate_baseline_cost(builder, self._runner.source, tokens)
            time_saved = baseline_cost - builder.verification_cost - model_cost
        self._scheduler.record_step(len(tokens), time_saved)

    def _is_adaptive(self, costs: SpeculationCosts) -> bool:
        """False if the user has fixed `depth` or `nodes`. The model is then never paused."""
        return self._depth is None and costs.base_cost > 0

    def _prepare_state(
        self, context: Context, costs: SpeculationCosts, is_batch: bool
    ) -> DraftState | None:
        """Return None if the model is paused or still prefilling.

        In a batch, the prefill takes one forward pass in each step, so that no stream stalls.
        """
        runner, scheduler, rate = self._runner, self._scheduler, costs.tokens_per_second
        state = runner.sync_state(context, max_passes=0)
        is_continued, state.is_prefilling = state.is_prefilling, False
        if self._is_adaptive(costs):
            if not is_continued:  # a new window would discard the prefill so far
                runner.limit_prefill(state, scheduler.get_prefill_budget(context.max_depth) / rate)
            prefill_cost = runner.estimate_prefill_seconds(state) * rate
            if not scheduler.try_resume(prefill_cost):
                context.stats.note = f"{runner.display_name} was paused, since it saved no time"
                return None
            scheduler.record_prefill(0 if is_continued else prefill_cost)
        if not state.is_ready:
            runner.prefill_window(state, max_passes=1 if is_batch else math.inf)
        state.is_prefilling = not state.is_ready
        return state if state.is_ready else None

    def _draft_trees(
        self, builders: dict[DraftState, TreeBuilder], costs: SpeculationCosts
    ) -> float:
        """Add the model's tree to each builder, and return the cost of that."""
        runner, start, forward_start = self._runner, self._clock(), self._runner.forward_seconds
        token_counts = [sum(len(state.uncached_tokens) for state in builders)]  # of each pass
        trees = [
            DraftTree(runner, state, rows, builders[state].uses_noise, costs.break_even_probability)
            for state, rows in zip(builders, runner.run_first_step(list(builders)), strict=True)
        ]
        max_pass_count = self._depth or _MAX_DEPTH
        if self._is_adaptive(costs):
            max_pass_count = min(max_pass_count, self._scheduler.max_pass_count)
        while len(token_counts) < max_pass_count and (count := self._expand_trees(trees, costs)):
            token_counts.append(count)
        for tree in trees:
            builders[tree.state].add_source(_ProxySource(runner.source, tree.to_proxies()))
        seconds = self._clock() - start
        host_seconds = seconds - (runner.forward_seconds - forward_start)
        return self._scheduler.record_passes(token_counts, seconds, host_seconds, costs)

    def _expand_trees(self, trees: list[DraftTree], costs: SpeculationCosts) -> int:
        """Expand every frontier in one forward pass, if that saves time. Return the node count."""
        frontiers = {tree: nodes for tree in trees if (nodes := tree.select_frontier())}
        frontier_probs = [node.prob for nodes in frontiers.values() for node in nodes]
        node_probs = [node.prob for tree in trees for node in tree.nodes]
        if not frontiers or not (
            self._depth or self._scheduler.should_expand(node_probs, frontier_probs, costs)
        ):
            return 0
        logits = self._runner.run_step([tree.state for tree in frontiers], list(frontiers.values()))
        for (tree, nodes), rows in zip(frontiers.items(), logits, strict=True):
            tree.expand_nodes(nodes, rows)
        return len(frontier_probs)


@dataclass(frozen=True)
class _ProxySource:
    """A model's draft tree, re-encoded as a trie of target tokens."""

    model: str  # a key of MODEL_COLUMNS
    root: ProxyNode

    def write_features(self, table: FeatureTable, path: Sequence[int], suffix: list[int]) -> None:
        node = self.root
        for token in path:
            if token not in node.children:
                return
            node = node.children[token]
        if node.children:
            table.models.append(self.model)
        for token, child in node.children.items():
            prob = min(1.0, child.prob / node.prob)
            table.rows[token][MODEL_COLUMNS[self.model]] = 1, math.log(max(prob, 1e-4)) / 2, prob
