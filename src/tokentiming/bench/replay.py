"""Evaluates methods on a recording, by running the decoding loop with a recorded target."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.arrays import Floats
from tokentiming.bench.recording import RecordedCompletion, Recording
from tokentiming.bench.timing import MeteredBackend, PassTimer, SimulatedClock
from tokentiming.decoding.loop import DecodingLoop
from tokentiming.decoding.prefix_cache import CacheEntry
from tokentiming.decoding.request import Request
from tokentiming.decoding.sharing import PromptOrigin
from tokentiming.drafting.guesser import Context, Method
from tokentiming.drafting.methods import GuesserCache, uses_ratio_test
from tokentiming.drafting.pair import Draft, Messages, Pair
from tokentiming.drafting.prompt_views import PromptViews
from tokentiming.errors import InputError
from tokentiming.options import Options
from tokentiming.results import Stats
from tokentiming.runtime.backend import Backend, BackendCapabilities, SequenceInput
from tokentiming.runtime.cache import Cache
from tokentiming.runtime.costs import Costs

type MeasureCosts = Callable[[Backend], Costs]


class RecordedBackend:
    """Returns the recorded top logprobs along one completion, and -inf logits off that path."""

    def __init__(self, capabilities: BackendCapabilities) -> None:
        self.capabilities = capabilities
        self._token_ids = np.zeros(0, np.int64)
        # Keyed by the position of the preceding token.
        self._top_logprobs: dict[int, list[tuple[int, float]]] = {}

    def set_completion(self, completion: RecordedCompletion) -> None:
        self._token_ids = np.array(completion.prompt_ids + completion.token_ids)
        self._top_logprobs = dict(enumerate(completion.top, len(completion.prompt_ids) - 1))

    def create_cache(self) -> Cache:
        return Cache()

    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Floats]:
        return [self._compute_sequence_logits(sequence) for sequence in sequences]

    def force_recorded_token(self, token_ids: list[int], logits: Floats) -> Floats:
        """A logits processor that masks every token except the recorded one."""
        forced = np.full_like(logits, -np.inf)
        forced[self._token_ids[len(token_ids)]] = 0
        return forced

    def _compute_sequence_logits(self, sequence: SequenceInput) -> Floats:
        layout = sequence.cache.extend(sequence.tokens, sequence.parents)
        is_mismatch = (
            self._token_ids.take(layout.positions, mode="clip")
            != sequence.cache.tokens[layout.shared_length :]
        )
        logits = np.full((sequence.output_count, self.capabilities.vocab_size), -np.inf, np.float32)
        for row in range(-sequence.output_count, 0):
            top_logprobs = self._top_logprobs.get(int(layout.positions[row]))
            if top_logprobs and not (layout.attention_mask[row] & is_mismatch).any():
                _restore_logits(top_logprobs, logits[row])
        return logits


def _restore_logits(top_logprobs: list[tuple[int, float]], logits: Floats) -> None:
    """Fill `logits` from `top_logprobs`, and spread the remaining mass over less likely tokens.

    After softmax, the recorded tokens then have their recorded probabilities.
    """
    logprobs = dict(top_logprobs)
    tail_mass = 1 - sum(map(math.exp, logprobs.values()))
    min_probability = math.exp(min(logprobs.values()))
    if tail_mass > 0 and min_probability > 0:
        tail_count = math.ceil(
            min(2 * tail_mass / min_probability + len(top_logprobs), len(logits))
        )
        logits[:tail_count] = math.log(tail_mass / tail_count)
    logits[list(logprobs)] = list(logprobs.values())


_MEASURED_COSTS = WeakKeyDictionary[Backend, Costs]()


def _measure_costs_once(backend: Backend) -> Costs:
    """Cache the costs of `backend`, so that all methods with one draft use the same costs."""
    if backend not in _MEASURED_COSTS:
        _MEASURED_COSTS[backend] = PassTimer(backend).measure_costs()
    return _MEASURED_COSTS[backend]


class _MeteredDraft:
    def __init__(self, draft: Draft, measure_costs: MeasureCosts, clock: SimulatedClock) -> None:
        self.vocabulary = draft.vocabulary
        self._draft, self._measure_costs, self._clock = draft, measure_costs, clock

    def get_backend(self, int8: bool) -> Backend:
        backend = self._draft.get_backend(int8)
        return MeteredBackend(backend, self._measure_costs(backend), self._clock)

    def encode_chat(self, messages: Messages, template_kwargs: Mapping[str, Any]) -> list[int]:
        return self._draft.encode_chat(messages, template_kwargs)


def replay_recording(
    recording: Recording,
    vocabulary: Vocabulary,
    draft: Draft | None,
    method: Method | None,
    measure_costs: MeasureCosts = _measure_costs_once,
    get_prediction: Callable[[RecordedCompletion], str | None] = lambda _: None,
    use_wall_time: bool = False,
) -> Iterator[Stats]:
    """Yield each completion's statistics, with times simulated from measured pass costs.

    With `use_wall_time`, only the target's forward passes are simulated. Everything else takes wall
    time, which is more accurate and less reproducible.
    """
    if recording.temperature and uses_ratio_test(method):
        raise InputError(
            "The ratio test changes a sampled text, so it cannot be replayed; record at "
            "temperature 0, or use bench."
        )
    clock = SimulatedClock(use_wall_time)
    capabilities = BackendCapabilities(
        "recorded", recording.vocab_size, recording.max_context, recording.max_children
    )
    target = RecordedBackend(capabilities)
    loop = DecodingLoop(MeteredBackend(target, recording.costs, clock), clock)
    if draft and not use_wall_time:
        draft = _MeteredDraft(draft, measure_costs, clock)
    pair = Pair(vocabulary, capabilities, draft, clock)
    options = Options(temperature=recording.temperature, end_token_ids=recording.end_token_ids)
    guesser = GuesserCache(pair).get_guesser(method, options) if method else None
    for completion in recording.answers:
        target.set_completion(completion)
        ids = list(completion.prompt_ids)
        options = replace(options, prediction=get_prediction(completion))
        views = PromptViews.from_prompt(pair, ids, completion.messages, options)
        stats, origin = Stats(len(ids)), PromptOrigin(vocabulary, len(ids))
        context = Context(ids, options, completion.seed, stats, completion.messages, views)
        request = Request(
            context,
            guesser,
            origin,
            len(completion.token_ids),
            clock,
            [target.force_recorded_token],
        )
        request.cache_entry = CacheEntry(target.create_cache(), origin)
        while not request.is_done:
            loop.run_step([request])
        if request.error:
            raise request.error
        yield stats
