"""The polars export gives the results of `transform`."""

import io
from datetime import UTC, datetime, time

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.interop.exports import cases
from tests.interop.exports.cases import Case, assert_same_table, build_grouped_case

_TIMESTAMPS = [datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 6, 1, 1, 2, 3, 500, UTC), None]
CASES = {
    **cases.SCALARS,
    **{f"by {name}": case for name, case in cases.GROUPS.items()},
    "by instants": build_grouped_case(pa.array(_TIMESTAMPS, pa.timestamp("us", "Asia/Tokyo"))),
    "by naive times": build_grouped_case(pa.array(_TIMESTAMPS, pa.timestamp("ns"))),
    "by clock times": build_grouped_case([time(1), time(1, 0, 0, 20), None]),
    "by float32": build_grouped_case(pa.array([0.1, 2, None], pa.float32())),
    **{f"vector {name}": case for name, case in cases.VECTORS.items()},
    "grouped vectors": cases.GROUPED_VECTORS,
    **cases.NORMS,
    "float32 sentinel": cases.FLOAT32_SENTINEL,
    "filled structs": cases.FILLED_STRUCTS,
    "structs": cases.STRUCTS,
}


def run_expressions(case, table=None):
    return pl.from_arrow(table or case.test).with_columns(case.scaler.to_polars())


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_expressions_match_transform(case):
    assert_same_table(run_expressions(case).to_arrow(), case.expected)


@pytest.mark.parametrize("name", ["mixed", "normal", "by two keys", "vector quantile", "lists l2"])
def test_deserialized_expressions_stream_under_a_filter(name):
    case = CASES[name]
    payloads = [expression.meta.serialize() for expression in case.scaler.to_polars()]
    assert not any(b"streamscale" in payload for payload in payloads)
    loaded = [pl.Expr.deserialize(io.BytesIO(payload)) for payload in payloads]
    predicate = pl.col("id") != case.test["id"][0].as_py()
    lazy = pl.from_arrow(case.test).lazy().with_columns(loaded).filter(predicate)
    assert_same_table(lazy.collect(engine="streaming").to_arrow(), case.expected.slice(1))


def test_minmax_maps_extremes_exactly():
    frame = pl.DataFrame({"x": [0, 49]})
    assert frame.select(ss.fit(frame, method="minmax").to_polars())["x"].to_list() == [0, 1]


def test_unseen_group_error_names_the_key():
    with pytest.raises(pl.exceptions.InvalidOperationError, match="new, 1"):
        run_expressions(cases.UNSEEN)


def test_list_of_wrong_length_raises():
    with pytest.raises(pl.exceptions.PolarsError, match="width"):
        run_expressions(cases.VECTORS["standard"], cases.WRONG_LENGTH_VECTOR)


def test_fixed_size_lists_are_scaled():
    table = pa.table({"v": pa.array([[1, 10], [3, 30]], pa.list_(pa.int32(), 2))})
    assert run_expressions(Case(table, table, {"columns": "v"}))["v"].to_list() == [
        [-1, -1],
        [1, 1],
    ]


def test_field_named_like_a_pattern_is_rejected():
    scaler = ss.fit(pa.table({"s": [{"^x$": 1}, {"^x$": 2}]}), columns="s.^x$")
    with pytest.raises(ss.OptionError, match=r"'\^x\$'"):
        scaler.to_polars()


@pytest.mark.parametrize("operation", cases.OUTSIDE)
def test_value_outside_domain_raises(operation):
    with pytest.raises(
        pl.exceptions.InvalidOperationError, match=f"{operation} needs values above"
    ):
        run_expressions(cases.OUTSIDE[operation])


@pytest.mark.parametrize("by", [None, "k"])
def test_scaled_label_may_be_absent(by):
    frame = pl.DataFrame({"k": "a", "x": [1, 3], "y": [0, 9]})
    scaler = ss.fit(frame, {"y": "fill(0) | asinh | minmax"}, label="y", by=by)
    for data in (frame, frame.drop("y")):
        assert data.with_columns(scaler.to_polars()).equals(scaler.transform(data))


@pytest.mark.parametrize("dtype", [pl.List(pl.Float32), pl.Array(pl.Int64, 2)], ids=str)
def test_scaled_list_label_may_be_absent(dtype):
    frame = pl.DataFrame({"x": [1, 3], "y": pl.Series([[0, 2], [4, 4]], dtype=dtype)})
    expressions = ss.fit(frame, {"y": "standard"}, label="y").to_polars()
    assert frame.with_columns(expressions)["y"].to_list() == [[-1, -1], [1, 1]]
    assert frame.drop("y").with_columns(expressions).columns == ["x"]
