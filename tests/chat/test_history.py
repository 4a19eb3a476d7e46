"""Chat format detection from templates, and rendering of chat history into prompts."""

import pytest
from transformers import AutoTokenizer

from tests.support.formats import FAMILIES, HERMES, create_chat_tokenizer, create_reciting_engine
from tests.support.tokenizers import CHAT_TEMPLATE
from tokentiming.chat.assistant import Assistant, ChatRequest
from tokentiming.chat.protocol import ChatProtocol
from tokentiming.chat.tools import Tool
from tokentiming.errors import UnsupportedError

TOOLS = (Tool("tide"),)


def create_message(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def create_tool_call(call_id, port):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "tide", "arguments": {"port": port}},
    }


TOOL_CONVERSATION = [
    create_message("user", "Tides?"),
    create_message(
        "assistant",
        tool_calls=[create_tool_call("call_a", "Oslo"), create_tool_call("call_b", "Rome")],
    ),
    create_message("tool", "At one.", tool_call_id="call_a"),
    create_message("tool", "At two.", tool_call_id="call_b"),
]


def render_prompt(tokenizer, messages, tools=TOOLS):
    engine = create_reciting_engine(tokenizer, "")
    Assistant(engine).prepare_turns(ChatRequest(messages, tools=tools))
    return engine.prompts[-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_chat_format_is_detected_from_template(name):
    protocol = ChatProtocol.from_tokenizer(FAMILIES[name].create_tokenizer())
    assert (protocol.format.calls.name, protocol.supports_parallel_calls) == (name, True)
    assert protocol.format.thinking.openers[0] == FAMILIES[name].thought[0].strip()


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        "{{ tools }}" + CHAT_TEMPLATE,
        HERMES.template.replace("{{ tools | tojson }}", ""),
        HERMES.template.replace("f.arguments | tojson", "f.arguments"),  # Python dict repr
        HERMES.template.replace("<tool_call>", "Action: <tool_call>"),
    ],
    ids=["no tools", "no calls", "tools unseen", "no JSON", "more markup"],
)
def test_tools_are_rejected_if_rendered_calls_do_not_round_trip(template):
    with pytest.raises(UnsupportedError, match=r"^tools is not supported"):
        render_prompt(create_chat_tokenizer(template), TOOL_CONVERSATION[:1])


def test_smollm3_prompt_retains_tool_calls():
    messages = [
        TOOL_CONVERSATION[0],
        TOOL_CONVERSATION[1] | {"reasoning_content": "Hm."},
        *TOOL_CONVERSATION[2:],
    ]
    prompt = render_prompt(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"), messages)
    calls = HERMES.render_turn([("tide", {"port": "Oslo"}), ("tide", {"port": "Rome"})])
    tool_result = "<|im_start|>user\n<tool_response>\nAt one.\n</tool_response><|im_end|>"
    assert f"assistant\n<think>\nHm.\n</think>\n{calls}<|im_end|>\n{tool_result}" in prompt


def test_patched_template_encodes_control_tokens_only_outside_arguments():
    tokenizer = create_chat_tokenizer(
        "{{ tools }} in <tool_call>" + CHAT_TEMPLATE, controls=["<tool_call>"]
    )
    messages = [
        TOOL_CONVERSATION[0],
        create_message("assistant", tool_calls=[create_tool_call("a", "<tool_call>")]),
        TOOL_CONVERSATION[2],
    ]
    ids = Assistant(create_reciting_engine(tokenizer)).encode_prompt(
        ChatRequest(messages, tools=TOOLS), 999
    )
    assert tokenizer.decode(ids).count("<tool_call>") == 3
    assert ids.count(tokenizer.convert_tokens_to_ids("<tool_call>")) == 2


def test_single_call_template_renders_one_message_per_call():
    template = HERMES.template.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    prompt = render_prompt(create_chat_tokenizer(template), TOOL_CONVERSATION)
    assert (
        sorted(expected_order := ["Oslo", "At one.", "Rome", "At two."], key=prompt.index)
        == expected_order
    )


def test_mistral_prompt_has_nine_character_call_ids_and_tool_names():
    template = FAMILIES["Mistral"].template.replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")
    template = template.replace(
        "{{ m.content }}", "{{ m.name }}{{ m.tool_call_id }}{{ m.content }}"
    )
    prompt = render_prompt(create_chat_tokenizer(template), TOOL_CONVERSATION)
    assert '[CALL_ID]000000001[ARGS]{"port": "Rome"}' in prompt
    assert "[tool]tide000000001At two." in prompt


def test_all_system_messages_are_retained_if_template_renders_only_the_first():
    template = CHAT_TEMPLATE.replace("in messages", "in messages[:1] + later")
    template = (
        "{% set later = messages[1:] | rejectattr('role', 'eq', 'system') | list %}" + template
    )
    chat = [
        create_message("system", "A"),
        create_message("developer", "B"),
        create_message("user", "C"),
    ]
    chat += [
        create_message("assistant", "D"),
        create_message("system", "E"),
        create_message("user", "F"),
    ]
    assert render_prompt(create_chat_tokenizer(template), chat, ()) == (
        "[system] A\n\nB<end>[user] C<end>[assistant] D<end>[user] E\n\nF<end>[assistant]"
    )


def test_messages_are_merged_for_alternating_template_without_system_role():
    role_checks = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('No.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    )
    chat = [
        create_message("system", "A"),
        create_message("user", "B"),
        *TOOL_CONVERSATION,
        create_message("user", "C"),
    ]
    prompt = render_prompt(create_chat_tokenizer(role_checks + HERMES.template), chat)
    assert "[user]A\n\nB\n\nTides?<end>" in prompt
    assert "[tool]At two.\n\nC<end>" in prompt


_EFFORT_TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ("off", "low", "high", "xhigh")
    or enable_thinking is defined and reasoning_effort is defined
    and enable_thinking == (reasoning_effort == "off") %}{{ raise_exception("Bad effort") }}
{%- endif %}[{{ reasoning_effort }} {{ enable_thinking }}]"""


@pytest.mark.parametrize(
    ("effort", "enable_thinking", "expected"),
    [
        ("none", None, "[off False]"),
        ("minimal", None, "[low True]"),
        ("medium", None, "[high True]"),
        ("max", True, "[xhigh True]"),
        ("high", False, "[ False]"),
        ("none", True, "[ True]"),
        (None, None, "[ ]"),
    ],
)
def test_reasoning_effort_becomes_nearest_level_of_template(effort, enable_thinking, expected):
    tokenizer = create_chat_tokenizer(_EFFORT_TEMPLATE + HERMES.template, [])
    engine, messages = create_reciting_engine(tokenizer, ""), TOOL_CONVERSATION[:1]
    request = ChatRequest(messages, reasoning_effort=effort, enable_thinking=enable_thinking)
    Assistant(engine).prepare_turns(request)
    assert engine.prompts[-1].startswith(expected)
