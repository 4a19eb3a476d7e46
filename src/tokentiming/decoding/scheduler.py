"""Selects the requests of each decoding step. Any number of threads may wait for results."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice

from tokentiming.decoding.cache_budget import CacheBudget
from tokentiming.decoding.loop import DecodingLoop
from tokentiming.decoding.prefix_cache import CacheEntry, PrefixCache
from tokentiming.decoding.request import Request
from tokentiming.decoding.sharing import match_cached_prefix
from tokentiming.drafting.guesser import Scope
from tokentiming.runtime.cache import count_common_prefix
from tokentiming.runtime.threads import release_lock

MAX_RUNNING = 32
_MIN_PENDING_PREFIX = 32  # the minimum shared tokens for which to wait for another prefill


class Scheduler:
    """Continuous batching. There is no worker thread: one waiting caller runs each step."""

    def __init__(self, loop: DecodingLoop, budget: CacheBudget) -> None:
        self.loop = loop
        self.prefix_cache = PrefixCache(loop.target, budget)
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._budget = budget
        self._condition = threading.Condition()
        self._step_thread_id: int | None = None  # the thread that is running a step

    @property
    def cache_usage(self) -> float:
        """The fraction of `cache_bytes` that running requests use."""
        return self._count_cache_bytes(list(self.running)) / max(self._budget.max_bytes, 1)

    def submit_requests(self, requests: Iterable[Request]) -> None:
        with self._condition:
            self.waiting.extend(requests)

    def cancel_requests(self, requests: Iterable[Request]) -> None:
        """Cancel `requests` and release their caches. Finished requests are unaffected."""
        with self._condition:
            for request in requests:
                request.cancel()
            if self._step_thread_id is None:
                self._remove_finished()
            self._condition.notify_all()

    def run_until(self, is_ready: Callable[[], object]) -> None:
        """Run steps until `is_ready()`, which must be true once the caller's requests are done."""
        if self._step_thread_id == threading.get_ident():
            raise RuntimeError("An engine cannot be called from its own processors or guessers.")
        while True:
            with self._condition:
                self._condition.wait_for(lambda: is_ready() or self._step_thread_id is None)
                if is_ready():
                    return
                self._step_thread_id = threading.get_ident()
            try:
                with self._condition:
                    self._admit_requests()
                if self.running:
                    self.loop.run_step(self.running)
            except BaseException as error:  # the caches may be partially written
                for request in self.running:
                    _abort_request(request, error)
                if not isinstance(error, Exception):
                    release_lock()
                    raise
            finally:
                with self._condition:
                    self._step_thread_id = None
                    self._remove_finished()
                    self._condition.notify_all()

    def _admit_requests(self) -> None:
        """Admit requests in FIFO order. Each one fits alone, or it would have been refused."""
        max_bytes = self._budget.max_bytes
        while len(self.running) > 1 and self._count_cache_bytes(self.running) > max_bytes:
            newest = self.running.pop()  # preempted; it is prefilled again when it resumes
            self._release_caches(newest)
            self.waiting.appendleft(newest)
        for request in list(islice(self.waiting, 2 * MAX_RUNNING)):
            is_full = self._count_cache_bytes([*self.running, request]) > 0.8 * max_bytes
            if len(self.running) >= MAX_RUNNING or (self.running and is_full):
                break
            # Starting a request may garbage-collect an abandoned stream, which cancels its request.
            if not (request.is_done or self._wait_for_prefix(request)):
                self.waiting.remove(request)
                self._start_request(request)
        self.prefix_cache.evict_to_size(max_bytes - self._count_cache_bytes(self.running))

    def _wait_for_prefix(self, waiting_request: Request) -> bool:
        """Whether a running request is prefilling a long prefix of `waiting_request`."""
        for running in self.running:
            if not running.cache_entry:
                continue
            shared_length = _get_pending_prefix_length(
                running, running.cache_entry, waiting_request
            )
            if shared_length:
                # A recurrent state needs a snapshot where the two diverge.
                if shared_length < running.origin.prompt_tokens:
                    running.cache_entry.target.request_snapshots(
                        running.origin.get_snapshot_positions(shared_length)
                    )
                return True
        return False

    def _start_request(self, request: Request) -> None:
        context = request.context
        active_entries = [other.cache_entry for other in self.running if other.cache_entry]
        self.running.append(request)
        entry = request.cache_entry = self.prefix_cache.acquire_entry(
            context, request.origin, active_entries
        )
        context.draft_caches, context.conversation_scope = entry.drafts, entry.conversation_scope
        context.target_cache, entry.committed_length = entry.target, len(entry.target)
        if not context.output_tokens:
            context.stats.cached_tokens = len(entry.target)

    def _remove_finished(self) -> None:
        running, self.running = self.running, []
        for request in running:  # garbage-collecting an abandoned stream can re-enter this method
            if not request.is_done:
                self.running.append(request)
                continue
            if request.cache_entry:
                request.cache_entry.completion = request.result.text if request.result else None
                self.prefix_cache.release_entry(request.cache_entry)
            self._release_caches(request)
        if any(request.cancelled for request in list(self.waiting)):
            self.waiting = deque(request for request in list(self.waiting) if not request.cancelled)

    @staticmethod
    def _release_caches(request: Request) -> None:
        context = request.context
        request.cache_entry, context.target_cache, context.draft_caches = None, None, {}
        context.conversation_scope, context.request_scope = Scope(), Scope()

    def _count_cache_bytes(self, requests: list[Request]) -> int:
        return sum(self._budget.get_running_bytes(request.context) for request in requests)


def _get_pending_prefix_length(
    running: Request, entry: CacheEntry, waiting_request: Request
) -> int:
    """Return the prefix length that is reusable after `running` is prefilled, or 0 if too short."""
    texts = running.context.token_ids, waiting_request.context.token_ids
    min_length = len(entry.target) + _MIN_PENDING_PREFIX
    if running.context.output_tokens or count_common_prefix(*texts) < min_length:
        return 0
    hit = match_cached_prefix(running.origin, texts[0], None, waiting_request.origin, texts[1])
    return hit.token_count if hit.token_count >= min_length else 0


def _abort_request(request: Request, error: BaseException) -> None:
    """After Ctrl-C the KV cache retains its committed tokens. After an `Exception` it is freed."""
    if isinstance(error, Exception):
        request.cache_entry = None
    else:
        error = RuntimeError("The decoding step was interrupted in the thread that was running it.")
    if request.cache_entry:
        request.cache_entry.recover_after_interrupt()
    if not request.is_done:
        request.error = error
