"""Tensors in every format, with the `gguf` package as the reference. Does not import torch."""

import gguf
import numpy as np

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.matmul.blocks import BLOCK_FORMATS
from tokentiming.backends.cpu.matmul.formats import select_runtime_format
from tokentiming.backends.cpu.matmul.packing import Packer
from tokentiming.backends.cpu.matmul.transcoding import TRANSCODERS
from tokentiming.checkpoints.spec import Linear
from tokentiming.checkpoints.tensors import INT6, Tensor, TensorFormat

FORMAT_NAMES = [*BLOCK_FORMATS, *TRANSCODERS, "F32", "F16", "BF16"]
# The byte offsets of a block's float16 scales, and a scale that gives weights of about 0.1.
_SCALE_FIELDS = {"Q4_K": ([0, 2], 5e-4), "Q5_K": ([0, 2], 2e-4), "Q6_K": ([208], 1e-4)}
_SCALE_FIELDS |= {"IQ4_NL": ([0], 2e-3), "IQ4_XS": ([0], 1e-4), "Q3_K": ([108], 3e-3)}
_SCALE_FIELDS |= {"Q2_K": ([80, 82], 8e-3), "IQ3_XXS": ([0], 6e-4), "IQ3_S": ([0], 7e-4)}
_SCALE_FIELDS |= dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), ([0], 2e-3))
_SCALE_FIELDS |= {"IQ1_S": ([0], 1.5e-2), "IQ1_M": ([], 1.5e-2), "NVFP4": ([], 0)}
_SCALE_FIELDS |= {"TQ1_0": ([52], 0.1), "TQ2_0": ([64], 0.1)}
# The ratio of a block's second float16 to its first that centers the weights.
_OFFSET_RATIOS = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def get_ggml_type(name):
    return gguf.GGMLQuantizationType[name]


def quantize_weight(name, weight, seed=0):
    """Return the quantized bytes, or random blocks for a type in `_SCALE_FIELDS`."""
    if name not in _SCALE_FIELDS:
        return gguf.quantize(weight, get_ggml_type(name))
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[get_ggml_type(name)]
    offsets, scale = _SCALE_FIELDS[name]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (weight.size // block_length, block_bytes), np.uint8)
    scales = (rng.uniform(0.5, 1.5, (len(blocks), 1)) * scale).astype(np.float16)
    for offset, multiplier in zip(offsets, (1, _OFFSET_RATIOS.get(name)), strict=False):
        blocks[:, offset : offset + 2] = (scales * multiplier).view(np.uint8)
    if name == "IQ1_M":  # the scale is in the top nibbles of the last four 16-bit fields
        nibbles = scales.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    if name == "NVFP4":  # E4M3 scales below 2**-4
        blocks[:, :4] %= 24
    return blocks.reshape(len(weight), -1)


def create_tensor(name, weight):
    """Return the quantized tensor and its dequantized values."""
    format = TensorFormat(name, *gguf.GGML_QUANT_SIZES[get_ggml_type(name)])
    data = quantize_weight(name, weight)
    return Tensor(format, data.view(format.element_dtype)), gguf.dequantize(
        data, get_ggml_type(name)
    )


def round_trip_int6(weight):
    groups = weight.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / np.float32(-32)
    quantized = np.minimum(np.floor(groups * (1 / scales) + np.float32(32.5)), 63) - 32
    return (quantized * scales.astype(np.float16)).reshape(weight.shape)


def pack_matrix(weight, format=None, bias=None):
    packer, linear = Packer(), Linear(weight, bias)
    matrix = packer.pack_matrix([linear], format or select_runtime_format(linear, None, False))
    packer.flush_pending()
    return matrix


def check_matmul(name, outputs=77, inputs=512):
    """Assert that packing preserves weights, and the matmul is correct and batch-invariant."""
    rng = np.random.default_rng(1)
    floats = rng.normal(size=(outputs, inputs)).astype(np.float32)
    stored, weight = create_tensor("F32" if name == INT6.name else name, floats)
    bias_tensor, bias = create_tensor("F32", rng.normal(size=outputs).astype(np.float32))
    matrix = pack_matrix(stored, INT6 if name == INT6.name else None, bias_tensor)
    # INT6 is not a file format.
    if name == INT6.name:
        weight = round_trip_int6(floats)
    np.testing.assert_array_equal(matrix.dequantize_rows(np.arange(outputs)), weight)
    # Integers with a maximum of 127 in each group are exact under both activation quantizations.
    # The last two rows produce the largest possible sums.
    x = rng.integers(-127, 128, (53, inputs)).astype(np.float32)
    x[:, ::32], x[-2], x[-1] = 127, 127, -127
    if isa.HAS_PAIR_SUMS and name in BLOCK_FORMATS and BLOCK_FORMATS[name].is_signed:
        # Without VNNI, each adjacent pair must also sum to less than the maximum.
        even_columns = x[:-2, ::2]
        x[:-2, 1::2] = x[:-2, 1::2].clip(-125 - even_columns, 125 - even_columns)
    x *= 2.0 ** rng.integers(-9, 3, inputs // 32 + 1).repeat(32)[:inputs].astype(np.float32)
    product, expected = matrix(x), x.astype(float) @ weight.T + bias
    np.testing.assert_allclose(product, expected, atol=2e-5 * (np.abs(x) @ np.abs(weight.T)).max())
    for row_count in (*range(1, 14), 49):
        assert np.array_equal(matrix(x[-row_count:]), product[-row_count:])
