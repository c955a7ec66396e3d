"""Rounding a decimal number to the nearest float64.

The method is that of Lemire's "Number Parsing at a Gigabyte per Second" (2021). Mushtak and Lemire
(2023) proved that its 128-bit powers suffice for every mantissa of up to 19 digits.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import int64, subroutine, uint64
from streamscale.jit.intrinsics import (
    count_leading_zeros,
    force_inlining,
    multiply_high,
)

# With these exponents, every mantissa gives a float64 that is neither subnormal nor infinite.
_MIN_EXPONENT = -307
_MAX_EXPONENT = 288
_MAX_EXACT_EXPONENT = 22  # 10**22 is the largest power of ten that float64 represents
_MAX_EXACT_MANTISSA = 2**53
_EXACT_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_EXACT_EXPONENT + 1)])
_FRACTION_BITS = 52
_EXPONENT_BIAS = 1023
_GUARD_BITS = 9  # those of a 63-bit product that lie below the float's 53 and the rounding bit
_LOG2_OF_TEN = 217_706  # with 16 fractional bits


def _normalize_power_of_five(exponent: int) -> tuple[int, int]:
    """Return the upper and the lower word of the 128 most significant bits of `5**exponent`."""
    power = 5 ** abs(exponent)
    if exponent >= 0:
        bits = (power << 128) >> power.bit_length()
    else:
        bits = (1 << (power.bit_length() + 127)) // power
        if power < 2**64:  # rounded up, so that a product that is exact stays exact
            bits += 1
    return bits >> 64, bits % 2**64


_POWERS_OF_FIVE = np.array(
    list(map(_normalize_power_of_five, range(_MIN_EXPONENT, _MAX_EXPONENT + 1))), np.uint64
)


@subroutine
def round_decimal(mantissa: Any, exponent: int) -> float:
    """Return the uint64 `mantissa` times `10**exponent`, or NaN for an extreme `exponent`."""
    force_inlining()
    if mantissa <= uint64(_MAX_EXACT_MANTISSA) and -_MAX_EXACT_EXPONENT <= exponent <= 0:
        # Both operands are exact, so the division is the only rounding.
        return int64(mantissa) / float(_EXACT_POWERS_OF_TEN[uint64(-exponent)])
    if not mantissa:
        return 0.0
    if not _MIN_EXPONENT <= exponent <= _MAX_EXPONENT:
        return np.nan
    return _multiply_by_power_of_ten(mantissa, exponent)


@subroutine
def _multiply_by_power_of_ten(mantissa: Any, exponent: int) -> float:
    zero_count = count_leading_zeros(mantissa)
    mantissa <<= uint64(zero_count)
    power_index = uint64(exponent - _MIN_EXPONENT)
    upper = multiply_high(mantissa, _POWERS_OF_FIVE[power_index, 0])
    lower = mantissa * _POWERS_OF_FIVE[power_index, 0]
    guard_mask = uint64((1 << _GUARD_BITS) - 1)
    if upper & guard_mask == guard_mask:  # only then can a carry change the result
        correction = multiply_high(mantissa, _POWERS_OF_FIVE[power_index, 1])
        lower += correction
        upper += uint64(lower < correction)

    top_bit = upper >> uint64(63)
    shift = top_bit + uint64(_GUARD_BITS)
    bits = int64(upper >> shift)  # 53 bits and the rounding bit
    # Only with these exponents can a number lie exactly halfway between two floats.
    is_tie = -4 <= exponent <= 23 and lower <= uint64(1) and uint64(bits) << shift == upper
    if is_tie and bits & 3 == 1:
        bits -= 1
    bits = (bits + 1) >> 1

    binary_exponent = (_LOG2_OF_TEN * exponent >> 16) + 63 + int64(top_bit) - zero_count
    # The leading bit adds 1 to the exponent field, or 2 if the rounding has carried.
    bits += (binary_exponent + _EXPONENT_BIAS - 1) << _FRACTION_BITS
    return np.int64(bits).view(np.float64)
