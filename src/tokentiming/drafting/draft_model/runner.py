"""Runs the draft model on each request's text, in its own tokens and with its own cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tokentiming.alignment.transcript import Transcript
from tokentiming.alignment.translator import ProxyTokens, Translator
from tokentiming.arrays import Array
from tokentiming.drafting.guesser import Context, Scope
from tokentiming.drafting.pair import Clock
from tokentiming.runtime.backend import Backend, SequenceInput
from tokentiming.runtime.cache import MAX_DRAFT_CONTEXT, Cache
from tokentiming.runtime.costs import CostFilter

# Token healing: the text may end inside a draft token, so this many may be replaced.
_MAX_HEALED_TOKENS = 3
_UNSTABLE_SUFFIX_LENGTH = 8  # tokens that may be retokenized as the text grows
_MIN_WINDOW = 64  # tokens that the draft prefills regardless of cost
_CONTEXT_MARGIN = 32  # tokens of the draft's context reserved for draft tokens
CONSTRAINT_BIAS = 100  # added to the logits of the tokens that match the text


@dataclass(eq=False, slots=True)
class DraftNode:
    """A token that the draft model proposed."""

    token: int
    added_bytes: bytes  # the bytes that the token appends to the text
    prob: float
    parent: "DraftNode | None"
    parent_slot: int
    depth: int
    # Token healing: the end of the text that this branch has replaced and not yet regenerated.
    # None once the branch extends past the text.
    pending_bytes: bytes | None
    slot: int = -1  # its KV cache slot, set when the node is expanded

    def get_branch(self) -> list["DraftNode"]:
        """Return the path from the end of the text to this node, without tokens inside the text."""
        ancestors = self.parent.get_branch() if self.parent else []
        return [*ancestors, self] if self.pending_bytes is None else []


@dataclass(eq=False)
class DraftState:
    """The draft model's state for one request."""

    context: Context
    transcript: Transcript
    cache: Cache
    consumed_count: int  # target tokens in the transcript
    window_start: int = 0  # transcript tokens before the draft's window
    window_length: int = 0  # tokens in the window
    # the window's suffix, for the first step
    uncached_tokens: list[int] = field(default_factory=list)
    healing_suffixes: list[bytes] = field(default_factory=list)  # see _MAX_HEALED_TOKENS
    max_depth: int = 0
    left_context: bytes = b""  # for re-encoding
    is_prefilling: bool = False  # whether a prefill has started, and continues in the next step

    @property
    def is_ready(self) -> bool:
        """Whether `uncached_tokens` is short enough for the first step's forward pass."""
        return len(self.uncached_tokens) <= _CONTEXT_MARGIN


class DraftRunner:
    source, display_name = "draft", "the draft model"

    def __init__(
        self, backend: Backend, translator: Translator, clock: Clock, heals_tokens: bool
    ) -> None:
        self.backend, self.translator, self._clock = backend, translator, clock
        supports_trees = self.backend.capabilities.max_children is None
        self._heals_tokens = heals_tokens and supports_trees and not translator.is_identity
        self.cost_filter = CostFilter(backend.capabilities.routing)
        self.forward_seconds = 0.0  # of all forward passes so far
        self._states = WeakKeyDictionary[Scope, DraftState]()  # by request
        self._window_starts = WeakKeyDictionary[Scope, int]()  # by conversation

    def estimate_prefill_seconds(self, state: DraftState) -> float:
        """Return the estimated duration of the draft's remaining prefill."""
        costs = None if state.is_ready else self.cost_filter.estimate_costs()
        return float(costs.estimate_forward_seconds(len(state.uncached_tokens))) if costs else 0.0

    def limit_prefill(self, state: DraftState, max_seconds: float) -> None:
        """Advance `window_start` if the prefill would take longer than `max_seconds`."""
        if len(state.uncached_tokens) <= _MIN_WINDOW:
            return
        if self.cost_filter.estimate_costs() is None:
            probe = SequenceInput.from_chain(
                self.backend.create_cache(), state.uncached_tokens[:_CONTEXT_MARGIN], 0
            )
            self._compute_logits([state], [probe])
        max_token_count = int(
            len(state.uncached_tokens) * max_seconds / self.estimate_prefill_seconds(state)
        )
        if max_token_count < len(state.uncached_tokens):
            state.window_start = len(state.transcript.ids) - max(max_token_count, _MIN_WINDOW)
            self.prefill_window(state, max_passes=0)

    def sync_state(self, context: Context, max_passes: float = math.inf) -> DraftState:
        """Append new tokens to the transcript, and prefill in at most `max_passes` passes."""
        if (state := self._states.get(context.request_scope)) is None:
            state = self._states[context.request_scope] = self._create_state(context)
        new_ids = context.token_ids[state.consumed_count :]
        state.consumed_count = len(context.token_ids)
        if self.translator.is_identity:
            vocab_size = self.backend.capabilities.vocab_size
            state.transcript.ids += [token for token in new_ids if token < vocab_size]
        else:
            state.transcript.append(self.translator.target.decode_bytes(new_ids))
        state.left_context = self.translator.target.get_left_context(context.token_ids)
        self.prefill_window(state, max_passes)
        return state

    def run_first_step(self, states: Sequence[DraftState]) -> list[Array]:
        """Return each request's logits before each healable token, then after the last token."""
        sequences = [
            SequenceInput.from_chain(
                state.cache, state.uncached_tokens, 1 + len(state.healing_suffixes)
            )
            for state in states
        ]
        logits = self._compute_logits(states, sequences)
        for state, rows in zip(states, logits, strict=True):
            if suffix := state.transcript.unencoded_suffix:
                rows[-1, self.translator.draft.find_tokens_extending(suffix)] += CONSTRAINT_BIAS
        return logits

    def run_step(
        self, states: Sequence[DraftState], nodes: Sequence[Sequence[DraftNode]]
    ) -> list[Array]:
        """Return each request's logits after each of its `nodes`."""
        sequences = []
        for state, frontier in zip(states, nodes, strict=True):
            for slot, node in enumerate(frontier, len(state.cache)):
                node.slot = slot
            tokens = [node.token for node in frontier]
            parents = [node.parent_slot for node in frontier]
            sequences.append(SequenceInput(state.cache, tokens, parents, len(frontier)))
        return self._compute_logits(states, sequences)

    def create_node(
        self,
        state: DraftState,
        parent: DraftNode | None,
        token: int,
        prob: float,
        replaced_count: int = 0,
    ) -> DraftNode:
        """Without a `parent`, `token` replaces the transcript's last `replaced_count` tokens."""
        if parent:
            suffix, parent_slot, depth = parent.pending_bytes or b"", parent.slot, parent.depth + 1
        else:
            suffix = [state.transcript.unencoded_suffix, *state.healing_suffixes][replaced_count]
            parent_slot, depth = state.window_length - 1 - replaced_count, 1
        token_bytes = self.translator.draft.token_bytes[token]
        is_inside_text = token_bytes and suffix.startswith(token_bytes)
        pending_bytes = suffix[len(token_bytes) :] if is_inside_text else None
        added_bytes = b"" if is_inside_text else token_bytes.removeprefix(suffix)
        return DraftNode(token, added_bytes, prob, parent, parent_slot, depth, pending_bytes)

    def can_expand(self, node: DraftNode) -> bool:
        """Whether text can follow this token."""
        vocabulary = self.translator.draft
        is_text = self.translator.is_identity or bool(vocabulary.token_bytes[node.token])
        return is_text and node.token != vocabulary.end_id

    def translate_branch(self, state: DraftState, branch: Sequence[DraftNode]) -> ProxyTokens:
        start = self._clock()
        tokens, added_bytes = [node.token for node in branch], [node.added_bytes for node in branch]
        proxy = self.translator.translate_tokens(tokens, added_bytes, state.left_context)
        state.context.stats.align_s += self._clock() - start
        return proxy

    def _create_state(self, context: Context) -> DraftState:
        assert context.views and context.views.draft_transcript
        cache = context.draft_caches.setdefault(self.backend, self.backend.create_cache())
        cache.set_unstable_suffix(_UNSTABLE_SUFFIX_LENGTH)
        transcript = context.views.draft_transcript.copy()
        # from the chat's previous turn
        window_start = self._window_starts.get(context.conversation_scope, 0)
        window_prefix = (
            self.translator.draft.start_ids
            + transcript.ids[window_start : window_start + _CONTEXT_MARGIN]
        )
        if cache.count_matching_prefix(window_prefix) < _CONTEXT_MARGIN:
            window_start = 0
        return DraftState(context, transcript, cache, context.prompt_tokens, window_start)

    def prefill_window(self, state: DraftState, max_passes: float = math.inf) -> None:
        """Reuse the cached prefix, and prefill all but the last few tokens of the window."""
        window, cache = self._update_window(state), state.cache
        if self._heals_tokens:
            state.healing_suffixes = state.transcript.get_suffix_bytes(
                min(_MAX_HEALED_TOKENS, len(window) - 1)
            )
        cache.rollback_to_prefix(window, uncached_count=1 + len(state.healing_suffixes))
        # A prompt: the chat's next turn may change its suffix.
        if len(window) - len(cache) > 2 * _CONTEXT_MARGIN:
            cache.request_snapshots([len(window) - _CONTEXT_MARGIN])
        while len(window) - len(cache) > _CONTEXT_MARGIN and (max_passes := max_passes - 1) >= 0:
            end = min(
                len(cache) + self.backend.capabilities.prefill_chunk,
                len(window) - 1 - _MAX_HEALED_TOKENS,
            )
            chunk = window[len(cache) : end]
            self._compute_logits([state], [SequenceInput.from_chain(cache, chunk, 0)])
        state.window_length, state.uncached_tokens = len(window), window[len(cache) :]
        state.max_depth = self.backend.capabilities.max_context - len(window)
        if (headroom := cache.get_max_draft_depth(len(window))) is not None:
            state.max_depth = min(state.max_depth, headroom + 1)

    def _update_window(self, state: DraftState) -> list[int]:
        """Return the sliding window's ids. A slide needs a new prefill, so it is large and rare."""
        ids, limit = (
            state.transcript.ids,
            min(self.backend.capabilities.max_context, MAX_DRAFT_CONTEXT),
        )
        capacity = limit - min(_CONTEXT_MARGIN, limit // 4)
        start_ids = self.translator.draft.start_ids
        if not 0 < len(ids) - state.window_start <= capacity - len(start_ids):
            state.window_start = max(0, len(ids) - max(2 * capacity // 3 - len(start_ids), 1))
        self._window_starts[state.context.conversation_scope] = state.window_start
        window = start_ids + ids[state.window_start :] if state.window_start else ids
        return window or [self.translator.draft.end_id or 0]  # a text of control tokens only

    def _compute_logits(
        self, states: Sequence[DraftState], sequences: list[SequenceInput]
    ) -> list[Array]:
        start = self._clock()
        logits = self.backend.compute_logits(sequences)
        seconds = self._clock() - start
        self.forward_seconds += seconds
        self.cost_filter.record_timing(sum(len(sequence.tokens) for sequence in sequences), seconds)
        for state, sequence in zip(states, sequences, strict=True):
            state.context.stats.draft_s += seconds
            state.context.stats.draft_passes += bool(sequence.output_count)
        return [rows[:, : len(self.translator.draft)] for rows in logits]  # drop padding ids
