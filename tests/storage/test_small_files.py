"""Many small local files, whose system calls are made by kernels where the platform allows."""

import hashlib
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.output.job import FileJob
from streamscale.storage import system_calls

FILE_COUNT = 48

pytestmark = pytest.mark.skipif(not system_calls.is_supported(), reason="needs Linux's statx")


@pytest.fixture
def source(tmp_path):
    """Return a directory in which some files, and one footer, exceed the first read of 64 KiB."""
    directory = tmp_path / "entrée"
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        table = pa.table({"x": rng.normal(size=[0, 10, 1000, 12_000][index % 4])})
        if index == 5:
            table = table.replace_schema_metadata({"notes": "n" * 100_000})
        pq.write_table(table, directory / f"{index:02}.parquet")
    os.utime(directory / "01.parquet", ns=(0, -1_500_000_000))  # before the epoch
    return directory


def hash_outputs(directory):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in directory.iterdir()}


def test_kernels_and_python_write_the_same_outputs_and_scaler(source, tmp_path, monkeypatch):
    ss.scale(source, tmp_path / "kernels", save=tmp_path / "kernels.json")
    monkeypatch.setattr(system_calls, "is_supported", lambda: False)
    ss.scale(source, tmp_path / "python", save=tmp_path / "python.json")

    assert hash_outputs(tmp_path / "kernels") == hash_outputs(tmp_path / "python")
    # A scaler file includes digests of each source's version tag, tail and content.
    assert (tmp_path / "kernels.json").read_bytes() == (tmp_path / "python.json").read_bytes()
    values = pq.read_table(source)["x"].to_numpy()
    actual = pq.read_table(tmp_path / "kernels")["x"].to_numpy()
    np.testing.assert_allclose(actual, (values - values.mean()) / values.std(), atol=1e-12)


@pytest.mark.parametrize("size", [0, 3, 11, 500])
def test_truncated_file_is_named(source, size):
    os.truncate(source / "06.parquet", size)
    with pytest.raises(ss.FormatError, match=r"06\.parquet"):
        ss.fit(source)


@pytest.mark.parametrize("change", ["touched", "truncated", "extended", "removed"])
def test_file_changed_between_passes_is_named(source, tmp_path, monkeypatch, change):
    path = source / "10.parquet"
    change_file = {
        "touched": lambda: os.utime(path, (1, 1)),
        "truncated": lambda: os.truncate(path, 100),
        "extended": lambda: os.truncate(path, 1 << 20),
        "removed": path.unlink,
    }[change]
    write_outputs = FileJob.write_outputs

    def change_and_write(*args):
        change_file()
        return write_outputs(*args)

    monkeypatch.setattr(FileJob, "write_outputs", change_and_write)
    with pytest.raises(ss.StorageError, match=r"10\.parquet( changed during|: it does not exist)"):
        ss.scale(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_job_closes_every_descriptor(source, tmp_path):
    ss.scale(source, tmp_path / "first")
    descriptor_count = len(os.listdir("/proc/self/fd"))
    ss.scale(source, tmp_path / "second")
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
