"""Times forward passes, and simulates their cost on a clock without waiting."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tokentiming.arrays import Array
from tokentiming.runtime.backend import Backend, SequenceInput
from tokentiming.runtime.cache import Cache
from tokentiming.runtime.costs import CostFilter, Costs

_PASS_TOKEN_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)
_SWEEP_COUNT = 3
_MIN_CONTEXT = 96


class PassTimer:
    """Times real forward passes after a prefix of about `context_length` tokens."""

    def __init__(self, backend: Backend, context_length: int = 0) -> None:
        capabilities, max_context = backend.capabilities, backend.capabilities.max_context
        self._backend, self._cache = backend, backend.create_cache()
        self.max_token_count = min(_MIN_CONTEXT, max_context // 2)
        length = min(max(context_length, self.max_token_count), max_context - self.max_token_count)
        self._token_ids = [token % capabilities.vocab_size for token in range(length)]
        self._filter, self._prefill_s_per_token = CostFilter(capabilities.routing), 0.0
        while uncached_tokens := self._token_ids[len(self._cache) :][: capabilities.prefill_chunk]:
            self._prefill_s_per_token += (
                time_call(
                    backend.compute_logits,
                    [SequenceInput.from_chain(self._cache, uncached_tokens, 0)],
                )
                / length
            )

    def time_forward_pass(self, token_count: int) -> float:
        self._cache.rollback_to_prefix(self._token_ids, uncached_count=0)
        uncached_tokens = self._token_ids[len(self._cache) :] + self._token_ids[:token_count]
        return time_call(
            self._backend.compute_logits,
            [SequenceInput.from_chain(self._cache, uncached_tokens, token_count)],
        )

    def measure_costs(self) -> Costs:
        """Sweep the token counts again, and estimate the costs from all sweeps so far."""
        token_counts = [
            token_count for token_count in _PASS_TOKEN_COUNTS if token_count <= self.max_token_count
        ]
        for sweep in range(_SWEEP_COUNT):
            for token_count in token_counts[:: -1 if sweep % 2 else 1]:
                self._filter.record_timing(token_count, self.time_forward_pass(token_count))
        costs = self._filter.estimate_costs()
        assert costs
        return replace(costs, reading_s=self._prefill_s_per_token)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class SimulatedClock:
    """A simulated clock. With `use_wall_time`, wall time outside `charge_time` counts too."""

    def __init__(self, use_wall_time: bool = False) -> None:
        self.now = 0.0
        self._get_wall_time = time.perf_counter if use_wall_time else float

    def __call__(self) -> float:
        return self.now + self._get_wall_time()

    @contextmanager
    def charge_time(self, seconds: float) -> Iterator[None]:
        """Advance the clock by `seconds` for the `with` block, regardless of its wall time."""
        start = self._get_wall_time()
        yield
        self.now += seconds - (self._get_wall_time() - start)


class MeteredBackend:
    """A back end whose forward passes advance a simulated clock by their measured cost."""

    def __init__(self, backend: Backend, costs: Costs, clock: SimulatedClock) -> None:
        self.capabilities = backend.capabilities
        self._backend, self._costs, self._clock = backend, costs, clock

    def create_cache(self) -> Cache:
        return self._backend.create_cache()

    def compute_logits(self, sequences: Sequence[SequenceInput]) -> list[Array]:
        token_count = sum(len(sequence.tokens) for sequence in sequences)
        output_count = sum(sequence.output_count for sequence in sequences)
        seconds = max(
            float(self._costs.estimate_forward_seconds(output_count)),
            token_count * self._costs.reading_s,
        )
        with self._clock.charge_time(seconds):
            return self._backend.compute_logits(sequences)
