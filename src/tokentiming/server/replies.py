"""A response to a job: one JSON object, or a stream of server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Protocol

from tokentiming.chat.formats import Json
from tokentiming.decoding.request import Request
from tokentiming.results import Chunk, compute_tokens_per_pass
from tokentiming.server import limits
from tokentiming.server.errors import ApiError
from tokentiming.server.jobs import Job

_SPECULATION_FIELDS = ("target_passes", "drafted_tokens", "accepted_tokens", "draft_passes")


class HasRequest(Protocol):
    request: Request


class Reply[Choice: HasRequest](ABC):
    """Each API's subclass defines its stream events and its non-streaming response."""

    stream_terminator = ""  # follows the last event

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self.stats = [choice.request.context.stats for choice in choices]

    async def collect_response(self, job: Job) -> Json:
        async for output in job.stream_outputs():
            for choice_index, chunk in output:
                list(self.process_chunk(choice_index, chunk))
        return self.build_response()

    async def stream_events(self, job: Job) -> AsyncIterator[str]:
        """Yield one write per step, and a keep-alive after `KEEP_ALIVE_SECONDS` without output."""
        yield self._format_events(self.build_start_events())
        last_write_time = time.monotonic()
        try:
            async for output in job.stream_outputs():
                text = self._format_events(
                    event for item in output for event in self.process_chunk(*item)
                )
                if text or time.monotonic() - last_write_time >= limits.KEEP_ALIVE_SECONDS:
                    yield text or self.format_keep_alive()
                    last_write_time = time.monotonic()
        except ApiError as error:  # the HTTP status has already been sent
            yield self.format_event(self.build_error_event(error)) + self.stream_terminator
        else:
            yield self._format_events(self.build_end_events()) + self.stream_terminator

    @abstractmethod
    def build_start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def process_chunk(self, choice_index: int, chunk: Chunk) -> Iterator[Json]:
        """Return the events for one token of the choice at `choice_index`."""

    @abstractmethod
    def build_end_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def build_response(self) -> Json:
        """Return the non-streaming response. Call after all chunks have been processed."""

    def build_error_event(self, error: ApiError) -> Json:
        return error.body

    def format_event(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def format_keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def summarize_speculation(self) -> Json:
        totals = {
            name: sum(getattr(stats, name) for stats in self.stats) for name in _SPECULATION_FIELDS
        }
        return {
            "speculation": {
                **totals,
                "tokens_per_pass": round(compute_tokens_per_pass(self.stats) or 1.0, 3),
                "note": next((stats.note for stats in self.stats if stats.note), None),
            }
        }

    def _format_events(self, events: Iterable[Json]) -> str:
        return "".join(map(self.format_event, events))
