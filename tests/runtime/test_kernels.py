import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numba
import numpy as np
import pytest
import torch

from tests.support import blocks
from tokentiming import Engine, InputError
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import Kernel
from tokentiming.backends.cpu.execution.program import Program
from tokentiming.backends.cpu.kernels import rowwise
from tokentiming.backends.cpu.matmul.matrix import Matrix
from tokentiming.backends.cpu.matmul.transcoding import TRANSCODERS
from tokentiming.checkpoints.gguf.reader import read_gguf
from tokentiming.checkpoints.tensors import BF16, F16, F32, INT6, Tensor

pytestmark = pytest.mark.slow


# The maximum bits per weight, once packed.
LOW_BIT_LIMITS = {"Q2_K": 2.63, "Q3_K": 3.57, "TQ1_0": 2.07, "TQ2_0": 2.07, "NVFP4": 4.5}
LOW_BIT_LIMITS |= {"IQ1_S": 2.19, "IQ1_M": 2.57, "IQ2_XXS": 3.19, "IQ2_XS": 3.32, "IQ2_S": 3.32}
LOW_BIT_LIMITS |= {"IQ3_XXS": 4.19, "IQ3_S": 4.19}


def generate_floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", blocks.FORMAT_NAMES)
def test_each_format_preserves_weights_and_matmul_row_is_independent_of_batch(name):
    blocks.check_matmul(name)


@pytest.mark.parametrize("name", LOW_BIT_LIMITS)
def test_low_bit_file_tensor_has_exactly_the_values_of_gguf_in_few_bits(name, tmp_path):
    """Random bytes cover every codebook entry and subscale, and subnormal and infinite scales."""
    ggml_type = blocks.get_ggml_type(name)
    shape = gguf.quant_shape_to_byte_shape((333, 1280), ggml_type)
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "tensor.gguf", "llama")
    writer.add_tensor("weight", data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    matrix = blocks.pack_matrix(read_gguf(tmp_path / "tensor.gguf").tensors["weight"])
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(data, ggml_type)
    actual, is_finite = matrix.dequantize_rows(np.arange(333)), np.isfinite(expected)
    assert np.array_equal(np.isfinite(actual), is_finite)
    assert np.array_equal(actual[is_finite], expected[is_finite])
    assert matrix.panels[0].nbytes * 8 / (isa.INTEGER_PANEL_WIDTH * 1280) <= LOW_BIT_LIMITS[name]


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 71), (1100, 4100)])
def test_float_matmul_is_correct_for_any_shape(name, outputs, inputs):
    blocks.check_matmul(name, outputs, inputs)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL"])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_quantized_weights_do_not_overflow_accumulator(name, byte):
    stored, _ = blocks.create_tensor(name, generate_floats(8, 256))
    data = stored.data.reshape(-1, stored.format.block_bytes).copy()
    data[:, slice(0, 192) if name == "Q6_K" else slice(2, None)] = byte
    stored = Tensor(stored.format, data.reshape(stored.data.shape))
    x = np.ones((1, 256), np.float32)
    np.testing.assert_allclose(
        blocks.pack_matrix(stored)(x), x @ stored.to_float32().T, rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("name", TRANSCODERS)
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x92, 0xFF])  # 0x92 repeats IQ2's largest code, 2
def test_extreme_transcoded_weights_do_not_overflow_accumulator(name, byte):
    matrix = blocks.pack_matrix(blocks.create_tensor(name, generate_floats(8, 256))[0])
    matrix.panels[..., 2 * isa.INTEGER_PANEL_WIDTH :] = byte  # all but the float16 scales
    x = np.ones((1, 256), np.float32)
    expected = x @ matrix.dequantize_rows(np.arange(8)).T
    np.testing.assert_allclose(matrix(x), expected, rtol=1e-4, atol=1e-3)


def test_nvfp4_matmul_is_correct_for_every_scale():
    stored, _ = blocks.create_tensor("NVFP4", generate_floats(256, 64))
    data = stored.data.copy()
    data[:, :4], data[:, 4:] = np.arange(256)[:, None], 0x77  # the code of the largest value
    stored, x = Tensor(stored.format, data), np.ones((1, 64), np.float32)
    np.testing.assert_allclose(blocks.pack_matrix(stored)(x), x @ stored.to_float32().T, rtol=1e-5)


def test_adjacent_activations_rounded_up_do_not_overflow():
    stored, weight = blocks.create_tensor("Q8_0", np.ones((8, 32), np.float32))
    fraction = np.linspace(0, 1, 1009, dtype=np.float32)
    x = np.tile(np.stack([fraction, 1 - fraction], axis=1), 16)
    # Quantizing a group changes each pair's sum by less than 1/126 of the group's maximum.
    np.testing.assert_allclose(blocks.pack_matrix(stored)(x), x @ weight.T, rtol=0.0081)


@pytest.mark.parametrize("transposed", [False, True])
def test_int6_quantization_handles_strided_rows_and_partial_blocks(transposed):
    weight = generate_floats(70, 71)
    stored = Tensor(F32, (weight.T.copy().T if transposed else weight).view(np.uint32))
    expected = blocks.round_trip_int6(np.pad(weight, ((0, 0), (0, 25))))[:, :71]
    assert np.array_equal(blocks.pack_matrix(stored, INT6).dequantize_rows(np.arange(70)), expected)


@pytest.mark.parametrize(("format", "dtype"), [(BF16, torch.bfloat16), (F16, torch.float16)])
def test_float_conversion_rounds_as_in_torch(format, dtype):
    weight = np.concatenate(
        [generate_floats(500), generate_floats(20) * 1e-6, [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]],
        dtype="f",
    )
    actual = blocks.pack_matrix(Tensor(F32, weight[None].view(np.uint32)), format).dequantize_rows(
        np.arange(1)
    )
    assert np.array_equal(actual[0], torch.from_numpy(weight).to(dtype).float())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_input_affects_only_its_own_row(bad):
    x = generate_floats(3, 256)
    x[1, 40] = bad
    finite = np.isfinite(
        blocks.pack_matrix(blocks.create_tensor("Q4_K", generate_floats(8, 256))[0])(x)
    )
    assert finite.tolist() == [[True] * 8, [False] * 8, [True] * 8]


def test_exp_is_accurate_and_zero_at_negative_infinity():
    exp, x = numba.njit(lambda x: rowwise.exp(x)), np.linspace(-86, 87, 4001, dtype=np.float32)
    np.testing.assert_allclose([exp(value) for value in x], np.exp(x.astype(float)), rtol=3e-7)
    assert exp(np.float32(-np.inf)) == 0


@Kernel
def accumulate_previous_stage(task_index, task_count, counts, stage):
    counts[stage, task_index] = 1
    for other_task in range(task_count):
        counts[stage, task_index] += counts[stage - 1, other_task] % 1000


def test_stage_sees_all_writes_of_previous_stage_from_any_thread():
    def run_program(_):
        program, counts, expected = Program(), np.zeros((3000, 5), np.int64), 0
        for stage in range(1, len(counts)):
            program.add_kernel(accumulate_previous_stage, counts, stage, task_count=5)
            expected = 1 + expected % 1000 * 5
        program.run()
        return counts[-1].tolist() == [expected] * 5

    assert run_program(0)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run_program, range(3)))


def zero_every_fifth(out):
    out.ravel()[::5] = 0
    return out


KERNEL_FAULTS = {
    "reversed outputs": ("__call__", lambda out: out[:, ::-1]),
    "only NaN": ("__call__", lambda out: out * np.nan),
    "a fifth of the values": ("__call__", zero_every_fifth),
    "every value off by a fifth": ("__call__", lambda out: out * 1.2),
    "one tile height": ("__call__", lambda out: out * (len(out) != 5)),
    "NaN weights": ("dequantize_rows", lambda out: out * np.nan),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_incorrect_kernel_is_detected_at_load(model_directories, monkeypatch, fault):
    name, corrupt = KERNEL_FAULTS[fault]
    method = getattr(Matrix, name)
    monkeypatch.setattr(Matrix, name, lambda self, x: corrupt(method(self, x)))
    with pytest.raises(InputError, match="NUMBA_CPU_NAME=generic"):
        Engine(model_directories[0])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not isa.HAS_AVX2, reason="needs x86 with AVX2"
)
@pytest.mark.parametrize("variant", ["portable", "avx2", "avx512", "vnni"])
def test_kernels_for_other_processors_are_correct(variant, tmp_path):
    command = [sys.executable, "-m", "tests.support.other_processors", variant]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
