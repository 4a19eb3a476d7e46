"""Prefill of long prompts, and decoding after them."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from benchmarks.answers import NGRAM_FLAGS
from benchmarks.serving import start_llama_server, start_our_server, stream_events
from benchmarks.setup import SMOLLM2, SMOLLM2_135M, build_messages
from tokentiming.bench.timing import time_call
from tokentiming.engine.loader import Loader

CHUNK_LENGTH, REPORTED_LENGTHS, CONTEXT_LENGTH = 512, (512, 4096), 7000
PROMPTS = (
    "Write a long essay on what the stories above have in common.",
    "Tell the last of the stories above again in detail, in your own words.",
    "Write a long letter to a friend about the first story above.",
)


def measure_prefill(setup):
    """Measure the prefill of 512 and 4,096 tokens, on SmolLM2-1.7B in Q4_K_M.

    The servers alternate after every 512 tokens of one text, and reuse their cached prefix.
    """
    with _start_servers(setup, ("on", "off")) as clients:
        _, ids = _build_chats(setup)
        seconds = Counter()
        for end in range(CHUNK_LENGTH, max(REPORTED_LENGTHS) + 1, CHUNK_LENGTH):
            seconds.update(
                {name: _time_prefill(client, ids[:end]) for name, client in clients.items()}
            )
            if end in REPORTED_LENGTHS:
                _print_speeds(
                    f"Prefill of {end} tokens",
                    {name: end / elapsed for name, elapsed in seconds.items()},
                )


def measure_long_context(setup):
    """Measure decoding after 7,000 tokens, on SmolLM2-1.7B in Q4_K_M with the 135M.

    On a CPU, llama.cpp decodes more slowly with `-fa on` beyond a few hundred tokens of context.
    """
    with _start_servers(setup, ("off",)) as clients:
        chats, ids = _build_chats(setup)
        for client in clients.values():
            for end in (*range(CHUNK_LENGTH, CONTEXT_LENGTH, CHUNK_LENGTH), CONTEXT_LENGTH):
                _time_prefill(client, ids[:end])
        _measure_decoding(clients, chats)


@contextmanager
def _start_servers(setup, flash_attention):
    file = setup.find_gguf(SMOLLM2)
    servers = {"ours": start_our_server(file, SMOLLM2_135M, "--single-owner")}
    for choice in flash_attention:
        servers[f"llama.cpp -fa {choice}"] = start_llama_server(
            setup, file, *NGRAM_FLAGS, "-fa", choice
        )
    with ExitStack() as stack:
        yield {name: stack.enter_context(server) for name, server in servers.items()}


def _build_chats(setup):
    """Return a chat per prompt, each after the same long text, and the first chat's token ids."""
    tokenizer = Loader().load_tokenizer(setup.find_gguf(SMOLLM2))
    text = tokenizer.decode(
        tokenizer.encode(setup.read_articles()[:50_000], verbose=False)[:CONTEXT_LENGTH]
    )
    chats = [build_messages(f"{text}\n\n{prompt}") for prompt in PROMPTS]
    rendered = tokenizer.apply_chat_template(chats[0], add_generation_prompt=True, tokenize=False)
    return chats, tokenizer.encode(rendered, add_special_tokens=False)


def _time_prefill(client, ids):
    return time_call(
        list, stream_events(client, {"prompt": ids, "max_tokens": 1}, "/v1/completions")
    )


def _measure_decoding(clients, chats):
    tokens, seconds = Counter(), Counter()
    for messages in chats:
        for name, client in clients.items():
            body = {"messages": messages, "max_tokens": 128, "temperature": 0}
            received = [(event, time.perf_counter()) for event in stream_events(client, body)]
            first_token_time = next(
                timestamp
                for event, timestamp in received
                if event["choices"][0]["delta"].get("content")
            )
            tokens[name] += received[-1][0]["usage"]["completion_tokens"] - 1
            seconds[name] += received[-1][1] - first_token_time
    _print_speeds(
        f"Decoding after {CONTEXT_LENGTH}", {name: tokens[name] / seconds[name] for name in tokens}
    )


def _print_speeds(title, speeds):
    summaries = (
        f"{name} {speed:.1f} ({speeds['ours'] / speed:.2f}x)" for name, speed in speeds.items()
    )
    print(f"{title}, tokens/s (and ours over it):", ", ".join(summaries), flush=True)
