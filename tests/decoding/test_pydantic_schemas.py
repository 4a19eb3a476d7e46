"""Schemas of common pydantic types compile, and generation yields a valid value or an error."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, TypeAdapter

from tests.support import scripted
from tests.support.formats import create_reciting_engine
from tests.support.scripted import create_random_backend
from tests.support.tokenizers import train_tokenizer
from tokentiming import InputError
from tokentiming.decoding.schemas import to_enforceable_schema
from tokentiming.errors import SchemaViolationError

pytestmark = pytest.mark.slow

UUID_JSON = '"12345678-1234-4234-8234-123456789abc"'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: bool = False


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: bool = False


class Side(enum.Enum):
    LEFT, RIGHT = "left", "right"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
OVERLAPPING_SCHEMA = {
    "oneOf": [{"type": "integer", "minimum": 5}, {"type": "integer", "maximum": 7}]
}


def generate_with_schema(schema, text, **options):
    engine = create_reciting_engine(train_tokenizer(257), text)
    return engine.generate("A", json_schema=schema, max_tokens=99, method="none", **options).text


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (set[int], "[2, 1]"),
        (frozenset[Literal["a", "b"]], '["b"]'),
        (Path, '"a/b.txt"'),
        (SecretStr, '"x"'),
        (dict[Literal["a", "b"], int], '{"b": 1}'),
        (dict[Side, Path], '{"left": "a", "right": "b"}'),
        (dict[uuid.UUID, int], f"{{{UUID_JSON}: 1}}"),
        (Pet, '{"kind": "dog", "age": true}'),
        (Decimal, '"1.50"'),
        (UUID4, UUID_JSON),
        (tuple[datetime.date, bytes], '["2027-01-08", "a"]'),
    ],
    ids=str,
)
def test_valid_value_is_generated_unchanged(kind, text):
    assert generate_with_schema(TypeAdapter(kind).json_schema(), text) == text


@pytest.mark.parametrize("kind", [dict[Literal["a", "b"], bool], dict[Side, None], Pet, UUID4])
def test_random_logits_yield_valid_value(kind):
    engine = scripted.create_engine(create_random_backend(train_tokenizer(257)))
    adapter = TypeAdapter(kind)
    for seed in range(4):
        result = engine.generate("A", json_schema=adapter.json_schema(), temperature=3, seed=seed)
        adapter.validate_json(result.text)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "named"),
    [
        (TypeAdapter(set[int]).json_schema(), "[1, 2]", "[1, 1]", "uniqueItems"),
        (OVERLAPPING_SCHEMA, "9", "6", "oneOf"),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}', "maxLength"),
        ({"type": "string", "pattern": "^(?!no)[a-z]+$"}, '"yes"', '"not"', "pattern"),
    ],
)
@pytest.mark.parametrize("thought", ["", "<think>[1, 1]</think>\n"])
def test_keywords_without_grammar_support_are_validated_after_generation(
    schema, good, bad, named, thought
):
    options = {"unconstrained": [("<think>", "</think>")]}
    assert generate_with_schema(schema, thought + good, **options) == thought + good
    with pytest.raises(SchemaViolationError, match=named):
        generate_with_schema(schema, thought + bad, **options)


@pytest.mark.parametrize("more", [{}, {"x-guidance": {"lenient": True}}])
@pytest.mark.parametrize("rule", [{"format": "ipvanyaddress"}, {"not": {"const": "a"}}])
def test_keywords_neither_enforced_nor_validated_are_rejected(rule, more):
    with pytest.raises(InputError, match="json_schema cannot be used"):
        generate_with_schema({"type": "string"} | rule | more, '"a"')


@pytest.mark.parametrize(
    ("passages", "prompt", "text"),
    [
        ([("<a>", "</a>"), ("<b>", "</b>")], "A", "<b>x</b><a>y</a>\n7"),
        ([("<a>", "</a>")], "A<a>\n", "x</a>7"),
        ([("", "So:")], "A", "Free. So:7"),
        ([("<call>", "")], "A", "<call>anything"),
    ],
)
def test_constraint_applies_only_outside_unconstrained_spans(passages, prompt, text):
    engine = create_reciting_engine(train_tokenizer(257), text.replace("7", "x"))
    for constraint in ({"regex": "7"}, {"json_schema": {"const": 7}}):
        assert (
            engine.generate(prompt, unconstrained=passages, method="none", **constraint).text
            == text
        )


def test_nested_property_names_do_not_expand_without_bound():
    schema = {"type": "null"}
    for _ in range(40):
        schema = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    assert len(json.dumps(to_enforceable_schema(schema).schema)) < 1 << 20
    with pytest.raises(SchemaViolationError, match="enum"):
        generate_with_schema(schema, '{"c": {}}')
