"""Rejects a chat template that gives every chat the same prompt."""

from typing import Any

from jinja2 import TemplateSyntaxError

from tokentiming.errors import InputError, summarize_error

_PROBE_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))
_PROBE_TEXTS = ("Hello", "Why is the sky blue?")
_ERROR_HINT = (
    "give a Jinja template that renders `messages` with --chat-template FILE, or as the text of "
    "chat_template= in Python."
)


def check_chat_template(tokenizer: Any, template: Any = None) -> None:
    """Raise `InputError` if the template is empty, is not Jinja or ignores the user's text.

    `template` is a source or a name. For None, or a dict that `tokenizer` already holds, the
    tokenizer's default is checked. A template that raises for every probe passes, since it may
    require variables of its own.
    """
    if not isinstance(template, str | dict | None):
        raise InputError(f"chat_template is a {type(template).__name__}; {_ERROR_HINT}")
    if template is not None and not template:
        raise InputError(f"The chat template is empty; {_ERROR_HINT}")
    source, has_rendered = template if isinstance(template, str) else None, False
    for roles in _PROBE_ROLES:
        first, second = (_render_probe(tokenizer, source, roles, text) for text in _PROBE_TEXTS)
        if first != second:
            return
        has_rendered |= first is not None
    if has_rendered:
        raise InputError(f"The chat template never renders the user's message; {_ERROR_HINT}")


def _render_probe(
    tokenizer: Any, source: str | None, roles: tuple[str, ...], user_text: str
) -> str | None:
    messages = [{"role": role, "content": user_text if role == "user" else "OK"} for role in roles]
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=True
            )
        )
    except TemplateSyntaxError as error:
        cause = f"line {error.lineno}: {summarize_error(error)}"
        raise InputError(
            f"The chat template is not valid Jinja ({cause}); {_ERROR_HINT}"
        ) from error
    except Exception:  # A template can raise any exception.
        return None
