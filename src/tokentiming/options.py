"""The generation options of a request, and their validation."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from tokentiming.errors import InputError

MAX_LOGPROBS = 20
RANDOM_SEED = -1  # llama.cpp's convention

type CacheSharing = Literal["tokens", "messages", "none"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Engine.generate`.

    An omitted or None argument defaults to the model's generation config, then to the value here.
    """

    max_tokens: int | None = None  # None generates until the context is full
    min_tokens: int = 0  # end tokens and stop strings have no effect before this length
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 disables top-k
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None or -1 draws a random seed for each request
    stop: Sequence[str] = ()
    end_token_ids: Sequence[int] = ()  # replaces the model's end tokens
    stop_token_ids: Sequence[int] = ()  # extends the end tokens
    repetition_penalty: float = 1.0  # on tokens of the prompt and the output
    presence_penalty: float = 0.0  # this and frequency_penalty count output tokens only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # return logprobs, with this many top alternatives
    prompt_logprobs: int | None = None  # like `logprobs`, for the prompt's tokens
    logits_processors: Sequence[Callable[..., Any]] = ()  # with transformers' interface
    stopping_criteria: Sequence[Callable[..., Any]] = ()
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    # (opener, closer) of each span that may precede the constrained output
    unconstrained: Sequence[tuple[str, str]] = ()
    prediction: str | None = None  # text that the output is expected to resemble
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str | None = None  # only requests with equal salts share caches and learned state
    cache_sharing: CacheSharing = "tokens"  # where a reused prefix may end; see decoding/sharing.py
    method: str | Callable[..., Any] = "tree"

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        for name, (is_valid, requirement) in _VALIDATORS.items():
            value = getattr(self, name)
            if value is not None and not is_valid(value):
                raise InputError(f"{name} is {value!r:.60}; use {requirement}.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}); lower it."
            )
        if self.json_schema is not None and self.regex is not None:
            raise InputError("Both json_schema and regex are set; give one of them.")
        if self.is_constrained and self.min_tokens:
            raise InputError("min_tokens could forbid a constraint's only ending; set it to 0.")

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None


type Validator = Callable[[Any], bool]


def _create_number_validator(
    minimum: float, maximum: float = math.inf, number_type: type = Real
) -> Validator:
    def is_valid(value: Any) -> bool:
        has_type = isinstance(value, number_type) and not isinstance(value, bool)
        return has_type and minimum <= value <= maximum and value != math.inf

    return is_valid


def _create_list_validator(validator: Validator) -> Validator:
    return lambda values: isinstance(values, list | tuple) and all(map(validator, values))


def _is_valid_unicode(text: Any) -> bool:
    return isinstance(text, str) and not re.search("[\ud800-\udfff]", text)


def _is_logit_bias(bias: Any) -> bool:
    return (
        isinstance(bias, Mapping)
        and all(map(_is_nonnegative_integer, bias))
        and all(map(_create_number_validator(-math.inf, 1e30), bias.values()))
    )


_is_nonnegative_integer = _create_number_validator(0, number_type=Integral)
_MIN_POSITIVE_FLOAT = math.ulp(0)
_LOGPROBS_VALIDATOR = (
    _create_number_validator(0, MAX_LOGPROBS, Integral),
    f"an integer from 0 to {MAX_LOGPROBS}",
)
_VALIDATORS: dict[str, tuple[Validator, str]] = {
    "max_tokens": (_create_number_validator(1, number_type=Integral), "an integer from 1 up"),
    "min_tokens": (_is_nonnegative_integer, "an integer from 0 up"),
    "temperature": (_create_number_validator(0), "a number from 0 (greedy) up"),
    "top_k": (_is_nonnegative_integer, "an integer from 1 up, or 0 to keep all"),
    "top_p": (_create_number_validator(_MIN_POSITIVE_FLOAT, 1), "a number above 0 and at most 1"),
    "min_p": (_create_number_validator(0, 1), "a number from 0 to 1"),
    "seed": (_create_number_validator(-math.inf, number_type=Integral), "an integer"),
    "stop": (
        _create_list_validator(lambda stop: isinstance(stop, str) and stop != ""),
        "strings that are not empty",
    ),
    "end_token_ids": (_create_list_validator(_is_nonnegative_integer), "a list of token ids"),
    "stop_token_ids": (_create_list_validator(_is_nonnegative_integer), "a list of token ids"),
    "repetition_penalty": (
        _create_number_validator(1e-6, 1e6),
        "a number above 0, where 1 is none",
    ),
    "presence_penalty": (_create_number_validator(-2, 2), "a number from -2 to 2"),
    "frequency_penalty": (_create_number_validator(-2, 2), "a number from -2 to 2"),
    "logit_bias": (_is_logit_bias, "a mapping from token ids to numbers"),
    "logprobs": _LOGPROBS_VALIDATOR,
    "prompt_logprobs": _LOGPROBS_VALIDATOR,
    "logits_processors": (
        _create_list_validator(callable),
        "a list of transformers logits processors",
    ),
    "stopping_criteria": (
        _create_list_validator(callable),
        "a list of transformers stopping criteria",
    ),
    "json_schema": (lambda schema: isinstance(schema, Mapping), "a JSON schema as a dict"),
    "regex": (_is_valid_unicode, "a string of valid Unicode"),
    "unconstrained": (
        _create_list_validator(
            lambda pair: _create_list_validator(_is_valid_unicode)(pair) and len(pair) == 2
        ),
        'pairs of strings, as in [("<think>", "</think>")]',
    ),
    "prediction": (_is_valid_unicode, "a string of valid Unicode"),
    "chat_template_kwargs": (lambda kwargs: isinstance(kwargs, Mapping), "a dict"),
    "cache_salt": (lambda salt: isinstance(salt, str), "a string"),
    "cache_sharing": (get_args(CacheSharing.__value__).__contains__, "tokens, messages or none"),
    "method": (lambda method: isinstance(method, str) or callable(method), "a method's name"),
}
