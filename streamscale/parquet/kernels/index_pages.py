"""Writing the data pages of a flat column whose dictionary is already known."""

from typing import Any

from streamscale.jit.compiler import int64, kernel, uint64
from streamscale.model.array_types import Bytes, Codes, Records
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.kernels.rle_encoding import write_indices, write_runs

LEVEL_SIZE_BYTES = 4


@kernel
def write_index_page(
    data: Bytes,
    pages: Records,
    codes: Any,
    index_by_code: Codes,
    entry_count: int,
    is_valid: Bytes,
    indices: Indices,
) -> int:
    """Write the body of `pages[0]`, a version 1 page with a nullable row for each of `codes`.

    `index_by_code` has an index into a dictionary of `entry_count` entries, or -1 for a null.
    `is_valid` and `indices` are workspaces as long as `codes`. Return the offset after the body.
    """
    has_null = False
    for index in index_by_code:
        has_null |= index < 0
    value_count = uint64(len(codes))
    if has_null:
        value_count = uint64(0)
        for row in range(len(codes)):
            index = index_by_code[codes[row]]
            is_valid[row] = index >= 0
            indices[value_count] = index
            value_count += uint64(index >= 0)
    else:
        is_valid[:] = 1
        for row in range(len(codes)):
            indices[row] = index_by_code[codes[row]]

    page = pages[0]
    page.count = len(codes)
    page.present = value_count
    levels_start = page.body + LEVEL_SIZE_BYTES
    levels_size = write_runs(is_valid, int64(1), data, levels_start) - levels_start
    for i in range(LEVEL_SIZE_BYTES):
        data[page.body + i] = levels_size >> 8 * i
    page.prefix = LEVEL_SIZE_BYTES + levels_size
    return write_indices(data, page, indices[: page.present], entry_count)
