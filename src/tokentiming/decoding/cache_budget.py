"""Bounds the memory of a request's caches: the target's, its MTP head's and the draft's."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tokentiming.drafting.guesser import Context
from tokentiming.errors import PromptTooLongError
from tokentiming.runtime.backend import Backend, BackendCapabilities
from tokentiming.runtime.cache import MAX_DRAFT_CONTEXT, Cache
from tokentiming.runtime.resources import MIN_CONTEXT, format_bytes

_DEFAULT_MEMORY_FRACTION = 0.8  # of free memory; the rest is for activations and other programs


@dataclass(frozen=True)
class CacheBudget:
    max_bytes: int
    target: BackendCapabilities
    draft: Backend | None

    @classmethod
    def from_free_memory(cls, target: BackendCapabilities, draft: Backend | None) -> Self:
        """Call after the models have loaded. A text of MIN_CONTEXT tokens always fits."""
        min_bytes = cls(0, target, draft).get_peak_bytes(MIN_CONTEXT)
        free_bytes = int(_DEFAULT_MEMORY_FRACTION * target.get_free_memory())
        return cls(max(free_bytes, min_bytes), target, draft)

    def get_peak_bytes(self, token_count: int) -> int:
        """Return the most that one request of `token_count` tokens uses, with any method."""
        return self._sum_cache_bytes(token_count, {}, MAX_DRAFT_CONTEXT)

    def get_running_bytes(self, context: Context) -> int:
        """Return the most that a request uses during its next step."""
        transcript = context.views and context.views.draft_transcript
        draft_length = len(transcript.ids) + context.output_tokens if transcript else 0
        draft_caches = context.draft_caches.copy()  # a step may be running in another thread
        return self._sum_cache_bytes(len(context.token_ids), draft_caches, draft_length)

    def get_idle_bytes(self, target: Cache, drafts: Mapping[Backend, Cache]) -> int:
        return self.target.get_max_cache_bytes(len(target)) + sum(
            draft.capabilities.get_max_cache_bytes(len(cache)) for draft, cache in drafts.items()
        )

    def limit_context(self, max_context: int) -> int:
        """Return the most tokens, up to `max_context`, with which one request fits."""
        return bisect_right(range(1, max_context + 1), self.max_bytes, key=self.get_peak_bytes)

    def check_prompt_fits(self, token_count: int) -> None:
        if (required_bytes := self.get_peak_bytes(token_count + 1)) > self.max_bytes:
            raise PromptTooLongError(
                f"{token_count} tokens, whose cache needs {format_bytes(required_bytes)}",
                self.limit_context(token_count),
                f"shorten the prompt, or raise cache_bytes (--cache-gb) from "
                f"{format_bytes(self.max_bytes)}",
            )

    def _sum_cache_bytes(
        self, token_count: int, draft_caches: Mapping[Backend, Cache], draft_length: int
    ) -> int:
        """`draft_length` is the text's length in the draft's tokens, or 0 without a draft."""
        lengths = {self.draft: draft_length} if self.draft and draft_length else {}
        lengths |= {draft: max(len(cache), draft_length) for draft, cache in draft_caches.items()}
        lengths |= {self.target.mtp_head: token_count} if self.target.mtp_head else {}
        return self.target.get_max_cache_bytes(token_count) + sum(
            backend.capabilities.get_max_cache_bytes(
                min(length, MAX_DRAFT_CONTEXT, backend.capabilities.max_context)
            )
            for backend, length in lengths.items()
        )
