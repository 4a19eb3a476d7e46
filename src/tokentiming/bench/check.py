"""Checks, on the user's models and machine, that speculation does not change the output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.stats import chisquare

from tokentiming.bench.transformers_runner import generate_with_transformers
from tokentiming.drafting.methods import parse_method, uses_ratio_test
from tokentiming.drafting.tree import Tree
from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import Prompt
from tokentiming.results import Result
from tokentiming.sampling import NoiseStream, generate_gumbel_noise, get_noise_increment

# Prefixes with a high-entropy next token. After the first, one tokenizer may emit single digits
# where another emits a whole year, which exposes inexact methods.
_PREFIXES = ("The war ended in", "My favourite animal is the", "She opened the door and")
_SIGNIFICANCE_LEVEL = 1e-4  # per prefix
_UNFILTERED_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class CheckResult:
    test_name: str
    status: Literal["ok", "near-tie", "FAULT"]
    detail: str


@dataclass(frozen=True)
class Checker:
    engine: Engine
    reference: Any  # the target model, loaded by transformers
    method: str
    max_tokens: int | None
    sample_count: int

    def run_checks(self, prompts: Sequence[Prompt]) -> Iterator[CheckResult]:
        for number, prompt in enumerate(prompts, 1):
            yield self.check_greedy(f"greedy against transformers, prompt {number}", prompt)
        if not uses_ratio_test(parse_method(self.method)):
            for number, prompt in enumerate(prompts, 1):
                yield self.check_seeded(
                    f"seeded against none, prompt {number}", prompt, seed=number
                )
        for number, prefix in enumerate(_PREFIXES):
            yield self.check_frequencies(
                f"frequencies after {prefix!r}", prefix, number * self.sample_count
            )

    def check_greedy(self, test_name: str, prompt: Prompt) -> CheckResult:
        """Teacher-force transformers with our tokens, so each is checked even after a near-tie."""
        options = {"temperature": 0, "max_tokens": self.max_tokens, "method": self.method}
        request = self.engine.prepare_request(prompt, options)
        ids = list(request.context.token_ids)
        (result,), gaps = self.engine.run_requests([request]), []

        def force_engine_token(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            token = result.token_ids[input_ids.shape[1] - len(ids)]
            gaps.append(
                (float(scores.max() - scores[0, token]), self._compute_tolerance(scores.max()))
            )
            return _force_token(token, scores)

        generate_with_transformers(
            self.reference,
            ids,
            request.context.options,
            max_new_tokens=len(result.token_ids),
            logits_processor=[force_engine_token],
        )
        if len(gaps) < len(result.token_ids):
            return CheckResult(
                test_name, "FAULT", f"transformers ends the text after {len(gaps)} tokens"
            )
        index = max(range(len(gaps)), key=lambda i: gaps[i][0] / gaps[i][1])
        return _classify_gap(test_name, result, index, *gaps[index])

    def check_seeded(self, test_name: str, prompt: Prompt, seed: int) -> CheckResult:
        options = _UNFILTERED_SAMPLING | {"max_tokens": self.max_tokens, "seed": seed}
        recorded_logits = _LogitsRecorder()
        result = self.engine.generate(prompt, method=self.method, **options)
        baseline = self.engine.generate(
            prompt, method="none", logits_processors=[recorded_logits], **options
        )
        position = 0
        for index, pair in enumerate(zip(baseline.token_ids, result.token_ids, strict=False)):
            if pair[0] != pair[1]:
                pair_logits = recorded_logits[index][list(pair)].numpy()
                noise = generate_gumbel_noise(seed, NoiseStream.TARGET, position, pair)
                perturbed_logits = pair_logits + noise
                gap = float(perturbed_logits[0] - perturbed_logits[1])
                return _classify_gap(
                    test_name,
                    result,
                    index,
                    gap,
                    self._compute_tolerance(recorded_logits[index].max()),
                )
            position += get_noise_increment(self.engine.target.vocabulary.get_token_bytes(pair[0]))
        return _classify_gap(test_name, result, 0, 0, 0)

    def check_frequencies(self, test_name: str, prefix: str, first_seed: int) -> CheckResult:
        """Sample one token repeatedly, and compare the counts with the target's probabilities.

        The first generated token is never drafted, so the last token of `prefix` is forced as the
        first generated token.
        """
        *ids, last_token = self.engine.target.tokenizer.encode(prefix)
        recorded_logits = _LogitsRecorder()

        def force_last_token(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores if input_ids.shape[1] > len(ids) else _force_token(last_token, scores)

        options = _UNFILTERED_SAMPLING | {
            "max_tokens": 3,  # the minimum at which the second token is drafted
            "logits_processors": [force_last_token],
            "stopping_criteria": [lambda input_ids, _: input_ids.shape[1] == len(ids) + 2],
        }
        self.engine.generate(
            ids,
            **options
            | {"method": "none", "logits_processors": [force_last_token, recorded_logits]},
        )
        seeds = range(first_seed, first_seed + self.sample_count)
        options["method"] = method = parse_method(self.method) or "none"
        # Fix the tree size: the cost model would draft almost nothing in so large a batch.
        if isinstance(method, Tree):
            options["method"] = replace(method, nodes=method.nodes or 4, depth=method.depth or 2)
        results = self.engine.run_requests(
            [self.engine.prepare_request(ids, options | {"seed": s}) for s in seeds]
        )
        expected = recorded_logits[1].double().softmax(0).numpy() * self.sample_count
        counts = np.bincount([result.token_ids[1] for result in results], minlength=len(expected))
        p_value = _compute_p_value(counts, expected)
        accepted_count = sum(result.stats.accepted_tokens for result in results)
        detail = (
            f"p = {p_value:.2g} over {self.sample_count} draws, {accepted_count} of them drafted"
        )
        return CheckResult(test_name, "FAULT" if p_value < _SIGNIFICANCE_LEVEL else "ok", detail)

    def _compute_tolerance(self, logit: torch.Tensor) -> float:
        """Return the gap that rounding error can explain: a few ULPs at the size of `logit`."""
        # Quantized activations have 8 significant bits, as bfloat16 does.
        has_8_bit_precision = self.engine.target.backend.capabilities.quantizes_activations
        epsilon = torch.finfo(torch.bfloat16 if has_8_bit_precision else self.reference.dtype).eps
        return max(4 * epsilon * abs(float(logit)), 2e-3)


class _LogitsRecorder(list[torch.Tensor]):
    """A logits processor that stores a copy of each step's logits."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.append(scores[0].clone())
        return scores


def _force_token(token: int, scores: torch.Tensor) -> torch.Tensor:
    forced = torch.full_like(scores, -torch.inf)
    forced[:, token] = 0
    return forced


def _classify_gap(
    test_name: str, result: Result, index: int, gap: float, tolerance: float
) -> CheckResult:
    if result.stats.guesser_failed:
        return CheckResult(test_name, "FAULT", str(result.stats.note))
    if gap == 0:
        return CheckResult(
            test_name,
            "ok",
            f"{len(result.token_ids)} equal tokens, {result.stats.accepted_tokens} of them drafted",
        )
    detail = f"token {index + 1} has a logit gap of {gap:.3g}; rounding explains {tolerance:.3g}"
    return CheckResult(test_name, "near-tie" if abs(gap) <= tolerance else "FAULT", detail)


def _compute_p_value(counts: Any, expected: Any) -> float:
    """Pearson's chi-squared test. Tokens are binned, likeliest first, to expected counts >= 10."""
    bins = [np.zeros(2)]
    for token in np.argsort(-expected):
        if bins[-1][1] >= 10:
            bins.append(np.zeros(2))
        bins[-1] += counts[token], expected[token]
    if len(bins) > 1 and bins[-1][1] < 10:
        bins[-2:] = [bins[-2] + bins[-1]]
    return float(chisquare(*np.transpose(bins)).pvalue) if len(bins) > 1 else 1.0
