"""Quickselect for many ranks at once, which is several times as fast as sorting for a few."""

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, kernel, subroutine, uint64
from streamscale.model.array_types import Floats, Ints

_MAX_STACK_DEPTH = 64
_GOLDEN_RATIO_FRACTION = 0.618_033_988_749_895


@kernel
def select_order_statistics(
    values: Floats, starts: Ints, stops: Ints, indices: Ints, results: Floats
) -> None:
    """Set `results[i]` to what `values[indices[i]]` would be if its slice of `values` were sorted.

    That slice is `starts[i] : stops[i]`. It must hold no NaN, and is reordered. `indices` ascend.
    """
    # The ends of the partitions that contain the previous index, with the innermost on top.
    stack = allocate_on_stack(_MAX_STACK_DEPTH, np.int64)
    depth = 0
    start = 0
    phase = 0.0
    for i in range(len(indices)):
        index = indices[i]
        if i == 0 or starts[i] != starts[i - 1]:
            start = starts[i]
            depth = 0
            stack[0] = stops[i]
        while stack[depth] <= index:
            start = stack[depth]
            depth -= 1
        stop = stack[depth]
        while start <= index and stop - start > 1:
            # An equidistributed position keeps the expected time linear for sorted values too.
            phase += _GOLDEN_RATIO_FRACTION
            phase -= int(phase)
            pivot = values[start + int(phase * (stop - start))]
            boundary = start + _partition(values[start:stop], pivot, False)
            if boundary == start:  # the pivot is the minimum, so its copies get their final indices
                start += _partition(values[start:stop], pivot, True)
            elif boundary <= index:
                start = boundary
            else:
                stop = boundary
                depth = min(depth + 1, _MAX_STACK_DEPTH - 1)
                stack[depth] = stop
        results[i] = values[index]


@subroutine
def _partition(values: Floats, pivot: float, includes_equal: bool) -> int:
    """Move the `values` below `pivot`, or up to it, to the front. Return their number."""
    below_count = 0
    for i in range(len(values)):
        value = values[i]  # every value is swapped, which avoids an unpredictable branch
        values[i] = values[uint64(below_count)]
        values[uint64(below_count)] = value
        below_count += (value < pivot) | (includes_equal & (value == pivot))
    return below_count
