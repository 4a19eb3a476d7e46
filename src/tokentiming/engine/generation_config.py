"""Applies each setting of a model's `generation_config.json`, or rejects it by name."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from tokentiming.checkpoints.generation_settings import (
    FORCED_TOKEN_SETTINGS,
    OPTION_NAMES,
    PROCESSOR_SETTINGS,
    UNSUPPORTED_SAMPLING_SETTINGS,
    UNSUPPORTED_SETTINGS,
)
from tokentiming.decoding.penalties import WindowPenalties
from tokentiming.errors import InputError
from tokentiming.options import Options


def resolve_options(
    config: Mapping[str, Any], overrides: Mapping[str, Any], vocab_size: int
) -> Options:
    """Merge `overrides` over the defaults from the generation config, and validate the result."""
    option_names = [field.name for field in fields(Options)]
    for name in overrides.keys() - option_names:
        suggestion = OPTION_NAMES.get(name) or next(
            iter(difflib.get_close_matches(name, option_names)), None
        )
        hint = (
            f"did you mean {suggestion}?"
            if suggestion
            else f"the options are {', '.join(option_names)}."
        )
        raise InputError(f"Unknown option {name!r}; {hint}")
    defaults = {option: config.get(setting) for setting, option in OPTION_NAMES.items()}
    if config.get("do_sample"):
        defaults["temperature"] = (
            1.0 if config.get("temperature") is None else config["temperature"]
        )
    defaults["end_token_ids"] = [
        token for token in get_end_token_ids(config) if 0 <= token < vocab_size
    ]
    max_tokens = overrides.get("max_tokens") or defaults["max_tokens"]
    if isinstance(max_tokens, int) and max_tokens > 0:
        defaults["min_tokens"] = min(defaults["min_tokens"] or 0, max_tokens)
    sources = (defaults, overrides)
    options = Options(**{k: v for source in sources for k, v in source.items() if v is not None})
    for name in ("logit_bias", "end_token_ids", "stop_token_ids"):
        if (max_token_id := max(getattr(options, name), default=0)) >= vocab_size:
            raise InputError(
                f"{name} has token {max_token_id}; use ids from 0 to {vocab_size - 1}."
            )
    unsupported_for_sampling = UNSUPPORTED_SAMPLING_SETTINGS if options.temperature else {}
    for name, disabled_value in (UNSUPPORTED_SETTINGS | unsupported_for_sampling).items():
        if config.get(name) not in (None, disabled_value):
            raise InputError(
                f"{name}={config[name]!r} is not supported; remove it from the generation config."
            )
    return options


def resolve_window_penalties(
    config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> WindowPenalties | None:
    """Return a processor for the Modelfile's penalties, except those that `overrides` sets."""
    settings = config.get("window_penalties") or {}
    retained = {name: value for name, value in settings.items() if overrides.get(name) is None}
    penalties = WindowPenalties(**retained)
    return penalties if penalties.is_active else None


def get_end_token_ids(config: Mapping[str, Any]) -> list[int]:
    eos_ids = config.get("eos_token_id")
    return [] if eos_ids is None else np.ravel(eos_ids).tolist()


def get_max_new_tokens(
    config: Mapping[str, Any], options: Options, prompt_length: int, max_context: int
) -> int:
    """Return the maximum number of tokens that the request may generate."""
    requested_count = (
        options.max_tokens or (config.get("max_length") or max_context) - prompt_length
    )
    if requested_count < 1:
        raise InputError(
            f"The prompt has {prompt_length} tokens, and the generation config's max_length is "
            f"{config['max_length']}; set max_tokens."
        )
    return int(min(requested_count, max_context - prompt_length))


def list_processor_settings(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings in `config` that need transformers' logits processors."""
    forced_settings = [name for name in FORCED_TOKEN_SETTINGS if config.get(name) is not None]
    return forced_settings + [name for name in PROCESSOR_SETTINGS if config.get(name)]
