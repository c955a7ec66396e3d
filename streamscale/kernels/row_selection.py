"""Converting decoded columns to blocks of the selected rows, with one run per column and group."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.jit.compiler import kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED, SINGLE, WEIGHTED
from streamscale.kernels.row_order import RowIndices
from streamscale.model.array_types import Floats, Ints, Records

type Indices = NDArray[np.uint32]

# Each entry has this many independent counters, called lanes. Consecutive codes are often equal,
# and each increment of a single counter would wait for the previous one.
_LANE_COUNT = 4


@kernel
def invert_permutation(destinations: RowIndices, row_order: Indices) -> None:
    """Set `row_order[destinations[row]]` to `row`, for each row whose destination is not -1.

    `row_order` needs one extra element at its end, which receives the excluded rows.
    """
    discard_index = uint64(len(row_order) - 1)
    for row in range(len(destinations)):
        row_order[min(uint64(destinations[row]), discard_index)] = row


@kernel
def build_group_runs(
    values: Floats,
    codes: Indices,
    value_bounds: Ints,
    column_ids: Ints,
    row_order: Indices,
    group_stops: Ints,
    group_ids: Ints,
    row_weights: Floats,
    out: Floats,
    runs: Records,
    counts: Indices,
) -> tuple[int, int, int]:
    """Write a run for each column and group, until the next column might not fit.

    A column with few distinct values yields each used value once, with its count. Any other
    yields a value for each row.

    Args:
        values: The decoded values. Column `c` has `values[codes[c, row]]` in a row.
        codes: An array of shape (columns, rows).
        value_bounds: Column `c` owns `values[value_bounds[c] : value_bounds[c + 1]]`. A greater
            code is a null.
        column_ids: The `column` field of each column's runs.
        row_order: The selected rows, sorted by group.
        group_stops: The end of each group in `row_order`.
        group_ids: The `slot` field of each group's runs.
        row_weights: A sample weight for each element of `row_order`, or an empty array.
        out: Receives the values in row 0, and their weights or counts in row 1.
        runs: Receives the RUN records.
        counts: Scratch space that is at least as long as `row_order`.

    Returns:
        The numbers of columns, values and runs that were written.
    """
    value_count = 0
    run_count = 0
    for column in range(len(codes)):
        if value_count + len(row_order) > out.shape[1] or run_count + len(group_stops) > len(runs):
            return column, value_count, run_count
        entries = values[value_bounds[column] : value_bounds[column + 1]]
        counter_count = _LANE_COUNT * (len(entries) + 1)
        is_counted = not len(row_weights) and counter_count * len(group_stops) <= len(row_order)
        if is_counted:
            run_type = REPEATED
        else:
            run_type = WEIGHTED if len(row_weights) else SINGLE
            _gather_rows(values, codes[column], row_order, out[0, value_count:])
            output_weights = out[1, value_count:]
            for index in range(len(row_weights)):
                output_weights[index] = row_weights[index]

        group_start = 0
        for group in range(len(group_stops)):
            rows = row_order[group_start : group_stops[group]]
            run_length = len(rows)
            null_count = 0
            if is_counted:
                entry_counts = counts[:counter_count]
                _count_codes(codes[column], rows, uint64(value_bounds[column]), entry_counts)
                run_length, null_count = _write_used_entries(
                    entries, entry_counts, out[0, value_count:], out[1, value_count:]
                )
            run = runs[run_count]
            run.start = value_count
            run.stop = value_count + run_length
            run.column = column_ids[column]
            run.slot = group_ids[group]
            run.kind = run_type
            run.nulls = null_count
            value_count += run_length
            run_count += 1
            group_start = group_stops[group]
    return len(codes), value_count, run_count


@subroutine
def _gather_rows(values: Floats, codes: Indices, rows: Indices, out: Floats) -> None:
    """Fill the start of `out` with `values[codes[rows]]`."""
    for index in range(len(rows)):
        out[index] = values[codes[rows[index]]]


@subroutine
def _count_codes(codes: Indices, rows: Indices, first_code: Any, counts: Indices) -> None:
    """Count `codes[rows] - first_code` in `counts`, which has `_LANE_COUNT` counters per entry.

    The last entry counts the nulls.
    """
    for index in range(len(counts)):
        counts[index] = 0
    null_entry = uint64(len(counts) // _LANE_COUNT - 1)
    step_count = uint64(len(rows) // _LANE_COUNT)
    for step in range(step_count):
        for lane in range(_LANE_COUNT):
            entry = min(
                codes[rows[step * uint64(_LANE_COUNT) + uint64(lane)]] - first_code, null_entry
            )
            counts[entry * uint64(_LANE_COUNT) + uint64(lane)] += np.uint32(1)
    for position in range(step_count * uint64(_LANE_COUNT), uint64(len(rows))):
        entry = min(codes[rows[position]] - first_code, null_entry)
        counts[entry * uint64(_LANE_COUNT)] += np.uint32(1)


@subroutine
def _write_used_entries(
    entries: Floats, counts: Indices, values: Floats, use_counts: Floats
) -> tuple[int, int]:
    """Write each of `entries` with nonzero `counts` to `values`, and its total to `use_counts`.

    `counts` comes from `_count_codes`. Return the number of entries written, and the null count.
    """
    used_count = 0
    total = 0
    for entry in range(len(entries) + 1):
        total = 0
        for lane in range(_LANE_COUNT):
            total += counts[uint64(entry * _LANE_COUNT + lane)]
        if entry < len(entries):
            values[uint64(used_count)] = entries[entry]
            use_counts[uint64(used_count)] = total
            used_count += total > 0  # an unused entry is overwritten, which avoids a branch
    return used_count, total
