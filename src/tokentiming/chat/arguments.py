"""Incrementally converts a tool call's arguments from the model's syntax to JSON.

Each parser consumes the call's closer, and raises ValueError on invalid input. It omits the final
brace, so that the arguments are valid JSON only after the complete call is validated.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokentiming.chat.formats import BareKeys, CallFormat, Json, TaggedArguments
from tokentiming.chat.patterns import build_marker_pattern
from tokentiming.chat.scanner import Parsing, Scanner, TextWriter
from tokentiming.chat.tools import get_argument_types, get_json_type
from tokentiming.decoding.lark import MARKER_WHITESPACE

_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


def parse_arguments(
    calls: CallFormat, schema: Json, scanner: Scanner, write: TextWriter
) -> Parsing[None]:
    closer = build_marker_pattern(*calls.closers)
    match calls.arguments:
        case TaggedArguments() as tags:
            yield from _parse_tagged_arguments(tags, calls, schema, scanner, write)
            return
        case BareKeys(quote):
            yield from _parse_bare_key_arguments(re.escape(quote), scanner, write)
        case _:
            yield from _parse_json_arguments(scanner, write)
    yield from scanner.expect_pattern(
        rf"{closer}|{_build_truncated_closer_pattern(calls.closers)}|{MARKER_WHITESPACE}\Z"
    )


def parse_strict_json(text: str) -> Json:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
        members = dict(pairs)
        if len(members) < len(pairs):
            raise ValueError("A key comes twice, so one value would be lost.")
        return members

    value: Json = json.loads(text, object_pairs_hook=reject_duplicate_keys)
    json.dumps(value, allow_nan=False)
    return value


def _build_truncated_closer_pattern(closers: tuple[str, ...]) -> str:
    """Match a closer without its last word at the end of input; a model may end its turn there."""
    prefixes = [prefix for closer in closers if (prefix := closer.rpartition(" ")[0])]
    return (
        rf"{build_marker_pattern(*prefixes)}{MARKER_WHITESPACE}\Z"
        if prefixes
        else build_marker_pattern(*closers)
    )


def _parse_json_arguments(scanner: Scanner, write: TextWriter) -> Parsing[None]:
    depth, in_string, is_escaped = 0, False, False
    while True:
        if not (character := (yield from scanner.read_unit())):
            raise ValueError("The text ends early.")
        if not in_string:
            depth += (character == "{") - (character == "}")
            if not depth:
                return
        # Small models emit unescaped newlines inside strings.
        write(_escape_json_string(character) if in_string and character < " " else character)
        in_string ^= character == '"' and not is_escaped
        is_escaped = character == "\\" and not is_escaped


def _parse_bare_key_arguments(quote: str, scanner: Scanner, write: TextWriter) -> Parsing[None]:
    depth = 0
    while True:
        word = r"(?P<word>[^\s,:{}\[\]<][^,:{}\[\]<]{0,256})(?P<colon>:)?"
        token = yield from scanner.expect_pattern(rf"(?P<quote>{quote})|[\s,:{{}}\[\]]|{word}")
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return
        if token["quote"]:
            write('"')
            yield from scanner.read_until(
                quote, lambda fragment: write(_escape_json_string(fragment))
            )
            write('"')
        elif token["colon"]:
            write(f'"{_escape_json_string(token["word"].strip())}":')
        else:
            write(_PYTHON_CONSTANTS.get(token[0].strip(), token[0]))


def _parse_tagged_arguments(
    tags: TaggedArguments, calls: CallFormat, schema: Json, scanner: Scanner, write: TextWriter
) -> Parsing[None]:
    """A value may contain any tag, so a closing tag counts only if a valid tag follows it.

    The last argument may lack its closing tag, if only another call or the end of input follows.
    """
    closer = build_marker_pattern(*calls.closers)
    next_tag_pattern = (
        f"(?:{MARKER_WHITESPACE}{build_marker_pattern(tags.opener)}|{closer}|"
        f"{_build_truncated_closer_pattern(calls.closers)})"
    )
    next_call_markers = calls.openers if calls.separator is None else (*calls.heads, calls.list_end)
    unclosed_pattern = (
        rf"{closer}(?P<after>{MARKER_WHITESPACE}\Z|{MARKER_WHITESPACE}"
        rf"{build_marker_pattern(*next_call_markers)})"
    )
    value_end_pattern = f"{build_marker_pattern(tags.closer)}{next_tag_pattern}|{unclosed_pattern}"
    types, separator = get_argument_types(schema), ""
    remaining_keys = types or None  # without a schema, any key may follow
    write("{")
    tag_match = yield from scanner.expect_pattern(next_tag_pattern)
    while key := tag_match["key"]:
        write(f'{separator}"{_escape_json_string(key)}": ')
        separator, allowed_types, fragments = ", ", types.pop(key, set()), list[str]()
        if allowed_types == {"string"}:
            write('"')
            tag_match = yield from scanner.read_until(
                value_end_pattern, _create_string_writer(fragments, write)
            )
            write('"')
        else:
            tag_match = yield from scanner.read_until(value_end_pattern, fragments.append)
            write(_coerce_to_json("".join(fragments), allowed_types))
        scanner.prepend_text(tag_match["after"] or "")
        _check_value_closed("".join(fragments), tags, remaining_keys)


def _create_string_writer(fragments: list[str], write: TextWriter) -> TextWriter:
    def write_fragment(fragment: str) -> None:
        fragments.append(fragment)
        write(_escape_json_string(fragment))

    return write_fragment


def _check_value_closed(
    value: str, tags: TaggedArguments, remaining_keys: Mapping[str, object] | None
) -> None:
    """Raise if `value` contains another argument's opening tag, i.e. its closing tag is missing."""
    keys = (match["key"] for match in re.finditer(build_marker_pattern(tags.opener), value))
    if any(remaining_keys is None or key in remaining_keys for key in keys):
        raise ValueError("An argument is not closed.")


def _coerce_to_json(value: str, allowed_types: set[str]) -> str:
    """Encode `value` as JSON of one of `allowed_types` if it parses as one, else as a string."""
    for parse in (parse_strict_json, _parse_python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(value.strip())
            json_type = get_json_type(parsed)
            is_allowed = json_type in allowed_types or (
                json_type == "integer" and "number" in allowed_types
            )
            if json_type != "string" and (is_allowed or "string" not in allowed_types):
                return json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    return f'"{_escape_json_string(value)}"'


def _parse_python_literal(text: str) -> Any:
    """Some templates render values as Python literals, and their models generate the same."""
    if not text.startswith(("[", "{", *_PYTHON_CONSTANTS)):
        raise ValueError("JSON would have read it.")
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def _escape_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
