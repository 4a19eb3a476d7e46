"""A reply from Anthropic's `/v1/messages`."""

import json
import secrets
from collections.abc import Iterator, Sequence

from tokentiming.chat.formats import Json
from tokentiming.chat.turn import Part, Turn
from tokentiming.results import Chunk
from tokentiming.server.apis.messages_body import MessagesBody
from tokentiming.server.errors import ApiError
from tokentiming.server.replies import Reply

_DELTA_TYPES = {  # part kind: (delta type, name of the text field)
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}
_SIGNATURE = "unsigned"  # clients drop thinking blocks without a signature


class MessagesReply(Reply[Turn]):
    def __init__(self, body: MessagesBody, model: str, choices: Sequence[Turn]) -> None:
        super().__init__(choices)
        (self._turn,) = choices
        self._is_streaming = body.stream
        self._common_fields = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def build_start_events(self) -> Iterator[Json]:
        initial_fields: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self.stats[0].prompt_tokens, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self._common_fields | initial_fields}

    def format_keep_alive(self) -> str:
        return self.format_event({"type": "ping"})

    def process_chunk(self, choice_index: int, chunk: Chunk) -> Iterator[Json]:
        for kind, part, text in self._turn.process_chunk(chunk):
            if kind == "opened":
                yield _build_block_event("start", part, content_block=_build_block(part, ""))
            elif kind == "grew":
                delta_type, field = _DELTA_TYPES[part.kind]
                yield _build_block_event("delta", part, delta={"type": delta_type, field: text})
            else:
                if part.kind == "thinking":
                    signature = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield _build_block_event("delta", part, delta=signature)
                is_truncated = chunk.result and chunk.result.finish_reason == "length"
                if self._is_streaming and not (part.is_complete or is_truncated):
                    # The SDKs would auto-complete the JSON and return partial arguments.
                    raise ApiError(
                        "The model wrote a malformed call; ask again, or use strict tools.",
                        status=500,
                    )
                yield _build_block_event("stop", part)

    def build_end_events(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._build_stop_fields(self._turn.parts),
            "usage": self._build_usage(),
            **self.summarize_speculation(),
        }
        yield {"type": "message_stop"}

    def build_error_event(self, error: ApiError) -> Json:
        return error.anthropic_body

    def build_response(self) -> Json:
        parts = self._turn.complete_parts
        return {
            **self._common_fields,
            "content": [_build_block(part, part.text) for part in parts],
            **self._build_stop_fields(parts),
            "usage": self._build_usage(),
            **self.summarize_speculation(),
        }

    def _build_stop_fields(self, sent_parts: list[Part]) -> Json:
        reason = _STOP_REASONS[self._turn.get_finish_reason(sent_parts)]
        stop_string = self._turn.stop_string
        if stop_string is not None and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _build_usage(self) -> Json:
        (stats,) = self.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.completion_tokens,
        }


def _build_block(part: Part, text: str) -> Json:
    if part.kind == "call":
        arguments = json.loads(text or "{}")
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _build_block_event(action: str, part: Part, **fields: Json) -> Json:
    return {"type": f"content_block_{action}", "index": part.index, **fields}
