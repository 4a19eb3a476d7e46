"""Tokenizes prompt text, after checking that it can fit in the context."""

from typing import Any

from tokentiming.errors import InputError, PromptTooLongError

_CHUNK_CHARACTERS = 16_384
_CHUNK_BOUNDARY_TOKENS = 32  # extra tokens that splitting the text may add to a chunk
_ESTIMATED_CHARACTERS_PER_TOKEN = 4


def tokenize_texts(
    tokenizer: Any, texts: list[str], add_special_tokens: bool = False
) -> list[list[int]]:
    """Tokenize as a batch, for which the tokenizers library releases the GIL."""
    encoded = tokenizer(
        texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
    )
    return list(encoded["input_ids"])


def check_prompt_text(text: str, max_context: int, tokenizer: Any) -> None:
    """Reject invalid Unicode. Count a long `text` in chunks until it exceeds `max_context`."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The prompt is not valid Unicode at character {error.start}; give it as UTF-8."
        ) from error
    if len(text) <= max(max_context * _ESTIMATED_CHARACTERS_PER_TOKEN, _CHUNK_CHARACTERS):
        return
    token_count = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        token_count += (
            len(tokenize_texts(tokenizer, [text[start : start + _CHUNK_CHARACTERS]])[0])
            - _CHUNK_BOUNDARY_TOKENS
        )
        if token_count > max_context:
            raise PromptTooLongError(f"{len(text)} characters", max_context)
