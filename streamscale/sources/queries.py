"""polars queries, DuckDB relations and Arrow datasets as sources, with the files they read."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamscale.columnar.batches import compute_batch_row_count, rebatch_by_size
from streamscale.columnar.row_selection import RowRules
from streamscale.columnar.schema import Schema
from streamscale.errors import DataError, StreamscaleError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.serialization.footer_record import FooterRecord
from streamscale.serialization.provenance import Provenance
from streamscale.sources.query_plans import QuerySources, inspect_polars_query, inspect_sql_query
from streamscale.sources.source import Source, track_progress
from streamscale.sources.streams import (
    IPC_FILE_MAGIC,
    ArrowStreamSource,
    StreamSource,
    translate_library_errors,
)
from streamscale.storage.location import Location

if TYPE_CHECKING:
    import polars as pl

_MAX_NANOSECOND_TIMESTAMP_MS = 2**63 // 10**6
_VARIABLE_WIDTH_BATCH_ROWS = 4096
_PARQUET_BUFFER_BYTES = 1 << 20
_LAZY_FRAME_BATCH_BYTES = 4 << 20  # the allocators of polars and Arrow each retain several


@fast_dataclass(frozen=False, kw_only=True)
class LazyFrameSource(StreamSource):
    query: pl.LazyFrame

    @classmethod
    def from_query(cls, query: pl.LazyFrame) -> LazyFrameSource:
        from streamscale.columnar.polars import to_arrow_schema, validate_polars_after_fork

        validate_polars_after_fork()
        with translate_library_errors():
            schema = Schema.from_arrow(to_arrow_schema(query.collect_schema()))
            query_sources = inspect_polars_query(query)
        source = cls(label="the LazyFrame", schema=schema, query=query)
        _set_query_sources(source, query_sources)
        return source

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        import polars as pl

        from streamscale.columnar.polars import find_arrow_casts, validate_polars_after_fork
        from streamscale.sources.scan_replacement import replace_parquet_scan

        validate_polars_after_fork()
        column_names = self.list_root_columns(field_names)
        with translate_library_errors():
            query = replace_parquet_scan(self.query).select(pl.selectors.by_name(column_names))
            query = query.cast(find_arrow_casts(query.collect_schema()))
            frames = query.collect_batches(engine="streaming")
            small_batches = (batch for frame in frames for batch in frame.to_arrow().to_batches())
            batches = rebatch_by_size(small_batches, _LAZY_FRAME_BATCH_BYTES)
            yield from track_progress(batches, 8 * len(column_names))

    def get_lazy_frame(self) -> pl.LazyFrame:
        return self.query

    def select_shard(
        self, field_names: Sequence[str], shard_index: int, shard_count: int
    ) -> Source:
        import polars as pl

        row_hashes = pl.struct(pl.selectors.by_name(self.list_root_columns(field_names))).hash()
        return replace(self, query=self.query.filter(row_hashes % shard_count == shard_index))


@fast_dataclass(frozen=False, kw_only=True)
class ArrowDatasetSource(StreamSource):
    dataset: Any
    """A `pyarrow.dataset.Dataset`."""

    @classmethod
    def from_dataset(cls, dataset: Any) -> ArrowDatasetSource:
        file_datasets = list(_iter_file_datasets(dataset))
        local_files = []
        has_remote_files = False
        for child in file_datasets:
            prefix = _get_local_prefix(child.filesystem)
            if prefix is None:
                has_remote_files = True
            else:
                local_files += [Location.parse(prefix + path) for path in child.files]
        keys = [key for child in file_datasets for key in _list_partition_keys(child)]
        source = cls(
            label="the Arrow dataset",
            schema=Schema.from_arrow(dataset.schema),
            partitions=dict.fromkeys(keys),
            dataset=dataset,
            files_read=local_files,
            reads_other_files=has_remote_files,
            file_groups=[child.files for child in file_datasets],
        )
        files = [(path, child.filesystem) for child in file_datasets for path in child.files]
        # A dataset of files takes its metadata from the first, whose record is read with the rest.
        records = [] if file_datasets else [Provenance.decode(dataset.schema.metadata)]
        _set_provenance(source, files, records)
        return source

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        from pyarrow import dataset as ds

        column_names = self.list_root_columns(field_names)
        arrow_types = [self.schema.arrow.field(name).type for name in column_names]
        batch_row_count = compute_batch_row_count(arrow_types)
        file_formats = {type(child.format) for child in _iter_file_datasets(self.dataset)}
        format_options = None
        if file_formats == {ds.ParquetFileFormat}:
            # By default, a scan holds entire files in memory.
            format_options = ds.ParquetFragmentScanOptions(
                pre_buffer=False, use_buffered_stream=True, buffer_size=_PARQUET_BUFFER_BYTES
            )
        with translate_library_errors():
            _validate_int96_range(self.dataset, column_names)
            batches = self.dataset.to_batches(
                columns={name: ds.field(name) for name in column_names},
                batch_size=batch_row_count or _VARIABLE_WIDTH_BATCH_ROWS,
                batch_readahead=1,
                fragment_readahead=1,
                fragment_scan_options=format_options,
                use_threads=False,
            )
            yield from track_progress(rebatch_by_size(batches), 8 * len(column_names))

    def select_contributing_files(self, paths: Sequence[str], rules: RowRules) -> list[str]:
        """Return the `paths` with a row that passes the dataset's filter and `rules.where`."""
        columns = self.list_root_columns(rules.filter_columns)
        contributing_paths = set()
        with translate_library_errors():
            scanner = self.dataset.scanner(columns=columns, fragment_readahead=1, use_threads=False)
            for batch, fragment in scanner.scan_batches():
                if batch.num_rows and self.match_rows(batch, rules).any():
                    contributing_paths.add(getattr(fragment, "path", None))
        return [path for path in paths if path in contributing_paths]


def open_relation_source(relation: Any) -> Source:
    """Return the source for a DuckDB relation, with the local files that its SQL names."""
    source = ArrowStreamSource.from_stream(relation)
    source.label = "the DuckDB relation"
    _set_query_sources(source, inspect_sql_query(relation.sql_query()))
    return source


def _set_query_sources(source: StreamSource, query_sources: QuerySources) -> None:
    """Record in `source` which files its query reads, and their provenance."""
    locations = [Location.parse(path) for group in query_sources.file_groups for path in group]
    source.files_read = [*locations, *map(Location.parse, query_sources.tagged_files)]
    source.reads_other_files = not query_sources.is_complete
    source.file_groups = query_sources.file_groups
    source.row_filters = query_sources.row_filters
    local_files = [(location.path, None) for location in locations if location.is_local]
    _set_provenance(source, local_files, query_sources.tags)


def _set_provenance(
    source: Source, files: Sequence[tuple[str, Any]], other_records: Iterable[Provenance]
) -> None:
    """Set the provenance of `source` to that of `files`, merged with `other_records`.

    Each of `files` is a path and its pyarrow filesystem, which is None for a local file.
    """
    records = list(other_records)
    unscaled_files: dict[str, str] = {}
    for path, filesystem in files:
        # Text files have no provenance, and the query's reader reports a damaged file.
        with suppress(pa.ArrowException, OSError, StreamscaleError):
            metadata, column_names = _read_file_metadata(path, filesystem)
            record = Provenance.decode(metadata).complete(column_names)
            records.append(record)
            unscaled_files |= {name: path for name in column_names if name not in record.scalers}
    provenance = Provenance.merge(records).select(source.schema.fields)
    source.footer_record = FooterRecord(provenance)
    source.unscaled_file_by_column = {
        name: unscaled_files[name] for name in provenance.scalers if name in unscaled_files
    }


def _read_file_metadata(path: str, filesystem: Any) -> tuple[dict[bytes, bytes] | None, list[str]]:
    """Return the metadata and the column names of a Parquet or Arrow IPC file."""
    from pyarrow import fs, parquet

    with (filesystem or fs.LocalFileSystem()).open_input_file(path) as file:
        if file.read(len(IPC_FILE_MAGIC)) == IPC_FILE_MAGIC:
            schema = pa.ipc.open_file(file).schema
            return schema.metadata, schema.names
        footer = parquet.read_metadata(file)
        return footer.metadata, footer.schema.to_arrow_schema().names


def _validate_int96_range(dataset: Any, column_names: Sequence[str]) -> None:
    """Raise if `dataset` would overflow an INT96 timestamp in one of `column_names`."""
    for child in _iter_file_datasets(dataset):
        read_options = getattr(child.format, "read_options", None)
        if getattr(read_options, "coerce_int96_timestamp_unit", None) != "ns":
            continue
        nanosecond_names = {
            field.name for field in child.schema if getattr(field.type, "unit", None) == "ns"
        }
        candidates = nanosecond_names.intersection(column_names)
        if not candidates:
            continue
        for path in child.files:
            if name := _find_overflowing_column(path, child.filesystem, candidates):
                raise DataError(
                    f"column {name!r} of {path} has dates that overflow the dataset's nanosecond "
                    "timestamps; pass the paths instead, or open the dataset with "
                    "format=ParquetFileFormat(coerce_int96_timestamp_unit='us')"
                )


def _find_overflowing_column(path: str, filesystem: Any, names: set[str]) -> str | None:
    """Return one of `names` that is INT96 in the file, with a value that nanoseconds overflow."""
    from pyarrow import compute, parquet

    with parquet.ParquetFile(path, filesystem=filesystem, coerce_int96_timestamp_unit="ms") as file:
        int96_paths = {leaf.path for leaf in file.schema if leaf.physical_type == "INT96"}
        for name in sorted(names & int96_paths):
            for batch in file.iter_batches(columns=[name]):
                max_milliseconds = compute.max(compute.abs(batch[name].cast(pa.int64()))).as_py()
                if max_milliseconds and max_milliseconds > _MAX_NANOSECOND_TIMESTAMP_MS:
                    return name
    return None


def _iter_file_datasets(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` if it is a `FileSystemDataset`, or those within it if it is a union."""
    if hasattr(dataset, "files"):
        yield dataset
    for child in getattr(dataset, "children", ()):
        yield from _iter_file_datasets(child)


def _get_local_prefix(filesystem: Any) -> str | None:
    """Return the prefix that turns paths of `filesystem` into local ones, or None if remote."""
    filesystem_type = getattr(filesystem, "type_name", None)
    if filesystem_type == "local":
        return ""
    if filesystem_type == "subtree":
        base_prefix = _get_local_prefix(filesystem.base_fs)
        if base_prefix is not None:
            return base_prefix + str(filesystem.base_path)
    return None


def _list_partition_keys(dataset: Any) -> list[str]:
    key_schema = getattr(dataset.partitioning, "schema", None)
    # Without partitioning, pyarrow returns the dataset's entire schema here.
    if key_schema is None or len(key_schema) == len(dataset.schema):
        return []
    return list(key_schema.names)
