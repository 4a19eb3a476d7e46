"""A soak test: mixed requests on every route, to detect incorrect responses and memory leaks."""

import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil

from benchmarks.serving import ROUTE, start_our_server, stream_events
from benchmarks.setup import GPT2, SMOLLM2_135M, build_messages
from tokentiming import Engine

REQUEST_COUNT, CLIENT_COUNT = 2000, 8
TOPICS = ["rain", "tea", "Rome", "7 x 8", "def main():", "東京", "a 🎉", "owls", "the moon", "jazz"]
CASES = [
    (build_messages(f"Tell me about {topic}"), {"max_tokens": 4 + 3 * seed} | overrides)
    for topic in TOPICS
    for seed, overrides in enumerate([{}, *({"temperature": 0.8, "seed": s} for s in range(3))])
]
# The small model has no tool template, but a grammar constrains any model to emit a tool call.
TEMPLATE = (
    "{% if tools %}Call in <tool_call>: {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA}


class ChatCompletions:
    route, key, token_count_route = ROUTE, "messages", "/tokenize"
    tool_call_fields = {"tools": [{"type": "function", "function": FUNCTION}]}  # noqa: RUF012
    tool_call_fields |= {"tool_choice": tool_call_fields["tools"][0]}

    def get_text(self, reply):
        return reply["choices"][0]["message"]["content"]

    def get_delta_text(self, event):
        return "".join(choice["delta"].get("content") or "" for choice in event["choices"])

    def get_tool_arguments(self, reply):
        return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


class Responses:
    route, key, token_count_route = "/v1/responses", "input", "/v1/responses/input_tokens"
    tool_call_fields = {"tools": [{"type": "function"} | FUNCTION]}  # noqa: RUF012
    tool_call_fields |= {"tool_choice": {"type": "function", "name": "f"}}

    def get_text(self, reply):
        return "".join(item["content"][0]["text"] for item in reply["output"])

    def get_delta_text(self, event):
        return event.get("delta", "")

    def get_tool_arguments(self, reply):
        return json.loads(reply["output"][0]["arguments"])


class Messages:
    route, key, token_count_route = "/v1/messages", "messages", "/v1/messages/count_tokens"
    tool_call_fields = {"tools": [{"name": "f", "input_schema": SCHEMA}]}  # noqa: RUF012
    tool_call_fields |= {"tool_choice": {"type": "tool", "name": "f"}}

    def get_text(self, reply):
        return "".join(block["text"] for block in reply["content"])

    def get_delta_text(self, event):
        return event.get("delta", {}).get("text", "")

    def get_tool_arguments(self, reply):
        return reply["content"][0]["input"]


APIS = ChatCompletions(), Responses(), Messages()
INVALID_REQUESTS = {  # (function from the messages field name to a body, expected status)
    "bad JSON": (lambda key: f'{{"{key}": [{{', 400),
    "bad field": (lambda key: json.dumps({key: CASES[0][0], "top_p": 7}), 400),
    "overlong": (lambda key: json.dumps({key: build_messages("word " * 9000)}), 400),
    "oversized": (lambda key: " " * (5 << 20), 413),
}
REQUEST_KINDS = [
    *INVALID_REQUESTS,
    *["whole", "streamed", "cancelled"] * 2,
    "call",
    "counted",
    "scored",
]


def send_request(client, results, request_index):
    """Send a random request. Return its kind, and whether the response was correct."""
    choose = random.Random(request_index).choice
    kind, api, case = choose(REQUEST_KINDS), choose(APIS), choose(range(len(CASES)))
    (messages, options), expected = CASES[case], results[case]
    body = {api.key: messages, **options, "cache_salt": choose([None, None, str(request_index)])}

    def post_json(route, body):
        return client.post(route, json=body).raise_for_status().json()

    if kind in INVALID_REQUESTS:
        content, status = INVALID_REQUESTS[kind]
        return kind, client.post(api.route, content=content(api.key)).status_code == status
    if kind == "whole":
        return kind, api.get_text(post_json(api.route, body)) == expected.text
    if kind == "call":
        reply = post_json(api.route, body | api.tool_call_fields | {"max_tokens": 200})
        return kind, api.get_tool_arguments(reply) in ({"a": 1}, {"a": 2})
    if kind == "counted":
        reply = post_json(api.token_count_route, body)
        return kind, reply.get("count", reply.get("input_tokens")) == expected.stats.prompt_tokens
    if kind == "scored":
        ids = post_json("/tokenize", {"messages": messages})["tokens"]
        scoring = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 0}
        (choice,) = post_json("/v1/completions", scoring)["choices"]
        expected_logprobs = [entry.logprob for entry in expected.prompt_logprobs]
        text_matches = post_json("/detokenize", {"tokens": ids})["prompt"] == choice["text"]
        return kind, text_matches and choice["logprobs"]["token_logprobs"][1:] == expected_logprobs
    text = ""
    with closing(stream_events(client, body, api.route)) as stream:
        for event in stream:
            text += api.get_delta_text(event)
            if kind == "cancelled" and (text or request_index % 2):
                return kind, expected.text.startswith(text)
    return kind, text == expected.text


def run_soak_test(setup):
    """Send 2,000 non-streaming, streaming, cancelled and invalid requests to a server."""
    (template := setup.output / "soak.jinja").write_text(TEMPLATE, encoding="utf-8")
    engine, outcome_counts = Engine(SMOLLM2_135M, chat_template=TEMPLATE), Counter()
    results = [
        engine.generate(prompt, method="none", prompt_logprobs=0, **overrides)
        for prompt, overrides in CASES
    ]
    with (
        start_our_server(SMOLLM2_135M, GPT2, "--chat-template", str(template)) as client,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        client.timeout = 60
        for done_count, outcome in enumerate(
            pool.map(partial(send_request, client, results), range(REQUEST_COUNT)), 1
        ):
            outcome_counts[outcome] += 1
            if done_count % (REQUEST_COUNT // 8) == 0:
                server = psutil.Process(client.pid)
                memory, child_count = server.memory_info(), len(server.children(recursive=True))
                megabytes = (memory.rss - memory.shared) / 1e6
                print(
                    f"{done_count} requests: {megabytes:.0f} MB, {child_count} processes",
                    flush=True,
                )
        metrics = client.get("/metrics").text
    print(*re.findall(r"^tokentiming:request_\w+_total.*", metrics, re.M), sep="\n")
    for (kind, is_correct), count in sorted(outcome_counts.items()):
        print(f"{kind}: {count} {'right' if is_correct else 'WRONG'}")
    if not all(is_correct for _, is_correct in outcome_counts):
        sys.exit(1)
