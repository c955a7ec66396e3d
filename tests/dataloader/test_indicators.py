"""Batches end with the missing-value indicators, in the order of `output_columns`."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer

import streamscale as ss

METHOD = "fill(mean, indicator=True)"


@pytest.fixture(scope="module")
def matrix():
    values = np.random.default_rng(0).integers(2, 9, (300, 4)).astype(float)
    return np.where(values == 2, np.nan, values)


def impute_with_sklearn(matrix):
    return SimpleImputer(add_indicator=True).fit_transform(matrix)


def make_table(matrix):
    """Return a column with nulls, one with NaN, one with a sentinel, and a label."""
    a, b, c, y = matrix.T
    return pa.table({"a": pa.array(a, from_pandas=True), "b": b, "c": np.nan_to_num(c), "y": y})


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("source_type", ["table", "file", "scaled file"])
def test_features_end_with_the_indicators(matrix, write, tmp_path, source_type, shuffle):
    table = make_table(matrix)
    scaler = ss.fit(table, {"*": METHOD, "y": METHOD}, label="y", missing_values=0)
    source = table if source_type == "table" else write(table)
    if source_type == "scaled file":
        scaler.transform_files(source, tmp_path / "out.parquet")
        source = tmp_path / "out.parquet"
    ((features, labels),) = scaler.batches(source, 300, shuffle=shuffle)
    expected = impute_with_sklearn(matrix[:, :3])
    assert labels.shape == (300,)
    np.testing.assert_allclose(sorted(features.tolist()), sorted(expected.tolist()))


def test_vectors_groups_and_windows(matrix, write):
    vectors = [None, *matrix[1:, :2].tolist()]
    table = pa.table({"key": [0] * 300, "vector": vectors, "x": matrix[:, 2]})
    scaler = ss.fit(table, METHOD, columns=["vector", "x"], by="key")
    values = matrix[:, :3].copy()
    values[0, :2] = np.nan
    expected = impute_with_sklearn(values)
    (features,) = scaler.batches(write(table), 300)
    np.testing.assert_allclose(features, expected)
    windows = next(scaler.batches(write(table), 2, window=5))
    np.testing.assert_allclose(windows, [expected[:5], expected[1:6]])


def test_samples_of_an_array(matrix, tmp_path):
    samples = matrix.reshape(30, 10, 4)
    scaler = ss.fit(samples, METHOD)
    (batch,) = scaler.batches(samples, 30)
    np.testing.assert_allclose(batch, impute_with_sklearn(matrix).reshape(30, 10, 8))
    scaler.transform_files(samples, tmp_path / "out.npy")
    with pytest.raises(ss.DataError, match="indicator"):
        scaler.batches(tmp_path / "out.npy", 30)
