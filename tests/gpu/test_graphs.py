import copy
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.gpu.conftest import DEVICE, needs_gpu
from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, Options
from tokentiming.arrays import to_host
from tokentiming.backends.pytorch.gpu.kv_pool import round_up_capacity
from tokentiming.backends.pytorch.gpu.rows import ROW_BUCKETS
from tokentiming.backends.pytorch.modules import copy_model_structure
from tokentiming.backends.pytorch.selection import build_backend
from tokentiming.backends.pytorch.trees import TreeAttentionModel
from tokentiming.engine.loader import Loader
from tokentiming.runtime.backend import BackendCapabilities, SequenceInput
from tokentiming.sampling import (
    NoiseStream,
    apply_sampling_options,
    generate_uniform_noise,
    get_top_k_probs,
    sample_from_scores,
)

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(tiny.VOCAB_SIZE)
DENSE_ARCHITECTURES = [
    "llama",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "gpt2",
    "opt-350m",
    "phi3",
    "olmo2",
]
DENSE_ARCHITECTURES += [
    "gemma2",
    "gemma3",
    "gpt_neox",
    "granite",
    "ministral3",
    "olmo3",
    "glm4",
    "gemma4",
]
DENSE_ARCHITECTURES += ["gemma4-inputs", "smollm3", "ministral", "granite4"]


def create_eager_recorder(device):
    """Skip graph capture to test only bucketing and padding, which is faster."""
    return lambda run: run


def assert_logits_match(model, backend, **step_options):
    for token_ids, logits in tiny.iter_random_tree_logits(backend, **step_options):
        np.testing.assert_allclose(
            logits, tiny.compute_uncached_logits(model, token_ids), atol=1e-3
        )


@pytest.mark.parametrize("name", DENSE_ARCHITECTURES)
def test_replayed_logits_match_uncached_forward(create_graph_backend, name):
    model = tiny.create_model(name)
    backend = create_graph_backend(model)
    assert_logits_match(model, backend, step_count=7)
    assert backend.capabilities.description.endswith("as graphs")


def test_triton_kernels_of_fused_layer_match_reference(create_graph_backend, monkeypatch):
    monkeypatch.setattr("tokentiming.backends.pytorch.gpu.graphs.ROW_BUCKETS", ())  # no warm-up
    model = tiny.create_model("qwen3")
    assert_logits_match(
        model, create_graph_backend(model, use_torch_kernels=False), step_count=1, prompt_length=1
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gemma4-experts"])
def test_moe_logits_match_reference_with_or_without_capture(create_graph_backend, name):
    model = tiny.create_model(name)
    assert_logits_match(model, create_graph_backend(model))


def test_graph_capture_uses_grouped_mm_for_experts(create_graph_backend):
    model, implementations = tiny.create_model("qwen3_moe"), set()
    model.config._experts_implementation = "batched_mm"

    def capture_graph(run):
        implementations.add(run.func.__self__._model.config._experts_implementation)
        return run

    create_graph_backend(model, lambda device: capture_graph)
    assert implementations == {"grouped_mm"}


def test_graphs_remain_correct_after_kv_pool_grows(create_graph_backend):
    model = tiny.create_model("mistral", max_position_embeddings=2048)
    backend, other_caches = create_graph_backend(model), []
    # Other requests' tokens occupy the low pool indices.
    for other_token_count in (1000, 3060):
        while sum(map(len, other_caches)) < other_token_count:
            other_caches.append(backend.create_cache())
            count = min(500, other_token_count - sum(map(len, other_caches)))
            backend.compute_logits([SequenceInput.from_chain(other_caches[-1], [7] * count, 0)])
        assert_logits_match(
            model, backend, step_count=4, prompt_length=1020 if other_token_count > 2000 else 5
        )
    assert backend._kv_pool.capacity > 4096
    assert backend.capabilities.description.endswith("as graphs")


def test_kv_pool_is_unchanged_after_failed_growth(create_graph_backend, monkeypatch):
    model = tiny.create_model("mistral", max_position_embeddings=8192)
    backend, pad, remaining_allocations = create_graph_backend(model), torch.nn.functional.pad, [1]

    # The first layer's allocation succeeds and the second fails.
    def pad_until_full(tensor, widths):
        if widths[-1] > 0 and not (remaining_allocations and remaining_allocations.pop()):
            raise torch.OutOfMemoryError
        return pad(tensor, widths)

    cache, token_ids = backend.create_cache(), [3, 4, 5]
    backend.compute_logits([SequenceInput.from_chain(cache, token_ids, 0)])
    monkeypatch.setattr(torch.nn.functional, "pad", pad_until_full)
    with pytest.raises(torch.OutOfMemoryError):
        backend.compute_logits([SequenceInput.from_chain(backend.create_cache(), [7] * 4200, 1)])
    assert {stored.shape[2] for stored in backend._kv_pool._layers.values()} == {4096}
    for new_tokens in ([6], [8] * 200):  # a graph writes, and then an eager pass reads
        (logits,) = backend.compute_logits([SequenceInput.from_chain(cache, new_tokens, 1)])
        token_ids += new_tokens
        np.testing.assert_allclose(
            to_host(logits)[0], tiny.compute_uncached_logits(model, token_ids), atol=1e-3
        )


def test_kv_pool_grows_rarely_and_by_at_most_half():
    assert {round_up_capacity(n) for n in range(1, 16_000)} == {4096, 6144, 8192, 12288, 16384}
    assert all(n <= round_up_capacity(n) < 1.5 * n for n in range(4096, 200_000, 37))


def test_graphs_remain_correct_after_key_table_grows(create_graph_backend):
    model = tiny.create_model()
    backend = create_graph_backend(model)
    backend._kv_pool.key_table = backend._kv_pool.key_table[:20].clone()
    backend._kv_pool.reallocation_count = -1
    assert_logits_match(model, backend)
    assert len(backend._kv_pool.key_table) > 20


def test_caller_weights_are_not_reallocated(create_graph_backend):
    model = tiny.create_model("qwen2").to(DEVICE)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    backend = build_backend(model, None, None) if model.device.type == "cuda" else None
    backend = backend or create_graph_backend(model, stacked=False)
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert_logits_match(tiny.create_model("qwen2"), backend, step_count=2)


@pytest.mark.parametrize("rows", [33, 65, 193])
@pytest.mark.parametrize("path", ["graphs", "eager"])
def test_last_row_past_multiple_of_32_is_masked_correctly(create_graph_backend, path, rows):
    """torch's CUDA attention has masked this case incorrectly with grouped-query attention."""
    model, token_ids = tiny.create_model(head_dim=16), list(range(20, 60 + rows))
    clone = copy_model_structure(model, torch.float32, DEVICE)
    capabilities = BackendCapabilities("", tiny.VOCAB_SIZE, 256)
    backend = (
        create_graph_backend(model) if path == "graphs" else TreeAttentionModel(clone, capabilities)
    )
    cache = backend.create_cache()
    backend.compute_logits([SequenceInput.from_chain(cache, token_ids[:40], 0)])
    # The last token attends to none of the other new tokens.
    parents = [*range(39, 38 + rows), 39]
    (logits,) = backend.compute_logits([SequenceInput(cache, token_ids[40:], parents, 2)])
    expected = [
        tiny.compute_uncached_logits(model, ids)
        for ids in (token_ids[:-1], [*token_ids[:40], token_ids[-1]])
    ]
    np.testing.assert_allclose(to_host(logits), expected, atol=1e-3)


def test_capture_is_not_retried_after_out_of_memory(create_graph_backend):
    attempts = []

    def capture_graph(run):
        attempts.append(run)
        raise torch.OutOfMemoryError

    model = tiny.create_model()
    backend = create_graph_backend(model, lambda device: capture_graph)
    assert_logits_match(model, backend)
    assert len(attempts) == len(ROW_BUCKETS)


def test_pool_indices_are_shared_by_forks_and_freed_with_last_cache(create_graph_backend):
    backend = create_graph_backend(tiny.create_model(), create_eager_recorder)
    source = backend.create_cache()
    backend.compute_logits([SequenceInput.from_chain(source, range(1, 41), 0)])
    fork = source.fork_prefix([*range(1, 31), 99, 99])
    assert fork.pool_indices.tolist() == source.pool_indices[:30].tolist()
    del source
    gc.collect()
    assert backend._kv_pool.allocate_indices(1).tolist() == [31]


@pytest.mark.parametrize("fault", ["refuses", "freezes its inputs"])
def test_failed_capture_falls_back_with_warning(create_graph_backend, fault, caplog):
    def capture_graph(run):
        if fault == "refuses":
            raise RuntimeError("operation not permitted when stream is capturing")
        frozen = run()
        return lambda: frozen

    model = tiny.create_model()
    backend = create_graph_backend(model, lambda device: capture_graph)
    assert backend.capabilities.description == "trees"
    assert caplog.text.count("runs without graphs") == 1
    assert_logits_match(model, backend)


@pytest.mark.parametrize("name", ["qwen3", "gpt_neox"])
@pytest.mark.parametrize("length", [2, 200])
def test_overflow_in_one_request_does_not_affect_another(create_graph_backend, name, length):
    model, token_ids = tiny.create_model(name), list(range(20, 20 + length))
    with torch.no_grad():
        model.get_input_embeddings().weight[9] = torch.inf
    backend = create_graph_backend(model, create_eager_recorder)
    sequences = [
        SequenceInput.from_chain(backend.create_cache(), ids, 1) for ids in ([3, 9, 4], token_ids)
    ]
    overflowed_logits, finite_logits = backend.compute_logits(sequences)
    assert not np.isfinite(to_host(overflowed_logits)).any()
    np.testing.assert_allclose(
        to_host(finite_logits)[0], tiny.compute_uncached_logits(model, token_ids), atol=1e-3
    )


@needs_gpu  # Triton's interpreter has no bfloat16
def test_large_attention_scores_retain_precision_in_bfloat16(create_graph_backend):
    model = tiny.create_model("qwen2")
    # Bias the lowest-frequency rotary dimension, so that all scores increase equally.
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[5::12] = 128
            layer.self_attn.q_proj.bias[5::12] = 4
    bfloat16_model = model.bfloat16()
    float32_model = copy.deepcopy(bfloat16_model).float()
    bfloat16_model.config._attn_implementation, backend_errors, reference_errors = "sdpa", [], []
    for token_ids, logits in tiny.iter_random_tree_logits(
        create_graph_backend(bfloat16_model, create_eager_recorder, torch.bfloat16)
    ):
        expected = tiny.compute_uncached_logits(float32_model, token_ids)
        backend_errors.append(np.std(logits - expected))
        reference_errors.append(
            np.std(tiny.compute_uncached_logits(bfloat16_model, token_ids) - expected)
        )
    assert np.mean(backend_errors) < 1.2 * np.mean(reference_errors)


def test_overflow_during_capture_does_not_disable_graphs(create_graph_backend):
    model = tiny.create_model("qwen3")
    with torch.no_grad():
        model.get_input_embeddings().weight[9] = torch.inf
    backend = create_graph_backend(model, create_eager_recorder)
    backend._graphs.clear()
    backend.compute_logits([SequenceInput.from_chain(backend.create_cache(), [3, 9], 1)])
    assert backend.capabilities.description.endswith("as graphs")


OPTIONS = [
    {},
    {"temperature": 0.9, "seed": 1},
    {"temperature": 1.0, "seed": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.7, "seed": 3, "repetition_penalty": 1.3, "logprobs": 2},
]


@pytest.mark.parametrize("on_device", ["target", "draft", "both"])
def test_batched_output_equals_non_speculative_cpu_output(create_graph_backend, on_device):
    model, gpt2_model = tiny.create_model(), tiny.create_model("gpt2", vocab_size=400)
    target = cpu_target = Loader(device="cpu").load_target(model, TOKENIZER)
    if on_device != "draft":
        target = replace(target, backend=create_graph_backend(model, create_eager_recorder))
    prompts, accepted = [[5], list(range(40, 190)), [*range(40, 100), 7]], 0
    for draft_model, tokenizer in (
        (tiny.copy_with_noise(model, 0.02), TOKENIZER),
        (gpt2_model, train_tokenizer(400)),
    ):
        draft = Loader(device="cpu").load_draft(draft_model, tokenizer)
        if on_device != "target":
            backend = create_graph_backend(draft_model, create_eager_recorder)
            draft.get_backend = lambda int8, backend=backend: backend
        engine = Engine.from_parts(target, draft)
        for options, method in zip(OPTIONS, ["paper", *["tree,nodes=6,depth=3"] * 3], strict=True):
            results = engine.generate_batch(prompts, max_tokens=16, method=method, **options)
            expected = Engine.from_parts(cpu_target).generate_batch(
                prompts, max_tokens=16, method="none", **options
            )
            assert [r.token_ids for r in results] == [r.token_ids for r in expected]
            assert {r.stats.note for r in results} == {None}
            accepted += sum(r.stats.accepted_tokens for r in results)
    assert accepted > 40


def test_noise_samples_and_top_tokens_match_between_device_and_host(create_graph_backend):
    logits = torch.randn(3, 5000, device=DEVICE) * 3
    host, ids = to_host(logits), torch.arange(5000, device=DEVICE)
    assert np.array_equal(
        to_host(generate_uniform_noise(5, NoiseStream.TARGET, 9, ids)),
        generate_uniform_noise(5, 0, 9, range(5000)),
    )
    for options in (Options(temperature=1), Options(temperature=0.6, top_k=40, top_p=0.8)):
        for seed in range(20):
            sampled_tokens = [
                sample_from_scores(apply_sampling_options(rows[0], options), seed, 0, 0)
                for rows in (logits, host)
            ]
            assert sampled_tokens[0] == sampled_tokens[1]
    for device_top, host_top in zip(
        get_top_k_probs(logits, 6, 1.3), get_top_k_probs(host, 6, 1.3), strict=True
    ):
        assert list(device_top) == list(host_top)
        assert device_top == pytest.approx(host_top, rel=0.02)


@needs_gpu
@pytest.mark.parametrize("draft_device", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_engine_selects_graph_backend_by_default(model_directories, dtype, draft_device):
    engine = Engine(*model_directories, dtype=dtype, draft_device=draft_device)
    assert engine.target.backend.capabilities.description.endswith("as graphs")
    result = engine.generate([5, 6, 7], max_tokens=30, method="tree,nodes=6,depth=3")
    assert (result.stats.completion_tokens, result.stats.note) == (30, None)
    if dtype == "float32":
        assert result.token_ids == tiny.generate_greedy(tiny.create_model(), [5, 6, 7], 30)
