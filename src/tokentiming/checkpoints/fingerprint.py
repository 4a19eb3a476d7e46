"""Identifies a model by samples of its files' contents, regardless of path and timestamps."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from tokentiming.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokentiming.checkpoints.gguf.reader import list_shard_names, read_gguf
from tokentiming.checkpoints.huggingface.safetensors_file import read_safetensors
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.ollama.modelfile import OllamaCheckpoint

_HEADER_BYTES = 16 << 20  # covers a GGUF header, with its tokenizer and chat template
_BLOCK_COUNT, _BLOCK_BYTES = 256, 4096  # evenly spaced over the rest of a file
_TENSOR_SAMPLE_LENGTH = 1024  # array elements
_DIRECTORY_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "adapter_model.*",
)


def compute_fingerprint(*model_names: str) -> str:
    """Fine-tuning changes whole tensors, so a sample of every tensor detects it."""
    digest = hashlib.sha256()
    for name in model_names:
        for sample in _sample_model(name):
            digest.update(sample)
    return digest.hexdigest()[:16]


def _sample_model(name: str) -> Iterator[bytes]:
    checkpoint = locate_checkpoint(name)
    path = checkpoint.path
    if isinstance(checkpoint, GgufCheckpoint):
        if isinstance(checkpoint, OllamaCheckpoint):
            yield ascii(checkpoint.modelfile).encode()
        files = list(map(path.with_name, list_shard_names(path.name)))
        tensors = list(read_gguf(path).tensors.values())
    else:
        if checkpoint.adapter_base:
            yield from _sample_model(checkpoint.adapter_base)
        files = checkpoint.fetch_weight_files()
        tensors = [t for file in files for t in read_safetensors(file).values() if t is not None]
        files = files or sorted(path.glob("pytorch_model*.bin"))
        files += [file for pattern in _DIRECTORY_PATTERNS for file in sorted(path.glob(pattern))]
    for file in files:
        yield from _sample_file(file)
    for tensor in tensors:
        middle = tensor.data.size // 2
        yield tensor.data.flat[middle : middle + _TENSOR_SAMPLE_LENGTH].tobytes()


def _sample_file(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    yield size.to_bytes(8)
    with path.open("rb") as file:
        yield file.read(_HEADER_BYTES)
        for offset in range(_HEADER_BYTES, size, max(size // _BLOCK_COUNT, 1)):
            file.seek(offset)
            yield file.read(_BLOCK_BYTES)
