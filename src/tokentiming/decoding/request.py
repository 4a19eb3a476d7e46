"""One request's state, output and stop conditions."""

from collections import deque
from collections.abc import Callable, Collection, Sequence

from tokentiming.arrays import Array, to_host
from tokentiming.decoding.detokenizer import Detokenizer, has_prefix_space
from tokentiming.decoding.prefix_cache import CacheEntry
from tokentiming.decoding.sampler import LogitsProcessor, Sampler, compute_logprobs
from tokentiming.decoding.sharing import PromptOrigin
from tokentiming.drafting.guesser import Context, Guesser
from tokentiming.drafting.pair import Clock
from tokentiming.results import Chunk, Logprobs, Result
from tokentiming.sampling import get_noise_increment

# Called with (token, text, is_last). Returning True finishes the request.
type TokenCallback = Callable[[int, str, bool], bool]


class Request:
    def __init__(
        self,
        context: Context,
        guesser: Guesser | None,
        origin: PromptOrigin,
        max_tokens: int,
        clock: Clock,
        processors: Sequence[LogitsProcessor] = (),
        criteria: Sequence[Callable[[list[int]], bool]] = (),
        turn_end_ids: Collection[int] = (),  # these yield no text, even if they are ordinary tokens
    ) -> None:
        self.context = context
        self.guesser, self.origin = guesser, origin
        self.sampler = Sampler(context, processors)
        self.token_callbacks: list[TokenCallback] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the prompt's second token on
        self.cache_entry: CacheEntry | None = None  # acquired and released by the scheduler
        self.chunks: deque[Chunk] = deque()  # until the caller collects them
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.cancelled = False
        self._max_tokens, self._criteria = max_tokens, criteria
        self._clock, self._start_time = clock, clock()
        strips_prefix_space = context.messages is not None and has_prefix_space(context.options)
        self.detokenizer = Detokenizer(
            origin.vocabulary, context.options.stop, turn_end_ids, strips_prefix_space
        )
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.error is not None or self.cancelled

    @property
    def finish_reason(self) -> str:
        """vLLM's name for the finish reason. Valid once `is_done` is True."""
        return self.result.finish_reason if self.result else "error" if self.error else "abort"

    @property
    def remaining_tokens(self) -> int:
        return self._max_tokens - self.context.output_tokens

    @property
    def truncated_json_message(self) -> str | None:
        """Why the finished output is not the complete JSON that `json_schema` requires."""
        result, has_schema = self.result, self.context.options.json_schema is not None
        if not (has_schema and result and result.finish_reason == "length"):
            return None
        cause = (
            "a stop string" if self.detokenizer.has_stopped else f"max_tokens={self._max_tokens}"
        )
        return f"The JSON was cut short by {cause}, after {result.text[-60:]!r}."

    def cancel(self) -> None:
        if not self.is_done:
            self.cancelled = True

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether `prompt_logprobs` is requested and still incomplete."""
        is_requested = self.context.options.prompt_logprobs is not None
        return is_requested and len(self.prompt_logprobs) < self.context.prompt_tokens - 1

    def add_prompt_logprobs(self, start: int, logits: Array) -> None:
        """`logits` has a row for each token from `start` on. Rows already recorded are skipped."""
        ids, prompt_logprobs = self.context.token_ids, self.prompt_logprobs
        top_count = self.context.options.prompt_logprobs or 0
        for index in range(len(prompt_logprobs), min(start + len(logits), len(ids) - 1)):
            prompt_logprobs.append(
                compute_logprobs(to_host(logits[index - start]), ids[index + 1], top_count)
            )

    def emit_token(self, token: int, logits: Array, source: str) -> None:
        """Add one token to the output, as plain decoding would."""
        context, stats, options = self.context, self.context.stats, self.context.options
        context.token_ids.append(token)
        context.position += get_noise_increment(self.origin.vocabulary.get_token_bytes(token))
        stats.completion_tokens = context.output_tokens
        if context.output_tokens == 1:
            stats.ttft_s = self._clock() - self._start_time
        else:
            stats.decode_s = self._clock() - self._start_time - stats.ttft_s
        logprobs = None
        if options.logprobs is not None:
            logprobs = compute_logprobs(to_host(logits), token, options.logprobs)
            self._logprobs.append(logprobs)

        is_finished = token in options.end_token_ids
        is_finished |= any(criterion(context.token_ids) for criterion in self._criteria)
        may_stop = context.output_tokens >= options.min_tokens
        is_last = is_finished or not self.remaining_tokens
        self._texts.append(self.detokenizer.decode_token(token, may_stop, is_last))
        is_finished |= self.detokenizer.has_stopped
        for callback in self.token_callbacks:
            is_finished |= callback(
                token, self._texts[-1], is_finished or not self.remaining_tokens
            )
        result = self._build_result(is_finished) if is_finished or is_last else None
        self.chunks.append(Chunk(self._texts[-1], token, source, logprobs, result))
        self.result = result

    def _build_result(self, is_finished: bool) -> Result:
        context = self.context
        # A stop string removes part of the JSON, so it counts as a truncation.
        is_truncated_json = self.detokenizer.has_stopped and context.options.json_schema is not None
        return Result(
            "".join(self._texts),
            context.output_ids,
            "stop" if is_finished and not is_truncated_json else "length",
            context.stats,
            context.seed,
            self._logprobs or None,
            None if context.options.prompt_logprobs is None else self.prompt_logprobs,
        )
