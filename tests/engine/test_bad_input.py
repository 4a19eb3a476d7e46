import json
import shutil
from pathlib import Path

import pytest
import transformers

from tests.support import scripted, tiny
from tests.support.scripted import create_random_backend
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError

TOKENIZER = train_tokenizer(320)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (0, -1, 1.5, "9", True)],
        *[("temperature", value) for value in (-0.1, float("nan"), float("inf"))],
        *[("top_p", value) for value in (0, 1.1)],
        *[("stop", value) for value in ("", [""], [3])],
        *[("logit_bias", value) for value in ({"a": 1}, {320: 1}, {5: float("nan")})],
        *[("method", value) for value in ("fast", "tree,knots=2", "paper", "nowhere:thing", 7)],
        ("top_k", -1),
        ("min_p", 2),
        ("seed", 0.5),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("logprobs", 21),
        ("end_token_ids", [999]),
        ("stop_token_ids", [999]),
        ("regex", "(a"),
        ("regex", "\ud800"),
        ("method", "os:getcwd"),
        ("method", "builtins:repr"),
        ("json_schema", {"type": "cat"}),
        ("max_new_tokens", 5),
    ],
)
def test_invalid_option_is_named_in_error_before_any_pass(name, value):
    target = create_random_backend(TOKENIZER)
    with pytest.raises(InputError, match=f"(?i){name}|module:object") as caught:
        scripted.create_engine(target).stream("Once", **{name: value})
    assert "\n" not in str(caught.value)
    assert not target.passes


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([{"role": "user", "content": ""}], "empty"),
        (None, "NoneType"),
        (["a", "b"], "list of str"),
        ([320], "no token 320"),
        ([-1], "no token -1"),
        ([{"content": "Hi"}], "Message 1"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "Message 1"),
        ("a\ud800", "not valid Unicode"),
        pytest.param("a" * 10**7, "10000000 characters", id="huge"),
    ],
)
def test_invalid_prompt_raises_input_error(prompt, cause):
    with pytest.raises(InputError, match=cause):
        scripted.create_engine(create_random_backend(TOKENIZER)).generate(prompt)


def test_banning_every_token_raises_input_error():
    with pytest.raises(InputError, match="rule out every token"):
        logit_bias = dict.fromkeys(range(320), -float("inf"))
        scripted.create_engine(create_random_backend(TOKENIZER)).generate(
            "a", logit_bias=logit_bias
        )


@pytest.mark.parametrize("temperature", [1e-300, 1e30])
def test_extreme_temperatures_match_non_speculative_output(temperature):
    engine = scripted.create_engine(
        create_random_backend(TOKENIZER), create_random_backend(TOKENIZER), config={}
    )
    options = {"temperature": temperature, "max_tokens": 20, "seed": 0}
    result, baseline = (engine.generate("a", method=m, **options) for m in ("tree", "none"))
    assert (len(result.token_ids), result.token_ids) == (20, baseline.token_ids)
    # The draft may legitimately pause, so its accepted count is not checked.
    assert result.stats.draft_passes and not result.stats.guesser_failed


def test_unusable_model_or_setting_raises_input_error(model_directories, tmp_path):
    target, _ = model_directories
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    tiny.create_model().save_pretrained(tmp_path / "bare")
    truncated_path = Path(shutil.copytree(target, tmp_path / "cut")) / "model.safetensors"
    truncated_path.write_bytes(truncated_path.read_bytes()[:999])
    for arguments, settings, cause in [
        ([tmp_path / "missing"], {}, "Cannot load .*missing"),
        ([target, tmp_path / "missing"], {}, "Cannot load .*missing"),
        ([tmp_path / "bert"], {}, "BertForMaskedLM, not a causal"),
        ([tmp_path / "t5"], {}, "not a causal"),
        ([tmp_path / "bare"], {}, "tokenizer"),
        ([tmp_path / "cut"], {}, "Cannot load"),
        ([tiny.create_model()], {}, "pass tokenizer="),
        ([target, tiny.create_model()], {}, "pass draft_tokenizer="),
        ([42], {}, "not a model"),
        ([target], {"dtype": "int4"}, "Unknown dtype"),
        ([target], {"device": "cuda:99"}, "not available"),
        ([target], {"device": None}, "not available"),
        ([target], {"cache_bytes": 0.5}, "cache_bytes"),
        ([target], {"max_context": 0}, "max_context"),
    ]:
        with pytest.raises(InputError, match=cause):
            Engine(*arguments, **settings)


def test_remote_code_runs_only_when_trusted(model_directories, tmp_path):
    directory = Path(shutil.copytree(model_directories[0], tmp_path / "own"))
    marker_path = tmp_path / "ran"
    (directory / "own.py").write_text(
        f"import transformers\nopen({str(marker_path)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(InputError, match="--trust-remote-code"):
        Engine(directory)
    assert not marker_path.exists()
    result = Engine(directory, trust_remote_code=True).generate([5, 6], max_tokens=9)
    assert marker_path.exists()
    assert result.token_ids == Engine(model_directories[0]).generate([5, 6], max_tokens=9).token_ids
