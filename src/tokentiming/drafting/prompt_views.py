"""The prompt's n-gram index and draft encoding, computed before the request is scheduled."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tokentiming.alignment.transcript import Transcript
from tokentiming.arrays import Ints
from tokentiming.drafting.ngram_index import MAX_MATCH_LENGTH, NgramIndex, NgramLookup
from tokentiming.drafting.pair import Messages, Pair
from tokentiming.options import Options


@dataclass(frozen=True)
class PromptViews:
    """Read-only data that all choices of one request share."""

    ngram_index: NgramIndex
    prediction: NgramLookup | None
    draft_transcript: Transcript | None  # the prompt in the draft's tokens, if there is a draft
    draft_offsets: Ints | None  # the end offset in bytes of each draft token

    @classmethod
    def from_prompt(
        cls, pair: Pair, ids: list[int], messages: Messages | None, options: Options
    ) -> Self:
        prediction = (
            _index_prediction(pair, ids, options.prediction) if options.prediction else None
        )
        transcript, offsets = _create_draft_transcript(pair, ids, messages, options), None
        if transcript and pair.draft and not pair.has_same_vocabulary:
            offsets = np.cumsum(
                list(map(pair.draft.vocabulary.token_lengths.__getitem__, transcript.ids))
            )
        return cls(NgramIndex(ids), prediction, transcript, offsets)

    def get_draft_prefix(self, token_count: int, byte_count: int) -> list[int]:
        """Return the draft ids for a prompt prefix of `token_count` tokens, `byte_count` bytes."""
        if self.draft_offsets is not None:
            token_count = int(np.searchsorted(self.draft_offsets, byte_count))
        return self.draft_transcript.ids[:token_count] if self.draft_transcript else []


def _index_prediction(pair: Pair, prompt_ids: list[int], text: str) -> NgramLookup:
    """Index `text` after the prompt's suffix, so that the first output token can match."""
    prompt_suffix, vocabulary = prompt_ids[-MAX_MATCH_LENGTH:], pair.vocabulary
    # At up to 8 characters per token, a longer `text` would exceed `max_context`.
    truncated_text = text[: 8 * pair.capabilities.max_context].encode()
    left_context = vocabulary.get_left_context(prompt_suffix)
    ids = prompt_suffix + vocabulary.encode(truncated_text, left_context).ids
    return NgramLookup(ids, NgramIndex(ids))


def _create_draft_transcript(
    pair: Pair, ids: list[int], messages: Messages | None, options: Options
) -> Transcript | None:
    if pair.draft is None:
        return None
    vocabulary = pair.draft.vocabulary
    if pair.has_same_vocabulary:
        vocab_size = pair.draft.get_backend(int8=True).capabilities.vocab_size
        return Transcript(vocabulary, [token for token in ids if token < vocab_size], b"")
    if messages is not None:
        chat_ids = pair.draft.encode_chat(messages, options.chat_template_kwargs)
        return Transcript(vocabulary, chat_ids, vocabulary.get_left_context(chat_ids))
    transcript = Transcript(vocabulary, vocabulary.start_ids, b"")
    transcript.append(pair.vocabulary.decode_bytes(ids))
    return transcript
