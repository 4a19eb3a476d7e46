"""Grows the draft trees of a batch, most probable node first, while nodes are worth their cost."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokentiming.drafting.candidates import NOISE, Candidates, CandidateSource, FeatureTable
from tokentiming.drafting.guesser import Context, SpeculationCosts
from tokentiming.drafting.guesses import ROOT, Guesses
from tokentiming.drafting.ngram_index import MAX_MATCH_LENGTH
from tokentiming.drafting.pair import Pair
from tokentiming.drafting.ranker import Ranker
from tokentiming.sampling import generate_centered_noise, get_noise_increment

_MIN_PROBABILITY = 1e-3


@dataclass(eq=False)
class TreeBuilder:
    """One request's draft tree in one decoding step. Costs are in the unit of `costs`."""

    context: Context
    ranker: Ranker
    costs: SpeculationCosts
    uses_noise: bool  # whether the ranker sees the target's sampling noise
    tree: Guesses = field(default_factory=Guesses)
    expects_short_edit: bool = False  # the output has just left a prediction, and may rejoin it
    verification_cost: float = 0.0  # this request's share of the target's forward pass
    _sources: list[CandidateSource] = field(default_factory=list)
    _candidates: dict[tuple[int, ...], Candidates] = field(default_factory=dict)  # by path

    def add_source(self, source: CandidateSource) -> None:
        """The source that was added first writes last, so it sees every candidate."""
        self._sources.insert(0, source)
        self._candidates.clear()

    def get_candidates(self, path: tuple[int, ...], noise_position: int) -> Candidates:
        if path not in self._candidates:
            context, temperature = self.context, self.context.options.temperature
            table = FeatureTable(temperature)
            suffix = [*context.token_ids[-MAX_MATCH_LENGTH:], *path]
            for source in self._sources:
                source.write_features(table, path, suffix)
            if temperature and self.uses_noise:
                noise = generate_centered_noise(context.seed, noise_position, table.rows)
                for row, value in zip(table.rows.values(), noise, strict=True):
                    row[NOISE] = value * min(temperature, 1.0)
            self._candidates[path] = table.to_candidates()
        return self._candidates[path]

    def estimate_miss_probability(self) -> float:
        """Return the probability that the sources so far do not lead to the next tokens."""
        probs = self.ranker.predict_probs(self.get_candidates((), self.context.position))
        return 0.0 if self.expects_short_edit else 1 - max(probs, default=0.0)

    def match_candidates(self, sampled_tokens: list[int]) -> list[tuple[Candidates | None, int]]:
        """Pair each token that the step sampled with the candidates for its position."""
        return [
            (self._candidates.get(tuple(sampled_tokens[:depth])), token)
            for depth, token in enumerate(sampled_tokens)
        ]


@dataclass(eq=False, slots=True)
class _Node:
    builder: TreeBuilder
    path: tuple[int, ...]
    probability: float  # of the whole path
    noise_position: int
    parent: "_Node | None" = None
    candidate_index: int = 0  # among the parent's candidates
    tree_index: int = ROOT  # once the node is selected

    def __lt__(self, other: "_Node") -> bool:
        return self.probability > other.probability


def grow_trees(builders: Sequence[TreeBuilder], pair: Pair, costs: SpeculationCosts) -> None:
    """Fill in each builder's `tree` and costs."""
    roots = [_Node(builder, (), 1.0, builder.context.position) for builder in builders]
    heap = [child for root in roots for child in _expand_node(root, pair)]
    heapq.heapify(heap)
    ranked: list[_Node] = []
    while heap and _can_break_even(heap[0].probability, len(ranked), costs):
        node = heapq.heappop(heap)
        ranked.append(node)
        for child in _expand_node(node, pair):
            heapq.heappush(heap, child)
    selected_count = costs.select_node_count([node.probability for node in ranked])
    for node in ranked[:selected_count]:
        parent = node.parent
        assert parent is not None
        candidates = node.builder.get_candidates(parent.path, parent.noise_position)
        source_name = candidates.get_source_name(node.candidate_index)
        node.tree_index = node.builder.tree.add(node.path[-1], parent.tree_index, source_name)
    for builder in builders:
        builder.verification_cost = costs.base_cost / max(costs.request_count, 1)
        builder.verification_cost += (
            costs.get_cost(selected_count) * len(builder.tree) / max(selected_count, 1)
        )


def _can_break_even(probability: float, node_count: int, costs: SpeculationCosts) -> bool:
    """Whether some number of further nodes of this `probability` would yield their cost."""
    current_cost = costs.node_costs[node_count]
    return any(
        probability * added_count > cost - current_cost
        for added_count, cost in enumerate(costs.node_costs[node_count + 1 :], 1)
    )


def _expand_node(node: _Node, pair: Pair) -> Iterator[_Node]:
    context = node.builder.context
    if len(node.path) >= context.max_depth:
        return
    candidates = node.builder.get_candidates(node.path, node.noise_position)
    probs = node.builder.ranker.predict_probs(candidates)
    min_probability = max(_MIN_PROBABILITY, node.builder.costs.min_marginal_cost)
    ranked = sorted(range(len(probs)), key=probs.__getitem__, reverse=True)
    for index in ranked[: pair.capabilities.max_children]:
        token, probability = candidates.tokens[index], probs[index] * node.probability
        if probability <= min_probability:
            return
        if token not in context.options.end_token_ids:  # no logits are needed after an end token
            position = node.noise_position + get_noise_increment(
                pair.vocabulary.get_token_bytes(token)
            )
            yield _Node(node.builder, (*node.path, token), probability, position, node, index)
