"""Brackets: narrow intervals that, judging by a random sample, contain the requested ranks."""

from collections.abc import Sequence

import numpy as np

from streamscale.accumulators.intervals import IntervalTable
from streamscale.kernels.intervals import COLLECT, INTERVAL, MAX_SCANNED_INTERVALS
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.tuning import get_tuning

MAX_BRACKETED_QUANTILES = MAX_SCANNED_INTERVALS - 2  # the minimum and maximum take one each

# Sample values added to each margin, since the normal approximation fails for small counts.
_MARGIN_PER_STANDARD_ERROR = 2


def plan_brackets(moments: Records, ranks: Ints, samples: Sequence[Floats]) -> IntervalTable:
    """Return collected intervals that very probably contain `ranks`.

    Each statistic has a record in `moments`, a row of ascending `ranks`, and a sorted sample.
    Its first interval starts at its minimum, and its last ends at its maximum.
    """
    stat_indices = np.flatnonzero(moments["count"])
    tables = [_plan_statistic(moments[i], ranks[i], samples[i]) for i in stat_indices.tolist()]
    interval_stat_indices = np.repeat(stat_indices, [len(table) for table in tables])
    return IntervalTable(np.concatenate(tables), interval_stat_indices, len(moments))


def _plan_statistic(moments: np.void, ranks: Ints, sample: Floats) -> Records:
    """Return the disjoint, ascending brackets of one statistic."""
    error_count = get_tuning().bracket_standard_errors
    min_margin = _MARGIN_PER_STANDARD_ERROR * error_count
    minimum = moments["min"]
    maximum = moments["max"]
    fractions = ranks / moments["count"]
    # The number of sample values below a rank is at most as variable as a binomial one.
    centers = fractions * len(sample)
    margins = error_count * np.sqrt(centers * (1 - fractions)) + min_margin
    lows = _select_bounds(sample, np.floor(centers - margins), minimum, maximum)
    highs = _select_bounds(sample, np.ceil(centers + margins), minimum, maximum)

    lows = np.r_[minimum, np.minimum.accumulate(lows[::-1])[::-1], maximum]
    highs = np.r_[minimum, np.maximum.accumulate(highs), maximum]
    has_gap = highs[:-1] < lows[1:]
    brackets = np.empty(has_gap.sum() + 1, INTERVAL)
    brackets["low"] = lows[np.r_[True, has_gap]]
    brackets["high"] = highs[np.r_[has_gap, True]]
    brackets["mode"] = COLLECT

    # Values that equal an end are only counted, so the most frequent ones need no capacity.
    interior_starts = np.searchsorted(sample, brackets["low"], side="right")
    interior_sizes = np.maximum(np.searchsorted(sample, brackets["high"]) - interior_starts, 0)
    max_sizes = interior_sizes + error_count * np.sqrt(interior_sizes) + 2 * min_margin
    max_fractions = np.minimum(max_sizes / max(len(sample), 1), 1)
    brackets["size"] = np.ceil(max_fractions * moments["count"])
    brackets["size"][brackets["low"] == brackets["high"]] = 0
    return brackets


def _select_bounds(sample: Floats, indices: Floats, minimum: float, maximum: float) -> Floats:
    """Return `sample` at `indices`, or `minimum` or `maximum` for an index outside it."""
    bounds = np.where(indices < 0, minimum, maximum)
    is_inside = (indices >= 0) & (indices < len(sample))
    bounds[is_inside] = sample[indices[is_inside].astype(np.int64)]
    return np.clip(bounds, minimum, maximum)
