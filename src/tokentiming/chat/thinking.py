"""Logits processors that close a thinking block which the model would leave open."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.chat.stream_parser import StreamParser


class EndTokenRedirect:
    """Inside a thinking block, moves the probability of the end tokens to the closer.

    SmolLM3 often ends its turn while thinking after a tool result, which leaves no answer.
    """

    def __init__(
        self, stream_parser: StreamParser, closer_id: int, end_token_ids: Sequence[int]
    ) -> None:
        self._stream_parser = stream_parser
        self._closer_id = closer_id
        self._end_token_ids = list(end_token_ids)

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        if self._stream_parser.is_thinking:
            logits[self._closer_id] = np.logaddexp.reduce(
                logits[[self._closer_id, *self._end_token_ids]]
            )
            logits[self._end_token_ids] = -np.inf
        return logits


class ThinkingBudget:
    """Forces `closer_ids` once the model has generated `max_tokens` thinking tokens."""

    def __init__(
        self, stream_parser: StreamParser, max_tokens: int, closer_ids: Sequence[int]
    ) -> None:
        self._stream_parser = stream_parser
        self._max_tokens = max_tokens
        self._pending_closer_ids = deque(closer_ids)

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        is_exhausted = (
            self._stream_parser.is_thinking
            and self._stream_parser.thinking_token_count >= self._max_tokens
        )
        # A grammar masks the closer in the middle of a multi-byte character.
        if not (
            is_exhausted
            and self._pending_closer_ids
            and np.isfinite(logits[self._pending_closer_ids[0]])
        ):
            return logits
        forced_logits = np.full_like(logits, -np.inf)
        forced_logits[self._pending_closer_ids.popleft()] = 0
        return forced_logits
