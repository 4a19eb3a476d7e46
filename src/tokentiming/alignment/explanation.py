"""Runs steps 2 to 4 of the paper on one text, and retains the intermediate results for display."""

from dataclasses import dataclass
from itertools import accumulate

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.alignment.warping import Path, align, compute_cost_matrix, transfer
from tokentiming.errors import InputError

MAX_TOKENS = 100  # for each tokenizer


@dataclass(frozen=True)
class Explanation:
    text: str  # decoded from the draft's tokens
    draft: list[str]  # a label for each token
    proxy: list[str]
    costs: dict[tuple[int, int], float]  # the cells inside the band
    path: Path
    origins: list[int]  # for each proxy token, the index of its probability's draft token
    strays: list[int]  # proxy tokens that do not overlap their draft token in the text


def explain_alignment(
    text: str, draft: Vocabulary, target: Vocabulary, band: int | None
) -> Explanation:
    draft_ids = _encode_text(draft, text.encode(), "draft")
    decoded = draft.decode_bytes(draft_ids)
    if not text.startswith(" "):  # SentencePiece and WordPiece prepend a space
        decoded = decoded.removeprefix(b" ")
    proxy_ids = _encode_text(target, decoded, "target")
    token_rows = (
        [draft.get_token_bytes(i) for i in draft_ids],
        [target.get_token_bytes(i) for i in proxy_ids],
    )
    path = align(*token_rows, band)
    origins = transfer(path, range(len(draft_ids)))
    return Explanation(
        decoded.decode(errors="replace"),
        [_format_token_label(draft, token) for token in draft_ids],
        [_format_token_label(target, token) for token in proxy_ids],
        compute_cost_matrix(*token_rows, band),
        path,
        origins,
        _find_misaligned_tokens(*token_rows, origins),
    )


def _find_misaligned_tokens(
    draft: list[bytes], proxy: list[bytes], origins: list[int]
) -> list[int]:
    """Offsets count from the end of the text, since either tokenizer may prepend a space."""
    draft_offsets, proxy_offsets = (
        list(accumulate(map(len, reversed(row)), initial=0))[::-1] for row in (draft, proxy)
    )
    return [
        j
        for j, i in enumerate(origins)
        if proxy_offsets[j] <= draft_offsets[i + 1] or draft_offsets[i] <= proxy_offsets[j + 1]
    ]


def _encode_text(vocabulary: Vocabulary, text: bytes, model_role: str) -> list[int]:
    ids = vocabulary.encode(text).ids
    if not vocabulary.decode_bytes(ids):
        raise InputError(
            f"The {model_role}'s tokenizer cannot encode any part of this text; try another."
        )
    if len(ids) > MAX_TOKENS:
        raise InputError(
            f"The text has {len(ids)} {model_role} tokens; shorten it to {MAX_TOKENS}."
        )
    return ids


def _format_token_label(vocabulary: Vocabulary, token: int) -> str:
    """Show spaces as ␣, and escape partial and unprintable characters."""
    text = (
        vocabulary.decode_with_control_names([token])
        .decode(errors="backslashreplace")
        .replace(" ", "␣")
    )
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
