"""Validating the column chunks that a rewrite copies.

Copied chunks are never decoded, so a corrupt footer would produce an unreadable output. Where the
rest of the footer does not confirm a chunk's metadata, pyarrow decodes that chunk first.

All masks here have the shape (row groups, leaves).
"""

from itertools import islice
from weakref import WeakSet

import numpy as np

from streamscale.model.array_types import Ints, Records
from streamscale.parquet.arrow_reader import ArrowReader
from streamscale.parquet.codecs import CODEC_BY_NAME
from streamscale.parquet.footer import DICTIONARY_ENCODINGS, Footer, to_bitmask
from streamscale.parquet.kernels.records import (
    BYTE_STREAM_SPLIT,
    DATA_PAGE,
    DATA_PAGE_V2,
    UNCOMPRESSED,
)
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.page_batches import read_page_header
from streamscale.parquet.schema import FileSchema
from streamscale.storage.readers import Reader

_BATCH_ROWS = 1024
_MAX_PAGE_HEADER_BYTES = 16 << 10  # a chunk with a longer header is decoded in full
_FIRST_UNKNOWN_ENCODING_BIT = to_bitmask(BYTE_STREAM_SPLIT + 1)

_validated_schemas: WeakSet[FileSchema] = WeakSet()


def validate_copied_chunks(
    reader: Reader, footer: Footer, row_group_indices: Ints, changed_leaves: Ints
) -> None:
    """Raise pyarrow's error for a corrupt chunk of these row groups, outside `changed_leaves`."""
    is_copied = np.zeros(footer.chunk_sizes.shape, bool)
    is_copied[row_group_indices] = True
    is_copied[:, changed_leaves] = False
    if not is_copied.any():
        return

    needs_full_read = _mask_unconfirmed_extents(footer)
    if reader.location.is_local:  # in an object store, each page header would take a request
        needs_full_read |= _mask_wrong_value_counts(reader, footer, is_copied)
    needs_first_batch = _mask_unconfirmed_codecs(footer)
    if footer.schema not in _validated_schemas:
        first_row_group = row_group_indices[0]
        needs_first_batch[first_row_group] |= _mask_unconfirmed_types(footer, first_row_group)

    arrow_reader = ArrowReader(reader, footer)
    _decode_chunks(arrow_reader, is_copied & needs_full_read, max_batch_count=None)
    _decode_chunks(
        arrow_reader, is_copied & needs_first_batch & ~needs_full_read, max_batch_count=1
    )
    _validated_schemas.add(footer.schema)


def _decode_chunks(arrow_reader: ArrowReader, mask: Records, max_batch_count: int | None) -> None:
    """Decode and discard up to `max_batch_count` batches of each chunk in `mask`."""
    for row_group_index in np.flatnonzero(mask.any(axis=1)).tolist():
        leaf_indices = np.flatnonzero(mask[row_group_index]).tolist()
        batches = arrow_reader.iter_batches(row_group_index, leaf_indices, _BATCH_ROWS)
        for _ in islice(batches, max_batch_count):
            pass


def _mask_unconfirmed_types(footer: Footer, row_group_index: int) -> Records:
    """Return a mask of the leaves whose type should be tested by decoding this row group."""
    column_metadata = footer.column_metadata[row_group_index]
    # With other codecs or encodings, pyarrow also fails on valid chunks.
    has_common_codec = np.isin(column_metadata["codec"], list(CODEC_BY_NAME.values()))
    is_decodable = has_common_codec & (column_metadata["encodings"] < _FIRST_UNKNOWN_ENCODING_BIT)
    if not footer.schema.matches_embedded_schema:
        return is_decodable  # type: ignore[no-any-return]
    # The size of a fixed-size list is only in the embedded schema, so nothing confirms it.
    return is_decodable & (footer.schema.leaves["max_repetition"] > 0)  # type: ignore[no-any-return]


def _mask_wrong_value_counts(reader: Reader, footer: Footer, is_copied: Records) -> Records:
    """Return a mask of the copied list chunks whose page headers do not confirm num_values.

    The row count confirms num_values of other chunks, and so do size statistics.
    """
    is_list = footer.schema.leaves["max_repetition"] > 0
    lacks_size_statistics = footer.column_metadata["size_statistics"]["start"] == ABSENT
    is_wrong = np.zeros(is_copied.shape, bool)
    for index in zip(*np.nonzero(is_copied & is_list & lacks_size_statistics), strict=True):
        offset = int(footer.chunk_offsets[index])
        value_count = _count_values(reader, offset, offset + int(footer.chunk_sizes[index]))
        is_wrong[index] = value_count != footer.column_metadata["count"][index]
    return is_wrong


def _count_values(reader: Reader, start: int, stop: int) -> int | None:
    """Return the sum of num_values over the data pages between the offsets `start` and `stop`.

    Return None if a page header cannot be parsed.
    """
    value_count = 0
    offset = start
    while offset < stop:
        page = read_page_header(reader, offset, min(_MAX_PAGE_HEADER_BYTES, stop - offset))
        if page is None:
            return None
        # ABSENT is negative, so each maximum also skips an absent field.
        if page["kind"] in (DATA_PAGE, DATA_PAGE_V2):
            value_count += max(int(page["count"]), 0)
        offset += int(page["header_size"]) + max(int(page["size"]), 0)
    return value_count


def _mask_unconfirmed_extents(footer: Footer) -> Records:
    """Return a mask of the chunks that do not end where the footer says something else starts."""
    column_chunks = footer.column_chunks
    file_offsets = footer.file_offsets[footer.file_indices, None]
    section_offsets = [
        footer.chunk_offsets,
        footer.file_offsets + footer.footer_offsets,
        footer.column_metadata["bloom_filter_offset"] + file_offsets,
        column_chunks["column_index_offset"] + file_offsets,
        column_chunks["offset_index_offset"] + file_offsets,
    ]
    section_starts = np.sort(np.concatenate(section_offsets, axis=None))

    chunk_stops = footer.chunk_offsets + footer.chunk_sizes
    # Some writers append a copy of ColumnMetaData to each chunk, and file_offset points near it.
    has_metadata_copy = column_chunks["file_offset"] > footer.column_metadata["data_offset"]
    metadata_sizes = column_chunks["metadata"]["stop"] - column_chunks["metadata"]["start"]
    next_offsets = np.where(has_metadata_copy, chunk_stops + metadata_sizes, chunk_stops)
    # A binary search, because np.isin would import numpy.ma.
    nearest_starts = section_starts.take(section_starts.searchsorted(next_offsets), mode="clip")
    ends_at_section = nearest_starts == next_offsets

    # polars sets file_offset to the first data page plus the size, which ignores a dictionary.
    ends_at_file_offset = chunk_stops == column_chunks["file_offset"] + file_offsets
    is_confirmed = ends_at_section | (ends_at_file_offset & ~_mask_unlocated_dictionaries(footer))
    return ~is_confirmed  # type: ignore[no-any-return]


def _mask_unlocated_dictionaries(footer: Footer) -> Records:
    """Return a mask of dictionary-encoded chunks that do not start at dictionary_page_offset."""
    column_metadata = footer.column_metadata
    offsets_in_file = footer.chunk_offsets - footer.file_offsets[footer.file_indices, None]
    uses_dictionary = column_metadata["encodings"] & DICTIONARY_ENCODINGS != 0
    starts_elsewhere = offsets_in_file != column_metadata["dictionary_offset"]
    return uses_dictionary & starts_elsewhere  # type: ignore[no-any-return]


def _mask_unconfirmed_codecs(footer: Footer) -> Records:
    """Return a mask of the chunks whose codec should be tested by decoding them.

    Where another codec in the file would fit a chunk's sizes too, that is each leaf's first chunk
    with each codec. It is also every UNCOMPRESSED chunk whose two sizes differ.
    """
    codec_ids = footer.column_metadata["codec"]
    is_uncompressed = codec_ids == UNCOMPRESSED
    has_equal_sizes = footer.column_metadata["size"] == footer.column_metadata["raw_size"]
    compressed_ids = codec_ids[~is_uncompressed]
    has_several_codecs = (compressed_ids != compressed_ids[:1]).any()
    is_partly_compressed = is_uncompressed.any() and not is_uncompressed.all()
    is_ambiguous = has_several_codecs | (has_equal_sizes & is_partly_compressed)

    leaf_count = codec_ids.shape[1]
    codec_leaf_keys = np.where(is_ambiguous, codec_ids * leaf_count + np.arange(leaf_count), -1)
    _, first_indices = np.unique(codec_leaf_keys, return_index=True)
    is_first = np.zeros(codec_ids.shape, bool)
    is_first.flat[first_indices] = True
    has_contradictory_sizes = is_uncompressed & ~has_equal_sizes
    return (is_ambiguous & is_first) | has_contradictory_sizes  # type: ignore[no-any-return]
