"""Converts a string, a chat or a list of ids to the target's token ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from tokentiming.drafting.pair import Messages
from tokentiming.engine.chat_format import ChatFormat
from tokentiming.engine.tokenizing import check_prompt_text, tokenize_texts
from tokentiming.errors import InputError, PromptTooLongError

type Prompt = str | Messages | Sequence[int]

_PROMPT_TYPES_HINT = "give a string, a list of chat messages or a list of token ids."


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(
        isinstance(item, Mapping) for item in prompt[:1]
    )


def add_default_messages(messages: Messages, config: Mapping[str, Any]) -> list[Any]:
    """Prepend the system prompt and the messages of the generation config, as Ollama does.

    A system message at the start of `messages` replaces the default system prompt.
    """
    system_prompt = config.get("default_system_prompt")
    has_system = any(message.get("role") in ("system", "developer") for message in messages[:1])
    system_messages = list(messages[:1]) if has_system else []
    if system_prompt and not has_system:
        system_messages = [{"role": "system", "content": system_prompt}]
    return [*system_messages, *(config.get("default_messages") or ()), *messages[has_system:]]


def encode_prompt(
    prompt: Prompt,
    chat_format: ChatFormat,
    template_kwargs: Mapping[str, Any],
    vocab_size: int,
    max_context: int,
    config: Mapping[str, Any],
) -> tuple[list[int], Messages | None]:
    """Return the prompt's token ids, fewer than `max_context`, and its messages if any."""
    raw_prompt: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    ids, messages, tokenizer = raw_prompt, None, chat_format.tokenizer
    if not isinstance(raw_prompt, str | list | tuple):
        raise InputError(f"The prompt is a {type(raw_prompt).__name__}; {_PROMPT_TYPES_HINT}")
    if not raw_prompt:
        ids = []
    elif isinstance(raw_prompt, str):
        check_prompt_text(raw_prompt, max_context, tokenizer)
        (ids,) = tokenize_texts(tokenizer, [raw_prompt], add_special_tokens=True)
    elif all(isinstance(message, Mapping) for message in raw_prompt):
        messages = add_default_messages(normalize_chat_messages(raw_prompt), config)
        ids = chat_format.encode_chat(messages, template_kwargs, max_context)
    elif not all(isinstance(token, Integral) for token in raw_prompt[:max_context]):
        raise InputError(
            f"The prompt is a list of {type(raw_prompt[0]).__name__}; {_PROMPT_TYPES_HINT}"
        )
    if not ids:
        raise InputError("The prompt is empty; give some text.")
    if len(ids) >= max_context:
        raise PromptTooLongError(f"{len(ids)} tokens", max_context)
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise InputError(f"The model has no token {token}; use ids from 0 to {vocab_size - 1}.")
    return list(map(int, ids)), messages


def should_apply_chat_template(tokenizer: Any, raw: bool) -> bool:
    return bool(tokenizer.chat_template) and not raw


def build_chat_prompt(messages: Messages, tokenizer: Any, raw: bool) -> Prompt:
    """Return `messages`, or their plain text if `raw` is set or there is no chat template."""
    if should_apply_chat_template(tokenizer, raw):
        return messages
    return render_plain_chat(normalize_chat_messages(messages)).removesuffix("\n\n")


def render_plain_chat(messages: Messages) -> str:
    """Join the text of `messages`, for a model without a usable chat template."""
    return "".join(f"{_get_message_text(message)}\n\n" for message in messages)


def _get_message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def normalize_chat_messages(messages: Messages) -> Messages:
    for message_number, message in enumerate(messages, 1):
        content = message.get("content")
        is_text = isinstance(content, str) or (
            isinstance(content, list)
            and all(
                isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
            )
        )
        is_tool_call = content is None and message.get("tool_calls")
        if not isinstance(message.get("role"), str) or not (is_text or is_tool_call):
            raise InputError(
                f"Message {message_number} lacks a role or text content; give it both."
            )
    flattened = [{**message, "content": _get_message_text(message)} for message in messages]
    if not any(message["content"] for message in flattened):
        raise InputError("The prompt is empty; give some text.")
    return flattened
