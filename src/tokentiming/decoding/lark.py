"""Builds grammars in llguidance's Lark syntax. `add_*` and `match_*` return rule expressions."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.decoding.schemas import to_enforceable_schema

TEXT = "TEXT?"  # any text without control tokens
SPACE = "SPACE?"  # bounded, or a small model could generate only whitespace
LINE_BREAKS = r"/\n\n?/?"
MARKER_WHITESPACE = r"[ \t\r\n]{0,16}"  # a regex for the whitespace allowed in a marker
ANY_TOKENS = "<[*]>*"
_PARAMETER_BITS = 64
_TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \t\r\n]{1,4}/"]


class LarkBuilder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._control_ids = vocabulary.control_ids
        self._definitions: list[str] = []
        self._rule_names: dict[str, str] = {}

    def build_source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions, *_TERMINALS])

    def reserve_rule_name(self) -> str:
        """Return a name for a rule that may be recursive. Pass it to `define_rule`."""
        name = self._rule_names[f"reserved {len(self._rule_names)}"] = f"r{len(self._rule_names)}"
        return name

    def define_rule(self, name: str, body: str, lazy: bool = False) -> None:
        self._definitions.append(f"{name}{'[lazy]' * lazy}: {body}")

    def add_rule(self, body: str, lazy: bool = False) -> str:
        if (key := f"{lazy} {body}") not in self._rule_names:
            name = self._rule_names[key] = self.reserve_rule_name()
            self.define_rule(name, body, lazy)
        return self._rule_names[key]

    def add_json_rule(self, schema: Mapping[str, Any]) -> str:
        return self.add_rule(f"%json {json.dumps(to_enforceable_schema(schema).schema)}")

    def add_regex_rule(self, pattern: str) -> str:
        return self.add_rule(f"/{regex_to_lark(pattern, use_ascii='')}/")

    def match_marker(self, *words: str) -> str:
        """Match `words` with optional whitespace between. A control token's name matches its id."""
        return f" {SPACE} ".join(map(self._match_word, words))

    def match_through_marker(
        self, *words: str, quantifier: str = "*", after_text: bool = True
    ) -> str:
        """Match any text through the first occurrence of the marker `words`.

        `quantifier` is the regex quantifier for that text. If `after_text` is False, match only the
        marker, which takes precedence over free text that starts with it. Both forms accept a
        control token either by id or as the text of its name.
        """
        pattern = MARKER_WHITESPACE.join(regex_to_lark(_escape_regex(word)) for word in words)
        prefix_pattern = f"(?s:.{quantifier})" if after_text else MARKER_WHITESPACE
        text_rule = self.add_rule(f"/{prefix_pattern}{pattern}/", lazy=True)
        if not any(name in word for name in self._control_ids for word in words):
            return text_rule
        text = SPACE if not after_text else TEXT if quantifier == "*" else f"/{prefix_pattern}/"
        return join_alternatives([text_rule, f"{text} {self.match_marker(*words)}"])

    def match_in_any_order(self, required: list[str], optional: list[str]) -> str:
        """Match each `required` rule once and each `optional` rule at most once, in any order.

        Each rule takes one parameter bit, so with over _PARAMETER_BITS rules the order is fixed.
        """
        rules = required + optional
        if not 0 < len(rules) <= _PARAMETER_BITS:
            return " ".join([*required, *(f"({rule})?" for rule in optional)])
        name = self.reserve_rule_name()
        alternatives = [
            f"{rule} {name}::set_bit({n}) %if bit_clear({n})" for n, rule in enumerate(rules)
        ]
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.define_rule(f"{name}::_", "\n  | ".join([end, *alternatives]))
        return f"{name}::0x0"

    def _match_word(self, word: str) -> str:
        names = sorted([name for name in self._control_ids if name in word], key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names))})", word) if names else [word]
        return " ".join(
            f"<[{self._control_ids[part]}]>" if index % 2 else quote_literal(part)
            for index, part in enumerate(parts)
        )


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def join_alternatives(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _escape_regex(text: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)
