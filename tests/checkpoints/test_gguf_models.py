"""A GGUF file gives the same output as the model it was converted from."""

import logging

import numpy as np
import pytest

from tests.support import tiny
from tests.support.gguf_files import BLOCK_ALIGNED_SIZES, QKV_MERGES, write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.pytorch import packed
from tokentiming.checkpoints.gguf.architectures import ARCHITECTURES
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.engine import loader

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 60))
MIXED_TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q5_0", "Q4_K", "BF16", "IQ4_XS")


def compute_logit_errors(model, path):
    steps = tiny.iter_random_tree_logits(
        Engine(path, dtype="float32").target.backend, step_count=9, prompt_length=60
    )
    pairs = [
        (logits, tiny.compute_uncached_logits(model, token_ids)) for token_ids, logits in steps
    ]
    return [np.std(logits - expected) / expected.std() for logits, expected in pairs]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}),
        ("llama3", {"attention_bias": True}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("qwen3", {}),
        ("smollm3", {"use_sliding_window": False, "layer_types": None}),
        ("ministral3", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
        ("phi3", {}),
        ("phi3-long", {}),
        ("phi4-mini", {}),
        ("granite", {}),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("gemma3", {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None}),
        ("gemma4", {}),
        ("gemma4-inputs", {}),
        ("gemma4-experts", {}),
        ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
        ("gpt_oss", {}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
    ],
)
@pytest.mark.parametrize("on_cpu", [True, False], ids=["fused", "as for a GPU"])
def test_tree_node_logits_match_transformers(tmp_path, monkeypatch, name, changes, on_cpu):
    monkeypatch.setattr(loader, "should_use_cpu_backend", lambda device: on_cpu)
    monkeypatch.setattr(packed, "FORMATS", {})
    model = tiny.create_model(name, **changes)
    assert max(compute_logit_errors(model, write_gguf(tmp_path / "m.gguf", model))) < 1e-3


@pytest.fixture(params=["fused", "transformers"])
def selected_backend(request, monkeypatch):
    monkeypatch.setattr(loader, "should_use_cpu_backend", lambda device: request.param == "fused")
    monkeypatch.setattr(packed, "FORMATS", {})


def test_delta_net_projections_load_unmerged(tmp_path, selected_backend):
    model = tiny.create_model("qwen3_5")
    assert "blk.0.attn_qkv_gate.weight" in read_gguf(write_gguf(tmp_path / "a.gguf", model)).tensors
    assert (
        max(compute_logit_errors(model, write_gguf(tmp_path / "b.gguf", model, merges={}))) < 1e-3
    )


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gemma4-inputs", "qwen3_5_moe"])
def test_fused_qkv_projections_load(tmp_path, selected_backend, name):
    model = tiny.create_model(name)
    path = write_gguf(tmp_path / "m.gguf", model, merges=QKV_MERGES)
    assert not any(".attn_v." in name for name in read_gguf(path).tensors)
    assert max(compute_logit_errors(model, path)) < 1e-3


def test_kv_shared_layer_takes_its_queries_from_a_fused_projection(tmp_path, selected_backend):
    model = tiny.create_model("gemma4-inputs")
    query = model.model.layers[2].self_attn.q_proj.weight.detach().numpy()
    # 4 query heads, 2 + 2 unused KV heads
    fused_weight = np.concatenate([query, np.ones_like(query)])
    tensors = {"blk.2.attn_q.weight": None, "blk.2.attn_qkv.weight": fused_weight}
    assert (
        max(compute_logit_errors(model, write_gguf(tmp_path / "m.gguf", model, tensors=tensors)))
        < 1e-3
    )


@pytest.mark.parametrize("shape", [(1, 48), (48,)], ids=["converter", "llama-quantize"])
def test_shared_expert_gate_loads_in_either_shape(tmp_path, selected_backend, shape):
    model, name = tiny.create_model("qwen3_5_moe"), "blk.0.ffn_gate_inp_shexp.weight"
    gate = model.model.layers[0].mlp.shared_expert_gate.weight.detach().numpy().reshape(shape)
    path = write_gguf(tmp_path / "m.gguf", model, tensors={name: gate})
    assert read_gguf(path).tensors[name].shape == shape
    assert max(compute_logit_errors(model, path)) < 1e-3


@pytest.mark.parametrize(
    ("scaling_keys", "expected_rope"),
    [
        ({"yarn_attn_factor": 0.878}, {"attention_factor": 1.13863}),  # 1 + 0.1 * ln(4)
        ({"yarn_ext_factor": 0.5}, {}),
        ({"yarn_log_multiplier": 1.0}, {"attention_factor": 1.0}),
        ({"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}, {"beta_fast": 4.0, "beta_slow": 2.0}),
        ({"original_context_length": None}, {"original_max_position_embeddings": 256}),
        ({"factor": None}, {"factor": 1.0}),
        ({"factor": 0.0}, {"factor": 1.0}),
        ({"type": "none"}, {"factor": 1.0}),
        ({"type": None}, {"rope_type": "linear"}),
        ({"type": "linear", "factor": None}, {"factor": 1.0}),
    ],
    ids=str,
)
def test_rope_scaling_keys_give_the_expected_logits(
    tmp_path, selected_backend, scaling_keys, expected_rope
):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 64}
    changes = {f"qwen3.rope.scaling.{key}": value for key, value in scaling_keys.items()}
    path = write_gguf(
        tmp_path / "m.gguf", tiny.create_model("qwen3", rope_parameters=rope), changes=changes
    )
    assert (
        max(
            compute_logit_errors(
                tiny.create_model("qwen3", rope_parameters=rope | expected_rope), path
            )
        )
        < 1e-3
    )


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4-inputs"])
def test_experts_and_layer_inputs_remain_quantized_and_batch_invariant(tmp_path, name):
    sizes = {"hidden_size_per_layer_input": 64} if "inputs" in name else {}
    model = tiny.create_model(name, **BLOCK_ALIGNED_SIZES, **sizes)
    for weight in model.parameters():
        weight.data *= 0.3 if weight.dim() > 1 else 1
    path = write_gguf(tmp_path / "m.gguf", model, ["Q8_0", "MXFP4", "Q5_0"])
    assert np.median(compute_logit_errors(model, path)) < 0.1
    backend = Engine(path).target.backend
    assert backend.capabilities.weight_bytes < 1.1 * path.stat().st_size
    tiny.assert_rows_are_independent(backend)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"qwen35moe.expert_used_count": 5}, "5 of 4 experts"),
        ({"qwen35moe.expert_used_count": 0}, "num_experts_per_tok is 0"),
        ({"qwen35moe.expert_count": 2**31 - 1}, "shape"),
        ({"qwen35moe.expert_gating_func": 2}, "expert_gating_func"),
        ({"qwen35moe.ssm.group_count": 3}, "4 heads for 3 keys"),
        ({"qwen35moe.ssm.time_step_rank": 0}, "damaged"),
        ({"qwen35moe.nextn_predict_layers": 3}, "num_hidden_layers is 0"),
        ({"qwen35moe.rope.dimension_count": 64}, "part of each head"),
    ],
)
def test_invalid_moe_or_delta_net_metadata_is_rejected_with_its_cause(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        Engine(write_gguf(tmp_path / "m.gguf", tiny.create_model("qwen3_5_moe"), changes=changes))


@pytest.fixture(scope="module")
def mixed_quantization_model(tmp_path_factory):
    model = tiny.create_model(**BLOCK_ALIGNED_SIZES)
    for weight in model.parameters():
        weight.data *= 0.3 if weight.dim() > 1 else 1
    return model, write_gguf(tmp_path_factory.mktemp("mixed") / "m.gguf", model, MIXED_TYPES)


def test_mixed_quantization_logits_are_close_to_dequantized_reference(mixed_quantization_model):
    assert np.mean(compute_logit_errors(*mixed_quantization_model)) < 0.04
    assert (
        "widened" not in Engine(mixed_quantization_model[1]).target.backend.capabilities.description
    )


def test_mixed_quantization_logits_are_independent_of_tree_batch_and_chunking(
    mixed_quantization_model,
):
    tiny.assert_rows_are_independent(
        Engine(mixed_quantization_model[1]).target.backend, prompt_length=60
    )


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_speculation_across_checkpoint_formats_matches_plain_decoding(
    mixed_quantization_model, model_directories, temperature
):
    options = {"max_tokens": 60, "temperature": temperature, "seed": 3, "end_token_ids": []}
    for target, draft in (
        (mixed_quantization_model[1], mixed_quantization_model[1]),
        (mixed_quantization_model[1], model_directories[1]),
        (model_directories[0], mixed_quantization_model[1]),
    ):
        engine = Engine(target, draft)
        speculative_result = engine.generate(PROMPT, method="tree,nodes=6,depth=3", **options)
        assert (
            speculative_result.token_ids
            == engine.generate(PROMPT, method="none", **options).token_ids
        )
        if target == draft:
            assert speculative_result.stats.accepted_tokens >= 30
        assert speculative_result.stats.draft_passes


def test_transcoded_type_stays_small_and_is_reported(tmp_path, run):
    model = tiny.create_model(**BLOCK_ALIGNED_SIZES)
    path = write_gguf(tmp_path / "m.gguf", model, ["Q3_K"])
    assert np.median(compute_logit_errors(model, path)) < 0.1
    parameter_count = sum(weight.numel() for weight in model.parameters())
    assert Engine(path).target.backend.capabilities.weight_bytes * 8 < 4 * parameter_count
    assert "fused Q3_K," in run("generate", "-m", path, "-n", 2, "Hi")[2]


def test_sharded_model_loads_from_any_shard_path(tmp_path):
    expected_ids = (
        Engine(write_gguf(tmp_path / "whole.gguf")).generate(PROMPT, max_tokens=9).token_ids
    )
    write_gguf(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    for shard in (first, third):
        assert Engine(shard).generate(PROMPT, max_tokens=9).token_ids == expected_ids
    renamed = second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(InputError, match=f"{second.name} is missing"):
        Engine(first)
    with pytest.raises(InputError, match="one of 3 shards"):
        Engine(renamed)


def test_template_eos_ids_and_sampling_defaults_are_read_from_metadata(tmp_path):
    metadata = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.95,
    }
    engine = Engine(
        write_gguf(tmp_path / "m.gguf", changes=metadata | {"tokenizer.ggml.eot_token_id": 7})
    )
    options, chat = engine.resolve_options({}), [{"role": "user", "content": "Hi there"}]
    assert (options.temperature, options.top_k, options.top_p) == (0.6, 20, 0.95)
    assert options.end_token_ids == (0, 7)
    expected = train_tokenizer(tiny.VOCAB_SIZE).apply_chat_template(
        chat, add_generation_prompt=True
    )["input_ids"]
    assert engine.prepare_request(chat, {}).context.token_ids == expected


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_prompt_has_exactly_one_bos_token_with_add_bos_token(tmp_path, start):
    metadata = {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.add_bos_token": True}
    metadata["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    engine = Engine(write_gguf(tmp_path / "m.gguf", changes=metadata))
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        assert engine.prepare_request(prompt, {}).context.token_ids == [
            0,
            *train_tokenizer(tiny.VOCAB_SIZE).encode("Hi"),
        ]


def test_suppressed_tokens_need_no_torch(tmp_path, monkeypatch):
    unsuppressed_ids = (
        Engine(write_gguf(tmp_path / "plain.gguf")).generate(PROMPT, max_tokens=9).token_ids
    )
    path = write_gguf(
        tmp_path / "m.gguf", changes={"tokenizer.ggml.suppress_tokens": [*unsuppressed_ids, 10**6]}
    )
    monkeypatch.setattr("tokentiming.errors.find_spec", lambda name: None)
    assert not {*Engine(path).generate(PROMPT, max_tokens=9).token_ids} & {*unsuppressed_ids}


def test_llama_cpp_sentinel_values_disable_samplers(tmp_path):
    metadata = {"temp": -1.0, "top_k": -1, "penalty_repeat": 1.5, "penalty_last_n": 0}
    changes = {f"general.sampling.{key}": value for key, value in metadata.items()}
    options = Engine(write_gguf(tmp_path / "m.gguf", changes=changes)).resolve_options({})
    assert (options.temperature, options.top_k, options.repetition_penalty) == (0, 0, 1)


def test_unsupported_sampler_is_rejected_by_name(tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.mirostat": 2}
    with pytest.raises(InputError, match="mirostat"):
        Engine(write_gguf(tmp_path / "m.gguf", changes=metadata)).generate(PROMPT)


def test_tokenizer_and_chat_template_can_be_overridden(tmp_path, model_directories, run):
    path = write_gguf(tmp_path / "m.gguf", changes={"tokenizer.ggml.pre": "next-years"})
    status, _, err = run("generate", "-m", path, "Hi")
    assert (status, "'next-years'" in err, "--tokenizer" in err) == (2, True, True)
    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}\r\nA:", "utf-8-sig")
    arguments = ["generate", "-m", path, "--tokenizer", model_directories[0], "-n", 9]
    chat_result = run(*arguments, "--chat-template", tmp_path / "own.jinja", "Hi")
    assert chat_result[:2] == (0, run(*arguments, "--raw", "Q: Hi\nA:")[1])
    assert chat_result[1] != run(*arguments, "Hi")[1]


@pytest.mark.parametrize(
    ("pre_tokenizer", "expected_tokens"),
    [
        (None, "123 4 Ġ 5 Ġ ab ' s"),
        ("", "123 4 Ġ 5 Ġ ab ' s"),
        ("gpt-2", "1234 Ġ5 Ġ ab 's"),
        ("minicpm5", "123 4 Ġ 5 Ġab 's"),
        ("tekken-num3", "1 234 Ġ 5 Ġab 's"),
        ("viking", "1 2 3 4 Ġ 5 Ġ ab 's"),
        ("kormo", "1 2 3 4 Ġ 5 Ġ ab 's"),
    ],
)
def test_pre_tokenizer_name_selects_the_splits(tmp_path, caplog, pre_tokenizer, expected_tokens):
    merges = ["1 2", "12 3", "123 4", "Ġ 5", "a b", "' s"]
    tokens = [*train_tokenizer(tiny.VOCAB_SIZE).convert_ids_to_tokens(range(257)), "Ġab", "234"]
    tokens += [merge.replace(" ", "") for merge in merges]
    metadata = {"pre": pre_tokenizer, "tokens": tokens, "merges": merges}
    changes = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    engine = Engine(write_gguf(tmp_path / "m.gguf", changes=changes))
    token_ids = engine.prepare_request("1234 5 ab's", {}).context.token_ids
    assert [tokens[token_id] for token_id in token_ids] == expected_tokens.split()
    assert ("no tokenizer.ggml.pre" in caplog.text) == (not pre_tokenizer)


@pytest.fixture
def without_phi3(monkeypatch):
    monkeypatch.delitem(ARCHITECTURES, "phi3")


def test_unknown_architecture_falls_back_to_transformers_with_warning(
    tmp_path, caplog, without_phi3
):
    model = tiny.create_model("phi3", sliding_window=None)
    path = write_gguf(tmp_path / "m.gguf", model, changes={"tokenizer.ggml.padding_token_id": 0})
    with caplog.at_level(logging.WARNING):
        engine = Engine(path, dtype="float32")
    assert "which takes 0.0 GB" in caplog.text
    result = engine.generate(PROMPT, max_tokens=9, end_token_ids=[])
    assert result.token_ids == tiny.generate_greedy(model, PROMPT, 9)


def test_rope_scaling_that_transformers_ignores_is_rejected(tmp_path, without_phi3):
    with pytest.raises(InputError, match="rotary scaling"):
        Engine(write_gguf(tmp_path / "m.gguf", tiny.create_model("phi3-long")))


def test_gpu_loading_path_dequantizes_gguf_with_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loader, "should_use_cpu_backend", lambda device: False)
    model = tiny.create_model(**BLOCK_ALIGNED_SIZES)
    engine = Engine(write_gguf(tmp_path / "m.gguf", model, ["Q8_0"]), dtype="float32")
    assert "is unpacked to float32" in caplog.text
    assert engine.generate(PROMPT, max_tokens=9).token_ids == tiny.generate_greedy(model, PROMPT, 9)


def test_model_commands_accept_gguf_file(
    mixed_quantization_model, model_directories, run, tmp_path
):
    path, limit_flags = mixed_quantization_model[1], ["--limit", 2, "-n", 12]
    for command in (
        ["align", "-m", path, "-d", model_directories[1], "Hello there"],
        ["pick", "-m", path, path, model_directories[1], *limit_flags],
        ["bench", "-m", path, "-d", path, "--peer", "assisted", *limit_flags],
        ["check", "-m", path, "-d", path, "--samples", 50, *limit_flags],
        ["record", "-m", path, "-o", tmp_path / "r.json", *limit_flags],
        ["replay", tmp_path / "r.json", "-d", path],
    ):
        status, out, err = run(*command)
        assert status == 0, out + err
