"""Tiny random models of real architectures."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokentiming.arrays import to_host
from tokentiming.runtime.backend import SequenceInput

VOCAB_SIZE = 320
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GQA = {"num_key_value_heads": 2}
_MIXED_ATTENTION = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _GQA | _MIXED_ATTENTION | {"head_dim": 16, "query_pre_attn_scalar": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 6,
    "long_factor": [4.0] * 6,
    "original_max_position_embeddings": 24,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_GRANITE = _GQA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
_GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 0.7}
_GRANITE4 = _GRANITE | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
_GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 40}
_GRANITE4 |= {"mamba_n_heads": 4}
_GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA3 = _GEMMA | {"rope_parameters": _GEMMA3_ROPES, "query_pre_attn_scalar": 12}
_GEMMA4 = (
    _GQA
    | _MIXED_ATTENTION
    | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 4.0}
)
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB_SIZE}
_LAYER_INPUTS |= {"num_hidden_layers": 4, "layer_types": _MIXED_ATTENTION["layer_types"] * 2}
_LAYER_INPUTS |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
_GEMMA4_EXPERTS |= {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS |= {"tie_word_embeddings": False}
_HYBRID = _GQA | {"head_dim": 32, "num_hidden_layers": 3}
_HYBRID |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 12, "linear_value_head_dim": 56}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN4 = _HYBRID | {"hc_count": 3, "hc_lowrank": 20, "output_gate_type": "sigmoid"}
_QWEN4 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "indexed_attention"] * 2}
# With 12 heads, few blocks have a score of exactly 0. torch breaks such ties arbitrarily.
_QWEN4 |= {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 24}
_QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.5}
_QWEN4_MOE = _QWEN4 | _EXPERTS | {"shared_expert_intermediate_size": 40, "eos_token_id": 0}
_QWEN4_MOE |= {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 90}
_QWEN4_MOE |= {"split_ngram_parts": 4}
_QWEN4_EXP = _QWEN4_MOE | {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_embed_dim": 30}
_QWEN4_EXP |= {"output_gate_type": None, "indexer_budget": 9, "indexer_compress_ratio": 3}
_QWEN4_EXP |= {"norm_topk_prob": False}

# name: (model type, settings, expected back end)
ARCHITECTURES = {
    "llama": ("llama", _GQA | {"tie_word_embeddings": True}, "fused"),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "mlp_bias": True}, "fused"),
    "mistral": ("mistral", _GQA | {"sliding_window": 8}, "fused"),
    "qwen2": ("qwen2", _GQA | _MIXED_ATTENTION | {"use_sliding_window": True}, "fused"),
    "qwen3": ("qwen3", _GQA | {"head_dim": 40}, "fused"),
    "smollm3": (
        "smollm3",
        _GQA | _MIXED_ATTENTION | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
        "fused",
    ),
    "ministral": ("ministral", _GQA | _MIXED_ATTENTION | {"head_dim": 16}, "fused"),
    "ministral3": (
        "ministral3",
        _GQA | {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE},
        "fused",
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "fused"),
    "opt": ("opt", {"ffn_dim": 71, "word_embed_proj_dim": 48}, "fused"),
    "opt-350m": ("opt", {"word_embed_proj_dim": 24, "do_layer_norm_before": False}, "trees"),
    "qwen3_moe": (
        "qwen3_moe",
        _GQA | _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
        "fused",
    ),
    "phi3": ("phi3", _GQA | {"sliding_window": 8}, "fused"),
    "phi3-long": (
        "phi3",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 24},
        "fused",
    ),
    "phi4-mini": ("phi3", _GQA | {"partial_rotary_factor": 0.5}, "fused"),
    "granite": ("granite", _GRANITE, "fused"),
    "granite4": ("granitemoehybrid", _GRANITE4, "fused"),
    "olmo3": ("olmo3", _GQA | _MIXED_ATTENTION, "trees"),
    "glm4": ("glm4", _GQA | {"head_dim": 16}, "trees"),
    "olmo2": ("olmo2", _GQA, "trees"),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}, "trees"),
    "gemma3": ("gemma3_text", _GEMMA3, "fused"),
    "gemma4": ("gemma4_unified_text", _GEMMA4 | _KEYS_AS_VALUES, "fused"),
    "gemma4-inputs": ("gemma4_text", _GEMMA4 | _LAYER_INPUTS, "fused"),
    "gemma4-experts": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES | _GEMMA4_EXPERTS, "fused"),
    "gpt_neox": ("gpt_neox", {"hidden_size": 64}, "trees"),
    "gpt_oss": (
        "gpt_oss",
        _GQA
        | _MIXED_ATTENTION
        | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
        "fused",
    ),
    "qwen2_moe": (
        "qwen2_moe",
        _GQA
        | _EXPERTS
        | _MIXED_ATTENTION
        | {"use_sliding_window": True, "shared_expert_intermediate_size": 24},
        "chains",
    ),
    "falcon": ("falcon", {}, "chains"),
    "lfm2": ("lfm2", _GQA | {"layer_types": ["conv", "full_attention"]}, "chains"),
    "mamba": ("mamba", {"state_size": 4}, "chains"),
    "qwen3_5": ("qwen3_5_text", _HYBRID, "fused"),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 40},
        "fused",
    ),
    "qwen4": ("qwen4_text", _QWEN4, "fused"),
    "qwen4_moe": ("qwen4_moe_text", _QWEN4_MOE, "fused"),
    "qwen4_exp": ("qwen4_exp_text", _QWEN4_EXP, "fused"),
}


def create_model(name="llama", seed=0, **overrides):
    model_type, settings, _ = ARCHITECTURES[name]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | settings | overrides))
    return randomize_weights(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


@torch.no_grad()
def randomize_weights(model):
    """Add noise: with transformers' small initial weights, position errors change no token."""
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.dim() > 1 else 0.1)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log") and model.config.model_type.startswith(
            ("qwen3_5", "qwen4")
        ):  # Otherwise most heads' states decay within one token.
            weight.uniform_(-4, 0)
        elif name.endswith("layer_scalar"):
            weight.uniform_(0.6, 1)
    return model.eval()


@torch.no_grad()
def copy_with_noise(original, noise_std):
    clone = copy.deepcopy(original)
    for weight in clone.parameters():
        weight += torch.randn_like(weight) * noise_std
    return clone


@torch.inference_mode()
def compute_uncached_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0, -1].float().numpy()


def generate_greedy(model, ids, max_tokens, **settings):
    inputs = torch.tensor([ids])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_tokens,
        do_sample=False,
        **settings,
    )
    return output[0, len(ids) :].tolist()


def iter_random_tree_logits(backend, step_count=6, seed=0, prompt_length=5):
    """Run random trees and accept random paths; yield each node's token ids and logits."""
    rng, cache = np.random.default_rng(seed), backend.create_cache()
    token_ids = rng.integers(1, VOCAB_SIZE, prompt_length).tolist()
    for _ in range(step_count):
        cache.rollback_to_prefix(token_ids)
        uncached_tokens = token_ids[len(cache) :]
        paths, root = [token_ids], len(token_ids) - 1
        tokens, parents = list(uncached_tokens), list(range(len(cache) - 1, root))
        for _ in range(
            min(
                7,
                7
                if cache.get_max_draft_depth(len(token_ids)) is None
                else cache.get_max_draft_depth(len(token_ids)),
            )
        ):
            is_chain = backend.capabilities.max_children == 1
            parent = len(paths) - 1 if is_chain else int(rng.integers(len(paths)))
            tokens.append(int(rng.integers(1, VOCAB_SIZE)))
            parents.append(root + parent)
            paths.append([*paths[parent], tokens[-1]])
        (logits,) = backend.compute_logits([SequenceInput(cache, tokens, parents, len(paths))])
        yield from zip(paths, to_host(logits), strict=True)
        token_ids = paths[rng.integers(len(paths))] + rng.integers(1, VOCAB_SIZE, 2).tolist()


def assert_rows_are_independent(backend, prompt_length=30):
    """Assert that each node's logits are bit-identical to a batched prefill of its path."""
    for token_ids, logits in iter_random_tree_logits(
        backend, step_count=12, prompt_length=prompt_length
    ):
        other_sequence = SequenceInput.from_chain(backend.create_cache(), token_ids[::2], 2)
        cache = backend.create_cache()
        cache.rollback_to_prefix(token_ids)
        _, batched_logits = backend.compute_logits(
            [other_sequence, SequenceInput.from_chain(cache, token_ids, 1)]
        )
        assert np.array_equal(logits, batched_logits[0])
