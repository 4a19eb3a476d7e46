"""The tools of a request, and which of them the model may or must call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokentiming.chat.formats import Json
from tokentiming.decoding.schema_relaxation import resolve_json_pointer

_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False

    @property
    def definition(self) -> Json:
        """The tool in chat template format. Some templates require description and parameters."""
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    # If set, only these tools may be called.
    names: tuple[str, ...] | None = None
    parallel: bool = True


def get_json_type(value: Any) -> str | None:
    return _JSON_TYPES.get(type(value))


def get_argument_types(schema: Json) -> dict[str, set[str]]:
    """Map each argument to its allowed JSON types. An empty set means that none is declared."""
    types: dict[str, set[str]] = {}
    for subschema in collect_subschemas(schema, schema):
        if isinstance(properties := subschema.get("properties"), Mapping):
            for key, member in properties.items():
                types.setdefault(key, set()).update(get_declared_types(member, schema))
    return types


def get_declared_types(node: Any, root: Json) -> set[str]:
    type_names: list[Any] = []
    for subschema in collect_subschemas(node, root):
        type_names += to_list(subschema.get("type"))
        type_names += map(get_json_type, to_list(subschema.get("enum")))
        type_names += [get_json_type(subschema["const"])] if "const" in subschema else []
        type_names += ["null"] if subschema.get("nullable") else []
    return {name for name in type_names if isinstance(name, str)}


def collect_subschemas(node: Any, root: Json) -> list[Mapping[str, Any]]:
    """Return `node` and all schemas that it references or combines, transitively."""
    subschemas: dict[int, Mapping[str, Any]] = {}
    pending = [node]
    while pending:
        if isinstance(subschema := pending.pop(), Mapping) and id(subschema) not in subschemas:
            subschemas[id(subschema)] = subschema
            pending.append(resolve_json_pointer(str(subschema.get("$ref")), root, None))
            pending += [
                branch
                for key in ("anyOf", "oneOf", "allOf")
                for branch in to_list(subschema.get(key))
            ]
    return list(subschemas.values())


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
