"""Describes how model families differ, and the config settings that a spec is built from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokentiming.checkpoints.families import tensor_names

type Config = Mapping[str, Any]

# The values of a config's `layer_types`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Optional settings and their no-op values. A family supports only those in its `defaults`.
_OPTIONAL_SETTINGS = {
    "embedding_multiplier": 1.0,
    "attention_multiplier": None,  # attention scale, instead of 1 / sqrt(head_dim)
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "final_logit_softcapping": None,
    "num_experts": 0,
    "norm_topk_prob": True,
    "shared_expert_intermediate_size": 0,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "hc_count": 0,  # of residual streams, with hyper-connections instead of norms
    "indexer_compress_ratio": 0,
    "ple_layer_ids": None,  # the layers with an n-gram embedding, counted from 1
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


@dataclass(frozen=True)
class Family:
    defaults: Config  # transformers' defaults for keys that config.json may omit
    names: Mapping[str, str] = field(default_factory=lambda: tensor_names.LLAMA)
    # Family-specific config key -> canonical key.
    config_aliases: Mapping[str, str] = field(default_factory=dict)
    # Setting -> the only values that `Spec` can represent. None allows any value.
    allowed_values: Mapping[str, Collection[Any] | None] = field(default_factory=dict)
    # Enabling setting (None for always) -> the modules that have a bias.
    biases: Mapping[str | None, Collection[str]] = field(default_factory=dict)
    # Each of these callbacks takes the config and a layer index.
    is_sliding_layer: Callable[[Config, int], bool] = lambda *_: False  # sliding-window attention
    is_rope_layer: Callable[[Config, int], bool] = lambda *_: True
    is_recurrent_layer: Callable[[Config, int], bool] = lambda *_: False  # gated delta net
    # Returns the layer's settings that are computed from the others.
    derive_layer_config: Callable[[Config, int], Config] = lambda *_: {}
    head_norms: str = ""  # which of q, k and v have a per-head norm
    has_gated_attention: bool = False
    has_attention_sinks: bool = False
    has_post_norms: bool = False  # each block also normalizes its sublayer's output
    scales_embedding: bool = False  # by sqrt(hidden_size)
    has_layer_scales: bool = False  # each layer's output is multiplied by a scalar
    # As in Gemma 4: a dense FFN runs in parallel with the experts, each with its own norms.
    has_parallel_dense_ffn: bool = False
    has_mtp: bool = False  # checkpoints may include a multi-token prediction head
    # Row of position 0 in the learned position embedding. If set, the family has GPT-2's design:
    # LayerNorm and an ungated feed-forward.
    position_offset: int | None = None
    # Storage conventions of transformers checkpoints. The GGUF converter undoes each of them.
    has_zero_centered_norms: bool = False  # a norm multiplies by 1 + weight
    has_conv1d_weights: bool = False  # matrices are transposed
    # Expert matrices are transposed, and their gate and up rows alternate.
    has_interleaved_experts: bool = False

    def apply_defaults(self, overrides: Config) -> Config:
        """Merge `overrides` over `defaults`, and disable optional settings the family lacks."""
        disabled_settings = {
            key: value for key, value in _OPTIONAL_SETTINGS.items() if key not in self.defaults
        }
        return {**self.defaults, **overrides, **disabled_settings}
