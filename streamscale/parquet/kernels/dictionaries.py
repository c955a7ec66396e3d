"""Converting column chunks from PLAIN encoding to dictionary encoding.

Where values repeat, a dictionary is smaller and faster than a codec. Elsewhere it is overhead.

`pages` and `chunks` are PAGE and CHUNK records, whose offsets refer to `data`. `value_widths` has
the bytes per value of each chunk. `counts` and `lanes` are zeroed counters for `count_non_null`.
"""

from typing import Any

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import gil_holding_kernel, int64, kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.error_messages import (
    DICTIONARY_NOT_FIRST,
    TOO_FEW_VALUES,
)
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE, MIN_USES_PER_ENTRY, PLAIN
from streamscale.parquet.kernels.rle_decoding import (
    Indices,
    count_non_null,
)
from streamscale.parquet.kernels.rle_encoding import (
    compute_bit_width,
    compute_run_capacity,
    write_indices,
)
from streamscale.parquet.kernels.thrift import copy_bytes

_MAX_ENTRIES = 1 << 17  # a larger dictionary does not fit in the CPU cache
_MAX_PROBES = 256  # only values that were constructed to collide need more
HASH_TABLE_SIZE = 2 * _MAX_ENTRIES + _MAX_PROBES
_FIBONACCI_MULTIPLIER = 0x9E37_79B9_7F4A_7C15  # 2^64 divided by the golden ratio
_SAMPLE_VALUES = 2048


@gil_holding_kernel
def find_plain_chunks(
    pages: Records, chunks: Records, value_widths: Ints, first_pages: Ints
) -> int:
    """Find the decoded chunks of 4- or 8-byte values that have no dictionary and may get one.

    `first_pages` receives the index of the first page of each. Return their number.
    """
    chunk_count = 0
    previous_chunk = -1
    for i in range(len(pages)):
        page = pages[i]
        chunk = chunks[page.chunk]
        is_plain = page.kind != DICTIONARY_PAGE
        is_eligible = chunk.route == DECODE and value_widths[page.chunk] in (4, 8)
        if page.chunk != previous_chunk and is_plain and is_eligible:
            first_pages[chunk_count] = i
            chunk_count += 1
        previous_chunk = page.chunk
    return chunk_count


@kernel
def measure_plain_chunks(
    data: Bytes,
    pages: Records,
    chunks: Records,
    value_widths: Ints,
    first_pages: Ints,
    counts: Ints,
    lanes: Ints,
) -> tuple[int, int]:
    """Validate the chunks that start at the page indices `first_pages`, and count their values.

    Return the largest value count of a chunk, and the bytes that `build_dictionaries` may write.
    """
    max_value_count = 0
    capacity = 0
    max_bit_width = compute_bit_width(_MAX_ENTRIES)
    for first_page in first_pages:
        value_count = 0
        for page in pages[first_page : _find_chunk_stop(pages, first_page)]:
            if page.kind == DICTIONARY_PAGE or page.encoding != PLAIN:
                raise FormatError(DICTIONARY_NOT_FIRST)
            if not page.counted:
                count_non_null(data, page, chunks[page.chunk], counts, lanes)
            if page.present * value_widths[page.chunk] > page.body_size - page.prefix:
                raise FormatError(TOO_FEW_VALUES)
            value_count += page.present
            capacity += page.prefix + compute_run_capacity(page.present, max_bit_width)
        max_value_count = max(max_value_count, value_count)
        capacity += 8 * (value_count // MIN_USES_PER_ENTRY)
    return max_value_count, capacity


@kernel
def build_dictionaries(
    data: Bytes,
    pages: Records,
    value_widths: Ints,
    first_pages: Ints,
    workspace: Indices,
    out_offset: int,
    new_pages: Records,
) -> tuple[int, int]:
    """Dictionary-encode the chunks that start at the page indices `first_pages`, if values repeat.

    The new bodies are written to `data` at `out_offset`. `new_pages` receives all of `pages`, and
    the new dictionary pages. `workspace` has HASH_TABLE_SIZE items, plus one for each value of the
    largest chunk. Return the number of `new_pages`, and the offset after the last body.
    """
    page_count = 0
    for page_index in range(len(pages)):
        if len(first_pages) and page_index == first_pages[0]:
            first_pages = first_pages[1:]
            data_pages = pages[page_index : _find_chunk_stop(pages, page_index)]
            new_pages[page_count] = pages[page_index]
            dictionary = new_pages[page_count]
            width = value_widths[dictionary.chunk]
            out_offset = _encode_chunk(data, dictionary, data_pages, width, workspace, out_offset)
            page_count += dictionary.count > 0
        new_pages[page_count] = pages[page_index]
        page_count += 1
    return page_count, out_offset


@subroutine
def _encode_chunk(
    data: Bytes, dictionary: Any, pages: Records, width: int, workspace: Indices, out_offset: int
) -> int:
    """Turn `dictionary`, a copy of `pages[0]`, into the dictionary page of the PLAIN `pages`.

    If their values do not repeat enough, it gets no entries and `pages` are unchanged. Return the
    offset after the last new body.
    """
    hash_table = workspace[:HASH_TABLE_SIZE]
    indices = workspace[HASH_TABLE_SIZE:]
    value_count = 0
    for page in pages:
        value_count += page.present
    max_entry_count = min(value_count // MIN_USES_PER_ENTRY, _MAX_ENTRIES)
    body = data[out_offset : out_offset + width * max_entry_count]
    if width == 8:
        entry_count = _build_dictionary(data, pages, hash_table, body.view(np.uint64), indices)
    else:
        entry_count = _build_dictionary(data, pages, hash_table, body.view(np.uint32), indices)

    dictionary.kind = DICTIONARY_PAGE
    dictionary.encoding = PLAIN
    dictionary.count = entry_count
    dictionary.repetition_size = dictionary.definition_size = dictionary.prefix = 0
    dictionary.nans = 0
    dictionary.body = out_offset
    dictionary.body_size = entry_count * width
    out_offset += entry_count * width
    if not entry_count:
        return out_offset

    for page in pages:
        levels = data[page.body : page.body + page.prefix]
        page.body = out_offset
        copy_bytes(levels, data, out_offset)
        out_offset = write_indices(data, page, indices[: page.present], entry_count)
        indices = indices[page.present :]
    return out_offset


@subroutine
def _find_chunk_stop(pages: Records, first_page: int) -> int:
    """Return the index after the last page of the chunk that starts at `pages[first_page]`."""
    stop = first_page
    while stop < len(pages) and pages[stop].chunk == pages[first_page].chunk:
        stop += 1
    return stop


@subroutine
def _build_dictionary(
    data: Bytes, pages: Records, hash_table: Indices, entries: Any, indices: Indices
) -> int:
    """Store the distinct values of `pages` in `entries`, and each value's index in `indices`.

    Return the number of entries, or 0 if they do not fit in `entries` or are not expected to.
    """
    hash_bits = min(compute_bit_width(len(entries)) + 1, compute_bit_width(_MAX_ENTRIES))
    hash_shift = uint64(64 - hash_bits)
    hash_table[: (1 << hash_bits) + _MAX_PROBES] = 0
    entry_count = int64(0)
    value_count = int64(0)
    for page in pages:
        start = page.body + page.prefix
        values = data[start : start + page.present * entries.itemsize].view(entries.dtype)
        while len(values):
            batch = values
            if value_count < _SAMPLE_VALUES:
                batch = values[: _SAMPLE_VALUES - value_count]
            entry_count = _insert_values(
                batch, hash_table, hash_shift, entries, entry_count, indices[value_count:]
            )
            if entry_count < 0:
                return 0
            value_count += len(batch)
            values = values[len(batch) :]
            if value_count == _SAMPLE_VALUES:
                # n draws from k entries repeat about n² / 2k times. Stop at a quarter of that.
                repeat_count = value_count - entry_count
                if repeat_count * 8 * len(entries) < value_count * value_count:
                    return 0
    return entry_count


@subroutine
def _insert_values(
    values: Any, hash_table: Indices, hash_shift: Any, entries: Any, entry_count: int, out: Indices
) -> int:
    """Append the new ones of `values` to `entries`, and store each value's entry index in `out`.

    `hash_table` uses linear probing, and holds an entry index plus 1, or 0 in an empty bucket.
    `hash_shift` reduces a 64-bit hash to a bucket. Return the new `entry_count`, or -1 if `entries`
    is full or a lookup exceeds _MAX_PROBES.
    """
    for i in range(len(values)):
        value = values[i]
        folded_bits = uint64(value) ^ (uint64(value) >> uint64(32))
        bucket = (folded_bits * uint64(_FIBONACCI_MULTIPLIER)) >> hash_shift
        last_bucket = bucket + uint64(_MAX_PROBES - 1)
        entry_number = hash_table[bucket]
        while entry_number and entries[uint64(entry_number) - uint64(1)] != value:
            bucket += uint64(1)
            entry_number = hash_table[bucket]
            if bucket == last_bucket:
                return -1
        if not entry_number:
            if entry_count == len(entries):
                return -1
            entries[entry_count] = value
            entry_count += 1
            entry_number = np.uint32(entry_count)
            hash_table[bucket] = entry_number
        out[i] = entry_number - 1
    return entry_count
