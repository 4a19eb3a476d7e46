"""Adapts messages to the chat template, so that it neither drops nor rejects any."""

import re
from collections.abc import Iterator
from itertools import groupby

from tokentiming.chat.formats import Json
from tokentiming.chat.protocol import ChatProtocol

# Claude Code starts its system prompt with a header line that differs in each request.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*", re.IGNORECASE)


def adapt_history(messages: list[Json], protocol: ChatProtocol) -> list[Json]:
    """`messages` use OpenAI's keys, with `content` as a str and call `arguments` as a dict."""
    adapted = list(_normalize_system_messages(messages, protocol))
    if not (protocol.supports_system_message and protocol.supports_later_system_message):
        adapted = _merge_system_messages(adapted, protocol.supports_system_message)
    if protocol.requires_alternating_roles:
        adapted = _enforce_alternating_roles(adapted)
    adapted = list(_add_tool_result_names(adapted))
    if protocol.format.answer:
        adapted = list(map(_merge_text_into_thinking, adapted))
    if not protocol.supports_parallel_calls:
        adapted = _split_parallel_calls(adapted)
    calls = protocol.format.calls
    return (
        list(_renumber_call_ids(adapted, calls.id_length)) if calls and calls.id_length else adapted
    )


def _normalize_system_messages(messages: list[Json], protocol: ChatProtocol) -> Iterator[Json]:
    for message in messages:
        if message["role"] in ("system", "developer"):
            is_role_supported = (
                message["role"] in protocol.source and protocol.supports_later_system_message
            )
            content, has_billing_header = _BILLING_HEADER.subn("", message["content"])
            if has_billing_header and not content:
                continue
            message = (
                message | {"content": content} | ({} if is_role_supported else {"role": "system"})
            )
        yield message


def _merge_system_messages(messages: list[Json], supports_system_message: bool) -> list[Json]:
    """Merge leading system messages into one, and later ones into the adjacent user messages."""
    merged: list[Json] = []
    groups = groupby(messages, lambda message: message["role"] in ("system", "user"))
    for is_system_or_user, group in groups:
        consecutive = list(group)
        if supports_system_message and is_system_or_user and not merged:
            system_count = next(
                (index for index, message in enumerate(consecutive) if message["role"] == "user"),
                len(consecutive),
            )
            merged = _merge_messages("system", consecutive[:system_count])
            consecutive = consecutive[system_count:]
        merged += (
            _merge_messages("user", consecutive)
            if any(message["role"] == "system" for message in consecutive)
            else consecutive
        )
    return merged


def _enforce_alternating_roles(messages: list[Json]) -> list[Json]:
    """Merge a user message into a preceding user or tool message; Mistral rejects that order."""
    merged: list[Json] = []
    for message in messages:
        if message["role"] == "user" and merged and merged[-1]["role"] in ("user", "tool"):
            merged[-1] = merged[-1] | {
                "content": f"{merged[-1]['content']}\n\n{message['content']}"
            }
        else:
            merged.append(message)
    return merged


def _merge_messages(role: str, messages: list[Json]) -> list[Json]:
    content = "\n\n".join(message["content"] for message in messages)
    return [{"role": role, "content": content}] if messages else []


def _add_tool_result_names(messages: list[Json]) -> Iterator[Json]:
    names: dict[str | None, str] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
        name = message["role"] == "tool" and names.get(message.get("tool_call_id"))
        yield {"name": name} | message if name else message


def _merge_text_into_thinking(message: Json) -> Json:
    """gpt-oss renders text before a call as thinking, and rejects a message that has both."""
    if not (message.get("tool_calls") and message["content"] and "reasoning_content" in message):
        return message
    thinking = f"{message['reasoning_content']}\n\n{message['content']}"
    return message | {"content": "", "reasoning_content": thinking}


def _split_parallel_calls(messages: list[Json]) -> list[Json]:
    """Put each tool call in its own message, followed by its result."""
    groups: list[list[Json]] = []
    pending_calls: dict[object, list[Json]] = {}
    for message in messages:
        if message["role"] == "tool" and (call_id := message.get("tool_call_id")) in pending_calls:
            pending_calls.pop(call_id).append(message)
        elif "tool_calls" in message:
            for index, call in enumerate(message["tool_calls"]):
                base_message = message if index == 0 else {"role": "assistant", "content": ""}
                groups.append([base_message | {"tool_calls": [call]}])
                pending_calls[call.get("id")] = groups[-1]
        else:
            groups.append([message])
    return [message for group in groups for message in group]


def _renumber_call_ids(messages: list[Json], id_length: int) -> Iterator[Json]:
    ids: dict[str | None, str] = {}
    for message in map(dict.copy, messages):
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"id": ids.setdefault(call.get("id"), f"{len(ids):0{id_length}}")}
                for call in message["tool_calls"]
            ]
        if message["role"] == "tool":
            message["tool_call_id"] = ids.get(message.get("tool_call_id"), "0" * id_length)
        yield message
