"""Validating the metadata of each column chunk against the rest of the footer.

`column_metadata` is a COLUMN_METADATA table of shape (row groups, leaves), and `leaves` has a CHUNK
record for each leaf of the schema.
"""

from typing import Any

from streamscale.errors import FormatError
from streamscale.jit.compiler import int64, kernel, subroutine
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.thrift import ABSENT, read_list_header, read_zigzag_varint

FIRST_OFFSET = 4  # the first offset after the magic number
_BYTE_ARRAY = 6  # the physical type
_MAX_ROW_GROUP_ROWS = 1 << 48


@kernel
def validate_chunk_types(
    footer_data: Bytes,
    column_metadata: Records,
    size_statistics: Records,
    schema_data: Bytes,
    leaf_elements: Records,
    leaves: Records,
) -> None:
    """Raise FormatError unless each chunk has the type, name and levels of its schema leaf.

    `size_statistics` has a record for each chunk that has them, in order. The spans in
    `leaf_elements` refer to `schema_data`, and all other spans to `footer_data`.
    """
    statistics_index = 0
    for row_group in column_metadata:
        for i in range(len(leaves)):
            chunk = row_group[i]
            element = leaf_elements[i]
            leaf = leaves[i]
            path = footer_data[chunk.path_in_schema.start : chunk.path_in_schema.stop]
            name = schema_data[element.name.start : element.name.stop]
            if chunk.type != element.type:
                raise FormatError("the type of a column chunk does not match the schema")
            # Some writers name a list's items differently in the path and in the schema.
            if not leaf.max_repetition and not _has_suffix(path, name):
                raise FormatError("the path of a column chunk does not match the schema")
            if chunk.size_statistics.start == ABSENT:
                continue

            statistics = size_statistics[statistics_index]
            statistics_index += 1
            repetitions = statistics.repetition_level_histogram
            definitions = statistics.definition_level_histogram
            if not (
                (statistics.unencoded_bytes == ABSENT or element.type == _BYTE_ARRAY)
                and _is_valid_histogram(footer_data, repetitions, leaf.max_repetition, chunk.count)
                and _is_valid_histogram(footer_data, definitions, leaf.max_definition, chunk.count)
            ):
                raise FormatError("the size statistics of a column chunk do not match the schema")


@subroutine
def _has_suffix(text: Bytes, suffix: Bytes) -> bool:
    is_match = len(text) >= len(suffix)
    for i in range(1, len(suffix) + 1):
        is_match = is_match and text[-i] == suffix[-i]
    return is_match


@subroutine
def _is_valid_histogram(data: Bytes, span: Any, max_level: int, value_count: int) -> bool:
    """Return whether the level histogram at `span` has one bin per level, totaling `value_count`.

    A histogram that is absent, empty or all zeros is also valid.
    """
    if span.start == ABSENT:
        return True
    _, bin_count, offset = read_list_header(data, span.start)
    total = int64(0)
    for _ in range(bin_count):
        frequency, offset = read_zigzag_varint(data, offset)
        total += frequency
    return bin_count == 0 or (bin_count == max_level + 1 and total in (0, value_count))


@kernel
def locate_chunks(
    column_metadata: Records,
    leaves: Records,
    row_counts: Ints,
    footer_offsets: Ints,
    chunk_offsets: Ints,
    chunk_sizes: Ints,
) -> None:
    """Fill `chunk_offsets` and `chunk_sizes` with the byte range of each chunk in its file.

    `row_counts` and `footer_offsets` have an entry for each row group. Raise FormatError if a chunk
    does not lie before the footer, or if its value count contradicts the row count.
    """
    for row_group in range(len(row_counts)):
        row_count = row_counts[row_group]
        footer_offset = footer_offsets[row_group]
        if not 0 <= row_count <= _MAX_ROW_GROUP_ROWS:
            raise FormatError("num_rows of a row group is negative or exceeds 2^48")
        for i in range(len(leaves)):
            chunk = column_metadata[row_group, i]
            has_long_lists = leaves[i].max_repetition and 0 < row_count < chunk.count
            if chunk.count != row_count and not has_long_lists:
                raise FormatError(
                    "num_values of a column chunk contradicts its row group's num_rows"
                )

            start = chunk.data_offset
            size = chunk.size
            # For no dictionary, writers omit dictionary_page_offset or store 0.
            has_dictionary = chunk.dictionary_offset >= FIRST_OFFSET
            if has_dictionary and (chunk.dictionary_offset < start or start < FIRST_OFFSET):
                start = chunk.dictionary_offset
            if not row_count:
                start = FIRST_OFFSET
                size = 0
            elif not (
                FIRST_OFFSET <= start < footer_offset
                and 0 < size <= footer_offset - start
                and chunk.data_offset - start < size
            ):
                raise FormatError("the footer locates a column chunk outside the file")
            elif min(chunk.raw_size, chunk.codec) < 0:
                raise FormatError("a column chunk has a negative codec or total_uncompressed_size")
            chunk_offsets[row_group, i] = start
            chunk_sizes[row_group, i] = size
