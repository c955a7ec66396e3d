"""The accuracy, reproducibility and validation of histogram sketches."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.accumulators.sketches import MEAN
from streamscale.serialization import document
from tests.support import ROOT

DISTRIBUTIONS = {
    "offset": lambda rng, n: 1e9 + rng.normal(0, 1e-3, n),
    "years": lambda rng, n: rng.integers(1990, 2025, n).astype(float),
    "counts": lambda rng, n: np.floor(rng.lognormal(1, 2, n)),
    "sorted": lambda rng, n: np.sort(rng.standard_cauchy(n)),
    "cycle": lambda rng, n: np.arange(n) % 64.0,
    "missing": lambda rng, n: np.where(rng.random(n) < 0.5, np.nan, rng.random(n)),
}


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def draw_frame(rng, row_count):
    return pl.DataFrame({name: draw(rng, row_count) for name, draw in DISTRIBUTIONS.items()})


def get_sketch(scaler, index=0):
    return scaler._model.columns[index].sketch[0]


def measure_error(scaler, frame, low="fractions", high="fractions"):
    """Return how far the true fraction below any edge lies outside the fields `low` to `high`."""
    errors = []
    for index, name in enumerate(scaler.columns):
        sketch = get_sketch(scaler, index)
        values = frame[name].drop_nulls().drop_nans().sort().to_numpy()
        expected = np.searchsorted(values, sketch["edges"]) / len(values)
        errors.append(np.maximum(sketch[low] - expected, expected - sketch[high]).max())
    return max(errors)


@pytest.mark.parametrize(("row_count", "tolerance"), [(2, 0), (4000, 1e-7), (300_000, 0.04)])
def test_fractions_match_frames_and_files(rng, write, row_count, tolerance):
    frame = draw_frame(rng, row_count)
    if row_count == 2:
        frame = frame.fill_nan(0.5)
    paths = [write(frame.to_arrow(), f"{on}.parquet", use_dictionary=on) for on in (True, False)]
    for source in (frame, *paths):
        scaler = ss.fit(source)
        assert measure_error(scaler, frame) <= tolerance
        assert get_sketch(scaler)["sample_size"] >= min(row_count, 2000)


def test_uneven_files_count_by_their_rows_on_any_executor(rng, write, tmp_path):
    parts = [draw_frame(rng, int(rng.lognormal(7, 1.5)) + 1) + index % 7 for index in range(90)]
    for index, part in enumerate(parts):
        write(part.to_arrow(), f"in/{index}.parquet")
    scaler = ss.fit(tmp_path / "in", threads=1)
    assert measure_error(scaler, pl.concat(parts)) < 0.04
    assert ss.fit(tmp_path / "in", threads=3) == scaler
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert ss.fit(tmp_path / "in", executor=pool) == scaler


def test_thread_count_does_not_change_sketch(rng, tmp_path):
    frame = draw_frame(rng, 600_000).select("counts", "missing")
    frame.write_csv(tmp_path / "in.csv")
    for source in (frame, frame.lazy(), frame.to_numpy(), tmp_path / "in.csv"):
        assert ss.fit(source, threads=1) == ss.fit(source, threads=3)


def test_file_that_spans_several_tasks_counts_once(rng, write):
    path = write({"x": np.sort(rng.normal(size=2_000_000))}, row_group_size=100_000)
    sketch = get_sketch(ss.fit(path))
    assert sketch["file_count"] == 1
    assert sketch["file_low"][MEAN] + sketch["file_high"][MEAN] == pytest.approx(0, abs=0.04)


def test_daily_updates_follow_trend_with_valid_bounds(rng):
    days = [
        draw_frame(rng, 200).select("counts", "years", x=pl.col("sorted") + day / 50)
        for day in range(365)
    ]
    scaler = ss.fit(days[0])
    for day in days[1:]:
        scaler = scaler.update(day)
    frame = pl.concat(days)
    assert measure_error(scaler, frame) < 0.07  # an estimate inside a coarse bin of one day
    assert measure_error(scaler, frame, "min_fractions", "max_fractions") < 1e-4
    assert not scaler.check(frame)
    tripled = frame.sample(1000, seed=0).with_columns(pl.col("counts") * 3)
    assert {finding.column for finding in scaler.check(tripled).findings} == {"counts"}


@pytest.mark.parametrize("part_size", [1, 7, 40])
def test_merge_of_small_parts_causes_no_false_alarm(rng, part_size):
    frame = draw_frame(rng, 80 * part_size).drop("missing")
    merged = ss.merge(*(ss.fit(part) for part in frame.iter_slices(part_size)))
    assert measure_error(merged, frame, "min_fractions", "max_fractions") < 1e-6
    assert not merged.check(frame, max_shape=0.001, significance=1)


def test_converted_version_2_quantiles_have_valid_bounds():
    samples = ROOT / "tests" / "compatibility" / "samples" / "0.2.0"
    scaler = ss.load(samples / "scalers" / "standard.json")
    frame = pl.read_parquet(samples / "source")
    assert measure_error(scaler, frame, "min_fractions", "max_fractions") < 1e-6
    assert measure_error(scaler, frame) < 0.03


@pytest.mark.parametrize("repeat_count", [1, 50])
def test_extreme_values_merge_and_load(tmp_path, repeat_count):
    largest = np.finfo(np.float64).max
    values = np.tile([[-largest, 0.0], [largest, 5e-324]], (repeat_count, 1))
    scaler = ss.fit(values, "maxabs").update(values / 2)
    scaler.save(tmp_path / "s.json")
    assert ss.load(tmp_path / "s.json") == scaler
    assert not scaler.check(np.vstack([values, values / 2]))


@pytest.mark.parametrize(
    "change",
    [{"size": 7}, {"size": 99}, {"size": 10**12}, {"table": "AAAA"}, {"encoding": "quantiles"}],
)
def test_invalid_sketches_entry_is_rejected(tmp_path, change):
    path = tmp_path / "s.json"
    ss.fit(np.arange(9)).save(path)
    saved = json.loads(path.read_text())
    del saved["checksum"]
    path.write_bytes(document.serialize_document(saved | {"sketches": saved["sketches"] | change}))
    with pytest.raises(ss.FormatError, match="sketches"):
        ss.load(path)
