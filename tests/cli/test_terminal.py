import os
import re
import subprocess

from tests.support import texts
from tests.support.serving import COMMAND
from tokentiming.bench.tables import Table
from tokentiming.cli.terminal import print_tables


def test_wide_table_wraps_only_at_word_boundaries(capsys):
    header = ["Arm", "Answers", "Errors", "Too long", "Guesser failed", "Same text", "Rep-4"]
    header += ["Loops", "Speedup without loops"]
    row = ["tree + SmolLM2-135M-Instruct", "24", "0", "0", "0", "24", "0.02", "0"]
    row += ["1.29x (1.20-1.37)"]
    print_tables([Table("Outputs", header, [row])])
    out = capsys.readouterr().out
    assert set(" ".join(header + row).split()) <= set(out.split())
    assert row[0] in out
    assert max(map(len, out.splitlines())) <= 100


def run_with_code_page(*arguments, stdin=b""):
    """Give the command the encoding that Python uses for pipes on Western European Windows."""
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    return subprocess.run([COMMAND, *arguments], input=stdin, capture_output=True, env=environment)


def test_piped_chat_input_is_decoded_as_utf8(model_directories, run):
    arguments = "-m", model_directories[0], "-n", "6"
    process = run_with_code_page("chat", *arguments, stdin="café 東京\r\n".encode())
    _, expected, statistics = run("generate", *arguments, "café 東京")
    assert process.stdout.decode() == expected, process.stderr
    assert re.search(r"of \d+ prompt", process.stderr.decode())[0] in statistics


def test_piped_tables_and_errors_are_encoded_as_utf8(model_directories):
    process = run_with_code_page(
        "align", "-m", model_directories[0], "-d", model_directories[1], texts.JAPANESE[:12]
    )
    assert process.returncode == 0, process.stderr
    assert not process.stdout.decode().isascii()
    assert "東京" in run_with_code_page("generate", "--東京").stderr.decode()
