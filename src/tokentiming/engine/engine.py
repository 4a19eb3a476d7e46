"""The library's entry point."""

import logging
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from tokentiming.decoding.cache_budget import CacheBudget
from tokentiming.decoding.grammar import GrammarCompiler
from tokentiming.decoding.loop import DecodingLoop
from tokentiming.decoding.request import Request
from tokentiming.decoding.scheduler import Scheduler
from tokentiming.drafting.pair import Clock, Draft, Pair
from tokentiming.engine.loader import Loader
from tokentiming.engine.models import Target
from tokentiming.engine.preparation import RequestBuilder
from tokentiming.engine.prompts import Prompt
from tokentiming.errors import InputError
from tokentiming.options import Options
from tokentiming.results import Chunk, Result
from tokentiming.runtime.progress import show_compile_progress
from tokentiming.runtime.threads import check_not_forked, stop_workers

logger = logging.getLogger(__name__)


class Engine:
    """A target model, accelerated by a draft model with any tokenizer. Thread-safe.

    `model` and `draft` are each a GGUF file, a directory, a Hugging Face or Ollama name, or a
    loaded transformers model, which requires its tokenizer and is never modified. A request has at
    most `max_context` tokens. Requests are batched while their caches fit in `cache_bytes`, and
    are otherwise queued. By default `cache_bytes` follows the memory that is free after loading.
    `kv_cache_dtype="int8"` stores the target's keys and values in 8 bits.
    """

    def __init__(
        self,
        model: Any,
        draft: Any = None,
        *,
        tokenizer: Any = None,
        draft_tokenizer: Any = None,
        chat_template: str | None = None,
        dtype: Any = "auto",
        device: Any = "auto",
        draft_device: Any = None,
        trust_remote_code: bool = False,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        kv_cache_dtype: str = "auto",
    ) -> None:
        for name, value in (("max_context", max_context), ("cache_bytes", cache_bytes)):
            if value is not None and (not isinstance(value, int) or value < 2):
                raise InputError(f"{name} is {value!r}; use an integer from 2 up.")
        loader = Loader(dtype, device, trust_remote_code, draft_device, kv_cache_dtype, max_context)
        with show_compile_progress():
            # Open the draft first, so that a typo in its name fails before the target's download.
            pending_draft = (
                None if draft is None else loader.start_loading_draft(draft, draft_tokenizer)
            )
            pending_target = loader.start_loading_target(model, tokenizer, chat_template)
            loaded_draft, target = pending_draft() if pending_draft else None, pending_target()
            self._initialize_components(
                target, loaded_draft, max_context, cache_bytes, time.perf_counter
            )

    @classmethod
    def from_parts(
        cls,
        target: Target,
        draft: Draft | None = None,
        *,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        clock: Clock = time.perf_counter,
    ) -> "Engine":
        """Create an engine from already loaded models, or from custom back ends."""
        engine = cls.__new__(cls)
        engine._initialize_components(target, draft, max_context, cache_bytes, clock)
        return engine

    def _initialize_components(
        self,
        target: Target,
        draft: Draft | None,
        max_context: int | None,
        cache_bytes: int | None,
        clock: Clock,
    ) -> None:
        capabilities = target.backend.capabilities
        self.target, self.draft = target, draft
        self.generation_config = dict(target.generation_config)  # a copy that callers may modify
        draft_backend = draft.get_backend(int8=True) if draft else None
        budget = (
            CacheBudget.from_free_memory(capabilities, draft_backend)
            if cache_bytes is None
            else CacheBudget(cache_bytes, capabilities, draft_backend)
        )
        context_limit = min(max_context or capabilities.max_context, capabilities.max_context)
        self.cache_bytes, self.max_context = budget.max_bytes, budget.limit_context(context_limit)
        if max_context and self.max_context < context_limit:
            message = "cache_bytes=%d holds only %d tokens, fewer than max_context=%d."
            logger.warning(message, self.cache_bytes, self.max_context, max_context)
        self.scheduler = Scheduler(DecodingLoop(target.backend, clock), budget)
        pair = Pair(target.vocabulary, capabilities, draft, clock)
        self.grammars = GrammarCompiler(target.vocabulary)
        self._request_builder = RequestBuilder(target, pair, self.grammars, context_limit, budget)
        stop_workers()  # generation may run in another thread

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a string or a list of token ids, or answer a list of chat messages.

        The keyword arguments are the fields of `tokentiming.Options`.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Run `prompts` as a batch. Each result equals that of its prompt run alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError(
                f"prompts is a {type(prompts).__name__}; give a list of prompts, or call generate."
            )
        return self.run_requests([self.prepare_request(prompt, options) for prompt in prompts])

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """Yield each token as it is generated. The last chunk contains the `Result`.

        Closing the generator, or dropping the last reference to it, cancels the request.
        """
        # Invalid input raises here, not on the first `next`.
        return self.stream_request(self.prepare_request(prompt, options))

    def run_requests(self, requests: list[Request]) -> list[Result]:
        """Run prepared `requests` to completion. The first failure cancels the others."""
        check_not_forked()
        results = []
        try:
            self.scheduler.submit_requests(requests)
            for request in requests:
                self.scheduler.run_until(lambda: request.is_done)  # noqa: B023
                if request.result is None:
                    raise request.error or RuntimeError("The request was cancelled.")
                results.append(request.result)
        finally:
            self.cancel_requests(requests)
        return results

    def stream_request(self, request: Request) -> Generator[Chunk, None, None]:
        """Stream a prepared request."""
        check_not_forked()
        try:
            self.scheduler.submit_requests([request])
            while not request.is_done or request.chunks:
                self.scheduler.run_until(lambda: request.chunks or request.is_done)
                while request.chunks:
                    yield request.chunks.popleft()
            if request.error:
                raise request.error
        finally:
            self.cancel_requests([request])

    def cancel_requests(self, requests: Iterable[Request]) -> None:
        """Cancel the unfinished `requests`, and stop this thread's idle workers."""
        self.scheduler.cancel_requests(requests)
        stop_workers()

    def prepare_request(
        self,
        prompt: Prompt,
        overrides: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        padded_prompt: Sequence[int] | None = None,
    ) -> Request:
        """Validate `prompt` and the options in `overrides`, and build a request.

        `config` replaces the model's generation config. Logits processors and stopping criteria
        receive `padded_prompt` instead of the prompt.
        """
        return self.prepare_choices(prompt, overrides, 1, config, padded_prompt)[0]

    def prepare_choices(
        self,
        prompt: Prompt,
        overrides: Mapping[str, Any],
        choice_count: int,
        config: Mapping[str, Any] | None = None,
        padded_prompt: Sequence[int] | None = None,
    ) -> list[Request]:
        """Build `choice_count` requests for one prompt, each with its own seed."""
        check_not_forked()
        config = self.generation_config if config is None else config
        return self._request_builder.build_requests(
            prompt, overrides, config, choice_count, padded_prompt
        )

    def resolve_options(
        self, overrides: Mapping[str, Any], is_chat_prompt: bool = False
    ) -> Options:
        """Validate `overrides`, and fill in omitted options from the model's generation config."""
        return self._request_builder.build_options(
            overrides, self.generation_config, is_chat_prompt
        )
