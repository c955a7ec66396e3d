"""What a scaler's sketches add to a check: changes of shape, and seasonal variation."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.diagnostics.drift.scalers import (
    get_drifted_columns,
    get_finding_categories,
    remove_sketches,
)

DISTRIBUTIONS = {
    "counts": lambda rng, n: np.floor(rng.lognormal(1, 2, n)),
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "pareto": lambda rng, n: rng.pareto(0.7, n) + 1,
    "offset": lambda rng, n: 1e9 + rng.standard_cauchy(n) / 1000,
    "years": lambda rng, n: rng.integers(1990, 2025, n).astype(float),
}
CORRUPTIONS = {
    "zeroed": lambda x: x * 0,
    "stuck": lambda x: x * 0 + x.median(),
    "tripled": lambda x: x * 3,
}


@pytest.fixture
def rng():
    return np.random.default_rng(61)


def draw_frame(rng, row_count):
    return pl.DataFrame({name: draw(rng, row_count) for name, draw in DISTRIBUTIONS.items()})


def draw_day(rng, index, row_count=1000):
    """Return one day of data whose distribution has a period of 60 days."""
    season = np.sin(2 * np.pi * index / 60) + rng.normal(0, 0.1)
    temperature = rng.normal(12 + 9 * season, 3 + season, row_count)
    temperature[rng.random(row_count) < 0.15 + 0.1 * season] = np.nan
    sales = np.floor(rng.lognormal(1 + 0.4 * season, 2, row_count))
    store = rng.integers(0, 3, row_count)
    return pl.DataFrame({"temperature": temperature + 2 * store, "sales": sales, "store": store})


@pytest.mark.parametrize("file_count", [1, 100])
def test_thousand_rows_detect_broken_column_of_any_distribution(rng, write, tmp_path, file_count):
    for index in range(file_count):
        write(draw_frame(rng, 100_000 // file_count).to_arrow(), f"in/{index}.parquet")
    scaler = ss.fit(tmp_path / "in")
    for name in DISTRIBUTIONS:
        new = draw_frame(rng, 1000)
        assert not scaler.check(new)
        for corrupt in CORRUPTIONS.values():
            assert get_drifted_columns(scaler.check(new.with_columns(corrupt(pl.col(name))))) == {
                name
            }


def test_shape_finding_describes_change(rng):
    scaler = ss.fit(DISTRIBUTIONS["counts"](rng, 100_000))
    new = DISTRIBUTIONS["counts"](rng, 1000)
    (finding,) = scaler.check(new * 0).findings
    assert (finding.kind, finding.message) == ("shape", "it is stuck at 0")
    assert finding.value == pytest.approx(0.69, abs=0.03)
    drift = scaler.check(new * 3, max_outside=1, max_shift=99, max_spread=99, max_shape=0.1)
    assert "of values are at or above" in str(drift)
    assert drift.columns["0"].shape == pytest.approx(0.21, abs=0.05)
    assert not scaler.check(new * 0, max_shape=1)
    assert not remove_sketches(scaler).check(new * 0)


def test_mostly_zero_column_is_detected_when_all_zero(rng):
    old = (rng.random(50_000) < 0.03) * rng.lognormal(0, 3, 50_000)
    assert "stuck at 0" in str(ss.fit(old).check(np.zeros(1000)))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_shape_false_alarm_rate_is_below_significance(rng, name):
    alarm_count = 0
    for _ in range(50):
        old, new = (DISTRIBUTIONS[name](rng, int(10 ** rng.uniform(0.5, 4.3))) for _ in range(2))
        alarm_count += ss.fit(old).check(new, max_shape=0, significance=0.2).drifted
    assert alarm_count <= 5


def test_float32_rounding_of_frequent_values_is_not_drift(rng):
    old = rng.choice([0.1, 0.3, 0.7], 5000)
    assert ss.fit(old).check(old.astype(np.float32)).columns["0"].shape < 0.02


def test_grouped_shape_detects_constant_column_and_ignores_mix(rng):
    def draw_stores(sizes):
        keys = np.repeat([0, 1], sizes)
        return pl.DataFrame(
            {"g": keys, "x": DISTRIBUTIONS["counts"](rng, len(keys)) * (1 + 50 * keys)}
        )

    scaler = ss.fit(draw_stores([20_000, 20_000]), by="g")
    assert not scaler.check(draw_stores([50, 3000]))
    assert scaler.check(draw_stores([500, 500]).with_columns(x=0))


@pytest.mark.parametrize("fit_mode", ["fit", "update", "merge", "by"])
def test_day_is_drift_only_beyond_range_of_training_days(rng, write, tmp_path, fit_mode):
    paths = [write(draw_day(rng, n).to_arrow(), f"in/day={n}/0.parquet") for n in range(60)]
    options = {"columns": ["temperature", "sales"], "by": "store" if fit_mode == "by" else None}
    if fit_mode == "update":
        scaler = ss.fit(paths[0], **options)
        for path in paths[1:]:
            scaler = scaler.update(path)
    elif fit_mode == "merge":
        scaler = ss.merge(*(ss.fit(paths[start::3], **options) for start in range(3)))
    else:
        scaler = ss.fit(tmp_path / "in", **options)
    assert sum(remove_sketches(scaler).check(path).drifted for path in paths[::3]) > 10
    assert not any(scaler.check(path) for path in paths)
    assert not any(scaler.check(draw_day(rng, n, 3000), max_outside=0.05) for n in range(0, 60, 3))
    assert not scaler.check(paths[:20])

    spring = draw_day(rng, 0)
    summer = draw_day(rng, 15)
    for name, broken in [
        ("sales", spring.with_columns(sales=0)),
        ("sales", summer.with_columns(pl.col("sales") * 3)),
        ("temperature", spring.with_columns(temperature=pl.col("temperature") * 0 + 12)),
        ("temperature", summer.with_columns(pl.col("temperature") + 8)),
        (
            "temperature",
            spring.with_columns(temperature=pl.when(pl.col("sales") > 3).then("temperature")),
        ),
    ]:
        assert get_drifted_columns(scaler.check(broken, max_outside=1)) == {name}


def test_training_files_that_span_several_tasks_are_not_drift(rng, write, tmp_path):
    days = (draw_day(rng, 12 * n, 400_000).to_arrow() for n in range(5))
    write_options = {"row_group_size": 50_000, "use_dictionary": False, "compression": "none"}
    paths = [write(table, f"in/{n}.parquet", **write_options) for n, table in enumerate(days)]
    scaler = ss.fit(tmp_path / "in")
    assert not any(map(scaler.check, paths))
    assert get_drifted_columns(scaler.check(draw_day(rng, 0).with_columns(sales=0))) == {"sales"}


def test_single_group_files_do_not_count_as_seasonal_variation(rng, write, tmp_path):
    for store in range(9):
        write({"x": rng.normal(5 * store, 1, 500)}, f"in/store={store}/0.parquet")
    new = pl.DataFrame({"store": 4, "x": rng.normal(21, 1, 500)})
    assert "shift" in get_finding_categories(ss.fit(tmp_path / "in", by="store").check(new))


def test_scaler_without_sketches_merges_and_checks_moments(rng):
    old = remove_sketches(ss.fit(rng.normal(size=5000)))
    merged = ss.merge(old, ss.fit(rng.normal(3, 1, 50)))
    assert merged.check(rng.normal(size=1000)).columns["0"].shape is None
    assert not merged.check(rng.normal(size=1000))
    assert merged.check(rng.normal(1, 1, 1000))


def test_scaled_label_may_be_absent(rng):
    frame = draw_frame(rng, 500).select("normal", "years", y="normal")
    scaler = ss.fit(frame, {"y": "standard"}, label="y")
    for new in (frame.drop("y"), frame.drop("y").to_numpy()):
        drift = scaler.check(new)
        assert list(drift.columns) == scaler.columns
        assert not drift
    assert get_drifted_columns(scaler.check(frame.with_columns(pl.col("y") + 9))) == {"y"}
    assert get_drifted_columns(scaler.check(frame.drop("y"), columns="y")) == {"y"}
