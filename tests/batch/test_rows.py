"""Prompt files parse to the same rows in every supported format, encoding and line ending."""

import io
import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

from tokentiming import InputError
from tokentiming.batch import json_records
from tokentiming.batch.output_file import OutputFile
from tokentiming.batch.records import open_text_copy
from tokentiming.batch.rows import PromptFile
from tokentiming.batch.template import Template

TEXTS = ['Café, "two"; 3', "A\nB {text}"]
TABLE = 'id,text\n1,"Café, ""two""; 3"\n2,"A\nB {text}"\n'
OBJECTS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS, 1)]


@pytest.fixture
def notices():
    return []


@pytest.fixture
def read_rows(tmp_path, notices):
    def read_file(name, content, template=None, encoding=None):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        with open_text_copy(path, encoding) as file:
            prompt_file = PromptFile(file, path, template and Template(template))
            return list(prompt_file.read_rows(notices.append))

    return read_file


def get_prompts(rows):
    return [row.error or row.messages[-1]["content"] for row in rows]


def make_output_file(path):
    return OutputFile(path, {}, {}, lambda: "fingerprint")


def replace_delimiter(delimiter):
    return (
        TABLE.replace("id,", f"id{delimiter}")
        .replace(',"C', f'{delimiter}"C')
        .replace(',"A', f'{delimiter}"A')
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.CSV", "sep=;\n" + replace_delimiter(";")),
        ("a.tsv", replace_delimiter("\t")),
        ("a.txt", replace_delimiter("\t")),
        ("a.csv", "Orders, by text,\n,\n\n" + TABLE.replace("id,text", " ID , Text ,") + ",\n\n"),
        ("a.csv", TABLE.replace("\n2,", "\n,\nid,text\n2, ")),
        ("a.csv", TABLE.replace("\n2,", "\n\ufeffid,text\n2,")),
        ("a.json", json.dumps(OBJECTS)),
        ("a.json", json.dumps(OBJECTS, indent=2, ensure_ascii=False)),
        ("a.json", "\n".join(json.dumps(item, indent=2) for item in OBJECTS)),
        ("a.jsonl", "\n\n".join(map(json.dumps, OBJECTS))),
        ("no-suffix", json.dumps(OBJECTS)),
    ],
    ids=range(12),
)
def test_rows_are_independent_of_format_newline_and_encoding(
    read_rows, name, content, newline, encoding
):
    rows = read_rows(
        name, content.replace("\n", newline).encode(encoding), 'Say {text} as {"a": 1}'
    )
    assert get_prompts(rows) == [f'Say {text} as {{"a": 1}}' for text in TEXTS]
    assert [(row.id, *row.columns.values()) for row in rows] == [
        ("1", "1", TEXTS[0]),
        ("2", "2", TEXTS[1]),
    ]


def test_single_column_plain_lines_and_string_array_give_prompts(read_rows):
    assert get_prompts(read_rows("a.csv", 'Prompt\na, b; c\n"d, ""e"""\n')) == ["a, b; c", 'd, "e"']
    assert get_prompts(read_rows("a.txt", "prompt\n[1] a, b\n")) == ["prompt", "[1] a, b"]
    assert get_prompts(read_rows("a.txt", "a\nb\n", "Say {{ line }}.")) == ["Say a.", "Say b."]
    assert get_prompts(read_rows("a.json", '["a", "b"]')) == ["a", "b"]


@pytest.mark.parametrize(
    "lines",
    [
        ["apple", "text", "pear"],
        ["Hello there", "Send a call, text, or letter", "Name a river"],
        ["Send a call, text, or letter", "Name a river"],
        ["Is 1,000 much", "Is 2,000 much"],
    ],
)
def test_prose_is_not_a_header(read_rows, lines):
    assert get_prompts(read_rows("a.txt", "\n".join(lines), "{text}")) == lines


@pytest.mark.parametrize(
    "content",
    [
        'prompt\n"a, b"\nc\n',
        'Orders\nid,prompt\n1,"a, b"\n2,c\n',
        'prompt,seed\n"a, b"\nc,1\n',
        json.dumps(["a, b", "c"], indent=2),
    ],
)
def test_format_is_detected_without_a_suffix(read_rows, content):
    assert get_prompts(read_rows("stdin", content)) == ["a, b", "c"]


@pytest.mark.parametrize(("name", "row"), [("a.tsv", "1\t{}\n"), ("a.csv", "{}\n")])
def test_quotes_and_spaces_are_text_in_a_table_that_quotes_no_cell(read_rows, name, row):
    texts = ['"Carpe diem" means what?', '"Yes"', "    return x", '"To be']
    assert get_prompts(read_rows(name, "".join(map(row.format, ["prompt", *texts])))) == texts


@pytest.mark.parametrize("start", ['"id"\t"prompt"\n1\t"a"\n', 'id\tprompt\n1\t"a\nb"\n'])
def test_unescaped_quote_fails_its_row_in_quoted_table(read_rows, start):
    valid, invalid = get_prompts(read_rows("a.tsv", start + '2\t"c" d\n'))
    assert (valid[0], "a quote in line " in invalid) == ("a", True)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt\n"a\nb"\nc\n', ["a\nb", "c"]),
        ("a.tsv", 'id\tprompt\n1\t"if a:\n\tb\nc"\n', ["if a:\n\tb\nc"]),
        ("a.tsv", '"prompt"\n"a\nb"\n', ["a\nb"]),
        ("a.tsv", 'prompt\tx\n"a\t6"\nb\tc\n', ['"a', "b"]),
        ("a.tsv", 'prompt\n"""a"\nb\n6"\n', ['"a', "b", '6"']),
    ],
)
def test_quoting_mode_is_the_only_one_that_parses_consistently(read_rows, name, content, expected):
    assert get_prompts(read_rows(name, content)) == expected


def test_skipped_and_merged_lines_are_reported(read_rows, notices):
    rows = read_rows("a.csv", 'Words\n\nword\n"a\nb"\nword\n"c\nd"\n', "{word}")
    assert get_prompts(rows) == ["a\nb", "c\nd"]
    assert notices == [
        "Skipped line 1, above the header.",
        "Skipped line 3, the header ['word'].",
        "Quoted cells span lines, first in lines 4 to 5.",
        "Skipped line 6, the header ['word'].",
    ]


def test_thousands_separator_requires_groups_of_three(read_rows):
    assert "not an integer" in read_rows("a.csv", 'prompt,seed\na,"1234,567"')[0].error


def test_template_replaces_column_names_and_preserves_other_braces(read_rows):
    content = 'id,"City, State",% done,Buyer\'s note,turns\n1,a,b,c,d\n'
    template = "{id} {city, state} {% done} {Buyer's note} {name, age} {} {...}"
    assert get_prompts(read_rows("a.csv", content, template)) == ["1 a b c {name, age} {} {...}"]
    assert get_prompts(read_rows("a.csv", content, "In {City, State}")) == ["In a"]
    assert read_rows("a.csv", content.replace("id", "prompt"))[0].columns["turns"] == "d"


@pytest.mark.parametrize("content", ["id,prompt\n7,a", '{"id": "7", "prompt": "a"}'])
def test_byte_order_mark_is_skipped_with_explicit_encoding(read_rows, content):
    assert read_rows("no-suffix", content.encode("utf-8-sig"), encoding="utf-8")[0].id == "7"


def test_legacy_code_page_requires_the_encoding_flag(read_rows):
    content = TABLE.encode("cp1252")
    assert "--encoding" in get_prompts(read_rows("a.csv", content, "{text}"))[0]
    assert get_prompts(read_rows("a.csv", content, "{text}", "cp1252")) == TEXTS


def test_dash_path_reads_stdin(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("a\nb\n".encode("utf-16"))))
    with open_text_copy(Path("-"), None) as file:
        assert get_prompts(PromptFile(file, Path("-")).read_rows()) == ["a", "b"]


def test_pipe_can_be_read_repeatedly(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=["a\nb\n"]).start()
    with open_text_copy(path, None) as file:
        prompt_file = PromptFile(file, path)
        assert [get_prompts(prompt_file.read_rows()) for _ in range(2)] == [["a", "b"]] * 2


@pytest.mark.parametrize(
    ("name", "content", "template", "cause"),
    [
        ("a.csv", TABLE, None, "no header with prompt.*--template"),
        ("a.csv", TABLE, "{body}", "no header with body.*'id,text'"),
        ("a.txt", replace_delimiter("\t"), "{body}", "no header with body"),
        ("a.csv", "Größe\n1\n".encode("cp1252"), "{Größe}", "not UTF-8.*--encoding"),
        ("a.csv", "text,Text\na,b\n", "{text}", "two columns"),
        ("a.csv", "Text\nid,text\n1,a\n", "{text}", "line 1 and line 2"),
        ("a.csv", "Text,,\nid,day,text\n1,May,a\n", "{text}", "line 1 and line 2"),
        ("a.txt", "id\ttext\n1\ta\n", None, "no header with prompt"),
        ("no-suffix", TABLE, "{body}", "no header with body"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "{text}", 'orient="records"'),
        ("a.json", json.dumps({"data": OBJECTS}, indent=1), None, "the whole table"),
        ("a.csv", "prompt\n", None, "no prompts"),
        ("a.csv", "a,1\nword,2\nb,3\n", "{word}", "header in line 2, but line 1 could be data"),
        ("a.csv", "a,\nword,\nb,c\n", "{word}", "header in line 2, but line 1 could be data"),
        ("a.txt", 'word\n"a\nb\n6"\n', "{word}", "ambiguous: lines 2 to 4"),
        ("a.tsv", 'id\tprompt\tx\n1\t"a\n2\tb\tx\n3\t6"\n', None, "ambiguous: lines 2 to 4"),
        ("a.csv", TABLE, "Say text", "names no column"),
        ("a.json", json.dumps(OBJECTS)[:-9], "{text}", "invalid JSON in item 2"),
        ("a.json", json.dumps(OBJECTS)[:-1], "{text}", "invalid JSON in item 3"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", None, "save it as CSV"),
        ("a.txt", "ab".encode("utf-16")[:-1], None, "Cannot decode"),
    ],
)
def test_unreadable_file_is_rejected_with_its_cause(read_rows, name, content, template, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(name, content, template)


def test_invalid_row_does_not_affect_other_rows(read_rows):
    rows = read_rows("a.csv", 'id,text\n1,a, b\n2,"c" d\n3,\n4,e\n', "{text}")
    assert [row.line for row in rows] == [2, 3, 4, 5]
    for cause, row in zip(["more cells", "a quote", "is empty"], rows[:3], strict=True):
        assert cause in row.error
    assert get_prompts(rows[3:]) == ["e"]


@pytest.mark.parametrize("text", ['prompt,max_tokens\na,"2,000"', "prompt;max_tokens\na;2.000"])
def test_delimiter_determines_the_thousands_separator(read_rows, text):
    (row,) = read_rows("a.csv", text)
    assert row.options == {"max_tokens": 2000}


@pytest.mark.parametrize(
    ("cell", "stop"),
    [
        (r"['\n', 'END']", ["\n", "END"]),
        (r"\n\nQ:", "\n\nQ:"),
        (r"\nuser", "\nuser"),
        (r"\r\n\tx", "\r\n\tx"),
        (r"\\newline", r"\newline"),
        (r"\end{document}", r"\end{document}"),
        ('["NULL"]', ["NULL"]),
        ("[INST]", "[INST]"),
        ("[1]", "[1]"),
    ],
)
def test_stop_cell_is_a_list_or_an_escaped_string(read_rows, cell, stop):
    assert read_rows("a.tsv", f"prompt\tstop\na\t{cell}")[0].options == {"stop": stop}


def test_a_missing_value_sets_no_option(read_rows):
    table = "prompt,max_tokens,top_k,json_schema,top_p,min_p,seed\nNA,NA,NULL,\\N,#N/A,NaN,n/a"
    (row,) = read_rows("a.csv", table)
    assert (get_prompts([row]), row.options) == (["NA"], {})
    (row,) = read_rows("a.jsonl", '{"prompt": "a", "max_tokens": NaN, "note": NaN, "stop": "NULL"}')
    assert (row.options, row.columns) == ({"stop": "NULL"}, {"note": None})


def test_failed_row_retains_its_id_and_changed_id_is_rejected(tmp_path, read_rows):
    output_file = make_output_file(output := tmp_path / "out.jsonl")
    valid, invalid = rows = read_rows("a.csv", "id,prompt,seed\n1,a\n2,b,x\n")
    output_file.append_record(valid, {"text": "a"})
    output_file.append_record(invalid, {"error": invalid.error})
    assert [json.loads(line)["id"] for line in output.read_text().splitlines()] == ["1", "2"]
    with pytest.raises(InputError, match=r"line 2 .* under another id"):
        output_file.resume_job(read_rows("a.csv", "id,prompt\n7,a\n"))
    output_file.resume_job(rows)
    assert (output_file.get_stored_format(valid), output_file.get_stored_format(invalid)) == (3, 0)


def test_option_cells_are_parsed_in_spreadsheet_formats(read_rows):
    header = "Prompt;Max Tokens;temperature;top_p;stop;system;schema;method;note\n"
    first, second, third = read_rows(
        "a.csv",
        header + 'a;20,0;0,7;90%;"[""x""]";Hm;"{""type"": ""null""}";os:abort;n\nb\nc;1,000\n',
    )
    assert first.options == {"max_tokens": 20, "temperature": 0.7, "top_p": 0.9, "stop": ["x"]} | {
        "system": "Hm",
        "json_schema": {"type": "null"},
    }
    assert (first.columns, second.options) == ({"method": "os:abort", "note": "n"}, {})
    assert "max_tokens is '1,000' (either 1 or 1000)" in third.error
    rows = read_rows("a.jsonl", '{"prompt": "a", "top_k": 12.0}\n{"prompt": "a", "top_k": "1.200"}')
    assert [repr(row.options["top_k"]) for row in rows] == ["12", "1200"]
    (row,) = read_rows("a.csv", "city,temperature\nOslo,31\n", "{city} at {temperature}")
    assert (row.options, row.columns["temperature"]) == ({}, "31")


def test_openai_batch_requests_become_rows(read_rows):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": {"type": "null"}},
    }
    chat = {"model": "gpt", "messages": [{"role": "developer", "content": "a"}], "n": 1}
    bodies = [
        (
            "chat/completions",
            chat | {"max_completion_tokens": 5, "response_format": response_format},
        ),
        ("completions", {"prompt": "b", "logit_bias": {"7": 1}}),
        ("responses", {"input": "c", "instructions": "Hm"}),
        ("chat/completions", chat | {"tools": [1]}),
        ("embeddings", {"input": "d"}),
    ]
    lines = [{"custom_id": "x", "method": "POST", "url": f"/v1/{u}", "body": b} for u, b in bodies]
    *valid, tools, embeddings = read_rows("a.jsonl", "\n".join(map(json.dumps, lines)))
    assert (get_prompts(valid), valid[0].id, valid[0].messages[0]["role"]) == (
        ["a", "b", "c"],
        "x",
        "system",
    )
    assert [row.options for row in valid] == [
        {"max_tokens": 5, "json_schema": {"type": "null"}},
        {"raw": True, "logit_bias": {7: 1}},
        {"system": "Hm"},
    ]
    assert ("tools" in tools.error, "embeddings" in embeddings.error) == (True, True)


def test_json_array_is_independent_of_chunk_length(read_rows, monkeypatch):
    content = json.dumps([*OBJECTS, 12345, [OBJECTS[0]]])
    expected = read_rows("a.json", content, "{text}")
    assert [bool(row.error) for row in expected] == [False, False, True, True]
    for chunk_length in range(2, 40):
        monkeypatch.setattr(json_records, "_CHUNK_LENGTH", chunk_length)
        assert read_rows("a.json", content, "{text}") == expected


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_resuming_allocates_a_few_bytes_per_row(tmp_path, name):
    peak_bytes = []
    for row_count in (1000, 3500):  # both exceed the read buffer size
        texts = [f"{number} {'x' * 300}" for number in range(row_count)]
        content = json.dumps(texts) if name == "a.json" else "\n".join(["prompt", *texts])
        (path := tmp_path / name).write_text(content)
        output_file = make_output_file(output := tmp_path / f"{row_count}.jsonl")
        with open_text_copy(path, None) as file:
            rows = PromptFile(file, path).read_rows()
            output.write_text(
                "".join(output_file.format_record(row, {"text": "a"}) for row in rows)
            )
            tracemalloc.start()
            output_file.resume_job(PromptFile(file, path).read_rows())
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert output_file.formats.count(3) == row_count
    assert peak_bytes[1] - peak_bytes[0] < 40 * 2500
