"""Conversion between NumPy arrays and blocks, one cache-sized tile at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.numbers import allocate_array, as_readonly
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.row_order import transpose_matrix
from streamscale.model.array_types import Ints

type TileIndex = tuple[slice, slice, slice]

_TILE_VALUES = 1 << 18  # with smaller tiles, threads contend for the GIL
_MIN_TILE_ROWS = 64


def transpose_into(matrix: NDArray[Any], out: NDArray[Any]) -> None:
    """Set `out[:] = matrix.T`, with a faster kernel if both arrays allow it."""
    if min(matrix.shape) > 1 and is_float_matrix(matrix) and is_float_matrix(out):
        transpose_matrix(as_readonly(matrix), out)
    else:
        out[:] = matrix.T


def iter_tiles(
    values: NDArray[Any], column_indices: Ints, stat_indices: Ints
) -> Iterator[tuple[TileIndex, Blocks]]:
    """Yield the index of each tile of `values`, and a float64 copy that the next tile overwrites.

    Args:
        values: An array with the axes (outer, features, inner).
        column_indices: For each feature, the index of its column among the plans.
        stat_indices: For each feature, the index of its statistics within that column.
    """
    outer_size, feature_count, inner_size = values.shape
    # An odd multiple of 8 rows keeps the tile's columns from sharing cache sets.
    tile_row_count = max(_TILE_VALUES // feature_count, _MIN_TILE_ROWS) // 16 * 16 + 8
    outer_step = max(tile_row_count // inner_size, 1)
    outer_starts = range(0, outer_size, outer_step)
    inner_starts = range(0, inner_size, tile_row_count)

    buffer = np.empty(0)
    for outer, inner in product(outer_starts, inner_starts):
        index = np.s_[outer : outer + outer_step, :, inner : inner + tile_row_count]
        tile = values[index]
        if buffer.size != tile.size:
            buffer = allocate_array(feature_count, tile.size // feature_count)
            blocks = Blocks.from_matrix(buffer, column_indices, stat_indices)
        if inner_size == 1:
            transpose_into(tile[:, :, 0], buffer)
        else:
            buffer.reshape(feature_count, len(tile), -1)[:] = tile.swapaxes(0, 1)
        yield index, blocks


def write_tile(blocks: Blocks, out: NDArray[Any]) -> None:
    """Copy `blocks` from `iter_tiles` into `out`, the same tile of the output array."""
    outer_size, feature_count, inner_size = out.shape
    if inner_size == 1:
        transpose_into(blocks.values.reshape(feature_count, outer_size), out[:, :, 0])
    else:
        out[:] = blocks.values.reshape(feature_count, outer_size, inner_size).swapaxes(0, 1)


def is_float_matrix(matrix: NDArray[Any]) -> bool:
    """Return whether kernels can read `matrix` as it is: C-ordered, aligned float32 or float64."""
    is_float = matrix.dtype in (np.float64, np.float32)
    return is_float and matrix.flags.c_contiguous and matrix.flags.aligned
