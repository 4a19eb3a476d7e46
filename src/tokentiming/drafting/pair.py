"""The description of the target and the draft model that a method receives."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.runtime.backend import Backend, BackendCapabilities

type Messages = Sequence[Mapping[str, Any]]
type Clock = Callable[[], float]


class Draft(Protocol):
    """A draft model."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def get_backend(self, int8: bool) -> Backend:
        """Return the draft's backend. With `int8`, float weights may be quantized for speed."""

    def encode_chat(self, messages: Messages, template_kwargs: Mapping[str, Any]) -> list[int]:
        """Return a chat's token ids in the draft's own template, up to the start of the answer."""


@dataclass(frozen=True)
class Pair:
    """A target model's vocabulary and capabilities, with an optional draft model.

    A decoding method receives a `Pair` and builds its `Guesser` from it.
    """

    vocabulary: Vocabulary  # the target's
    capabilities: BackendCapabilities  # the target's
    draft: Draft | None = None
    clock: Clock = time.perf_counter

    @cached_property
    def has_same_vocabulary(self) -> bool:
        """Whether the draft and the target give every token the same id."""
        return (
            self.draft is not None
            and self.draft.vocabulary.token_bytes == self.vocabulary.token_bytes
        )
