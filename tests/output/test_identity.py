"""Incremental runs and updates agree with fresh runs, whatever happens to the source files."""

import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_allclose

import streamscale as ss
from streamscale.storage import readers
from tests.storage.faults import read_tree

SCALER = ss.fit(pa.table({"x": [0.0, 10.0]}))
INDEXES = st.integers(0, 7)
PARTITIONS = st.sampled_from(["day=1", "day=2"])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def byte_counts(monkeypatch):
    """Record the number of bytes of each read from a file in the directory `in`."""
    counts = []
    read_into = readers.Reader.read_into

    def record_read(reader, out, offset):
        if "/in/" in reader.location.path:
            counts.append(len(out))
        read_into(reader, out, offset)

    monkeypatch.setattr(readers.Reader, "read_into", record_read)
    return counts


def write_value(path, value):
    """Write a file whose size, tail and modification time do not depend on `value`."""
    table = pa.table({"x": [0.0, float(value), 1000.0], "padding": [bytes(70_000)] * 3})
    write_table(table, path)


def write_table(table, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, compression="none")
    os.utime(path, (1, 1))


def read_tables(directory):
    paths = Path(directory).rglob("*.parquet")
    return {path.relative_to(directory): pq.ParquetFile(path).read() for path in paths}


def get_changes(report):
    return report.added, report.replaced, report.removed, report.unchanged


class SourceChanges(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(mkdtemp())
        self.source = self.root / "in"
        self.output = self.root / "result" / "out"
        self.counter = 0
        self.may_fail_transform = False
        self.may_fail_update = False

    def teardown(self):
        shutil.rmtree(self.root)

    def list_files(self):
        return sorted(self.source.rglob("*.parquet"))

    def select_file(self, index):
        files = self.list_files()
        return files[index % len(files)]

    def create_path(self, partition):
        self.counter += 1
        (self.source / partition).mkdir(parents=True, exist_ok=True)
        return self.source / partition / f"{self.counter}.parquet"

    def set_allowed_errors(self, *, transform=True, update=True):
        self.may_fail_transform = transform
        self.may_fail_update = update

    @initialize()
    def fit(self):
        self.add_file("day=1")
        self.add_file("day=2")
        self.scaler = ss.fit(self.source)

    @rule(partition=PARTITIONS)
    def add_file(self, partition):
        write_value(self.create_path(partition), self.counter)

    @rule(index=INDEXES)
    def touch_file(self, index):
        os.utime(self.select_file(index))

    @rule(index=INDEXES)
    def edit_file(self, index):
        self.counter += 1
        write_value(self.select_file(index), self.counter)
        self.set_allowed_errors()

    @rule(index=INDEXES, partition=PARTITIONS)
    def rename_file(self, index, partition):
        self.select_file(index).rename(self.create_path(partition))
        self.set_allowed_errors(update=False)

    @rule(first_index=INDEXES, second_index=INDEXES)
    def swap_files(self, first_index, second_index):
        first = self.select_file(first_index)
        second = self.select_file(second_index)
        if first != second:
            first.rename(self.root / "swapped")
            second.rename(first)
            (self.root / "swapped").rename(second)
            self.set_allowed_errors(update=False)

    @rule(index=INDEXES, partition=PARTITIONS)
    def copy_file(self, index, partition):
        shutil.copy2(self.select_file(index), self.create_path(partition))
        self.set_allowed_errors(transform=False)

    @rule(is_source=st.booleans())
    def replace_directory_with_copy(self, is_source):
        directory = self.source if is_source else self.output
        copy = shutil.copytree(directory, self.root / "copy")
        shutil.rmtree(directory)
        copy.rename(directory)

    @rule(index=INDEXES)
    def compact_partition(self, index):
        partition = self.select_file(index).parent
        files = sorted(partition.iterdir())
        table = pa.concat_tables(pq.ParquetFile(file).read() for file in files)
        for file in files:
            file.unlink()
        write_table(table, self.create_path(partition.name))
        self.set_allowed_errors()

    @precondition(lambda self: len(self.list_files()) > 1)
    @rule(index=INDEXES)
    def delete_file(self, index):
        self.select_file(index).unlink()
        self.set_allowed_errors()

    @invariant()
    def check_against_fresh_run(self):
        self.check_transform()
        self.check_update()
        self.set_allowed_errors(transform=False, update=False)

    def check_transform(self):
        before = read_tree(self.root)
        try:
            SCALER.transform_files(self.source, self.output, incremental=True)
        except ss.DataError:
            assert self.may_fail_transform
            assert read_tree(self.root) == before
            SCALER.transform_files(self.source, self.output, incremental=True, overwrite=True)
        SCALER.transform_files(self.source, self.root / "fresh", overwrite=True)
        assert read_tables(self.output) == read_tables(self.root / "fresh")

    def check_update(self):
        fresh = ss.fit(self.source)
        try:
            self.scaler = self.scaler.update(self.source, incremental=True)
        except ss.DataError:
            assert self.may_fail_update
            self.scaler = fresh
        statistics = ["count", "min", "max", "mean", "std"]
        assert_allclose(self.scaler.stats[statistics], fresh.stats[statistics], rtol=1e-12)


TestSourceChanges = SourceChanges.TestCase
TestSourceChanges.settings = settings(max_examples=12, stateful_step_count=10)


def test_swapped_source_directory_replaces_stale_output():
    write_value("in/a.parquet", 1)
    write_value("other/a.parquet", 2)
    SCALER.transform_files("in", "out", incremental=True)
    os.rename("in", "old")
    os.rename("other", "in")
    with pytest.raises(ss.DataError, match="overwrite"):
        SCALER.transform_files("in", "out", incremental=True)
    report = SCALER.transform_files("in", "out", incremental=True, overwrite=True)
    assert get_changes(report) == (0, 1, 0, 0)
    assert pl.read_parquet("out")["x"][1] == -0.6


def test_copied_output_directory_does_not_keep_stale_output():
    write_value("in/a.parquet", 1)
    write_value("in/b.parquet", 1)
    SCALER.transform_files("in", "out")
    write_value("in/a.parquet", 2)
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    report = SCALER.transform_files("in", "copy", incremental=True, overwrite=True)
    assert get_changes(report) == (0, 1, 0, 1)
    assert pl.read_parquet("copy/a.parquet")["x"][1] == -0.6


def test_restored_older_output_is_replaced():
    write_value("in/a.parquet", 1)
    SCALER.transform_files("in", "out")
    shutil.copy2("out/a.parquet", "backup")
    write_value("in/a.parquet", 2)
    SCALER.transform_files("in", "out", incremental=True, overwrite=True)
    shutil.copy2("backup", "out/a.parquet")
    assert SCALER.transform_files("in", "out", incremental=True, overwrite=True).replaced == 1


def test_unchanged_source_is_not_read_and_touched_source_is_read_once(byte_counts):
    write_value("in/a.parquet", 1)
    scaler = ss.scale("in", "out")
    os.utime("in/a.parquet")
    for expected_read_count in (2, 0):
        byte_counts.clear()
        assert scaler.transform_files("in", "out", incremental=True).rows == 0
        updated = scaler.update("in", incremental=True)
        assert sum(byte_counts) == expected_read_count * os.path.getsize("in/a.parquet")
        scaler = updated


def test_content_digest_uses_the_bytes_that_a_pass_reads(byte_counts):
    values = np.random.default_rng(0).random((2, 1 << 20))
    write_table(pa.table({"x": values[0], "y": values[1]}), "in/a.parquet")
    SCALER.transform_files("in", "out")
    assert sum(byte_counts) < 1.3 * os.path.getsize("in/a.parquet")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"content": {}, "checksum": ""}'])
def test_damaged_manifest_is_rebuilt(content):
    write_value("in/a.parquet", 1)
    SCALER.transform_files("in", "out")
    Path(".out.streamscale-manifest").write_bytes(content)
    reports = [SCALER.transform_files("in", "out", incremental=True) for _ in range(2)]
    assert [(report.unchanged, report.rows) for report in reports] == [(1, 3), (1, 0)]


def test_manifest_of_partition_lies_outside_the_dataset():
    write_value("in/a.parquet", 1)
    for day in (1, 2):
        SCALER.transform_files("in", f"scaled/day={day}")
    assert pl.read_parquet("scaled")["day"].to_list() == [1, 1, 1, 2, 2, 2]
    assert SCALER.transform_files("in", "scaled/day=1", incremental=True).rows == 0


def test_new_file_cannot_take_the_output_of_unchanged_file():
    Path("in").mkdir()
    Path("in/a.csv").write_text("x,y\n1.5,2\n")
    SCALER.transform_files("in", "out")
    Path("in/a.tsv").write_text("x\ty\n2.5\t3\n")
    with pytest.raises(ss.OptionError, match=r"a\.tsv"):
        SCALER.transform_files("in", "out", incremental=True, overwrite=True)


@pytest.mark.parametrize("incremental", [False, True])
def test_other_scaler_renames_the_scaler_beside_its_output(incremental, caplog):
    write_value("in/a.parquet", 1)
    first = ss.scale("in", "out")
    first.transform_files("in", "out", overwrite=True, incremental=incremental)
    assert ss.load("out.scaler.json") == first

    SCALER.transform_files("in", "out", overwrite=True, incremental=incremental)
    (renamed,) = Path().glob("out.scaler*")
    assert renamed.name != "out.scaler.json"
    assert renamed.name in caplog.text
    assert ss.load(renamed) == first


def test_scaler_beside_absent_output_needs_overwrite():
    write_value("in/a.parquet", 1)
    ss.fit("in").save("out.scaler.json")
    with pytest.raises(ss.ExistsError, match=r"out\.scaler\.json"):
        SCALER.transform_files("in", "out")
    with pytest.raises(ss.ExistsError, match=r"out\.scaler\.json"):
        ss.scale("in", "out", method="minmax", save="other.json")
    assert sorted(os.listdir()) == ["in", "out.scaler.json"]
