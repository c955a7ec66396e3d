"""An export with `inverse=True` gives the results of `inverse_transform`."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import streamscale as ss
from streamscale.cli import run
from tests.interop.exports import engines
from tests.interop.exports.cases import INVERSES, assert_close, assert_same_table, build_matrix
from tests.interop.exports.test_onnx import run_model
from tests.interop.exports.test_sql import replace_nan_with_null

SCALAR_NAMES = [name for name in INVERSES if "vector" not in name]


@pytest.fixture(scope="module")
def postgres():
    with engines.start_postgres_server() as connection:
        yield partial(engines.run_in_postgres, connection)


@pytest.mark.parametrize("case", INVERSES.values(), ids=INVERSES)
def test_polars_matches_inverse_transform(case):
    expressions = case.scaler.to_polars(inverse=True, clip=case.clip)
    actual = pl.from_arrow(case.scaled).with_columns(expressions)
    assert_same_table(actual.to_arrow(), case.expected)


@pytest.mark.parametrize("case", INVERSES.values(), ids=INVERSES)
def test_duckdb_matches_inverse_transform(case):
    query = case.scaler.to_sql("data", inverse=True, clip=case.clip)
    assert_same_table(engines.run_in_duckdb(query, case.scaled), case.expected)


@pytest.mark.parametrize("name", SCALAR_NAMES)
def test_postgres_matches_inverse_transform(postgres, name):
    case = INVERSES[name]
    query = case.scaler.to_sql("data", "postgres", inverse=True, clip=case.clip)
    assert_same_table(postgres(query, case.scaled), case.expected)


@pytest.mark.parametrize("name", SCALAR_NAMES)
def test_sqlite_matches_inverse_transform(name):
    case = INVERSES[name]
    query = case.scaler.to_sql("data", "sqlite", inverse=True, clip=case.clip)
    actual = engines.run_in_sqlite(query, case.scaled)
    assert_same_table(actual, replace_nan_with_null(case.expected), float_types="any")


@pytest.mark.parametrize("name", ["power", "quantile(normal, n=9)", "overflow"])
def test_spark_matches_inverse_transform(spark, name):
    case = INVERSES[name]
    query = case.scaler.to_sql("data", "spark", inverse=True, clip=case.clip)
    assert_same_table(engines.run_in_spark(spark, query, case.scaled), case.expected)


@pytest.mark.parametrize("name", [name for name in INVERSES if "by" not in name.split()])
def test_onnx_matches_inverse_transform(name):
    case = INVERSES[name]
    names = case.scaler.columns
    model = case.scaler.to_onnx(inverse=True, clip=case.clip)
    assert [model.graph.input[0].name, model.graph.output[0].name] == ["scaled", "features"]
    actual = run_model(model, build_matrix(case.scaled, names))
    assert_close(actual, build_matrix(case.expected, names))


def test_normal_scores_become_ranks_without_erfc():
    scaler = ss.fit(pa.table({"x": [0.0, 1.0]}), "quantile(normal)")
    scores = pl.DataFrame({"x": np.linspace(-5.1, 5.1, 999)})
    ranks = scores.select(scaler.to_polars(inverse=True))["x"]
    np.testing.assert_allclose(ranks, stats.norm.cdf(scores["x"]), rtol=1e-13)


def test_predictions_return_to_the_units_of_a_label():
    train = pa.table({"x": [1, 2], "sales": [10, 30]})
    scaler = ss.fit(train, {"sales": "standard"}, label="sales")
    options = {"inverse": True, "columns": {"p50": "sales"}}
    predicted = pl.DataFrame({"p50": [0.0, 2.0]})
    assert predicted.select(scaler.to_polars(**options))["p50"].to_list() == [20, 40]
    actual = engines.run_in_duckdb(scaler.to_sql("data", **options), predicted.to_arrow())
    assert actual.to_pydict() == {"p50": [20, 40]}


def test_command_exports_the_inverse(tmp_path, capsys):
    ss.fit(pa.table({"x": [10, 30]})).save(tmp_path / "scaler.json")
    assert run(["export", str(tmp_path / "scaler.json"), "--to", "sql", "--inverse", "--clip"]) == 0
    actual = engines.run_in_duckdb(capsys.readouterr().out, pa.table({"x": [0.5, 2.0]}))
    assert actual.to_pydict() == {"x": [25, 30]}


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("l2", {"inverse": True}, "l2"),
        ("standard", {"clip": True}, "inverse"),
        ("standard", {"inverse": True, "dtype": "original"}, "dtype"),
    ],
)
def test_invalid_inverse_is_rejected(method, options, message):
    scaler = ss.fit(pa.table({"x": [1, 5], "y": [2, 9]}), method)
    for export in (scaler.to_polars, scaler.to_onnx, partial(scaler.to_sql, "data")):
        with pytest.raises(ss.OptionError, match=message):
            export(**options)
