"""Incrementally splits a model's output into thinking, text and tool calls."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from tokentiming.chat.arguments import parse_arguments, parse_strict_json
from tokentiming.chat.formats import CallFormat, Format
from tokentiming.chat.patterns import (
    build_head_pattern,
    build_marker_pattern,
    build_response_template,
)
from tokentiming.chat.regions import (
    RegionChunk,
    RegionClosed,
    RegionOpened,
    RegionParser,
    load_template,
)
from tokentiming.chat.scanner import Parsing, Scanner
from tokentiming.chat.tools import Tool
from tokentiming.checkpoints.templates import THINKING_FIELDS

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}


class Segment(NamedTuple):
    """A segment of parsed output.

    A tool call is `call` with the name, `arguments` fragments and, if the call is valid, `called`
    with the complete arguments.
    """

    kind: Literal["thinking", "text", "control", "call", "arguments", "called"]
    text: str


class MessageParser:
    """Finds regions with transformers' parser. An unparsable tool call is emitted as text."""

    def __init__(self, format: Format, tools: Sequence[Tool] = (), open_markup: str = "") -> None:
        """`open_markup` is the markup of the region that the prompt leaves open."""
        self._calls, self._tools = format.calls, {tool.name: tool for tool in tools}
        self._template = (
            None if format == Format() else load_template(build_response_template(format))
        )
        self._tool_definitions = [tool.definition for tool in tools]
        self._segments: list[Segment] = []
        self._control_names: set[str] = set()
        # Source text of the current tool call.
        self._raw_call_text: list[str] = []
        self._is_after_call, self._hides_controls = False, True
        # Set while inside a thinking block.
        self._thinking_parser: RegionParser | None = None
        self._thinking_closer = format.thinking.closer if format.thinking else ""
        self._scanner = Scanner()
        self._coroutine = self._parse_message()
        self.feed_text(open_markup)

    @property
    def is_thinking(self) -> bool:
        """False once the closer has arrived, even while the region parser still buffers it."""
        return (
            self._thinking_parser is not None
            and self._thinking_closer not in self._thinking_parser.pending_text
        )

    def feed_text(self, text: str, control_name: str = "") -> list[Segment]:
        """`control_name` names a control token that follows `text`. It may be a marker."""
        if self._template is None:
            candidates = Segment("text", text), Segment("control", control_name)
            return [segment for segment in candidates if segment.text]
        self._control_names |= {control_name} - {""}
        # Feed one character at a time, so that the result is independent of chunk boundaries.
        for unit in filter(None, (*text, control_name)):
            self._scanner.buffer += unit
            self._raw_call_text.append(unit)
            next(self._coroutine)
        return self._drain_segments()

    def finish_parsing(self) -> list[Segment]:
        self._scanner.has_ended = True
        if self._template is not None:
            next(self._coroutine, None)
        return self._drain_segments()

    def _drain_segments(self) -> list[Segment]:
        segments, self._segments = [segment for segment in self._segments if segment.text], []
        merged = []
        for kind, group in groupby(segments, lambda segment: segment.kind):
            same_kind = list(group)
            merged += (
                same_kind
                if kind == "control"
                else [Segment(kind, "".join(p.text for p in same_kind))]
            )
        return merged

    def _parse_message(self) -> Parsing[None]:
        while self._scanner.buffer or not self._scanner.has_ended:
            head = yield from self._parse_region()
            self._thinking_parser = None
            while head and self._calls:
                head = yield from self._parse_call(self._calls, head)

    def _parse_region(self) -> Parsing[Any]:
        """Parse to the end of a region or the start of a call. Return the call's match, if any."""
        region_parser, scanner = RegionParser(self._template, self._tool_definitions), self._scanner
        while True:
            unit = yield from scanner.read_unit(self._control_names)
            try:
                for event in region_parser.feed_text(unit):
                    match event:
                        case RegionChunk(field, text):
                            self._add_region_text(field, text)
                        case RegionOpened(field, _) if field in THINKING_FIELDS:
                            self._thinking_parser = region_parser
                        case RegionOpened("call", head):
                            self._raw_call_text = [head.string[head.start() :] + scanner.buffer]
                            scanner.prepend_text(head.string[head.start("arguments") :])
                            return head
                        case RegionClosed(field, value, remaining_text):
                            if field == "tool_calls":
                                self._add_complete_calls(value)
                            scanner.prepend_text(remaining_text)
                            return None
            except Exception:
                self._fall_back_to_text(region_parser.pending_text)
                return None
            if not unit:
                return None

    def _parse_call(self, calls: CallFormat, head: Any) -> Parsing[Any]:
        """Parse one call. Return the match of the next call's head if a call list continues."""
        scanner, fragments = self._scanner, list[str]()
        schema = tool.parameters if (tool := self._tools.get(head["name"])) else {}

        def write_arguments(text: str) -> None:
            fragments.append(text)
            self._segments.append(Segment("arguments", text))

        self._segments.append(Segment("call", head["name"]))
        try:
            yield from parse_arguments(calls, schema, scanner, write_arguments)
            arguments_json = "".join(fragments) + "}"
            parse_strict_json(arguments_json)
        except (ValueError, RecursionError):
            self._fall_back_to_text("".join(self._raw_call_text).removesuffix(scanner.buffer))
            return None
        self._segments += Segment("arguments", "}"), Segment("called", arguments_json)
        self._is_after_call, self._raw_call_text = True, [scanner.buffer]
        if calls.separator is None:
            return None
        if head := (
            yield from scanner.match_pattern(
                build_marker_pattern(calls.separator) + build_head_pattern(calls)
            )
        ):
            scanner.prepend_text(head["arguments"])
            return head
        yield from scanner.match_pattern(build_marker_pattern(calls.list_end))
        return None

    def _fall_back_to_text(self, text: str) -> None:
        """Emit `text`, and stop hiding control tokens: the rest of the malformed call follows."""
        self._segments.append(Segment("text", text))
        self._is_after_call, self._hides_controls = False, False

    def _add_complete_calls(self, value: Any) -> None:
        value = parse_strict_json(value) if isinstance(value, str) else value
        calls = list(map(_extract_call, value if isinstance(value, list) else [value]))
        for name, arguments in calls:
            self._segments += [
                Segment("call", name),
                Segment("arguments", arguments),
                Segment("called", arguments),
            ]
        self._is_after_call = True

    def _add_region_text(self, field: str, text: str) -> None:
        if field in THINKING_FIELDS:
            self._add_text("thinking", text)
        elif field in ("content", "answer"):
            self._add_text("text", text.lstrip() if self._is_after_call else text)
            self._is_after_call &= text.isspace()

    def _add_text(self, kind: Literal["thinking", "text"], text: str) -> None:
        hidden_names = self._control_names if self._hides_controls else ()
        names_pattern = "|".join(re.escape(name) for name in hidden_names if name in text)
        parts = re.split(f"({names_pattern})", text) if names_pattern else [text]
        for index, part in enumerate(parts):
            if index % 2 == 0:
                self._segments.append(Segment(kind, part))
            elif kind == "text":
                self._segments.append(Segment("control", part))


def _extract_call(parsed: Any) -> tuple[str, str]:
    """Return a call's name and JSON arguments. Raise on an invalid value or an extra key."""
    function = parsed.get("function", parsed)
    name, arguments = function["name"], function.get("arguments", function.get("parameters")) or {}
    arguments = parse_strict_json(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("The JSON is not a tool call.")
    if function.keys() - _CALL_KEYS or function.keys() >= {"arguments", "parameters"}:
        raise ValueError("An argument stands outside the arguments.")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
