"""Reports which chat templates in llama.cpp's source are supported for tools and reasoning."""

from collections import defaultdict

from tokentiming.chat.history import adapt_history
from tokentiming.chat.protocol import ChatProtocol
from tokentiming.chat.tools import Tool
from tokentiming.checkpoints.tokenizer import Tokenizer

TOOL = Tool("tide", parameters={"type": "object", "properties": {"port": {"type": "string"}}})
CALLS = [
    {
        "id": f"call_{port}",
        "type": "function",
        "function": {"name": "tide", "arguments": {"port": port}},
    }
    for port in ("Oslo", "Rome")
]
CHAT = [
    {"role": "system", "content": "Rule one."},
    {"role": "developer", "content": "Rule two."},
    {"role": "user", "content": "Tides?"},
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS},
    *(
        {"role": "tool", "tool_call_id": call["id"], "content": f"Tide {n}"}
        for n, call in enumerate(CALLS)
    ),
    {"role": "user", "content": "Go on."},
    {"role": "assistant", "content": "Both are high."},
    {"role": "system", "content": "Rule three."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "", "tool_calls": [CALLS[0] | {"id": "last"}]},
    {"role": "tool", "tool_call_id": "last", "content": "Tide 2"},
]
EXPECTED_SUBSTRINGS = (
    "Rule one",
    "Rule two",
    "Rule three",
    "Oslo",
    "Rome",
    "Tide 0",
    "Tide 1",
    "Tide 2",
)
EXPECTED_SUBSTRINGS += ("Go on", "Both", "Sure?")


def check_chat_templates(setup):
    """Report each template's detected format, and any chat content that rendering drops."""
    templates_by_format = defaultdict(list)
    for path in sorted(setup.llama_cpp.glob("models/templates/*.jinja")):
        special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        tokenizer = Tokenizer(None, special_tokens, path.read_text(encoding="utf-8"))
        protocol = ChatProtocol.from_tokenizer(tokenizer)
        thinking, calls = protocol.format.thinking, protocol.format.calls
        templates_by_format[calls.name if calls else "refused"].append(
            path.stem + " (thinks)" * bool(thinking)
        )
        if calls:
            text = tokenizer.apply_chat_template(
                adapt_history(CHAT, protocol),
                protocol.patched_source,
                tokenize=False,
                tools=[TOOL.definition],
                add_generation_prompt=True,
            )
            if missing := [substring for substring in EXPECTED_SUBSTRINGS if substring not in text]:
                print(f"{path.stem} LOSES {missing}")
    for name, template_names in templates_by_format.items():
        print(f"{name}, {len(template_names)}: {', '.join(template_names)}")
