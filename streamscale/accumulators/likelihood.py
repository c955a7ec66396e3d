"""The maximum-likelihood Yeo-Johnson exponent, from one pass.

The pass assigns values to narrow buckets. Two weighted points reproduce each bucket's first four
power sums, so a few thousand points represent any number of rows during the search for λ.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from streamscale.accumulators.requests import (
    RequestGenerator,
    StatisticsRequest,
    request_in_batches,
)
from streamscale.kernels import steps as step_kernels
from streamscale.kernels.bins import BUCKET_COUNT, BUCKET_ORIGIN, BUCKET_SHIFT, update_power_sums
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Floats
from streamscale.tuning import get_tuning

_SUMS_SHAPE = (2, 2, BUCKET_COUNT, 4)  # segment, nearer end of the segment, bucket, power
_SUMS_BYTES = math.prod(_SUMS_SHAPE) * 8
_ORIGIN_BITS = np.float64(BUCKET_ORIGIN).view(np.int64)
_BUCKET_EDGES = (_ORIGIN_BITS + (np.arange(BUCKET_COUNT + 1) << BUCKET_SHIFT)).view(np.float64)
_FLOAT_INFO = np.finfo(np.float64)
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def request_power_parameters(low: Floats, high: Floats) -> RequestGenerator[Floats]:
    """Return a row with the exponent and the anchor of a `Power` step for each statistic.

    `low` and `high` hold each statistic's minimum and maximum. Where they are equal, the result
    is the identity.
    """
    return request_in_batches(
        len(low),
        max(get_tuning().accumulator_budget_bytes // _SUMS_BYTES, 1),
        lambda batch: _fit_batch_parameters(low[batch], high[batch]),
    )


def _fit_batch_parameters(low: Floats, high: Floats) -> RequestGenerator[Floats]:
    breakpoints = np.column_stack([low, np.clip(0.0, low, high), high])
    log_breakpoints = np.sign(breakpoints) * np.log1p(np.abs(breakpoints))
    request = StatisticsRequest(partial(PowerSums, log_breakpoints), len(low) * _SUMS_BYTES)
    power_sums: PowerSums = yield request

    parameters = np.tile([1.0, 0.0], (len(low), 1))
    for stat_index in np.flatnonzero(low < high).tolist():
        logs, weights = power_sums.compute_quadrature(stat_index)
        parameters[stat_index] = _maximize_likelihood(
            logs, weights, low[stat_index], high[stat_index]
        )
    return parameters


class PowerSums:
    """Accumulates the power sums of each bucket. `update_power_sums` describes `breakpoints`."""

    def __init__(self, breakpoints: Floats) -> None:
        self._breakpoints = breakpoints
        self.sums = np.zeros((len(breakpoints), *_SUMS_SHAPE))

    def update(self, blocks: Blocks) -> None:
        update_power_sums(blocks.values, blocks.weights, blocks.runs, self._breakpoints, self.sums)

    def merge(self, other: PowerSums) -> None:
        self.sums += other.sums

    def compute_quadrature(self, stat_index: int) -> tuple[Floats, Floats]:
        """Return the nodes and weights of a two-point Gaussian quadrature of each nonempty bucket.

        The nodes are signed logarithms, and the weights sum to 1.
        """
        segment, end, bucket = np.nonzero(self.sums[stat_index, ..., 0])
        sums = self.sums[stat_index, segment, end, bucket].T
        count = sums[0]
        mean, second_moment, third_moment = sums[1:] / count
        # The variance of equal values is only rounding error.
        variance = np.maximum(second_moment - mean**2, 1e-10)
        center_shift = (third_moment - 3 * mean * second_moment + 2 * mean**3) / variance / 2
        radius = np.sqrt(center_shift**2 + variance)
        signs = np.array([[-1], [1]])
        positions = np.clip(mean + center_shift + signs * radius, 0, 1)
        weights = count * (1 + -signs * center_shift / radius) / (2 * count.sum())

        # Convert positions in a bucket to fractions of the segment, and those to logarithms.
        bucket_width = _BUCKET_EDGES[bucket + 1] - _BUCKET_EDGES[bucket]
        fractions = _BUCKET_EDGES[bucket] + positions * bucket_width - BUCKET_ORIGIN
        near_end = self._breakpoints[stat_index, segment + end]
        far_end = self._breakpoints[stat_index, segment + 1 - end]
        nodes = near_end + fractions * (far_end - near_end)
        return nodes.ravel(), weights.ravel()


def _maximize_likelihood(
    logs: Floats, weights: Floats, low: float, high: float
) -> tuple[float, float]:
    """Return the exponent and the anchor for weighted signed `logs` of values in [low, high]."""
    mean_log = float((logs * weights).sum())
    anchor_log = 0.0 if low < 0 < high else mean_log
    anchor = math.copysign(math.expm1(abs(anchor_log)), anchor_log)
    points = np.sign(logs) * np.expm1(np.abs(logs))
    blocks = Blocks.from_matrix(np.empty((1, len(points))))
    transformed = blocks.values
    parameter_offsets = np.arange(2)

    def compute_cost(exponent: float) -> float:
        """Return the negative log-likelihood per row, up to a constant."""
        transformed[:] = points
        parameters = np.array([[exponent, anchor]])
        step_kernels.apply_power(transformed, blocks.runs, parameter_offsets, parameters)
        with np.errstate(all="ignore"):
            mean = (transformed * weights).sum()
            variance = ((transformed - mean) ** 2 * weights).sum()
        if not 0 < variance < np.inf:
            return math.inf
        return math.log(variance) / 2 - exponent * (mean_log - anchor_log)

    min_exponent, max_exponent = _compute_exponent_bounds(low, high)
    step = 0.02 / max(float(np.ptp(logs)), 1e-300)
    return _minimize_scalar(compute_cost, min_exponent, max_exponent, step), anchor


def _compute_exponent_bounds(low: float, high: float) -> tuple[float, float]:
    """Return SciPy's bounds on the exponent for values from `low` to `high`.

    Within them, 20 times the largest magnitude maps into half of float64's exponent range.
    """
    max_magnitude = float(max(-low, high, 1e-100))
    max_log = math.log1p(min(20 * max_magnitude, float(_FLOAT_INFO.max)))
    lower = math.log(_FLOAT_INFO.tiny / _FLOAT_INFO.eps) / 2 / max_log
    upper = math.log(_FLOAT_INFO.max * _FLOAT_INFO.eps) / 2 / max_log
    # Negative values are raised to the power 2 − λ.
    if high < 0:
        return 2 - upper, 2 - lower
    if low < 0:
        return min(max(2 - upper, lower), 1.0), max(min(2 - lower, upper), 1.0)
    return lower, upper


def _minimize_scalar(
    compute_cost: Callable[[float], float], lower_bound: float, upper_bound: float, step: float
) -> float:
    """Return the argument that minimizes `compute_cost` within the bounds, by golden section.

    `step` is the spacing of the finite differences that refine the result. NumPy has no such
    search, and importing SciPy takes longer than this function does.
    """
    low = lower_bound
    high = upper_bound
    left = high - _INVERSE_GOLDEN_RATIO * (high - low)
    right = low + _INVERSE_GOLDEN_RATIO * (high - low)
    left_cost = compute_cost(left)
    right_cost = compute_cost(right)
    while high - low > max(1e-6, abs(low) * 1e-12):
        if left_cost < right_cost:
            high = right
            right = left
            right_cost = left_cost
            left = high - _INVERSE_GOLDEN_RATIO * (high - low)
            left_cost = compute_cost(left)
        else:
            low = left
            left = right
            left_cost = right_cost
            right = low + _INVERSE_GOLDEN_RATIO * (high - low)
            right_cost = compute_cost(right)
    if low == lower_bound:
        return lower_bound
    if high == upper_bound:
        return upper_bound
    return _apply_newton_steps(compute_cost, (low + high) / 2, step)


def _apply_newton_steps(
    compute_cost: Callable[[float], float], estimate: float, step: float
) -> float:
    """Apply Newton's method to the slope, since rounding hides half the digits of a minimum."""
    for _ in range(2):
        costs = [compute_cost(estimate + index * step) for index in range(-2, 3)]
        far_left, left, middle, right, far_right = costs
        slope = (8 * (right - left) - (far_right - far_left)) / 12
        curvature = left + right - 2 * middle
        if abs(slope) < 1e-3 * curvature < math.inf:
            estimate -= step * slope / curvature
    return estimate
