"""Streaming parsing of each model family's valid and malformed markup."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.formats import FAMILIES
from tokentiming.chat.parser import MessageParser
from tokentiming.chat.protocol import ChatProtocol
from tokentiming.chat.tools import Tool

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "where": {"$ref": "#/$defs/place"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array"},
    "level": {"enum": ["1", "2"]},
}
TOOLS = [Tool("w", "", {"properties": PROPERTIES, "$defs": {"place": {"type": "object"}}})]
FORMATS = {
    name: ChatProtocol.from_tokenizer(family.create_tokenizer()).format
    for name, family in FAMILIES.items()
}
CALL_MARKUP = '<tool_call>\n{"name": "w", "arguments": {"city": "東京"}}\n</tool_call>'
TOKYO_CALL = ("w", {"city": "東京"})


def build_xml_call(body):
    return f"<tool_call>\n<function=w>\n{body}</function>\n</tool_call>"


def parse_message(family, *texts):
    """Return (thinking, text, calls); a valid call's deltas must equal its final arguments."""
    parser = MessageParser(FORMATS[family], TOOLS)
    deltas = [delta for text in texts for delta in parser.feed_text(text)] + parser.finish_parsing()
    calls, started_calls = [], []
    for kind, text in deltas:
        if kind == "call":
            started_calls.append([text, "", False])
        elif kind == "arguments":
            started_calls[-1][1] += text
        elif kind == "called":
            assert text == started_calls[-1][1]
            calls.append((started_calls[-1][0], json.loads(text)))
            started_calls[-1][2] = True
    for _, arguments, is_valid in started_calls:
        if not is_valid:
            with pytest.raises(ValueError):
                json.loads(arguments)
    return (*("".join(t for k, t in deltas if k == kind) for kind in ("thinking", "text")), calls)


def create_text_case(family, text):
    return family, text, ("", text, [])


def create_call_case(family, text, **arguments):
    return family, text, ("", "", [("w", arguments)])


CASES = [
    create_text_case("Hermes", " Plain <b>, and <think> as text.\n"),
    ("Hermes", "<think>\nIs 1 < 2?\n</think>\n\nYes.", ("Is 1 < 2?", "Yes.", [])),
    ("Hermes", "<think>\n\n</think>\n\nNo thought.", ("", "No thought.", [])),
    ("Hermes", "<think>a</think>\n\n    code", ("a", "    code", [])),
    ("Hermes", "</think>\nYes.", ("", "Yes.", [])),
    ("Hermes", "<think>Cut sho", ("Cut sho", "", [])),
    (
        "Hermes",
        f"<think>Look.</think>\nWait.\n\n{CALL_MARKUP}\n{CALL_MARKUP}\n",
        ("Look.", "Wait.", [TOKYO_CALL] * 2),
    ),
    ("Hermes", f"<think>Maybe {CALL_MARKUP}</think>No.", (f"Maybe {CALL_MARKUP}", "No.", [])),
    (
        "Hermes",
        "<think>a</think><tool_call>[1]</tool_call>",
        ("a", "<tool_call>[1]</tool_call>", []),
    ),
    ("Hermes", CALL_MARKUP + CALL_MARKUP[:30], ("", CALL_MARKUP[:30], [TOKYO_CALL])),
    ("Hermes", f"{CALL_MARKUP}\nDone.", ("", "Done.", [TOKYO_CALL])),
    create_call_case("Hermes", CALL_MARKUP.replace("arguments", "parameters"), city="東京"),
    create_call_case("Hermes", CALL_MARKUP.removesuffix("</tool_call>"), city="東京"),
    create_call_case(
        "Hermes", CALL_MARKUP.replace("東京", "a</tool_call>}"), city="a</tool_call>}"
    ),
    create_call_case("Hermes", CALL_MARKUP.replace("東京", "two\nlines"), city="two\nlines"),
    create_call_case(
        "Hermes", '<tool_call>{"arguments": {"days": 1}, "name": "w"}</tool_call>', days=1
    ),
    create_call_case(
        "Hermes", '<tool_call>{"name": "w", "arguments": "{\\"days\\": 1}"}</tool_call>', days=1
    ),
    create_call_case("Hermes", '<tool_call>{"name": "w"}</tool_call>'),
    create_text_case("Hermes", CALL_MARKUP.replace('{"city": "東京"}', '"Oslo"')),
    create_text_case("Hermes", "So <tool_call>{oops</tool_call> hm"),
    create_text_case("Hermes", CALL_MARKUP[:52]),
    create_text_case("Hermes", CALL_MARKUP.replace('"東京"', "Oslo") + " and on"),
    create_text_case("Hermes", CALL_MARKUP.replace('"東京"', "NaN")),
    create_text_case("Hermes", CALL_MARKUP.replace('"東京"', '"a", "city": "b"')),
    create_text_case("Hermes", CALL_MARKUP.replace("}}", '}, "days": 2}')),
    create_text_case("Hermes", '<tool_call>{"name": "w", "city": "Oslo"}</tool_call>'),
    create_call_case("Qwen3-Coder", build_xml_call("<parameter=city>\nOslo\n"), city="Oslo"),
    create_call_case(
        "Qwen3-Coder", build_xml_call("<parameter=city>\n  7\n\n</parameter>\n"), city="  7\n"
    ),
    create_call_case(
        "Qwen3-Coder", build_xml_call('<parameter=where>\n{"x": 1}\n</parameter>\n'), where={"x": 1}
    ),
    create_call_case(
        "Qwen3-Coder",
        build_xml_call("<parameter=where>\n{'x': True}\n</parameter>\n"),
        where={"x": True},
    ),
    create_call_case(
        "Qwen3-Coder", build_xml_call("<parameter=note>\nNone\n</parameter>\n"), note=None
    ),
    create_call_case(
        "Qwen3-Coder", build_xml_call("<parameter=note>\n12\n</parameter>\n"), note="12"
    ),
    create_call_case(
        "Qwen3-Coder", build_xml_call("<parameter=level>\n1\n</parameter>\n"), level="1"
    ),
    create_call_case(
        "Qwen3-Coder", build_xml_call("<parameter=days>\nsoon\n</parameter>\n"), days="soon"
    ),
    create_call_case(
        "Qwen3-Coder",
        build_xml_call("<parameter=city>\na</parameter>b\n</parameter>\n"),
        city="a</parameter>b",
    ),
    create_text_case(
        "Qwen3-Coder", build_xml_call("<parameter=city>\nOslo\n<parameter=days>\n2\n</parameter>\n")
    ),
    create_text_case("Qwen3-Coder", build_xml_call("<parameter=city>\nOslo\n</parameter>\n")[:-30]),
    create_text_case("Qwen3-Coder", build_xml_call("<parameter=city>\nOslo\n</parameter>\n")[:-24]),
    create_text_case("Qwen3-Coder", build_xml_call("Oslo\n")),
    create_call_case(
        "GLM",
        "<tool_call>w\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        days=2,
    ),
    create_text_case("GLM", "Write <tool_call> tags."),
    (
        "Hermes",
        f"Use <tool_call> tags.\n{CALL_MARKUP}",
        ("", "Use <tool_call> tags.", [TOKYO_CALL]),
    ),
    create_text_case(
        "Hermes", '<tool_call>{"arguments": {"a": 1, "a": 2}, "name": "w"}</tool_call>'
    ),
    create_text_case(
        "Hermes", '<tool_call>{"parameters": {"a": 1}, "arguments": {}, "name": "w"}</tool_call>'
    ),
    create_text_case(
        "Qwen3-Coder",
        build_xml_call("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n").replace("=w", "=x"),
    ),
    ("Qwen3-Coder", build_xml_call("<parameter=city>\n東京\n") * 2, ("", "", [TOKYO_CALL] * 2)),
    create_call_case(
        "Gemma 4",
        '<|tool_call>call:w{a-b:None,city:<|"|>}"\\<|"|>}<tool_call|>',
        **{"a-b": None, "city": '}"\\'},
    ),
    (
        "gpt-oss",
        "<|channel|>analysis<|message|>A tide question.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>At noon.",
        ("A tide question.", "At noon.", []),
    ),
    (
        "gpt-oss",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        ' to=functions.get_json<|channel|>commentary json<|message|>{"a": 1}',
        ("", "Wait.", [("get_json", {"a": 1})]),
    ),
    ("Mistral", "[THINK]A tide question.[/THINK]At noon.", ("A tide question.", "At noon.", [])),
    create_call_case("Mistral", '[TOOL_CALLS]w[CALL_ID]abc123def[ARGS]{"days": 2}', days=2),
    create_call_case(
        "Llama 3", '{"type": "function", "name": "w", "parameters": {"days": 2}}', days=2
    ),
    create_text_case("Llama 3", '{"name": "Ada", "age": 36}'),
    create_text_case("Llama 3", 'Send {"name": "w", "parameters": {}} to it.'),
]


@pytest.mark.parametrize(("family", "text", "expected"), CASES, ids=range(len(CASES)))
def test_parse_result_is_independent_of_chunking(family, text, expected):
    assert parse_message(family, text) == parse_message(family, *text) == expected


TEXTS = st.text('ab \n"\\<>{}[],:/é東\t', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "city": TEXTS,
        "days": st.integers(),
        "where": st.dictionaries(st.sampled_from("xyz"), VALUES),
        "tags": st.lists(VALUES, max_size=3),
    },
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(each=st.lists(ARGUMENTS, min_size=1, max_size=2))
def test_rendered_tool_calls_round_trip(family, each):
    calls = [("w", arguments) for arguments in each]
    assert parse_message(family, FAMILIES[family].render_turn(calls, "Hm.")) == ("Hm.", "", calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_truncated_call_parses_as_complete_call_or_text(family):
    call = ("w", {"city": "Oslo", "days": 20})
    text = FAMILIES[family].render_turn([call])
    for prefix_length in range(len(text)):
        _, parsed_text, calls = parse_message(family, text[:prefix_length])
        assert calls in ([call], [])
        if not calls:
            assert parsed_text == text[:prefix_length]


@pytest.mark.parametrize("family", FAMILIES)
def test_long_string_argument_streams_incrementally(family):
    text = FAMILIES[family].render_turn([("w", {"city": "Oslo " * 20})])
    deltas = MessageParser(FORMATS[family], TOOLS).feed_text(text[: text.rindex("Oslo")])
    assert [delta.kind for delta in deltas] == ["call", "arguments"]
    assert deltas[1].text.count("Oslo") == 19


@pytest.mark.parametrize("family", FAMILIES)
def test_argument_value_may_contain_closing_delimiter(family):
    closing_delimiter = FORMATS[family].calls.closers[0].replace(" ", "\n")
    calls = [("w", {"city": f"a{closing_delimiter} b{closing_delimiter}\nc"})]
    assert parse_message(family, FAMILIES[family].render_turn(calls)) == ("", "", calls)
