"""Decoding repetition and definition levels, and finding where the rows of a list column start."""

import numpy as np

from streamscale.jit.compiler import int64, kernel
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE
from streamscale.parquet.kernels.rle_decoding import (
    decode_rle_values,
    find_zero_bits,
    locate_definition_levels,
    locate_repetition_levels,
)


@kernel
def write_definition_levels(data: Bytes, pages: Records, chunks: Records, out: Bytes) -> None:
    """Decode the levels of the data pages of chunks whose route is DECODE, in order."""
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE or page.kind == DICTIONARY_PAGE:
            continue
        levels = out[: page.count]
        out = out[page.count :]
        if chunk.max_repetition:
            locate_repetition_levels(data, page)
        if chunk.max_definition:
            start, stop, bit_width = locate_definition_levels(data, page, chunk.max_definition)
            decode_rle_values(data, start, stop, bit_width, levels)
        else:
            levels[:] = np.uint8(0)


@kernel
def write_row_starts(data: Bytes, pages: Records, row_starts: Ints) -> int:
    """Fill `row_starts` with the index of each row's first level, followed by the level count.

    `pages` belong to one list column. Return the number of rows that start in them. The result is
    incomplete unless `row_starts` is longer than that.
    """
    level_count = int64(0)
    row_count = int64(0)
    for page in pages:
        if page.kind != DICTIONARY_PAGE:
            start, stop = locate_repetition_levels(data, page)
            level_indices = range(level_count, level_count + page.count)
            row_count = find_zero_bits(data, start, stop, level_indices, row_starts, row_count)
            level_count += page.count
    row_starts[min(row_count, len(row_starts) - 1)] = level_count
    return row_count
