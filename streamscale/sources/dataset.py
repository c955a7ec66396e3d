"""`Dataset`: all data that the user passed to one job, opened as sources and validated."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from itertools import batched, product
from typing import Any

import pyarrow as pa

from streamscale.columnar.schema import Schema
from streamscale.errors import DataError, OptionError, StorageError, UnsupportedError
from streamscale.execution.workers import Workers, report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.model.schema import DatasetSchema, unify_schemas
from streamscale.model.serialized_schema import SerializedSchema
from streamscale.model.text_schema import TextSchema
from streamscale.options.read import ReadOptions
from streamscale.options.type_checks import is_instance
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.discovery import CSV, NPY, PARQUET, DataFile, Discovery, discover_files
from streamscale.sources.identity import ContentDigests
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.partitions import assign_partitions
from streamscale.sources.source import Source
from streamscale.sources.unsupported import validate_container
from streamscale.storage.location import Location
from streamscale.storage.readers import check_all_unchanged
from streamscale.storage.staging import SUCCESS_FILE_NAME, StagingDirectory
from streamscale.storage.stores import EntryType, get_store

_MAX_FILES_PER_OPEN_TASK = 128
_MAX_FILES_PER_CHECK_TASK = 256
_MIN_OPEN_TASK_COUNT = 16
_MAX_CACHED_FOOTER_BYTES = 64 << 20


@fast_dataclass
class Dataset:
    sources: list[Source]
    discovery: Discovery = field(default_factory=Discovery)
    stored_schema: DatasetSchema | None = None
    """The schema of the training data, if this dataset is read for an existing scaler."""
    partition_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    text_schema: TextSchema | None = None
    other_schemas: Sequence[pa.Schema] = ()
    """The schemas of the dataset's files that are not among `sources`."""
    digests: ContentDigests = field(default_factory=ContentDigests, compare=False)

    @cached_property
    def schema(self) -> DatasetSchema:
        """The unified schema of all files."""
        stored_columns = self.stored_schema.columns if self.stored_schema else None
        columns = unify_schemas(self.file_schemas, stored_columns)
        return DatasetSchema(columns, self.partition_types, self.text_schema)

    @property
    def file_schemas(self) -> list[pa.Schema]:
        """The distinct schemas of the dataset's files, opened or not."""
        opened_schemas = [source.full_schema for source in self.schema_representatives]
        return [*self.other_schemas, *opened_schemas]

    @cached_property
    def schema_representatives(self) -> list[Source]:
        """The first source with each distinct schema."""
        source_by_schema = {id(source.schema): source for source in reversed(self.sources)}
        return list(reversed(source_by_schema.values()))

    @cached_property
    def partition_keys(self) -> list[str]:
        """All partition keys, except outer ones that have the name of a column."""
        column_names = {
            name for source in self.schema_representatives for name in source.schema.fields
        }
        keys = dict.fromkeys(key for source in self.sources for key in source.partitions)
        return [key for key in keys if key in self._inner_partition_keys or key not in column_names]

    @cached_property
    def outer_partition_keys(self) -> set[str]:
        """The partition keys that occur only in directories above the paths that the user gave."""
        return self.partition_types.keys() - self._inner_partition_keys

    @cached_property
    def _inner_partition_keys(self) -> set[str]:
        return {key for source in self.sources for key in source.inner_partition_keys}

    @property
    def has_files(self) -> bool:
        """Whether the user gave paths, as opposed to an object such as a frame or a query."""
        return bool(self.discovery.files)

    @property
    def is_single_source(self) -> bool:
        """Whether the user gave one file or one object, as opposed to a directory or a glob."""
        return len(self.sources) == 1 and all(root.file for root in self.discovery.roots)

    @property
    def size(self) -> int:
        """The total size of the sources, in bytes."""
        return sum(source.size for source in self.sources)

    def serialize_schema(self, used_columns: Collection[str]) -> SerializedSchema:
        """Return the schema to store, without outer partition keys other than `used_columns`."""
        unused_keys = self.outer_partition_keys.difference(used_columns)
        return self.schema.without_partition_keys(unused_keys).serialize()

    def validate_name_case(self, column_names: Collection[str]) -> None:
        """Raise if a file has one of `column_names` only in another case, as `Fee` for `fee`.

        That column would stay unscaled, and a case-insensitive engine would merge the two.
        """
        for source in self.schema_representatives:
            field_names = source.schema.fields
            absent_names = {
                name.casefold(): name for name in column_names if name not in field_names
            }
            if not absent_names:
                continue
            for variant in field_names:
                if variant.casefold() in absent_names:
                    self._validate_case_variant(absent_names[variant.casefold()], variant, source)

    def _validate_case_variant(self, name: str, variant: str, variant_source: Source) -> None:
        """Raise unless `name` and `variant` are distinct columns, which some file has both of."""
        sources = [source for source in self.schema_representatives if name in source.schema.fields]
        if sources and all(variant not in source.schema.fields for source in sources):
            raise DataError(
                f"{sources[0].label} has the column {name!r}, and {variant_source.label} calls it "
                f"{variant!r}; rename it in one of them, or exclude both"
            )

    def check_unchanged(self, workers: Workers) -> None:
        """Raise if a file was modified after it was opened."""
        parts = [part for source in self.sources for part in source.list_parts()]
        versions = [(part.location, part.version_tag) for part in parts if part.location]
        batches = batched(versions, _MAX_FILES_PER_CHECK_TASK, strict=False)
        with workers.start_phase():
            list(workers.run_tasks(map(_CheckVersionsTask, batches), allows_remote=False))


def is_paths(data: object) -> bool:
    """Return whether `data` is a path, or a list or tuple of paths."""
    return all(isinstance(item, str | os.PathLike) for item in _as_sequence(data))


def open_dataset(
    data: Any,
    workers: Workers,
    request: ColumnRequest,
    before_parsing: Callable[[Dataset], None] | None = None,
) -> Dataset:
    """Open `data`, which is paths or any supported object.

    Opening a text file parses all of it. To allow an early error, `before_parsing` is first
    called with a dataset that lists the files but has no sources.
    """
    if not is_paths(data):
        return Dataset([open_object_source(data, request)], stored_schema=request.schema)

    discovery = find_files(data, workers.read_options)
    if before_parsing and any(file.format == CSV for file in discovery.files):
        before_parsing(Dataset([], discovery))
    dataset = open_files(discovery, workers, request)
    if output_directories := _find_nonatomic_outputs(dataset.sources):
        _validate_outputs_complete(output_directories)
        if find_files(data, workers.read_options) != discovery:
            raise StorageError("the sources were being published as they were listed; try again")
    return dataset


def find_files(paths: Any, read_options: ReadOptions) -> Discovery:
    """List the data files of `paths`, which is one path or a sequence of them."""
    paths = _as_sequence(paths)
    if not paths:
        raise OptionError("the list of sources is empty")
    return discover_files(paths, as_text=read_options.separator is not None)


def open_object_source(data: Any, request: ColumnRequest) -> Source:
    """Return the source for a query, array, frame, stream or rows; that is, for any but paths."""
    from streamscale.columnar.array_chunks import is_array, is_sparse
    from streamscale.sources import arrays, memory, queries, streams

    validate_container(data)
    if is_instance(data, "polars", "LazyFrame"):
        return queries.LazyFrameSource.from_query(data)
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return queries.ArrowDatasetSource.from_dataset(data)
    if is_instance(data, "duckdb", "DuckDBPyRelation"):
        return queries.open_relation_source(data)
    if is_array(data):
        return arrays.ArraySource.from_array(data, request)
    if is_sparse(data):
        from streamscale.sources.sparse import SparseSource

        return SparseSource.from_sparse(data, request)
    if source := memory.open_memory_source(data, request.required_names):
        return source
    if hasattr(data, "__arrow_c_stream__"):
        return streams.ArrowStreamSource.from_stream(data)
    raise UnsupportedError(
        f"cannot scale a {type(data).__name__}; pass paths, a table, a series, an Arrow stream, "
        "an array, or rows as dicts"
    )


def open_files(
    discovery: Discovery,
    workers: Workers,
    request: ColumnRequest,
    files: Sequence[DataFile] | None = None,
) -> Dataset:
    """Open `files`, which are by default all of the discovered files."""
    if files is None:
        files = discovery.files
    csv_options = workers.read_options.csv_options
    if csv_options and all(file.format != CSV for file in discovery.files):
        option_name = next(iter(csv_options))
        raise OptionError(f"{option_name} is for CSV files, and the sources have none")
    location_by_root = {file.root: file.location for file in files}
    workers.check_worker_access(list(location_by_root.values()))

    text_sources: list[Source] = []
    text_schema = None
    digests = ContentDigests()
    if text_files := [file for file in files if file.format == CSV]:
        from streamscale.sources.csv.dataset import open_text_files

        text_sources, text_schema = open_text_files(text_files, workers, request, digests)
        _deduplicate_schemas(text_sources, {})
    binary_files = [file for file in files if file.format != CSV]
    binary_sources = _open_binary_files(binary_files, workers, request)
    if text_schema and request.fit_options:
        _validate_consistent_units(text_schema, binary_sources)

    # Restore the order of `files`.
    text_iterator = iter(text_sources)
    binary_iterator = iter(binary_sources)
    sources = [next(text_iterator if file.format == CSV else binary_iterator) for file in files]

    if any(file.format == NPY for file in files):
        from streamscale.sources.npy import validate_equal_widths

        validate_equal_widths(sources)
    partition_types = assign_partitions(sources, files, discovery, request.schema)
    return Dataset(
        sources, discovery, request.schema, partition_types, text_schema, digests=digests
    )


def _as_sequence(data: Any) -> Sequence[Any]:
    return data if isinstance(data, list | tuple) else [data]


def _validate_consistent_units(text_schema: TextSchema, binary_sources: Sequence[Source]) -> None:
    """Raise if text such as `5%` would be pooled with numbers that may mean 0.05."""
    units = {name: column.unit for name, column in text_schema.columns.items() if column.unit}
    for source, name in product(binary_sources, units):
        if name in source.schema.fields:
            raise DataError(
                f"column {name!r} has the unit {units[name]!r} in the text files, and none in "
                f"{source.label}; convert it to one form, or pass {format_option('exclude', name)}"
            )


def _open_binary_files(
    files: Sequence[DataFile], workers: Workers, request: ColumnRequest
) -> list[Source]:
    """Open Parquet, Arrow IPC and .npy `files` in parallel, and cache the first footers."""
    if not files:
        return []
    files_per_task = min(_MAX_FILES_PER_OPEN_TASK, len(files) // _MIN_OPEN_TASK_COUNT + 1)
    tasks = (
        _OpenFilesTask(batch, request) for batch in batched(files, files_per_task, strict=False)
    )
    sources: list[Source] = []
    schema_cache: dict[bytes, Schema] = {}
    footer_bytes = 0
    with workers.start_phase():
        for new_sources in workers.run_tasks(tasks, is_io_bound=not files[0].location.is_local):
            _deduplicate_schemas(new_sources, schema_cache)
            for source in new_sources:
                if isinstance(source, ParquetSource) and source.footer:
                    footer_bytes += source.footer.memory_bytes
                    if footer_bytes > _MAX_CACHED_FOOTER_BYTES and len(files) > 1:
                        source.footer = None
            sources += new_sources
    return sources


def _deduplicate_schemas(sources: Sequence[Source], schema_cache: dict[bytes, Schema]) -> None:
    """Make sources with equal schemas share one object, which keeps 100,000 sources small.

    `schema_cache` has the shared objects by their serialized Arrow schema, and is updated.
    """
    replacements: dict[Schema, Schema] = {}
    for source in sources:
        if source.schema not in replacements:
            serialized = source.schema.arrow.serialize().to_pybytes()
            replacements[source.schema] = schema_cache.setdefault(serialized, source.schema)
        source.schema = replacements[source.schema]


@fast_dataclass
class _OpenFilesTask:
    files: Sequence[DataFile]
    request: ColumnRequest
    size = 0

    def __call__(self) -> list[Source]:
        sources: list[Source]
        if all(file.format == PARQUET for file in self.files):
            # A scaler with quantiles cannot be updated, so it stores no digests of its files.
            options = self.request.fit_options
            needs_digests = not (options and options.quantiles)
            locations = [file.location for file in self.files]
            sources = [*ParquetSource.from_locations(locations, needs_tail_digests=needs_digests)]
        else:
            sources = [self._open_file(file) for file in self.files]
        for index, file in enumerate(self.files):
            sources[index].relative_path = file.output_path
            if file.log_entry:
                from streamscale.sources.delta.source import apply_table_log

                sources[index] = apply_table_log(sources[index], file.log_entry)
        return sources

    def _open_file(self, file: DataFile) -> Source:
        report_progress(0)
        if file.format == PARQUET:
            return ParquetSource.from_location(file.location)
        if file.format == NPY:
            from streamscale.sources.npy import NpySource

            return NpySource.open_file(file.location, self.request)

        from streamscale.sources.streams import IpcSource

        return IpcSource.open_file(file.location)


@fast_dataclass
class _CheckVersionsTask:
    versions: Sequence[tuple[Location, str]]
    """Each file's location and expected version tag."""
    size = 0

    def __call__(self) -> None:
        report_progress(0)
        check_all_unchanged(self.versions)


def _find_nonatomic_outputs(sources: Sequence[Source]) -> list[Location]:
    """Return the output directories of streamscale, among `sources`, that may be incomplete.

    In an object store, and in an incremental job anywhere, files are committed one at a time.
    """
    directories = set()
    for source in sources:
        if source.location is None:
            continue
        path = source.footer_record.find_output_directory(source.location.path)
        if path is not None:
            directories.add(replace(source.location, path=path))
    return sorted(
        directory
        for directory in directories
        if not directory.is_local
        or os.path.isdir(StagingDirectory.from_output(directory).location.path)
    )


def _validate_outputs_complete(output_directories: Sequence[Location]) -> None:
    """Raise if a directory lacks `_SUCCESS`, which is committed last."""
    for directory in output_directories:
        with directory.translate_io_errors("read"):
            entry_type = get_store(directory).get_entry_type(directory / SUCCESS_FILE_NAME)
        if entry_type is not EntryType.FILE:
            raise DataError(
                f"{directory} is a streamscale output without {SUCCESS_FILE_NAME}, so it is "
                "incomplete; run the job that writes it again"
            )
