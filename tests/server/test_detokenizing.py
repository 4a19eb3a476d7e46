"""The server and the library give the same text under a SentencePiece tokenizer."""

import copy

import httpx
import pytest

from tests.support import scripted, tokenizers
from tests.support.formats import FAMILIES
from tests.support.serving import get_route_url, serve_engine

CHAT = [{"role": "user", "content": "When?"}]


def create_engine(family, *output):
    """The model emits `output`: markers as control tokens, and each text with a prefix space."""
    tokenizer = copy.deepcopy(tokenizers.load_real_tokenizer("sentencepiece"))
    tokenizer.chat_template = FAMILIES[family].template
    markers = [part for part in output if part.startswith(("<", "["))]
    tokenizer.add_tokens(markers, special_tokens=True)
    ids = [token for part in output for token in tokenizer.encode(part, add_special_tokens=False)]
    return scripted.create_engine(scripted.create_reciting_backend(tokenizer, ids))


def fetch_response_texts(engine, **fields):
    """Return the response text from the Chat Completions, Responses and Messages APIs."""
    with serve_engine(engine) as client:

        def post_json(route, **body):
            return httpx.post(get_route_url(client, route), json=body | fields, timeout=60).json()

        return [
            post_json("/v1/chat/completions", messages=CHAT)["choices"][0]["message"]["content"],
            post_json("/v1/responses", input=CHAT)["output"][-1]["content"][0]["text"],
            post_json("/v1/messages", messages=CHAT, max_tokens=40)["content"][-1]["text"],
        ]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "At noon."), ({"regex": r" At noon\."}, " At noon.")]
)
def test_response_text_matches_library(options, expected):
    engine = create_engine("Hermes", "At noon.")
    assert engine.generate(CHAT, **options).text == expected
    assert fetch_response_texts(engine, **options) == [expected] * 3


@pytest.mark.parametrize(
    ("family", "markup"),
    [
        ("Mistral", ["[THINK]", "Hm.", "[/THINK]"]),
        ("gpt-oss", ["<|channel|>", "final", "<|message|>"]),
    ],
)
def test_response_text_after_markup_has_no_prefix_space(family, markup):
    assert fetch_response_texts(create_engine(family, *markup, "At noon.")) == ["At noon."] * 3


def test_space_after_a_token_that_is_not_markup_is_kept():
    engine = create_engine("Mistral", "Write", "[TOOL_CALLS]", "before it.")
    assert engine.generate(CHAT).text == "Write before it."
    assert fetch_response_texts(engine) == ["Write before it."] * 3


def test_space_that_a_regex_requires_is_kept_after_thinking():
    engine = create_engine("Mistral", "[THINK]", "Hm.", "[/THINK]", "At noon.")
    assert fetch_response_texts(engine, regex=r" At noon\.") == [" At noon."] * 3
