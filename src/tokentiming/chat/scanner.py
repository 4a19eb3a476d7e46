"""A scanner for generator-based parsers of a text stream. It yields when it needs more input."""

from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import Any

import regex

type Parsing[Value] = Generator[None, None, Value]
type TextWriter = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.buffer, self.has_ended = "", False

    def prepend_text(self, text: str) -> None:
        self.buffer = text + self.buffer

    def read_unit(self, atomic_strings: Collection[str] = ()) -> Parsing[str]:
        """Consume one of `atomic_strings`, or else one character. Return "" at the end of input."""
        while not (self.buffer or self.has_ended):
            yield
        unit = next(filter(self.buffer.startswith, atomic_strings), self.buffer[:1])
        self.buffer = self.buffer[len(unit) :]
        return unit

    def match_pattern(self, pattern: str) -> Parsing[Any]:
        """Consume `pattern` if the input starts with it. Return the match, or None."""
        compiled, partial_pattern = _compile_patterns(pattern)
        while not self.has_ended and partial_pattern.match(self.buffer, partial=True):
            yield
        if match := compiled.match(self.buffer):
            self.buffer = self.buffer[match.end() :]
        return match

    def expect_pattern(self, pattern: str) -> Parsing[Any]:
        if not (match := (yield from self.match_pattern(pattern))):
            raise ValueError("The text does not match the expected pattern.")
        return match

    def read_until(self, pattern: str, write: TextWriter) -> Parsing[Any]:
        """Consume the input through the first match of `pattern`. Pass earlier text to `write`."""
        compiled, partial_pattern = _compile_patterns(pattern)
        while True:
            partial_start = partial_pattern.search(self.buffer, partial=True).start()
            match = compiled.search(self.buffer)
            if match and (self.has_ended or match.start() < partial_start):
                write(self.buffer[: match.start()])
                self.buffer = self.buffer[match.end() :]
                return match
            if self.has_ended:
                raise ValueError("The text ends early.")
            write(self.buffer[:partial_start])
            self.buffer = self.buffer[partial_start:]
            yield


@lru_cache(256)
def _compile_patterns(pattern: str) -> tuple[Any, Any]:
    """Return `pattern` compiled, and a variant that never matches completely.

    The variant matches partially wherever more input could change the match of `pattern`.
    """
    return regex.compile(pattern, regex.S), regex.compile(rf"(?:{pattern}).(?!)", regex.S)
