import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

TABLE = {
    "size": [1, 3],
    "size_m2": pa.array([1, 3], pa.float32()),
    "cost [$]": [Decimal("1.5"), Decimal("2.5")],
    "hash": [2**60, 2**60 + 1],
    "empty": pa.nulls(2, pa.float64()),
    "flag": [True, False],
    "day": [datetime.date(2020, 1, 1)] * 2,
    "took": [datetime.timedelta(1), datetime.timedelta(2)],
    "name": ["a", "b"],
    "point": [{"x": 1, "y": 2.0, "label": "p"}, {"x": 3, "y": 4.0, "label": "q"}],
    "vector": [[1.0, 2.0], [3.0, 4.0]],
}


def test_by_default_plain_numbers_are_scaled_and_the_rest_is_left_with_a_reason(write, tmp_path):
    scaler = ss.scale(source := write(TABLE), tmp_path / "out")
    assert scaler.columns == ["size", "size_m2", "cost [$]"]
    assert dict(scaler.left) == {
        "hash": "integers beyond ±2⁵³, which float64 would merge",
        "empty": "no values in the training data",
        "flag": "boolean",
        "day": "a date or time",
        "took": "a duration",
        "name": "text",
        "point": "a struct",
        "vector": "a list of numbers; name it to scale it",
    }
    result = pq.read_table(tmp_path / "out")
    assert result.schema.types[:3] == [pa.float64(), pa.float32(), pa.float64()]
    assert result.drop(scaler.columns).equals(pq.read_table(source).drop(scaler.columns))


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"columns": "size*"}, ["size", "size_m2"]),
        ({"columns": ["*"]}, ["size", "size_m2", "cost [$]"]),
        ({"columns": ["cost [$]"]}, ["cost [$]"]),
        ({"columns": ["size*"], "exclude": ["*_m2"]}, ["size"]),
        ({"columns": ["point.*", "vector"]}, ["point.x", "point.y", "vector"]),
        ({"method": {"point.x": "max"}, "exclude": "size*"}, ["cost [$]", "point.x"]),
    ],
)
def test_columns_are_chosen_by_name_or_glob(write, options, columns):
    assert ss.fit(write(TABLE), **options).columns == columns


def test_methods_mix_and_a_name_counts_over_a_glob(write):
    scaler = ss.fit(write(TABLE), {"size": "max", "size*": "minmax", "*": "robust"})
    assert scaler.stats["method"].to_list() == ["max", "minmax", "robust"]


@pytest.mark.parametrize("option", ["columns", "exclude", "by", "weights"])
def test_an_unknown_name_suggests_the_nearest(write, option):
    with pytest.raises(KeyError, match=f"{option} names 'Sise'.*did you mean 'size'"):
        ss.fit(write(TABLE), **{option: "Sise"})


@pytest.mark.parametrize(
    ("name", "reason"),
    [("name", "text"), ("empty", "no values"), ("point", r"name its fields, such as 'point\.x'")],
)
def test_a_named_column_that_cannot_be_scaled_is_an_error(write, name, reason):
    with pytest.raises(ss.DataError, match=f"'{name}' cannot be scaled.*{reason}"):
        ss.fit(write(TABLE), columns=["size", name])


def test_nothing_to_scale_says_why(write):
    with pytest.raises(ss.DataError, match=r"no numeric column.*'a' \(text\), 'b' \(excluded\)"):
        ss.fit(write({"a": ["x"], "b": [1]}), exclude="b")


def test_files_may_differ_in_columns_and_types(write, tmp_path):
    write({"x": pa.array([1, 2], pa.int16())}, "in/a.parquet")
    write({"y": [10, 30], "x": pa.array([3, 6], pa.float32())}, "in/b.parquet")
    write({"x": pa.nulls(1), "y": [20]}, "in/c.parquet")
    scaler = ss.scale(tmp_path / "in", tmp_path / "out")
    assert scaler.stats.select("column", "count", "missing", "mean").rows() == [
        ("x", 4, 1, 3),
        ("y", 3, 2, 20),
    ]
    schemas = [pq.read_schema(tmp_path / "out" / f"{name}.parquet") for name in "abc"]
    assert [schema.names for schema in schemas] == [["y", "x"]] * 3
    assert {kind for schema in schemas for kind in schema.types} == {pa.float64()}


def test_numbers_in_one_file_and_text_in_another_are_refused(write, tmp_path):
    write({"x": [1]}, "in/a.parquet")
    write({"x": ["1"]}, "in/b.parquet")
    with pytest.raises(ss.DataError, match=r"'x' is text in .*b\.parquet"):
        ss.fit(tmp_path / "in")


def test_a_repeated_name_is_refused_unless_excluded(write):
    source = write(pa.table([[1], [2], [3]], ["x", "x", "y"]))
    with pytest.raises(ss.DataError, match="several columns named 'x'"):
        ss.fit(source)
    assert ss.fit(source, exclude="x").columns == ["y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "zscore"}, "no method 'zscore'"),
        ({"method": "min-max"}, "did you mean 'minmax'"),
        ({"ddof": 2}, "ddof must be"),
        ({"feature_range": (1, 0)}, "lower first"),
        ({"method": "standard", "feature_range": (-1, 1)}, "belongs to the method minmax"),
        ({"winsorize": (1, 99)}, "from 0 to 1"),
        ({"dtype": "int8"}, "float32 or float64"),
        ({"missing_values": ["NA"]}, "must be numbers"),
        ({"threads": 0}, "threads must be"),
        ({"method": "log | mad", "weights": "0"}, "weights cannot be used with the method mad"),
        ({"on_unseen": "global"}, "give by"),
    ],
)
def test_a_senseless_option_is_refused(options, message):
    with pytest.raises(ss.OptionError, match=message):
        ss.fit(np.eye(2), **options)


def test_an_unknown_option_is_a_type_error_with_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'exclude'"):
        ss.fit(np.eye(2), excluded="0")


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32"), pa.float32()])
def test_dtype_may_be_given_in_any_library_s_way(dtype):
    assert ss.fit(np.eye(2), dtype=dtype).transform(np.eye(2)).dtype == np.float32
