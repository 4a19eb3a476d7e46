"""The entries of a generation config that affect the output."""

from collections.abc import Mapping
from typing import Any

OPTION_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop",
    "default_seed": "seed",
}

# Unsupported settings that would change the output, each with the value that disables it.
UNSUPPORTED_SETTINGS = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "remove_invalid_values": False,
    "max_time": None,
}
UNSUPPORTED_SAMPLING_SETTINGS = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    # From a GGUF file.
    "xtc_probability": 0,
    "mirostat": 0,
}

FORCED_TOKEN_SETTINGS = ("forced_bos_token_id", "forced_eos_token_id")
PROCESSOR_SETTINGS = (
    "sequence_bias",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "begin_suppress_tokens",
)
_KNOWN_SETTINGS = {
    "do_sample",
    "temperature",
    "max_length",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "suppress_tokens",
    *OPTION_NAMES,
    *UNSUPPORTED_SETTINGS,
    *UNSUPPORTED_SAMPLING_SETTINGS,
    *FORCED_TOKEN_SETTINGS,
    *PROCESSOR_SETTINGS,
    # These come from a Modelfile.
    "default_system_prompt",
    "default_messages",
    "window_penalties",
}


def filter_generation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `config` that affect generation and are not None."""
    return {
        name: value
        for name, value in config.items()
        if name in _KNOWN_SETTINGS and value is not None
    }
