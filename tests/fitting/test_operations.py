"""Pipelines of operations, compared with a reference in NumPy and SciPy."""

import math
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from pytest import approx  # noqa: PT013

import streamscale as ss
from streamscale.fitting import fit
from streamscale.options.operations import OPERATION_SPECS
from streamscale.options.pipeline import parse_pipeline
from tests import reference

INVERTIBLE = [
    *("standard", "standard(center=False)", "standard(scale=False)", "minmax(-1, 1)", "max"),
    *("mean", "maxabs", "robust(10, 90)", "robust(center=False)", "robust(scale=False)", "mad"),
    *("percentile(1, 99)", "quantile(normal)", "quantile(n=20)", "power", "boxcox", "none"),
    *("log", "log1p", "asinh", "squash(30)", "affine(3, -2)"),
    *("standard | asinh | standard", "log | minmax(1, 2) | log | robust | squash(3)"),
]
LOSSY = [
    *("fill(0)", "fill(mean)", "fill(median) | standard", "clip(high=2)", "winsorize(0.1, 0.8)"),
    *("fill(0) | clip(low=0.5) | log1p | standard", "standard | clip(-1, 1) | fill(9) | minmax"),
    *("fill(mean) | log | mad", "l1", "l2", "fill(1) | l2 | standard", "robust | l1 | max | l2"),
]


def generate_matrix(row_count=600, seed=0):
    """Return three positive, skewed columns, in which a tenth of the values are NaN."""
    rng = np.random.default_rng(seed)
    matrix = rng.lognormal([0, 1, 2], [0.5, 1, 0.7], (row_count, 3))
    matrix[rng.random(matrix.shape) < 0.1] = np.nan
    return matrix


def get_tolerance(method):
    return 1e-3 if "power" in method or "boxcox" in method else 1e-9


def test_cases_cover_every_operation():
    pipelines = map(parse_pipeline, INVERTIBLE + LOSSY)
    tested_names = {operation.name for pipeline in pipelines for operation in pipeline}
    assert tested_names == OPERATION_SPECS.keys() - {"rank"}  # it requires over, and so a table


@pytest.mark.parametrize("method", INVERTIBLE + LOSSY)
def test_pipeline_matches_reference_for_arrays_and_files(write, tmp_path, method):
    train = generate_matrix()
    test = generate_matrix(50, seed=1)
    expected = reference.apply_method(method, train, test)
    assert_allclose(ss.fit(train, method).transform(test), expected, atol=get_tolerance(method))

    def write_matrix(matrix, name):
        columns = {f"x{i}": pa.array(x, from_pandas=True) for i, x in enumerate(matrix.T)}
        return write(columns, name, row_group_size=250)

    ss.fit(write_matrix(train, "train"), method).save(tmp_path / "scaler")
    ss.load(tmp_path / "scaler").transform_files(write_matrix(test, "later"), tmp_path / "out")
    result = pl.read_parquet(tmp_path / "out")
    assert_allclose(result.to_numpy(), expected, atol=get_tolerance(method))
    assert result.null_count().row(0) == tuple(np.isnan(expected).sum(axis=0))


@pytest.mark.parametrize("method", INVERTIBLE)
def test_inverse_restores_training_data(method):
    train = generate_matrix()
    scaler = ss.fit(train, method)
    assert_allclose(scaler.inverse_transform(scaler.transform(train)), train, rtol=1e-8)


@pytest.mark.parametrize("method", INVERTIBLE + LOSSY)
@pytest.mark.parametrize("as_vector", [False, True])
def test_grouped_fit_matches_separate_fits(write, tmp_path, method, as_vector):
    matrix = generate_matrix()
    keys = np.random.default_rng(2).choice(3, 600, p=[0.1, 0.3, 0.6])
    columns = {f"x{i}": x for i, x in enumerate(matrix.T)}
    if as_vector:
        columns = {"x": pa.FixedSizeListArray.from_arrays(matrix.ravel(), 3)}
    source = write(columns | {"key": keys})
    ss.scale(source, tmp_path / "out", {"x*": method}, by="key")
    result = pl.read_parquet(tmp_path / "out")
    assert result.equals(ss.load(tmp_path / "out.scaler.json").transform(pl.read_parquet(source)))
    actual = result["x"].to_numpy() if as_vector else result.drop("key").to_numpy()
    for key in range(3):
        expected = reference.apply_method(method, matrix[keys == key], matrix[keys == key])
        assert_allclose(actual[keys == key], expected, atol=get_tolerance(method))


@pytest.mark.parametrize("method", ["quantile", "power"])
def test_many_groups_are_fitted_in_batches(method):
    rng = np.random.default_rng(0)
    sizes = np.r_[np.full(599, 20), 2000]
    frame = pl.DataFrame(
        {"key": np.repeat(np.arange(600), sizes), "x": rng.gamma(2, 1, sizes.sum())}
    )
    result = ss.fit(frame, method, by="key").transform(frame)
    for key in (0, 333, 598, 599):
        group_values = frame.filter(key=key).select("x").to_numpy()
        actual = result.filter(key=key).select("x").to_numpy()
        assert_allclose(
            actual,
            reference.apply_method(method, group_values, group_values),
            atol=get_tolerance(method),
        )


@pytest.mark.parametrize(
    ("method", "group_count", "message"),
    [("power", 20_001, "20,000"), ("quantile", 30_000, r"quantile\(n=666\)")],
)
def test_too_many_groups_error_names_the_limit(method, group_count, message):
    keys = np.append(np.arange(group_count), np.zeros(1000, int))  # one group needs all 1,000 knots
    frame = pl.DataFrame({"key": keys, "x": np.ones(len(keys))})
    with pytest.raises(ss.DataError, match=message):
        ss.fit(frame, method, by="key")


ONE_PASS = [
    "fill(0) | log1p | standard",
    "fill(mean) | standard | squash(3)",
    "clip(1, 5) | asinh | fill(mean) | minmax",
    "l2 | standard",
]


@pytest.mark.parametrize("method", ONE_PASS)
def test_stateless_operations_need_no_extra_pass_and_merge(method):
    train = generate_matrix()
    with mock.patch.object(fit, "run_later_pass", side_effect=AssertionError):
        expected = ss.fit(train, method).transform(train)
        first = ss.fit(train[:99], method)
        second = ss.fit(train[99:], method)
    for merged in (ss.merge(first, second), first.update(train[99:])):
        assert_allclose(merged.transform(train), expected, atol=1e-12)


def test_merge_fills_absent_column_as_fit_does(write):
    parts = write({"x": [1.0, 2], "y": [4.0, 8]}, "a"), write({"x": [3.0, 4]}, "b")
    merged = ss.merge(*(ss.fit(part, "fill(2) | standard") for part in parts))
    assert merged.transform({"x": 0, "y": 4.0})["y"] == 0
    assert merged.stats.equals(ss.fit(list(parts), "fill(2) | standard").stats)


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("log | mad", "mad requires exact quantiles"),
        ("fill(median)", r"fill\(median\) requires exact quantiles"),
        ("boxcox", "boxcox requires a likelihood"),
        ("standard | asinh | minmax", "minmax requires the moments of the output of standard"),
    ],
)
def test_unmergeable_pipeline_error_gives_the_reason(method, reason):
    with pytest.raises(ss.OptionError, match=reason):
        ss.fit(generate_matrix(), method).update(generate_matrix())


@pytest.mark.parametrize("method", ["fill(0) | standard", "fill(mean) | log | standard"])
def test_filled_values_keep_their_weights(write, method):
    train = generate_matrix()
    weights = np.random.default_rng(3).integers(0, 4, 600).astype(float)
    columns = {f"x{i}": pa.array(x, from_pandas=True) for i, x in enumerate(train.T)}
    scaler = ss.fit(write(columns | {"w": weights}), method, weights="w")
    assert_allclose(scaler.transform(train), reference.apply_method(method, train, train, weights))


def test_fill_replaces_sentinels(scaled):
    assert scaled([1, None, -999, 3], method="fill(mean)", missing_values=-999) == [1, 2, 2, 3]


def test_null_vector_is_filled_in_fit_and_transform(scaled):
    lists = [[1.0, None], None, [2.0, 6.0]]
    result = scaled(lists, method="fill(0) | max", columns="x")
    assert result == [[0.5, 0], [0, 0], [1, 1]]


def test_ragged_lists_support_stateless_operations(scaled):
    result = scaled([[3, None], None, []], method="fill(4) | l2", columns="x")
    assert result == [[0.6, 0.8], None, []]


@pytest.mark.parametrize(
    ("method", "value"),
    [("log", 0), ("log1p", -1), ("boxcox", -2), ("fill(0) | log", None), ("minmax | log", 1)],
)
def test_fit_outside_domain_raises_and_suggests_clip(method, value):
    with pytest.raises(ss.DataError, match=r"column 'x' gives \w+ the value .*clip\(low="):
        ss.fit(pa.table({"x": [value, 1.5, 4]}), method)


@pytest.mark.parametrize("value", [0.0, -math.inf])
def test_transform_outside_domain_raises(write, tmp_path, value):
    scaler = ss.fit(np.array([1.0, 2]), "log | standard")
    with pytest.raises(ss.DataError, match="column '0' gives log"):
        scaler.transform({"0": value})
    with pytest.raises(ss.DataError, match="column '0' gives log"):
        scaler.transform_files(write({"0": [1, value] * 99}), tmp_path / "out")


def test_unused_dictionary_entry_outside_domain_is_ignored(write, tmp_path):
    column = pa.DictionaryArray.from_arrays(pa.array([1, 2] * 99), pa.array([-5.0, 1, math.e]))
    ss.scale(write({"x": column}, store_schema=False), tmp_path / "out", "log")
    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [0, 1] * 99


def test_infinity_raises_only_if_it_reaches_the_statistics(scaled):
    assert scaled([0, -math.inf, math.inf, 1e300], method="squash(3)") == [0, -3, 3, 3]
    assert scaled([0, math.inf], method="clip(high=4) | standard") == [-1, 1]
    with pytest.raises(ss.DataError, match=r"'x'.*infinit"):
        scaled([0, math.inf], method="clip(low=0) | standard")


def test_skipped_infinity_is_excluded_from_later_statistics(scaled):
    method = "winsorize(0, 1) | fill(5) | mean"
    assert scaled([0, 1, None, math.inf], method=method, on_inf="skip") == [-0.4, -0.2, 0.6, -0.2]


@pytest.mark.parametrize(
    ("method", "sign", "input_value"), [("power", 1, 30), ("power", -1, -30), ("squash(2)", 1, 2.5)]
)
def test_inverse_past_asymptote_is_infinite_and_counted(write, tmp_path, method, sign, input_value):
    scaler = ss.fit(sign * np.random.default_rng(0).lognormal(size=999), method)
    report = scaler.inverse_transform_files(write({"0": [0, input_value] * 50}), tmp_path / "out")
    finite_result, infinite_result = pq.read_table(tmp_path / "out")["0"].to_pylist()[:2]
    assert scaler.transform(np.array([finite_result]))[0] == approx(0, abs=1e-9)
    assert (infinite_result, report.columns["0"].infinite) == (sign * math.inf, 50)


def test_norm_spans_the_columns_of_one_pattern():
    frame = pl.DataFrame({"a1": [3.0], "b1": [1.0], "a2": [4.0], "b2": [3.0], "c": [7.0]})
    scaler = ss.fit(frame, {"a*": "l2", "b*": "l1"})
    expected = {"a1": 0.6, "b1": 0.25, "a2": 0.8, "b2": 0.75, "c": 0}
    for result in (scaler.transform(frame), scaler.transform(frame.lazy()).collect()):
        assert result.row(0, named=True) == expected
    assert scaler.transform(frame.to_pandas()).iloc[0].to_dict() == expected
    assert scaler.transform(frame.row(0, named=True)) == expected
    with pytest.raises(ss.OptionError, match="'a1', 'a2'"):
        scaler.transform(frame, columns="a1")
    with pytest.raises(ss.OptionError, match="l1 and l2"):
        scaler.inverse_transform(frame)
    with pytest.raises(ss.DataError, match="'c'"):
        ss.fit(frame, {"c": "l2"})


def test_float16_is_rounded_once_and_overflow_raises():
    float16_values = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(float)
    ties = (float16_values[1:] + float16_values[:-1]) / 2
    exact = np.r_[float16_values, ties, np.nextafter(ties, 0), -np.nextafter(ties, 1e9), 65519.99]
    scaler = ss.fit(exact, "affine(0, 1)", dtype="float16")
    assert scaler.transform(exact).tobytes() == exact.astype(np.float16).tobytes()
    with pytest.raises(ss.DataError, match=r"'0'.*float16"):
        scaler.transform(np.array([65520.0]))
