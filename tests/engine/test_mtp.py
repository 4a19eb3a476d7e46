"""A checkpoint's multi-token prediction (MTP) head drafts alongside the other proposers."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.drafting.draft_model import runner
from tokentiming.runtime.backend import SequenceInput

PROMPT = list(range(40, 70))
MTP_ONLY_METHOD = "tree,nodes=4,depth=4,lookup=off,recycle=off"
TENSOR_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
TENSOR_NAMES |= {"post_norm": "norm", "mtp_block": "layers.0"}


def create_model_and_head(name="qwen3_5"):
    model = tiny.create_model(name, num_mtp_layers=1, mtp_layer_types=["full_attention"])
    head = MtpModel(model, 1)
    # transformers leaves the expert weights uninitialized.
    for weight in head.layers.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model, head.eval()


def save_checkpoint(model, head, directory, omitted_tensor=None):
    model.save_pretrained(directory), train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(directory)
    weights = {
        name: weight.clone() for name, weight in load_file(directory / "model.safetensors").items()
    }
    for name, weight in head.layers[0].state_dict().items():
        module_name, _, suffix = name.partition(".")
        weights[f"mtp.{TENSOR_NAMES[module_name]}.{suffix}"] = weight
    weights.pop(omitted_tensor, None)
    save_file(weights, directory / "model.safetensors")
    return directory


@torch.inference_mode()
def compute_reference_logits(model, head, token_ids, draft_tokens=()):
    """Return the head's logits after `draft_tokens`, each run on the head's previous state."""
    states = model.model(torch.tensor([token_ids[:-1]]), use_cache=False).last_hidden_state
    for count in range(len(draft_tokens) + 1):
        ids = torch.tensor([[*token_ids[1:], *draft_tokens[:count]]])
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        output = head.forward_layer(0, states, positions, None, input_ids=ids)[:, -1:]
        states = torch.cat([states, output], 1)
    return model.lm_head(output)[0, 0].numpy()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_mtp_logits_of_each_node_match_transformers(name, tmp_path, monkeypatch):
    model, head = create_model_and_head(name)
    engine, depths = Engine(save_checkpoint(model, head, tmp_path)), set()
    compute_logits = runner.DraftRunner._compute_logits

    def compute_and_check_logits(self, draft_states, sequences):
        logits = compute_logits(self, draft_states, sequences)
        token_ids = draft_states[0].context.token_ids
        cache = sequences[0].cache
        for slot, row in enumerate(logits[0], len(cache) - sequences[0].output_count):
            draft_tokens = []
            while slot >= len(token_ids) - 1:
                draft_tokens.insert(0, cache.tokens[slot])
                slot = cache._get_parent_and_position(slot)[0]
            np.testing.assert_allclose(
                row,
                compute_reference_logits(model, head, token_ids, draft_tokens),
                atol=2e-3,
                equal_nan=False,
            )
            depths.add(len(draft_tokens))
        return logits

    monkeypatch.setattr(runner.DraftRunner, "_compute_logits", compute_and_check_logits)
    result = engine.generate(PROMPT, max_tokens=12, method=MTP_ONLY_METHOD, temperature=1.0, seed=0)
    assert result.stats.note is None
    assert depths >= {0, 1, 2}


@pytest.fixture(scope="module")
def accurate_head_directory(tmp_path_factory):
    """A model that depends mostly on the last token, with a head that depends only on it."""
    model, head = create_model_and_head()
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *head.layers.named_parameters()]:
            weight *= (
                1e-3
                if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
                else 1
            )
        head_layer = head.layers[0]
        head_layer.enorm.weight.zero_(), head_layer.post_norm.weight.copy_(model.model.norm.weight)
        head_layer.eh_proj.weight.copy_(torch.eye(48, 96))
        model.lm_head.weight *= 5
    return save_checkpoint(model, head, tmp_path_factory.mktemp("knowing"))


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_mtp_tokens_are_accepted_and_do_not_change_output(
    accurate_head_directory, model_directories, temperature
):
    options = {"max_tokens": 60, "temperature": temperature, "seed": 1, "logprobs": 1}
    baseline = Engine(accurate_head_directory).generate(PROMPT, method="none", **options)
    for draft in (None, model_directories[1]):
        engine = Engine(accurate_head_directory, draft)
        *chunks, last = engine.stream(PROMPT, method=MTP_ONLY_METHOD, **options)
        assert (last.result.token_ids, last.result.logprobs) == (
            baseline.token_ids,
            baseline.logprobs,
        )
        assert sum(chunk.source == "mtp" for chunk in chunks) > (20 if draft else 30)
        first, _ = engine.generate_batch([PROMPT, [3]], **options)
        assert (first.token_ids, first.stats.guesser_failed) == (baseline.token_ids, False)


def test_mtp_drafts_after_a_preemption(accurate_head_directory, monkeypatch):
    engine = Engine(accurate_head_directory)
    first, second = (
        engine.stream(prompt, max_tokens=60, method=MTP_ONLY_METHOD)
        for prompt in (PROMPT, PROMPT[::-1])
    )
    next(first), next(second)
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler, "_budget", replace(engine.scheduler._budget, max_bytes=1))
        while not engine.scheduler.waiting:
            next(first)
    assert [chunk.source for chunk in second][-20:].count("mtp") > 10
    assert not list(first)[-1].result.stats.guesser_failed


def test_mtp_drafts_beyond_its_window(accurate_head_directory, monkeypatch):
    monkeypatch.setattr(runner, "MAX_DRAFT_CONTEXT", 40)
    stats = (
        Engine(accurate_head_directory)
        .generate(PROMPT, max_tokens=100, method=MTP_ONLY_METHOD)
        .stats
    )
    assert stats.accepted_tokens > 60


def test_mtp_can_be_disabled_and_is_not_loaded_for_draft_model(accurate_head_directory):
    engine = Engine(accurate_head_directory)
    assert (
        engine.generate(
            PROMPT, max_tokens=9, method=MTP_ONLY_METHOD + ",mtp=off"
        ).stats.draft_passes
        == 0
    )
    assert (
        Engine(accurate_head_directory, accurate_head_directory)
        .draft.get_backend(int8=True)
        .capabilities.mtp_head
        is None
    )


def test_incomplete_mtp_head_is_ignored_with_warning(tmp_path, caplog):
    model, head = create_model_and_head()
    with caplog.at_level(logging.WARNING):
        engine = Engine(save_checkpoint(model, head, tmp_path, omitted_tensor="mtp.norm.weight"))
    assert "MTP head is not used" in caplog.text
    assert engine.generate(PROMPT, max_tokens=9).token_ids == tiny.generate_greedy(model, PROMPT, 9)


def test_mtp_head_loads_from_extra_gguf_block(tmp_path):
    model, head = create_model_and_head()
    head_layer, block = head.layers[0], tiny.create_model("qwen3_5")
    block.model.layers[2] = head_layer.mtp_block
    block_tensors = read_gguf(write_gguf(tmp_path / "block.gguf", block)).tensors
    tensors = {
        n.replace(".2.", ".3."): t.to_float32() for n, t in block_tensors.items() if "blk.2." in n
    }
    tensors["blk.3.nextn.eh_proj.weight"] = head_layer.eh_proj.weight.detach().numpy()
    for name, norm in {
        "enorm": head_layer.enorm,
        "hnorm": head_layer.hnorm,
        "shared_head_norm": head_layer.post_norm,
    }.items():
        tensors[f"blk.3.nextn.{name}.weight"] = norm.weight.detach().numpy() + 1
    changes = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    target = Engine(write_gguf(tmp_path / "m.gguf", model, changes=changes, tensors=tensors)).target
    cache, mtp_head = target.backend.create_cache(), target.backend.capabilities.mtp_head
    target.backend.compute_logits([SequenceInput.from_chain(cache, PROMPT[:-1], 0)])
    sequence = SequenceInput.from_chain(mtp_head.create_cache(), PROMPT[1:], 1)
    (logits,) = mtp_head.compute_logits(
        [replace(sequence, hidden_states=cache.get_hidden_states())]
    )
    np.testing.assert_allclose(logits[0], compute_reference_logits(model, head, PROMPT), atol=2e-3)
