"""A chat template that ignores the messages is rejected, whatever its source."""

from pathlib import Path

import openai
import pytest

from tests.support.gguf_files import write_gguf
from tests.support.serving import serve_engine
from tokentiming import Engine, InputError

CHAT = [{"role": "user", "content": "Hi"}]
SYSTEM_ONLY = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}Answer:"
INVALID_TEMPLATES = [
    ("{{ prompt }}", "never renders"),
    ("Q: {{ prompt }} A:", "never renders"),
    ("templates/chat.jinja", "never renders"),
    (SYSTEM_ONLY, "never renders"),
    (" \n", "never renders"),
    ("", "template is empty"),
]


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        *INVALID_TEMPLATES,
        ("{{ .Prompt }}", "not valid Jinja"),
        ({"default": "{{ prompt }}"}, "never renders"),
        (Path("chat.jinja"), "chat_template is a"),
    ],
)
def test_invalid_chat_template_argument_is_rejected_at_load(gguf_path, template, cause):
    with pytest.raises(InputError, match=cause):
        Engine(gguf_path, chat_template=template)


@pytest.mark.parametrize(("template", "cause"), [INVALID_TEMPLATES[1], INVALID_TEMPLATES[-1]])
def test_invalid_chat_template_flag_is_rejected_at_load(gguf_path, tmp_path, run, template, cause):
    (tmp_path / "chat.jinja").write_text(template)
    flags = ["-m", gguf_path, "--chat-template", "chat.jinja", "-n", 1]
    status, output, error = run("generate", *flags, "Hi")
    assert (status, output, cause in " ".join(error.split())) == (2, "", True)


@pytest.mark.parametrize(("template", "cause"), INVALID_TEMPLATES)
def test_invalid_request_template_is_rejected(gguf_path, template, cause):
    with pytest.raises(InputError, match=cause):
        Engine(gguf_path).prepare_request(
            CHAT, {"chat_template_kwargs": {"chat_template": template}}
        )


def test_invalid_model_template_rejects_only_chat_requests(tmp_path):
    engine = Engine(
        write_gguf(tmp_path / "m.gguf", changes={"tokenizer.chat_template": "Q: {{ q }}"})
    )
    assert len(engine.generate("Hi", max_tokens=1).token_ids) == 1
    with (
        serve_engine(engine) as client,
        pytest.raises(openai.BadRequestError, match="never renders"),
    ):
        client.chat.completions.create(model="m", messages=CHAT, max_tokens=1)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[-1].content | upper }}",
        "{{ prefix.upper() }}{{ messages[0].content | upper }}",  # It fails without `prefix`.
    ],
)
def test_template_that_transforms_the_messages_is_accepted(gguf_path, template):
    engine = Engine(gguf_path, chat_template=template)
    request = engine.prepare_request(CHAT, {"chat_template_kwargs": {"prefix": ""}})
    assert engine.target.tokenizer.decode(request.context.token_ids) == "HI"
