"""Encoding and compressing the pages of a batch.

Most functions allocate memory in the batch's arena, and call the kernel of the same name.
"""

import numpy as np

from streamscale.kernels.blocks import NO_WEIGHTS
from streamscale.model.array_types import Bytes, Floats, Ints, Records
from streamscale.parquet import codecs
from streamscale.parquet.kernels import dictionaries, encoding, framing, rebuilding
from streamscale.parquet.kernels.records import NULL_FILL, PAGE
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.page_decoding import (
    acquire_counters,
    compute_page_crc,
    decompress_pages,
    get_decoded_values,
    prepare_plain_pages,
)
from streamscale.parquet.rewrite.page_writer import EncodedPages

MAX_COMPRESSED_FRACTION = 0.92
"""Compression is worthwhile only if it leaves less than this fraction of the bytes."""

_MIN_REPRESENTATIVE_PAGE_BYTES = 1024


def create_empty_fills(batch: PageBatch) -> Records:
    """Return a NULL_FILL for each chunk of `batch` that adds nothing to its dictionary."""
    return np.zeros(len(batch.chunks), NULL_FILL)


def rebuild_pages(
    batch: PageBatch,
    definition_levels: Bytes,
    codes: Indices,
    null_code: int,
    fills: Records | None = None,
) -> None:
    """Give the data pages new levels, and new indices or values, after nulls were added or filled.

    `codes` has the index of a decoded value for each of `definition_levels`, or `null_code` for a
    null. `fills` has the NULL_FILL of each chunk.
    """
    if fills is None:
        fills = create_empty_fills(batch)
    arena = batch.arena
    capacity = rebuilding.compute_rebuild_capacity(batch.pages, batch.chunks)
    out_offset = arena.allocate_bytes(capacity)
    arena.used_bytes = rebuilding.rebuild_pages(
        arena.bytes,
        batch.pages,
        batch.chunks,
        batch.values_offset,
        definition_levels,
        codes,
        null_code,
        fills,
        out_offset,
    )


def encode_values(
    batch: PageBatch, use_counts: Floats = NO_WEIGHTS, fills: Records | None = None
) -> None:
    """Encode the transformed values as the bodies of the dictionary pages and PLAIN pages.

    `use_counts` is parallel to the values, and is needed if there is a dictionary. `fills` has the
    NULL_FILL of each chunk.
    """
    if fills is None:
        fills = create_empty_fills(batch)
    arena = batch.arena
    pages = batch.pages
    chunks = batch.chunks
    value_width = np.dtype(batch.value_type).itemsize
    capacity = encoding.compute_encoding_capacity(pages, chunks, value_width)
    out_offset = arena.allocate_bytes(capacity)
    values = get_decoded_values(batch)
    encoding.encode_values(
        arena.bytes, pages, chunks, values, batch.values_offset, use_counts, fills, out_offset
    )


def build_dictionaries(batch: PageBatch, *, is_encoded: bool) -> None:
    """Dictionary-encode each chunk that starts in `batch` with PLAIN pages, if its values repeat.

    `is_encoded` is True for pages from `encode_values`, and False for pages of the input.
    """
    if batch.first_level_index:  # a dictionary must be the first page of its chunk
        return
    pages = batch.pages
    chunks = batch.chunks
    arena = batch.arena
    value_widths = chunks["new_width" if is_encoded else "width"].copy()
    first_pages = np.empty(len(chunks), np.int64)
    chunk_count = dictionaries.find_plain_chunks(pages, chunks, value_widths, first_pages)
    if not chunk_count:
        return
    first_pages = first_pages[:chunk_count]
    if not is_encoded:
        prepare_plain_pages(batch)

    with acquire_counters() as counters:
        max_value_count, capacity = dictionaries.measure_plain_chunks(
            arena.bytes, pages, chunks, value_widths, first_pages, *counters
        )
    workspace_offset = arena.allocate_bytes(4 * (dictionaries.HASH_TABLE_SIZE + max_value_count))
    out_offset = arena.allocate_bytes(capacity)
    workspace = arena.bytes[workspace_offset:out_offset].view(np.uint32)

    new_pages = np.empty(len(pages) + chunk_count, PAGE)
    page_count, out_stop = dictionaries.build_dictionaries(
        arena.bytes, pages, value_widths, first_pages, workspace, out_offset, new_pages
    )
    arena.used_bytes = out_stop if out_stop > out_offset else workspace_offset
    batch.pages = new_pages[:page_count]


def finalize_pages(batch: PageBatch) -> EncodedPages:
    """Compress the pages that have a new body or a new codec, and encode all page headers."""
    pages = batch.pages
    is_recompressed = np.empty(len(pages), bool)
    if framing.select_recompressed_pages(pages, batch.chunks, is_recompressed):
        decompress_pages(batch, is_recompressed)
    requests = np.empty((len(pages), framing.COMPRESSION_REQUEST_FIELDS), np.int64)
    request_count, has_crc, max_split_size = framing.store_uncompressed(
        batch.arena.bytes, pages, batch.chunks, requests
    )
    if max_split_size:
        from streamscale.parquet.kernels.byte_streams import split_byte_streams

        scratch_offset = batch.arena.allocate_bytes(max_split_size)
        split_byte_streams(batch.arena.bytes, pages, batch.chunks, scratch_offset)
    if request_count:
        _compress_pages(batch, requests[:request_count])
    if has_crc:
        for i in np.flatnonzero((pages["fresh"] == 1) & (pages["crc"] != ABSENT)).tolist():
            pages["crc"][i] = compute_page_crc(batch, pages[i])
    return EncodedPages.from_page_batch(batch)


def _compress_pages(batch: PageBatch, requests: Ints) -> None:
    """Compress the pages that `framing.store_uncompressed` listed in `requests`.

    A page that may stay uncompressed does so if compression is not worthwhile.
    """
    arena = batch.arena
    stored_offsets = batch.pages["stored"]
    stored_sizes = batch.pages["stored_size"]
    is_compressed = batch.pages["is_compressed"]
    # The pages of a chunk are similar, so after one incompressible page the rest are not tried.
    incompressible_chunk = -1
    for request in requests.tolist():
        page_index, chunk_index, codec, may_stay_uncompressed, prefers_speed, start, size = request
        if may_stay_uncompressed and chunk_index == incompressible_chunk:
            continue
        out_offset = arena.allocate_bytes(codecs.get_max_compressed_size(size))
        memory = arena.bytes.data
        compressors = codecs.FAST_COMPRESSORS if prefers_speed else codecs.COMPRESSORS
        compressed_size = compressors[codec](
            memory[start : start + size], memory[out_offset : arena.used_bytes]
        )
        if may_stay_uncompressed and compressed_size >= MAX_COMPRESSED_FRACTION * size:
            arena.used_bytes = out_offset
            if size > _MIN_REPRESENTATIVE_PAGE_BYTES:
                incompressible_chunk = chunk_index
        else:
            arena.used_bytes = out_offset + compressed_size
            stored_offsets[page_index] = out_offset
            stored_sizes[page_index] = compressed_size
            is_compressed[page_index] = True
