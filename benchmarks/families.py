"""The newer model families compared with llama.cpp, mostly on files with random weights."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.llama_model import MAX_BATCH_TOKENS, LlamaModel
from benchmarks.random_models import (
    FULL_SIZE_CONFIGS,
    QWEN4_NAME,
    TINY_CONFIGS,
    create_random_gguf,
    dequantize_gguf,
)
from tokentiming.bench.timing import time_call
from tokentiming.engine.loader import Loader
from tokentiming.runtime.backend import SequenceInput

TEXT_LENGTH, CONTEXT_LENGTH = 200, 1024  # tokens
LONG_CONTEXT_LENGTH, LONG_CONTEXT_CHUNK = 32_000, 500
GRANITE = "ibm-granite/granite-4.0-350m"  # with trained weights
PROMPT_COUNT, REPETITIONS, PASS_TOKEN_COUNTS = 3, 5, (1, 4, 8)


def compute_logits_chunked(backend, cache, token_ids, output_count):
    """Prefill the uncached `token_ids` in chunks, as the decoding loop does, and return logits."""
    cache.rollback_to_prefix(token_ids[: len(token_ids) - output_count + 1])
    while len(token_ids) - len(cache) > backend.capabilities.prefill_chunk + output_count:
        backend.compute_logits(
            [
                SequenceInput.from_chain(
                    cache, token_ids[len(cache) :][: backend.capabilities.prefill_chunk], 0
                )
            ]
        )
    return backend.compute_logits(
        [SequenceInput.from_chain(cache, token_ids[len(cache) :], output_count)]
    )[0]


def compare_family_logits(setup):
    """Compare each newer family's logits with llama.cpp's, on GGUF files from its converter.

    The reference is llama.cpp on the dequantized weights. Errors are relative to the standard
    deviation of one position's logits. In MoE models a router near-tie changes all of a position's
    logits, so this reports medians.
    """
    token_ids = np.random.default_rng(0).integers(10, 49000, TEXT_LENGTH).tolist()

    def compute_our_logits(file):
        backend = Loader(device="cpu").load_target(file).backend
        cache = backend.create_cache()
        cache.rollback_to_prefix(token_ids)
        return backend.compute_logits([SequenceInput.from_chain(cache, token_ids, TEXT_LENGTH)])[0]

    def compute_llama_logits(file, **settings):
        with LlamaModel(setup, file, CONTEXT_LENGTH, **settings) as llama:
            return llama.compute_logits(token_ids, 0, TEXT_LENGTH).copy()

    files = {name: create_random_gguf(setup, name, "Q4_K_M") for name in TINY_CONFIGS}
    for name, quantized in (files | {GRANITE: Path(setup.find_gguf(GRANITE))}).items():
        float_file = dequantize_gguf(setup, quantized)
        reference = compute_llama_logits(float_file, float32_cache=True)
        errors = [
            np.median((logits - reference).std(1) / reference.std(1))
            for logits in (
                compute_our_logits(float_file),
                compute_our_logits(quantized),
                compute_llama_logits(quantized),
            )
        ]
        line = "{}: ours as floats {:.3%}; in Q4_K_M, ours {:.1%} and llama.cpp's {:.1%}"
        print(line.format(name, *errors), flush=True)


def compare_family_speed(setup):
    """Time forward passes and prefill against llama.cpp, at real checkpoints' shapes in Q4_K_M."""
    for name in FULL_SIZE_CONFIGS:
        _compare_speed(setup, name)


def compare_qwen4_speed(setup):
    """Time Qwen4 alone, and also after a long context, where its attention is sparse."""
    _compare_speed(setup, QWEN4_NAME)
    file, rng = create_random_gguf(setup, QWEN4_NAME, "Q4_K_M"), np.random.default_rng(0)
    backend, token_ids = Loader(device="cpu").load_target(file).backend, []
    cache, seconds = backend.create_cache(), []
    with LlamaModel(setup, file, LONG_CONTEXT_LENGTH + MAX_BATCH_TOKENS) as llama:
        chunk_count = LONG_CONTEXT_LENGTH // LONG_CONTEXT_CHUNK
        for token_count in [LONG_CONTEXT_CHUNK] * chunk_count + [1] * PROMPT_COUNT * REPETITIONS:
            tokens, start = rng.integers(10, 49000, token_count).tolist(), len(token_ids)
            token_ids += tokens
            our_seconds = time_call(compute_logits_chunked, backend, cache, token_ids, 1)
            llama_seconds = [
                time_call(llama.compute_logits, tokens, start, 1, flash) for flash in (False, True)
            ]
            seconds.append((our_seconds, *llama_seconds))
    _print_ratio(f"a prefill of {LONG_CONTEXT_LENGTH}", [np.sum(seconds[:chunk_count], 0)])
    _print_ratio(f"1 token after {LONG_CONTEXT_LENGTH}", seconds[chunk_count:])


def _compare_speed(setup, name):
    file = create_random_gguf(setup, name, "Q4_K_M")
    with (
        LlamaModel(setup, file, CONTEXT_LENGTH) as repacked,
        LlamaModel(setup, file, CONTEXT_LENGTH, repacks=False) as mapped,
    ):
        backend = Loader(device="cpu").load_target(file).backend
        seconds = _time_interleaved(backend, (repacked, mapped))
    for token_count in (*PASS_TOKEN_COUNTS, MAX_BATCH_TOKENS):
        _print_ratio(f"{name}, {token_count} tokens", seconds[token_count])


def _print_ratio(label, seconds):
    """Each row of `seconds` has our time, and then llama.cpp's in each of its settings."""
    our_seconds, *llama_seconds = np.transpose(seconds)
    best = min(llama_seconds, key=median)
    low, median_ratio, high = np.percentile(best / our_seconds, [10, 50, 90])
    print(
        f"{label}: {median(our_seconds) * 1e3:.0f} ms, llama.cpp's "
        f"{median(best) * 1e3:.0f} ms; {median_ratio:.2f}x ({low:.2f}-{high:.2f})",
        flush=True,
    )


def _time_interleaved(backend, llama_models):
    """Map token counts to pass times: ours, then each model's without and with flash attention."""
    rng, seconds = np.random.default_rng(0), defaultdict(list)
    for _ in range(PROMPT_COUNT):
        token_ids, cache = [], backend.create_cache()
        for token_count in (MAX_BATCH_TOKENS, *PASS_TOKEN_COUNTS * REPETITIONS):
            new_tokens = rng.integers(10, 49000, token_count).tolist()
            output_count = token_count if token_ids else 1
            llama_seconds = [
                time_call(llama.compute_logits, new_tokens, len(token_ids), output_count, flash)
                for llama in llama_models
                for flash in (False, True)
            ]
            token_ids += new_tokens
            seconds[token_count].append(
                (
                    time_call(compute_logits_chunked, backend, cache, token_ids, output_count),
                    *llama_seconds,
                )
            )
    return seconds
