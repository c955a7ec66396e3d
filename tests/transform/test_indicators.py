"""`fill(value, indicator=True)` on data in memory, and on .npy files."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.impute import SimpleImputer

import streamscale as ss

METHOD = "fill(mean, indicator=True)"
TABLE = pa.table({"a": [1.0, None, np.nan, 5.0], "text": list("wxyz"), "b": [2, -1, 4, 6]})
EXPECTED = {
    "a": [1.0, 3.0, 3.0, 5.0],
    "text": list("wxyz"),
    "b": [2.0, 4.0, 4.0, 6.0],
    "a_missing": [0, 1, 1, 0],
    "b_missing": [0, 1, 0, 0],
}


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(TABLE, METHOD, missing_values=-1)


def make_matrix(row_count=40):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(row_count, 3))
    matrix[rng.random(matrix.shape) < 0.3] = np.nan
    return matrix


def impute_with_sklearn(matrix):
    return SimpleImputer(add_indicator=True).fit_transform(matrix)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.to_batches()[0],
        lambda table: table.to_reader(),
        lambda table: table.to_pandas(),
        lambda table: table.to_pandas().convert_dtypes(),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: pl.from_arrow(table),
        lambda table: pl.from_arrow(table).lazy(),
    ],
)
def test_frames_end_with_the_indicators(scaler, convert):
    result = scaler.transform(convert(TABLE))
    table = pa.table(result.collect() if isinstance(result, pl.LazyFrame) else result)
    assert list(table.to_pydict().items()) == list(EXPECTED.items())
    assert table["a_missing"].type == pa.int8()
    with pytest.raises(ss.DataError, match="b_missing"):
        scaler.transform(convert(TABLE.append_column("b_missing", TABLE["text"])))


def test_scan_reads_only_an_indicator(scaler, write):
    query = scaler.scan(write(TABLE))
    assert query.collect().to_dict(as_series=False) == EXPECTED
    assert query.select(pl.col("b_missing").sum()).collect().item() == 1


def test_rows(scaler):
    expected_rows = pa.table(EXPECTED).to_pylist()
    assert scaler.transform(TABLE.to_pylist()) == expected_rows
    assert [scaler.transform(row) for row in TABLE.to_pylist()] == expected_rows
    assert scaler.transform({"b": 2}) == {"b": 2, "a": 3, "a_missing": 1, "b_missing": 0}
    with pytest.raises(ss.DataError, match="a_missing"):
        scaler.transform({"a": 1.0, "b": 2, "a_missing": "other"})


def test_series_is_an_error(scaler):
    with pytest.raises(ss.UnsupportedError, match="indicator"):
        scaler.transform(pl.Series("a", [1.0]))


def test_output_columns_follow_selection_and_omit_labels():
    table = TABLE.append_column("y", TABLE["a"])
    scaler = ss.fit(table, {"a": "standard", "b": METHOD, "y": METHOD}, label="y")
    assert scaler.output_columns == ["a", "b", "b_missing"]
    assert scaler.transform(table).column_names[-2:] == ["b_missing", "y_missing"]
    assert scaler.transform(table, columns="a").column_names == table.column_names
    assert scaler.transform(np.ones((5, 2))).shape == (5, 3)


def test_pickle_update_and_merge_keep_the_indicators(scaler):
    first = ss.fit(TABLE.slice(0, 2), METHOD, missing_values=-1)
    second = ss.fit(TABLE.slice(2), METHOD, missing_values=-1)
    copies = [pickle.loads(pickle.dumps(scaler)), first.update(TABLE.slice(2))]
    for other in [*copies, ss.merge(first, second)]:
        assert other.transform(TABLE).to_pydict() == EXPECTED
    with pytest.raises(ss.StreamscaleError, match="method"):
        ss.merge(first, ss.fit(TABLE.slice(2), "fill(mean)", missing_values=-1))


def test_binary_column_keeps_its_indicator():
    scaler = ss.fit(pa.table({"mobile": [0, 1]}), "fill(0, indicator=True) | standard")
    result = scaler.transform(pa.table({"mobile": [1, None]}))
    assert result.to_pydict() == {"mobile": [1, 0], "mobile_missing": [0, 1]}


@pytest.mark.parametrize("method", ["fill(0) | fill(1, indicator=True)", "fill(0, indicator=1)"])
def test_invalid_indicator_setting(method):
    with pytest.raises(ss.OptionError, match="indicator"):
        ss.fit(TABLE, method)


@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_and_npy_files_match_sklearn(order, tune, tmp_path):
    tune(array_chunk_values=16, max_array_chunk_values=16)
    matrix = np.asarray(make_matrix(), order=order)
    expected = impute_with_sklearn(matrix)
    scaler = ss.fit(matrix, METHOD)
    np.testing.assert_allclose(scaler.transform(matrix), expected)
    np.testing.assert_allclose(scaler.transform(matrix[0]), expected[0])
    np.testing.assert_allclose(scaler.transform(matrix, out=np.empty((40, 6))), expected)
    for scaled in (expected, expected[:, :3]):
        np.testing.assert_allclose(scaler.inverse_transform(scaled), expected[:, :3])

    np.save(tmp_path / "in.npy", matrix)
    assert scaler.transform_files(tmp_path / "in.npy", tmp_path / "out.npy").rows == 40
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected)
    scaler.inverse_transform_files(tmp_path / "out.npy", tmp_path / "back.npy")
    np.testing.assert_allclose(np.load(tmp_path / "back.npy"), expected[:, :3])
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(tmp_path / "out.npy", tmp_path / "twice.npy")


def test_array_of_one_column():
    values = np.array([1.0, np.nan, 3.0])
    scaler = ss.fit(values, METHOD)
    expected = [[1, 0], [2, 1], [3, 0]]
    assert scaler.transform(values).tolist() == expected
    assert scaler.transform(values[:, None]).tolist() == expected
    assert scaler.inverse_transform(np.array(expected)).tolist() == [[1], [2], [3]]
    with pytest.raises(ss.DataError, match="indicator"):
        scaler.inverse_transform(np.full((3, 2), 0.5))


def test_wide_array_has_an_indicator_for_each_column():
    matrix = np.tile(make_matrix(10), 200)
    scaler = ss.fit(matrix, METHOD)
    assert scaler.output_columns[599:601] == ["599", "0_missing"]
    np.testing.assert_allclose(scaler.transform(matrix), impute_with_sklearn(matrix))


def test_data_array_labels_its_indicators():
    xr = pytest.importorskip("xarray")
    matrix = make_matrix()
    data = xr.DataArray(matrix.T, {"variable": list("tuv"), "time": range(40)})
    scaler = ss.fit(data, METHOD, axis="variable")
    result = scaler.transform(data)
    np.testing.assert_allclose(result.T, impute_with_sklearn(matrix))
    assert result["variable"].values.tolist()[2:4] == ["v", "t_missing"]
    assert scaler.inverse_transform(result).identical(result[:3])


def test_sparse_matrix():
    matrix = make_matrix()
    matrix[matrix < 0] = 0
    scaler = ss.fit(matrix, METHOD)
    result = scaler.transform(sparse.csr_array(matrix))
    assert isinstance(result, sparse.csr_array)
    np.testing.assert_allclose(result.toarray(), impute_with_sklearn(matrix))
    assert scaler.inverse_transform(result).shape == matrix.shape
