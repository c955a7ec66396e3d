"""The Yeo-Johnson exponent from one pass, compared with scikit-learn's."""

import numpy as np
import pytest
from sklearn.preprocessing import PowerTransformer

import streamscale as ss
from streamscale.model.steps import Power

DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(3, 2, n),
    "negative": lambda rng, n: -rng.gamma(2, 30, n) - 1,
    "both_signs": lambda rng, n: rng.gamma(2, 30, n) - 20,
    "counts": lambda rng, n: rng.poisson(0.7, n).astype(float),
    "rare_binary": lambda rng, n: np.r_[1.0, rng.random(n - 1) < 0.02],
    "small": lambda rng, n: rng.beta(2, 30, n),
    "left_skew": lambda rng, n: 100 - rng.gamma(2, 3, n),
    "outlier": lambda rng, n: np.r_[rng.random(n - 1) / 100, 1e6],
    "heavy_tails": lambda rng, n: rng.standard_cauchy(n),
}


@pytest.mark.parametrize("row_count", [12, 20_000])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_power_matches_scikit_learn_and_inverts(write, distribution, row_count):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(row_count), row_count)
    scaler = ss.fit(write({"x": values}, row_group_size=3000), "power")
    oracle = PowerTransformer().fit(values[:, None])
    exponent = scaler._model.columns[0].plan.find_step(Power).exponent[0]
    assert exponent == pytest.approx(oracle.lambdas_[0], abs=1e-4)
    result = scaler.transform(values)
    np.testing.assert_allclose(result, oracle.transform(values[:, None])[:, 0], atol=1e-4)
    np.testing.assert_allclose(scaler.inverse_transform(result), values, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "values",
    [
        [1950, 1961, 1972, 1988, 1995, 1999, 2003, 2005, 2008, 2009],
        [2001, 2002, 2003, 2004, 2006, 2009, 2015, 2030, 2060],
        [-2009, -2008, -2005, -1999, -1950],
        [1e9, 1e9 + 1e-3, 1e9 + 5e-3],
        [1e-20, 2e-20, 9e-20],
        [1e100, 1e150, 1e200],
    ],
)
def test_power_is_increasing_and_standardized_on_ill_conditioned_values(scaled, values):
    result = np.array(scaled([float(value) for value in values], method="power"))
    assert (np.diff(result) > 0).all()
    assert (result.mean(), result.std()) == pytest.approx((0, 1), abs=1e-9)


def test_power_maps_constant_column_to_zero(scaled):
    assert scaled([4.2] * 3, method="power") == [0, 0, 0]


def test_power_does_not_depend_on_row_order():
    rng = np.random.default_rng(0)
    matrix = np.column_stack([draw(rng, 5000) for draw in DISTRIBUTIONS.values()])
    expected = ss.fit(matrix, "power").transform(matrix)
    actual = ss.fit(matrix[::-1], "power").transform(matrix)
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)


def test_power_of_groups_does_not_depend_on_memory_budget(write, tune):
    rng = np.random.default_rng(0)
    path = write({"g": rng.integers(0, 5, 2000), "x": rng.lognormal(size=2000)})
    expected = ss.fit(path, "power", by="g")
    tune(accumulator_budget_bytes=100_000)  # two groups per pass
    assert ss.fit(path, "power", by="g") == expected
