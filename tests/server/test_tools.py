"""Scripted thinking and tool calls."""

import json
from contextlib import contextmanager

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support.formats import FAMILIES, HERMES, create_chat_tokenizer, create_reciting_engine
from tests.support.serving import serve_engine
from tests.support.tokenizers import CHAT_TEMPLATE

pytestmark = pytest.mark.slow

RESPONSE_TEMPLATE = {  # a tokenizer's response template, with control tokens as markers
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<|mull|>", "close": "<|stop|>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+) ",
            "close": "<|stop|>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"open_pattern": r"<\|say\|>\s*", "close": "<|stop|>"},
    },
}
CITY_PROPERTIES = {
    "$defs": {"c": {"enum": ["Oslo"]}},
    "properties": {"city": {"$ref": "#/$defs/c"}},
}
STRICT_SCHEMA = {
    "type": "object",
    "required": ["city"],
    "additionalProperties": False,
    **CITY_PROPERTIES,
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": STRICT_SCHEMA}} for n in ("w", "t")
]
CHAT = [{"role": "user", "content": "Weather?"}]
CALL_MARKUP = '<tool_call>\n{"name": "w", "arguments": {"city": "東京"}}\n</tool_call>'
TOKYO_CALL = ("w", {"city": "東京"})

TWO_CALLS = f"<think>Look.</think>\nWait.\n\n{CALL_MARKUP}\n{CALL_MARKUP}\n"


@contextmanager
def serve_scripted_text(tokenizer, text):
    with serve_engine(engine := create_reciting_engine(tokenizer, text), method="none") as client:
        client.prompts = engine.prompts
        yield client


def complete_chat(client, **fields):
    """Return (reasoning, content, calls), asserting that streamed and unstreamed results match."""
    request = {"model": "m", "messages": CHAT, "max_tokens": 300, **fields}
    (unstreamed_choice,) = client.chat.completions.create(**request).choices
    stream = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        stream.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    outcomes = []
    for choice in (unstreamed_choice, *stream.current_completion_snapshot.choices):
        message, calls = choice.message, choice.message.tool_calls or ()
        assert len({call.id for call in calls}) == len(calls)
        assert (choice.finish_reason == "tool_calls") == bool(calls)
        parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        outcomes.append((getattr(message, "reasoning_content", ""), message.content or "", parsed))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


@pytest.mark.parametrize("tags", ["spelled", "words", "controls"])
def test_tool_calls_parse_for_any_marker_tokenization(tags):
    names = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    with serve_scripted_text(
        create_chat_tokenizer(**{} if tags == "spelled" else {tags: names}), TWO_CALLS
    ) as client:
        assert complete_chat(client, tools=TOOLS) == ("Look.", "Wait.", [TOKYO_CALL] * 2)
        assert complete_chat(client, tools=TOOLS, parallel_tool_calls=False)[2] == [TOKYO_CALL]
        assert (
            complete_chat(client, tools=TOOLS, tool_choice="none")[2]
            == complete_chat(client, tools=[])[2]
            == []
        )


def test_strict_schema_is_enforced_only_after_call_starts():
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with serve_scripted_text(create_chat_tokenizer(), "No.") as client:
        assert complete_chat(client, tools=tools) == ("", "No.", [])
    with serve_scripted_text(
        create_chat_tokenizer(), CALL_MARKUP.replace("東京", "Rome")
    ) as client:
        assert complete_chat(client, tools=tools) == ("", "", [("w", {"city": "Oslo"})])


def test_required_permits_parallel_calls_and_allowed_tools_restricts_names():
    calls = [("t", {"city": "Oslo"})] * 2
    with serve_scripted_text(create_chat_tokenizer(), HERMES.render_turn(calls)) as client:
        assert complete_chat(client, tools=TOOLS, tool_choice="required")[2] == calls
        for mode in ("auto", "required"):
            allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[:1]}}
            assert (
                complete_chat(client, tools=TOOLS, tool_choice=allowed)[2]
                == [("w", calls[0][1])] * 2
            )
        assert '"name": "t"' in client.prompts[-1]  # the prompt prefix is unchanged


@pytest.mark.parametrize(
    ("text", "most", "reason"), [(CALL_MARKUP, 52, "length"), (CALL_MARKUP[:49], 99, "stop")]
)
def test_truncated_call_is_text_and_streamed_arguments_are_invalid_json(text, most, reason):
    request = {"model": "m", "messages": CHAT, "tools": TOOLS, "max_tokens": most}
    with serve_scripted_text(create_chat_tokenizer(), text) as client:
        (unstreamed_choice,) = client.chat.completions.create(**request).choices
        chunks = [
            chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)
        ]
    assert (unstreamed_choice.message.tool_calls, unstreamed_choice.finish_reason) == (None, reason)
    assert unstreamed_choice.message.content.startswith(CALL_MARKUP[:49])
    assert (
        "".join(chunk.delta.content or "" for chunk in chunks) == unstreamed_choice.message.content
    )
    assert chunks[-1].finish_reason == reason
    with pytest.raises(ValueError, match=r"Unterminated|Expecting"):
        json.loads(
            "".join(c.function.arguments for chunk in chunks for c in chunk.delta.tool_calls or ())
        )


def test_text_offsets_count_characters():
    with serve_scripted_text(create_chat_tokenizer(), "東京ab") as client:
        (choice,) = client.completions.create(model="m", prompt="A", logprobs=0).choices
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 1, 1, 2, 3]


def test_tool_messages_are_rendered_in_prompt():
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "w", "arguments": '{"city": "Rome"}'},
    }
    messages = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Rain"})
    with serve_scripted_text(create_chat_tokenizer(), "It rains.") as client:
        assert complete_chat(client, messages=messages, tools=TOOLS) == ("", "It rains.", [])
    assert '"name": "w"' in client.prompts[-1]
    assert '{"city": "Rome"}}\n</tool_call><end>[tool]Rain' in client.prompts[-1]


def test_thinking_opened_by_template_is_parsed_as_reasoning():
    with serve_scripted_text(create_chat_tokenizer(), 'Hm.\n</think>\n{"city":"Oslo"}') as client:
        for fields in ({}, {"response_format": {"type": "json_object"}}):
            assert complete_chat(client, reasoning_effort="low", **fields) == (
                "Hm.",
                '{"city":"Oslo"}',
                [],
            )


@pytest.mark.parametrize("words", [(), ("<think>", "</think>", "<tool_call>"), (">Sure",)])
@pytest.mark.parametrize("thought", ["", "Not JSON {"])
def test_schema_constrains_content_but_not_thinking(words, thought):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": STRICT_SCHEMA}}}
    text = (f"<think>{thought}</think>" if thought else "") + "Sure, it is Oslo."
    with serve_scripted_text(create_chat_tokenizer(words=words), text) as client:
        reasoning, content, _ = complete_chat(client, **fields)
    assert json.loads(content) == {"city": "Oslo"}
    assert reasoning == thought


def test_schema_permits_only_one_thinking_block():
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": STRICT_SCHEMA}}}
    with serve_scripted_text(create_chat_tokenizer(), "<think>a</think><think>b</think>") as client:
        assert complete_chat(client, **fields) == ("a", '{"city":"Oslo"}', [])


def test_response_format_permits_tool_call():
    with serve_scripted_text(create_chat_tokenizer(), CALL_MARKUP) as client:
        assert complete_chat(client, tools=TOOLS, response_format={"type": "json_object"})[2] == [
            TOKYO_CALL
        ]


def test_tool_choice_forces_tool_call():
    with serve_scripted_text(
        create_chat_tokenizer(), "<think>No.</think>I would rather not."
    ) as client:
        named_choice = {"type": "function", "function": {"name": "t"}}
        assert complete_chat(client, tools=TOOLS, tool_choice=named_choice) == (
            "No.",
            "",
            [("t", {"city": "Oslo"})],
        )
        assert len(complete_chat(client, tools=TOOLS, tool_choice="required")[2]) == 1


def test_tokenizer_response_template_defines_parsing_and_constraints():
    control_tokens = ["<|mull|>", "<|call|>", "<|say|>", "<|stop|>"]
    tokenizer = create_chat_tokenizer(
        "{{ tools }}" + CHAT_TEMPLATE, RESPONSE_TEMPLATE, control_tokens
    )
    text = '<|mull|>Hm<|stop|><|say|> Wait<|stop|><|call|>w {"city": "東京"}<|stop|>'
    with serve_scripted_text(tokenizer, text) as client:
        assert complete_chat(client, tools=TOOLS) == ("Hm", "Wait", [TOKYO_CALL])
        response_format = {"type": "json_schema", "json_schema": {"schema": STRICT_SCHEMA}}
        reasoning, content, _ = complete_chat(client, response_format=response_format)
        assert complete_chat(client, tools=TOOLS, tool_choice="required")[2][0][1] == {
            "city": "Oslo"
        }
    assert (reasoning, json.loads(content)) == ("Hm", {"city": "Oslo"})


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_markup_parses_through_client(name):
    family = FAMILIES[name]
    with serve_scripted_text(
        family.create_tokenizer("controls"), family.render_turn([TOKYO_CALL] * 2, "Hm.")
    ) as client:
        assert complete_chat(client, tools=TOOLS) == ("Hm.", "", [TOKYO_CALL] * 2)
