"""Decoding the pages of a `PageBatch` to values, levels and codes.

Only the chunks whose route is DECODE are decoded. Results are views of the batch's arena.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from streamscale.errors import FormatError
from streamscale.kernels.blocks import RUN, Blocks
from streamscale.model.array_types import Bytes, Floats, Ints, Records
from streamscale.parquet import codecs
from streamscale.parquet.footer import DICTIONARY_ENCODINGS, is_supported_codec, to_bitmask
from streamscale.parquet.kernels import layout, records
from streamscale.parquet.kernels.codes import write_codes
from streamscale.parquet.kernels.error_messages import PAGE_TOO_LARGE
from streamscale.parquet.kernels.lists import write_definition_levels, write_row_starts
from streamscale.parquet.kernels.plain import convert_to_plain
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE, MAX_PAGE_BYTES
from streamscale.parquet.kernels.rle_decoding import (
    LANE_COUNT,
    LANE_STRIDE,
    MAX_UNCHECKED_BITS,
    Indices,
)
from streamscale.parquet.kernels.values import count_dictionary_indices, decode_value_pages
from streamscale.parquet.page_batches import PageBatch, read_page_header
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

_LEVEL_ENCODINGS = to_bitmask(records.RLE, records.BIT_PACKED)
_SUPPORTED_ENCODINGS = (
    to_bitmask(records.PLAIN) | DICTIONARY_ENCODINGS | records.DENSE_ENCODINGS | _LEVEL_ENCODINGS
)
_MAX_ENCODING_NUMBER = 31  # stands for any greater number in a bitmask of encodings
_MAX_DATA_PAGE_HEADER_BYTES = 16 << 10
_MIN_EXPECTED_LIST_LENGTH = 32

_thread_state = threading.local()


def mask_decodable_chunks(chunks: Records) -> Records:
    """Return a mask of the `chunks` that the page kernels can decode. pyarrow reads the others."""
    if not get_tuning().uses_page_kernels:
        return np.zeros(chunks.shape, bool)
    encodings = chunks["encodings"]
    storage = chunks["storage"]
    # Writers list BIT_PACKED even for a column without levels, where it is harmless.
    lists_only_bit_packed = encodings & _LEVEL_ENCODINGS == to_bitmask(records.BIT_PACKED)
    has_bit_packed_levels = lists_only_bit_packed & (chunks["max_definition"] > 0)
    # Byte arrays have encodings that only pyarrow decodes, so the footer must list theirs.
    is_byte_array = (storage == records.TEXT) | (storage == records.BIG_ENDIAN)
    may_hide_encoding = is_byte_array & (encodings & ~_LEVEL_ENCODINGS == 0)
    mask: Records = (
        (storage != records.UNSUPPORTED)
        & (chunks["max_repetition"] <= 1)
        & (encodings & ~_SUPPORTED_ENCODINGS == 0)
        & ~may_hide_encoding
        & ~has_bit_packed_levels
        & is_supported_codec(chunks["codec"])
    )
    return mask


def mask_float32_chunks(chunks: Records) -> Records:
    """Return a mask of the `chunks` whose values are stored as float32."""
    mask: Records = (chunks["storage"] == records.REAL) & (chunks["width"] == 4)
    return mask


def add_omitted_text_encodings(reader: Reader, chunks: Records) -> None:
    """Add the encoding of its first page to each text chunk whose footer lists only PLAIN."""
    is_plain = chunks["encodings"] & ~_LEVEL_ENCODINGS == to_bitmask(records.PLAIN)
    for index in zip(*np.nonzero(is_plain & (chunks["storage"] == records.TEXT)), strict=True):
        chunk = chunks[index]
        max_bytes = min(int(chunk["size"]), _MAX_DATA_PAGE_HEADER_BYTES)
        page = read_page_header(reader, int(chunk["start"]), max_bytes)
        # A corrupt header is reported later, when its page is read.
        if page is not None and page["kind"] != DICTIONARY_PAGE and page["encoding"] >= 0:
            chunk["encodings"] |= to_bitmask(min(int(page["encoding"]), _MAX_ENCODING_NUMBER))


def decode_blocks(batch: PageBatch) -> Blocks:
    """Decode the values of `batch`, with each dictionary entry weighted by its use count."""
    layout.select_dictionaries_to_drop(batch.pages, batch.chunks)
    blocks = decode_values(batch)
    if DICTIONARY_PAGE in batch.pages["kind"].tolist():
        count_entry_uses(batch, blocks, batch.chunks["route"] == DECODE)
    return blocks


def decode_values(batch: PageBatch) -> Blocks:
    """Decode each dictionary page and each page of values into a run. Weights are left unset.

    This sets `present`, `prefix` and `first` of those pages, and `values_offset` and `value_type`
    of `batch`. The values are followed in the arena by a spare one for each chunk, which can
    represent its nulls. A chunk that has `drops_dictionary` is left with PLAIN pages only.
    """
    page_count, max_value_count, allows_float32 = prepare_plain_pages(batch)
    batch.value_type = np.float32 if allows_float32 else np.float64
    capacity = max_value_count + len(batch.chunks)
    arena = batch.arena
    batch.values_offset = arena.allocate_bytes((4 if allows_float32 else 8) * capacity)
    weights_offset = arena.allocate_bytes(8 * capacity)
    values = get_decoded_values(batch, capacity)
    workspace = arena.bytes[weights_offset : arena.used_bytes]
    runs = np.empty(page_count, RUN)
    pages = batch.pages
    with acquire_counters() as counters:
        value_count, run_count = decode_value_pages(
            arena.bytes, pages, batch.chunks, values, runs, workspace, *counters
        )
    if run_count < page_count:
        keeps_dictionary = batch.chunks["drops_dictionary"].take(pages["chunk"]) == 0
        batch.pages = pages.compress(keeps_dictionary | (pages["kind"] != DICTIONARY_PAGE))
    weights = workspace[: 8 * value_count].view(np.float64)
    return Blocks(values[:value_count], runs[:run_count], weights)


def get_decoded_values(batch: PageBatch, value_count: int | None = None) -> Floats:
    """Return a view of the batch's decoded values. An allocation in its arena may invalidate it.

    Without `value_count`, the view extends to the end of the arena.
    """
    data = batch.arena.bytes[batch.values_offset : len(batch.arena.bytes) & ~7]
    return data.view(batch.value_type)[:value_count]


def prepare_plain_pages(batch: PageBatch) -> tuple[int, int, bool]:
    """Decompress the pages whose values are decoded, and convert other encodings to PLAIN.

    Return the number of those pages, an upper bound on their total number of values, and whether
    they all allow float32.
    """
    mask = np.empty(len(batch.pages), bool)
    page_count, max_value_count, is_all_plain, allows_float32 = layout.select_value_pages(
        batch.pages, batch.chunks, mask
    )
    decompress_pages(batch, mask)
    if not is_all_plain:
        _convert_pages_to_plain(batch, mask)
        _, max_value_count, _, _ = layout.select_value_pages(batch.pages, batch.chunks, mask)
    return page_count, max_value_count, allows_float32


def count_entry_uses(batch: PageBatch, blocks: Blocks, chunk_mask: Records) -> None:
    """Count the dictionary indices of the chunks in `chunk_mask` into `blocks.weights`.

    `blocks` comes from `decode_values`. The nulls of those chunks are added to its runs.
    """
    chunk_flags = chunk_mask.astype(np.int64)
    page_mask = np.empty(len(batch.pages), bool)
    max_entry_count = layout.select_index_pages(batch.pages, chunk_flags, page_mask)
    decompress_pages(batch, page_mask)
    with acquire_counters(max_entry_count) as counters:
        count_dictionary_indices(
            batch.arena.bytes,
            batch.pages,
            batch.chunks,
            chunk_flags,
            blocks.weights,
            blocks.runs,
            *counters,
        )


def decode_codes(
    batch: PageBatch,
    blocks: Blocks,
    skip_counts: Ints | None = None,
    take_counts: Ints | None = None,
    null_offsets: Ints | None = None,
) -> Indices:
    """Return, for each level of each chunk in turn, the index of its value in `blocks.values`.

    Args:
        batch: The pages to decode.
        blocks: The result of `decode_values(batch)`.
        skip_counts: For each chunk, the number of leading levels to omit. By default, none.
        take_counts: For each chunk, the number of levels to decode after those. By default, all.
        null_offsets: A null of chunk `i` gets the code `len(blocks.values) + null_offsets[i]`.
            By default, all offsets are 0.
    """
    pages = batch.pages
    chunk_count = len(batch.chunks)
    level_counts = _get_level_counts(batch)
    decompress_pages(batch, level_counts >= 0)
    if skip_counts is None or take_counts is None:
        chunk_level_counts = np.bincount(pages["chunk"], np.maximum(level_counts, 0), chunk_count)
        take_counts = chunk_level_counts.astype(np.int64)
        skip_counts = np.zeros(chunk_count, np.int64)
    if null_offsets is None:
        null_offsets = np.zeros(chunk_count, np.int64)

    arena = batch.arena
    code_count = int(take_counts.sum())
    codes_start = arena.allocate_bytes(5 * code_count)  # a uint32 code and a uint8 level each
    codes_stop = codes_start + 4 * code_count
    codes = arena.bytes[codes_start:codes_stop].view(np.uint32)
    level_buffer = arena.bytes[codes_stop : arena.used_bytes]
    null_codes = len(blocks.values) + null_offsets
    with acquire_counters() as counters:
        write_codes(
            arena.bytes,
            pages,
            batch.chunks,
            skip_counts,
            take_counts,
            null_codes,
            codes,
            level_buffer,
            *counters,
        )
    return codes


def decode_definition_levels(batch: PageBatch) -> Bytes:
    """Return the definition levels of all data pages of `batch`."""
    level_count = _prepare_levels(batch)
    arena = batch.arena
    start = arena.allocate_bytes(level_count)
    levels = arena.bytes[start : arena.used_bytes]
    write_definition_levels(arena.bytes, batch.pages, batch.chunks, levels)
    return levels


def find_row_starts(batch: PageBatch) -> Ints:
    """Return the index of each row's first level, followed by the number of levels.

    The pages of `batch` must all belong to one list column.
    """
    capacity = _prepare_levels(batch) // _MIN_EXPECTED_LIST_LENGTH
    while True:
        row_starts = np.empty(capacity + 1, np.int64)
        row_count = write_row_starts(batch.arena.bytes, batch.pages, row_starts)
        if row_count <= capacity:
            return row_starts[: row_count + 1]
        capacity = row_count


def decompress_pages(batch: PageBatch, page_mask: Records) -> None:
    """Verify the checksum of each page in `page_mask`, and give it a decompressed `body`.

    A page whose levels have been counted has been through this already, and is skipped.
    """
    pages = batch.pages
    arena = batch.arena
    checksum_indices = np.empty(len(pages), np.int64)
    requests = np.empty((len(pages), layout.DECOMPRESSION_REQUEST_FIELDS), np.int64)
    free_offset = arena.allocate_bytes(0)
    checksum_count, request_count, body_bytes = layout.assign_body_offsets(
        pages, batch.chunks, page_mask, free_offset, checksum_indices, requests
    )
    arena.allocate_bytes(body_bytes)
    for page_index in checksum_indices[:checksum_count].tolist():
        if compute_page_crc(batch, pages[page_index]) != pages["crc"][page_index]:
            raise FormatError("a page does not match its checksum")
    if request_count:
        _decompress_bodies(arena.bytes.data, requests[:request_count])


def compute_page_crc(batch: PageBatch, page: Records) -> int:
    """Return the CRC-32 of the stored payload of `page`, as the signed integer of a page header."""
    data = batch.arena.bytes.data
    levels_stop = page["levels"] + page["repetition_size"] + page["definition_size"]
    crc = zlib.crc32(data[page["levels"] : levels_stop])
    crc = zlib.crc32(data[page["stored"] : page["stored"] + page["stored_size"]], crc)
    return crc - ((crc >> 31) << 32)


@contextmanager
def acquire_counters(entry_count: int = 0) -> Iterator[tuple[Ints, Ints]]:
    """Yield the zeroed scratch histograms that page kernels take as `counts` and `lanes`.

    They are large enough for the levels of a page and a dictionary of `entry_count` entries. A
    kernel that succeeds leaves them zeroed, so the thread reuses them unless the block raises.
    """
    unchecked_size = 1 << MAX_UNCHECKED_BITS
    size = unchecked_size + max(unchecked_size, entry_count) + 1
    counters: tuple[Ints, Ints] | None = _thread_state.__dict__.pop("counters", None)
    if counters is None or len(counters[0]) < size:
        counters = np.zeros(size, np.int64), np.zeros(2 * LANE_COUNT * LANE_STRIDE, np.int64)
    yield counters
    _thread_state.counters = counters


def _decompress_bodies(data: memoryview, requests: Ints) -> None:
    """Decompress the pages that `layout.assign_body_offsets` listed in `requests`."""
    try:
        for codec, stored_start, stored_stop, body_start, body_stop in requests.tolist():
            body = data[body_start:body_stop]
            if codecs.DECOMPRESSORS[codec](data[stored_start:stored_stop], body) != len(body):
                raise FormatError("the decompressed size of a page differs from that in its header")
    except codecs.DECOMPRESSION_ERRORS as error:
        raise FormatError("a page cannot be decompressed") from error


def _prepare_levels(batch: PageBatch) -> int:
    """Decompress the data pages whose route is DECODE, and return their total number of levels."""
    level_counts = _get_level_counts(batch)
    page_level_counts = [count for count in level_counts.tolist() if count > 0]
    if max(page_level_counts, default=0) > MAX_PAGE_BYTES // 8:
        raise FormatError(PAGE_TOO_LARGE)
    decompress_pages(batch, level_counts >= 0)
    return sum(page_level_counts)


def _get_level_counts(batch: PageBatch) -> Ints:
    """Return the value count of each data page whose route is DECODE, and -1 for other pages."""
    pages = batch.pages
    is_decoded = (batch.chunks["route"] == DECODE)[pages["chunk"]]
    return np.where(is_decoded & (pages["kind"] != DICTIONARY_PAGE), pages["count"], -1)


def _convert_pages_to_plain(batch: PageBatch, page_mask: Records) -> None:
    """Convert the pages of values in `page_mask` to PLAIN, with one byte for each boolean."""
    pages = batch.pages
    chunks = batch.chunks
    page_indices = np.empty(len(pages), np.int64)
    page_count, capacity = layout.select_pages_to_convert(pages, chunks, page_mask, page_indices)
    page_indices = page_indices[:page_count]
    free_offset = batch.arena.allocate_bytes(capacity)
    with acquire_counters() as counters:
        convert_to_plain(batch.arena.bytes, pages, chunks, page_indices, free_offset, *counters)
