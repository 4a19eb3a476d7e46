"""Expands the draft's most probable branches, and merges them into a trie of target tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokentiming.arrays import Array
from tokentiming.drafting.draft_model.runner import (
    CONSTRAINT_BIAS,
    DraftNode,
    DraftRunner,
    DraftState,
)
from tokentiming.sampling import (
    generate_centered_noise,
    get_noise_increment,
    get_token_probs,
    get_top_k_probs,
)

# Chosen by replay; docs/benchmarks.md has the method.
INVERSE_TEMPERATURE = 1.3  # the draft underestimates the acceptance rate of its top token
NOISE_WEIGHT = 0.7  # scales the target's sampling noise in the draft's logits
MAX_CHILDREN = 6  # of one draft node
MAX_FRONTIER_SIZE = 3  # nodes that one step expands
MIN_PROBABILITY = 0.01  # less probable branches are not re-encoded
RETAIN_RATIO = 0.25  # retain a node only if prob >= RETAIN_RATIO * break_even_probability
EXPAND_RATIO = 0.7  # expand a node only if prob >= EXPAND_RATIO * break_even_probability
NON_CANONICAL_PROBABILITY = 0.03  # that the target samples a non-canonical tokenization
# A healing token that ends inside the text needs this probability, and is then scaled by this
# weight, since the draft rarely continues it with the rest of the text.
MIN_PREFIX_PROBABILITY, PREFIX_WEIGHT = 0.5, 3e-5


@dataclass(eq=False)
class ProxyNode:
    """A target token re-encoded from the draft's text, with its transferred probability."""

    origins: dict[DraftNode, float] = field(default_factory=dict)
    children: dict[int, "ProxyNode"] = field(default_factory=dict)

    @property
    def prob(self) -> float:
        return sum(self.origins.values()) if self.origins else 1.0


class DraftTree:
    """One request's draft tokens in one step. A node's `prob` is that of its whole branch."""

    def __init__(
        self,
        runner: DraftRunner,
        state: DraftState,
        logits: Array,
        uses_noise: bool,
        break_even_probability: float,
    ) -> None:
        """`break_even_probability` is the minimum at which a draft token yields its cost."""
        self._break_even_probability = break_even_probability
        self._min_probability = max(MIN_PROBABILITY, break_even_probability * RETAIN_RATIO)
        self.state = state
        self._runner, self._vocabulary = runner, runner.translator.draft
        self._temperature = state.context.options.temperature if uses_noise else 0
        self.nodes: list[DraftNode] = []
        self._unexpanded: list[DraftNode] = []
        healed_nodes, unhealed_prob = self._heal_tokens(logits)
        (top_k_probs,) = _get_top_tokens(logits[-1:])
        self._add_nodes(healed_nodes + self._create_children(None, top_k_probs, unhealed_prob))

    def select_frontier(self) -> list[DraftNode]:
        """Return the nodes that the next draft forward pass should expand."""
        max_depth = min(self.state.max_depth, 4 * self.state.context.max_depth)
        self._unexpanded.sort(key=lambda node: -node.prob)
        if self._runner.backend.capabilities.max_children is not None:
            del self._unexpanded[1:]
        candidates = (
            node
            for node in self._unexpanded[:MAX_FRONTIER_SIZE]
            if node.prob >= self._break_even_probability * EXPAND_RATIO
        )
        return [node for node in candidates if node.depth < max_depth]

    def expand_nodes(self, nodes: Sequence[DraftNode], logits: Array) -> None:
        self._unexpanded = [node for node in self._unexpanded if node not in nodes]
        for node, row in zip(nodes, logits, strict=True):
            if suffix := node.pending_bytes:
                row[self._find_matching_tokens(suffix, int(row.argmax()))] += CONSTRAINT_BIAS
        for node, top_k_probs in zip(nodes, _get_top_tokens(logits), strict=True):
            self._add_nodes(self._create_children(node, top_k_probs, node.prob))

    def to_proxies(self) -> ProxyNode:
        """Re-encode and align each branch, and transfer its probabilities into one trie."""
        root, parents = ProxyNode(), {node.parent for node in self.nodes}
        for leaf in (node for node in self.nodes if node not in parents):
            branch, proxy_node = leaf.get_branch(), root
            proxy = self._runner.translate_branch(self.state, branch)
            discount = 1 if proxy.is_canonical else NON_CANONICAL_PROBABILITY
            for token, origin in zip(proxy.ids, proxy.origins, strict=True):
                node = branch[origin]
                proxy_node = proxy_node.children.setdefault(token, ProxyNode())
                proxy_node.origins[node] = node.prob * discount
        return root

    def _find_matching_tokens(self, suffix: bytes, top_token: int) -> list[int]:
        """Return the tokens that may follow a branch that has `suffix` left to regenerate.

        A short prefix of it costs another forward pass, so it must be the draft's `top_token`.
        """
        prefix_ids = self._vocabulary.find_prefix_tokens(suffix)
        prefix_ids = [token for token in prefix_ids if token in (top_token, prefix_ids[-1])]
        return prefix_ids + self._vocabulary.find_tokens_extending(suffix)

    def _add_nodes(self, nodes: list[DraftNode]) -> None:
        self.nodes += (node for node in nodes if node.pending_bytes is None)
        self._unexpanded += filter(self._runner.can_expand, nodes)

    def _create_children(
        self, parent: DraftNode | None, top_k_probs: dict[int, float], parent_prob: float
    ) -> list[DraftNode]:
        tokens, probs = list(top_k_probs), list(top_k_probs.values())
        if self._temperature and not (parent and parent.pending_bytes):
            probs = self._apply_target_noise(parent, tokens, probs)
        ranked = sorted(zip(probs, tokens, strict=True), reverse=True)[:MAX_CHILDREN]
        return [
            self._runner.create_node(self.state, parent, token, prob * parent_prob)
            for rank, (prob, token) in enumerate(ranked)
            if prob * parent_prob >= self._min_probability
            or (rank == 0 and parent_prob >= self._min_probability)
        ]

    def _apply_target_noise(
        self, parent: DraftNode | None, ids: list[int], probs: list[float]
    ) -> list[float]:
        """Return `probs` conditioned on the Gumbel noise that the target adds after `parent`."""
        context, branch = self.state.context, parent.get_branch() if parent else []
        position = context.position + sum(get_noise_increment(node.added_bytes) for node in branch)
        target_ids = [self._runner.translator.draft_to_target_id[token] for token in ids]
        noise = generate_centered_noise(context.seed, position, target_ids)
        noise_scale = min(self._temperature, 1) * NOISE_WEIGHT
        weights = [
            prob if target_id < 0 else prob * math.exp(noise_scale * value)
            for prob, target_id, value in zip(probs, target_ids, noise, strict=True)
        ]
        total = sum(weights) + max(1 - sum(probs), 1e-9)  # the other tokens get no noise
        return [weight / total for weight in weights]

    def _heal_tokens(self, logits: Array) -> tuple[list[DraftNode], float]:
        """Token healing: propose other tokens that match the bytes of the draft's last few tokens.

        A token may extend past the text, or end inside it, and then `expand_nodes` constrains its
        children to the remaining bytes. Also returns the probability that no token is replaced.
        """
        state, vocabulary = self.state, self._vocabulary
        nodes: list[DraftNode] = []
        unhealed_prob = 1.0  # of the current tokens, from the one being replaced to the last
        for count, suffix in enumerate(state.healing_suffixes, 1):
            prefix_ids = vocabulary.find_prefix_tokens(suffix)
            extension_ids = vocabulary.find_tokens_extending(suffix) if suffix else []
            token_ids = [*prefix_ids, *extension_ids, state.transcript.ids[-count]]
            probs = get_token_probs(logits[-1 - count], token_ids, INVERSE_TEMPERATURE)
            # The later bytes are assumed to be as probable as they are after the current token.
            prefix_weight = PREFIX_WEIGHT * (unhealed_prob + sum(node.prob for node in nodes))
            for index in range(len(prefix_ids)):
                probs[index] *= prefix_weight if probs[index] > MIN_PREFIX_PROBABILITY else 0
            current_token_prob = float(probs[-1]) + 1e-30
            unhealed_prob *= current_token_prob
            for node in nodes:
                node.prob *= current_token_prob
            (indices,) = (probs[:-1] > MIN_PROBABILITY * unhealed_prob).nonzero()
            nodes += (
                self._runner.create_node(state, None, token_ids[index], float(probs[index]), count)
                for index in sorted(indices.tolist(), key=lambda i: -probs[i])[:MAX_CHILDREN]
            )
        weights = [
            1
            if self._runner.translate_branch(state, [n]).is_canonical
            else NON_CANONICAL_PROBABILITY
            for n in nodes
        ]
        total = unhealed_prob + sum(
            node.prob * weight for node, weight in zip(nodes, weights, strict=True)
        )
        for node, weight in zip(nodes, weights, strict=True):
            node.prob *= weight / total
        return [node for node in nodes if node.prob >= self._min_probability], unhealed_prob / total


def _get_top_tokens(logits: Array) -> list[dict[int, float]]:
    # Twice MAX_CHILDREN, since the noise may promote lower-ranked tokens.
    return get_top_k_probs(logits, 2 * MAX_CHILDREN, INVERSE_TEMPERATURE)
