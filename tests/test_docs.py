"""The Python blocks in docs/ and the scripts in examples/ run unmodified."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.serving import serve_engine
from tokentiming import Engine

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "printed"),
    [("usage.md", "The history of the bicycle"), ("algorithm.md", f"[0.8]\n{[0.5] * 5}")],
)
def test_python_blocks_in_docs_print_expected_output(page, printed, capsys):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, {})
    assert printed in capsys.readouterr().out


def test_custom_guesser_example_generates_several_tokens_per_pass(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_guesser.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+) tokens a pass", capsys.readouterr().out)[1]) > 1.5


def test_prediction_example_preserves_text_and_accepts_draft_tokens(capsys):
    runpy.run_path(str(ROOT / "examples" / "edit_with_prediction.py"))
    out = capsys.readouterr().out  # tokens per pass depends on the machine's timings
    assert float(re.search(r"Same text: True\n([\d.]+) tokens a pass", out)[1]) > 1


def test_the_json_example_prints_a_row_for_each_note(capsys):
    runpy.run_path(str(ROOT / "examples" / "extract_json.py"))
    assert capsys.readouterr().out.count("'weather':") == 2


def test_cli_reference_matches_help_output():
    reference = runpy.run_path(str(ROOT / "scripts" / "cli_reference.py"))["reference"]()
    assert (ROOT / "docs" / "cli.md").read_text(encoding="utf-8") == reference


def test_python_block_in_server_docs_runs_against_server(model_directories, capsys):
    (block,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text("utf-8"), re.S
    )
    with serve_engine(Engine(*model_directories)) as client:
        exec(block.replace("http://127.0.0.1:8000/v1", str(client.base_url)), {})
    assert "'tokens_per_pass'" in capsys.readouterr().out
