"""`generate` gives the same text whatever state the kernel cache is in."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.serving import COMMAND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell"),
]


def run_generate(model_directory, cache_directory, max_file_blocks="unlimited"):
    command = [COMMAND, "generate", "-m", model_directory, "-n", "4", "Once"]
    process = subprocess.run(
        ["sh", "-c", f'ulimit -f {max_file_blocks} && exec "$@"', "sh", *command],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


def list_cache_files(cache_directory):
    """List the files smallest first, since their kernels compile fastest."""
    paths = filter(os.path.isfile, cache_directory.rglob("*"))
    return sorted(paths, key=os.path.getsize)


def get_inodes(cache_directory):
    return {path: path.stat().st_ino for path in list_cache_files(cache_directory)}


@pytest.fixture(scope="module")
def first_run(model_directories, tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("kernels")
    return cache_directory, run_generate(model_directories[0], cache_directory).stdout


@pytest.fixture
def cache_directory(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "kernels")


def test_corrupt_files_are_replaced_and_intact_files_are_reused(
    model_directories, first_run, cache_directory
):
    paths = list_cache_files(cache_directory)
    launcher_path = next(path for path in paths if "_launch_workers" in path.name)  # not a `CFunc`
    empty, truncated, zeroed, swapped = [path for path in paths if path != launcher_path][:4]
    empty.write_bytes(b"")
    os.truncate(truncated, truncated.stat().st_size // 2)
    with zeroed.open("r+b") as file:  # inside the machine code, so the pickle remains valid
        file.seek(256)
        file.write(bytes(512))
    swapped.write_bytes(launcher_path.read_bytes())
    launcher_path.write_bytes(b"\x80")
    inodes = get_inodes(cache_directory)

    process = run_generate(model_directories[0], cache_directory)

    assert process.stdout == first_run[1]
    assert "NUMBA_CACHE_DIR" not in process.stderr
    replaced_paths = {path for path, _ in get_inodes(cache_directory).items() - inodes.items()}
    assert replaced_paths == {empty, truncated, zeroed, swapped, launcher_path}


def test_failed_writes_warn_once_and_leave_no_partial_file(
    model_directories, first_run, cache_directory
):
    """As on a full disk, files can be created but not written. The limit applies to root too."""
    paths = list_cache_files(cache_directory)
    for path in paths[:2]:
        path.unlink()

    process = run_generate(model_directories[0], cache_directory, max_file_blocks=1)

    assert process.stdout == first_run[1]
    assert process.stderr.count("NUMBA_CACHE_DIR") == 1
    assert set(list_cache_files(cache_directory)) == set(paths[2:])
