"""Runs the target's own head for multi-token prediction (MTP) as a draft model."""

from collections.abc import Sequence
from dataclasses import replace

from tokentiming.alignment.transcript import Transcript
from tokentiming.arrays import Array
from tokentiming.drafting.draft_model.runner import DraftRunner, DraftState
from tokentiming.drafting.guesser import Context
from tokentiming.runtime.backend import SequenceInput


class MtpRunner(DraftRunner):
    """The head takes each token with the hidden state that predicted it, from the second token on.

    That hidden state is the target's for a token of the text, and the head's for a draft token.
    """

    source, display_name = "mtp", "the MTP head"

    def _create_state(self, context: Context) -> DraftState:
        transcript = Transcript(self.translator.draft, context.token_ids[1:], b"")
        return DraftState(context, transcript, self.backend.create_cache(), len(context.token_ids))

    def _update_window(self, state: DraftState) -> list[int]:
        """Also drop accepted draft tokens from the cache, to rerun them on the target's states."""
        old_start = self._window_starts.get(state.context.conversation_scope)
        super()._update_window(state)
        valid_length = state.window_length if state.window_start == old_start else 0
        state.cache.rollback_to_prefix(state.cache.tokens[:valid_length], uncached_count=0)
        return state.transcript.ids[state.window_start :]

    def _compute_logits(
        self, states: Sequence[DraftState], sequences: list[SequenceInput]
    ) -> list[Array]:
        return super()._compute_logits(states, list(map(_attach_hidden_states, states, sequences)))


def _attach_hidden_states(state: DraftState, sequence: SequenceInput) -> SequenceInput:
    assert state.context.target_cache is not None
    target_states = state.context.target_cache.get_hidden_states()
    if (start := state.window_start + len(sequence.cache)) < len(target_states):
        return replace(sequence, hidden_states=target_states[start : start + len(sequence.tokens)])
    return replace(
        sequence, hidden_states=sequence.cache.get_hidden_states()[list(sequence.parents)]
    )
