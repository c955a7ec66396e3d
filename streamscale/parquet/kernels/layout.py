"""Bookkeeping over the chunk and page tables of a page batch.

These loops are kernels because each would take a dozen NumPy calls, all holding the GIL.
"""

from typing import Any

from streamscale.errors import FormatError
from streamscale.jit.compiler import gil_holding_kernel, subroutine
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.error_messages import PAGE_TOO_LARGE
from streamscale.parquet.kernels.headers import EXTENT_REMAINING, EXTENT_START, EXTENT_STOP
from streamscale.parquet.kernels.records import (
    BOOLEAN,
    COPY,
    DECODE,
    DICTIONARY_PAGE,
    MAX_PAGE_BYTES,
    MIN_USES_PER_ENTRY,
    PLAIN,
)
from streamscale.parquet.kernels.rle_decoding import is_index_page
from streamscale.parquet.kernels.thrift import ABSENT

# The columns of `reads`, which has a row for each read request
_FILE_OFFSET = 0
_BUFFER_START = 1
_BUFFER_STOP = 2

DECOMPRESSION_REQUEST_FIELDS = 5  # see `assign_body_offsets`


@gil_holding_kernel
def plan_chunk_reads(chunks: Records, extents: Ints, reads: Ints) -> int:
    """Lay out `chunks` contiguously in a buffer, and plan the file reads that fill it.

    Fill a row of `extents` for each chunk. `reads` needs two rows per chunk, since a gap may
    follow its dictionary. Adjacent reads are merged. Return the number of reads.
    """
    read_count = 0
    buffer_size = 0
    for chunk_index in range(len(chunks)):
        chunk = chunks[chunk_index]
        extent = extents[chunk_index]
        extent[EXTENT_START] = buffer_size
        extent[EXTENT_STOP] = buffer_size + chunk.size
        # A copied chunk is complete after its last byte, and any other after its last value.
        extent[EXTENT_REMAINING] = chunk.size if chunk.route == COPY else chunk.count
        for file_offset, size in (
            (chunk.start, chunk.dictionary_size),
            (chunk.start + chunk.dictionary_size + chunk.gap, chunk.size - chunk.dictionary_size),
        ):
            if size and not (read_count and _is_adjacent(reads[read_count - 1], file_offset)):
                reads[read_count, _FILE_OFFSET] = file_offset
                reads[read_count, _BUFFER_START] = buffer_size
                read_count += 1
            buffer_size += size
            reads[max(read_count - 1, 0), _BUFFER_STOP] = buffer_size
    return read_count


@subroutine
def _is_adjacent(read: Any, file_offset: int) -> bool:
    """Return whether `read`, a row of `reads`, ends at `file_offset`."""
    file_stop: int = read[_FILE_OFFSET] + read[_BUFFER_STOP] - read[_BUFFER_START]
    return file_stop == file_offset


@gil_holding_kernel
def count_page_types(pages: Records) -> tuple[int, int, int]:
    """Return the numbers of dictionary pages, pages of dictionary indices and pages of values."""
    dictionary_count = 0
    index_page_count = 0
    for page in pages:
        dictionary_count += page.kind == DICTIONARY_PAGE
        index_page_count += is_index_page(page)
    return dictionary_count, index_page_count, len(pages) - dictionary_count - index_page_count


@gil_holding_kernel
def select_dictionaries_to_drop(pages: Records, chunks: Records) -> None:
    """Set `drops_dictionary` in the chunks of `pages` whose entries are rarely used twice.

    Gathering their values is faster than counting the indices and weighting the entries.
    """
    max_index_count = 0
    previous_chunk = -1
    for page in pages:
        if page.chunk != previous_chunk:
            previous_chunk = page.chunk
            max_index_count = MIN_USES_PER_ENTRY * page.count * (page.kind == DICTIONARY_PAGE)
        max_index_count -= page.count * is_index_page(page)
        chunks[page.chunk].drops_dictionary = max_index_count > 0


@gil_holding_kernel
def select_value_pages(pages: Records, chunks: Records, mask: Bytes) -> tuple[int, int, bool, bool]:
    """Set `mask` for the pages whose values are decoded, in the chunks whose route is DECODE.

    Those are all pages but the indices of a dictionary that is kept. Return their number, an upper
    bound on their total number of values, whether they can all be decoded without conversion to
    PLAIN, and whether they all allow float32.
    """
    page_count = 0
    max_value_count = 0
    is_all_plain = True
    allows_float32 = True
    for page_index in range(len(pages)):
        page = pages[page_index]
        chunk = chunks[page.chunk]
        has_values = chunk.drops_dictionary != 0 or not is_index_page(page)
        mask[page_index] = chunk.route == DECODE and has_values
        if not mask[page_index]:
            continue
        page_count += 1
        allows_float32 &= chunk.allows_float32 != 0
        if is_index_page(page):
            if page.count > MAX_PAGE_BYTES // 8:
                raise FormatError(PAGE_TOO_LARGE)
            max_value_count += page.count
        else:
            max_value_count += min(page.body_size // chunk.width, page.count)
            # A footer may omit an encoding, so only the page header is reliable.
            is_all_plain &= page.kind == DICTIONARY_PAGE or page.encoding == PLAIN
            is_all_plain &= chunk.storage != BOOLEAN
    return page_count, max_value_count, is_all_plain, allows_float32 and page_count > 0


@gil_holding_kernel
def select_index_pages(pages: Records, chunk_mask: Ints, page_mask: Bytes) -> int:
    """Set `page_mask` for the pages of dictionary indices of the chunks in `chunk_mask`.

    Return the number of entries in the largest dictionary of those chunks.
    """
    max_entry_count = 0
    for page_index in range(len(pages)):
        page = pages[page_index]
        page_mask[page_index] = chunk_mask[page.chunk] and is_index_page(page)
        if chunk_mask[page.chunk] and page.kind == DICTIONARY_PAGE:
            max_entry_count = max(max_entry_count, page.present)
    return max_entry_count


@gil_holding_kernel
def select_pages_to_convert(
    pages: Records, chunks: Records, mask: Bytes, page_indices: Ints
) -> tuple[int, int]:
    """List in `page_indices` the data pages in `mask` whose values must be converted to PLAIN.

    Return their number, and the bytes that `convert_to_plain` may write.
    """
    page_count = 0
    capacity = 0
    for page_index in range(len(pages)):
        page = pages[page_index]
        chunk = chunks[page.chunk]
        if not mask[page_index] or page.kind == DICTIONARY_PAGE or is_index_page(page):
            continue
        # A boolean page that has been counted already has one byte per value.
        if page.encoding != PLAIN or (chunk.storage == BOOLEAN and not page.counted):
            if page.count * chunk.width > MAX_PAGE_BYTES:
                raise FormatError(PAGE_TOO_LARGE)
            page_indices[page_count] = page_index
            page_count += 1
            capacity += page.count * chunk.width + page.body_size  # levels are copied too
    return page_count, capacity


@gil_holding_kernel
def assign_body_offsets(
    pages: Records,
    chunks: Records,
    mask: Bytes,
    free_offset: int,
    checksum_indices: Ints,
    requests: Ints,
) -> tuple[int, int, int]:
    """Assign a body offset, from `free_offset` on, to each page in `mask` that has no body yet.

    Pages whose levels have been counted are skipped. `checksum_indices` receives the pages that
    have a checksum. `requests` receives a row for each page that must be decompressed: its codec,
    and the start and stop of its stored bytes and of its body. Return the lengths of those two
    lists, and the total size of the new bodies.
    """
    checksum_count = 0
    request_count = 0
    total_size = 0
    for page_index in range(len(pages)):
        page = pages[page_index]
        if not mask[page_index] or page.counted:
            continue
        if page.crc != ABSENT:
            checksum_indices[checksum_count] = page_index
            checksum_count += 1
        if page.body == ABSENT:
            page.body = free_offset + total_size
            total_size += page.body_size
            request = (
                chunks[page.chunk].codec,
                page.stored,
                page.stored + page.stored_size,
                page.body,
                page.body + page.body_size,
            )
            for field_index in range(DECOMPRESSION_REQUEST_FIELDS):
                requests[request_count, field_index] = request[field_index]
            request_count += 1
    return checksum_count, request_count, total_size
