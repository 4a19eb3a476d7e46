"""Wraps transformers' response parser and tracks the text offset of each event."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokentiming.chat.formats import Json


class RegionOpened(NamedTuple):
    field: str
    # The opener's regex match. Its `string` is all the input so far.
    match: Any


class RegionChunk(NamedTuple):
    field: str
    text: str


class RegionClosed(NamedTuple):
    field: str
    value: Any
    # Input after the closer; a closing pattern matches only after lookahead.
    remaining_text: str


def load_template(template: Json) -> Any:
    # Lazy import: transformers takes a second to import, and many models have no markup.
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template(template)


class RegionParser:
    def __init__(self, template: Any, tools: list[Json]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._fields, self._parser = template.fields, ResponseParser(template, "", tools=tools)
        self._text = ""
        # A tool call's text is parsed long before it is emitted.
        self._parsed_length = self._emitted_length = 0

    @property
    def pending_text(self) -> str:
        return self._text[self._emitted_length :]

    def feed_text(self, text: str) -> Iterator[RegionOpened | RegionChunk | RegionClosed]:
        """An empty `text` ends the input. A template's own parsers may raise any exception."""
        self._text += text
        for event in self._parser.feed(text) if text else self._parser.finalize()[1]:
            name, field = event["field"], self._fields[event["field"]]
            if event["type"] == "region_chunk":
                self._advance_offsets(
                    name, self._text.find(event["text"], self._parsed_length) + len(event["text"])
                )
                yield RegionChunk(name, event["text"])
            elif field.open_re and event["type"] == "region_open":
                match = field.open_re.search(self._text, self._parsed_length)
                self._advance_offsets(name, match.end())
                yield RegionOpened(name, match)
            elif field.open_re:
                match = field.close_re and field.close_re.search(self._text, self._parsed_length)
                if name == "tool_calls" and match is None and _needs_closer(field):
                    raise ValueError("The tool call is truncated.")
                yield RegionClosed(name, event["value"], self._text[match.end() :] if match else "")

    def _advance_offsets(self, field: str, end: int) -> None:
        self._parsed_length = end
        if field != "tool_calls":
            self._emitted_length = end


def _needs_closer(field: Any) -> bool:
    """Only JSON is self-delimiting. A call with `text` content is parsed as JSON later."""
    return bool(field.close_re) and field.content not in ("json", "text")
