"""Declarative descriptions of the markup that models use for thinking and tool calls.

The parser's patterns and the tool call grammar are both derived from them. In a marker, a space
matches short optional whitespace, `$space` exactly one space, `$name` the tool name, and `$id` the
call id.
"""

from dataclasses import dataclass
from typing import Any

type Json = dict[str, Any]


@dataclass(frozen=True)
class Region:
    openers: tuple[str, ...]
    closer: str


@dataclass(frozen=True)
class JsonObject:
    """Arguments as JSON."""


@dataclass(frozen=True)
class BareKeys:
    """Arguments as JSON, but with unquoted keys, and unescaped strings delimited by `quote`."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is between tags. Strings are unquoted, so only the schema determines types."""

    opener: str  # contains `$key`
    closer: str


@dataclass(frozen=True)
class CallFormat:
    """A call is an opener, a head, arguments and a closer. Each tuple lists alternatives."""

    name: str
    openers: tuple[str, ...]
    heads: tuple[str, ...]
    closers: tuple[str, ...] = ("",)
    arguments: JsonObject | BareKeys | TaggedArguments = JsonObject()
    # If calls form a list, this replaces the opener of each call after the first.
    separator: str | None = None
    list_end: str = ""
    # If False, a call is valid only at the start of a message.
    after_text: bool = True
    # Delimits a complete JSON call whose keys may be in any order.
    unordered: Region | None = None
    # Tokens that end a turn with tool calls.
    end_tokens: tuple[str, ...] = ()
    # The call id length that the template requires.
    id_length: int | None = None


@dataclass(frozen=True)
class Format:
    """The markup of one model's turn."""

    thinking: Region | None = None
    calls: CallFormat | None = None
    answer: Region | None = None  # set if the answer has its own markers
    header: str = ""  # precedes each part except the first
    # The checkpoint's own response template, which the parser uses if set.
    shipped: Json | None = None
    strips_space_after_thinking: bool = True

    @property
    def call_end_tokens(self) -> tuple[str, ...]:
        return self.calls.end_tokens if self.calls else ()

    @property
    def part_markers(self) -> str:
        """The concatenated markup that delimits the thinking and the answer."""
        regions = filter(None, (self.thinking, self.answer))
        return self.header + "".join("".join((*part.openers, part.closer)) for part in regions)


THINKING_FORMATS = (
    Format(Region(("<think>",), "</think>")),
    Format(Region(("[THINK]",), "[/THINK]")),
    Format(Region(("<seed:think>",), "</seed:think>")),
    Format(Region(("<|channel>thought",), "<channel|>")),
    Format(
        Region(("<|channel|>analysis<|message|>",), "<|end|>"),
        answer=Region(
            (
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|> json<|message|>",
                "<|channel|>commentary<|message|>",
            ),
            "<|end|>",
        ),
        header="<|start|>assistant",
    ),
)

_HEAD_SUFFIXES = (' : "$name" , "arguments" : ', ' : "$name" , "parameters" : ')
_JSON_HEADS = tuple(' { "name"' + suffix for suffix in _HEAD_SUFFIXES)
HERMES = CallFormat(
    "Hermes",
    ("<tool_call>",),
    _JSON_HEADS,
    (" } </tool_call>",),
    unordered=Region(("<tool_call>",), "</tool_call>"),
)
BARE_JSON = CallFormat(
    "Llama 3",
    ('{ "name"', '<|python_tag|> { "name"', '{ "type" : "function" , "name"'),
    _HEAD_SUFFIXES,
    (" } ;", " }"),
    after_text=False,
    end_tokens=("<|eom_id|>",),
)
CALL_FORMATS = (
    HERMES,
    CallFormat(
        "Qwen3-Coder",
        ("<tool_call>",),
        (" <function=$name>",),
        (" </function> </tool_call>",),
        TaggedArguments("<parameter=$key>\n", "\n</parameter>"),
    ),
    CallFormat(
        "Seed",
        ("<seed:tool_call>",),
        (" <function=$name>",),
        (" </function> </seed:tool_call>",),
        TaggedArguments("<parameter=$key>", "</parameter>"),
    ),
    CallFormat(
        "GLM",
        ("<tool_call>",),
        (" $name",),
        (" </tool_call>",),
        TaggedArguments("<arg_key>$key</arg_key> <arg_value>", "</arg_value>"),
        end_tokens=("<|observation|>", "<|user|>"),
    ),
    CallFormat(
        "MiniMax M2",
        ("<minimax:tool_call>",),
        (' <invoke name="$name">',),
        (" </invoke>",),
        TaggedArguments('<parameter name="$key">', "</parameter>"),
        separator="",
        list_end=" </minimax:tool_call>",
    ),
    CallFormat(
        "Gemma 4",
        ("<|tool_call>",),
        ("call:$name",),
        (" <tool_call|>",),
        BareKeys('<|"|>'),
        end_tokens=("<|tool_response>",),
    ),
    CallFormat(
        "gpt-oss",
        (
            " to=functions.",
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
        ),
        tuple(
            f"$name{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|> json", "$spacejson", "$spacecode", "")
        ),
        ("<|end|>", ""),
        after_text=False,
        end_tokens=("<|call|>",),
    ),
    CallFormat(
        "Mistral", ("[TOOL_CALLS]",), ("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"), id_length=9
    ),
    CallFormat(
        "Mistral Nemo",
        ("[TOOL_CALLS] [",),
        _JSON_HEADS,
        (' , "id" : "$id" }', " }"),
        separator=" ,",
        list_end=" ]",
        id_length=9,
    ),
    BARE_JSON,
)
