"""On an unusual host, the engine runs or prints a one-line error with the remedy."""

import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from tests.support.serving import COMMAND
from tokentiming import Engine, InputError
from tokentiming.runtime import resources, threads
from tokentiming.runtime.resources import get_cpu_quota

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="these hosts run Linux"),
]


def run_generate(model_directory, *arguments, **settings):
    command = [COMMAND, "generate", "-m", model_directory, "-n", "9", "Once", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **{"stdout": -1} | settings)


def test_generic_cpu_without_writable_directory_generates_same_text(model_directories, run):
    """Even root cannot create a directory under /dev/null, unlike under a read-only directory."""
    unwritable_environment = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), "/dev/null/home")
    generic_environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator",
    }
    process = run_generate(
        model_directories[0],
        "--dtype",
        "float16",
        env=os.environ | unwritable_environment | generic_environment,
    )
    assert process.returncode == 0, process.stderr
    assert (
        process.stdout
        == run("generate", "-m", model_directories[0], "-n", 9, "Once", "--dtype", "float16")[1]
    )
    assert process.stderr.count("NUMBA_CACHE_DIR") == 1
    # The statistics are the last line of stderr.
    assert "| fused" in process.stderr.splitlines()[-1]


def test_unwritable_download_directory_error_names_hf_home(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "/dev/null/hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="set HF_HOME"):
        Engine("nobody/nothing")


def test_full_disk_or_closed_stdout_prints_one_line_error(model_directories):
    with Path("/dev/full").open("w") as full_device:
        process = run_generate(model_directories[0], stdout=full_device)
    assert (process.returncode, "Traceback" in process.stderr) == (2, False)
    assert process.stderr.splitlines()[-1] == "Error: The output: No space left on device."
    closed = subprocess.run(["sh", "-c", '"$0" generate Hi >&-', COMMAND], stderr=-1, text=True)
    assert (closed.returncode, closed.stderr.count("\n")) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_raises_input_error_and_parent_continues(model_directories):
    engine = Engine(model_directories[0])
    expected, prepared = engine.generate("Once", max_tokens=4), engine.prepare_request("Once", {})

    def run_child():
        for call in (
            lambda: engine.generate("a"),
            lambda: engine.run_requests([prepared]),
            lambda: Engine(*model_directories),
        ):
            with pytest.raises(InputError, match="'spawn'"):
                call()

    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start(), process.join(60)
    assert process.exitcode == 0
    assert engine.generate("Once", max_tokens=4).text == expected.text


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_cpu_quota_is_minimum_over_cgroups(tmp_path, groups, files, cores):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000", "../../../proc/self/cgroup": groups}
    for name, content in files.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(content + "\n")
    assert get_cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("chosen", "expected"), [("", [3]), ("16", [])])
def test_thread_count_follows_quota_unless_omp_num_threads_is_set(
    model_directories, monkeypatch, chosen, expected
):
    thread_counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(resources, "get_cpu_quota", lambda: 3)
    monkeypatch.setattr(resources, "_count_affinity_cores", lambda: None)
    monkeypatch.setattr(
        torch, "get_num_threads", lambda: thread_counts[-1] if thread_counts else 16
    )
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    Engine(model_directories[0])
    assert thread_counts == expected


@pytest.fixture
def set_affinity(monkeypatch, tmp_path):
    """Emulate a host with 8 physical cores, on which CPUs `i` and `i + 8` are SMT siblings."""
    for cpu_id in range(16):
        (directory := tmp_path / f"cpu{cpu_id}/topology").mkdir(parents=True)
        (directory / "thread_siblings_list").write_text(f"{cpu_id % 8},{cpu_id % 8 + 8}\n")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources, "get_cpu_quota", lambda: None)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    threads._get_default_thread_count.cache_clear()
    yield lambda cpu_ids: monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: cpu_ids)
    threads._get_default_thread_count.cache_clear()


@pytest.mark.parametrize(
    ("cpu_ids", "has_topology", "expected"),
    [
        ([0, 1, 8, 9], True, 2),
        ([0, 1, 2, 3], True, 4),
        (range(16), True, 8),
        ([0, 1, 2], False, 3),
        (range(12), False, 8),
    ],
)
def test_default_thread_count_is_the_physical_cores_in_the_affinity_mask(
    set_affinity, monkeypatch, tmp_path, cpu_ids, has_topology, expected
):
    set_affinity(cpu_ids)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 16)
    if not has_topology:
        monkeypatch.setattr(resources, "CPU_DIRECTORY", tmp_path / "missing")
    assert threads.get_thread_count() == expected


@pytest.mark.parametrize(("cpu_ids", "expected"), [([0, 1, 8, 9], [2]), (range(16), [])])
def test_engine_limits_torch_threads_to_the_affinity_mask(
    model_directories, set_affinity, monkeypatch, cpu_ids, expected
):
    thread_counts = []
    set_affinity(cpu_ids)
    monkeypatch.setattr(torch, "get_num_threads", lambda: [16, *thread_counts][-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    Engine(model_directories[0])
    assert thread_counts == expected


@pytest.mark.parametrize("error", [RuntimeError("PdhAddEnglishCounterW failed"), OSError()])
def test_model_loads_when_swap_memory_raises(model_directories, monkeypatch, error):
    monkeypatch.setattr(psutil, "swap_memory", Mock(side_effect=error))
    assert len(Engine(model_directories[0]).generate("Once", max_tokens=2).token_ids) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], {"sdot", "fcvtl"}), (["--initialize-numba-first"], set())],
    ids=["default", "code generator exists without the features"],
)
def test_apple_silicon_compiles_dot_product_and_float16_instructions(arguments, expected):
    command = [sys.executable, "-m", "tests.support.apple_silicon", *arguments]
    assembly = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert set(re.findall("sdot|fcvtl", assembly)) == expected
