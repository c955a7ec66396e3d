"""Kernels that check values against limits: the training range, a step's domain, a float type.

`row_offsets` and `table` hold each column's limits, in the layout that `kernels.steps` describes.
"""

import numpy as np

from streamscale.jit.compiler import kernel, subroutine
from streamscale.kernels.blocks import REPEATED, SINGLE, select_run_values
from streamscale.kernels.floats import find_finite_extremes, to_bits
from streamscale.model.array_types import Floats, Ints, Records

_MAX_FLOAT64 = float(np.finfo(np.float64).max)
_FLOAT16_OVERFLOW_THRESHOLD = 65520.0  # the least value that float16 rounds to infinity
_MIN_NORMAL_FLOAT16 = 2.0**-14
_MIN_SUBNORMAL_FLOAT16 = 2.0**-24
_FLOAT16_DROPPED_BITS = 52 - 10  # of float64's mantissa


@kernel
def count_out_of_range(
    values: Floats, weights: Floats, runs: Records, row_offsets: Ints, table: Floats, counts: Ints
) -> bool:
    """Add each column's values that are below its range, above it, or infinite to `counts`.

    A row of `table` is a minimum and a maximum. Returns whether any value is infinite.
    """
    has_infinity = False
    for run in runs:
        x, row = select_run_values(values, run, row_offsets)
        low = max(table[row, 0], -_MAX_FLOAT64)
        high = min(table[row, 1], _MAX_FLOAT64)
        minimum, maximum, is_finite = find_finite_extremes(x)
        if is_finite and not (minimum < low or maximum > high):
            continue
        below_count = 0
        above_count = 0
        infinite_count = 0
        for i in range(len(x)):
            repeat_count = int(weights[run.start + i]) if run.kind == REPEATED else 1
            below_count += repeat_count * ((x[i] < low) & (x[i] > -np.inf))
            above_count += repeat_count * ((x[i] > high) & (x[i] < np.inf))
            infinite_count += repeat_count * (abs(x[i]) == np.inf)
        counts[run.column, 0] += below_count
        counts[run.column, 1] += above_count
        counts[run.column, 2] += infinite_count
        has_infinity |= infinite_count > 0
    return has_infinity


@kernel
def find_run_outside_domain(
    values: Floats, weights: Floats, runs: Records, row_offsets: Ints, table: Floats
) -> int:
    """Return the index of the first run with a value not above its bound in `table`, or −1.

    Values with a weight of 0, such as unused entries of a dictionary, are ignored.
    """
    for run_index, run in enumerate(runs):
        x, row = select_run_values(values, run, row_offsets)
        lower_bound = table[row, 0]
        outside_count = 0
        for i in range(len(x)):
            outside_count += x[i] <= lower_bound
        if outside_count == 0:
            continue
        for i in range(len(x)):
            if x[i] <= lower_bound and (run.kind == SINGLE or weights[run.start + i] > 0):
                return run_index
    return -1


@kernel
def round_to_output_width(values: Floats, runs: Records, output_bits: Ints) -> bool:
    """Round each column, in place, to floats of `output_bits[column]` bits.

    Returns whether any value is then infinite.
    """
    infinite_count = 0
    for run in runs:
        x = values[run.start : run.stop]
        if output_bits[run.column] == 32:
            for i in range(len(x)):
                x[i] = np.float32(x[i])
        elif output_bits[run.column] == 16:
            for i in range(len(x)):
                x[i] = _round_to_float16(x[i])
        for i in range(len(x)):
            infinite_count += abs(x[i]) == np.inf
    return infinite_count > 0


@subroutine
def _round_to_float16(value: float) -> float:
    """Return the nearest float16. numba lacks the type, and a cast via float32 rounds twice."""
    if abs(value) < _MIN_NORMAL_FLOAT16:
        multiple: float = np.rint(value / _MIN_SUBNORMAL_FLOAT16)
        return multiple * _MIN_SUBNORMAL_FLOAT16
    if not abs(value) < _FLOAT16_OVERFLOW_THRESHOLD:
        return value * np.inf
    bits = to_bits(value)
    is_odd = (bits >> _FLOAT16_DROPPED_BITS) & 1
    bits += (1 << (_FLOAT16_DROPPED_BITS - 1)) - 1 + is_odd  # ties round to even
    return np.int64(bits >> _FLOAT16_DROPPED_BITS << _FLOAT16_DROPPED_BITS).view(np.float64)
