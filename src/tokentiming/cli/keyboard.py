"""Reads the user's messages for `chat`, from a terminal or a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokentiming.errors import InputError


def read_user_messages() -> Iterator[str]:
    inputs = _read_terminal() if sys.stdin.isatty() else _read_pipe()
    return filter(None, (text.removeprefix("\ufeff").strip() for text in inputs))


def _read_pipe() -> Iterator[str]:
    try:
        yield from sys.stdin
    except UnicodeDecodeError as error:
        raise InputError("The text on stdin is not UTF-8; convert it.") from error


def _read_terminal() -> Iterator[str]:
    """Yield the entered messages. The history stays in memory, so no chat is written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    key_bindings = KeyBindings()

    @key_bindings.add("enter")
    def _handle_enter(event: Any) -> None:
        """Submit, unless more keys are queued: that is a paste without bracketed paste mode."""
        if event.key_processor.input_queue:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @key_bindings.add("escape", "enter")
    def _insert_newline(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str]("> ", key_bindings=key_bindings)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()
