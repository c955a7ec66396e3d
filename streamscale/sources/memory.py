"""In-memory tables, frames, series and rows as sources."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.batches import compute_batch_row_count, rebatch_by_size
from streamscale.columnar.numbers import wrap_as_arrow
from streamscale.columnar.schema import Schema, get_numeric_type_name
from streamscale.errors import DataError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.patterns import is_match
from streamscale.options.type_checks import is_instance
from streamscale.serialization.footer_record import FooterRecord
from streamscale.serialization.provenance import Provenance
from streamscale.sources import dict_rows
from streamscale.sources.source import Split
from streamscale.sources.streams import StreamSource

IN_MEMORY_LABEL = "the data"
UNNAMED_SERIES = "0"
"""The column name of a series without a name, which equals that of an array's first column."""
MAX_TABLE_BATCH_ROWS = 1 << 18
MIN_SPLIT_ROWS = 1024
_TYPE_SAMPLE_ROWS = 100


@fast_dataclass(frozen=False, kw_only=True)
class TableSource(StreamSource):
    """An Arrow table, which may have been converted from a frame, a series or rows."""

    table: pa.Table
    frame_schema: pa.Schema | None = None
    """All columns of the frame that `table` was converted from."""

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        unconverted: Mapping[str, str] | None = None,
        frame_schema: pa.Schema | None = None,
    ) -> TableSource:
        """Wrap `table`. `unconverted` has the skip reason of each column that it omits."""
        return cls(
            label=IN_MEMORY_LABEL,
            schema=Schema.from_arrow(table.schema, unconverted),
            footer_record=FooterRecord(Provenance.decode(table.schema.metadata)),
            table=table,
            frame_schema=frame_schema,
        )

    @property
    def full_schema(self) -> pa.Schema:
        return self.schema.arrow if self.frame_schema is None else self.frame_schema

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        return plan_row_splits(self.table.num_rows, column_count, target_bytes)

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        table = self.table
        if field_names is not None:
            table = table.select(self.list_root_columns(field_names))
        if index_range is not None:
            table = table.slice(index_range.start, len(index_range))

        column_types = table.schema.types
        row_count = compute_batch_row_count(column_types)
        if row_count and field_names:
            # Slices are views, and a pass decodes one column at a time, so only the widest counts.
            row_count = min(
                compute_batch_row_count([dtype]) or row_count for dtype in set(column_types)
            )
        if row_count:
            batches = table.to_batches(row_count)
        else:
            batches = rebatch_by_size(table.to_batches(MAX_TABLE_BATCH_ROWS))
        for batch in batches:
            yield batch
            report_progress(8 * batch.num_rows * batch.num_columns)


def open_memory_source(
    data: Any, required_names: Collection[str] | None, scaled_names: Collection[str] = ()
) -> TableSource | None:
    """Convert a table, frame, series or rows to a source. Return None for any other `data`.

    Args:
        required_names: The names or globs of the columns to convert in addition to the numeric
            ones, or None for all. A level of a pandas index with such a name becomes a column.
        scaled_names: The columns that a transform will change. These are never taken from the
            index, which a transform preserves.
    """
    try:
        if is_series(data):
            frame = convert_series_to_frame(data, get_series_name(data) or UNNAMED_SERIES)
            return open_memory_source(frame, required_names)
        if is_instance(data, "polars", "DataFrame"):
            return _convert_polars_frame(data, _build_name_matcher(required_names))
        if is_instance(data, "pandas", "DataFrame"):
            if required_names is None:
                return _convert_pandas_frame_with_index(data)
            return _convert_pandas_frame(data, required_names, scaled_names)
        if isinstance(data, Mapping):
            data = [data]
        if dict_rows.is_row_sequence(data):
            is_required = _build_name_matcher(required_names)
            return TableSource.from_table(*dict_rows.convert_all_keys(data, is_required))
        if isinstance(data, pa.Table):
            return TableSource.from_table(data)
        if isinstance(data, pa.RecordBatch):
            return TableSource.from_table(pa.Table.from_batches([data]))
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"the data cannot be read as a table: {error}") from error
    return None


def is_series(data: object) -> bool:
    """Return whether `data` is a pandas or polars series, or an Arrow array."""
    return (
        is_instance(data, "polars", "Series")
        or is_instance(data, "pandas", "Series")
        or isinstance(data, pa.Array | pa.ChunkedArray)
    )


def get_series_name(series: Any) -> str:
    """Return the name of `series`, or an empty string if it has none."""
    name = getattr(series, "name", None)
    return "" if name is None else str(name)


def convert_series_to_frame(series: Any, column_name: str) -> Any:
    """Return a frame of the same library, with `series` as its only column."""
    if hasattr(series, "to_frame"):
        return series.to_frame(column_name)
    return pa.table({column_name: series})


def plan_row_splits(row_count: int, column_count: int, target_bytes: int) -> list[Split]:
    """Return row ranges that have about `target_bytes` of float64 in `column_count` columns."""
    row_bytes = 8 * column_count
    step = max(target_bytes // row_bytes, MIN_SPLIT_ROWS)
    ranges = (range(start, min(start + step, row_count)) for start in range(0, row_count, step))
    return [Split(row_bytes * len(rows), rows) for rows in ranges]


def _build_name_matcher(required_names: Collection[str] | None) -> Callable[[str], bool]:
    """Return a test of whether a column is required, or may be a struct with a required field."""
    if required_names is None:
        return lambda name: True
    # `a.b` requires both a column of that name and a struct column `a`.
    prefixes = {
        name[: boundary.start()]
        for name in required_names
        for boundary in re.finditer(r"\.|\Z", name)
    }
    globs = [name for name in required_names if name != ALL_COLUMNS and re.search(r"[*?\[]", name)]
    return lambda name: name in prefixes or any(is_match(name, glob) for glob in globs)


def _convert_polars_frame(frame: Any, is_required: Callable[[str], bool]) -> TableSource:
    """Convert the numeric, nested and required columns, without copying their chunks."""
    import polars as pl

    arrays = {}
    skip_reasons = {}
    frame_fields = []
    for series in frame:
        name = series.name
        dtype = series.dtype
        if dtype in (pl.Int128, pl.UInt128):  # Arrow has no such integers
            series = series.cast(pl.Decimal(38, 0))
        if dtype.is_numeric() or dtype.is_nested() or is_required(name):
            chunks = series.get_chunks() or [series]
            arrays[name] = pa.chunked_array([chunk.to_arrow() for chunk in chunks])
            frame_fields.append((name, arrays[name].type))
        else:
            skip_reasons[name] = f"of type {dtype.base_type()}"
            if dtype != pl.Object:
                frame_fields.append((name, series.clear().to_arrow().type))
    return TableSource.from_table(pa.table(arrays), skip_reasons, pa.schema(frame_fields))


def _convert_pandas_frame(
    frame: Any, required_names: Collection[str], scaled_names: Collection[str]
) -> TableSource:
    """Convert the numeric and required columns, and the required levels of the index."""
    is_required = _build_name_matcher(required_names)
    index_levels = _iter_index_levels(frame, set(required_names).difference(scaled_names))
    arrays = []
    names = []
    skip_reasons = {}
    frame_fields = []
    for label, series in chain(frame.items(), index_levels):
        name = str(label)
        series = _to_dense(series)
        array = _convert_pandas_series(series, name, is_required)
        if array is None:
            skip_reasons[name] = f"of type {series.dtype.name}"
            with suppress(pa.ArrowException, OverflowError):  # objects may have no Arrow type
                frame_fields.append((name, pa.array(series.iloc[:_TYPE_SAMPLE_ROWS]).type))
        else:
            arrays.append(array)
            names.append(name)
            frame_fields.append((name, array.type))
    table = pa.Table.from_arrays(arrays, names)
    return TableSource.from_table(table, skip_reasons, pa.schema(frame_fields))


def _convert_pandas_series(
    series: Any, name: str, is_required: Callable[[str], bool]
) -> pa.Array | pa.ChunkedArray | None:
    """Convert column `name`, or return None if it is neither numeric, Arrow-backed nor required."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return wrap_as_arrow(series.to_numpy())
    if dtype == np.dtype(object):
        array = _convert_numeric_objects(series)
        if array is not None:
            return array
        if is_required(name) and _has_matrix_cells(series):  # `pa.array` accepts only 1-D cells
            return dict_rows.convert_to_array(name, series)
    if dtype.kind in "fiu" or hasattr(dtype, "pyarrow_dtype") or is_required(name):
        return pa.array(series)
    return None


def _iter_index_levels(frame: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each index level that has one of `names` as a series, unless a column has that name."""
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name) in names and name not in frame.columns:
            yield str(name), frame.index.get_level_values(level).to_series()


def _convert_pandas_frame_with_index(frame: Any) -> TableSource:
    """Convert all columns and the index, as pandas does when it writes a file."""
    frame = frame.copy(deep=False)
    for index, (_, series) in enumerate(frame.items()):
        dense_series = _to_dense(series)
        if dense_series is not series:
            frame.isetitem(index, dense_series)
    # Arrow would keep a RangeIndex only as metadata, where `by` cannot find it.
    preserve_index = True if any(frame.index.names) else None
    return TableSource.from_table(pa.Table.from_pandas(frame, preserve_index=preserve_index))


def _convert_numeric_objects(series: Any) -> pa.Array | None:
    """Convert a series of dtype `object`, or return None unless all are numbers or missing."""
    import pandas as pd

    # `pd.isna` returns an array for a cell that is one.
    first_value = next((value for value in series if pd.isna(value) is not True), None)
    if not isinstance(first_value, Number):
        return None
    try:
        array = pa.array(series)
    except pa.ArrowException, OverflowError:
        return None
    return array if get_numeric_type_name(array.type) else None


def _has_matrix_cells(series: Any) -> bool:
    first_value = next((value for value in series if value is not None), None)
    return getattr(first_value, "ndim", 0) > 1


def _to_dense(series: Any) -> Any:
    if is_instance(series.dtype, "pandas", "SparseDtype"):
        return series.sparse.to_dense()
    return series
