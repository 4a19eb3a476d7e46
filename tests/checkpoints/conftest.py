from threading import Thread

import pytest
from huggingface_hub import constants

from tests.checkpoints.mock_hub import MockHub


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Point this process and its children at a `MockHub`, with an empty cache and no token."""
    with MockHub() as server:
        url_template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
