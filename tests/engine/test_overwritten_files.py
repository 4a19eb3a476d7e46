"""A model's files change while an engine is using them."""

import os
from dataclasses import fields

import numpy as np
import pytest

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine
from tokentiming.backends.cpu.matmul import packing
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.mapped_file import MappedFile
from tokentiming.checkpoints.spec import Norm
from tokentiming.checkpoints.tensors import F32, map_tensor

PROMPT = list(range(40, 51))


def save_model(directory, name):
    tiny.create_model(name).save_pretrained(directory)
    train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(directory)
    weights_path = directory / "model.safetensors"
    # Reset the mtime, so that a write changes it at any clock resolution.
    os.utime(weights_path, (0, 0))
    return weights_path


def truncate_file(path):
    path.write_bytes(b"")


def overwrite_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def replace_file(path):
    path.with_suffix(".new").write_bytes(b"")
    path.with_suffix(".new").replace(path)


def generate_ids(engine, **options):
    return engine.generate(PROMPT, max_tokens=12, cache_sharing="none", **options).token_ids


@pytest.mark.parametrize("modify", [truncate_file, overwrite_file])
@pytest.mark.parametrize("name", ["llama", "gpt2", "olmo2", "lfm2", "qwen2_moe"])
def test_loaded_model_is_independent_of_its_file(tmp_path, name, modify):
    weights_path = save_model(tmp_path, name)
    engine = Engine(tmp_path, tmp_path)
    modify(weights_path)
    result = engine.generate(PROMPT, max_tokens=12, method="paper")
    assert result.token_ids == tiny.generate_greedy(tiny.create_model(name), PROMPT, 12)
    assert result.stats.accepted_tokens > 0


@pytest.mark.parametrize("modify", [truncate_file, overwrite_file])
@pytest.mark.parametrize(("name", "method"), [("gemma4-inputs", "none"), ("gpt2", "tli,int8=off")])
def test_lazy_read_of_modified_file_raises(tmp_path, name, method, modify):
    weights_path = save_model(tmp_path, name)
    engine = Engine(tmp_path, tmp_path)
    modify(weights_path)
    with pytest.raises(OSError, match=r"modified while in use.*model\.safetensors"):
        generate_ids(engine, method=method)


def test_renaming_another_file_over_a_model_has_no_effect(tmp_path):
    weights_path = save_model(tmp_path, "gemma4-inputs")
    engine = Engine(tmp_path, tmp_path)
    expected = generate_ids(engine)
    replace_file(weights_path)
    assert generate_ids(engine, method="tli,int8=off") == expected


def test_spec_arrays_are_read_only(tmp_path):
    save_model(tmp_path, "gpt2")
    spec = locate_checkpoint(str(tmp_path)).load_spec()
    values = [
        getattr(norm, field.name)
        for norm in (spec.final_norm, *spec.find_components(Norm))
        for field in fields(norm)
    ]
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    assert [array.flags.writeable for array in arrays] == [False] * 10


@pytest.mark.parametrize("row", [0, 700, 1279])
def test_released_pages_are_whole_fault_ranges_inside_the_file(row, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(1280 * 4096))
    tensor = map_tensor(MappedFile(tmp_path / "weights"), 0, F32, (1280, 1024))
    file_start, row_start = tensor.data.ctypes.data, tensor[row].data.ctypes.data
    start, length, _ = packing._get_madvise_arguments(tensor[row])
    assert start == max(row_start >> 21 << 21, file_start)
    assert start + length == min((row_start >> 21) + 1 << 21, file_start + tensor.data.nbytes)
