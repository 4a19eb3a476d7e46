"""Request body fields and helpers shared by all APIs.

An unknown field is rejected, because it could be intended to change the output.
"""

import json
import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from tokentiming.chat.assistant import ChatRequest
from tokentiming.chat.formats import Json
from tokentiming.chat.rules import MAX_SCHEMA_BYTES
from tokentiming.errors import UnsupportedError
from tokentiming.server import limits
from tokentiming.server.errors import ApiError

_IGNORED_FIELDS = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("num_ctx", "keep_alive"),  # Ollama's; this server never truncates a prompt
    "verbosity",  # a hint that no open model is trained on; openai-agents always sends it
    # Parameters of samplers that `_NEUTRAL_VALUES` requires to be disabled
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("mirostat", "top_a", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("dynatemp_range", "n_probs", "use_beam_search", "background"), (0,)),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "add_special_tokens": (False,),
    "functions": ([],),
    "function_call": ("none",),
}
# Passed to the engine under the same names, and validated there.
_FORWARDED_FIELDS = {
    *("min_tokens", "temperature", "min_p", "logit_bias", "seed", "method", "regex"),
    "stop_token_ids",
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")

# Reports only the first invalid item.
type FailFastList[Item] = Annotated[list[Item], Field(fail_fast=True)]
type StopString = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
type StopStrings = Annotated[FailFastList[StopString], Field(max_length=limits.MAX_STOP_STRINGS)]
type Messages[Item] = Annotated[
    FailFastList[Item], Field(min_length=1, max_length=limits.MAX_MESSAGES)
]
type Tools[Item] = Annotated[FailFastList[Item], Field(max_length=limits.MAX_TOOLS)]


class Part(BaseModel):
    type: str
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))


def extract_text(content: str | FailFastList[Part] | None, param: str, separator: str = "") -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_PART_TYPES:
            raise ApiError(f"{part.type[:40]} in {param} is not supported; send text.", param)
    return separator.join(part.text for part in content)


def build_tool_call(id: str | None, name: str, arguments: str | Json) -> Json:
    """Return a call in chat template format. Agents also send back malformed `arguments`."""
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    arguments_object = parsed if isinstance(parsed, dict) else {"invalid_json": arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments_object}}
    return call if id is None else {"id": id} | call


def validate_schema_size(schema: Json, param: str) -> Json:
    if (schema_bytes := len(json.dumps(schema))) > MAX_SCHEMA_BYTES:
        raise ApiError(
            f"The schema in {param} has {schema_bytes} bytes; the limit is {MAX_SCHEMA_BYTES}.",
            param,
        )
    return schema


class Body(BaseModel, extra="allow"):
    """The sampling fields that every API accepts. A null field is treated as omitted."""

    ignored_fields: ClassVar[tuple[str, ...]] = ()  # additional ignored fields of this API

    model: str | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopStrings | StopString | None = None
    stop_token_ids: (
        Annotated[FailFastList[int], Field(max_length=limits.MAX_STOP_TOKENS)] | None
    ) = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for repetition_penalty
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: (
        Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] | None
    ) = None
    regex: Annotated[str, Field(max_length=MAX_SCHEMA_BYTES)] | None = None
    cache_salt: Annotated[str, Field(max_length=256)] | None = None
    cache_prompt: bool | None = None  # llama.cpp's
    # Only built-in names, because a method spec can import code.
    method: Literal["tree", "none", "paper", "slem", "tli"] | None = None

    @model_validator(mode="after")
    def _reject_unknown_fields(self) -> Self:
        fields = dict(self.model_extra or {})
        if isinstance(ollama_options := fields.get("options"), dict):
            fields |= {"options": None} | ollama_options
        for name, value in fields.items():
            is_neutral = value is None or value in _NEUTRAL_VALUES.get(name, ())
            if not (is_neutral or name in _IGNORED_FIELDS or name in self.ignored_fields):
                raise ApiError.from_exception(UnsupportedError(name[:60]))
        repetition = self.repetition_penalty or self.repeat_penalty or 1
        is_penalized = repetition != 1 or self.presence_penalty or self.frequency_penalty
        if is_penalized and self.repeat_last_n not in (None, -1):
            raise ApiError.from_exception(
                UnsupportedError("repeat_last_n", "penalties see the whole text")
            )
        return self

    @property
    def choice_count(self) -> int:
        return 1

    def to_engine_options(self) -> Json:
        options: Json = self.model_dump(include=_FORWARDED_FIELDS) | {
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": math.ulp(0) if self.top_p == 0 else self.top_p,
            "stop": self.stop or None,
            "cache_salt": self.cache_salt or None,
            "end_token_ids": [] if self.ignore_eos else None,
        }
        return {"repetition_penalty": self.repeat_penalty} | remove_nulls(options)


class ChatBody(Body):
    chat_template_kwargs: Json | None = None

    def to_chat_request(self) -> ChatRequest:
        raise NotImplementedError

    def to_engine_options(self) -> Json:
        return super().to_engine_options() | {
            "chat_template_kwargs": self.chat_template_kwargs or {}
        }


def remove_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
