"""`fill(value, indicator=True)` in the scikit-learn transformer, and in linear models."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression

import streamscale as ss
from streamscale.sklearn import StreamScaler

METHOD = "fill(mean, indicator=True)"
COLUMNS = {"a": [1.0, np.nan, 5.0], "text": list("xyz"), "b": [np.nan, 2.0, 4.0]}


def test_matrix_matches_simple_imputer():
    matrix = np.array([COLUMNS["a"], COLUMNS["b"]]).T
    expected = SimpleImputer(add_indicator=True).fit_transform(matrix)
    transformer = pickle.loads(pickle.dumps(StreamScaler(METHOD, copy=False).fit(matrix)))
    assert transformer.transform(matrix).tolist() == expected.tolist()
    assert transformer.inverse_transform(expected).tolist() == expected[:, :2].tolist()
    assert list(transformer.get_feature_names_out()) == ["x0", "x1", "x0_missing", "x1_missing"]
    selected = StreamScaler(METHOD, columns=["1"]).fit_transform(matrix)
    np.testing.assert_array_equal(selected, [[1, 3, 1], [np.nan, 2, 0], [5, 4, 0]])


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("is_prefitted", [False, True])
def test_frame_with_text_ends_with_the_indicators(frame_type, is_prefitted):
    frame = frame_type(COLUMNS)
    transformer = StreamScaler(METHOD)
    if is_prefitted:
        transformer = StreamScaler.from_scaler(ss.fit(frame, METHOD))
    result = transformer.fit_transform(frame)
    table = pa.table(result)
    assert table.column_names == [*COLUMNS, "a_missing", "b_missing"]
    assert table.column_names == list(transformer.get_feature_names_out())
    assert table.select([3, 4]).to_pydict() == {"a_missing": [0, 1, 0], "b_missing": [1, 0, 0]}
    assert pa.table(transformer.inverse_transform(result)).column_names == list(COLUMNS)


def test_set_output_names_the_indicators():
    frame = pd.DataFrame(COLUMNS).drop(columns="text")
    result = StreamScaler(METHOD).set_output(transform="pandas").fit_transform(frame)
    assert result["b_missing"].tolist() == [1, 0, 0]


def test_unscaled_coefficients_include_the_indicators():
    rng = np.random.default_rng(0)
    matrix = rng.normal(5, 3, size=(60, 2))
    matrix[rng.random(matrix.shape) < 0.3] = np.nan
    target = rng.normal(size=60)
    scaler = ss.fit(matrix, f"{METHOD} | standard")
    model = LinearRegression().fit(scaler.transform(matrix), target)
    imputed = SimpleImputer(add_indicator=True).fit_transform(matrix)
    expected = LinearRegression().fit(imputed, target)
    coef, intercept = scaler.unscale_coefficients(model.coef_, model.intercept_)
    np.testing.assert_allclose([*coef, intercept], [*expected.coef_, expected.intercept_])
