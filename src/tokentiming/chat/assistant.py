"""Converts a chat request from any API to engine requests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokentiming.chat.formats import BARE_JSON, Format, Json
from tokentiming.chat.history import adapt_history
from tokentiming.chat.parser import MessageParser
from tokentiming.chat.patterns import TOOL_NAME_PATTERN
from tokentiming.chat.protocol import ChatProtocol, get_open_markup
from tokentiming.chat.rules import TurnConstraints
from tokentiming.chat.stream_parser import StreamParser
from tokentiming.chat.thinking import EndTokenRedirect, ThinkingBudget
from tokentiming.chat.tools import Tool, ToolChoice
from tokentiming.chat.turn import Turn
from tokentiming.decoding.detokenizer import Detokenizer, has_prefix_space
from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import add_default_messages, normalize_chat_messages
from tokentiming.engine.tokenizing import tokenize_texts
from tokentiming.errors import InputError, UnsupportedError

# The engine would also apply these options to thinking and tool calls, so `StreamParser` and
# `TurnConstraints` apply them instead.
_WITHOUT_ANSWER_OPTIONS = {"stop": (), "json_schema": None, "regex": None}
# These are added before `adapt_history` runs, so the engine must not add them again.
_WITHOUT_DEFAULT_MESSAGES = {"default_system_prompt": None, "default_messages": ()}


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Json]  # in the format of `adapt_history`
    options: Mapping[str, Any] = field(default_factory=dict)  # engine options
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009, it is frozen
    # For templates that can disable thinking.
    enable_thinking: bool | None = None
    # For templates that support effort levels.
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # in tokens
    choice_count: int = 1


class Assistant:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._vocabulary = engine, engine.target.vocabulary
        self.protocol = ChatProtocol.from_tokenizer(engine.target.tokenizer)
        markers, added_ids = self.protocol.format.part_markers, self._vocabulary.added_ids
        self._marker_ids = {added_ids[name] for name in added_ids if name in markers}

    def prepare_turns(self, chat_request: ChatRequest) -> list[Turn]:
        """Return one turn per choice. The caller runs their requests."""
        engine, vocabulary = self._engine, self._vocabulary
        messages, variables = self._build_prompt(chat_request)
        tools = _get_callable_tools(chat_request)
        format = self._select_format(tools, chat_request.tool_choice)
        overrides = {**chat_request.options, "chat_template_kwargs": variables}
        overrides["stop_token_ids"] = [
            *(overrides.get("stop_token_ids") or ()),
            *self._get_call_end_token_ids(format),
        ]
        options = engine.resolve_options(overrides, is_chat_prompt=True)
        # `options.end_token_ids` includes each stop string that names a control token.
        overrides |= _WITHOUT_ANSWER_OPTIONS | {"end_token_ids": options.end_token_ids}
        config = engine.generation_config | _WITHOUT_DEFAULT_MESSAGES
        requests = engine.prepare_choices(messages, overrides, chat_request.choice_count, config)

        prompt_ids = requests[0].context.token_ids
        continued_text = _get_continued_text(messages[-1], variables)
        opened_markup = get_open_markup(
            format,
            vocabulary.decode_with_control_names(prompt_ids).decode(errors="replace"),
            continued_text,
        )
        is_thinking = bool(
            format.thinking and opened_markup.rstrip().endswith(format.thinking.openers)
        )
        if continued_text and options.json_schema is not None and not is_thinking:
            raise InputError(
                "A schema applies to a whole answer; do not continue a message under one."
            )
        constraints = TurnConstraints(
            engine, format, tools, chat_request.tool_choice, options, is_thinking
        )
        closer_ids, turns = self._encode_thinking_closer(format), []
        # gpt-oss intentionally emits end tokens inside a channel, so formats with a header are
        # excluded.
        redirects_end_tokens = bool(tools) and len(closer_ids) == 1 and not format.header
        parser_format = format
        # A space after the thinking block is part of the regex's match, so it must be kept.
        if format.thinking and options.regex is not None:
            parser_format = replace(format, strips_space_after_thinking=False)
        for request in requests:
            request.detokenizer = Detokenizer(
                vocabulary,
                hidden_ids=request.detokenizer.hidden_ids,
                strips_prefix_space=has_prefix_space(options),
                marker_ids=self._marker_ids,
            )
            parser = MessageParser(parser_format, chat_request.tools, opened_markup)
            stream_parser = StreamParser(parser, vocabulary, options, constraints)
            processors = request.sampler.processors
            if redirects_end_tokens and closer_ids[0] not in options.end_token_ids:
                processors.append(
                    EndTokenRedirect(stream_parser, closer_ids[0], options.end_token_ids)
                )
            processors += constraints.create_processors(len(prompt_ids))
            if closer_ids and (budget := chat_request.thinking_budget) is not None:
                processors.append(ThinkingBudget(stream_parser, budget, closer_ids))
            request.token_callbacks.append(stream_parser)
            turns.append(Turn(request, stream_parser, options.json_schema is not None))
        return turns

    def encode_prompt(self, chat_request: ChatRequest, max_token_count: int) -> list[int]:
        """Return the prompt's token ids, which may exceed the context window."""
        messages, variables = self._build_prompt(chat_request)
        return self._engine.target.chat_format.encode_chat(
            normalize_chat_messages(messages), variables, max_token_count
        )

    def _build_prompt(self, chat_request: ChatRequest) -> tuple[list[Json], Json]:
        """Return the adapted messages and the template variables."""
        protocol, variables = self.protocol, dict[str, Any]()
        has_calls = any(message.get("tool_calls") for message in chat_request.messages)
        if not protocol.supports_tools and has_calls:
            raise UnsupportedError("tool_calls", "this model has no known format for tools")
        if (
            not protocol.supports_tools
            and chat_request.tools
            and chat_request.tool_choice.mode != "none"
        ):
            raise UnsupportedError("tools", "this model has no known format for them")
        if protocol.supports_tools and chat_request.tools:
            variables["tools"] = [tool.definition for tool in chat_request.tools]
        if protocol.patched_source and has_calls:
            variables["chat_template"] = protocol.patched_source
        variables |= protocol.get_thinking_variables(
            chat_request.enable_thinking, chat_request.reasoning_effort
        )
        variables |= chat_request.options.get("chat_template_kwargs") or {}
        messages = add_default_messages(chat_request.messages, self._engine.generation_config)
        return adapt_history(messages, protocol), variables

    def _select_format(self, tools: list[Tool], choice: ToolChoice) -> Format:
        """Return the model's format, restricted to what `tools` and `choice` allow."""
        format = self.protocol.format
        if tools and (format.calls or choice.mode != "required"):
            return format
        if response_template := format.shipped:
            fields = {
                key: spec
                for key, spec in response_template["fields"].items()
                if key != "tool_calls"
            }
            format = replace(format, shipped=response_template | {"fields": fields})
        # A checkpoint's response template defines how to parse a call, but no grammar for one.
        return replace(format, calls=BARE_JSON if tools else None)

    def _encode_thinking_closer(self, format: Format) -> list[int]:
        closer = format.thinking.closer if format.thinking else ""
        return tokenize_texts(self._engine.target.tokenizer, [closer])[0]

    def _get_call_end_token_ids(self, format: Format) -> list[int]:
        added_ids = self._vocabulary.added_ids
        return [added_ids[name] for name in format.call_end_tokens if name in added_ids]


def _get_continued_text(last_message: Json, variables: Json) -> str:
    """Return the text that ends the prompt if `continue_final_message` is set, else ""."""
    field = variables.get("continue_final_message")
    return (
        str(last_message.get(field if isinstance(field, str) else "content", "")) if field else ""
    )


def _get_callable_tools(chat_request: ChatRequest) -> list[Tool]:
    choice, tools = chat_request.tool_choice, {tool.name: tool for tool in chat_request.tools}
    if len(tools) < len(chat_request.tools):
        raise InputError("Two of the tools have the same name; rename one.")
    for name in tools:
        if not re.fullmatch(TOOL_NAME_PATTERN, name):
            raise InputError(f"tools has the name {name[:130]!r}; use letters, digits, _ and -.")
    names = tools.keys() if choice.names is None else choice.names
    if set(names) - tools.keys() or (choice.mode == "required" and not names):
        raise InputError("tool_choice names a tool that is not in tools; add it.")
    return [] if choice.mode == "none" else [tools[name] for name in names]
