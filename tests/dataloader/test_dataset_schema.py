"""Batches and checks of files whose columns differ, and of files that are already scaled."""

from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss


def test_absent_feature_behaves_as_nulls_in_unsplit_table(write, tmp_path):
    write({"x": [1.0, 3], "y": [2.0, 6]}, "a.parquet")
    write({"x": [5.0, 7]}, "b.parquet")
    table = pa.table({"x": [1.0, 3, 5, 7], "y": [2.0, 6, None, None]})
    for method in ("fill(0) | standard", "standard"):
        scaler = ss.fit(table, method)
        [actual] = scaler.batches(tmp_path, 4)
        [expected] = scaler.batches(table, 4)
        np.testing.assert_array_equal(actual, expected)
        assert np.isnan(actual).any() == (method == "standard")
    scaler = ss.fit(pa.table({"x": np.arange(8.0), "y": np.arange(8.0)}))
    assert scaler.check(tmp_path).columns["y"] == scaler.check(table).columns["y"]
    assert scaler.check(tmp_path).columns["y"].missing == 2


@pytest.mark.parametrize(
    ("first", "second", "dtype", "expected"),
    [
        (pa.array([7], pa.int8()), [7.5], "float64", [7, 7.5]),
        (pa.array([7], pa.int8()), [2**40], "int64", [7, 2**40]),
        ([7], ["07"], "object", ["7", "07"]),
        (["a"], None, "object", ["a", None]),
        ([date(2020, 1, 1)], None, "datetime64[D]", [date(2020, 1, 1), None]),
        (
            [date(2020, 1, 1)],
            [datetime(2020, 1, 1, 3)],
            "datetime64[us]",
            [datetime(2020, 1, 1), datetime(2020, 1, 1, 3)],
        ),
    ],
)
def test_extra_column_has_one_dtype_in_all_files(write, tmp_path, first, second, dtype, expected):
    write({"x": [1.0], "key": first}, "a.parquet")
    write({"x": [2.0]} | ({"key": second} if second else {}), "b.parquet")
    scaler = ss.fit(tmp_path, columns="x")
    arrays = [extra["key"] for _, extra in scaler.batches(tmp_path, 1, extra="key")]
    assert {array.dtype for array in arrays} == {np.dtype(dtype)}
    assert np.concatenate(arrays).tolist() == expected


def test_label_without_common_type_is_rejected(write, tmp_path):
    write({"x": [1.0], "y": [1]}, "a.parquet")
    write({"x": [2.0], "y": [[1, 2]]}, "b.parquet")
    with pytest.raises(ss.DataError, match="'y'"):
        ss.fit(tmp_path, columns="x").batches(tmp_path, 1, label="y")


@pytest.fixture
def scaled_output(write, tmp_path):
    columns = {"x": [1.0, 2, 3, 4], "day": [10, 20, 30, 40], "is_train": [1, 1, 0, -999]}
    output = tmp_path / "out.parquet"
    return ss.scale(write(columns), output, missing_values=-999), output


@pytest.mark.parametrize(
    "options",
    [
        {"where": "day < 24"},
        {"extra": "day"},
        {"label": "day"},
        {"label": "day", "scale_label": False},
    ],
)
def test_batches_reject_scaled_column_instead_of_original(scaled_output, options):
    scaler, output = scaled_output
    with pytest.raises(ss.DataError, match=r"'day'.*scaled in .*out\.parquet"):
        scaler.batches(output, 4, **options)


def test_where_on_scaled_column_is_rejected_in_other_interfaces(scaled_output, tmp_path):
    scaler, output = scaled_output
    with pytest.raises(ss.DataError, match="where tests column 'day'"):
        scaler.check(output, where="day < 24")
    with pytest.raises(ss.DataError, match="where tests column 'day'"):
        scaler.report(tmp_path / "report.html", output, where="day < 24")
    with pytest.raises(ss.DataError, match="where tests column 'day'"):
        ss.fit(output, where="day < 24")


def test_scaled_output_serves_unscaled_columns_and_scaled_labels(scaled_output, tmp_path):
    scaler, output = scaled_output
    options = {"where": "is_train = 1", "extra": "is_train", "label": "day", "scale_label": True}
    [(_, labels, extra)] = scaler.batches(output, 4, **options)
    [(_, expected_labels, _)] = scaler.batches(tmp_path / "in.parquet", 4, **options)
    assert labels.tolist() == expected_labels.tolist()
    assert extra["is_train"].tolist() == [1, 1]
