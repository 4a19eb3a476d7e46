"""Blocks, sliding windows and the 8-bit format change a cache's memory, and no bit of a result."""

import tracemalloc
from functools import cache

import numpy as np
import pytest

from tests.support import tiny
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.backends.pytorch.packed import build_model_spec
from tokentiming.checkpoints.tensors import BF16
from tokentiming.runtime.backend import SequenceInput
from tokentiming.runtime.cache import BLOCK_LENGTH

TOKEN_IDS = np.random.default_rng(0).integers(1, tiny.VOCAB_SIZE, 30_000).tolist()
WINDOW = 128


def create_model(name):
    window = {} if name in ("llama", "qwen3_5") else {"sliding_window": WINDOW}
    return tiny.create_model(name, max_position_embeddings=len(TOKEN_IDS), **window)


@cache
def load_backend(name, dtype=None, quantize_cache=False):
    spec = build_model_spec(create_model(name))
    return start_loading_backend(name, spec, dtype, False, quantize_cache)()


def prefill(backend, kv_cache, token_ids):
    """Prefill in chunks, as the decoding loop does, and return the last token's logits."""
    kv_cache.rollback_to_prefix(token_ids)
    while chunk := token_ids[len(kv_cache) :][: backend.capabilities.prefill_chunk]:
        (logits,) = backend.compute_logits([SequenceInput.from_chain(kv_cache, chunk, 1)])
    return logits[0]


def compute_uncached_logits(backend, token_ids):
    """One forward pass, before which no block can have been evicted."""
    sequence = SequenceInput.from_chain(backend.create_cache(), token_ids, 1)
    return backend.compute_logits([sequence])[0][0]


def measure_array_bytes():
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    return sum(trace.size for trace in traces if trace.traceback[0].filename.endswith("arena.py"))


@pytest.mark.parametrize(
    ("name", "length", "quantize_cache"),
    [
        ("mistral", 30_000, False),
        ("gemma3", 3000, True),
        ("llama", 3000, False),
        ("qwen3_5", 1500, False),
    ],
)
def test_cache_memory_is_within_stated_bound(name, length, quantize_cache):
    backend = load_backend(name, None, quantize_cache)
    prefill(backend, backend.create_cache(), TOKEN_IDS[:300])  # allocates the pass's buffers
    kv_cache = backend.create_cache()
    kv_cache.request_snapshots([300, 800, 1300])
    tracemalloc.start()
    prefill(backend, kv_cache, TOKEN_IDS[:length])
    byte_count = measure_array_bytes()
    tracemalloc.stop()
    assert 0.3 < byte_count / backend.capabilities.get_max_cache_bytes(length) < 1.01


def test_sliding_window_bound_is_independent_of_length():
    capabilities = load_backend("mistral").capabilities
    assert capabilities.get_max_cache_bytes(30_000) == capabilities.get_max_cache_bytes(3000)


def test_fork_copies_only_the_block_that_it_writes():
    backend = load_backend("llama")
    prefill(backend, source := backend.create_cache(), TOKEN_IDS[:2000])
    tracemalloc.start()
    prefill(backend, fork := source.fork_prefix(TOKEN_IDS[:2001]), TOKEN_IDS[:2001])
    block_count = measure_array_bytes() / backend.capabilities.bytes_per_token / BLOCK_LENGTH
    tracemalloc.stop()
    assert (len(fork), round(block_count)) == (2001, 1)


@pytest.mark.parametrize(
    ("shared", "expected"), [(300, 0), (700, 700), (750, 750), (1200, 768), (1990, 1990)]
)
def test_rollback_restores_the_window_of_a_snapshot(shared, expected):
    backend = load_backend("gemma3")
    kv_cache, token_ids = backend.create_cache(), [*TOKEN_IDS[:shared], 0, 0]
    kv_cache.request_snapshots([700])
    prefill(backend, kv_cache, TOKEN_IDS[:2000])
    fork = kv_cache.fork_prefix(token_ids)
    assert len(fork) == kv_cache.get_restorable_length(shared) == expected
    for branch, ids in ((fork, token_ids), (kv_cache, TOKEN_IDS[:2001])):
        assert np.array_equal(prefill(backend, branch, ids), compute_uncached_logits(backend, ids))


def test_branch_from_evicted_block_is_rejected():
    backend = load_backend("gemma3")
    prefill(backend, kv_cache := backend.create_cache(), TOKEN_IDS[:1000])
    with pytest.raises(IndexError, match="Parent slot 300 precedes"):
        backend.compute_logits([SequenceInput(kv_cache, [7], [300], 1)])


@pytest.mark.parametrize(
    ("name", "dtype", "quantize_cache"),
    [("gemma4-inputs", None, False), ("gemma3", BF16, False), ("gemma3", None, True)],
)
def test_logits_match_new_cache_after_trees_and_forks_across_blocks(name, dtype, quantize_cache):
    backend, rng = load_backend(name, dtype, quantize_cache), np.random.default_rng(0)
    pool = [(backend.create_cache(), TOKEN_IDS[:500])]
    for _ in range(25):
        kv_cache, token_ids = pool.pop(rng.integers(len(pool)))
        kv_cache.request_snapshots(rng.integers(1, len(token_ids), 2).tolist())
        # The tree starts just before a block boundary.
        padding_length = (-len(token_ids) - rng.integers(1, 9)) % BLOCK_LENGTH
        token_ids = token_ids + TOKEN_IDS[:padding_length]
        prefill(backend, kv_cache, token_ids)
        paths, parents = {len(token_ids) - 1: token_ids}, []
        tokens = rng.integers(1, tiny.VOCAB_SIZE, 12).tolist()
        for slot, token in enumerate(tokens, len(kv_cache)):
            parents.append(int(rng.choice(list(paths)[-3:])))
            paths[slot] = [*paths[parents[-1]], token]
        (logits,) = backend.compute_logits([SequenceInput(kv_cache, tokens, parents, len(tokens))])
        path = paths[len(kv_cache) - 1]
        assert np.array_equal(logits[-1], compute_uncached_logits(backend, path))
        for is_fork in (True, False):
            ids = [*path[: max(len(path) - rng.choice([0, 0, 0, 20, 400]), 9)], 5, 6]
            pool.append((kv_cache.fork_prefix(ids) if is_fork else kv_cache, ids))


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_int8_cache_approximates_float_cache(name):
    actual, expected = (
        prefill(backend, backend.create_cache(), TOKEN_IDS[:600])
        for backend in (load_backend(name, None, True), load_backend(name))
    )
    assert 0 < (actual - expected).std() < 0.03 * expected.std()
    reference = tiny.compute_uncached_logits(create_model(name), TOKEN_IDS[:600])
    np.testing.assert_allclose(expected, reference, atol=3e-3)
