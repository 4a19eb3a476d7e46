"""Constraints are enforced exactly or rejected, and none can crash or hang the process."""

import gc
import json
import os

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from tests.support import scripted, tokenizers
from tests.support.scripted import create_random_backend, create_reciting_backend
from tests.support.serving import wait_until
from tests.support.tokenizers import get_cached_vocabulary, train_tokenizer
from tokentiming import InputError, Options
from tokentiming.decoding import schemas
from tokentiming.decoding.grammar import GrammarCompiler
from tokentiming.decoding.unconstrained_spans import UnconstrainedSpans

pytestmark = pytest.mark.slow

TOKENIZER = train_tokenizer(400)


@pytest.fixture(scope="module")
def engine():
    return scripted.create_engine(create_random_backend(TOKENIZER))


def build_nested_schema(depth, inner):
    for _ in range(depth):
        inner = {"type": "array", "items": inner}
    return inner


def build_reference_chain(count, depth):
    definitions = {
        f"d{n}": build_nested_schema(depth, {"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)
    }
    return {"$defs": definitions | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        build_reference_chain(20, 90),
        build_reference_chain(900, 0),
        build_nested_schema(5000, {}),
        {"anyOf": [{"$id": "/0", **build_reference_chain(20, 90)}]},
        {
            "$defs": dict(reversed(build_reference_chain(20, 90)["$defs"].items())),
            "$ref": "#/$defs/d0",
        },
    ],
    ids=["chain", "bare chain", "nest", "with an id", "last first"],
)
def test_schema_depth_is_counted_through_references(engine, schema):
    with pytest.raises(InputError, match=f"over {schemas.MAX_DEPTH} levels"):
        engine.generate("a", json_schema=schema)


def test_recursive_shared_and_shallow_schemas_compile(engine):
    tree = {"anyOf": [{"type": "null"}, build_nested_schema(1, {"$ref": "#/$defs/tree"})]}
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    for schema in (
        {"$defs": {"tree": tree}, "$ref": "#/$defs/tree"},
        {"$defs": doubling | {"d40": {"type": "null"}}, "$ref": "#/$defs/d0"},
        build_reference_chain(4, 50),
    ):
        assert engine.generate("a", json_schema=schema, max_tokens=1).text[0] in "[n"


def test_llguidance_crash_raises_input_error(engine, monkeypatch):
    monkeypatch.setattr(schemas._SchemaInspector, "measure_height", lambda *args, **kwargs: 0)
    with pytest.raises(InputError, match="json_schema cannot be used"):
        engine.generate("a", json_schema=build_reference_chain(300, 90))
    assert engine.generate("a", regex="ok").text == "ok"


def test_grammar_timeout_raises_input_error_and_other_requests_continue(engine):
    running = engine.stream("a", regex="[ab]{50}")
    next(running)
    patterns = [{"type": "string", "pattern": f"a.{{{n}}}b"} for n in range(40)]
    with pytest.raises(InputError, match="json_schema cannot be used"):
        engine.generate("a", json_schema={"allOf": patterns}, max_tokens=9)
    assert len(list(running)[-1].result.text) == 50


def list_grammar_processes():
    children = psutil.Process().children(recursive=True)
    return {process for process in children if "grammar_process" in " ".join(process.cmdline())}


def test_requests_share_grammar_process_and_no_process_leaks():
    gc.collect()
    initial_children = set(psutil.Process().children(recursive=True))
    initial_grammar_processes = list_grammar_processes()
    engine = scripted.create_engine(create_random_backend(TOKENIZER))
    requests = [engine.prepare_request([n], {"regex": "[ab]{9}"}) for n in range(1, 20)]
    assert len(list_grammar_processes() - initial_grammar_processes) == 2
    texts = [result.text for result in engine.run_requests(requests)]
    assert texts == [engine.generate([n], regex="[ab]{9}").text for n in range(1, 20)]
    del requests
    wait_until(lambda: len(set(psutil.Process().children(recursive=True)) - initial_children) <= 1)
    (parent,) = list_grammar_processes() - initial_grammar_processes
    parent.kill()
    wait_until(lambda: parent.status() == psutil.STATUS_ZOMBIE)
    assert engine.generate("a", regex="ok").text == "ok"
    del engine
    gc.collect()
    assert not list_grammar_processes() - initial_grammar_processes


def test_grammars_run_in_threads_without_fork(monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert (
        scripted.create_engine(create_random_backend(TOKENIZER)).generate("a", regex="ok").text
        == "ok"
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [9007199254740993]},
        {"enum": [9007199254740993.0]},
        {"type": "integer", "minimum": 9.3e18},
        {"const": {"id": [-9007199254740993]}},
        {"properties": {"id": {"type": "integer", "minimum": 9007199254740993}}},
    ],
)
def test_integer_beyond_float_precision_is_rejected(engine, schema):
    with pytest.raises(InputError, match=r"beyond 2\*\*53"):
        engine.generate("a", json_schema=schema)


def test_largest_safe_integer_is_generated_exactly(engine):
    schema = {"enum": [2**53 - 1], "default": 2**60}
    assert json.loads(engine.generate("a", json_schema=schema).text) == 2**53 - 1


def test_schema_without_constraining_keyword_is_rejected(engine):
    with pytest.raises(InputError, match="no keyword that constrains the output"):
        engine.generate("a", json_schema={"name": "n", "parameters": {"type": "null"}})


def test_wrapped_schema_is_rejected(engine):
    with pytest.raises(InputError, match="inside it alone"):
        engine.generate("a", json_schema={"name": "n", "schema": {"type": "null"}})


def test_grammar_allows_added_tokens_but_not_control_tokens():
    tokenizer = train_tokenizer.__wrapped__(400)
    tokenizer.add_tokens(["<td>", "</td>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<ctl>"]})
    for text, is_allowed in (('A"<td>1</td>"', True), ('A"<ctl>"', False)):
        engine = scripted.create_engine(create_reciting_backend(tokenizer, text))
        result = engine.generate("A", json_schema={"type": "string"}, max_tokens=9)
        assert (result.token_ids[:-1] == tokenizer.encode(text)[1:]) == is_allowed


@pytest.mark.parametrize("family", ["smollm2", "sentencepiece"])
def test_masks_equal_those_of_llguidance_tokenizer_conversion(family):
    tokenizer, keys = tokenizers.load_real_tokenizer(family), ["first name", "años", "住所"]
    schema = {"properties": {key: {"type": "string", "maxLength": 6} for key in keys}}
    schema |= {"type": "object", "required": keys, "additionalProperties": False}
    source = UnconstrainedSpans(
        Options(json_schema=schema), get_cached_vocabulary(tokenizer), []
    ).build_grammar()
    grammar = GrammarCompiler(get_cached_vocabulary(tokenizer)).compile_grammar(
        "json_schema", source
    )
    constraint = grammar.create_constraint([tokenizer.eos_token_id], 0)
    reference_grammar = LLMatcher.grammar_from_json_schema(
        schemas.to_enforceable_schema(schema).schema
    )
    reference_matcher = LLMatcher(from_tokenizer(tokenizer), reference_grammar)
    ids, rng = [], np.random.default_rng(0)
    while ids[-1:] != [tokenizer.eos_token_id]:
        logits = constraint(ids, rng.random(len(tokenizer), np.float32))
        mask = np.unpackbits(
            np.frombuffer(reference_matcher.compute_bitmask(), np.uint8), bitorder="little"
        )
        assert np.array_equal(np.isfinite(logits), mask[: len(logits)])
        ids.append(int(logits.argmax()))
        reference_matcher.consume_token(ids[-1])
    assert list(json.loads(get_cached_vocabulary(tokenizer).decode_bytes(ids))) == keys
