"""A hybrid model's cache yields the same logits as a new cache after any operations."""

import numpy as np
import pytest

from tests.support import tiny
from tokentiming.backends.cpu.execution.program import Program
from tokentiming.backends.pytorch.selection import build_backend
from tokentiming.runtime.backend import SequenceInput
from tokentiming.runtime.cache import MAX_SNAPSHOTS
from tokentiming.runtime.recurrent_cache import MAX_IDLE_INPUTS

TOKEN_IDS = list(range(1, 101))


@pytest.fixture(scope="module")
def backend():
    return build_backend(tiny.create_model("qwen3_5"), None, None)


def compute_uncached_logits(backend, token_ids):
    return backend.compute_logits([SequenceInput.from_chain(backend.create_cache(), token_ids, 1)])[
        0
    ][0]


def prefill_and_check(backend, cache, token_ids):
    """Return the number of tokens of `token_ids` that were already cached."""
    cache.rollback_to_prefix(token_ids)
    cached_count = len(cache)
    (logits,) = backend.compute_logits(
        [SequenceInput.from_chain(cache, token_ids[cached_count:], 1)]
    )
    assert np.array_equal(logits[0], compute_uncached_logits(backend, token_ids))
    return cached_count


@pytest.mark.parametrize(("shared", "kept"), [(19, 0), (20, 20), (59, 20), (60, 60), (99, 60)])
def test_rollback_restores_last_snapshot_within_common_prefix(backend, shared, kept):
    cache = backend.create_cache()
    cache.request_snapshots([20, 60])
    prefill_and_check(backend, cache, TOKEN_IDS)
    assert cache.get_restorable_length(shared) == kept
    assert (
        prefill_and_check(
            backend, cache.fork_prefix([*TOKEN_IDS[:shared], 7, 7]), [*TOKEN_IDS[:shared], 7, 7]
        )
        == kept
    )
    assert prefill_and_check(backend, cache, [*TOKEN_IDS, 7]) == len(TOKEN_IDS)


def test_rollback_restores_any_length_within_unstable_suffix(backend):
    cache = backend.create_cache()
    cache.set_unstable_suffix(8)
    prefill_and_check(backend, cache, TOKEN_IDS)
    assert [cache.get_restorable_length(length) for length in (91, 92, 97)] == [0, 92, 97]
    assert prefill_and_check(backend, cache, [*TOKEN_IDS[:94], 7]) == 94


def test_cache_retains_requested_and_latest_snapshots(backend):
    cache = backend.create_cache()
    for end in range(20, 101, 10):
        cache.request_snapshots([15, end - 5])
        prefill_and_check(backend, cache, TOKEN_IDS[:end])
    assert {cache.get_restorable_length(length) for length in range(100)} == {0, 15, 75, 85, 95}
    assert len(cache._snapshots) == 1 + MAX_SNAPSHOTS


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(("end", "kept"), [(55, 20), (100, 50)])
def test_interrupted_pass_retains_restorable_prefill(backend, monkeypatch, has_run, end, kept):
    cache, run = backend.create_cache(), Program.run
    cache.request_snapshots([20, 70])
    prefill_and_check(backend, cache, TOKEN_IDS[:50])

    def run_and_interrupt(program, thread_count):
        if has_run:
            run(program, thread_count)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "run", run_and_interrupt)
        prefill_and_check(backend, cache, TOKEN_IDS[:end])
    cache.recover_after_interrupt(50)
    assert prefill_and_check(backend, cache, TOKEN_IDS) == kept


def test_idle_cache_retains_at_most_max_idle_inputs(backend):
    cache = backend.create_cache()
    prefill_and_check(backend, cache, TOKEN_IDS[:9])
    backend.compute_logits([SequenceInput.from_chain(cache, TOKEN_IDS[9:], len(TOKEN_IDS) - 9)])
    cache.free_speculative_buffers()
    assert prefill_and_check(backend, cache, TOKEN_IDS) == 9 + MAX_IDLE_INPUTS


@pytest.mark.parametrize("seed", range(4))
def test_logits_match_new_cache_after_random_trees_forks_and_rollbacks(backend, seed):
    rng, pool = np.random.default_rng(seed), [(backend.create_cache(), TOKEN_IDS[:9])]
    for _ in range(25):
        cache, token_ids = pool.pop(rng.integers(len(pool)))
        cache.request_snapshots(rng.integers(1, len(token_ids) + 3, 2).tolist())
        cache.set_unstable_suffix(int(rng.integers(4)))
        prefill_and_check(backend, cache, token_ids)
        paths = {len(token_ids) - 1: token_ids}  # by slot
        for _ in range(rng.integers(4)):
            parents, tokens = [], rng.integers(1, tiny.VOCAB_SIZE, rng.integers(1, 5)).tolist()
            for slot, token in enumerate(tokens, len(cache)):
                parents.append(int(rng.choice(list(paths))))
                paths[slot] = [*paths[parents[-1]], token]
            (logits,) = backend.compute_logits([SequenceInput(cache, tokens, parents, len(tokens))])
            assert np.array_equal(
                logits[-1], compute_uncached_logits(backend, paths[len(cache) - 1])
            )
        if rng.random() < 0.3:
            cache.free_speculative_buffers()
        for is_fork in (True, False):
            path = paths[rng.choice(list(paths))]
            path = [*path[: len(path) - rng.choice([0, 0, 2, 6])], 5, 6]
            pool.append((cache.fork_prefix(path) if is_fork else cache, path))
