"""Rebuilding the definition levels and indices of data pages that gain or lose nulls.

`pages` and `chunks` are PAGE and CHUNK records. A value that is to become null is a NaN with the
bit pattern NULL_MARKER_BITS. Each level has a code, which is the index of its value among the
decoded values.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import gil_holding_kernel, int64, kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED
from streamscale.model.array_types import Bytes, Floats, Ints, Records
from streamscale.parquet.kernels.records import (
    DATA_PAGE_V2,
    DECODE,
    DICTIONARY_PAGE,
    NULL_MARKER_BITS,
    PLAIN,
    RLE,
)
from streamscale.parquet.kernels.rle_decoding import Indices, is_index_page
from streamscale.parquet.kernels.rle_encoding import (
    compute_bit_width,
    compute_run_capacity,
    write_indices,
    write_runs,
)
from streamscale.parquet.kernels.thrift import copy_bytes

_LENGTH_PREFIX_BYTES = 4  # in a version 1 page, levels follow their length in bytes


@kernel
def mark_nulls(values: Floats, weights: Floats, runs: Records, was_nan: Bytes) -> None:
    """Store the null marker in each value of `runs` that the transform changed to NaN.

    `was_nan` tells which `values` were NaN before it. A marked dictionary entry gets weight 0.
    """
    for run in runs:
        run_values = values[run.start : run.stop]
        run_was_nan = was_nan[run.start : run.stop]
        value_bits = run_values.view(np.int64)
        for i in range(len(run_values)):
            # An input NaN that has the marker's bits gets its lowest bit flipped, to stay a NaN.
            unmarked_bits = value_bits[i] ^ (value_bits[i] == NULL_MARKER_BITS)
            becomes_null = np.isnan(run_values[i]) and not run_was_nan[i]
            value_bits[i] = NULL_MARKER_BITS if becomes_null else unmarked_bits
        if run.kind == REPEATED:
            for i in range(len(run_values)):
                weights[run.start + i] *= value_bits[i] != NULL_MARKER_BITS


@kernel
def select_chunks_to_rebuild(
    pages: Records, chunks: Records, values: Floats, is_selected: Bytes
) -> None:
    """Set `is_selected` for each chunk whose levels change, given its transformed `values`."""
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE or is_selected[page.chunk]:
            continue
        has_new_levels = chunk.becomes_optional
        if chunk.fills_nulls and page.present < page.count:
            has_new_levels = 1
        if chunk.adds_nulls and not is_index_page(page):
            value_bits = values[page.first : page.first + page.present].view(np.int64)
            for i in range(len(value_bits)):
                has_new_levels |= value_bits[i] == NULL_MARKER_BITS
        is_selected[page.chunk] = has_new_levels


@gil_holding_kernel
def compute_rebuild_capacity(pages: Records, chunks: Records) -> int:
    """Return an upper bound on the number of bytes that `rebuild_pages` writes."""
    capacity = 0
    dictionary_chunk = -1
    for page in pages:
        if page.kind == DICTIONARY_PAGE:
            dictionary_chunk = page.chunk
            continue
        level_bit_width = compute_bit_width(chunks[page.chunk].max_definition + 1)
        capacity += page.repetition_size + page.prefix
        capacity += compute_run_capacity(page.count, level_bit_width)
        keeps_indices = is_index_page(page) and dictionary_chunk == page.chunk
        capacity += compute_run_capacity(page.count, 32 if keeps_indices else 64)
    return capacity


@kernel
def rebuild_pages(
    data: Bytes,
    pages: Records,
    chunks: Records,
    values_offset: int,
    levels: Bytes,
    codes: Indices,
    null_code: int,
    fills: Records,
    out_offset: int,
) -> int:
    """Give each data page new levels, and new indices or values. Return the next free offset.

    A page keeps dictionary encoding if its dictionary is among `pages`. Otherwise its values are
    gathered in row order, and `encode_values` must follow.

    Args:
        values_offset: The offset in `data` of the transformed float64 values.
        levels: The definition levels of all data pages, concatenated. They are overwritten.
        codes: The code for each of `levels`. They are overwritten.
        null_code: The code of a null. The value at that index is set to each chunk's fill value.
        fills: A NULL_FILL for each chunk. Its `uses` is increased by the number of filled nulls.
        out_offset: The offset in `data` at which to write.
    """
    values = data[values_offset : len(data) & ~7].view(np.float64)
    dictionary_chunk = int64(-1)
    first_entry_code = int64(-1)
    entry_count = int64(-1)
    for page in pages:
        if page.kind == DICTIONARY_PAGE:
            dictionary_chunk = page.chunk
            first_entry_code = page.first
            entry_count = page.present
            continue
        chunk = chunks[page.chunk]
        fill = fills[page.chunk]
        page_levels = levels[: page.count]
        levels = levels[page.count :]
        page_codes = codes[: page.count]
        codes = codes[page.count :]

        values[null_code] = fill.value
        max_level = chunk.max_definition + chunk.becomes_optional
        if chunk.adds_nulls:
            value_bits = values.view(np.int64)
            _add_nulls(page_levels, page_codes, value_bits, chunk.max_definition, max_level)
        elif chunk.fills_nulls:
            _fill_nulls(page_levels, max_level)
        old_value_count = page.present
        page.present = _drop_null_codes(page_codes, page_levels, max_level)
        page_codes = page_codes[: page.present]
        fill.uses += max(page.present - old_value_count, 0)

        if page.present != old_value_count or chunk.becomes_optional:
            out_offset = _write_levels(data, page, page_levels, max_level, out_offset)
        else:
            encoded_levels = data[page.body : page.body + page.prefix]
            page.body = out_offset
            out_offset = copy_bytes(encoded_levels, data, out_offset)

        if dictionary_chunk == page.chunk and is_index_page(page):
            # `null_code` lies beyond the dictionary, so `min` maps it to the appended fill entry.
            base_code = np.uint32(first_entry_code)
            fill_index = np.uint32(entry_count)
            for i in range(len(page_codes)):
                page_codes[i] = min(page_codes[i] - base_code, fill_index)
            out_offset = write_indices(data, page, page_codes, entry_count + fill.is_entry)
        else:
            page.encoding = PLAIN
            page.first = (out_offset - values_offset + 7) >> 3
            page_values = values[page.first : page.first + len(page_codes)]
            for i in range(len(page_codes)):
                page_values[i] = values[page_codes[i]]
            out_offset = values_offset + 8 * (page.first + len(page_codes))
    return out_offset


@subroutine
def _add_nulls(
    levels: Bytes, codes: Indices, value_bits: Ints, old_max_level: int, new_max_level: int
) -> None:
    """Change each `old_max_level` to `new_max_level`, or to one less for a value marked null."""
    for i in range(len(levels)):
        new_level = new_max_level - (value_bits[codes[i]] == NULL_MARKER_BITS)
        levels[i] = new_level if levels[i] == old_max_level else levels[i]


@subroutine
def _fill_nulls(levels: Bytes, max_level: int) -> None:
    """Raise the level of each null leaf to `max_level`. A null parent keeps its level."""
    null_level = np.uint8(max_level - 1)
    for i in range(len(levels)):
        levels[i] += levels[i] == null_level


@subroutine
def _drop_null_codes(codes: Indices, levels: Bytes, max_level: int) -> int:
    """Move the codes whose level is `max_level` to the front, and return their number."""
    min_level = np.uint8(max_level)
    for i in range(len(levels)):
        min_level = min(min_level, levels[i])
    if min_level == max_level:
        return len(codes)
    value_count = uint64(0)
    for i in range(len(levels)):
        codes[value_count] = codes[i]
        value_count += uint64(levels[i] == max_level)
    return int64(value_count)


@subroutine
def _write_levels(data: Bytes, page: Any, levels: Bytes, max_level: int, offset: int) -> int:
    """Copy the page's repetition levels to `offset`, and append the definition `levels`.

    Update `page` to refer to them, and return the offset after them, where its values belong.
    """
    bit_width = compute_bit_width(max_level)
    if page.kind == DATA_PAGE_V2:  # the levels precede the body
        repetition_levels = data[page.levels : page.levels + page.repetition_size]
        start = copy_bytes(repetition_levels, data, offset)
        stop = write_runs(levels, bit_width, data, start)
        page.levels = offset
        page.body = stop
        page.definition_size = stop - start
        page.nulls = page.count - page.present
    else:  # the levels are the start of the body
        repetition_levels = data[page.body : page.body + page.repetition_prefix]
        length_offset = copy_bytes(repetition_levels, data, offset)
        start = length_offset + _LENGTH_PREFIX_BYTES
        stop = write_runs(levels, bit_width, data, start)
        for i in range(_LENGTH_PREFIX_BYTES):
            data[length_offset + i] = (stop - start) >> (8 * i)
        page.body = offset
        page.prefix = stop - offset
        page.level_encoding = RLE
    return stop
