"""The server under load."""

import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.serving import start_llama_server, start_our_server, stream_events
from benchmarks.setup import SMOLLM2, SMOLLM2_135M, build_messages
from tokentiming.bench.questions import BUILT_IN_PROMPTS, interleave_tasks, read_benchmark_prompts

CLIENT_COUNT, MAX_TOKENS, REPETITIONS = 8, 128, 2
UNIFIED = ("-fa", "off", "--spec-type", "ngram-mod", "--kv-unified")


def measure_concurrent_clients(setup):
    """Measure tokens/s for 8 clients with short prompts, against llama.cpp with 8 slots.

    Each repetition has its own `cache_salt`, so it cannot reuse an earlier one's cache.
    """
    file, slot_flags = setup.find_gguf(SMOLLM2), ("-np", str(CLIENT_COUNT), "-c", "2048")
    chats = [
        prompt.messages
        for prompt in interleave_tasks(read_benchmark_prompts(BUILT_IN_PROMPTS))
        if len(str(prompt.messages)) < 300
    ]
    with (
        start_our_server(file, SMOLLM2_135M) as our_client,
        start_llama_server(setup, file, *slot_flags, "-fa", "on") as flash_client,
        start_llama_server(setup, file, *slot_flags, *UNIFIED) as unified_client,
    ):
        configurations = {
            "tree": partial(_request_completion, our_client, {}),
            "none": partial(_request_completion, our_client, {"method": "none"}),
            "llama.cpp -fa on": partial(_request_completion, flash_client, {"cache_prompt": False}),
            "llama.cpp ngram-mod --kv-unified": partial(
                _request_completion, unified_client, {"cache_prompt": False}
            ),
        }
        configurations["tree"]("warm", build_messages("List the planets, with a word on each."))
        tokens, seconds = Counter(), Counter()
        for repetition in range(REPETITIONS):
            selected_chats = [
                chats[(repetition * CLIENT_COUNT + index) % len(chats)]
                for index in range(CLIENT_COUNT)
            ]
            for name, request_completion in list(configurations.items())[
                :: -1 if repetition % 2 else 1
            ]:
                start = time.perf_counter()
                with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                    tokens[name] += sum(
                        pool.map(partial(request_completion, secrets.token_hex()), selected_chats)
                    )
                seconds[name] += time.perf_counter() - start
    speeds = {name: tokens[name] / seconds[name] for name in configurations}
    summaries = (
        f"{name} {speed:.1f} ({speeds['tree'] / speed:.2f}x)" for name, speed in speeds.items()
    )
    print("Tokens/s (and tree's over it):", ", ".join(summaries))


def _request_completion(client, fields, salt, messages):
    body = {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0, "cache_salt": salt}
    *_, last_event = stream_events(client, body | fields)
    return last_event["usage"]["completion_tokens"]
