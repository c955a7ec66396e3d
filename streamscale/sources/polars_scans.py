"""Any number of sources with one schema as a single polars query."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from streamscale.columnar.polars import to_polars_frame
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Source

_MAX_EXPLAINED_PATHS = 2
# The rows of more files than this, with a smaller mean size, are coalesced into large batches.
_MAX_UNCOALESCED_FILES = 16
_SMALL_FILE_BYTES = 256 << 10
_COALESCED_BATCH_ROWS = 1 << 15


def build_lazy_frame(
    sources: Sequence[Source], key_types: Mapping[str, pl.DataType], thread_count: int
) -> pl.LazyFrame:
    """Return a query of `sources`, with the partition keys in `key_types` as further columns."""
    query = sources[0].get_lazy_frame()
    if query is not None:
        return query
    paths = [path for source in sources if (path := source.polars_scan_path)]
    if len(paths) < len(sources) or (key_types and not all(map(_has_standard_hive_path, sources))):
        return scan_with_reader(
            sources,
            key_types,
            lambda source, names, _: source.iter_batches(names, None, thread_count),
        )

    schema = _build_int96_schema(sources, paths[0])
    if key_types:
        # With Hive partitioning, polars skips the files that a filter on a key excludes.
        unused_keys = {key: pl.String() for key in sources[0].partitions if key not in key_types}
        hive_schema = {**key_types, **unused_keys}
        query = pl.scan_parquet(
            paths, glob=False, schema=schema, hive_partitioning=True, hive_schema=hive_schema
        )
        query = query.drop(pl.selectors.by_name(unused_keys))
    else:
        query = pl.scan_parquet(paths, glob=False, schema=schema, hive_partitioning=False)

    total_bytes = sum(source.size for source in sources)
    if len(sources) > _MAX_UNCOALESCED_FILES and total_bytes < _SMALL_FILE_BYTES * len(sources):
        return _coalesce_batches(query, sources)
    return query


def _has_standard_hive_path(source: Source) -> bool:
    """Return whether polars would parse the same keys from the path, and none hides a column."""
    if unquote(source.label).count("=") != len(source.partitions):
        return False
    return all(
        key not in source.schema.fields and value != "" and f"/{key}=" in source.label
        for key, value in source.partitions.items()
    )


def _build_int96_schema(sources: Sequence[Source], path: str) -> pl.Schema | None:
    """Return the schema to scan `path` with, or None if no source has an INT96 timestamp.

    By default polars reads INT96 as nanoseconds, and clamps the dates that those cannot hold.
    """
    files = [source for source in sources if isinstance(source, ParquetSource)]
    names = {name for file in files for name in file.int96_columns}
    if not names:
        return None
    schema = pl.scan_parquet(path, glob=False, hive_partitioning=False).collect_schema()
    schema.update(pl.Schema(pa.schema(map(sources[0].schema.arrow.field, names))))
    return schema


def _coalesce_batches(query: pl.LazyFrame, sources: Sequence[Source]) -> pl.LazyFrame:
    """Return `query` in large batches, since scaling costs a Python call per batch and column."""
    schema = query.collect_schema()

    def iter_frames(
        projection: list[str] | None,
        predicate: pl.Expr | None,
        row_limit: int | None,
        batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        result = query
        if row_limit is not None:
            result = result.head(row_limit)
        if predicate is not None:
            result = result.filter(predicate)
        result = result.select(pl.selectors.by_name(projection or list(schema)))
        return iter(result.collect_batches(chunk_size=_COALESCED_BATCH_ROWS, engine="streaming"))

    return _register_io_plugin(iter_frames, schema, sources)


def scan_with_reader[SourceType: Source](
    sources: Sequence[SourceType],
    key_types: Mapping[str, pl.DataType],
    read_batches: Callable[[SourceType, list[str], pl.Expr | None], Iterator[pa.RecordBatch]],
) -> pl.LazyFrame:
    """Return a query that reads `sources` with `read_batches` instead of a reader of polars.

    That takes a source, the field names, and a predicate whose failing rows it may omit.
    """
    schema = pl.Schema(sources[0].schema.arrow) | dict(key_types)

    def iter_frames(
        projection: list[str] | None,
        predicate: pl.Expr | None,
        row_limit: int | None,
        batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        names = projection or list(schema)
        stored_names = [name for name in names if name not in key_types]
        omission_predicate = predicate if row_limit is None else None  # the limit counts all rows
        for source in sources:
            key_columns = [
                pl.lit(source.partitions[key], dtype).alias(key) for key, dtype in key_types.items()
            ]
            # At least one column must be read, to count the rows.
            field_names = stored_names or source.schema.arrow.names[:1]
            for batch in read_batches(source, field_names, omission_predicate):
                frame = to_polars_frame(batch).with_columns(key_columns)[:row_limit, names]
                yield frame if predicate is None else frame.filter(predicate)
                if row_limit is not None:
                    row_limit -= batch.num_rows
                    if row_limit <= 0:
                        return

    return _register_io_plugin(iter_frames, schema, sources)


def _register_io_plugin(
    iter_frames: Callable[..., Iterator[pl.DataFrame]],
    schema: Mapping[str, pl.DataType],
    sources: Sequence[Source],
) -> pl.LazyFrame:
    """Return a query that calls `iter_frames`.

    Its plan lists the paths of `sources` as a native scan does, so that `inspect_polars_query`
    finds them if the query is later passed back as data.
    """
    paths = ", ".join(source.label for source in sources[:_MAX_EXPLAINED_PATHS] if source.location)
    return register_io_source(
        iter_frames, schema=schema, explain_name="streamscale", explain_detail=f"[{paths}]"
    )
