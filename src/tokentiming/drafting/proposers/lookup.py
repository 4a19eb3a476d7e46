"""Prompt lookup: proposes what followed the same tokens in the text, or in a prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokentiming.drafting.candidates import IN_TEXT, MATCHED, PREDICTED, FeatureTable
from tokentiming.drafting.guesser import Context, Scope, SpeculationCosts, VerificationResult
from tokentiming.drafting.ngram_index import NgramLookup
from tokentiming.drafting.tree_builder import TreeBuilder

_MIN_FOLLOWING_LENGTH = 8  # tokens that must match for the output to be following a prediction
_TYPICAL_EDIT_LENGTH = 3


class LookupProposer:
    def __init__(self, searches_text: bool) -> None:
        """A request's `prediction` is searched even if `searches_text` is False."""
        self._searches_text = searches_text
        self._sources = WeakKeyDictionary[Scope, _LookupSource]()

    def propose_tokens(self, builders: Sequence[TreeBuilder], costs: SpeculationCosts) -> None:
        for builder in builders:
            context = builder.context
            if (source := self._sources.get(context.request_scope)) is None:
                source = self._sources[context.request_scope] = self._create_source(context)
            if source.text:
                source.text.index_new_tokens()
            if source.prediction:
                builder.expects_short_edit = _has_just_diverged(context, source.prediction)
            builder.add_source(source)

    def observe_result(self, context: Context, result: VerificationResult) -> None:
        """The next `propose_tokens` indexes the new tokens."""

    def _create_source(self, context: Context) -> "_LookupSource":
        assert context.views
        text = (
            NgramLookup(context.token_ids, context.views.ngram_index)
            if self._searches_text
            else None
        )
        return _LookupSource(text, context.views.prediction, context.prompt_tokens)


@dataclass(frozen=True)
class _LookupSource:
    text: NgramLookup | None
    prediction: NgramLookup | None
    prompt_length: int

    def write_features(self, table: FeatureTable, path: Sequence[int], suffix: list[int]) -> None:
        text_matches = sorted(self.text.find_matches(suffix)) if self.text else []
        prediction_matches = sorted(self.prediction.find_matches(suffix)) if self.prediction else []
        rows, matches = table.rows, sorted(text_matches + prediction_matches)
        total_length = sum(match.length for match in matches)
        for match in matches:  # a token's longest match writes last
            row = rows[match.token]
            share = row[MATCHED + 2] + match.length / total_length
            row[MATCHED : MATCHED + 4] = 1, math.log(match.length), share, match is matches[-1]
        for match in text_matches:
            rows[match.token][MATCHED + 4] = match.position >= self.prompt_length
        for match in prediction_matches[-1:]:
            rows[match.token][PREDICTED : PREDICTED + 2] = 1, math.log(match.length)
        if self.text:
            for token, row in rows.items():
                row[IN_TEXT] = token in self.text


def _has_just_diverged(context: Context, prediction: NgramLookup) -> bool:
    """Whether the output followed `prediction` until at most _TYPICAL_EDIT_LENGTH tokens ago."""
    return any(
        match.length >= _MIN_FOLLOWING_LENGTH
        for age in range(1, min(_TYPICAL_EDIT_LENGTH + 1, context.output_tokens))
        for match in prediction.find_matches(context.token_ids[-_MIN_FOLLOWING_LENGTH - age : -age])
    )
