"""Renders a chat template as transformers does.

A template is untrusted code, so it runs in Jinja's sandbox and receives only JSON types.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, ClassVar

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CONTINUATION_MARKER = "CONTINUE_FINAL_MESSAGE_TAG "


def render_chat(
    template: str, chat: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    context = {"tools": None, "documents": None, "add_generation_prompt": False} | to_json_types(
        variables
    )
    messages = list(map(_normalize_message, to_json_types(chat)))
    if not (field := context.pop("continue_final_message", False)):
        return _compile_template(template).render(context, messages=messages)
    if context["add_generation_prompt"]:
        raise ValueError("continue_final_message does not go with add_generation_prompt")
    field = field if isinstance(field, str) else "content"
    for key in THINKING_FIELDS if field in THINKING_FIELDS else [field]:
        if key == field or key in messages[-1]:
            messages[-1][key] += _CONTINUATION_MARKER
    text, marker, suffix = (
        _compile_template(template)
        .render(context, messages=messages)
        .rpartition(_CONTINUATION_MARKER.strip())
    )
    if not marker:
        raise ValueError("it leaves out the message that is to be continued")
    return text if suffix.startswith(" ") else text.rstrip()  # a template may trim a message


def to_json_types(value: Any) -> Any:
    """Convert `value` to JSON types, since the sandbox lets templates call objects' methods."""
    if isinstance(value, Mapping):
        return {to_json_types(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_types, value))
    if is_dataclass(value) and not isinstance(value, type):
        return to_json_types(asdict(value))
    if hasattr(value, "model_dump"):  # a pydantic model, as OpenAI's client returns
        return to_json_types(value.model_dump())
    if callable(value):  # a tool function
        from transformers.utils import get_json_schema

        return get_json_schema(value)
    return (
        value
        if type(value) in (str, int, float, bool, type(None))
        else json.loads(json.dumps(value, default=_to_json_scalar))
    )


def _to_json_scalar(value: Any) -> Any:
    """Return a NumPy scalar's Python value, or a type-name placeholder for any other object."""
    return value.item() if getattr(value, "ndim", None) == 0 else f"<{type(value).__name__}>"


def _normalize_message(raw_message: dict[str, Any]) -> dict[str, Any]:
    """Drop None values, and set both `thinking` and `reasoning_content`: templates read either."""
    message = {key: value for key, value in raw_message.items() if value is not None}
    thinking = next((message[key] for key in THINKING_FIELDS if key in message), None)
    return (
        message
        if thinking is None
        else {"thinking": thinking, **message, "reasoning_content": thinking}
    )


@lru_cache(8)
def _compile_template(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {
        "raise_exception": _raise_template_error,
        "strftime_now": _format_current_time,
        # Do not expose the dict class, whose unbound methods could mutate a dict.
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": lambda *args, **kwargs: _RestrictedNamespace(dict(*args, **kwargs)),
    }
    return sandbox.from_string(template)


class _GenerationExtension(Extension):
    """`{% generation %}` marks assistant output for training. Its body is rendered unchanged."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        return nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number
        )


class _RestrictedNamespace(Namespace):
    """Rejects names such as `__html__`, which Python code outside the sandbox would call."""

    def __init__(self, values: dict[str, Any]) -> None:
        Namespace.__init__(self)
        for name, value in values.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _format_current_time(format: str, day_offset: int = 0) -> str:
    """`day_offset` extends transformers' function, for the `yesterdayDate` of Ollama templates."""
    return (datetime.now() + timedelta(days=day_offset)).strftime(format)


def _raise_template_error(message: str) -> None:
    raise TemplateError(message)
