"""Conversion between Arrow and polars, and a check that polars is usable after a fork."""

import multiprocessing
import os
import threading
from functools import cache
from typing import Any

import polars as pl
import pyarrow as pa

from streamscale.errors import UnsupportedError
from streamscale.tuning import get_tuning


def is_selector_pattern(name: str) -> bool:
    """Return whether polars would expand `name` to several columns or fields."""
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def select_column(name: str) -> pl.Expr:
    """Return the column `name`. A selector is only a fallback, since it examines every column."""
    return pl.selectors.by_name(name).as_expr() if is_selector_pattern(name) else pl.col(name)


def divide_exactly(x: pl.Expr, divisor: pl.Expr) -> pl.Expr:
    """Return `x / divisor`, correctly rounded.

    polars would multiply by the reciprocal of a literal divisor, and 49 / 49 would not be 1.
    """
    if divisor.meta.is_literal():
        divisor = divisor + x.is_null()
    return x / divisor


class _ExportedArray:
    """An array that offers only Arrow's PyCapsule interface."""

    def __init__(self, array: pa.Array) -> None:
        self.__arrow_c_array__ = array.__arrow_c_array__


def to_polars_series(array: pa.Array) -> pl.Series:
    """Convert `array`. Given it directly, polars would import `pyarrow.compute`, which is slow."""
    return pl.Series(_ExportedArray(array))


def to_polars_frame(table: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    """Convert `table`. Unlike `pl.from_arrow`, this preserves a column whose name is empty."""
    columns = map(pl.Series, table.columns)
    return pl.DataFrame(dict(zip(table.schema.names, columns, strict=True)))


def to_arrow_schema(schema: pl.Schema) -> pa.Schema:
    """Return the schema that `to_arrow` gives after the casts of `find_arrow_casts`."""
    return pl.DataFrame(schema=schema | find_arrow_casts(schema)).to_arrow().schema


def find_arrow_casts(schema: pl.Schema) -> dict[Any, Any]:
    """Return the type to cast each column to that has 128-bit integers, which Arrow lacks."""
    new_types = {name: _replace_int128(dtype) for name, dtype in schema.items()}
    return {name: dtype for name, dtype in new_types.items() if dtype != schema[name]}


def validate_polars_after_fork() -> None:
    """Raise `UnsupportedError` if polars would hang, because its threads were lost in a fork."""
    if multiprocessing.parent_process() and not _is_polars_responsive(os.getpid()):
        raise UnsupportedError(
            "polars cannot run in a process that was forked after it started; start processes by "
            "spawn, as in DataLoader(..., multiprocessing_context='spawn')"
        )


def _replace_int128(dtype: Any) -> Any:
    match dtype:
        case pl.Int128() | pl.UInt128():
            return pl.Decimal(38, 0)
        case pl.List():
            return pl.List(_replace_int128(dtype.inner))
        case pl.Array():
            return pl.Array(_replace_int128(dtype.inner), dtype.size)
        case pl.Struct():
            return pl.Struct({field.name: _replace_int128(field.dtype) for field in dtype.fields})
    return dtype


@cache
def _is_polars_responsive(process_id: int) -> bool:
    """Return whether a query finishes in time. `process_id` is only the key of the cache."""
    thread = threading.Thread(target=_run_probe_query, daemon=True)
    thread.start()
    thread.join(get_tuning().polars_probe_timeout_seconds)
    return not thread.is_alive()


def _run_probe_query() -> None:
    query = pl.LazyFrame({"a": [1, 2]}).select(b=pl.col("a") + 1, c=pl.col("a") + 2)
    query.collect(engine="in-memory")
    list(query.collect_batches(engine="streaming"))
