"""Builds requests from a prompt and options, in the caller's thread, concurrently with decoding."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokentiming.decoding.cache_budget import CacheBudget
from tokentiming.decoding.grammar import Grammar, GrammarCompiler
from tokentiming.decoding.penalties import Penalties, TokenSuppression
from tokentiming.decoding.request import Request
from tokentiming.decoding.sampler import LogitsProcessor
from tokentiming.decoding.schemas import require_constraining_schema, to_enforceable_schema
from tokentiming.decoding.sharing import PromptOrigin
from tokentiming.decoding.unconstrained_spans import UnconstrainedSpans
from tokentiming.drafting.guesser import Context
from tokentiming.drafting.methods import GuesserCache, parse_method
from tokentiming.drafting.pair import Messages, Pair
from tokentiming.drafting.prompt_views import PromptViews
from tokentiming.engine.generation_config import (
    get_max_new_tokens,
    list_processor_settings,
    resolve_options,
    resolve_window_penalties,
)
from tokentiming.engine.models import Target
from tokentiming.engine.prompts import Prompt, encode_prompt, is_chat
from tokentiming.errors import InputError, require_torch
from tokentiming.options import RANDOM_SEED, Options
from tokentiming.results import Stats

type Settings = Mapping[str, Any]
type Criterion = Callable[[list[int]], bool]


class RequestBuilder:
    def __init__(
        self,
        target: Target,
        pair: Pair,
        grammars: GrammarCompiler,
        max_context: int,
        budget: CacheBudget,
    ) -> None:
        self._budget, self._max_cached_context = budget, budget.limit_context(max_context)
        self._target, self._pair, self._max_context = target, pair, max_context
        self._vocab_size = pair.capabilities.vocab_size
        self._guessers, self._grammars = GuesserCache(pair), grammars

    def build_options(self, overrides: Settings, config: Settings, is_chat_prompt: bool) -> Options:
        vocabulary = self._target.vocabulary
        options = resolve_options(config, overrides, self._vocab_size)
        # A control token has no text to match, so a stop that names one makes it an end token.
        end_ids = [*map(vocabulary.control_ids.get, options.stop), *options.stop_token_ids]
        # A generation config may omit the end-of-turn token.
        if is_chat_prompt and overrides.get("end_token_ids") is None:
            end_ids += self._target.chat_format.end_ids
        if options.is_constrained and not options.end_token_ids:
            end_ids.append(vocabulary.end_id)  # a grammar needs an end token to terminate
        valid_end_ids = [
            token for token in end_ids if token is not None and token < self._vocab_size
        ]
        return replace(
            options, end_token_ids=(*dict.fromkeys([*options.end_token_ids, *valid_end_ids]),)
        )

    def build_requests(
        self,
        prompt: Prompt,
        overrides: Settings,
        config: Settings,
        choice_count: int,
        padded_prompt: Sequence[int] | None,
    ) -> list[Request]:
        """Build `choice_count` requests. The prompt is encoded and the grammar compiled once."""
        target, pair = self._target, self._pair
        options = self.build_options(overrides, config, is_chat(prompt))
        method = parse_method(options.method)
        prompt_ids, messages = encode_prompt(
            prompt,
            target.chat_format,
            options.chat_template_kwargs,
            self._vocab_size,
            self._max_context,
            config,
        )
        self._budget.check_prompt_fits(len(prompt_ids))
        max_new_tokens = get_max_new_tokens(
            config, options, len(prompt_ids), self._max_cached_context
        )
        guesser, note = self._guessers.get_guesser(method, options) if method else None, None
        if guesser and pair.capabilities.max_children == 0:
            guesser, note = None, "this model cannot roll its cache back, so speculation is off"
        grammar, schema_checks = (
            self._compile_grammar(options, prompt_ids) if options.is_constrained else (None, [])
        )
        views = PromptViews.from_prompt(pair, prompt_ids, messages, options) if guesser else None
        origin = PromptOrigin(
            target.vocabulary,
            prompt_tokens=len(prompt_ids),
            salt=options.cache_salt,
            sharing=options.cache_sharing,
            messages=messages or (),
            message_ends=target.chat_format.find_message_ends(prompt_ids) if messages else (),
            turn_start=self._find_turn_start(messages or (), options),
            may_reuse_cache=options.prompt_logprobs is None,
        )
        turn_end_ids = set(target.chat_format.end_ids if messages else ()) & set(
            options.end_token_ids
        )
        suppressed_ids = config.get("suppress_tokens")
        window_penalties = resolve_window_penalties(config, overrides)

        def build_request(choice_index: int) -> Request:
            stats = Stats(prompt_tokens=len(prompt_ids), note=note)
            seed = _derive_seed(options.seed, choice_index)
            context = Context(list(prompt_ids), options, seed, stats, messages, views)
            pre_penalty, post_penalty, criteria = self._build_torch_callbacks(
                options, config, padded_prompt or prompt_ids, len(prompt_ids), max_new_tokens
            )
            processors = [
                *pre_penalty,
                *([Penalties(options, prompt_ids)] if Penalties.is_enabled(options) else []),
                *([window_penalties] if window_penalties else []),
                *([TokenSuppression(suppressed_ids, self._vocab_size)] if suppressed_ids else []),
                *post_penalty,
                *(
                    [grammar.create_constraint(options.end_token_ids, len(prompt_ids))]
                    if grammar
                    else []
                ),
            ]
            return Request(
                context,
                guesser,
                origin,
                max_new_tokens,
                pair.clock,
                processors,
                criteria + schema_checks,
                turn_end_ids,
            )

        return list(map(build_request, range(choice_count)))

    def _find_turn_start(self, messages: Messages, options: Options) -> int:
        """Return `PromptOrigin.turn_start`, or 0 if no snapshot needs it."""
        user_indices = [i for i, message in enumerate(messages) if message.get("role") == "user"]
        has_turn = user_indices and user_indices[-1] < len(messages) - 1
        if not (has_turn and self._pair.capabilities.uses_snapshots):
            return 0
        # A template may merge or add messages, so only a rendering locates one.
        chat_format, history = self._target.chat_format, messages[: user_indices[-1] + 1]
        try:
            history_ids = chat_format.encode_chat(history, options.chat_template_kwargs)
        except InputError:  # the template rejects the shorter chat
            return 0
        return max(chat_format.find_message_ends(history_ids), default=0)

    def _build_torch_callbacks(
        self,
        options: Options,
        config: Settings,
        padded_prompt: Sequence[int],
        prompt_length: int,
        max_new_tokens: int,
    ) -> tuple[list[LogitsProcessor], list[LogitsProcessor], list[Criterion]]:
        """Return transformers' pre-penalty processors, post-penalty processors and criteria."""
        torch_settings = [
            *(
                name
                for name in ("logits_processors", "stopping_criteria")
                if getattr(options, name)
            ),
            *list_processor_settings(config),
        ]
        if not torch_settings:
            return [], [], []
        require_torch(f"The setting {torch_settings[0]}")
        from tokentiming.engine.torch_callbacks import TorchCallbacks, build_config_processors

        callbacks = TorchCallbacks(padded_prompt, prompt_length)
        pre_penalty, post_penalty = build_config_processors(
            config, len(padded_prompt), max_new_tokens, self._vocab_size
        )
        return (
            list(map(callbacks.wrap_processor, pre_penalty)),
            list(map(callbacks.wrap_processor, [*post_penalty, *options.logits_processors])),
            list(map(callbacks.wrap_criterion, options.stopping_criteria)),
        )

    def _compile_grammar(
        self, options: Options, prompt_ids: list[int]
    ) -> tuple[Grammar, list[Criterion]]:
        """Return the grammar, and an output validator if it enforces only part of the schema."""
        spans = UnconstrainedSpans(options, self._target.vocabulary, prompt_ids)
        schema = options.json_schema
        if schema is None:
            return self._grammars.compile_grammar("regex", spans.build_grammar()), []
        require_constraining_schema(schema)
        grammar = self._grammars.compile_grammar("json_schema", spans.build_grammar())

        def validate_output(token_ids: list[int]) -> bool:
            if token_ids[-1] in options.end_token_ids:
                output_ids = token_ids[len(prompt_ids) : -1]
                if constrained_output := spans.extract_constrained_text(output_ids):
                    grammar.validate_json(schema, constrained_output)
            return False

        return grammar, [] if to_enforceable_schema(schema).is_exact else [validate_output]


def _derive_seed(request_seed: int | None, choice_index: int) -> int:
    """Choice 0 uses `request_seed`. Other choices' seeds never collide with another request's."""
    if request_seed is None or request_seed == RANDOM_SEED:
        return secrets.randbits(48)
    return int(request_seed) + (choice_index << 65)
