"""The CPU backend loads a checkpoint directory only if it supports every setting and tensor.

There is no transformers model to compare with at load time.
"""

import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.cpu.codegen import jit
from tokentiming.checkpoints.families.family import Family
from tokentiming.checkpoints.families.registry import FAMILIES
from tokentiming.checkpoints.huggingface.text_config import ALLOWED_VALUES
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.spec import NotFusedError

pytestmark = pytest.mark.slow

CPU_BACKEND_ARCHITECTURES = [
    name for name, (_, _, backend_name) in tiny.ARCHITECTURES.items() if backend_name == "fused"
]
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
USED_FIELDS = {
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "head_dim",
}
USED_FIELDS |= {"num_key_value_heads", "max_position_embeddings", "rope_parameters", "layer_types"}
USED_FIELDS |= {"sliding_window", "no_rope_layers"}
USED_FIELDS |= {"word_embed_proj_dim", "vocab_size", *ALLOWED_VALUES}
USED_FIELDS |= {"vocab_size_per_layer_input", "num_experts_per_tok", "moe_intermediate_size"}
IGNORED_SUFFIXES = (
    "_token_id",
    "drop",
    "dropout",
    "initializer_range",
    "init_std",
    "use_cache",
    "pretraining_tp",
)
IGNORED_SUFFIXES += ("reorder_and_upcast_attn", "output_router_logits", "router_aux_loss_coef")


def save_checkpoint(model, directory, edit_config=None, **options):
    (
        model.save_pretrained(directory, **options),
        train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(directory),
    )
    if edit_config:
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(edit_config(config)))
    return str(directory)


def assert_cpu_backend_matches_transformers(model, directory):
    backend = Engine(directory).target.backend
    assert backend.capabilities.description.startswith("fused")
    # start=200 exceeds every sliding window.
    for token_ids, logits in tiny.iter_random_tree_logits(backend, step_count=3, prompt_length=200):
        np.testing.assert_allclose(
            logits, tiny.compute_uncached_logits(model, token_ids), atol=2e-3
        )


@pytest.mark.parametrize("name", CPU_BACKEND_ARCHITECTURES)
def test_sharded_checkpoint_matches_transformers(name, tmp_path):
    model = tiny.create_model(name)
    assert_cpu_backend_matches_transformers(
        model, save_checkpoint(model, tmp_path, max_shard_size="100KB")
    )


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
        {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0},
    ],
)
def test_legacy_rope_scaling_config_matches_transformers(rope, tmp_path):
    def to_legacy_config(config):
        scaling = config.pop("rope_parameters")
        scaling["type"] = scaling.pop("rope_type")
        return config | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}

    model = tiny.create_model("llama", rope_parameters=rope)
    assert_cpu_backend_matches_transformers(
        model, save_checkpoint(model, tmp_path, to_legacy_config)
    )


def test_multimodal_ministral_text_model_matches_transformers(tmp_path):
    vision = {
        "model_type": "pixtral",
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "mistral3",
        text_config=tiny.create_model("ministral3").config.to_dict(),
        vision_config=vision,
        image_token_index=0,
    )
    model = tiny.randomize_weights(AutoModelForImageTextToText.from_config(config))
    assert_cpu_backend_matches_transformers(model, save_checkpoint(model, tmp_path))


VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "name", "vision"),
    [
        ("qwen3_5", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 48}),
        ("qwen3_5_moe", "qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 48}),
        ("qwen4_moe", "qwen4_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 48}),
        ("gemma4", "gemma4-inputs", {"num_hidden_layers": 1, "num_key_value_heads": 2}),
    ],
)
def test_multimodal_qwen_and_gemma_text_models_match_transformers(family, name, vision, tmp_path):
    text_config = tiny.create_model(name, pad_token_id=0).config.to_dict()
    config = AutoConfig.for_model(
        family, text_config=text_config, vision_config=VISION_CONFIG | vision
    )
    model = tiny.randomize_weights(AutoModelForImageTextToText.from_config(config))
    assert_cpu_backend_matches_transformers(model, save_checkpoint(model, tmp_path))


def test_legacy_gemma3_config_matches_transformers(tmp_path):
    def to_legacy_config(config):
        del config["rope_parameters"], config["layer_types"], config["tie_word_embeddings"]
        config |= {"rope_theta": 1000.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}
        return config | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}

    model = tiny.create_model("gemma3")
    assert_cpu_backend_matches_transformers(
        model, save_checkpoint(model, tmp_path, to_legacy_config)
    )


@pytest.mark.parametrize("name", ["gemma4", "gemma4-inputs"])
def test_legacy_gemma4_config_matches_transformers(name, tmp_path):
    def to_legacy_config(config):
        del config["per_layer_config"]
        return config | {"global_head_dim": 32, "num_global_key_value_heads": 1}

    model = tiny.create_model(name)
    assert_cpu_backend_matches_transformers(
        model, save_checkpoint(model, tmp_path, to_legacy_config)
    )


def test_gpt_oss_experts_remain_in_mxfp4(tmp_path):
    model = tiny.create_model("gpt_oss", hidden_size=64, intermediate_size=96)
    generator = torch.Generator()
    directory = save_checkpoint(
        model, tmp_path, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        expert_count, input_size, output_size = weights.pop(name).shape
        shape = expert_count, output_size, input_size // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(weights, tmp_path / "model.safetensors")
    backend = Engine(directory).target.backend
    assert "MXFP4" in backend.capabilities.description
    pairs = [
        (logits, tiny.compute_uncached_logits(model, token_ids))
        for token_ids, logits in tiny.iter_random_tree_logits(backend)
    ]
    assert (
        np.median([np.std(logits - expected) / expected.std() for logits, expected in pairs]) < 0.02
    )


def test_new_family_with_existing_layers_needs_no_compilation(tmp_path, monkeypatch):
    Engine(save_checkpoint(tiny.create_model(), tmp_path / "llama"))
    biases = {
        "attention_bias": ("attn_q", "attn_k", "attn_v"),
        "attention_out_bias": ("attn_output",),
    }
    monkeypatch.setitem(FAMILIES, "seed_oss", Family(FAMILIES["llama"].defaults, biases=biases))
    sizes = {"head_dim": 20, "num_key_value_heads": 1}
    monkeypatch.setitem(tiny.ARCHITECTURES, "new", ("seed_oss", sizes, "fused"))
    monkeypatch.delattr(jit, "CFunc")
    model = tiny.create_model("new")
    assert_cpu_backend_matches_transformers(model, save_checkpoint(model, tmp_path / "new"))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_transformers_config_field_is_known_with_matching_default(family):
    """A config field added by a transformers release fails this test until it is classified."""
    config, family_definition = AutoConfig.for_model(family), FAMILIES[family]
    base_fields = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for field in dataclasses.fields(config):
        name = family_definition.config_aliases.get(field.name, field.name)
        if name in family_definition.defaults:
            assert family_definition.defaults[name] == field.default, name
        elif (
            name not in base_fields
            and not name.startswith(("summary_", "mamba_", "time_step_"))
            and not name.endswith(IGNORED_SUFFIXES)
        ):
            assert (
                name
                in USED_FIELDS
                | family_definition.biases.keys()
                | family_definition.allowed_values.keys()
            )
            assert (
                name not in ("head_dim", "num_key_value_heads", "sliding_window")
                or not field.default
            )
    if "gemma" not in family:  # Gemma has one rope_theta per layer type
        assert family_definition.defaults.get("rope_theta", 1e4) == getattr(
            config, "default_theta", 1e4
        )


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": {"rope_type": "longrope"}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"per_layer_config": {"1": {"rms_norm_eps": 1}}},
        {"is_causal": False},
        {"architectures": ["LlamaForSequenceClassification"]},
    ],
)
def test_unsupported_setting_raises_not_fused_error(change, tmp_path):
    with pytest.raises(NotFusedError):
        locate_checkpoint(
            save_checkpoint(tiny.create_model(), tmp_path, lambda config: config | change)
        ).load_spec()


def test_duplicate_tied_lm_head_is_loaded_once(tmp_path):
    directory = save_checkpoint(tiny.create_model(), tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(weights_path).items()}
    for shift in (0, 1):
        save_file(
            weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + shift}, weights_path
        )
        spec = locate_checkpoint(directory).load_spec()
        assert (spec.lm_head is spec.embedding) == (not shift)
    save_file(weights | {"value_head.scale": torch.ones(1)}, weights_path)
    with pytest.raises(NotFusedError, match="value_head"):
        locate_checkpoint(directory).load_spec()


@pytest.mark.parametrize("keep", [0, 5, 100, -4])
def test_truncated_weights_error_names_the_file(keep, tmp_path):
    directory = save_checkpoint(tiny.create_model(), tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"model\.safetensors"):
        Engine(directory)
