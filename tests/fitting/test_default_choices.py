"""What a fit does by default, and the options that override it."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx  # noqa: PT013

import streamscale as ss

HOUSES = {
    "id": [7129300520, 7129300521],
    "zipcode": [98178, 98125],
    "waterfront": pa.array([0, 1], pa.int8()),
    "uv_index": [2, 4],
    "price": [1.0, 3.0],
}
SALES = pl.DataFrame({"x": [0.0, 2], "sales": [10.0, 30]})


def test_identifiers_are_skipped_and_binary_columns_keep_values_and_dtype(write, tmp_path):
    source = write(HOUSES)
    scaler = ss.scale(source, tmp_path / "out", "log | standard", dtype="float32")
    assert scaler.columns == ["waterfront", "uv_index", "price"]
    assert scaler.stats["method"].to_list() == ["none", "log | standard", "log | standard"]
    result = pq.read_table(tmp_path / "out")
    unchanged_names = ["id", "zipcode", "waterfront"]
    assert result.select(unchanged_names).equals(pq.read_table(source).select(unchanged_names))
    assert scaler.transform(pq.read_table(source)).equals(result)
    assert scaler.transform(pd.read_parquet(source)).equals(result.to_pandas())
    assert scaler.inverse_transform(result)["waterfront"].equals(result["waterfront"])

    row = scaler.transform({"waterfront": 1, "uv_index": 2, "price": 3})
    assert row == {"waterfront": 1, "uv_index": -1, "price": 1}
    assert type(row["waterfront"]) is int
    matrix = scaler.transform(np.array([[1, 2, 3], [0, 4, 1]]))
    assert matrix.tolist() == [[1, -1, 1], [0, 1, -1]]
    assert matrix.dtype == np.float32


@pytest.mark.parametrize(
    "options", [{"columns": "*"}, {"method": {"?*": "standard"}}, {"columns": list(HOUSES)}]
)
def test_selected_identifiers_and_binary_columns_are_scaled(options):
    scaled = ss.fit(pa.table(HOUSES), **options).transform(pa.table(HOUSES))
    assert (np.abs(scaled.to_pandas()) == 1).all(axis=None)


def test_binary_array_is_scaled():
    assert ss.fit(np.array([0, 1])).transform(np.array([0, 1])).tolist() == [-1, 1]


def test_binary_column_masks_sentinels_and_fills_nulls(scaled):
    assert scaled([0, 1, -1], missing_values=-1) == [0, 1, None]
    assert scaled([0, 1, None], method="fill(0) | max") == [0, 1, 0]


def test_update_scales_column_that_is_no_longer_binary(tmp_path):
    ss.fit(pa.table({"x": [0, 1]}), "log1p | max").save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler")
    assert scaler.update({"x": 1}).stats["method"][0] == "none"
    assert scaler.update({"x": 3}).transform({"x": 1}) == {"x": approx(0.5)}


def test_columns_option_sets_feature_order():
    frame = pl.DataFrame({"a": [0, 2], "c2": [0, 4], "b": [100, 300], "c1": [0, 8]})
    scaler = ss.fit(frame, columns=["b", "c*", "a"])
    assert scaler.columns == scaler.update(frame).columns == ["b", "c2", "c1", "a"]
    assert scaler.transform(np.array([[100, 0, 0, 0]])).tolist() == [[-1] * 4]
    assert scaler.transform(np.array([[2, 100]]), columns=["a", "b"]).tolist() == [[1, -1]]
    assert scaler.transform(frame).columns == frame.columns


def test_method_precedence_survives_sorted_json_keys(tmp_path):
    frame = pl.DataFrame({"b": [1.0, 2], "ab": [1.0, 3], "a": [1.0, 4]})
    path = tmp_path / "scaler"
    scaler = ss.fit(frame, {"a*": "max", "*b": "mean"})
    scaler.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert ss.load(path).update(frame).stats.equals(scaler.update(frame).stats)


def test_merge_accepts_equivalent_methods_only():
    frame = pl.DataFrame({"a": [1.0, 2], "b": [1.0, 3]})
    first = ss.fit(frame, {"a": "max", "b": "minmax"}, feature_range=(-1, 1))
    assert ss.merge(first, ss.fit(frame, {"b": "minmax(-1, 1)", "a": "max"})).rows == 4
    with pytest.raises(ss.OptionError, match=r"methods.*'a'"):
        ss.merge(
            ss.fit(frame, {"a*": "max", "?": "mean"}), ss.fit(frame, {"?": "mean", "a*": "max"})
        )


def test_option_at_its_default_value_counts_as_passed(scaled):
    assert scaled([1, 2, 3], feature_range=(0, 1)) == [0, 0.5, 1]
    with pytest.raises(ss.OptionError, match=r"n_quantiles.*\bquantile\b"):
        scaled([1, 2, 3], n_quantiles=1000)


def test_glob_selects_matching_list_columns():
    table = pa.table({"obs.state": [[1.0, 2], [3, 4]], "obs.t": [1.0, 2], "action": [[1.0], [2]]})
    assert ss.fit(table, columns=["obs.*", "action"]).columns == table.column_names
    assert ss.fit(table, {"act*": "max"}).columns == ["obs.t", "action"]


@pytest.mark.parametrize("options", [{}, {"columns": "*"}, {"method": {"s*": "max"}}])
def test_label_is_skipped_and_is_not_a_feature(options):
    scaler = ss.fit(SALES, label="sales", **options)
    assert scaler.columns == ["x"]
    assert scaler.labels == ["sales"]
    assert scaler.left["sales"] == "a label"


def test_label_named_in_method_is_scaled_and_optional(write, tmp_path):
    scaler = ss.fit(SALES, {"sales": "standard"}, label="sales", columns="x")
    assert scaler.columns == ["x"]
    assert scaler.transform(SALES).rows() == [(-1, -1), (1, 1)]
    assert scaler.transform(SALES.drop("sales")).rows() == [(-1,), (1,)]
    assert scaler.transform({"x": 0}) == {"x": -1}
    assert scaler.transform({"x": 0, "sales": 30}) == {"x": -1, "sales": 1}
    assert scaler.transform(np.array([[0], [2]])).tolist() == [[-1], [1]]
    assert scaler.transform_files(write({"x": [0]}), tmp_path / "out").rows == 1
    assert scaler.inverse_transform(np.array([0, 1]), columns="sales").tolist() == [20, 30]


def test_inverse_transform_accepts_column_aliases(write, tmp_path):
    train = pl.DataFrame({"shop": ["a", "a", "b", "b"], "sales": [10.0, 30, 100, 300]})
    scaler = ss.fit(train, by="shop")
    aliases = {"p50": "sales", "p90": "sales"}
    predicted = pl.DataFrame({"shop": ["a", "b"], "p50": [0.0, 0], "p90": [1.0, 1]})
    expected = [("a", 20, 30), ("b", 200, 300)]
    assert scaler.inverse_transform(predicted, columns=aliases).rows() == expected
    scaler.inverse_transform_files(write(predicted.to_arrow()), tmp_path / "out", columns=aliases)
    assert pl.read_parquet(tmp_path / "out").rows() == expected
    with pytest.raises(ss.ColumnError, match=r"'sale'.*'sales'"):
        scaler.inverse_transform(predicted, columns={"p50": "sale"})


def test_transform_does_not_change_excluded_columns():
    assert ss.fit(SALES).transform(SALES, exclude="s*").rows() == [(-1, 10), (1, 30)]


@pytest.mark.parametrize(
    "method", ["standard", "minmax", "mean", "robust", "mad", "percentile", "power", "boxcox"]
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("by", [None, "key"])
def test_spread_within_rounding_error_divides_by_one(method, dtype, by):
    values = dtype(0.3) + np.spacing(dtype(0.3)) * np.array([0, 1, 0, 3], dtype)
    train = pl.DataFrame({"key": "a", "x": values})
    if by:
        train = train.vstack(pl.DataFrame({"key": "b", "x": dtype([1, 5, 9])}))
    row = ss.fit(train, method, by=by).transform({"key": "a", "x": 0.31})
    assert row["x"] == approx(0.01, abs=1e-6)


def test_rounding_error_is_measured_in_input_units_after_log():
    scaler = ss.fit(np.array([1000, 1000.0001], np.float32), "log | standard")
    assert scaler.transform(np.array([1010.0])) == approx(0.01, abs=1e-4)


def test_adjacent_large_integers_have_nonzero_spread(scaled):
    assert scaled([10**15, 10**15 + 1]) == [-1, 1]


def test_integers_above_float64_precision_are_scaled_only_if_named(scaled):
    nanoseconds = [1_700_000_000 * 10**9, 1_700_000_002 * 10**9]
    assert scaled(nanoseconds, columns="x") == [-1, 1]
    with pytest.raises(ss.DataError, match=r"'x'.*float64"):
        scaled(nanoseconds)
