"""`/v1/responses` through OpenAI's SDK. Each object is checked against the SDK's own types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.formats import HERMES, create_reciting_engine
from tests.support.serving import serve_engine

OSLO_CALL = ("Tide", {"port": "Oslo"})
EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


class Tide(BaseModel):
    port: str


TOOLS = [{"type": "function", "name": "Tide", "parameters": Tide.model_json_schema()}]


@pytest.fixture(scope="module")
def engine():
    return create_reciting_engine(HERMES.create_tokenizer("controls"), "")


@pytest.fixture(scope="module")
def client(engine):
    with serve_engine(engine, method="none") as client:
        yield client


@pytest.fixture
def create_response(client, engine):
    def create_response(text, **fields):
        """Return (response, events), asserting that streamed and unstreamed output match."""
        engine.texts[:], request = [text], {"model": "any", "input": "Tides?"} | fields
        response = Response.model_validate(client.responses.create(**request).to_dict())
        stream = client.responses.create(**request, stream=True)
        events = [EVENT_ADAPTER.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert summarize_output(events[-1].response) == summarize_output(response)
        return response, events

    return create_response


def summarize_output(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_thinking_text_and_calls_are_items_with_their_events(create_response):
    response, events = create_response(
        HERMES.render_turn([OSLO_CALL] * 2, "Hm.", "Wait."), tools=TOOLS
    )
    assert summarize_output(response) == [
        ("reasoning", "Hm."),
        ("message", "Wait."),
        OSLO_CALL,
        OSLO_CALL,
    ]
    assert (response.status, response.model) == ("completed", "m")
    assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.\n")
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    assert done_items == events[-1].response.output
    for item in done_items:
        deltas = [e.delta for e in events if "delta" in e.type and e.item_id == item.id]
        assert len(deltas) > 2
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)


def test_sdk_tool_loop_prefills_only_new_tokens(client, engine):
    engine.texts[:] = [HERMES.render_turn([OSLO_CALL], "Hm.")] * 3 + ["At noon."]
    items, tools, previous_token_count = [{"role": "user", "content": "Tides?"}], [], 0
    tools.append(openai.pydantic_function_tool(Tide))
    while True:
        with client.responses.stream(model="any", input=items, tools=tools) as stream:
            response = stream.get_final_response()
        assert response.usage.input_tokens_details.cached_tokens >= previous_token_count - 1
        items, previous_token_count = items + response.output, response.usage.total_tokens
        if (call := response.output[-1]).type != "function_call":
            break
        assert call.parsed_arguments == Tide(port="Oslo")
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Noon"})
    assert response.output_text == "At noon."
    assert engine.prompts[-1].count(HERMES.render_turn([OSLO_CALL], "Hm.") + "<end>[tool]Noon") == 3


def test_instructions_schema_and_input_token_count_are_supported(client, engine):
    engine.texts[:] = ['<think>Hm.</think>{"port": "Oslo"}']
    request = {"model": "any", "instructions": "Be brief.", "input": "Where?"}
    response = client.responses.parse(
        **request, text_format=Tide, text={"verbosity": "low"}, store=False
    )
    assert response.output_parsed == Tide(port="Oslo")
    assert engine.prompts[-1] == "[system]Be brief.<end>[user]Where?<end>[assistant]"
    assert (
        client.responses.input_tokens.count(**request).input_tokens == response.usage.input_tokens
    )


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "Tide"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "Tide"}],
        },
    ],
)
def test_tool_choice_forces_tool_call(create_response, choice):
    invalid_output = HERMES.render_turn([("Moon", {"port": "Oslo"})])
    assert summarize_output(
        create_response(invalid_output, tools=TOOLS, tool_choice=choice)[0]
    ) == [OSLO_CALL]


def test_truncated_call_is_incomplete_and_excluded_from_output(create_response):
    response, events = create_response(
        HERMES.render_turn([OSLO_CALL]), tools=TOOLS, max_output_tokens=44
    )
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.type for item in response.output] == ["message"]
    done_statuses = [e.item.status for e in events if e.type == "response.output_item.done"]
    assert (done_statuses[0], events[-1].type) == ("incomplete", "response.incomplete")


def test_schema_violation_raises_api_error_with_and_without_streaming(client, engine):
    engine.texts[:] = ["[1, 1]"]
    text_format = {"type": "json_schema", "name": "n", "schema": {"uniqueItems": True}}
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="uniqueItems"):
            list(
                client.responses.create(
                    model="m", input="A", text={"format": text_format}, stream=stream
                )
            )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "long " * 999}, "maximum context length is 4096"),
    ],
)
def test_unsupported_field_is_rejected_by_name(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**{"model": "m", "input": "A"} | fields)
