"""The exceptions for invalid input."""

from importlib.util import find_spec


class InputError(ValueError):
    """The caller's input is invalid. The message names the cause and the fix."""


class PromptTooLongError(InputError):
    """The prompt fills the target's context, so no output token fits."""

    def __init__(self, size: str, limit: int, advice: str = "shorten the prompt") -> None:
        super().__init__(size, limit, advice)
        self.size, self.limit, self.advice = size, limit, advice

    def __str__(self) -> str:
        return (
            f"The prompt is too long: it has {self.size}, and the context holds {self.limit} "
            f"tokens with the answer; {self.advice}."
        )


class UnsupportedError(InputError):
    """A request sets a field that would change the output and is not implemented."""

    def __init__(self, name: str, advice: str = "omit it") -> None:
        super().__init__(name, advice)
        self.name, self.advice = name, advice

    def __str__(self) -> str:
        return f"{self.name} is not supported; {self.advice}."


class SchemaViolationError(InputError):
    """A finished output violates a schema keyword that the grammar could not enforce."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated for use inside another error message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")


def require_torch(feature_name: str) -> None:
    """Raise `InputError` if torch is missing. Call it before importing a module that needs it."""
    if find_spec("torch") is None:
        raise InputError(f'{feature_name} needs torch; in a clone, run: pip install ".[torch]"')
