"""Tensors and nested lists are scaled by innermost position, and keep their type."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

VALUES = np.random.default_rng(0).integers(1, 99, (40, 2, 3, 4)).astype("float32")
KEYS = np.arange(40) % 3
STANDARD = (VALUES - VALUES.mean((0, 1, 2))) / VALUES.std((0, 1, 2))


def build_tensors(values):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(values, dim_names=["a", "b", "c"])


def build_lists(values):
    return pa.array(values.tolist(), pa.list_(pa.large_list(pa.list_(pa.float32()))))


def build_fixed_size_lists(values):
    return pa.array(values.tolist(), pa.list_(pa.list_(pa.list_(pa.float32(), 4), 3), 2))


def to_numpy_tensor(column):
    return np.array(pa.table({"x": column})["x"].to_pylist(), float).reshape(-1, 2, 3, 4)


@pytest.fixture(params=[build_tensors, build_lists, build_fixed_size_lists])
def table(request):
    return pa.table({"x": request.param(VALUES), "key": KEYS, "weight": KEYS + 1.0})


def test_tables_files_and_batches_match_numpy(table, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, row_group_size=17)
    scaler = ss.scale(path, tmp_path / "b.parquet", columns="x")
    assert (scaler.rows, scaler.stats["count"][0]) == (40, 240)
    np.testing.assert_allclose(scaler.stats["std"], ss.fit(table, columns="x").stats["std"])
    for result in (pq.read_table(tmp_path / "b.parquet"), scaler.transform(table)):
        assert result.schema == table.schema
        np.testing.assert_allclose(to_numpy_tensor(result["x"]), STANDARD, atol=1e-5)
    np.testing.assert_allclose(scaler.transform(VALUES), STANDARD, atol=1e-5)
    features = next(scaler.batches(path, 40, shuffle=True))
    assert sorted(features.tolist()) == sorted(scaler.transform(VALUES).reshape(40, -1).tolist())
    restored = scaler.inverse_transform(scaler.transform(table[5:], dtype="float64"))
    np.testing.assert_allclose(to_numpy_tensor(restored["x"]), VALUES[5:], 1e-6)
    assert scaler.check(path).rows == 40


def test_polars_nested_types_are_preserved(table, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(table, path)
    scaler = ss.fit(table, columns="x")
    frame = pl.from_arrow(table)
    for result in (
        scaler.transform(frame),
        scaler.transform(frame.lazy()).collect(),
        scaler.scan(path).collect(),
    ):
        assert result.schema == frame.schema
        np.testing.assert_allclose(to_numpy_tensor(result.to_arrow()["x"]), STANDARD, atol=1e-5)


def test_groups_filters_and_weights_apply_per_row(table, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(table, path)
    ss.scale(path, tmp_path / "b.parquet", "minmax", columns="x", by="key")
    for key in range(3):
        group_values = VALUES[key::3]
        scaled = to_numpy_tensor(pq.read_table(tmp_path / "b.parquet")["x"])
        expected = (group_values - group_values.min((0, 1, 2))) / np.ptp(group_values, (0, 1, 2))
        np.testing.assert_allclose(scaled[key::3], expected, 1e-6)
    means = ss.fit(path, columns="x", where="key > 0", weights="weight").stats["mean"]
    expected = np.average(VALUES.mean((1, 2)), 0, (KEYS + 1) * (KEYS > 0))
    np.testing.assert_allclose(means, expected, 1e-6)


@pytest.mark.parametrize("method", ["l2", "maxabs | l2"])
def test_norm_applies_to_innermost_vectors(table, method):
    scaled = to_numpy_tensor(ss.fit(table, method, columns="x").transform(table)["x"])
    np.testing.assert_allclose(np.linalg.norm(scaled, axis=-1), 1, 1e-6)


def test_pandas_cells_and_dict_rows_accept_arrays():
    frame = pd.DataFrame({"x": list(VALUES)})
    scaler = ss.fit(frame, columns="x")
    np.testing.assert_allclose(to_numpy_tensor(scaler.transform(frame)["x"]), STANDARD, atol=1e-5)
    np.testing.assert_allclose(scaler.transform({"x": VALUES[0]})["x"], STANDARD[0], atol=1e-5)


def test_null_rows_stay_null(table):
    table = table.take([None, *range(40), None])
    scaled = ss.fit(table, columns="x").transform(table)["x"]
    assert scaled.is_null().to_pylist() == [True, *[False] * 40, True]
    np.testing.assert_allclose(to_numpy_tensor(scaled.drop_null()), STANDARD, atol=1e-5)


def test_nested_columns_need_selection_and_regular_layout(table):
    assert "name it" in ss.fit(table).left["x"]
    with pytest.raises(ss.DataError, match=r"'x'.*\b2\b.*\b1\b"):
        ss.fit(pa.table({"x": [[[1.0, 2.0], [3.0]]]}), columns="x")
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES.transpose(0, 3, 1, 2))
    with pytest.raises(ss.DataError, match="permuted"):
        ss.fit(pa.table({"x": permuted}), columns="x")


def test_aliased_prediction_lists_are_inverted_per_group(tmp_path):
    scaler = ss.fit(pa.table({"shop": [1, 1, 2, 2], "sales": [0.0, 2, 10, 30]}), by="shop")
    rows = {
        "shop": [2, 1, 2],
        "forecast": [[0.0, 1, None], [-1.0], None],
        "paths": [[[1.0], []]] * 3,
    }
    expected = {"shop": [2, 1, 2], "forecast": [[20, 30, None], [0], None]}
    expected["paths"] = [[[30], []], [[2], []], [[30], []]]
    table = pa.table(rows)
    columns = {"forecast": "sales", "paths": "sales"}
    pq.write_table(table, tmp_path / "a.parquet")
    scaler.inverse_transform_files(tmp_path / "a.parquet", tmp_path / "b.parquet", columns=columns)
    assert pq.read_table(tmp_path / "b.parquet").to_pydict() == expected
    for data in (table, pl.from_arrow(table), table.to_pandas()):
        assert pa.table(scaler.inverse_transform(data, columns=columns)).to_pydict() == expected
    assert scaler.inverse_transform(table.to_pylist()[0], columns=columns)["paths"] == [[30], []]
    with pytest.raises(ss.DataError, match=r"'sales'.*list"):
        scaler.transform(table.rename_columns({"forecast": "sales"}))
