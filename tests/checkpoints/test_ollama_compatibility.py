"""GGUF files from Ollama's converters give the same results as those from llama.cpp's."""

import numpy as np
import pytest

from tests.checkpoints.test_gguf_models import compute_logit_errors
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.checkpoints.locate import locate_checkpoint

pytestmark = pytest.mark.slow

UNUSED_TENSOR = np.ones(4, np.float32)
BLOB_NAME = "sha256-ab12"


def rename_tensors(model, directory, suffix, ollama_suffix):
    stored_tensors = read_gguf(write_gguf(directory / "reference.gguf", model)).tensors
    names = [name for name in stored_tensors if name.endswith(suffix)]
    assert names
    return dict.fromkeys(names) | {
        name.replace(suffix, ollama_suffix): stored_tensors[name].to_float32() for name in names
    }


@pytest.mark.parametrize("is_large", [True, False])
def test_gemma3_uses_defaults_for_missing_settings_and_template(tmp_path, is_large):
    full_attention_rope = (
        {"rope_type": "linear", "factor": 8.0} if is_large else {"rope_type": "default"}
    )
    rope_parameters = {
        "full_attention": full_attention_rope | {"rope_theta": 1e6 if is_large else 500.0}
    }
    rope_parameters["sliding_attention"] = {
        "rope_type": "default",
        "rope_theta": 1e4 if is_large else 50.0,
    }
    context_setting = {"max_position_embeddings": 131072 if is_large else 32768}
    model = tiny.create_model(
        "gemma3", rope_parameters=rope_parameters, query_pre_attn_scalar=16, **context_setting
    )
    missing_keys = ["attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa"]
    metadata = dict.fromkeys([*missing_keys, "rope.scaling.type", "rope.scaling.factor"])
    metadata |= {} if is_large else {"rope.global.freq_base": 500.0, "rope.local.freq_base": 50.0}
    changes = {f"gemma3.{key}": value for key, value in metadata.items()}
    path = write_gguf(
        tmp_path / "m.gguf", model, changes=changes | {"tokenizer.chat_template": None}
    )
    assert max(compute_logit_errors(model, path)) < 1e-3
    turns = {"system": "Be brief.", "user": "Hi ", "assistant": "Hello"}
    chat = [{"role": role, "content": text} for role, text in [*turns.items(), ("user", "Bye")]]
    assert train_tokenizer(tiny.VOCAB_SIZE).decode(
        Engine(path).prepare_request(chat, {}).context.token_ids
    ) == (
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
        "Hello<end_of_turn>\n<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )


def test_qwen3_5_with_vision_tensors_matches_transformers(tmp_path):
    model = tiny.create_model("qwen3_5")
    tensors = rename_tensors(model, tmp_path, "ssm_dt.bias", "ssm_dt") | {
        "mtp.fc.weight": UNUSED_TENSOR,
        "v.a": UNUSED_TENSOR,
    }
    metadata = {"image_token_id": 5, "rope.mrope_section": [1, 1, 2], "ssm.v_head_reordered": True}
    metadata |= {"attention.head_count_kv": [0, 0, 2], "vision.block_count": 1}
    changes = {f"qwen35.{key}": value for key, value in metadata.items()}
    path = write_gguf(tmp_path / "m.gguf", model, changes=changes, tensors=tensors)
    assert max(compute_logit_errors(model, path)) < 1e-3
    with pytest.raises(InputError, match="v_head_reordered"):
        Engine(
            write_gguf(
                tmp_path / "other.gguf", model, changes={"qwen35.ssm.v_head_reordered": False}
            )
        )


def test_gemma4_loads_with_ollama_tokenizer_and_eos_ids(tmp_path):
    model = tiny.create_model("gemma4-experts")
    tensors = rename_tensors(
        model, tmp_path, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"
    )
    metadata = {"model": "llama", "pre": "gemma4", "add_bos_token": False, "merges": ["\u2581 a"]}
    metadata |= {"tokens": ["<eos>", "<bos>", "<|tool_response>", "a", "\u2581", "\u2581a", "b"]}
    metadata |= {"token_type": [3, 3, 4, 1, 1, 1, 1], "bos_token_id": 1, "eos_token_ids": [0, 6]}
    changes = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    checkpoint = locate_checkpoint(
        str(write_gguf(tmp_path / "m.gguf", model, changes=changes, tensors=tensors))
    )
    assert checkpoint.load_spec().blocks
    assert checkpoint.load_tokenizer().encode("a a") == [1, 3, 5]
    assert sorted(checkpoint.load_generation_config()["eos_token_id"]) == [0, 2, 6]


@pytest.mark.parametrize(
    ("file_name", "layer_count", "marker_keys", "softcap", "expected_softcap"),
    [
        ("m.gguf", 2, ["global", "local"], 30.0, None),  # Ollama's original converter
        (BLOB_NAME, 26, [], 30.0, None),  # gemma3:1b after Ollama's migration
        (BLOB_NAME, 2, ["local"], 30.0, 30.0),  # The later converter copies the model's softcap.
        ("m.gguf", 2, ["global", "local"], 5.0, 5.0),
        ("m.gguf", 26, [], 30.0, 30.0),  # llama.cpp's converter
    ],
)
def test_gemma3_softcap_is_removed_only_where_ollama_added_it(
    tmp_path, file_name, layer_count, marker_keys, softcap, expected_softcap
):
    layer_types = ["sliding_attention", "full_attention"] * (layer_count // 2)
    model = tiny.create_model("gemma3", num_hidden_layers=layer_count, layer_types=layer_types)
    changes = {f"gemma3.rope.{key}.freq_base": 1e4 for key in marker_keys}

    def compute_logprobs(name, changes):
        engine = Engine(write_gguf(tmp_path / name, model, changes=changes))
        return engine.generate([5, 6, 7], max_tokens=1, logprobs=5).logprobs[0].top

    key = "gemma3.final_logit_softcapping"
    expected = compute_logprobs("expected.gguf", {key: expected_softcap})
    assert compute_logprobs(file_name, changes | {key: softcap}) == expected
    assert compute_logprobs("other.gguf", {key: None if expected_softcap else softcap}) != expected


def test_gemma3_drops_tokens_without_an_embedding(tmp_path):
    tokens = train_tokenizer(tiny.VOCAB_SIZE).convert_ids_to_tokens(range(tiny.VOCAB_SIZE))
    changes = {
        "tokenizer.ggml.tokens": [*tokens, "<image>"],
        "tokenizer.ggml.token_type": [3] + [1] * (tiny.VOCAB_SIZE - 1) + [3],
    }
    tensors = {"v.a": UNUSED_TENSOR}
    path = write_gguf(
        tmp_path / "m.gguf", tiny.create_model("gemma3"), changes=changes, tensors=tensors
    )
    token_ids = Engine(path).prepare_request("<image>", {}).context.token_ids
    assert token_ids == train_tokenizer(tiny.VOCAB_SIZE).encode("<image>")


@pytest.mark.parametrize("has_yarn", [True, False])
def test_mistral3_matches_transformers(tmp_path, has_yarn):
    rope = {"rope_type": "default", "rope_theta": 100.0, "llama_4_scaling_beta": 0.0}
    rope |= {"original_max_position_embeddings": 16}
    settings = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
    if has_yarn:
        yarn = {"beta_fast": 2.0, "beta_slow": 0.2, "mscale": 1.0, "mscale_all_dim": 0.5}
        rope |= yarn | {"rope_type": "yarn", "factor": 4.0, "llama_4_scaling_beta": 0.3}
        settings = {f"rope.scaling.{key}": value for key, value in yarn.items()}
        settings["rope.scaling_beta"] = 0.3
    settings |= {"rope.scaling.yarn_log_multiplier": None, "attention.temperature_scale": None}
    settings |= {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False}
    model = tiny.create_model("ministral3", rope_parameters=rope)
    changes = {f"mistral3.{key}": value for key, value in settings.items()}
    path = write_gguf(tmp_path / "m.gguf", model, changes=changes, tensors={"v.a": UNUSED_TENSOR})
    assert max(compute_logit_errors(model, path)) < 1e-3


def write_gptoss(directory, model, changes=None, tensors=None):
    """Write `model` under the architecture and tensor names of Ollama's `gptoss`."""
    reference = read_gguf(write_gguf(directory / "reference.gguf", model))
    settings = {key: value for key, value in reference.metadata.items() if "gpt-oss." in key}
    metadata = dict.fromkeys(settings) | {"general.architecture": "gptoss"}
    metadata |= {key.replace("gpt-oss", "gptoss"): value for key, value in settings.items()}
    metadata |= dict.fromkeys(["gptoss.expert_feed_forward_length", "gptoss.rope.scaling.type"])
    renamed_tensors = {}
    for suffix, ollama_suffix in (
        ("attn_output.weight", "attn_out.weight"),
        ("attn_output.bias", "attn_out.bias"),
        ("attn_sinks.weight", "attn_sinks"),
        ("post_attention_norm.weight", "ffn_norm.weight"),
    ):
        renamed_tensors |= rename_tensors(model, directory, suffix, ollama_suffix)
    return write_gguf(
        directory / "m.gguf",
        model,
        changes=metadata | (changes or {}),
        tensors=renamed_tensors | (tensors or {}),
    )


def test_gptoss_matches_transformers(tmp_path):
    model = tiny.create_model("gpt_oss")
    assert max(compute_logit_errors(model, write_gptoss(tmp_path, model))) < 1e-3


def test_gptoss_with_interleaved_experts_is_rejected(tmp_path):
    tensors = {"blk.0.ffn_gate_up_exps.weight": UNUSED_TENSOR}
    with pytest.raises(InputError, match="interleaved ffn_gate_up_exps"):
        Engine(write_gptoss(tmp_path, tiny.create_model("gpt_oss"), tensors=tensors))


@pytest.mark.parametrize(
    ("name", "settings", "changes"),
    [
        ("llama", {}, {"llama.attention.head_dim": 12}),
        (
            "qwen3_moe",
            {"mlp_only_layers": [], "norm_topk_prob": True},
            {"qwen3moe.norm_top_k_prob": True},
        ),
    ],
)
def test_keys_that_only_ollama_writes_are_accepted(tmp_path, name, settings, changes):
    model = tiny.create_model(name, **settings)
    assert (
        max(compute_logit_errors(model, write_gguf(tmp_path / "m.gguf", model, changes=changes)))
        < 1e-3
    )


def build_vocabulary(pre_tokenizer):
    """Return a vocabulary with Llama 3's end tokens, in which ".a" and "12" can merge."""
    tokens = [".", "a", "1", "2", ".a", "12"]
    tokens += [f"<{index}>" for index in range(len(tokens), 128009)] + ["<|eot_id|>"]
    metadata = {"tokens": tokens, "token_type": [1] * len(tokens), "merges": [". a", "1 2"]}
    metadata |= {"pre": pre_tokenizer, "eos_token_id": 128001}
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


DEFAULT_IDS, TEKKEN_IDS, LLAMA3_IDS = [0, 1, 5], [4, 2, 3], [4, 5]


@pytest.mark.parametrize(
    ("name", "file_name", "tensor_name", "pre_tokenizer", "expected_ids"),
    [
        ("ministral3", "m.gguf", "v.a", "default", TEKKEN_IDS),
        ("ministral3", BLOB_NAME, None, None, TEKKEN_IDS),
        ("ministral3", BLOB_NAME, "v.a", "llama-bpe", LLAMA3_IDS),
        ("ministral3", "m.gguf", None, "default", DEFAULT_IDS),
        ("llama", BLOB_NAME, None, None, LLAMA3_IDS),
        ("llama", "m.gguf", None, "default", DEFAULT_IDS),
    ],
)
def test_pre_tokenizer_is_repaired_only_in_ollama_files(
    tmp_path, name, file_name, tensor_name, pre_tokenizer, expected_ids
):
    path = write_gguf(
        tmp_path / file_name,
        tiny.create_model(name),
        changes=build_vocabulary(pre_tokenizer),
        tensors={tensor_name: UNUSED_TENSOR} if tensor_name else {},
    )
    assert Engine(path).prepare_request(".a12", {}).context.token_ids == expected_ids


def test_gptoss_gets_the_gpt_4o_pre_tokenizer(tmp_path):
    path = write_gptoss(tmp_path, tiny.create_model("gpt_oss"), build_vocabulary("default"))
    assert Engine(path).prepare_request(".a12", {}).context.token_ids == [4, 5]


def test_llama3_blob_gets_eot_as_its_eos_token(tmp_path):
    path = write_gguf(tmp_path / BLOB_NAME, changes=build_vocabulary("llama-bpe"))
    assert Engine(path).target.tokenizer.eos_token_id == 128009
