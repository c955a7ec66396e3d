"""Kernels that reorder values between row order and group or column order.

A `destinations` array has each row's index in the new order, or -1 for a row that is excluded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.jit.compiler import int64, kernel, uint64
from streamscale.model.array_types import Bytes, Codes, Floats, Ints

type RowIndices = NDArray[np.signedinteger]
"""int32, unless there are too many rows for that."""


@kernel
def fill_nulls(values: Floats, validity_bitmap: Bytes, bit_offset: int) -> None:
    """Set `values` to NaN wherever the Arrow bitmap, read from `bit_offset`, has a zero."""
    bit_patterns = values.view(np.uint64)
    for i in range(len(values)):
        bit_index = uint64(bit_offset + i)
        is_valid = (validity_bitmap[bit_index >> uint64(3)] >> (bit_index & uint64(7))) & uint64(1)
        bit_patterns[i] |= is_valid - uint64(1)  # all ones is a NaN


@kernel
def assign_row_indices(is_selected: Bytes, destinations: RowIndices) -> int:
    """Fill `destinations` with consecutive indices for the selected rows, and return the count."""
    selected_count = 0
    for row in range(len(destinations)):
        increment = int64(is_selected[row] != 0)
        destinations[row] = selected_count | (increment - 1)  # -1 if excluded, without a branch
        selected_count += increment
    return selected_count


@kernel
def sort_rows(codes: Codes, ranks: Codes, stops: Ints, destinations: RowIndices) -> None:
    """Fill `destinations` by a stable counting sort on `ranks[codes[row]]`.

    `stops` must hold a zero for each rank, and receives the index at which each rank's rows end.
    """
    for row in range(len(codes)):
        destinations[row] = rank = ranks[uint64(codes[row])]
        stops[uint64(rank)] += 1
    start = 0
    for rank in range(len(stops)):
        row_count = stops[rank]
        stops[rank] = start
        start += row_count
    for row in range(len(codes)):
        rank = destinations[row]
        destinations[row] = stops[uint64(rank)]
        stops[uint64(rank)] += 1


@kernel
def scatter_rows(matrix: Floats, destinations: RowIndices, permuted: Floats) -> None:
    """Set `permuted[position, destinations[row]] = matrix[row, position]` for the selected rows.

    The loop follows the row order, so that each group is written as one sequential stream.
    """
    for position in range(len(permuted)):
        for row in range(len(destinations)):
            if destinations[row] >= 0:
                permuted[position, uint64(destinations[row])] = matrix[row, position]


@kernel
def gather_rows(permuted: Floats, destinations: RowIndices, matrix: Floats) -> None:
    """Copy `permuted` back into `matrix`. This is the inverse of `scatter_rows`."""
    for position in range(len(permuted)):
        for row in range(len(destinations)):
            if destinations[row] >= 0:
                matrix[row, position] = permuted[position, uint64(destinations[row])]


@kernel
def transpose_matrix(matrix: Any, out: Any) -> None:
    """Set `out[:] = matrix.T`, eight columns at a time so that full cache lines are read."""
    row_count = uint64(matrix.shape[0])
    column_count = uint64(matrix.shape[1])
    for band in range(column_count >> uint64(3)):
        for row in range(row_count):
            for i in range(8):
                out[band * uint64(8) + uint64(i), row] = matrix[row, band * uint64(8) + uint64(i)]
    for row in range(row_count):
        for column in range(column_count & ~uint64(7), column_count):
            out[column, row] = matrix[row, column]
