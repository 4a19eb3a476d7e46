"""Rewrites the JSON schema keywords that pydantic generates and llguidance does not support.

If no equivalent grammar exists, the schema is relaxed, and the finished output must be validated.
"""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_SCHEMA_KEYWORDS = {"items", "additionalProperties"}
_SCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_UNCONSTRAINED_FORMATS = {"path", "file-path", "directory-path", "password", "binary"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LOOKAROUND = re.compile(r"\(\?<?[=!](?:[^()\\]|\\.){0,128}\)")
_MAX_COPIED_BYTES = 1 << 18  # nested copies would otherwise grow without bound


class RelaxedSchema:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.is_exact = True
        self._root, self._copied_bytes = schema, 0
        self.schema: dict[str, Any] = self._relax_node(schema)

    def _relax_node(self, original: Any) -> Any:
        if not isinstance(original, Mapping):
            return original
        node = dict(original)
        for key, value in original.items():
            if key in _SCHEMA_KEYWORDS:
                node[key] = self._relax_node(value)
            elif key in _SCHEMA_LIST_KEYWORDS and isinstance(value, list | tuple):
                node[key] = list(map(self._relax_node, value))
            elif key in _SCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
                node[key] = {name: self._relax_node(member) for name, member in value.items()}
        self._relax_string_keywords(node)
        self._relax_property_names(node)
        self._relax_one_of(node)
        self.is_exact &= not node.pop("uniqueItems", False)
        return node

    def _relax_string_keywords(self, node: dict[str, Any]) -> None:
        if (format_name := str(node.get("format"))) in _UNCONSTRAINED_FORMATS:
            del node["format"]
        elif re.fullmatch(r"uuid\d", format_name) and "pattern" not in node:
            node["pattern"] = _UUID.replace("V", node.pop("format")[-1])
        if isinstance(pattern := node.get("pattern"), str) and _LOOKAROUND.search(pattern):
            node["pattern"], self.is_exact = _LOOKAROUND.sub("", pattern), False

    def _relax_property_names(self, node: dict[str, Any]) -> None:
        name_schema = resolve_schema_reference(node.pop("propertyNames", True), self._root)
        if name_schema in (True, {}, {"type": "string"}):
            return
        allowed_names = (
            name_schema.get("enum", [name_schema.get("const")])
            if isinstance(name_schema, Mapping)
            else None
        )
        is_list = isinstance(allowed_names, list) and all(
            isinstance(name, str) for name in allowed_names
        )
        value_schema = node.get("additionalProperties", True)
        if is_list and self._copied_bytes <= _MAX_COPIED_BYTES:
            self._copied_bytes += len(allowed_names or ()) * len(json.dumps(value_schema))
        is_plain = not node.keys() & {"properties", "patternProperties"}
        if is_list and is_plain and self._copied_bytes <= _MAX_COPIED_BYTES:
            node["properties"] = dict.fromkeys(allowed_names or (), value_schema)
            node["additionalProperties"] = False
            self.is_exact &= name_schema.keys() <= {"enum", "const", "type", "title", "description"}
        else:
            self.is_exact = False

    def _relax_one_of(self, node: dict[str, Any]) -> None:
        if "oneOf" not in node:
            return
        self.is_exact = False  # a value may match two branches
        match node.pop("discriminator", None), node["oneOf"]:
            # pydantic requires the tag, even if it has a default.
            case {"propertyName": tag}, list(branches):
                node["oneOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in branches]


def resolve_schema_reference(node: Any, root: Any) -> Any:
    """Follow the `$ref` chain of `node` in `root`. Without `$ref`, return `node` unchanged."""
    visited = set()
    while isinstance(node, Mapping) and (pointer := str(node.get("$ref"))) not in visited:
        visited.add(pointer)
        node = resolve_json_pointer(pointer, root, node)
    return node


def resolve_json_pointer(pointer: str, root: Any, default: Any) -> Any:
    """Return the value at `pointer`, or `default` if it is invalid, which llguidance reports."""
    if pointer != "#" and not pointer.startswith("#/"):
        return default
    try:
        for segment in unquote(pointer).split("/")[1:]:
            name = segment.replace("~1", "/").replace("~0", "~")
            root = root[name] if isinstance(root, Mapping) else root[int(name)]
    except (LookupError, TypeError, ValueError):
        return default
    return root
