"""Heuristics that recognize a column's minimum or maximum as a sentinel for missing values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamscale.accumulators import sketches
from streamscale.diagnostics.profiles import ColumnProfile
from streamscale.model.array_types import Floats

# A gap is no evidence in a column with few distinct values, such as a rating. Small samples have
# few bins, so they need fewer.
MIN_BIN_COUNT = 3
_MIN_DISTINCT_VALUES = 10
_VALUES_PER_BIN = 20

_MIN_FREQUENT_FRACTION = 0.005
_MIN_FREQUENT_COUNT = 4
_COMMON_CODE_REASON = "is a common code"


def _list_common_codes() -> Floats:
    """Return the sorted values that commonly encode a missing value, such as −9999 and 99.9."""
    nines = [
        float(f"{'9' * integer_digits}.{'9' * fraction_digits}")
        for integer_digits in range(2, 10)
        for fraction_digits in range(4)
        if integer_digits + fraction_digits > 2
    ]
    # The no-data values of GDAL and netCDF.
    float_limits = [float(np.finfo(np.float32).max), float(np.finfo(np.float64).max), 15 * 2.0**119]
    integer_limits = [2**15 - 1, -(2**15), 2**16 - 1, 2**31 - 1, -(2**31), 2**32 - 1]
    magnitudes = np.array(nines + float_limits)
    codes = np.concatenate([magnitudes, -magnitudes, integer_limits])
    float32_codes = codes[abs(codes) < 1e4].astype(np.float32)
    return np.sort(np.append(codes, float32_codes))


_COMMON_CODES = _list_common_codes()


def is_common_code(values: Floats | float) -> Any:
    """Return whether each of `values` commonly encodes a missing value."""
    return _COMMON_CODES[np.searchsorted(_COMMON_CODES[:-1], values)] == values


def find_sentinels(profile: ColumnProfile) -> dict[float, str]:
    """Return each extreme of a scalar column that is probably a sentinel, with the evidence."""
    reasons = {}
    for extreme, opposite in ((profile.min, profile.max), (profile.max, profile.min)):
        with np.errstate(all="ignore"):
            if profile.sketch is None:
                reason = _find_reason_from_moments(profile, extreme, opposite)
            else:
                reason = _find_reason_from_sketch(profile, extreme, opposite)
        if reason:
            reasons[extreme] = reason
    return reasons


def _find_reason_from_moments(
    profile: ColumnProfile, extreme: float, opposite: float
) -> str | None:
    """Return why `extreme` seems to be a sentinel, if it does. `opposite` is the other extreme."""
    is_only_negative = extreme < 0 <= opposite
    is_far_from_mean = abs(extreme - profile.mean) > 3 * abs(opposite - profile.mean)
    is_bimodal = profile.std > 0.4 * abs(extreme - opposite)
    if is_common_code(extreme) and (is_only_negative or is_far_from_mean or is_bimodal):
        return _COMMON_CODE_REASON
    return None


def _find_reason_from_sketch(profile: ColumnProfile, extreme: float, opposite: float) -> str | None:
    """Return why `extreme` seems to be a sentinel, if it does. `opposite` is the other extreme.

    It must be a common code or a frequent round number, and be separated from the other values.
    """
    assert profile.sketch is not None
    side = int(extreme > opposite)  # 0 for the minimum, 1 for the maximum
    fraction = float(profile.sketch["extreme_fractions"][0, side])
    is_frequent = (
        fraction >= _MIN_FREQUENT_FRACTION
        and fraction * profile.finite_count >= _MIN_FREQUENT_COUNT
    )
    is_round_number = extreme.is_integer() and extreme == float(f"{extreme:.3g}")
    if not (is_common_code(extreme) or (is_frequent and is_round_number)):
        return None

    edges = sketches.get_inner_edges(profile.sketch, profile.column.moments[0])[side][0]
    other_values = edges[edges != extreme]
    if is_common_code(opposite):
        other_values = other_values[other_values != opposite]
    distances = sorted(set(abs(other_values - extreme)))  # np.unique would import numpy.ma
    if not distances:
        return None
    if is_common_code(extreme):
        is_separated = _is_code_separated(extreme, other_values[0], distances, is_frequent)
    elif len(distances) < _compute_min_distinct_count(profile.finite_count, fraction):
        is_separated = False
    else:
        is_separated = _is_number_separated(extreme, other_values[0], distances)
    if not is_separated:
        return None

    reason = _COMMON_CODE_REASON
    if is_frequent:
        decimals = 1 if fraction < 0.02 else 0
        reason = f"makes up about {fraction:.{decimals}%} of the values"
    return f"{reason}, and stands apart from the rest"


def _compute_min_distinct_count(value_count: int, extreme_fraction: float) -> float:
    """Return how many distinct bin edges a column needs for a gap to count as evidence."""
    other_count = value_count * (1 - extreme_fraction)
    # An extreme that is the majority takes most bins.
    max_required = _MIN_DISTINCT_VALUES * min(1.5 - extreme_fraction, 1)
    return max(min(other_count / _VALUES_PER_BIN, max_required), MIN_BIN_COUNT)


def _is_code_separated(
    code: float, other_min: float, distances: Sequence[float], is_frequent: bool
) -> bool:
    """Return whether a common code differs in sign from the other values, or is far from them.

    `distances` are the ascending distances from `code` to those values, whose minimum is
    `other_min`.
    """
    min_relative_gap = 0.1 if is_frequent else 1
    other_range = distances[-1] - distances[0]
    return code < 0 <= other_min or distances[0] > other_range * min_relative_gap


def _is_number_separated(number: float, other_min: float, distances: Sequence[float]) -> bool:
    """Apply a stricter form of `_is_code_separated` to a number that is no common code."""
    is_only_negative = number < 0 <= other_min
    if is_only_negative and number == -1:
        return other_min > 0  # −1, 0, 1, ... may be an ordinal scale
    gap = distances[0]
    next_gap = distances[1] - gap
    other_range = distances[-1] - gap
    return gap > 3 * next_gap and (is_only_negative or gap > 0.3 * other_range)
