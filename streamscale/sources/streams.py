"""Sources that can be read only sequentially, as Arrow record batches."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypedDict
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.columnar.batches import rebatch_by_size
from streamscale.columnar.row_selection import RowRules
from streamscale.columnar.schema import Schema
from streamscale.errors import DataError, StreamscaleError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import get_first_line
from streamscale.options.type_checks import is_instance
from streamscale.parquet.footer import translate_parquet_errors
from streamscale.serialization.footer_record import FooterRecord
from streamscale.serialization.provenance import Provenance
from streamscale.sources.source import Source, track_progress
from streamscale.storage.location import Location
from streamscale.storage.readers import open_reader

IPC_FILE_MAGIC = b"ARROW1"
_PARTITION_DIRECTORY = re.compile(r"([^/=]+)=([^/]*)/")
_DIGEST_SAMPLE_BYTES = 64 << 10


@fast_dataclass(frozen=False, kw_only=True)
class StreamSource(Source):
    """The base class of the sources that select entire top-level columns from Arrow batches."""

    file_groups: Sequence[Sequence[str]] = ()
    """For a query or dataset, the files of each path, directory or glob that it names."""
    row_filters: str = ""
    """The text of the parts of the query that may omit rows of those files."""

    def list_root_columns(self, field_names: Sequence[str] | None) -> list[str]:
        """Return the top-level columns that contain `field_names`, or all columns for None."""
        if field_names is None:
            return list(self.schema.arrow.names)
        column_names = dict.fromkeys(self.schema.fields[name].path[0] for name in field_names)
        # Some readers count no rows if no column is read.
        return list(column_names or self.schema.arrow.names[:1])

    def list_root_column_indices(self, field_names: Sequence[str] | None) -> list[int]:
        """Like `list_root_columns`, but as indices, since several columns may share a name."""
        column_names = set(self.list_root_columns(field_names))
        return [index for index, name in enumerate(self.schema.arrow.names) if name in column_names]

    def select_contributing_files(self, paths: Sequence[str], rules: RowRules) -> list[str]:
        """Return the `paths` with a row that passes the query's filter and `rules.where`.

        Rows are traced to files by their partition keys. If the query returns no such key, all
        `paths` count, unless its filter names a key: the user has then selected the splits.
        """
        if not self.row_filters and rules.where is None:
            return list(paths)
        partitions = {path: dict(_PARTITION_DIRECTORY.findall(path)) for path in paths}
        varying_keys = {
            key
            for key in set[str]().union(*partitions.values())
            if len({values.get(key) for values in partitions.values()}) > 1
        }
        returned_keys = [name for name in self.schema.arrow.names if name in varying_keys]
        if not returned_keys:
            filtered_names = re.findall(r"\w+", self.row_filters)
            return list(paths) if varying_keys.isdisjoint(filtered_names) else []
        combinations = self._collect_key_values(returned_keys, rules)
        return [
            path
            for path, values in partitions.items()
            if tuple(unquote(values.get(key, "")) for key in returned_keys) in combinations
        ]

    def match_rows(self, batch: pa.RecordBatch, rules: RowRules) -> NDArray[np.bool_]:
        """Return whether each row of `batch` passes `rules.where`."""
        if rules.where is None:
            return np.ones(batch.num_rows, bool)
        return rules.evaluate_filter(self.select_leaf_arrays(batch, rules.filter_columns))

    def _collect_key_values(self, keys: list[str], rules: RowRules) -> set[tuple[str, ...]]:
        """Return the distinct values of `keys`, as text, in the rows that pass `rules.where`."""
        from streamscale.columnar.polars import to_polars_frame

        combinations = set()
        for batch in self.iter_batches([*keys, *rules.filter_columns], None, 1):
            key_frame = to_polars_frame(batch.select(keys)).filter(self.match_rows(batch, rules))
            combinations |= {tuple(map(str, row)) for row in key_frame.unique().rows()}
        return combinations


@fast_dataclass(frozen=False, kw_only=True)
class IpcSource(StreamSource):
    """A file in Arrow's IPC file format (Feather) or stream format."""

    location: Location

    @classmethod
    def open_file(cls, location: Location) -> IpcSource:
        file_attributes = describe_file(location)
        with _open_ipc_file(location, file_attributes["version_tag"], None) as (schema, _):
            return cls(
                schema=Schema.from_arrow(schema),
                footer_record=FooterRecord.from_metadata(schema.metadata),
                **file_attributes,
            )

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        column_indices = self.list_root_column_indices(field_names)
        with _open_ipc_file(self.location, self.version_tag, column_indices) as (_, batches):
            for batch in rebatch_by_size(map(_validate_buffers, batches)):
                yield batch
                report_progress(batch.nbytes)


@fast_dataclass(frozen=False, kw_only=True)
class ArrowStreamSource(StreamSource):
    """Any object with `__arrow_c_stream__`. Only an attempt shows whether it can be read twice."""

    data: Any
    buffered_batches: list[pa.RecordBatch]
    """The first batch, which is retained so that sampling it does not consume the stream."""
    remaining_batches: Iterator[pa.RecordBatch]
    first_pass_row_count: int
    """The number of rows taken from the first stream so far."""
    is_consumed: bool = False
    """Whether the first stream was read beyond `buffered_batches`."""
    shard_filter: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None

    @classmethod
    def from_stream(cls, data: Any) -> ArrowStreamSource:
        with translate_library_errors():
            reader = pa.RecordBatchReader.from_stream(data)
            batches = rebatch_by_size(reader)
            buffered_batches = list(islice(batches, 1))
        if not buffered_batches and not isinstance(data, Sized):
            raise DataError("the stream has no rows; if it was read before, create a new one")
        return cls(
            label="the stream",
            schema=Schema.from_arrow(reader.schema),
            footer_record=FooterRecord(Provenance.decode(reader.schema.metadata)),
            reads_other_files=True,
            data=data,
            buffered_batches=buffered_batches,
            remaining_batches=batches,
            first_pass_row_count=sum(map(len, buffered_batches)),
        )

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        column_indices = self.list_root_column_indices(field_names)
        with translate_library_errors():
            batches = self._read_new_stream() if self.is_consumed else self._read_first_stream()
            if self.shard_filter:
                batches = map(self.shard_filter, batches)
            projected_batches = (batch.select(column_indices) for batch in batches)
            yield from track_progress(projected_batches, 8 * len(column_indices))

    def select_shard(
        self, field_names: Sequence[str], shard_index: int, shard_count: int
    ) -> Source:
        column_names = self.list_root_columns(field_names)
        shard_filter = partial(_filter_by_hash, column_names, shard_index, shard_count)
        return replace(self, shard_filter=shard_filter)

    def _read_first_stream(self) -> Iterator[pa.RecordBatch]:
        yield from self.buffered_batches
        self.is_consumed = True
        self.buffered_batches = []
        for batch in self.remaining_batches:
            self.first_pass_row_count += len(batch)
            yield batch

    def _read_new_stream(self) -> Iterator[pa.RecordBatch]:
        """Request another stream from `data`, and raise unless it has as many rows as the first."""
        self.first_pass_row_count += sum(map(len, self.remaining_batches))
        reader: Iterable[pa.RecordBatch] = ()
        with suppress(Exception):  # each library raises another type for a consumed stream
            reader = pa.RecordBatchReader.from_stream(self.data)
        row_count = 0
        for batch in rebatch_by_size(reader):
            row_count += len(batch)
            yield batch
        if row_count != self.first_pass_row_count:
            raise DataError(
                f"this job needs a second pass, and the stream returned {row_count:,} rows after "
                f"{self.first_pass_row_count:,} in the first; pass a source that can be read "
                "again, such as a table, a query or files"
            )


class FileAttributes(TypedDict):
    """The constructor arguments of `Source` that identify a file."""

    label: str
    location: Location
    size: int
    version_tag: str
    tail_digest: str


def describe_file(location: Location) -> FileAttributes:
    """Return the attributes of a non-Parquet file. Its digest covers its size and both ends."""
    with translate_parquet_errors(location), open_reader(location) as reader:
        sample_size = min(reader.size, _DIGEST_SAMPLE_BYTES)
        head = reader.read(0, sample_size)
        tail = reader.read(reader.size - sample_size, sample_size)
        return FileAttributes(
            label=str(location),
            location=location,
            size=reader.size,
            version_tag=reader.version_tag,
            tail_digest=hashlib.sha256(b"%d " % reader.size + head + tail).hexdigest(),
        )


@contextmanager
def translate_library_errors() -> Iterator[None]:
    """Raise the errors of pyarrow, polars, DuckDB and the operating system as `DataError`."""
    try:
        yield
    except StreamscaleError:
        raise
    except Exception as error:
        is_library_error = (
            isinstance(error, pa.ArrowException | OSError)
            or is_instance(error, "polars.exceptions", "PolarsError")
            or is_instance(error, "duckdb", "Error")
        )
        if not is_library_error:
            raise
        raise DataError(f"the source cannot be read: {get_first_line(error)}") from error


@contextmanager
def _open_ipc_file(
    location: Location, version_tag: str, column_indices: list[int] | None
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Yield the schema and the batches of the columns at `column_indices`, or of all for None."""
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=column_indices)
    with translate_parquet_errors(location), open_reader(location, version_tag) as reader:
        if reader.read(0, len(IPC_FILE_MAGIC)) == IPC_FILE_MAGIC:
            file = pa.ipc.open_file(reader.to_arrow_file(), options=options)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            stream = pa.ipc.open_stream(reader.to_arrow_file(), options=options)
            yield stream.schema, iter(stream)


def _filter_by_hash(
    column_names: list[str], shard_index: int, shard_count: int, batch: pa.RecordBatch
) -> pa.RecordBatch:
    """Return the rows whose hash of `column_names`, modulo `shard_count`, is `shard_index`."""
    from streamscale.columnar.polars import to_polars_frame

    row_hashes = to_polars_frame(batch.select(column_names)).hash_rows()
    return batch.filter((row_hashes % shard_count == shard_index).to_arrow())


def _validate_buffers(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` after a full validation, since the kernels check no bounds."""
    batch.validate(full=True)
    return batch
