"""The logits processors that apply before temperature."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.options import Options


class Penalties:
    """A logits processor for `logit_bias`, the three penalties and `min_tokens`, in that order."""

    def __init__(self, options: Options, prompt_ids: list[int]) -> None:
        self._options = options
        self._prompt_tokens = len(prompt_ids)
        self._seen_ids = set(prompt_ids)
        self._output_counts = Counter[int]()

    @staticmethod
    def is_enabled(options: Options) -> bool:
        has_additive_term = (
            options.logit_bias or options.presence_penalty or options.frequency_penalty
        )
        return bool(has_additive_term or options.min_tokens or options.repetition_penalty != 1)

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        options = self._options
        new_ids = token_ids[self._prompt_tokens + self._output_counts.total() :]
        self._seen_ids.update(new_ids)
        self._output_counts.update(new_ids)
        if options.logit_bias:
            logits[list(options.logit_bias)] += np.array(list(options.logit_bias.values()))
        if options.repetition_penalty != 1:
            ids = list(self._seen_ids)
            logits[ids] = _apply_repetition_penalty(logits[ids], options.repetition_penalty)
        if self._output_counts and (options.presence_penalty or options.frequency_penalty):
            counts = np.array(list(self._output_counts.values()))
            frequency_penalties = options.frequency_penalty * counts
            logits[list(self._output_counts)] -= options.presence_penalty + frequency_penalties
        if len(token_ids) - self._prompt_tokens < options.min_tokens:
            logits[list(options.end_token_ids)] = -np.inf
        return logits


@dataclass(frozen=True)
class WindowPenalties:
    """A logits processor for the most recent tokens, with llama.cpp's and Ollama's definitions.

    All three penalties count the prompt's tokens inside the window.
    """

    window_size: int = 0  # In tokens; 0 disables the penalties, and -1 covers the whole text.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def is_active(self) -> bool:
        return self.window_size != 0 and self != WindowPenalties(self.window_size)

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        window = token_ids[-self.window_size :] if self.window_size > 0 else token_ids
        ids, counts = np.unique(window, return_counts=True)
        scaled = _apply_repetition_penalty(logits[ids], self.repetition_penalty)
        logits[ids] = scaled - self.presence_penalty - self.frequency_penalty * counts
        return logits


def _apply_repetition_penalty(logits: Floats, penalty: float) -> Floats:
    return np.where(logits < 0, logits * penalty, logits / penalty)


class TokenSuppression:
    """A processor for a generation config's `suppress_tokens`."""

    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        self._ids = [token for token in token_ids if token in range(vocab_size)]

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        logits[self._ids] = -np.inf
        return logits
