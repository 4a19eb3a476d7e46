"""A chat history, truncated to fit in the context window."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tokentiming.chat.assistant import Assistant, ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.turn import Turn
from tokentiming.decoding.request import Request
from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import build_chat_prompt, should_apply_chat_template
from tokentiming.errors import PromptTooLongError
from tokentiming.results import Result

# Reserved for the answer, up to a quarter of the context window.
_RESERVED_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class Exchange:
    prompt: str
    request: Request
    turn: Turn | None  # None if the chat is continued as plain text
    # Old turns dropped to fit the context window.
    dropped_turn_count: int = 0


class Conversation:
    def __init__(self, engine: Engine, system_prompt: str | None, raw: bool) -> None:
        self.engine = engine
        self._assistant = (
            Assistant(engine) if should_apply_chat_template(engine.target.tokenizer, raw) else None
        )
        self._system_messages = (
            [] if system_prompt is None else [_build_message("system", system_prompt)]
        )
        self._turns: list[tuple[Json, Json]] = []

    def clear_history(self) -> None:
        self._turns.clear()

    def record_exchange(self, exchange: Exchange, result: Result) -> None:
        turn = exchange.turn
        answer = _build_message("assistant", turn.get_text("text") if turn else result.text)
        if turn and (thinking := turn.get_text("thinking")):
            answer["reasoning_content"] = thinking
        self._turns.append((_build_message("user", exchange.prompt), answer))

    def prepare_exchange(self, user_text: str, options: Mapping[str, Any]) -> Exchange:
        """Drop old turns until the prompt fits. If `user_text` alone is too long, drop none.

        Each truncation drops half of the turns, because the rest must then be prefilled again.
        """
        max_context, retained_count = self.engine.max_context, len(self._turns)
        reserved_tokens = min(
            options.get("max_tokens") or _RESERVED_ANSWER_TOKENS, max_context // 4
        )
        while retained_count:
            with suppress(PromptTooLongError):
                exchange = self._build_exchange(self._turns[-retained_count:], user_text, options)
                if exchange.request.context.prompt_tokens + reserved_tokens <= max_context:
                    break
            retained_count //= 2
        else:
            exchange = self._build_exchange([], user_text, options)
        dropped_count = len(self._turns) - retained_count
        del self._turns[:dropped_count]
        return replace(exchange, dropped_turn_count=dropped_count)

    def _build_exchange(
        self, turns: list[tuple[Json, Json]], user_text: str, options: Mapping[str, Any]
    ) -> Exchange:
        messages = [*self._system_messages, *chain(*turns), _build_message("user", user_text)]
        if self._assistant:
            (turn,) = self._assistant.prepare_turns(ChatRequest(messages, options))
            return Exchange(user_text, turn.request, turn)
        prompt = build_chat_prompt(messages, self.engine.target.tokenizer, raw=True)
        return Exchange(user_text, self.engine.prepare_request(prompt, options), None)


def _build_message(role: str, content: str) -> Json:
    return {"role": role, "content": content}
