"""Decides how much of one request's KV cache another may reuse.

A cache hit is observable in `cached_tokens` and in timing. If a hit could end at any token, a
caller could extract another's prompt by probing token by token. So between callers a hit ends only
at a message boundary, and reveals only that both prompts contain that message.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.drafting.pair import Messages
from tokentiming.options import CacheSharing
from tokentiming.runtime.cache import MAX_SNAPSHOTS, count_common_prefix

_UNSTABLE_SUFFIX_LENGTH = 4  # a raw prompt's last tokens, which more text may retokenize
_QUERY_TOKENS = 256  # assumed length of a query after a long document in the same message
_MIN_SNAPSHOT_LENGTH = 16  # tokens


@dataclass(frozen=True, eq=False)
class PromptOrigin:
    """A prompt's sharing settings and message boundaries; one for all choices of a request."""

    vocabulary: Vocabulary
    prompt_tokens: int
    salt: str | None = None
    sharing: CacheSharing = "tokens"
    messages: Messages = ()
    message_ends: Sequence[int] = ()  # in a chat prompt, the index after each message's end token
    turn_start: int = 0  # the end of the last user message, if the assistant's turn has begun
    may_reuse_cache: bool = True  # False if every prompt token needs logits

    def get_snapshot_positions(self, divergence: int = 0) -> list[int]:
        """Return the positions where later prompts may diverge, the most probable first.

        The next prompt replaces the answer. The next user message also rewrites the whole turn,
        since templates drop its reasoning. Another chat diverges as one did at `divergence`, after
        the system message, or at its own query.

        Other callers can observe a snapshot in `cached_tokens`, so unless `sharing` is "tokens",
        its position must not depend on the content of any message after it.
        """
        *earlier_ends, end = self.message_ends or [self.prompt_tokens - _UNSTABLE_SUFFIX_LENGTH]
        first_end, query_start = (earlier_ends[0], earlier_ends[-1]) if earlier_ends else (0, 0)
        if end - query_start > 2 * _QUERY_TOKENS:
            query_start = end - _QUERY_TOKENS
        ranked = (
            (end, self.turn_start, divergence, first_end, query_start)
            if self.sharing == "tokens"
            else (end, self.turn_start, first_end)
        )
        positions = [
            position for position in dict.fromkeys(ranked) if position >= _MIN_SNAPSHOT_LENGTH
        ]
        return positions[:MAX_SNAPSHOTS]


@dataclass(frozen=True)
class CacheHit:
    token_count: int
    # Set if the hit was truncated: both prompts share at least this many bytes of text.
    shared_bytes: int | None = None
    may_transfer: bool = True  # if False, the cache is copied, so its owner observes no change

    def count_uncached_tokens(self, token_ids: list[int]) -> int:
        """Return how many trailing tokens of `token_ids` must not come from the cache."""
        return 1 if self.shared_bytes is None else max(len(token_ids) - self.token_count, 1)


_CACHE_MISS = CacheHit(0, 0)


def match_cached_prefix(
    owner: PromptOrigin,
    cached_ids: list[int],
    completion: str | None,
    requester: PromptOrigin,
    ids: list[int],
) -> CacheHit:
    """Return the cached prefix that `requester` may reuse. `completion` is the owner's output."""
    modes = {owner.sharing, requester.sharing}
    is_private = owner is not requester and (owner.salt != requester.salt or "none" in modes)
    if is_private or not requester.may_reuse_cache:
        return _CACHE_MISS
    shared_length = count_common_prefix(cached_ids, ids)
    if owner is requester or modes == {"tokens"}:
        return CacheHit(shared_length)
    if requester.message_ends:
        return _match_chat_prefix(owner, completion, requester, ids, shared_length)
    return _match_raw_prefix(owner, completion, ids, shared_length)


def _match_chat_prefix(
    owner: PromptOrigin,
    completion: str | None,
    requester: PromptOrigin,
    ids: list[int],
    shared_length: int,
) -> CacheHit:
    """The hit ends with a shared message, so a transfer reveals nothing more to `owner`."""
    if completion is not None and shared_length >= owner.prompt_tokens:
        ends = requester.message_ends[bisect_right(requester.message_ends, owner.prompt_tokens) :]
        text, expected = b"", completion.encode().strip()
        for start, end in pairwise([owner.prompt_tokens, *ends]):
            text += requester.vocabulary.decode_bytes(ids[start : end - 1])
            if text.strip() == expected:
                return CacheHit(shared_length)
            if len(text.strip()) > len(expected):
                break
    message_count = bisect_right(owner.message_ends, shared_length)
    pairs = takewhile(
        lambda pair: pair[0] == pair[1], zip(owner.messages, requester.messages, strict=False)
    )
    shared_bytes = sum(len(message["content"].encode(errors="ignore")) for message, _ in pairs)
    return (
        CacheHit(owner.message_ends[message_count - 1], shared_bytes)
        if message_count
        else _CACHE_MISS
    )


def _match_raw_prefix(
    owner: PromptOrigin, completion: str | None, ids: list[int], shared_length: int
) -> CacheHit:
    """The cache is copied, since a transfer would reveal the match to `owner`."""
    if shared_length < owner.prompt_tokens:
        return _CACHE_MISS
    decode_bytes, prompt_length = owner.vocabulary.decode_bytes, owner.prompt_tokens
    if completion is not None and decode_bytes(ids[prompt_length:]).lstrip().startswith(
        completion.encode().strip()
    ):
        return CacheHit(shared_length, may_transfer=False)
    return CacheHit(prompt_length, len(decode_bytes(ids[:prompt_length])), may_transfer=False)
