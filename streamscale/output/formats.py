"""The formats in which Arrow tables are written, selected by the output's suffix."""

import os
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from streamscale.columnar.compact import build_table
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option, get_first_line
from streamscale.storage.location import Location, PathLike
from streamscale.storage.sinks import Sink

if TYPE_CHECKING:
    from streamscale.parquet.rewrite.assembly import EncodedRowGroup

type Columns = Sequence[pa.ChunkedArray]
"""The columns of a table, each of which may be compact."""

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_IPC_SUFFIXES = (".arrow", ".feather", ".ipc")
_IPC_CODECS = ("lz4", "zstd")
_COMPRESSED_SUFFIXES = (".bz2", ".gz", ".lz4", ".xz", ".zip", ".zst")
_UNSUPPORTED_SUFFIXES = (
    *(".arrows", ".avro", ".db", ".duckdb", ".h5", ".hdf", ".hdf5", ".html", ".json", ".jsonl"),
    *(".lance", ".nc", ".ndjson", ".npz", ".ods", ".orc", ".pickle", ".pkl", ".psv", ".pt"),
    *(".safetensors", ".sqlite", ".tab", ".tfrecord", ".txt", ".xls", ".xlsx", ".xml", ".zarr"),
)


class TableFormat(Protocol):
    def convert_schema(self, schema: pa.Schema) -> pa.Schema:
        """Return `schema` in types that the format can store, or raise DataError."""

    def encode_table(self, columns: Columns, schema: pa.Schema) -> Any:
        """Encode the `columns` of `schema` as a part of a file. This method is thread-safe."""

    def write_file(self, schema: pa.Schema, encoded_tables: Iterable[Any], sink: Sink) -> int:
        """Write the results of `encode_table` as one file, and return its row count."""


@fast_dataclass
class ParquetFormat:
    compression: str | None

    def convert_schema(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def encode_table(self, columns: Columns, schema: pa.Schema) -> EncodedRowGroup:
        from streamscale.parquet.rewrite.assembly import encode_row_group

        return encode_row_group(columns, schema, self.compression)

    def write_file(
        self, schema: pa.Schema, encoded_tables: Iterable[EncodedRowGroup], sink: Sink
    ) -> int:
        from streamscale.parquet.rewrite.assembly import assemble_file

        return assemble_file(schema, encoded_tables, sink)


@fast_dataclass
class CsvFormat:
    separator: str

    def convert_schema(self, schema: pa.Schema) -> pa.Schema:
        for column in schema:
            if pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
                raise DataError(
                    f"column {column.name!r} is {column.type}, which CSV cannot store; "
                    "name the output .parquet or .arrow"
                )
        return schema

    def encode_table(self, columns: Columns, schema: pa.Schema) -> tuple[pa.Buffer, int]:
        table = build_table(columns, schema)
        return self._format_rows(table, include_header=False), table.num_rows

    def write_file(
        self, schema: pa.Schema, encoded_tables: Iterable[tuple[pa.Buffer, int]], sink: Sink
    ) -> int:
        sink.write(self._format_rows(pa.Table.from_batches([], schema), include_header=True))
        total_row_count = 0
        for text, row_count in encoded_tables:
            sink.write(text)
            total_row_count += row_count
        return total_row_count

    def _format_rows(self, table: pa.Table, *, include_header: bool) -> pa.Buffer:
        from pyarrow import csv

        stream = pa.BufferOutputStream()
        # An empty line would be skipped by most readers, so a row of one null needs a marker.
        null_string = "NA" if table.num_columns == 1 else ""
        options = csv.WriteOptions(
            include_header=include_header, delimiter=self.separator, null_string=null_string
        )
        try:
            csv.write_csv(table, stream, options)
        except pa.ArrowException as error:
            raise DataError(
                f"CSV cannot store this data ({get_first_line(error)}); name the output .parquet"
            ) from error
        return stream.getvalue()


@fast_dataclass
class IpcFormat:
    compression: str | None

    def convert_schema(self, schema: pa.Schema) -> pa.Schema:
        """Decode dictionaries: an IPC file has one per column, but they vary between batches."""
        return pa.schema(map(_decode_dictionary_field, schema))

    def encode_table(self, columns: Columns, schema: pa.Schema) -> pa.Table:
        return build_table(columns, schema)

    def write_file(self, schema: pa.Schema, encoded_tables: Iterable[pa.Table], sink: Sink) -> int:
        options = pa.ipc.IpcWriteOptions(compression=self.compression)
        row_count = 0
        with pa.ipc.new_file(_SinkFile(sink), schema, options=options) as writer:
            for table in encoded_tables:
                writer.write_table(table)
                row_count += table.num_rows
        return row_count


@fast_dataclass
class _SinkFile:
    """The part of Python's file protocol that pyarrow's writers use."""

    sink: Sink
    closed = False

    def write(self, data: Any) -> None:
        self.sink.write(data)


def select_format(file_name: str, compression: str | None) -> TableFormat:
    """Return the format that the suffix of `file_name` names, which is by default Parquet."""
    suffix = PurePosixPath(file_name).suffix.lower()
    codec = None if compression == "none" else compression
    if suffix in _SEPARATORS:
        if codec:
            raise OptionError(f"{format_option('compression')} does not apply to a {suffix} output")
        return CsvFormat(_SEPARATORS[suffix])
    if suffix in _IPC_SUFFIXES:
        if codec and codec not in _IPC_CODECS:
            raise OptionError(
                f"{format_option('compression')} must be none, lz4 or zstd for a {suffix} output, "
                f"not {codec!r}"
            )
        return IpcFormat(codec)

    is_compressed = suffix in _COMPRESSED_SUFFIXES and ".parq" not in file_name.lower()
    if is_compressed or suffix in _UNSUPPORTED_SUFFIXES:
        raise OptionError(
            f"the output {file_name!r} cannot be written as {suffix}; name it .parquet, .csv, "
            ".tsv, .arrow, .feather or, for an array, .npy"
        )
    return ParquetFormat(compression)


def requires_single_file(output: PathLike, compression: str | None) -> bool:
    """Return whether `output` names a CSV or IPC file, which then holds all rows of the source."""
    if os.fspath(output).partition("?")[0].endswith(("/", os.sep)):
        return False
    return not isinstance(select_format(Location.parse(output).name, compression), ParquetFormat)


def _decode_dictionary_field(column: pa.Field) -> pa.Field:
    if pa.types.is_dictionary(column.type):
        return column.with_type(column.type.value_type).remove_metadata()
    return column
