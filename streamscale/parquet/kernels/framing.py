"""The last steps for rewritten pages: selecting them for compression, headers, and file offsets.

`pages` and `chunks` are PAGE and CHUNK records, whose offsets refer to `data`. A page is `fresh`
if it has a new body that is not yet stored. It is `carried` if it is a dictionary page that was
written with an earlier batch, and is present only for decoding.
"""

from typing import Any

from streamscale.errors import FormatError
from streamscale.jit.compiler import gil_holding_kernel, int64, kernel, subroutine
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.headers import DETAILS_PLAN_OFFSET
from streamscale.parquet.kernels.records import (
    BYTE_STREAM_SPLIT,
    DATA_PAGE,
    DATA_PAGE_V2,
    DECODE,
    DICTIONARY_PAGE,
    OPAQUE,
    PLAIN,
    UNCOMPRESSED,
)
from streamscale.parquet.kernels.rle_decoding import is_index_page
from streamscale.parquet.kernels.thrift import ABSENT, STOP, copy_bytes
from streamscale.parquet.kernels.thrift_encoding import write_fields

MAX_HEADER_BYTES = 128  # for the page headers written here, which have no statistics
COMPRESSION_REQUEST_FIELDS = 7  # see `store_uncompressed`


@gil_holding_kernel
def select_recompressed_pages(pages: Records, chunks: Records, is_selected: Bytes) -> bool:
    """Set `is_selected` and `fresh` for each page that keeps its body but changes its codec.

    Return whether there is such a page.
    """
    is_any_selected = False
    for i in range(len(pages)):
        page = pages[i]
        chunk = chunks[page.chunk]
        is_selected[i] = chunk.new_codec != chunk.codec and page.kind != OPAQUE and not page.fresh
        page.fresh |= is_selected[i]
        is_any_selected |= is_selected[i]
    return is_any_selected


@gil_holding_kernel
def store_uncompressed(
    data: Bytes, pages: Records, chunks: Records, compression_requests: Ints
) -> tuple[int, bool, int]:
    """Make the body of each fresh page its stored payload, and list the pages to compress.

    `compression_requests` receives a row for each fresh page whose chunk has a codec: the page
    index, the chunk index, the codec, whether the page may stay uncompressed, whether a fast
    compression level is enough, and the offset and size of its body.

    Return the number of rows, whether any fresh page has a CRC, and the size of the largest page
    that this labeled for `split_byte_streams`.
    """
    request_count = 0
    has_crc = False
    max_split_size = 0
    for i in range(len(pages)):
        page = pages[i]
        chunk = chunks[page.chunk]
        page.fresh = page.fresh and not page.carried
        if not page.fresh:
            continue
        page.stored = page.body
        page.stored_size = page.body_size
        page.is_compressed = 0
        has_crc |= page.crc != ABSENT
        if chunk.new_codec == UNCOMPRESSED:
            continue

        is_split = _should_split_bytes(page, chunk)
        if is_split:
            page.encoding = BYTE_STREAM_SPLIT
            max_split_size = max(max_split_size, page.body_size)
        may_stay_uncompressed = page.kind == DATA_PAGE_V2 and not chunk.always_compressed
        # Indices of more than 8 bits hardly compress. Their bit width is the byte after the levels.
        has_wide_indices = (
            is_index_page(page) and page.counted and data[page.body + page.prefix] > 8
        )
        request = (
            i,
            page.chunk,
            chunk.new_codec,
            int64(may_stay_uncompressed),
            int64(has_wide_indices or is_split),
            page.body,
            page.body_size,
        )
        for field_index in range(len(request)):
            compression_requests[request_count, field_index] = request[field_index]
        request_count += 1
    return request_count, has_crc, max_split_size


@subroutine
def _should_split_bytes(page: Any, chunk: Any) -> bool:
    """Return whether `page` holds new floats of a chunk that lists BYTE_STREAM_SPLIT."""
    is_listed = chunk.encodings >> BYTE_STREAM_SPLIT & 1 == 1
    has_new_floats = chunk.route == DECODE and chunk.new_width >= 4 and page.body_size > page.prefix
    is_plain_data = page.kind != DICTIONARY_PAGE and page.encoding == PLAIN
    return bool(is_listed and has_new_floats and is_plain_data)


@kernel
def write_headers(
    data: Bytes, pages: Records, page_rows: Ints, field_maps: Ints, out_offset: int
) -> int:
    """Encode the PageHeader of each page, without statistics, into `data` at `out_offset`.

    `page_rows` is `pages` viewed as int64 rows, and `field_maps` is PAGE_HEADER_FIELD_MAPS.
    Return the total size of the pages in the file, including their headers.
    """
    total_size = 0
    for i in range(len(pages)):
        page = pages[i]
        page.header = out_offset
        if page.kind == OPAQUE or page.carried:
            page.repetition_size = page.definition_size = page.levels = 0
            page.length = 0 if page.carried else page.stored_size
        else:
            levels_size = page.repetition_size + page.definition_size
            page.size = levels_size + page.stored_size
            page.raw_size = levels_size + page.body_size
            if page.raw_size >= 2**31:
                raise FormatError("a rewritten page would exceed Parquet's limit of 2 GiB")
            # The nested header is encoded beyond the end of the PageHeader, which then copies it.
            details_map = field_maps[DETAILS_PLAN_OFFSET + page.kind]
            page.details = out_offset + MAX_HEADER_BYTES // 2
            page.details_stop = _write_struct(details_map, page_rows[i], data, page.details)
            out_offset = _write_struct(field_maps[page.kind], page_rows[i], data, out_offset)
            page.length = out_offset - page.header + page.size
        page.header_size = out_offset - page.header
        total_size += page.length
    return total_size


@subroutine
def _write_struct(field_map: Ints, row: Ints, data: Bytes, offset: int) -> int:
    """Encode the mapped fields of `row` as a struct at `offset`. Return the offset after it."""
    field_ids = range(1, len(field_map))
    _, offset = write_fields(data, field_map, row, field_ids, int64(0), data, offset)
    data[offset] = STOP
    return offset + 1


@gil_holding_kernel
def assign_offsets(pages: Records, file_offset: int, written_chunks: Records) -> None:
    """Give the pages consecutive offsets from `file_offset`, and add them to `written_chunks`.

    `written_chunks[page.chunk]` is the WRITTEN_CHUNK that accumulates sizes and statistics.
    """
    for page in pages:
        chunk = written_chunks[page.chunk]
        chunk.min = min(chunk.min, page.min)
        chunk.max = max(chunk.max, page.max)
        chunk.irregular |= page.irregular
        chunk.nans += page.nans
        if page.carried:
            continue
        page.offset = file_offset
        file_offset += page.length
        chunk.start = min(chunk.start, page.offset)
        chunk.size += page.length
        if page.kind != OPAQUE:
            chunk.raw_size += page.header_size + page.raw_size
            chunk.encodings |= 1 << (page.encoding & 31)
        if page.kind == DATA_PAGE or page.kind == DATA_PAGE_V2:
            chunk.data_start = min(chunk.data_start, page.offset)
            chunk.count += page.count
            if page.counted:
                chunk.nulls += page.count - page.present
            else:
                chunk.uncounted = 1


@kernel
def concatenate_pages(data: Bytes, pages: Records, out: Bytes) -> None:
    """Copy the header, the version 2 levels and the stored payload of each page into `out`."""
    offset = int64(0)
    for page in pages:
        if page.carried:
            continue
        levels_size = page.repetition_size + page.definition_size
        offset = copy_bytes(data[page.header : page.header + page.header_size], out, offset)
        offset = copy_bytes(data[page.levels : page.levels + levels_size], out, offset)
        offset = copy_bytes(data[page.stored : page.stored + page.stored_size], out, offset)
