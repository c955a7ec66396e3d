"""INT96 timestamps, which Spark writes by default, outside the range of nanoseconds."""

from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import streamscale as ss

DATES = [datetime(1, 1, 1), datetime(2020, 6, 1), datetime(9999, 12, 31), datetime(9999, 12, 31)]


@pytest.fixture(params=[False, True], ids=["spark", "arrow_schema"])
def source(request, tmp_path):
    table = pa.table(
        {
            "x": [1.0, 2.0, 10.0, 30.0],
            "valid_to": DATES,
            "history": [[date] for date in DATES],
            "period": [{"end": date} for date in DATES],
        }
    )
    path = tmp_path / "source" / "region=a" / "part.parquet"
    path.parent.mkdir(parents=True)
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=request.param)
    return tmp_path / "source"


def test_where_selects_dates_outside_nanosecond_range(source):
    assert ss.fit(source, where="valid_to > '2021-01-01'").stats["mean"].to_list() == [20]
    assert ss.fit(source, where="valid_to < '1000-01-01'").stats["mean"].to_list() == [1]


def test_group_keys_match_those_of_a_table(source):
    scaler = ss.fit(source, by="valid_to")
    scaled = scaler.transform(pl.DataFrame({"x": [30.0], "valid_to": DATES[-1:]}))
    assert scaled["x"].to_list() == [1]


def test_batches_return_exact_extra_dates(source):
    ((_, extra),) = ss.fit(source).batches(source, 4, extra="valid_to")
    np.testing.assert_array_equal(extra["valid_to"], np.array(DATES, "datetime64[us]"))


def test_scan_returns_exact_dates(source):
    frame = ss.fit(source).scan(source).collect()
    assert frame["valid_to"].to_list() == DATES
    assert frame["history"].list.first().to_list() == DATES
    assert frame["period"].struct.field("end").to_list() == DATES


def test_output_keeps_exact_dates(source, tmp_path):
    ss.fit(source, by="valid_to").transform_files(source, tmp_path / "output")
    path = tmp_path / "output" / "region=a" / "part.parquet"
    table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
    assert table["valid_to"].to_pylist() == DATES
    assert table["x"].to_pylist() == [0, 0, -1, 1]


def test_arrow_dataset_that_would_overflow_is_rejected(source):
    where = "valid_to > '2021-01-01'"
    assert ss.fit(ds.dataset(source)).rows == 4
    with pytest.raises(ss.DataError, match="coerce_int96_timestamp_unit"):
        ss.fit(ds.dataset(source), where=where)
    file_format = ds.ParquetFileFormat(coerce_int96_timestamp_unit="us")
    assert ss.fit(ds.dataset(source, format=file_format), where=where).rows == 2


def test_declared_nanoseconds_keep_their_precision(tmp_path):
    times = np.array([1, 2], "datetime64[ns]")
    path = tmp_path / "source.parquet"
    table = pa.table({"x": [1.0, 2.0], "time": times})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)
    ((_, extra),) = ss.fit(path).batches(path, 2, extra="time")
    np.testing.assert_array_equal(extra["time"], times)
