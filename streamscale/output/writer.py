"""Writing one output file, or a batch of small ones, into the staging directory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.compact import chain_arrays
from streamscale.errors import DataError, FormatError
from streamscale.execution.workers import limit_to_compute_threads, report_progress, run_inline
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints
from streamscale.output.chunk_transformer import ChunkTransformer
from streamscale.output.formats import ParquetFormat, TableFormat, select_format
from streamscale.parquet.rewrite.changes import apply_changes_to_schema
from streamscale.parquet.rewrite.embedded_schemas import MetadataUpdater
from streamscale.parquet.rewrite.footer import split_files
from streamscale.parquet.rewrite.rewriter import RewriteRequest, rewrite_file
from streamscale.parquet.schema import KeyValuePairs
from streamscale.serialization.footer_record import KEY_PREFIX, FooterRecord
from streamscale.sources.discovery import NPY, get_format_by_name
from streamscale.sources.parquet.file_batches import ParquetFileBatch
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Source
from streamscale.storage.location import Location
from streamscale.storage.object_stores import retry_when_throttled
from streamscale.storage.readers import check_all_unchanged
from streamscale.storage.sinks import FileArena, MemorySink, Sink, open_sink
from streamscale.storage.staging import Checkpoint, StagingDirectory
from streamscale.transform.batch_transformer import (
    BatchTransformer,
    SectionBatch,
    build_output_schema,
)
from streamscale.transform.provenance import derive_provenance
from streamscale.transform.transformer import Transformer

if TYPE_CHECKING:
    from streamscale.sources.section_layout import SectionLayout
    from streamscale.transform.file_sections import FileSections

type TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]
"""Calls tasks, possibly in parallel, and yields their results in order."""

# A row group that is encoded from Arrow batches has about the first of these sizes that it reaches.
_ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 13 << 20
_COLUMN_CHUNK_BYTES = 7 << 20  # the encoder holds three copies of a chunk


@fast_dataclass(slots=True)
class OutputFile:
    """A file of the output, and the input from which it is made."""

    source: Source
    row_groups: range | None
    """The indices of the source's row groups that the file gets, or None for all."""
    input_bytes: int
    relative_path: str
    """The path within the output directory, or empty if the output is this single file."""
    checkpoint_key: str = ""
    """Equal only for runs that would write the same bytes."""


@fast_dataclass
class OutputWriter:
    """Transforms sources, and stages the resulting files for a commit to `output`.

    Where a method returns `counts`, they are the counts of out-of-range and non-finite values in
    each column, as in `Transformer.allocate_counts`.
    """

    transformer: Transformer
    output: Location
    directory_id: str | None
    """Identifies the output directory in each file's footer record. None for a single file."""
    compression: str | None
    dataset_schema: pa.Schema
    """The columns of the whole dataset, which every output file has."""
    section_layout: SectionLayout | None = None
    """The cross-sections of `over`, if the transformer has any and the sources are files."""

    @cached_property
    def _output_schema(self) -> pa.Schema:
        return build_output_schema(self.transformer, self.dataset_schema)

    def has_dataset_schema(self, source: Source) -> bool:
        """Return whether scaling alone gives `source` the schema of the other outputs."""
        if source.schema.arrow.equals(self.dataset_schema):
            return True
        output_schema = build_output_schema(self.transformer, source.schema.arrow)
        return bool(output_schema.equals(self._output_schema))

    def can_write_batch(self, batch: ParquetFileBatch) -> bool:
        """Return whether `write_file_batch` accepts `batch`."""
        layout = self.section_layout
        return self.has_dataset_schema(batch) and (not layout or layout.are_adjacent(batch.files))

    def select_files(self, files: Sequence[OutputFile]) -> OutputWriter:
        """Return a writer for only `files`, which is smaller to send to a worker."""
        if self.section_layout is None:
            return self
        sources = [part for file in files for part in file.source.list_parts()]
        return replace(self, section_layout=self.section_layout.select_sources(sources))

    def write_file(
        self, file: OutputFile, run_tasks: TaskRunner = run_inline, thread_count: int = 1
    ) -> Checkpoint:
        """Stage `file`, and save and return its checkpoint. `run_tasks` runs the subtasks."""
        write_with_retries = retry_when_throttled(self._write_part)
        part, row_count, counts = write_with_retries(file, run_tasks, thread_count)
        return self._save_checkpoint([file], [part], row_count, counts)

    def write_file_batch(self, files: Sequence[OutputFile], batch: ParquetFileBatch) -> Checkpoint:
        """Rewrite the small `files`, whose sources form `batch`, together in memory.

        They are staged with one sync and one checkpoint.
        """
        chunk_transformer = ChunkTransformer(
            self.transformer, batch, self._open_sections(batch.files)
        )
        staging = StagingDirectory.from_output(self.output)
        # Each thread within holds several arenas. In an object store, it mostly waits for requests.
        is_local = self.output.is_local and batch.location.is_local
        with limit_to_compute_threads() if is_local else nullcontext():
            sink = MemorySink()
            row_count, section_sizes = self._rewrite_parquet(
                files, batch, chunk_transformer, sink, run_inline
            )
            arena = FileArena.acquire_from_pool()
            contents = split_files(sink.arena.bytes, section_sizes, arena)
            sink.arena.release_to_pool()
            with self.output.translate_io_errors("write"):
                parts = staging.write_unsynced_parts([content.data for content in contents])
            arena.release_to_pool()
        with self.output.translate_io_errors("write"):
            staging.sync_parts(parts)
        return self._save_checkpoint(files, parts, row_count, chunk_transformer.counts)

    def _write_part(
        self, file: OutputFile, run_tasks: TaskRunner, thread_count: int
    ) -> tuple[Location, int, Ints]:
        """Write `file` to a new staged part. Return its location, the row count and `counts`."""
        part = StagingDirectory.from_output(self.output).create_part_location()
        destination = self.output / file.relative_path
        # Beside the spool of a 2 GB CSV file, early syncs make the job a fifth slower.
        syncs_early = file.source.supports_page_rewrite
        with (
            file.source.add_label_to_errors(),
            open_sink(part, destination, thread_count, syncs_early=syncs_early) as sink,
        ):
            row_count, counts = self._write_to_sink(
                file, destination.name, sink, run_tasks, thread_count
            )
        return part, row_count, counts

    def _write_to_sink(
        self, file: OutputFile, file_name: str, sink: Sink, run_tasks: TaskRunner, thread_count: int
    ) -> tuple[int, Ints]:
        """Write `file` in the format of `file_name`. Return the row count and `counts`."""
        source = file.source
        if get_format_by_name(file_name) == NPY:
            from streamscale.output.npy import write_npy

            path_record = FooterRecord.from_output_path(self.directory_id, file.relative_path)
            return write_npy(self.transformer, source, path_record, sink, run_tasks)

        table_format: TableFormat
        if file.relative_path:  # a file in a directory keeps its source's name, but is Parquet
            table_format = ParquetFormat(self.compression)
        else:
            table_format = select_format(file_name, self.compression)
        if (
            isinstance(table_format, ParquetFormat)
            and isinstance(source, ParquetSource)
            and self.has_dataset_schema(source)
        ):
            file_sections = self._open_sections([source], file.row_groups)
            chunk_transformer = ChunkTransformer(self.transformer, source, file_sections)
            row_count, _ = self._rewrite_parquet([file], source, chunk_transformer, sink, run_tasks)
            return row_count, chunk_transformer.counts
        return self._encode_from_arrow(file, table_format, sink, run_tasks, thread_count)

    def _open_sections(
        self, sources: Sequence[Source], row_groups: range | None = None
    ) -> FileSections | None:
        """Return the cross-sections of adjacent `sources`, or of the `row_groups` of one."""
        if self.section_layout is None:
            return None
        from streamscale.transform.file_sections import FileSections

        rows = self.section_layout.get_rows(sources, row_groups)
        return FileSections(self.transformer, self.section_layout, rows)

    def _iter_input_batches(
        self,
        original: Source,
        source: Source,
        row_groups: range | None,
        thread_count: int,
        allows_compact: bool,
    ) -> Iterator[SectionBatch]:
        """Read `source`, which is `original` with the dataset's schema."""
        read_batches = source.iter_compact_batches if allows_compact else source.iter_batches
        batches = filter(len, read_batches(None, row_groups, thread_count))
        if not self.transformer.over:
            return map(SectionBatch, batches)
        from streamscale.sources.memory import TableSource
        from streamscale.transform.sections import iter_section_batches

        return iter_section_batches(
            self.transformer,
            source,
            batches,
            fits_in_memory=isinstance(original, TableSource),
            file_sections=self._open_sections([original], row_groups),
        )

    def _save_checkpoint(
        self, files: Sequence[OutputFile], parts: Sequence[Location], row_count: int, counts: Ints
    ) -> Checkpoint:
        """Record that `files` are staged as `parts`, after checking that no source has changed."""
        sources = [file.source for file in files]
        check_all_unchanged(
            [(source.location, source.version_tag) for source in sources if source.location]
        )
        names = self.transformer.names
        nonzero_columns = np.flatnonzero(counts.any(axis=1)).tolist()
        checkpoint = Checkpoint(
            keys=[file.checkpoint_key for file in files],
            part_names=[part.name for part in parts],
            # These keys are stored, and a resumed run reads them.
            result={
                "rows": row_count,
                "counts": {names[index]: counts[index].tolist() for index in nonzero_columns},
            },
        )
        with self.output.translate_io_errors("write"):
            StagingDirectory.from_output(self.output).save_checkpoint(checkpoint)
        return checkpoint

    def _rewrite_parquet(
        self,
        files: Sequence[OutputFile],
        source: ParquetSource,
        chunk_transformer: ChunkTransformer,
        sink: Sink,
        run_tasks: TaskRunner,
    ) -> tuple[int, Ints]:
        """Rewrite the pages of `source`, which is the input of all `files`, to `sink`.

        Return the row count, and the section sizes for `split_files`.
        """
        with source.open_file() as (reader, footer):
            row_groups = files[0].row_groups or range(len(footer.row_counts))
            metadata = self._build_metadata(files, footer.key_values_by_file, chunk_transformer)
            request = RewriteRequest(chunk_transformer, row_groups, metadata, self.compression)
            section_sizes = rewrite_file(reader, footer, request, sink, run_tasks, report_progress)
            row_count = int(footer.row_counts[row_groups.start : row_groups.stop].sum())
            return row_count, section_sizes

    def _encode_from_arrow(
        self,
        file: OutputFile,
        table_format: TableFormat,
        sink: Sink,
        run_tasks: TaskRunner,
        thread_count: int,
    ) -> tuple[int, Ints]:
        """Decode, transform and encode all columns. Return the row count and `counts`."""
        from streamscale.sources.conforming import cast_arrays, conform_source

        parts = file.source.list_parts()
        sources = [
            conform_source(source, self.dataset_schema, self.transformer.names) for source in parts
        ]
        batch_transformers = [BatchTransformer(self.transformer, source) for source in sources]
        schema = table_format.convert_schema(self._output_schema)
        (metadata,) = self._build_metadata(
            [replace(file, source=sources[0])],
            [sources[0].schema.arrow.metadata or {}],
            batch_transformers[0],
        )

        def encode_batches(
            source: Source,
            batch_transformer: BatchTransformer,
            transformed_schema: pa.Schema,
            batches: list[SectionBatch],
        ) -> Any:
            """Transform `batches` of `source`, and encode them as one table with `schema`."""
            with source.add_label_to_errors():
                transformed = [
                    batch_transformer.transform_columns(batch, sections)
                    for batch, sections in batches
                ]
                batches.clear()  # the inputs are freed before the encoder allocates
                if not transformed_schema.equals(schema):
                    transformed = [cast_arrays(arrays, schema).columns for arrays in transformed]
                columns = map(chain_arrays, zip(*transformed, strict=True), schema.types)
                return table_format.encode_table(list(columns), schema)

        def iter_tasks() -> Iterator[Callable[[], Any]]:
            for part, source, transformer in zip(parts, sources, batch_transformers, strict=True):
                new_schema = apply_changes_to_schema(source.schema.arrow, transformer.changes)
                # Other formats would expand a whole row group at once.
                is_parquet = isinstance(table_format, ParquetFormat)
                allows_compact = is_parquet and transformer.accepts_compact_batches
                with source.add_label_to_errors():
                    all_batches = self._iter_input_batches(
                        part, source, file.row_groups, thread_count, allows_compact
                    )
                    for batches in _group_into_row_groups(all_batches):
                        yield partial(encode_batches, source, transformer, new_schema, batches)

        encoded_tables = run_tasks(iter_tasks())
        row_count = table_format.write_file(schema.with_metadata(metadata), encoded_tables, sink)
        counts = self.transformer.allocate_counts()
        for batch_transformer in batch_transformers:
            counts += batch_transformer.counts
        return row_count, counts

    def _build_metadata(
        self,
        files: Sequence[OutputFile],
        input_metadata: Sequence[dict[bytes, bytes]],
        batch_transformer: BatchTransformer,
    ) -> list[dict[bytes, bytes]]:
        """Return the key-value metadata of each of `files`, given that of its input.

        Embedded schemas are updated, and the file's provenance and path are recorded.
        """
        updater = MetadataUpdater(batch_transformer.changes, dropped_prefix=KEY_PREFIX)
        output_metadata = []
        # Consecutive files usually share one provenance object, whose entries are then reused.
        input_provenance = None
        provenance_entries: KeyValuePairs = ()
        for file, metadata in zip(files, input_metadata, strict=True):
            if file.source.footer_record.provenance is not input_provenance:
                input_provenance = file.source.footer_record.provenance
                provenance = derive_provenance(
                    self.transformer, input_provenance, file.source.schema, batch_transformer.names
                )
                provenance_entries = tuple(provenance.encode().items())
            path_record = FooterRecord.from_output_path(self.directory_id, file.relative_path)
            updated_metadata = updater.update_metadata(metadata, provenance_entries)
            output_metadata.append(updated_metadata | path_record.encode())
        return output_metadata


@fast_dataclass
class WriteTask:
    """A task that stages one file, or small files whose sources form a `ParquetFileBatch`."""

    writer: OutputWriter
    files: Sequence[OutputFile]

    @property
    def size(self) -> int:
        """The number of input bytes."""
        return sum(file.input_bytes for file in self.files)

    def __call__(self) -> list[Checkpoint]:
        batch = ParquetFileBatch.from_sources([file.source for file in self.files])
        if batch and self.writer.can_write_batch(batch):
            # A batch's error does not name the file, so the files are then written one by one.
            with suppress(FormatError, DataError):
                return [self.writer.write_file_batch(self.files, batch)]
        return [self.writer.write_file(file) for file in self.files]


def _measure_largest_column(batch: pa.RecordBatch) -> int:
    """Return the bytes of the largest column, other than those that the row count bounds."""
    sizes = [
        batch.column(index).nbytes
        for index, dtype in enumerate(batch.schema.types)
        if not (pa.types.is_primitive(dtype) or pa.types.is_dictionary(dtype))
    ]
    return int(max(sizes, default=0))


def _group_into_row_groups(batches: Iterable[SectionBatch]) -> Iterator[list[SectionBatch]]:
    """Yield lists of consecutive `batches`, each of about one row group's size."""
    group = []
    row_count = 0
    byte_counts = np.zeros(2)
    for item in batches:
        group.append(item)
        row_count += item.batch.num_rows
        batch_bytes = np.array([item.batch.nbytes, _measure_largest_column(item.batch)])
        byte_counts += batch_bytes
        # Another batch of this size would overshoot a target by more than is missing.
        is_full = byte_counts + batch_bytes / 2 >= (_ROW_GROUP_BYTES, _COLUMN_CHUNK_BYTES)
        if row_count >= _ROW_GROUP_ROWS or is_full.any():
            yield group
            group = []
            row_count = 0
            byte_counts[:] = 0
    if group:
        yield group
