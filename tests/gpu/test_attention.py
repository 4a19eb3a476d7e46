"""The attention kernels at real models' head shapes, against attention in float64."""

import numpy as np
import pytest
import torch

from tests.gpu.conftest import DEVICE
from tokentiming.backends.pytorch.gpu.kv_pool import KvPool, KvPoolCache
from tokentiming.backends.pytorch.gpu.rows import BatchTables
from tokentiming.backends.pytorch.tree_attention import AttentionLayer
from tokentiming.runtime.backend import SequenceInput

pytest.importorskip("triton")
from tokentiming.backends.pytorch.gpu.attention import KvPoolAttention

pytestmark = pytest.mark.slow

ON_GPU = DEVICE.type == "cuda"
# name: (query head count, KV head count, head dimension, layer settings)
HEAD_CONFIGS = {
    "qwen3": (16, 2, 128, {}),
    "qwen2": (14, 2, 64, {}),
    "phi3": (2, 2, 96, {"window": 70}),
    "gemma2": (2, 1, 256, {"soft_cap": 2.0}),
    "gpt_oss": (8, 1, 64, {"window": 16, "sinks": torch.linspace(-3, 6, 8)}),
}
TOLERANCES = {torch.float32: 1e-5} | ({torch.float16: 2e-3, torch.bfloat16: 1e-2} if ON_GPU else {})


def compute_reference_attention(layer, query, keys, values):
    """Return one token's output, given the keys and values of its ancestors and itself."""
    keys, values = (
        torch.stack(stored[-(layer.window or 0) :]).repeat_interleave(
            len(query) // len(stored[0]), 1
        )
        for stored in (keys, values)
    )
    scores = torch.einsum("hd,khd->hk", query, keys) * layer.scale
    scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap if layer.soft_cap else scores
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None].cpu()], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_each_token_attends_only_to_its_ancestors(name, dtype):
    head_count, kv_head_count, head_dim, settings = HEAD_CONFIGS[name]
    settings = {k: v.to(DEVICE) if k == "sinks" else v for k, v in settings.items()}
    layer, rng = AttentionLayer(0, head_dim**-0.5, **settings), np.random.default_rng(0)
    pool = KvPool(DEVICE)
    slots = {
        KvPoolCache(pool): [] for _ in range(2)
    }  # each slot's keys and values, ancestors first
    for counts in ((2500 if ON_GPU else 140, 3), (5, 2), (20, 9)):  # prompts, then trees
        sequences = [
            SequenceInput(cache, [0] * count, _generate_parents(len(cache), count, rng), 0)
            for cache, count in zip(slots, counts, strict=True)
        ]
        tables = BatchTables.from_sequences(sequences, pool)
        pool.upload_key_table(tables.key_table)
        inputs = [
            torch.randn(len(tables.row_table), n, head_dim).to(dtype)
            for n in (head_count, *[kv_head_count] * 2)
        ]
        output = KvPoolAttention(tables, pool).compute_attention(
            layer, *(tensor.to(DEVICE) for tensor in inputs)
        )
        rows = zip(*(tensor.cpu().double() for tensor in (*inputs, output)), strict=True)
        for sequence in sequences:
            for parent, (query, key, value, result) in zip(sequence.parents, rows, strict=False):
                keys, values = slots[sequence.cache][parent] if parent >= 0 else ([], [])
                slots[sequence.cache].append(path := ([*keys, key], [*values, value]))
                if len(sequence.tokens) < 200 or parent % 97 == 0:
                    expected = compute_reference_attention(layer, query, *path)
                    assert (result - expected).norm() < TOLERANCES[dtype] * expected.norm()
        assert not output[sum(counts) :].any()


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")  # from the interpreter
@pytest.mark.parametrize("broken", ["key", "value"])
def test_overflow_affects_only_tokens_that_attend_to_it(broken):
    pool = KvPool(DEVICE)
    tables = BatchTables.from_sequences(
        [SequenceInput.from_chain(KvPoolCache(pool), [0] * 3, 0) for _ in range(2)], pool
    )
    pool.upload_key_table(tables.key_table)
    inputs = {name: torch.randn(8, 1, 16, device=DEVICE) for name in ("query", "key", "value")}
    inputs[broken][1] = torch.inf
    output = KvPoolAttention(tables, pool).compute_attention(AttentionLayer(0, 0.25), **inputs)
    assert output.isfinite().all(2)[:6, 0].tolist() == [True, False, False, True, True, True]


def _generate_parents(first_slot, count, rng):
    if not first_slot:
        return range(-1, count - 1)
    return [
        int(rng.integers(max(slot - 4, 0), slot)) for slot in range(first_slot, first_slot + count)
    ]
