"""The only decoding loop. Plain decoding is a step with an empty draft tree."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from tokentiming.arrays import Array
from tokentiming.decoding.cost_model import CostModel
from tokentiming.decoding.prefix_cache import CacheEntry
from tokentiming.decoding.request import Request
from tokentiming.drafting.guesser import Guesser, Scope, VerificationResult
from tokentiming.drafting.guesses import ROOT, Guesses
from tokentiming.drafting.pair import Clock
from tokentiming.runtime.backend import Backend, SequenceInput
from tokentiming.runtime.cache import Cache

logger = logging.getLogger(__name__)

_CHUNK_DIVISOR = 5  # shrinks prefill chunks while other requests decode, so none stalls


@dataclass(eq=False)
class _BatchItem:
    """One request's input to one decoding step."""

    request: Request
    cache: Cache
    uncached_tokens: list[int]  # the last sampled token, or the next chunk of the prompt
    samples_token: bool  # whether `uncached_tokens` reaches the end of the text
    tree: Guesses = field(default_factory=Guesses)

    @property
    def is_decoding(self) -> bool:
        return self.samples_token and self.request.context.output_tokens > 0

    @property
    def is_steady(self) -> bool:
        """Whether the first decoding step, which includes the draft's prefill, is over."""
        return self.samples_token and self.request.context.output_tokens > 1

    def to_sequence_input(self) -> SequenceInput:
        start = len(self.cache)
        root = start + len(self.uncached_tokens) - 1
        parents = [*range(start - 1, root), *(root + 1 + node for node in self.tree.parents)]
        output_count = 1 + len(self.tree) if self.samples_token else 0
        if self.request.needs_prompt_logprobs:
            output_count = len(self.uncached_tokens)
        return SequenceInput(
            self.cache, self.uncached_tokens + self.tree.tokens, parents, output_count
        )


class DecodingLoop:
    def __init__(self, target: Backend, clock: Clock) -> None:
        self.target = target
        self.cost_model = CostModel(target.capabilities.routing)
        self._clock = clock

    def run_step(self, requests: Sequence[Request]) -> None:
        """Advance `requests` by one forward pass of the target."""
        start = self._clock()
        items = self._build_batch(requests)
        is_steady = all(item.is_steady for item in items)
        self._propose_tokens(items)
        logits = self._compute_logits(items)
        token_count = sum(
            self._verify_item(item, rows) for item, rows in zip(items, logits, strict=True)
        )
        # Steps without speculation do not update the token rate.
        if is_steady and any(item.request.guesser for item in items):
            self.cost_model.observe_step(len(items), token_count, self._clock() - start)

    def _build_batch(self, requests: Sequence[Request]) -> list[_BatchItem]:
        """Roll each KV cache back to the accepted path, and split the prefill into chunks."""
        request_caches = [cast(CacheEntry, request.cache_entry) for request in requests]
        texts = [request.context.token_ids for request in requests]
        target_caches = [entry.target for entry in request_caches]
        for entry, text in zip(request_caches, texts, strict=True):
            entry.target.rollback_to_prefix(text)
            entry.committed_length = len(entry.target)
        is_decoding = any(request.context.output_tokens for request in requests)
        token_budget = self.target.capabilities.prefill_chunk // (
            _CHUNK_DIVISOR if is_decoding else 1
        )
        uncached_lists = [
            text[len(cache) :] for cache, text in zip(target_caches, texts, strict=True)
        ]
        counts = _split_prefill(
            token_budget, [len(uncached_tokens) for uncached_tokens in uncached_lists]
        )
        return [
            _BatchItem(
                request, cache, uncached_tokens[:count], samples_token=count == len(uncached_tokens)
            )
            for request, cache, uncached_tokens, count in zip(
                requests, target_caches, uncached_lists, counts, strict=True
            )
            if count
        ]

    def _propose_tokens(self, items: list[_BatchItem]) -> None:
        """A request does not speculate in a prefill, also when it resumes after preemption.

        So its first token does not wait for the draft's prefill, and proposers can rely on the
        target's cache holding all tokens but the last.
        """
        capabilities, groups = self.target.capabilities, defaultdict[int, list[_BatchItem]](list)
        for item in items:
            request, context = item.request, item.request.context
            headroom = item.cache.get_max_draft_depth(len(context.token_ids))
            context.max_depth = request.remaining_tokens - 1
            if headroom is not None:
                context.max_depth = min(context.max_depth, headroom)
            is_prefilled = item.is_decoding and len(item.uncached_tokens) == 1
            if request.guesser and is_prefilled and context.max_depth:
                groups[id(request.guesser)].append(item)
        for group in groups.values():
            guesser = cast(Guesser, group[0].request.guesser)
            token_count = sum(len(item.uncached_tokens) + len(item.tree) for item in items)
            contexts = [item.request.context for item in group]
            try:
                trees = guesser.guess(
                    contexts, self.cost_model.estimate_costs(len(items), token_count)
                )
                for item, context, tree in zip(group, contexts, trees, strict=True):
                    limits = context.max_depth, capabilities.max_children, capabilities.vocab_size
                    item.tree = tree.prune_to_limits(*limits)
            except Exception as error:
                for item in group:
                    _disable_guesser(item.request, error)

    def _compute_logits(self, items: list[_BatchItem]) -> list[Array]:
        sequences, start = [item.to_sequence_input() for item in items], self._clock()
        logits = self.target.compute_logits(sequences)
        seconds = self._clock() - start
        decoding_items = [item for item in items if item.is_decoding]
        if len(decoding_items) == len(items):
            self.cost_model.cost_filter.record_timing(
                sum(len(sequence.tokens) for sequence in sequences), seconds
            )
        for item in decoding_items:
            stats = item.request.context.stats
            stats.target_passes += 1
            stats.guessed_passes += bool(item.tree)
            stats.drafted_tokens += len(item.tree)
            stats.verify_s += seconds
        return logits

    def _verify_item(self, item: _BatchItem, logits: Array) -> int:
        """Emit the tokens that `logits` yield for one request, and return their count."""
        request = item.request
        try:
            if request.needs_prompt_logprobs:
                request.add_prompt_logprobs(len(item.cache) - len(item.uncached_tokens), logits)
                logits = logits[-1:]
            sampled_tokens = (
                _verify_draft_tree(request, item.tree, logits) if item.samples_token else []
            )
        except Exception as error:  # such as from a logits processor; only this request fails
            request.error = error
            return 0
        try:
            if request.guesser and sampled_tokens:
                request.guesser.learn(
                    request.context, VerificationResult(item.tree, logits, sampled_tokens)
                )
        except Exception as error:
            _disable_guesser(request, error)
        return len(sampled_tokens)


def _split_prefill(token_budget: int, uncached_counts: list[int]) -> list[int]:
    """Split `token_budget`: half goes to the oldest prompt, and the rest to the shortest."""
    counts = [int(count == 1) for count in uncached_counts]  # decoding uses no budget
    prefill_indices = [index for index, count in enumerate(uncached_counts) if count > 1]
    for index, max_count in (
        *((oldest, token_budget // 2) for oldest in prefill_indices[:1]),
        *(
            (prefill_index, token_budget)
            for prefill_index in sorted(prefill_indices, key=uncached_counts.__getitem__)
        ),
    ):
        added_count = min(uncached_counts[index] - counts[index], max_count, token_budget)
        counts[index], token_budget = counts[index] + added_count, token_budget - added_count
    return counts


def _verify_draft_tree(request: Request, tree: Guesses, logits: Array) -> list[int]:
    """Sample a token at each node from the root, and descend while it matches a child."""
    sampled_tokens: list[int] = []
    node: int | None = ROOT
    while node is not None and not request.is_done:
        row = logits[1 + node]
        if node in tree.proposals:
            token, is_accepted = request.sampler.run_ratio_test(row, *tree.proposals[node])
            node = tree.get_child(node, token) if is_accepted else None
        else:
            token = request.sampler.sample_token(row)
            node = tree.get_child(node, token)
        request.context.stats.accepted_tokens += node is not None
        request.emit_token(token, row, "target" if node is None else tree.sources[node])
        sampled_tokens.append(token)
    return sampled_tokens


def _disable_guesser(request: Request, error: Exception) -> None:
    """Continue `request` without speculation, which affects only its speed."""
    request.guesser = None
    request.context.request_scope = Scope()
    request.context.draft_caches.clear()  # they may be partially written
    request.context.stats.guesser_failed = True
    request.context.stats.note = f"speculation stopped after {type(error).__name__}: {error}"
    logger.warning("%s", request.context.stats.note)
