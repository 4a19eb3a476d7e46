"""API key checks, limits, cache isolation and keep-alives apply to every route."""

import threading

import httpx
import pytest

from tests.support import scripted
from tests.support.scripted import ScriptedBackend, create_random_backend
from tests.support.serving import get_route_url, serve_engine, wait_until
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming import InputError
from tokentiming.server import limits
from tokentiming.server.app import create_app

TOKENIZER = train_tokenizer(257)


def build_chat_body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 3} | fields


GENERATION_ROUTES = {
    "/v1/completions": lambda text, **fields: {"prompt": text, "max_tokens": 3} | fields,
    "/v1/chat/completions": build_chat_body,
    "/v1/responses": lambda text, **fields: {"input": text, "max_tokens": 3} | fields,
    "/v1/messages": build_chat_body,
}
ROUTES = GENERATION_ROUTES | {
    "/v1/messages/count_tokens": build_chat_body,
    "/v1/responses/input_tokens": lambda text: {"input": text},
    "/tokenize": lambda text: {"prompt": text},
    "/detokenize": lambda text: {"tokens": [1] * len(text)},
}


def post_json(client, route, body=None, **kwargs):
    return httpx.post(get_route_url(client, route), json=body, **{"timeout": 30} | kwargs)


def create_engine():
    return scripted.create_engine(create_random_backend(TOKENIZER))


def test_route_table_covers_every_post_route():
    paths = create_app(create_engine(), "m").openapi()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == set(ROUTES)


def test_api_key_is_accepted_in_either_header():
    with serve_engine(create_engine(), api_key="secret") as client:
        for route, build_body in ROUTES.items():
            header_sets = ({}, {"x-api-key": "wrong"}, {"x-api-key": "secret"})
            header_sets += ({"Authorization": "Bearer secret"},)
            responses = [
                post_json(client, route, build_body("A"), headers=headers)
                for headers in header_sets
            ]
            assert [response.status_code for response in responses] == [401, 401, 200, 200]
        assert httpx.get(get_route_url(client, "/tokenizer_info")).status_code == 401


def test_oversized_invalid_and_cross_origin_requests_are_rejected():
    with serve_engine(create_engine(), max_queue=1) as client:
        for route, build_body in ROUTES.items():
            responses = [
                post_json(client, route, content=b" " * (limits.MAX_BODY_BYTES + 1)),
                post_json(client, route, build_body("a" * 2 * limits.MAX_COUNTED_TOKENS)),
                post_json(client, route, content=b"[1"),
                post_json(client, route, {"model": "m"}),
                post_json(
                    client, route, build_body("A"), headers={"Origin": "https://example.com"}
                ),
                post_json(client, route, build_body("A"), headers={"Host": "example.com"}),
                post_json(client, route, build_body("A")),  # the only queue slot was not leaked
            ]
            statuses = [response.status_code for response in responses]
            assert statuses == [413, 400, 400, 400, 403, 403, 200], route


def get_cached_token_count(response):
    usage = response.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("route", GENERATION_ROUTES)
def test_partial_prefix_is_reused_only_with_cache_salt(route):
    with serve_engine(create_engine()) as client:
        for salt, is_reused in ((None, False), ("mine", True)):
            for text in (ENGLISH[:99], ENGLISH[:50] + "#"):
                response = post_json(client, route, GENERATION_ROUTES[route](text, cache_salt=salt))
            assert (get_cached_token_count(response) > 0) == is_reused


@pytest.mark.parametrize("route", GENERATION_ROUTES)
def test_idle_stream_sends_keep_alives_and_occupies_queue_slot_until_disconnect(route, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    script, release = create_random_backend(TOKENIZER).script, threading.Event()

    def run_script_after_release(token_ids):
        return (len(token_ids) < 9 or release.wait(30)) and script(token_ids)

    target = ScriptedBackend(TOKENIZER, run_script_after_release, max_context=10**6)
    engine = scripted.create_engine(target)
    body = GENERATION_ROUTES[route]("A long prompt", stream=True, max_tokens=10**5)
    with serve_engine(engine, max_queue=1) as client:
        with httpx.stream("POST", get_route_url(client, route), json=body) as stream:
            lines = stream.iter_lines()
            keep_alive_prefixes = (": keep-alive", "event: ping", "event: response.in_")
            for _ in range(3):
                next(line for line in lines if line.startswith(keep_alive_prefixes))
            assert {
                post_json(client, path, build_body("A")).status_code
                for path, build_body in ROUTES.items()
            } == {429}
            release.set()
        wait_until(lambda: not engine.scheduler.running)


def test_only_an_allowed_origin_gets_cors():
    origin_header, route = {"Origin": "https://app.example"}, "/v1/messages"
    with serve_engine(create_engine(), allow_origins=["https://App.example/"]) as client:
        preflight_headers = origin_header | {"Access-Control-Request-Method": "POST"}
        preflight_headers["Access-Control-Request-Headers"] = "x-api-key"
        responses = [httpx.options(get_route_url(client, route), headers=preflight_headers)]
        responses.append(post_json(client, route, build_chat_body("A"), headers=origin_header))
        responses.append(
            post_json(
                client, route, build_chat_body("A"), headers={"Origin": "https://other.example"}
            )
        )
    assert [(r.status_code, r.headers.get("access-control-allow-origin")) for r in responses] == [
        (200, origin_header["Origin"]),
        (200, origin_header["Origin"]),
        (403, None),
    ]
    for origin, cause in (("*", "API key"), ("app.example", "not an origin")):
        with pytest.raises(InputError, match=cause):
            create_app(create_engine(), "m", allow_origins=[origin])
