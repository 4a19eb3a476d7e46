"""Seeded noise, and the arithmetic that turns logits into a distribution."""

import enum
import hashlib
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Array, Floats, Ints, get_array_namespace, get_top_values, to_host
from tokentiming.options import Options

type Scores = NDArray[np.floating[Any]]

# SplitMix64's constants as signed integers, since torch has no unsigned arithmetic.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
_NOISE_BITS = 52  # of a hash, which float64 holds exactly
_MAX_NOISE_RANGE = 41  # a token this far below the top score is never sampled
# Gumbel noise is above -3.7, and below 7 unless the hash's top _OUTLIER_BITS bits are all set. Only
# such an outlier can be sampled from _TYPICAL_NOISE_RANGE or more below the top score.
_TYPICAL_NOISE_RANGE, _OUTLIER_BITS = 11, 10
_MIN_OUTLIER_HASH = (1 << _NOISE_BITS) - (1 << _NOISE_BITS - _OUTLIER_BITS)
_MIN_KERNEL_VOCAB_SIZE = 1 << 15  # a smaller vocabulary is not worth the compilation time
_MASS_TOLERANCE = 5e-5  # exceeds the rounding error of a sum of probabilities in float32
_MIN_RELATIVE_PROBABILITY = math.exp(-10)  # as a fraction of the top token's probability


class NoiseStream(enum.IntEnum):
    """Random numbers that must be mutually independent come from separate streams."""

    TARGET = 0
    DRAFT = 1
    RATIO_TEST = 2


def get_noise_increment(token_bytes: bytes) -> int:
    """Return how far a token with `token_bytes` advances the noise position.

    Positions count bytes, so that a draft model with another tokenizer can compute them too.
    """
    return len(token_bytes) or 1


def generate_uniform_noise(
    seed: int, stream: NoiseStream, position: int, token_ids: Array
) -> Array:
    """Return a number in (0, 1) for each token id, as a pure function of the arguments."""
    if not hasattr(token_ids, "device"):
        token_ids = np.array(token_ids, dtype=np.int64, ndmin=1)
    xp = get_array_namespace(token_ids)
    hashes = _hash_token_ids(_derive_hash_key(seed, stream, position), token_ids)
    return (xp.asarray(hashes, dtype=xp.float64) + 0.5) * 2.0**-_NOISE_BITS


def _derive_hash_key(seed: int, stream: NoiseStream, position: int) -> int:
    digest = hashlib.blake2b(b"%d %d %d" % (seed, stream, position), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _hash_token_ids(key: Any, token_ids: Array, to_word: Callable[[int], Any] = int) -> Array:
    """Return the top _NOISE_BITS bits of SplitMix64, for an array, a tensor or one integer.

    The masks make the shifts unsigned, and discard the excess bits of a Python integer. `to_word`
    converts the constants.
    """
    bits = token_ids * to_word(_GOLDEN_GAMMA) + key
    for shift, multiplier in _MIX_ROUNDS:
        bits ^= bits >> shift & to_word((1 << 64 - shift) - 1)
        bits *= to_word(multiplier)
    return bits >> 64 - _NOISE_BITS & to_word((1 << _NOISE_BITS) - 1)


def _mark_outliers(key: int, is_outlier: NDArray[np.bool_]) -> None:
    """A Numba kernel. Its arithmetic is unsigned, since signed overflow is undefined there."""
    for token in range(len(is_outlier)):
        token_hash = _hash_token_ids(np.uint64(key), np.uint64(token), np.uint64)
        is_outlier[token] = token_hash >= np.uint64(_MIN_OUTLIER_HASH)


@cache
def _compile_outlier_kernel() -> Any:
    """Compile on first use, so that greedy decoding and GPUs do not wait for it."""
    from numba import njit
    from numba.extending import register_jitable

    from tokentiming.kernel_cache import enable_disk_cache

    register_jitable(_hash_token_ids)
    return enable_disk_cache(njit(_mark_outliers, _nrt=False, no_cfunc_wrapper=True))


def generate_gumbel_noise(seed: int, stream: NoiseStream, position: int, token_ids: Array) -> Array:
    uniform_noise = generate_uniform_noise(seed, stream, position, token_ids)
    xp = get_array_namespace(uniform_noise)
    return -xp.log(-xp.log(uniform_noise))


def generate_centered_noise(seed: int, position: int, token_ids: Iterable[int]) -> list[float]:
    """Return the target's Gumbel noise less its mean. For a few ids, this is faster than NumPy."""
    key = _derive_hash_key(seed, NoiseStream.TARGET, position)
    uniform_noise = ((_hash_token_ids(key, token) + 0.5) * 2.0**-_NOISE_BITS for token in token_ids)
    return [-math.log(-math.log(value)) - np.euler_gamma for value in uniform_noise]


def sample_from_scores(scores: Array, seed: int, stream: NoiseStream, position: int) -> int:
    """Sample from softmax(scores) with the Gumbel-max trick."""
    max_score = scores.max()
    (ids,) = get_array_namespace(scores).where(scores > max_score - _MAX_NOISE_RANGE)
    if isinstance(scores, np.ndarray):  # on a CPU, skip most of the noise's logarithms
        hashes = _hash_token_ids(_derive_hash_key(seed, stream, position), ids)
        ids = ids[(hashes >= _MIN_OUTLIER_HASH) | (scores > max_score - _TYPICAL_NOISE_RANGE)[ids]]
    return int(ids[(scores[ids] + generate_gumbel_noise(seed, stream, position, ids)).argmax()])


def sample_from_logits(logits: Array, options: Options, seed: int, position: int) -> int:
    """Sample the target's token: `apply_sampling_options`, then `sample_from_scores`.

    On a CPU, only the tokens that can be sampled are processed, with the same result.
    """
    if isinstance(logits, np.ndarray):
        if 0 < options.top_k < len(logits):
            return _sample_top_k(logits, options, seed, position)
        if (
            logits.dtype == np.float32
            and len(logits) >= _MIN_KERNEL_VOCAB_SIZE
            and 1e-30 < options.temperature < 1e30  # within float32's range
            and (token := _sample_from_candidates(logits, options, seed, position)) is not None
        ):
            return token
    scores = apply_sampling_options(logits, options)
    return sample_from_scores(scores, seed, NoiseStream.TARGET, position)


def _sample_top_k(logits: Scores, options: Options, seed: int, position: int) -> int:
    top_logits, limits = get_top_values(logits, options.top_k), np.finfo(logits.dtype)
    max_logit, kth_logit = float(top_logits[0]), float(top_logits[-1])
    # A slightly lower logit may tie with the k-th once `max_logit` is subtracted.
    min_logit = kth_logit - 2 * float(limits.eps) * (max_logit - kth_logit)
    (ids,) = np.where(logits >= max(min_logit, float(limits.min)))
    scores = apply_sampling_options(logits[ids], options)
    noise = generate_gumbel_noise(seed, NoiseStream.TARGET, position, ids)
    return int(ids[(scores + noise).argmax()])


def _sample_from_candidates(
    logits: Floats, options: Options, seed: int, position: int
) -> int | None:
    """Return the token with the highest noisy score that top-p and min-p retain.

    Returns None if a token is too close to the `top_p` boundary to decide in float32.
    """
    temperature, top_p, max_logit = options.temperature, options.top_p, logits.max()
    is_candidate = np.empty(len(logits), np.bool_)
    _compile_outlier_kernel()(_derive_hash_key(seed, NoiseStream.TARGET, position), is_candidate)
    # An outlier has more noise than any other token, which therefore needs a higher logit to win.
    min_logit = max(
        np.nextafter(logits[is_candidate].max(initial=-np.inf), np.inf),
        max_logit - _TYPICAL_NOISE_RANGE * temperature,
    )
    is_candidate |= logits >= min_logit
    (ids,) = np.where(is_candidate)
    scores = (logits[ids] - max_logit).astype(np.float64) / temperature
    noisy_scores = scores + generate_gumbel_noise(seed, NoiseStream.TARGET, position, ids)
    if options.min_p > 0:
        noisy_scores[scores < math.log(options.min_p)] = -math.inf
    while top_p < 1 and scores[index := noisy_scores.argmax()] < 0:
        logit = logits[ids[index]]
        # If all higher logits are candidates, omitting the other tokens only overstates the mass.
        mass = _compute_mass_above(logits[ids], logit, temperature) if logit >= min_logit else 1
        if mass > top_p - _MASS_TOLERANCE:
            mass = _compute_mass_above(logits, logit, temperature)
        if abs(mass - top_p) < _MASS_TOLERANCE:
            return None
        if mass < top_p:
            break
        noisy_scores[scores <= scores[index]] = -math.inf
    return int(ids[noisy_scores.argmax()])


def _compute_mass_above(logits: Floats, logit: np.float32, temperature: float) -> float:
    """Return the total probability of the tokens that score higher than `logit`."""
    weights = logits - (max_logit := logits.max())
    is_above = weights > logit - max_logit
    # The clip avoids overflow, and subnormal weights, which are slow.
    weights.clip(-_MAX_NOISE_RANGE * temperature, 0, out=weights)
    weights *= 1 / temperature
    np.exp(weights, out=weights)
    return float(weights[is_above].sum() / weights.sum())


def softmax(scores: Array) -> Array:
    weights = get_array_namespace(scores).exp(scores - scores.max())
    return weights / weights.sum()


def apply_sampling_options(logits: Array, options: Options) -> Array:
    """Apply temperature, top-k, top-p and min-p in that order, in float64.

    Excluded tokens get -inf. At temperature 0, that is every token except the argmax.
    """
    xp = get_array_namespace(logits)
    if options.temperature == 0:
        scores = xp.full_like(logits, -math.inf, dtype=xp.float64)
        scores[logits.argmax()] = 0
        return scores
    with np.errstate(over="ignore"):  # a tiny temperature overflows all but the maximum to -inf
        scores = xp.asarray(logits - logits.max(), dtype=xp.float64)
        scores /= options.temperature
    if 0 < options.top_k < len(scores):
        scores[scores < get_top_values(scores, options.top_k)[-1]] = -math.inf
    if options.top_p < 1:
        scores[scores < _find_top_p_threshold(scores, options.top_p)] = -math.inf
    if options.min_p > 0:
        scores[scores < math.log(options.min_p)] = -math.inf
    return scores


def _find_top_p_threshold(scores: Array, top_p: float) -> Array:
    """Return the lowest score in the `top_p` nucleus. The maximum of `scores` must be 0."""
    xp, candidate_scores = get_array_namespace(scores), scores[scores > -_MAX_NOISE_RANGE]
    weights = xp.exp(candidate_scores)
    total = weights.sum()
    # Tokens below this weight have too little total mass to be in the nucleus.
    min_weight = (1 - top_p) * total / (2 * len(candidate_scores))
    candidate_scores = candidate_scores[weights >= min_weight]
    sorted_scores = get_top_values(candidate_scores, len(candidate_scores))
    last_index = int(xp.searchsorted(xp.exp(sorted_scores).cumsum(0) / total, top_p))
    return sorted_scores[min(last_index, len(sorted_scores) - 1)]


def get_top_k_probs(
    logits: Array, count: int, inverse_temperature: float = 1
) -> list[dict[int, float]]:
    """Return each row's top `count` ids with their probabilities, in descending order.

    Tokens below _MIN_RELATIVE_PROBABILITY times the top probability are omitted.
    """
    if isinstance(logits, np.ndarray):
        return [_get_row_top_k_probs(row, count, inverse_temperature) for row in logits]
    top = (logits * inverse_temperature).softmax(1).topk(min(count, logits.shape[1]))
    rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [
        {
            token: prob
            for token, prob in zip(ids, probs, strict=True)
            if prob > probs[0] * _MIN_RELATIVE_PROBABILITY
        }
        for ids, probs in rows
    ]


def get_token_probs(logits: Array, token_ids: list[int], inverse_temperature: float) -> Scores:
    """Return the probabilities of `token_ids` in one row, normalized as in `get_top_k_probs`."""
    if not isinstance(logits, np.ndarray):
        return to_host(softmax(logits * inverse_temperature)[token_ids]).astype(np.float64)
    max_logit, _, weights = _filter_tail(logits, inverse_temperature)
    scores = (logits[token_ids] - max_logit) * np.float64(inverse_temperature)
    probs: Scores = np.exp(scores) / weights.sum()
    return probs


def _get_row_top_k_probs(
    logits: Scores, count: int, inverse_temperature: float
) -> dict[int, float]:
    _, ids, weights = _filter_tail(logits, inverse_temperature)
    order = weights.argpartition(-count)[-count:] if len(ids) > count else slice(None)
    total = float(weights.sum())
    top = zip(weights[order].tolist(), ids[order].tolist(), strict=True)
    return {token: weight / total for weight, token in sorted(top, reverse=True)}


def _filter_tail(logits: Scores, inverse_temperature: float) -> tuple[float, Ints, Scores]:
    """Return the top logit, and the ids above _MIN_RELATIVE_PROBABILITY with that ratio.

    On a CPU, this is faster than a softmax over the whole vocabulary.
    """
    max_logit = float(logits[logits.argmax()])
    min_logit = max_logit + math.log(_MIN_RELATIVE_PROBABILITY) / inverse_temperature
    (ids,) = (logits > min_logit).nonzero()
    return max_logit, ids, np.exp((logits[ids] - max_logit) * inverse_temperature)
