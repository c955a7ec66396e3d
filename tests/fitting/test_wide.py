"""A wide array is fitted as one `ColumnSet`, with the results of a fit column by column."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import streamscale as ss
from streamscale.model import model

MAXABS = "log1p | maxabs"


def make_array():
    values = np.random.default_rng(0).gamma(2, 3, (300, 14)).round(1)
    values[:, 3] = 5
    return values


@pytest.fixture
def created_columns(monkeypatch):
    """The name of each `Column` that is created during the test."""
    names = []
    initialize = model.Column.__post_init__

    def record_column(column):
        names.append(column.name)
        initialize(column)

    monkeypatch.setattr(model.Column, "__post_init__", record_column)
    return names


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "minmax(-1, 1)", "clip": True, "dtype": "float32"},
        {"method": "fill(0) | log1p | standard", "missing_values": [1, 2]},
        {"method": "quantile(normal, n=9)"},
        {"method": "robust | l2 | maxabs"},
        {"method": "l1"},
        {"method": "none"},
    ],
    ids=str,
)
def test_wide_fit_matches_per_column_fit(options, tune, created_columns):
    array = make_array()
    expected = ss.fit(array, **options)
    tune(min_wide_array_columns=2)
    created_columns.clear()
    scaler = ss.fit(array, **options)
    scaled = scaler.transform(array)
    assert (scaler.columns, scaler.rows) == (expected.columns, 300)
    assert set(created_columns) == {model.STACKED_NAME}
    np.testing.assert_array_equal(scaled, expected.transform(array), strict=True)
    assert scaler.schema == expected.schema
    assert pickle.loads(pickle.dumps(scaler)) == expected


def test_wide_update_matches_per_column_update(tune, created_columns):
    array = make_array()
    expected = ss.fit(array[:99], MAXABS).update(array[99:])
    tune(min_wide_array_columns=2)
    created_columns.clear()
    scaler = ss.fit(array[:99], MAXABS).update(array[99:])
    assert set(created_columns) == {model.STACKED_NAME}
    assert scaler == expected


def test_wide_scaler_accepts_tables_and_column_selections(tune):
    array = make_array()
    table = pa.table({str(index): values for index, values in enumerate(array.T)})
    expected = ss.fit(array)
    tune(min_wide_array_columns=2)
    scaler = ss.fit(array)
    assert scaler.transform(table).equals(expected.transform(table))
    assert scaler.update(table) == expected.update(table)
    assert ss.merge(scaler, scaler) == ss.merge(expected, expected)
    np.testing.assert_array_equal(
        scaler.transform(array[:, 5], columns="5"), expected.transform(array)[:, 5]
    )


def test_wide_errors_name_the_column(tune):
    tune(min_wide_array_columns=2)
    array = make_array()
    scaler = ss.fit(array, MAXABS)
    with pytest.raises(ss.DataError, match="column '0'"):
        ss.fit(sparse.csr_array(array))
    array[:, 7] = -3
    for method in (scaler.transform, scaler.update):
        with pytest.raises(ss.DataError, match="column '7'"):
            method(array)


def test_wide_fit_skips_empty_column(tune):
    tune(min_wide_array_columns=2)
    array = make_array()
    array[:, 7] = np.nan
    assert list(ss.fit(array).left) == ["7"]


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    "method", ["standard", "fill(0) | log1p | minmax(-1, 1)", "fill(mean) | standard", "asinh"]
)
def test_table_columns_fitted_together_match_separate_fits(method, clip):
    array = make_array()
    array[::7, 1] = np.nan
    columns = {f"c{index}": values for index, values in enumerate(array.T)}
    table = pa.table(columns | {"narrow": np.float32(array[:, 0]), "integer": np.arange(300)})
    scaled = ss.fit(table, method, clip=clip, missing_values={"c2": 1}).transform(table)
    for name in table.column_names:
        missing_values = 1 if name == "c2" else None
        scaler = ss.fit(table.select([name]), method, clip=clip, missing_values=missing_values)
        np.testing.assert_array_equal(scaled[name], scaler.transform(table)[name], strict=True)


def test_error_in_one_of_several_table_columns_names_it():
    with pytest.raises(ss.DataError, match="column 'b'"):
        ss.fit(pa.table({"a": [1.0, 2.0], "b": [-1.0, 2.0]}), "log | standard")
