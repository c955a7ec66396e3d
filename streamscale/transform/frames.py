"""Transforming in-memory tables, series, streams and rows. The input is never modified."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.schema import get_numeric_type_name
from streamscale.errors import UnsupportedError
from streamscale.execution.workers import Workers
from streamscale.model.indicators import validate_indicator_names
from streamscale.model.model import Model
from streamscale.model.plan import SCALAR
from streamscale.options.type_checks import is_instance
from streamscale.parquet.rewrite import embedded_schemas
from streamscale.parquet.rewrite.changes import apply_changes_to_schema
from streamscale.serialization.footer_record import KEY_PREFIX
from streamscale.serialization.provenance import Provenance
from streamscale.sources import dict_rows
from streamscale.sources.dataset import Dataset, open_object_source
from streamscale.sources.memory import (
    UNNAMED_SERIES,
    TableSource,
    convert_series_to_frame,
    get_series_name,
    is_series,
    open_memory_source,
)
from streamscale.sources.source import Source
from streamscale.sources.streams import ArrowStreamSource
from streamscale.transform.arrays import transform_columns
from streamscale.transform.batch_transformer import AffineBatchTransformer, BatchTransformer
from streamscale.transform.provenance import derive_provenance, validate_provenance
from streamscale.transform.sections import iter_section_batches
from streamscale.transform.transformer import Transformer

_MAX_BATCH_VALUES = 1 << 23
_MIN_BATCH_ROWS = 1 << 14
_MAX_BATCH_ROWS = 1 << 19


def transform_frame(
    transformer: Transformer, data: Any, workers: Workers, *, rescale: bool = False
) -> Any:
    """Return a transformed copy of a table, series, stream or rows, in the type of `data`.

    With `rescale`, columns are transformed even if their provenance shows that they are scaled.
    """
    if isinstance(data, Mapping):
        return _transform_row(transformer, data, workers)
    if dict_rows.is_row_sequence(data):
        rows = _transform_rows(transformer, data, workers) if data else []
        return tuple(rows) if isinstance(data, tuple) else rows
    if is_series(data):
        return _transform_series(transformer, data, workers)
    source = open_memory_source(data, transformer.column_request.required_names, transformer.names)
    if source is None:
        return _transform_stream(transformer, data, rescale=rescale)

    batch_transformer = _create_batch_transformer(transformer, source, rescale=rescale)
    if is_instance(data, "pandas", "DataFrame"):
        return _transform_pandas_frame(transformer, batch_transformer, source.table, data, workers)
    table = _transform_table(batch_transformer, source.table, workers)
    if is_instance(data, "polars", "DataFrame"):
        import polars as pl

        names = _list_changed_columns(batch_transformer)
        new_columns = {name: pl.from_arrow(table[name], rechunk=False) for name in names}
        return data.with_columns(**new_columns)

    provenance = _derive_output_provenance(transformer, batch_transformer, source)
    table = table.replace_schema_metadata((table.schema.metadata or {}) | provenance.encode())
    if isinstance(data, pa.RecordBatch):
        arrays = [column.combine_chunks() for column in table.columns]
        return pa.RecordBatch.from_arrays(arrays, schema=table.schema)
    return table


def find_series_column(data: object, model: Model) -> tuple[str] | None:
    """Return the column selection for `data`, if it is a series named like a column of `model`."""
    if not is_series(data):
        return None
    name = get_series_name(data)
    if name and any(column.name == name for column in model.columns):
        return (name,)
    return None


def _create_batch_transformer(
    transformer: Transformer, source: Source, *, rescale: bool = False
) -> BatchTransformer:
    """Validate the columns of `source`, and bind `transformer` to its schema."""
    transformer.validate_dataset(Dataset([source]))
    validate_provenance(transformer, [source], rescale=rescale)
    validate_indicator_names(transformer.indicators, source.schema.fields)
    return AffineBatchTransformer(transformer, source)


def _list_changed_columns(batch_transformer: BatchTransformer) -> list[str]:
    """Return the top-level columns that contain a transformed field, then the indicators."""
    names = (change.appended_name or change.path[0] for change in batch_transformer.changes)
    return list(dict.fromkeys(names))


def _derive_output_provenance(
    transformer: Transformer, batch_transformer: BatchTransformer, source: Source
) -> Provenance:
    input_provenance = source.footer_record.provenance
    return derive_provenance(transformer, input_provenance, source.schema, batch_transformer.names)


def _build_output_schema(batch_transformer: BatchTransformer, input_schema: pa.Schema) -> pa.Schema:
    """Return the schema of the result, with the metadata of pandas and other libraries updated."""
    changes = batch_transformer.changes
    schema = apply_changes_to_schema(input_schema, changes)
    if not schema.metadata:
        return schema
    metadata = embedded_schemas.update_metadata(schema.metadata, changes, KEY_PREFIX)
    return schema.with_metadata(metadata)


def _transform_table(
    batch_transformer: BatchTransformer, table: pa.Table, workers: Workers
) -> pa.Table:
    """Transform `table` in batches, in parallel."""
    schema = _build_output_schema(batch_transformer, table.schema)
    rows_per_thread = table.num_rows // workers.thread_count + 1
    batch_row_count = min(_MAX_BATCH_VALUES // table.num_columns, rows_per_thread, _MAX_BATCH_ROWS)
    batches = table.to_batches(max(batch_row_count, _MIN_BATCH_ROWS))
    with workers.start_phase():
        items = iter_section_batches(
            batch_transformer.transformer,
            batch_transformer.source,
            batches,
            run_tasks=workers.run_subtasks,
        )
        transform_batch = batch_transformer.transform_batch
        tasks = (partial(transform_batch, batch, schema, sections) for batch, sections in items)
        return pa.Table.from_batches(list(workers.run_subtasks(tasks)), schema)


def _transform_row(transformer: Transformer, row: dict_rows.Row, workers: Workers) -> Any:
    transformer.validate_no_sections()
    return _transform_rows(transformer, [row], workers)[0]


def _transform_rows(
    transformer: Transformer, rows: Sequence[dict_rows.Row], workers: Workers
) -> list[Any]:
    validate_indicator_names(transformer.indicators, (key for row in rows for key in row))
    table = dict_rows.convert_named_keys(rows, [*transformer.names, *transformer.key_names])
    table = dict_rows.add_null_features(table, rows, transformer.plans, transformer.column_request)
    # The other keys are listed so that an error can suggest one for a missing column.
    other_keys = {str(key): "another key" for key in rows[0] if str(key) not in table.column_names}
    source = TableSource.from_table(table, other_keys)
    batch_transformer = _create_batch_transformer(transformer, source)
    table = _transform_table(batch_transformer, table, workers)
    values = {name: table[name].to_pylist() for name in _list_changed_columns(batch_transformer)}
    indicators = {name: values.pop(name) for name in transformer.indicators if name in values}
    new_rows = dict_rows.replace_values(rows, values)
    for name, indicator in indicators.items():
        for row, value in zip(new_rows, indicator, strict=True):
            row[name] = value
    return new_rows


def _transform_series(transformer: Transformer, series: Any, workers: Workers) -> Any:
    """Transform `series` as one column, or as one row if its pandas index has the column names."""
    name = get_series_name(series)
    is_pandas_row = (  # such as `frame.iloc[0]`
        is_instance(series, "pandas", "Series")
        and name not in transformer.index_by_name
        and any(column_name in series.index for column_name in transformer.names)
    )
    if is_pandas_row:
        row = _transform_row(transformer, series.to_dict(), workers)
        return type(series)(row, name=series.name)

    if transformer.indicators:
        raise UnsupportedError("fill(indicator=True) adds a column to the series; pass a frame")
    # The only column matches if either the series or the training data had no name.
    if len(transformer.names) == 1 and (not name or transformer.names == [UNNAMED_SERIES]):
        name = transformer.names[0]
    result = transform_frame(transformer, convert_series_to_frame(series, name), workers)[name]
    if isinstance(series, pa.Array):
        return result.combine_chunks()
    if isinstance(series, pa.ChunkedArray):
        return result
    return result.rename(series.name)


def _transform_stream(transformer: Transformer, data: Any, *, rescale: bool) -> Any:
    """Return a lazy reader for a reader, a relation for a DuckDB relation, or else a table."""
    if not hasattr(data, "__arrow_c_stream__"):
        raise UnsupportedError(
            f"cannot transform a {type(data).__name__}; pass a table, a series, an Arrow stream, "
            "a NumPy array, or rows as dicts, or use transform_files or scan"
        )
    is_relation = is_instance(data, "duckdb", "DuckDBPyRelation")
    if is_relation:
        source = open_object_source(data, transformer.column_request)
    else:
        source = ArrowStreamSource.from_stream(data)
    batch_transformer = _create_batch_transformer(transformer, source, rescale=rescale)

    provenance = _derive_output_provenance(transformer, batch_transformer, source)
    schema = _build_output_schema(batch_transformer, source.schema.arrow)
    schema = schema.with_metadata((schema.metadata or {}) | provenance.encode())
    input_batches = source.iter_batches(None, None, 1)
    is_lazy = isinstance(data, pa.RecordBatchReader)
    items = iter_section_batches(transformer, source, input_batches, fits_in_memory=not is_lazy)
    batches = (
        batch_transformer.transform_batch(batch, schema, sections) for batch, sections in items
    )
    if is_lazy:
        return pa.RecordBatchReader.from_batches(schema, batches)
    table = pa.Table.from_batches(batches, schema)
    if is_relation:
        import duckdb

        # DuckDB drops schema metadata, but keeps an alias in the SQL of every derived relation.
        # The suffix lets two results be joined, which needs distinct aliases.
        return duckdb.from_arrow(table).set_alias(f"{provenance.to_tag()}_{os.urandom(8).hex()}")
    return table


def _transform_pandas_frame(
    transformer: Transformer,
    batch_transformer: BatchTransformer,
    table: pa.Table,
    frame: Any,
    workers: Workers,
) -> Any:
    """Return `frame` with new columns. `table` has those of its columns that were converted."""
    import pandas as pd

    # Columns are keyed by index, since labels may repeat and need not be strings.
    columns = dict(enumerate(series for _, series in frame.items()))
    index_by_name = {str(label): index for index, label in enumerate(frame.columns)}
    names = _list_changed_columns(batch_transformer)
    labels = frame.columns
    for change in batch_transformer.changes:
        if change.appended_name:  # an indicator gets the backend of its input column
            index_by_name[change.appended_name] = len(columns)
            columns[len(columns)] = columns[index_by_name[change.path[0]]]
            labels = labels.insert(len(labels), change.appended_name)
    input_columns = [columns[index_by_name[name]] for name in names]

    if _can_transform_in_numpy(transformer, input_columns):
        # This saves the copy from Arrow's chunks into one NumPy array per column.
        arrays = [series.to_numpy() for series in input_columns]
        results = transform_columns(transformer, arrays, workers)
    else:
        table = _transform_table(batch_transformer, table, workers)
        results = [
            _to_pandas_array(table[name], series.dtype)
            for name, series in zip(names, input_columns, strict=True)
        ]

    for name, values in zip(names, results, strict=True):
        columns[index_by_name[name]] = pd.Series(values, frame.index, copy=False)
    result = pd.DataFrame(columns, frame.index, copy=False)
    result.columns = labels
    return result.__finalize__(frame)


def _can_transform_in_numpy(transformer: Transformer, input_columns: Sequence[Any]) -> bool:
    """Return whether each plan independently maps one NumPy-backed pandas column to floats."""
    return (
        not transformer.key_names
        and not transformer.indicators
        and len(input_columns) == len(transformer.plans)
        and all(plan.shape == SCALAR and not plan.norm_group for plan in transformer.plans)
        and all(dtype.startswith("float") for dtype in transformer.output_dtypes)
        and all(_is_numpy_number(series.dtype) for series in input_columns)
    )


def _is_numpy_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _to_pandas_array(column: pa.ChunkedArray, input_dtype: Any) -> Any:
    """Convert `column` to the backend of `input_dtype`: Arrow, a masked array, or NumPy."""
    import pandas as pd

    if isinstance(input_dtype, pd.ArrowDtype):
        return pd.arrays.ArrowExtensionArray(column)
    is_masked = input_dtype.kind in "fiub" and not isinstance(
        input_dtype, np.dtype | pd.SparseDtype
    )
    type_name = get_numeric_type_name(column.type) or ""
    if is_masked and type_name.startswith(("float32", "float64", "int", "uint")):
        masked_dtype = pd.api.types.pandas_dtype(type_name.capitalize().replace("Uint", "UInt"))
        return masked_dtype.__from_arrow__(column)
    return column.to_pandas().array
