"""Decoding page bodies to floats, and counting the uses of dictionary entries."""

from typing import Any

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED, SINGLE
from streamscale.kernels.floats import convert_wide_integers
from streamscale.model.array_types import Bytes, Floats, Ints, Records
from streamscale.parquet.kernels.error_messages import (
    DICTIONARY_NOT_FIRST,
    ENCODING_MISMATCH,
    INDEX_OUT_OF_RANGE,
    TOO_FEW_VALUES,
)
from streamscale.parquet.kernels.records import (
    BIG_ENDIAN,
    DECODE,
    DICTIONARY_PAGE,
    PLAIN,
    PLAIN_DICTIONARY,
    REAL,
    SIGNED,
    TEXT,
)
from streamscale.parquet.kernels.rle_decoding import (
    LANE_STRIDE,
    MAX_UNCHECKED_BITS,
    Indices,
    count_non_null,
    count_rle_values,
    decode_rle_values,
    drain_counter,
    is_index_page,
    locate_indices,
)

_FLOAT16_MIN_NORMAL_BITS = 0x0400
_FLOAT16_INFINITY_BITS = 0x7C00


@subroutine
def convert_to_float64(data: Bytes, chunk: Any, out: Floats) -> None:
    """Fill `out` from the PLAIN values at the start of `data`, which have the type of `chunk`."""
    data = data[: len(out) * chunk.width]
    if chunk.storage == BIG_ENDIAN:
        convert_wide_integers(data, chunk.width, True, chunk.divisor, out)
        return
    if chunk.width == 8:
        if chunk.storage == REAL:
            cast_array(data.view(np.float64), out)
        elif chunk.storage == SIGNED:
            cast_array(data.view(np.int64), out)
        else:
            cast_array(data.view(np.uint64), out)
    elif chunk.width == 2:
        _convert_float16(data.view(np.uint16), out)
    elif chunk.width == 1:
        cast_array(data, out)
    elif chunk.storage == REAL:
        cast_array(data.view(np.float32), out)
    elif chunk.storage == SIGNED:
        cast_array(data.view(np.int32), out)
    else:
        cast_array(data.view(np.uint32), out)
    divisor = chunk.divisor
    if divisor != 1:
        for index in range(len(out)):
            out[index] /= divisor


@subroutine
def _convert_values(data: Bytes, chunk: Any, out: Any) -> None:
    """Do the same as `convert_to_float64`, or copy the values if they and `out` are float32."""
    if out.itemsize == 4:
        cast_array(data[: 4 * len(out)].view(np.float32), out)
    else:
        convert_to_float64(data, chunk, out.view(np.float64))


@subroutine
def _convert_float16(bit_patterns: Any, out: Floats) -> None:
    """Fill `out` from float16 values given as uint16 `bit_patterns`. numba has no float16."""
    for index in range(len(out)):
        magnitude = int64(bit_patterns[index]) & 0x7FFF
        # Shift the exponent and mantissa to their float64 positions, and adjust the exponent bias.
        value: Any = np.int64((magnitude << 42) + ((1023 - 15) << 52)).view(np.float64)
        if magnitude < _FLOAT16_MIN_NORMAL_BITS:
            value = magnitude * 2.0**-24
        if magnitude >= _FLOAT16_INFINITY_BITS:
            value = np.inf if magnitude == _FLOAT16_INFINITY_BITS else np.nan
        out[index] = -value if bit_patterns[index] >> 15 else value


@subroutine
def cast_array(source: Any, out: Any) -> None:
    """Fill `out` from the start of `source`, casting each element to the dtype of `out`."""
    for index in range(len(out)):
        out[index] = source[index]


@kernel
def decode_value_pages(
    data: Bytes,
    pages: Records,
    chunks: Records,
    values: Floats,
    runs: Records,
    workspace: Bytes,
    counts: Ints,
    lanes: Ints,
) -> tuple[int, int]:
    """Decode each dictionary page and PLAIN page into `values`, and describe it in `runs`.

    Only chunks whose route is DECODE are read. Strings get positions in `values`, but are not
    written to it. In a chunk that has `drops_dictionary`, the dictionary page gets no run, and
    each page of indices is decoded to its values and labeled as PLAIN.

    `workspace` has 8 bytes for each value and dropped entry. `counts` and `lanes` are zeroed
    scratch histograms. Return the value count and the run count.
    """
    run_count = 0
    value_count = 0
    chunk_index = -1
    has_dictionary = False
    entry_count = 0
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE:
            continue
        is_dictionary = page.kind == DICTIONARY_PAGE
        if page.chunk != chunk_index:
            chunk_index = page.chunk
            has_dictionary = is_dictionary
        elif is_dictionary:
            raise FormatError(DICTIONARY_NOT_FIRST)
        has_indices = is_index_page(page)
        if has_indices and not has_dictionary:
            raise FormatError("a dictionary-encoded page has no dictionary page")
        if has_indices and not chunk.drops_dictionary:
            continue
        if not has_indices and page.encoding != PLAIN and page.encoding != PLAIN_DICTIONARY:
            raise FormatError(ENCODING_MISMATCH)

        if is_dictionary:
            page.present = page.count
        elif not page.counted:
            count_non_null(data, page, chunk, counts, lanes)
        if not has_indices and page.present * chunk.width > page.body_size - page.prefix:
            raise FormatError(TOO_FEW_VALUES)
        if is_dictionary and chunk.drops_dictionary:
            entry_count = page.present
            entries = workspace[: entry_count * values.itemsize].view(values.dtype)
            _convert_values(data[page.body :], chunk, entries)
            continue

        page.first = value_count
        value_count += page.present
        page_values = values[page.first : value_count]
        if has_indices:
            entries = workspace[: entry_count * values.itemsize].view(values.dtype)
            indices = workspace[8 * entry_count :].view(np.uint32)[: page.present]
            _gather_entries(data, page, entries, indices, page_values)
            page.encoding = PLAIN
        elif chunk.storage != TEXT:
            _convert_values(data[page.body + page.prefix :], chunk, page_values)

        run = runs[run_count]
        run.start = page.first
        run.stop = value_count
        run.column = chunk.column
        run.slot = 0
        run.kind = REPEATED if is_dictionary else SINGLE
        run.nulls = page.count - page.present
        run_count += 1
    return value_count, run_count


@subroutine
def _gather_entries(data: Bytes, page: Any, entries: Floats, indices: Indices, out: Floats) -> None:
    """Decode the dictionary indices of `page` into `indices`, and their `entries` into `out`."""
    if not len(out):
        return
    start, stop, bit_width = locate_indices(data, page)
    decode_rle_values(data, start, stop, bit_width, indices)
    max_index = np.uint32(0)
    for i in range(len(indices)):
        max_index = max(max_index, indices[i])
    if max_index >= len(entries):
        raise FormatError(INDEX_OUT_OF_RANGE)
    # Unrolled by hand, since LLVM cannot prove that `out` and `entries` are distinct.
    tail_start = len(out) - len(out) % 8
    for first in range(0, tail_start, 8):
        for i in range(8):
            out[uint64(first + i)] = entries[indices[uint64(first + i)]]
    for i in range(tail_start, len(out)):
        out[i] = entries[indices[i]]


@kernel
def count_dictionary_indices(
    data: Bytes,
    pages: Records,
    chunks: Records,
    chunk_mask: Ints,
    weights: Floats,
    runs: Records,
    counts: Ints,
    lanes: Ints,
) -> None:
    """Write the use count of each dictionary entry to `weights`, for the chunks in `chunk_mask`.

    `runs` comes from `decode_value_pages`. The nulls of a dictionary's index pages are added to
    its run. `counts` and `lanes` are zeroed scratch histograms, shared by levels and indices.
    """
    level_counts = counts[: 1 << MAX_UNCHECKED_BITS]
    entry_counts = counts[1 << MAX_UNCHECKED_BITS :]
    level_lanes = lanes[: len(lanes) // 2]
    entry_lanes = lanes[len(lanes) // 2 :]
    run_index = 0
    for page_index in range(len(pages)):
        value_page = pages[page_index]
        chunk = chunks[value_page.chunk]
        if chunk.route != DECODE or is_index_page(value_page):
            continue
        run = runs[run_index]
        run_index += 1
        if value_page.kind != DICTIONARY_PAGE or not chunk_mask[value_page.chunk]:
            continue

        unmatched_count = 0  # indices that have been read, less those that belong to an entry
        for page in pages[page_index + 1 :]:
            if page.chunk != value_page.chunk:
                break
            if not is_index_page(page):
                continue
            count_non_null(data, page, chunk, level_counts, level_lanes)
            run.nulls += page.count - page.present
            if page.present:
                start, stop, bit_width = locate_indices(data, page)
                count_rle_values(
                    data, start, stop, bit_width, page.present, entry_counts, entry_lanes
                )
                unmatched_count += page.present
        for entry in range(min(value_page.present, LANE_STRIDE)):
            entry_counts[entry] = drain_counter(entry_counts, entry_lanes, entry)
        use_counts = weights[run.start : run.stop]
        for entry in range(len(use_counts)):
            use_counts[entry] = entry_counts[entry]
            unmatched_count -= entry_counts[entry]
            entry_counts[entry] = 0
        if unmatched_count:
            raise FormatError(INDEX_OUT_OF_RANGE)
