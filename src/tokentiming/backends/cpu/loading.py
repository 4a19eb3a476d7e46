"""Builds a `CpuBackend` from a spec: selects each matrix's format and checks available memory."""

import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.decoder import CpuBackend
from tokentiming.backends.cpu.kv_cache import CacheShape
from tokentiming.backends.cpu.matmul.float_tile import INT8
from tokentiming.backends.cpu.matmul.formats import describe_formats, select_runtime_format
from tokentiming.backends.cpu.matmul.matrix import Matrix
from tokentiming.backends.cpu.matmul.packing import Packer, release_pages
from tokentiming.backends.cpu.matmul.panels import PanelLayout
from tokentiming.checkpoints.spec import ExpertLinears, Experts, Linear, Norm, Spec, find_linears
from tokentiming.checkpoints.tensors import (
    BF16,
    F16,
    F32,
    INT6,
    TensorFormat,
)
from tokentiming.errors import InputError
from tokentiming.runtime.backend import BackendCapabilities, ExpertRouting, SequenceInput
from tokentiming.runtime.resources import MIN_CONTEXT, require_memory
from tokentiming.runtime.threads import find_fastest_thread_count

# Relative to the L2 norm of an output's weights, for inputs in [-1, 1]. Quantizing such inputs
# causes an error with a standard deviation of at most 0.0046, and a typical output is 0.7.
_KERNEL_TOLERANCE = 0.04
# With more weights for each thread, synchronization is a negligible part of a forward pass.
_MAX_TUNED_BYTES_PER_THREAD = 16 << 20


def start_loading_backend(
    name: str,
    spec: Spec,
    dtype: TensorFormat | None,
    quantize: bool,
    quantize_cache: bool = False,
    max_context: int | None = None,
) -> Callable[[], CpuBackend]:
    """Pack the weights on a background thread, and return a function that waits for the back end.

    `dtype` converts float weights. `quantize` converts them to int6 instead, for a draft model.
    `quantize_cache` stores keys and values in int8. `max_context` limits the cache that must fit.
    """
    spec.check_files_unchanged()
    formats = {linear: select_runtime_format(linear, dtype, quantize) for linear in spec.linears}
    bytes_by_linear = {
        linear: math.prod(
            PanelLayout.from_format(formats[linear]).get_packed_shape(*linear.weight.shape)
        )
        for linear in formats
    }
    bytes_by_format = Counter[TensorFormat]()
    for linear, size in bytes_by_linear.items():
        bytes_by_format[formats[linear]] += size
    # A target in float16 keeps its keys in float32, where they cannot overflow.
    cache_format = {F32: F32, F16: F32, BF16: BF16}.get(bytes_by_format.most_common(1)[0][0], F16)
    cache_format = INT8 if quantize_cache else cache_format
    capabilities = BackendCapabilities(
        describe_formats(formats, bytes_by_format),
        spec.lm_head.shape[0],
        spec.max_context_length,
        weight_bytes=bytes_by_format.total(),
        quantizes_activations=not all(format.is_float for format in bytes_by_format),
        routing=_compute_expert_routing(spec, bytes_by_linear),
        is_quantized_at_load=INT6 in bytes_by_format,
    )
    _check_memory(name, spec, cache_format, capabilities, max_context)
    packer, matrices = Packer(), dict[ExpertLinears, Matrix]()

    def pack_stack(stack: ExpertLinears) -> Matrix:
        if stack not in matrices:
            matrices[stack] = packer.pack_matrix(stack, formats[stack[0]])
        return matrices[stack]

    backend = CpuBackend(spec, pack_stack, cache_format, capabilities)
    executor = ThreadPoolExecutor(1)
    packed = executor.submit(packer.flush_pending)

    def finish_loading() -> CpuBackend:
        executor.shutdown()
        packed.result()
        for matrix in {packed.format: packed for packed in matrices.values()}.values():
            _check_kernel(matrix)
        if quantize and spec.lm_head.format.is_float and isinstance(spec.final_norm, Norm):
            _center_head(backend, spec, spec.final_norm)
        if capabilities.weight_bytes < _MAX_TUNED_BYTES_PER_THREAD * backend.short_pass_threads:
            _tune_thread_count(backend)
        spec.check_files_unchanged()
        return backend

    return finish_loading


def _check_memory(
    name: str,
    spec: Spec,
    cache_format: TensorFormat,
    capabilities: BackendCapabilities,
    max_context: int | None,
) -> None:
    token_count = min(max_context or MIN_CONTEXT, MIN_CONTEXT, spec.max_context_length)
    sizes = CacheShape.from_spec(spec, cache_format).add_sizes(capabilities)
    advice = f"set max_context (--max-context) below {token_count}"
    if cache_format != INT8:
        advice += ", set kv_cache_dtype (--kv-cache-dtype) to int8"
    require_memory(name, sizes.weight_bytes, sizes.get_max_cache_bytes(token_count), advice)


def _compute_expert_routing(spec: Spec, bytes_by_linear: dict[Linear, int]) -> ExpertRouting:
    if not (moe_layers := spec.find_components(Experts)):
        return ExpertRouting()
    active_fraction = moe_layers[0].top_k / len(moe_layers[0].output_projection)
    expert_bytes = sum(
        map(
            bytes_by_linear.__getitem__,
            find_linears(
                tuple((layer.input_projections, layer.output_projection) for layer in moe_layers)
            ),
        )
    )
    all_linears = [Linear(spec.lm_head), *find_linears(spec.blocks)]
    dense_bytes = sum(map(bytes_by_linear.__getitem__, all_linears)) - expert_bytes
    return ExpertRouting(
        expert_bytes * active_fraction / (expert_bytes * active_fraction + dense_bytes),
        active_fraction,
    )


def _check_kernel(matrix: Matrix) -> None:
    """Compare one panel's products with NumPy's, at every tile height that has its own code.

    This guards against wrong kernels on untested processors.
    """
    output_count = min(PanelLayout.from_format(matrix.format).panel_width, matrix.output_count)
    panel = Matrix(
        matrix.format, matrix.panels[:1], np.zeros(output_count, np.float32), matrix.input_count
    )
    weights = panel.dequantize_rows(np.arange(output_count)).astype(np.float64)
    # A non-finite weight is a defect of the model, and fails only the request that uses it.
    is_finite = np.isfinite(weights).all(1)
    weights = weights[is_finite]
    x = np.sin(np.arange(isa.TILE_ROWS * matrix.input_count) ** 1.5).reshape(isa.TILE_ROWS, -1)
    expected = np.einsum("ik,jk", x, weights)
    tolerance = _KERNEL_TOLERANCE * np.linalg.norm(weights, axis=1) + 1e-6
    for row_count in range(1, len(x) + 1):
        errors = np.abs(panel(x[:row_count])[:, is_finite] - expected[:row_count])
        if not (errors.size and (errors <= tolerance).all()):  # NaN fails every comparison
            raise InputError(
                f"The {matrix.format.dtype_name} kernel gives wrong or non-finite results on this "
                "processor; if the model's weights are finite, set NUMBA_CPU_NAME=generic and "
                "report this."
            )


def _tune_thread_count(backend: CpuBackend) -> None:
    def time_pass(thread_count: int) -> float:
        backend.short_pass_threads, start = thread_count, time.perf_counter()
        backend.compute_logits([SequenceInput.from_chain(cache, [0], 1)])
        cache.rollback_to_prefix([], uncached_count=0)
        return time.perf_counter() - start

    cache = backend.create_cache()
    backend.short_pass_threads = find_fastest_thread_count(time_pass, backend.short_pass_threads)


def _center_head(backend: CpuBackend, spec: Spec, final_norm: Norm) -> None:
    """Subtract the head's mean input before the matmul, and add its exact logits to the bias.

    A few large and nearly constant inputs cause most of a quantized head's error.
    """
    capabilities, head = backend.capabilities, spec.lm_head
    calibration_ids = range(300, 308)[: capabilities.max_context]
    tokens = [token % capabilities.vocab_size for token in calibration_ids]
    backend.compute_logits(
        [SequenceInput.from_chain(backend.create_cache(), tokens, max(len(tokens) - 1, 1))]
    )
    mean_input = backend.buffers.hidden_states.array[:, : head.shape[1]].mean(0)
    backend.graph.norm_biases[final_norm] -= mean_input
    head_bias = backend.graph.pack_stack((Linear(head),)).bias
    for first_row in range(0, head.shape[0], 256):
        rows = head[first_row : first_row + 256]
        head_bias[first_row : first_row + 256] += np.einsum("ij,j", rows.to_float32(), mean_input)
        release_pages(rows)
