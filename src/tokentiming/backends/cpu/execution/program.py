"""A list of kernel calls that all threads execute, in one call from Python.

Calls are grouped into stages, and each call is split into tasks. A task starts once all earlier
stages are complete.
"""

import ctypes
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokentiming.arrays import Ints
from tokentiming.backends.cpu.codegen.jit import ArgumentType, Kernel, call_function
from tokentiming.backends.cpu.execution.workers import TASK_FIELDS, TaskQueues
from tokentiming.runtime.progress import report_kernel_compiled
from tokentiming.runtime.threads import acquire_thread_pool, get_thread_count


class Variable:
    """An array argument. Between runs it may be bound to another array of the same type."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.argument_type: ArgumentType = (
            array.dtype,
            array.ndim,
            "C" if array.flags.c_contiguous else "A",
        )
        self._descriptor = (ctypes.c_int64 * (1 + 2 * array.ndim))()
        self.address = ctypes.addressof(self._descriptor)
        self.bind(array)

    def bind(self, array: NDArray[Any], descriptor: list[Any] | None = None) -> None:
        """`descriptor` is a saved result of `describe_array(array)`."""
        self.array = array
        self._descriptor[:] = descriptor or describe_array(array)


def describe_array(array: NDArray[Any]) -> list[Any]:
    return [array.ctypes.data, *array.shape, *array.strides]


type Argument = Variable | NDArray[Any] | int | float


class Program:
    def __init__(self) -> None:
        self.thread_count = get_thread_count()  # that calls are split for
        self.tasks: list[tuple[int, int, int, int, int]] = []  # see `workers.STAGE_START`
        self._queues: dict[tuple[int, int], TaskQueues] = {}  # by task count and thread count
        self._referenced_objects: list[object] = []  # keeps the tasks' pointers valid
        self._stage_start = 0

    def __len__(self) -> int:
        return len(self.tasks)

    def bind_call(self, kernel: Kernel, *arguments: Argument) -> tuple[int, int]:
        """Return the addresses of the compiled `kernel` and of its encoded `arguments`."""
        operands = [Variable(arg) if isinstance(arg, np.ndarray) else arg for arg in arguments]
        argument_types = tuple(map(_get_argument_type, operands))
        words = (ctypes.c_int64 * len(operands))(*map(_encode_argument, operands))
        self._referenced_objects += operands, words
        return kernel.get_address(argument_types, report_kernel_compiled), ctypes.addressof(words)

    def add_kernel(self, kernel: Kernel, *arguments: Argument, task_count: int = 0) -> None:
        """Append a stage of `task_count` tasks, or by default one for each thread."""
        call, task_count = self.bind_call(kernel, *arguments), task_count or self.thread_count
        self._stage_start = len(self)
        self.tasks += [(*call, index, task_count, self._stage_start) for index in range(task_count)]

    def add_task(self, calls: list[tuple[int, int, int, int]]) -> None:
        """Add one task to the last stage. A call is a C function's address and its arguments."""
        self.tasks.append(
            (*self.bind_call(_run_calls, np.array(calls, np.int64)), 0, 1, self._stage_start)
        )

    def run(self, max_threads: int | None = None) -> None:
        with acquire_thread_pool() as pool_size:
            key = len(self), min(pool_size, max_threads or pool_size)
            if key not in self._queues:
                tasks = np.array(self.tasks, np.int64).reshape(-1, TASK_FIELDS)
                self._queues[key] = TaskQueues(tasks, key[1])
            self._queues[key].run()


@Kernel
def _run_calls(task_index: int, task_count: int, calls: Ints) -> None:
    for index in range(len(calls)):
        call_function(calls[index, 0], calls[index, 1], calls[index, 2], calls[index, 3])


def run_kernel(kernel: Kernel, *arguments: Argument) -> None:
    program = Program()
    program.add_kernel(kernel, *arguments)
    program.run()


def _get_argument_type(argument: Variable | float) -> ArgumentType:
    if isinstance(argument, Variable):
        return argument.argument_type
    return float if isinstance(argument, float) else int


def _encode_argument(argument: Variable | float) -> int:
    if isinstance(argument, float):
        return int(struct.unpack("q", struct.pack("d", argument))[0])
    return argument.address if isinstance(argument, Variable) else int(argument)
