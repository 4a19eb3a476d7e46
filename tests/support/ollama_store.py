"""Writes models into a directory with the layout of Ollama's store."""

import hashlib
import json

LIBRARY = "manifests-v2/ollama.com/library"


def write_blob(store, content):
    """Store bytes, text or a JSON value, and return its digest."""
    if not isinstance(content, bytes):
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
    digest = hashlib.sha256(content).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / f"blobs/sha256-{digest}").write_bytes(content)
    return f"sha256:{digest}"


def build_manifest(store, gguf_path, config=None, **layers):
    return {
        "config": {"digest": write_blob(store, config or {})},
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": write_blob(store, data)}
            for kind, data in {"model": gguf_path.read_bytes(), **layers}.items()
        ],
    }


def write_manifest(store, manifest, relative_path=f"{LIBRARY}/m/latest"):
    path = store / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path
