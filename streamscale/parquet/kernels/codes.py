"""Aligning decoded pages with rows.

A code is an index into a batch's decoded values, so that `values[codes]` is the column. It serves
dictionary-encoded pages, PLAIN pages and nulls alike.
"""

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.error_messages import INDEX_OUT_OF_RANGE
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE
from streamscale.parquet.kernels.rle_decoding import (
    Indices,
    count_non_null,
    count_rle_values,
    decode_rle_values,
    drain_counter,
    is_index_page,
    locate_definition_levels,
    locate_indices,
    set_non_null_count,
)


@kernel
def write_codes(
    data: Bytes,
    pages: Records,
    chunks: Records,
    skip_counts: Ints,
    take_counts: Ints,
    null_codes: Ints,
    codes: Indices,
    level_buffer: Bytes,
    counts: Ints,
    lanes: Ints,
) -> None:
    """Fill `codes` with a code for each requested level, one chunk after another.

    Chunk `i` contributes `take_counts[i]` levels after its first `skip_counts[i]`, and its nulls
    get `null_codes[i]`. `decode_value_pages` must have run. `level_buffer` is scratch space for
    the levels of one page, and `counts` and `lanes` are zeroed scratch histograms.
    """
    chunk_index = -1
    remaining_skip = 0
    remaining_take = 0
    dictionary_start = 0
    entry_count = 0
    for page in pages:
        chunk = chunks[page.chunk]
        if page.chunk != chunk_index:
            chunk_index = page.chunk
            remaining_skip = skip_counts[chunk_index]
            remaining_take = take_counts[chunk_index]
        if page.kind == DICTIONARY_PAGE:
            dictionary_start = page.first
            entry_count = page.present
        if chunk.route != DECODE or page.kind == DICTIONARY_PAGE:
            continue
        skipped_levels = min(remaining_skip, page.count)
        page_codes = codes[: min(remaining_take, page.count - skipped_levels)]
        codes = codes[len(page_codes) :]
        remaining_skip -= skipped_levels
        remaining_take -= len(page_codes)

        max_definition = chunk.max_definition
        levels = level_buffer[: len(page_codes)]
        # If all levels of a flat page are decoded below, counting them here would read them twice.
        is_flat = max_definition == 1 and not chunk.max_repetition
        if not page.counted and not (is_flat and len(page_codes) == page.count):
            count_non_null(data, page, chunk, counts, lanes)
        non_null_count = len(page_codes)
        skipped_values = skipped_levels
        if not page.counted or page.present < page.count:
            start, stop, bit_width = locate_definition_levels(data, page, max_definition)
            decode_rle_values(data, start, stop, bit_width, levels, skipped_levels)
            non_null_count = _count_level(levels, max_definition)
            if not page.counted:
                null_count = _count_level(levels, int64(0))
                set_non_null_count(page, max_definition, non_null_count, null_count)
            count_rle_values(data, start, stop, bit_width, skipped_levels, counts, lanes)
            for level in range(max_definition):
                drain_counter(counts, lanes, level)
            skipped_values = drain_counter(counts, lanes, max_definition)

        null_count = len(page_codes) - non_null_count
        value_codes = page_codes[null_count:]
        if not is_index_page(page):
            first_code = page.first + skipped_values
            for index in range(non_null_count):
                value_codes[index] = first_code + index
        elif non_null_count:
            start, stop, bit_width = locate_indices(data, page)
            decode_rle_values(data, start, stop, bit_width, value_codes, skipped_values)
            _convert_indices_to_codes(value_codes, dictionary_start, entry_count)
        if null_count > 0:
            _insert_nulls(page_codes, null_count, levels, max_definition, null_codes[page.chunk])


@subroutine
def _count_level(levels: Bytes, level: int) -> int:
    """Return the number of `levels` that equal `level`."""
    total = 0
    target = np.uint8(level)
    for start in range(0, len(levels), 128):  # one-byte partial sums vectorize best
        block = levels[start : start + 128]
        block_total = np.uint8(0)
        for index in range(len(block)):
            block_total = np.uint8(block_total + (block[index] == target))
        total += int64(block_total)
    return total


@subroutine
def _convert_indices_to_codes(indices: Indices, dictionary_start: int, entry_count: int) -> None:
    """Add `dictionary_start` to `indices` in place, and validate them against `entry_count`."""
    max_index = np.uint32(0)
    shift = np.uint32(dictionary_start)
    for position in range(len(indices)):
        max_index = max(max_index, indices[position])
        indices[position] += shift
    if max_index >= entry_count:
        raise FormatError(INDEX_OUT_OF_RANGE)


@subroutine
def _insert_nulls(
    codes: Indices, null_count: int, levels: Bytes, max_definition: int, null_code: int
) -> None:
    """Move `codes[null_count:]` to the positions of non-null `levels`, and null-fill the others.

    The loop has no branch to mispredict. It requires `null_code` to exceed every other code.
    """
    source = uint64(null_count)
    last_index = uint64(len(codes) - 1)
    max_code = np.uint32(null_code)
    null_masks = allocate_on_stack(
        256, np.uint32
    )  # LLVM would turn a comparison back into a branch
    for level in range(len(null_masks)):
        null_masks[level] = 0 if level == max_definition else 0xFFFF_FFFF
    for index in range(len(codes)):
        codes[index] = min(codes[min(source, last_index)] | null_masks[levels[index]], max_code)
        source += uint64(levels[index] == max_definition)
