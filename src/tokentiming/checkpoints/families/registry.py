"""The fused families, by transformers' `model_type`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokentiming.checkpoints.families import layer_rules as rules
from tokentiming.checkpoints.families import tensor_names as names
from tokentiming.checkpoints.families.family import Family

type _Settings = dict[str, Any]

_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION, _FEED_FORWARD = (*_QKV, "attn_qkv", "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_gate_up_exps", "ffn_down_exps")
_ALL_PROJECTIONS = (*_ATTENTION, *_FEED_FORWARD)
_ATTENTION_BIASES: dict[str | None, Collection[str]] = {"attention_bias": _ATTENTION}
_ATTENTION_AND_MLP_BIASES = _ATTENTION_BIASES | {"mlp_bias": _FEED_FORWARD}

_LLAMA: _Settings = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
_MISTRAL = _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096}
_SMOLLM3 = _LLAMA | {
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "no_rope_layer_interval": 4,
}
_PHI3 = _LLAMA | {
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1.0,
    "original_max_position_embeddings": 4096,
}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_GPT_OSS = _LLAMA | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "attention_bias": True,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}

_SLIDING_WINDOW: _Settings = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN = _LLAMA | _SLIDING_WINDOW | {"num_key_value_heads": 32, "max_window_layers": 28}
_QWEN3_MOE = _LLAMA | {
    **_SLIDING_WINDOW,
    "num_key_value_heads": 4,
    "norm_topk_prob": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN3_5 = _LLAMA | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN4 = _QWEN3_5 | {
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_QWEN4_MOE = _QWEN4 | {
    "indexer_n_heads": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "ple_layer_ids": None,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
}
_QWEN4_EXP = _QWEN4_MOE | {key: None for key in _QWEN4 if key.startswith("indexer_")}
# The tensors determine these.
_QWEN4_IMPLIED_KEYS = (
    "ple_embed_dim",
    "ngram_vocab_size_base",
    "make_ngram_vocab_size_divisible_by",
    "seed",
    "split_ngram_parts",
    "num_mtp_layers",
    "mtp_layer_types",
)

_GEMMA: _Settings = {
    "hidden_act": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "final_logit_softcapping": None,
}
_GEMMA4 = _GEMMA | {
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "sliding_window": 512,
}
_GEMMA4_OPTIONAL_MODULES = {
    "hidden_size_per_layer_input": 256,
    "enable_moe_block": False,
    "num_experts": None,
}

_GPT2: _Settings = {
    "hidden_act": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}
_GPT2_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "activation_function": "hidden_act",
}

_qwen3_5 = Family(
    _QWEN3_5,
    names.QWEN3_5,
    allowed_values={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"]},
    biases={"attention_bias": (*_QKV, "attn_output")},
    is_recurrent_layer=rules.is_qwen3_5_recurrent_layer,
    head_norms="qk",
    has_gated_attention=True,
    has_mtp=True,
    has_zero_centered_norms=True,
)
_qwen4 = replace(
    _qwen3_5,
    defaults=_QWEN4_MOE,
    names=names.QWEN4,
    allowed_values={
        "output_gate_type": ["silu", "sigmoid"],
        "indexer_kv_heads": [1],
        **dict.fromkeys(_QWEN4_IMPLIED_KEYS),
    },
    is_recurrent_layer=rules.is_qwen4_recurrent_layer,
    derive_layer_config=rules.derive_qwen4_layer_config,
)
_gemma4 = Family(
    _GEMMA4 | _GEMMA4_OPTIONAL_MODULES,
    names.GEMMA4,
    {"hidden_activation": "hidden_act", "top_k_experts": "num_experts_per_tok"},
    allowed_values={"use_bidirectional_attention": ["vision"], "per_layer_config": None},
    biases=_ATTENTION_BIASES,
    is_sliding_layer=rules.is_gemma4_sliding_layer,
    derive_layer_config=rules.derive_gemma4_layer_config,
    head_norms="qkv",
    has_post_norms=True,
    scales_embedding=True,
    has_layer_scales=True,
    has_parallel_dense_ffn=True,
)

FAMILIES = {
    "llama": Family(_LLAMA, biases=_ATTENTION_AND_MLP_BIASES),
    "mistral": Family(_MISTRAL, is_sliding_layer=rules.is_mistral_sliding_layer),
    "ministral": Family(_MISTRAL, is_sliding_layer=rules.is_mistral_sliding_layer),
    "ministral3": Family(
        _MISTRAL | {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None},
        is_sliding_layer=lambda *_: True,
    ),
    "qwen2": Family(_QWEN, biases={None: _QKV}, is_sliding_layer=rules.is_qwen_sliding_layer),
    "qwen3": Family(
        _QWEN | {"head_dim": 128},
        biases=_ATTENTION_BIASES,
        is_sliding_layer=rules.is_qwen_sliding_layer,
        head_norms="qk",
    ),
    "qwen3_moe": Family(
        _QWEN3_MOE,
        names.QWEN3_MOE,
        {"num_local_experts": "num_experts"},
        biases=_ATTENTION_BIASES,
        is_sliding_layer=lambda config, _: config["use_sliding_window"],
        derive_layer_config=rules.derive_qwen3_moe_layer_config,
        head_norms="qk",
    ),
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": replace(_qwen3_5, defaults=_QWEN3_5_MOE),
    "qwen4_text": replace(_qwen4, defaults=_QWEN4),
    "qwen4_moe_text": _qwen4,
    "qwen4_exp_text": replace(_qwen4, defaults=_QWEN4_EXP),
    "smollm3": Family(
        _SMOLLM3,
        biases=_ATTENTION_AND_MLP_BIASES,
        is_sliding_layer=rules.is_smollm3_sliding_layer,
        is_rope_layer=rules.is_smollm3_rope_layer,
    ),
    "phi3": Family(
        _PHI3,
        names.PHI3,
        is_sliding_layer=lambda *_: True,
        derive_layer_config=rules.derive_phi3_layer_config,
    ),
    "granite": Family(_GRANITE, biases=_ATTENTION_AND_MLP_BIASES),
    "granitemoehybrid": Family(  # Granite 4 models without Mamba layers or experts
        _GRANITE | {"position_embedding_type": None},
        names.GRANITE4,
        {"shared_intermediate_size": "intermediate_size"},
        allowed_values={"num_local_experts": [0]},
        biases=_ATTENTION_BIASES,
        is_rope_layer=lambda config, _: config["position_embedding_type"] == "rope",
        derive_layer_config=rules.reject_mamba_layer,
    ),
    "gemma3_text": Family(
        _GEMMA | {"sliding_window": 4096, "query_pre_attn_scalar": 256},
        names.GEMMA3,
        {"hidden_activation": "hidden_act"},
        allowed_values={"use_bidirectional_attention": [False], "attn_logit_softcapping": []},
        biases=_ATTENTION_BIASES,
        is_sliding_layer=rules.is_gemma3_sliding_layer,
        derive_layer_config=rules.derive_gemma3_layer_config,
        head_norms="qk",
        has_post_norms=True,
        scales_embedding=True,
        has_zero_centered_norms=True,
    ),
    "gemma4_text": _gemma4,
    "gemma4_unified_text": replace(
        _gemma4, defaults=_GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144}
    ),
    "gpt_oss": Family(
        _GPT_OSS,
        names.GPT_OSS,
        {"num_local_experts": "num_experts"},
        allowed_values={"swiglu_alpha": [1.702], "swiglu_limit": [7.0], "quant_method": ["mxfp4"]},
        biases=_ATTENTION_BIASES | {None: _EXPERTS},
        is_sliding_layer=rules.is_gpt_oss_sliding_layer,
        derive_layer_config=rules.derive_gpt_oss_layer_config,
        has_attention_sinks=True,
        has_interleaved_experts=True,
    ),
    "gpt2": Family(
        _GPT2 | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        names.GPT2,
        _GPT2_ALIASES,
        biases={None: _ALL_PROJECTIONS},
        position_offset=0,
        has_conv1d_weights=True,
    ),
    "opt": Family(
        _GPT2 | {"hidden_act": "relu", "enable_bias": True},
        names.OPT,
        {"ffn_dim": "intermediate_size", "activation_function": "hidden_act"},
        biases={"enable_bias": _ALL_PROJECTIONS},
        position_offset=2,
    ),
}
