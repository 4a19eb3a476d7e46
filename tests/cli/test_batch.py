import json
import os
import re
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tests.support import gguf_files, tiny
from tokentiming import Engine
from tokentiming.batch.output_file import OutputFile
from tokentiming.cli import batch
from tokentiming.outputs import lock_output_path

ROWS = [
    '{"prompt": "Same", "id": "a"}',
    '{"prompt": "Same"}',
    "{broken",
    "",
    '{"turns": ["One", "Two"], "question_id": 8, "seed": 4}',
    json.dumps({"prompt": "long " * 300}),
    '{"prompt": "Last", "seed": "x"}',
]


@pytest.fixture
def run_batch(run, model_directories, tmp_path):
    def run_command(rows=ROWS, *extra_flags):
        (tmp_path / "in.jsonl").write_text("\r\n".join(rows), encoding="utf-8-sig")
        arguments = [
            "-m",
            model_directories[0],
            "-d",
            model_directories[1],
            "-n",
            9,
            "--temperature",
            1,
            "--seed",
            1,
        ]
        return run(
            "generate", *arguments, "--prompts", "in.jsonl", "--output", "out.jsonl", *extra_flags
        )

    return run_command


def read_records(tmp_path):
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len({record["line"] for record in records}) == len(records)
    return {record["line"]: record for record in records}


@contextmanager
def interrupt_after_seven_rows(tmp_path, monkeypatch):
    append_record = OutputFile.append_record

    def append_or_interrupt(file, row, fields):
        if len(read_records(tmp_path)) == 7:
            raise KeyboardInterrupt
        append_record(file, row, fields)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append_record", append_or_interrupt)
        yield


def test_each_row_has_its_own_seed_and_invalid_rows_have_error_records(
    run_batch, model_directories, tmp_path
):
    status, _, err = run_batch()
    records, engine = read_records(tmp_path), Engine(model_directories[0])
    assert (status, err.splitlines()[-1]) == (1, "Rows: 3 answered, 3 failed, 0 done earlier")
    assert sorted(line for line, record in records.items() if "error" in record) == [3, 6, 7]
    assert records[1]["text"] != records[2]["text"]
    assert (records[1]["id"], records[5]["id"], records[5]["seed"]) == ("a", 8, 4)

    def generate_text(seed, *texts):
        chat = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        return engine.generate(chat, max_tokens=9, temperature=1, seed=seed).text

    assert records[2]["text"] == generate_text(records[2]["seed"], "Same")
    assert records[5]["turns"] == [
        first := generate_text(4, "One"),
        generate_text(4, "One", first, "Two"),
    ]


def test_rerun_generates_only_missing_and_failed_rows(run_batch, tmp_path, monkeypatch):
    rows = [json.dumps({"prompt": f"Row {n}"}) for n in range(40)]

    with interrupt_after_seven_rows(tmp_path, monkeypatch):
        assert run_batch(["{", *rows])[0] == 130
    before = read_records(tmp_path)
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"line": 30, "te')
    corrected = ['{"prompt": "Mended"}', *rows]
    assert "35 answered, 0 failed, 6 done earlier" in run_batch(corrected)[2]
    after = read_records(tmp_path)
    assert (len(after), "error" in after[1]) == (41, False)
    assert all(after[line] == record for line, record in before.items() if line != 1)
    assert "Loading" not in run_batch(corrected, "-d", "./another-draft")[2]


@pytest.mark.parametrize(
    ("rows", "extra_flags", "cause"),
    [
        (ROWS, ["-n", 5], "another prompt, model or options"),
        (ROWS, ["--method", "paper"], "another prompt, model or options"),
        (ROWS[1:], [], "another prompt, model or options"),
        (ROWS, ["--output", "in.jsonl"], "not an answer"),
        (ROWS, ["--output", "."], "not a file"),
        (ROWS, ["--output", "nowhere/out.jsonl"], "Cannot write"),
        (ROWS, ["Hi"], "omit one"),
    ],
)
def test_output_of_another_job_is_rejected_unchanged(run_batch, tmp_path, rows, extra_flags, cause):
    run_batch()
    before = (tmp_path / "out.jsonl").read_bytes()
    status, _, err = run_batch(rows, *extra_flags)
    assert (status, cause in err) == (2, True)
    assert (tmp_path / "out.jsonl").read_bytes() == before
    assert (tmp_path / "in.jsonl").read_text(encoding="utf-8-sig").splitlines() == rows


def test_a_row_that_is_not_utf_8_fails_and_the_file_mode_is_preserved(
    run, model_directories, tmp_path
):
    (tmp_path / "in.txt").write_bytes(b"caf\xe9\nFine\n")
    (tmp_path / "out.jsonl").touch(0o600)
    command = ["generate", "-m", model_directories[0], "-n", 3, "--prompts", "in.txt"]
    assert run(*command, "-o", "out.jsonl")[0] == 1
    assert "UTF-8" in read_records(tmp_path)[1]["error"]
    assert read_records(tmp_path)[2]["finish_reason"] == "length"
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o600
    (tmp_path / "in.txt").write_bytes(b"caf\xe9\n")
    status, out, _ = run(*command)
    assert (status, json.loads(out)["line"]) == (1, 1)


@pytest.mark.parametrize(
    "content",
    [
        '{"line": 1, "key": "db.host", "error": "missing"}\n',
        '{"line": 1, "error": "missing", "key": "db.host"}\n',
        '{"line": 1, "error": "missing", "key": "0123456789abcdef", "file": "a"}\n',
        '{"line": 1, "note": unquoted}\n',
    ],
)
def test_foreign_file_with_same_field_names_is_rejected_unchanged(run_batch, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    status, _, err = run_batch()
    assert (status, "not an answer" in err) == (2, True)
    assert (tmp_path / "out.jsonl").read_text() == content


def test_only_the_output_file_is_created_or_modified(run_batch, tmp_path):
    (tmp_path / "out.jsonl.part").write_text("A download")
    assert run_batch()[0] == run_batch()[0] == 1
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [
        "in.jsonl",
        "out.jsonl",
        "out.jsonl.part",
    ]
    assert (tmp_path / "out.jsonl.part").read_text() == "A download"


@pytest.mark.parametrize("command", ["generate", "record", "bench"])
def test_concurrent_run_with_same_output_is_rejected(run, model_directories, tmp_path, command):
    (tmp_path / "in.txt").write_text("Hello\n")
    (tmp_path / "link").symlink_to(tmp_path)
    arguments = (
        command,
        "-m",
        model_directories[0],
        "-n",
        3,
        "--prompts",
        "in.txt",
        "-o",
        "link/out.json",
    )
    with lock_output_path(tmp_path / "out.json"):
        status, _, err = run(*arguments)
    assert (status, "Another run is writing" in err) == (2, True)
    assert not (tmp_path / "out.json").exists()
    assert run(*arguments)[0] == 0


def test_output_is_locked_while_records_are_appended(run_batch, tmp_path, monkeypatch):
    def append_record(*arguments):
        with lock_output_path(tmp_path / "out.jsonl"):
            pass

    monkeypatch.setattr(OutputFile, "append_record", append_record)
    assert "Another run is writing" in run_batch()[2]


def test_a_seed_of_minus_one_is_random_for_each_run(run_batch, tmp_path):
    seeds = set()
    for _ in range(2):
        run_batch(ROWS[:1], "--seed", -1)
        seeds.add(read_records(tmp_path)[1]["seed"])
        (tmp_path / "out.jsonl").unlink()
    assert len(seeds) == 2


SCHEMA = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
SCHEMA |= {"additionalProperties": False}


def test_a_table_with_a_template_and_a_schema_resumes_after_an_interrupt(
    run, model_directories, tmp_path, monkeypatch
):
    rows = "".join(f"{number};Row {number};{'3' * (number == 5)}\r\n" for number in range(40))
    (tmp_path / "in.csv").write_text(f"No;Text;max_tokens\r\n{rows}", encoding="utf-16", newline="")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    command = ["generate", "-m", model_directories[0], "--prompts", "in.csv", "-o", "out.jsonl"]
    command += ["--template", "Is {text} fine?", "--json-schema", "schema.json"]
    command += ["--option-columns", "max_tokens"]

    with interrupt_after_seven_rows(tmp_path, monkeypatch):
        status, _, err = run(*command)
    assert (status, "6 of 40 rows are saved in out.jsonl; run the same" in err) == (130, True)
    assert "33 answered, 1 failed, 6 done earlier" in run(*command)[2]
    records = read_records(tmp_path)
    assert "cut short by max_tokens" in records.pop(7)["error"]
    for line, record in records.items():
        assert record["json"] in ({"ok": True}, {"ok": False})
        assert record["columns"] == {"No": str(line - 2), "Text": f"Row {line - 2}"}


def test_row_options_override_flags_and_are_part_of_the_key(run_batch, model_directories, tmp_path):
    row_options = {"max_tokens": 4, "temperature": 0, "regex": "[a-z]+", "system": "Hm"}
    assert (
        "their own max_tokens, temperature"
        in run_batch([json.dumps({"prompt": "Hi"} | row_options)])[2]
    )
    chat = [
        {"role": "system", "content": row_options.pop("system")},
        {"role": "user", "content": "Hi"},
    ]
    assert (
        read_records(tmp_path)[1]["text"]
        == Engine(model_directories[0]).generate(chat, **row_options).text
    )
    assert (
        "another prompt, model or options"
        in run_batch([json.dumps({"prompt": "Hi"} | row_options)])[2]
    )


def test_progress_shows_remaining_time(run_batch, monkeypatch):
    monkeypatch.setattr("tokentiming.cli.batch._LOG_INTERVAL_S", 0)
    assert re.search(r"1 of 2 rows, 0 failed, about 0:00:\d\d left", run_batch(ROWS[:2])[2])


def test_first_time_estimate_accounts_for_concurrency(monkeypatch, capsys):
    monkeypatch.setattr(batch, "time", SimpleNamespace(monotonic=iter([0, 60]).__next__))
    progress = batch._Progress(201, uses_terminal=False)
    monkeypatch.setattr(progress, "_show_status", print)
    progress.start_timer(concurrency=20)
    progress.count_row(1, None)
    assert "1 of 201 rows, 0 failed, about 0:10:00 left" in capsys.readouterr().out


def test_single_prompt_accepts_regex_and_requires_schema_path(run, model_directories):
    assert run("generate", "Hi", "-m", model_directories[0], "--regex", "yes")[1] == "yes\n"
    assert "path of a file" in run("generate", "Hi", "--json-schema", '{"type": "null"}')[2]


@pytest.fixture
def run_file(run, model_directories, tmp_path):
    """A function that runs a job on one file and returns (status, records by line, stderr)."""

    def run_command(name, content, *extra_flags):
        (tmp_path / name).write_text(content)
        status, out, err = run(
            "generate", "-m", model_directories[0], "-n", 3, "--prompts", name, *extra_flags
        )
        return status, sorted(map(json.loads, out.splitlines()), key=lambda r: r["line"]), err

    return run_command


@pytest.mark.parametrize("header, row", [("prompt", "{}"), ("id\tprompt", "7\t{}")])
def test_tsv_rows_that_quotes_would_merge_are_rejected(run_file, header, row):
    lines = [header, *map(row.format, ['"Great phone', "Too slow", 'The screen is 6"'])]
    status, records, err = run_file("in.tsv", "\n".join(lines))
    assert (status, records, "ambiguous: lines 2 to 4" in err) == (2, [], True)
    lines[1] = row.format('"""Great phone"')  # as the message advises
    status, records, _ = run_file("in.tsv", "\n".join(lines))
    assert (status, len(records)) == (0, 3)


@pytest.mark.parametrize(("name", "count"), [("in.csv", 0), ("in.tsv", 0), ("in.txt", 4)])
def test_word_list_that_contains_the_column_name_loses_no_line(run_file, name, count):
    status, records, err = run_file(name, "apple\nhouse\nword\npear", "--template", "Define {word}")
    assert (status, len(records)) == (0 if count else 2, count)
    assert ("header in line 3, but line 2 could be data" in err) == (count == 0)


def test_title_is_reported_as_skipped(run_file):
    status, records, err = run_file("in.csv", "Orders\nid,prompt\n1,Hi\n")
    assert (status, len(records), err.count("Skipped line 1, above the header.")) == (0, 1, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "text,System,stop\nHi,Linux,Bank\n"),
        ("in.jsonl", '{"text": "Hi", "System": "Linux", "stop": "Bank"}'),
    ],
)
def test_template_requires_option_columns_to_be_declared(
    run_file, model_directories, name, content
):
    job = name, content, "--template", "{text}"
    status, records, err = run_file(*job)
    assert (status, records, "add --option-columns system,stop" in err) == (2, [], True)
    assert "'text', which is not an option" in run_file(*job, "--option-columns", "text")[2]

    engine, chat = Engine(model_directories[0]), [{"role": "user", "content": "Hi"}]
    for columns, messages, data_columns in (
        ("none", chat, ["text", "System", "stop"]),
        ("System", [{"role": "system", "content": "Linux"}, *chat], ["text", "stop"]),
    ):
        _, (record,), _ = run_file(*job, "--option-columns", columns)
        expected = engine.generate(messages, max_tokens=3)
        assert (record["text"], list(record["columns"])) == (expected.text, data_columns)
        assert record["stats"]["prompt_tokens"] == expected.stats.prompt_tokens


def test_unsupported_request_field_fails_its_row(run_file):
    fields = [{"tools": [{"type": "function"}]}, {"n": 2}, {"n": 1, "tools": []}]
    content = "\n".join(json.dumps({"prompt": "Hi"} | row_fields) for row_fields in fields)
    status, (tools, choices, valid), _ = run_file("in.jsonl", content)
    assert (status, "error" in valid) == (1, False)
    assert re.match(r"tools is .*not supported", tools["error"])
    assert re.match(r"n is 2 \(not supported", choices["error"])


@pytest.mark.parametrize("column", ["stop", "system", "regex"])
def test_null_marker_in_a_text_cell_fails_its_row(run_file, column):
    status, (record,), _ = run_file("in.csv", f"prompt,{column}\nHi,NULL\n")
    assert (status, f"{column} is 'NULL' (either text or a missing" in record["error"]) == (1, True)


def test_escaped_line_break_in_a_stop_cell_stops_the_text(run_file):
    _, (record,), _ = run_file("in.csv", "prompt,regex,stop\nHi,ab\\nuser,\\nuser\n", "-n", 20)
    assert record["text"] == "ab"


def test_row_system_prompt_is_added_to_existing_system_message(run_file):
    row = {"messages": [{"role": role, "content": "Hi"} for role in ("system", "user")]}
    content = "\n".join(map(json.dumps, [row, row | {"system": "Be brief"}]))
    _, (plain, extended), _ = run_file("in.jsonl", content)
    assert extended["stats"]["prompt_tokens"] > plain["stats"]["prompt_tokens"]


def save_model(path, model_directories, is_fine_tuned=False):
    """The fine-tune differs in one tensor, and has the same header and size."""
    torch.manual_seed(0)
    model = tiny.create_model()
    if is_fine_tuned:
        model.model.layers[0].self_attn.v_proj.weight.data *= 1.01
    if path.suffix == ".gguf":
        gguf_files.write_gguf(path, model)
    else:
        shutil.copytree(model_directories[0], path, dirs_exist_ok=True)
        model.save_pretrained(path)


@pytest.mark.parametrize("name", ["model.gguf", "model"])
def test_resuming_identifies_the_model_by_content(run_batch, model_directories, tmp_path, name):
    save_model(path := tmp_path / name, model_directories)
    assert run_batch(ROWS[:1], "-m", path)[0] == 0
    os.utime(path, (1, 1))
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy := tmp_path / f"copy-{name}")
    for same_model in (path, copy):
        assert "0 failed, 1 done earlier" in run_batch(ROWS[:1], "-m", same_model)[2]

    before = (tmp_path / "out.jsonl").read_bytes()
    save_model(replacement := tmp_path / f"new-{name}", model_directories, is_fine_tuned=True)
    path.rename(tmp_path / "old")
    replacement.rename(path)
    status, _, err = run_batch(ROWS[:2], "-m", path)
    assert (status, "other model files" in err) == (2, True)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_draft_weights_matter_only_to_a_method_that_samples_from_them(run_batch, model_directories):
    assert run_batch(ROWS[:1], "--method", "paper")[0] == 0
    assert (
        "other model files"
        in run_batch(ROWS[:1], "--method", "paper", "-d", model_directories[0])[2]
    )


def test_json_truncated_by_stop_string_fails_its_row_even_if_it_parses(run_file):
    row = {"prompt": "Hi", "json_schema": {"const": 123}, "stop": "3", "max_tokens": 9}
    status, (record,), _ = run_file("in.jsonl", json.dumps(row))
    assert (status, record.get("error")) == (
        1,
        "The JSON was cut short by a stop string, after '12'.",
    )
