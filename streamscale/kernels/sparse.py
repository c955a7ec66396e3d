"""Kernels for a CSR matrix, whose stored values are `data` and their columns `indices`."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import kernel, uint64
from streamscale.model.array_types import Floats, Ints, Records

# The entries of a column's row of `sums`. Deviations are from the pivot, its first stored value.
_COUNT = 0
_PIVOT = 1
_DEVIATION_SUM = 2
_SQUARED_DEVIATION_SUM = 3
_MINIMUM = 4
_MAXIMUM = 5

_MIN_CANCELLATION_RATIO = 2.0**-10  # a subtraction may cancel at most 10 bits


@kernel
def count_column_entries(indices: Any, counts: Ints) -> bool:
    """Add each column's entry count to `counts`. Return False if an index is out of bounds."""
    for index in indices:
        if not 0 <= index < len(counts):
            return False
        counts[uint64(index)] += 1
    return True


@kernel
def sort_by_column(
    data: Any, indices: Any, column_starts: Ints, sorted_values: Floats, entry_indices: Ints
) -> None:
    """Copy `data` to `sorted_values`, ordered by column, and advance `column_starts` to the ends.

    Unless it is empty, `entry_indices` receives the index in `data` of each sorted value.
    """
    for i in range(len(data)):
        destination = uint64(column_starts[uint64(indices[i])])
        column_starts[uint64(indices[i])] += 1
        sorted_values[destination] = data[i]
        if len(entry_indices):
            entry_indices[destination] = i


@kernel
def accumulate_column_sums(data: Any, indices: Any, sums: Floats) -> bool:
    """Add each value to its column's row of `sums`. Return False if an index is out of bounds."""
    for i in range(len(data)):
        if uint64(indices[i]) >= uint64(len(sums)):
            return False
        column_sums = sums[uint64(indices[i])]
        value = np.float64(data[i])
        if column_sums[_COUNT] == 0:
            column_sums[_PIVOT] = value
            column_sums[_MINIMUM] = value
            column_sums[_MAXIMUM] = value
        deviation = value - column_sums[_PIVOT]
        column_sums[_COUNT] += 1
        column_sums[_DEVIATION_SUM] += deviation
        column_sums[_SQUARED_DEVIATION_SUM] += deviation * deviation
        column_sums[_MINIMUM] = value if value < column_sums[_MINIMUM] else column_sums[_MINIMUM]
        column_sums[_MAXIMUM] = value if value > column_sums[_MAXIMUM] else column_sums[_MAXIMUM]
    return True


@kernel
def compute_moments_with_zeros(sums: Floats, row_count: int, table: Records) -> bool:
    """Fill `table` with each column's moments, from `sums` and the implicit zeros.

    Returns False if a value was not finite, or a pivot so far from the mean as to cost precision.
    """
    for column, moments in enumerate(table):
        count, pivot, deviation_sum, squared_deviation_sum, low, high = sums[column]
        mean_deviation = deviation_sum / max(count, 1)
        stored_mean = pivot + mean_deviation
        stored_squares = squared_deviation_sum - deviation_sum * mean_deviation
        if not squared_deviation_sum * _MIN_CANCELLATION_RATIO <= stored_squares < np.inf:
            return False
        density = count / row_count
        zero_count = row_count - count
        moments.count = row_count
        moments.weight = row_count
        moments.mean = stored_mean * density
        moments.squares = stored_squares + stored_mean * zero_count * density * stored_mean
        moments.min = min(low, 0.0) if zero_count else low
        moments.max = max(high, 0.0) if zero_count else high
    return True
