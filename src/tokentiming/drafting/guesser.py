"""The `Guesser` protocol and the types of its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, count
from operator import sub, truediv
from typing import Protocol

from tokentiming.arrays import Array
from tokentiming.drafting.guesses import Guesses
from tokentiming.drafting.pair import Messages, Pair
from tokentiming.drafting.prompt_views import PromptViews
from tokentiming.options import Options
from tokentiming.results import Stats
from tokentiming.runtime.backend import Backend
from tokentiming.runtime.cache import Cache


class Scope:
    """A key for a `WeakKeyDictionary`. Replacing a scope frees what proposers stored under it."""


@dataclass(eq=False)
class Context:
    """One request's state, as guessers see it. Initially `token_ids` is the prompt alone."""

    token_ids: list[int]  # the target's: the prompt, then the output
    options: Options
    seed: int
    stats: Stats
    messages: Messages | None = None  # if the prompt was a chat
    views: PromptViews | None = None  # if the request has a guesser
    position: int = 0  # the next token's noise position: output bytes, at least 1 for each token
    max_depth: int = 0  # deeper draft tokens are discarded
    target_cache: Cache | None = None  # while the request runs
    draft_caches: dict[Backend, Cache] = field(default_factory=dict)  # later requests inherit them
    request_scope: Scope = field(default_factory=Scope)  # lasts as long as the KV cache
    conversation_scope: Scope = field(default_factory=Scope)  # inherited by the chat's next turn
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.token_ids)

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_tokens

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.prompt_tokens :]


@dataclass(frozen=True)
class SpeculationCosts:
    """The measured costs of speculation, in tokens that the same time would otherwise yield."""

    node_costs: Sequence[float]  # [n]: the added cost of verifying n draft tokens in the batch
    tokens_per_second: float
    base_cost: float = 0.0  # of the forward pass without draft tokens
    request_count: int = 0  # in the forward pass

    @cached_property
    def break_even_probability(self) -> float:
        """The probability below which no number of draft tokens yields its cost."""
        return min(map(truediv, self.node_costs[1:], count(1)), default=0.0)

    @cached_property
    def min_marginal_cost(self) -> float:
        """The lowest cost of one further draft token. A less probable one is never verified."""
        return min(map(sub, self.node_costs[1:], self.node_costs), default=0.0)

    def get_cost(self, node_count: int) -> float:
        """Return the cost of `node_count` draft tokens, clamped to the maximum for one pass."""
        return self.node_costs[min(node_count, len(self.node_costs) - 1)]

    def maximize_net_gain(self, probs: Sequence[float]) -> tuple[int, float]:
        """Return the node count that maximizes the net gain, and that gain in tokens.

        `probs` are the nodes' acceptance probabilities, in descending order.
        """
        expected_tokens = accumulate(probs, initial=0.0)
        net_gains = [
            expected - cost
            for expected, cost in zip(expected_tokens, self.node_costs, strict=False)
        ]
        return net_gains.index(max(net_gains)), max(net_gains)

    def select_node_count(self, probs: Sequence[float]) -> int:
        """Return the node count, at most that of `maximize_net_gain`, with the best throughput.

        High-probability nodes beyond that count can be deferred: they are as probable in the next
        step.
        """
        node_count, _ = self.maximize_net_gain(probs)
        if not self.base_cost:
            return node_count
        token_counts = accumulate(probs[:node_count], initial=float(self.request_count))
        rates = [
            n / (self.base_cost + cost)
            for n, cost in zip(token_counts, self.node_costs, strict=False)
        ]
        return rates.index(max(rates)) if max(rates) > 1 else node_count


@dataclass(frozen=True)
class VerificationResult:
    """The result of verifying one step's draft tree."""

    tree: Guesses
    logits: Array  # [1 + len(tree), vocab_size]: after the root, then after each node
    sampled_tokens: list[int]  # this step's output, already appended to the context


class Guesser(Protocol):
    """Proposes draft tokens. Without the ratio test, they affect only speed, never the output."""

    def guess(self, contexts: Sequence[Context], costs: SpeculationCosts) -> list[Guesses]:
        """Return one draft tree for each of `contexts`."""

    def learn(self, context: Context, result: VerificationResult) -> None:
        """Called after each forward pass that yields tokens. Overriding it is optional."""
        return None


type Method = Callable[[Pair], Guesser]
