"""Comparisons of new data with a histogram sketch and with its per-file ranges."""

import math
import sys

import numpy as np
from numpy.typing import NDArray

from streamscale.accumulators.sketches import (
    LOG_MAGNITUDE,
    LOG_MAGNITUDE_STEP,
    MEAN,
    MISSING_FRACTION,
    STD,
    ZERO_FRACTION,
    FileRanges,
    HistogramSketch,
    get_distinct_edges,
)
from streamscale.diagnostics.drift.significance import SampleSizes, compare_fractions
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats, Records

_MIN_FILE_COUNT = 5


@fast_dataclass
class ShapeChange:
    """How a sample of new values differs from a training sketch."""

    distance: float
    """The largest change in the fraction of values below a bin edge."""
    neg_log_p_value: float
    is_constant: bool
    message: str


def measure_shape_change(
    sketch: HistogramSketch, sample: Floats, sizes: SampleSizes, mix_change: float
) -> ShapeChange:
    """Compare a sorted `sample` with `sketch`, at the edges of its bins.

    A change in the mix of groups explains a difference of up to `mix_change` at any edge.
    """
    edges, indices = get_distinct_edges(sketch)
    is_usable = abs(edges) < sys.float_info.max  # the others were clamped
    if not (len(sample) and sketch["sample_size"] and is_usable.any()):
        return ShapeChange(0, 0, False, "")
    edges = edges[is_usable]
    indices = indices[is_usable]

    # Compare the closest pair of fractions that the bounds on both sides allow.
    observed = np.searchsorted(sample, edges, "left") / len(sample)
    min_fractions = sketch["min_fractions"].reshape(-1)[indices]
    max_fractions = sketch["max_fractions"].reshape(-1)[indices]
    old_fractions = np.clip(observed, min_fractions, max_fractions)
    new_fractions = np.clip(old_fractions, observed - mix_change, observed + mix_change)
    distances = abs(new_fractions - old_fractions)
    index = distances.argmax()
    distance = float(distances[index])
    neg_log_p_value = float(compare_fractions(old_fractions, new_fractions, sizes).per_group.max())

    if len(sample) > 1 and sample[0] == sample[-1] and distance:
        return ShapeChange(distance, neg_log_p_value, True, f"it is stuck at {sample[0]:.7g}")
    message = _describe_change(edges[index], old_fractions[index], observed[index])
    return ShapeChange(distance, neg_log_p_value - math.log(len(edges)), False, message)


def _describe_change(edge: float, old_fraction: float, new_fraction: float) -> str:
    """Describe a change in the fraction of values below `edge`, from the side that grew."""
    below = f"below {edge:.12g}"
    above = f"at or above {edge:.12g}"
    if edge == math.ulp(0):  # the upper edge of the cell of 0
        below = "at or below 0"
        above = "above 0"
    if new_fraction > old_fraction:
        return f"{new_fraction:.0%} of values are {below}, against {old_fraction:.0%} in training"
    return (
        f"{1 - new_fraction:.0%} of values are {above}, against {1 - old_fraction:.0%} in training"
    )


def find_seasonal_changes(
    sketches: Records, training_std: Floats, new_ranges: FileRanges
) -> dict[str, NDArray[np.bool_]]:
    """For each kind of finding, mark the positions where the training files varied as much.

    `new_ranges` holds the statistics of the new data, taken as one file.
    """
    file_counts = sketches["file_count"][:, None]
    is_varied = (sketches["file_high"] > sketches["file_low"]) & (file_counts >= _MIN_FILE_COUNT)
    low, high = np.sort([sketches["file_low"], sketches["file_high"]], axis=0)
    # The files of a whole season together have the standard deviation of all training data.
    high[:, STD] = np.fmax(high[:, STD], training_std)

    # The fewer files there were, the further a new one may lie beyond their range.
    upper_margin = 2 * (high - low) / np.sqrt(file_counts)
    lower_margin = upper_margin.copy()
    lower_margin[:, STD] *= low[:, STD] / (high[:, STD] + upper_margin[:, STD])  # stays above 0
    tolerance = (new_ranges.low - new_ranges.high) / 6  # one more standard error
    tolerance[:, LOG_MAGNITUDE] += LOG_MAGNITUDE_STEP / 2  # the stored range is rounded
    is_above = new_ranges.high - tolerance > high + upper_margin
    is_below = new_ranges.low + tolerance < low - lower_margin
    is_outside = is_above | is_below

    has_moments = np.isfinite(new_ranges.low[:, [MEAN, STD]]).all(axis=1)
    has_missing_fraction = np.isfinite(new_ranges.low[:, MISSING_FRACTION])
    # A heavy tail inflates a mean or a standard deviation, but not the other statistics.
    has_new_shape = is_outside[:, [LOG_MAGNITUDE, ZERO_FRACTION]].any(axis=1) | is_below[:, STD]
    is_seasonal = is_varied & ~is_outside
    return {
        "shift": has_moments & is_seasonal[:, MEAN],
        "spread": has_moments & is_varied[:, [MEAN, STD]].any(axis=1) & ~is_outside[:, STD],
        "shape": has_moments & is_varied[:, :MISSING_FRACTION].any(axis=1) & ~has_new_shape,
        "missing": has_missing_fraction & is_seasonal[:, MISSING_FRACTION],
    }
