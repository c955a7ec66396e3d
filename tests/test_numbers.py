"""Inputs with known correct results, most of which some other tool gets wrong."""

import csv
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

import streamscale as ss
from tests.oracles import compute_exact_moments
from tests.support import CORPUS, needs_corpus

SIZES = [1000, 1500, 2000, 2500]
ROOT_3_2 = math.sqrt(1.5)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (SIZES, {}, approx([-1.342, -0.447, 0.447, 1.342], abs=5e-4)),
        (SIZES, {"ddof": 1}, approx([-1.162, -0.387, 0.387, 1.162], abs=5e-4)),
        (SIZES, {"method": "minmax"}, [0, 1 / 3, 2 / 3, 1]),
        ([300, 1000, 2000], {"method": "max"}, [0.15, 0.5, 1]),
        ([0, 3, 4, 5], {"method": "mean"}, [-0.6, 0, 0.2, 0.4]),
        ([0.1] * 3, {}, [0, 0, 0]),
        ([0.1] * 3, {"method": "mean"}, [0, 0, 0]),
        ([0, 0], {"method": "max"}, [0, 0]),
        ([7], {"ddof": 1}, [0]),
        ([1e-20, 2e-20, 3e-20], {}, approx([-ROOT_3_2, 0, ROOT_3_2])),
        (pa.array([16777214, 16777215], pa.float32()), {}, [-0.5, 0.5]),
        (pa.array([-3e38, 0, 3e38], pa.float32()), {"method": "minmax"}, [0, 0.5, 1]),
        ([1, 6], {"method": "minmax"}, [0, 1]),
        (pa.array([-128, 0, 127], pa.int8()), {"method": "minmax"}, [0, 128 / 255, 1]),
        (pa.array([-128, 0, 127], pa.int8()), {"method": "maxabs"}, [-1, 0, 127 / 128]),
        (pa.array([0, 2**31, 2**32 - 1], pa.uint32()), {"method": "max"}, approx([0, 0.5, 1])),
        (pa.array(np.array([1, 3], np.float16)), {}, [-1, 1]),
        ([Decimal("-1.25"), Decimal("2.50")], {"method": "maxabs"}, [-0.5, 1]),
        ([1, 3, math.inf], {"on_inf": "skip"}, [-1, 1, math.inf]),
        ([1, 3, math.inf], {"on_inf": "skip", "clip": True}, [-1, 1, 1]),
        ([1, 2, 2, 2, 3], {"method": "robust"}, [-1, 0, 0, 0, 1]),
        ([1e200, 2e200, 4e200], {"method": "max"}, [0.25, 0.5, 1]),
    ],
)
def test_known_result(scaled, values, options, expected):
    assert scaled(values, **options) == expected


def test_textbook_statistics(write):
    stats = ss.fit(write({"x": SIZES})).stats
    assert stats.row(0) == (
        "x",
        "standard",
        4,
        0,
        1000,
        2500,
        1750,
        approx(559.017),
        1750,
        approx(559.017),
    )


@pytest.mark.parametrize(("method", "expected"), [("standard", 2.236), ("minmax", 4 / 3)])
def test_later_data_uses_training_statistics_without_clipping(write, method, expected):
    assert ss.fit(write({"x": SIZES}), method).transform({"x": 3000})["x"] == approx(
        expected, abs=1e-3
    )


def test_null_and_nan_are_preserved(scaled):
    assert repr(scaled([1, None, math.nan, 3])) == "[-1.0, None, nan, 1.0]"


def test_all_nan_row_group_does_not_affect_statistics(write):
    table = {"x": [1, 2, math.nan, math.nan, 3, 4]}
    stats = ss.fit(write(table, row_group_size=2)).stats
    assert stats.select("count", "missing", "mean", "std").row(0) == (4, 2, 2.5, math.sqrt(1.25))


def test_uint64_is_read_as_unsigned(write, tmp_path):
    scaler = ss.fit(write({"x": pa.array([0, 1], pa.uint64())}), "minmax")
    scaler.transform_files(write({"x": pa.array([2**63 + 2048], pa.uint64())}), tmp_path / "o")
    assert pq.read_table(tmp_path / "o")["x"].to_pylist() == [2.0**63 + 2048]


def test_mean_of_many_float32_values_does_not_drift(write):
    values = np.random.default_rng(0).random(2**25, np.float32)
    mean = ss.fit(write({"x": values}, use_dictionary=False)).stats["mean"][0]
    assert mean == approx(values.mean(dtype=np.float64), abs=1e-12)


@pytest.mark.parametrize("rows_per_group", [777, 50_000])
def test_std_is_stable_for_large_offset(write, rows_per_group):
    values = 1e9 + np.random.default_rng(1).normal(0, 1e-3, 20_000)
    exact = math.sqrt(compute_exact_moments(values)[1])
    assert (values**2).mean() - values.mean() ** 2 != approx(exact**2, rel=0.5)  # the naive formula
    std = ss.fit(write({"x": values}, row_group_size=rows_per_group)).stats["std"][0]
    assert std == approx(exact, rel=1e-13)


@pytest.mark.parametrize(
    "values",
    [
        [1e200, 2e200, 3e200],
        [1e-200, 2e-200, 3e-200],
        [2**60, 2**60 + 1, 2**60 + 2],
    ],
)
def test_values_beyond_float64_precision_are_rejected(scaled, values):
    with pytest.raises(ss.DataError, match="'x'"):
        scaled(values, columns="x")


def test_range_that_overflows_float64_is_rejected(scaled):
    with pytest.raises(ss.DataError, match="'x'"):
        scaled([-1e308, 1e308], method="minmax")


def test_sentinel_in_a_required_float32_column_becomes_null(write, tmp_path):
    schema = pa.schema([pa.field("x", pa.float32(), nullable=False)])
    source = write(pa.table({"x": [1, -999.9, 3]}, schema))
    scaler = ss.scale(source, tmp_path / "o", missing_values=-999.9)
    assert pq.read_table(tmp_path / "o")["x"].to_pylist() == [-1, None, 1]
    assert scaler.stats["missing"][0] == 1
    assert scaler.transform({"x": -999.9}) == {"x": None}


@given(
    st.lists(st.floats(-1e15, 1e15), min_size=2).filter(lambda xs: max(xs) - min(xs) > 1e-100),
    st.sampled_from([(-1, 1), (0.1, 0.3), (-1e9, 1e-9)]),
)
def test_training_data_fills_the_feature_range_exactly(values, feature_range):
    result = ss.fit(np.array(values), feature_range=feature_range).transform(np.array(values))
    assert (result.min(), result.max()) == feature_range


def test_infinity_error_names_file_column_and_option(scaled, tmp_path):
    with pytest.raises(ss.DataError, match=r"in\.parquet.*'x'.*on_inf"):
        scaled([1, 3, math.inf])
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_max_without_positive_value_suggests_maxabs(scaled):
    with pytest.raises(ss.DataError, match=r"'x'.*maxabs"):
        scaled([-2, 0], method="max")


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_overflow_in_the_cast_is_an_error(write, tmp_path, use_dictionary):
    scaler = ss.fit(write({"x": [0.0, 1.0]}), dtype="float32")
    source = write({"x": [math.inf, 1e300]}, use_dictionary=use_dictionary)
    with pytest.raises(ss.DataError, match=r"in\.parquet.*'x'.*float32.*float64"):
        scaler.transform_files(source, tmp_path / "o")
    with pytest.raises(ss.DataError, match="float32"):
        scaler.transform({"x": 1e300})


@given(st.integers(-(10**38) + 1, 10**38 - 1) | st.integers(-(2**63), 2**63), st.integers(0, 20))
def test_decimal_converts_as_rounded_integer_over_power_of_ten(integer, digits):
    identity = ss.fit({"x": 1.0}, "max")
    for dtype in (pa.decimal128(38, digits), pa.decimal256(60, digits)):
        column = pa.array([Decimal(f"{integer}e-{digits}")], dtype)
        result = identity.transform(pa.table({"x": column}))["x"][0].as_py()
        assert result == float(integer) / 10**digits


@needs_corpus
def test_nist_certified_values():
    with (CORPUS / "nist" / "certified.csv").open() as file:
        _, *rows = csv.reader(file)
    assert len(rows) == 9
    for name, *_, mean, std in rows:
        path = CORPUS / "nist" / f"{name}.csv"
        stats = ss.fit(path, ddof=1).stats
        parsed = [float(line) for line in path.read_text().split()[1:]]
        variance = compute_exact_moments(parsed)[1] * Fraction(len(parsed), len(parsed) - 1)
        assert stats["mean"][0] == approx(float(mean), rel=1e-14)
        assert stats["std"][0] == approx(math.sqrt(variance), rel=1e-14)
        assert stats["std"][0] == approx(float(std), rel=1e-8)
