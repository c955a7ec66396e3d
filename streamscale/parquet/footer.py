"""Reading, validating and writing the footer of a Parquet file, which is its FileMetaData."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.errors import FormatError, StreamscaleError
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet import codecs
from streamscale.parquet import format as structs
from streamscale.parquet.arrow_schema import narrow_int128_fields
from streamscale.parquet.kernels import chunk_validation, records
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.schema import (
    ARROW_SCHEMA_KEY,
    KeyValuePairs,
    extract_embedded_schemas,
    parse_file_schema,
)
from streamscale.parquet.thrift import ThriftBuffer, build_spans
from streamscale.storage.location import Location, is_store_failure
from streamscale.storage.readers import Reader
from streamscale.storage.sinks import Sink

MAX_FOOTER_BYTES = 1 << 30
FIRST_OFFSET = chunk_validation.FIRST_OFFSET
TRAILER_BYTES = 8  # the length of the footer, and the magic number

FIRST_READ_BYTES = 64 << 10  # most footers fit, and then take one read
# parquet-mr before 1.2.9 omitted the dictionary page's header from total_compressed_size.
_MAX_OMITTED_HEADER_BYTES = 100
_CREATED_BY_PATTERN = re.compile(rb"(\S*)(?: version (\d{1,9})\.(\d{1,9})\.(\d{1,9}))?")


def to_bitmask(*bit_positions: int) -> int:
    """Return the integer in which exactly the bits at `bit_positions` are set."""
    return sum(1 << position for position in bit_positions)


DICTIONARY_ENCODINGS = to_bitmask(records.PLAIN_DICTIONARY, records.RLE_DICTIONARY)
_SUPPORTED_CODECS = to_bitmask(records.UNCOMPRESSED, *codecs.COMPRESSORS)


@contextmanager
def translate_parquet_errors(location: Location) -> Iterator[None]:
    """Convert decoding errors within the block, also pyarrow's, into ones that name `location`."""
    try:
        yield
    except (FormatError, pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, FormatError):
            if str(location) in str(error):
                raise
        elif isinstance(error, StreamscaleError):
            raise
        if is_store_failure(error):
            with location.translate_io_errors("read"):
                raise
        reason = str(error).strip().partition("\n")[0]
        raise FormatError(
            f"cannot read {location}: {reason}; restore the file, or remove it from the sources"
        ) from error


def write_footer(sink: Sink, footer: bytes | Bytes) -> None:
    """End a file with the encoded `footer`, its length and the magic number."""
    sink.write(footer)
    sink.write(structs.build_trailer(footer))


class RawFooter(NamedTuple):
    """A footer that is not yet parsed."""

    data: bytes
    offset: int
    """The offset of the footer in its file."""
    file_offset: int = 0
    """The offset of that file in a concatenation of files that is read as one."""

    @classmethod
    def from_tail(cls, tail: bytes | memoryview, file_size: int, file_offset: int = 0) -> RawFooter:
        """Extract the footer from `tail`, which is the end of a file and includes all of it."""
        length = _parse_footer_size(bytes(tail[-TRAILER_BYTES:]), file_size) + TRAILER_BYTES
        return cls(bytes(tail[-length:-TRAILER_BYTES]), file_size - length, file_offset)


def read_raw_footer(reader: Reader) -> tuple[RawFooter, bytes]:
    """Return a file's footer, and all the bytes that were read from the file's end to get it."""
    tail_size = min(reader.size, FIRST_READ_BYTES)
    tail = reader.read(reader.size - tail_size, tail_size)
    footer_size = _parse_footer_size(tail, reader.size)
    footer_offset = reader.size - TRAILER_BYTES - footer_size
    unread_size = footer_size + TRAILER_BYTES - len(tail)
    if unread_size > 0:
        tail = reader.read(footer_offset, unread_size) + tail
    return RawFooter.from_tail(tail, reader.size), tail


def _parse_footer_size(tail: bytes, file_size: int) -> int:
    """Validate the trailer in `tail`, the last bytes of a file, and return the footer's size."""
    if tail.endswith(structs.ENCRYPTED_MAGIC):
        raise FormatError("the footer is encrypted")
    if not tail.endswith(structs.MAGIC) or file_size < FIRST_OFFSET + TRAILER_BYTES:
        raise FormatError(
            "the file does not end with a footer and the magic number PAR1, "
            "so it is truncated or is not Parquet"
        )
    size = int.from_bytes(tail[-TRAILER_BYTES : -len(structs.MAGIC)], "little")
    if size > file_size - FIRST_OFFSET - TRAILER_BYTES:
        raise FormatError(f"the footer ({size:,} bytes) is longer than the file allows")
    if size > MAX_FOOTER_BYTES:
        raise FormatError(f"the footer ({size:,} bytes) exceeds the limit of 1 GiB")
    return size


class FileSignature(NamedTuple):
    """The parts of a footer that must be equal in files that are read as one."""

    schema_elements: bytes
    column_orders: bytes
    created_by: bytes
    embedded_schemas: tuple[bytes, KeyValuePairs]
    """The result of `extract_embedded_schemas`."""

    def compute_digest(self) -> bytes:
        arrow_fields, declarations = self.embedded_schemas
        parts = [self.schema_elements, self.column_orders, self.created_by, arrow_fields]
        parts += chain.from_iterable(declarations)
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


class Footer:
    """The validated footer of one file, or of several files with the same `FileSignature`.

    Several files act as one file that has all their row groups. `chunk_offsets` then refer to
    the concatenation of the files, while the offsets in the records stay relative to each file.

    Attributes:
        thrift: The encoded footers, to which all spans in the records refer.
        file_metadata: A FILE_METADATA record for each file.
        row_groups: A ROW_GROUP record for each row group.
        column_chunks: COLUMN_CHUNK records, of shape (row groups, leaves).
        column_metadata: COLUMN_METADATA records, of the same shape.
        chunk_offsets, chunk_sizes: The byte range of each column chunk, of the same shape.
        row_counts: The row count of each row group.
        file_indices: For each row group, the index of its file.
        file_row_counts: The row count of each file.
        file_offsets: The offset of each file in the concatenation.
        footer_offsets: The offset of each footer in its file.
        key_values_by_file: The key-value metadata of each file.
        offset, key_values: The footer offset and the key-value metadata of the first file.
    """

    def __init__(self, source: Reader | Sequence[RawFooter]) -> None:
        raw_footers = [read_raw_footer(source)[0]] if isinstance(source, Reader) else source
        encoded_footers, footer_offsets, file_offsets = zip(*raw_footers, strict=True)
        self.offset: int = footer_offsets[0]
        self.footer_offsets = np.array(footer_offsets)
        self.file_offsets = np.array(file_offsets)

        data = b"".join(encoded_footers)
        self.thrift = ThriftBuffer(data)
        footer_spans = build_spans(np.cumsum([0, *map(len, encoded_footers)]))
        tables, end_offsets = structs.FOOTER_PARSER.parse(self.thrift.data, footer_spans)
        file_metadata, pairs, row_groups, column_chunks, column_metadata, size_statistics = tables
        if (file_metadata["encryption_algorithm"]["start"] != ABSENT).any():
            raise FormatError("the column data is encrypted")
        if (end_offsets != footer_spans["stop"]).any():
            raise FormatError("the footer ends before its last byte")
        self.file_metadata = file_metadata
        self.row_groups = row_groups

        self.key_values_by_file = self._read_key_values(data, pairs)
        self.key_values = self.key_values_by_file[0]
        self.signature = self._read_signature(data)
        self.created_by = self.signature.created_by
        self.schema = parse_file_schema(
            self.signature.schema_elements, *self.signature.embedded_schemas
        )

        leaf_count = len(self.schema.leaves)
        if (self.thrift.read_list_lengths(row_groups["chunks"]["start"]) != leaf_count).any():
            raise FormatError(
                f"the columns of a row group do not match the schema's {leaf_count:,} leaves"
            )
        self.column_chunks = column_chunks.reshape(len(row_groups), leaf_count)
        self.column_metadata = column_metadata.reshape(len(row_groups), leaf_count)
        chunk_validation.validate_chunk_types(
            self.thrift.data,
            self.column_metadata,
            size_statistics,
            self.schema.encoded_elements,
            self.schema.leaf_elements,
            self.schema.leaves,
        )

        file_count = len(file_metadata)
        row_group_counts = self.thrift.read_list_lengths(file_metadata["row_groups"]["start"])
        self.row_counts = row_groups["rows"].copy()
        self.file_indices = np.repeat(np.arange(file_count), row_group_counts)
        self.chunk_offsets, self.chunk_sizes = self._locate_chunks()
        self.file_row_counts = sum_by_index(self.file_indices, self.row_counts, file_count)
        num_rows = file_metadata["rows"]
        if ((num_rows != self.file_row_counts) & (num_rows != 0)).any():  # some writers store 0
            raise FormatError("the row counts of the row groups do not add up to num_rows")

    def build_chunk_table(self, row_group_indices: Records, leaf_indices: Records) -> Records:
        """Return CHUNK records of shape (row groups, leaves), with the footer's fields set."""
        leaf_count = len(self.schema.leaves)
        flat_indices = row_group_indices[:, None] * leaf_count + leaf_indices
        chunks: Records = self.schema.leaves.take(flat_indices % max(leaf_count, 1))
        chunks["start"] = self.chunk_offsets.take(flat_indices)
        chunks["size"] = self.chunk_sizes.take(flat_indices)
        column_metadata = self.column_metadata.take(flat_indices)
        for name in ("raw_size", "count", "codec", "encodings"):
            chunks[name] = column_metadata[name]
        # This writer marked compressed pages as uncompressed, so Arrow ignores its is_compressed.
        chunks["always_compressed"] = self._is_created_by(b"parquet-cpp", before_version=(2, 0, 0))
        return chunks

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that this object takes."""
        record_bytes = self.column_metadata.nbytes + self.column_chunks.nbytes
        return 4096 + 2 * len(self.thrift.data) + record_bytes

    @cached_property
    def arrow_metadata(self) -> pq.FileMetaData:
        """The footer as pyarrow parses it, with embedded types that pyarrow can read."""
        if len(self.file_metadata) > 1:
            footer = self._merge_footers()
        else:
            footer = self.thrift.data.tobytes()
        if embedded_schema := self.key_values.get(ARROW_SCHEMA_KEY):
            footer = footer.replace(embedded_schema, narrow_int128_fields(embedded_schema))
        file = structs.wrap_footer_as_file(footer)
        return pq.ParquetFile(file, thrift_container_size_limit=2**31 - 1).metadata

    def _merge_footers(self) -> bytes:
        """Encode one footer for the concatenated files. Its page index offsets are invalid."""
        thrift = ThriftBuffer(self.thrift.data)
        column_metadata = self.column_metadata.copy()
        file_offsets = self.file_offsets[self.file_indices, None]
        for name in ("data_offset", "dictionary_offset"):
            is_set = column_metadata[name] >= FIRST_OFFSET
            column_metadata[name] += np.where(is_set, file_offsets, 0)

        column_chunks = self.column_chunks.flatten()
        column_chunks["metadata"] = thrift.write_structs(
            structs.COLUMN_METADATA, column_metadata.reshape(-1)
        )
        row_groups = self.row_groups.copy()
        chunk_counts = np.full(len(row_groups), len(self.schema.leaves))
        row_groups["chunks"] = thrift.write_lists(structs.COLUMN_CHUNK, column_chunks, chunk_counts)
        row_groups["ordinal"] = ABSENT
        file_metadata = self.file_metadata[:1].copy()
        file_metadata["row_groups"] = thrift.write_lists(structs.ROW_GROUP, row_groups)
        file_metadata["rows"] = self.row_counts.sum()
        return structs.encode_file_metadata(thrift, file_metadata)

    def _read_key_values(self, data: bytes, pairs: Records) -> list[dict[bytes, bytes]]:
        """Split the KEY_VALUE records `pairs`, whose spans refer to `data`, by file."""
        keys = _slice_spans(data, pairs["key"])
        values = _slice_spans(data, pairs["value"])
        items = zip(keys, values, strict=True)
        list_offsets = self.file_metadata["key_value_metadata"]["start"]
        pair_counts = self.thrift.read_list_lengths(list_offsets)
        return [dict(islice(items, pair_count)) for pair_count in pair_counts.tolist()]

    def _read_signature(self, data: bytes) -> FileSignature:
        """Return the signature that all files share. `data` is their encoded footers."""
        first, *others = zip(
            _slice_spans(data, self.file_metadata["schema"]),
            _slice_spans(data, self.file_metadata["column_orders"]),
            _slice_spans(data, self.file_metadata["created_by"]),
            map(extract_embedded_schemas, self.key_values_by_file),
            strict=True,
        )
        if any(other != first for other in others):
            raise FormatError("the files differ in schema, column_orders or created_by")
        return FileSignature(*first)

    def _is_created_by(self, writer_name: bytes, *, before_version: tuple[int, ...]) -> bool:
        """Return whether `created_by` names that writer, with an older version or with none."""
        match = _CREATED_BY_PATTERN.match(self.created_by)
        assert match  # the pattern matches an empty string
        name, *version = match.groups(b"0")
        return name == writer_name and tuple(map(int, version)) < before_version

    def _locate_chunks(self) -> tuple[Ints, Ints]:
        """Return the offset and the size of each column chunk, after validating them."""
        file_paths = self.column_chunks["file_path"]
        if (file_paths["stop"] > file_paths["start"]).any():
            raise FormatError("a column chunk has a file_path, so its data is in another file")
        offsets, sizes = np.empty((2, *self.column_metadata.shape), np.int64)
        chunk_validation.locate_chunks(
            self.column_metadata,
            self.schema.leaves,
            self.row_counts,
            self.footer_offsets[self.file_indices],
            offsets,
            sizes,
        )
        offsets += self.file_offsets[self.file_indices, None]

        # A chunk may extend to the start of the next chunk, or to the footer.
        boundaries = np.sort(np.append(offsets[sizes > 0], self.file_offsets + self.footer_offsets))
        next_indices = np.searchsorted(boundaries, offsets, "right")
        max_sizes = boundaries.take(next_indices, mode="clip") - offsets
        if (sizes > max_sizes).any() or (boundaries[1:] == boundaries[:-1]).any():
            raise FormatError("the byte ranges of two column chunks overlap")
        if self._is_created_by(b"parquet-mr", before_version=(1, 2, 9)):
            padded_sizes = np.where(sizes > 0, sizes + _MAX_OMITTED_HEADER_BYTES, sizes)
            sizes = np.minimum(padded_sizes, max_sizes)
        return offsets, sizes


def _slice_spans(data: bytes, spans: Records) -> list[bytes]:
    """Return the bytes of `data` in each span. An absent span gives empty bytes."""
    return [data[start:stop] for start, stop in spans.tolist()]


def sum_by_index(indices: Ints, values: Ints, length: int) -> Ints:
    """Return `length` exact sums, of which sum `i` adds the `values` where `indices == i`."""
    sums = np.zeros(length, np.int64)
    np.add.at(sums, indices, values)
    return sums


def is_supported_codec(codec_ids: Records) -> Records:
    """Return a mask of the CompressionCodec values in `codec_ids` that `codecs` implements."""
    return (_SUPPORTED_CODECS >> np.minimum(codec_ids, 63)) & 1 == 1  # type: ignore[no-any-return]
