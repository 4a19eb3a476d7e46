"""Code shared by OpenAI's chat completions and text completions."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.chat.formats import Json
from tokentiming.results import Chunk, Logprobs
from tokentiming.server import limits
from tokentiming.server.bodies import (
    Body,
    FailFastList,
    Part,
    extract_text,
    remove_nulls,
    validate_schema_size,
)
from tokentiming.server.errors import ApiError
from tokentiming.server.replies import HasRequest, Reply

_MIN_LOGPROB = -9999.0  # OpenAI's logprob for probability 0; JSON has no infinity
_TYPE_KEYWORDS = {"type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"}


class Prediction(BaseModel):
    type: Literal["content"]
    content: str | FailFastList[Part]

    def get_text(self) -> str:
        text = extract_text(self.content, "prediction")
        if len(text) > limits.MAX_PREDICTION_CHARACTERS:
            raise ApiError(
                f"prediction is over {limits.MAX_PREDICTION_CHARACTERS} characters; shorten it.",
                "prediction",
            )
        return text


# Unknown keys are forbidden, because a schema under one would not be enforced.
class NamedSchema(BaseModel, extra="forbid"):
    definition: Json = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # The location of the schema in llama.cpp and the Responses API.
    bare_schema: Json | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def get_schema(self, param: str) -> Json | None:
        named_schema = self.json_schema.definition if self.json_schema else None
        schemas = [schema for schema in (named_schema, self.bare_schema) if schema is not None]
        if len(schemas) > (self.type != "text"):
            raise ApiError(f"{param} has more schemas than its type takes; remove one.", param)
        if self.type == "json_schema" and not schemas:
            raise ApiError(f"{param} lacks its json_schema; add it.", param)
        if self.type == "json_object" and not any(
            schema.keys() & _TYPE_KEYWORDS for schema in schemas
        ):
            schemas = [{"type": "object"} | next(iter(schemas), {})]
        return validate_schema_size(schemas[0], param) if schemas else None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None

    @property
    def choice_count(self) -> int:
        return self.n or 1

    def to_engine_options(self) -> Json:
        schema = self.response_format and self.response_format.get_schema("response_format")
        renamed = {
            "max_tokens": self.max_completion_tokens,
            "json_schema": schema,
            "prediction": self.prediction and self.prediction.get_text(),
        }
        return super().to_engine_options() | remove_nulls(renamed)


class ChoicesReply[Choice: HasRequest](Reply[Choice]):
    id_prefix: ClassVar[str]
    # The `object` value of a non-streaming response, and of a stream chunk.
    object_types: ClassVar[tuple[str, str]]
    stream_terminator = "data: [DONE]\n\n"

    def __init__(self, body: ChoicesBody, model: str, choices: Sequence[Choice]) -> None:
        super().__init__(choices)
        self._body, self._unfinished_count = body, len(choices)
        self._reports_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._chunks: list[list[Chunk]] = [[] for _ in choices]
        self._common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.object_types[bool(body.stream)],
            "created": int(time.time()),
            "model": model,
        }

    def build_first_delta(self, choice: Choice) -> Json | None:
        """Return the choice's stream payload that precedes the first token, if any."""
        return None

    @abstractmethod
    def build_delta(self, choice: Choice, chunks: list[Chunk]) -> Json | None:
        """Return the stream payload for `chunks[-1]`, or None if it would be empty."""

    @abstractmethod
    def build_choice(self, choice: Choice, chunks: list[Chunk]) -> Json: ...

    def build_start_events(self) -> Iterator[Json]:
        for choice_index, choice in enumerate(self.choices):
            yield from self._build_events(choice_index, self.build_first_delta(choice))

    def process_chunk(self, choice_index: int, chunk: Chunk) -> Iterator[Json]:
        self._unfinished_count -= chunk.result is not None
        self._chunks[choice_index].append(chunk)
        return self._build_events(
            choice_index, self.build_delta(self.choices[choice_index], self._chunks[choice_index])
        )

    def build_end_events(self) -> Iterator[Json]:
        if self._reports_usage:
            yield self._build_final_payload([])

    def build_response(self) -> Json:
        choices = map(self.build_choice, self.choices, self._chunks)
        return self._build_final_payload(
            [{"index": index} | choice for index, choice in enumerate(choices)]
        )

    def format_event(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def _build_events(self, choice_index: int, delta: Json | None) -> Iterator[Json]:
        if delta:
            event = self._common_fields | {"choices": [{"index": choice_index} | delta]}
            event |= {"usage": None} if self._reports_usage else {}
            yield event if self._unfinished_count else event | self.summarize_speculation()

    def _build_final_payload(self, choices: list[Json]) -> Json:
        """Return `choices` with the usage and the speculation statistics."""
        # Count each prompt once, regardless of its number of choices.
        prompt_stats = self.stats[:: self._body.n or 1]
        prompt_tokens = sum(stats.prompt_tokens for stats in prompt_stats)
        cached_tokens = sum(stats.cached_tokens for stats in prompt_stats)
        completion_tokens = self.count_completion_tokens()
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        if self._body.prediction:
            accepted_count = sum(
                chunk.source == "prediction"
                for choice_chunks in self._chunks
                for chunk in choice_chunks
            )
            usage["completion_tokens_details"] = {"accepted_prediction_tokens": accepted_count}
        return (
            self._common_fields
            | {"choices": choices, "usage": usage}
            | self.summarize_speculation()
        )

    def count_completion_tokens(self) -> int:
        return sum(stats.completion_tokens for stats in self.stats)


def build_logprob_entries(choice: HasRequest, chunks: list[Chunk]) -> list[Json] | None:
    """Return an entry for each token except end tokens, or None if logprobs were not requested."""
    options, vocabulary = choice.request.context.options, choice.request.origin.vocabulary
    if options.logprobs is None:
        return None
    return [
        build_logprob_entry(vocabulary, chunk.token_id, chunk.logprobs)
        for chunk in chunks
        if chunk.logprobs and chunk.token_id not in options.end_token_ids
    ]


def build_logprob_entry(vocabulary: Vocabulary, token: int, logprobs: Logprobs) -> Json:
    def build_entry(token: int, logprob: float) -> Json:
        token_bytes = vocabulary.decode_with_control_names([token])
        text = token_bytes.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(token_bytes)}

    top_entries = [build_entry(*candidate) for candidate in logprobs.top.items()]
    return build_entry(token, logprobs.logprob) | {"top_logprobs": top_entries}
