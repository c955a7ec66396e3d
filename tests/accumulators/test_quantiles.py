"""Exact quantiles: their values, their number of passes, and their memory."""

import itertools
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import QuantileTransformer, RobustScaler

import streamscale as ss
from streamscale.fitting import later_passes
from streamscale.model.steps import Affine, QuantileCurve
from streamscale.tuning import get_tuning, override_tuning
from tests.oracles import fit_peer

DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.sort(rng.lognormal(0, 3, n)),
    "many_ties": lambda rng, n: rng.zipf(2, n).astype(float),
    "huge_outlier": lambda rng, n: np.r_[rng.normal(size=n - 1), 1e150],
    "large_offset": lambda rng, n: 1e12 + rng.random(n),
    "every_magnitude": lambda rng, n: rng.choice([-1, 1], n) * 10 ** rng.uniform(-300, 300, n),
    "adjacent_floats": lambda rng, n: np.r_[
        -1e300, 1 + rng.integers(0, 9000, n - 2) * 2.0**-52, 1e300
    ],
    "signed_zeros": lambda rng, n: rng.choice([-0.0, 0.0, 5e-324, -1.0], n),
}


def get_knots(scaler, column_index=0):
    return scaler._model.columns[column_index].plan.find_step(QuantileCurve).knots[0]


def compute_expected_knots(values, knot_count=1000):
    return np.nanpercentile(values, np.linspace(0, 1, min(knot_count, len(values))) * 100)


@pytest.fixture
def later_pass_counts(monkeypatch):
    """Count the passes after the first by column name, and assert that each is within budget."""
    counts = Counter()
    run_pass = later_passes.run_pass

    def run_counted_pass(dataset, scan, create_accumulator, accumulator_bytes, *args, **kwargs):
        counts.update(plan.name for plan in scan.plans)
        assert accumulator_bytes <= get_tuning().accumulator_budget_bytes
        return run_pass(dataset, scan, create_accumulator, accumulator_bytes, *args, **kwargs)

    monkeypatch.setattr(later_passes, "run_pass", run_counted_pass)
    return counts


@given(
    distribution=st.sampled_from(sorted(DISTRIBUTIONS)),
    row_count=st.integers(3, 30_000),
    knot_count=st.integers(2, 40),
    seed=st.integers(0, 99),
)
def test_quantiles_match_numpy_with_minimal_memory(distribution, row_count, knot_count, seed):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(seed), row_count)
    with override_tuning(accumulator_budget_bytes=1):
        scaler = ss.fit(values, "quantile", n_quantiles=knot_count)
    np.testing.assert_array_equal(get_knots(scaler), compute_expected_knots(values, knot_count))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_pass_count_is_bounded_for_any_distribution(distribution, later_pass_counts):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(0), 4_000_000)
    scaler = ss.fit(values, "robust")
    low, median, high = np.percentile(values, [25, 50, 75])
    assert scaler.stats.select("offset", "scale").row(0) == (median, high - low or 1)
    assert 1 <= later_pass_counts["0"] <= 6


@pytest.mark.parametrize(
    ("method", "prepare"),
    [("robust", np.copy), ("clip(low=0) | robust", lambda x: np.maximum(x, 0))],
)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_bracketed_quantiles_take_one_pass(distribution, method, prepare, write, later_pass_counts):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(0), 300_000)
    values[10:20] = [np.nan, -np.inf] * 5
    path = write({"x": values}, row_group_size=20_000)
    with override_tuning(accumulator_budget_bytes=400_000, min_fit_task_bytes=1):
        scaler = ss.fit(path, method, on_inf="skip")
    prepared = prepare(values)
    offset = scaler._model.columns[0].plan.find_step(Affine).offset[0]
    assert offset == np.quantile(prepared[np.isfinite(prepared)], 0.5)
    assert later_pass_counts["x"] <= 1


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_quantiles_are_exact_when_brackets_miss(distribution, write):
    vectors = DISTRIBUTIONS[distribution](np.random.default_rng(1), 400_000).reshape(-1, 4)
    path = write(pl.DataFrame({"x": vectors}).to_arrow(), row_group_size=9000)
    with override_tuning(bracket_standard_errors=0, min_fit_task_bytes=1):
        scaler = ss.fit(path, "robust(scale=False)", columns="x")
    np.testing.assert_array_equal(scaler.stats["offset"], np.quantile(vectors, 0.5, axis=0))


def test_thousand_columns_stay_within_memory_budget(later_pass_counts):
    matrix = np.random.default_rng(0).normal(size=(9000, 1000))
    scaler = ss.fit(matrix, "quantile", columns="*")  # otherwise they are fitted as one vector
    for index in (0, 500, 999):
        expected = compute_expected_knots(matrix[:, index])
        np.testing.assert_array_equal(get_knots(scaler, index), expected)
    assert max(later_pass_counts.values()) <= 2


def test_moment_methods_take_one_pass(later_pass_counts):
    ss.fit(np.eye(5), dict(enumerate(["standard", "minmax", "max", "mean", "maxabs"])), clip=True)
    assert not later_pass_counts


def test_sorted_files_give_exact_quartiles(write, tmp_path):
    for index in range(10):
        write({"x": range(10 * index + 1, 10 * index + 11)}, f"in/{index}.parquet")
    knots = get_knots(ss.fit(tmp_path / "in", "quantile", n_quantiles=5))
    assert knots.tolist() == [1, 25.75, 50.5, 75.25, 100]
    assert ss.fit(tmp_path / "in", "robust").stats.select("offset", "scale").row(0) == (50.5, 49.5)


def test_quantiles_of_mostly_zero_column_are_exact(write):
    rng = np.random.default_rng(0)
    values = np.zeros(10_000_000)
    values[rng.choice(len(values), 10_000, replace=False)] = rng.lognormal(size=10_000)
    knots = get_knots(ss.fit(write({"x": values}), "quantile", n_quantiles=5000))
    np.testing.assert_array_equal(knots, compute_expected_knots(np.sort(values), 5000))
    assert np.count_nonzero(knots) == 5


@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        ({"method": "robust", "quantile_range": (10, 90)}, RobustScaler(quantile_range=(10, 90))),
        ({"method": "quantile"}, QuantileTransformer(subsample=None)),
        (
            {"method": "quantile", "n_quantiles": 50, "output_distribution": "normal"},
            QuantileTransformer(n_quantiles=50, output_distribution="normal", subsample=None),
        ),
    ],
)
def test_transform_and_inverse_match_scikit_learn_with_ties(write, options, oracle):
    rng = np.random.default_rng(0)

    def draw_matrix(scale):
        return np.c_[rng.normal(0, scale, 5000), rng.poisson(2 * scale, 5000), np.ones(5000)]

    train = draw_matrix(1)
    test = draw_matrix(2)
    train[::7, 0] = np.nan
    scaler = ss.fit(write(dict(zip("abc", train.T, strict=True)), row_group_size=900), **options)
    expected = fit_peer(oracle, train).transform(test)
    np.testing.assert_allclose(scaler.transform(test), expected, atol=1e-9)
    np.testing.assert_allclose(
        scaler.inverse_transform(expected), oracle.inverse_transform(expected), atol=1e-6
    )


@pytest.mark.parametrize("method", ["standard", "minmax", "robust", "quantile", "power"])
def test_winsorize_matches_fit_on_clipped_values(method):
    values = np.random.default_rng(0).standard_t(2, 3000)
    clipped = np.clip(values, *np.quantile(values, [0.05, 0.9]))
    scaler = ss.fit(np.r_[values, np.inf], method, winsorize=(0.05, 0.9), on_inf="skip")
    expected = ss.fit(clipped, method, n_quantiles=None).transform(clipped)
    np.testing.assert_allclose(scaler.transform(values), expected, atol=1e-6)


def test_query_that_changes_between_passes_is_rejected():
    factors = itertools.count(1)
    query = pl.LazyFrame({"x": np.arange(999.0)}).map_batches(lambda frame: frame * next(factors))
    with pytest.raises(ss.DataError, match="quantiles"):
        ss.fit(query, "robust")
