import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertLMHeadModel

from tests.support import tiny
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.backends.pytorch import packed
from tokentiming.backends.pytorch.selection import build_backend
from tokentiming.backends.pytorch.tree_attention import FAMILIES
from tokentiming.checkpoints.families import layer_reader
from tokentiming.checkpoints.spec import Attention, Block, DeltaNet, Experts, LayerInput, Rotary
from tokentiming.checkpoints.tensors import BF16, F32
from tokentiming.runtime.backend import SequenceInput
from tokentiming.runtime.cache import Cache
from tokentiming.runtime.recurrent_cache import RecurrentCache

CPU_ARCHITECTURES = [
    name for name, (_, _, backend_name) in tiny.ARCHITECTURES.items() if backend_name == "fused"
]


def measure_max_error(model, backend):
    nodes = tiny.iter_random_tree_logits(backend, step_count=9)
    return max(
        np.abs(logits - tiny.compute_uncached_logits(model, token_ids)).max()
        for token_ids, logits in nodes
    )


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_node_logits_match_uncached_forward(name):
    model = tiny.create_model(name)
    backend = build_backend(model, None, None)
    assert backend.capabilities.description.startswith(tiny.ARCHITECTURES[name][2])
    assert measure_max_error(model, backend) < 1e-3


@pytest.mark.parametrize("name", CPU_ARCHITECTURES)
def test_torch_backend_logits_match_uncached_forward(name, monkeypatch):
    monkeypatch.setattr(packed, "FORMATS", {})
    model = tiny.create_model(name)
    backend = build_backend(model, None, None)
    assert backend.capabilities.description.endswith(" float32, torch on cpu")
    assert backend.capabilities.description.startswith("trees") == (
        model.config.model_type in FAMILIES
    )
    assert measure_max_error(model, backend) < 1e-3


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("fault", ["positions", "parents"])
def test_logit_comparison_detects_injected_layout_fault(name, fault, monkeypatch):
    model, extend = tiny.create_model(name), Cache.extend
    backend = build_backend(model, None, None)

    def extend_as_chain(cache, tokens, parents):
        layout = extend(cache, tokens, parents)
        chain = {
            "positions": np.arange(layout.shared_length, layout.slot_count),
            "parents": list(range(-1, len(layout.parents) - 1)),
        }
        return replace(layout, **{fault: chain[fault]})

    monkeypatch.setattr(Cache, "extend", extend_as_chain)
    assert measure_max_error(model, backend) > 0.1


@pytest.mark.parametrize(
    ("name", "kind", "fault"),
    [
        ("gemma3", Attention, {"sliding_window": 9}),
        ("phi3", Attention, {"sliding_window": 7}),
        ("phi3-long", Rotary, {"long_frequencies": None}),
        ("phi4-mini", Rotary, {"is_interleaved": True}),
        ("granite", Block, {"residual_scale": 0.5}),
        ("granite4", Attention, {"scale": 0.25}),
        ("qwen3_moe", Experts, {"is_renormalized": True}),
        ("gpt_oss", Attention, {"sinks": None}),
        ("gpt_oss", Experts, {"activation": "silu"}),
        ("qwen3_5", DeltaNet, {"has_tiled_heads": True}),
        ("qwen3_5", Attention, {"is_gated": False}),
        ("qwen3_5_moe", Experts, {"shared_expert": None}),
        ("gemma4", Block, {"output_scale": 1.0, "residual_scale": 1.3}),
        ("gemma4-inputs", LayerInput, {"first_column": 0}),
        ("gemma4-experts", Experts, {"top_k": 1}),
    ],
)
def test_logit_comparison_detects_injected_family_specific_fault(name, kind, fault):
    model = tiny.create_model(name)
    spec = packed.build_model_spec(model)
    for layer in spec.find_components(kind):
        assert fault.keys() <= vars(layer).keys()
        vars(layer).update(fault)
    assert (
        measure_max_error(model, start_loading_backend(name, spec, None, quantize=False)()) > 0.03
    )


def test_logit_comparison_detects_delta_net_treating_tree_as_chain(monkeypatch):
    model, plan_steps = tiny.create_model("qwen3_5"), RecurrentCache._assign_states
    backend = build_backend(model, None, None)

    def plan_steps_as_chain(*arguments):
        steps = list(plan_steps(*arguments))
        sources = [steps[0][1], *(target for _, _, target in steps)]
        return [
            (slot, source, target)
            for (slot, _, target), source in zip(steps, sources, strict=False)
        ]

    monkeypatch.setattr(RecurrentCache, "_assign_states", plan_steps_as_chain)
    assert measure_max_error(model, backend) > 0.1


@pytest.mark.parametrize("name", CPU_ARCHITECTURES)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_cpu_logits_are_independent_of_tree_batch_and_chunking(name, dtype):
    spec = packed.build_model_spec(tiny.create_model(name))
    tiny.assert_rows_are_independent(start_loading_backend(name, spec, dtype, quantize=False)())


def test_cache_growth_preserves_contents():
    for name in ("llama", "olmo2"):
        model = tiny.create_model(name)
        nodes = tiny.iter_random_tree_logits(
            build_backend(model, None, None), step_count=8, prompt_length=115
        )
        for token_ids, logits in nodes:
            np.testing.assert_allclose(
                logits, tiny.compute_uncached_logits(model, token_ids), atol=1e-3
            )
        assert len(token_ids) > 128


def test_backend_that_fails_probe_is_skipped(monkeypatch):
    monkeypatch.setitem(layer_reader._ACTIVATIONS, "gelu_new", "relu")
    assert build_backend(tiny.create_model("gpt2"), None, None).capabilities.description.startswith(
        "trees"
    )


def test_caller_forward_hook_still_runs():
    model = tiny.create_model()
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *call: call[2] * 1.001)
    backend = build_backend(model, None, None)
    assert backend.capabilities.description.startswith("trees")
    assert measure_max_error(model, backend) < 1e-3


def test_non_causal_model_is_rejected():
    config = BertConfig(vocab_size=99, hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(ValueError, match="cannot run as a causal"):
        build_backend(tiny.randomize_weights(BertLMHeadModel(config)), None, None)


@pytest.mark.parametrize("name", ["llama", "phi3-long", "falcon"])
def test_caller_model_is_not_modified(name):
    model = tiny.create_model(name).train()
    original = copy.deepcopy(model)
    build_backend(model, BF16, None)
    assert model.training
    assert repr(model) == repr(original)
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3-long", "falcon", "lfm2", "qwen3_5"])
@pytest.mark.parametrize("shared", [9, 30, 32])
def test_forked_cache_and_source_are_independent(name, shared):
    model, token_ids = tiny.create_model(name), list(range(1, 33))
    backend = build_backend(model, None, None)
    source = backend.create_cache()
    source.rollback_to_prefix(token_ids)
    backend.compute_logits([SequenceInput.from_chain(source, token_ids[:30], 0)])
    # The sequence continues along one branch of a tree.
    if backend.capabilities.max_children is None:
        backend.compute_logits([SequenceInput(source, [77, 31, 32], [29, 29, 31], 0)])
    fork_ids = [*token_ids[:shared], *range(50, 70)]
    fork = source.fork_prefix(fork_ids)
    # A recurrent cache can restore only recent lengths.
    is_recurrent = name in ("lfm2", "qwen3_5")
    assert len(fork) >= (0 if is_recurrent and shared == 9 else min(shared, 30))
    for cache, ids in ((fork, fork_ids), (source, [*token_ids, 5]), (fork, [*fork_ids, 6])):
        cache.rollback_to_prefix(ids)
        (logits,) = backend.compute_logits([SequenceInput.from_chain(cache, ids[len(cache) :], 1)])
        np.testing.assert_allclose(logits[0], tiny.compute_uncached_logits(model, ids), atol=1e-3)
