"""The grammar of one tool's arguments in the model's syntax.

For non-JSON syntaxes it enforces names, types and enums. The other schema keywords are validated
when the call is complete.
"""

import json
from typing import Any

from tokentiming.chat.formats import BareKeys, Json, JsonObject, TaggedArguments
from tokentiming.chat.tools import get_declared_types
from tokentiming.decoding.lark import SPACE, LarkBuilder, join_alternatives, quote_literal
from tokentiming.decoding.schema_relaxation import resolve_schema_reference
from tokentiming.decoding.schemas import to_enforceable_schema
from tokentiming.errors import InputError, summarize_error

_SCALAR_TYPES = ("integer", "number", "boolean", "null")
_NUMERIC_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def build_arguments_rule(
    lark: LarkBuilder, syntax: JsonObject | BareKeys | TaggedArguments, schema: Json
) -> str:
    if isinstance(syntax, JsonObject):
        return lark.add_json_rule(schema)
    root = to_enforceable_schema(schema).schema
    try:
        if isinstance(syntax, TaggedArguments):
            return _TagRuleBuilder(lark, syntax, root).build_arguments_rule()
        return _BareKeyRuleBuilder(lark, syntax.quote, root).build_value_rule(root)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"A schema in tools is malformed ({summarize_error(error)}); correct it."
        ) from error


class _RuleBuilder:
    """Builds one rule per schema node, regardless of how often the node is referenced."""

    def __init__(self, lark: LarkBuilder, root: Json) -> None:
        self._lark, self._root = lark, root
        self._rule_names: dict[int, str] = {}

    def build_value_rule(self, unresolved_node: Any) -> str:
        node = resolve_schema_reference(unresolved_node, self._root)
        if id(node) not in self._rule_names:
            name = self._rule_names[id(node)] = self._lark.reserve_rule_name()
            schema = {} if isinstance(node, bool) else node
            if "$ref" in schema:
                raise LookupError(f"{schema['$ref']} leads nowhere")
            self._lark.define_rule(name, self._build_rule_body(schema))
        return self._rule_names[id(node)]

    def _build_rule_body(self, node: Json) -> str:
        raise NotImplementedError


class _TagRuleBuilder(_RuleBuilder):
    """The rule for a value includes its closing tag."""

    def __init__(self, lark: LarkBuilder, tags: TaggedArguments, root: Json) -> None:
        super().__init__(lark, root)
        self._tags = tags

    def build_arguments_rule(self) -> str:
        properties, required, additional_schema = _get_object_fields(
            resolve_schema_reference(self._root, self._root)
        )
        opener = self._tags.opener
        if additional_schema is not False and not properties:
            key_prefix, key_suffix = opener.split("$key")
            key = (
                rf'{self._build_marker_rule(key_prefix)} /[^<>"\n]{{1,64}}/ '
                rf"{self._build_marker_rule(key_suffix)}"
            )
            return f"({SPACE} {key} {self.build_value_rule(additional_schema)})*"
        members = {
            key: (
                f"{SPACE} {self._build_marker_rule(opener.replace('$key', key))} "
                f"{self.build_value_rule(schema)}"
            )
            for key, schema in properties.items()
        }
        required_members = [members.pop(key) for key in dict.fromkeys(required)]
        return self._lark.match_in_any_order(required_members, list(members.values()))

    def _build_rule_body(self, node: Json) -> str:
        closer = self._build_marker_rule(self._tags.closer)
        if enum_values := _get_enum_values(node):
            literals = (
                value if isinstance(value, str) else json.dumps(value) for value in enum_values
            )
            return join_alternatives(f"{quote_literal(text)} {closer}" for text in literals)
        if (types := get_declared_types(node, self._root)) and "string" not in types:
            definitions = {key: self._root.get(key, {}) for key in ("$defs", "definitions")}
            standalone_schema = definitions | node if "$ref" in json.dumps(node) else node
            return f"{self._lark.add_json_rule(standalone_schema)} {closer}"
        if branches := _get_branches(node):
            return join_alternatives(map(self.build_value_rule, branches))
        min_length, max_length = int(node.get("minLength", 0)), node.get("maxLength")
        if not min_length and max_length is None:
            return self._lark.match_through_marker(self._tags.closer.strip())
        quantifier = f"{{{min_length},{'' if max_length is None else int(max_length)}}}"
        return self._lark.match_through_marker(self._tags.closer, quantifier=quantifier)

    def _build_marker_rule(self, marker: str) -> str:
        return self._lark.match_marker(*marker.split(" "))


class _BareKeyRuleBuilder(_RuleBuilder):
    def __init__(self, lark: LarkBuilder, quote: str, root: Json) -> None:
        super().__init__(lark, root)
        self._quote_rule = lark.match_marker(quote)
        self._string_rule = f"{self._quote_rule} {lark.match_through_marker(quote)}"

    def _build_rule_body(self, node: Json) -> str:
        if enum_values := _get_enum_values(node):
            return join_alternatives(map(self._build_constant_rule, enum_values))
        if branches := _get_branches(node):
            return join_alternatives(map(self.build_value_rule, branches))
        types = get_declared_types(node, self._root) or {
            *_SCALAR_TYPES,
            "string",
            "array",
            "object",
        }
        return join_alternatives(
            self._build_type_rule(json_type, node) for json_type in sorted(types)
        )

    def _build_type_rule(self, json_type: str, node: Json) -> str:
        if json_type == "string":
            return self._string_rule
        if json_type == "array":
            item = self.build_value_rule(node.get("items", True))
            return f'"[" ({item} ("," {item})*)? "]"'
        if json_type == "object":
            return f'"{{" {self._build_members_rule(node)} "}}"'
        return self._lark.add_json_rule(
            {"type": json_type} | {key: node[key] for key in _NUMERIC_KEYWORDS if key in node}
        )

    def _build_members_rule(self, node: Json) -> str:
        properties, required, additional_schema = _get_object_fields(node)
        if additional_schema is not False and not properties:
            member = rf'/[^\s,:{{}}\[\]<]{{1,64}}/ ":" {self.build_value_rule(additional_schema)}'
            return f'({member} ("," {member})*)?'
        # Iterate from the last key. `tail_rule` matches the remaining members after an earlier
        # member; `head_rule` matches them at the start of the object.
        tail_rule = head_rule = ""
        # Order the keys as the chat template does.
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{quote_literal(key + ':')} {self.build_value_rule(properties[key])}"
            leading_rule = f"{member} {tail_rule}"
            if key not in required:
                leading_rule = (
                    join_alternatives([leading_rule, head_rule])
                    if head_rule
                    else f"({leading_rule})?"
                )
            head_rule = self._lark.add_rule(leading_rule)
            tail_rule = self._lark.add_rule(
                f'("," {member}){"?" * (key not in required)} {tail_rule}'
            )
        return head_rule

    def _build_constant_rule(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote_rule} {quote_literal(value)} {self._quote_rule}"
        return quote_literal(json.dumps(value))


def _get_object_fields(node: Json) -> tuple[Json, list[str], Any]:
    """Return an object schema's properties, required keys and schema for additional keys."""
    required = list(node.get("required", ()))
    additional_schema = node.get("additionalProperties", True)
    properties = dict(node.get("properties", {}))
    properties |= {key: additional_schema for key in required if key not in properties}
    return (
        properties,
        required,
        next(iter(node.get("patternProperties", {}).values()), additional_schema),
    )


def _get_enum_values(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _get_branches(node: Json) -> list[Any]:
    """Return the `anyOf` or `oneOf` branches. `allOf` is approximated by its first subschema."""
    return list(node.get("anyOf") or node.get("oneOf") or node.get("allOf", ())[:1])
