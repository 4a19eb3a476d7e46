"""A reply from OpenAI's `/v1/responses`."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence

from tokentiming.chat.formats import Json
from tokentiming.chat.turn import Part, Turn
from tokentiming.results import Chunk
from tokentiming.server.apis.responses_body import ResponsesBody
from tokentiming.server.errors import ApiError
from tokentiming.server.replies import Reply

_ITEM_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_STREAM_TYPES = {
    "thinking": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ECHOED_FIELDS = {"instructions", "max_output_tokens", "temperature", "top_p", "reasoning"}


class ResponsesReply(Reply[Turn]):
    def __init__(self, body: ResponsesBody, model: str, choices: Sequence[Turn]) -> None:
        super().__init__(choices)
        (self._turn,), self._sequence_numbers = choices, itertools.count()
        request_fields = body.model_dump(
            include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True
        )
        self._common_fields: Json = body.model_dump(include=_ECHOED_FIELDS) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "tools": [],
            "tool_choice": "auto",
            "error": None,
            "incomplete_details": None,
            "status": "in_progress",
            "output": [],
            **request_fields,
        }

    def build_start_events(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._common_fields}
        yield {"type": "response.in_progress", "response": self._common_fields}

    def format_keep_alive(self) -> str:
        """Use an event, because some clients time out if they receive only SSE comments."""
        return self.format_event({"type": "response.in_progress", "response": self._common_fields})

    def process_chunk(self, choice_index: int, chunk: Chunk) -> Iterator[Json]:
        for kind, part, text in self._turn.process_chunk(chunk):
            if kind == "opened":
                yield _build_item_event("added", part, _build_item(part, "in_progress"))
                if part.kind != "call":
                    yield _build_part_event(
                        "content_part.added", part, part=_build_content(part, "")
                    )
            elif kind == "grew":
                yield _build_part_event(f"{_STREAM_TYPES[part.kind]}.delta", part, delta=text)
            else:
                yield from _build_done_events(
                    part, self._get_status(part, chunk.result is not None)
                )

    def build_end_events(self) -> Iterator[Json]:
        response = self.build_response()
        yield {"type": f"response.{response['status']}", "response": response}

    def build_error_event(self, error: ApiError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure_fields = {"status": "failed", "error": {"code": code, "message": str(error)}}
        # The SDK raises on an event with `error`; agents check the response's `status`.
        return {
            "type": "response.failed",
            "response": self._common_fields | failure_fields,
        } | error.body

    def build_response(self) -> Json:
        parts, (stats,) = self._turn.complete_parts, self.stats
        is_truncated = self._turn.get_finish_reason(parts) == "length"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._turn.thinking_token_count},
            "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        }
        return (
            self._common_fields
            | self.summarize_speculation()
            | {
                "status": "incomplete" if is_truncated else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
                "output": [_build_item(part, self._get_status(part, True)) for part in parts],
                "usage": usage,
            }
        )

    def _get_status(self, part: Part, has_ended: bool) -> str:
        is_last_text = has_ended and part.kind == "text" and part is self._turn.parts[-1]
        is_truncated = is_last_text and self._turn.is_truncated
        return "completed" if part.is_complete and not is_truncated else "incomplete"

    def format_event(self, event: Json) -> str:
        return super().format_event(event | {"sequence_number": next(self._sequence_numbers)})


def _build_done_events(part: Part, status: str) -> Iterator[Json]:
    if part.kind != "call":
        yield _build_part_event(f"{_STREAM_TYPES[part.kind]}.done", part, text=part.text)
        yield _build_part_event("content_part.done", part, part=_build_content(part, part.text))
    elif part.is_complete:
        yield _build_part_event(
            f"{_STREAM_TYPES[part.kind]}.done", part, name=part.name, arguments=part.text
        )
    yield _build_item_event("done", part, _build_item(part, status))


def _build_item(part: Part, status: str) -> Json:
    item, has_text = {"id": _get_item_id(part), "status": status}, status != "in_progress"
    if part.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": f"call_{part.id}",
            "name": part.name,
            "arguments": part.text * has_text,
        }
    content = [_build_content(part, part.text)] * has_text
    if part.kind == "thinking":
        return item | {"type": "reasoning", "summary": [], "content": content}
    return item | {"type": "message", "role": "assistant", "content": content}


def _build_content(part: Part, text: str) -> Json:
    content: Json = {"type": _STREAM_TYPES[part.kind], "text": text}
    return content | {"annotations": [], "logprobs": []} if part.kind == "text" else content


def _build_item_event(action: str, part: Part, item: Json) -> Json:
    return {"type": f"response.output_item.{action}", "output_index": part.index, "item": item}


def _build_part_event(name: str, source_part: Part, /, **fields: object) -> Json:
    location: Json = {"item_id": _get_item_id(source_part), "output_index": source_part.index}
    location |= {} if source_part.kind == "call" else {"content_index": 0}
    location |= {"logprobs": []} if name.startswith("output_text") else {}
    return {"type": f"response.{name}"} | location | fields


def _get_item_id(part: Part) -> str:
    return f"{_ITEM_PREFIXES[part.kind]}_{part.id}"
