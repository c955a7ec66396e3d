"""Transforming data within a polars query. Nothing is read until it is collected or sunk."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, repeat

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.columnar.columns import get_struct_field
from streamscale.columnar.polars import (
    divide_exactly,
    select_column,
    to_arrow_schema,
    to_polars_series,
)
from streamscale.columnar.schema import Schema, parse_arrow_type
from streamscale.model.groups import KeyType
from streamscale.model.indicators import validate_indicator_names
from streamscale.model.steps import Affine, Scope
from streamscale.parquet.rewrite.changes import (
    apply_changes_to_schema,
    get_storage_field,
)
from streamscale.serialization.provenance import Provenance
from streamscale.sources.conforming import cast_arrays, conform_source
from streamscale.sources.dataset import Dataset
from streamscale.sources.memory import TableSource
from streamscale.sources.polars_scans import build_lazy_frame
from streamscale.sources.queries import LazyFrameSource
from streamscale.sources.query_plans import add_provenance_tag
from streamscale.sources.source import Source
from streamscale.transform.affine import is_affine_column
from streamscale.transform.batch_transformer import AffineBatchTransformer, BatchTransformer
from streamscale.transform.indicators import build_indicator_array, get_indicator_type
from streamscale.transform.provenance import derive_provenance, validate_provenance
from streamscale.transform.section_scans import transform_sources
from streamscale.transform.sections import iter_section_batches
from streamscale.transform.transformer import Transformer

# By the name of an Arrow type, a bound on its finite values.
_MAX_MAGNITUDES = {
    "double": float(np.finfo(np.float64).max),
    "float": float(np.finfo(np.float32).max),
    **{f"{sign}int{bits}": 2.0**bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def transform_lazy_frame(
    transformer: Transformer, query: pl.LazyFrame, *, rescale: bool
) -> pl.LazyFrame:
    """Return `query` with its columns transformed; with `rescale`, even if they are scaled."""
    source = LazyFrameSource.from_query(query)
    dataset = Dataset([source])
    transformer.validate_dataset(dataset)
    validate_provenance(transformer, [source], rescale=rescale)
    validate_indicator_names(transformer.indicators, source.schema.fields)
    result = _add_transform(transformer, query, source.schema, partition_types={})
    return _record_provenance(transformer, result, dataset)


def scan_dataset(transformer: Transformer, dataset: Dataset, thread_count: int) -> pl.LazyFrame:
    """Return a query of the transformed `dataset`, with its partition keys as further columns."""
    columns = dataset.schema.columns
    stored_names = set(columns.names)
    # An outer partition key is read only to find groups, and is dropped afterward.
    unused_keys = dataset.outer_partition_keys.difference(transformer.key_names)
    key_types = {
        key: dtype
        for key, dtype in dataset.partition_types.items()
        if key not in stored_names and key not in unused_keys
    }
    sources = [conform_source(source, columns, transformer.names) for source in dataset.sources]
    pending_transformer: Transformer | None = transformer
    if transformer.over and dataset.has_files:
        # An expression would need whole columns, whereas a source needs one cross-section.
        sources = transform_sources(transformer, dataset, sources, thread_count)
        pending_transformer = None
    queries = [
        _scan_sources(pending_transformer, list(group), key_types, thread_count)
        for _, group in groupby(sources, lambda source: (source.schema, source.partitions.keys()))
    ]
    # Files may still differ in their partition keys, and in the types of columns that keep them.
    query = queries[0] if len(queries) == 1 else pl.concat(queries, how="diagonal_relaxed")
    query = query.drop(pl.selectors.by_name(dataset.outer_partition_keys & key_types.keys()))
    return _record_provenance(transformer, query, dataset)


def _record_provenance(
    transformer: Transformer, result: pl.LazyFrame, dataset: Dataset
) -> pl.LazyFrame:
    """Record in the plan of `result`, the transformed `dataset`, which columns are scaled."""
    schema = Schema.from_arrow(dataset.schema.columns)
    names = [name for name in transformer.names if name in schema.fields]
    provenance = Provenance.merge(source.footer_record.provenance for source in dataset.sources)
    return add_provenance_tag(result, derive_provenance(transformer, provenance, schema, names))


def _scan_sources(
    transformer: Transformer | None,
    sources: Sequence[Source],
    key_types: Mapping[str, pa.DataType],
    thread_count: int,
) -> pl.LazyFrame:
    """Return a query of `sources`, which have the same schema and partition keys.

    It applies `transformer`, unless that is None.
    """
    path_types: dict[str, pl.DataType] = {}
    key_casts = []
    for key, dtype in key_types.items():
        if key not in sources[0].partitions:
            continue
        path_type = pa.int64() if pa.types.is_integer(dtype) else pa.string()
        path_types[key] = _to_polars_type(path_type)
        if dtype != path_type:  # a table format declares it
            cast_key = partial(_cast_series, pa.schema({key: dtype}))
            key_casts.append(_build_udf_expression([key], cast_key, _to_polars_type(dtype)))

    query = build_lazy_frame(sources, path_types, thread_count)
    if transformer:
        schema = Schema.from_arrow(to_arrow_schema(query.collect_schema()))
        query = _add_transform(transformer, query, schema, sources[0].partition_types)
    return query.with_columns(key_casts)


def _add_transform(
    transformer: Transformer,
    query: pl.LazyFrame,
    schema: Schema,
    partition_types: Mapping[str, KeyType],
) -> pl.LazyFrame:
    """Add an expression for each column, so that polars reads only those that a query uses.

    `schema` is that of `query`. The columns that norms span share one expression.
    """
    fields = schema.fields
    key_names = [fields[key].path[0] for key in transformer.key_names if key in fields]
    plans = [plan for plan in transformer.plans if plan.name in fields]
    column_names = dict.fromkeys(fields[plan.name].path[0] for plan in plans)
    norm_names = dict.fromkeys(fields[plan.name].path[0] for plan in plans if plan.norm_group)

    without_indicators = copy.copy(transformer)  # each indicator has an expression of its own
    without_indicators.indicators = {}

    def bind_transformer(names: Iterable[str]) -> tuple[BatchTransformer, pa.Schema]:
        """Return a transformer for the columns `names` and the keys, and its output schema."""
        input_names = dict.fromkeys([*names, *key_names])
        input_schema = pa.schema(map(schema.arrow.field, input_names))
        empty_source = TableSource.from_table(pa.Table.from_batches([], input_schema))
        empty_source = replace(empty_source, partition_types=partition_types)
        batch_transformer = AffineBatchTransformer(without_indicators, empty_source)
        return batch_transformer, apply_changes_to_schema(input_schema, batch_transformer.changes)

    expressions = []
    for name in column_names:
        if name in norm_names:
            continue
        native_expression = _build_native_expression(transformer, schema, name)
        if native_expression is not None:
            expressions.append(native_expression)
            continue
        batch_transformer, output_schema = bind_transformer([name])
        if batch_transformer.changes:
            function = partial(_transform_first_column, batch_transformer, output_schema)
            output_type = _to_polars_type(output_schema.field(0).type)
            is_elementwise = not _has_sections(batch_transformer)
            expressions.append(
                _build_udf_expression(output_schema.names, function, output_type, is_elementwise)
            )
    expressions += [
        _build_indicator_expression(transformer, schema, name, plan_index)
        for name, plan_index in transformer.indicators.items()
        if transformer.names[plan_index] in fields
    ]
    query = query.with_columns(expressions)
    if not norm_names:
        return query

    # Selecting each field of the struct would cost time in proportion to all of its fields.
    output_names = query.collect_schema().names()
    struct_name = "_" * (1 + max(map(len, output_names)))  # no column starts with this name
    batch_transformer, output_schema = bind_transformer(norm_names)
    field_names = [f"{struct_name}{index}" for index in range(len(output_schema))]
    struct = _build_struct_expression(batch_transformer, output_schema, field_names)
    query = query.with_columns(struct.alias(struct_name)).drop(pl.selectors.by_name(norm_names))
    query = query.unnest(struct_name).rename(dict(zip(field_names, norm_names, strict=False)))
    return query.select(pl.selectors.by_name(output_names))


def _build_native_expression(transformer: Transformer, schema: Schema, name: str) -> pl.Expr | None:
    """Return the column `name` transformed without a Python call, if that is equivalent.

    An expression cannot raise `DataError`, so no value of the column's type may overflow.
    """
    if transformer.is_inverse or transformer.rules.by or name not in transformer.index_by_name:
        return None
    plan = transformer.plans[transformer.index_by_name[name]]
    if not is_affine_column(plan):
        return None
    max_magnitude = _MAX_MAGNITUDES.get(str(schema.arrow.field(name).type))
    (step,) = plan.arithmetic_steps
    assert isinstance(step, Affine)
    offset = step.offset.item()
    scale = step.scale.item()
    output_type = parse_arrow_type(plan.output_dtype)
    max_result = _MAX_MAGNITUDES[str(output_type)]
    if max_magnitude is None or (max_magnitude + abs(offset)) / abs(scale) > max_result:
        return None
    x = select_column(name).cast(pl.Float64)
    return divide_exactly(x - offset, pl.lit(scale, pl.Float64)).cast(_to_polars_type(output_type))


def _build_indicator_expression(
    transformer: Transformer, schema: Schema, name: str, plan_index: int
) -> pl.Expr:
    """Return an expression for the indicator `name` of a plan, in a query with `schema`."""
    field = schema.fields[transformer.names[plan_index]]
    transformer = transformer.with_input_dtypes(repeat(field.type_name))
    output_type = get_indicator_type(get_storage_field(schema.arrow, field.path).type)

    def build_series(columns: Sequence[pl.Series]) -> pl.Series:
        leaf = get_struct_field(columns[0].rechunk().to_arrow(), field.path[1:])
        return to_polars_series(build_indicator_array(transformer, plan_index, leaf))

    expression = _build_udf_expression(field.path[:1], build_series, _to_polars_type(output_type))
    return expression.alias(name)


def _build_struct_expression(
    batch_transformer: BatchTransformer, output_schema: pa.Schema, field_names: list[str]
) -> pl.Expr:
    """Return an expression that transforms several columns at once, into the fields of a struct."""
    struct_type = pl.Struct(dict(zip(field_names, pl.Schema(output_schema).dtypes(), strict=True)))
    function = partial(_transform_to_struct, batch_transformer, output_schema, field_names)
    is_elementwise = not _has_sections(batch_transformer)
    return _build_udf_expression(output_schema.names, function, struct_type, is_elementwise)


def _build_udf_expression(
    names: Sequence[str],
    function: Callable[[Sequence[pl.Series]], pl.Series],
    dtype: pl.DataType,
    is_elementwise: bool = True,
) -> pl.Expr:
    """Return an expression that replaces the first of `names` by `function` of all of them.

    Unless it `is_elementwise`, polars passes it all rows at once, and pushes no filter past it.
    """
    columns = list(map(select_column, names))
    expression = pl.map_batches(
        columns, function, return_dtype=dtype, is_elementwise=is_elementwise
    )
    return expression.alias(names[0])


def _has_sections(batch_transformer: BatchTransformer) -> bool:
    return any(plan.scope is Scope.SECTION for plan in batch_transformer.plans)


def _transform_columns(
    batch_transformer: BatchTransformer, output_schema: pa.Schema, columns: Sequence[pl.Series]
) -> pa.RecordBatch:
    arrays = [series.rechunk().to_arrow() for series in columns]
    batch = pa.RecordBatch.from_arrays(arrays, output_schema.names)
    sections = None
    if _has_sections(batch_transformer):
        ((_, sections),) = iter_section_batches(
            batch_transformer.transformer, batch_transformer.source, [batch]
        )
    return batch_transformer.transform_batch(batch, output_schema, sections)


def _transform_first_column(
    batch_transformer: BatchTransformer, output_schema: pa.Schema, columns: Sequence[pl.Series]
) -> pl.Series:
    """Return the first of `columns` transformed. The others are its group keys."""
    return to_polars_series(_transform_columns(batch_transformer, output_schema, columns).column(0))


def _transform_to_struct(
    batch_transformer: BatchTransformer,
    output_schema: pa.Schema,
    field_names: list[str],
    columns: Sequence[pl.Series],
) -> pl.Series:
    batch = _transform_columns(batch_transformer, output_schema, columns)
    return to_polars_series(batch.rename_columns(field_names).to_struct_array())


def _cast_series(schema: pa.Schema, columns: Sequence[pl.Series]) -> pl.Series:
    """Cast the only one of `columns` to the type of the only field of `schema`."""
    return to_polars_series(cast_arrays([columns[0].rechunk().to_arrow()], schema).column(0))


def _to_polars_type(arrow_type: pa.DataType) -> pl.DataType:
    return pl.Schema(pa.schema({"column": arrow_type}))["column"]
