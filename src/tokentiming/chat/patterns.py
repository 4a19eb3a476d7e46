"""A format's markers as regular expressions, and as a response template for transformers."""

import re
from collections.abc import Iterable

from tokentiming.chat.formats import CallFormat, Format, Json, Region, TaggedArguments
from tokentiming.decoding.lark import MARKER_WHITESPACE

TOOL_NAME_PATTERN = r'[^\s"<>\[\]{}]{1,128}'
_PLACEHOLDER_PATTERNS = {
    " ": MARKER_WHITESPACE,
    "\n": r"\n?",
    "$space": " ",
    "$name": f"(?P<name>{TOOL_NAME_PATTERN})",
    "$id": r"[\w-]{1,64}",
    "$key": r'(?P<key>[^<>"\n]{1,256})',
}
_PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, _PLACEHOLDER_PATTERNS))})")
_LITERAL_PREFIX = re.compile(r"(?:\\\W|[^\\.^$*+?{}\[\]|()])*")


def build_marker_pattern(*markers: str) -> str:
    """Match any of `markers`. Requires the `regex` package, which allows duplicate group names."""
    alternatives = (
        "".join(
            _PLACEHOLDER_PATTERNS.get(part) or re.escape(part)
            for part in _PLACEHOLDER.split(marker)
        )
        for marker in markers
    )
    return f"(?:{'|'.join(alternatives)})"


def build_head_pattern(calls: CallFormat) -> str:
    """Match from an opener's end to the start of the arguments, to exclude similar plain text."""
    arguments_start = (
        MARKER_WHITESPACE + "<" if isinstance(calls.arguments, TaggedArguments) else r"\{"
    )
    return f"{build_marker_pattern(*calls.heads)}(?P<arguments>{arguments_start})"


def build_response_template(format: Format) -> Json:
    """The field `call` only marks the start of a tool call; `arguments.py` parses the rest."""
    start = (
        rf"\A(?:{MARKER_WHITESPACE}{build_marker_pattern(format.header)})?{MARKER_WHITESPACE}"
        if format.header
        else rf"\A{MARKER_WHITESPACE}"
    )
    fields: Json = {"content": {}}
    if format.shipped:
        fields = dict(format.shipped["fields"])
    else:
        if thinking := format.thinking:
            # A model may start with the closer, as if the prompt had opened a thinking block.
            leading_closer = (
                "" if format.header else f"|(?={build_marker_pattern(thinking.closer)})"
            )
            space = " ?" if format.strips_space_after_thinking else ""
            fields["thinking"] = {
                "open_pattern": (
                    rf"{start}(?:{build_marker_pattern(*thinking.openers)}{MARKER_WHITESPACE}"
                    rf"{leading_closer})"
                ),
                "close_pattern": (
                    rf"{MARKER_WHITESPACE}{build_marker_pattern(thinking.closer)}(?:"
                    rf"{MARKER_WHITESPACE}\n|{space})"
                ),
            }
        if answer := format.answer:
            fields["answer"] = {
                "open_pattern": start + build_marker_pattern(*answer.openers),
                "close": answer.closer,
            }
    if calls := format.calls:
        prefix = MARKER_WHITESPACE if calls.after_text else start
        fields["call"] = {
            "open_pattern": prefix
            + build_marker_pattern(*calls.openers)
            + build_head_pattern(calls),
            "transform": {"name": "{name}"},
        }
        if json_region := calls.unordered:
            fields["tool_calls"] = {
                "open_pattern": (
                    rf"{prefix}{build_marker_pattern(*json_region.openers)}(?="
                    rf"{MARKER_WHITESPACE}[{{\[])"
                ),
                "close": json_region.closer,
            }
    return (format.shipped or {"start_anchor": "unused"}) | {"fields": fields}


def get_template_region(template: Json, field_names: Iterable[str]) -> Region | None:
    """Return the markers of the first of `field_names` that `template` defines.

    For a marker that is a regex, use its literal prefix.
    """
    field: Json = next(filter(None, map(template["fields"].get, field_names)), {})
    opener, closer = _get_literal_marker(field, "open"), _get_literal_marker(field, "close")
    return Region((opener,), closer) if opener else None


def _get_literal_marker(field: Json, side: str) -> str:
    if literal := field.get(side):
        return str(literal if isinstance(literal, str) else literal[0])
    literal_prefix = _LITERAL_PREFIX.match(
        re.sub(r"^(\\A|\\s\*)+", "", field.get(f"{side}_pattern", ""))
    )
    return re.sub(r"\\(\W)", r"\1", literal_prefix[0] if literal_prefix else "")
