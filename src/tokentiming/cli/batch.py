"""`tokentiming generate --prompts`."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from tokentiming.batch.output_file import OutputFile
from tokentiming.batch.row_options import is_option
from tokentiming.batch.rows import PromptFile
from tokentiming.batch.tables import normalize_name
from tokentiming.cli.startup import suspend_gc
from tokentiming.cli.terminal import print_stderr, write_stdout
from tokentiming.errors import InputError

if TYPE_CHECKING:
    from tokentiming.engine.engine import Engine

_LOG_INTERVAL_S = 30  # if stderr is not a terminal
_MAX_PRINTED_ERRORS = 20


def parse_option_columns(text: str) -> set[str]:
    names = set(map(normalize_name, text.split(","))) - {"none"}
    if unknown := sorted(name for name in names if not is_option(name)):
        raise InputError(f"--option-columns has {unknown[0]!r}, which is not an option; remove it.")
    return names


@dataclass(frozen=True)
class ModelSettings:
    """The model settings that determine the output, besides the rows and the options."""

    target: str
    dtype: str
    overrides: list[str]  # the tokenizer's name, the chat template and so on, if specified
    method_and_draft: tuple[str | None, ...]  # empty unless the output depends on the draft

    def describe_with_names(self) -> list[str | None]:
        return [self.target, self.dtype, *self.method_and_draft, *self.overrides]

    def describe_without_names(self) -> list[str | None]:
        return [self.dtype, *self.method_and_draft[:1], *self.overrides]

    def compute_fingerprint(self) -> str:
        with suspend_gc():
            from tokentiming.checkpoints.fingerprint import compute_fingerprint

        return compute_fingerprint(self.target, *filter(None, self.method_and_draft[1:]))


@dataclass(frozen=True)
class BatchJob:
    prompts: PromptFile
    output: Path | None
    model: ModelSettings
    options: dict[str, Any]
    chat_options: dict[str, Any]  # `system` and `raw`

    def run_job(self, load_engine: Callable[[], "Engine"]) -> None:
        """Exits with status 1 if any row fails."""
        row_count = self._scan_rows()
        file = self._open_output()
        resumed_count = len(file.formats) - file.formats.count(0)
        progress = _Progress(
            row_count - resumed_count, uses_terminal=bool(self.output or not sys.stdout.isatty())
        )
        if progress.total:
            try:
                self._generate_rows(load_engine(), file, progress)
            except KeyboardInterrupt:
                progress.print_message(
                    self._describe_interrupt(resumed_count + progress.succeeded_count, row_count)
                )
                raise
        progress.print_message(
            f"Rows: {progress.succeeded_count} answered, {progress.failed_count} failed, "
            f"{resumed_count} done earlier"
        )
        if progress.failed_count:
            raise Exit(1)

    def _scan_rows(self) -> int:
        """Counts the rows, so that an unreadable file fails before any model loads."""
        row_count, option_names = 0, dict[str, Any]()
        for row in self.prompts.read_rows(report=print_stderr):
            row_count += 1
            option_names |= row.options
        if option_names:
            print_stderr(f"Rows set their own {', '.join(option_names)}.")
        return row_count

    def _open_output(self) -> OutputFile:
        settings = self.options | self.chat_options | {"method": None}
        file = OutputFile(
            (self.output or Path()).resolve(),  # a rewrite must not replace a symlink
            settings | {"model": self.model.describe_without_names()},
            settings | {"model": self.model.describe_with_names()},
            cache(self.model.compute_fingerprint),
        )
        if self.output:
            file.resume_job(self.prompts.read_rows())
        if any(file.formats) and (count := sum(map(file.is_outdated, self.prompts.read_rows()))):
            print_stderr(
                f"{count} earlier answers ignored or misread their rows' own options; they stay."
            )
        return file

    def _generate_rows(self, engine: "Engine", file: OutputFile, progress: "_Progress") -> None:
        with suspend_gc():
            from tokentiming.batch.runner import Runner
            from tokentiming.decoding.scheduler import MAX_RUNNING

        file.get_fingerprint()  # cached now, while the files are those that were loaded
        # Validate the options, so that an invalid flag fails the command and not every row.
        engine.prepare_request([0], self.options)
        runner = Runner(engine, self.options | self.chat_options)
        progress.start_timer(MAX_RUNNING)
        pending = (row for row in self.prompts.read_rows() if not file.get_stored_format(row))
        for row, fields in runner.run_rows(pending):
            if self.output:
                file.append_record(row, fields)
            else:
                write_stdout(file.format_record(row, fields))
            progress.count_row(row.line, fields.get("error"))

    def _describe_interrupt(self, done_count: int, row_count: int) -> str:
        advice = (
            f"are saved in {self.output}; run the same command to resume"
            if self.output
            else "went to stdout. A run with --output can be resumed"
        )
        return f"Stopped. {done_count} of {row_count} rows {advice}."


class _Progress:
    """Progress on stderr: one line that is rewritten on a terminal, periodic lines elsewhere."""

    def __init__(self, total: int, uses_terminal: bool) -> None:
        self.total, self.succeeded_count, self.failed_count = total, 0, 0
        self._is_interactive = uses_terminal and sys.stderr.isatty()
        self._start_time = self._log_time = 0.0
        self._concurrency = 1

    def start_timer(self, concurrency: int) -> None:
        self._concurrency = min(concurrency, self.total)
        self._start_time = self._log_time = time.monotonic()
        self._show_status(f"0 of {self.total} rows")

    def count_row(self, line: int, error: str | None) -> None:
        self.succeeded_count += not error
        self.failed_count += bool(error)
        if error and self.failed_count <= _MAX_PRINTED_ERRORS:
            is_last = self.failed_count == _MAX_PRINTED_ERRORS
            suffix = " Further failures are only in the output." if is_last else ""
            self.print_message(f"Line {line}: {error}{suffix}")
        done_count = self.succeeded_count + self.failed_count
        elapsed = time.monotonic() - self._start_time
        # The first rows ran concurrently.
        started_count = max(self.succeeded_count, self._concurrency)
        remaining_time = timedelta(
            seconds=round(elapsed * (self.total - done_count) / started_count)
        )
        self._show_status(
            f"{done_count} of {self.total} rows, {self.failed_count} failed, about "
            f"{remaining_time} left"
        )

    def print_message(self, message: str) -> None:
        self._rewrite_line("")
        print_stderr(message)

    def _show_status(self, status: str) -> None:
        self._rewrite_line(status)
        if not self._is_interactive and time.monotonic() - self._log_time >= _LOG_INTERVAL_S:
            print_stderr(status)
            self._log_time = time.monotonic()

    def _rewrite_line(self, text: str) -> None:
        if self._is_interactive:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
