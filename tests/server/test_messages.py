"""`/v1/messages` through Anthropic's SDK. Each object is checked against the SDK's own types."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.formats import HERMES, create_reciting_engine
from tests.support.serving import get_route_url, serve_engine

OSLO_CALL = ("tide", {"port": "Oslo"})
EVENT_ADAPTER = TypeAdapter(RawMessageStreamEvent)
CHAT = [{"role": "user", "content": "Tides?"}]
BASE_REQUEST = {"model": "any", "max_tokens": 300, "messages": CHAT}


class Tide(BaseModel):
    port: str


TOOLS = [{"name": "tide", "input_schema": Tide.model_json_schema()}]


@pytest.fixture(scope="module")
def engine():
    return create_reciting_engine(HERMES.create_tokenizer("controls"), "")


@pytest.fixture(scope="module")
def client(engine):
    with serve_engine(engine, method="none", api_key="secret") as openai_client:
        url = get_route_url(openai_client, "/")
        with anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0) as client:
            yield client


@pytest.fixture
def create_message(client, engine):
    def create_message(text, **fields):
        """Return (blocks, stop_reason, stop_sequence), which streaming must not change."""
        engine.texts[:], request = [text], BASE_REQUEST | fields
        message = Message.model_validate(client.messages.create(**request).to_dict())
        for event in client.messages.create(**request, stream=True):
            EVENT_ADAPTER.validate_python(event.to_dict())
        with client.messages.stream(**request) as stream:
            assert summarize_message(stream.get_final_message()) == summarize_message(message)
        return summarize_message(message)

    return create_message


def summarize_message(message):
    blocks = [
        (block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type))
        for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence


def test_thinking_text_and_calls_are_blocks(create_message):
    text = HERMES.render_turn([OSLO_CALL] * 2, "Hm.", "Wait.").removeprefix("<think>\n")
    thinking = {"type": "enabled", "budget_tokens": 1024}
    blocks = [("thinking", "Hm."), ("text", "Wait."), OSLO_CALL, OSLO_CALL]
    assert create_message(text, tools=TOOLS, thinking=thinking) == (blocks, "tool_use", None)
    single_call_choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert (
        create_message(text, tools=TOOLS, thinking=thinking, tool_choice=single_call_choice)[0]
        == blocks[:3]
    )


def test_stop_reason_matches_termination_cause(create_message):
    assert create_message("At noon.") == ([("text", "At noon.")], "end_turn", None)
    assert create_message("At noon.", max_tokens=2) == ([("text", "At")], "max_tokens", None)
    stopped = create_message("At noon.", stop_sequences=["x", "oo"])
    assert stopped == ([("text", "At n")], "stop_sequence", "oo")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "tide"}])
def test_tool_choice_forces_tool_call(create_message, choice):
    invalid_output = HERMES.render_turn([("moon", {"port": "Oslo"})])
    assert create_message(invalid_output, tools=TOOLS, tool_choice=choice)[0] == [OSLO_CALL]


@pytest.mark.parametrize("stream", [False, True])
def test_sdk_tool_runner_completes_tool_loop(client, engine, stream):
    engine.texts[:], requested_ports = (
        [HERMES.render_turn([OSLO_CALL], "Hm.")] * 3 + ["At noon."],
        [],
    )

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """When it is high."""
        requested_ports.append(port)
        return "Noon"

    runner = client.beta.messages.tool_runner(**BASE_REQUEST, tools=[tide], stream=stream)
    assert (runner.until_done().content[0].text, requested_ports) == ("At noon.", ["Oslo"] * 3)
    assert engine.prompts[-1].count(HERMES.render_turn([OSLO_CALL], "Hm.") + "<end>[tool]Noon") == 3


def test_assistant_prefill_is_continued_and_schema_is_enforced(client, engine, create_message):
    assert create_message(" noon.", messages=[*CHAT, {"role": "assistant", "content": "At"}])[
        0
    ] == [("text", " noon.")]
    assert engine.prompts[-1].endswith("[assistant]At")
    engine.texts[:] = ['{"xxxx": "Oslo"}']
    assert client.messages.parse(**BASE_REQUEST, output_format=Tide).parsed_output == Tide(
        port="Oslo"
    )


@pytest.mark.parametrize(
    "form", [lambda *texts: [{"type": "text", "text": t} for t in texts], "{}\n{}".format]
)
def test_billing_header_does_not_prevent_cache_hit_and_token_counts_match(client, engine, form):
    engine.texts[:] = ["Yes."]
    for index in range(2):
        request = {"model": "any", "messages": [{"role": "user", "content": f"{index}?"}]}
        request["system"] = form(f"x-anthropic-billing-header: cch={index};", "Be brief. " * 9)
        usage = client.messages.create(**request, max_tokens=9).usage
    assert usage.cache_read_input_tokens > 90
    total = usage.input_tokens + usage.cache_read_input_tokens
    assert client.messages.count_tokens(**request).input_tokens == total


def test_errors_use_anthropic_format(client, engine):
    image_messages = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    long_messages = [{"role": "user", "content": "long " * 999}]
    for fields, cause in (
        ({"messages": image_messages}, "image"),
        ({"messages": long_messages}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
            client.messages.create(**BASE_REQUEST | fields)
        assert raised.value.body["error"]["type"] == "invalid_request_error"
    assert client.messages.count_tokens(model="any", messages=long_messages).input_tokens > 4096
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client.with_options(api_key="wrong").messages.create(**BASE_REQUEST)
    assert raised.value.body["error"]["type"] == "authentication_error"
    assert [model.id for model in client.models.list()] == ["m"]

    engine.texts[:] = ["[1, 1]"]
    output_config = {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}
    with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
        list(client.messages.create(**BASE_REQUEST, output_config=output_config, stream=True))


def test_malformed_call_is_text_unstreamed_and_an_error_when_streamed(client, engine):
    engine.texts[:] = [text := HERMES.render_turn([OSLO_CALL]).replace("}}", '}, "days": 2}')]
    assert client.messages.create(**BASE_REQUEST, tools=TOOLS).content[0].text == text
    with pytest.raises(anthropic.APIStatusError, match="malformed call"):
        list(client.messages.create(**BASE_REQUEST, tools=TOOLS, stream=True))
    with client.messages.stream(**BASE_REQUEST | {"max_tokens": 48}, tools=TOOLS) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"
