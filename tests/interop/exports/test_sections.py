"""The exports of `over=`. `tests/transform/test_sections.py` checks `transform` against pandas."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import sqlglot
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.interop.exports.dialects import DIALECTS
from tests.interop.exports import engines
from tests.panels import FEATURES, REFERENCES, SHUFFLED, to_matrix

TABLE = SHUFFLED.append_column("row_id", [np.arange(len(SHUFFLED))])
SPECIAL_VALUES = pa.table(
    {
        "row_id": range(11),
        "day": [1.0, 1, 1, 1, 1, np.nan, None, 2, 3, 3, 3],
        "x": [-np.inf, 1, 2, 9, np.inf, 4, 5, np.inf, 0.1, 0.1, 0.1],
    }
)


@pytest.fixture(scope="module", params=["polars", "duckdb", "sqlite", "postgres"])
def run_export(request):
    """A function that applies the export of a scaler to a table, in one engine."""

    def run_sql(run_query, scaler, table):
        return run_query(scaler.to_sql("data", request.param), table).sort_by("row_id")

    def run_polars(scaler, table):
        query = pl.LazyFrame(table).with_columns(scaler.to_polars())
        result = query.collect(engine="in-memory")
        assert_frame_equal(query.collect(engine="streaming"), result)
        return result.to_arrow()

    if request.param == "postgres":
        with engines.start_postgres_server() as connection:
            yield partial(run_sql, partial(engines.run_in_postgres, connection))
    elif request.param == "polars":
        yield run_polars
    else:
        yield partial(run_sql, getattr(engines, f"run_in_{request.param}"))


@pytest.mark.parametrize(
    "method",
    [
        *REFERENCES,
        "asinh | mad | rank(over=[date, sector])",
        "fill(median) | quantile(n=9) | minmax(over=date) | log1p",
    ],
)
def test_export_matches_transform(run_export, method):
    scaler = ss.fit(TABLE, method, columns=FEATURES)
    expected = to_matrix(scaler.transform(TABLE))
    assert_allclose(to_matrix(run_export(scaler, TABLE)), expected, atol=1e-11)


@pytest.mark.parametrize("operation", ["rank", "standard", "minmax", "robust", "mad"])
def test_export_matches_transform_on_special_values(run_export, operation):
    scaler = ss.fit(
        SPECIAL_VALUES, {"x": f"{operation}(over=day)"}, label="x", on_inf="skip", ddof=1
    )
    expected = scaler.transform(SPECIAL_VALUES)["x"]
    assert_allclose(run_export(scaler, SPECIAL_VALUES)["x"], expected, atol=1e-12)


def test_export_combines_over_with_groups_sentinels_and_indicators(run_export):
    method = {"x": "standard", "ties": "rank(over=date)", "gaps": "mad(over=date) | fill(0, True)"}
    scaler = ss.fit(TABLE, method, columns=FEATURES, by="sector", missing_values=[2])
    result = run_export(scaler, TABLE)
    expected = scaler.transform(TABLE)
    assert_allclose(to_matrix(result), to_matrix(expected), atol=1e-11)
    assert_allclose(result["gaps_missing"], expected["gaps_missing"])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_query_parses_in_every_dialect(dialect):
    query = ss.fit(TABLE, "mad(over=date) | rank(over=date)").to_sql("data", dialect)
    assert sqlglot.parse_one(query, dialect).find(sqlglot.exp.Window)


@pytest.mark.parametrize(
    "export",
    [
        ss.Scaler.to_onnx,
        ss.Scaler.to_sklearn,
        lambda scaler: scaler.to_sql("data", inverse=True),
        lambda scaler: scaler.unscale_coefficients([1, 2, 3]),
    ],
)
def test_unsupported_export_names_over(export):
    with pytest.raises(ss.OptionError, match="over="):
        export(ss.fit(TABLE, "standard(over=date)", columns=FEATURES))
