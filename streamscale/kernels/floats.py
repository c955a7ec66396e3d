"""Routines on float64 values that several kernels share."""

import numpy as np

from streamscale.jit.compiler import kernel, subroutine, uint64
from streamscale.kernels.lanes import (
    LANE_COUNT,
    add_lanes,
    broadcast_to_lanes,
    get_lane,
    load_lanes,
    max_lanes,
    min_lanes,
    store_lanes,
)
from streamscale.model.array_types import Bytes, Floats, Ints

SEARCH_BATCH_SIZE = 512  # the number of values for one call of `search_sorted`

_MAGNITUDE_MASK = 0x7FFF_FFFF_FFFF_FFFF
_INFINITY_BITS = 0x7FF0_0000_0000_0000
# Two bits more than float64's mantissa, and small enough to shift another byte into an int64.
_MAX_SHIFTED_INTEGER = 2**55


@subroutine
def convert_sort_key(bits: int) -> int:
    """Convert a float's bits to an integer that sorts as the float does, or convert back."""
    return bits ^ ((bits >> 63) & _MAGNITUDE_MASK)


@subroutine
def to_bits(value: float) -> int:
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@subroutine
def find_extremes(values: Floats, weights: Floats) -> tuple[float, float, int, int]:
    """Return the finite minimum, the finite maximum, the finite count and the NaN count.

    `values` may be float32. Those whose weight is 0 are ignored; `weights` may be empty.
    """
    ignored_count = 0
    for i in range(len(weights)):
        ignored_count += not weights[i] > 0
    if ignored_count == 0:
        low, high, is_finite = find_finite_extremes(values)
        if is_finite:
            return low + 0.0, high + 0.0, len(values), 0  # adding 0 turns −0 into 0

    # These comparisons are on integers, which vectorize without fastmath.
    is_unweighted = len(weights) == 0
    min_key = _INFINITY_BITS
    max_key = ~_INFINITY_BITS
    finite_count = 0
    nan_count = 0
    for i in range(len(values)):
        bits = to_bits(values[i])
        magnitude = bits & _MAGNITUDE_MASK
        is_counted = is_unweighted or weights[i] > 0
        is_finite = is_counted & (magnitude < _INFINITY_BITS)
        key = convert_sort_key(bits)
        min_key = min(min_key, key if is_finite else _INFINITY_BITS)
        max_key = max(max_key, key if is_finite else ~_INFINITY_BITS)
        finite_count += is_finite
        nan_count += is_counted & (magnitude > _INFINITY_BITS)
    return _from_sort_key(min_key), _from_sort_key(max_key), finite_count, nan_count


@subroutine
def find_finite_extremes(values: Floats) -> tuple[float, float, bool]:
    """Return the minimum, the maximum, and whether they are valid.

    They are valid if the sum of `values` is finite, which shows that every value is.
    """
    lows = broadcast_to_lanes(np.inf)
    highs = broadcast_to_lanes(-np.inf)
    totals = broadcast_to_lanes(0.0)
    tail_start = len(values) - len(values) % LANE_COUNT
    for start in range(0, tail_start, LANE_COUNT):
        x = load_lanes(values, start)
        lows = min_lanes(lows, x)
        highs = max_lanes(highs, x)
        totals = add_lanes(totals, x)

    low = np.inf
    high = -np.inf
    total = 0.0
    for lane in range(LANE_COUNT):
        low = min(low, get_lane(lows, lane))
        high = max(high, get_lane(highs, lane))
        total += get_lane(totals, lane)
    for value in values[tail_start:]:
        low = min(low, value)
        high = max(high, value)
        total += value
    return low, high, abs(total) < np.inf


@subroutine
def _from_sort_key(key: int) -> float:
    return np.int64(convert_sort_key(key)).view(np.float64) + 0.0  # adding 0 turns −0 into 0


@subroutine
def sum_pairwise(terms: Floats) -> float:
    """Sum `terms`, overwriting them. The order is fixed, so the SIMD width cannot change a bit."""
    size = len(terms)
    while size > 1:
        half = size >> 1
        size -= half
        lane_stop = half - half % LANE_COUNT
        for i in range(0, lane_stop, LANE_COUNT):
            store_lanes(terms, i, add_lanes(load_lanes(terms, i), load_lanes(terms, size + i)))
        for i in range(lane_stop, half):
            terms[uint64(i)] += terms[uint64(size + i)]
    return terms[0]  # type: ignore[no-any-return]


@subroutine
def search_sorted(ascending: Floats, values: Floats, indices: Ints) -> None:
    """Set `indices[i]` to the last index of `ascending` whose entry is at most `values[i]`, or 0.

    The binary searches advance in lockstep, which avoids branch mispredictions and load stalls.
    """
    for i in range(len(values)):
        indices[i] = 0
    size = len(ascending)
    while size > 1:
        half = size >> 1
        upper_half = ascending[half:]
        for i in range(len(values)):
            indices[i] += half & -np.int64(upper_half[np.uint64(indices[i])] <= values[i])
        size -= half


@subroutine
def convert_wide_integers(
    data: Bytes, width: int, big_endian: bool, divisor: float, out: Floats
) -> None:
    """Fill `out` with two's complement integers of `width` bytes each, divided by `divisor`."""
    step = 1 if big_endian else -1
    for i in range(len(out)):
        offset = i * width + (0 if big_endian else width - 1)
        integer = np.int64(np.int8(data[offset]))
        multiplier = 1.0
        for _ in range(width - 1):
            offset += step
            byte = np.int64(data[np.uint64(offset)])
            if -_MAX_SHIFTED_INTEGER <= integer < _MAX_SHIFTED_INTEGER:
                integer = (integer << 8) | byte
            else:
                # A sticky bit represents the dropped bytes, so the result is rounded only once.
                integer |= byte != 0
                multiplier *= 256
        out[i] = integer * multiplier / divisor


@kernel
def convert_arrow_decimals(data: Bytes, width: int, divisor: float, out: Floats) -> None:
    """Fill `out` with little-endian integers of `width` bytes each, divided by `divisor`."""
    if width == 16:
        # The upper word of a decimal128 nearly always only extends the sign.
        words = data.view(np.int64)
        overflow_bits = 0
        for i in range(len(out)):
            out[i] = words[2 * i] / divisor
            overflow_bits |= words[2 * i + 1] ^ (words[2 * i] >> 63)
        if not overflow_bits:
            return
    convert_wide_integers(data, width, False, divisor, out)
