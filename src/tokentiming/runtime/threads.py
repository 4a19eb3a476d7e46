"""The size and lifetime of the kernels' thread pool.

Kernels run on Numba's threads, which are OpenMP's where available, and then shared with torch. GNU
OpenMP retains separate workers for each calling thread. Once the workers outnumber the cores, all
of them sleep between forward passes, which adds wake-up latency. Workers do not survive `fork`.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from statistics import median

import numba
import psutil

from tokentiming.errors import InputError
from tokentiming.runtime.resources import get_core_limit

# Without OpenMP, Numba falls back to a thread pool that aborts the process on concurrent calls.
LOCK = threading.RLock()

_MIN_TUNED_THREADS, _TUNING_REPETITIONS = 4, 5
_OMP_PAUSE_SOFT = 1  # omp_pause_soft
_OPENMP_MODULES = ("torch._C", "numba.np.ufunc.omppool")
_loader_pid: int | None = None  # of the process that first loaded a model


def get_thread_count() -> int:
    """Return the kernels' thread count, which is torch's if torch has been imported."""
    torch = sys.modules.get("torch")
    requested_count = torch.get_num_threads() if torch else _get_default_thread_count()
    return int(min(requested_count, numba.config.NUMBA_NUM_THREADS))


@cache
def _get_default_thread_count() -> int:
    """Default to the allowed physical cores, since SMT siblings compete for execution units."""
    omp_num_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if omp_num_threads.isdecimal() and int(omp_num_threads):
        return int(omp_num_threads)
    core_count = psutil.cpu_count(logical=False) or numba.config.NUMBA_NUM_THREADS
    return int(min(core_count, get_core_limit() or core_count))


def find_fastest_thread_count(time_pass: Callable[[int], float], max_count: int) -> int:
    """Halve `max_count` while that shortens `time_pass(thread_count)`.

    In a small model's forward pass, more threads can cost more to synchronize than they save.
    """
    while (half := max_count // 2) >= _MIN_TUNED_THREADS:
        timings = [(time_pass(max_count), time_pass(half)) for _ in range(_TUNING_REPETITIONS)]
        full_seconds, half_seconds = map(median, zip(*timings, strict=True))
        if half_seconds >= full_seconds:
            break
        max_count = half
    return max_count


@contextmanager
def acquire_thread_pool() -> Iterator[int]:
    """Hold `LOCK` around a parallel call, and yield the thread count."""
    with LOCK:
        thread_count, torch = get_thread_count(), sys.modules.get("torch")
        # Starting Numba's pool resets torch's thread count.
        torch_thread_count = torch and torch.get_num_threads()
        numba.set_num_threads(thread_count)
        if torch and torch.get_num_threads() != torch_thread_count:
            torch.set_num_threads(torch_thread_count)
        yield thread_count


def release_lock() -> None:
    """Call after Ctrl-C, which can occur between acquiring `LOCK` and entering its `with` block."""
    with suppress(RuntimeError):  # this thread does not hold `LOCK`
        while True:
            LOCK.release()


def start_threads() -> None:
    """Call before loading. Limit torch to the allowed cores, unless OMP_NUM_THREADS is set."""
    global _loader_pid
    _loader_pid = _loader_pid or os.getpid()
    check_not_forked()
    torch, core_limit = sys.modules.get("torch"), get_core_limit()
    if (
        torch
        and core_limit
        and core_limit < torch.get_num_threads()
        and not os.environ.get("OMP_NUM_THREADS")
    ):
        torch.set_num_threads(core_limit)


def check_not_forked() -> None:
    """Raise in a forked child, where a kernel would abort or wait for terminated threads."""
    if _loader_pid not in (None, os.getpid()):
        raise InputError(
            "This process was forked after a model was loaded, and OpenMP's threads do not "
            "survive that; use multiprocessing's 'spawn' or 'forkserver', or fork first."
        )


def stop_workers() -> None:
    """Terminate the calling thread's OpenMP workers. Its next kernel starts new ones."""
    if get_thread_count() > 1:  # a forked child with 1 thread has no live workers to pause
        for module in filter(None, map(sys.modules.get, _OPENMP_MODULES)):
            if pause := getattr(_load_library(module.__file__), "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_SOFT)


_load_library = cache(ctypes.CDLL)
