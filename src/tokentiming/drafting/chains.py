"""The paper's method and its two baselines. Each drafts one chain of fixed length."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tokentiming.alignment.translator import Translator
from tokentiming.alignment.warping import DEFAULT_BAND, Aligner, align
from tokentiming.arrays import Array, Floats, to_host
from tokentiming.drafting.draft_model.runner import DraftNode, DraftRunner, DraftState
from tokentiming.drafting.guesser import Context, Guesser, SpeculationCosts
from tokentiming.drafting.guesses import Guesses, Proposal
from tokentiming.drafting.pair import Pair
from tokentiming.errors import InputError
from tokentiming.options import Options
from tokentiming.sampling import (
    NoiseStream,
    Scores,
    apply_sampling_options,
    sample_from_scores,
    softmax,
)

logger = logging.getLogger(__name__)

_GREEDY = Options()


@dataclass(frozen=True)
class _ChainMethod:
    needs_draft: ClassVar[bool] = True
    depth: int = 4  # draft tokens in each decoding step


@dataclass(frozen=True)
class Paper(_ChainMethod):
    """TokenTiming as published. Its samples only approximate the target's distribution."""

    band: int | None = DEFAULT_BAND
    aligner: Aligner = align
    int8: bool = True

    def __call__(self, pair: Pair) -> Guesser:
        runner = _create_draft_runner(pair, "paper", self.int8, self.band, self.aligner)
        return _PaperGuesser(runner, self.depth)


@dataclass(frozen=True)
class Slem(_ChainMethod):
    """String-level exact match (Timor et al., 2025): a greedy chain, re-encoded."""

    int8: bool = True

    def __call__(self, pair: Pair) -> Guesser:
        return _SlemGuesser(_create_draft_runner(pair, "slem", self.int8), self.depth)


@dataclass(frozen=True)
class Tli(_ChainMethod):
    """Token-level intersection (Timor et al., 2025): a chain sampled from the shared tokens."""

    int8: bool = True

    def __call__(self, pair: Pair) -> Guesser:
        return _TliGuesser(
            _create_draft_runner(pair, "tli", self.int8), self.depth, pair.capabilities.vocab_size
        )


def _create_draft_runner(
    pair: Pair, method: str, int8: bool, band: int | None = DEFAULT_BAND, aligner: Aligner = align
) -> DraftRunner:
    if pair.draft is None:
        raise InputError(f"Method {method!r} needs a draft model; name one, or use 'tree'.")
    translator = Translator(pair.draft.vocabulary, pair.vocabulary, band, aligner)
    return DraftRunner(pair.draft.get_backend(int8), translator, pair.clock, heals_tokens=False)


@dataclass
class _Chain:
    state: DraftState
    nodes: list[DraftNode]  # `prob` is conditional on the parent, not cumulative
    distributions: list[Scores]


class _ChainGuesser(Guesser):
    def __init__(self, runner: DraftRunner, depth: int) -> None:
        self._runner, self._depth = runner, depth

    def guess(self, contexts: Sequence[Context], costs: SpeculationCosts) -> list[Guesses]:
        runner = self._runner
        chains = [_Chain(runner.sync_state(context), [], []) for context in contexts]
        active_chains = chains if self._depth else []
        logits = (
            runner.run_first_step([chain.state for chain in active_chains]) if active_chains else []
        )
        while active_chains:
            for chain, rows in zip(active_chains, logits, strict=True):
                self._sample_next_token(chain, to_host(rows[-1]))
            if active_chains := [chain for chain in active_chains if self._can_extend(chain)]:
                logits = runner.run_step(
                    [c.state for c in active_chains], [c.nodes[-1:] for c in active_chains]
                )
        return [self._to_guesses(chain) if chain.nodes else Guesses() for chain in chains]

    def _sample_next_token(self, chain: _Chain, logits: Floats) -> None:
        context = chain.state.context
        scores = self._compute_scores(logits, context)
        # Each step has its own noise positions, so the noise of rejected tokens is never reused.
        noise_position = context.position * self._depth + len(chain.nodes)
        token = sample_from_scores(scores, context.seed, NoiseStream.DRAFT, noise_position)
        draft_probs = softmax(scores)
        parent = chain.nodes[-1] if chain.nodes else None
        chain.nodes.append(self._runner.create_node(chain.state, parent, token, draft_probs[token]))
        chain.distributions.append(draft_probs)

    def _can_extend(self, chain: _Chain) -> bool:
        max_length = min(self._depth, chain.state.max_depth)
        return len(chain.nodes) < max_length and self._runner.can_expand(chain.nodes[-1])

    def _compute_scores(self, logits: Floats, context: Context) -> Array:
        return apply_sampling_options(logits, context.options)

    def _to_guesses(self, chain: _Chain) -> Guesses:
        raise NotImplementedError


class _PaperGuesser(_ChainGuesser):
    _has_warned = False

    def guess(self, contexts: Sequence[Context], costs: SpeculationCosts) -> list[Guesses]:
        if not self._has_warned and any(context.options.temperature for context in contexts):
            self._has_warned = True
            logger.warning("Method 'paper' samples only approximately; 'tree' is exact.")
        return super().guess(contexts, costs)

    def _to_guesses(self, chain: _Chain) -> Guesses:
        proxy = self._runner.translate_branch(chain.state, chain.nodes)
        return Guesses.chain(proxy.ids, (Proposal(chain.nodes[i].prob) for i in proxy.origins))


class _SlemGuesser(_ChainGuesser):
    def _compute_scores(self, logits: Floats, context: Context) -> Array:
        return apply_sampling_options(logits, _GREEDY)

    def _to_guesses(self, chain: _Chain) -> Guesses:
        return Guesses.chain(self._runner.translate_branch(chain.state, chain.nodes).ids)


class _TliGuesser(_ChainGuesser):
    def __init__(self, runner: DraftRunner, depth: int, vocab_size: int) -> None:
        super().__init__(runner, depth)
        self._vocab_size = vocab_size

    @cached_property
    def _draft_to_target_id(self) -> NDArray[np.int64]:
        draft_vocab_size = self._runner.backend.capabilities.vocab_size
        target_ids = np.array(self._runner.translator.draft_to_target_id[:draft_vocab_size])
        return np.where(target_ids < self._vocab_size, target_ids, -1)

    def _compute_scores(self, logits: Floats, context: Context) -> Array:
        return apply_sampling_options(
            np.where(self._draft_to_target_id < 0, -np.inf, logits), context.options
        )

    def _to_guesses(self, chain: _Chain) -> Guesses:
        tokens = [int(self._draft_to_target_id[node.token]) for node in chain.nodes]
        # Map the distributions to target ids. Draft tokens with the same target id are summed, and
        # those without one have probability 0.
        target_ids = np.maximum(self._draft_to_target_id, 0)
        target_distributions: list[Any] = [
            np.bincount(target_ids, probs, self._vocab_size) for probs in chain.distributions
        ]
        proposals = (
            Proposal(p[token], p) for token, p in zip(tokens, target_distributions, strict=True)
        )
        return Guesses.chain(tokens, proposals)
