"""Duplicating a dictionary's entries per group, so that each group's copies can be scaled.

`indices` has the dictionary index of each row.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import kernel, uint64
from streamscale.kernels.row_order import RowIndices
from streamscale.model.array_types import Codes, Floats, Ints


@kernel
def shift_indices_by_group(indices: Any, group_ids: Codes, entry_count: int) -> None:
    """Renumber `indices` for a dictionary that repeats all `entry_count` entries for each group."""
    for row in range(len(indices)):
        indices[row] += group_ids[row] * entry_count


@kernel
def split_entries_by_group(
    indices: Any,
    destinations: RowIndices,
    group_stops: Ints,
    sorted_indices: Any,
    latest_copies: Any,
    source_indices: Any,
    max_copy_count: int,
) -> int:
    """Give each group a copy of only the entries that it uses, and renumber `indices` to match.

    Return the number of copies. If it would exceed `max_copy_count`, return 0 and leave `indices`
    unchanged.

    Args:
        destinations: The position of each row when the rows are sorted by group.
        group_stops: The stop position of each group's rows. It receives the stop of its copies.
        sorted_indices: A workspace with an item for each row.
        latest_copies: A zeroed workspace with an item for each old entry: 1 plus the index of its
            most recent copy.
        source_indices: Receives the old index of each copy. It must be longer than
            `max_copy_count` plus the number of old entries.
    """
    for row in range(len(indices)):
        sorted_indices[uint64(destinations[row])] = indices[row]
    copy_count = np.uint32(0)
    group_start = 0
    for group in range(len(group_stops)):
        first_copy = copy_count
        group_indices = sorted_indices[group_start : group_stops[group]]
        for i in range(len(group_indices)):  # branchless, because `is_new` is unpredictable
            old_index = group_indices[i]
            source_indices[copy_count] = old_index
            is_new = latest_copies[old_index] <= first_copy
            copy_count = np.uint32(copy_count + is_new)
            copy_number = max(latest_copies[old_index], np.uint32(copy_count * is_new))
            latest_copies[old_index] = copy_number
            group_indices[i] = copy_number
        if copy_count > max_copy_count:
            return 0
        group_start = group_stops[group]
        group_stops[group] = copy_count
    for row in range(len(indices)):
        indices[row] = sorted_indices[uint64(destinations[row])] - 1
    return int(copy_count)


@kernel
def copy_entries(
    entries: Floats,
    source_indices: Any,
    indices: Any,
    fills_nulls: bool,
    values: Floats,
    use_counts: Floats,
) -> None:
    """Store `entries[source_indices]` in `values`, and each copy's frequency in `use_counts`.

    The last of `entries` stands for null. Its copies count as unused, unless `fills_nulls`.
    """
    integer_counts = use_counts.view(np.int64)
    integer_counts[:] = 0
    for row in range(len(indices)):
        integer_counts[indices[row]] += 1
    null_index = len(entries) - 1
    for i in range(len(source_indices)):
        values[i] = entries[source_indices[i]]
        use_counts[i] = integer_counts[i] if fills_nulls or source_indices[i] < null_index else 0
