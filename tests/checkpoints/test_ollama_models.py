"""An Ollama model is resolved by name, and the layers of its Modelfile are applied."""

import pytest

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import LIBRARY, build_manifest, write_blob, write_manifest
from tests.support.serving import serve_engine
from tests.support.tokenizers import CHAT_TEMPLATE, train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.bench.transformers_runner import TransformersConfiguration
from tokentiming.engine import loader

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
EXAMPLES = [{"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}]
DEFAULT_PROMPT = "[user] Hi<end>[assistant]"
GO_TEMPLATE = "{{ if .System }}{{ .System }} {{ end }}Q: {{ .Prompt }} A:"
TOOLS_TEMPLATE = "{{ tools or '' }}" + CHAT_TEMPLATE


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def create_model(store, gguf_path, tmp_path):
    def install_model(jinja=CHAT_TEMPLATE, **layers):
        changes = {"tokenizer.chat_template": jinja}
        path = (
            gguf_path
            if jinja == CHAT_TEMPLATE
            else write_gguf(tmp_path / "m.gguf", changes=changes)
        )
        write_manifest(store, build_manifest(store, path, **layers))
        return "m:latest"

    return install_model


def render_prompt(engine, prompt=(USER,)):
    return train_tokenizer(tiny.VOCAB_SIZE).decode(
        engine.prepare_request(prompt, {}).context.token_ids
    )


@pytest.mark.parametrize(
    ("name", "relative_path"),
    [
        ("m:1b", f"{LIBRARY}/m/1b"),
        ("m:q4_k_m", f"{LIBRARY}/M/Q4_K_M"),
        ("registry.ollama.ai/owner/m:1b", "manifests-v2/ollama.com/owner/m/1b"),
        ("ollama.com/library/m:1b", "manifests/registry.ollama.ai/library/m/1b"),
        ("example.test:5000/owner/m:1b", "manifests-v2/example.test%3A5000/owner/m/1b"),
    ],
)
def test_name_resolves_to_its_manifest(store, gguf_path, name, relative_path):
    write_manifest(store, build_manifest(store, gguf_path), relative_path)
    assert render_prompt(Engine(name)) == DEFAULT_PROMPT


def test_v2_manifest_precedes_legacy_unless_its_symlink_dangles(store, gguf_path):
    legacy = build_manifest(store, gguf_path, system="Old")
    write_manifest(store, legacy, "manifests/registry.ollama.ai/library/m/1b")
    blob = write_manifest(store, build_manifest(store, gguf_path, system="New"), "blobs/sha256-ab")
    (store / LIBRARY / "m").mkdir(parents=True)
    (store / LIBRARY / "m/1b").symlink_to(blob)
    assert render_prompt(Engine("m:1b")).startswith("[system] New")
    blob.unlink()
    assert render_prompt(Engine("m:1b")).startswith("[system] Old")


@pytest.mark.parametrize("is_local", [True, False])
def test_manifest_list_resolves_to_the_preferred_local_gguf_child(store, gguf_path, is_local):
    digest = write_blob(store, build_manifest(store, gguf_path, system="llamacpp"))
    children = [
        build_manifest(store, gguf_path, system=runner) | {"runner": runner}
        for runner in ("mlx", "ggml")
    ]
    children.append({"runner": "llamacpp", "digest": digest if is_local else "sha256:00"})
    write_manifest(store, {"manifests": children})
    expected_runner = "llamacpp" if is_local else "ggml"
    assert render_prompt(Engine("m:latest")).startswith(f"[system] {expected_runner}")


@pytest.mark.parametrize("on_cpu", [True, False], ids=["fused", "torch"])
def test_library_applies_system_prompt_and_messages(create_model, monkeypatch, on_cpu):
    monkeypatch.setattr(loader, "should_use_cpu_backend", lambda device: on_cpu)
    engine = Engine(create_model(system="Rhyme.", messages=EXAMPLES))
    turns = "[user] Ping<end>[assistant] Pong<end>" + DEFAULT_PROMPT
    assert render_prompt(engine) == "[system] Rhyme.<end>" + turns
    assert render_prompt(engine, [SYSTEM, USER]) == "[system] Be brief.<end>" + turns
    assert render_prompt(engine, "Hi") == "Hi"


def test_parameters_override_the_file_and_options_override_parameters(store, tmp_path):
    changes = {"general.sampling.temp": 0.3, "general.sampling.min_p": 0.25}
    parameters = {"temperature": 0.7, "top_k": 7.0, "top_p": 0.5, "seed": 3, "num_predict": 9}
    parameters |= {"stop": ["User:", "<end>"], "num_ctx": 4, "mirostat": 2}
    path = write_gguf(tmp_path / "m.gguf", changes=changes)
    write_manifest(store, build_manifest(store, path, params=parameters))
    engine = Engine("m:latest")
    expected = {"temperature": 0.7, "top_k": 7, "top_p": 0.5, "min_p": 0.25, "seed": 3}
    expected |= {"max_tokens": 9, "stop": ["User:", "<end>"]}
    assert engine.resolve_options({}) == Engine(path).resolve_options(expected)
    overrides = {"temperature": 0, "stop": ["x"], "seed": 4}
    assert engine.resolve_options(overrides) == Engine(path).resolve_options(expected | overrides)


def test_negative_parameters_disable_their_options(create_model, gguf_path):
    engine = Engine(create_model(params={"temperature": -1, "top_k": -1, "num_predict": -1}))
    assert engine.resolve_options({}) == Engine(gguf_path).resolve_options({})


@pytest.mark.parametrize("repeat_last_n", [None, 5, -1, 0])
def test_penalties_cover_the_last_repeat_last_n_tokens(create_model, gguf_path, repeat_last_n):
    parameters = {"repeat_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    engine = Engine(create_model(params=parameters | {"repeat_last_n": repeat_last_n}))
    prompt, reference = [*range(1, tiny.VOCAB_SIZE, 2)[:150], 7, 7], Engine(gguf_path)
    window_size = {None: 64, -1: 1000}.get(repeat_last_n, repeat_last_n)

    def apply_penalties(input_ids, scores):
        token_ids = input_ids[0].tolist()
        window = token_ids[max(len(token_ids) - window_size, 0) :]
        for token_id in set(window):
            score = scores[0, token_id]
            score = score / 1.5 if score > 0 else score * 1.5
            scores[0, token_id] = score - 0.5 - 0.25 * window.count(token_id)
        return scores

    options = {"max_tokens": 30, "end_token_ids": []}
    expected = reference.generate(prompt, logits_processors=[apply_penalties], **options).token_ids
    unpenalized = reference.generate(prompt, **options).token_ids
    assert engine.generate(prompt, **options).token_ids == expected
    assert (expected == unpenalized) == (repeat_last_n == 0)
    overrides = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert engine.generate(prompt, **options, **overrides).token_ids == unpenalized


def test_cli_applies_the_modelfile_unless_flags_override_it(create_model, gguf_path, run):
    name = create_model(system="Rhyme.", params={"temperature": 1.5, "seed": 3, "num_predict": 9})
    flags = ["--system-prompt", "Rhyme.", "--temperature", 1.5, "--seed", 3, "-n", 9]
    expected = run("generate", "-m", gguf_path, *flags, "Hi")[1]
    assert run("generate", "-m", name, "Hi")[:2] == (0, expected)
    flags = ["--system-prompt", "Be brief.", "--temperature", 0, "-n", 5]
    expected = run("generate", "-m", gguf_path, *flags, "Hi")[1]
    assert run("generate", "-m", name, *flags, "Hi")[:2] == (0, expected)


@pytest.mark.parametrize(
    "jinja",
    [CHAT_TEMPLATE, CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")],
)
def test_server_applies_the_modelfile_unless_the_request_overrides_it(
    create_model, gguf_path, jinja
):
    def complete_chat(client, messages, **options):
        reply = client.chat.completions.create(model="m", messages=messages, **options)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    with serve_engine(Engine(gguf_path, chat_template=jinja)) as client:
        chat = [{"role": "system", "content": "Rhyme."}, *EXAMPLES, USER]
        text, prompt_tokens = complete_chat(client, chat, max_tokens=20)
        overridden = complete_chat(client, [SYSTEM, *EXAMPLES, USER], max_tokens=9, stop="\0\0")
    stop = text[-4:]
    parameters = {"num_predict": 20, "stop": [stop]}
    name = create_model(jinja, system="Rhyme.", messages=EXAMPLES, params=parameters)
    with serve_engine(Engine(name)) as client:
        assert complete_chat(client, [USER]) == (text[: text.index(stop)], prompt_tokens)
        assert complete_chat(client, [SYSTEM, USER], max_tokens=9, stop="\0\0") == overridden


def test_transformers_baseline_gets_the_same_prompt(create_model):
    name = create_model(system="Rhyme.", params={"stop": ["User:"]})
    engine, model = Engine(name), loader.Loader("float32", "cpu").load_transformers_model(name)
    baseline = TransformersConfiguration(
        "plain", model, engine.target.chat_format, engine.max_context
    )
    completion = baseline.generate_completion(
        [USER], engine.resolve_options({"max_tokens": 9}, is_chat_prompt=True)
    )
    assert completion.text == engine.generate([USER], max_tokens=9).text


@pytest.mark.parametrize(
    ("jinja", "layers", "expected", "has_warning"),
    [
        (None, {"template": GO_TEMPLATE}, "Q: Hi A:", False),
        (CHAT_TEMPLATE, {"template": GO_TEMPLATE, "system": "Rhyme."}, "Rhyme. Q: Hi A:", False),
        (CHAT_TEMPLATE, {"prompt": GO_TEMPLATE}, "Q: Hi A:", False),
        (TOOLS_TEMPLATE, {"template": GO_TEMPLATE}, DEFAULT_PROMPT, False),
        (TOOLS_TEMPLATE, {"template": "{{ .Tools }}" + GO_TEMPLATE}, DEFAULT_PROMPT, True),
        (CHAT_TEMPLATE, {"template": "x", "config": {"renderer": "r"}}, DEFAULT_PROMPT, False),
    ],
)
def test_template_is_selected_from_override_go_template_or_jinja(
    create_model, caplog, jinja, layers, expected, has_warning
):
    name = create_model(jinja, **layers)
    assert render_prompt(Engine(name, chat_template="{{ messages[-1].content }}!")) == "Hi!"
    assert "TEMPLATE" not in caplog.text
    assert render_prompt(Engine(name)) == expected
    assert ("TEMPLATE" in caplog.text) == has_warning


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"template": '{{ template "x" }}{{ .Prompt }}'}, 'TEMPLATE with .*template "x"'),
        ({"template": '{{ printf "%q" .Prompt }}'}, "'printf' in the Ollama TEMPLATE"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "gemma4"}}, "RENDERER gemma4"),
    ],
)
def test_unsupported_chat_format_rejects_only_chat_prompts(create_model, layers, cause):
    engine = Engine(create_model(None, **layers))
    with pytest.raises(InputError, match=cause):
        engine.generate([USER])
    assert render_prompt(engine, "Hi") == "Hi"


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"steering": "x"}, "layer 'steering'"),
        ({"params": {"dry_multiplier": 0.8}}, "PARAMETER dry_multiplier 0.8"),
        ({"params": {"temperature": "hot"}}, "PARAMETER temperature 'hot'"),
        ({"params": {"repeat_penalty": 0}}, "PARAMETER repeat_penalty 0"),
        ({"params": {"stop": [1]}}, "PARAMETER stop"),
        ({"params": {"temperature": 1, "typical_p": 0.5}}, "typical_p=0.5"),
        ({"params": "{"}, "Cannot read"),
        ({"messages": [1]}, "Cannot read"),
    ],
)
def test_unsupported_layer_or_parameter_is_rejected_by_name(create_model, layers, cause):
    with pytest.raises(InputError, match=cause):
        Engine(create_model(**layers)).generate([USER], max_tokens=1)


def test_missing_system_blob_is_an_error(create_model, store):
    name = create_model(system="Rhyme.")
    (store / "blobs" / write_blob(store, "Rhyme.").replace(":", "-")).unlink()
    with pytest.raises(InputError, match="pull or create the model again"):
        Engine(name)


def test_model_with_several_shards_is_rejected(store, gguf_path):
    manifest = build_manifest(store, gguf_path)
    write_manifest(store, manifest | {"layers": manifest["layers"] * 2})
    with pytest.raises(InputError, match="2 model layers"):
        Engine("m:latest")
