"""Samples each token from the target's logits."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tokentiming.arrays import Array, Floats, to_host
from tokentiming.drafting.guesser import Context
from tokentiming.drafting.guesses import Proposal
from tokentiming.errors import InputError
from tokentiming.results import Logprobs
from tokentiming.sampling import (
    NoiseStream,
    apply_sampling_options,
    generate_uniform_noise,
    sample_from_logits,
    sample_from_scores,
    softmax,
)


class LogitsProcessor(Protocol):
    """Transforms logits, possibly in place. It is called once for each token, in order."""

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats: ...


class Sampler:
    def __init__(self, context: Context, processors: Sequence[LogitsProcessor]) -> None:
        self._context, self.processors = context, list(processors)

    def sample_token(self, logits: Array) -> int:
        """The result depends only on `logits`, the options and the seed, never on draft tokens."""
        logits, top_token = self._process_logits(logits)
        if (context := self._context).options.temperature == 0:
            return top_token
        return sample_from_logits(logits, context.options, context.seed, context.position)

    def run_ratio_test(self, logits: Array, token: int, proposal: Proposal) -> tuple[int, bool]:
        """Accept `token` with probability min(1, target_prob / draft_prob), or else resample.

        Returns the token to emit, and whether `token` was accepted.
        """
        context = self._context
        scores = apply_sampling_options(self._process_logits(to_host(logits))[0], context.options)
        target_probs = softmax(scores)
        (threshold,) = generate_uniform_noise(
            context.seed, NoiseStream.RATIO_TEST, context.position, token_ids=0
        )
        if threshold * proposal.draft_prob < target_probs[token]:
            return token, True
        if proposal.draft_probs is not None:
            residual = np.maximum(target_probs - proposal.draft_probs, 0)
            if residual.any():
                scores = np.log(residual, out=np.full_like(residual, -np.inf), where=residual > 0)
        return sample_from_scores(scores, context.seed, NoiseStream.TARGET, context.position), False

    def _process_logits(self, logits: Array) -> tuple[Array, int]:
        """Return the processed logits and their argmax."""
        if self.processors:  # without processors, the logits stay on the GPU
            logits = to_host(logits).copy()
        for processor in self.processors:
            logits = processor(self._context.token_ids, logits)
        token = int(logits.argmax())  # argmax treats NaN as the maximum
        max_logit = float(logits[token])
        if not math.isfinite(max_logit):
            if max_logit == -np.inf:
                raise InputError("The options rule out every token; loosen the bias or constraint.")
            raise InputError(
                f"The logits hold {max_logit}; try dtype float32, or check your processors."
            )
        return logits, token


def compute_logprobs(logits: Floats, token: int, top_count: int) -> Logprobs:
    log_normalizer = float(
        logits.max() + np.log(np.exp(logits - logits.max()).sum(dtype=np.float64))
    )
    count = min(top_count, len(logits))
    top_ids = np.argpartition(logits, -count)[-count:].tolist() if count else []
    top_ids.sort(key=lambda token_id: (-logits[token_id], token_id))
    return Logprobs(
        float(logits[token]) - log_normalizer,
        {i: float(logits[i]) - log_normalizer for i in top_ids},
    )
