"""Writing a new Parquet file from Arrow tables.

Row groups are encoded in parallel. The page kernels encode flat numbers and strings, and pyarrow
encodes the other columns as a file of their own. The column chunks of both are then concatenated.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.columnar.compact import build_table
from streamscale.columnar.numbers import to_floats, view_as_numpy
from streamscale.errors import DataError
from streamscale.model.array_types import Ints, Records
from streamscale.parquet import format as structs
from streamscale.parquet.codecs import CODEC_BY_NAME
from streamscale.parquet.footer import Footer, write_footer
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.rewrite.flat_chunks import (
    EncodedChunks,
    encode_flat_chunks,
    is_flat_column,
)
from streamscale.parquet.thrift import ThriftBuffer
from streamscale.storage.readers import MemoryReader
from streamscale.storage.sinks import Sink

# A column whose distinct values exceed this would soon fall back to PLAIN with a higher limit too.
_MAX_DICTIONARY_BYTES = 256 << 10
_DEFAULT_COMPRESSION = "snappy"


class EncodedRowGroup(NamedTuple):
    row_count: int
    parts: list[EncodedChunks]


def encode_row_group(
    columns: Sequence[pa.ChunkedArray], schema: pa.Schema, compression: str | None
) -> EncodedRowGroup:
    """Encode the non-empty `columns` of `schema`, which may be compact.

    The codec is `compression`, or by default Snappy.
    """
    compression = compression or _DEFAULT_COMPRESSION
    is_flat = np.fromiter(map(is_flat_column, schema, columns), bool)
    flat_indices = np.flatnonzero(is_flat).tolist()
    parts = list(encode_flat_chunks(columns, schema, flat_indices, CODEC_BY_NAME[compression]))
    if other_indices := np.flatnonzero(~is_flat).tolist():
        other_schema = pa.schema(map(schema.field, other_indices))
        table = build_table([columns[index] for index in other_indices], other_schema)
        parts.append(_encode_with_pyarrow(table, other_indices, compression))
    return EncodedRowGroup(len(columns[0]), parts)


def assemble_file(schema: pa.Schema, row_groups: Iterable[EncodedRowGroup], sink: Sink) -> int:
    """Write `row_groups` to `sink` as one file with `schema`, and return its row count."""
    empty_file = _write_file(pa.Table.from_batches([], schema), _DEFAULT_COMPRESSION)
    template = Footer(MemoryReader(empty_file))
    thrift = ThriftBuffer(template.thrift.data)
    sink.write(structs.MAGIC)
    struct_offsets = []
    for row_group in row_groups:
        start, _ = thrift.append_bytes(_append_row_group(row_group, sink))
        struct_offsets.append(start)

    row_group_records = thrift.read_structs(structs.ROW_GROUP, np.array(struct_offsets, np.int64))
    row_count = int(row_group_records["rows"].sum())
    file_metadata = template.file_metadata.copy()
    file_metadata["rows"] = row_count
    file_metadata["row_groups"] = thrift.write_lists(structs.ROW_GROUP, row_group_records)
    write_footer(sink, structs.encode_file_metadata(thrift, file_metadata))
    return row_count


def _encode_with_pyarrow(
    table: pa.Table, column_indices: list[int], compression: str
) -> EncodedChunks:
    """Encode `table`, whose columns are those at `column_indices` of the row group."""
    file = _write_file(table, compression)
    footer = Footer(MemoryReader(file))
    (metadata,) = footer.column_metadata
    nan_counts = [list(_count_nans(column.type, column.chunks)) for column in table.columns]
    _record_nan_counts(footer.thrift, metadata, np.concatenate(nan_counts))
    leaf_counts = list(map(len, nan_counts))
    data = np.frombuffer(file, np.uint8)
    return EncodedChunks(data, footer.thrift, metadata, np.repeat(column_indices, leaf_counts))


def _write_file(table: pa.Table, compression: str) -> pa.Buffer:
    """Return a Parquet file with `table` as its only row group."""
    stream = pa.BufferOutputStream()
    try:
        pq.write_table(
            table,
            stream,
            row_group_size=max(table.num_rows, 1),
            compression=compression,
            dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
            write_batch_size=4096,
        )
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise DataError(f"Parquet cannot store this data: {error}") from error
    return stream.getvalue()


def _count_nans(arrow_type: pa.DataType, arrays: Sequence[pa.Array]) -> Iterator[int]:
    """For each leaf of a column of `arrays`, yield its NaN count, or ABSENT if not a float."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        yield from _count_nans(arrow_type.storage_type, [array.storage for array in arrays])
    elif pa.types.is_struct(arrow_type):
        children = [array.flatten() for array in arrays]
        for index, field in enumerate(arrow_type):
            yield from _count_nans(field.type, [fields[index] for fields in children])
    elif pa.types.is_map(arrow_type):
        list_type = pa.list_(arrow_type.field(0))
        yield from _count_nans(list_type, [array.cast(list_type) for array in arrays])
    elif pa.types.is_nested(arrow_type):
        yield from _count_nans(arrow_type.field(0).type, [array.flatten() for array in arrays])
    elif pa.types.is_floating(arrow_type):
        # The buffer may also have NaN at null positions, so a match is counted again exactly.
        candidates = (array for array in arrays if np.isnan(view_as_numpy(array)).any())
        yield sum(int(np.isnan(to_floats(array)).sum()) - array.null_count for array in candidates)
    elif pa.types.is_dictionary(arrow_type) and pa.types.is_floating(arrow_type.value_type):
        decoded = [array.dictionary_decode() for array in arrays]
        yield from _count_nans(arrow_type.value_type, decoded)
    else:
        yield ABSENT


def _append_row_group(encoded: EncodedRowGroup, sink: Sink) -> bytes:
    """Copy the chunks of `encoded` to `sink` in schema order, and return its RowGroup struct."""
    parts = encoded.parts
    metadata = np.concatenate([part.metadata for part in parts])
    part_indices = np.repeat(np.arange(len(parts)), [len(part.metadata) for part in parts])
    order = np.argsort(np.concatenate([part.column_indices for part in parts]), kind="stable")
    has_dictionary = metadata["dictionary_offset"] != ABSENT
    starts = np.where(has_dictionary, metadata["dictionary_offset"], metadata["data_offset"])

    row_group = structs.ROW_GROUP.create_records(1)
    row_group["rows"] = encoded.row_count
    row_group["file_offset"] = sink.tell()
    row_group["total_compressed_size"] = metadata["size"].sum()
    row_group["total_byte_size"] = metadata["raw_size"].sum()

    sizes = metadata["size"]
    shifts = np.empty(len(metadata), np.int64)
    shifts[order] = sink.tell() + np.cumsum(sizes[order]) - sizes[order] - starts[order]
    # Chunks that are adjacent in one part are written together.
    is_first = np.diff(part_indices[order], prepend=-1) | np.diff(shifts[order], prepend=0)
    for indices in np.split(order, np.flatnonzero(is_first)[1:]):
        start = starts[indices[0]]
        sink.write(parts[part_indices[indices[0]]].data[start : start + sizes[indices].sum()])
    metadata["data_offset"] += shifts
    metadata["dictionary_offset"] += shifts * has_dictionary

    encoded_metadata: list[bytes] = []
    for part_index, part in enumerate(parts):
        records = metadata[part_indices == part_index]
        spans = part.thrift.write_structs(structs.COLUMN_METADATA, records)
        encoded_metadata += map(part.thrift.get_bytes, spans)
    thrift = ThriftBuffer(b"", spare_bytes=4 * sum(map(len, encoded_metadata)))
    column_chunks = structs.COLUMN_CHUNK.create_records(len(metadata))
    column_chunks["file_offset"] = 0  # deprecated
    column_chunks["metadata"] = thrift.append_strings(encoded_metadata)[order]
    row_group["chunks"] = thrift.write_lists(structs.COLUMN_CHUNK, column_chunks)
    (span,) = thrift.write_structs(structs.ROW_GROUP, row_group)
    return thrift.get_bytes(span)


def _record_nan_counts(thrift: ThriftBuffer, column_metadata: Records, nan_counts: Ints) -> None:
    """Add `nan_counts` to the statistics, and remove the extremes of chunks that contain NaN.

    pyarrow's extremes ignore NaN, so DuckDB, for which NaN is the largest value, would skip rows.
    """
    statistics_offsets = column_metadata["statistics"]["start"]
    leaf_indices = np.flatnonzero((nan_counts != ABSENT) & (statistics_offsets != ABSENT))
    statistics = thrift.read_structs(structs.STATISTICS, statistics_offsets[leaf_indices])
    has_nan = nan_counts[leaf_indices] > 0
    without_extremes = structs.STATISTICS.create_records(int(has_nan.sum()))
    without_extremes["nulls"] = statistics["nulls"][has_nan]
    statistics[has_nan] = without_extremes
    statistics["nans"] = nan_counts[leaf_indices]
    spans = thrift.write_structs(structs.STATISTICS, statistics)
    column_metadata["statistics"][leaf_indices] = spans
