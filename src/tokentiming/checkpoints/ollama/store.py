"""Finds a model in Ollama's store: a manifest, and the blobs that hold its layers."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tokentiming.checkpoints.ollama.modelfile import Modelfile, OllamaCheckpoint
from tokentiming.errors import InputError, summarize_error

_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.-]*(?::\d+)?)/)?(?P<namespace>\w[\w.-]*)/)?"
    r"(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?"
)
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]+)")
_PUBLIC_HOSTS = ("ollama.com", "registry.ollama.ai")
_GGUF_RUNNERS = ("llamacpp", "ggml")  # In Ollama's order of preference.

_LAYER_PREFIX = "application/vnd.ollama.image."
_APPLIED_LAYERS = {"model", "template", "prompt", "system", "params", "messages"}
# These do not affect the output for a text prompt. Manifests are listed only to retain their blobs.
_IGNORED_LAYERS = {
    "license",
    "projector",
    "draft",
    "embed",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.ollama.manifest.list.v2+json",
}


def find_ollama_checkpoint(name: str) -> OllamaCheckpoint | None:
    """Return the model that `ollama list` shows as `name`, or None if no store has it."""
    for store in _list_stores():
        for pattern in _list_manifest_patterns(name):
            for manifest_path in sorted(store.glob(pattern, case_sensitive=False)):
                if manifest_path.is_file():  # manifests-v2 holds symlinks, which may dangle.
                    return OllamaCheckpoint(name, *_read_model(store, manifest_path))
    return None


def _list_stores() -> list[Path]:
    """Return OLLAMA_MODELS, or else the stores of the user and of the Linux service."""
    if directory := os.environ.get("OLLAMA_MODELS"):
        return [Path(directory)]
    return [Path(os.path.expanduser("~/.ollama/models")), Path("/usr/share/ollama/.ollama/models")]  # noqa: PTH111


def _list_manifest_patterns(name: str) -> list[str]:
    """Return the manifest's possible paths within a store, in Ollama's order of lookup."""
    if not (match := _NAME.fullmatch(name)):
        return []
    host = match["host"] or _PUBLIC_HOSTS[0]
    hosts = _PUBLIC_HOSTS if host.lower() in _PUBLIC_HOSTS else (host,)
    suffix = f"{match['namespace'] or 'library'}/{match['model']}/{match['tag'] or 'latest'}"
    return [
        f"manifests-v2/{hosts[0].replace(':', '%3A')}/{suffix}",
        *(f"manifests/{legacy_host}/{suffix}" for legacy_host in hosts),
    ]


def _read_model(store: Path, manifest_path: Path) -> tuple[Path, Modelfile]:
    """Return the path of the GGUF blob, and the contents of the other layers."""
    try:
        manifest = _select_manifest(store, json.loads(manifest_path.read_bytes()))
        layers = [
            (layer["mediaType"].removeprefix(_LAYER_PREFIX), layer["digest"])
            for layer in manifest.get("layers") or ()
        ]
        _check_layers(layers, manifest_path)
        digests = dict(layers) | {"config": (manifest.get("config") or {}).get("digest", "")}
        texts = {
            layer_type: _get_blob_path(store, digest).read_bytes().decode(errors="replace")
            for layer_type, digest in digests.items()
            if digest and layer_type != "model" and layer_type not in _IGNORED_LAYERS
        }
        return _get_blob_path(store, digests["model"]), Modelfile.from_layers(texts)
    except InputError:
        raise
    except (OSError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {manifest_path} ({summarize_error(error)}); pull or create the model "
            "again."
        ) from error


def _select_manifest(store: Path, manifest: Any) -> Any:
    """Resolve a manifest list, which has one child per runner, to its local GGUF child."""
    for runner in _GGUF_RUNNERS:
        for child in manifest.get("manifests") or ():
            if child.get("runner", "").lower() != runner:
                continue
            if child.get("layers"):
                return child
            if (path := _get_blob_path(store, child["digest"])).is_file():
                return json.loads(path.read_bytes())
    return manifest


def _check_layers(layers: list[tuple[str, str]], manifest_path: Path) -> None:
    model_digests = [digest for layer_type, digest in layers if layer_type == "model"]
    if not any(map(_DIGEST.fullmatch, model_digests)):
        raise InputError(
            f"{manifest_path} names no GGUF file; choose a model that Ollama runs from one."
        )
    if len(model_digests) > 1:
        raise InputError(
            f"{manifest_path} has {len(model_digests)} model layers, and only one is supported; "
            "give the path of the original GGUF shards."
        )
    for layer_type, _ in layers:
        if layer_type not in _APPLIED_LAYERS | _IGNORED_LAYERS:
            remedy = (
                "merge it into the model" if layer_type == "adapter" else "remove it from the model"
            )
            raise InputError(
                f"{manifest_path} has the layer {layer_type[:80]!r}, which is not supported; "
                f"{remedy}."
            )


def _get_blob_path(store: Path, digest: str) -> Path:
    if not (match := _DIGEST.fullmatch(digest)):
        raise ValueError(f"{digest[:80]!r} is not a SHA-256 digest")
    return store / "blobs" / f"sha256-{match[1]}"
