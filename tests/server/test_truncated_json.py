"""On every API, JSON truncated by a stop string is reported as incomplete."""

import re

import httpx
import pytest

from tests.support import scripted
from tests.support.serving import get_route_url, serve_engine
from tests.support.tokenizers import train_tokenizer

SCHEMA = {"const": 123456789}  # every prefix parses too
FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
MESSAGES = [{"role": "user", "content": "Hi"}]
OPENAI_REASONS = "finish_reason", "stop", "length"
# route: (body, stop_field, (response field, value if complete, value if incomplete))
ROUTES = {
    "/v1/completions": (
        {"prompt": "Hi", "response_format": RESPONSE_FORMAT},
        "stop",
        OPENAI_REASONS,
    ),
    "/v1/chat/completions": (
        {"messages": MESSAGES, "response_format": RESPONSE_FORMAT},
        "stop",
        OPENAI_REASONS,
    ),
    "/v1/responses": (
        {"input": "Hi", "text": {"format": FORMAT}},
        "stop",
        ("status", "completed", "incomplete"),
    ),
    "/v1/messages": (
        {
            "messages": MESSAGES,
            "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        },
        "stop_sequences",
        ("stop_reason", "end_turn", "max_tokens"),
    ),
}


@pytest.fixture(scope="module")
def client():
    with serve_engine(
        scripted.create_engine(scripted.create_random_backend(train_tokenizer(257)))
    ) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_json_truncated_by_stop_string_is_incomplete(client, route, stream):
    body, stop_field, (field, complete, incomplete) = ROUTES[route]
    for stop, expected in (("x", complete), ("5", incomplete)):
        fields = {"max_tokens": 50, "stream": stream, stop_field: [stop]}
        response = httpx.post(get_route_url(client, route), json=body | fields).raise_for_status()
        assert set(re.findall(rf'"{field}": ?"(\w+)"', response.text)) - {"in_progress"} == {
            expected
        }
