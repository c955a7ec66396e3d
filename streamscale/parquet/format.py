"""The structs of parquet.thrift, with the fields that this package reads or changes.

A field is declared as `name=(field ID, wire type)`. A comment gives its name in the specification
where that differs. Undeclared fields are preserved when a struct is written back.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from enum import IntEnum

import numpy as np
import pyarrow as pa

from streamscale.model.array_types import Bytes, Records
from streamscale.parquet.kernels.records import PAGE
from streamscale.parquet.kernels.thrift import BINARY, BOOL, ENUM_SET, I16, I32, I64, LIST, STRUCT
from streamscale.parquet.thrift import (
    NO_SPAN,
    NestedStructParser,
    StructLayout,
    ThriftBuffer,
    require_field,
)

MAGIC = b"PAR1"
ENCRYPTED_MAGIC = b"PARE"


class PhysicalType(IntEnum):
    INT32 = 1
    INT64 = 2
    INT96 = 3
    FLOAT = 4
    DOUBLE = 5
    BYTE_ARRAY = 6
    FIXED_LEN_BYTE_ARRAY = 7


class Repetition(IntEnum):
    REQUIRED = 0
    OPTIONAL = 1
    REPEATED = 2


SCHEMA_ELEMENT = StructLayout(
    min_encoded_bytes=3,
    type=(1, I32),
    type_length=(2, I32),
    repetition_type=(3, I32),
    name=(4, BINARY),
    num_children=(5, I32),
    converted_type=(6, I32),
    scale=(7, I32),
    precision=(8, I32),
    logical_type=(10, STRUCT),
)
KEY_VALUE = StructLayout(min_encoded_bytes=3, key=require_field(1, BINARY), value=(2, BINARY))
COLUMN_ORDER = StructLayout(min_encoded_bytes=3, type_order=(1, STRUCT))
SORTING_COLUMN = StructLayout(
    min_encoded_bytes=3,
    leaf_index=require_field(1, I32),  # column_idx
    descending=require_field(2, BOOL),
    nulls_first=require_field(3, BOOL),
)
STATISTICS = StructLayout(
    legacy_max=(1, BINARY),  # max, which is deprecated
    legacy_min=(2, BINARY),  # min, which is deprecated
    nulls=(3, I64),  # null_count
    max=(5, BINARY),  # max_value
    min=(6, BINARY),  # min_value
    is_max_value_exact=(7, BOOL),
    is_min_value_exact=(8, BOOL),
    nans=(9, I64),  # nan_count
)
SIZE_STATISTICS = StructLayout(
    unencoded_bytes=(1, I64),  # unencoded_byte_array_data_bytes
    repetition_level_histogram=(2, LIST, I64),
    definition_level_histogram=(3, LIST, I64),
)
_PAGE_ENCODING_STATS = StructLayout(
    page_type=require_field(1, I32),
    encoding=require_field(2, I32),
    count=require_field(3, I32),
)
COLUMN_METADATA = StructLayout(
    type=require_field(1, I32),
    encodings=require_field(2, ENUM_SET, I32),
    path_in_schema=require_field(3, LIST, BINARY),
    codec=require_field(4, I32),
    count=require_field(5, I64),  # num_values, which includes nulls
    raw_size=require_field(6, I64),  # total_uncompressed_size
    size=require_field(7, I64),  # total_compressed_size
    # A copy of the layout, so that the parser does not mix these with the file's pairs.
    key_value_metadata=(8, LIST, copy(KEY_VALUE)),
    data_offset=require_field(9, I64),  # data_page_offset
    index_page_offset=(10, I64),
    dictionary_offset=(11, I64),  # dictionary_page_offset
    statistics=(12, STRUCT),
    encoding_stats=(13, LIST, _PAGE_ENCODING_STATS),
    bloom_filter_offset=(14, I64),
    bloom_filter_length=(15, I32),
    size_statistics=(16, STRUCT, SIZE_STATISTICS),
)
COLUMN_CHUNK = StructLayout(
    min_encoded_bytes=16,
    file_path=(1, BINARY),
    file_offset=require_field(2, I64),
    metadata=require_field(3, STRUCT, COLUMN_METADATA),  # meta_data
    offset_index_offset=(4, I64),
    offset_index_length=(5, I32),
    column_index_offset=(6, I64),
    column_index_length=(7, I32),
)
ROW_GROUP = StructLayout(
    min_encoded_bytes=7,
    chunks=require_field(1, LIST, COLUMN_CHUNK),  # columns
    total_byte_size=require_field(2, I64),
    rows=require_field(3, I64),  # num_rows
    sorting_columns=(4, LIST, SORTING_COLUMN),
    file_offset=(5, I64),
    total_compressed_size=(6, I64),
    ordinal=(7, I16),
)
FILE_METADATA = StructLayout(
    version=require_field(1, I32),
    schema=require_field(2, LIST),  # pyarrow validates its elements
    rows=require_field(3, I64),  # num_rows
    row_groups=require_field(4, LIST, ROW_GROUP),
    key_value_metadata=(5, LIST, KEY_VALUE),
    created_by=(6, BINARY),
    column_orders=(7, LIST, COLUMN_ORDER),
    encryption_algorithm=(8, STRUCT),
)
FOOTER_PARSER = NestedStructParser(
    root=FILE_METADATA,
    output_layouts=[
        FILE_METADATA,
        KEY_VALUE,
        ROW_GROUP,
        COLUMN_CHUNK,
        COLUMN_METADATA,
        SIZE_STATISTICS,
    ],
)

OFFSET_INDEX = StructLayout(page_locations=(1, LIST))
PAGE_LOCATION = StructLayout(
    min_encoded_bytes=7,
    offset=(1, I64),
    compressed_page_size=(2, I32),
    first_row_index=(3, I64),
)
BLOOM_FILTER_HEADER = StructLayout(num_bytes=(1, I32))


def _build_page_header_layout(**details: tuple[int, int]) -> StructLayout:
    """Return the layout of PageHeader. `details` declares the nested header of one page type."""
    return StructLayout(
        dtype=PAGE,
        kind=(1, I32),  # type
        raw_size=(2, I32),  # uncompressed_page_size
        size=(3, I32),  # compressed_page_size
        crc=(4, I32),
        **details,  # type: ignore[arg-type]
    )


_DATA_PAGE_HEADER = StructLayout(
    dtype=PAGE,
    count=(1, I32),  # num_values
    encoding=(2, I32),
    level_encoding=(3, I32),  # definition_level_encoding
    repetition_encoding=(4, I32),  # repetition_level_encoding
)
_INDEX_PAGE_HEADER = StructLayout(dtype=PAGE)
_DICTIONARY_PAGE_HEADER = StructLayout(
    dtype=PAGE,
    count=(1, I32),  # num_values
    encoding=(2, I32),
)
_DATA_PAGE_HEADER_V2 = StructLayout(
    dtype=PAGE,
    count=(1, I32),  # num_values
    nulls=(2, I32),  # num_nulls
    rows=(3, I32),  # num_rows
    encoding=(4, I32),
    definition_size=(5, I32),  # definition_levels_byte_length
    repetition_size=(6, I32),  # repetition_levels_byte_length
    is_compressed=(7, BOOL),
)
_PAGE_LAYOUTS = (
    _build_page_header_layout(details=(5, STRUCT)),  # data_page_header
    _build_page_header_layout(),
    _build_page_header_layout(details=(7, STRUCT)),  # dictionary_page_header
    _build_page_header_layout(details=(8, STRUCT)),  # data_page_header_v2
    _DATA_PAGE_HEADER,
    _INDEX_PAGE_HEADER,
    _DICTIONARY_PAGE_HEADER,
    _DATA_PAGE_HEADER_V2,
)
PAGE_HEADER_FIELD_MAPS = np.stack([layout.field_map for layout in _PAGE_LAYOUTS])
"""The field map of PageHeader for each of the four page types, then that of each nested header.

A PageHeader and its nested header are decoded into the same PAGE record.
"""


def write_key_values(
    thrift: ThriftBuffer, key_values_by_file: Sequence[Mapping[bytes, bytes]]
) -> Records:
    """Encode each mapping as a list of KeyValue. Return the spans; NO_SPAN for an empty mapping."""
    list_lengths = np.array([len(mapping) for mapping in key_values_by_file])
    keys = [key for mapping in key_values_by_file for key in mapping]
    values = [value for mapping in key_values_by_file for value in mapping.values()]
    pairs = KEY_VALUE.create_records(len(keys))
    pairs["key"] = thrift.append_strings(keys)
    pairs["value"] = thrift.append_strings(values)
    spans = thrift.write_lists(KEY_VALUE, pairs, list_lengths)
    spans[list_lengths == 0] = NO_SPAN
    return spans


def encode_file_metadata(thrift: ThriftBuffer, file_metadata: Records) -> bytes:
    """Return the footer for `file_metadata`: one FILE_METADATA whose spans refer to `thrift`."""
    (span,) = thrift.write_structs(FILE_METADATA, file_metadata)
    return thrift.get_bytes(span)


def build_trailer(footer: bytes | Bytes) -> bytes:
    """Return the last eight bytes of a file: the length of `footer`, and the magic number."""
    return len(footer).to_bytes(4, "little") + MAGIC


def wrap_footer_as_file(footer: bytes) -> pa.BufferReader:
    """Return a Parquet file that contains only `footer`, for pyarrow to parse."""
    return pa.BufferReader(b"".join([MAGIC, footer, build_trailer(footer)]))
