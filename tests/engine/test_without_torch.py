"""The CPU back end does not import torch; features that need torch say how to install it."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends import placement

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
from fastapi.testclient import TestClient
from tokentiming import Engine
from tokentiming.cli.main import app
from tokentiming.backends import placement

placement.has_nvidia_driver = lambda: False
target, draft = sys.argv[1:]
few, chat = ["-m", target, "-n", "4"], [{"role": "user", "content": "Hi"}]
app(["generate", "Hi", "-d", draft, *few], standalone_mode=False)
assert "transformers" not in sys.modules
for command in (["bench", "-d", draft], ["pick", draft]):
    app([*command, "--limit", "1", *few], standalone_mode=False)
from tokentiming.server.app import create_app

engine = Engine(target, draft)
engine.generate(chat, max_tokens=4, temperature=1, regex="[a-z]+", repetition_penalty=1.1)
with TestClient(create_app(engine, "m")) as client:
    body = {"model": "m", "messages": chat, "max_tokens": 4}
    client.post("/v1/chat/completions", json=body).raise_for_status()
assert "torch" not in sys.modules
"""


def test_library_commands_and_server_do_not_import_torch(model_directories, tmp_path):
    command = [sys.executable, "-c", PROGRAM, write_gguf(tmp_path / "m.gguf"), model_directories[1]]
    # An empty tokenizer cache, as on the first run.
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.fixture
def no_torch(monkeypatch):
    for module in ("errors", "backends.placement"):
        monkeypatch.setattr(f"tokentiming.{module}.find_spec", lambda name: None)


def test_features_requiring_torch_report_install_command(
    model_directories, tmp_path, no_torch, run
):
    import tokentiming

    (
        tiny.create_model("gemma2").save_pretrained(tmp_path),
        train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(tmp_path),
    )
    engine = Engine(model_directories[0])
    engine.generation_config["no_repeat_ngram_size"] = 2
    for cause, call in {
        "family 'gemma2'": lambda: Engine(tmp_path),
        "device 'cuda'": lambda: Engine(model_directories[0], device="cuda"),
        "no_repeat_ngram_size": lambda: engine.generate("a"),
        "logits_processors": lambda: engine.generate("a", logits_processors=[print]),
        "accelerate": lambda: tokentiming.accelerate,
    }.items():
        with pytest.raises(InputError, match=rf'{cause}.* needs torch.*pip install "\.\[torch\]"'):
            call()
    for command in (["check"], ["bench", "--peer", "transformers"]):
        assert '".[torch]"' in run(*command, "-m", model_directories[0])[2]


def test_unused_gpu_warning_is_logged_once(model_directories, no_torch, monkeypatch, caplog):
    monkeypatch.setattr(placement, "has_nvidia_driver", lambda: True)
    placement._warn_if_gpu_is_unused.cache_clear()
    with caplog.at_level(logging.WARNING):
        Engine(model_directories[0], device="cpu")
        assert not caplog.text
        Engine(*model_directories), Engine(*model_directories)
    assert caplog.text.count("runs on the CPU") == 1


@pytest.mark.parametrize(("found", "on_cpu"), [("mps", True), ("cuda", False)])
def test_auto_device_selects_cpu_backend_over_mps(monkeypatch, found, on_cpu):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(found))
    assert placement.should_use_cpu_backend("auto") == on_cpu
