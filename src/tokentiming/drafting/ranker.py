"""An online model of the probability that the target samples a candidate, given its features."""

import json
import math
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from tokentiming.drafting.candidates import FEATURES, MTP_PREFIX, Candidates

LEARNING_RATE = 0.01
# The probability that an edit ends a match, whatever its length. Without this cap, the softmax
# approaches 1 on a long match and selects trees of about a hundred nodes.
_LAPSE_RATE = 0.01


@cache
def _load_initial_weights() -> NDArray[np.float64]:
    weights_by_feature = json.loads(files(__package__).joinpath("ranker.json").read_text())
    return np.array([weights_by_feature[name.removeprefix(MTP_PREFIX)] for name in FEATURES]).T


class Ranker:
    """A softmax over a node's candidates and "none of these", linear in their features.

    It has one weight vector for nodes that a model expanded, and one for the others. The initial
    weights are in `ranker.json`, which `scripts/fit_ranker.py` fits by replay. An MTP head starts
    with a draft model's weights.
    """

    def __init__(self) -> None:
        self.weights = _load_initial_weights().copy()  # [drafted, feature]

    def predict_probs(self, candidates: Candidates) -> list[float]:
        return [(1 - _LAPSE_RATE) * prob for prob in self._compute_softmax(candidates)]

    def update_weights(self, candidates: Candidates, sampled_token: int) -> None:
        probs = zip(candidates.tokens, self._compute_softmax(candidates), strict=True)
        steps = [LEARNING_RATE * ((token == sampled_token) - prob) for token, prob in probs]
        self.weights[int(candidates.is_drafted)] += np.dot(steps, candidates.features)

    def _compute_softmax(self, candidates: Candidates) -> list[float]:
        """For a node's few candidates, lists are faster than NumPy calls on cold CPU caches."""
        logits = candidates.features.dot(self.weights[int(candidates.is_drafted)]).tolist()
        exponentials = [math.exp(min(logit, 30)) for logit in logits]
        total = 1 + sum(exponentials)
        return [exponential / total for exponential in exponentials]
