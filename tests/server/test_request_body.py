"""Request admission: cache sharing between clients, and no head-of-line blocking."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support import scripted
from tests.support.scripted import create_random_backend
from tests.support.serving import get_route_url, serve_engine, wait_until
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming.drafting.prompt_views import PromptViews
from tokentiming.engine import tokenizing
from tokentiming.errors import PromptTooLongError
from tokentiming.server import limits

TOKENIZER = train_tokenizer(257)
LARGE_BODY = {"prompt": "A", "user": "u" * limits.SMALL_BODY_BYTES, "max_tokens": 2}


def post_json(client, body, route="completions", **kwargs):
    return httpx.post(get_route_url(client, route), json=body, **{"timeout": 30} | kwargs)


def send_raw_request(client, body, content_length=None):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), 30)
    headers = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: "
        f"{content_length or len(body)}"
    )
    connection.sendall(f"{headers}\r\n\r\n{body}".encode())
    return connection


@pytest.fixture
def engine():
    return scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(train_tokenizer(320))
    )


@pytest.fixture
def blocked_predictions(monkeypatch):
    """Record each prediction being prepared, and block its thread until `release` is set."""
    create_views, predictions, release = PromptViews.from_prompt, [], threading.Event()

    def create_views_after_release(pair, ids, messages, options):
        if options.prediction:
            predictions.append(options.prediction)
            release.wait(30)
        return create_views(pair, ids, messages, options)

    monkeypatch.setattr(PromptViews, "from_prompt", create_views_after_release)
    return predictions, release


def build_prediction_fields(text):
    return {"prediction": {"type": "content", "content": text}}


@pytest.mark.parametrize(
    ("settings", "fields", "cached"),
    [
        ({}, {}, 0),
        ({}, {"cache_salt": ""}, 0),
        ({}, {"cache_salt": "mine"}, 50),
        ({"single_owner": True}, {}, 50),
        ({"single_owner": True}, {"cache_prompt": False}, 0),
    ],
)
def test_partial_prefix_is_reused_only_with_cache_salt_or_single_owner(
    engine, settings, fields, cached
):
    with serve_engine(engine, **settings) as client:
        for prompt in (ENGLISH[:99], ENGLISH[:50] + "#"):
            usage = post_json(client, {"prompt": prompt, "max_tokens": 2} | fields).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == cached


@pytest.mark.parametrize(
    ("settings", "host", "status"),
    [
        ({}, "rebound.example:8000", 403),
        ({}, "localhost.example", 403),
        ({}, "[", 403),
        ({}, "LocalHost:8000", 200),
        ({}, "[::1]:8000", 200),
        ({"allow_no_key": True}, "proxy.example", 200),
        ({"api_key": "key"}, "proxy.example", 200),
    ],
)
def test_foreign_host_header_is_rejected_without_api_key(engine, settings, host, status):
    with serve_engine(engine, **settings) as client:
        headers = {"Host": host, "Authorization": "Bearer key"}
        assert httpx.get(get_route_url(client, "models"), headers=headers).status_code == status


def test_prediction_is_prepared_once_and_does_not_block_other_requests(engine, blocked_predictions):
    predictions, release = blocked_predictions
    with serve_engine(engine) as client, ThreadPoolExecutor() as pool:
        blocked_future = pool.submit(
            post_json, client, {"prompt": "A", "n": 16} | build_prediction_fields("日" * 200_000)
        )
        wait_until(lambda: predictions)
        for body in (
            {"prompt": "B"},
            LARGE_BODY,
            {"prompt": "B", "response_format": {"type": "json_object"}},
        ):
            assert post_json(client, body).status_code == 200
        assert not blocked_future.done()
        release.set()
        assert (len(blocked_future.result().json()["choices"]), len(predictions)) == (16, 1)


def test_request_of_disconnected_client_is_not_prepared(engine, blocked_predictions):
    predictions, release = blocked_predictions
    with serve_engine(engine) as client, ThreadPoolExecutor() as pool:
        blocked_futures = [
            pool.submit(post_json, client, LARGE_BODY | build_prediction_fields("kept"))
            for _ in range(2)
        ]
        wait_until(lambda: len(predictions) == limits.MAX_CONCURRENT_LARGE_BODIES)
        send_raw_request(client, json.dumps(LARGE_BODY | build_prediction_fields("gone"))).close()
        assert post_json(client, {"prompt": "B"}).status_code == 200  # the disconnect is processed
        release.set()
        assert [future.result().status_code for future in blocked_futures] == [200, 200]
        wait_until(lambda: 'status="499"' in httpx.get(get_route_url(client, "/metrics")).text)
    assert predictions == ["kept", "kept"]


def test_in_flight_byte_limit_rejects_large_bodies_but_not_small_ones(engine, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_IN_FLIGHT", 250_000)
    with serve_engine(engine) as client:
        with ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(send_raw_request(client, " " * 100_000, content_length=10**6))
            wait_until(lambda: post_json(client, LARGE_BODY).status_code == 429)
            assert post_json(client, {"prompt": "B"}).status_code == 200
        wait_until(lambda: post_json(client, LARGE_BODY).status_code == 200)


@pytest.mark.parametrize("form", [str, lambda text: [{"role": "user", "content": text}]])
def test_overlong_prompt_is_rejected_without_full_tokenization(form, monkeypatch):
    tokenize, lengths = tokenizing.tokenize_texts, []

    def record_and_tokenize(tokenizer, texts):
        lengths.extend(map(len, texts))
        return tokenize(tokenizer, texts)

    engine = scripted.create_engine(create_random_backend(TOKENIZER, max_context=32_000))
    monkeypatch.setattr(tokenizing, "tokenize_texts", record_and_tokenize)
    with pytest.raises(PromptTooLongError, match="characters"):
        engine.prepare_request(form("word " * 400_000), {})
    assert 32_000 < sum(lengths) < 50_000


def test_long_text_with_few_tokens_is_accepted():
    tokenizer = train_tokenizer(400)
    word = max(map(tokenizer.decode, range(1, 400)), key=lambda text: text.isascii() * len(text))
    token_count = len(tokenizer.encode(text := word * 9000))
    engine = scripted.create_engine(create_random_backend(tokenizer, max_context=token_count + 1))
    assert len(text) > 4 * token_count
    assert engine.prepare_request(text, {}).context.stats.prompt_tokens == token_count


def test_seed_of_minus_one_is_random_per_request(engine):
    with serve_engine(engine) as client:
        body = {"prompt": "A", "seed": -1, "temperature": 1, "n": 2}
        texts = {
            choice["text"] for _ in range(3) for choice in post_json(client, body).json()["choices"]
        }
    assert len(texts) > 4


@pytest.mark.parametrize(
    ("response_format", "status"),
    [
        ({"type": "json_object", "schema": {"const": 7}}, 200),
        ({"type": "json_object", "json_schema": {"schema": {"const": 7}}}, 200),
        ({"type": "json_schema", "schema": {"const": 7}}, 200),
        ({"type": "json_schema", "json_schema": {"const": 7}}, 400),
        ({"type": "json_schema", "json_schema": {"name": "n"}}, 400),
        ({"type": "json_schema", "json_schema": {"schema": {}, "const": 7}}, 400),
        ({"type": "json_schema", "json_schema": {"schema": {}}, "schema": {"const": 7}}, 400),
        ({"type": "json_object", "properties": {}}, 400),
        ({"type": "text", "schema": {"const": 7}}, 400),
        ({"type": "json_schema", "json_schema": {"schema": {"enum": [2**53 + 1]}}}, 400),
    ],
)
def test_schema_in_any_response_format_field_is_enforced_or_rejected(
    engine, response_format, status
):
    with serve_engine(engine) as client:
        response = post_json(client, {"prompt": "A", "response_format": response_format})
    assert response.status_code == status
    texts = [choice["text"] for choice in response.json().get("choices", [])]
    assert texts == (["7"] if status == 200 else [])


def test_json_object_gives_an_object_even_if_its_schema_names_no_type(engine):
    schema = {"properties": {"a": {"const": 7}}, "required": ["a"]}
    with serve_engine(engine) as client:
        response = post_json(
            client, {"prompt": "A", "response_format": {"type": "json_object", "schema": schema}}
        )
    assert response.json()["choices"][0]["text"].startswith("{")
