"""Dynamic Token Warping and probability transfer: steps 3 and 4 of the paper."""

import math
from collections.abc import Sequence
from typing import Protocol

from rapidfuzz.distance import Levenshtein

from tokentiming.errors import InputError

DEFAULT_BAND = 8

type Path = list[tuple[int, int]]  # (draft index, proxy index), nondecreasing in both
type Tokens = Sequence[bytes] | Sequence[str]


class Aligner(Protocol):
    """A replacement for `align`. The returned path must cover every proxy token."""

    def __call__(
        self, draft: Sequence[bytes], proxy: Sequence[bytes], band: int | None
    ) -> Path: ...


def compute_cost_matrix(
    draft: Tokens, proxy: Tokens, band: int | None = DEFAULT_BAND
) -> dict[tuple[int, int], float]:
    """Return the minimum path cost to each cell (i, j) in the Sakoe-Chiba band |i - j| <= band.

    A cell costs the Levenshtein distance of its two tokens. The band is widened to the difference
    in lengths, so that a path exists; None means no band.
    """
    if band is not None and band < 0:
        raise InputError(f"band is {band}; use 0 or more, or None for no band.")
    width = len(draft) + len(proxy) if band is None else max(band, abs(len(draft) - len(proxy)))
    costs: dict[tuple[int, int], float] = {(-1, -1): 0}
    get_cost, distance, inf = costs.get, Levenshtein.distance, math.inf
    for i, token in enumerate(draft):
        left_cost = inf
        for j in range(max(0, i - width), min(len(proxy), i + width + 1)):
            predecessor_cost = min(
                get_cost((i - 1, j - 1), inf), get_cost((i - 1, j), inf), left_cost
            )
            left_cost = costs[i, j] = predecessor_cost + distance(token, proxy[j])
    del costs[-1, -1]
    return costs


def align(draft: Tokens, proxy: Tokens, band: int | None = DEFAULT_BAND) -> Path:
    """Dynamic Token Warping: the minimum-cost many-to-many path between two token sequences.

    Ties prefer the diagonal.

    >>> align(["Scal", "ing", " Law"], ["Scaling", " Law"])
    [(0, 0), (1, 0), (2, 1)]
    """
    if draft == proxy and (band is None or band >= 0):
        return [(i, i) for i in range(len(draft))]
    costs = compute_cost_matrix(draft, proxy, band)
    path = [(len(draft) - 1, len(proxy) - 1)] if costs else []
    while path and path[-1] != (0, 0):
        i, j = path[-1]
        predecessors = (i - 1, j - 1), (i - 1, j), (i, j - 1)
        path.append(min((cell for cell in predecessors if cell in costs), key=costs.__getitem__))
    return path[::-1]


def transfer[Value](path: Path, draft_probs: Sequence[Value]) -> list[Value]:
    """Probability transfer: return one value of `draft_probs` for each proxy token.

    A proxy token aligned with several draft tokens takes the last one's value. A draft token
    aligned with several proxy tokens gives its value to each.
    """
    return list({proxy: draft_probs[draft] for draft, proxy in path}.values())
