"""Converts a request body to engine requests, applying the server's settings."""

import inspect
from dataclasses import replace
from typing import Any

from tokentiming.chat.assistant import Assistant, ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.turn import Turn
from tokentiming.decoding.request import Request
from tokentiming.engine.engine import Engine
from tokentiming.errors import UnsupportedError
from tokentiming.server import limits
from tokentiming.server.bodies import Body, ChatBody

# The parameters of `apply_chat_template` that a client may set. Others would let the client run its
# own template.
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}


class RequestPlanner:
    def __init__(self, engine: Engine, method: str, single_owner: bool) -> None:
        self.engine, self._method, self._single_owner = engine, method, single_owner
        self.max_counted_tokens = max(limits.MAX_COUNTED_TOKENS, engine.max_context)
        self._assistant = Assistant(engine)
        arguments = inspect.signature(engine.target.tokenizer.apply_chat_template).parameters
        self._reserved_arguments = {*arguments, "tools"} - _TEMPLATE_ARGUMENTS

    def prepare_completions(self, body: Body, prompt: Any, choice_count: int) -> list[Request]:
        return self.engine.prepare_choices(
            prompt, self._apply_server_settings(body, body.to_engine_options()), choice_count
        )

    def prepare_turns(self, body: ChatBody) -> list[Turn]:
        return self._assistant.prepare_turns(self._build_chat_request(body))

    def encode_chat(self, body: ChatBody) -> list[int]:
        return self._assistant.encode_prompt(
            self._build_chat_request(body), self.max_counted_tokens
        )

    def _build_chat_request(self, body: ChatBody) -> ChatRequest:
        for name in (body.chat_template_kwargs or {}).keys() & self._reserved_arguments:
            raise UnsupportedError(f"chat_template_kwargs.{name}")
        chat_request = body.to_chat_request()
        return replace(
            chat_request, options=self._apply_server_settings(body, dict(chat_request.options))
        )

    def _apply_server_settings(self, body: Body, options: Json) -> Json:
        cache_sharing = "tokens" if self._single_owner or body.cache_salt else "messages"
        cache_sharing = "none" if body.cache_prompt is False else cache_sharing
        return {"method": self._method, **options, "cache_sharing": cache_sharing}
