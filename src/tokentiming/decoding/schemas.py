"""Converts a JSON schema to one that llguidance can enforce, or raises `InputError`."""

import json
from collections.abc import Mapping
from typing import Any

from tokentiming.decoding.schema_relaxation import RelaxedSchema, resolve_json_pointer
from tokentiming.errors import InputError

MAX_DEPTH = 256  # of objects and arrays in a schema, counted through references
_MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles
_LITERALS = {"const", "enum"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ANNOTATIONS = {
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "title",
    "description",
    "default",
    "examples",
}
_KEYWORDS = {
    "type",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "format",
    "pattern",
    "required",
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "prefixItems",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "uniqueItems",
    "propertyNames",
    *_LITERALS,
    *_BOUNDS,
}
# With unbounded whitespace, a small model could generate only that until the context is full.
_GUIDANCE_SETTINGS = {"whitespace_pattern": r"[ \t\r\n]{1,24}", "coerce_one_of": True}


def require_constraining_schema(schema: Mapping[str, Any]) -> None:
    """Reject a `schema` that accepts any value and probably wraps the intended schema."""
    for wrapper in ("schema", "json_schema"):
        if isinstance(schema.get(wrapper), Mapping):
            raise InputError(f"json_schema has a key {wrapper!r}; give the schema inside it alone.")
    if (keys := schema.keys() - _ANNOTATIONS) and not keys & _KEYWORDS:
        raise InputError(
            f"json_schema has no keyword that constrains the output, only {min(keys, key=str)!r}; "
            "give it a type."
        )


def to_enforceable_schema(schema: Mapping[str, Any]) -> RelaxedSchema:
    _SchemaInspector().measure_height(schema, schema, depth=0, is_literal=False)
    try:
        relaxed = RelaxedSchema(json.loads(json.dumps(dict(schema), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON ({error}); give a plain dict.") from error
    # llguidance's "lenient" setting would silently ignore unsupported keywords.
    guidance = relaxed.schema.get("x-guidance")
    overrides = guidance if isinstance(guidance, dict) else {}
    relaxed.schema["x-guidance"] = _GUIDANCE_SETTINGS | overrides | {"lenient": False}
    return relaxed


class _SchemaInspector:
    """Visits each schema node once, and rejects excessive depth and inexact numbers."""

    def __init__(self) -> None:
        self._heights: dict[tuple[int, bool], int] = {}

    def measure_height(self, node: Any, root: Any, depth: int, is_literal: bool) -> int:
        """Return the height of `node`, whose references resolve against `root`."""
        if not isinstance(node, Mapping | list | tuple):
            if (
                is_literal
                and isinstance(node, int | float)
                and abs(node) > _MAX_EXACT_INTEGER - isinstance(node, float)
            ):
                raise InputError(
                    "json_schema has an integer beyond 2**53, which would be rounded; make that "
                    "value a string, or omit that bound."
                )
            return 0
        if (key := (id(node), is_literal)) not in self._heights and depth <= MAX_DEPTH:
            self._heights[key] = 0  # a cyclic reference adds no height
            child_heights = [
                self.measure_height(child, child_root, depth + 1, is_child_literal)
                for child, child_root, is_child_literal in _list_children(node, root, is_literal)
            ]
            self._heights[key] = max(child_heights, default=0) + 1
        if depth + self._heights.get(key, 0) > MAX_DEPTH:
            raise InputError(
                f"json_schema is over {MAX_DEPTH} levels deep, counted through $ref; flatten it."
            )
        return self._heights[key]


def _list_children(node: Any, root: Any, is_literal: bool) -> list[tuple[Any, Any, bool]]:
    if not isinstance(node, Mapping):
        return [(item, root, is_literal) for item in node]
    root = node if isinstance(node.get("$id"), str) else root
    children = [
        (value, root, is_literal or key in _LITERALS or _is_exact_bound(key, value))
        for key, value in node.items()
    ]
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#/"):
        children.append((resolve_json_pointer(reference, root, None), root, False))
    return children


def _is_exact_bound(key: str, value: Any) -> bool:
    """Whether the bound must be exact. A float such as a maximum of 1e308 may be rounded."""
    if key not in _BOUNDS or not isinstance(value, int | float):
        return False
    return isinstance(value, int) or (value < 0 if "aximum" in key else value > 0)
