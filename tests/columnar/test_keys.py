"""A key has one type, whichever files a job opens and whichever interface supplies it."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

PARTITION_VALUES = [
    ["1.1", "1.2", "1.10"],
    ["1.10", "1.20", "1.1"],
    ["1", "2", "01"],
    ["1", "1.1", "1.10"],
    ["100", "200", "1e2"],
    ["1.0", "beta", "1"],
]


def write_partition(write, value, index, name="0"):
    return write({"x": [10.0**index, 3 * 10.0**index]}, f"in/version={value}/{name}.parquet")


def get_group_means(scaler):
    return dict(scaler.group_stats.select("version", "mean").rows())


@pytest.mark.parametrize("values", PARTITION_VALUES, ids=str)
def test_incremental_transform_of_one_partition_matches_full_run(write, tmp_path, values):
    for index, value in enumerate(values):
        write_partition(write, value, index)
    scaler = ss.fit(tmp_path / "in", by="version")
    scaler.transform_files(tmp_path / "in", tmp_path / "out", incremental=True)
    for index, value in enumerate(values):
        write_partition(write, value, index, "new")
        scaler.transform_files(tmp_path / "in", tmp_path / "out", incremental=True)
        output = pq.ParquetFile(tmp_path / f"out/version={value}/new.parquet").read()
        assert output["x"].to_pylist() == [-1, 1]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("values", PARTITION_VALUES, ids=str)
def test_update_with_new_partition_matches_fresh_fit(write, tmp_path, values, incremental):
    for index, value in enumerate(values[:2]):
        write_partition(write, value, index)
    ss.fit(tmp_path / "in", by="version").save(tmp_path / "scaler.json")
    new_file = write_partition(write, values[2], 2)
    source = tmp_path / "in" if incremental else new_file
    updated = ss.load(tmp_path / "scaler.json").update(source, incremental=incremental)
    assert get_group_means(updated) == get_group_means(ss.fit(tmp_path / "in", by="version"))
    assert updated.scan(tmp_path / "in").collect()["x"].to_list() == [-1, 1] * 3


def test_partition_that_differs_by_trailing_zero_is_unseen(write, tmp_path):
    write_partition(write, "1.1", 0)
    write_partition(write, "1.2", 1)
    scaler = ss.fit(tmp_path / "in", by="version")
    new_file = write_partition(write, "1.10", 2)
    for source in (new_file, tmp_path / "in"):
        with pytest.raises(ss.DataError, match=r"version='1\.10'"):
            scaler.transform_files(source, tmp_path / "out")
    with pytest.raises(ss.DataError, match=r"version='1\.10'"):
        scaler.transform({"x": 1.0, "version": "1.10"})
    assert scaler.transform({"x": 3.0, "version": 1.1})["x"] == 1


@pytest.mark.parametrize("value", ["01", "1.0"])
def test_integer_partition_matches_other_number_format(write, tmp_path, value):
    write({"x": [1, 3]}, "train/month=1/0.parquet")
    write({"x": [10, 30]}, "train/month=2/0.parquet")
    write({"x": [3]}, f"test/month={value}/0.parquet")
    scaler = ss.fit(tmp_path / "train", by="month")
    assert scaler.scan(tmp_path / "test").collect()["x"].to_list() == [1]


@pytest.mark.parametrize(
    "keys",
    [
        [2**63, 2**63 + 1],
        [np.uint64(2**64 - 2), 2**64 - 1],
        [-1, 2**63 + 1],
        [10**20, 10**20 + 1],
        [0.5, 2**60 + 1],
        [Decimal(2**70), 2**70 + 1],
    ],
    ids=str,
)
def test_large_keys_in_dict_rows_keep_all_digits(keys):
    rows = [{"x": x, "k": key} for x, key in zip([1, 100, 3, 300], keys * 2, strict=True)]
    scaler = ss.fit(rows, by="k")
    assert scaler.group_stats["k"].to_list() == [str(key) for key in keys]
    assert [row["x"] for row in scaler.transform(rows)] == [-1, -1, 1, 1]
    assert [scaler.transform(row)["x"] for row in rows] == [-1, -1, 1, 1]
    assert scaler.unscale_coefficients([100], group={"k": keys[1]})[0].tolist() == [1]


FRAME = pd.DataFrame(
    {
        "store": ["a", "b", "a", "b", "a"],
        "year": [2020, 2020, 2021, 2021, 2030],
        "weight": [1.0, 2, 3, 2, 1],
        "x": [1.0, 100, 3, 300, 7],
    }
)


@pytest.mark.parametrize("index", [["store"], ["store", "year", "weight"]])
def test_options_may_name_pandas_index_levels(index):
    options = {"by": "store", "where": "year < 2030", "weights": "weight", "exclude": "year"}
    expected = ss.fit(FRAME, **options).transform(FRAME).set_index(index)
    indexed = FRAME.set_index(index)
    scaler = ss.fit(indexed, **options)
    pd.testing.assert_frame_equal(scaler.transform(indexed), expected)
    pd.testing.assert_series_equal(scaler.transform(indexed["x"]), expected["x"])


def test_named_range_index_is_a_key_in_files(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 3, 50]}).rename_axis("day")
    ss.scale(frame, tmp_path / "out.parquet", where="day < 2")
    output = pl.read_parquet(tmp_path / "out.parquet")
    assert output.rows() == [(-1, 0), (1, 1), (48, 2)]


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_schema_lists_unconverted_frame_columns_in_order(library):
    columns = {"name": ["a", "b"], "x": [1.0, 3], "day": [date(2024, 1, 1), None]}
    schema = ss.fit(library.DataFrame(columns)).schema
    assert schema.names == list(columns)
    assert schema.field("day").type == pa.date32()
