"""The standalone tokenizer and chat template renderer match those of transformers."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import sentencepiece
from huggingface_hub import constants
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import texts, tokenizers
from tokentiming import InputError
from tokentiming.checkpoints.gguf.tokenizer import build_tokenizer
from tokentiming.checkpoints.huggingface import saved_tokenizer
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.templates import render_chat
from tokentiming.checkpoints.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

PRE_TOKENIZERS = {
    "gpt2": "gpt-2",
    "smollm2": "smollm",
    "llama3": "llama-bpe",
    "qwen": "qwen2",
    "tekken": "tekken",
}
TEXTS = st.text("aZÉé's 19٣\n\r\t.-/日本́😀", max_size=30)


def build_metadata(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_byte_level_gguf_tokenizer_matches_reference_ids(family):
    reference = tokenizers.load_real_tokenizer(family).backend_tokenizer
    # The transformers class omits the digit split that SmolLM2 was trained with.
    if family == "smollm2":
        reference = type(reference).from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = json.loads(reference.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    merges = list(map(" ".join, model["merges"]))
    tokenizer = build_tokenizer(
        build_metadata(model="gpt2", pre=PRE_TOKENIZERS[family], tokens=tokens, merges=merges), ""
    )

    @given(TEXTS)
    @example(texts.ENGLISH + texts.CODE + texts.JAPANESE + " in 1234567 I'LL")
    def assert_matches_reference(text):
        assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False).ids

    assert_matches_reference()


def test_scored_gguf_tokenizer_matches_sentencepiece_ids():
    reference = sentencepiece.SentencePieceProcessor(
        str(tokenizers._extract_tokenizer_file("sentencepiece"))
    )
    ids = range(len(reference))
    token_types = [
        2 * reference.is_unknown(i) + 3 * reference.is_control(i) + 6 * reference.is_byte(i) or 1
        for i in ids
    ]
    tokens, scores = reference.id_to_piece(list(ids)), np.array(reference.get_score(list(ids)))
    tokenizer = build_tokenizer(
        build_metadata(model="llama", tokens=tokens, scores=scores, token_type=token_types), ""
    )

    @given(TEXTS)
    @example(texts.ENGLISH + texts.CODE + texts.JAPANESE)
    @example("a" + " " * 37 + "b" + "." * 11 + "\n" + " " * 19)
    def assert_matches_reference(text):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text

    assert_matches_reference()
    assert tokenizer.encode("a</s>b") == [1, *reference.encode("a"), 2, *reference.encode("b")]


@dataclass
class ToolCall:
    function: dict
    type: str = "function"


def tide(port: str):
    """When the tide is <high> in é.

    Args:
        port: Where.
    """


CHAT = [
    {"role": "system", "content": "Be brief.", "name": None},
    {"role": "user", "content": "When?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning": "Hm.",
        "tool_calls": [ToolCall({"name": "tide"})],
    },
    {"role": "assistant", "content": "At noon. "},
]
ALL_FEATURES_TEMPLATE = (
    "{{ eos_token }}{{ tools | tojson(indent=1) }}{{ strftime_now('%Y') }}"
    "{{ dict(a=1) }}{{ own }}\n"
    "{% set seen = namespace(count=0) %}\n  {% for m in messages %}\n"
    "{% set seen.count = seen.count + 1 %}"
    "{% if m.role == 'user' %}{% continue %}{% endif %}{{ m.name }}"
    "{{ m.thinking }}{{ m.reasoning_content }}"
    "{% generation %}{{ m.tool_calls }}{{ m.content TRIM }}{% endgeneration %}|{% endfor %}"
    "{{ seen.count }}{{ add_generation_prompt }}{{ documents }}"
)


@pytest.mark.parametrize("trim", ["", "| trim"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"add_generation_prompt": True, "own": np.int64(3), "eos_token": "mine"},
        {"tools": [tide, {"type": "function", "function": {"name": "<f>"}}]},
        {"continue_final_message": True},
        {"chat_template": "default", "tools": [tide]},
        {"chat_template": "{{ messages[1].content }}"},
    ],
)
def test_a_template_renders_as_in_transformers(trim, arguments):
    reference = tokenizers.train_tokenizer.__wrapped__(300)
    template = ALL_FEATURES_TEMPLATE.replace("TRIM", trim)
    reference.chat_template = {"default": template, "tool_use": "Tools: " + template}
    tokenizer = Tokenizer.from_serialized(Tokenizer.serialize_tokenizer(reference))
    assert tokenizer.apply_chat_template(
        CHAT, tokenize=False, **arguments
    ) == reference.apply_chat_template(CHAT, tokenize=False, **arguments)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ strftime_now.__globals__.json.dumps(1) }}",
        "{{ '{0.__globals__[json]}'.format(raise_exception) }}",
        "{{ messages.clear() }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=raise_exception) }}",
        "{% include '/etc/hostname' %}",
        "{{ own.tofile('x') }}",
    ],
)
def test_template_cannot_escape_sandbox(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match=r"unsafe|no attribute|may not hold|no loader"):
        render_chat(template, CHAT[:2], {"own": np.zeros(2)})


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_cached_tokenizer_matches_transformers(name, monkeypatch):
    reference, text = AutoTokenizer.from_pretrained(name), texts.CODE + " 2022<|endoftext|>"
    locate_checkpoint(name).load_tokenizer()
    monkeypatch.setattr(saved_tokenizer, "_build_serialized_tokenizer", None)
    tokenizer = locate_checkpoint(name).load_tokenizer()
    assert (tokenizer.encode(text), tokenizer.eos_token_id) == (
        reference.encode(text),
        reference.eos_token_id,
    )
    assert tokenizer.chat_template == reference.chat_template


def test_stale_or_corrupt_cached_tokenizer_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    tokenizers.train_tokenizer(300).save_pretrained(directory := tmp_path / "model")
    locate_checkpoint(str(directory)).load_tokenizer()
    (directory / "chat_template.jinja").write_text("new")
    assert locate_checkpoint(str(directory)).load_tokenizer().chat_template == "new"
    for cache_file in (tmp_path / "assets").glob("*/*"):
        cache_file.write_bytes(cache_file.read_bytes()[:-9])
    assert locate_checkpoint(str(directory)).load_tokenizer().chat_template == "new"


def test_subprocess_input_error_propagates_to_caller(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match=r"\ACannot load 'né'[^\n]*\Z"):
        saved_tokenizer._build_in_subprocess("né", tmp_path)
