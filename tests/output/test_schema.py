"""All outputs of a job share one schema, even if its input files differ."""

import datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss


def read_outputs(directory):
    """Return the rows of all files, after asserting that their schemas are equal."""
    tables = [pq.ParquetFile(path).read() for path in sorted(directory.rglob("*.parquet"))]
    assert all(table.schema.equals(tables[0].schema) for table in tables)
    return pa.concat_tables(tables)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("fill(0) | max", [0.5, 1, 0, 0]), ("max", [0.5, 1, None, None])],
)
def test_absent_column_is_written_and_filled(write, tmp_path, method, expected):
    write({"x": [2.0, 4.0], "y": [1.0, 2.0]}, "in/a.parquet")
    write({"y": [3.0, 4.0]}, "in/b.parquet")

    scaler = ss.scale(tmp_path / "in", tmp_path / "out", method)

    assert read_outputs(tmp_path / "out")["x"].to_pylist() == expected
    assert scaler.scan(tmp_path / "in").collect()["x"].to_list() == expected


def test_absent_vector_and_struct_field_are_filled(write, tmp_path):
    write(
        {"v": [[1.0, 2.0], [2.0, 4.0]], "s": [{"a": 2, "b": 1}, {"a": 4, "b": 1}]}, "in/a.parquet"
    )
    write({"s": [{"b": 5}]}, "in/b.parquet")

    ss.scale(tmp_path / "in", tmp_path / "out", "fill(0) | max", columns=["v", "s.a"])

    assert read_outputs(tmp_path / "out").to_pylist()[1:] == [
        {"v": [1, 1], "s": {"a": 1, "b": 1}},
        {"v": [0, 0], "s": {"a": 0, "b": 5}},
    ]


NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([7]), pa.array([7.4]), pa.array([7, 7.4])),
        (pa.array([1], pa.int8()), pa.array([2**40]), pa.array([1, 2**40])),
        (
            pa.array([-1]),
            pa.array([2**63], pa.uint64()),
            pa.array([Decimal(-1), Decimal(2**63)], pa.decimal128(20, 0)),
        ),
        (pa.nulls(1), pa.array(["a"]), pa.array([None, "a"])),
        (pa.array([10001]), pa.array(["01234"]), pa.array(["10001", "01234"])),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.array(["a", "b"])),
        (
            pa.array([NOON.date()]),
            pa.array([NOON]),
            pa.array([NOON.replace(hour=0), NOON]),
        ),
        (pa.array([[1]]), pa.array([[1.5]]), pa.array([[1], [1.5]])),
    ],
    ids=lambda array: str(array.type),
)
def test_unscaled_column_gets_lossless_common_type(write, tmp_path, first, second, expected):
    write({"x": [1.0], "other": first}, "in/a.parquet")
    write({"other": second, "x": [3.0]}, "in/b.parquet")

    scaler = ss.scale(tmp_path / "in", tmp_path / "out", columns="x")

    expected_table = pa.table({"x": [-1.0, 1.0], "other": expected})
    assert read_outputs(tmp_path / "out").equals(expected_table)
    assert scaler.scan(tmp_path / "in").collect().equals(pl.DataFrame(expected_table))
    assert scaler.schema.field("other").type == expected.type


@pytest.mark.parametrize(
    ("first", "second"),
    [([2**53 + 1], [0.5]), ([[1]], ["a"]), ([True], [NOON])],
    ids=["lossy", "list and text", "boolean and timestamp"],
)
def test_types_without_common_type_are_rejected(write, tmp_path, first, second):
    write({"x": [1.0], "other": first}, "in/a.parquet")
    write({"x": [3.0], "other": second}, "in/b.parquet")
    scaler = ss.fit(tmp_path / "in", columns="x")

    with pytest.raises(ss.DataError, match="'other'"):
        scaler.transform_files(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sentinel_is_compared_in_type_of_its_file(write, tmp_path):
    write({"x": pa.array([-999.9, 1], pa.float32())}, "in/a.parquet")
    write({"x": [-999.9, 3.0], "note": ["p", "q"]}, "in/b.parquet")
    ss.scale(tmp_path / "in", tmp_path / "out", missing_values=-999.9)
    assert read_outputs(tmp_path / "out")["x"].to_pylist() == [None, -1, None, 1]


def test_all_null_column_of_later_file_gets_its_training_type(write, tmp_path):
    scaler = ss.fit(write({"x": [1.0, 3.0], "note": ["p", "q"]}))
    scaler.transform_files(write({"x": [2.0], "note": [None]}, "later.parquet"), tmp_path / "out")
    assert pq.read_schema(tmp_path / "out").field("note").type == pa.string()


def test_pandas_and_duckdb_read_widened_outputs(tmp_path):
    (tmp_path / "in").mkdir()
    index = pd.Index(["p", "q"], name="name")
    labels = pd.array([7, None], dtype="Int32")
    pd.DataFrame({"x": [1.0, 2.0], "y": labels}, index).to_parquet(tmp_path / "in/a.parquet")
    pd.DataFrame({"x": [3.0, 4.0], "y": [7.4, 8.0]}, index).to_parquet(tmp_path / "in/b.parquet")

    ss.scale(tmp_path / "in", tmp_path / "out", label="y")

    frame = pd.read_parquet(tmp_path / "out")
    assert frame.index.tolist() == ["p", "q", "p", "q"]
    assert frame["y"].dropna().tolist() == [7, 7.4, 8]
    rows = duckdb.read_parquet(f"{tmp_path}/out/*.parquet").select("y").fetchall()
    assert rows == [(7,), (None,), (7.4,), (8,)]


@pytest.mark.parametrize("incremental", [False, True])
def test_renamed_column_in_new_file_is_rejected(write, tmp_path, incremental):
    write({"price": [1.0, 3.0], "size": [1.0, 2.0]}, "in/a.parquet")
    scaler = ss.fit(tmp_path / "in")
    if incremental:
        scaler.transform_files(tmp_path / "in", tmp_path / "out", incremental=True)
    write({"price_usd": [5.0], "size": [3.0]}, "in/b.parquet")

    with pytest.raises(ss.ColumnError, match=r"'price'.*'price_usd'"):
        scaler.transform_files(tmp_path / "in", tmp_path / "out", incremental=incremental)
    assert not (tmp_path / "out" / "b.parquet").exists()


def test_schema_is_saved_with_partition_keys_and_without_metadata(write, tmp_path):
    category = pa.field("name", pa.string(), metadata={"categories": "secret"})
    schema = pa.schema([("x", pa.float32()), category], {"owner": "secret"})
    write(pa.table([[1, 3], ["a", "b"]], schema=schema), "client=Acme/in/year=2024/a.parquet")
    ss.fit(tmp_path / "client=Acme" / "in").save(tmp_path / "scaler.json")

    loaded = ss.load(tmp_path / "scaler.json")

    expected = pa.schema([("x", pa.float32()), ("name", pa.string()), ("year", pa.int64())])
    assert loaded.schema.equals(expected, check_metadata=True)
    assert "client" not in (tmp_path / "scaler.json").read_text()


def test_update_widens_saved_schema(write):
    scaler = ss.fit(write({"x": pa.array([1, 3], pa.int16())}, "a.parquet"))
    updated = scaler.update(write({"x": [2.5], "note": ["a"]}, "b.parquet"))
    assert updated.schema == pa.schema([("x", pa.float64()), ("note", pa.string())])


def test_schema_is_none_without_training_data():
    assert ss.from_stats(mean={"x": 0}, std={"x": 1}).schema is None
