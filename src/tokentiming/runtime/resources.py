"""The cores and memory that this process may use, by its affinity mask and control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tokentiming.errors import InputError

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
MIN_CONTEXT = 4096  # tokens; a model fits only if memory remains for a cache of this length
# A cgroup's files for its limit and its usage, and the prefix of its keys in memory.stat.
_MEMORY_CONTROLLERS = (
    ("memory.max", "memory.current", ""),  # cgroup v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_core_limit() -> int | None:
    """Return the physical cores that the affinity mask and the quota allow, if either is set."""
    return min(filter(None, (_count_affinity_cores(), get_cpu_quota())), default=None)


def _count_affinity_cores() -> int | None:
    """Return the physical cores in the affinity mask, or None if it covers the host."""
    if not hasattr(psutil.Process, "cpu_affinity"):  # macOS has no masks
        return None
    cpu_ids = psutil.Process().cpu_affinity()
    if len(cpu_ids) == psutil.cpu_count():
        return None
    try:
        paths = (CPU_DIRECTORY / f"cpu{cpu_id}/topology/thread_siblings_list" for cpu_id in cpu_ids)
        return len({path.read_text() for path in paths})
    except OSError:  # only Linux has these files
        return min(len(cpu_ids), psutil.cpu_count(logical=False) or len(cpu_ids))


def get_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the cgroup quota in cores, rounded down: a throttled thread stalls the others."""
    limits = []
    for directory in _iter_cgroup_directories(root, "cpu"):
        # The files of cgroup v2, then those of cgroup v1.
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                fields = " ".join((directory / name).read_text() for name in file_names).split()
                quota, period = map(int, fields)
                if quota > 0:
                    limits.append(max(quota // period, 1))
    return min(limits, default=None)


def get_available_memory(root: Path = Path("/"), include_swap: bool = True) -> int:
    """Return the bytes that this process can still allocate, reclaimable page cache included."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, RuntimeError):  # on Windows, if performance counters are disabled
        limits[0] += psutil.swap_memory().free if include_swap else 0
    for directory in _iter_cgroup_directories(root, "memory"):
        for limit_name, usage_name, key_prefix in _MEMORY_CONTROLLERS:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((directory / limit_name).read_text())
                limits.append(limit - _read_unreclaimable_bytes(directory / usage_name, key_prefix))
    return max(int(min(limits)), 0)


def _read_unreclaimable_bytes(usage_path: Path, key_prefix: str) -> int:
    try:
        usage = int(usage_path.read_text())
        stats = dict(map(str.split, usage_path.with_name("memory.stat").read_text().splitlines()))
    except OSError:
        return 0
    page_cache_keys = (f"{key_prefix}{state}_file" for state in ("active", "inactive"))
    return usage - sum(int(stats.get(key, 0)) for key in page_cache_keys)


def require_memory(
    name: str, weight_bytes: int, cache_bytes: int = 0, cache_advice: str = ""
) -> None:
    """Raise InputError unless both fit. `cache_advice` says how to reduce `cache_bytes`."""
    if weight_bytes + cache_bytes <= (available_bytes := get_available_memory()):
        return
    cache_size = f" and {format_bytes(cache_bytes)} for its KV cache" if cache_bytes else ""
    advice = f"{cache_advice}, or " if weight_bytes < available_bytes else ""
    raise InputError(
        f"{name!r} needs {format_bytes(weight_bytes)} of memory for its weights{cache_size}, and "
        f"{format_bytes(available_bytes)} are free; "
        f"{advice}choose a smaller model or a file with fewer bits (--model)."
    )


def format_bytes(byte_count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if byte_count >= size:
            return f"{byte_count / size:.2f} {unit}"
    return f"{byte_count} bytes"


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup directories and their ancestors, whose limits all apply."""
    with suppress(OSError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for directory in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / directory
