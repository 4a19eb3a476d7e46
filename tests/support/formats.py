"""Minimal chat templates in each model family's markup, and sample model output."""

import copy
import json
from dataclasses import dataclass

import numpy as np

from tests.support import scripted
from tests.support.scripted import ScriptedBackend
from tests.support.tokenizers import train_tokenizer

_TAGGED_ARGUMENTS = (
    "{% for k, v in f.arguments.items() %}" + "OPEN{{ v if v is string else v | tojson }}CLOSE"
)
_TAGGED_ARGUMENTS += "{% endfor %}"
_BARE_VALUE_MACRO = (
    "{% macro bare(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ bare(w) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ ',' if not loop.first }}{{ bare(w) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


@dataclass(frozen=True)
class Family:
    # The Jinja template of a call to the function `f`.
    call_template: str
    # Strings that a tokenizer may have as single tokens.
    markers: tuple[str, ...]
    thought: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    around_calls: tuple[str, str, str] = ("", "\n", "")  # before, between and after
    answer_prefix: str = ""
    macros: str = ""

    @property
    def template(self):
        before, between, after = map(json.dumps, self.around_calls)
        thought = " ~ m.reasoning_content ~ ".join(map(json.dumps, self.thought))
        return self.macros + (
            "{% if tools %}Tools: {{ tools | tojson }}<end>{% endif %}"
            "{% for m in messages %}[{{ m.role }}]"
            f"{{{{ {thought} if m.reasoning_content }}}}"
            f"{{{{ {json.dumps(self.answer_prefix)} if m.role == 'assistant' and not m.tool_calls "
            f"}}}}"
            "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
            f"{{{{ {before} if loop.first else {between} }}}}{self.call_template}"
            f"{{{{ {after} if loop.last }}}}{{% endfor %}}<end>{{% endfor %}}"
            "{% if add_generation_prompt %}[assistant]"
            f"{{{{ {json.dumps(self.thought[0])} if enable_thinking }}}}{{% endif %}}"
        )

    def create_tokenizer(self, markers="spelled"):
        thinking = [part.strip() for part in self.thought if part.strip() in THINKING_MARKERS]
        tokens = {} if markers == "spelled" else {markers: [*self.markers, *thinking]}
        return create_chat_tokenizer(self.template, **tokens)

    def render_turn(self, calls=(), thought=None, text=""):
        """Return an assistant turn as the template renders it."""
        message = {"role": "assistant", "content": text, "reasoning_content": thought}
        message["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
        rendered = self.create_tokenizer().apply_chat_template([message], tokenize=False)
        return rendered.removeprefix("[assistant]").removesuffix("<end>")


def _build_arguments_template(opener, closer):
    return _TAGGED_ARGUMENTS.replace("OPEN", opener).replace("CLOSE", closer)


THINKING_MARKERS = ("<think>", "</think>", "[THINK]", "[/THINK]")
_TAGS = ("<tool_call>", "</tool_call>")
_MISTRAL = {"thought": ("[THINK]", "[/THINK]")}
HERMES = Family(f"<tool_call>\n{_JSON_CALL}\n</tool_call>", _TAGS)
QWEN_XML = Family(
    "<tool_call>\n<function={{ f.name }}>\n"
    + _build_arguments_template("<parameter={{ k }}>\n", "\n</parameter>\n")
    + "</function>\n</tool_call>",
    _TAGS,
)
FAMILIES = {
    "Hermes": HERMES,
    "Qwen3-Coder": QWEN_XML,
    "Seed": Family(
        "<seed:tool_call>\n<function={{ f.name }}>\n"
        + _build_arguments_template("<parameter={{ k }}>", "</parameter>\n")
        + "</function>\n</seed:tool_call>",
        ("<seed:tool_call>", "</seed:tool_call>"),
        ("<seed:think>", "</seed:think>\n"),
    ),
    "GLM": Family(
        "<tool_call>{{ f.name }}"
        + _build_arguments_template("<arg_key>{{ k }}</arg_key><arg_value>", "</arg_value>")
        + "</tool_call>",
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "MiniMax M2": Family(
        '<invoke name="{{ f.name }}">\n'
        + _build_arguments_template('<parameter name="{{ k }}">', "</parameter>\n")
        + "</invoke>",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
        around_calls=("<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"),
    ),
    "Gemma 4": Family(
        "<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        ("<|channel>thought\n", "\n<channel|>"),
        ("", "", ""),
        macros=_BARE_VALUE_MACRO,
    ),
    "gpt-oss": Family(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}",
        ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        ("", "<|end|><|start|>assistant", ""),
        answer_prefix="<|channel|>final<|message|>",
        macros="{# <|channel|>analysis<|message|> #}",
    ),
    "Mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ("[TOOL_CALLS]", "[ARGS]"),
        around_calls=("", "", ""),
        **_MISTRAL,
    ),
    "Mistral Nemo": Family(
        _JSON_CALL[:-1] + ', "id": "abcDEF123"}',
        ("[TOOL_CALLS]",),
        around_calls=("[TOOL_CALLS][", ", ", "]"),
        **_MISTRAL,
    ),
    "Llama 3": Family(
        _JSON_CALL.replace('"arguments"', '"parameters"'),
        ("<|python_tag|>",),
        around_calls=("", "; ", ""),
    ),
}


def create_chat_tokenizer(
    chat_template=HERMES.template, response_template=None, controls=(), words=()
):
    tokenizer = copy.deepcopy(train_tokenizer(257))
    tokenizer.chat_template, tokenizer.response_template = chat_template, response_template
    tokenizer.add_tokens(list(controls), special_tokens=True)
    tokenizer.add_tokens(list(words))
    return tokenizer


def create_reciting_engine(tokenizer, *texts, **capabilities):
    """Create an engine that generates one of `texts` per request, then the end token.

    The last text repeats for all later requests. `engine.prompts` records the decoded prompts.
    """
    fallback, state = np.zeros(len(tokenizer), np.float32), {"start": 0, "wanted": []}
    fallback[tokenizer.encode("< \n\t\r")] = -5
    fallback[tokenizer.encode(">")] = 1

    def compute_logits(token_ids):
        remaining = state["wanted"][max(len(token_ids) - state["start"], 0) :]
        return fallback + scripted.create_one_hot_logits(
            len(tokenizer), remaining[0] if remaining else 0
        )

    engine = scripted.create_engine(ScriptedBackend(tokenizer, compute_logits, **capabilities))
    prepare, engine.prompts, engine.texts = engine.prepare_choices, [], list(texts)

    def prepare_and_record(*args):
        requests = prepare(*args)
        # Skip the server's warm-up request.
        if (ids := requests[0].context.token_ids) != [0]:
            text = engine.texts.pop(0) if len(engine.texts) > 1 else engine.texts[0]
            state.update(start=len(ids), wanted=tokenizer.encode(text))
            engine.prompts.append(tokenizer.decode(ids))
        return requests

    engine.prepare_choices = prepare_and_record
    return engine
