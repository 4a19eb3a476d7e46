import os
import sys

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

# Interpret the Triton kernels on the CPU. Set this first: transformers may import Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support import tiny, tokenizers
from tokentiming.cli.main import main
from tokentiming.decoding import loop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_tokenizer_cache(tmp_path_factory):
    constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(
        tmp_path_factory.mktemp("assets")
    )


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    """Checkpoint directories of a tiny target and of a draft with a different tokenizer."""
    directories = []
    for name, vocab_size in (("llama", tiny.VOCAB_SIZE), ("gpt2", 400)):
        directory = tmp_path_factory.mktemp(name)
        tiny.create_model(name, vocab_size=vocab_size).save_pretrained(directory)
        tokenizers.train_tokenizer(vocab_size).save_pretrained(directory)
        directories.append(str(directory))
    return directories


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def proposer_errors(monkeypatch):
    """Fail the test if a built-in proposer raises, although the engine recovers.

    A test that expects such an exception removes it from the yielded list.
    """
    errors, drop_guesser = [], loop._disable_guesser

    def record_error(request, error):
        if type(request.guesser).__module__.startswith("tokentiming."):
            errors.append(error)
        drop_guesser(request, error)

    monkeypatch.setattr(loop, "_disable_guesser", record_error)
    yield errors
    if errors:
        raise errors[0]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a command in-process in an empty directory; return (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tokentiming", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run_command
