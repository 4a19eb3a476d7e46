"""One completion through each interface. Each starts with no learned state."""

import secrets
import subprocess
import time
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks.serving import start_our_server, stream_text_deltas
from benchmarks.setup import SMOLLM2, SMOLLM2_135M, build_messages
from tokentiming import Engine

MAX_TOKENS, REPETITIONS = 128, 5
PROMPT = "Write a long letter to a friend about learning to keep bees."


def compare_interfaces(setup):
    """Compare the server, `generate` and `chat` with the library, on SmolLM2-1.7B in Q4_K_M."""
    file = setup.find_gguf(SMOLLM2)
    with start_our_server(file, SMOLLM2_135M) as client:
        configurations = {"library": partial(stream_from_library, Engine(file, SMOLLM2_135M))}
        configurations |= {"server": partial(stream_from_server, client)}
        configurations |= {
            name: partial(stream_from_command, name, file) for name in ("generate", "chat")
        }
        runs = defaultdict(list)
        for repetition in range(REPETITIONS):
            for name, stream_text in list(configurations.items())[:: -1 if repetition % 2 else 1]:
                runs[name].append(time_stream(stream_text))
    assert len({text for timings in runs.values() for text, _, _ in timings}) == 1, (
        "the texts differ"
    )
    for name, timings in runs.items():
        ratio = median(
            baseline[2] / run[2] for baseline, run in zip(runs["library"], timings, strict=True)
        )
        ttft_s = median(seconds for _, seconds, _ in timings)
        print(f"{name}: first text after {ttft_s:.2f} s, then {ratio:.2f}x the library's speed")


def stream_from_library(loaded_engine):
    engine = Engine.from_parts(loaded_engine.target, loaded_engine.draft)
    return (chunk.text for chunk in engine.stream(build_messages(PROMPT), max_tokens=MAX_TOKENS))


def stream_from_server(client):
    body = {
        "messages": build_messages(PROMPT),
        "max_tokens": MAX_TOKENS,
        "cache_salt": secrets.token_hex(),
    }
    return stream_text_deltas(client, body)


def stream_from_command(name, file):
    argv = ["tokentiming", name, "-m", file, "-d", SMOLLM2_135M, "-n", str(MAX_TOKENS)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(argv, text=True, **pipes) as process:
        print(PROMPT, end="", file=process.stdin)
        process.stdin.close()
        yield from iter(lambda: process.stdout.read(1), "")


def time_stream(stream_text):
    """Return the text, the time to the first delta, and the time from the first to the last."""
    start = time.perf_counter()
    received = [(delta, time.perf_counter()) for delta in stream_text() if delta]
    first_time, last_time = received[0][1], received[-1][1]
    return (
        "".join(delta for delta, _ in received).strip(),
        first_time - start,
        last_time - first_time,
    )
