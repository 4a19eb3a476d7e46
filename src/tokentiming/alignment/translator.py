"""Translates draft tokens through text into proxy tokens: steps 2 to 4 of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.alignment.warping import DEFAULT_BAND, Aligner, align, transfer


class ProxyTokens(NamedTuple):
    """Draft text in the target's tokens."""

    ids: list[int]
    origins: list[int]  # for each id, the index of the draft token whose probability it takes
    is_canonical: bool


@dataclass(frozen=True)
class Translator:
    draft: Vocabulary
    target: Vocabulary
    band: int | None = DEFAULT_BAND
    aligner: Aligner = align

    @cached_property
    def is_identity(self) -> bool:
        """Whether both vocabularies have the same token ids, so that translation is a no-op."""
        return self.draft.token_bytes == self.target.token_bytes

    @cached_property
    def draft_to_target_id(self) -> list[int]:
        """For each draft token, the target token with the same bytes or role, or else -1."""
        if self.is_identity:
            return list(range(len(self.draft)))
        target_ids = [
            self.target.ids_by_bytes.get(token_bytes, -1) for token_bytes in self.draft.token_bytes
        ]
        if self.draft.end_id is not None and self.target.end_id is not None:
            target_ids[self.draft.end_id] = self.target.end_id
        return target_ids

    @property
    def shared_token_fraction(self) -> float:
        """The fraction of the target's tokens that are also in the draft's vocabulary."""
        shared = self.target.ids_by_bytes.keys() & self.draft.ids_by_bytes.keys()
        return len(shared) / len(self.target.ids_by_bytes)

    def translate_tokens(
        self, draft_ids: Sequence[int], token_bytes: Sequence[bytes], context: bytes
    ) -> ProxyTokens:
        """Re-encode and align `draft_ids`, where token i adds `token_bytes[i]` to the text."""
        if self.is_identity:
            return ProxyTokens(list(draft_ids), list(range(len(draft_ids))), True)
        ids, is_canonical = self.target.encode(b"".join(token_bytes), context)
        path = self.aligner(
            token_bytes, [self.target.token_bytes[token] for token in ids], self.band
        )
        origins = transfer(path, range(len(token_bytes)))
        if draft_ids[-1] == self.draft.end_id and self.target.end_id is not None:
            return ProxyTokens(
                [*ids, self.target.end_id], [*origins, len(token_bytes) - 1], is_canonical
            )
        return ProxyTokens(ids, origins, is_canonical)
