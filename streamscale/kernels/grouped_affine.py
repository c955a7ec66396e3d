"""(x − offset) / scale with each row's own group, which saves sorting the rows by group."""

import numpy as np

from streamscale.jit.compiler import kernel, uint64
from streamscale.model.array_types import Codes, Floats, Ints


@kernel
def transform_grouped_rows(
    values: Floats,
    group_ids: Codes,
    parameters: Floats,
    ranges: Floats,
    is_float32: bool,
    range_counts: Ints,
) -> int:
    """Transform `values` in place up to the first infinite result, and return how many that are.

    For each group, `parameters` has the offset and the scale, and `ranges` has the training minimum
    and maximum. The values below and above those are added to the first two `range_counts`.
    """
    below_count = 0
    above_count = 0
    row_count = 0
    for row in range(len(values)):
        x = values[row]
        group_id = uint64(group_ids[row])
        y = (x - parameters[group_id, 0]) / parameters[group_id, 1]
        if is_float32:
            y = np.float64(np.float32(y))
        if abs(y) == np.inf:
            break
        values[row] = y
        below_count += x < ranges[group_id, 0]
        above_count += x > ranges[group_id, 1]
        row_count += 1
    range_counts[0] += below_count
    range_counts[1] += above_count
    return row_count
