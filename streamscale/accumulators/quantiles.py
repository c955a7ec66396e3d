"""Exact quantiles in bounded memory.

Each requested rank lies in an interval of values, at first the whole range. If there is a sample,
it brackets each rank, and one pass counts the values below each bracket and collects those inside.

Otherwise, or if a rank proves to be outside its bracket, a pass counts the interval's values into
bins, and the bin that contains the rank becomes the next interval. Once an interval's values fit
in memory, they are collected, and quickselect finds the rank. Bins record their minimum and
maximum, so a bin of equal values ends the search at once.
"""

from collections.abc import Sequence

import numpy as np

from streamscale.accumulators.brackets import MAX_BRACKETED_QUANTILES, plan_brackets
from streamscale.accumulators.intervals import (
    COUNTER_BYTES,
    VALUE_BYTES,
    IntervalAccumulator,
    IntervalTable,
)
from streamscale.accumulators.requests import (
    ACCUMULATORS_PER_PASS,
    RequestGenerator,
    request_in_batches,
)
from streamscale.errors import DataError
from streamscale.kernels.intervals import (
    BELOW,
    BIN,
    BIN_BY_KEY,
    BIN_BY_VALUE,
    COLLECT,
    INTERIOR,
    INTERVAL,
    TOTAL,
)
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.tuning import get_tuning

_MIN_BINS_PER_INTERVAL = 32  # even if one column then exceeds the budget of the whole pass
_TARGET_BINS_PER_INTERVAL = 1024  # even if other columns must then wait for a later pass
_MAX_BINS_PER_INTERVAL = 16384  # unless it has many ranks; this many stay in the L2 cache
_BINS_PER_RANK = 64
_MAX_CONCURRENT_QUANTILES = 320_000  # over all statistics of a column; each has two searches
_SEARCH_STATE_BYTES = 160  # with the temporary arrays
_RANK_STATE_BYTES = 48  # of a rank without a search
_COLLECTED_BYTES_PER_BIN_BYTE = 3  # every task has all bins, but only its own collected values

# The search for one rank. Its result has the zero-based `rank` among the `count` values from `low`
# to `high`.
_SEARCH = np.dtype(
    [("low", np.float64), ("high", np.float64), ("count", np.int64), ("rank", np.int64)]
)


def request_exact_quantiles(
    moments: Records, probabilities: Floats, budget_bytes: int, samples: Sequence[Floats] = ()
) -> RequestGenerator[Floats]:
    """Return NumPy's linear quantiles, with a row per statistic and a column per probability.

    Args:
        moments: A flat table with a record per statistic. An empty record gives a row of NaN.
        probabilities: One row for all statistics, or a row for each.
        budget_bytes: This column's part of the memory budget of a pass.
        samples: Empty, or a sorted random sample for each statistic. They affect only the speed.
    """
    probability_count = probabilities.shape[-1]
    if probability_count > MAX_BRACKETED_QUANTILES:
        samples = ()
    probabilities = np.broadcast_to(probabilities, (len(moments), probability_count))
    return request_in_batches(
        len(moments),
        max(_MAX_CONCURRENT_QUANTILES // probability_count, 1),
        lambda batch: _interpolate_quantiles(
            moments[batch], probabilities[batch], budget_bytes, samples[batch]
        ),
    )


def _interpolate_quantiles(
    moments: Records, probabilities: Floats, budget_bytes: int, samples: Sequence[Floats]
) -> RequestGenerator[Floats]:
    """Return each quantile by linear interpolation between the two nearest order statistics."""
    max_ranks = np.maximum(moments["count"] - 1, 0)[:, None]
    fractional_ranks = max_ranks * probabilities
    lower_ranks = np.floor(fractional_ranks)
    rank_pairs = np.stack([lower_ranks, np.ceil(fractional_ranks)], axis=-1).astype(np.int64)
    ranks = rank_pairs.reshape(len(moments), -1)
    if moments["count"].sum() * VALUE_BYTES <= ranks.size * _SEARCH_STATE_BYTES:
        values = yield from _select_from_all_values(moments, ranks)
    else:
        sorted_ranks = np.sort(ranks)
        values = yield from _find_order_statistics(moments, sorted_ranks, budget_bytes, samples)
        # Sorting interleaved overlapping pairs. An offset per statistic lets one search undo that.
        rank_offsets = np.arange(len(moments))[:, None] * (int(max_ranks.max()) + 1)
        values = values[
            np.searchsorted((sorted_ranks + rank_offsets).ravel(), ranks + rank_offsets)
        ]
    lower, upper = np.moveaxis(values.reshape(rank_pairs.shape), -1, 0)

    weight = fractional_ranks - lower_ranks
    with np.errstate(all="ignore"):
        gap = upper - lower
        quantiles = np.where(weight < 0.5, lower + gap * weight, upper - gap * (1 - weight))
    return np.where(moments["count"][:, None] > 0, quantiles, np.nan)


def _select_from_all_values(moments: Records, ranks: Ints) -> RequestGenerator[Floats]:
    """Return the values at `ranks`, whose searches would take more memory than all values."""
    intervals = np.empty(len(moments), INTERVAL)
    intervals["low"] = moments["min"]
    intervals["high"] = moments["max"]
    intervals["mode"] = COLLECT
    intervals["size"] = moments["count"]
    stat_indices = np.arange(len(moments))
    table = IntervalTable(intervals, stat_indices, len(moments))
    accumulator = yield table.build_request(ranks.size * _RANK_STATE_BYTES)
    _validate_same_values((accumulator.counts[:, TOTAL] == moments["count"]).all())
    return accumulator.select_collected(stat_indices[:, None], ranks)  # type: ignore[no-any-return]


def _find_order_statistics(
    moments: Records, ranks: Ints, budget_bytes: int, samples: Sequence[Floats]
) -> RequestGenerator[Floats]:
    """Return the values at `ranks` as a flat array. Each statistic has a row of ascending ranks."""
    searches: Records = np.empty(ranks.shape, _SEARCH)
    searches["low"] = moments["min"][:, None]
    searches["high"] = moments["max"][:, None]
    searches["count"] = moments["count"][:, None]
    searches["rank"] = ranks
    searches = searches.ravel()
    state_bytes = len(searches) * _SEARCH_STATE_BYTES
    if samples and len(_finish_trivial_searches(searches)):
        brackets = plan_brackets(moments, ranks, samples)
        request = brackets.build_request(state_bytes)
        if request.budget_bytes <= budget_bytes:
            _finish_bracketed_searches(searches, moments, brackets, (yield request))

    # Bins of equal width suit most data. Later, bins by key bound the number of passes on any data.
    mode = BIN_BY_VALUE
    budget_bytes -= state_bytes // ACCUMULATORS_PER_PASS
    while len(pending_indices := _finish_trivial_searches(searches)):
        pending = searches[pending_indices]
        stat_indices = pending_indices // ranks.shape[1]
        # Consecutive searches of one statistic share an interval if they have the same `low`.
        is_new_stat = stat_indices[1:] != stat_indices[:-1]
        is_new_interval = np.r_[True, is_new_stat | (pending["low"][1:] != pending["low"][:-1])]
        intervals = _plan_intervals(pending[is_new_interval], len(pending), mode, budget_bytes)
        table = IntervalTable(intervals, stat_indices[is_new_interval], len(moments))
        accumulator = yield table.build_request(state_bytes)
        _narrow_searches(pending, np.cumsum(is_new_interval) - 1, table, accumulator)
        del accumulator  # or it would stay in memory during the next pass
        searches[pending_indices] = pending
        mode = BIN_BY_KEY
    return searches["low"]


def _finish_trivial_searches(searches: Records) -> Ints:
    """Put the result in `low` where it is an end of the interval. Return the other indices."""
    is_maximum = searches["rank"] == searches["count"] - 1
    searches["low"][is_maximum] = searches["high"][is_maximum]
    return np.flatnonzero((searches["rank"] > 0) & (searches["low"] < searches["high"]))


def _plan_intervals(searches: Records, rank_count: int, mode: int, budget_bytes: int) -> Records:
    """Return an `INTERVAL` per search: collected if it fits in memory, or else binned by `mode`.

    `searches` holds one search per distinct interval, and `rank_count` counts all pending ones.
    """
    interval_count = len(searches)
    target_bin_count = max(_TARGET_BINS_PER_INTERVAL, _BINS_PER_RANK * rank_count // interval_count)
    total_bytes = max(budget_bytes, target_bin_count * interval_count * BIN.itemsize)
    interval_bytes = min(total_bytes, get_tuning().accumulator_budget_bytes) // interval_count
    interval_bytes -= COUNTER_BYTES
    max_bin_count = max(_MAX_BINS_PER_INTERVAL, target_bin_count)
    bin_count = np.clip(interval_bytes // BIN.itemsize, _MIN_BINS_PER_INTERVAL, max_bin_count)
    capacity_bytes = max(interval_bytes, bin_count * BIN.itemsize) * _COLLECTED_BYTES_PER_BIN_BYTE
    is_collected = searches["count"] * VALUE_BYTES <= capacity_bytes
    is_collected |= searches["count"].sum() * VALUE_BYTES <= capacity_bytes * interval_count

    intervals = np.empty(interval_count, INTERVAL)
    intervals["low"] = searches["low"]
    intervals["high"] = searches["high"]
    with np.errstate(over="ignore"):
        has_infinite_width = np.isinf(searches["high"] - searches["low"])
    binning_modes = np.where(has_infinite_width, BIN_BY_KEY, mode)
    intervals["mode"] = np.where(is_collected, COLLECT, binning_modes)
    intervals["size"] = np.where(is_collected, searches["count"], bin_count)
    return intervals


def _finish_bracketed_searches(
    searches: Records, moments: Records, brackets: IntervalTable, accumulator: IntervalAccumulator
) -> None:
    """Finish each of `searches` whose rank is among the collected values of a bracket.

    The others are unchanged, so they continue in the whole range of their statistic.
    """
    counts = accumulator.counts
    has_values = moments["count"] > 0
    value_counts = moments["count"][has_values].astype(np.int64)
    first_indices = brackets.stat_offsets[:-1][has_values]
    last_indices = brackets.stat_offsets[1:][has_values] - 1
    # Only skipped infinities are below the first bracket.
    skipped_counts = counts[first_indices, BELOW]
    range_counts = counts[last_indices, BELOW] + counts[last_indices, TOTAL] - skipped_counts
    has_extremes = counts[first_indices, TOTAL].all() and counts[last_indices, TOTAL].all()
    _validate_same_values(has_extremes and (range_counts == value_counts).all())

    # Ranks are numbered through all statistics, so that one search finds every bracket.
    rank_offsets = np.cumsum(value_counts) - value_counts
    bracket_counts = last_indices + 1 - first_indices
    start_ranks = counts[:, BELOW] + np.repeat(rank_offsets - skipped_counts, bracket_counts)
    searches_per_stat = len(searches) // len(moments)
    search_indices = np.flatnonzero(np.repeat(has_values, searches_per_stat))
    ranks = searches["rank"][search_indices] + np.repeat(rank_offsets, searches_per_stat)
    bracket_indices = np.searchsorted(start_ranks, ranks, side="right") - 1
    ranks -= start_ranks[bracket_indices]

    is_complete = counts[:, INTERIOR] <= brackets.records["size"]
    is_found = is_complete[bracket_indices] & (ranks < counts[bracket_indices, TOTAL])
    results = accumulator.select_collected(bracket_indices[is_found], ranks[is_found])
    searches["low"][search_indices[is_found]] = results
    searches["high"][search_indices[is_found]] = results


def _narrow_searches(
    searches: Records,
    interval_indices: Ints,
    table: IntervalTable,
    accumulator: IntervalAccumulator,
) -> None:
    """Narrow `searches` in place. Search `i` belongs to the interval `interval_indices[i]`."""
    _validate_same_values((accumulator.counts[interval_indices, TOTAL] == searches["count"]).all())

    # In a collected interval, the result is the value at the rank.
    is_collected = table.records["mode"][interval_indices] == COLLECT
    ranks = searches["rank"][is_collected]
    results = accumulator.select_collected(interval_indices[is_collected], ranks)
    searches["low"][is_collected] = results
    searches["high"][is_collected] = results

    # In a binned interval, the search continues in the bin that contains the rank.
    is_binned = ~is_collected
    bins = accumulator.bins
    cumulative_counts = np.r_[0, np.cumsum(bins["count"])]
    first_bins = table.records["offset"][interval_indices[is_binned]]
    overall_ranks = cumulative_counts[first_bins] + searches["rank"][is_binned]
    bin_indices = np.searchsorted(cumulative_counts, overall_ranks, side="right") - 1
    searches["low"][is_binned] = bins["min"][bin_indices]
    searches["high"][is_binned] = bins["max"][bin_indices]
    searches["count"][is_binned] = bins["count"][bin_indices]
    searches["rank"][is_binned] = overall_ranks - cumulative_counts[bin_indices]


def _validate_same_values(is_same: object) -> None:
    if not is_same:
        raise DataError(
            "the source gave different values on a second pass, so exact quantiles cannot be "
            "computed; write it to Parquet first"
        )
