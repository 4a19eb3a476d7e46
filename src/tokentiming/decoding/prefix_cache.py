"""The prefix cache: provides each request with KV caches for the prefix that it may reuse."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tokentiming.decoding.cache_budget import CacheBudget
from tokentiming.decoding.sharing import CacheHit, PromptOrigin, match_cached_prefix
from tokentiming.drafting.guesser import Context, Scope
from tokentiming.runtime.backend import Backend
from tokentiming.runtime.cache import Cache

_MAX_IDLE_ENTRIES = 16
_MIN_COPY_LENGTH = 8  # tokens


@dataclass(eq=False)
class CacheEntry:
    """The target's and the drafts' KV caches for one text, and the scope of its learned state."""

    target: Cache
    origin: PromptOrigin
    drafts: dict[Backend, Cache] = field(default_factory=dict)
    conversation_scope: Scope = field(default_factory=Scope)
    completion: str | None = None  # the output text, once the request has finished
    committed_length: int = 0  # cached target tokens that the current pass does not modify

    def match_prefix(self, requester: PromptOrigin, token_ids: list[int]) -> CacheHit:
        cached_ids = self.target.tokens[: self.target.prefix_length]
        hit = match_cached_prefix(self.origin, cached_ids, self.completion, requester, token_ids)
        if hit.shared_bytes is None:
            return hit
        return replace(hit, token_count=self.target.get_shareable_length(hit.token_count))

    def recover_after_interrupt(self) -> None:
        """Discard everything but the target's committed tokens after an interrupted step."""
        self.target.recover_after_interrupt(self.committed_length)
        self.drafts.clear()
        self.conversation_scope = Scope()


class PrefixCache:
    """Retains finished requests' entries: the newest, and others in a quarter of the budget."""

    def __init__(self, backend: Backend, budget: CacheBudget) -> None:
        self._backend, self._budget = backend, budget
        self._idle_entries: list[CacheEntry] = []  # the oldest first

    @property
    def byte_count(self) -> int:
        return sum(map(self._get_entry_bytes, self._idle_entries))

    def _get_entry_bytes(self, entry: CacheEntry) -> int:
        return self._budget.get_idle_bytes(entry.target, entry.drafts)

    def acquire_entry(
        self, context: Context, origin: PromptOrigin, active_entries: Iterable[CacheEntry]
    ) -> CacheEntry:
        """Return a mostly matching idle entry, a copy of the longest prefix, or a new entry."""
        hits = {
            cached: cached.match_prefix(origin, context.token_ids)
            for cached in (*reversed(self._idle_entries), *active_entries)
        }
        entry = self._select_entry(hits, context, origin)
        # A prompt that only continues another diverges near its end, which needs no snapshot.
        divergences = [
            hit.token_count
            for cached, hit in hits.items()
            if hit.token_count + _MIN_COPY_LENGTH < cached.origin.prompt_tokens
        ]
        entry.target.request_snapshots(origin.get_snapshot_positions(max(divergences, default=0)))
        return entry

    def _select_entry(
        self, hits: dict[CacheEntry, CacheHit], context: Context, origin: PromptOrigin
    ) -> CacheEntry:
        reusable_lengths = {
            cached: cached.target.get_restorable_length(hit.token_count)
            for cached, hit in hits.items()
            if cached.target.is_valid_for(len(context.token_ids))
        }
        best_entry = max(reusable_lengths, key=reusable_lengths.__getitem__, default=None)
        if best_entry and (reusable_length := reusable_lengths[best_entry]):
            hit = hits[best_entry]
            is_continuation = (
                hit.may_transfer
                and best_entry in self._idle_entries
                and 2 * reusable_length >= len(best_entry.target)
            )
            if is_continuation and self._is_transferable(best_entry):
                self._idle_entries.remove(best_entry)
                return _transfer_entry(best_entry, context, origin, hit)
            if is_continuation and hit.shared_bytes is None:
                return _fork_conversation(best_entry, context, origin)
            if reusable_length >= _MIN_COPY_LENGTH:
                return _copy_entry(best_entry, context, origin, hit)
        return CacheEntry(self._backend.create_cache(), origin)

    def _is_transferable(self, cached: CacheEntry) -> bool:
        """Whether a new request may take ownership of `cached` without copying it.

        False if its rollback is limited: cancelling the request would lose the cached history.

        False if it uses snapshots and `sharing` is not "tokens": their loss would reveal to other
        callers that a chat continued.
        """
        would_leak = self._backend.capabilities.uses_snapshots and cached.origin.sharing != "tokens"
        return not (cached.target.has_limited_rollback or would_leak)

    def release_entry(self, entry: CacheEntry) -> None:
        if len(entry.target) and entry.origin.sharing != "none":
            for cache in (entry.target, *entry.drafts.values()):
                cache.free_speculative_buffers()
            self._idle_entries = [*self._idle_entries, entry][-_MAX_IDLE_ENTRIES:]
            self.evict_to_size(self._budget.max_bytes // 4 + self._get_entry_bytes(entry))

    def evict_to_size(self, max_bytes: int) -> None:
        while self._idle_entries and self.byte_count > max_bytes:
            del self._idle_entries[0]

    def clear(self) -> None:
        self._idle_entries = []


def _transfer_entry(
    cached: CacheEntry, context: Context, origin: PromptOrigin, hit: CacheHit
) -> CacheEntry:
    ids = context.token_ids
    cached.target.rollback_to_prefix(ids, hit.count_uncached_tokens(ids))
    if hit.shared_bytes is None:
        return CacheEntry(cached.target, origin, cached.drafts, cached.conversation_scope)
    for cache in cached.drafts.values():
        cache.rollback_to_prefix(_get_draft_prefix(context, hit), uncached_count=0)
    return CacheEntry(cached.target, origin, cached.drafts)


def _fork_conversation(cached: CacheEntry, context: Context, origin: PromptOrigin) -> CacheEntry:
    """Continue the conversation of `cached` with its learned state, on copies of its caches."""
    drafts = {
        backend: cache.fork_prefix(cache.tokens[: cache.prefix_length], uncached_count=0)
        for backend, cache in cached.drafts.items()
    }
    scope, cached.conversation_scope = cached.conversation_scope, Scope()
    return CacheEntry(cached.target.fork_prefix(context.token_ids), origin, drafts, scope)


def _copy_entry(
    cached: CacheEntry, context: Context, origin: PromptOrigin, hit: CacheHit
) -> CacheEntry:
    ids, draft_prefix = context.token_ids, _get_draft_prefix(context, hit)
    drafts = {
        backend: cache.fork_prefix(draft_prefix, uncached_count=0)
        for backend, cache in cached.drafts.items()
    }
    return CacheEntry(
        cached.target.fork_prefix(ids, hit.count_uncached_tokens(ids)), origin, drafts
    )


def _get_draft_prefix(context: Context, hit: CacheHit) -> list[int]:
    """Return the reusable draft ids. They are limited too, since draft timing reveals hits."""
    if context.views is None:
        return []
    if hit.shared_bytes is None:
        return context.views.draft_transcript.ids if context.views.draft_transcript else []
    return context.views.get_draft_prefix(hit.token_count, hit.shared_bytes)
