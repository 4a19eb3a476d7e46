import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import gguf_files
from tests.support.ollama_store import build_manifest, write_manifest
from tokentiming.checkpoints.fingerprint import compute_fingerprint


@pytest.fixture
def save_model(tmp_path):
    def save_directory(name, norm=1.0, config="{}"):
        """The `norm` tensor is stored after the file's head, between two sampled blocks."""
        (path := tmp_path / name).mkdir()
        matrix = np.zeros(5_000_000, np.float32)
        tensors = {"a": matrix, "b": np.full(4, norm, np.float32), "c": matrix[:9999].copy()}
        save_file(tensors, path / "model.safetensors")
        (path / "config.json").write_text(config)
        return str(path)

    return save_directory


def test_fingerprint_depends_on_every_tensor_and_the_config_but_not_the_path(save_model):
    original = compute_fingerprint(save_model("original"))
    assert compute_fingerprint(save_model("copy")) == original
    assert compute_fingerprint(save_model("tuned", norm=2.0)) != original
    assert compute_fingerprint(save_model("configured", config='{"rope_theta": 1}')) != original


def test_fingerprint_of_an_ollama_model_depends_on_its_modelfile(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    gguf_path, fingerprints = gguf_files.write_gguf(tmp_path / "m.gguf"), []
    for layers in (
        {"system": "French"},
        {"system": "German"},
        {"system": "French", "params": {"temperature": 1}},
        {"system": "French", "template": "{{ .Prompt }}"},
        {"system": "French"},
    ):
        write_manifest(tmp_path, build_manifest(tmp_path, gguf_path, **layers))
        fingerprints.append(compute_fingerprint("m:latest"))
    assert (len(set(fingerprints)), fingerprints[0]) == (4, fingerprints[-1])
