"""A tiny random model of any causal family, shrunk from its default config.

Sizes are divided rather than set, so that settings which differ by layer still differ.
"""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import tiny

FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MAX_PARAMETERS = 40_000_000
_MAX_LAYERS = 6
# Keyed by a regex for the setting's name; the first match applies.
_MAX_SIZES = {
    r"(.*_)?vocab_size.*": tiny.VOCAB_SIZE,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|lru_width|word_embed_proj_dim": 64,
    r".*(intermediate|ffn|ff|inner)(_hidden)?(_size|_dim)?(_mlp)?|dff|hidden_size_per_layer.*": 32,
    r"(swa_|sliding_)?num_key_value_heads|num_kv_heads|kv_n_heads": 4,
    r"(.*_)?(num|n|decoder|encoder)_(attention_)?heads?": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups": 1,
    r".*lora_rank|.*(d_state|state_size)|.*chunk_size": 16,
    r"sliding_window(_size)?|(attention_)?window_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
}
_DIVIDED_SETTINGS = re.compile(r".*head_dim|head_size|rotary_dim|kv_channels")


def _shrink_config(settings):
    """Shrink the sizes in a config dict and in its nested configs."""
    merged = dict(settings)
    for name, value in settings.items():
        if not isinstance(name, str):
            continue
        size = next(
            (size for pattern, size in _MAX_SIZES.items() if re.fullmatch(pattern, name)), None
        )
        if isinstance(value, dict):
            merged[name] = _shrink_config(value)
        elif type(value) is int and _DIVIDED_SETTINGS.fullmatch(name):
            merged[name] = value // 8
        elif type(value) is int and size:
            merged[name] = min(value, size)
        elif name.endswith("token_id") and isinstance(value, int):
            merged[name] = min(value, 1)
    return _limit_layer_count(merged)


def _limit_layer_count(settings):
    names = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
    merged = dict(settings)
    for name in names:
        if isinstance(layer_count := settings.get(name), int) and layer_count > _MAX_LAYERS:
            merged |= {
                key: value[:_MAX_LAYERS]
                for key, value in settings.items()
                if isinstance(value, list) and len(value) == layer_count
            }
            merged[name] = _MAX_LAYERS
    if by_layer := merged.get("per_layer_config"):
        merged["per_layer_config"] = {k: v for k, v in by_layer.items() if int(k) < _MAX_LAYERS}
    return merged


def _merge_settings(settings, overrides):
    return settings | {
        name: _merge_settings(settings.get(name) or {}, override)
        if isinstance(override, dict)
        else override
        for name, override in overrides.items()
    }


def create_model(family):
    settings = {}
    # The default config of gemma4_assistant is invalid.
    if family != "gemma4_assistant":
        settings = _shrink_config(AutoConfig.for_model(family).to_dict())
        del settings["model_type"]
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    config = AutoConfig.for_model(
        family, **_merge_settings(settings, _FAMILY_OVERRIDES.get(family, {}))
    )
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameter_count < _MAX_PARAMETERS, (
        f"{parameter_count} weights; add its sizes to the table"
    )
    torch.manual_seed(0)
    model = tiny.randomize_weights(AutoModelForCausalLM.from_config(config))
    model.generation_config = GenerationConfig()
    return model


# Settings that a default config leaves unset, and sizes that must be consistent.
_HYBRID = ["linear_attention", "hybrid", "linear_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# With few heads, many blocks have a score of exactly 0, and torch breaks such ties arbitrarily.
_INDEXER = {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_ASSISTANT = _shrink_config(AutoConfig.for_model("gemma4_text").to_dict())
_ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_FAMILY_OVERRIDES = {
    "bamba": {"mamba_d_head": 32, "attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 6},
    "blt": {"encoder_hash_byte_group_vocab": 99, "patcher_config": {"head_dim": 16}}
    | {f"{part}coder_config": {"hidden_size_global": 64, "head_dim": 16} for part in ("en", "de")},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64}}
    | {"audio_config": {"adapter_input_size": 64, "adapter_output_size": 64}},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma3n_text": {"num_kv_shared_layers": 1, "intermediate_size": 32},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_unified_assistant": {"text_config": {"num_kv_shared_layers": 6}},
    "granitemoehybrid": {
        "mamba_d_head": 32,
        "layer_types": ["linear_attention", "full_attention"] * 3,
    },
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_layers": [4], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 48]},
    "rwkv": {"attention_hidden_size": 64},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": _HYBRID, "attention_hidden_size": 128, "attention_head_dim": 32}
    | {"mamba_headdim": 16, "kv_channels": 16, "hybrid_layer_ids": [1, 4]},
}
