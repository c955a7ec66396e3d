"""`scale` writes during the fit for norms of lists, with the results of a separate fit."""

import errno
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.storage.staging import StagingDirectory

ROW_COUNT = 6_000
OPTIONS = {"method": "l2", "columns": ["vector", "list"], "threads": 2}
FLAGS = ["--method", "l2", "--columns", "vector,list", "--on-inf", "skip", "--json"]


@pytest.fixture
def write_source(write, tmp_path, tune):
    """Return a function that writes three files, with any `extra_columns`."""
    tune(min_concurrent_fit_bytes=0, rewrite_task_bytes=4096)
    rng = np.random.default_rng(0)
    items = rng.normal(size=4 * ROW_COUNT).astype(np.float32)
    items[:3] = [np.inf, np.nan, -999]
    columns = {
        "x": rng.normal(size=ROW_COUNT),
        "vector": pa.FixedSizeListArray.from_arrays(items, 4),
        "list": [rng.integers(1, 9, row % 5) if row % 7 else None for row in range(ROW_COUNT)],
    }

    def write_files(**extra_columns):
        table = pa.table(columns | extra_columns)
        for index in range(3):
            write(table.slice(index * 2000, 2000), f"in/{index}.parquet", data_page_size=1024)
        return tmp_path / "in"

    return write_files


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.parquet")}


@pytest.mark.parametrize(
    ("options", "extra_columns"),
    [
        ({"method": "l2", "columns": ["vector", "list"]}, {}),
        ({"method": "fill(0) | l1", "columns": ["vector"], "missing_values": [-999]}, {}),
        # The fit skips the column `list_empty`, so the prediction is wrong.
        ({"method": "l2", "columns": ["li*"]}, {"list_empty": [[np.nan]] * ROW_COUNT}),
        # The predicted plan also raises an error for it.
        ({"method": "log | l2", "columns": ["li*"]}, {"list_empty": [[-np.inf]] * ROW_COUNT}),
    ],
)
def test_results_equal_those_of_a_separate_fit(write_source, tmp_path, options, extra_columns):
    source = write_source(**extra_columns)
    options = {"on_inf": "skip", **options}
    scaler = ss.scale(source, tmp_path / "out", threads=2, **options)
    expected_scaler = ss.fit(source, **options)
    expected_scaler.save(tmp_path / "expected.json")
    expected_scaler.transform_files(source, tmp_path / "expected")

    assert list(scaler.left).count("list_empty") == len(extra_columns)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")
    assert (tmp_path / "out.scaler.json").read_text() == (tmp_path / "expected.json").read_text()
    assert scaler.transform_files(source, tmp_path / "out", incremental=True).unchanged == 3


def test_each_file_is_written_once_and_reported_as_on_one_thread(
    write_source, tmp_path, capsys, monkeypatch
):
    saved_keys = []
    save_checkpoint = StagingDirectory.save_checkpoint

    def record_checkpoint(staging, checkpoint):
        saved_keys.extend(checkpoint.keys)
        save_checkpoint(staging, checkpoint)

    monkeypatch.setattr(StagingDirectory, "save_checkpoint", record_checkpoint)
    command = ["scale", str(write_source()), "-o", str(tmp_path / "out"), "--overwrite", *FLAGS]
    reports = []
    for thread_count in ("2", "2", "1"):  # the first run adds the files that the others replace
        assert run([*command, "--threads", thread_count]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[1] == reports[2]
    assert reports[0]["reused"] == 0
    assert len(saved_keys) == 9


def test_error_of_the_fit_leaves_no_file(write_source, tmp_path):
    with pytest.raises(ss.DataError, match="on_inf"):
        ss.scale(write_source(), tmp_path / "out", on_inf="error", **OPTIONS)
    assert os.listdir(tmp_path) == ["in"]


def test_error_of_the_writing_pass_is_raised(write_source, tmp_path):
    source = write_source()
    options = {"method": "l2 | clip(1e6, 1e7)", "dtype": "float16", "on_inf": "skip"}
    with pytest.raises(ss.DataError, match="float16 cannot hold"):
        ss.scale(source, tmp_path / "out", **(OPTIONS | options))
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_failed_job_is_resumed_on_any_thread_count(
    write_source, tmp_path, capsys, monkeypatch, thread_count
):
    save_checkpoint = StagingDirectory.save_checkpoint

    def save_and_fail(staging, checkpoint):
        save_checkpoint(staging, checkpoint)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = write_source()
    with monkeypatch.context() as patch:
        patch.setattr(StagingDirectory, "save_checkpoint", save_and_fail)
        with pytest.raises(ss.StorageError):
            ss.scale(source, tmp_path / "out", on_inf="skip", **OPTIONS)
    command = ["scale", str(source), "-o", str(tmp_path / "out"), "--threads", thread_count, *FLAGS]
    assert run(command) == 0
    assert json.loads(capsys.readouterr().out)["reused"] > 0
    rows = pq.read_table(tmp_path / "out")["list"].to_pylist()
    np.testing.assert_allclose([np.linalg.norm(row) for row in rows if row], 1)
