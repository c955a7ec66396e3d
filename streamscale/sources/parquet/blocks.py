"""Reading one split of a Parquet file as the blocks of a scan.

A column index in this module is a position in `scan.plans`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.columns import build_list_blocks, read_blocks, view_list_blocks
from streamscale.columnar.row_selection import GroupIdResolver, RowPermutation
from streamscale.columnar.schema import Schema
from streamscale.execution.workers import report_progress
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, Blocks
from streamscale.kernels.row_selection import build_group_runs, invert_permutation
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.model.plan import SCALAR, VECTOR
from streamscale.parquet.column_reader import ColumnReader, NumericColumns, RowRangePlanner
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.records import DECODE
from streamscale.parquet.page_decoding import mask_float32_chunks
from streamscale.parquet.schema import ColumnPath, FileSchema
from streamscale.sources.parquet.row_selection import RowSelector
from streamscale.sources.source import Scan, Source, Split
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

_MAX_GROUPED_RANGE_ROWS = 1 << 20  # each run has a fixed cost, so many groups need longer ranges
_MAX_VECTOR_RANGE_VALUES = 1 << 20  # null vectors take memory too, once rows are permuted
_MIN_RUN_CAPACITY = 4096
_MAX_STRIPES_PER_UNSPLIT_CHUNK = 2.5  # a chunk that is split is read twice, to locate its pages

_EMPTY_BLOCKS = Blocks(np.empty(0), np.empty(0, RUN), NO_WEIGHTS)

type _CountedBlocks = Iterator[tuple[int, Blocks]]
"""Blocks, each with a row count. The counts of all splits add up to the selected rows."""


class _ColumnClasses(NamedTuple):
    """Column indices, by how the file stores each column."""

    scalars: Sequence[int]
    """In the order of the file."""
    lists: Sequence[int]
    absent: Sequence[int]
    """Columns that the file lacks, or stores with the null type."""
    stored_paths: tuple[ColumnPath, ...]
    """The paths of `scalars`, followed by those of `lists`."""


class SplitReader:
    """Reads a `Split`, which is either some row groups or one stripe of a large row group.

    `reader` and `footer` are the open file of `source`. The chunks that a `ColumnReader` assigns
    to pyarrow are read through the record batches of `source`.
    """

    def __init__(
        self, source: Source, reader: Reader, footer: Footer, scan: Scan, split: Split
    ) -> None:
        self._source = source
        self._reader = reader
        self._footer = footer
        self._scan = scan
        self._split = split
        row_groups = np.array(split.index_range or range(len(footer.row_counts)), np.int64)
        self._row_groups = row_groups[footer.row_counts[row_groups] > 0]
        self._row_count = int(footer.row_counts[self._row_groups].sum())

    def iter_unfiltered_blocks(self) -> _CountedBlocks:
        """Read all rows. Columns need not be aligned, so dictionary indices are only counted."""
        classes = self._classify_columns(range(len(self._scan.plans)))
        if self._split.stripe_index == 0:
            yield self._row_count, self._build_null_blocks(classes.absent)
        else:
            yield 0, _EMPTY_BLOCKS

        stored_columns = np.array([*classes.scalars, *classes.lists], np.int64)
        column_reader = self._create_reader(classes.stored_paths)
        chunks = column_reader.describe_chunks(self._row_groups)
        if self._split.stripe_count > 1:
            self._trim_chunks_to_stripe(column_reader, chunks[0])
        chunks["column"] = stored_columns
        if self._scan.accepts_moments:
            chunks["allows_float32"] = mask_float32_chunks(chunks)
        is_requested = chunks["take"] > 0
        uses_kernels = is_requested & (chunks["route"] == DECODE)
        uses_pyarrow = is_requested & ~uses_kernels

        scalar_chunks = chunks[uses_kernels & (chunks["max_repetition"] == 0)]
        for blocks, source_bytes in column_reader.iter_unordered_blocks(scalar_chunks):
            yield 0, blocks
            report_progress(source_bytes)

        for position, column in enumerate(classes.lists, len(classes.scalars)):
            list_chunks = chunks[uses_kernels[:, position], position]
            if not len(list_chunks):
                continue
            bytes_per_row = int(list_chunks["size"].sum()) / int(list_chunks["take"].sum())
            for items, lengths in column_reader.iter_unordered_lists(position, list_chunks):
                yield 0, self._build_list_blocks(column, items, lengths)
                report_progress(int(bytes_per_row * len(lengths)))

        for index in np.flatnonzero(uses_pyarrow.any(axis=1)).tolist():
            columns = stored_columns[uses_pyarrow[index]].tolist()
            for _, blocks in self._read_with_pyarrow(int(self._row_groups[index]), columns, None):
                yield 0, blocks

    def iter_selected_blocks(self, resolve_group_ids: GroupIdResolver | None) -> _CountedBlocks:
        """Read the rows that `scan.rules` selects, with their weights and a run for each group."""
        plans = self._scan.plans
        selector = RowSelector(self._source, self._reader, self._footer, self._scan.rules)
        classes = self._classify_columns(range(len(plans)))
        readers = [
            *selector.column_readers,
            self._create_reader(classes.stored_paths),
        ]
        max_width = max((plan.width for plan in plans), default=1)
        planner = RowRangePlanner(self._reader, self._footer, self._row_groups, readers, max_width)
        columns, rows, reports_rows = self._select_stripe(planner)
        if not columns and not reports_rows:
            return

        scalars, lists, absent, stored_paths = self._classify_columns(columns)
        scalar_reader = self._create_reader(stored_paths[: len(scalars)])
        list_reader = self._create_reader(stored_paths[len(scalars) :])
        max_rows = _MAX_GROUPED_RANGE_ROWS if self._scan.rules.by else get_tuning().row_range_rows
        max_rows = min(max_rows, max(_MAX_VECTOR_RANGE_VALUES // max_width, 1))
        for row_range in planner.iter_row_ranges(max_rows, rows):
            permutation = selector.build_permutation(row_range, resolve_group_ids)
            if permutation is not None:
                yield (permutation.row_count if reports_rows else 0), _EMPTY_BLOCKS
                numeric_columns = scalar_reader.iter_numeric_columns(row_range)
                # A loop variable would keep the buffers while the next range allocates its own.
                yield from zip(repeat(0), _permute_scalars(numeric_columns, scalars, permutation))
                list_columns = list_reader.iter_list_columns(row_range)
                for column, (items, lengths) in zip(lists, list_columns, strict=True):
                    yield 0, build_list_blocks(items, lengths, plans[column], column, permutation)
                for column in absent:
                    nulls = pa.nulls(len(row_range.rows))
                    yield 0, read_blocks(nulls, plans[column], column, permutation)
            del permutation  # before the next one is allocated
            report_progress(self._split.size * len(row_range.rows) // len(rows))

        for row_group in self._row_groups[~planner.is_readable].tolist():
            for row_count, blocks in self._read_with_pyarrow(row_group, columns, resolve_group_ids):
                yield (row_count if reports_rows else 0), blocks

    def _classify_columns(self, columns: range) -> _ColumnClasses:
        return _classify_columns(self._scan, self._source.schema, self._footer.schema, columns)

    def _create_reader(self, paths: Sequence[ColumnPath]) -> ColumnReader:
        return ColumnReader(self._reader, self._footer, paths)

    def _select_stripe(self, planner: RowRangePlanner) -> tuple[range, range, bool]:
        """Return this stripe's columns and rows, and whether it reports the count of those rows.

        Stripes divide the rows of a large row group if that is efficient, and else the columns.
        """
        stripe_index = self._split.stripe_index
        stripe_count = self._split.stripe_count
        columns = range(len(self._scan.plans))
        divides_rows = stripe_count == 1 or (
            planner.can_split_row_groups
            and planner.is_readable.all()
            and planner.max_level_counts[0] >= stripe_count * get_tuning().min_chunk_split_values
        )
        if not divides_rows:
            return columns[stripe_index::stripe_count], range(self._row_count), stripe_index == 0
        start = self._row_count * stripe_index // stripe_count
        stop = self._row_count * (stripe_index + 1) // stripe_count
        return columns, range(start, stop), True

    def _trim_chunks_to_stripe(self, column_reader: ColumnReader, chunks: Records) -> None:
        """Modify the `chunks` of one row group so that they cover only this stripe.

        The chunks are concatenated, and divided into stripes of equal decoding cost. A chunk
        outside this stripe gets a `take` of 0. Only a chunk that spans several stripes is
        split: between pages for scalars, and between rows for lists.
        """
        reader = self._reader
        stripe_index = self._split.stripe_index
        costs = chunks["size"] + chunks["count"] // 4
        stripe_cost = costs.sum() / self._split.stripe_count
        stripe_bounds = stripe_cost * np.array([[stripe_index], [stripe_index + 1]])
        # The start and stop of this stripe within each chunk, as fractions of the chunk.
        fractions = np.clip((stripe_bounds - np.cumsum(costs) + costs) / costs, 0, 1)
        is_large = costs > _MAX_STRIPES_PER_UNSPLIT_CHUNK * stripe_cost
        can_split = is_large & (chunks["route"] == DECODE) & reader.location.is_local
        fractions = np.where(can_split, fractions, np.rint(fractions))
        start_rows, stop_rows = np.rint(fractions * self._row_count).astype(int)
        chunks["skip"] = start_rows
        chunks["take"] = stop_rows - start_rows

        is_partial = (chunks["take"] > 0) & (chunks["take"] < self._row_count)
        for position in np.flatnonzero(is_partial).tolist():
            locator = column_reader.get_page_locator(int(self._row_groups[0]), position)
            start = int(start_rows[position])
            stop = int(stop_rows[position])
            if not chunks["max_repetition"][position]:
                start = locator.find_page_start(reader, start)
                stop = locator.find_page_start(reader, stop)
            if start < stop:
                locator.trim_chunk(reader, chunks[position], range(start, stop))
            else:
                chunks["take"][position] = 0

    def _build_list_blocks(self, column: int, items: Floats, lengths: Ints) -> Blocks:
        """Return the blocks for rows of the list `column`, without filter or groups."""
        plan = self._scan.plans[column]
        non_null_lengths = lengths[lengths >= 0]  # null rows are counted, but not stored
        if self._scan.accepts_moments:
            blocks = view_list_blocks(items, non_null_lengths, plan, column)
        else:
            blocks = build_list_blocks(items, non_null_lengths, plan, column, None)
        if plan.shape == VECTOR:
            blocks.runs["nulls"] += len(lengths) - len(non_null_lengths)
        return blocks

    def _read_with_pyarrow(
        self, row_group: int, columns: Sequence[int], resolve_group_ids: GroupIdResolver | None
    ) -> _CountedBlocks:
        row_groups = range(row_group, row_group + 1)
        batches = self._source.iter_scan_batches(self._scan, columns, row_groups)
        return self._source.convert_to_blocks(batches, self._scan, columns, resolve_group_ids)

    def _build_null_blocks(self, columns: Sequence[int]) -> Blocks:
        """Return runs without values that count every row as null in each of `columns`."""
        if not columns:
            return _EMPTY_BLOCKS
        plans = self._scan.plans
        positions = [(column, index) for column in columns for index in range(plans[column].width)]
        runs = np.zeros(len(positions), RUN)
        runs["column"], runs["slot"] = np.array(positions, np.int64).reshape(-1, 2).T
        runs["nulls"] = self._row_count
        return replace(_EMPTY_BLOCKS, runs=runs)


@lru_cache(maxsize=4)  # all splits of a wide file repeat the same call
def _classify_columns(
    scan: Scan, schema: Schema, file_schema: FileSchema, columns: range
) -> _ColumnClasses:
    """Classify `columns` by how a file with `schema` and `file_schema` stores them."""
    leaves_and_scalars = []
    lists = []
    absent = []
    for column in columns:
        plan = scan.plans[column]
        field = schema.fields.get(plan.name)
        # After validation, a field can differ from its plan in shape only if its type is null.
        if field is None or field.is_list == (plan.shape == SCALAR):
            absent.append(column)
        elif field.is_list:
            lists.append(column)
        else:
            leaves_and_scalars.append((file_schema.leaf_index_by_path[field.path], column))
    scalars = [column for _, column in sorted(leaves_and_scalars)]
    stored_names = (scan.plans[column].name for column in (*scalars, *lists))
    stored_paths = tuple(schema.fields[name].path for name in stored_names)
    return _ColumnClasses(scalars, lists, absent, stored_paths)


def _permute_scalars(
    decoded_steps: Iterator[NumericColumns], columns: Sequence[int], permutation: RowPermutation
) -> Iterator[Blocks]:
    """Yield the rows that `permutation` selects, as a run for each column and group.

    `decoded_steps` comes from a reader of `columns`. All yielded blocks share one buffer.
    """
    row_count = permutation.row_count
    row_order, counts = numbers.allocate_array(row_count + 1).view(np.uint32).reshape(2, -1)
    invert_permutation(permutation.destinations, row_order)
    row_weights = NO_WEIGHTS if permutation.weights is None else permutation.weights
    out = numbers.allocate_array(2, max(row_count, 2 * get_tuning().row_range_rows))
    runs = numbers.allocate_array(max(len(permutation.group_stops), _MIN_RUN_CAPACITY), dtype=RUN)
    for decoded in decoded_steps:
        column_ids = np.array(columns[decoded.column_indices.start : decoded.column_indices.stop])
        page_runs = decoded.blocks.runs
        run_bounds = np.append(page_runs["start"], len(decoded.blocks.values))
        first_runs = np.searchsorted(page_runs["column"], np.arange(len(column_ids) + 1))
        value_bounds = run_bounds[first_runs]
        start = 0
        while start < len(column_ids):
            column_count, value_count, run_count = build_group_runs(
                decoded.values,
                decoded.codes[start:],
                value_bounds[start:],
                column_ids[start:],
                row_order[:row_count],
                permutation.group_stops,
                permutation.group_ids,
                row_weights,
                out,
                runs,
                counts,
            )
            yield Blocks(out[0, :value_count], runs[:run_count], out[1, :value_count])
            start += column_count
        decoded.arena.release_to_pool()
