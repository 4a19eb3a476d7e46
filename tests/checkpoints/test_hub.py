"""Downloads and the hub's cache, with the real client and a mock hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.checkpoints.mock_hub import REPOSITORY
from tokentiming import Engine, InputError

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hi"}]
OPTIONAL_FILES = ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]


@pytest.fixture
def hub(mock_hub, model_directories):
    mock_hub.files = {path.name: path.read_bytes() for path in Path(model_directories[0]).iterdir()}
    mock_hub.files["generation_config.json"] = b'{"repetition_penalty": 1.5}'
    return mock_hub


def populate_cache(hub, has_listing, skipped_file=None):
    """snapshot_download caches the repository's listing, and hf_hub_download does not."""
    files = [file for file in hub.files if file != skipped_file]
    if has_listing:
        huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=files)
    else:
        for file in files:
            huggingface_hub.hf_hub_download(REPOSITORY, file)
    hub.requests.clear()


def get_repetition_penalty():
    return Engine(REPOSITORY).resolve_options({}).repetition_penalty


def run_python(code, **environment):
    command = [
        sys.executable,
        "-c",
        f"from tokentiming.checkpoints.locate import locate_checkpoint\n{code}",
    ]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("missing_file", [*OPTIONAL_FILES, "tokenizer.json", "model.safetensors"])
def test_interrupted_download_is_completed(hub, model_directories, has_listing, missing_file):
    populate_cache(hub, has_listing, missing_file)
    engine = Engine(REPOSITORY)
    expected_ids = Engine(model_directories[0]).prepare_request(CHAT, {}).context.token_ids
    assert engine.prepare_request(CHAT, {}).context.token_ids == expected_ids
    assert engine.resolve_options({}).repetition_penalty == 1.5
    assert hub.get_downloaded_files() == [missing_file]


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("missing_file", OPTIONAL_FILES)
def test_interrupted_download_is_an_error_offline(hub, monkeypatch, has_listing, missing_file):
    populate_cache(hub, has_listing, missing_file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        Engine(REPOSITORY)


def test_stale_snapshot_returned_after_a_failed_request_is_an_error(hub):
    populate_cache(hub, has_listing=False, skipped_file="generation_config.json")
    hub.errors = {"/revision/": (403, "")}
    with pytest.raises(InputError, match=r"did not send generation_config\.json"):
        Engine(REPOSITORY)


@pytest.mark.parametrize("has_listing", [True, False])
def test_complete_snapshot_loads_without_a_request(hub, has_listing):
    populate_cache(hub, has_listing)
    assert Engine(REPOSITORY).generate("Hi", max_tokens=2).token_ids
    assert not hub.requests


def test_inline_chat_template_needs_no_template_file(hub):
    config = json.loads(hub.files["tokenizer_config.json"])
    config["chat_template"] = hub.files.pop("chat_template.jinja").decode()
    hub.files["tokenizer_config.json"] = json.dumps(config).encode()
    populate_cache(hub, has_listing=False)
    assert (get_repetition_penalty(), hub.requests) == (1.5, [])


def test_file_recorded_as_absent_is_not_requested(hub):
    del hub.files["generation_config.json"]
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(REPOSITORY, "generation_config.json")
    populate_cache(hub, has_listing=False)
    assert (get_repetition_penalty(), hub.requests) == (1, [])


def test_file_absent_from_the_repository_is_looked_up_once(hub):
    del hub.files["generation_config.json"]
    populate_cache(hub, has_listing=False)
    assert (get_repetition_penalty(), bool(hub.requests)) == (1, True)
    hub.requests.clear()
    assert (get_repetition_penalty(), hub.requests) == (1, [])


def test_changes_to_the_cache_invalidate_the_memo(hub):
    assert get_repetition_penalty() == get_repetition_penalty() == 1.5
    hub.files["generation_config.json"] = b'{"repetition_penalty": 1.25}'
    assert get_repetition_penalty() == 1.5
    populate_cache(hub, has_listing=True)
    assert get_repetition_penalty() == 1.25
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert get_repetition_penalty() == 1.25


def test_cached_model_loads_without_importing_the_hub_client(hub):
    Engine(REPOSITORY)
    code = (
        f"import sys; locate_checkpoint({REPOSITORY!r}).load_spec(); print('huggingface_hub.utils' "
        "in sys.modules)"
    )
    assert run_python(code) == "False"


def test_ollama_name_is_resolved_without_importing_the_hub_client(hub):
    code = "import sys; from tokentiming.checkpoints.huggingface.hub import Repository\n"
    code += "print(Repository('llama3.2').snapshot, 'huggingface_hub.utils' in sys.modules)"
    assert run_python(code) == "None False"


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_succeeds_with_a_timeout_that_overflows_the_socket_api(hub, variable):
    code = f"print(locate_checkpoint({REPOSITORY!r}).load_generation_config())"
    assert run_python(code, **{variable: str(10**12)}) == "{'repetition_penalty': 1.5}"


@pytest.mark.parametrize(
    ("errors", "cause", "blames_name"),
    [
        ({"/api/": (404, "RepoNotFound")}, "no such repository", True),
        ({"/resolve/": (403, "GatedRepo")}, "gated", False),
        ({"/api/": (400, "")}, "download failed", False),
        ({"/resolve/": (403, "")}, "download failed: 403", False),
    ],
)
def test_download_error_names_its_cause(hub, run, errors, cause, blames_name):
    hub.errors = errors
    status, _, stderr = run("generate", "-m", REPOSITORY, "Hi")
    message = stderr.splitlines()[-1]
    assert (status, cause in message, "name" in message) == (2, True, blames_name), message


def test_corrupt_tokenizer_error_does_not_mention_model_name(hub):
    hub.files["tokenizer.json"] = b"{"
    with pytest.raises(InputError, match="Cannot load") as raised:
        Engine(REPOSITORY)
    assert "model name" not in str(raised.value)
