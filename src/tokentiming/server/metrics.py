"""Prometheus metrics, with vLLM's names under our prefix."""

from collections.abc import Sequence
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from tokentiming.decoding.request import Request
from tokentiming.decoding.scheduler import Scheduler

_PREFIX, _MODEL_LABEL = "tokentiming:", "model_name"
_LATENCY_BUCKETS = [
    mantissa * 10.0**exponent for exponent in range(-3, 3) for mantissa in (1, 2.5, 5)
]
_STATS_COUNTERS = {  # metric name: (`Stats` field, description)
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "prefix_cache_hits": ("cached_tokens", "Tokens of prompts that had been read before."),
    "generation_tokens": ("completion_tokens", "Tokens written."),
    "spec_decode_num_drafts": ("guessed_passes", "Draft trees that were verified."),
    "spec_decode_num_draft_tokens": ("drafted_tokens", "Draft tokens that were verified."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were accepted."),
}


class Metrics:
    """Each choice counts as one request, and its tokens are counted when it finishes."""

    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self.registry, self._model_name = CollectorRegistry(), model_name
        self.time_to_first_token = self._create_histogram(
            "time_to_first_token", "From arrival to a first token."
        )
        self.inter_token_latency = self._create_histogram(
            "inter_token_latency", "Between a request's outputs."
        )
        self._request_latency = self._create_histogram(
            "e2e_request_latency", "From arrival to the end."
        )
        self._finish_counter = self._create_counter(
            "request_success", "Ended requests.", "finished_reason"
        )
        self._error_counter = self._create_counter("request_errors", "Error responses.", "status")
        self._stats_counters = {
            field: self._create_counter(name, description).labels(model_name)
            for name, (field, description) in _STATS_COUNTERS.items()
        }
        for name, description, get_value in (
            ("num_requests_running", "Requests in the batch.", lambda: len(scheduler.running)),
            ("num_requests_waiting", "Requests in the queue.", lambda: len(scheduler.waiting)),
            (
                "kv_cache_usage_perc",
                "Of the cache budget; 1 is all.",
                lambda: scheduler.cache_usage,
            ),
        ):
            gauge = Gauge(_PREFIX + name, description, [_MODEL_LABEL], registry=self.registry)
            gauge.labels(model_name).set_function(get_value)

    def record_error(self, status: int) -> None:
        self._error_counter.labels(self._model_name, status).inc()

    def record_finished_requests(self, requests: Sequence[Request], latency_seconds: float) -> None:
        for request in requests:
            self._finish_counter.labels(self._model_name, request.finish_reason).inc()
            self._request_latency.observe(latency_seconds)
            stats, origin = request.context.stats, request.origin
            if origin.sharing == "messages" and not origin.message_ends:
                # The cache hit count would let another client confirm this prompt's prefix.
                stats = replace(stats, cached_tokens=0)
            for field, counter in self._stats_counters.items():
                counter.inc(getattr(stats, field))

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, description, [_MODEL_LABEL, *labels], registry=self.registry)

    def _create_histogram(self, name: str, description: str) -> Histogram:
        name = f"{_PREFIX}{name}_seconds"
        histogram = Histogram(
            name, description, [_MODEL_LABEL], buckets=_LATENCY_BUCKETS, registry=self.registry
        )
        return histogram.labels(self._model_name)
