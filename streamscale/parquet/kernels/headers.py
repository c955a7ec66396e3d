"""The page header parser, which fills a PAGE record for each page of a column chunk."""

from typing import Any

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import gil_holding_kernel, int64, kernel, subroutine
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.error_messages import LEVELS_EXCEED_PAGE
from streamscale.parquet.kernels.records import (
    COPY,
    DATA_PAGE,
    DATA_PAGE_V2,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    INDEX_PAGE,
    MAX_PAGE_BYTES,
    OPAQUE,
    SNAPPY,
    UNCOMPRESSED,
)
from streamscale.parquet.kernels.thrift import ABSENT, read_struct, read_varint

DETAILS_PLAN_OFFSET = 4
"""`field_maps[page_type]` parses a header, and `field_maps[4 + page_type]` its nested struct."""

# The columns of `extents`, which has a row for each chunk
EXTENT_START = 0  # offset of the chunk's first unparsed byte
EXTENT_STOP = 1  # offset of the end of the chunk's bytes
EXTENT_REMAINING = 2  # values not yet seen in a page header; bytes, if the chunk is copied

_SNAPPY_LONG_LITERAL_TAG = 61 << 2  # a literal whose length minus 1 follows in two bytes
_INCOMPLETE_HEADER = "a page header lacks a required field"


@kernel
def parse_page_headers(
    data: Bytes,
    extents: Ints,
    chunks: Records,
    field_maps: Ints,
    pages: Records,
    page_rows: Ints,
    max_decoded_bytes: int,
) -> int:
    """Fill `pages` with the complete pages in each of the `extents` of `data`.

    Advance the start of each extent past its pages, and reduce its remaining value count. Stop
    early once the pages decode to `max_decoded_bytes`. `page_rows` is the memory of `pages` as
    rows of integers. Return the page count, or -1 if `pages` is too short.
    """
    page_count = 0
    for chunk_index in range(len(extents)):
        extent = extents[chunk_index]
        chunk = chunks[chunk_index]
        chunk_data = data[: extent[EXTENT_STOP]]
        while extent[EXTENT_REMAINING] > 0 and max_decoded_bytes > 0:
            if page_count == len(pages):
                return -1
            page = pages[page_count]
            page_row = page_rows[page_count]
            _reset_page(page, page_row)
            page.chunk = chunk_index
            if chunk.route == COPY:
                page.kind = OPAQUE
                page.is_compressed = 0
                page.stored = extent[EXTENT_START]
                page.stored_size = len(chunk_data) - extent[EXTENT_START]
                extent[EXTENT_START] = len(chunk_data)
                extent[EXTENT_REMAINING] -= page.stored_size
                page_count += 1
                break

            payload = _parse_header(chunk_data, extent[EXTENT_START], field_maps, page, page_row)
            if payload > len(chunk_data):
                break
            if not (0 <= page.size <= MAX_PAGE_BYTES and 0 <= page.raw_size <= MAX_PAGE_BYTES):
                raise FormatError("the size of a page is negative or exceeds the limit of 1 GiB")
            page_stop = payload + page.size
            if page_stop > len(chunk_data):
                break
            extent[EXTENT_START] = page_stop
            if not _is_data_or_dictionary_page(page):
                continue

            _locate_payload(page, payload, chunk)
            if page.is_compressed and chunk.codec == SNAPPY:
                _locate_snappy_literal(chunk_data[page.stored : page_stop], page)
            if page.kind != DICTIONARY_PAGE:
                extent[EXTENT_REMAINING] -= page.count
            decoded_bytes = page.raw_size
            if page.encoding == DELTA_BINARY_PACKED:  # any number of deltas may take no bytes
                decoded_bytes = max(decoded_bytes, page.count * chunk.width)
            max_decoded_bytes -= decoded_bytes
            page_count += 1
    return page_count


@gil_holding_kernel
def parse_first_header(data: Bytes, field_maps: Ints, pages: Records, page_rows: Ints) -> bool:
    """Parse the header at the start of `data` into `pages[0]`, without validating its fields.

    This also sets `header_size`. `data` need not include the payload. Return False if the header
    is truncated or malformed.
    """
    page = pages[0]
    _reset_page(page, page_rows[0])
    header_size = _parse_header(data, int64(0), field_maps, page, page_rows[0])
    page.header_size = header_size
    return header_size <= len(data)


@subroutine
def _reset_page(page: Any, page_row: Ints) -> None:
    """Set every field of `page` to its initial value. `page_row` is the same memory as integers."""
    for field_index in range(len(page_row)):
        page_row[field_index] = ABSENT
    page.carried = page.counted = page.fresh = page.irregular = page.nans = 0
    page.prefix = page.repetition_prefix = 0
    page.min = np.inf
    page.max = -np.inf


@subroutine
def _parse_header(data: Bytes, offset: int, field_maps: Ints, page: Any, page_row: Ints) -> int:
    """Parse the header at `offset` into `page`, whose memory `page_row` views as integers.

    Return the offset of the payload, which exceeds `len(data)` if the header cannot be parsed.
    """
    # The field map of an index page has only the fields that all page types share.
    payload = read_struct(data, offset, field_maps[INDEX_PAGE], page_row)
    if payload <= len(data) and _is_data_or_dictionary_page(page):
        read_struct(data, offset, field_maps[page.kind], page_row)
        if page.details != ABSENT:
            read_struct(data, page.details, field_maps[DETAILS_PLAN_OFFSET + page.kind], page_row)
    return payload


@subroutine
def _is_data_or_dictionary_page(page: Any) -> bool:
    return page.kind in (DATA_PAGE, DATA_PAGE_V2, DICTIONARY_PAGE)


@subroutine
def _locate_payload(page: Any, payload: int, chunk: Any) -> None:
    """Validate the header of `page`, and set the offsets of the parts that start at `payload`."""
    if page.kind != DATA_PAGE_V2:
        page.repetition_size = page.definition_size = 0
    elif page.nulls < 0 or page.rows < 0:
        raise FormatError(_INCOMPLETE_HEADER)
    if min(page.count, page.encoding, page.repetition_size, page.definition_size) < 0:
        raise FormatError(_INCOMPLETE_HEADER)
    level_bytes = page.repetition_size + page.definition_size
    if level_bytes > min(page.size, page.raw_size):
        raise FormatError(LEVELS_EXCEED_PAGE)
    page.levels = payload
    page.stored = payload + level_bytes
    page.stored_size = page.size - level_bytes

    # An absent `is_compressed` is nonzero, and so means true, as the specification says.
    is_declared_compressed = page.is_compressed != 0 or chunk.always_compressed != 0
    page.is_compressed = (
        chunk.codec != UNCOMPRESSED and is_declared_compressed and page.stored_size > 0
    )
    if page.is_compressed:
        page.body_size = page.raw_size - level_bytes
    elif page.size != page.raw_size and page.stored_size > 0:
        raise FormatError("an uncompressed page has different stored and uncompressed sizes")
    else:
        page.body = page.stored
        page.body_size = page.stored_size


@subroutine
def _locate_snappy_literal(compressed: Bytes, page: Any) -> None:
    """If `compressed` is a single Snappy literal, point `page.body` at it to avoid a copy.

    Snappy stores incompressible input of up to 64 KiB in that way.
    """
    declared_size, tag_offset = read_varint(compressed, int64(0))
    literal_offset = tag_offset + 3
    if (
        declared_size == page.body_size == len(compressed) - literal_offset
        and compressed[tag_offset] == _SNAPPY_LONG_LITERAL_TAG
    ):
        length = 1 + int64(compressed[tag_offset + 1]) + (int64(compressed[tag_offset + 2]) << 8)
        if length == declared_size:
            page.body = page.stored + literal_offset
