"""The KV cache's memory against llama.cpp's, and the accuracy of its 8-bit format."""

import re
import subprocess
import tracemalloc

import numpy as np
from scipy.special import log_softmax

from benchmarks.random_models import create_random_gguf
from benchmarks.setup import SMOLLM2
from tokentiming import Engine
from tokentiming.backends.cpu.execution import arena
from tokentiming.engine.loader import Loader
from tokentiming.runtime.backend import SequenceInput

LONG_CONTEXT, KL_TOKEN_COUNT = 32_000, 512


def measure_kv_memory(setup):
    """Compare the KV memory of Gemma 4 E2B's cache shape at 32,000 tokens with llama.cpp's."""
    file = create_random_gguf(setup, "gemma-4-E2B-cache", "Q8_0")
    command = [setup.find_program("batched-bench"), "-m", file, "-c", LONG_CONTEXT, "-v"]
    command += ["-npp", 1, "-ntg", 1, "-npl", 1]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    # A full-attention cache and a sliding-window cache, after those of any trial allocation.
    llama_sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)[-2:]
    print(f"llama.cpp: {' + '.join(llama_sizes)} MiB", flush=True)

    engine = Engine(file, device="cpu")
    prompt = np.random.default_rng(0).integers(10, 49000, LONG_CONTEXT - 1).tolist()
    engine.generate(prompt[:300], max_tokens=1, cache_sharing="none")  # allocates the activations
    tracemalloc.start()
    engine.generate(prompt, max_tokens=1, method="none")
    blocks = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, arena.__file__)])
    tracemalloc.stop()
    print(f"ours, with snapshots: {sum(trace.size for trace in blocks.traces) / 2**20:.1f} MiB")


def measure_int8_divergence(setup):
    """Measure the KL divergence of the 8-bit KV cache from the default one."""
    file, logprobs = setup.find_gguf(SMOLLM2), []
    for kv_cache_dtype in ("auto", "int8"):
        target = Loader(device="cpu", kv_cache_dtype=kv_cache_dtype).load_target(file)
        token_ids = target.tokenizer.encode(setup.read_articles()[:6000])[:KL_TOKEN_COUNT]
        sequence = SequenceInput.from_chain(
            target.backend.create_cache(), token_ids, len(token_ids)
        )
        logprobs.append(log_softmax(target.backend.compute_logits([sequence])[0].astype(float), 1))
        print(f"{kv_cache_dtype}: {target.backend.capabilities.bytes_per_token} bytes a token")
    expected, actual = logprobs
    divergences = (np.exp(expected) * (expected - actual)).sum(1)
    agreement = np.mean(expected.argmax(1) == actual.argmax(1))
    print(
        f"KL divergence: mean {divergences.mean():.5f}, max {divergences.max():.4f}; "
        f"same top token {agreement:.1%}"
    )
