"""The GGUF architectures that run fused, and how llama.cpp reads each one's metadata."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokentiming.checkpoints.families.family import FULL, LINEAR, SLIDING, Config
from tokentiming.checkpoints.spec import NotFusedError

_GEMMA3_27B_LAYER_COUNT = 62


@dataclass(frozen=True)
class Architecture:
    family: str
    # The converter interleaves the two halves of each query and key head.
    is_rope_interleaved: bool = False
    # GGUF key -> config key, in addition to the common keys.
    config_keys: Mapping[str, str] = field(default_factory=dict)
    ignored_keys: Collection[str] = ()
    # Overrides of the standard GGUF tensor names.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Returns the settings that are computed from the others.
    derive_config: Callable[[Config], Config] = lambda _: {}
    runs_in_torch: bool = True  # whether `backends/pytorch` can dequantize such a file


def _derive_granite_config(config: Config) -> Config:
    """llama.cpp treats a scale of 0 as unset, and `rope.scaling.finetuned` as enabling RoPE."""
    default_scales = {
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "attention_multiplier": None,
    }
    position_embedding_type = "rope" if config.get("rotates", True) else None
    multipliers = {key: config.get(key) or default for key, default in default_scales.items()}
    return multipliers | {"position_embedding_type": position_embedding_type}


def _derive_phi3_config(config: Config) -> Config:
    """LongRoPE factors are tensors. Only files with them have `rope.scaling.attn_factor`."""
    rope = config["rope_parameters"] | ({"rope_type": "longrope"} if "long_scale" in config else {})
    return {
        "rope_parameters": rope | {"attention_factor": config.get("long_scale")},
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "sliding_window": config.get("sliding_window") or None,
    }


def _derive_gpt_oss_config(config: Config) -> Config:
    return {"rope_parameters": {"truncate": False} | config["rope_parameters"]}


def _derive_gemma_config(config: Config) -> dict[str, Any]:
    """RoPE scaling applies only to the full-attention layers."""
    sliding_settings = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    derived: dict[str, Any] = {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding_settings}
    }
    if not config.get("sliding_window"):
        derived["sliding_window_pattern"] = 1
    elif isinstance(pattern := config.get("sliding_window_pattern"), list):
        derived["layer_types"] = [SLIDING if is_sliding else FULL for is_sliding in pattern]
        derived["sliding_window_pattern"] = 1
    return derived


def _derive_gemma3_config(config: Config) -> Config:
    """GGUF omits the attention scale, so llama.cpp detects the 27B model by its layer count."""
    is_largest = config["num_hidden_layers"] == _GEMMA3_27B_LAYER_COUNT
    hidden_size_per_head = config["hidden_size"] // config["num_attention_heads"]
    return _derive_gemma_config(config) | {
        "query_pre_attn_scalar": hidden_size_per_head if is_largest else config["head_dim"]
    }


def _derive_gemma4_config(config: Config) -> Config:
    derived, per_layer_config = _derive_gemma_config(config), config["per_layer_config"]
    sliding_settings = {
        "head_dim": config["local_head_dim"],
        "rotary_dim": config.get("local_rotary_dim"),
    }
    return derived | {
        "per_layer_config": {
            layer_index: per_layer_config.get(layer_index, {})
            | (sliding_settings if layer_type == SLIDING else {})
            for layer_index, layer_type in enumerate(derived["layer_types"])
        },
        "attention_k_eq_v": True,  # applies to layers without an attn_v tensor
        "enable_moe_block": True,
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
    }


def _derive_qwen3_5_config(config: Config) -> Config:
    """GGUF's `block_count` includes the layers of the MTP head."""
    return {
        "num_hidden_layers": config["num_hidden_layers"] - config.get("mtp_layers", 0),
        "linear_value_head_dim": config["linear_size"] // config["linear_num_value_heads"],
        "layer_types": [
            LINEAR if is_recurrent else FULL for is_recurrent in config.get("recurrent", ())
        ],
    }


def _derive_qwen4_config(config: Config) -> Config:
    """One architecture covers models with and without experts, and always has a sigmoid gate."""
    if len(ngram_layers := config.get("ple_layers", [])) > 1:
        raise NotFusedError(f"{len(ngram_layers)} layers with an n-gram embedding")
    return {
        **_derive_qwen3_5_config(config),
        "num_experts": config.get("num_experts", 0),
        "output_gate_type": "sigmoid",
        "indexer_compress_ratio": 0,  # unless `compress_ratios` has the layer's
        "ple_layer_ids": [index + 1 for index in ngram_layers],
    }


_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.scaling.finetuned": "rotates",
}
_SLIDING_WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}
_GEMMA_KEYS = _SLIDING_WINDOW_KEYS | {
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GEMMA4_KEYS = {
    "attention.key_length_swa": "local_head_dim",
    "rope.dimension_count_swa": "local_rotary_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_SSM_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_size",
}
_QWEN3_5_KEYS = _SSM_KEYS | {
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": "recurrent",
    "nextn_predict_layers": "mtp_layers",
}
_QWEN4_KEYS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "attention.compress_ratios": "compress_ratios",
    "ple.layers": "ple_layers",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
    "ple.layer_multipliers": "ple_multipliers",
    "ple.head_offsets": "ple_head_offsets",
    "ple.head_vocab_sizes": "ple_head_sizes",
}
_SHARED_EXPERT_KEYS = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_POST_ATTENTION_NORM_NAMES = {"ffn_norm": "post_attention_norm"}

_QWEN3_5 = Architecture(
    "qwen3_5_text",
    config_keys=_QWEN3_5_KEYS,
    ignored_keys=["rope.dimension_sections"],  # For text, all M-RoPE sections share one position.
    tensor_names=_POST_ATTENTION_NORM_NAMES | {"ssm_a.weight": "ssm_a"},
    derive_config=_derive_qwen3_5_config,
)

ARCHITECTURES = {
    "llama": Architecture("llama", is_rope_interleaved=True),
    "smollm3": Architecture("smollm3", is_rope_interleaved=True),
    "mistral3": Architecture("ministral3", is_rope_interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe",
        config_keys=_EXPERT_KEYS,
        ignored_keys=_SHARED_EXPERT_KEYS,
        derive_config=lambda _: {"norm_topk_prob": True},
    ),
    "qwen35": _QWEN3_5,
    "qwen35moe": replace(
        _QWEN3_5,
        family="qwen3_5_moe_text",
        config_keys=_QWEN3_5_KEYS | _EXPERT_KEYS | _SHARED_EXPERT_KEYS,
    ),
    "qwen4exp": replace(
        _QWEN3_5,
        family="qwen4_moe_text",
        config_keys=_QWEN3_5_KEYS | _QWEN4_KEYS | _EXPERT_KEYS | _SHARED_EXPERT_KEYS,
        ignored_keys=[
            *_QWEN3_5.ignored_keys,
            "ple.image_token_id",
            "embedding_length_per_layer_input",  # the n-gram table's width
        ],
        derive_config=_derive_qwen4_config,
        runs_in_torch=False,
    ),
    "phi3": Architecture(
        "phi3",
        config_keys=_SLIDING_WINDOW_KEYS | {"rope.scaling.attn_factor": "long_scale"},
        derive_config=_derive_phi3_config,
    ),
    "granite": Architecture(
        "granitemoehybrid",
        True,
        _GRANITE_KEYS,
        ignored_keys=_SSM_KEYS | _SHARED_EXPERT_KEYS,
        derive_config=_derive_granite_config,
    ),
    "gemma3": Architecture(
        "gemma3_text", config_keys=_GEMMA_KEYS, derive_config=_derive_gemma3_config
    ),
    "gemma4": Architecture(
        "gemma4_text",
        config_keys=_GEMMA_KEYS | _GEMMA4_KEYS | _EXPERT_KEYS,
        ignored_keys=["attention.value_length_swa"],
        derive_config=_derive_gemma4_config,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        config_keys=_EXPERT_KEYS | _SLIDING_WINDOW_KEYS,
        tensor_names=_POST_ATTENTION_NORM_NAMES,
        derive_config=_derive_gpt_oss_config,
    ),
    "gpt2": Architecture("gpt2"),
}
