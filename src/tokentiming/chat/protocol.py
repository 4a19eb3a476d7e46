"""Detects a model's output format from its chat template, the only source in a GGUF file.

A probe message with thinking and tool calls is rendered through the template. A format is accepted
only if parsing the output recovers that message.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokentiming.chat.formats import CALL_FORMATS, THINKING_FORMATS, Format, Json
from tokentiming.chat.parser import MessageParser
from tokentiming.chat.patterns import build_marker_pattern, get_template_region
from tokentiming.chat.template_patch import patch_template
from tokentiming.chat.tools import Tool, to_list
from tokentiming.checkpoints.templates import THINKING_FIELDS

_NO_EFFORT = ("none", "off")
_EFFORT_LEVELS = (*_NO_EFFORT, "minimal", "low", "medium", "high", "xhigh", "max")

_PROBE_QUESTION = "Zq7 asks."
_PROBE_THINKING = "Zq7 thinks."
_PROBE_ANSWER = "Zq7 says."
_PROBE_SYSTEM_PROMPT = "Zq7 rules."
_ARGUMENTS = {"days": 2, "more": {"at": ["noon", 1.5]}, "port": 'Le "Havre"\n7', "zip": "76600"}
_TYPES = {"days": "integer", "more": "object", "port": "string", "zip": "string"}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}
_TOOLS = [
    Tool(name, "Zq7 describes.", {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in ("zq7_tide", "zq7_moon")
]
_CALLS = [
    {"id": f"{n:09}", "type": "function", "function": {"name": tool.name, "arguments": _ARGUMENTS}}
    for n, tool in enumerate(_TOOLS)
]
_USER_MESSAGE = {"role": "user", "content": _PROBE_QUESTION}
_SYSTEM_MESSAGE = {"role": "system", "content": _PROBE_SYSTEM_PROMPT}


@dataclass(frozen=True)
class ChatProtocol:
    format: Format
    source: str  # the chat template's source
    # Replaces `source` if the chat contains tool calls.
    patched_source: str | None = None
    supports_tools: bool = False
    supports_parallel_calls: bool = True  # multiple calls in one history message
    supports_system_message: bool = True  # as the first message
    supports_later_system_message: bool = True
    # Whether a user message may only follow an assistant answer.
    requires_alternating_roles: bool = False
    effort_levels: tuple[str, ...] = ()  # the values of `reasoning_effort` that it accepts

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "ChatProtocol":
        source = tokenizer.chat_template or ""
        if isinstance(source, dict):
            source = source.get("tool_use") or source.get("default", "")
        probe, patched_source = _TemplateProbe(tokenizer, source), None
        if "<tool_call>" in source and probe.drops_calls():
            patched_source = patch_template(source)
            probe = _TemplateProbe(tokenizer, patched_source)
        format = next(filter(probe.parses_thinking, THINKING_FORMATS), Format())
        candidates = (replace(format, calls=calls) for calls in CALL_FORMATS if probe.renders_tools)
        format = next(
            (candidate for candidate in candidates if probe.parses_calls(candidate, 1)), format
        )
        supports_tools = format.calls is not None
        response_template = getattr(tokenizer, "response_template", None)
        if not supports_tools and response_template:
            format = Format(
                thinking=get_template_region(response_template, THINKING_FIELDS),
                answer=get_template_region(response_template, ["content"]),
                shipped=response_template,
            )
            supports_tools = probe.renders_tools and "tool_calls" in response_template["fields"]
        return cls(
            format,
            source,
            patched_source,
            supports_tools,
            supports_parallel_calls=format.calls is None or probe.parses_calls(format, 2),
            supports_system_message=probe.renders_system_message(supports_tools),
            supports_later_system_message=probe.renders_later_system_message(),
            requires_alternating_roles=probe.requires_alternating_roles(),
            effort_levels=tuple(filter(probe.accepts_effort, _EFFORT_LEVELS)),
        )

    def get_thinking_variables(self, enable_thinking: bool | None, effort: str | None) -> Json:
        """Return the template's variables. `enable_thinking` overrides a conflicting `effort`."""
        variables: Json = {}
        if effort and "reasoning_effort" in self.source:
            variables["reasoning_effort"] = self._find_nearest_effort(effort)
        if "enable_thinking" in self.source:
            if effort:
                variables["enable_thinking"] = effort not in _NO_EFFORT
            if enable_thinking not in (None, variables.get("enable_thinking")):
                return {"enable_thinking": enable_thinking}
        return variables

    def _find_nearest_effort(self, effort: str) -> str:
        """Of two equally near levels, return the higher. Only "none" and "off" stop thinking."""
        if effort not in _EFFORT_LEVELS:
            return effort
        index = _EFFORT_LEVELS.index(effort)
        levels = [
            level for level in self.effort_levels if effort in _NO_EFFORT or level not in _NO_EFFORT
        ]
        return min(
            reversed(levels),
            key=lambda level: abs(_EFFORT_LEVELS.index(level) - index),
            default=effort,
        )


def get_open_markup(format: Format, prompt: str, continued_text: str = "") -> str:
    """Return the markup of the region that `prompt` leaves open.

    `continued_text` is the content of the continued final message, which ends `prompt`.
    """
    if format.shipped:
        anchor = format.shipped.get("start_anchor_pattern") or build_marker_pattern(
            *to_list(format.shipped["start_anchor"])
        )
        anchor_ends = [match.end() for match in re.finditer(anchor, prompt)]
        return prompt[anchor_ends[-1] :] if anchor_ends else ""
    if (thinking := format.thinking) is None or thinking.closer in continued_text:
        return ""
    opener, prefix = thinking.openers[0], prompt.rstrip().removesuffix(continued_text.strip())
    is_open = prefix.rstrip().endswith(opener) or continued_text.lstrip().startswith(opener)
    return opener if is_open else ""


class _TemplateProbe:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source

    @cached_property
    def renders_tools(self) -> bool:
        return _TOOLS[0].name in self._render_chat([_USER_MESSAGE], add_generation_prompt=True)

    def accepts_effort(self, level: str) -> bool:
        return "reasoning_effort" in self._source and bool(
            self._render_chat([_USER_MESSAGE], add_generation_prompt=True, reasoning_effort=level)
        )

    def requires_alternating_roles(self) -> bool:
        return bool(self._render_chat([_USER_MESSAGE])) and not self._render_chat(
            [_USER_MESSAGE, _USER_MESSAGE]
        )

    def renders_system_message(self, with_call: bool) -> bool:
        result = {"role": "tool", "tool_call_id": _CALLS[0]["id"], "content": _PROBE_ANSWER}
        messages = (
            [_USER_MESSAGE, self._build_assistant_message("", 1), result]
            if with_call
            else [_USER_MESSAGE]
        )
        has_system_prompt = _PROBE_SYSTEM_PROMPT in self._render_chat([_SYSTEM_MESSAGE, *messages])
        return has_system_prompt or not self._render_chat(messages)

    def renders_later_system_message(self) -> bool:
        answer = self._build_assistant_message(_PROBE_ANSWER)
        messages = [_SYSTEM_MESSAGE, _USER_MESSAGE, answer, _SYSTEM_MESSAGE, _USER_MESSAGE]
        return self._render_chat(messages).count(_PROBE_SYSTEM_PROMPT) == 2

    def drops_calls(self) -> bool:
        rendered = self._render_chat([_USER_MESSAGE, self._build_assistant_message("", 1)])
        text = rendered.rpartition(_PROBE_QUESTION)[2]
        return bool(text) and _TOOLS[0].name not in text

    def parses_thinking(self, format: Format) -> bool:
        """If the template omits thinking from the history, a marker in its source suffices."""
        assert format.thinking
        opener, closer = format.thinking.openers[0], format.thinking.closer
        if not (opener in self._source or (closer in self._source and not format.header)):
            return False
        turn = self._render_turn(format, self._build_assistant_message(_PROBE_ANSWER))
        if _PROBE_THINKING not in turn:
            return True
        return _parse_turn(format, turn) == (_PROBE_THINKING, _PROBE_ANSWER, [])

    def parses_calls(self, format: Format, call_count: int) -> bool:
        turn = self._render_turn(format, self._build_assistant_message("", call_count))
        calls = [(tool.name, _ARGUMENTS) for tool in _TOOLS[:call_count]]
        return _parse_turn(format, turn) == (_PROBE_THINKING * (_PROBE_THINKING in turn), "", calls)

    def _render_turn(self, format: Format, message: Json) -> str:
        """Return the model output that corresponds to `message`, without the end-of-turn token."""
        rendered = self._render_chat([_USER_MESSAGE], add_generation_prompt=True)
        generation_prompt = rendered.rpartition(_PROBE_QUESTION)[2]
        if thinking := format.thinking:
            markers = build_marker_pattern(*thinking.openers, thinking.closer)
            generation_prompt = re.sub(rf"(?:{markers}\s*)+$", "", generation_prompt)
        turn = self._render_chat([_USER_MESSAGE, message]).rpartition(_PROBE_QUESTION)[2]
        turn = turn.removeprefix(generation_prompt.rstrip())
        for terminator in filter(None, (self._turn_suffix, *format.call_end_tokens)):
            turn = turn.partition(terminator)[0]
        return turn

    @cached_property
    def _turn_suffix(self) -> str:
        answer = {"role": "assistant", "content": _PROBE_ANSWER}
        return self._render_chat([_USER_MESSAGE, answer]).partition(_PROBE_ANSWER)[2].strip()

    @staticmethod
    def _build_assistant_message(content: str, call_count: int = 0) -> Json:
        message: Json = {
            "role": "assistant",
            "content": content,
            "reasoning_content": _PROBE_THINKING,
        }
        return message | ({"tool_calls": _CALLS[:call_count]} if call_count else {})

    def _render_chat(self, messages: list[Json], **variables: Any) -> str:
        variables |= {"chat_template": self._source, "tools": [tool.definition for tool in _TOOLS]}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))
        except Exception:  # a template can raise any exception
            return ""


def _parse_turn(format: Format, turn: str) -> tuple[str, str, list[tuple[str, Json]]]:
    parser = MessageParser(format, _TOOLS)
    segments = [*parser.feed_text(turn), *parser.finish_parsing()]
    thinking, text, names, arguments = (
        [segment.text for segment in segments if segment.kind == kind]
        for kind in ("thinking", "text", "call", "called")
    )
    calls = list(zip(names, map(json.loads, arguments), strict=False))
    return "".join(thinking).strip(), "".join(text).strip(), calls
