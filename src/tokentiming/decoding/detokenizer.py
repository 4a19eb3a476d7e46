"""Turns tokens into text that never splits a character and never contains a stop string."""

import codecs
from collections.abc import Collection, Sequence

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.decoding.stops import StopMatcher
from tokentiming.options import Options


class Detokenizer:
    """Incremental. The library, the commands and the server all get their text from it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        hidden_ids: Collection[int] = (),
        strips_prefix_space: bool = False,
        marker_ids: Collection[int] = (),
    ) -> None:
        """Tokens in `hidden_ids` yield no text, even if they are ordinary tokens.

        SentencePiece prepends a space to each text that it encodes. `strips_prefix_space` removes
        that space at the start of the output, and after each token in `marker_ids`.
        """
        self.hidden_ids = hidden_ids
        self._vocabulary, self._marker_ids = vocabulary, marker_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._prefix = " " if strips_prefix_space and vocabulary.has_prefix_space else ""
        self._is_at_text_start = True
        self._stop_matcher = StopMatcher(stops, vocabulary.control_ids)

    @property
    def has_stopped(self) -> bool:
        return self._stop_matcher.matched_stop is not None

    def decode_token(self, token: int, may_stop: bool = True, is_last: bool = False) -> str:
        """Return the text that `token` completes, except a suffix that may begin a stop string."""
        token_bytes = b"" if token in self.hidden_ids else self._vocabulary.get_token_bytes(token)
        text = self._decoder.decode(token_bytes, is_last)
        if text and self._is_at_text_start:
            text, self._is_at_text_start = text.removeprefix(self._prefix), False
        self._is_at_text_start |= token in self._marker_ids
        control_name = self._vocabulary.control_names.get(token, "")
        return self._stop_matcher.push_text(text, control_name, may_stop, is_last)


def has_prefix_space(chat_options: Options) -> bool:
    """Whether a leading space in a chat's answer is the tokenizer's, and not part of the text.

    It is part of the text if the answer continues a message, or if a regex has matched it.
    """
    continues_message = chat_options.chat_template_kwargs.get("continue_final_message")
    return not continues_message and chat_options.regex is None
