"""Kernels that count, bin or collect the values inside intervals, for exact quantiles."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED
from streamscale.kernels.floats import SEARCH_BATCH_SIZE, convert_sort_key, search_sorted, to_bits
from streamscale.model.array_types import Floats, Ints, Records

# The modes of an interval, which determine what a pass does with the values inside it.
COLLECT = 0  # copy those that differ from both ends
BIN_BY_VALUE = 1  # count them into bins of equal width; only if the statistic has one interval
BIN_BY_KEY = 2  # count them into bins that span equally many representable float64 values

MAX_SCANNED_INTERVALS = 16
"""Up to this many intervals of a statistic are compared with each value, not binary-searched."""

INTERVAL = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("mode", np.int64),
        ("offset", np.int64),  # of its first bin, or of its first collected value
        ("size", np.int64),  # its number of bins, or its capacity for collected values
    ]
)
BIN = np.dtype([("count", np.int64), ("min", np.float64), ("max", np.float64)])
COLLECTED_VALUE = np.dtype(
    [("value", np.float64), ("interval_index", np.int32), ("repeat_count", np.int32)]
)

# The columns of a table that has a row of counts for each interval.
BELOW = 0  # values less than `low`; only for a statistic with at most MAX_SCANNED_INTERVALS
TOTAL = 1  # values from `low` to `high`
AT_LOW = 2  # values equal to `low`; only for COLLECT
INTERIOR = 3  # values strictly between `low` and `high`; only for COLLECT
COUNTER_COUNT = 4


@kernel
def update_intervals(
    values: Floats,
    weights: Floats,
    runs: Records,
    interval_offsets: Ints,
    bounds: Floats,
    intervals: Records,
    counts: Ints,
    bins: Records,
    collected: Records,
) -> int:
    """Add each value inside an interval to `counts`, and to `bins` or `collected` by its mode.

    Statistic `s` has the ascending intervals `interval_offsets[s] : interval_offsets[s + 1]`.
    The two rows of `bounds` are contiguous copies of the fields `low` and `high` of `intervals`.
    Return the number of records written to `collected`. An interval adds none beyond its `size`.
    """
    interval_indices = allocate_on_stack(SEARCH_BATCH_SIZE, np.int64)
    match_indices = allocate_on_stack(SEARCH_BATCH_SIZE, np.int64)
    repeat_buffer = allocate_on_stack(SEARCH_BATCH_SIZE, np.int64)
    record_count = 0
    for run in runs:
        first = interval_offsets[run.slot]
        stop = interval_offsets[run.slot + 1]
        if first == stop:
            continue
        lows = bounds[0, first:stop]
        highs = bounds[1, first:stop]
        for start in range(run.start, run.stop, SEARCH_BATCH_SIZE):
            batch = values[start : min(start + SEARCH_BATCH_SIZE, run.stop)]
            repeats = repeat_buffer[: len(batch) if run.kind == REPEATED else 0]
            for i in range(len(repeats)):
                repeats[i] = int(weights[uint64(start + i)])
            if stop == first + 1 and intervals[first].mode == BIN_BY_VALUE:
                counts[first, TOTAL] += _count_by_value(batch, repeats, intervals[first], bins)
                continue

            if len(lows) <= MAX_SCANNED_INTERVALS:
                _scan_intervals(batch, repeats, lows, highs, counts[first:stop], interval_indices)
            else:
                _search_intervals(batch, lows, highs, interval_indices)
            # Most values are in no interval, so the others are selected first, without a branch.
            match_count = uint64(0)
            for i in range(len(batch)):
                match_indices[match_count] = i
                match_count += uint64(interval_indices[i] >= 0)

            for match_index in match_indices[:match_count]:
                value_index = uint64(match_index)
                interval_index = uint64(first + interval_indices[value_index])
                interval = intervals[interval_index]
                value = batch[value_index] + 0.0  # adding 0 turns −0 into 0
                repeat_count = repeats[value_index] if len(repeats) else 1
                if repeat_count <= 0:
                    continue
                counts[interval_index, TOTAL] += repeat_count
                if interval.mode != COLLECT:
                    _count_by_key(value, repeat_count, interval, bins)
                elif value == interval.low:
                    counts[interval_index, AT_LOW] += repeat_count
                elif value < interval.high:
                    counts[interval_index, INTERIOR] += repeat_count
                    if counts[interval_index, INTERIOR] <= interval.size:
                        record = collected[uint64(record_count)]
                        record.value = value
                        record.interval_index = interval_index
                        record.repeat_count = repeat_count
                        record_count += 1
    return record_count


@kernel
def store_collected(
    collected: Records, intervals: Records, stored_counts: Ints, stored_values: Floats
) -> None:
    """Append each of `collected` to its interval's slice of `stored_values`, if it fits."""
    for record in collected:
        interval_index = uint64(record.interval_index)
        interval = intervals[interval_index]
        start = stored_counts[interval_index]
        stop = min(start + record.repeat_count, interval.size)
        stored_counts[interval_index] = stop
        for index in range(interval.offset + start, interval.offset + stop):
            stored_values[uint64(index)] = record.value


@subroutine
def _scan_intervals(
    values: Floats, repeats: Ints, lows: Floats, highs: Floats, counts: Ints, indices: Ints
) -> None:
    """Do as `_search_intervals` does, with a vectorized loop per interval that counts BELOW too."""
    for i in range(len(values)):
        indices[i] = -1
    for interval_index in range(len(lows)):
        low = lows[interval_index]
        high = highs[interval_index]
        below_count = 0
        for i in range(len(values)):
            is_below = values[i] < low
            below_count += is_below
            is_inside = (values[i] <= high) & (not is_below)
            indices[i] += (interval_index + 1) & -np.int64(is_inside)
        for i in range(len(repeats)):
            below_count += (repeats[i] - 1) & -np.int64(values[i] < low)
        counts[interval_index, BELOW] += below_count


@subroutine
def _search_intervals(values: Floats, lows: Floats, highs: Floats, indices: Ints) -> None:
    """Set `indices[i]` to the index of the interval that contains `values[i]`, or to -1."""
    search_sorted(lows, values, indices)
    for i in range(len(values)):
        nearest = uint64(indices[i])
        is_inside = (lows[nearest] <= values[i]) & (values[i] <= highs[nearest])
        indices[i] |= np.int64(is_inside) - 1


@subroutine
def _count_by_value(values: Floats, repeats: Ints, interval: Any, bins: Records) -> int:
    """Count the `values` inside `interval` into its bins of equal width, and return their number.

    `repeats` may be empty.
    """
    bin_indices = allocate_on_stack(SEARCH_BATCH_SIZE, np.int64)
    low = interval.low
    high = interval.high
    width = high - low
    bin_count = float(interval.size)
    interval_bins = bins[interval.offset :]
    for i in range(len(values)):
        bin_index = min((values[i] - low) / width * bin_count, bin_count - 1)
        bin_indices[i] = int(bin_index if (low <= values[i]) & (values[i] <= high) else -1.0)
    total_count = 0
    for i in range(len(values)):
        repeat_count = repeats[i] if len(repeats) else 1
        if bin_indices[i] >= 0 and repeat_count > 0:
            _add_to_bin(interval_bins[uint64(bin_indices[i])], values[i] + 0.0, repeat_count)
            total_count += repeat_count
    return total_count


@subroutine
def _count_by_key(value: float, repeat_count: int, interval: Any, bins: Records) -> None:
    low_key = convert_sort_key(to_bits(interval.low))
    distance = float(uint64(convert_sort_key(to_bits(value)) - low_key))
    width = float(uint64(convert_sort_key(to_bits(interval.high)) - low_key))
    bin_index = min(int(distance / width * interval.size), interval.size - 1)
    _add_to_bin(bins[interval.offset + bin_index], value, repeat_count)


@subroutine
def _add_to_bin(target: Any, value: float, repeat_count: int) -> None:
    target.count += repeat_count
    low = target.min
    high = target.max
    target.min = value if value < low else low
    target.max = value if value > high else high
