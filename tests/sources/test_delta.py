# ruff: noqa: F401, F811
import datetime
import json
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.s3 import s3
from tests.sources.delta_log import commit_actions
from tests.stores import azure_store, gcs_store, s3_store, store

deltalake = pytest.importorskip("deltalake")


@pytest.fixture
def table(tmp_path):
    """Return a table with 1 and 3 on day 1, 5 and 7 on day 2, and a file with a deleted row."""
    path = tmp_path / "table"
    rows = pa.table({"x": [1.0, 3.0, 1e6, 5.0, 7.0], "day": [1, 1, 1, 2, 2]})
    deltalake.write_deltalake(path, rows, partition_by=["day"])
    deltalake.DeltaTable(path).create_checkpoint()
    deltalake.DeltaTable(path).delete("x > 100")
    return path


def get_last_add_action(table):
    lines = max(table.glob("_delta_log/*.json")).read_text().splitlines()
    return next(action["add"] for action in map(json.loads, lines) if "add" in action)


def test_live_rows_are_written_to_plain_directory(table, tmp_path):
    ss.scale(table, tmp_path / "out", by="day")
    assert pl.read_parquet(tmp_path / "out").rows() == [(-1, 1), (1, 1), (-1, 2), (1, 2)]


def test_table_in_object_store(table, store):
    store.upload(table, "lake/table")
    assert ss.fit(store.build_uri("lake/table")).stats.select("count", "max").row(0) == (4, 7)


def test_incremental_runs_track_appends_and_deletes(table, tmp_path):
    scaler = ss.fit(table)
    output = tmp_path / "out"
    scaler.transform_files(table, output, incremental=True)
    deltalake.write_deltalake(table, pa.table({"x": [4.0], "day": [3]}), mode="append")
    assert scaler.transform_files(table, output, incremental=True).rows == 1
    assert scaler.update(table, incremental=True).stats["count"][0] == 5
    deltalake.DeltaTable(table).delete("x = 7")
    report = scaler.transform_files(table, output, incremental=True, overwrite=True)
    assert (report.added, report.removed, report.unchanged) == (1, 1, 2)
    assert pl.read_parquet(output).equals(scaler.transform(pl.read_delta(table).sort("day", "x")))


@pytest.mark.parametrize(
    "keys",
    [
        ["a/b %20=é", None],
        ["1", "1.0"],
        ["01", "1"],
        [1.5, 2.0],
        [Decimal("1.10"), Decimal("2.00")],
        [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), None],
        [True, False],
        [datetime.date(2024, 1, 1), None],
        [datetime.datetime(2024, 1, 1, 2, 3, 4, 5), datetime.datetime(2024, 1, 2)],
    ],
)
def test_partition_values_match_table_keys(tmp_path, keys):
    rows = pa.table({"x": [1.0, 3.0, 100.0, 300.0], "k": [key for key in keys for _ in "12"]})
    deltalake.write_deltalake(tmp_path / "table", rows, partition_by=["k"])
    assert ss.fit(tmp_path / "table", by="k").transform(rows)["x"].to_pylist() == [-1, 1, -1, 1]


def test_partition_values_come_from_log(table, tmp_path):
    added = get_last_add_action(table)
    (table / "Xy").mkdir()
    (table / added["path"]).rename(table / "Xy/moved.parquet")
    removed = {"path": added["path"], "dataChange": False, "deletionTimestamp": 1}
    commit_actions(table, {"remove": removed}, {"add": added | {"path": "Xy/moved.parquet"}})
    ss.scale(table, tmp_path / "out", by="day")
    assert pl.read_parquet(tmp_path / "out/day=1/moved.parquet")["x"].to_list() == [-1, 1]


def test_missing_file_and_corrupt_log_raise(table):
    removed = table / get_last_add_action(table)["path"]
    removed.unlink()
    with pytest.raises(ss.NotFoundError, match=removed.name):
        ss.fit(table)
    max(table.glob("_delta_log/*.json")).write_text("{")
    with pytest.raises(ss.FormatError, match=f"Delta.*{table.name}"):
        ss.fit(table)


def test_partition_types_come_from_the_table_schema(tmp_path):
    rows = pa.table(
        {
            "x": [1.0, 3.0, 100.0],
            "zip": ["10001", "10001", "10002"],
            "day": [datetime.date(2024, 1, 1)] * 3,
            "shop": pa.array([1, 1, 2], pa.int16()),
        }
    )
    deltalake.write_deltalake(tmp_path, rows, partition_by=["zip", "day", "shop"])
    scaler = ss.fit(tmp_path, where="zip = '10001' and day < '2025-01-01'")
    assert scaler.rows == 2
    assert scaler.schema == rows.schema


def test_expanded_glob_is_accepted_only_if_all_files_are_live(table):
    assert ss.fit(deltalake.DeltaTable(table).file_uris()).rows == 4
    with pytest.raises(ss.DataError, match="Delta"):
        ss.fit(list(table.glob("day=*/*.parquet")))
