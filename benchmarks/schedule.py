"""Projects a forward pass onto many cores, from the measured duration of each of its tasks."""

import ctypes
import heapq
import time
from collections import Counter, deque
from dataclasses import dataclass
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.setup import SMOLLM2_135M
from tokentiming.backends.cpu.codegen.jit import Kernel, call_function, create_stack_allocator
from tokentiming.backends.cpu.execution import program as program_module
from tokentiming.backends.cpu.execution.program import Program
from tokentiming.backends.cpu.execution.workers import STAGE_START, TaskQueues, get_function_address
from tokentiming.backends.cpu.loading import start_loading_backend
from tokentiming.bench.timing import PassTimer
from tokentiming.checkpoints.families.spec_builder import build_spec
from tokentiming.checkpoints.tensors import F32, Tensor, TensorFormat
from tokentiming.engine.loader import Loader
from tokentiming.runtime.threads import get_thread_count

CONTEXT_LENGTH, REPETITIONS = 300, 7
# Assumed costs. Cache line transfers are serialized, so a barrier's cost grows with the cores.
BYTES_PER_SECOND = {8: 70e9, 16: 120e9, 64: 400e9}  # of memory, by core count
LINE_TRANSFER_S, OWN_CLAIM_S, STEAL_DELAY_S = 0.06e-6, 0.02e-6, 0.7e-6
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
    "rope_interleaved": True,
    "tie_word_embeddings": True,
}

allocate_timespecs = create_stack_allocator(np.int64, 2, 2)


@Kernel
def time_task(index, _, tasks, clock_function, clock_id, nanoseconds):
    times = allocate_timespecs()
    call_function(clock_function, clock_id, np.int64(times[0].ctypes.data), 0)
    call_function(tasks[index, 0], tasks[index, 1], tasks[index, 2], tasks[index, 3])
    call_function(clock_function, clock_id, np.int64(times[1].ctypes.data), 0)
    nanoseconds[index] = (times[1, 0] - times[0, 0]) * 10**9 + times[1, 1] - times[0, 1]


@dataclass
class Trace:
    tasks: np.ndarray
    task_seconds: np.ndarray
    weight_bytes: Counter  # by stage start
    pass_seconds: float


def record_trace(load_backend, core_count, token_count):
    """Split a model's tasks for `core_count` cores, and time them on this machine's cores."""
    weight_bytes, bind_call = Counter(), Program.bind_call

    def count_weights(program, kernel, *arguments):
        stacks = (a for a in arguments if isinstance(a, np.ndarray) and a.ndim == 4)
        weight_bytes[len(program)] += sum(stack.nbytes for stack in stacks)
        return bind_call(program, kernel, *arguments)

    with (
        patch.object(program_module, "get_thread_count", lambda: core_count),
        patch.object(Program, "bind_call", count_weights),
    ):
        backend = load_backend()
    program, timer = backend.graph.program, PassTimer(backend, CONTEXT_LENGTH)
    tasks, nanoseconds = np.array(program.tasks), np.zeros(len(program), np.int64)
    clock = get_function_address(ctypes.CDLL(None).clock_gettime), time.CLOCK_MONOTONIC
    timed_program = Program()
    call = timed_program.bind_call(time_task, tasks, *clock, nanoseconds)
    timed_program.tasks = [(*call, i, 0, start) for i, start in enumerate(tasks[:, STAGE_START])]
    pass_seconds, samples = [], []
    for _ in range(REPETITIONS):
        pass_seconds.append(timer.time_forward_pass(token_count))
        with patch.object(backend.graph, "program", timed_program):
            timer.time_forward_pass(token_count)
        samples.append(nanoseconds / 1e9)
    return Trace(tasks, np.median(samples, axis=0), weight_bytes, median(pass_seconds))


def simulate_stage(task_seconds, owners, core_count):
    """Return a stage's duration. A core runs its own queue, and then steals from the others."""
    queues = [deque(task_seconds[owners == core]) for core in range(core_count)]
    idle_cores, end = [(0.0, core) for core in range(core_count)], 0.0
    while any(queues):
        now, core = heapq.heappop(idle_cores)
        if not (queue := queues[core]):
            queue = next(filter(None, queues[core:] + queues[:core]))
            now += STEAL_DELAY_S
        now += OWN_CLAIM_S + queue.popleft()
        heapq.heappush(idle_cores, (now, core))
        end = max(end, now)
    # Each core that had tasks writes the shared counter, and then all read it.
    return end + LINE_TRANSFER_S * (len(set(owners)) + 1)


def simulate_pass(trace, core_count):
    """Return a pass's duration, and the fraction of it that an average core waits for others."""
    owners, starts = TaskQueues(trace.tasks, core_count).owners, trace.tasks[:, STAGE_START]
    total_seconds = busy_seconds = 0.0
    for start in np.unique(starts):
        task_seconds = trace.task_seconds[starts == start]
        # Where the cores would exceed the bandwidth, all of the stage's tasks slow down.
        memory_seconds = trace.weight_bytes[start] / BYTES_PER_SECOND.get(core_count, np.inf)
        active_count = min(core_count, len(task_seconds))
        task_seconds = task_seconds * max(memory_seconds * active_count / task_seconds.sum(), 1)
        total_seconds += simulate_stage(task_seconds, owners[starts == start], core_count)
        busy_seconds += task_seconds.sum() / core_count
    return total_seconds, 1 - busy_seconds / total_seconds


def load_synthetic_target():
    """Load a model with the shapes of `LLAMA_8B`, whose weights are equal Q4_K blocks."""
    hidden, intermediate = LLAMA_8B["hidden_size"], LLAMA_8B["intermediate_size"]
    kv_width = hidden * LLAMA_8B["num_key_value_heads"] // LLAMA_8B["num_attention_heads"]
    q4_k = TensorFormat("Q4_K", 256, 144)
    blocks = np.full((max(LLAMA_8B["vocab_size"], intermediate), hidden // 256 * 144), 4, np.uint8)

    def create_matrix(output_count, input_count):
        data = blocks.ravel()[: output_count * input_count // 256 * 144]
        return Tensor(q4_k, data.reshape(output_count, -1))

    shapes = {"attn_q": (hidden, hidden), "attn_output": (hidden, hidden)}
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (kv_width, hidden))
    shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (intermediate, hidden))
    shapes["ffn_down"] = hidden, intermediate
    ones = Tensor(F32, np.ones(hidden, np.float32).view(np.uint32))
    tensors = {"token_embd": create_matrix(LLAMA_8B["vocab_size"], hidden), "output_norm": ones}
    for layer in range(LLAMA_8B["num_hidden_layers"]):
        tensors |= {f"blk.{layer}.{name}": create_matrix(*shape) for name, shape in shapes.items()}
        tensors |= {f"blk.{layer}.attn_norm": ones, f"blk.{layer}.ffn_norm": ones}
    weights = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    return start_loading_backend("8B", build_spec(LLAMA_8B, weights, gguf_names={}), None, False)()


def load_draft():
    return Loader(device="cpu").load_draft(SMOLLM2_135M).get_backend(int8=True)


def project_schedule(setup):
    """Project passes of an 8B target and of the 135M onto 8, 16 and 64 cores."""
    for name, load_backend, token_count in (
        ("8B, 6 tokens", load_synthetic_target, 6),
        ("135M, 1 token", load_draft, 1),
    ):
        for core_count in dict.fromkeys((get_thread_count(), *BYTES_PER_SECOND)):
            trace = record_trace(load_backend, core_count, token_count)
            seconds, waiting = simulate_pass(trace, core_count)
            print(
                f"{name}, {core_count} cores: projected {seconds * 1e3:.2f} ms, "
                f"{waiting:.0%} waiting; on this machine's {get_thread_count()}, "
                f"measured {trace.pass_seconds * 1e3:.2f} ms",
                flush=True,
            )
