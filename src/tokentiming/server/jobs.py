"""One HTTP request's engine requests, and their output from the engine thread to the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from tokentiming.decoding.request import Request
from tokentiming.results import Chunk
from tokentiming.server import limits
from tokentiming.server.errors import ApiError
from tokentiming.server.metrics import Metrics

# One step's chunks, each with its choice index.
type StepOutput = list[tuple[int, Chunk]]


class Job:
    def __init__(self, choice_count: int, metrics: Metrics) -> None:
        """Called on the event loop, before the `choice_count` requests are prepared."""
        self.choice_count = choice_count
        self.requests: Sequence[Request] = ()
        self.is_finished = self.is_cancelled = False
        self.is_response_closed = False  # the response was sent, or the connection was lost
        self._metrics, self._arrival_time = metrics, time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue[StepOutput | BaseException | None]()
        # By choice index, for choices that have produced output.
        self._last_output_times: dict[int, float] = {}

    @property
    def occupies_queue(self) -> bool:
        """Unsent output counts too, so that `max_queue` bounds its memory."""
        return not (self.is_finished and self.is_response_closed)

    def cancel_requests(self) -> None:
        self.is_cancelled = True
        for request in self.requests:
            request.cancel()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _create_cancellation_error()

    async def stream_outputs(self) -> AsyncIterator[StepOutput]:
        """Yield each step's output, or [] after `KEEP_ALIVE_SECONDS` of queueing or prefill."""
        try:
            while (item := await self._receive_output()) is not None:
                if isinstance(item, BaseException):
                    raise ApiError.from_exception(item)
                yield item
        finally:
            self.cancel_requests()

    async def _receive_output(self) -> StepOutput | BaseException | None:
        try:
            return await asyncio.wait_for(self._queue.get(), limits.KEEP_ALIVE_SECONDS)
        except TimeoutError:
            return []

    def has_output(self) -> bool:
        return any(
            request.chunks or request.error or request.cancelled for request in self.requests
        )

    def deliver_output(self) -> None:
        """Called by the engine thread between steps."""
        output: StepOutput = []
        for choice_index, request in enumerate(self.requests):
            if request.chunks:
                self._record_latency(choice_index)
            while request.chunks:
                output.append((choice_index, request.chunks.popleft()))
        failure = next((request.error for request in self.requests if request.error), None)
        if any(request.cancelled for request in self.requests):
            failure = failure or _create_cancellation_error()
        self.is_finished = bool(failure) or all(request.result for request in self.requests)
        if self.is_finished:
            self._metrics.record_finished_requests(
                self.requests, time.perf_counter() - self._arrival_time
            )
        with suppress(RuntimeError):  # the event loop is closed
            for item in [output] * bool(output) + [failure] * self.is_finished:
                self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    def _record_latency(self, choice_index: int) -> None:
        now, metrics = time.perf_counter(), self._metrics
        histogram = (
            metrics.inter_token_latency
            if choice_index in self._last_output_times
            else metrics.time_to_first_token
        )
        histogram.observe(now - self._last_output_times.get(choice_index, self._arrival_time))
        self._last_output_times[choice_index] = now


def _create_cancellation_error() -> ApiError:
    return ApiError("The request was cancelled.", status=499)
