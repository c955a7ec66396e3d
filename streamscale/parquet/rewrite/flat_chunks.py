"""Encoding flat Arrow columns of numbers and strings as column chunks, with the page kernels.

Their pages are finished as those of a rewritten file are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar.compact import is_compact
from streamscale.columnar.numbers import allocate_array
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet import format as structs
from streamscale.parquet.footer import to_bitmask
from streamscale.parquet.format import PhysicalType
from streamscale.parquet.kernels import framing
from streamscale.parquet.kernels.records import CHUNK, DECODE, MAX_PAGE_BYTES, PAGE, RLE
from streamscale.parquet.kernels.thrift import ABSENT, BINARY
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.rewrite.flat_pages import (
    ChunkPages,
    write_column_pages,
    write_compact_pages,
)
from streamscale.parquet.rewrite.page_encoding import build_dictionaries, finalize_pages
from streamscale.parquet.rewrite.page_writer import create_written_chunks
from streamscale.parquet.thrift import ThriftBuffer
from streamscale.tuning import get_tuning

_PHYSICAL_TYPE_BY_ID = {
    pa.int8().id: PhysicalType.INT32,
    pa.int16().id: PhysicalType.INT32,
    pa.int32().id: PhysicalType.INT32,
    pa.int64().id: PhysicalType.INT64,
    pa.float32().id: PhysicalType.FLOAT,
    pa.float64().id: PhysicalType.DOUBLE,
    pa.string().id: PhysicalType.BYTE_ARRAY,
    pa.large_string().id: PhysicalType.BYTE_ARRAY,
}
_NUMBER_DTYPES: dict[PhysicalType, np.dtype] = {
    PhysicalType.INT32: np.dtype("<i4"),
    PhysicalType.INT64: np.dtype("<i8"),
    PhysicalType.FLOAT: np.dtype("<f4"),
    PhysicalType.DOUBLE: np.dtype("<f8"),
}


class EncodedChunks(NamedTuple):
    """Some of the column chunks of a row group."""

    data: Bytes
    thrift: ThriftBuffer
    metadata: Records
    """The COLUMN_METADATA of each chunk. Its offsets refer to `data`, and its spans to `thrift`."""
    column_indices: Ints
    """The index in the table of each chunk's top-level column."""


def is_flat_column(field: pa.Field, column: pa.ChunkedArray) -> bool:
    """Return whether `encode_flat_chunks` takes `column`."""
    may_have_nulls = column.null_count or is_compact(column.type, field.type)
    if field.type.id not in _PHYSICAL_TYPE_BY_ID or (may_have_nulls and not field.nullable):
        return False
    is_number = _PHYSICAL_TYPE_BY_ID[field.type.id] in _NUMBER_DTYPES
    return is_number or bool(column.nbytes < MAX_PAGE_BYTES)


def encode_flat_chunks(
    columns: Sequence[pa.ChunkedArray], schema: pa.Schema, column_indices: Sequence[int], codec: int
) -> Iterator[EncodedChunks]:
    """Encode the `columns` of `schema` at `column_indices`, a few MB at a time."""
    pending_indices = list(reversed(column_indices))
    while pending_indices:
        arena = Arena.acquire_from_pool()
        pages_by_index = {}
        while pending_indices and arena.used_bytes < get_tuning().page_batch_bytes:
            index = pending_indices.pop()
            pages_by_index[index] = _write_pages(arena, schema.field(index), columns[index])
        yield _encode_batch(arena, schema, pages_by_index, codec)


def _write_pages(arena: Arena, field: pa.Field, column: pa.ChunkedArray) -> ChunkPages:
    dtype = _NUMBER_DTYPES.get(_PHYSICAL_TYPE_BY_ID[field.type.id])
    if is_compact(column.type, field.type):
        return write_compact_pages(arena, column.chunks, dtype)
    return write_column_pages(arena, column, field.nullable, dtype)


def _encode_batch(
    arena: Arena, schema: pa.Schema, pages_by_index: dict[int, ChunkPages], codec: int
) -> EncodedChunks:
    """Finish the pages of the columns of `schema` in `pages_by_index`, and release `arena`."""
    fields = list(map(schema.field, pages_by_index))
    physical_types = [_PHYSICAL_TYPE_BY_ID[field.type.id] for field in fields]
    chunks = np.zeros(len(fields), CHUNK)
    chunks["route"] = DECODE
    chunks["codec"] = chunks["new_codec"] = codec
    for index, physical_type in enumerate(physical_types):
        if physical_type in _NUMBER_DTYPES:
            chunks["new_width"][index] = _NUMBER_DTYPES[physical_type].itemsize
    chunk_pages = list(pages_by_index.values())
    # np.concatenate takes microseconds for each field of each array of records.
    pages = np.frombuffer(
        bytearray().join(chunk.pages.view(np.uint8).data for chunk in chunk_pages), PAGE
    )
    pages["chunk"] = np.repeat(np.arange(len(chunks)), [len(chunk.pages) for chunk in chunk_pages])

    batch = PageBatch(arena, pages, chunks, first_chunk_index=0, source_bytes=0)
    build_dictionaries(batch, is_encoded=True)
    encoded = finalize_pages(batch)
    written_chunks = create_written_chunks(len(chunks))
    framing.assign_offsets(batch.pages, 0, written_chunks)
    data = allocate_array(encoded.size_bytes, dtype=np.uint8)
    encoded.copy_to(data)

    thrift = ThriftBuffer(b"", spare_bytes=512 * len(chunks))
    metadata = _create_metadata(written_chunks)
    metadata["type"] = physical_types
    metadata["codec"] = codec
    metadata["path_in_schema"] = thrift.append_strings([_encode_path(f.name) for f in fields])
    metadata["statistics"] = _encode_statistics(thrift, chunk_pages, written_chunks, chunks)
    return EncodedChunks(data, thrift, metadata, np.array(list(pages_by_index)))


def _create_metadata(written_chunks: Records) -> Records:
    """Return a COLUMN_METADATA with the sizes, offsets and encodings of each WRITTEN_CHUNK."""
    metadata = structs.COLUMN_METADATA.create_records(len(written_chunks))
    for name in ("count", "size", "raw_size"):
        metadata[name] = written_chunks[name]
    metadata["encodings"] = written_chunks["encodings"] | to_bitmask(RLE)
    metadata["data_offset"] = written_chunks["data_start"]
    has_dictionary = written_chunks["start"] < written_chunks["data_start"]
    metadata["dictionary_offset"] = np.where(has_dictionary, written_chunks["start"], ABSENT)
    return metadata


def _encode_path(name: str) -> bytes:
    """Return the Thrift list whose only item is the string `name`."""
    encoded_name = name.encode()
    header = bytearray([1 << 4 | BINARY])
    size = len(encoded_name)
    while size > 0x7F:  # a varint
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + encoded_name


def _encode_statistics(
    thrift: ThriftBuffer,
    chunk_pages: Sequence[ChunkPages],
    written_chunks: Records,
    chunks: Records,
) -> Records:
    """Append a Statistics struct for each chunk to `thrift`, and return the spans."""
    records = structs.STATISTICS.create_records(len(chunk_pages))
    records["nulls"] = written_chunks["nulls"]
    records["nans"] = [chunk.nan_count for chunk in chunk_pages]
    has_extremes = np.array([chunk.extremes is not None for chunk in chunk_pages])
    is_number = chunks["new_width"] > 0  # old readers would compare strings as signed bytes
    for side, name in enumerate(("min", "max")):
        values = [chunk.extremes[side] for chunk in chunk_pages if chunk.extremes]
        records[name][has_extremes] = thrift.append_strings(values)
        records[f"legacy_{name}"][is_number] = records[name][is_number]
        records[f"is_{name}_value_exact"][has_extremes] = 1
    return thrift.write_structs(structs.STATISTICS, records)
