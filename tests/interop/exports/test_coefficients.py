"""The oracle is least squares on the raw_coef data, which no scaling can change."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import streamscale as ss
from streamscale.errors import ColumnError, DataError, OptionError, UnsupportedError

LINEAR_OPTIONS = [
    {"method": method} for method in ("standard", "minmax", "max", "mean", "maxabs", "robust")
]
LINEAR_OPTIONS += [{"feature_range": (-2, 5)}, {"method": {"a": "minmax", "y": "robust"}}]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    a = rng.normal(2000, 500, 200)
    b = rng.integers(1, 6, 200)
    noise = rng.normal(size=(2, 200))
    flag = rng.random(200) < 0.5
    y = 3 * a - 40 * b + 9 * flag + 7 + noise[0]
    z = a / 10 + b + noise[1]
    return pl.DataFrame({"a": a, "y": y, "b": b, "z": z, "flag": flag})


def fit_least_squares(frame, features, target):
    model = LinearRegression().fit(frame[features].to_numpy(), frame[target].to_numpy())
    return model.coef_, model.intercept_


def assert_same_model(actual, expected):
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert np.shape(actual_part) == np.shape(expected_part)
        assert_allclose(actual_part, expected_part, rtol=1e-7)


@pytest.mark.parametrize("options", LINEAR_OPTIONS, ids=str)
@pytest.mark.parametrize("target", ["y", ["y"], ["z", "y"]], ids=str)
def test_scaled_features_and_target_match_raw_fit(data, options, target):
    scaler = ss.fit(data, **options)
    scaled_fit = fit_least_squares(scaler.transform(data), ["b", "a"], target)
    actual = scaler.unscale_coefficients(*scaled_fit, columns=["b", "a"], target=target)
    assert_same_model(actual, fit_least_squares(data, ["b", "a"], target))


@pytest.mark.parametrize("target", ["y", ["y", "z"]], ids=str)
def test_positional_coefficients_follow_scaler_columns(data, target):
    scaler = ss.fit(data, exclude=["y", "z"])
    scaled_fit = fit_least_squares(scaler.transform(data), ["a", "b"], target)
    assert_same_model(
        scaler.unscale_coefficients(*scaled_fit), fit_least_squares(data, ["a", "b"], target)
    )


def test_target_is_excluded_from_default_features(data):
    scaler = ss.fit(data, exclude="z")
    scaled_fit = fit_least_squares(scaler.transform(data), ["a", "b"], "y")
    actual = scaler.unscale_coefficients(*scaled_fit, target="y")
    assert_same_model(actual, fit_least_squares(data, ["a", "b"], "y"))
    assert type(actual[1]) is float


@pytest.mark.parametrize(
    ("build_container", "target"),
    [
        (lambda coef: {"b": coef[0], "a": coef[1]}, "y"),
        (lambda coef: {"b": coef[:, 0], "a": coef[:, 1]}, ["y", "z"]),
        (lambda coef: pd.Series(coef, ["b", "a"]), "y"),
        (lambda coef: pd.DataFrame(coef, ["y", "z"], ["b", "a"]), ["y", "z"]),
        (lambda coef: pl.DataFrame(coef, ["b", "a"], orient="row"), ["y", "z"]),
    ],
)
def test_named_coefficients_match_by_name_and_keep_their_type(data, build_container, target):
    scaler = ss.fit(data)
    coef, intercept = fit_least_squares(scaler.transform(data), ["b", "a"], target)
    actual, bias = scaler.unscale_coefficients(build_container(coef), intercept, target=target)
    raw_coef, raw_bias = fit_least_squares(data, ["b", "a"], target)
    assert type(actual) is type(build_container(raw_coef))
    assert_same_model(
        [actual["a"], actual["b"], bias], [raw_coef[..., 1], raw_coef[..., 0], raw_bias]
    )


def test_unscaled_features_keep_their_units(data):
    scaler = ss.fit(data)
    features = ["flag", "a", "odd"]
    extended_data = data.with_columns(odd=pl.col("b") % 2)
    scaled_fit = fit_least_squares(scaler.transform(extended_data), features, "y")
    actual = scaler.unscale_coefficients(*scaled_fit, columns=features, target="y", unscaled="odd")
    assert_same_model(actual, fit_least_squares(extended_data, features, "y"))


def test_vector_has_one_coefficient_per_position(data):
    scaler = ss.fit(data.select(v=pl.concat_list("a", "b"), z="z"), columns=["v", "z"])
    coef, intercept = fit_least_squares(
        ss.fit(data, exclude="y").transform(data), ["a", "b", "z"], "y"
    )
    expected = fit_least_squares(data, ["a", "b", "z"], "y")
    assert_same_model(scaler.unscale_coefficients(coef, intercept), expected)
    named_coef, _ = scaler.unscale_coefficients({"z": coef[2], "v": coef[:2]})
    assert_allclose([*named_coef["v"], named_coef["z"]], expected[0], rtol=1e-7)


def test_grouped_scaler_requires_known_group(data):
    scaler = ss.fit(data, by="b")
    rows = data.filter(b=3)
    scaled_fit = fit_least_squares(scaler.transform(rows), ["a"], "y")
    actual = scaler.unscale_coefficients(*scaled_fit, columns="a", target="y", group={"b": 3})
    assert_same_model(actual, fit_least_squares(rows, ["a"], "y"))
    with pytest.raises(OptionError, match="group="):
        scaler.unscale_coefficients(*scaled_fit, columns="a")
    with pytest.raises(DataError, match="b='9'"):
        scaler.unscale_coefficients(*scaled_fit, columns="a", group={"b": 9})


@pytest.mark.parametrize(
    "options",
    [{"method": "quantile"}, {"method": "power"}, {"clip": True}, {"winsorize": (0.1, 0.9)}],
    ids=str,
)
def test_nonlinear_feature_raises(data, options):
    with pytest.raises(OptionError, match=r"'a' .*not linear"):
        ss.fit(data, **options).unscale_coefficients({"a": 1.0})


def test_unused_columns_may_be_nonlinear(data):
    scaler = ss.fit(data, method={"y": "power"})
    assert_allclose(scaler.unscale_coefficients({"a": 1.0})[0]["a"], 1 / data["a"].std(ddof=0))
    with pytest.raises(OptionError, match=r"power.*'y'"):
        scaler.unscale_coefficients({"a": 1.0}, target="y")


@pytest.mark.parametrize(
    ("arguments", "options", "error_class", "pattern"),
    [
        (([1, 2],), {}, DataError, "^coef.*4 coefficients"),
        (([1, 2, 3, 4], [1, 2]), {}, DataError, "^intercept"),
        (([1, 2],), {"target": ["y", "z"]}, DataError, "^target.*2 outputs"),
        (({"flagg": 1},), {}, ColumnError, "did you mean 'flag'"),
        (({"a": 1, "b": [1, 2]},), {}, DataError, "^coef.*'b'"),
        (({"a": 1},), {"columns": "a"}, OptionError, "^coef.*columns="),
        (([1],), {"columns": "a", "target": "w"}, ColumnError, "^target.*'w'"),
        (([],), {"columns": []}, OptionError, "features.*columns="),
        ((LinearRegression(),), {}, UnsupportedError, "^coef.*LinearRegression"),
        (([1],), {"colums": "a"}, UnsupportedError, "'colums'.*'columns'"),
    ],
)
def test_invalid_arguments_raise(data, arguments, options, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        ss.fit(data).unscale_coefficients(*arguments, **options)


def test_pipeline_with_fill_binary_column_and_label_is_linear():
    frame = pl.DataFrame({"x": [1, None, 9, 4], "flag": [0, 1, 1, 0], "y": [3, 5, 2, 9]})
    methods = {"x": "fill(mean) | standard | affine(1, -2) | minmax(-1, 1)", "y": "robust"}
    scaler = ss.fit(frame, methods, label="y")
    weights = np.array([2.0, 3.0])
    rows = frame.drop_nulls()[scaler.columns].to_numpy()
    coef, intercept = scaler.unscale_coefficients(weights, 1)
    assert_allclose(rows @ coef + intercept, scaler.transform(rows) @ weights + 1)
