"""Forward pass times, beside the limits that memory bandwidth and integer arithmetic set."""

import math
from statistics import median

import numpy as np
from numba import njit, prange

from benchmarks.setup import GPT2, SMOLLM2, SMOLLM2_135M, SMOLLM3
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import Kernel, define_intrinsic
from tokentiming.backends.cpu.codegen.vectors import I16, I32, allocate_local, emit_loop
from tokentiming.backends.cpu.execution.program import run_kernel
from tokentiming.backends.cpu.matmul.dot_products import add_quad_products, multiply_pairs
from tokentiming.bench.timing import PassTimer, time_call
from tokentiming.checkpoints.locate import locate_checkpoint
from tokentiming.checkpoints.spec import Linear, find_linears
from tokentiming.engine.loader import Loader
from tokentiming.runtime.threads import get_thread_count

CONTEXT_LENGTH, REPETITIONS = 300, 9
STREAM_COUNT = 4  # per thread; one stream does not saturate the memory bandwidth
SUM_COUNT, ITERATION_COUNT = 12, 2**22  # independent sums hide the instructions' latency


@njit(parallel=True)
def read_memory(blocks):
    total = 0
    for index in prange(len(blocks)):
        block, subtotal = blocks[index], 0
        for offset in range(blocks.shape[2]):
            for stream in range(STREAM_COUNT):
                subtotal += block[stream, offset]
        total += subtotal
    return total


@define_intrinsic()
def multiply_registers(data, iteration_count):
    """Emit only the instructions that multiply bytes and add their products, but not `smmla`."""
    weights = data.start.load(I32, isa.INTEGER_LANES)
    sums = [data.get_row_address(row).load(I32, isa.INTEGER_LANES) for row in range(SUM_COUNT)]
    addresses = list(map(allocate_local, sums))
    with emit_loop(iteration_count):
        for address in addresses:
            total = address.load(I32, isa.INTEGER_LANES)
            if isa.HAS_PAIR_SUMS:
                address.store((multiply_pairs(weights, total) + total.view(I16)).view(I32))
            else:
                address.store(add_quad_products(total, weights, total))
    for row, address in enumerate(addresses):
        data.get_row_address(row).store(address.load(I32, isa.INTEGER_LANES))


@Kernel
def multiply_at_peak(task_index, task_count, data):
    multiply_registers(data[task_index], ITERATION_COUNT)


def time_multiply_add():
    """Return the seconds for one multiply-add of bytes, at the peak rate of all threads."""
    data = np.ones((get_thread_count(), SUM_COUNT, isa.INTEGER_LANES), np.int32)
    return time_call(run_kernel, multiply_at_peak, data) / (data.nbytes * ITERATION_COUNT)


def report_pass_times(name, backend, weight_count, token_counts):
    memory, capabilities = np.ones((16, STREAM_COUNT, 2**21), np.int64), backend.capabilities
    byte_count = capabilities.weight_bytes + CONTEXT_LENGTH * capabilities.bytes_per_token
    timer = PassTimer(backend, CONTEXT_LENGTH)
    timings = [
        [
            time_call(read_memory, memory) * byte_count / memory.nbytes,
            time_multiply_add() * weight_count,
            *map(timer.time_forward_pass, token_counts),
        ]
        for _ in range(REPETITIONS)
    ]
    memory_s, token_s, *pass_times = map(median, zip(*timings, strict=True))
    print(f"{name}: bandwidth {memory_s * 1e3:.1f} ms, arithmetic {token_s * 1e3:.2f} ms a token")
    for token_count, seconds in zip(token_counts, pass_times, strict=True):
        ratio = seconds / max(memory_s, token_s * token_count)
        print(f"  {token_count} tokens: {seconds * 1e3:.1f} ms, {ratio:.2f}x the limit", flush=True)


def count_multiplied_weights(name):
    spec = locate_checkpoint(name).load_spec()
    linears = [Linear(spec.lm_head), *find_linears(spec.blocks)]
    return sum(math.prod(linear.weight.shape) for linear in linears)


def measure_forward_passes(setup):
    """Time forward passes of both targets in Q4_K_M and both drafts, by token count."""
    loader = Loader(device="cpu")
    for name in (SMOLLM3, SMOLLM2):
        path = setup.find_gguf(name)
        backend, weight_count = loader.load_target(path).backend, count_multiplied_weights(path)
        report_pass_times(name, backend, weight_count, (1, 2, 4, 6, 8, 12, 48))
    for name in (SMOLLM2_135M, GPT2):
        backend = loader.load_draft(name).get_backend(int8=True)
        report_pass_times(name, backend, count_multiplied_weights(name), (1, 2, 4, 48))
