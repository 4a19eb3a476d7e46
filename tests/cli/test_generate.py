import json
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tokentiming import Engine
from tokentiming.cli import flags, terminal

COMMAND = str(Path(sys.executable).with_name("tokentiming"))


def test_text_goes_to_stdout_and_statistics_to_stderr(run, model_directories):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    expected = Engine(model_directories[0]).generate(
        chat, max_tokens=12, temperature=0.8, top_k=9, seed=3
    )
    arguments = [
        "generate",
        "Hi",
        "-m",
        model_directories[0],
        "-d",
        model_directories[1],
        "--system-prompt",
        "Be brief",
    ]
    arguments += ["-n", 12, "--temperature", 0.8, "--top-k", 9, "--seed", 3]
    status, out, err = run(*arguments)
    assert (status, out) == (0, expected.text + "\n")
    assert err.splitlines()[-1].startswith("12 tokens at ")
    result = json.loads(run(*arguments, "--json")[1])
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert (result["finish_reason"], result["stats"]["completion_tokens"]) == ("length", 12)


def test_stdin_prompt_with_bom_and_crlf_is_normalized(model_directories):
    command = [COMMAND, "generate", "-m", model_directories[0], "-n", "9", "--raw"]
    process = subprocess.run(command, input="\ufeffé\r\nb\r\n".encode(), capture_output=True)
    assert (
        process.stdout.decode()
        == Engine(model_directories[0]).generate("é\nb", max_tokens=9).text + "\n"
    )


def test_default_draft_applies_only_to_default_model():
    assert flags.resolve_model_names(None, [None]) == (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        ["openai-community/gpt2"],
    )
    assert flags.resolve_model_names("mine", [None]) == ("mine", [None])
    assert flags.resolve_model_names(None, ["none"])[1] == [None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi", "-m", "./nowhere"], "nowhere"),
        ([" "], "empty"),
        (["Hi", "--top-p", "2"], "top_p is 2.0"),
        (["Hi", "-n", "many"], "--max-tokens"),
        (["Hi", "--fast"], "--fast"),
        (["Hi", "--method", "\x1b[2J"], "Unknown method"),
        (["Hi " * 300], "context holds 256"),
    ],
)
def test_invalid_input_prints_one_error_line(run, model_directories, arguments, cause):
    status, out, err = run("generate", "-m", model_directories[0], *arguments)
    (line,) = [line for line in err.splitlines() if line and "Loading" not in line]
    assert (status, out) == (2, "")
    assert cause in line
    assert "\x1b" not in line


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_ctrl_c_and_closed_pipe_exit_without_traceback(ending, nonterminating_model):
    command = [COMMAND, "generate", "Hi", "-m", nonterminating_model, "--temperature", "1"]

    def restore_sigint_handler():  # a shell's background jobs inherit an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, stdout=PIPE, stderr=PIPE, preexec_fn=restore_sigint_handler
    ) as process:
        process.stdout.read(20)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert b"Error" not in (err := process.stderr.read())
    assert b"Traceback" not in err
    assert process.returncode == (130 if ending == "interrupt" else 1)


def test_control_characters_are_escaped_only_on_a_terminal(capsys, monkeypatch):
    terminal.write_stdout("a\x1b[2J\tb\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write_stdout("a\x1b[2J\tb\n")
    assert capsys.readouterr().out == "a\x1b[2J\tb\na\\x1b[2J\tb\n"


def test_cli_does_not_eagerly_import_torch_numpy_or_rich():
    code = "import sys, tokentiming.cli.main; print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("output_flags", [[], ["--json"]])
@pytest.mark.parametrize(
    ("limit", "cause"), [(["-n", 1], "max_tokens=1"), (["--stop", "9"], "a stop string")]
)
def test_truncated_json_exits_with_its_cause(
    run, model_directories, tmp_path, limit, cause, output_flags
):
    (tmp_path / "schema.json").write_text('{"const": 123456789}')
    command = [
        "generate",
        "Hi",
        "-m",
        model_directories[0],
        "--json-schema",
        "schema.json",
        *output_flags,
    ]
    assert run(*command)[0] == 0
    status, out, err = run(*command, *limit)
    assert (status, "1" in out, f"cut short by {cause}" in err.splitlines()[-1]) == (1, True, True)


@pytest.mark.parametrize("content", ["null", "true", '"object"'])
def test_schema_file_must_contain_an_object(run, model_directories, tmp_path, content):
    (tmp_path / "schema.json").write_text(content)
    status, out, err = run(
        "generate", "Hi", "-m", model_directories[0], "--json-schema", "schema.json"
    )
    assert (status, out, f"schema.json contains {content}" in err) == (2, "", True)
