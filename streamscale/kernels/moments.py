"""Kernels that compute counts, extremes, mean and variance in one pass.

`table` and `moments` are an array and a record of `accumulators.moments.MOMENTS`.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED, SINGLE
from streamscale.kernels.floats import find_extremes, sum_pairwise
from streamscale.kernels.lanes import (
    LANE_COUNT,
    Lanes,
    add_lanes,
    broadcast_to_lanes,
    get_lane,
    load_lanes,
    max_lanes,
    min_lanes,
    multiply_lanes,
    subtract_lanes,
)
from streamscale.model.array_types import Floats, Ints, Records

_MAX_BATCH_VALUES = 2048  # a batch and its terms stay in the L1 cache
_VALUES_PER_PARTIAL_SUM = 8  # summed in a register before the result is stored
_MAX_PARTIAL_SUM_COUNT = _MAX_BATCH_VALUES // _VALUES_PER_PARTIAL_SUM
_MAX_VALUES_PER_LANE = _MAX_BATCH_VALUES // LANE_COUNT  # these are summed sequentially


@kernel
def update_moments(
    values: Floats, weights: Floats, runs: Records, column_offsets: Ints, table: Records
) -> None:
    """Add each run to `table[column_offsets[run.column] + run.slot]`.

    A column whose offset is negative is skipped.
    """
    for run in runs:
        if column_offsets[run.column] < 0:
            continue
        moments = table[column_offsets[run.column] + run.slot]
        moments.missing += run.nulls
        for start in range(run.start, run.stop, _MAX_BATCH_VALUES):
            stop = min(start + _MAX_BATCH_VALUES, run.stop)
            if run.kind == SINGLE:
                _add_single_values(moments, values[start:stop])
            else:
                _add_any_values(
                    moments, values[start:stop], weights[start:stop], run.kind == REPEATED
                )


@kernel
def update_interleaved_moments(
    values: Floats, runs: Records, column_offsets: Ints, table: Records
) -> None:
    """Do the same as `update_moments` for `InterleavedBlocks`, with a lane for each run."""
    width = len(runs)
    row_count = len(values) // width
    # The lanes of the last band extend into the next rows, which must exist.
    overhang = -width % LANE_COUNT
    lane_row_count = max((len(values) - overhang) // width, 0)
    indices = allocate_on_stack(LANE_COUNT, np.int64)
    for run in runs:
        if column_offsets[run.column] >= 0:
            moments = table[column_offsets[run.column] + run.slot]
            moments.missing += run.nulls
            tail = values[lane_row_count * width + run.start :]
            _add_strided_values(moments, tail, width, row_count - lane_row_count)

    for first_row in range(0, lane_row_count, _MAX_VALUES_PER_LANE):
        tile_row_count = min(_MAX_VALUES_PER_LANE, lane_row_count - first_row)
        for first_run in range(0, width, LANE_COUNT):
            indices[:] = -1
            for lane, run in enumerate(runs[first_run : first_run + LANE_COUNT]):
                if column_offsets[run.column] >= 0:
                    indices[lane] = column_offsets[run.column] + run.slot
            band = values[first_row * width + first_run :]
            _add_band(table, indices, band, width, tile_row_count)


@kernel
def merge_moments(table: Records, indices: Ints, other_table: Records) -> None:
    """Merge `other_table[i]` into `table[indices[i]]`."""
    for i in range(len(other_table)):
        moments = table[indices[i]]
        other = other_table[i]
        moments.count += other.count
        moments.missing += other.missing
        moments.infinite += other.infinite
        moments.min = min(moments.min, other.min)
        moments.max = max(moments.max, other.max)
        if other.weight > 0:
            _merge_mean_and_squares(
                moments, other.weight, other.mean, other.residual, other.squares
            )


@subroutine
def _add_band(table: Records, indices: Ints, values: Floats, width: int, row_count: int) -> None:
    """Add `row_count` of `values[lane::width]` to `table[indices[lane]]`, unless that is −1."""
    pivots = allocate_on_stack(LANE_COUNT, np.float64)
    for lane in range(LANE_COUNT):
        pivots[lane] = table[indices[lane]].mean if indices[lane] >= 0 else 0.0
    lows, highs, deviations, squares = _sum_lanes(values, width, row_count, load_lanes(pivots, 0))
    for lane in range(LANE_COUNT):
        if indices[lane] < 0:
            continue
        moments = table[indices[lane]]
        sums = (get_lane(deviations, lane), get_lane(squares, lane))
        extremes = (get_lane(lows, lane), get_lane(highs, lane))
        if not _merge_accurate_sums(moments, row_count, pivots[lane], sums, extremes):
            _add_strided_values(moments, values[lane:], width, row_count)


@subroutine
def _add_strided_values(moments: Any, values: Floats, step: int, count: int) -> None:
    """Add the first `count` of `values[::step]` to `moments`."""
    batch = allocate_on_stack(_MAX_VALUES_PER_LANE, np.float64)[:count]
    for i in range(count):
        batch[i] = values[uint64(i * step)]
    if count:
        _add_single_values(moments, batch)


@subroutine
def _add_single_values(moments: Any, values: Floats) -> None:
    """Add a batch of unweighted `values` to `moments`, in one pass if they are all finite.

    Welford's update divides once per value. Summing a batch and then merging it vectorizes.
    """
    vector_count = len(values) // LANE_COUNT
    pivot = moments.mean
    for _ in range(2):
        lows, highs, lane_deviations, lane_squares = _sum_lanes(
            values, int64(LANE_COUNT), vector_count, broadcast_to_lanes(pivot)
        )
        low = np.inf
        high = -np.inf
        deviations = 0.0
        squares = 0.0
        for lane in range(LANE_COUNT):
            low = min(low, get_lane(lows, lane))
            high = max(high, get_lane(highs, lane))
            deviations += get_lane(lane_deviations, lane)
            squares += get_lane(lane_squares, lane)
        for value in values[vector_count * LANE_COUNT :]:
            low = min(low, value)
            high = max(high, value)
            deviations += value - pivot
            squares += (value - pivot) * (value - pivot)
        if _merge_accurate_sums(moments, len(values), pivot, (deviations, squares), (low, high)):
            return
        if not squares < np.inf:
            break
        pivot = min(max(pivot + deviations / len(values), low), high)
    no_weights = allocate_on_stack(1, np.float64)[:0]
    _add_any_values(moments, values, no_weights, np.bool_(False))


@subroutine
def _sum_lanes(
    values: Floats, step: int, count: int, pivots: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the extremes of `count` vectors that are `step` apart, and two sums over them.

    Those are of the deviations from `pivots`, and of their squares.
    """
    lows = broadcast_to_lanes(np.inf)
    highs = broadcast_to_lanes(-np.inf)
    deviations = broadcast_to_lanes(0.0)
    squares = broadcast_to_lanes(0.0)
    for i in range(count):
        x = load_lanes(values, i * step)
        lows = min_lanes(lows, x)
        highs = max_lanes(highs, x)
        deviation = subtract_lanes(x, pivots)
        deviations = add_lanes(deviations, deviation)
        squares = add_lanes(squares, multiply_lanes(deviation, deviation))
    return lows, highs, deviations, squares


@subroutine
def _merge_accurate_sums(
    moments: Any, count: int, pivot: float, sums: tuple[float, float], extremes: tuple[float, float]
) -> bool:
    """Merge in `count` values, given the two sums of `_sum_lanes`, and return True.

    Return False instead if a value is not finite, or if `pivot` is outside the values or so far
    from their mean that the variance would lose a bit.
    """
    deviations, squares = sums
    low, high = extremes
    shift = deviations / count
    if not (deviations * shift <= squares / 2 < np.inf and low <= pivot <= high):
        return False
    moments.count += count
    moments.min = min(moments.min, low + 0.0)  # adding 0 turns −0 into 0
    moments.max = max(moments.max, high + 0.0)
    _merge_mean_and_squares(moments, float(count), pivot, shift, squares - deviations * shift)
    return True


@subroutine
def _add_any_values(moments: Any, values: Floats, weights: Floats, is_repeated: Any) -> None:
    """Add a batch of `values`, which need not be finite, to `moments`.

    `weights` are repeat counts if `is_repeated`, and may be empty.
    """
    low, high, finite_count, nan_count = find_extremes(values, weights)
    if not is_repeated:
        moments.missing += nan_count
        moments.infinite += len(values) - finite_count - nan_count
    elif finite_count < len(values):
        for i in range(len(values)):
            moments.missing += weights[i] if np.isnan(values[i]) else 0.0
            moments.infinite += weights[i] if np.isinf(values[i]) else 0.0
    if finite_count == 0:
        return
    moments.min = min(moments.min, low)
    moments.max = max(moments.max, high)

    total_weight = float(finite_count)
    if len(weights):
        finite_weights = allocate_on_stack(_MAX_BATCH_VALUES, np.float64)
        for i in range(len(values)):
            finite_weights[i] = weights[i] if abs(values[i]) < np.inf else 0.0
        total_weight = sum_pairwise(finite_weights[: len(values)])
    moments.count += total_weight if is_repeated else finite_count

    # Deviations are from a pivot near the mean, so that 1e9 + noise keeps its noise. The running
    # mean usually suffices. If it would cost the variance one bit, the batch's mean replaces it.
    pivot = min(max(moments.mean, low), high)
    for is_retry in (False, True):
        deviations, squares = _sum_deviations(values, weights, low, high, pivot)
        shift = deviations / total_weight
        if is_retry or not deviations * shift > squares / 2:
            break
        pivot += shift
    if squares < np.inf:
        squares = max(squares - deviations * shift, 0.0)
    _merge_mean_and_squares(moments, total_weight, pivot, shift, squares)


@subroutine
def _sum_deviations(
    values: Floats, weights: Floats, low: float, high: float, pivot: float
) -> tuple[float, float]:
    """Return the weighted sums of the deviations from `pivot` and of their squares.

    Values outside `low` to `high`, such as NaN and infinities, are skipped.
    """
    is_vectorized = len(values) >= 8 * _VALUES_PER_PARTIAL_SUM
    part_count = np.uint64(len(values) // _VALUES_PER_PARTIAL_SUM if is_vectorized else 0)
    part_deviations = allocate_on_stack(_MAX_PARTIAL_SUM_COUNT, np.float64)[:part_count]
    part_squares = allocate_on_stack(_MAX_PARTIAL_SUM_COUNT, np.float64)[:part_count]
    for part in range(part_count):
        deviations = 0.0
        squares = 0.0
        for step in range(_VALUES_PER_PARTIAL_SUM):
            index = np.uint64(step) * part_count + part
            term, square = _compute_terms(values, weights, index, low, high, pivot)
            deviations += term
            squares += square
        part_deviations[part] = deviations
        part_squares[part] = squares

    deviations = 0.0
    squares = 0.0
    if part_count:
        deviations = sum_pairwise(part_deviations)
        squares = sum_pairwise(part_squares)
    for tail_index in range(
        np.uint64(_VALUES_PER_PARTIAL_SUM) * part_count, np.uint64(len(values))
    ):
        term, square = _compute_terms(values, weights, tail_index, low, high, pivot)
        deviations += term
        squares += square
    return deviations, squares


@subroutine
def _compute_terms(
    values: Floats, weights: Floats, index: Any, low: float, high: float, pivot: float
) -> tuple[float, float]:
    """Return what `values[index]` adds to each of the two sums of `_sum_deviations`."""
    is_in_range = (low <= values[index]) & (values[index] <= high)
    deviation = values[index] - pivot if is_in_range else 0.0
    term = deviation * weights[index] if len(weights) else deviation
    return term, term * deviation


@subroutine
def _merge_mean_and_squares(
    moments: Any, weight: float, pivot: float, shift: float, squares: float
) -> None:
    """Merge in values of total `weight` whose mean is `pivot + shift`, by Chan's formula.

    `squares` is the sum of their squared deviations from that mean.
    """
    if moments.weight > 0:
        fraction = weight / (moments.weight + weight)
        difference = (pivot - moments.mean) + (shift - moments.residual)
        squares += difference * difference * moments.weight * fraction
        pivot = moments.mean
        shift = moments.residual + difference * fraction
    moments.weight += weight
    moments.squares += squares
    # Two-sum: `mean` is the nearest float64, and `residual` is its rounding error.
    moments.mean = pivot + shift
    rounded_shift = moments.mean - pivot
    moments.residual = (pivot - (moments.mean - rounded_shift)) + (shift - rounded_shift)
