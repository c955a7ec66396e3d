"""Reading column chunks as page batches: a few MB of complete pages that decode independently.

A batch holds either several small chunks, or a range of the pages of one large chunk.
"""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.format import PAGE_HEADER_FIELD_MAPS
from streamscale.parquet.kernels import headers, layout
from streamscale.parquet.kernels.error_messages import DICTIONARY_NOT_FIRST
from streamscale.parquet.kernels.headers import EXTENT_REMAINING
from streamscale.parquet.kernels.records import (
    COPY,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    MAX_PAGE_BYTES,
    PAGE,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
)
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.thrift import view_as_int64_rows
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

MAX_UNSPLIT_FACTOR = 1.25
"""A chunk that is larger than this multiple of the batch size is split into page ranges."""

# Limits a page range whose pages are far more compressed than the average of their chunk.
_MAX_PAGE_RANGE_DECODED_BYTES = 8 << 20
_MIN_READ_BYTES = 64
_VALUE_COUNT_MISMATCH = "the page value counts of a column chunk do not match the footer"


@fast_dataclass(frozen=False)
class PageBatch:
    """Pages in memory, with their parsed headers. Whoever reads a batch releases its arena."""

    arena: Arena
    """Holds the stored pages, and everything that is later decoded or encoded from them."""
    pages: Records
    """PAGE records, whose offsets are into `arena`."""
    chunks: Records
    """CHUNK records, indexed by `pages["chunk"]`."""
    first_chunk_index: int
    """The index of `chunks[0]` among all the chunks being read."""
    source_bytes: int
    """The bytes of the input file that this batch accounts for, for progress reports."""
    values_offset: int = 0
    """The offset of the decoded values in `arena`."""
    value_type: type[np.floating] = np.float64
    """Their type: float32 if every chunk allows it."""
    first_level_index: int = 0
    """For a page range, the value count of the chunk's earlier pages, including nulls."""
    follows_value_pages: bool = False
    """For a page range, whether an earlier data page holds values and not dictionary indices."""


def iter_page_batches(reader: Reader, chunks: Records) -> Iterator[PageBatch]:
    """Read `chunks` in order, as batches of about `Tuning.page_batch_bytes`."""
    for start, stop, batch_count in group_chunks(chunks, get_tuning().page_batch_bytes):
        if batch_count > 1:
            yield from iter_page_ranges(reader, chunks[start:stop], start, batch_count)
        else:
            yield read_page_batch(reader, chunks[start:stop], start)


def group_chunks(chunks: Records, batch_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Group consecutive `chunks` so that each group decodes to about `batch_bytes`.

    Yield each group's start and stop in `chunks`, and its approximate number of batches. That
    number exceeds 1 only for a group that is a single large chunk.
    """
    sizes = estimate_decoded_bytes(chunks)
    cumulative_sizes = np.cumsum(sizes)
    max_unsplit_bytes = MAX_UNSPLIT_FACTOR * batch_bytes
    start = 0
    while start < len(chunks):
        first_size = int(sizes[start])
        preceding_bytes = int(cumulative_sizes[start]) - first_size
        if cumulative_sizes[-1] - preceding_bytes <= max_unsplit_bytes:
            stop = len(chunks)
        else:
            stop = max(bisect_left(cumulative_sizes, preceding_bytes + batch_bytes), start + 1)
        batch_count = 1
        if first_size > max_unsplit_bytes:
            # Rounding up would add a third batch for the common chunk of just over 2^20 float64.
            batch_count = max(round(first_size / batch_bytes), 2)
        yield start, stop, batch_count
        start = stop


def estimate_decoded_bytes(chunks: Records) -> Ints:
    """Estimate the memory that each chunk needs once its pages are decompressed and PLAIN."""
    has_deltas = chunks["encodings"] >> DELTA_BINARY_PACKED & 1
    plain_bytes = np.maximum(chunks["raw_size"], has_deltas * chunks["count"] * chunks["width"])
    plain_bytes = np.where(chunks["route"] == COPY, 0, np.minimum(plain_bytes, MAX_PAGE_BYTES))
    rebuild_bytes = chunks["count"] * chunks["slot_size"]
    sizes: Ints = np.maximum(np.maximum(plain_bytes, rebuild_bytes), chunks["size"])
    return sizes


def read_page_batch(reader: Reader, chunks: Records, first_chunk_index: int = 0) -> PageBatch:
    """Read all pages of `chunks` into one batch."""
    arena = Arena.acquire_from_pool()
    extents, reads = _plan_reads(chunks)
    arena.allocate_bytes(int(reads[-1, -1]) if len(reads) else 0)
    reader.read_ranges(reads, arena.bytes)
    return parse_page_batch(arena, chunks, first_chunk_index, extents)


def parse_page_batch(
    arena: Arena, chunks: Records, first_chunk_index: int, extents: Ints | None = None
) -> PageBatch:
    """Parse the page headers of `chunks`, whose bytes are contiguous from the start of `arena`.

    `extents` is their layout from `_plan_reads`, if the caller has already computed it.
    """
    if extents is None:
        extents, _ = _plan_reads(chunks)
    pages, extents = _parse_headers(arena.bytes, extents, chunks, MAX_PAGE_BYTES)
    if np.count_nonzero(extents[:, EXTENT_REMAINING]):
        raise FormatError(_VALUE_COUNT_MISMATCH)
    return PageBatch(arena, pages, chunks, first_chunk_index, arena.used_bytes)


def read_page_header(reader: Reader, offset: int, max_bytes: int) -> Records | None:
    """Return the PAGE record of the header at the file position `offset`, without validating it.

    Its `header_size` is the header's length. Return None if the header is malformed, or longer
    than `max_bytes`.
    """
    data = np.frombuffer(bytearray(reader.read(offset, max_bytes)), np.uint8)
    pages = np.empty(1, PAGE)
    if not headers.parse_first_header(
        data, PAGE_HEADER_FIELD_MAPS, pages, view_as_int64_rows(pages)
    ):
        return None
    page: Records = pages[0]
    return page


def mask_index_pages(pages: Records) -> Records:
    """Return a mask of the `pages` that hold dictionary indices."""
    encodings = pages["encoding"]
    is_dictionary_encoded = (encodings == RLE_DICTIONARY) | (encodings == PLAIN_DICTIONARY)
    mask: Records = is_dictionary_encoded & (pages["kind"] != DICTIONARY_PAGE)
    return mask


def iter_page_ranges(
    reader: Reader, chunk: Records, chunk_index: int, batch_count: int
) -> Iterator[PageBatch]:
    """Read `chunk`, a table of one record, as about `batch_count` batches that each hold values.

    A batch that needs the chunk's dictionary starts with a copy of it. That copy is marked as
    `carried` in all batches but the first, so that a rewrite emits it only once.
    """
    scanner = ChunkScanner(chunk, chunk_index, batch_count)
    total_value_count = scanner.remaining_values
    dictionary: tuple[Records, Bytes] | None = None  # its PAGE record, and its stored bytes
    has_seen_value_pages = False
    unreported_bytes = 0
    while scanner.remaining_values:
        first_level_index = total_value_count - scanner.remaining_values
        batch = scanner.read_next_batch(reader)
        pages = batch.pages
        unreported_bytes += batch.source_bytes
        dictionary_count, index_page_count, value_page_count = layout.count_page_types(pages)
        if dictionary_count:
            is_first_batch = dictionary is None and first_level_index == 0
            if not is_first_batch or dictionary_count > 1 or pages[0]["kind"] != DICTIONARY_PAGE:
                raise FormatError(DICTIONARY_NOT_FIRST)
            dictionary_stop = pages[0]["stored"] + pages[0]["size"]
            dictionary = pages[:1].copy(), batch.arena.bytes[:dictionary_stop].copy()
        elif dictionary and (index_page_count or first_level_index == 0):
            batch.pages = np.concatenate([_copy_page(*dictionary, batch.arena), pages])
            batch.pages[0]["carried"] = first_level_index > 0

        if total_value_count - scanner.remaining_values == first_level_index:  # it has no values
            batch.arena.release_to_pool()
            continue
        batch.first_level_index = first_level_index
        batch.follows_value_pages = has_seen_value_pages
        batch.source_bytes = unreported_bytes
        has_seen_value_pages = has_seen_value_pages or value_page_count > 0
        unreported_bytes = 0
        yield batch


class ChunkScanner:
    """Reads one chunk sequentially, in batches of complete pages.

    Args:
        chunk: A CHUNK table of one record.
        chunk_index: The `first_chunk_index` of the batches.
        batch_count: The approximate number of batches, or 0 for batches of the default size.
    """

    def __init__(self, chunk: Records, chunk_index: int = 0, batch_count: int = 0) -> None:
        self._chunk = chunk
        self._chunk_index = chunk_index
        extents, self._reads = _plan_reads(chunk)
        _, self._chunk_bytes, self.remaining_values = extents[0].tolist()
        self.scanned_bytes = 0
        if not batch_count:
            decoded_bytes = int(estimate_decoded_bytes(chunk)[0])
            batch_count = -(-decoded_bytes // get_tuning().page_batch_bytes)
        # Reads are 1/16 longer than an even division, since each discards a last, incomplete page.
        self._target_bytes = max(self._chunk_bytes * 17 // (16 * batch_count), _MIN_READ_BYTES)
        self._read_bytes = self._target_bytes

    def read_next_batch(self, reader: Reader) -> PageBatch:
        """Read at least one more page. Call this only while `remaining_values` is positive."""
        while True:
            unread_bytes = self._chunk_bytes - self.scanned_bytes
            length = min(self._read_bytes, unread_bytes)
            arena = self._read_into_arena(reader, length)
            extents = np.array([[0, length, self.remaining_values]])
            pages, extents = _parse_headers(
                arena.bytes, extents, self._chunk, _MAX_PAGE_RANGE_DECODED_BYTES
            )
            parsed_bytes, _, remaining_values = extents[0].tolist()
            can_read_more = length < unread_bytes and length <= MAX_PAGE_BYTES
            if remaining_values < 0 or not (parsed_bytes or can_read_more):
                raise FormatError(_VALUE_COUNT_MISMATCH)
            self.scanned_bytes += parsed_bytes
            self.remaining_values = remaining_values
            if len(pages):
                if self._chunk["route"][0] != COPY:  # the pages of a copy are not parsed
                    self._align_reads(int(pages["size"][-1]))
                return PageBatch(arena, pages, self._chunk, self._chunk_index, parsed_bytes)
            arena.release_to_pool()
            if not parsed_bytes:  # the next page is longer than the read
                self._read_bytes *= 2

    def _align_reads(self, page_bytes: int) -> None:
        """Make the next read end just after a page, if the following pages have `page_bytes`."""
        stored_bytes = page_bytes + page_bytes // 256 + _MIN_READ_BYTES  # with a header
        self._read_bytes = max(round(self._target_bytes / stored_bytes), 1) * stored_bytes

    def _read_into_arena(self, reader: Reader, length: int) -> Arena:
        """Return an arena with the `length` bytes of the chunk that follow `scanned_bytes`."""
        arena = Arena.acquire_from_pool()
        arena.allocate_bytes(length)
        for file_offset, chunk_start, chunk_stop in self._reads.tolist():
            start = max(chunk_start - self.scanned_bytes, 0)
            stop = min(chunk_stop - self.scanned_bytes, length)
            if start < stop:
                skipped_bytes = self.scanned_bytes + start - chunk_start
                reader.read_into(arena.bytes[start:stop], file_offset + skipped_bytes)
        return arena


def _plan_reads(chunks: Records) -> tuple[Ints, Ints]:
    """Lay out `chunks` contiguously in a buffer.

    Return a row (start, stop, value count) for each chunk, and a row (file offset, start, stop)
    for each read that is needed to fill the buffer.
    """
    extents = np.empty((len(chunks), 3), np.int64)
    reads = np.empty((2 * len(chunks), 3), np.int64)
    read_count = layout.plan_chunk_reads(chunks, extents, reads)
    return extents, reads[:read_count]


def _copy_page(page: Records, data: Bytes, arena: Arena) -> Records:
    """Append `data` to `arena`, and return a copy of `page` with offsets that point there."""
    page = page.copy()
    shift = arena.append_bytes(data)
    for field in ("levels", "stored", "body"):  # even a compressed page may have its body in `data`
        page[field] += shift * (page[field] != ABSENT)
    return page


def _parse_headers(
    data: Bytes, extents: Ints, chunks: Records, max_decoded_bytes: int
) -> tuple[Records, Ints]:
    """Return the complete pages in `extents` of `data`, and the extents that remain after them."""
    capacity = 512 + 2 * len(chunks)
    while True:
        pages = np.empty(capacity, PAGE)
        remaining_extents = extents.copy()
        page_count = headers.parse_page_headers(
            data,
            remaining_extents,
            chunks,
            PAGE_HEADER_FIELD_MAPS,
            pages,
            view_as_int64_rows(pages),
            max_decoded_bytes,
        )
        if page_count >= 0:
            return pages[:page_count], remaining_extents
        capacity *= 4
