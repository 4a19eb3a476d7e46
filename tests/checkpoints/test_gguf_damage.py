"""An invalid GGUF file is rejected with a one-line cause and without a large allocation."""

import random
import struct
import tracemalloc

import numpy as np
import pytest

from tests.support.gguf_files import write_gguf
from tokentiming import Engine, InputError
from tokentiming.backends.cpu import loading
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.spec import NotFusedError
from tokentiming.runtime import resources
from tokentiming.runtime.resources import get_available_memory

ONE_LINE_PATTERN = r"\A[^\n]*{}[^\n]*\Z"


@pytest.fixture(scope="module")
def valid_gguf(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("whole") / "m.gguf")
    content = path.read_bytes()
    return content, len(content) - sum(
        tensor.data.nbytes for tensor in read_gguf(path).tensors.values()
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "clip"}, "projector"),
        ({"general.type": "adapter"}, "an adapter"),
        ({"llama.pooling_type": 3}, "embedding model"),
        ({"llama.attention.causal": False}, "embedding model"),
        ({"general.architecture": "next-years"}, "architecture 'next-years'"),
        ({"tokenizer.ggml.pre": "unreleased"}, "pre-tokenizer 'unreleased'"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.merges": ["a nowhere"]}, "vocabulary"),
        ({"tokenizer.ggml.tokens": None}, "tokenizer.ggml.tokens"),
        ({"llama.block_count": None}, "block_count"),
        ({"llama.block_count": 2**31 - 1}, "blk.2"),
        ({"llama.block_count": "two"}, "two"),
        ({"llama.embedding_length": 2**30}, "shape"),
        ({"llama.attention.head_count_kv": 3}, "heads"),
        ({"llama.attention.key_length": 2**30}, "heads"),
        ({"llama.rope.freq_base": -1.0}, "damaged"),
    ],
)
def test_invalid_metadata_is_rejected_with_its_cause(tmp_path, changes, cause):
    with pytest.raises(InputError, match=ONE_LINE_PATTERN.format(cause)):
        Engine(write_gguf(tmp_path / "m.gguf", changes=changes))


@pytest.mark.parametrize(
    "more",
    [
        {"changes": {"llama.attention.logit_softcapping": 30.0}},
        {"changes": {"llama.rope.dimension_count": 6}},
        {"changes": {"llama.block_count": 1}},
        {"tensors": {"blk.0.attn_sinks.weight": np.zeros(4, np.float32)}},
    ],
)
def test_unsupported_metadata_or_tensor_is_rejected(tmp_path, more):
    with pytest.raises(InputError, match=ONE_LINE_PATTERN.format("not supported")):
        Engine(write_gguf(tmp_path / "m.gguf", **more))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "not a GGUF"),
        (lambda content: b"<!doctype html>", "not a GGUF"),
        (lambda content: content[:-100], "truncated"),
        (lambda content: content[:999], "truncated"),
        (lambda content: content[:4] + struct.pack(">I", 3) + content[8:], "big-endian"),
        (lambda content: content[:4] + struct.pack("<I", 1) + content[8:], "version 1"),
        (lambda content: content[:8] + struct.pack("<Q", 2**60) + content[16:], "claims a list"),
        (lambda content: content[:24] + struct.pack("<Q", 2**63) + content[32:], "a string runs"),
    ],
)
def test_corrupt_file_is_rejected_with_its_cause(tmp_path, valid_gguf, damage, cause):
    (tmp_path / "m.gguf").write_bytes(damage(valid_gguf[0]))
    with pytest.raises(InputError, match=ONE_LINE_PATTERN.format(cause)):
        Engine(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("kind", "cause"), [(1, "disagrees"), (26, "type 26"), (999, "type 999"), (12, "cannot hold")]
)
def test_tensor_with_wrong_type_is_rejected(tmp_path, valid_gguf, kind, cause):
    content = bytearray(valid_gguf[0])
    struct.pack_into("<I", content, content.index(b"token_embd.weight") + 17 + 4 + 16, kind)
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(InputError, match=ONE_LINE_PATTERN.format(cause)):
        Engine(tmp_path / "m.gguf")


def test_fuzzed_header_raises_only_expected_errors_with_bounded_memory(tmp_path, valid_gguf):
    (content, header_size), rng, rejection_count = valid_gguf, random.Random(0), 0
    vocabulary_offsets = range(
        content.index(b"tokenizer.ggml.tokens") + 60, content.index(b"tokenizer.ggml.eos")
    )
    offsets = [
        offset
        for offset in range(4, header_size)
        if offset not in vocabulary_offsets or offset % 20 == 0
    ]
    tracemalloc.start()
    for iteration in range(600):
        corrupted = bytearray(content)
        for offset in rng.sample(offsets, rng.choice([1, 1, 3])):
            replacement = rng.choice(
                [b"\0", b"\xff", b"\x7f", b"\xff" * 8, rng.randbytes(1), b"\x09"]
            )
            corrupted[offset : offset + len(replacement)] = replacement
        (path := tmp_path / f"{iteration}.gguf").write_bytes(corrupted)
        try:
            checkpoint = locate_checkpoint(str(path))
            checkpoint.load_generation_config(), checkpoint.load_spec(), checkpoint.load_tokenizer()
        except (InputError, NotFusedError) as error:
            rejection_count += 1
            assert "\n" not in str(error)
        path.unlink()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 300 < rejection_count < 600
    assert peak_bytes < 50e6


def test_model_exceeding_memory_is_rejected_before_packing(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 1000)
    monkeypatch.setattr(loading, "Packer", None)
    with pytest.raises(InputError, match=ONE_LINE_PATTERN.format("iB of memory for its weights")):
        Engine(write_gguf(tmp_path / "m.gguf"))


def test_cgroup_limit_bounds_available_memory(tmp_path):
    for name, content in (("proc/self/cgroup", "0::/a"), ("sys/fs/cgroup/a/memory.max", "5000")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content + "\n")
    assert get_available_memory(tmp_path) == 5000
