"""The SQL export gives the results of `transform`, in each database that a test can start."""

from datetime import datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import sqlglot
from sqlglot import exp

import streamscale as ss
from streamscale.errors import ColumnError, OptionError
from tests.interop.exports import cases, engines
from tests.interop.exports.cases import assert_same_table
from tests.interop.exports.engines import (
    run_in_duckdb,
    run_in_postgres,
    run_in_spark,
    run_in_sqlite,
)

SCALAR_CASES = {**cases.SCALARS, **{f"by {name}": case for name, case in cases.GROUPS.items()}}
VECTOR_CASES = {f"vector {name}": case for name, case in cases.VECTORS.items()}
VECTOR_CASES["grouped vectors"] = cases.GROUPED_VECTORS
ALL_CASES = {**SCALAR_CASES, **VECTOR_CASES, **cases.NORMS, "structs": cases.STRUCTS}


@pytest.fixture(scope="module")
def postgres():
    with engines.start_postgres_server() as connection:
        yield connection


@pytest.fixture
def run_query(request, dialect):
    """Return a function from a query and a table to the result in the database `dialect`."""
    if dialect in ("postgres", "spark"):
        return partial(getattr(engines, f"run_in_{dialect}"), request.getfixturevalue(dialect))
    return getattr(engines, f"run_in_{dialect}")


def replace_nan_with_null(table):
    """Return `table` as SQLite stores it."""
    columns = []
    for column in table.columns:
        is_float = pa.types.is_floating(column.type)
        columns.append(pc.if_else(pc.is_nan(column), None, column) if is_float else column)
    return pa.table(columns, table.column_names)


@pytest.mark.parametrize("case", ALL_CASES.values(), ids=ALL_CASES)
def test_duckdb_matches_transform(case):
    assert_same_table(
        run_in_duckdb(case.scaler.to_sql("data"), case.test), case.expected, float_types="sql"
    )


@pytest.mark.parametrize("case", SCALAR_CASES.values(), ids=SCALAR_CASES)
def test_sqlite_matches_transform(case):
    actual = run_in_sqlite(case.scaler.to_sql("data", "sqlite"), case.test)
    assert_same_table(actual, replace_nan_with_null(case.expected), float_types="any")


@pytest.mark.parametrize(
    "case", (SCALAR_CASES | VECTOR_CASES).values(), ids=SCALAR_CASES | VECTOR_CASES
)
def test_postgres_matches_transform(postgres, case):
    actual = run_in_postgres(postgres, case.scaler.to_sql("data", "postgres"), case.test)
    assert_same_table(actual, case.expected, float_types="any")


@pytest.mark.parametrize(
    "name",
    [
        *cases.PIPELINES[1:3],
        *cases.PIPELINES[4:],
        *("sentinels", "names", "float16", "extreme l2", "binary", "label", "vector pipeline"),
        *("by text", "by floats", "by dates", "by two keys", "by quantile(n=30)"),
    ],
)
def test_spark_matches_transform(spark, name):
    case = ALL_CASES[name]
    actual = run_in_spark(spark, case.scaler.to_sql("data", "spark"), case.test)
    assert_same_table(actual, case.expected, float_types="any")


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
@pytest.mark.parametrize("name", ["sentinels", "mixed", "by global", "by global digits"])
def test_cloud_dialect_matches_transform_when_transpiled_to_duckdb(dialect, name):
    case = SCALAR_CASES[name]
    (tree,) = sqlglot.parse(case.scaler.to_sql("data", dialect), dialect)
    assert isinstance(tree, exp.Select)
    assert_same_table(
        run_in_duckdb(tree.sql("duckdb"), case.test), case.expected, float_types="any"
    )


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_cloud_dialect_escapes_names_and_keys(dialect):
    (tree,) = sqlglot.parse(SCALAR_CASES["names"].scaler.to_sql("data", dialect), dialect)
    assert {alias.alias for alias in tree.find_all(exp.Alias)} == {*cases.NAMES}
    (tree,) = sqlglot.parse(SCALAR_CASES["by text"].scaler.to_sql("data", dialect), dialect)
    assert {"it's", "\\'); --"} < {literal.this for literal in tree.find_all(exp.Literal)}


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite", "postgres", "spark"])
class TestQueryExecution:
    def test_linear_method_is_bit_exact(self, dialect, run_query):
        table = cases.FINITE.select(["count", "mixed", "tiny"])
        scaler = ss.fit(table, feature_range=(-0.3, 0.1))
        actual = run_query(scaler.to_sql("data", dialect), table)
        assert actual.to_pydict() == scaler.transform(table).to_pydict()

    def test_curve_with_1000_knots_matches_transform(self, dialect, run_query):
        table = cases.generate_numeric_table(3, row_count=1500).select(["id", "mixed"])
        scaler = ss.fit(table, method="quantile", output_distribution="normal")
        assert_same_table(run_query(scaler.to_sql("data", dialect), table), scaler.transform(table))

    def test_unseen_group_error_names_the_key(self, dialect, run_query):
        with pytest.raises(Exception, match="training data: new, 1"):
            run_query(cases.UNSEEN.scaler.to_sql("data", dialect), cases.UNSEEN.test)

    def test_absent_column_raises(self, dialect, run_query):
        query = ss.fit(pa.table({"x": [1, 3]})).to_sql("data", dialect)
        with pytest.raises(Exception, match=r"[Cc]olumn"):
            run_query(query, pa.table({"y": [1]}))

    @pytest.mark.parametrize("operation", cases.OUTSIDE)
    def test_value_outside_domain_raises(self, dialect, run_query, operation):
        case = cases.OUTSIDE[operation]
        with pytest.raises(
            Exception, match=f"{operation} needs values above .* in column .*x.*, not -1"
        ):
            run_query(case.scaler.to_sql("data", dialect), case.test)

    def test_scaled_label_may_be_absent(self, dialect, run_query):
        scaler = ss.fit(pa.table({"x": [1, 3], "y": [0, 9]}), {"y": "minmax"}, label="y")
        query = scaler.to_sql("data", dialect)
        table = pa.table({"x": [4]})
        assert run_query(query, table).to_pylist() == [{"x": 2, "y": None}]
        query = scaler.to_sql("data", dialect, table_columns=["x"])
        assert run_query(query, table).to_pylist() == [{"x": 2}]

    def test_table_columns_replaces_the_training_columns(self, dialect, run_query):
        scaler = ss.fit(pa.table({"x": [1, 3], "y": [0, 9]}))
        query = scaler.to_sql("data", dialect, columns="x", table_columns=["new", "x"])
        assert run_query(query, pa.table({"new": [7], "x": [4]})).to_pylist() == [
            {"new": 7, "x": 2}
        ]


@pytest.mark.parametrize("dialect", ["duckdb", "postgres", "spark"])
def test_sentinel_is_masked_in_float32_column(dialect, run_query):
    actual = run_query(
        cases.FLOAT32_SENTINEL.scaler.to_sql("data", dialect), cases.FLOAT32_SENTINEL.test
    )
    assert actual["x"].to_pylist() == [-1, None, 1]


def build_wide_case(column_count, method):
    values = np.random.default_rng(0).normal(size=(column_count, 9))
    columns = {f"x{index}": column for index, column in enumerate(values)}
    table = pa.table({"id": list("abcdefghi")} | columns)
    return cases.Case(table, table, {"method": method})


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
@pytest.mark.parametrize(("column_count", "method"), [(250, "power"), (150, "l2")])
def test_wide_scaler_matches_transform(dialect, run_query, column_count, method):
    case = build_wide_case(column_count, method)
    assert_same_table(run_query(case.scaler.to_sql("data", dialect), case.test), case.expected)


def test_duckdb_keeps_columns_absent_from_training():
    query = ss.fit(pa.table({"x": [1, 3]}), clip=True, feature_range=(-0.3, 0.1)).to_sql("data")
    actual = run_in_duckdb(query, pa.table({"new": ["n"], "x": [Decimal("3.50")]}))
    assert actual.to_pylist() == [{"new": "n", "x": 0.1}]


@pytest.mark.parametrize(
    ("table_name", "created_name"),
    [
        ("sales.houses", "sales.houses"),
        ("order", '"order"'),
        ('"a.b ""c"""', '"a.b ""c"""'),
        ('x"; DROP TABLE y; --', '"x""; DROP TABLE y; --"'),
        ("_scaling_stage_1", "_scaling_stage_1"),
    ],
)
def test_table_name_is_escaped(table_name, created_name):
    case = SCALAR_CASES["sentinels"]
    assert_same_table(
        run_in_duckdb(case.scaler.to_sql(table_name), case.test, created_name), case.expected
    )


def test_unquoted_table_name_gets_the_case_of_the_dialect():
    scaler = SCALAR_CASES["far from zero"].scaler
    assert '"sales"."Houses"' in scaler.to_sql('Sales."Houses"', "PostgreSQL")
    assert '"SALES"."Houses"' in scaler.to_sql('Sales."Houses"', "snowflake")


@pytest.mark.parametrize("dialect", ["duckdb", "postgres", "spark"])
def test_list_of_wrong_length_raises(dialect, run_query):
    with pytest.raises(Exception, match="needs lists of 2 values, not 3"):
        run_query(
            cases.VECTORS["standard"].scaler.to_sql("data", dialect), cases.WRONG_LENGTH_VECTOR
        )


def build_training_case(columns, **options):
    return cases.Case(pa.table(columns), None, options)


@pytest.mark.parametrize(
    ("case", "dialect", "message"),
    [
        (cases.VECTORS["standard"], "sqlite", "'v'"),
        (cases.NORMS["lists l2"], "postgres", "'v'"),
        (cases.STRUCTS, "spark", "'s.n'"),
        (
            cases.build_grouped_case([datetime(2024, 1, d) for d in (1, 2, 3)]),
            "spark",
            "'key 0'",
        ),
        (build_training_case({"x": [1], "X": [2]}), "duckdb", "'x', 'X'"),
        (build_training_case({"${env:HOME}": [1]}), "spark", r"'\$\{'"),
        (build_training_case({"x": [1], "k": ["a\0"]}, by="k"), "sqlite", r"'\\x00'"),
        (
            build_training_case({"x": np.ones(100_001), "k": range(100_001)}, by="k"),
            "duckdb",
            "100,000 groups",
        ),
        (build_wide_case(1700, "standard"), "postgres", "1,600 columns"),
        (
            build_training_case(
                {"x": range(200_000), "k": [*range(200)] * 1000}, by="k", method="quantile"
            ),
            "duckdb",
            "knots",
        ),
        (build_training_case({"x" * 600_000: [1]}), "bigquery", "1,024,000 characters"),
    ],
)
def test_unsupported_scaler_is_rejected(case, dialect, message):
    with pytest.raises(OptionError, match=f"cannot express .*{message}"):
        case.scaler.to_sql("data", dialect)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("data", "postgre"), {}, OptionError, "did you mean 'postgres'"),
        (("",), {}, OptionError, "^table "),
        ((None,), {}, OptionError, "^table "),
        (("a..b",), {}, OptionError, "^table "),
        (("data",), {"table_columns": "x"}, OptionError, "^table_columns "),
        (("data",), {"table_columns": ["id"]}, ColumnError, "'x'.* table_columns"),
        (("data",), {"column": "x"}, ss.StreamscaleError, "did you mean 'columns'"),
    ],
)
def test_invalid_argument_raises(arguments, options, error, message):
    with pytest.raises(error, match=message):
        SCALAR_CASES["far from zero"].scaler.to_sql(*arguments, **options)
