import io
import os
import pty
import re
import select
import subprocess
import sys

import pytest

from tests.support.formats import HERMES, create_reciting_engine
from tests.support.serving import COMMAND
from tokentiming import Engine
from tokentiming.cli import flags


def create_user_message(text):
    return {"role": "user", "content": text}


@pytest.fixture
def run_chat(run, model_directories, monkeypatch):
    def run_with_stdin(text, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        return run(
            "chat", "-m", model_directories[0], "-d", model_directories[1], "-n", 6, *arguments
        )

    return run_with_stdin


def test_turns_accumulate_history_and_prefill_only_new_tokens(run_chat, model_directories):
    engine = Engine(model_directories[0])
    first = engine.generate([create_user_message("Hello there")], max_tokens=6).text
    history = [
        create_user_message("Hello there"),
        {"role": "assistant", "content": first},
        create_user_message("More"),
    ]
    second = engine.generate(history, max_tokens=6).text
    status, out, err = run_chat(
        "\ufeffHello there\r\n\nMore\n/clear\nHello there\n/exit\nunheard\n"
    )
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    (_, first_prompt_tokens), (prefilled_tokens, prompt_tokens), _ = re.findall(
        r"read (\d+) of (\d+)", err
    )
    assert int(prefilled_tokens) <= int(prompt_tokens) - int(first_prompt_tokens)


def test_full_context_evicts_old_turns_and_overlong_message_preserves_history(run_chat):
    _, _, err = run_chat("Hi\n" + "long " * 99 + "\nHi\n" * 7, "--max-context", 128)
    prompt_lengths = [int(prompt_tokens) for prompt_tokens in re.findall(r"of (\d+) prompt", err)]
    assert "shorten the prompt" in err
    assert "Oldest turns forgotten" in err
    assert len(prompt_lengths) == 8
    assert prompt_lengths[0] < prompt_lengths[1] <= max(prompt_lengths) <= 128 - 6


@pytest.mark.parametrize(("terminal", "no_colour"), [(True, ""), (True, "1"), (False, "")])
def test_sources_are_coloured_on_a_terminal_only(
    run, model_directories, monkeypatch, terminal, no_colour
):
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    model_flags = ["-m", model_directories[0], "-d", model_directories[0], "--method", "slem"]
    _, out, err = run("generate", "Hi", *model_flags, "-n", 20, "--show-source")
    assert ("\x1b[32m" in out) == (terminal and not no_colour)
    assert re.search(r"Tokens by source: draft \d+, target \d+\n", err)


def test_terminal_supports_line_editing_and_ctrl_c_stops_only_generation(nonterminating_model):
    master_fd, slave_fd = pty.openpty()
    login_code = "import os, signal, sys; os.login_tty(0); signal.signal(2, signal.SIG_DFL)"
    command = [sys.executable, "-c", f"{login_code}; os.execv(sys.argv[1], sys.argv[1:])", COMMAND]
    command += ["chat", "-m", nonterminating_model, "--temperature", "1"]

    pasted_token_count = (
        Engine(nonterminating_model)
        .prepare_request([create_user_message("One\nTwo\nThree")], {})
        .context.stats.prompt_tokens
    )

    def expect_output(pattern, keys=b""):
        os.write(master_fd, keys)
        output = b""
        while not re.search(pattern, output, re.DOTALL):
            assert select.select([master_fd], [], [], 90)[0], output[-300:]
            output += os.read(master_fd, 4096)
        return output

    with subprocess.Popen(
        command, stdin=slave_fd, env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    ) as process:
        try:
            expect_output(rb"ends\..*>")
            expect_output(rb"starts over\..*>", b"clear\x01/\r")  # Ctrl-A moves to column 0
            expect_output(rb"Hi.{300}", b"Hi\r")
            expect_output(rb"Stopped\..*prompt tokens.*>", b"\x03")
            expect_output(rb"Again.{300}", b"Again\r")
            expect_output(rb"Stopped\..*prompt tokens.*>", b"\x03")
            for paste in (b"\x1b[200~One\rTwo\rThree\x1b[201~\r", b"One\rTwo\rThree\r"):
                expect_output(rb"starts over\..*>", b"/clear\r")
                expect_output(rb"Three.{400}", paste)
                output = expect_output(rb"Stopped\..*prompt tokens.*>", b"\x03")
                assert int(re.search(rb"of (\d+) prompt", output)[1]) == pasted_token_count
            expect_output(rb"Three", b"\x1b[A")  # Up arrow
            # The next prompt enables bracketed paste. A Ctrl-D before that would be discarded.
            expect_output(rb"\?2004h.*>", b"\x03")
            os.write(master_fd, b"\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(master_fd), os.close(slave_fd)


def test_thinking_goes_to_stderr_and_back_into_the_history(run, monkeypatch):
    engine = create_reciting_engine(
        HERMES.create_tokenizer("controls"), HERMES.render_turn([], "Hm\x1b.", "At noon.")
    )
    monkeypatch.setattr(flags, "load_engine", lambda *_, **_settings: engine)
    monkeypatch.setattr(sys, "stdin", io.StringIO("When?\nSure?\n"))
    _, out, err = run("chat")
    assert out == "At noon.\n" * 2
    assert err.count("Thinking: Hm\\x1b.\n") == 2
    assert engine.texts[0] in engine.prompts[-1]


def test_unknown_slash_command_is_rejected_but_path_is_sent_as_prompt(run_chat):
    _, out, err = run_chat("/help!\n/claer\n/foo: bar\n/clear the table\n/usr/bin is what?\n")
    assert ("Start the conversation over" in err, "/claer is not a command" in err) == (True, True)
    assert (err.count("is not a command"), "starts over" in err) == (3, False)
    assert (err.count("prompt tokens"), bool(out)) == (1, True)
