"""Every non-empty line is parsed, failed or reported as skipped, or the file is rejected."""

import csv
import io
import random
import re
from collections import Counter
from pathlib import Path

from tokentiming import InputError
from tokentiming.batch.rows import PromptFile
from tokentiming.batch.template import Template

CELL_FORMS = ["{}"] * 8 + ['"{}', '{}"', '"{}"', '"{}" x', "{}, x", "{};x", " {}", '""{}']
DELIMITERS = {"a.csv": ",;", "a.tsv": "\t", "a.txt": "\t,", "stdin": "\t,"}
REJECTION_CAUSES = "is ambiguous: lines|could be data|has headers in|no header with|no prompts"


def read_file(name, content):
    notices = []
    prompt_file = PromptFile(io.StringIO(content), Path(name), Template("{word}"))
    return list(prompt_file.read_rows(notices.append)), notices


def generate_lines(rng, delimiter):
    """Return headers, empty lines and unescaped cells tagged with their line number, as in <3>."""
    column_count, lines = rng.randint(1, 3), []
    header = rng.sample(["word", "note", "place"][:column_count], column_count)
    header_number = rng.choice([1, 1, 2, 3, None])
    for number in range(1, rng.randint(3, 8)):
        if number == header_number or rng.random() < 0.05:
            cells = header
        else:
            cell_count = rng.choice([column_count] * 8 + [0, 1, column_count + 1])
            cells = [rng.choice(CELL_FORMS).format(f"<{number}>") for _ in range(cell_count)]
        lines.append(delimiter.join(cells))
    return lines


def parse_line_numbers(message):
    first, last = re.search(r"lines? (\d+)(?: to (\d+))?", message).groups()
    return set(range(int(first), int(last or first) + 1))


def test_every_line_is_accounted_for_exactly_once():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(2000):
        name = rng.choice(list(DELIMITERS))
        lines = generate_lines(rng, rng.choice(DELIMITERS[name]))
        content = "\n".join(lines)
        try:
            rows, notices = read_file(name, content)
        except InputError as error:
            assert re.search(REJECTION_CAUSES, str(error)), content
            outcomes["refused"] += 1
            continue
        groups = [parse_line_numbers(notice) for notice in notices if notice.startswith("Skipped")]
        for row in rows:
            if row.error and "line" in row.error:
                groups.append(parse_line_numbers(row.error))
                continue
            text = " ".join(row.columns.values())
            numbers = list(map(int, re.findall(r"<(\d+)>", text))) or [row.line]
            groups.append(set(range(min(numbers), max(numbers) + 1)))
            if "\n" in text:
                assert any("span lines" in notice for notice in notices), content
            outcomes["failed" if row.error else "answered"] += 1
        counts = Counter(number for group in groups for number in group)
        assert all(counts[number] == 1 for number, line in enumerate(lines, 1) if line), content
    assert min(outcomes[outcome] for outcome in ("refused", "failed", "answered")) > 10


def test_unquoted_tsv_has_one_row_per_line_or_is_rejected():
    rng, rejection_count = random.Random(0), 0
    for _ in range(1000):
        column_count = rng.randint(1, 3)
        table = [["word", "note", "place"][:column_count]]
        table += [
            [rng.choice(CELL_FORMS).format("a") for _ in range(column_count)] for _ in range(3)
        ]
        try:
            rows, _ = read_file("a.tsv", "\n".join(map("\t".join, table)))
        except InputError as error:
            assert "is ambiguous" in str(error)
            rejection_count += 1
        else:
            assert [row.error for row in rows] == [None] * 3, table
    assert 0 < rejection_count < 100


def test_csv_writer_output_round_trips():
    rng = random.Random(0)
    for _ in range(500):
        column_count, delimiter = rng.randint(1, 3), rng.choice(",;\t")
        cell_forms = [*CELL_FORMS, "{}\nx", "{}\n\tx,y"]
        table = [
            [rng.choice(cell_forms).format("a").strip() for _ in range(column_count)]
            for _ in range(3)
        ]
        writer = csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n")
        writer.writerows([["word", "note", "place"][:column_count], *table])
        rows, _ = read_file("a.csv", file.getvalue())
        assert [list(row.columns.values()) for row in rows] == table, file.getvalue()
