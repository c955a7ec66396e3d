"""Missing-value indicators and boolean columns in the exports."""

import sqlite3

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss

METHOD = "fill(mean, indicator=True) | standard"
TABLE = pa.table(
    {
        "a": [1.0, None, np.nan, 5.0],
        "key": list("xxyy"),
        "plain": [1.0, 2.0, 3.0, 4.0],
        "b": [2, -1, -2, 6],
        "flag": [True, None, False, True],
    }
)
METHODS = {"a": METHOD, "plain": "standard", "b": METHOD, "flag": METHOD}
INDICATORS = {"a_missing": [0, 1, 1, 0], "b_missing": [0, 1, 1, 0], "flag_missing": [0, 1, 0, 0]}


def fit_scaler(**options):
    return ss.fit(TABLE, METHODS, missing_values={"b": [-1, -2]}, **options)


def run_polars(scaler, table):
    return pl.from_arrow(table).with_columns(scaler.to_polars()).to_arrow()


def run_duckdb(scaler, table):
    connection = duckdb.connect().register("data", table)
    return connection.sql(scaler.to_sql("data")).to_arrow_table()


def run_sqlite(scaler, table):
    import pandas as pd

    connection = sqlite3.connect(":memory:")
    table.to_pandas().to_sql("data", connection, index=False, dtype={"flag": "BOOLEAN"})
    result = pd.read_sql(scaler.to_sql("data", "sqlite"), connection)
    connection.close()
    return pa.table(result)


@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("run_export", [run_polars, run_duckdb, run_sqlite])
def test_table_exports_end_with_the_indicators(run_export, by):
    scaler = fit_scaler(by=by)
    result = run_export(scaler, TABLE)
    assert result.column_names == [*TABLE.column_names, *INDICATORS]
    assert result.select(list(INDICATORS)).to_pydict() == INDICATORS
    assert pa.types.is_integer(result["a_missing"].type)
    for name in scaler.columns:
        np.testing.assert_allclose(result[name], scaler.transform(TABLE)[name], atol=1e-12)


@pytest.mark.parametrize("run_export", [run_polars, run_duckdb])
def test_indicators_of_lists_and_struct_fields(run_export):
    table = pa.table(
        {
            "vector": [[1.0, None], None, [3.0, 4.0]],
            "ragged": [[None], None, [1.0, np.nan, 2.0]],
            "point": [{"x": 1.0}, None, {"x": None}],
        }
    )
    methods = {"vector": METHOD, "ragged": "fill(0, indicator=True) | l2", "point.x": METHOD}
    assert run_export(ss.fit(table, methods), table).select([3, 4, 5]).to_pydict() == {
        "vector_missing": [[0, 1], [1, 1], [0, 0]],
        "ragged_missing": [[1], None, [0, 1, 0]],
        "point.x_missing": [0, 1, 1],
    }


def test_existing_column_is_not_overwritten():
    table = TABLE.append_column("a_missing", TABLE["key"])
    with pytest.raises(pl.exceptions.PolarsError, match="a_missing"):
        run_polars(fit_scaler(), table)
    with pytest.raises(ss.DataError, match="a_missing"):
        fit_scaler().to_sql("data", table_columns=table.column_names)


def test_indicator_of_an_absent_label_is_omitted():
    scaler = fit_scaler(label="a")
    assert "a_missing" in run_polars(scaler, TABLE).column_names
    assert "a_missing" not in run_polars(scaler, TABLE.drop_columns("a")).column_names


@pytest.mark.parametrize("target", ["sklearn", "onnx"])
def test_matrix_exports_end_with_the_indicators(target):
    scaler = fit_scaler()
    frame = pl.from_arrow(TABLE).select(scaler.columns).cast(pl.Float64)
    if target == "sklearn":
        result = scaler.to_sklearn().transform(frame)
    else:
        runtime = pytest.importorskip("onnxruntime")
        session = runtime.InferenceSession(scaler.to_onnx().SerializeToString())
        (result,) = session.run(None, {"features": frame.to_numpy()})
    assert result[:, 4:].T.tolist() == list(INDICATORS.values())
    np.testing.assert_allclose(result, scaler.transform(frame.to_numpy()), atol=1e-12)


def test_sklearn_export_marks_none_in_a_column_of_objects():
    scaler = fit_scaler()
    frame = TABLE.select(scaler.columns).to_pandas()
    assert frame["flag"].dtype == object
    assert scaler.to_sklearn().transform(frame)[:, 4:].T.tolist() == list(INDICATORS.values())
