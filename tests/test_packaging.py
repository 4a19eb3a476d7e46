import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.support.gguf_files import write_gguf
from tokentiming import Engine

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def list_relative_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory) for path in paths if "__pycache__" not in path.parts}


def test_wheel_built_from_sdist_runs_outside_checkout(tmp_path):
    def run_python(*arguments, **kwargs):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, **kwargs)
        assert process.returncode == 0, process.stderr
        return process.stdout.decode()

    run_python("-m", "build", "--outdir", "dist", ROOT)
    site_directory = tmp_path / "site"
    run_python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site_directory,
        *tmp_path.glob("dist/*.whl"),
    )
    assert list_relative_files(site_directory / "tokentiming") == list_relative_files(
        ROOT / "src" / "tokentiming"
    )
    assert (site_directory / "tokentiming" / "py.typed").exists()

    env = os.environ | {"PYTHONPATH": str(site_directory)}
    assert str(site_directory) in run_python(
        "-c", "import tokentiming as t; print(t.__file__)", env=env
    )
    (installed,) = distributions(path=[str(site_directory)])
    assert all(
        "extra ==" in requirement
        for requirement in installed.requires
        if requirement.startswith(("torch", "accelerate"))
    )

    (site_directory / "torch.py").write_text("raise SystemExit('torch was imported')")
    model_path = write_gguf(tmp_path / "m.gguf")
    command = [
        site_directory / "bin" / "tokentiming",
        "generate",
        "Hi",
        "--raw",
        "-n",
        9,
        "-m",
        model_path,
        "--device",
        "cpu",
    ]
    expected = Engine(model_path, device="cpu").generate("Hi", max_tokens=9).text
    assert run_python(*command, env=env) == expected + "\n"


def test_sdist_excludes_user_files(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "answers.jsonl").write_text("private")
    subprocess.run([sys.executable, "-m", "build", "--sdist"], cwd=tmp_path, check=True)
    with tarfile.open(next((tmp_path / "dist").iterdir())) as package:
        names = {Path(name).name for name in package.getnames()}
    assert "ranker.json" in names
    assert "answers.jsonl" not in names
