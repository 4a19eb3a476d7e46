"""A forward pass's cost as a function of its row count, estimated from noisy timings."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokentiming.runtime.backend import ExpertRouting

type Seconds = NDArray[np.float64]


@dataclass(frozen=True)
class Costs:
    """A piecewise-linear function. Beyond the last point, time is proportional to the rows."""

    rows: list[int]
    seconds: list[float]  # of a forward pass with that row count
    reading_s: float  # prefill seconds per token; recordings store it under this name

    def estimate_forward_seconds(self, row_counts: ArrayLike) -> Seconds:
        interpolated: Seconds = np.interp(np.asarray(row_counts), self.rows, self.seconds)
        return interpolated * np.maximum(np.divide(row_counts, self.rows[-1]), 1)


_KNOTS = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 256]
_LOG_KNOTS = np.log(_KNOTS)
_LOG_MIDPOINTS = (_LOG_KNOTS[1:] + _LOG_KNOTS[:-1]) / 2

# The prior: small passes are memory-bound and large ones compute-bound, with equal times at 8 rows.
# Each slope has a standard deviation of 0.3, and adjacent slopes are correlated.
_ROOFLINE_RIDGE_ROWS = 8
_SLOPE_COVARIANCE = 0.3**2 * np.exp(-abs(_LOG_MIDPOINTS[:, None] - _LOG_MIDPOINTS))
_MAX_SLOPE = 2.0

_MEASUREMENT_STD = 0.06  # the standard deviation of one timing's logarithm
_LEVEL_DRIFT_STD = 0.03  # of the level's change between consecutive forward passes
_SLOPE_HORIZON = 1000  # forward passes, after which the slopes' covariance returns to the prior
_OUTLIER_THRESHOLD = 2.0  # standard deviations


@cache
def _compute_basis(row_count: int) -> NDArray[np.float64]:
    """Return the coefficients of the level and of each slope in log(seconds) at `row_count`."""
    return np.append(1.0, np.clip(math.log(row_count) - _LOG_KNOTS[:-1], 0, np.diff(_LOG_KNOTS)))


_KNOT_BASES = np.array([_compute_basis(row_count) for row_count in _KNOTS])


class CostFilter:
    """A Kalman filter over log(seconds) = level + a piecewise-linear function of log(row_count).

    The level tracks the machine's load and the context length within a few forward passes, while
    the slopes change slowly. So load scales the costs of all row counts by the same factor.
    """

    def __init__(self, routing: ExpertRouting | None = None) -> None:
        """With `routing`, the prior cost of a row includes loading the experts that it adds."""
        row_counts = np.array(_KNOTS, np.float64)
        prior_costs = np.hypot(
            (routing or ExpertRouting()).estimate_weight_traffic(row_counts),
            row_counts / _ROOFLINE_RIDGE_ROWS,
        )
        self._state = np.append(0.0, np.diff(np.log(prior_costs)) / np.diff(_LOG_KNOTS))
        self._covariance = np.pad(_SLOPE_COVARIANCE, (1, 0))
        self._covariance[0, 0] = 100.0**2
        self._last_basis: NDArray[np.float64] | None = None  # of the last forward pass
        self._pending_timings: deque[tuple[int, float]] = deque(maxlen=_SLOPE_HORIZON)

    def record_timing(self, row_count: int, seconds: float) -> None:
        """Queue the timing for `estimate_costs`: after a forward pass, CPU caches are cold."""
        self._pending_timings.append((row_count, seconds))

    def _update_state(self, row_count: int, seconds: float) -> None:
        covariance, basis = self._covariance, _compute_basis(min(row_count, _KNOTS[-1]))
        covariance *= 1 - 1 / _SLOPE_HORIZON
        covariance[1:, 1:] += _SLOPE_COVARIANCE / _SLOPE_HORIZON
        covariance[0, 0] += _LEVEL_DRIFT_STD**2
        log_seconds = math.log(max(seconds, 1e-9) * min(_KNOTS[-1] / row_count, 1))
        residual, cross_covariance = log_seconds - basis @ self._state, covariance @ basis
        variance = basis @ cross_covariance + _MEASUREMENT_STD**2
        # An outlier is a transient stall or a persistent change of load. It gets a low weight but
        # raises the level's variance, so that the next timing distinguishes the two.
        excess_variance = max((residual / _OUTLIER_THRESHOLD) ** 2 - variance, 0)
        self._state += cross_covariance * (residual / (variance + excess_variance))
        self._state[1:].clip(0, _MAX_SLOPE, out=self._state[1:])  # cost is monotonic
        covariance -= cross_covariance[:, None] * (cross_covariance / (variance + excess_variance))
        covariance[0, 0] += excess_variance
        self._last_basis = basis

    def estimate_costs(self, exploration_weight: float = 0) -> Costs | None:
        """Return the current estimate, or None before the first timing.

        `exploration_weight` lowers the cost of each row count above the last forward pass's by that
        many standard deviations of their ratio, so that a planner explores uncertain row counts.
        """
        while self._pending_timings:
            self._update_state(*self._pending_timings.popleft())
        if self._last_basis is None:
            return None
        log_costs = _KNOT_BASES @ self._state
        if exploration_weight:
            basis_increments = np.maximum(_KNOT_BASES - self._last_basis, 0)
            log_costs -= exploration_weight * np.sqrt(
                abs((basis_increments @ self._covariance * basis_increments).sum(1))
            )
        monotonic_costs = np.maximum.accumulate(np.exp(log_costs)).tolist()
        return Costs(_KNOTS, monotonic_costs, monotonic_costs[-1] / _KNOTS[-1])
