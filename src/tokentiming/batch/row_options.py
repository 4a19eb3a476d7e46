"""Per-row options, parsed from JSON values or from table cells."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokentiming.errors import InputError

_ALIASES = {
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("schema", "response_format"), "json_schema"),
    "system_prompt": "system",
}
# Request fields that would change the output, each with a regex that matches its neutral values.
_UNSUPPORTED = {
    **dict.fromkeys(("n", "best_of", "num_return_sequences", "num_beams"), r"1(\.0)?"),
    **dict.fromkeys(("tools", "functions", "stop_sequences", "stop_token_ids"), r"\[\]"),
    **dict.fromkeys(("tool_choice", "function_call", "reasoning_effort", "top_logprobs"), ""),
}
_NULL_MARKERS = {"n/a", "N/A", "NA", "NaN", "nan", "#N/A", "NULL", "\\N"}
# By cell delimiter. A semicolon delimiter implies decimal commas.
_THOUSANDS_SEPARATORS = {",": ",", ";": "."}


def is_option(name: str) -> bool:
    """`method` is excluded, since its value can import code."""
    return name in _PARSERS or name in _ALIASES or name in _UNSUPPORTED


def parse_option(name: str, value: Any, delimiter: str | None) -> dict[str, Any]:
    """The option, or {} if unset. A table cell has a `delimiter`. The engine checks ranges."""
    option = _ALIASES.get(name, name)
    if value in (None, "") or (isinstance(value, str) and option != "stop" and value.isspace()):
        return {}
    try:
        parsed = _parse_value(option, _clean_cell(option, value, delimiter) if delimiter else value)
        parsed = _extract_schema(parsed) if parsed and name == "response_format" else parsed
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
        advice = "correct it, or exclude the column with --option-columns"
        raise InputError(f"{name} is {value!r:.60} ({error}); {advice}.") from error
    return {} if parsed is None else {option: parsed}


def _clean_cell(option: str, cell: str, delimiter: str) -> Any:
    if cell.strip() in _NULL_MARKERS:
        if option in ("system", "regex", "stop"):
            raise ValueError("either text or a missing value")
        return None
    separator = _THOUSANDS_SEPARATORS.get(delimiter)
    if separator and _PARSERS.get(option) is _parse_integer:
        return re.sub(rf"^\s*(\d{{1,3}})[{separator}](\d{{3}})\s*$", r"\1\2", cell)
    if option == "stop" and isinstance(_parse_stop(cell), str):
        return re.sub(r"\\[nrt\\]", lambda match: json.loads(f'"{match[0]}"'), cell)
    return cell


def _parse_value(option: str, value: Any) -> Any:
    if value is None or (option in _UNSUPPORTED and re.fullmatch(_UNSUPPORTED[option], str(value))):
        return None
    if not (parse := _PARSERS.get(option)):
        raise ValueError("not supported in batch jobs")
    if isinstance(value, str) or (isinstance(value, float) and parse is _parse_integer):
        value = parse(str(value))  # pandas writes 20 as 20.0
    if option == "system" and not isinstance(value, str):
        raise ValueError("not text")
    if option == "logit_bias" and value is not None:
        return {int(token_id): bias for token_id, bias in value.items()}
    return value


def _extract_schema(response_format: Any) -> Any:
    kind = response_format["type"]
    if kind == "json_schema":
        return dict(response_format.get("json_schema", response_format)["schema"])
    return {"text": None, "json_object": response_format.get("schema", {"type": "object"})}[kind]


def _parse_integer(text: str) -> int:
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"\d+[.,]000", text):
        raise ValueError(f"either {text[:-4]} or {text[:-4]}000")
    if re.fullmatch(r"\d{1,3}([., ']\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    if not (match := re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", text)):
        raise ValueError("not an integer")
    return int(match[1])


def _parse_float(text: str) -> float:
    """Valid values are below 1000, so a comma is a decimal comma."""
    text = unicodedata.normalize("NFKC", text).strip().replace(",", ".").replace("\u2212", "-")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _parse_stop(text: str) -> str | list[str]:
    """A list of strings in JSON or Python syntax, or else one string."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith("[") else ():
        with suppress(ValueError, SyntaxError, MemoryError):
            stops = parse(text)
            if isinstance(stops, list) and all(isinstance(stop, str) for stop in stops):
                return stops
    return text


_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "logprobs"), _parse_integer),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), _parse_float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _parse_float),
    **dict.fromkeys(("json_schema", "logit_bias", "chat_template_kwargs"), json.loads),
    **dict.fromkeys(("system", "regex"), str),
    "stop": _parse_stop,
}
