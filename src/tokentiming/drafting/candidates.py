"""The candidates for the token after one tree node, with the features that the ranker scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

MTP_PREFIX = "mtp: "
RECYCLING_ORDERS = (1, 2, 3)  # n-gram lengths
_MODEL_FEATURES = ("drafted", "draft log-probability", "draft probability")
FEATURES = (
    "any",
    "temperature",
    "noise",  # the Gumbel noise that the target will add to this token's logit
    "in the text",
    *_MODEL_FEATURES,
    "matched",
    "match log-length",
    "share of matches",
    "longest match",
    "matched in the output",
    "predicted",
    "predicted log-length",
    *(
        f"recycled {kind} after {order}"
        for order in RECYCLING_ORDERS
        for kind in ("at all", "root-probability")
    ),
    *(MTP_PREFIX + name for name in _MODEL_FEATURES),
)
# The column index of the first feature of each group.
NOISE, IN_TEXT, _DRAFT, MATCHED, PREDICTED, RECYCLED, _MTP = map(
    FEATURES.index,
    (
        *("noise", "in the text", "drafted", "matched", "predicted"),
        *("recycled at all after 1", MTP_PREFIX + "drafted"),
    ),
)
MODEL_COLUMNS = {"draft": slice(_DRAFT, MATCHED), "mtp": slice(_MTP, None)}


@dataclass(frozen=True)
class Candidates:
    tokens: list[int]
    features: NDArray[np.float64]  # [token, feature]
    models: tuple[str, ...]  # keys of MODEL_COLUMNS: the models that expanded this node

    @property
    def is_drafted(self) -> bool:
        return bool(self.models)

    def remove_model(self, model: str) -> "Candidates":
        """Return the candidates that the other sources would have given without `model`."""
        if model not in self.models:
            return self
        features = self.features.copy()
        other_models = tuple(other for other in self.models if other != model)
        features[:, MODEL_COLUMNS[model]] = 0
        for other in other_models:
            features[:, MODEL_COLUMNS[other]] *= len(self.models) / len(other_models)
        has_source = features[:, _DRAFT:].any(1)
        return Candidates(
            list(compress(self.tokens, has_source)), features[has_source], other_models
        )

    def get_source_name(self, index: int) -> str:
        """Return `Chunk.source`. The token of the longest match is attributed to lookup."""
        row = self.features[index]
        if (row[_DRAFT] or row[_MTP]) and not row[MATCHED + 3]:
            return "mtp" if row[_MTP + 2] > row[_DRAFT + 2] else "draft"
        return "prediction" if row[PREDICTED] else "lookup" if row[MATCHED] else "recycled"


class FeatureTable:
    """Collects one node's features. Accessing `rows[token]` makes `token` a candidate."""

    def __init__(self, temperature: float) -> None:
        default_row = [1.0, min(temperature, 2.0)] + [0.0] * (len(FEATURES) - 2)
        self.rows = defaultdict[int, list[float]](default_row.copy)
        self.models: list[str] = []

    def to_candidates(self) -> Candidates:
        """The features of several models are averaged, so the same weights suit any number."""
        features = np.array(list(self.rows.values())).reshape(-1, len(FEATURES))
        for model in self.models if len(self.models) > 1 else ():
            features[:, MODEL_COLUMNS[model]] /= len(self.models)
        return Candidates(list(self.rows), features, tuple(self.models))


class CandidateSource(Protocol):
    """One proposer's candidates for one request, in one decoding step."""

    def write_features(self, table: FeatureTable, path: Sequence[int], suffix: list[int]) -> None:
        """Write the features of the candidates that follow the text and `path`.

        `suffix` is the last tokens of the text, followed by `path`.
        """
