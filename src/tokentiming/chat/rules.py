"""Constraints on a request's turns: a grammar during decoding, and validation afterwards."""

import json

from tokentiming.chat.formats import Format, Json, JsonObject
from tokentiming.chat.tools import Tool, ToolChoice
from tokentiming.chat.turn_grammar import TurnGrammar
from tokentiming.decoding.grammar import Grammar
from tokentiming.decoding.sampler import LogitsProcessor
from tokentiming.decoding.schemas import require_constraining_schema, to_enforceable_schema
from tokentiming.engine.engine import Engine
from tokentiming.errors import InputError, SchemaViolationError
from tokentiming.options import Options

MAX_SCHEMA_BYTES = 64 << 10  # total for all enforced tool schemas
_ANY_OBJECT_SCHEMA = {"type": "object"}


class TurnConstraints:
    def __init__(
        self,
        engine: Engine,
        format: Format,
        tools: list[Tool],
        choice: ToolChoice,
        options: Options,
        is_thinking: bool,  # whether the prompt ends inside a thinking block
    ) -> None:
        """`tools` are the callable tools. If no constraint applies, no token is masked."""
        self.allows_parallel_calls, self._options = choice.parallel, options
        is_call_required, schema = choice.mode == "required", options.json_schema
        enforced_schemas = {
            tool.name: _get_arguments_schema(tool)
            for tool in tools
            if tool.strict or is_call_required
        }
        if (schema_bytes := len(json.dumps(enforced_schemas))) > MAX_SCHEMA_BYTES:
            raise InputError(
                f"The schemas in tools have {schema_bytes} bytes; the limit is {MAX_SCHEMA_BYTES}."
            )
        if is_call_required and options.min_tokens:
            raise InputError("min_tokens could forbid the end of a demanded call; set it to 0.")
        if schema is not None:
            require_constraining_schema(schema)
        is_json = format.calls is not None and format.calls.arguments == JsonObject()
        self._allowed_tool_names = (
            {tool.name for tool in tools} if enforced_schemas or choice.names else None
        )
        self._answer_schema = (
            None if schema is None or to_enforceable_schema(schema).is_exact else schema
        )
        self._call_schemas = {
            name: arguments
            for name, arguments in enforced_schemas.items()
            if not (is_json and to_enforceable_schema(arguments).is_exact)
        }
        self._grammar: Grammar | None = None
        if self._allowed_tool_names or options.is_constrained:
            schemas = {
                tool.name: enforced_schemas.get(tool.name, _ANY_OBJECT_SCHEMA) for tool in tools
            }
            builder = TurnGrammar(engine.target.vocabulary, format)
            source = builder.build_source(schemas, choice, options, is_thinking)
            constraints = {
                "tools": self._allowed_tool_names,
                "json_schema": schema,
                "regex": options.regex,
            }
            name = " or ".join(name for name, value in constraints.items() if value is not None)
            self._grammar = engine.grammars.compile_grammar(name, source)

    def create_processors(self, prompt_token_count: int) -> list[LogitsProcessor]:
        grammar, end_token_ids = self._grammar, self._options.end_token_ids
        return [grammar.create_constraint(end_token_ids, prompt_token_count)] if grammar else []

    def validate_call(self, name: str, arguments: str) -> None:
        if self._allowed_tool_names is not None and name not in self._allowed_tool_names:
            raise SchemaViolationError(f"The model called {name[:130]!r}, which it may not call.")
        if self._grammar and name in self._call_schemas:
            self._grammar.validate_json(self._call_schemas[name], arguments)

    def validate_answer(self, text: str) -> None:
        if self._grammar and self._answer_schema is not None:
            self._grammar.validate_json(self._answer_schema, text)


def _get_arguments_schema(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}
