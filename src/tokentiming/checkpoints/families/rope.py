"""Computes the frequencies of rotary position embedding (RoPE) for each scaling type."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokentiming.arrays import Floats
from tokentiming.checkpoints.families.family import Config
from tokentiming.checkpoints.families.weights import Weights
from tokentiming.checkpoints.spec import NotFusedError, Rotary

type RopeParameters = Mapping[str, Any]

_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_PARTIAL_FACTOR_KEY = "partial_rotary_factor"
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# GGUF stores some scaling factors as tensors of frequency divisors.
_FACTOR_TENSOR_NAMES = {
    "factors": "rope_freqs",
    "long_factor": "rope_factors_long",
    "short_factor": "rope_factors_short",
}


class RotaryBuilder:
    """Builds one model's rotary embeddings. Layers with equal settings share a `Rotary`."""

    def __init__(self, weights: Weights, allows_partial_rotary: bool) -> None:
        self.context_limit = 0  # the context length, including any extension by RoPE scaling
        # LongRoPE's long factors apply to sequences longer than this.
        self.long_rope_threshold: int | None = None
        self._allows_partial_rotary, self._cache = allows_partial_rotary, dict[str, Rotary]()
        self._stored_factors = {
            key: weights.load_floats(tensor_name, None).tolist()
            for key, tensor_name in _FACTOR_TENSOR_NAMES.items()
            if weights.has_tensor(tensor_name)
        }

    def get_rotary(self, config: Config, head_dim: int, is_sliding: bool) -> Rotary:
        rope = {**_merge_rope_parameters(config), **({} if is_sliding else self._stored_factors)}
        partial_factor = (
            rope.get(_PARTIAL_FACTOR_KEY) if rope["rope_type"] != "proportional" else None
        )
        rotary_dim = config.get("rotary_dim") or int(head_dim * (partial_factor or 1))
        if (
            rotary_dim % 2
            or not 0 < rotary_dim <= head_dim
            or (rotary_dim < head_dim and not self._allows_partial_rotary)
        ):
            raise NotFusedError("rotation of only a part of each head")
        if (key := repr((rope, rotary_dim))) not in self._cache:
            self._cache[key] = self._build_rotary(rope, rotary_dim, config)
        return self._cache[key]

    def _build_rotary(self, rope: RopeParameters, rotary_dim: int, config: Config) -> Rotary:
        max_positions = config["max_position_embeddings"]
        is_interleaved = config["rope_interleaved"]
        self.context_limit = max(self.context_limit, compute_context_limit(max_positions, rope))
        frequencies = _compute_frequencies(rope, rotary_dim, max_positions)
        scale = _compute_scale(rope, max_positions)
        if rope["rope_type"] == "longrope":
            self.long_rope_threshold = int(rope[_ORIGINAL_LENGTH_KEY])
            return Rotary(
                _divide_frequencies(frequencies, rope["short_factor"]),
                scale,
                is_interleaved,
                long_frequencies=_divide_frequencies(frequencies, rope["long_factor"]),
            )
        if "long_factor" in self._stored_factors:
            raise NotFusedError("factors for long rotary scaling without its settings")
        return Rotary(
            _divide_frequencies(frequencies, rope.get("factors", [1] * len(frequencies))),
            scale,
            is_interleaved,
        )


def get_rope_parameters(config: Config) -> RopeParameters:
    """Return the config's RoPE parameters. The legacy key `rope_scaling` takes precedence."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _merge_rope_parameters(config: Config) -> RopeParameters:
    """Merge the RoPE settings from the top-level and nested keys that configs use."""
    rope = {
        "rope_theta": config.get("rope_theta"),
        _PARTIAL_FACTOR_KEY: config.get(_PARTIAL_FACTOR_KEY),
        _ORIGINAL_LENGTH_KEY: config["max_position_embeddings"],
        **get_rope_parameters(config),
    }
    rope[_ORIGINAL_LENGTH_KEY] = config.get(_ORIGINAL_LENGTH_KEY) or rope[_ORIGINAL_LENGTH_KEY]
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise NotFusedError(f"rotary scaling of the kind {rope['rope_type']!r}")
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise NotFusedError("rotary settings that differ by layer")
    return rope


def get_attention_temperature(config: Config) -> tuple[float, int]:
    """Return `Attention.temperature`, which Ministral stores in its RoPE parameters."""
    if config["model_type"] != "ministral3":
        return 0.0, 1
    rope = _merge_rope_parameters(config)
    return float(rope.get("llama_4_scaling_beta") or 0), max(int(rope[_ORIGINAL_LENGTH_KEY]), 1)


def compute_context_limit(max_positions: int, rope: RopeParameters) -> int:
    """YaRN configs often set `factor` without raising `max_position_embeddings`."""
    scaling_factor = rope.get("factor") or 0 if rope.get("rope_type") == "yarn" else 0
    return int(max(max_positions, rope.get(_ORIGINAL_LENGTH_KEY, max_positions) * scaling_factor))


def _compute_frequencies(rope: RopeParameters, rotary_dim: int, max_positions: int) -> Floats:
    """Dynamic scaling is omitted, since it applies only beyond `max_positions`."""
    base_frequencies = 1 / math.pow(rope["rope_theta"], 1 / rotary_dim) ** np.arange(
        0, rotary_dim, 2
    )
    rope_type = rope["rope_type"]
    factor = rope.get("factor") or (
        max_positions / rope[_ORIGINAL_LENGTH_KEY] if rope_type == "yarn" else 1
    )
    # A weight of 0 leaves a frequency unscaled, and 1 divides the frequency by `factor`.
    interpolation_weight: Any = 0.0
    if rope_type in ("linear", "proportional"):
        interpolation_weight = 1.0
    if rope_type == "proportional":  # the lowest frequencies are set to zero
        base_frequencies[int((rope[_PARTIAL_FACTOR_KEY] or 1) * rotary_dim // 2) :] = 0
    elif rope_type == "llama3":
        rotation_count = rope[_ORIGINAL_LENGTH_KEY] * base_frequencies / math.tau
        low_freq_factor = rope["low_freq_factor"]
        ramp_width = max(rope["high_freq_factor"] - low_freq_factor, 1e-9)
        interpolation_weight = 1 - np.clip((rotation_count - low_freq_factor) / ramp_width, 0, 1)
    elif rope_type == "yarn":
        interpolation_weight = _compute_yarn_ramp(rope, rotary_dim)
    frequencies: Floats = (
        base_frequencies * (1 - interpolation_weight)
        + base_frequencies / factor * interpolation_weight
    )
    return frequencies.astype(np.float32)


def _divide_frequencies(frequencies: Floats, factors: list[float]) -> Floats:
    if len(factors) != len(frequencies):
        raise ValueError(f"it has {len(factors)} rotary factors for {len(frequencies)} frequencies")
    return (frequencies / factors).astype(np.float32)


def _compute_scale(rope: RopeParameters, max_positions: int) -> float:
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    log_factor = math.log(max(rope.get("factor") or max_positions / rope[_ORIGINAL_LENGTH_KEY], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + log_factor / math.log(rope[_ORIGINAL_LENGTH_KEY]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float(
            (1 + 0.1 * rope["mscale"] * log_factor)
            / (1 + 0.1 * rope["mscale_all_dim"] * log_factor)
        )
    return 1 + 0.1 * log_factor


def _compute_yarn_ramp(rope: RopeParameters, rotary_dim: int) -> Any:
    """Ramp from 0 at `beta_fast` rotations per original context to 1 at `beta_slow` rotations."""
    start_index, end_index = (
        rotary_dim
        * math.log(rope[_ORIGINAL_LENGTH_KEY] / (rotation_count * math.tau))
        / (2 * math.log(rope["rope_theta"]))
        for rotation_count in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        start_index, end_index = math.floor(start_index), math.ceil(end_index)
    start_index, end_index = max(start_index, 0), min(end_index, rotary_dim - 1)
    ramp_width = end_index - start_index or 0.001  # avoids division by zero
    return np.clip((np.arange(rotary_dim // 2) - start_index) / ramp_width, 0, 1)
