"""Replacing the Parquet scan of a polars query with a reader that needs little memory.

polars decodes many whole row groups ahead, and only process-wide settings limit that. It also
cannot replace the input of a query. The operations are therefore read from the serialized plan,
and applied to another input. That format is unstable, so they are used only if they reproduce the
plan byte for byte.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow as pa
from msgspec import DecodeError, msgpack

from streamscale.columnar.polars import to_polars_frame
from streamscale.errors import StreamscaleError
from streamscale.execution.prefetch import prefetch_items
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.polars_scans import scan_with_reader
from streamscale.sources.query_plans import expand_source
from streamscale.storage.location import Location

_BATCH_VALUES = 1 << 17  # polars queues many batches
_MIN_BATCH_ROWS = 1024  # each column of a batch has a fixed cost
_PLAN_START = b"\x83\xa4root"  # the MessagePack map that follows the version header
_UNSUPPORTED_PLAN_ERRORS = (
    StreamscaleError,
    LookupError,
    ValueError,
    DecodeError,
    pl.exceptions.PolarsError,
)

type _Node = dict[str, Any]
"""One operation of a serialized plan."""


def replace_parquet_scan(query: pl.LazyFrame) -> pl.LazyFrame:
    """Return `query` with its local files read in small batches, or unchanged if they cannot be."""
    with suppress(*_UNSUPPORTED_PLAN_ERRORS):
        files, nodes = _split_query(query)
        return _apply_nodes(scan_with_reader(files, {}, _prefetch_small_batches), nodes)
    return query


def find_scanned_file(query: pl.LazyFrame) -> ParquetSource | None:
    """Return the local file whose rows and columns `query` returns unchanged, if there is one."""
    with suppress(*_UNSUPPORTED_PLAN_ERRORS):
        files, nodes = _split_query(query)
        if len(files) == 1 and not nodes:
            # `files_read` is what protects the input of a query from being overwritten.
            return replace(files[0], files_read=[files[0].location])
    return None


def _split_query(query: pl.LazyFrame) -> tuple[list[ParquetSource], list[_Node]]:
    """Return the files that `query` scans and its other operations, or raise ValueError."""
    patterns, nodes = _decode_plan(query)
    scan = _find_original_scan(query, patterns, nodes)
    return _open_scanned_files(scan, patterns), nodes


def _decode_plan(query: pl.LazyFrame) -> tuple[list[str], list[_Node]]:
    """Return the paths or globs that `query` scans and its other nodes, or raise ValueError."""
    plan_text = query.explain(optimized=False)
    if "Parquet SCAN [" not in plan_text or "DF [" in plan_text:  # serializing would copy a frame
        raise ValueError("the query does not read only Parquet files")
    serialized = query.serialize()
    match msgpack.decode(serialized[serialized.index(_PLAN_START) :]):
        case {"dsl_plans": [_, {"value": {"Scan": {"sources": {"Paths": paths}}}}, *slots]}:
            return [path["inner"] for path in paths], [slot["value"] for slot in slots]
    raise ValueError("the plan does not start with a scan of paths")


def _apply_nodes(query: pl.LazyFrame, nodes: Sequence[_Node]) -> pl.LazyFrame:
    """Return `query` followed by the operations `nodes`. Raise ValueError for an unknown one."""
    for node in nodes:
        match node:
            case {"Filter": {"predicate": predicate}}:
                query = query.filter(_decode_expression(predicate))
            case {"HStack": {"exprs": expressions}}:
                query = query.with_columns(map(_decode_expression, expressions))
            case {"Select": {"expr": expressions, "options": {"maintain_dataframe_height": False}}}:
                query = query.select(map(_decode_expression, expressions))
            case {"Select": {"expr": [{"Selector": {"Difference": [_, {"ByName": selector}]}}]}}:
                query = query.drop(selector["names"])
            case {"MapFunction": {"function": {"Rename": {"existing": names, "new": new_names}}}}:
                query = query.rename(dict(zip(names, new_names, strict=True)))
            case _:
                raise ValueError("the plan has an unsupported operation")
    return query


def _decode_expression(expression: object) -> pl.Expr:
    return pl.Expr.deserialize(msgpack.encode(expression))


def _find_original_scan(
    query: pl.LazyFrame, patterns: list[str], nodes: Sequence[_Node]
) -> pl.LazyFrame:
    """Return the scan of `patterns` from which `nodes` give `query`, or raise ValueError."""
    for hive_partitioning in (None, False):
        scan = pl.scan_parquet(patterns, hive_partitioning=hive_partitioning)
        if _apply_nodes(scan, nodes).serialize() == query.serialize():
            return scan
    raise ValueError("the scan or an operation has options other than the defaults")


def _open_scanned_files(scan: pl.LazyFrame, patterns: list[str]) -> list[ParquetSource]:
    """Return the files of `scan` in order. Raise ValueError if their rows may differ from its."""
    file_groups = list(map(expand_source, patterns))
    # Within one directory, every reader sorts files alike.
    if not patterns or any(len(set(map(os.path.dirname, group))) != 1 for group in file_groups):
        raise ValueError("a source does not name the files of one local directory")
    locations = [Location.parse(path) for group in file_groups for path in group]
    files = ParquetSource.from_locations(locations)
    # Equal types rule out partition keys, and types that the two readers convert differently.
    expected_schema = scan.collect_schema()
    if any(pl.Schema(schema.arrow) != expected_schema for schema in {f.schema for f in files}):
        raise ValueError("polars reads the files with another schema")
    # polars may expand a glob to further files, such as hidden ones.
    if sum(file.row_count for file in files) != scan.select(pl.len()).collect().item():
        raise ValueError("polars reads other files")
    return files


def _prefetch_small_batches(
    file: ParquetSource, names: Sequence[str], predicate: pl.Expr | None
) -> Iterator[pa.RecordBatch]:
    """Decode on one thread. polars calls from many, and Arrow's allocator has a heap for each."""
    return prefetch_items(_iter_small_batches(file, names, predicate))


def _iter_small_batches(
    file: ParquetSource, names: Sequence[str], predicate: pl.Expr | None
) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` of `file`, except in row groups where no row passes `predicate`."""
    batch_values = max(_BATCH_VALUES, _MIN_BATCH_ROWS * len(names))
    if predicate is None:
        yield from file.iter_arrow_batches(names, None, batch_values)
        return
    predicate_names = list(dict.fromkeys(predicate.meta.root_names())) or names[:1]
    for index in range(len(file.row_group_sizes)):
        row_groups = range(index, index + 1)
        batches = file.iter_arrow_batches(predicate_names, row_groups, batch_values)
        if any(to_polars_frame(batch).filter(predicate).height for batch in batches):
            yield from file.iter_arrow_batches(names, row_groups, batch_values)
