"""Kernels that count values into bins: for the power transform and the report."""

import math

import numpy as np

from streamscale.jit.compiler import kernel
from streamscale.kernels.blocks import REPEATED
from streamscale.kernels.floats import to_bits
from streamscale.model.array_types import Floats, Ints, Records

# The index of a power sum's bucket is the exponent and the top four mantissa bits of a float from
# BUCKET_ORIGIN to 0.5, so there are 16 buckets per octave.
BUCKET_ORIGIN = 2.0**-24
BUCKET_SHIFT = 48
BUCKET_COUNT = 23 * 16 + 1

# A report's histogram counts the values from `low` to `high`, in equal bins from `start` to `stop`.
AXIS = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("start", np.float64),
        ("stop", np.float64),
        ("bin_count", np.int64),
        ("offset", np.int64),  # of its counters
    ]
)
# The indices among one axis's counters.
BELOW_INDEX = 0
ABOVE_INDEX = 1
FIRST_BIN_INDEX = 2


@kernel
def update_power_sums(
    values: Floats, weights: Floats, runs: Records, breakpoints: Floats, sums: Floats
) -> None:
    """Sum the powers 0 to 3 of each value's relative position in its bucket.

    Values are converted to signed logarithms. `breakpoints[stat_index]` holds their minimum, the
    point of their range nearest to 0, and their maximum, which bound two segments. Buckets are
    narrowest at both ends of a segment, where a large exponent magnifies errors most. `sums` has
    the axes statistic, segment, nearer end, bucket and power.
    """
    for run in runs:
        for i in range(run.start, run.stop):
            if not abs(values[i]) < np.inf:
                continue
            signed_log = math.copysign(math.log1p(abs(values[i])), values[i])
            segment = int(signed_log >= breakpoints[run.slot, 1])
            low = breakpoints[run.slot, segment]
            high = breakpoints[run.slot, segment + 1]
            fraction = 0.0
            if high > low:
                fraction = min(max((signed_log - low) / (high - low), 0.0), 1.0)
            bits = to_bits(min(fraction, 1 - fraction) + BUCKET_ORIGIN) - to_bits(BUCKET_ORIGIN)
            position = (bits & ((1 << BUCKET_SHIFT) - 1)) / (1 << BUCKET_SHIFT)
            bucket = sums[run.slot, segment, int(fraction > 0.5), bits >> BUCKET_SHIFT]
            term = weights[i] if run.kind == REPEATED else 1.0
            for degree in range(4):
                bucket[degree] += term
                term *= position


@kernel
def update_histograms(
    values: Floats, weights: Floats, runs: Records, axes: Records, counts: Ints
) -> None:
    """Count each run's values into the counters of `axes[run.column]`. NaN is skipped."""
    for run in runs:
        axis = axes[run.column]
        axis_counts = counts[axis.offset :]
        low = axis.low
        high = axis.high
        last_bin = axis.bin_count - 1
        # The values are halved because `stop - start` may overflow.
        half_start = axis.start / 2
        half_width = axis.stop / 2 - half_start
        for i in range(run.start, run.stop):
            value = values[i]
            repeat_count = int(weights[i]) if run.kind == REPEATED else 1
            if low <= value <= high:
                position = (value / 2 - half_start) / half_width * axis.bin_count
                bin_index = int(min(position, last_bin)) if position > 0 else 0
                axis_counts[FIRST_BIN_INDEX + bin_index] += repeat_count
            elif value < low:
                axis_counts[BELOW_INDEX] += repeat_count
            elif value > high:
                axis_counts[ABOVE_INDEX] += repeat_count
