"""Every export puts a row in the group that `transform` does."""

from decimal import Decimal
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.interop.exports import engines

DECIMAL = pa.decimal128(38, 0)
FRACTION = pa.decimal128(38, 20)
TENTHS = pa.array([0.1, 2.5], pa.float32())
KEYS = {
    # The training keys, and the keys to look up, which include neighbours that are unseen.
    "decimal": (
        pa.array([2**53, 2**70], DECIMAL),
        pa.array([2**53, 2**53 + 1, 2**70, 2**70 + 1], DECIMAL),
    ),
    "adjacent decimals": (
        pa.array([10**30, 10**30 + 1], DECIMAL),
        pa.array([10**30, 10**30 + 1, 10**30 + 2], DECIMAL),
    ),
    "fraction": (
        pa.array([Decimal(1), Decimal("2.00000000000000000001")], FRACTION),
        pa.array(["1", "2", "1.00000000000000000001", "2.00000000000000000001"]).cast(FRACTION),
    ),
    "uint64": (
        pa.array([2**63, 2**64 - 1], pa.uint64()),
        pa.array([2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1], pa.uint64()),
    ),
    "21 digits": (
        pa.array(["100000000000000000001", "200000000000000000000"]),
        pa.array(["100000000000000000001", "100000000000000000002", "200000000000000000001"]),
    ),
    "versions": (pa.array(["1.1", "7"]), pa.array(["1.1", "1.10", "7", "007", None])),
    "text as integers": (pa.array(["01", "12"]), pa.array([1, 12, 13])),
    "floats": (pa.array([0.1 + 0.2, 2.0**60]), pa.array([0.1 + 0.2, 0.3, 2.0**60])),
    "float32 as float64": (TENTHS, TENTHS.cast(pa.float64())),
}


@pytest.fixture(scope="module", params=["polars", "duckdb", "sqlite", "postgres", "spark"])
def run_export(request):
    """Yield a function from a scaler and a table to the exported scaler's result."""
    engine = request.param
    if engine == "polars":
        yield lambda scaler, table: pl.from_arrow(table).with_columns(scaler.to_polars()).to_arrow()
    elif engine == "postgres":
        with engines.start_postgres_server() as connection:
            yield partial(run_sql, partial(engines.run_in_postgres, connection), engine)
    elif engine == "spark":
        yield partial(
            run_sql, partial(engines.run_in_spark, request.getfixturevalue(engine)), engine
        )
    else:
        yield partial(run_sql, getattr(engines, f"run_in_{engine}"), engine)


def run_sql(run_query, dialect, scaler, table):
    if dialect == "sqlite" and table["k"].type == pa.uint64():  # it has no such integers
        table = table.set_column(0, "k", table["k"].cast(pa.string()))
    return run_query(scaler.to_sql("data", dialect), table)


def build_training_table(keys):
    return pa.table({"k": pa.concat_arrays([keys, keys]), "x": [1.0, 100, 3, 300], "id": range(4)})


def assert_export_matches_transform(run_export, scaler, keys):
    table = pa.table({"k": keys, "x": [3.0] * len(keys), "id": range(len(keys))})
    expected = scaler.transform(table)["x"].to_pylist()
    assert 1 in expected
    assert run_export(scaler, table).sort_by("id")["x"].to_pylist() == pytest.approx(expected)


@pytest.mark.parametrize("name", KEYS)
def test_export_distinguishes_neighbouring_keys(run_export, name):
    training_keys, keys = KEYS[name]
    scaler = ss.fit(build_training_table(training_keys), by="k", columns="x", on_unseen="global")
    assert_export_matches_transform(run_export, scaler, keys)


@pytest.mark.parametrize("keys", [["1.1", "1.10", "7", "7.0"], [1.1, 7.0, 8.0]], ids=str)
def test_export_compares_partition_keys_as_transform_does(run_export, tmp_path, keys):
    pq.write_to_dataset(build_training_table(pa.array(["1.1", "7.0"])), tmp_path, ["k"])
    scaler = ss.fit(tmp_path, by="k", columns="x", on_unseen="global")
    assert_export_matches_transform(run_export, scaler, pa.array(keys))


@pytest.mark.parametrize("method", ["power", "boxcox", "asinh | standard"])
def test_constant_column_has_rank_zero_after_inexact_operation(run_export, method):
    constants = [3.0, 1234.5, 7e8] if method == "boxcox" else [-7.3, 1234.5, 7e8]
    columns = {f"x{index}": [value] * 3 for index, value in enumerate(constants)}
    table = pa.table({"k": ["a"] * 3, **columns})
    scaler = ss.fit(table, f"{method} | quantile")
    assert run_export(scaler, table).to_pylist()[0] == {"k": "a", "x0": 0, "x1": 0, "x2": 0}
