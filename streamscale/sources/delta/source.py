"""A data file of a Delta table as a source: the table's columns, and only the live rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.columnar.schema import Schema
from streamscale.errors import FormatError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.messages import get_first_line
from streamscale.parquet.footer import Footer, read_raw_footer, translate_parquet_errors
from streamscale.parquet.schema import ARROW_SCHEMA_KEY
from streamscale.sources.delta.columns import Projection, is_identity, plan_projections
from streamscale.sources.delta.deletion_vectors import RowSelection, read_live_row_mask
from streamscale.sources.delta.table_log import DeltaFile
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Scan, Source, Split
from streamscale.sources.streams import StreamSource
from streamscale.storage.readers import Reader, open_reader
from streamscale.tuning import get_tuning

_IGNORED_KEY = b"thrift.arrow"  # as long as ARROW_SCHEMA, with a prefix that outputs omit


@fast_dataclass(frozen=False, kw_only=True)
class DeltaSource(StreamSource):
    """A file whose rows or columns differ from those that it contributes to the table."""

    file: ParquetSource
    projections: Mapping[str, Projection]
    selections: Sequence[RowSelection] = ()
    """One for each row group, or none if the file has no deletion vector."""

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        return self.file.plan_splits(column_count, target_bytes)

    def plan_output_splits(self, part_size: int) -> list[Split]:
        return self.file.plan_output_splits(part_size)

    def list_row_group_row_counts(self) -> list[int]:
        if len(self.selections) > 1:
            return [selection.live_row_count for selection in self.selections]
        return self.file.list_row_group_row_counts()

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        projections = [self.projections[name] for name in self.list_root_columns(field_names)]
        stored_names = [column.stored_name for column in projections if column.stored_name]
        if not self.selections:
            for batch in self.file.iter_batches(stored_names, index_range, thread_count):
                yield self._project_batch(batch, projections)
            return
        for index in range(len(self.selections)) if index_range is None else index_range:
            mask = self.selections[index].to_mask()
            for batch in self.file.iter_batches(
                stored_names, range(index, index + 1), thread_count
            ):
                live_rows = self._project_batch(batch, projections).filter(mask[: len(batch)])
                mask = mask[len(batch) :]
                if live_rows.num_rows:
                    yield live_rows

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if self._can_read_pages(scan):
            file = replace(self.file, **self.copy_base_fields(self.file.schema))
            yield from file.iter_blocks(scan, split, resolve_group_ids)
        elif evaluate_partition_filter(self, scan.rules) is False:
            report_progress(split.size)
        else:
            yield from super().iter_blocks(scan, split, resolve_group_ids)

    def _can_read_pages(self, scan: Scan) -> bool:
        """Return whether the rows and columns that `scan` reads are stored as in the table."""
        if self.selections:
            return False
        for name in (*(plan.name for plan in scan.plans), *scan.rules.column_names):
            if field := self.schema.fields.get(name):
                if not self.projections[field.path[0]].is_identity:
                    return False
            elif name in self.file.schema.fields:
                return False
        return True

    def _project_batch(
        self, batch: pa.RecordBatch, projections: Sequence[Projection]
    ) -> pa.RecordBatch:
        arrays = []
        for projection in projections:
            stored = batch.column(projection.stored_name) if projection.stored_name else None
            try:
                arrays.append(projection.project_array(stored, batch.num_rows))
            except pa.ArrowException as error:
                raise FormatError(
                    f"column {projection.field.name!r} of {self.label} does not fit the table's "
                    f"type {projection.field.type}: {get_first_line(error)}"
                ) from error
        schema = pa.schema(projection.field for projection in projections)
        return pa.RecordBatch.from_arrays(arrays, schema=schema)


class NativeParquetSource(ParquetSource):
    """A file that is read by its Parquet types alone, without its embedded Arrow schema.

    The types in that schema depend on the writer: `deltalake` appends `string`, and compacts it to
    `string_view`. The pages are the same, so such a file still matches its table.
    """

    @classmethod
    def from_file(cls, file: ParquetSource) -> NativeParquetSource:
        # A file batch would parse the footers itself, and this cost keeps the file out of one.
        native_file = replace(
            cls(**vars(file)),
            footer=None,
            cost_bytes=file.cost_bytes + get_tuning().max_small_file_bytes,
        )
        with native_file.open_file() as (_, footer):
            native_file.schema = Schema.from_arrow(footer.schema.arrow)
        return native_file

    @contextmanager
    def open_file(self) -> Iterator[tuple[Reader, Footer]]:
        with (
            translate_parquet_errors(self.location),
            open_reader(self.location, self.version_tag) as reader,
        ):
            tail, _ = read_raw_footer(reader)
            # The key is renamed in the bytes, since pyarrow parses those too.
            before, key, after = bytes(tail.data).rpartition(ARROW_SCHEMA_KEY)
            if key:
                tail = tail._replace(data=before + _IGNORED_KEY + after)
            yield reader, Footer([tail])


def apply_table_log(file: Source, log_entry: DeltaFile) -> Source:
    """Return the source as its table defines it.

    A file with the table's schema and no deletion vector stays a `ParquetSource`, and so keeps the
    page-level paths.
    """
    assert isinstance(file, ParquetSource)
    table = log_entry.table
    stored_schema = file.schema.arrow
    try:
        projections = plan_projections(table.schema, stored_schema, table.mapping_mode)
    except FormatError as error:
        raise FormatError(f"cannot read {file.label}: {error}") from error
    if log_entry.deletion_vector is None and table.schema.names == stored_schema.names:
        if is_identity(projections, stored_schema):
            return file
        native_file = NativeParquetSource.from_file(file)
        native_schema = native_file.schema.arrow
        native_projections = plan_projections(table.schema, native_schema, table.mapping_mode)
        if is_identity(native_projections, native_schema):
            return native_file

    # The footer's declarations, such as a pandas index, hold as they do in the other files.
    arrow_schema = pa.schema(projection.field for projection in projections)
    schema = Schema.from_arrow(arrow_schema.with_metadata(stored_schema.metadata or {}))
    return DeltaSource(
        **file.copy_base_fields(replace(schema, arrow=arrow_schema)),
        file=replace(file, footer=None),
        projections={projection.field.name: projection for projection in projections},
        selections=_read_selections(file, log_entry),
    )


def _read_selections(file: ParquetSource, log_entry: DeltaFile) -> list[RowSelection]:
    """Return the live rows of each row group, or an empty list without a deletion vector."""
    if log_entry.deletion_vector is None:
        return []
    mask = read_live_row_mask(log_entry, file.row_count)
    boundaries = list(accumulate(file.list_row_group_row_counts()))[:-1]
    return [RowSelection.from_mask(rows) for rows in np.split(mask, boundaries)]
