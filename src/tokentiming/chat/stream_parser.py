"""Parses a turn after each token, so that a stop string or an invalid call ends it at once."""

from collections import deque
from collections.abc import Iterator

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.chat.parser import MessageParser, Segment
from tokentiming.chat.rules import TurnConstraints
from tokentiming.decoding.stops import StopMatcher
from tokentiming.options import Options


class StreamParser:
    """Runs in the engine thread, and appends one list per token to `segment_queue`."""

    def __init__(
        self,
        parser: MessageParser,
        vocabulary: Vocabulary,
        options: Options,
        constraints: TurnConstraints,
    ) -> None:
        self.segment_queue: deque[list[Segment]] = deque()
        self.stop_matcher = StopMatcher(options.stop, vocabulary.control_ids)
        self.thinking_token_count = 0
        self._parser, self._control_names, self._options = parser, vocabulary.control_names, options
        self._constraints = constraints
        self._token_count, self._tool_name, self._is_finished = 0, "", False
        self._answer_fragments: list[str] = []

    @property
    def is_thinking(self) -> bool:
        return self._parser.is_thinking

    def __call__(self, token: int, text: str, is_last: bool) -> bool:
        self._token_count += 1
        is_end_token = token in self._options.end_token_ids
        parsed = self._parser.feed_text(
            text, "" if is_end_token else self._control_names.get(token, "")
        )
        parsed += self._parser.finish_parsing() if is_last else []
        segments = [
            emitted
            for segment in parsed
            if not self._is_finished
            for emitted in self._handle_segment(segment)
        ]
        if is_last and not self._is_finished:
            segments += self._emit_text(flush=True)
        self._answer_fragments += [segment.text for segment in segments if segment.kind == "text"]
        if is_end_token and self._answer_fragments and not (self._tool_name or self._is_finished):
            self._constraints.validate_answer("".join(self._answer_fragments))
        self.thinking_token_count += self.is_thinking or any(p.kind == "thinking" for p in parsed)
        self.segment_queue.append(segments)
        return self._is_finished

    def _handle_segment(self, segment: Segment) -> Iterator[Segment]:
        if segment.kind == "text":
            yield from self._emit_text(segment.text)
        elif segment.kind == "control":
            yield from self._emit_text(control_name=segment.text)
        else:
            # The buffered text is not a stop string, so flush it.
            yield from self._emit_text(flush=True)
            if segment.kind == "call":
                self._tool_name = segment.text
            elif segment.kind == "called":
                self._constraints.validate_call(self._tool_name, segment.text)
                self._is_finished |= not self._constraints.allows_parallel_calls
            yield segment

    def _emit_text(
        self, new_text: str = "", control_name: str = "", flush: bool = False
    ) -> Iterator[Segment]:
        may_stop = self._token_count >= self._options.min_tokens and bool(new_text or control_name)
        text = self.stop_matcher.push_text(new_text, control_name, may_stop, flush)
        self._is_finished |= self.stop_matcher.matched_stop is not None
        if text:
            yield Segment("text", text)
