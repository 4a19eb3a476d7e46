"""The benchmarks that need no build of llama.cpp run to their end, on tiny models."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.schedule import LLAMA_8B
from benchmarks.setup import Setup
from tests.support import tiny
from tests.support.formats import HERMES
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import train_tokenizer
from tokentiming.bench import questions

pytestmark = pytest.mark.slow

CONTEXT_LENGTH = 2048
TINY_LLAMA = LLAMA_8B | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
EXPECTED_OUTPUTS = {
    "passes": "48 tokens",
    "schedule": "135M, 1 token, 64 cores",
    "rounds": "with top_p 0.95",
    "edits": "x the speed of none",
    "options": "a wrong prediction",
    "interfaces": "chat: first text after",
    "replays": "paper,int8=off + ",
    "alignment": "ranking by depth alone",
    "templates": "Hermes, 1: hermes",
}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmarks")
    for name in ("SmolLM3-3B", "SmolLM2-1.7B-Instruct"):
        model = tiny.create_model(max_position_embeddings=CONTEXT_LENGTH)
        write_gguf(directory / f"{name}-Q4_K_M.gguf", model)
    tiny.create_model(vocab_size=400, max_position_embeddings=CONTEXT_LENGTH).save_pretrained(
        directory / "draft"
    )
    train_tokenizer(400).save_pretrained(directory / "draft")
    (directory / "models/templates").mkdir(parents=True)
    (directory / "models/templates/hermes.jinja").write_text(HERMES.template)
    prompts = Path(questions.__file__).with_name("questions.jsonl")
    return Setup(prompts, directory, directory, directory, limit=1, temperature=0)


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_benchmark_runs_on_tiny_models(setup, name, monkeypatch, capfd):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    draft = str(setup.files / "draft")
    constants = {"REPETITIONS": 1, "SMOLLM2_135M": draft, "GPT2": draft, "LLAMA_8B": TINY_LLAMA}
    for module_name, patched in sys.modules.items():
        if module_name.startswith("benchmarks."):
            for constant, value in constants.items():
                monkeypatch.setattr(patched, constant, value, raising=False)
    BENCHMARKS[name](setup)
    assert EXPECTED_OUTPUTS[name] in capfd.readouterr().out
