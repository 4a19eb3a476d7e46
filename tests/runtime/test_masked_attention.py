"""GPU requirements on the torch attention code that can be checked on a CPU."""

import numpy as np
import pytest
import torch

from tests.support import tiny
from tokentiming.backends.pytorch import masked_attention
from tokentiming.backends.pytorch.trees import TreeAttentionModel
from tokentiming.runtime.backend import BackendCapabilities, SequenceInput


def create_backend(name):
    return TreeAttentionModel(
        tiny.create_model(name), BackendCapabilities("", tiny.VOCAB_SIZE, 256)
    )


def test_prefill_attention_scores_are_computed_in_blocks(monkeypatch):
    matmul, sizes, token_ids = masked_attention._multiply_in_float32, [], list(range(20, 120))

    def record_matmul_size(left, right):
        sizes.append((scores := matmul(left, right)).numel())
        return scores

    monkeypatch.setattr(masked_attention, "_multiply_in_float32", record_matmul_size)
    monkeypatch.setattr(masked_attention, "_MAX_SCORE_COUNT", 5000)
    backend = create_backend("gpt_oss")
    ((logits,),) = backend.compute_logits(
        [SequenceInput.from_chain(backend.create_cache(), token_ids, 1)]
    )
    assert 0 < max(sizes) <= 5000
    np.testing.assert_allclose(
        logits, tiny.compute_uncached_logits(tiny.create_model("gpt_oss"), token_ids), atol=1e-3
    )


@pytest.mark.parametrize(("capability", "narrow"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_is_upcast_before_ampere(monkeypatch, capability, narrow):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert masked_attention._supports_float32_output(torch.bfloat16, torch.device("cuda")) == narrow


def test_logits_to_keep_is_numpy_array_so_accelerate_does_not_move_it():
    backend, forward_kwargs = create_backend("llama"), {}
    backend._model.register_forward_pre_hook(
        lambda _, __, kwargs: forward_kwargs.update(kwargs), with_kwargs=True
    )
    backend.compute_logits([SequenceInput.from_chain(backend.create_cache(), [3, 4, 5], 2)])
    assert isinstance(forward_kwargs["logits_to_keep"], np.ndarray)
