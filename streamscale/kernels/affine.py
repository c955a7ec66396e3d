"""(x − offset) / scale in one pass over memory, for dense arrays and for sparse matrices.

`transform/affine.py` selects and calls these kernels. `steps.apply_affine` is the general one.

`parameters` has a column for each feature, and the rows `OFFSET`, `SCALE` and `OUTPUT_BITS`.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import gil_holding_kernel, kernel, subroutine, uint64
from streamscale.model.array_types import Floats

OFFSET = 0
SCALE = 1
OUTPUT_BITS = 2  # the width of the result's float type

_FLOAT32_OVERFLOW_THRESHOLD = 2.0**128 - 2.0**103  # the least value that rounds to infinity


@kernel
def transform_dense(
    values: Any,
    parameters: Floats,
    run_length: int,
    out: Any,
    ranges: Any,
    range_counts: Any,
    output_bits: Any,
) -> bool:
    """Write the results for `values` to `out`, and return whether none is infinite.

    Both are flat arrays of whole rows, and a row has `run_length` values of each feature in turn.
    Unless `ranges` is None, its two rows are each feature's training minimum and maximum, and the
    values below and above those are added to the two rows of `range_counts`. Unless `output_bits`
    is None, features for which it is 32 are rounded to float32, whatever the type of `out`.

    numba removes the branches on None at compile time.
    """
    offsets = parameters[OFFSET]
    scales = parameters[SCALE]
    feature_count = len(offsets)
    row_length = feature_count * run_length
    # Comparing before the result is narrowed keeps all masks of a loop equally wide.
    limit = _FLOAT32_OVERFLOW_THRESHOLD if out.itemsize == 4 else np.inf
    infinite_count = 0
    for start in range(0, len(values) - row_length + 1, row_length):
        row = values[start:]
        results = out[start:]
        # One counter for both conditions keeps the loops cheap. The rare row is counted again.
        flagged_count = 0
        if run_length == 1:
            for feature in range(feature_count):
                x = np.float64(row[feature])
                y = _round_to_bits((x - offsets[feature]) / scales[feature], output_bits, feature)
                results[feature] = y
                is_flagged = abs(y) >= limit
                if ranges is not None:
                    is_flagged |= (x < ranges[0, feature]) | (x > ranges[1, feature])
                flagged_count += is_flagged
        else:
            for feature in range(feature_count):
                run = row[feature * run_length :]
                run_results = results[feature * run_length :]
                offset = offsets[feature]
                scale = scales[feature]
                if ranges is not None:
                    low = ranges[0, feature]
                    high = ranges[1, feature]
                for i in range(run_length):
                    x = np.float64(run[i])
                    y = _round_to_bits((x - offset) / scale, output_bits, feature)
                    run_results[i] = y
                    is_flagged = abs(y) >= limit
                    if ranges is not None:
                        is_flagged |= (x < low) | (x > high)
                    flagged_count += is_flagged
        if ranges is None:
            infinite_count += flagged_count
        elif flagged_count:
            for feature in range(feature_count):
                for i in range(feature * run_length, (feature + 1) * run_length):
                    range_counts[0, feature] += row[i] < ranges[0, feature]
                    range_counts[1, feature] += row[i] > ranges[1, feature]
                    infinite_count += abs(results[i]) == np.inf
    return infinite_count == 0


@gil_holding_kernel
def transform_dense_in_place(values: Floats, parameters: Floats) -> bool:
    """Call `transform_dense` in place, and round each feature to its `OUTPUT_BITS`.

    This entry point is for a few rows, where each argument and releasing the GIL would cost more
    than the arithmetic. It returns whether no result is infinite.
    """
    return transform_dense(values, parameters, 1, values, None, None, parameters[OUTPUT_BITS])


@subroutine
def _round_to_bits(y: float, output_bits: Any, feature: int) -> Any:
    if output_bits is None:
        return y
    return np.float32(y) if output_bits[feature] == 32 else y


@kernel
def transform_sparse(data: Any, indices: Any, scales: Floats, out: Any) -> bool:
    """Write each stored value of a CSR matrix, divided by its column's scale, to `out`.

    Returns False if one of `indices` is out of bounds, or a result is infinite.
    """
    infinite_count = 0
    for i in range(len(data)):
        if uint64(indices[i]) >= uint64(len(scales)):
            return False
        out[i] = np.float64(data[i]) / scales[uint64(indices[i])]
        infinite_count += abs(out[i]) == np.inf
    return infinite_count == 0
