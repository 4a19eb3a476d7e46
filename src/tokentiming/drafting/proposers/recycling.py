"""Proposes the target's top tokens from earlier passes (Token Recycling, Luo et al., 2024)."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from tokentiming.drafting.candidates import RECYCLED, RECYCLING_ORDERS, FeatureTable
from tokentiming.drafting.guesser import Context, SpeculationCosts, VerificationResult
from tokentiming.drafting.guesses import ROOT
from tokentiming.drafting.learned_state import LearnedStates
from tokentiming.drafting.tree_builder import TreeBuilder
from tokentiming.sampling import get_top_k_probs

_TOP_K = 5
_MAX_ENTRIES = 1 << 15


class RecyclingProposer:
    def __init__(self) -> None:
        self._tables = LearnedStates(_TopTokenTable)

    def propose_tokens(self, builders: Sequence[TreeBuilder], costs: SpeculationCosts) -> None:
        for builder in builders:
            builder.add_source(self._tables.get_state(builder.context))

    def observe_result(self, context: Context, result: VerificationResult) -> None:
        """Store the top tokens after every verified node, the accepted nodes last."""
        table, tree = self._tables.get_state(context), result.tree
        end = len(context.token_ids) - len(result.sampled_tokens)
        suffixes = {ROOT: tuple(context.token_ids[max(0, end - RECYCLING_ORDERS[-1]) : end])}
        for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
            suffixes[node] = (*suffixes[parent], token)
        accepted = tree.match_path(result.sampled_tokens)
        top_tokens = get_top_k_probs(result.logits, _TOP_K)
        for node in sorted(suffixes, key=accepted.__contains__):
            for order in RECYCLING_ORDERS if top_tokens[1 + node] else ():
                table.update_entry(suffixes[node][-order:], top_tokens[1 + node])


class _TopTokenTable:
    """Maps an n-gram to a moving average of the target's top probabilities after it."""

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[int, ...], dict[int, float]]()

    def write_features(self, table: FeatureTable, path: Sequence[int], suffix: list[int]) -> None:
        for index, order in enumerate(RECYCLING_ORDERS):
            column = RECYCLED + 2 * index
            for token, probability in self._entries.get(tuple(suffix[-order:]), {}).items():
                table.rows[token][column : column + 2] = 1, math.sqrt(probability)

    def update_entry(self, ngram: tuple[int, ...], probs: dict[int, float]) -> None:
        if old_probs := self._entries.pop(ngram, None):
            mixed = {
                t: 0.6 * old_probs.get(t, 0) + 0.4 * probs.get(t, 0) for t in old_probs | probs
            }
            probs = {t: mixed[t] for t in sorted(mixed, key=lambda t: -mixed[t])[:_TOP_K]}
        self._entries[ngram] = probs
        if len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)
