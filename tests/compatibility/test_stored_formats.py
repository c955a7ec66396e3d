"""Files that release 0.2.0 wrote give the same results in this release."""

import json
import pickle
import shutil

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.compatibility.write_samples import (
    DIRECTORY_PLACEHOLDER,
    FIT_OPTIONS,
    build_table,
    collect_json_keys,
)
from tests.support import ROOT

SAMPLES = ROOT / "tests" / "compatibility" / "samples" / "0.2.0"
SOURCE = SAMPLES / "source"


def load_scaler(name):
    return ss.load(SAMPLES / "scalers" / f"{name}.json")


def assert_matches_stored_result(frame, name):
    expected = pl.read_parquet(SAMPLES / "scalers" / f"{name}.parquet")
    assert frame.select(expected.columns).equals(expected)


def assert_close_to_stored_result(frame, name):
    """A new fit may add its terms in another order than the release did."""
    expected = pl.read_parquet(SAMPLES / "scalers" / f"{name}.parquet")
    assert_frame_equal(frame.select(expected.columns), expected, rel_tol=0, abs_tol=1e-14)


@pytest.mark.parametrize("name", [*FIT_OPTIONS, "null_column", "null_column_updated"])
def test_stored_scaler_gives_stored_result_also_after_saving_again(name, tmp_path):
    scaler = load_scaler(name)
    assert_matches_stored_result(scaler.scan(SOURCE).collect(), name)

    scaler.save(tmp_path / "saved.json")
    ss.load(tmp_path / "saved.json").transform_files(SOURCE, tmp_path / "out")
    assert_matches_stored_result(pl.read_parquet(tmp_path / "out"), name)


def test_stored_scaler_of_text_file_finds_its_groups():
    result = load_scaler("text_file").scan(SAMPLES / "train.csv").collect()
    assert result["weight"].to_list() == [-1, -1, 1, 1]


def test_update_of_stored_scaler_adds_column_that_was_all_null():
    scaler = load_scaler("null_column")
    assert {"bonus", "serial"} <= scaler.left.keys()

    updated = scaler.update(SOURCE / "day=2")
    assert updated.columns == load_scaler("null_column_updated").columns
    assert "bonus" in updated.columns
    assert "serial" in updated.left
    assert_close_to_stored_result(updated.scan(SOURCE).collect(), "null_column_updated")


def test_update_of_stored_scaler_recognizes_counted_files():
    scaler = load_scaler("null_column")
    with pytest.raises(ss.DataError):
        scaler.update(SOURCE / "day=1")
    assert scaler.update(SOURCE, incremental=True).rows == 80


@pytest.mark.parametrize("name", ["scaler", "frame", "array", "given", "unfitted"])
def test_stored_pickle_gives_stored_result(name):
    frame = build_table(2).select(["price", "size", "rooms"]).to_pandas()
    loaded = pickle.loads((SAMPLES / "pickles" / f"{name}.pickle").read_bytes())
    if name == "unfitted":
        loaded.fit(frame)
    features = frame.to_numpy() if name == "array" else frame
    result = np.asarray(loaded.transform(features), float)
    assert_array_equal(result, np.load(SAMPLES / "pickles" / f"{name}.npy"))


def test_incremental_run_extends_stored_output_directory(tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "source")
    output = shutil.copytree(SAMPLES / "incremental", tmp_path / "out")
    (source / "day=3").mkdir()
    pq.write_table(build_table(3), source / "day=3" / "part.parquet")

    report = load_scaler("standard").transform_files(source, output, incremental=True)

    assert (report.added, report.replaced, report.removed, report.unchanged) == (1, 0, 0, 2)
    assert_matches_stored_result(pl.read_parquet(output).head(80), "standard")


def test_stored_output_is_recognized_as_scaled_and_inverts(tmp_path):
    scaler = load_scaler("standard")
    with pytest.raises(ss.DataError):
        scaler.transform_files(SAMPLES / "incremental", tmp_path / "twice")

    scaler.inverse_transform_files(SAMPLES / "incremental", tmp_path / "restored")
    restored = pl.read_parquet(tmp_path / "restored")["price"]
    assert_allclose(restored, pl.read_parquet(SOURCE)["price"], rtol=1e-12)


@pytest.mark.parametrize("phase", ["writing", "committing"])
def test_interrupted_job_is_finished_by_next_run(phase, tmp_path):
    job_directory = shutil.copytree(SAMPLES / f"interrupted_{phase}", tmp_path / "job")
    for plan in job_directory.rglob("retired.json"):
        plan.write_text(plan.read_text().replace(DIRECTORY_PLACEHOLDER, str(job_directory)))

    if phase == "committing":
        # The stored job is committed first, so its output is then in the way.
        with pytest.raises(ss.ExistsError):
            ss.scale(SOURCE, job_directory / "out")
    else:
        ss.scale(SOURCE, job_directory / "out")

    assert_close_to_stored_result(pl.read_parquet(job_directory / "out"), "standard")
    assert ss.load(job_directory / "out.scaler.json").rows == 80
    assert not (job_directory / ".out.streamscale").exists()


def test_json_output_keeps_every_stored_key():
    stored_keys = json.loads((SAMPLES / "json_keys.json").read_text())
    current_keys = collect_json_keys(SOURCE)
    for command, key_paths in stored_keys.items():
        assert set(key_paths) - set(current_keys[command]) == set(), command
