import json
from collections import Counter

import pytest

from tokentiming.bench.questions import BUILT_IN_PROMPTS, interleave_tasks, read_benchmark_prompts
from tokentiming.cli import flags

ROWS = [
    {"question_id": 2, "category": "coding", "turns": ["a\u2028é", "b"]},
    {"prompt": "c", "task": "qa"},
    {"messages": [{"role": "user", "content": "d"}]},
]


def read_prompt_fields(path):
    return [
        (prompt.task, prompt.messages[0]["content"], prompt.later_turns)
        for prompt in read_benchmark_prompts(path)
    ]


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r\n \r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_prompt_files_parse_with_any_bom_and_line_ending(tmp_path, mark, separator):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    (tmp_path / "a.jsonl").write_bytes((mark + separator.join(lines) + separator).encode())
    (tmp_path / "a.txt").write_bytes((mark + separator.join(["{x} é", "y"])).encode())
    expected = [("conversation", "a\u2028é", ("b",)), ("qa", "c", ()), ("prompts", "d", ())]
    assert read_prompt_fields(tmp_path / "a.jsonl") == expected
    assert read_prompt_fields(tmp_path / "a.txt") == [
        ("prompts", "{x} é", ()),
        ("prompts", "y", ()),
    ]


@pytest.mark.parametrize(
    "bad",
    [
        "{",
        "[1]",
        '{"messages": [{"a": 1}]}',
        '{"prompt": ""}',
        '{"text": "a"}',
        '{"turns": []}',
        '{"prompt": 3}',
    ],
)
def test_invalid_line_error_includes_line_number(tmp_path, bad):
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "a"}}\n\n{bad}\n')
    with pytest.raises(ValueError, match="line 3"):
        read_benchmark_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n", "no prompts"), ("café".encode("cp1252"), "not UTF-8"), (None, "Cannot read")],
)
def test_unreadable_file_is_rejected_with_its_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_benchmark_prompts(tmp_path / "a.txt")


def test_tasks_are_balanced_for_any_limit():
    prompts = interleave_tasks(read_benchmark_prompts(BUILT_IN_PROMPTS))
    assert len({prompt.line for prompt in prompts}) == 16
    for limit in range(8, 17):
        task_counts = Counter(prompt.task for prompt in prompts[:limit])
        assert len(task_counts) == 8
        assert max(task_counts.values()) - min(task_counts.values()) <= 1


def test_csv_prompts_use_template_and_encoding(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n1,café\n", encoding="cp1252")
    (prompt,) = flags.load_benchmark_prompts(path, "Say {text}", "cp1252", None)
    assert prompt.messages[0]["content"] == "Say café"


def test_option_columns_are_data_and_skipped_lines_are_reported(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("Trips\ntext,stop,n\nHi,NULL,2\n")
    (prompt,) = flags.load_benchmark_prompts(path, "Say {text}", None, None)
    assert (prompt.options, prompt.columns["stop"]) == ({}, "NULL")
    assert "Skipped line 1" in capsys.readouterr().err
