"""Invalid requests, limits, API keys, backend failures and shutdown."""

import json
import os
import re
import signal
import socket
import threading
import time

import httpx
import openai
import pytest
from pydantic import ValidationError

from tests.support import scripted, tiny
from tests.support.scripted import ScriptedBackend, create_random_backend
from tests.support.serving import (
    create_openai_client,
    get_route_url,
    run_serve_command,
    serve_engine,
    wait_until,
)
from tests.support.tokenizers import train_tokenizer
from tokentiming.chat.rules import MAX_SCHEMA_BYTES
from tokentiming.server import limits
from tokentiming.server.apis.completions import CompletionBody

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(400)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def build_schema_fields(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def post_request(client, route="chat/completions", **kwargs):
    return httpx.post(get_route_url(client, route), **{"timeout": 30} | kwargs)


@pytest.fixture(scope="module")
def client():
    with serve_engine(
        scripted.create_engine(create_random_backend(TOKENIZER, max_context=128))
    ) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": [{"text": "a"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "long " * 200}]}, "context holds 128"),
        ({"messages": [{"role": "user"}]}, "empty"),
        ({"messages": []}, "messages"),
        ({"tools": [TOOL]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"options": {"top_k": 3}}, "top_k"),
        ({"stop_token_ids": [10**6]}, "1000000"),
        ({"n": limits.MAX_CHOICES + 1}, "n:"),
        ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, "stop"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"prediction": {"type": "content", "content": "a" * 200_001}}, "prediction"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"method": "os:abort"}, "method"),
        ({"method": "slem"}, "needs a draft"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"chat_template_kwargs": {"messages": 1}}, "chat template"),
        (build_schema_fields({"type": "wrong"}), "json_schema"),
        (build_schema_fields({"description": "a" * MAX_SCHEMA_BYTES}), "response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_field_returns_400_that_names_it(client, fields, named, stream):
    response = post_request(client, content=json.dumps(CHAT | fields | {"stream": stream}))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"prompt": [-1]}'],
    ids=lambda body: repr(body[:20]),
)
def test_malformed_body_returns_400(client, body):
    response = post_request(client, "completions", content=body)
    assert (response.status_code, set(response.json()["error"])) == (
        400,
        {"message", "type", "param", "code"},
    )


def test_size_limits_and_unknown_route_are_errors_and_bom_is_accepted(client):
    oversized_body = b" " * (limits.MAX_BODY_BYTES + 1)
    assert post_request(client, content=oversized_body).status_code == 413
    # An iterator is sent chunked, without Content-Length.
    assert (
        post_request(client, content=iter([oversized_body[:9], oversized_body])).status_code == 413
    )
    assert (
        post_request(client, "completions", json={"prompt": ["a"] * 9, "n": 2}).status_code == 400
    )
    assert post_request(client, "embeddings").json()["error"]["message"] == "Not Found"
    assert post_request(client, content=json.dumps(CHAT).encode("utf-8-sig")).status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [None] * 999},
        {"prompt": [[None] * 999] * 9},
        {"prompt": "a", "stop": [None] * 999},
        {"prompt": "a", "logit_bias": dict.fromkeys(range(999))},
    ],
)
def test_validation_of_invalid_list_stops_at_first_error(fields):
    with pytest.raises(ValidationError) as raised:
        CompletionBody.model_validate_json(json.dumps(fields))
    assert raised.value.error_count() < 5


def test_incomplete_body_returns_408(client, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        assert b" 408 " in connection.recv(99)


def test_foreign_origin_is_rejected_and_local_origin_gets_no_cors_header(client):
    foreign = post_request(client, json=CHAT, headers={"Origin": "https://example.com"})
    local = post_request(client, json=CHAT, headers={"Origin": "http://localhost:3000"})
    assert (foreign.status_code, local.status_code) == (403, 200)
    assert "access-control-allow-origin" not in local.headers


def test_api_key_is_required_except_for_health():
    with serve_engine(
        scripted.create_engine(create_random_backend(TOKENIZER)), api_key="secret"
    ) as client:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": b"Bearer \xe9"}):
            routes = ("/health", "/metrics", "/v1/models", "/v1/models/m")
            responses = [httpx.get(get_route_url(client, r), headers=headers) for r in routes]
            responses += [
                post_request(client, r, headers=headers)
                for r in ("completions", "chat/completions")
            ]
            assert [response.status_code for response in responses] == [200] + [401] * 5
        assert client.chat.completions.create(model="m", **CHAT).choices


def create_slow_backend(script, **capabilities):
    return ScriptedBackend(
        TOKENIZER, lambda token_ids: time.sleep(0.005) or script(token_ids), **capabilities
    )


def test_full_queue_returns_429_and_disconnect_frees_queue_slot():
    engine = scripted.create_engine(
        create_slow_backend(create_random_backend(TOKENIZER).script, max_context=10**6)
    )
    long_request = {"model": "m", "prompt": "A", "max_tokens": 10**5}
    with serve_engine(engine, max_queue=2, method="none") as client:
        with client.completions.create(**long_request, n=2, stream=True) as stream:
            next(stream)
            with pytest.raises(openai.RateLimitError):
                client.completions.create(**long_request)
        wait_until(lambda: not engine.scheduler.running)
        with pytest.raises(httpx.ReadTimeout):
            post_request(client, "completions", json=long_request, timeout=0.5)
        wait_until(lambda: not engine.scheduler.running)
        for _ in range(3):  # a rejected request must also release its queue slots
            assert (
                post_request(client, "completions", json={"prompt": "", "n": 2}).status_code == 400
            )
        assert len(client.completions.create(model="m", prompt="A", n=2).choices) == 2


def test_request_failure_does_not_affect_other_requests():
    script = create_random_backend(TOKENIZER).script
    target = create_slow_backend(
        lambda token_ids: (
            script(token_ids) * (float("nan") if token_ids[0] == 9 < len(token_ids) else 1)
        )
    )
    expected = (
        scripted.create_engine(create_random_backend(TOKENIZER)).generate("A", max_tokens=99).text
    )
    with serve_engine(scripted.create_engine(target), method="none") as client:
        valid_stream = client.completions.create(model="m", prompt="A", max_tokens=99, stream=True)
        with pytest.raises(openai.APIError, match="logits hold nan"):
            list(client.completions.create(model="m", prompt=[9], stream=True))
        assert "".join(chunk.choices[0].text for chunk in valid_stream) == expected


def test_failed_forward_pass_returns_server_error_and_server_recovers():
    script, should_fail = create_random_backend(TOKENIZER).script, threading.Event()
    target = ScriptedBackend(
        TOKENIZER, lambda token_ids: 1 / 0 if should_fail.is_set() else script(token_ids)
    )
    with serve_engine(scripted.create_engine(target)) as client:
        should_fail.set()
        assert post_request(client, json=CHAT).json()["error"]["type"] == "server_error"
        should_fail.clear()
        assert post_request(client, json=CHAT).status_code == 200


def test_serve_uses_api_key_drains_on_sigterm_and_logs_no_prompt(tmp_path):
    tiny.create_model(max_position_embeddings=4096).save_pretrained(tmp_path)
    train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(tmp_path)
    env = os.environ | {"TOKENTIMING_API_KEY": "secret"}
    with run_serve_command("-m", tmp_path, "--served-model-name", "m", env=env) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{url}/models").status_code == 401
        stream = create_openai_client(url, "secret").completions.create(
            model="m", prompt="private", max_tokens=1500, temperature=1, stream=True
        )
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(30) == 0
        lines = [line.split(" ", 2)[2] for line in process.stderr]
    assert re.fullmatch(r"GET /v1/models 401 in [\d.]+ s\n", lines[0])
    usage_pattern = r"prompt \d+ tokens, 0 cached, in [\d.]+ s \| wrote 1500 in \d+ passes"
    assert re.fullmatch(
        rf"POST /v1/completions 200 in [\d.]+ s \| {usage_pattern} \| length\n", lines[1]
    )
    assert len(lines) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--host", ""], "--api-key"),
        (["--api-key", " "], "empty"),
        (["--port", "taken"], "Cannot listen"),
        (["--port", "0", "--method", "slem"], "needs a draft"),
    ],
)
def test_invalid_serve_arguments_exit_with_their_cause(run, model_directories, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        resolved_arguments = [
            listener.getsockname()[1] if argument == "taken" else argument for argument in arguments
        ]
        status, _, err = run("serve", "-m", model_directories[0], *resolved_arguments)
    assert status == 2
    assert cause in err.splitlines()[-1]
