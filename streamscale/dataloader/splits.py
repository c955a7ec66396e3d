"""Dividing a source into loader splits: a few MB of rows that any thread can decode."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.columnar.row_selection import RowRules
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints
from streamscale.parquet.column_reader import (
    ColumnReader,
    NumericColumns,
    RowRange,
    RowRangePlanner,
)
from streamscale.parquet.footer import Footer
from streamscale.sources.parquet.row_selection import (
    RowSelector,
    create_column_reader,
    list_stored_fields,
)
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Source
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

_MIN_WIDE_SPLIT_ROWS = 1024  # each column of a split has a fixed cost to amortize
_MAX_COLUMNS_TO_SPLIT_ROW_GROUPS = 128  # with more, a split has far fewer rows than a page
_MAX_SPLIT_PAGE_BYTES = 64 << 20  # the decompressed pages that contain one split
_MIN_ARROW_BATCH_ROWS = 4096
_ARROW_SPLITS_PER_SPLIT = 6  # for 8-byte values
_MAX_PLAIN_FRACTION = 0.75
_FEATURELESS_ROW_WIDTH = 4  # stands for the masks, codes and indices of a row


@fast_dataclass
class BatchColumns:
    """The columns that a data loader reads."""

    feature_names: Sequence[str]
    feature_width: int
    """The number of feature values in a row."""
    typed_names: Sequence[str]
    """The columns that must keep their Arrow types: group keys, labels and extra columns."""
    rules: RowRules
    """Its `where` selects the rows."""

    @classmethod
    def without_features(cls, typed_names: Sequence[str], rules: RowRules) -> BatchColumns:
        """Return the columns of a pass that only counts, filters or groups rows."""
        return cls((), _FEATURELESS_ROW_WIDTH, typed_names, rules)

    @property
    def names(self) -> list[str]:
        """All column names, without duplicates."""
        names = [*self.feature_names, *self.typed_names, *self.rules.column_names]
        return list(dict.fromkeys(names))

    @property
    def split_row_count(self) -> int:
        """The target number of rows in a split."""
        row_width = max(self.feature_width, len(self.typed_names), 1)
        min_row_count = min(len(self.feature_names), _MIN_WIDE_SPLIT_ROWS)
        return max(get_tuning().split_values // row_width, min_row_count, 1)


@fast_dataclass
class ArrowSplit:
    """Rows that `source` has already decoded to a record batch."""

    source: Source
    columns: BatchColumns
    record_batch: pa.RecordBatch

    def __len__(self) -> int:
        return len(self.record_batch)

    def evaluate_filter(self) -> NDArray[np.bool_]:
        """Return a mask of the rows that pass `where`."""
        rules = self.columns.rules
        names = rules.filter_columns
        arrays = [self.source.get_leaf_array(self.record_batch, name) for name in names]
        return rules.evaluate_filter(pa.RecordBatch.from_arrays(arrays, names))

    def read_record_batch(self, *, with_features: bool) -> pa.RecordBatch:
        """Return all columns, whatever `with_features` is, since they are already decoded."""
        return self.record_batch


@fast_dataclass
class PageSplit:
    """Rows of a Parquet file that the page kernels decode on demand."""

    source: ParquetSource
    columns: BatchColumns
    row_range: RowRange

    def __len__(self) -> int:
        return len(self.row_range.rows)

    def evaluate_filter(self) -> NDArray[np.bool_]:
        """Return a mask of the rows that pass `where`."""
        with self.source.open_file() as (reader, footer):
            selector = RowSelector(self.source, reader, footer, self.columns.rules)
            return selector.evaluate_filter(self.row_range)

    @contextmanager
    def read_numeric_features(self) -> Iterator[NumericColumns]:
        """Yield all features, which must be scalar columns that the file stores."""
        with self.source.open_file() as (reader, footer):
            names = self.columns.feature_names
            column_reader = create_column_reader(self.source, reader, footer, names)
            (features,) = column_reader.iter_numeric_columns(self.row_range, all_at_once=True)
        yield features
        features.arena.release_to_pool()

    def read_record_batch(self, *, with_features: bool) -> pa.RecordBatch:
        """Decode the typed columns, possibly to dictionary arrays, and the features to float64."""
        source = self.source
        typed_names = list_stored_fields(source, self.columns.typed_names)
        feature_names = self.columns.feature_names if with_features else ()
        scalar_names: list[str] = []
        list_names: list[str] = []
        for name in list_stored_fields(source, feature_names):
            if name not in typed_names:
                names = list_names if source.schema.fields[name].is_list else scalar_names
                names.append(name)
        all_names = [*typed_names, *scalar_names, *list_names]
        if not all_names:
            return pa.RecordBatch.from_arrays([pa.nulls(len(self))], [""])  # carries the row count

        with source.open_file() as (reader, footer):
            column_readers = (
                create_column_reader(source, reader, footer, typed_names, keep_types=True),
                create_column_reader(source, reader, footer, scalar_names),
                create_column_reader(source, reader, footer, list_names),
            )
            arrays = []
            for column_reader in column_readers:
                arrays += column_reader.read_arrays(self.row_range)
        return pa.RecordBatch.from_arrays(arrays, all_names)


type LoaderSplit = ArrowSplit | PageSplit


def list_row_indices(row_count: int) -> Ints:
    """Return `np.arange(row_count)`. The array is shared, and must not be modified."""
    return _create_row_indices(1 << row_count.bit_length())[:row_count]


@lru_cache(maxsize=2)  # a new array for each split would cost page faults
def _create_row_indices(row_count: int) -> Ints:
    return np.arange(row_count)


def iter_loader_splits(
    source: Source, row_groups: range | None, columns: BatchColumns, thread_count: int
) -> Iterator[LoaderSplit]:
    """Divide `row_groups` of `source`, or all its rows if None, into splits of `columns`."""
    names = list_stored_fields(source, columns.names)
    fields = [source.schema.fields[name] for name in names]
    is_flat = all(len(field.path) == 1 and not field.is_nested for field in fields)
    if isinstance(source, ParquetSource) and is_flat:
        with source.open_file() as (reader, footer):
            row_ranges = _plan_row_ranges(source, reader, footer, row_groups, columns)
            if row_ranges is not None:
                yield from (PageSplit(source, columns, row_range) for row_range in row_ranges)
                return
    split_rows = columns.split_row_count
    if isinstance(source, ParquetSource):
        # Unlike a page split, a queued Arrow split holds its values, so it should be smaller.
        is_float32 = all(f.type_name == "float32" for f in fields[: len(columns.feature_names)])
        batch_rows = split_rows // _ARROW_SPLITS_PER_SPLIT * (2 if is_float32 else 1)
        batch_rows = max(batch_rows, min(split_rows, _MIN_ARROW_BATCH_ROWS))
        row_width = columns.feature_width + len(columns.typed_names)
        batches = source.iter_arrow_batches(names, row_groups, batch_rows * row_width)
    else:
        batches = source.iter_batches(names, row_groups, thread_count)
    for batch in batches:
        for start in range(0, len(batch), split_rows):
            yield ArrowSplit(source, columns, batch.slice(start, split_rows))


def count_source_rows(source: Source, row_groups: range | None, thread_count: int) -> int:
    """Return the number of rows in `row_groups` of `source`. Read it only if that is unknown."""
    if row_groups is None and hasattr(source, "row_count"):
        return int(source.row_count)
    if source.is_array:
        from streamscale.sources.arrays import ArraySource

        if isinstance(source, ArraySource):
            return math.prod(source.array.shape) // source.layout.width
    columns = BatchColumns.without_features((), RowRules())
    return sum(map(len, iter_loader_splits(source, row_groups, columns, thread_count)))


def _plan_row_ranges(
    source: Source, reader: Reader, footer: Footer, row_groups: range | None, columns: BatchColumns
) -> Iterator[RowRange] | None:
    """Return the row range of each split, or None if pyarrow should read the file.

    Each split decodes every page that it overlaps, whereas pyarrow decodes a page only once. So
    pyarrow also reads a file whose pages are much larger than a split, or that gains nothing from
    having each dictionary entry scaled only once.
    """
    row_group_indices = np.array(row_groups or range(len(footer.row_counts)), np.int64)
    row_group_indices = row_group_indices[footer.row_counts[row_group_indices] > 0]
    row_counts = footer.row_counts[row_group_indices]
    feature_reader = create_column_reader(source, reader, footer, columns.feature_names)
    column_readers = [
        feature_reader,
        create_column_reader(source, reader, footer, columns.typed_names, keep_types=True),
        *RowSelector(source, reader, footer, columns.rules).column_readers,
    ]
    planner = RowRangePlanner(reader, footer, row_group_indices, column_readers)
    if not planner.is_readable.all() or _is_mostly_plain(feature_reader, row_group_indices):
        return None

    split_rows = columns.split_row_count
    row_ranges = planner.iter_row_ranges(split_rows, range(int(row_counts.sum())))
    if row_counts.max(initial=0) > split_rows:
        if len(feature_reader) > _MAX_COLUMNS_TO_SPLIT_ROW_GROUPS:
            return None
        if planner.can_split_row_groups:
            sample_range = RowRange(row_group_indices[[row_counts.argmax()]], range(split_rows))
            page_bytes = feature_reader.locate_rows(sample_range)["raw_size"].sum()
            row_ranges = _locate_in_advance(row_ranges, feature_reader)
        else:
            page_bytes = 4 * columns.feature_width * row_counts.max()
        if page_bytes > _MAX_SPLIT_PAGE_BYTES:
            return None
    return row_ranges


def _locate_in_advance(row_ranges: Iterator[RowRange], reader: ColumnReader) -> Iterator[RowRange]:
    """Yield `row_ranges`, and scan the page headers of each row group before its first range.

    Otherwise one of the threads that decode the ranges would scan them, while the others wait.
    """
    for row_range in row_ranges:
        if row_range.rows.start == 0:
            reader.locate_rows(row_range)
        yield row_range


def _is_mostly_plain(feature_reader: ColumnReader, row_groups: Ints) -> bool:
    """Return whether the scalar features take most of the space that they would as PLAIN values."""
    chunks = feature_reader.describe_chunks(row_groups)
    chunks = chunks[chunks["max_repetition"] == 0]
    plain_bytes = (chunks["count"] * chunks["width"]).sum()
    return bool(chunks["raw_size"].sum() > _MAX_PLAIN_FRACTION * plain_bytes)
