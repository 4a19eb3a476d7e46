"""One assistant turn, as the parts and events from which every API builds its response."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokentiming.chat.stream_parser import StreamParser
from tokentiming.decoding.request import Request
from tokentiming.results import Chunk

type PartKind = Literal["thinking", "text", "call"]
type FinishReason = Literal["stop", "length", "calls"]


@dataclass
class Part:
    kind: PartKind
    index: int  # index in `Turn.parts`
    call_index: int = 0  # index among the turn's tool calls
    name: str = ""  # the tool name, for a call
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    # Fragments of the text, or of a call's arguments.
    fragments: list[str] = field(default_factory=list)
    # False for a call until its arguments are validated.
    is_complete: bool = True

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class Event(NamedTuple):
    kind: Literal["opened", "grew", "closed"]
    part: Part
    text: str = ""


class Turn:
    """A malformed or truncated call stays incomplete, and its raw text follows as a text part."""

    def __init__(self, request: Request, stream_parser: StreamParser, has_schema: bool) -> None:
        self.request, self._stream_parser, self._has_schema = request, stream_parser, has_schema
        self.parts: list[Part] = []
        self._open_part: Part | None = None

    @property
    def complete_parts(self) -> list[Part]:
        return [part for part in self.parts if part.is_complete]

    @property
    def stop_string(self) -> str | None:
        return self._stream_parser.stop_matcher.matched_stop

    @property
    def thinking_token_count(self) -> int:
        return self._stream_parser.thinking_token_count

    @property
    def is_truncated(self) -> bool:
        """Whether `max_tokens` ended the turn, or a stop string removed part of its JSON."""
        if self._has_schema and self.stop_string is not None:
            return True
        return self.request.result is not None and self.request.result.finish_reason == "length"

    def get_text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def get_finish_reason(self, parts: list[Part]) -> FinishReason:
        """Return the finish reason for a client that received `parts`.

        It is never "calls" if a call is incomplete, so that the client does not execute that call.
        """
        if self.is_truncated:
            return "length"
        calls_complete = [part.is_complete for part in parts if part.kind == "call"]
        return "calls" if calls_complete and all(calls_complete) else "stop"

    def process_chunk(self, chunk: Chunk) -> Iterator[Event]:
        """Yield the events for `chunk`. Call once for each chunk of the request, in order."""
        for kind, text in self._stream_parser.segment_queue.popleft():
            if kind == "called":
                self.parts[-1].is_complete = True
                yield from self._close_part()
            elif kind == "call":
                call_index = sum(part.kind == "call" for part in self.parts)
                call = Part("call", len(self.parts), call_index, text, is_complete=False)
                yield from self._begin_part(call)
            else:
                if kind in ("thinking", "text") and not (
                    self._open_part and self._open_part.kind == kind
                ):
                    yield from self._begin_part(Part(kind, len(self.parts)))
                self.parts[-1].fragments.append(text)
                yield Event("grew", self.parts[-1], text)
        if chunk.result:
            yield from self._close_part()

    def _begin_part(self, part: Part) -> Iterator[Event]:
        yield from self._close_part()
        self.parts.append(part)
        self._open_part = part
        yield Event("opened", part)

    def _close_part(self) -> Iterator[Event]:
        part, self._open_part = self._open_part, None
        if part:
            yield Event("closed", part)
