"""The sampling fast paths for large vocabularies match the reference definitions."""

import numpy as np
import pytest

from tokentiming.arrays import get_top_values
from tokentiming.options import Options
from tokentiming.sampling import (
    NoiseStream,
    apply_sampling_options,
    generate_centered_noise,
    generate_gumbel_noise,
    generate_uniform_noise,
    get_token_probs,
    sample_from_logits,
    sample_from_scores,
    softmax,
)


def test_seeded_noise_matches_pinned_values():
    assert generate_uniform_noise(7, NoiseStream.TARGET, 3, [0, 128_000]).tolist() == [
        0.4883603360160148,
        0.5597464381596094,
    ]


def test_centered_noise_matches_the_target_noise():
    token_ids = [0, 1, 77, 248_319]
    for seed in range(20):
        expected = generate_gumbel_noise(seed, NoiseStream.TARGET, 3, token_ids) - np.euler_gamma
        assert generate_centered_noise(seed, 3, token_ids) == pytest.approx(expected, abs=1e-12)


def test_token_probs_match_softmax_for_top_and_tail_tokens():
    logits = np.random.default_rng(0).normal(0, 4, 5000).astype(np.float32)
    token_ids = logits.argsort()[[-1, -2, -50, 0]].tolist()
    expected = softmax(logits.astype(float) * 1.3)[token_ids]
    np.testing.assert_allclose(get_token_probs(logits, token_ids, 1.3), expected, rtol=0.01)


@pytest.mark.parametrize("behind", [3.0, 10.9, 11.1, 13.0])
def test_sampling_matches_full_gumbel_argmax_for_low_scoring_tokens(behind):
    scores, ids = np.append(0, np.full(50_000, -behind)), np.arange(50_001)
    sampled_tokens = [
        sample_from_scores(scores, 1, NoiseStream.TARGET, position) for position in range(60)
    ]
    assert sampled_tokens == [
        (scores + generate_gumbel_noise(1, NoiseStream.TARGET, position, ids)).argmax()
        for position in range(60)
    ]
    assert any(sampled_tokens)


@pytest.mark.parametrize("spread", [0, 0.01, 1, 5])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95, 0.9999])
def test_top_p_mask_matches_full_sort(spread, top_p):
    logits = np.random.default_rng(0).normal(0, spread, 20_000).astype(np.float32)
    descending_logits = np.sort(logits.astype(float))[::-1]
    threshold = descending_logits[np.searchsorted(softmax(descending_logits).cumsum(), top_p)]
    is_retained = np.isfinite(apply_sampling_options(logits, Options(temperature=1.0, top_p=top_p)))
    assert np.array_equal(is_retained, logits >= threshold)


@pytest.mark.parametrize("top_k", [1, 5, 40, 500])
def test_top_k_fast_path_matches_full_vocabulary_sampling(top_k):
    rng = np.random.default_rng(top_k)
    for position in range(200):
        logits = rng.normal(0, 2, 1000).round(1).astype(np.float32)  # with ties
        logits[rng.integers(3, 1000) :] = -np.inf
        truncation_options = {"top_p": rng.choice([0.5, 0.9, 1]), "min_p": rng.choice([0, 0.1])}
        options = Options(temperature=rng.uniform(0.1, 3), top_k=top_k, **truncation_options)
        expected = sample_from_scores(
            apply_sampling_options(logits, options), 7, NoiseStream.TARGET, position
        )
        assert sample_from_logits(logits, options, 7, position) == expected


VOCAB_SIZE = 40_001  # large enough for the kernel, and not a multiple of a vector width


def create_logits(rng, distribution):
    logits = rng.normal(0, 2.5, VOCAB_SIZE)
    match distribution:
        case "peaked":
            logits[rng.integers(VOCAB_SIZE, size=10)] = rng.normal(16, 2, 10)
        case "uniform":
            logits[:] = 3
        case "nearly uniform":
            logits *= 0.004
        case "ties":
            logits = logits.round()
        case "heavy tail":
            logits[:] = -rng.uniform(9, 13)
            logits[rng.integers(VOCAB_SIZE)] = 0
        case "masked":
            excluded_ids = rng.permutation(VOCAB_SIZE)[rng.choice([1, 3, 500]) :]
            logits[excluded_ids] = rng.choice([-np.inf, np.finfo(np.float32).min])
        case "large offset":
            logits += 1e6
        case "ties after subtraction":
            logits *= 1e-6
            logits[rng.integers(VOCAB_SIZE)] = 12
    return logits.astype(np.float32)


def sample_from_full_vocabulary(logits, options, seed, position):
    scores = apply_sampling_options(logits, options)
    return sample_from_scores(scores, seed, NoiseStream.TARGET, position)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "distribution",
    [
        *("normal", "peaked", "uniform", "nearly uniform", "ties", "heavy tail", "masked"),
        *("large offset", "ties after subtraction"),
    ],
)
def test_candidate_sampling_matches_full_vocabulary_sampling(distribution):
    rng = np.random.default_rng(0)
    for seed in range(150):
        logits = create_logits(rng, distribution)
        options = Options(
            temperature=float(rng.choice([1e-300, 1e-20, 0.01, 0.7, 0.7, 1, 1, 2, 50, 1e20])),
            top_k=int(rng.choice([0, 0, 0, 1, 40])),
            top_p=float(rng.choice([1, 1, 1e-9, 0.3, 0.8, 0.95, 0.999999])),
            min_p=float(rng.choice([0, 0, 0, 1e-5, 0.05, 1])),
        )
        expected = sample_from_full_vocabulary(logits, options, seed, 5)
        assert sample_from_logits(logits, options, seed, 5) == expected, (seed, options)


@pytest.mark.parametrize("offset", [-1e-4, -1e-10, 0, 1e-10, 1e-4])
def test_sampling_is_exact_at_the_top_p_boundary(offset):
    logits = np.full(VOCAB_SIZE, -20, np.float32)
    logits[[7, 8, 9]] = 1, 0.9, 0.8
    options = Options(temperature=1.0, top_p=float(softmax(logits.astype(float))[7]) + offset)
    for seed in range(20):
        expected = sample_from_full_vocabulary(logits, options, seed, 0)
        assert sample_from_logits(logits, options, seed, 0) == expected


@pytest.mark.parametrize("distribution", ["normal", "ties", "masked"])
@pytest.mark.parametrize("count", [1, 40, 5000])
def test_top_values_match_full_sort(distribution, count):
    logits = create_logits(np.random.default_rng(count), distribution)
    assert np.array_equal(get_top_values(logits, count), np.sort(logits)[::-1][:count])
