"""Kernels that reduce sorted samples to histograms on a coarse grid.

A grid cell has a width that is a power of two, and edges that are multiples of that width. A bin is
a cell with at least MIN_BIN_COUNT values, or a sequence of sparser cells that reaches that count.
"""

import math
import sys
from typing import Any

import numpy as np

from streamscale.jit.compiler import kernel, subroutine
from streamscale.model.array_types import Floats, Ints, Records

MIN_BIN_COUNT = 10
MAX_FLOAT = sys.float_info.max
ZERO_CELL_WIDTH = 5e-324

# A cell's width is at least this fraction of the local scale; see `_compute_cell_width`.
_MIN_RESOLUTION = 1 / 8
_FILE_MEAN_RESOLUTION = 1 / 16
_MIN_EXTREME_COUNT = 4  # enough to suggest a sentinel
_MAX_CELL_WIDTH = 2.0**1023
_MIN_CELL_WIDTH = sys.float_info.min
_EXPONENT_MASK = 0x7FF0_0000_0000_0000
_MANTISSA_MASK = 0x000F_FFFF_FFFF_FFFF


@kernel
def fill_histograms(
    samples: Floats, row_indices: Ints, extremes: Floats, levels: Floats, sketches: Records
) -> None:
    """Fill each sketch from the first `sample_size` values of its sorted row of `samples`.

    For each of `levels`, a sketch gets the two edges of the bin that contains that quantile.
    """
    for index, sketch in enumerate(sketches):
        if not sketch.sample_size:
            continue
        sample = samples[row_indices[index], : int(sketch.sample_size)]
        median = sample[len(sample) // 2]
        spread = _compute_spread(sample)
        _fill_bins(sample, median, spread, levels, sketch)
        _fill_extreme_fractions(sample, extremes[index], sketch)
        _round_file_means(median, spread, sketch)


@subroutine
def _compute_spread(sample: Floats) -> float:
    """Return the interquartile range, or the range if that is 0."""
    spread: float = sample[len(sample) * 3 // 4] - sample[len(sample) // 4]
    if spread == 0:
        spread = sample[-1] - sample[0]
    return spread


@subroutine
def _compute_cell_width(value: float, median: float, spread: float, resolution: float) -> float:
    """Return the width of the cell that contains `value`.

    Cells widen with the distance from `median`, which resolves both a large offset and a heavy
    tail. They narrow toward 0, which resolves values that span many orders of magnitude.
    """
    local_scale = min(abs(value), max(spread, abs(value - median)))
    # The second term keeps a cell wider than the spacing of float64 values.
    width = max(resolution * local_scale, abs(value) * 2.0**-50, _MIN_CELL_WIDTH)
    bits = np.float64(min(width, _MAX_CELL_WIDTH)).view(np.int64)
    return float(np.int64((bits + _MANTISSA_MASK) & _EXPONENT_MASK).view(np.float64))


@subroutine
def _find_cell(
    value: float, median: float, spread: float, resolution: float
) -> tuple[float, float]:
    """Return the inclusive lower edge and the exclusive upper edge of the cell of `value`."""
    if value == 0:
        return 0.0, ZERO_CELL_WIDTH
    width = _compute_cell_width(value, median, spread, resolution)
    cell_index = np.floor(value / width)
    return max(cell_index * width, -MAX_FLOAT), min((cell_index + 1) * width, MAX_FLOAT)


@subroutine
def _fill_bins(sample: Floats, median: float, spread: float, levels: Floats, sketch: Any) -> None:
    size = len(sample)
    # In a small sample, even a central cell must be wide enough to hold MIN_BIN_COUNT values.
    resolution = max(_MIN_RESOLUTION, 2 * MIN_BIN_COUNT / size)
    level_index = 0
    bin_start = 0
    bin_lower = -MAX_FLOAT
    cell_upper = -MAX_FLOAT
    cell_stop = 0
    # These stay if no bin reaches MIN_BIN_COUNT.
    for index in range(len(levels)):
        _set_bin(sketch, index, -MAX_FLOAT, -MAX_FLOAT, 0.0, 0.0)

    while cell_stop < size:
        cell_start = cell_stop
        previous_upper = cell_upper
        cell_lower, cell_upper = _find_cell(sample[cell_start], median, spread, resolution)
        cell_lower = max(cell_lower, previous_upper)
        cell_stop += 1
        while cell_stop < size and sample[cell_stop] < cell_upper:
            cell_stop += 1

        if bin_start == cell_start or cell_stop - cell_start >= MIN_BIN_COUNT:
            bin_start = cell_start
            bin_lower = cell_lower
        if cell_stop - bin_start < MIN_BIN_COUNT:
            continue

        # The later levels take this bin too, until a later bin replaces it.
        for index in range(level_index, len(levels)):
            _set_bin(sketch, index, bin_lower, cell_upper, bin_start / size, cell_stop / size)
        while level_index < len(levels) and levels[level_index] * size < cell_stop:
            level_index += 1
        bin_start = cell_stop


@subroutine
def _set_bin(
    sketch: Any, index: int, lower: float, upper: float, start: float, stop: float
) -> None:
    sketch.edges[0, index] = lower
    sketch.edges[1, index] = upper
    sketch.fractions[0, index] = start
    sketch.fractions[1, index] = stop


@subroutine
def _fill_extreme_fractions(sample: Floats, extremes: Floats, sketch: Any) -> None:
    for side in range(2):
        count = 0
        while count < len(sample):
            index = len(sample) - 1 - count if side else count
            if sample[index] != extremes[side]:
                break
            count += 1
        if count >= _MIN_EXTREME_COUNT and len(sample) >= 3 * MIN_BIN_COUNT:
            sketch.extreme_fractions[side] = count / len(sample)


@subroutine
def _round_file_means(median: float, spread: float, sketch: Any) -> None:
    """Round the range of per-file means, since the mean of a constant file is a training value."""
    low = sketch.file_low[0]
    high = sketch.file_high[0]
    if not (math.isfinite(low) and math.isfinite(high)):
        return
    low_width = _compute_cell_width(low, median, spread, _FILE_MEAN_RESOLUTION)
    high_width = _compute_cell_width(high, median, spread, _FILE_MEAN_RESOLUTION)
    if low < high:
        sketch.file_low[0] = np.floor(low / low_width) * low_width
        sketch.file_high[0] = np.ceil(high / high_width) * high_width
    else:
        width = max(low_width, high_width)
        sketch.file_low[0] = np.rint(low / width) * width
        sketch.file_high[0] = np.rint(high / width) * width
