"""The grammar of a turn: unconstrained thinking, then an answer or schema-conforming calls."""

import re
from collections.abc import Mapping

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.chat.argument_grammar import build_arguments_rule
from tokentiming.chat.formats import CallFormat, Format, Json
from tokentiming.chat.patterns import get_template_region
from tokentiming.chat.tools import ToolChoice
from tokentiming.decoding.lark import (
    ANY_TOKENS,
    LINE_BREAKS,
    SPACE,
    TEXT,
    LarkBuilder,
    join_alternatives,
)
from tokentiming.options import Options

_PLACEHOLDER_RULES = {"$id": "/[a-zA-Z0-9]{9}/", "$space": '" "'}


class TurnGrammar:
    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        self._lark, self._format = LarkBuilder(vocabulary), format

    def build_source(
        self, schemas: Mapping[str, Json], choice: ToolChoice, options: Options, is_thinking: bool
    ) -> str:
        """Return the Lark source. `schemas` maps each callable tool's name to its schema.

        `is_thinking` is whether the prompt ends inside a thinking block.
        """
        lark, format = self._lark, self._format
        allows_free_text = not options.is_constrained and choice.mode != "required"
        final_rules = [] if choice.mode == "required" else [self._build_answer_rule(options)]
        if format.calls:
            final_rules.append(
                self._build_calls_rule(format.calls, schemas, choice.parallel, allows_free_text)
            )
        elif format.shipped and (call := get_template_region(format.shipped, ["tool_calls"])):
            final_rules.append(f"{self._build_marker_rule(*call.openers)} {ANY_TOKENS}")
        if (thinking := format.thinking) is None:
            return lark.build_source(join_alternatives(final_rules))
        thinking_rule = (
            f"{lark.match_through_marker(thinking.closer)} {lark.match_marker(format.header)} "
            f"{LINE_BREAKS}"
        )
        body_rule = f"{thinking_rule} {join_alternatives(final_rules)}"
        # Allow an end token while thinking; otherwise the model may never stop.
        if allows_free_text:
            body_rule = join_alternatives([body_rule, TEXT])
        if is_thinking:
            return lark.build_source(body_rule)
        opener = self._build_scan_rule(thinking.openers, after_text=False)
        return lark.build_source(join_alternatives([f"{opener} {body_rule}", *final_rules]))

    def _build_answer_rule(self, options: Options) -> str:
        lark, text = self._lark, TEXT
        if options.json_schema is not None:
            text = lark.add_json_rule(options.json_schema)
        elif options.regex is not None:
            text = lark.add_regex_rule(options.regex)
        return (
            f"{self._build_marker_rule(*answer.openers)} {text}"
            if (answer := self._format.answer)
            else text
        )

    def _build_calls_rule(
        self, calls: CallFormat, schemas: Mapping[str, Json], parallel: bool, allows_free_text: bool
    ) -> str:
        """If `allows_free_text`, text may precede and follow the calls."""
        lark = self._lark
        call = lark.add_rule(
            join_alternatives(
                self._build_marker_rule(*(head.replace("$name", name) for head in calls.heads))
                + f" {build_arguments_rule(lark, calls.arguments, schema)}"
                for name, schema in schemas.items()
            )
            + f" {self._build_marker_rule(*calls.closers)}"
        )
        if calls.separator is not None:
            additional_calls = f"({self._build_marker_rule(calls.separator)} {call})*" * parallel
            call = f"{call} {additional_calls} {self._build_marker_rule(calls.list_end)}"
        opener = f"{SPACE} {self._build_marker_rule(*calls.openers)}"
        if allows_free_text:
            opener = self._build_scan_rule(calls.openers, calls.after_text)
        additional_calls = f"({lark.match_marker(self._format.header)} {opener} {call})*" * parallel
        return (
            f"{opener} {call} {additional_calls} "
            f"{TEXT if allows_free_text and calls.after_text else ''}"
        )

    def _build_scan_rule(self, markers: tuple[str, ...], after_text: bool) -> str:
        return join_alternatives(
            self._lark.match_through_marker(*marker.split(), after_text=after_text)
            for marker in markers
        )

    def _build_marker_rule(self, *markers: str) -> str:
        alternatives = [self._expand_placeholders(marker) for marker in markers if marker]
        if not alternatives:
            return ""
        return join_alternatives(alternatives) + "?" * ("" in markers)

    def _expand_placeholders(self, marker: str) -> str:
        parts = re.split(r"(\$id|\$space)", marker)
        return " ".join(
            _PLACEHOLDER_RULES.get(part) or self._lark.match_marker(*part.split(" "))
            for part in parts
        )
