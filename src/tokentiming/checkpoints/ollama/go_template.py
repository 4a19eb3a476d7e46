"""Translates an Ollama prompt template from Go's text/template language to a Jinja chat template.

The result renders text messages and thinking as Ollama's `template/template.go` does. `.Tools`
and `.ToolCalls` are always empty.
"""

import ast
import json
import re
from collections import ChainMap, deque
from dataclasses import dataclass
from itertools import batched, count

_STRING = r'"(?:\\.|[^"\\\n])*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?((?>{_STRING}|/\*.*?\*/|.)*?)(\s-)?\}}\}}", re.DOTALL)
# A ")" token includes its fields, as in ").Role".
_TOKEN = re.compile(rf"{_STRING}|:=|\)[.\w]*|[-$.\w]+|\S")
_WHITESPACE = " \t\r\n"

_OPERATORS = {"and": "and", "or": "or", "print": "~"}  # For any number of arguments.
_FUNCTIONS = {  # Keyed by name and argument count.
    ("not", 1): "(not {})",
    ("len", 1): "({} | length)",
    ("ne", 2): "({} != {})",
    ("lt", 2): "({} < {})",
    ("le", 2): "({} <= {})",
    ("gt", 2): "({} > {})",
    ("ge", 2): "({} >= {})",
    ("index", 2): "{}[{}]",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("currentDate", 0): "strftime_now('%Y-%m-%d')",
    ("yesterdayDate", 0): "strftime_now('%Y-%m-%d', -1)",
}
_THINKING_FIELDS = {  # Ollama enables thinking unless the request disables it.
    "IsThinkSet": "true",
    "Think": "(enable_thinking | default(true))",
    "ThinkLevel": "(reasoning_effort | default(''))",
}

# Consecutive messages of one role are merged, except for tool results.
_MERGE_MESSAGES = (
    "{% set state = namespace(merged=[], turns=[{}]) %}{% for m in messages %}"
    "{% set last = state.merged[-1] %}"
    "{% if last and last.Role == m.role != 'tool' %}"
    "{% set state.merged = state.merged[:-1]"
    " + [dict(last, Content=last.Content ~ '\\n\\n' ~ m.content)] %}"
    "{% else %}{% set state.merged = state.merged"
    " + [dict(Role=m.role, Content=m.content, Thinking=m.reasoning_content | default(''))] %}"
    "{% endif %}{% endfor %}"
)
# A template that uses .Messages runs once.
_FOR_WHOLE_CHAT = (
    "{% for root in [dict(Messages=state.merged, Response='', System=messages"
    " | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n'))] %}"
)
# Any other template runs once per turn of .System, .Prompt and .Response.
_FOR_EACH_TURN = (
    "{% for m in state.merged %}{% set turn = state.turns[-1] %}"
    "{% set field = dict(system='System', user='Prompt', assistant='Response')[m.Role] %}"
    "{% if field == 'System' and turn.Prompt or field in ('System', 'Prompt') and turn.Response %}"
    "{% set state.turns = state.turns + [{field: m.Content}] %}"
    "{% elif field %}{% set state.turns = state.turns[:-1] + [dict(turn, **{field: m.Content})] %}"
    "{% endif %}{% endfor %}{% for turn in state.turns %}{% set is_last_turn = loop.last %}"
    "{% set root = dict(dict(System='', Prompt='', Response=''), **turn) %}"
)


class GoTemplateError(ValueError):
    """The template is malformed, or uses syntax that has no translation."""


def translate_go_template(source: str) -> str:
    """Return the equivalent Jinja template, or raise `GoTemplateError`."""
    texts, actions = _split_actions(source)
    fields = {
        field
        for action in actions
        for token in action
        if token[0] in "$."
        for field in token.split(".")[1:]
    }
    is_per_turn = "Messages" not in fields
    if is_per_turn and "Response" not in fields:
        texts, actions = [*texts, ""], [*actions, [".Response"]]
    translator = _Translator(is_per_turn)
    body = translator.translate_text(texts[0])
    for action, text in zip(actions, texts[1:], strict=True):
        try:
            body += translator.translate_action(action) + translator.translate_text(text)
        except (LookupError, RecursionError, SyntaxError, ValueError) as error:
            raise GoTemplateError(f"the action {' '.join(action)[:80]!r}") from error
    if len(translator.blocks) > 1:
        raise GoTemplateError("a block without an end")
    loop = _FOR_EACH_TURN if is_per_turn else _FOR_WHOLE_CHAT
    return _MERGE_MESSAGES + loop + body + "{% endfor %}"


def build_failing_expression(message: str) -> str:
    """Return a Jinja expression that raises `message` when it is evaluated."""
    return f"raise_exception({_quote_string(message)})"


def _split_actions(source: str) -> tuple[list[str], list[list[str]]]:
    """Return the trimmed texts, and the tokens of each action between two texts."""
    parts = _ACTION.split(source)
    texts, actions = [parts[0]], []
    for trim_left, action, trim_right, text in batched(parts[1:], 4):
        texts[-1] = texts[-1].rstrip(_WHITESPACE) if trim_left else texts[-1]
        texts.append(text.lstrip(_WHITESPACE) if trim_right else text)
        actions.append([] if action.lstrip().startswith("/*") else _TOKEN.findall(action))
    if "{{" in texts[-1]:
        raise GoTemplateError("an unclosed action")
    return texts, actions


@dataclass
class _Block:
    end_tag: str
    variables: ChainMap[str, str]  # Jinja expressions by Go name, including "." and "$".


class _Translator:
    """Go variables become attributes of `state`, since Jinja's own do not outlive an iteration."""

    def __init__(self, is_per_turn: bool) -> None:
        self.blocks = [_Block("", ChainMap({".": "root", "$": "root"}))]
        self._is_per_turn, self._is_after_response = is_per_turn, False
        self._variable_ids = count()

    def translate_text(self, text: str) -> str:
        return self._emit_output(_quote_string(text)) if text else ""

    def translate_action(self, tokens: list[str]) -> str:
        match tokens:
            case []:
                return ""
            case ["end"] if len(self.blocks) > 1:
                return self.blocks.pop().end_tag
            case ["else", *condition] if condition[:1] in ([], ["if"]):
                self.blocks[-1].variables = self.blocks[-2].variables.new_child()
                return (
                    f"{{% elif {self._translate_pipeline(condition[1:])} %}}"
                    if condition
                    else "{% else %}"
                )
            case ["break" | "continue" as keyword]:
                return f"{{% {keyword} %}}"
            case ["if", *pipeline]:
                return f"{{% if {self._open_block(pipeline, 'endif')} %}}"
            case ["with", *pipeline]:
                value = self._open_block(pipeline, "endif")
                return self._declare_variable(".", value) + f"{{% if {value} %}}"
            case ["range", *rest]:
                return self._translate_range(rest)
            case [name, ":=", *pipeline]:
                return self._declare_variable(name, self._translate_pipeline(pipeline))
            case [name, "=", *pipeline]:
                variable = self.blocks[-1].variables[name]
                return f"{{% set {variable} = {self._translate_pipeline(pipeline)} %}}"
            case ["define" | "template" | "block" | "else" | "end" as keyword, *_]:
                raise ValueError(keyword)
        output = self._emit_output(self._translate_pipeline(tokens))
        self._is_after_response |= self._is_per_turn and ".Response" in tokens
        return output

    def _translate_range(self, tokens: list[str]) -> str:
        start = tokens.index(":=") + 1 if ":=" in tokens else 0
        names = [token for token in tokens[:start] if token.startswith("$")]
        tags = f"{{% for item in {self._open_block(tokens[start:], 'endfor')} %}}"
        values = ("item", "item", "loop.index0")
        return tags + "".join(map(self._declare_variable, [".", *reversed(names)], values))

    def _open_block(self, pipeline: list[str], end_keyword: str) -> str:
        value = self._translate_pipeline(pipeline)
        self.blocks.append(_Block(f"{{% {end_keyword} %}}", self.blocks[-1].variables.new_child()))
        return value

    def _declare_variable(self, name: str, value: str) -> str:
        self.blocks[-1].variables[name] = variable = f"state.v{next(self._variable_ids)}"
        return f"{{% set {variable} = {value} %}}"

    def _emit_output(self, expression: str) -> str:
        """The last turn ends at .Response, where the model continues."""
        condition = " if not is_last_turn" if self._is_after_response else ""
        return f"{{{{ {expression}{condition} }}}}"

    def _translate_pipeline(self, pipeline: list[str]) -> str:
        tokens = deque([*pipeline, ")"])
        expression = self._parse_pipeline(tokens)
        if tokens:
            raise ValueError("unbalanced parentheses")
        return expression

    def _parse_pipeline(self, tokens: deque[str]) -> str:
        """Consume `tokens` through the closing parenthesis."""
        piped: list[str] = []
        while True:
            function = tokens.popleft() if _is_function(tokens[0]) else None
            arguments = []
            while tokens[0][0] not in "|)":
                arguments.append(self._parse_operand(tokens))
            arguments += piped
            (expression,) = [_translate_call(function, arguments)] if function else arguments
            if (separator := tokens.popleft()) != "|":
                return _select_fields(expression, separator[1:])
            piped = [expression]

    def _parse_operand(self, tokens: deque[str]) -> str:
        token = tokens.popleft()
        if token == "(":
            return self._parse_pipeline(tokens)
        if token[0] in "$.":
            name, dot, fields = token.partition(".")
            return _select_fields(self.blocks[-1].variables[name or "."], dot + fields)
        if token[0] in '"`':
            return _quote_string(token[1:-1] if token[0] == "`" else ast.literal_eval(token))
        if _is_function(token):
            return _translate_call(token, [])
        return token if token in ("true", "false") else f"({int(token)})"


def _is_function(token: str) -> bool:
    return token.isidentifier() and token not in ("true", "false")


def _select_fields(value: str, fields: str) -> str:
    for field in filter(None, fields.split(".")):
        value = _THINKING_FIELDS.get(field) or f"{value}[{_quote_string(field)}]"
    return value


def _translate_call(function: str, arguments: list[str]) -> str:
    if function in _OPERATORS and arguments:
        return "(" + f" {_OPERATORS[function]} ".join(arguments) + ")"
    if function == "eq" and arguments:
        return f"({arguments[0]} in [{', '.join(arguments[1:])}])"
    if pattern := _FUNCTIONS.get((function, len(arguments))):
        return pattern.format(*arguments)
    # Most other functions format tools, in branches that never run.
    return build_failing_expression(
        f"the function {function!r} in the Ollama TEMPLATE is not supported"
    )


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
