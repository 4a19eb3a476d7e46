"""Strict and required tool calls, JSON schemas and stop strings in each family's markup."""

import json

import jsonschema
import pytest

from tests.support import scripted
from tests.support.formats import FAMILIES, HERMES, QWEN_XML, create_reciting_engine
from tests.support.scripted import create_random_backend
from tokentiming.chat.assistant import Assistant, ChatRequest
from tokentiming.chat.tools import Tool, ToolChoice
from tokentiming.errors import InputError, SchemaViolationError

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Tides?"}]
LOCATION_SCHEMA = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}},
}
SCHEMA = {
    "type": "object",
    "$defs": {"place": LOCATION_SCHEMA | {"required": ["x"], "additionalProperties": False}},
    "properties": {
        "at": {"$ref": "#/$defs/place"},
        "deep": {"type": "boolean"},
        "port": {"enum": ["Oslo", "Oslofjord"]},
        "tags": {"type": "array", "items": {"type": "null"}, "maxItems": 30},
    },
    "required": ["at", "port"],
    "additionalProperties": False,
}
NOTE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = (Tool("tide", "", SCHEMA, True), Tool("tide_note", "", NOTE_SCHEMA, True), Tool("loose"))
CALLS = [
    ("tide", {"at": {"x": 3}, "deep": True, "port": "Oslofjord", "tags": [None]}),
    ("tide_note", {"text": 'a "b"\n<c>'}),
    ("loose", {"any": [1]}),
]
RESPONSE_SCHEMA = {"type": "object", "properties": {"at": {"const": "noon"}}, "required": ["at"]}
RESPONSE_SCHEMA |= {"additionalProperties": False}
parametrize_markers = pytest.mark.parametrize("markers", ["spelled", "words", "controls"])


def run_turn(
    assistant, engine, tools=TOOLS, choice=None, options=None, messages=CHAT, **request_fields
):
    options = {"max_tokens": 500, "method": "none"} | (options or {})
    (turn,) = assistant.prepare_turns(
        ChatRequest(messages, options, tools, choice or ToolChoice(), **request_fields)
    )
    for chunk in engine.stream_request(turn.request):
        list(turn.process_chunk(chunk))
    calls = [(p.name, json.loads(p.text)) for p in turn.complete_parts if p.kind == "call"]
    return turn.get_text("thinking"), turn.get_text("text"), calls


def create_turn_runner(tokenizer):
    engine = create_reciting_engine(tokenizer)
    assistant = Assistant(engine)

    def run_script(text, *args, **kwargs):
        engine.texts[:] = [text]
        return run_turn(assistant, engine, *args, **kwargs)

    return run_script


@parametrize_markers
@pytest.mark.parametrize("name", FAMILIES)
def test_grammar_preserves_valid_output_and_constrains_invalid_output(name, markers):
    family = FAMILIES[name]
    run_script = create_turn_runner(family.create_tokenizer(markers))
    valid_output = family.render_turn(CALLS, "Hm.")
    assert run_script(valid_output) == ("Hm.", "", CALLS)
    assert run_script(valid_output, choice=ToolChoice(parallel=False)) == ("Hm.", "", CALLS[:1])
    assert run_script(family.render_turn(CALLS[:2]), choice=ToolChoice("required")) == (
        "",
        "",
        CALLS[:2],
    )
    assert run_script(family.render_turn(thought="Hm.", text="At <noon>.")) == (
        "Hm.",
        "At <noon>.",
        [],
    )

    assert run_script(family.thought[0] + "Hm.") == ("Hm.", "", [])

    schema_options = {"json_schema": RESPONSE_SCHEMA}
    assert run_script(valid_output, options=schema_options) == ("Hm.", "", CALLS)
    for text in ('{"at": "noon"}', '{"at": "dusk"}'):
        thinking, content, _ = run_script(
            family.render_turn(thought="Not {JSON", text=text), options=schema_options
        )
        assert (thinking, json.loads(content)) == ("Not {JSON", {"at": "noon"})

    invalid_output = family.render_turn([("moon", {"port": 7})])
    for choice in (ToolChoice("auto", ("tide",)), ToolChoice("required", ("tide",))):
        (tool_name, arguments), *_ = run_script(invalid_output, choice=choice)[2]
        assert tool_name == "tide"
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("name", FAMILIES)
def test_required_tool_choice_yields_valid_calls_from_random_tokens(name):
    engine = scripted.create_engine(
        create_random_backend(FAMILIES[name].create_tokenizer("controls"))
    )
    assistant, choice, calls = Assistant(engine), ToolChoice("required", ("tide",), False), []
    for seed in range(4):
        options = {"temperature": 3, "seed": seed}
        calls += run_turn(assistant, engine, choice=choice, options=options, thinking_budget=3)[2]
    assert len(calls) == 4
    for _, arguments in calls:
        jsonschema.validate(arguments, SCHEMA)


def test_text_is_allowed_around_strict_call():
    text = f"Wait. {HERMES.render_turn(CALLS[:1])} Done."
    assert create_turn_runner(HERMES.create_tokenizer())(text) == ("", "Wait.Done.", CALLS[:1])


def test_call_opened_by_plain_text_marker_is_constrained():
    tokenizer = HERMES.create_tokenizer("controls")
    tokenizer.encode = HERMES.create_tokenizer().encode  # emit markers as plain-text tokens
    ((_, arguments),) = create_turn_runner(tokenizer)(HERMES.render_turn([("tide", {"port": 7})]))[
        2
    ]
    jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize(
    ("family", "rule", "good", "bad"),
    [
        (HERMES, {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        (QWEN_XML, {"type": "string", "pattern": "^a+$"}, "aa", "b"),
        (FAMILIES["Gemma 4"], {"type": "array", "minItems": 2}, [1, 2], [1]),
    ],
)
def test_schema_keyword_unsupported_by_grammar_is_validated_after_generation(
    family, rule, good, bad
):
    run_script = create_turn_runner(family.create_tokenizer())
    tools = (Tool("f", "", {"properties": {"v": rule}}, True),)
    assert run_script(family.render_turn([("f", {"v": good})]), tools)[2] == [("f", {"v": good})]
    with pytest.raises(SchemaViolationError, match=r"\$\.v"):
        run_script(family.render_turn([("f", {"v": bad})]), tools)


@pytest.mark.parametrize("family", [HERMES, QWEN_XML, FAMILIES["Gemma 4"]])
@pytest.mark.parametrize(
    "rule",
    [
        {"type": "wrong"},
        {"$ref": "#/nowhere"},
        {"type": "object", "properties": 3},
        {"enum": 3},
        {"type": "object", "properties": "ab"},
    ],
)
def test_malformed_tool_schema_is_rejected(family, rule):
    with pytest.raises(InputError, match="tools"):
        create_turn_runner(family.create_tokenizer())(
            "", (Tool("f", "", {"properties": {"v": rule}}, True),)
        )


@parametrize_markers
@pytest.mark.parametrize("name", ["Hermes", "gpt-oss", "Mistral"])
@pytest.mark.parametrize("opened_by", ["the model", "the template", "a continued message"])
def test_stop_strings_apply_only_to_content_for_any_thinking_opener(name, markers, opened_by):
    family = FAMILIES[name]
    text, request_fields = family.render_turn(thought="One.\nTwo.", text="At noon.\nLater."), {}
    options = {"stop": ["\n", "Two"]}
    if opened_by != "the model":
        text = text.removeprefix(family.thought[0])
    if opened_by == "the template":
        request_fields = {"enable_thinking": True}
    elif opened_by == "a continued message":
        request_fields = {
            "messages": [*CHAT, {"role": "assistant", "content": "", "reasoning_content": "So"}]
        }
        options["chat_template_kwargs"] = {"continue_final_message": "reasoning_content"}
    run_script = create_turn_runner(family.create_tokenizer(markers))
    assert run_script(text, options=options, **request_fields) == ("One.\nTwo.", "At noon.", [])


def test_stop_string_ignores_tool_calls_and_matches_control_tokens():
    run_script = create_turn_runner(HERMES.create_tokenizer("controls"))
    assert run_script(HERMES.render_turn(CALLS, text="A ta"), options={"stop": "tag"}) == (
        "",
        "A ta",
        CALLS,
    )
    assert run_script("a</think>b</think>c", (), options={"stop": "b</think>"}) == ("", "a", [])


@parametrize_markers
def test_thinking_budget_closes_thinking_block(markers):
    text = HERMES.render_turn(thought="x" * 50) + "y" * 50
    thinking, content, _ = create_turn_runner(HERMES.create_tokenizer(markers))(
        text, (), thinking_budget=10
    )
    assert 10 <= len(thinking) <= 12
    assert content.endswith("y" * 50)


@parametrize_markers
def test_thinking_budget_has_no_effect_after_thinking_ends(markers):
    run_script = create_turn_runner(HERMES.create_tokenizer(markers))
    text = HERMES.render_turn(CALLS[:1], "Hm.")
    min_budget = len("Hm.\n") + (len("</think>") if markers == "spelled" else 1)
    for budget in range(min_budget, min_budget + 12):
        assert run_script(text, thinking_budget=budget) == ("Hm.", "", CALLS[:1])


@parametrize_markers
@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM"])
def test_tagged_arguments_allow_any_order_and_enforce_max_length(name, markers):
    family, short_string_schema = FAMILIES[name], {"type": "string", "minLength": 1, "maxLength": 3}
    run_script = create_turn_runner(family.create_tokenizer(markers))
    calls = [("tide", dict(reversed(CALLS[0][1].items())))]
    assert run_script(family.render_turn(calls))[2] == calls
    tools = (Tool("f", "", {"properties": {"v": short_string_schema}}, True),)
    assert run_script(family.render_turn([("f", {"v": "abcdef"})]), tools)[2] == [
        ("f", {"v": "abc"})
    ]


def test_json_schema_is_rejected_with_continued_message():
    options = {
        "json_schema": RESPONSE_SCHEMA,
        "chat_template_kwargs": {"continue_final_message": True},
    }
    continued_messages = [*CHAT, {"role": "assistant", "content": '{"at": '}]
    with pytest.raises(InputError, match="whole answer"):
        create_turn_runner(HERMES.create_tokenizer())(
            "", options=options, messages=continued_messages
        )


@pytest.mark.parametrize("tools", [TOOLS, TOOLS[2:], ()], ids=["strict", "loose", "no tools"])
def test_eos_inside_thinking_closes_only_the_block_if_tools_are_present(tools):
    thinking, content, _ = create_turn_runner(HERMES.create_tokenizer("words"))(
        "<think>Hm.<end>At noon.", tools
    )
    assert (thinking, content) == ("Hm.", "At noon." if tools else "")
