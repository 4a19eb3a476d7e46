"""The time from process start to the first token."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.serving import ROUTE, start_llama_server
from benchmarks.setup import SMOLLM2, build_messages
from tokentiming.cli.flags import DEFAULT_DRAFT, DEFAULT_MODEL

PROMPT, REPETITIONS = "Why is the sky blue?", 3
TRANSFORMERS_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({DEFAULT_MODEL!r})
model = AutoModelForCausalLM.from_pretrained({DEFAULT_MODEL!r})
chat = [dict(role="user", content={PROMPT!r})]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""
GENERATE_COMMAND = ("tokentiming", "generate", "-n", "1", PROMPT)


def time_first_output(*command, **popen_kwargs):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=-1, stderr=subprocess.DEVNULL, **popen_kwargs) as process:
        assert process.stdout.read(1), f"{command[0]} printed nothing"
        return time.perf_counter() - start


def time_llama_cpp_startup(setup, file, *flags):
    start = time.perf_counter()
    with start_llama_server(setup, file, "-c", "4096", "--no-warmup", *flags) as client:
        client.post(
            ROUTE, json={"messages": build_messages(PROMPT), "max_tokens": 1}
        ).raise_for_status()
        return time.perf_counter() - start


def compare_interleaved(configurations):
    """Run each configuration twice in a row and time the second run, when caches are warm."""
    timings = [[(run(), run())[1] for run in configurations.values()] for _ in range(REPETITIONS)]
    for name, seconds in zip(configurations, zip(*timings, strict=True), strict=True):
        print(f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def measure_startup(setup):
    """Time start-up against llama.cpp and transformers; report cold start and peak memory."""
    file = setup.find_gguf(SMOLLM2)
    gguf_command = (*GENERATE_COMMAND, "-m", file, "-d", DEFAULT_DRAFT)
    compare_interleaved(
        {
            "The file, with a draft": partial(time_first_output, *gguf_command),
            "llama.cpp": partial(time_llama_cpp_startup, setup, file),
            "llama.cpp --no-repack": partial(time_llama_cpp_startup, setup, file, "--no-repack"),
        }
    )
    compare_interleaved(
        {
            "The default pair": partial(time_first_output, *GENERATE_COMMAND),
            "transformers": partial(time_first_output, sys.executable, "-c", TRANSFORMERS_SCRIPT),
        }
    )
    with tempfile.TemporaryDirectory() as empty_directory:
        cold_start_s = time_first_output(
            *gguf_command, env=os.environ | {"NUMBA_CACHE_DIR": empty_directory}
        )
    print(f"The file, with a draft and no compiled kernel: {cold_start_s:.1f} s")
    process = subprocess.Popen([*GENERATE_COMMAND, "-m", file], stdout=subprocess.DEVNULL)
    peak, size = os.wait4(process.pid, 0)[2].ru_maxrss * 1024, Path(file).stat().st_size
    print(f"At most {peak / 1e6:.0f} MB resident, for a file of {size / 1e6:.0f} MB")
