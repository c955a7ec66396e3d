"""`update` and `merge` count each file once, or raise an error."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather

import streamscale as ss
from streamscale.cli import run
from tests.support import ROOT

ROW_COUNT = 40_000
VERSION_1_SAMPLES = ROOT / "tests" / "serialization" / "samples" / "v1"
RELEASE_SAMPLES = ROOT / "tests" / "compatibility" / "samples" / "0.2.0"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_large_file(path, middle_value):
    """Write a file of several blocks whose size, head and tail do not depend on the value."""
    random = np.random.default_rng(0)
    digits = np.arange(ROW_COUNT) % 8
    digits[ROW_COUNT // 2] = middle_value
    table = pa.table({"x": random.random(ROW_COUNT), "n": digits, "y": random.random(ROW_COUNT)})
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, compression="none")
    elif path.suffix == ".csv":
        csv.write_csv(table, path)
    else:
        feather.write_feather(table, path, compression="uncompressed")
    return path


def write_days(write, days, directory="in"):
    for day in days:
        write({"x": [day, 2.5 * day, 50.0]}, f"{directory}/day={day}/0.parquet")


@pytest.mark.parametrize("options", [{}, {"columns": "y"}, {"by": "n"}, {"where": "n > 1"}])
@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_files_with_equal_tails_are_distinct_and_copies_are_not(options, suffix):
    paths = [write_large_file(f"{value}.{suffix}", value) for value in (2, 3)]
    first = ss.fit(paths[0], **options)
    second = ss.fit(paths[1], **options)
    both = ss.fit(paths, **options)
    assert first.update(paths[1]).rows == ss.merge(first, second).rows == both.rows

    copy = shutil.copy(paths[1], f"copy.{suffix}")
    assert ss.fit(copy, **options) == second
    with pytest.raises(ss.DataError, match=f"copy.{suffix}"):
        both.update(copy)
    with pytest.raises(ss.DataError):
        ss.merge(both, ss.fit(copy, **options))


def test_content_digest_does_not_depend_on_which_pass_read_the_file():
    path = write_large_file("a.parquet", 2)
    copy = shutil.copy(path, "b.parquet")
    for scaler in (ss.scale(path, "out.parquet", columns="n"), ss.load("out.parquet.scaler.json")):
        assert scaler == ss.fit(copy, columns="n", threads=1)
        assert scaler.update(copy, incremental=True).rows == ROW_COUNT


def test_partition_is_recognized_through_link_and_as_copy(write, tmp_path):
    write_days(write, [1, 2])
    scaler = ss.fit("in")
    Path("latest").symlink_to(tmp_path / "in" / "day=1")
    for source in ("latest", shutil.copytree("latest", "copy")):
        with pytest.raises(ss.DataError):
            scaler.update(source)
    assert scaler.update(shutil.copytree("latest", "in/day=3")).rows == 9
    assert scaler.update("in", incremental=True).rows == 9


def test_file_without_counted_rows_can_be_counted_later(write):
    write_days(write, [1, 2, 3])
    scaler = ss.fit("in", where="day = 1")
    assert scaler.update("in/day=2", where="day = 2").rows == 6
    assert scaler.update("in", where="day <= 2", incremental=True).rows == 6


@pytest.mark.parametrize("allow_expired", [False, True])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_incremental_update_rejects_edited_file(suffix, allow_expired):
    path = write_large_file(f"in/a.{suffix}", 2)
    status = path.stat()
    scaler = ss.fit("in")
    write_large_file(path, 3)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ss.DataError, match=path.name):
        scaler.update("in", incremental=True, allow_expired=allow_expired)


def test_incremental_update_rejects_file_that_gained_a_row(write):
    scaler = ss.fit(write({"x": [1, 2, 3]}, "in/a.parquet").parent)
    write({"x": [1, 2, 3, 4]}, "in/a.parquet")
    with pytest.raises(ss.DataError, match=r"a\.parquet"):
        scaler.update("in", incremental=True)


@pytest.mark.parametrize("allow_expired", [False, True])
def test_incremental_update_rejects_delta_optimize(allow_expired):
    deltalake = pytest.importorskip("deltalake")
    for start in (0.0, 10.0):
        deltalake.write_deltalake("table", pa.table({"x": start + np.arange(10)}), mode="append")
    scaler = ss.fit("table")
    deltalake.write_deltalake("table", pa.table({"x": 20.0 + np.arange(10)}), mode="append")
    scaler = scaler.update("table", incremental=True)
    assert scaler.rows == 30
    deltalake.DeltaTable("table").optimize.compact()
    with pytest.raises(ss.DataError):
        scaler.update("table", incremental=True, allow_expired=allow_expired)


def test_renamed_parent_directory_is_not_counted_again(write):
    write({"x": [1, 2, 3]}, "run=1/data/a.parquet")
    scaler = ss.fit("run=1/data")
    os.rename("run=1", "run=2")
    assert scaler.update("run=2/data", incremental=True).rows == 3
    with pytest.raises(ss.DataError):
        scaler.update("run=2/data")


def test_renamed_partition_is_an_error_only_if_the_fit_reads_its_key(write):
    write_days(write, [1, 2])
    scaler = ss.fit("in")
    grouped = ss.fit("in", by="day")
    os.rename("in/day=1", "in/day=7")
    assert scaler.update("in", incremental=True).stats.equals(scaler.stats)
    with pytest.raises(ss.DataError):
        grouped.update("in", incremental=True)


@pytest.mark.parametrize("where", ["day >= 10", "day < 15"])
def test_incremental_update_rejects_other_filter(write, where):
    write({"day": np.arange(20), "x": np.arange(20.0)}, "in/a.parquet")
    with pytest.raises(ss.DataError, match="where"):
        ss.fit("in", where="day < 10").update("in", where=where, incremental=True)


def test_incremental_update_rejects_scaler_of_a_table(write):
    scaler = ss.fit(pq.read_table(write({"x": [1, 2, 3]}, "in/a.parquet")))
    with pytest.raises(ss.DataError, match="incremental"):
        scaler.update("in", incremental=True)


def test_allow_expired_keeps_rows_of_removed_partitions(write):
    write_days(write, [1, 2])
    assert run(["fit", "in", "-o", "s.json"]) == 0
    command = ["update", "s.json", "in", "-o", "s.json", "--incremental", "--overwrite"]
    for day in (3, 4):
        shutil.rmtree(f"in/day={day - 2}")
        write_days(write, [day])
        assert run(command) == 1
        assert run([*command, "--allow-expired"]) == 0
    write_days(write, [1, 2, 3, 4], "all")
    expected_mean = ss.fit("all").stats["mean"][0]
    assert ss.load("s.json").stats.select("count", "mean").row(0) == (12, expected_mean)


def test_allow_expired_without_partitions_needs_new_files_named(write):
    for day in (1, 2):
        write({"x": [day, 5]}, f"in/{day}.parquet")
    scaler = ss.fit("in")
    os.remove("in/1.parquet")
    new_file = write({"x": [3, 5]}, "in/3.parquet")
    options = {"incremental": True, "allow_expired": True}
    with pytest.raises(ss.DataError, match=r"3\.parquet"):
        scaler.update("in", **options)
    scaler = scaler.update(new_file).update("in", **options)
    write({"x": [4, 5]}, "in/4.parquet")
    assert scaler.update("in", **options).rows == 8


def test_update_rejects_file_that_replaced_a_counted_one(write):
    scaler = ss.fit(write({"x": [1, 2, 3]}, "in/a.parquet").parent)
    path = write({"x": [1, 2, 3, 4]}, "in/a.parquet")
    for source in ("in", path):
        with pytest.raises(ss.DataError, match=r"a\.parquet.*allow_expired"):
            scaler.update(source)


def test_allow_expired_accepts_each_replacement_once(write):
    scaler = ss.fit(write({"x": [1, 2, 3]}, "in/a.parquet"))
    for day in (1, 2):
        path = write({"x": [10 * day, 5]}, "in/a.parquet")
        scaler = scaler.update(path, allow_expired=True)
        with pytest.raises(ss.DataError, match=r"a\.parquet"):
            scaler.update(path, allow_expired=True)
    assert scaler.rows == scaler.update("in", incremental=True, allow_expired=True).rows == 7


def test_incremental_update_records_location_of_moved_file(write):
    scaler = ss.fit(write({"x": [1, 2, 3]}, "in/latest.parquet").parent)
    os.rename("in/latest.parquet", "in/1.parquet")
    scaler = scaler.update("in", incremental=True)
    assert scaler.update(write({"x": [4, 5]}, "in/latest.parquet")).rows == 5
    with pytest.raises(ss.DataError, match=r"1\.parquet"):
        scaler.update(write({"x": [4, 5]}, "in/1.parquet"))


def test_stored_files_hold_no_directory_or_file_name(write):
    source = write({"x": [1, 2]}, "client=AcmeCorp/data/site=Oslo/payroll.parquet").parents[1]
    ss.scale(source, "result/out")
    files = [path for path in Path("result").rglob("*") if path.is_file()]
    assert len(files) == 4
    for path in files:
        for name in (b"client", b"AcmeCorp", b"Oslo", b"payroll"):
            assert name not in path.read_bytes(), path


def test_files_of_version_1_scaler_are_recognized():
    old = ss.load(VERSION_1_SAMPLES / "groups.scaler.json")
    data = VERSION_1_SAMPLES / "input.parquet"
    new = ss.Scaler(replace(old._model, file_entries=ss.fit(data)._model.file_entries))
    with pytest.raises(ss.DataError):
        old.update(data)
    assert old.update(data, incremental=True).rows == old.rows
    for pair in ([old, new], [new, old]):
        with pytest.raises(ss.DataError):
            ss.merge(*pair)


def test_files_of_version_2_scaler_are_recognized_after_move_and_expiry():
    old = ss.load(RELEASE_SAMPLES / "scalers" / "null_column.json")
    source = shutil.copytree(RELEASE_SAMPLES / "source", Path("run=2/source"))
    with pytest.raises(ss.DataError):
        ss.merge(old, ss.fit(source / "day=1"))
    assert ss.merge(old, ss.fit(source / "day=2")).rows == 80
    with pytest.raises(ss.DataError, match="where"):
        old.update(source, where="size > 30", incremental=True)

    shutil.rmtree(source / "day=1")
    with pytest.raises(ss.DataError, match=r"allow.expired"):
        old.update(source, incremental=True)
    assert old.update(source, incremental=True, allow_expired=True).rows == 80
