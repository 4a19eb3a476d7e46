"""The loop that each thread runs over a program's tasks: a static partition with work stealing.

Each thread has a queue with a contiguous share of every stage, so it streams adjacent weights and
claims tasks on its own cache line. It adds to the shared counter once per stage. A waiting thread
steals from the other queues, so a slow core does less, and a thread that never starts blocks none.
"""

import ctypes
import sys
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types

from tokentiming.arrays import Ints
from tokentiming.backends.cpu.codegen import isa
from tokentiming.backends.cpu.codegen.jit import (
    SOURCE_CHECKSUM,
    call_function,
    compile_helper,
    define_intrinsic,
)
from tokentiming.backends.cpu.codegen.vectors import I64, Array, Value
from tokentiming.kernel_cache import enable_disk_cache

# A task is a row of (function address, its three arguments, stage start). The stage start is the
# number of tasks that must complete first.
STAGE_START, TASK_FIELDS = 4, 5
COUNTER_STRIDE = 16  # int64s: two cache lines, since processors prefetch lines in pairs
_STEAL_SPINS = 16  # before a waiting thread reads the other queues' cache lines
_YIELD_SPINS = 2000  # before a waiting thread yields its core
if sys.platform == "win32":
    _YIELD = ctypes.WinDLL("kernel32").SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield


class TaskQueues:
    """A program's tasks, partitioned for `thread_count` threads."""

    def __init__(self, tasks: Ints, thread_count: int) -> None:
        stage_starts = tasks[:, STAGE_START]
        stage_sizes = np.bincount(stage_starts)[stage_starts]
        self.owners = (np.arange(len(tasks)) - stage_starts) * thread_count // stage_sizes
        self._tasks = tasks[np.argsort(self.owners, kind="stable")]
        # A row for each queue, with its next task and its end. The last row counts completed tasks.
        self._counters = np.zeros((thread_count + 1, COUNTER_STRIDE), np.int64)
        ends = np.bincount(self.owners, minlength=thread_count).cumsum()
        self._counters[1:-1, 0], self._counters[:-1, 1] = ends[:-1], ends

    def run(self) -> None:
        _run_workers(self._tasks, self._counters.copy(), get_function_address(_YIELD))


def get_function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _get_pointer(counter: Array) -> Any:
    return counter.start.builder.bitcast(counter.start.raw, I64.as_pointer())


@define_intrinsic(types.int64)
def _load_counter(counter: Array) -> Value:
    builder = counter.start.builder
    return Value(builder, builder.load_atomic(_get_pointer(counter), "acquire", 8))


@define_intrinsic(types.int64)
def add_to_counter(counter: Array, increment: Value) -> Value:
    """Add to `counter[0]` atomically, and return its previous value."""
    builder = increment.builder
    previous = builder.atomic_rmw("add", _get_pointer(counter), increment.raw, "acq_rel")
    return Value(builder, previous)


@define_intrinsic(types.boolean)
def _compare_and_increment(counter: Array, expected: Value) -> Value:
    builder, values = expected.builder, (expected.raw, (expected + 1).raw)
    swap = builder.cmpxchg(_get_pointer(counter), *values, "acq_rel", "acquire")
    return Value(builder, builder.extract_value(swap, 1))


@define_intrinsic()
def _pause_spin_loop(spin_count: Value) -> None:
    if isa.IS_X86:  # `pause` frees execution resources for the SMT sibling
        module, signature = spin_count.builder.module, ir.FunctionType(ir.VoidType(), [])
        spin_count.builder.call(module.declare_intrinsic("llvm.x86.sse2.pause", (), signature), [])


@compile_helper
def _drain_queue(tasks: Ints, queue: Ints, completed_count: int) -> int:
    """Run the queue's tasks of the current stage, and return their count."""
    run_count = 0
    while True:
        index = _load_counter(queue)
        if index == queue[1] or tasks[index, STAGE_START] > completed_count:
            return run_count
        if _compare_and_increment(queue, index):
            call_function(tasks[index, 0], tasks[index, 1], tasks[index, 2], tasks[index, 3])
            run_count += 1


@compile_helper
def _run_worker(tasks: Ints, counters: Ints, thread_index: int, yield_address: int) -> None:
    spin_count, victim = 0, thread_index
    while True:
        completed_count = _load_counter(counters[-1])
        if completed_count == len(tasks):
            return
        run_count = _drain_queue(tasks, counters[thread_index], completed_count)
        if not run_count and spin_count >= _STEAL_SPINS:
            victim = (victim + 1) % (len(counters) - 1)
            run_count = _drain_queue(tasks, counters[victim], completed_count)
        if run_count:
            add_to_counter(counters[-1], run_count)
            spin_count = 0
        elif spin_count < _YIELD_SPINS:
            _pause_spin_loop(spin_count)
            spin_count += 1
        else:
            call_function(yield_address, 0, 0, 0)


def _launch_workers(tasks: Ints, counters: Ints, yield_address: int) -> None:
    for thread_index in prange(len(counters) - 1):
        _run_worker(tasks, counters, types.int64(thread_index), yield_address)


_launch_workers.__qualname__ += f"_{SOURCE_CHECKSUM:08x}"
_run_workers = enable_disk_cache(numba.njit(_launch_workers, parallel=True, nogil=True))
