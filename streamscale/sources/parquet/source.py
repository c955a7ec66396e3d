"""A Parquet file as a `Source`."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.columnar.schema import Schema
from streamscale.errors import FormatError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.parquet.arrow_reader import ARROW_BATCH_VALUES, ArrowReader
from streamscale.parquet.column_reader import ColumnReader, RowRange
from streamscale.parquet.footer import Footer, RawFooter, sum_by_index, translate_parquet_errors
from streamscale.parquet.kernels.records import DECODE
from streamscale.parquet.schema import FileSchema
from streamscale.serialization.footer_record import FooterRecord
from streamscale.sources.parquet.blocks import SplitReader
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.parquet.tails import FileTail, iter_file_tails
from streamscale.sources.source import Scan, Source, Split, track_progress
from streamscale.storage.location import Location
from streamscale.storage.readers import Reader, open_reader
from streamscale.tuning import get_tuning

_MAX_BATCH_ROWS = 1 << 20
_MAX_JOINTLY_PARSED_FOOTER_BYTES = 1 << 20
_COST_BYTES_PER_CHUNK = 512
_MAX_COSTED_VALUES_PER_CHUNK = 8 << 20  # prevents overflow; such a file is never batched anyway

# The tasks on one large file run consecutively, and its footer may be many MB.
_recent_footers: deque[tuple[tuple[object, ...], Footer]] = deque(maxlen=2)


@fast_dataclass(frozen=False, kw_only=True)
class ParquetSource(Source):
    """One Parquet file. It is opened anew for each read, and must not change in between."""

    location: Location
    row_count: int
    row_group_sizes: Sequence[int]
    """The stored bytes of each row group."""
    compatibility_digest: bytes
    """Equal for files with the same schema and writer, which can be read as one."""
    cost_bytes: int
    """The file's size, plus an allowance for its number of chunks and its decoded size."""
    footer: Footer | None = None
    """Retained while memory allows, so that each pass need not read it again."""
    int96_columns: frozenset[str] = frozenset()
    """The top-level columns that contain an INT96 timestamp."""
    supports_page_rewrite = True

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"footer": None}

    @classmethod
    def from_location(cls, location: Location) -> ParquetSource:
        """Read the footer of the file at `location`."""
        return cls.from_locations([location])[0]

    @classmethod
    def from_locations(
        cls, locations: Sequence[Location], *, needs_tail_digests: bool = True
    ) -> list[ParquetSource]:
        """Read the footer of each file. Those of small files are parsed together, for speed."""
        max_small_file_bytes = get_tuning().max_small_file_bytes
        sources = []
        pending_tails: list[FileTail] = []
        pending_bytes = 0
        for tail in iter_file_tails(locations, needs_digests=needs_tail_digests):
            footer_bytes = len(tail.raw_footer.data)
            if tail.size > max_small_file_bytes:
                footer_bytes = _MAX_JOINTLY_PARSED_FOOTER_BYTES  # so that it is parsed alone
            if pending_bytes + footer_bytes > _MAX_JOINTLY_PARSED_FOOTER_BYTES:
                sources += cls._parse_tails(pending_tails)
                pending_tails = []
                pending_bytes = 0
            pending_tails.append(tail)
            pending_bytes += footer_bytes
        return sources + cls._parse_tails(pending_tails)

    @classmethod
    def _parse_tails(cls, tails: Sequence[FileTail]) -> list[ParquetSource]:
        """Return a source for each of `tails`, parsing their footers as one.

        That fails if the files differ in schema or one is corrupt. They are then bisected, so
        that an error is raised only for a single file, and names it.
        """
        if not tails:
            return []
        raw_footers = []
        file_offset = 0
        for tail in tails:
            raw_footers.append(RawFooter(tail.raw_footer.data, tail.raw_footer.offset, file_offset))
            file_offset += tail.size
        try:
            with translate_parquet_errors(tails[0].location):
                footer = Footer(raw_footers)
                records = list(map(FooterRecord.from_metadata, footer.key_values_by_file))
        except FormatError:
            if len(tails) == 1:
                raise
            middle = len(tails) // 2
            return cls._parse_tails(tails[:middle]) + cls._parse_tails(tails[middle:])

        schema = _convert_schema(footer.schema)
        compatibility_digest = footer.signature.compute_digest()
        row_group_sizes = tuple(footer.chunk_sizes.sum(axis=1).tolist())
        row_group_bounds = np.searchsorted(footer.file_indices, range(len(tails) + 1)).tolist()
        row_counts = footer.file_row_counts.tolist()
        chunk_costs = _estimate_chunk_costs(footer)
        return [
            cls(
                label=str(tail.location),
                schema=schema,
                size=tail.size,
                location=tail.location,
                version_tag=tail.version_tag,
                tail_digest=tail.digest if row_count else None,
                footer_record=record,
                row_count=row_count,
                row_group_sizes=row_group_sizes[start:stop],
                compatibility_digest=compatibility_digest,
                int96_columns=footer.schema.int96_columns,
                cost_bytes=tail.size + chunk_cost,
                footer=footer if len(tails) == 1 else None,
            )
            for tail, record, row_count, chunk_cost, (start, stop) in zip(
                tails, records, row_counts, chunk_costs, pairwise(row_group_bounds), strict=True
            )
        ]

    @contextmanager
    def open_file(self) -> Iterator[tuple[Reader, Footer]]:
        """Yield the file's reader and footer. Format errors within the block name the file."""
        with (
            translate_parquet_errors(self.location),
            open_reader(self.location, self.version_tag) as reader,
        ):
            yield reader, self.footer or self._load_footer(reader)

    def _load_footer(self, reader: Reader) -> Footer:
        """Return the file's footer from the cache of recent footers, or else read it."""
        cache_key = (self.location, self.version_tag, self.tail_digest)
        footer = dict(_recent_footers.copy()).get(cache_key)  # other threads may be appending
        if footer is None:
            footer = Footer(reader)
            _recent_footers.append((cache_key, footer))
        return footer

    @property
    def polars_scan_path(self) -> str | None:
        # For an object store, polars would need credentials of its own.
        return self.label if self.location.is_local else None

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        """Return splits in which `column_count` of the file's columns take about `target_bytes`.

        A larger row group is divided into stripes.
        """
        read_fraction = min(column_count / max(len(self.schema.arrow), 1), 1)
        splits = []
        for row_groups in self.plan_output_splits(math.ceil(target_bytes / read_fraction)):
            read_bytes = int(row_groups.size * read_fraction)
            stripe_count = max(round(read_bytes / target_bytes), 1)
            splits += [
                Split(read_bytes // stripe_count, row_groups.index_range, index, stripe_count)
                for index in range(stripe_count)
            ]
        return splits

    def plan_output_splits(self, part_size: int) -> list[Split]:
        """Group consecutive row groups into splits of up to `part_size` bytes, or of one each."""
        splits = []
        start = 0
        split_bytes = 0
        for index, row_group_bytes in enumerate(self.row_group_sizes):
            if split_bytes and split_bytes + row_group_bytes > part_size:
                splits.append(Split(split_bytes, range(start, index)))
                start = index
                split_bytes = 0
            split_bytes += row_group_bytes
        return [*splits, Split(split_bytes, range(start, len(self.row_group_sizes)))]

    def list_row_group_row_counts(self) -> list[int]:
        if len(self.row_group_sizes) < 2:
            return []
        with self.open_file() as (_, footer):
            return list(footer.row_counts.tolist())

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        return self.iter_arrow_batches(field_names, index_range, 8 * ARROW_BATCH_VALUES)

    def iter_leaf_arrays(
        self, name: str, rows: range, index_range: range | None = None
    ) -> Iterator[pa.Array]:
        """Decode only the pages that hold `rows`, where the page kernels can."""
        assert index_range is None
        with self.open_file() as (reader, footer):
            column_reader = ColumnReader(reader, footer, [self.schema.fields[name].path])
            stops = footer.row_counts.cumsum()
            starts = stops - footer.row_counts
            overlaps = np.minimum(stops, rows.stop) > np.maximum(starts, rows.start)
            for index in np.flatnonzero(overlaps).tolist():
                start = int(starts[index])
                part = range(max(rows.start - start, 0), min(rows.stop, stops[index]) - start)
                row_groups = np.array([index])
                if column_reader.describe_chunks(row_groups)["route"].item() == DECODE:
                    yield from column_reader.read_arrays(RowRange(row_groups, part))
                else:
                    yield from super().iter_leaf_arrays(name, part, range(index, index + 1))

    def iter_scan_batches(
        self, scan: Scan, column_indices: Sequence[int], index_range: range | None
    ) -> Iterator[pa.RecordBatch]:
        # Grouping has a cost per batch as well as per row, so it gets much larger batches.
        size_factor = 40 if scan.rules.by else min(max(len(column_indices), 1), 2)
        row_width = sum(scan.plans[column].width for column in column_indices)
        names = self.list_scan_fields(scan, column_indices)
        batch_values = size_factor * ARROW_BATCH_VALUES
        return self.iter_arrow_batches(names, index_range, batch_values, row_width)

    def iter_arrow_batches(
        self,
        names: Sequence[str] | None,
        row_groups: range | None,
        batch_values: int,
        min_row_width: int = 1,
    ) -> Iterator[pa.RecordBatch]:
        """Read the fields `names` of `row_groups` with pyarrow, in batches of about `batch_values`.

        None selects all fields or row groups. A row counts as at least `min_row_width` values,
        even if its lists are null.
        """
        fields = self.schema.fields
        read_fields = fields.values() if names is None else [fields[name] for name in names]
        row_width = max(min_row_width, 1, sum(field.list_size or 0 for field in read_fields))
        max_rows = min(_MAX_BATCH_ROWS, batch_values // row_width + 1)
        with self.open_file() as (reader, footer):
            arrow_reader = ArrowReader(reader, footer)
            if names is None:
                leaves = list(range(len(footer.schema.leaves)))
            else:
                find_leaves = footer.schema.find_leaf_indices
                leaves = sorted({leaf for field in read_fields for leaf in find_leaves(field.path)})
            if row_groups is None:
                row_groups = range(len(footer.row_counts))
            for row_group in row_groups:
                batch_rows = arrow_reader.estimate_row_count(batch_values, row_group, leaves)
                batches = arrow_reader.iter_batches(row_group, leaves, min(batch_rows, max_rows))
                stored_bytes = footer.chunk_sizes[row_group, leaves].sum()
                bytes_per_row = stored_bytes / max(footer.row_counts[row_group], 1)
                yield from track_progress(batches, bytes_per_row)

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        matches_filter = evaluate_partition_filter(self, scan.rules)
        if matches_filter is False:
            report_progress(split.size)
            return
        if matches_filter:
            scan = replace(scan, rules=replace(scan.rules, where=None))
        if any(map(self.has_nested_values, scan.list_plans)):
            # The base class assigns whole columns to stripes, so any further stripe is empty.
            if split.stripe_index < max(len(scan.plans), 1):
                yield from super().iter_blocks(scan, split, resolve_group_ids)
            return
        with self.open_file() as (reader, footer):
            split_reader = SplitReader(self, reader, footer, scan, split)
            if scan.rules.column_names:
                yield from split_reader.iter_selected_blocks(resolve_group_ids)
            else:
                yield from split_reader.iter_unfiltered_blocks()


def _estimate_chunk_costs(footer: Footer) -> list[int]:
    """Return, for each file of `footer`, what its chunks add to `ParquetSource.cost_bytes`."""
    metadata = footer.column_metadata
    value_counts = np.maximum(metadata["count"], metadata["raw_size"] // 8)
    costs = np.minimum(value_counts, _MAX_COSTED_VALUES_PER_CHUNK) // 2 + _COST_BYTES_PER_CHUNK
    file_costs = sum_by_index(footer.file_indices, costs.sum(axis=1), len(footer.file_metadata))
    return list(file_costs.tolist())


@lru_cache(maxsize=16)
def _convert_schema(file_schema: FileSchema) -> Schema:
    return Schema.from_arrow(file_schema.arrow)
