"""The default method: the draft tokens of all proposers, ranked into one tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokentiming.alignment.translator import Translator
from tokentiming.alignment.warping import DEFAULT_BAND, Aligner, align
from tokentiming.drafting.draft_model.mtp import MtpRunner
from tokentiming.drafting.draft_model.runner import DraftRunner
from tokentiming.drafting.guesser import (
    Context,
    Guesser,
    Scope,
    SpeculationCosts,
    VerificationResult,
)
from tokentiming.drafting.guesses import Guesses
from tokentiming.drafting.learned_state import LearnedStates
from tokentiming.drafting.pair import Pair
from tokentiming.drafting.proposers.lookup import LookupProposer
from tokentiming.drafting.proposers.model import ModelProposer
from tokentiming.drafting.proposers.proposer import Proposer
from tokentiming.drafting.proposers.recycling import RecyclingProposer
from tokentiming.drafting.ranker import Ranker
from tokentiming.drafting.tree_builder import TreeBuilder, grow_trees


@dataclass(frozen=True)
class Tree:
    """Settings of the `tree` method. The defaults need no tuning; the rest is for experiments."""

    # draft tokens for each request and step; None adapts to measured costs
    nodes: int | None = None
    depth: int | None = None  # draft forward passes in each step; None adapts to measured costs
    band: int | None = DEFAULT_BAND
    aligner: Aligner = align
    lookup: bool = True
    recycle: bool = True
    learn: bool = True
    noise: bool = True  # whether proposers see the target's sampling noise
    int8: bool = True  # whether the draft's weights may be quantized
    mtp: bool = True  # whether the target's multi-token prediction head also proposes tokens

    def __call__(self, pair: Pair) -> "TreeGuesser":
        return TreeGuesser(self, pair)


class TreeGuesser(Guesser):
    def __init__(self, settings: Tree, pair: Pair) -> None:
        self._settings, self._pair = settings, pair
        self._proposers = list(_create_proposers(settings, pair))
        self._rankers = LearnedStates(Ranker)
        self._builders = WeakKeyDictionary[Scope, TreeBuilder]()  # from `guess` until `learn`

    def guess(self, contexts: Sequence[Context], costs: SpeculationCosts) -> list[Guesses]:
        settings, step_costs = self._settings, costs
        if settings.nodes is not None:
            step_costs = SpeculationCosts(
                [0.0] * (settings.nodes * len(contexts) + 1), step_costs.tokens_per_second
            )
        builders = [
            TreeBuilder(context, self._rankers.get_state(context), step_costs, settings.noise)
            for context in contexts
        ]
        for proposer in self._proposers:
            proposer.propose_tokens(builders, step_costs)
        grow_trees(builders, self._pair, step_costs)
        self._builders.update({builder.context.request_scope: builder for builder in builders})
        return [builder.tree for builder in builders]

    def learn(self, context: Context, result: VerificationResult) -> None:
        for proposer in self._proposers:
            proposer.observe_result(context, result)
        if (builder := self._builders.pop(context.request_scope, None)) and self._settings.learn:
            for candidates, sampled_token in builder.match_candidates(result.sampled_tokens):
                if candidates:
                    builder.ranker.update_weights(candidates, sampled_token)


def _create_proposers(settings: Tree, pair: Pair) -> Iterator[Proposer]:
    """Yield the cheapest first, since a model runs only if earlier proposers are uncertain."""
    yield LookupProposer(settings.lookup)
    if settings.recycle:
        yield RecyclingProposer()
    if settings.mtp and (mtp_head := pair.capabilities.mtp_head):
        identity = Translator(pair.vocabulary, pair.vocabulary)
        mtp_runner = MtpRunner(mtp_head, identity, pair.clock, heals_tokens=False)
        yield ModelProposer(mtp_runner, pair.clock, settings.depth)
    if draft := pair.draft:
        translator = Translator(draft.vocabulary, pair.vocabulary, settings.band, settings.aligner)
        draft_runner = DraftRunner(
            draft.get_backend(settings.int8), translator, pair.clock, heals_tokens=True
        )
        yield ModelProposer(draft_runner, pair.clock, settings.depth)
