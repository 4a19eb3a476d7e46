"""The grammar for a request's `json_schema` or `regex`, after its `unconstrained` spans."""

from collections.abc import Sequence

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.decoding.lark import ANY_TOKENS, LINE_BREAKS, LarkBuilder, join_alternatives
from tokentiming.options import Options

# A chat template may end the prompt with a span's opener. This many final tokens are checked.
_PROMPT_SUFFIX_LENGTH = 32


class UnconstrainedSpans:
    """The (opener, closer) spans, such as <think>...</think>, that precede constrained output.

    A span with an empty closer extends to the end of the output.
    """

    def __init__(self, options: Options, vocabulary: Vocabulary, prompt_ids: list[int]) -> None:
        self._options, self._vocabulary = options, vocabulary
        prompt_suffix = self._decode_text(prompt_ids[-_PROMPT_SUFFIX_LENGTH:]).rstrip()
        spans = [(opener, closer) for opener, closer in options.unconstrained]
        self._open_spans = [span for span in spans if prompt_suffix.endswith(span[0].rstrip())][:1]
        self._other_spans = [span for span in spans if span not in self._open_spans]

    def build_grammar(self) -> str:
        """Return a Lark grammar for the optional spans, followed by the schema or regex."""
        lark, schema = LarkBuilder(self._vocabulary), self._options.json_schema
        constrained_rule = (
            lark.add_regex_rule(self._options.regex or "")
            if schema is None
            else lark.add_json_rule(schema)
        )

        def match_span_remainder(closer: str) -> str:
            return f"{lark.match_through_marker(closer)} {LINE_BREAKS}" if closer else ANY_TOKENS

        closed_spans = [
            f"{lark.match_marker(opener)} {match_span_remainder(closer)}"
            for opener, closer in self._other_spans
            if closer
        ]
        unterminated_spans = [
            f"{lark.match_marker(opener)} {ANY_TOKENS}"
            for opener, closer in self._other_spans
            if not closer
        ]
        leading_spans = (
            f"{join_alternatives(closed_spans)}{{0,{len(closed_spans)}}}" if closed_spans else ""
        )
        start_rule = f"{leading_spans} {join_alternatives([constrained_rule, *unterminated_spans])}"
        for _, closer in self._open_spans:
            start_rule = f"{match_span_remainder(closer)} {start_rule}" if closer else ANY_TOKENS
        return lark.build_source(start_rule)

    def extract_constrained_text(self, output_ids: Sequence[int]) -> str | None:
        """Return the output's constrained part, or None if it ends in a span with no closer."""
        text, current_spans = self._decode_text(output_ids), self._open_spans
        while current_spans := current_spans or [
            span for span in self._other_spans if text.startswith(span[0])
        ]:
            if not (closer := current_spans[0][1]):
                return None
            text, current_spans = text.partition(closer)[2].lstrip(), []
        return text

    def _decode_text(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode_with_control_names(ids).decode(errors="replace")
