"""Maps GGUF module names to transformers module names.

A key with a dot names a single tensor. Any other key covers a module's weight and bias.
"""

LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{projection}": f"self_attn.{projection}_proj" for projection in "qkv"},
    **{f"attn_{projection}_norm": f"self_attn.{projection}_norm" for projection in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{module_name}": f"mlp.{module_name}_proj" for module_name in ("gate", "up", "down")},
}
GPT2 = LLAMA | {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "blk": "h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
OPT = LLAMA | {
    "token_embd": "decoder.embed_tokens",
    "position_embd": "decoder.embed_positions",
    "output_norm": "decoder.final_layer_norm",
    "blk": "decoder.layers",
    "attn_norm": "self_attn_layer_norm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "final_layer_norm",
    "ffn_up": "fc1",
    "ffn_down": "fc2",
}
PHI3 = LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
GRANITE4 = {
    module_name: name for module_name, name in LLAMA.items() if module_name != "ffn_gate"
} | {
    "ffn_up": "shared_mlp.input_linear",
    "ffn_down": "shared_mlp.output_linear",
}
GEMMA3 = LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _build_expert_names(module: str, router: str) -> dict[str, str]:
    """Cover three layouts: one tensor per expert (`each`), one for all experts, or MXFP4's two."""
    suffixes = {"weight": "", "bias": "_bias", "blocks": "_blocks", "scales": "_scales"}
    names = {"ffn_gate_inp": router}
    for projection in ("gate", "up", "gate_up", "down"):
        names[f"ffn_{projection}_exps.each"] = f"{module}.{{}}.{projection}_proj.weight"
        names |= {
            f"ffn_{projection}_exps.{kind}": f"{module}.{projection}_proj{suffix}"
            for kind, suffix in suffixes.items()
        }
    return names


QWEN3_MOE = LLAMA | _build_expert_names("mlp.experts", "mlp.gate")
GPT_OSS = (
    LLAMA
    | _build_expert_names("mlp.experts", "mlp.router")
    | {"attn_sinks.weight": "self_attn.sinks"}
)
QWEN3_5 = QWEN3_MOE | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a.weight": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{module_name}_shexp": f"mlp.shared_expert.{module_name}_proj"
        for module_name in ("gate", "up", "down")
    },
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def _build_connection_names(gguf_name: str, module: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts["inject"] = "block_inject_weight"
    return {f"{gguf_name}_{part}": f"{module}.{name}" for part, name in parts.items()}


QWEN4 = QWEN3_5 | {
    **_build_connection_names("hc_attn", "attn_hyper_connection"),
    **_build_connection_names("hc_ffn", "mlp_hyper_connection"),
    **_build_connection_names("output_hc", "hyper_connection_mixer"),
    **_build_connection_names("nextn.hc_head", "hyper_connection_mixer"),
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "per_layer_token_embd": "ple.ple_embedding.ngram_embedding",
    "ple_multipliers.weight": "ple.ple_embedding.layer_multipliers",
    "ple_head_offsets.weight": "ple.ple_embedding.ngram_heads_offsets",
    "ple_head_sizes.weight": "ple.ple_embedding.ngram_heads_vocab_sizes",
    "nextn.e_proj": "fc_embedding",
    "nextn.h_proj": "fc_hidden",
}
GEMMA4 = (GEMMA3 | _build_expert_names("experts", "router.proj")) | {
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in "12"},
}
