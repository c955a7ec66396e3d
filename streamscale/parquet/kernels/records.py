"""The NumPy records that describe column chunks and pages to the page kernels.

Each class below only declares the fields of a record dtype, and is never instantiated. A flag is
an integer that is 0 or 1. A value count includes nulls unless stated otherwise, as in Parquet: it
is the number of definition levels.
"""

from inspect import get_annotations

import numpy as np

# Page types, from the Parquet specification
DATA_PAGE = 0
INDEX_PAGE = 1
DICTIONARY_PAGE = 2
DATA_PAGE_V2 = 3
OPAQUE = -1  # not in the specification: a whole chunk that is copied without being parsed

# Encodings, from the specification
PLAIN = 0
PLAIN_DICTIONARY = 2
RLE = 3
BIT_PACKED = 4
DELTA_BINARY_PACKED = 5
RLE_DICTIONARY = 8
BYTE_STREAM_SPLIT = 9
DENSE_ENCODINGS = 1 << DELTA_BINARY_PACKED | 1 << BYTE_STREAM_SPLIT
"""A bitmask of the value encodings that the kernels convert to PLAIN before decoding."""

# Compression codecs, from the specification
UNCOMPRESSED = 0
SNAPPY = 1
GZIP = 2
LZO = 3
BROTLI = 4
LZ4 = 5
ZSTD = 6
LZ4_RAW = 7

# Values of `Chunk.storage`: how the bytes of a PLAIN value are interpreted
UNSUPPORTED = 0  # only pyarrow decodes the type
SIGNED = 1
UNSIGNED = 2
REAL = 3
BIG_ENDIAN = 4  # a decimal in a fixed-length byte array
BOOLEAN = 5  # this and TEXT are set only by a `ColumnReader` with `keep_types`
TEXT = 6

# Values of `Chunk.route`: what processes the chunk
COPY = 0  # its bytes are copied
RECOMPRESS = 1  # its pages are decompressed and compressed again, but not decoded
DECODE = 2  # the page kernels decode it
SPLICE = 3  # pyarrow decodes it

MAX_PAGE_BYTES = 1 << 30

MIN_USES_PER_ENTRY = 3
"""A new dictionary saves space if its entries are used at least this often on average."""

NULL_MARKER_BITS = 0x7FF8_0000_4E55_4C4C
"""The bit pattern of the NaN with which a transform marks a value that must become null."""


class Chunk:
    """A column chunk, or a range of its pages, and how to process it."""

    # From the footer
    start: int  # file offset of the first page
    size: int  # stored bytes, including page headers
    raw_size: int  # uncompressed bytes, including page headers
    count: int  # value count
    codec: int  # compression codec
    encodings: int  # bitmask of the encodings that the footer lists
    stated_nulls: int  # null count in the footer's statistics
    stated_min: float  # minimum in the footer's statistics; NaN if absent
    stated_max: float  # maximum in the footer's statistics; NaN if absent
    always_compressed: int  # flag: readers ignore `is_compressed` in this writer's page headers

    # From the schema
    storage: int  # SIGNED, UNSIGNED, REAL and so on
    width: int  # bytes per PLAIN value
    max_definition: int  # maximum definition level
    max_repetition: int  # maximum repetition level; 0 unless the leaf is in a list
    divisor: float  # 10 ** scale for a decimal, otherwise 1

    # For a range of pages. `size`, `raw_size` and `count` then cover only those pages.
    dictionary_size: int  # bytes of the dictionary page, read from `start`; 0 if it is not needed
    gap: int  # bytes skipped between those and the first data page of the range
    rows: int  # number of rows that start in the range
    skip: int  # number of those rows that precede the requested rows
    take: int  # number of requested rows

    # From the job
    route: int  # COPY, RECOMPRESS, DECODE or SPLICE
    column: int  # index among the columns that are read or transformed
    new_codec: int  # compression codec of the output
    new_width: int  # bytes per float in the output; 0 for other types
    by_rows: int  # flag: the transform receives the values in row order
    needs_counts: int  # flag: the transform receives the use count of each dictionary entry
    is_optional: int  # flag: the leaf itself is nullable, and not only a struct or list around it
    becomes_optional: int  # flag: the leaf is required in the input and nullable in the output
    adds_nulls: int  # flag: the transform may replace values with nulls
    fills_nulls: int  # flag: the transform replaces nulls with values
    drops_dictionary: int  # flag: the dictionary is expanded into PLAIN pages
    allows_float32: int  # flag: the values are float32, and their consumer needs no float64
    slot_size: int  # working memory per value, in bytes, if the pages may be rebuilt; otherwise 0


class Page:
    """A page of a `PageBatch`. A field that is not set holds `ABSENT`.

    Offsets are into the batch's arena, unless stated otherwise.
    """

    # From the page header
    kind: int  # page type
    raw_size: int  # uncompressed bytes of the payload, which is everything after the header
    size: int  # stored bytes of the payload
    crc: int  # CRC-32 of the stored payload, as a signed integer
    details: int  # offset of the nested header struct that is specific to the page type
    details_stop: int  # offset of the end of that struct
    count: int  # value count, or the number of entries of a dictionary
    nulls: int  # null count (version 2 only)
    rows: int  # row count (version 2 only)
    encoding: int  # encoding of the values
    level_encoding: int  # encoding of the definition levels (version 1 only)
    repetition_encoding: int  # encoding of the repetition levels (version 1 only)
    repetition_size: int  # bytes of repetition levels in version 2, otherwise 0
    definition_size: int  # bytes of definition levels in version 2, otherwise 0
    is_compressed: int  # flag: the bytes at `stored` are compressed

    # Location in the batch
    chunk: int  # index of the page's chunk in the batch
    carried: int  # flag: a copy of a dictionary page that an earlier batch has already written
    levels: int  # offset of the payload, which in version 2 starts with the levels
    stored: int  # offset of the payload after any version 2 levels, as stored
    stored_size: int  # bytes at `stored`
    body: int  # offset of the same bytes once they are decompressed
    body_size: int  # bytes at `body`
    prefix: int  # bytes of version 1 levels at the start of the body
    repetition_prefix: int  # the part of `prefix` that holds repetition levels

    # From decoding and encoding
    present: int  # number of non-null values
    first: int  # index of the page's first value among the batch's decoded values
    counted: int  # flag: the levels of this data page have been read, and `present` is set
    fresh: int  # flag: the body is new, and has yet to be compressed
    irregular: int  # flag: the output values include NaN or infinity
    nans: int  # number of NaN among the output values
    min: float  # minimum of the output values
    max: float  # maximum of the output values

    # In the output
    header: int  # offset of the new header
    header_size: int  # bytes of the new header; from `read_page_header`, of the stored one
    offset: int  # position of the page in the output
    length: int  # bytes of the header and payload in the output


class WrittenChunk:
    """The totals of a column chunk of the output file, from which its footer entry is built."""

    start: int  # file offset of the first page
    size: int  # stored bytes, including page headers
    raw_size: int  # uncompressed bytes, including page headers
    data_start: int  # file offset of the first data page
    count: int  # value count
    nulls: int  # null count; valid only if `uncounted` is 0
    uncounted: int  # nonzero if the levels of some page were not read
    encodings: int  # bitmask of the encodings that the pages use
    irregular: int  # nonzero if the values include NaN or infinity
    nans: int  # number of NaN
    min: float  # minimum value
    max: float  # maximum value


class NullFill:
    """The value that replaces the nulls of a column chunk."""

    value: float  # the replacement, already transformed
    uses: float  # number of nulls that it replaces
    is_entry: int  # flag: it is appended to the chunk's dictionary


def build_record_dtype(declaration: type) -> np.dtype:
    """Return a record dtype with an int64 or float64 field for each annotation of `declaration`."""
    field_dtypes = {int: np.int64, float: np.float64}
    annotations = get_annotations(declaration, eval_str=True)
    return np.dtype([(name, field_dtypes[annotation]) for name, annotation in annotations.items()])


CHUNK = build_record_dtype(Chunk)
PAGE = build_record_dtype(Page)
WRITTEN_CHUNK = build_record_dtype(WrittenChunk)
NULL_FILL = build_record_dtype(NullFill)
