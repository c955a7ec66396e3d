import datetime

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss


@pytest.mark.parametrize("float_codes", [[0.5], pa.array([1], pa.uint64()).cast(pa.float32())])
def test_scan_rejects_lossy_cast_of_identifiers(write, tmp_path, float_codes):
    write({"x": [1.0, 3], "code": [2**60, 2**60 + 1]}, "large/a.parquet")
    write({"x": [1.0, 3], "code": [7, 8]}, "small/a.parquet")
    for directory in ("large", "small"):
        write({"x": [2.0], "code": float_codes}, f"{directory}/b.parquet")
    scaler = ss.fit(tmp_path / "small", columns="x")
    assert scaler.scan(tmp_path / "small").collect()["code"].to_list()[:2] == [7, 8]
    with pytest.raises(ss.DataError, match=r"'code'.*int64"):
        scaler.scan(tmp_path / "large").collect()


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("stored_keys", [(), ("n",), ("n", "s")])
def test_partitioned_dataset_is_one_scan_with_key_columns(tmp_path, suffix, stored_keys):
    keys = {"a%2Fb%20c": "a/b c", "__HIVE_DEFAULT_PARTITION__": None, "01": "01"}
    rows = [(float(n), n, s) for n in range(10) for s in keys.values()]
    for n in range(10):
        for encoded_key, s in keys.items():
            directory = tmp_path / "run=1" / "d" / f"n={n}" / f"s={encoded_key}"
            directory.mkdir(parents=True)
            frame = pl.DataFrame({"x": [float(n)], "n": [n], "s": [s]}, schema_overrides={"s": str})
            write = pl.DataFrame.write_ipc if suffix == "arrow" else pl.DataFrame.write_parquet
            write(frame.select("x", *stored_keys), directory / f"0.{suffix}")
    source = tmp_path / "run=1" / "d"
    query = ss.fit(source, "maxabs").scan(source)
    assert query.explain().count("SCAN") == 1
    assert {*query.collect().rows()} == {(x / 9, n, s) for x, n, s in rows}
    assert query.filter(n=9).select("s").collect().height == 3
    assert query.select(pl.len()).collect().item() == 30


def test_empty_column_name_is_supported(write, tmp_path):
    frame = pl.DataFrame({"": [1, 3], "column_0": [30, 10]})
    frame.write_ipc(tmp_path / "in.arrow")
    scaler = ss.fit(frame)
    expected = {"": [-1, 1], "column_0": [1, -1]}
    assert scaler.transform(frame).to_dict(as_series=False) == expected
    for source in (frame, frame.lazy(), write(frame.to_arrow()), tmp_path / "in.arrow"):
        assert scaler.scan(source).collect().to_dict(as_series=False) == expected
    assert ss.fit(frame, where=pl.col("") > 2).rows == 1


def test_outer_partition_key_does_not_shadow_column(write, tmp_path):
    path = write({"size": [1, 3]}, "size=large/t.parquet")
    for source in (path, path.parent):
        assert ss.fit(source).scan(source).collect().rows() == [(-1,), (1,)]
    write({"size": [1, 3], "x": [1, 2]}, "d/size=1/t.parquet")
    assert ss.fit(tmp_path / "d").columns == ["x"]


def test_column_name_differing_only_in_case_raises(write, tmp_path):
    scaler = ss.fit(write({"airport_fee": [1, 3]}, "d/2022.parquet"))
    write({"Airport_fee": [1, 3]}, "d/2023.parquet")
    for call in (ss.fit, scaler.scan, lambda d: scaler.transform_files(d, tmp_path / "out")):
        with pytest.raises(ss.DataError, match=r"(?i)202.*'airport_fee'.*202.*'airport_fee'"):
            call(tmp_path / "d")
    write({"a": [1, 3], "A": [1, 3]}, "both/1.parquet")
    write({"A": [1, 3]}, "both/2.parquet")
    assert ss.fit(tmp_path / "both").columns == ["a", "A"]


def test_norm_across_columns_takes_one_expression():
    frame = pl.DataFrame({f"^x{index}$": [3.0, 0.0, -1.0] for index in range(64)})
    scaler = ss.fit(frame, "l2")
    query = scaler.transform(frame.lazy())
    assert query.collect().equals(scaler.transform(frame))
    assert query.explain().count("python_udf") == 1


def test_scan_gives_partition_keys_the_types_of_their_delta_table(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    keys = {
        "day": pl.Series([datetime.date(2024, 1, 2), None]),
        "moment": pl.Series([datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)] * 2),
        "shop": pl.Series([1, 2], dtype=pl.Int16),
        "is_open": pl.Series([True, False]),
        "zip": pl.Series(["10001", "10002"]),
    }
    frame = pl.DataFrame({"x": [1.0, 3.0], **keys})
    deltalake.write_deltalake(tmp_path, frame.to_arrow(), partition_by=list(keys))
    result = ss.fit(tmp_path).scan(tmp_path).collect().sort("x")
    assert_frame_equal(result, frame.with_columns(x=pl.Series([-1.0, 1.0])))
