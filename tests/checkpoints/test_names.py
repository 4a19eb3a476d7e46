"""A model name resolves to a file in a directory, the hub cache or the Ollama store."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.checkpoints.mock_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tokentiming import Engine, InputError
from tokentiming.checkpoints.locate import locate_checkpoint

FILES = ["mmproj-m-F16.gguf", "m-BF16.gguf", "m-f16.gguf", "m.Q4_K_S.gguf", "m-UD-Q4_K_M.gguf"]
FILES += ["m-UD-Q3_K.gguf"]
FILES += ["m-Q4_K_M.gguf", "m-IQ4_XS-v2.gguf", "imatrix.gguf", "README.md"]


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("file") / "m.gguf")


@pytest.fixture
def populate_hub(mock_hub, gguf_path):
    """Return a function that sets the hub's listing and downloads `cached_files`."""

    def populate_repository(cached_files, listing=(), has_listing=True):
        # The client downloads identical contents only once, so each file ends with its name.
        mock_hub.files = {name: gguf_path.read_bytes() + name.encode() for name in listing}
        for name in cached_files:
            huggingface_hub.hf_hub_download(REPOSITORY, name)
        if listing and has_listing:
            huggingface_hub.snapshot_download(REPOSITORY, allow_patterns="README.md")
        mock_hub.requests.clear()
        return mock_hub, mock_hub.requests

    return populate_repository


@pytest.mark.parametrize(
    ("name", "expected_file"),
    [
        ("own/model", "m-Q4_K_M.gguf"),
        ("own/model:q4_k_m", "m-Q4_K_M.gguf"),
        ("hf.co/own/model:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("own/model:F16", "m-f16.gguf"),
        ("own/model:IQ4_XS", "m-IQ4_XS-v2.gguf"),
    ],
)
@pytest.mark.parametrize("has_listing", [True, False])
def test_tag_selects_a_file_and_downloads_it_once(populate_hub, name, expected_file, has_listing):
    server, requests = populate_hub([], sorted(FILES), has_listing)
    assert locate_checkpoint(name).path.name == expected_file
    assert server.get_downloaded_files() == [expected_file]
    requests.clear()
    assert (locate_checkpoint(name).path.name, requests) == (expected_file, [])


@pytest.mark.parametrize(
    ("stems", "tag", "expected_stem"),
    [
        ("eagle3-m-Q8_0 m-MXFP4", "", "m-MXFP4"),
        ("dflash-m-Q8_0 dspark-m-Q8_0 imatrix-m-Q8_0 m-mtp-Q8_0 m-Q8_0", ":Q8_0", "m-Q8_0"),
        ("m-BF16 m-Q8_0 mmproj-m-Q4_K_M", "", "m-Q8_0"),
        ("m-IQ2_S m-IQ3_S", "", "m-IQ2_S"),
        ("m-Q4_K_M-v2 m-Q8_0", "", "m-Q4_K_M-v2"),
        ("m-MTP-Q6_K m-Q6_K", ":Q6_K", "m-MTP-Q6_K"),
        ("m-MTP-Q6_K m-Q6_K", ":m-Q6_K.gguf", "m-Q6_K"),
        ("m-imatrix-Q6_K", ":m-imatrix-Q6_K.gguf", "m-imatrix-Q6_K"),
        ("a_Q6_K m-Q6_K", ":Q6_K", "m-Q6_K"),
        ("m_Q5_K m_Q6_K", ":Q6_K", "m_Q6_K"),
    ],
)
def test_repository_file_is_selected_as_in_llama_cpp(populate_hub, stems, tag, expected_stem):
    populate_hub([], [f"{stem}.gguf" for stem in stems.split()], has_listing=False)
    assert Engine(REPOSITORY + tag).generate("Hi", max_tokens=1).token_ids
    assert locate_checkpoint(REPOSITORY + tag).path.stem == expected_stem


def test_cached_draft_model_is_not_selected_as_target(populate_hub):
    populate_hub(["eagle3-m-Q8_0.gguf"], ["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf"])
    assert locate_checkpoint(REPOSITORY).path.name == "m-MXFP4.gguf"


def test_ambiguous_tag_logs_the_selected_file(populate_hub, caplog):
    populate_hub([], FILES)
    assert locate_checkpoint("own/model:UD").path.name == "m-UD-Q4_K_M.gguf"
    assert "matches 2 GGUF files; using m-UD-Q4_K_M.gguf" in caplog.text


@pytest.mark.parametrize("tag", ["Q4_K", "Q2_K", "mmproj"])
@pytest.mark.parametrize("cached_files", [[], ["m-Q4_K_M.gguf"]])
def test_unmatched_tag_lists_the_files(populate_hub, tag, cached_files):
    populate_hub(cached_files, FILES)
    with pytest.raises(InputError, match=r"no such.*m-UD-Q3_K"):
        locate_checkpoint(f"own/model:{tag}")


def test_shards_in_a_subdirectory_are_one_model(mock_hub, tmp_path):
    write_gguf(tmp_path / "m-Q8_0.gguf", split_max_tensors=8)
    mock_hub.files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    huggingface_hub.hf_hub_download(REPOSITORY, max(mock_hub.files))
    assert Engine("own/model:Q8_0").generate("Hi", max_tokens=2).token_ids
    mock_hub.requests.clear()
    assert Engine("own/model:Q8_0").generate("Hi", max_tokens=2).token_ids
    assert not mock_hub.requests


def test_gguf_directory_resolves_like_a_repository(tmp_path, gguf_path, monkeypatch):
    for name in FILES:
        shutil.copy(gguf_path, tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate_checkpoint(str(tmp_path)).path.name == "m-Q4_K_M.gguf"
    assert (
        locate_checkpoint(f"{tmp_path}:bf16").path.name
        == locate_checkpoint("~/m-BF16.gguf").path.name
        == "m-BF16.gguf"
    )
    with pytest.raises(InputError, match="no such file"):
        locate_checkpoint("mistyped.gguf")


def install_ollama_model(store, manifest_path, gguf_path, **layers):
    layers = {"model": "sha256:ab12", "license": "sha256:cd"} | layers
    layer_entries = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest}
        for kind, digest in layers.items()
    ]
    manifest = Path(store, "manifests", manifest_path)
    for directory in (manifest.parent, store / "blobs"):
        directory.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layer_entries}))
    shutil.copy(gguf_path, store / "blobs/sha256-ab12")


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llama3.2:3b", "registry.ollama.ai/library/llama3.2/3b"),
        ("llama3.2", "registry.ollama.ai/library/llama3.2/latest"),
        ("someone/tuned:q4_K_M", "registry.ollama.ai/someone/tuned/q4_K_M"),
        ("hf.co/own/model:Q4_K_M", "hf.co/own/model/Q4_K_M"),
    ],
)
def test_ollama_name_resolves_to_blob_without_hub_requests(
    populate_hub, tmp_path, gguf_path, name, place
):
    _, requests = populate_hub([])
    install_ollama_model(tmp_path / "ollama", place, gguf_path)
    assert (
        Engine(name).generate("Hi", max_tokens=5).text
        == Engine(gguf_path).generate("Hi", max_tokens=5).text
    )
    assert not requests


@pytest.mark.parametrize(
    ("name", "layers", "cause"),
    [
        ("m:1b", {"adapter": "sha256:ef"}, "adapter"),
        ("m:1b", {"model": "../../secret"}, "names no GGUF"),
        ("m:2b", {}, "Ollama does not have it"),
    ],
)
def test_unusable_ollama_model_is_rejected_with_its_cause(
    populate_hub, tmp_path, gguf_path, name, layers, cause
):
    install_ollama_model(
        tmp_path / "ollama", "registry.ollama.ai/library/m/1b", gguf_path, **layers
    )
    with pytest.raises(InputError, match=cause):
        locate_checkpoint(name)


def test_directory_with_several_models_is_rejected_as_ambiguous(tmp_path, gguf_path):
    (tmp_path / "Q8_0").mkdir()
    for name in ("one-Q4_K_M.gguf", "another-Q4_K_M.gguf", "Q8_0/one-Q8_0.gguf"):
        shutil.copy(gguf_path, tmp_path / name)
    assert locate_checkpoint(f"{tmp_path}:Q8_0").path == tmp_path / "Q8_0/one-Q8_0.gguf"
    for name in (str(tmp_path), f"{tmp_path}:Q4_K_M"):
        with pytest.raises(InputError, match=r"several.*another-Q4_K_M, one-Q4_K_M"):
            locate_checkpoint(name)
