"""The default thresholds pass fresh samples of the training distribution, and catch shifts."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.diagnostics.drift.scalers import get_drifted_columns, get_finding_categories

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: 1e9 + rng.normal(0, 1e-3, shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 2.5, shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "rare_binary": lambda rng, shape: (rng.random(shape) < 0.002).astype(float),
    "balanced_binary": lambda rng, shape: (rng.random(shape) < 0.5).astype(float),
    "mostly_zero": lambda rng, shape: (rng.random(shape) < 0.02) * rng.lognormal(0, 2, shape),
    "missing": lambda rng, shape: np.where(rng.random(shape) < 0.3, np.nan, rng.random(shape)),
}


@pytest.fixture
def rng():
    return np.random.default_rng(6)


def draw_mixed_matrix(rng, row_count, columns_per_distribution):
    return np.hstack(
        [draw(rng, (row_count, columns_per_distribution)) for draw in DISTRIBUTIONS.values()]
    )


@pytest.mark.parametrize(
    ("old_size", "new_size"), [(8, 3), (10, 3000), (40, 40), (3000, 1), (3000, 20), (2000, 2000)]
)
def test_fresh_sample_of_thousand_columns_passes(rng, old_size, new_size):
    scaler = ss.fit(draw_mixed_matrix(rng, old_size, 125))
    assert len(scaler.columns) == 1000
    assert scaler.check(draw_mixed_matrix(rng, new_size, 125)).findings == ()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_false_alarm_rate_is_below_significance(rng, distribution):
    draw = DISTRIBUTIONS[distribution]
    alarm_count = 0
    untested_alarm_count = 0
    for _ in range(60):
        old, new = (draw(rng, int(10 ** rng.uniform(1.2, 3.3))) for _ in range(2))
        scaler = ss.fit(old)
        alarm_count += scaler.check(new, significance=0.1).drifted
        untested_alarm_count += scaler.check(new, significance=1).drifted
    assert alarm_count <= 6 < untested_alarm_count


@pytest.mark.parametrize(
    ("change", "row_count", "category"),
    [
        (lambda x: x + 0.5, 300, "shift"),
        (lambda x: x - 1, 100, "shift"),
        (lambda x: x + 3, 20, "shift"),
        (lambda x: x * 2, 300, "spread"),
        (lambda x: x / 2, 1000, "spread"),
        (lambda x: x * 0, 300, "spread"),
        (lambda x: x * 1000, 3, "outside"),
        (lambda x: x + 1e6, 1, "outside"),
        (lambda x: np.where(np.arange(len(x)) % 5, x, np.nan), 100, "missing"),
        (lambda x: np.where(np.arange(len(x)) % 1000, x, -9999), 10_000, "spread"),
    ],
)
def test_change_is_reported_only_in_its_column(rng, change, row_count, category):
    scaler = ss.fit(rng.normal(size=(10_000, 10)))
    for _ in range(10):
        new = rng.normal(size=(row_count, 10))
        new[:, 3] = change(new[:, 3])
        drift = scaler.check(new)
        assert category in get_finding_categories(drift)
        assert get_drifted_columns(drift) == {"3"}


def test_one_shifted_column_is_detected_among_thousand(rng):
    scaler = ss.fit(draw_mixed_matrix(rng, 2000, 125))
    new = draw_mixed_matrix(rng, 1000, 125)
    new[:, 77] += 0.5
    assert get_drifted_columns(scaler.check(new)) == {"77"}


def test_doubled_skewed_values_and_changed_binary_rate_are_detected(rng):
    def draw_data(factor, rate):
        return np.column_stack([factor * rng.lognormal(size=20_000), rng.random(20_000) < rate])

    drift = ss.fit(draw_data(1, 0.002)).check(draw_data(2, 0.02))
    assert get_drifted_columns(drift) == {"0", "1"}


def test_significant_change_below_threshold_passes(rng):
    scaler = ss.fit(rng.normal(size=500_000))
    new = rng.normal(0.05, 1.05, 500_000)
    assert not scaler.check(new)
    assert get_finding_categories(scaler.check(new, max_shift=0.01, max_spread=1.01)) == {
        "shift",
        "spread",
    }


def test_single_outlier_does_not_mask_shift(rng):
    new = rng.normal(1, 1, 2000)
    new[0] = 1000
    assert "shift" in get_finding_categories(ss.fit(rng.normal(size=2000)).check(new))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("group_count", "old_size", "new_size"), [(5, 5000, 500), (3000, 30_000, 60_000)]
)
def test_fresh_sample_of_groups_passes(rng, distribution, group_count, old_size, new_size):
    def draw_data(row_count):
        keys = (group_count * rng.random(row_count) ** 2).astype(int)
        return pl.DataFrame(
            {"g": keys, "x": DISTRIBUTIONS[distribution](rng, row_count) * (keys + 1) + keys}
        )

    scaler = ss.fit(draw_data(old_size), by="g", on_unseen="global")
    assert scaler.check(draw_data(new_size)).findings == ()


@pytest.mark.parametrize(("old_size", "new_size"), [(5000, 10), (50, 5000), (3000, 3000)])
def test_fresh_sample_with_skewed_weights_passes(rng, old_size, new_size):
    def draw_data(row_count):
        return pl.DataFrame(draw_mixed_matrix(rng, row_count, 10)).with_columns(
            w=rng.lognormal(0, 2, row_count)
        )

    assert ss.fit(draw_data(old_size), weights="w").check(draw_data(new_size)).findings == ()


@pytest.mark.parametrize("method", ["standard", "l2"])
def test_fresh_sample_of_correlated_vectors_passes(rng, method):
    def draw_data(row_count):
        return pl.DataFrame(
            {"v": rng.normal(size=(row_count, 1)) + rng.normal(0, 0.1, (row_count, 768))}
        )

    scaler = ss.fit(draw_data(500), columns="v", method=method)
    assert not any(scaler.check(draw_data(row_count)) for row_count in (1, 5, 30, 500))
