"""No stored form of a scaler holds a training value besides the extremes."""

import base64
import json
import pickle
import re

import cramjam
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from tests.support import ROOT

DISTRIBUTIONS = {
    "salary": lambda rng, n: rng.normal(60_000, 15_000, n).round(2),
    "integer": lambda rng, n: rng.integers(30_000, 200_000, n),
    "heavy_tail": lambda rng, n: rng.lognormal(10, 3, n),
    "mostly_zero": lambda rng, n: (np.arange(n) % 3 == 0) * rng.lognormal(10, 1, n),
    "offset": lambda rng, n: 1e9 + rng.normal(0, 1000, n),
}


@pytest.fixture
def rng():
    return np.random.default_rng(21)


def draw_frame(rng, row_count):
    return pl.DataFrame({name: draw(rng, row_count) for name, draw in DISTRIBUTIONS.items()})


def extract_numbers(data):
    """Return each decimal number in `data`, and each float64 in it or in its base64 strings."""
    buffers = [data]
    for text in re.findall(rb"[A-Za-z0-9+/]{20,}={0,2}", data):
        if len(text) % 4 == 0:
            buffer = base64.b64decode(text)
            if buffer.startswith(b"\x28\xb5\x2f\xfd"):
                buffer = bytes(cramjam.zstd.decompress(buffer))
            buffers.append(buffer)
    decimals = re.findall(rb"(?<![\w.])\d+(?:\.\d+)?(?:e[-+]\d+)?(?![\w.])", data)
    numbers = [np.array([float(text) for text in decimals])]
    for buffer in buffers:
        for offset in range(8):
            numbers.append(np.frombuffer(buffer, "<f8", (len(buffer) - offset) // 8, offset))
    return np.concatenate(numbers)


def find_leaked_values(data, frame):
    numbers = extract_numbers(data)
    numbers = numbers[np.isfinite(numbers)]
    leaked = []
    for column in frame:
        values = column.drop_nulls().cast(pl.Float64).unique().sort().to_numpy()[1:-1]
        leaked.extend(values[np.isin(values, numbers)])
    return leaked


def serialize_scaler(scaler, tmp_path):
    """Return the bytes of the scaler file, the pickle, the report and the notebook table."""
    scaler.save(tmp_path / "saved.json", overwrite=True)
    scaler.report(tmp_path / "report.html", overwrite=True)
    files = [(tmp_path / name).read_bytes() for name in ("saved.json", "report.html")]
    return b"\n".join([*files, pickle.dumps(scaler), scaler._repr_html_().encode()])


@pytest.mark.parametrize("method", ["standard", "minmax", "fill(0) | log1p | standard"])
@pytest.mark.parametrize(("row_count", "repeat_count"), [(3, 1), (5, 1), (50, 1), (50, 100)])
def test_scaler_holds_no_training_value(rng, tmp_path, method, row_count, repeat_count):
    frame = pl.concat([draw_frame(rng, row_count)] * repeat_count)
    assert find_leaked_values(serialize_scaler(ss.fit(frame, method), tmp_path), frame) == []


@pytest.mark.parametrize("rows_per_file", [1, 20])
@pytest.mark.parametrize("operation", ["fit", "update", "merge"])
def test_constant_files_are_not_stored(rng, write, tmp_path, operation, rows_per_file):
    frame = draw_frame(rng, 12)
    parts = [pl.concat([row] * rows_per_file) for row in frame.iter_slices(1)]
    # With wider extremes, even the lowest and the highest per-file mean are interior values.
    parts.append(pl.concat([frame.min() - 1, frame.max() + 1]).cast(frame.schema))
    paths = [write(part.to_arrow(), f"in/{index}.parquet") for index, part in enumerate(parts)]
    if operation == "fit":
        scaler = ss.fit(paths)
    elif operation == "merge":
        scaler = ss.merge(*map(ss.fit, paths))
    else:
        scaler = ss.fit(paths[0])
        for path in paths[1:]:
            scaler = scaler.update(path)
    nonzero = pl.concat(parts).with_columns(pl.col("mostly_zero").replace(0, None))
    assert find_leaked_values(serialize_scaler(scaler, tmp_path), nonzero) == []


@pytest.mark.parametrize("row_count", [3, 5, 20, 50, 200])
def test_sketch_is_unchanged_by_small_changes_of_values(rng, row_count):
    """Moving one salary by 100 rarely changes the sketch, so the sketch cannot determine it."""
    salaries = np.sort(DISTRIBUTIONS["salary"](rng, row_count))
    expected = ss.fit(salaries)._model.columns[0].sketch.tobytes()
    changed_count = 0
    for index in range(1, row_count - 1):
        moved = salaries.copy()
        moved[index] += 100
        changed_count += ss.fit(moved)._model.columns[0].sketch.tobytes() != expected
    assert changed_count <= row_count // 15


def test_fifty_salaries_give_few_wide_bins(rng):
    salaries = DISTRIBUTIONS["salary"](rng, 50)
    lower, upper = ss.fit(salaries)._model.columns[0].sketch["edges"][0]
    assert (upper - lower).min() >= 8192
    assert (np.diff(np.searchsorted(np.sort(salaries), [lower, upper]), axis=0) >= 10).all()


def test_json_output_and_footer_hold_no_training_value(rng, write, tmp_path, capsys):
    frame = draw_frame(rng, 200)
    source = write(frame.to_arrow())
    scaler_path = str(tmp_path / "s.json")
    output = tmp_path / "out.parquet"
    assert run(["scale", str(source), "-o", str(output), "--save", scaler_path, "--json"]) == 0
    assert run(["show", scaler_path, "--json"]) == 0
    assert run(["check", scaler_path, str(source), "--json"]) == 0
    assert find_leaked_values(capsys.readouterr().out.encode(), frame) == []
    metadata = pq.read_metadata(output).metadata
    assert find_leaked_values(b"\n".join(metadata.values()), frame) == []


def test_version_2_training_values_are_not_written_again(tmp_path, capsys):
    samples = ROOT / "tests" / "compatibility" / "samples" / "0.2.0"
    path = samples / "scalers" / "standard.json"
    frame = pl.read_parquet(samples / "source")
    prices = frame.select("price")
    assert len(find_leaked_values(path.read_bytes(), prices)) > 50

    scaler = ss.load(path)
    assert not scaler.check(frame)
    for result in (scaler, scaler.update(frame)):
        assert find_leaked_values(serialize_scaler(result, tmp_path), prices) == []
    assert "<svg" in (tmp_path / "report.html").read_text("utf-8")
    assert run(["show", str(path), "--json"]) == 0
    printed = capsys.readouterr().out
    assert json.loads(printed)["rows"] == len(frame)
    assert find_leaked_values(printed.encode(), prices) == []
