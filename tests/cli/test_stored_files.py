"""Files in the formats that earlier versions wrote. Add new samples; never edit existing ones."""

import shutil
from pathlib import Path

import pytest

from tests.support.tokenizers import get_cached_vocabulary, train_tokenizer
from tokentiming import Tree
from tokentiming.bench.recording import Recording
from tokentiming.bench.replay import replay_recording

# Commit e48e4b5 wrote format 1, and 24247da format 2, with the flags in the test below.
STORED_COMPLETIONS_DIRECTORY = Path(__file__).with_name("stored_answers")
RECORDING = """{"kind": "recording", "format": 1, "model": "a/model", "vocab_size": 320,
"max_context": 64, "max_children": null, "end_token_ids": [2], "temperature": 0.0,
"costs": {"rows": [1, 8], "seconds": [0.1, 0.1], "reading_s": 0.01},
"answers": [{"task": "qa", "messages": null, "prompt_ids": [70, 71, 72, 73, 74, 70], "seed": 1,
"token_ids": [71, 72, 73, 74], "top": [[[71, -0.1]], [[72, -0.1]], [[73, -0.1]], [[74, -0.1]]]}],
"skipped": []}"""
STORED_COMPLETIONS = (
    '{"line": 1, "text": "Hi there", "token_ids": [70, 71], "finish_reason": "length", "seed": 1, '
    '"stats": {"prompt_tokens": 1}, "logprobs": null, "key": "4e009c7b2bebae4f"}\n'
)


def test_a_recording_of_format_1_replays(tmp_path):
    (tmp_path / "a.json").write_text(RECORDING)
    (stats,) = replay_recording(
        Recording.from_file(tmp_path / "a.json"),
        get_cached_vocabulary(train_tokenizer(320)),
        None,
        Tree(),
    )
    assert (stats.completion_tokens, stats.accepted_tokens) == (4, 1)


def test_completions_from_0_2_0_count_as_completed(run, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n")
    (tmp_path / "out.jsonl").write_text(STORED_COMPLETIONS)
    file_flags = "--prompts", "in.txt", "--output", "out.jsonl"
    status, _, err = run("generate", "-m", "a/model", "-n", 2, *file_flags)
    assert (status, err.strip()) == (0, "Rows: 0 answered, 0 failed, 1 done earlier")
    assert (tmp_path / "out.jsonl").read_text() == STORED_COMPLETIONS


def test_completion_that_ignored_row_options_is_retained_and_reported(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello", "max_tokens": 9}\n')
    (tmp_path / "out.jsonl").write_text(STORED_COMPLETIONS)
    file_flags = "--prompts", "in.jsonl", "--output", "out.jsonl"
    status, _, err = run("generate", "-m", "a/model", "-n", 2, *file_flags)
    assert (status, "1 earlier answers ignored" in err, "1 done earlier" in err) == (0, True, True)
    assert (tmp_path / "out.jsonl").read_text() == STORED_COMPLETIONS


PAPER_FLAGS = ["--method", "paper", "-d", "a/model", "--temperature", 1]
TABLE_FLAGS = ["--template", "Say {text}", "--option-columns", "max_tokens,stop,system,n"]


@pytest.mark.parametrize(
    ("output", "prompts", "extra_flags", "outdated_count"),
    [
        ("format_1.jsonl", "prompts.jsonl", [], 2),
        ("format_2_paper.jsonl", "prompts.jsonl", PAPER_FLAGS, 1),
        ("format_2_table.jsonl", "table.csv", TABLE_FLAGS, 4),
    ],
)
def test_stored_completions_resume_and_can_be_extended(
    run, model_directories, tmp_path, output, prompts, extra_flags, outdated_count
):
    shutil.copytree(STORED_COMPLETIONS_DIRECTORY, tmp_path, dirs_exist_ok=True)
    stored_content = (tmp_path / output).read_text()
    record_count = len(stored_content.splitlines())
    command = ["generate", "-m", "a/model", "-n", 2, "--seed", 1, "--prompts", prompts]
    command += ["-o", output, *extra_flags]
    status, _, err = run(*command)
    assert (status, f"0 answered, 0 failed, {record_count} done earlier" in err) == (0, True)
    assert f"{outdated_count} earlier answers ignored" in err
    assert run(*command, "-m", "another/model")[0] == 2

    shutil.copytree(model_directories[0], tmp_path / "a/model")
    with (tmp_path / prompts).open("a") as file:
        file.write("7,h\n" if prompts == "table.csv" else '{"prompt": "New"}\n')
    assert f"1 answered, 0 failed, {record_count} done earlier" in run(*command)[2]
    assert f"0 answered, 0 failed, {record_count + 1} done earlier" in run(*command)[2]
    assert (tmp_path / output).read_text().startswith(stored_content)
