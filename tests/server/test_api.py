"""The official client against a real server, compared with the library."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.support import tiny
from tests.support.serving import get_route_url, serve_engine, wait_until
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine

CHAT = [{"role": "user", "content": "Hello"}]
SAMPLING_OPTIONS = {"temperature": 0.9, "seed": 5, "max_tokens": 20}


def create_engine():
    model, tokenizer = tiny.create_model(), train_tokenizer(tiny.VOCAB_SIZE)
    return Engine(
        model, tiny.copy_with_noise(model, 0.02), tokenizer=tokenizer, draft_tokenizer=tokenizer
    )


@pytest.fixture(scope="module")
def reference_engine():
    return create_engine()


@pytest.fixture(scope="module")
def served_engine():
    return create_engine()


@pytest.fixture(scope="module")
def client(served_engine):
    with serve_engine(served_engine, method="tree,nodes=5,depth=3") as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"max_tokens": 20}, {}),
        (SAMPLING_OPTIONS | {"top_p": 0.8}, {"top_k": 30, "min_p": 0.01, "method": "slem"}),
        (
            SAMPLING_OPTIONS | {"presence_penalty": 1.5, "frequency_penalty": -1.0},
            {"min_tokens": 3},
        ),
        (SAMPLING_OPTIONS | {"logit_bias": {70: 4}, "stop": "e"}, {"repetition_penalty": 1.2}),
        (SAMPLING_OPTIONS, {"chat_template_kwargs": {"thinking": True}}),
    ],
)
def test_chat_completion_matches_library_with_and_without_streaming(
    client, reference_engine, fields, extra
):
    expected = reference_engine.generate(CHAT, **fields, **extra)
    request = {"model": "m", "messages": CHAT, "extra_body": extra, **fields}
    response = client.chat.completions.create(**request)
    (choice,) = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        expected.stats.prompt_tokens,
        len(expected.token_ids),
    )
    assert response.speculation["drafted_tokens"] > 0

    *chunks, usage_chunk = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [
        chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason
    ] == [expected.finish_reason]
    assert (usage_chunk.choices, usage_chunk.usage.total_tokens) == (
        [],
        response.usage.total_tokens,
    )
    assert {(chunk.id, chunk.object) for chunk in chunks} == {
        (usage_chunk.id, "chat.completion.chunk")
    }
    assert "tokens_per_pass" in chunks[-1].speculation


def test_neutral_front_end_fields_do_not_change_output(client, reference_engine):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    response = client.chat.completions.create(
        model="m",
        messages=[{"role": "developer", "content": "Hm"}, {"role": "user", "content": parts}],
        max_completion_tokens=9,
        tools=[],
        tool_choice="auto",
        user="u",
        stop="",
        temperature=1,
        top_p=0,
        response_format={"type": "text"},
        extra_body={"audio": None, "top_k": -1, "modalities": ["text"]},
    )
    expected = reference_engine.generate([{"role": "system", "content": "Hm"}, *CHAT], max_tokens=9)
    assert response.choices[0].message.content == expected.text


def test_each_choice_has_distinct_seed(client, reference_engine):
    def generate_choice_texts(**fields):
        response = client.chat.completions.create(
            model="m", messages=CHAT, n=3, **SAMPLING_OPTIONS | fields
        )
        assert (
            response.usage.prompt_tokens
            == reference_engine.generate(CHAT, max_tokens=1).stats.prompt_tokens
        )
        return [choice.message.content for choice in response.choices]

    first = generate_choice_texts()
    assert first == generate_choice_texts()
    assert first[0] == reference_engine.generate(CHAT, **SAMPLING_OPTIONS).text
    assert len({*first, *generate_choice_texts(seed=6), *generate_choice_texts(seed=None)}) == 9


def test_completions_accept_text_token_and_batched_prompts(client, reference_engine):
    ids = train_tokenizer(tiny.VOCAB_SIZE).encode("The light")
    expected = [
        reference_engine.generate(prompt, max_tokens=16).text for prompt in ("The light", "def")
    ]
    for prompt, expected_texts in (
        ("The light", expected[:1]),
        (ids, expected[:1]),
        ([ids, ids], expected[:1] * 2),
        (["The light", "def"], expected),
    ):
        response = client.completions.create(model="m", prompt=prompt)
        assert [(choice.index, choice.text) for choice in response.choices] == list(
            enumerate(expected_texts)
        )
    stream = client.completions.create(model="m", prompt=ids, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == "The light" + expected[0]


def test_logprobs_match_library(client, reference_engine):
    expected = reference_engine.generate(CHAT, logprobs=3, **SAMPLING_OPTIONS)
    request = {
        "model": "m",
        "messages": CHAT,
        "logprobs": True,
        "top_logprobs": 3,
        **SAMPLING_OPTIONS,
    }
    logprobs = client.chat.completions.create(**request).choices[0].logprobs.content
    assert [entry.logprob for entry in logprobs] == [entry.logprob for entry in expected.logprobs]
    assert [top.logprob for top in logprobs[4].top_logprobs] == list(
        expected.logprobs[4].top.values()
    )
    assert (
        bytes(b for entry in logprobs for b in entry.bytes).decode(errors="replace")
        == expected.text
    )
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == logprobs

    legacy = client.completions.create(model="m", prompt="A", logprobs=1).choices[0].logprobs
    expected = reference_engine.generate("A", logprobs=1, max_tokens=16)
    assert legacy.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert len(legacy.tokens) == len(legacy.top_logprobs) == len(legacy.text_offset) == 16


def test_json_schema_constrains_content(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    json_schema = {"name": "x", "schema": schema | {"additionalProperties": False}}
    response = client.chat.completions.create(
        model="m",
        messages=CHAT,
        response_format={"type": "json_schema", "json_schema": json_schema},
    )
    assert json.loads(response.choices[0].message.content) in ({"ok": True}, {"ok": False})


def test_concurrent_requests_match_sequential_generation(client, reference_engine, served_engine):
    def build_options(index):
        return {"temperature": 0.8, "seed": index, "max_tokens": 60 + index}

    def stream_completion(index):
        prompt, text = "Shared start, which is read once. " * 2 + "x" * index, ""
        with client.completions.create(
            model="m", prompt=prompt, stream=True, **build_options(index)
        ) as stream:
            for chunk_index, chunk in enumerate(stream):
                text += chunk.choices[0].text
                if index % 4 == 0 and chunk_index == 3:
                    break
        return prompt, text

    with ThreadPoolExecutor(16) as pool:
        completions = list(pool.map(stream_completion, range(16)))
    for index, (prompt, text) in enumerate(completions):
        expected = reference_engine.generate(prompt, method="none", **build_options(index)).text
        assert text == (expected if index % 4 else expected[: len(text)]) != ""
    wait_until(lambda: not served_engine.scheduler.running)


def test_cache_salt_isolates_prefix_cache(client):
    def has_cache_hit(salt):
        response = client.completions.create(
            model="m", prompt="A secret that is long enough.", extra_body={"cache_salt": salt}
        )
        return response.usage.prompt_tokens_details.cached_tokens > 0

    assert [has_cache_hit(salt) for salt in ("a", "a", "b", None)] == [False, True, False, False]


def test_models_are_listed_and_metrics_match_response_statistics(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    assert client.completions.create(model="other", prompt="A").model == "m"

    def fetch_metrics():
        text = httpx.get(get_route_url(client, "/metrics")).text
        matches = re.findall(r'^tokentiming:(\w+){model_name="m"} (\S+)$', text, re.M)
        return {name: float(value) for name, value in matches}

    before = fetch_metrics()
    response = client.completions.create(model="m", prompt="Count")
    after = fetch_metrics()
    deltas = {name: after[name] - before[name] for name in before}
    assert deltas["spec_decode_num_draft_tokens_total"] == response.speculation["drafted_tokens"]
    assert (
        deltas["spec_decode_num_accepted_tokens_total"] == response.speculation["accepted_tokens"]
    )
    assert 0 < deltas["spec_decode_num_drafts_total"] <= response.speculation["target_passes"]
    assert deltas["generation_tokens_total"] == 16
    assert deltas["time_to_first_token_seconds_count"] == 1
    assert deltas["inter_token_latency_seconds_count"] == response.speculation["target_passes"]
    assert after["num_requests_waiting"] == 0


def test_request_fields_of_other_servers_are_accepted(client, reference_engine):
    neutral_fields = {
        "typical_p": 1,
        "mirostat": 0,
        "mirostat_tau": 5,
        "num_ctx": 2048,
        "top_n_sigma": -1,
    }
    neutral_fields |= {"prompt_cache_options": {"mode": "implicit"}, "reasoning_effort": "high"}
    neutral_fields |= {"options": {"num_ctx": 2048}, "repeat_penalty": 1, "repeat_last_n": 64}
    baseline = reference_engine.generate(CHAT, max_tokens=20)
    stop_fields = {"stop_token_ids": [baseline.token_ids[5]], "max_tokens": -1}
    ids = train_tokenizer(tiny.VOCAB_SIZE).apply_chat_template(CHAT, add_generation_prompt=True)[
        "input_ids"
    ]
    for response in (
        client.chat.completions.create(
            model="any", messages=CHAT, extra_body=neutral_fields | stop_fields
        ),
        client.completions.create(model="any", prompt=ids, extra_body=stop_fields),
    ):
        assert (
            response.usage.completion_tokens == baseline.token_ids.index(baseline.token_ids[5]) + 1
        )

    continued_messages = [*CHAT, {"role": "assistant", "content": "So"}]
    continue_fields = {"continue_final_message": True}
    expected = reference_engine.generate(
        continued_messages, chat_template_kwargs=continue_fields, regex="[a-z]{9}"
    )
    extra_body = continue_fields | {"add_generation_prompt": False, "regex": "[a-z]{9}"}
    response = client.chat.completions.create(
        model="any", messages=continued_messages, extra_body=extra_body
    )
    assert response.choices[0].message.content == expected.text


@pytest.mark.parametrize("most", [0, 1])
def test_echo_prompt_logprobs_match_transformers_despite_cached_prefix(client, most):
    ids = train_tokenizer(tiny.VOCAB_SIZE).encode("The light over the sea")
    expected = tiny.create_model()(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    request = {"model": "m", "prompt": ids, "echo": True, "logprobs": 1, "max_tokens": most, "n": 2}
    client.completions.create(model="m", prompt=ids)
    response = client.completions.create(**request)
    streamed = next(client.completions.create(**request, stream=True)).choices[0]
    assert response.usage.completion_tokens == 2 * most
    for choice in (*response.choices, streamed):
        logprobs = choice.logprobs
        assert (logprobs.token_logprobs[0], len(logprobs.tokens)) == (None, len(ids) + most)
        expected_logprobs = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected_logprobs, abs=1e-3)
        max_logprobs = [max(top.values()) for top in logprobs.top_logprobs[1:]]
        assert max_logprobs == pytest.approx(
            expected.amax(-1).tolist()[: len(max_logprobs)], abs=1e-3
        )
        assert choice.text[logprobs.text_offset[2] :].startswith(logprobs.tokens[2])


def test_tokenize_and_detokenize_match_tokenizer(client):
    def post_json(route, **body):
        return httpx.post(get_route_url(client, route), json=body).json()

    tokenizer, text = train_tokenizer(tiny.VOCAB_SIZE), "東京<end> a"
    ids = tokenizer.encode(text)
    assert (
        post_json("/tokenize", prompt=text)["tokens"]
        == post_json("/tokenize", content=text)["tokens"]
        == ids
    )
    assert post_json("/detokenize", tokens=ids)["prompt"] == text
    assert "unknown id" in post_json("/detokenize", tokens=[-1])["error"]["message"]
    usage = client.chat.completions.create(model="m", messages=CHAT, max_tokens=1).usage
    assert post_json("/tokenize", messages=CHAT)["count"] == usage.prompt_tokens
    assert httpx.get(get_route_url(client, "/tokenizer_info")).json()["eos_token"] == "<end>"
