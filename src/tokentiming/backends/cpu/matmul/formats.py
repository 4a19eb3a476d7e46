"""Selects the format in which each matrix is packed and multiplied."""

from collections import Counter
from collections.abc import Iterable

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.matmul.transcoding import TRANSCODERS
from tokentiming.checkpoints.spec import Linear
from tokentiming.checkpoints.tensors import INT6, MXFP4, SPLIT_MXFP4, TensorFormat


def select_runtime_format(
    linear: Linear, dtype: TensorFormat | None, quantize: bool
) -> TensorFormat:
    if (stored_format := linear.weight.format).is_float:
        return INT6 if quantize and linear.is_quantizable else dtype or stored_format
    if transcoder := TRANSCODERS.get(stored_format.name):
        return transcoder.target
    return MXFP4 if stored_format == SPLIT_MXFP4 else stored_format


def describe_formats(linears: Iterable[Linear], bytes_by_format: Counter[TensorFormat]) -> str:
    """Return a description such as "fused Q4_K + Q6_K, AVX2"."""
    stored_names = {
        transcoder.target: transcoder.name
        for linear in linears
        if (transcoder := TRANSCODERS.get(linear.weight.format.name))
    }
    names = " + ".join(
        stored_names.get(format, format.dtype_name) for format, _ in bytes_by_format.most_common()
    )
    is_float = bytes_by_format.most_common(1)[0][0].is_float
    return f"fused {names}, {isa.FLOAT_ISA_NAME if is_float else isa.INTEGER_ISA_NAME}"
