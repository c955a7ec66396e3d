import itertools
import json
import os
import shutil
import signal
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.output.commit import Commit
from streamscale.output.transaction import publish_file
from streamscale.storage.location import Location
from streamscale.storage.staging import StagingDirectory
from tests.storage.faults import (
    kill_process,
    make_files,
    raise_disk_full,
    raise_interrupt,
    read_tree,
    run_with_fault,
    select_output_and_scaler,
    select_subtree,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

STAGING_NAME = ".out.streamscale"


@pytest.fixture
def source(tmp_path):
    return make_files(tmp_path / "in")


@pytest.fixture
def job_directory(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture
def command(source, job_directory):
    return ["scale", str(source), "-o", str(job_directory / "out")]


def restore_tree(directory, tree):
    shutil.rmtree(directory)
    directory.mkdir()
    for path, data in sorted(tree.items()):
        if data is None:
            (directory / path).mkdir()
        else:
            (directory / path).write_bytes(data)


@pytest.mark.parametrize(
    ("fault", "status", "output_type", "has_previous_output"),
    [
        (kill_process, -9, "directory", False),
        (kill_process, -9, "directory", True),
        (kill_process, -9, "file", False),
        (kill_process, -9, "file", True),
        (kill_process, -9, "scaler", True),
        (raise_disk_full, 1, "directory", True),
        (raise_interrupt, 130, "file", True),
    ],
)
def test_fault_before_any_step_is_atomic_and_recoverable(
    tmp_path, job_directory, fault, status, output_type, has_previous_output
):
    source = make_files(tmp_path / "in", 2)
    if output_type != "directory":
        source /= "k=0/0.parquet"
    command = [
        "fit" if output_type == "scaler" else "scale",
        str(source),
        "-o",
        str(job_directory / "out"),
    ]
    if has_previous_output:
        assert run([*command, "--method", "minmax"]) == 0
        command.append("--overwrite")
    before = read_tree(job_directory)
    assert run(command) == 0
    after = read_tree(job_directory)
    seen_states = set()

    for step in itertools.count():
        restore_tree(job_directory, before)
        actual_status = run_with_fault(command, fault, step=step)
        if actual_status is None:
            break
        tree = read_tree(job_directory)
        is_published = select_output_and_scaler(tree) == select_output_and_scaler(after)
        assert actual_status == status or (actual_status == 0 and is_published), step
        if select_subtree(tree, "out"):
            assert select_output_and_scaler(tree) in (
                select_output_and_scaler(before),
                select_output_and_scaler(after),
            ), step
        elif has_previous_output:
            assert select_subtree(tree, f"{STAGING_NAME}/earlier") == select_subtree(
                before, "out"
            ), step
            assert tree[f"{STAGING_NAME}/earlier.scaler.json"] == before["out.scaler.json"], step
        if is_published:
            seen_states.add("new")
        else:
            seen_states.add("previous" if select_subtree(tree, "out") else "absent")
        assert run(command) == 0 or (is_published and not has_previous_output), step
        assert read_tree(job_directory) == after, step
    expected = {"new", "previous" if has_previous_output else "absent"}
    if output_type != "scaler":
        expected.add("absent")
    assert seen_states == expected


def run_until_two_checkpoints(command):
    """Kill `command` at later and later syncs, until it leaves two checkpoints."""
    for step in itertools.count(2):
        assert (
            run_with_fault(command, kill_process, step=step, path_suffix="sync") == -signal.SIGKILL
        )
        staging_directory = Path(command[command.index("-o") + 1]).with_name(STAGING_NAME)
        if len(list(staging_directory.glob("receipts/*"))) == 2:
            return
        shutil.rmtree(staging_directory)


def count_reused_files(command, capsys):
    capsys.readouterr()
    assert run([*command, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["reused"]


def test_resumed_job_reuses_parts_and_writes_identical_bytes(
    command, source, job_directory, tmp_path, capsys
):
    options = ["--columns", "x,y", "--missing-values", "1,2", "--by", "k"]
    run_until_two_checkpoints([*command, *options])
    assert count_reused_files([*command, *options], capsys) == 2
    assert run(["scale", str(source), "-o", str(tmp_path / "expected" / "out"), *options]) == 0
    assert read_tree(job_directory) == read_tree(tmp_path / "expected")


@pytest.mark.parametrize("change", ["time", "data", "method", "compression", "version"])
def test_stale_parts_are_not_reused(
    command, source, job_directory, tmp_path, capsys, monkeypatch, change
):
    run_until_two_checkpoints(command)
    options = {"method": ["--method", "minmax"], "compression": ["--compression", "zstd"]}
    if change == "time":
        for file in source.glob("*/*"):
            os.utime(file, (1, 1))
    elif change == "data":
        make_files(source, 1, seed=1)
    elif change == "version":
        monkeypatch.setattr("streamscale.output.job.__version__", "99")
    command += options.get(change, [])
    assert count_reused_files(command, capsys) == 0
    command[3] = str(tmp_path / "expected" / "out")
    assert run(command) == 0
    assert read_tree(job_directory) == read_tree(tmp_path / "expected")


def test_stale_parts_are_removed_before_new_ones_are_written(command, job_directory):
    run_until_two_checkpoints(command)
    stale = set((job_directory / STAGING_NAME / "parts").iterdir())
    assert (
        run_with_fault([*command, "--method", "minmax"], kill_process, path_suffix="sync")
        == -signal.SIGKILL
    )
    assert not any(part.exists() for part in stale)


def test_data_error_leaves_no_files(source, job_directory):
    scaler = ss.fit(source, dtype="float32")
    pq.write_table(pa.table({"x": [1e300], "y": [1.0]}), source / "k=1" / "9.parquet")
    with pytest.raises(ss.DataError, match=r"9\.parquet"):
        scaler.transform_files(source, job_directory / "new" / "out")
    assert read_tree(job_directory) == {}


@pytest.mark.parametrize("is_single_file", [False, True])
def test_recovery_preserves_foreign_files_at_output(command, job_directory, capsys, is_single_file):
    if is_single_file:
        command[1] += "/k=0/0.parquet"
    assert run_with_fault(command, kill_process, path_suffix="/out") == -signal.SIGKILL
    foreign_file = job_directory / "out" if is_single_file else job_directory / "out" / "notes.txt"
    foreign_file.parent.mkdir(exist_ok=True)
    foreign_file.write_text("mine")
    assert run(command) == 1
    assert "move it away" in capsys.readouterr().err
    assert foreign_file.read_text() == "mine"
    foreign_file.unlink()
    assert run(command) == 0


def test_recovery_preserves_scaler_saved_meanwhile(command, source, job_directory):
    assert run_with_fault(command, kill_process, path_suffix="out.scaler.json") == -signal.SIGKILL
    saved = job_directory / "out.scaler.json"
    ss.fit(source, "minmax").save(saved)
    saved_bytes = saved.read_bytes()
    assert run(command) == 1
    assert (saved.read_bytes(), (job_directory / "out").exists()) == (saved_bytes, False)
    assert run([*command, "--overwrite"]) == 0
    assert ss.load(saved).stats["method"][0] == "standard"


def test_recovery_rewrites_lost_scaler_draft(command, job_directory):
    assert run([*command, "--method", "minmax"]) == 0
    command.append("--overwrite")
    assert run_with_fault(command, kill_process, path_suffix="out.scaler.json") == -signal.SIGKILL
    (draft,) = job_directory.glob(".scaler-*")
    draft.unlink()
    assert run(command) == 0
    assert ss.load(job_directory / "out.scaler.json").stats["method"][0] == "standard"


@pytest.mark.parametrize("removed_path", ["out", "out/k=0/0.parquet", "out.scaler.json"])
def test_files_removed_after_commit_are_written_again(command, job_directory, removed_path):
    command.append("--overwrite")
    assert run_with_fault(command, kill_process, path_suffix="receipts", step=1) == -signal.SIGKILL
    published = select_output_and_scaler(read_tree(job_directory))
    if removed_path == "out":
        shutil.rmtree(job_directory / removed_path)
    else:
        (job_directory / removed_path).unlink()
    assert run(command) == 0
    assert select_output_and_scaler(read_tree(job_directory)) == published


def test_data_is_synced_before_rename_and_directories_before_exit(
    source, job_directory, monkeypatch
):
    synced = set()
    unsynced = set()
    moved = []
    original_fsync = os.fsync
    original_replace = os.replace

    def record_sync(descriptor):
        inode = os.fstat(descriptor).st_ino
        synced.add(inode)
        unsynced.discard(inode)
        original_fsync(descriptor)

    def record_move(old, new):
        if Path(new).parent == job_directory / "new":
            assert {path.stat().st_ino for path in (Path(old), *Path(old).rglob("*"))} <= synced
            assert not unsynced
            unsynced.add(Path(new).parent.stat().st_ino)
            moved.append(Path(new).name)
        original_replace(old, new)

    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(os, "replace", record_move)
    ss.scale(source, job_directory / "new" / "out")
    assert moved == ["out.scaler.json", "out"]
    assert not unsynced
    assert job_directory.stat().st_ino in synced


@pytest.mark.parametrize("change", ["rewritten", "touched", "removed"])
def test_input_changed_after_writing_raises(source, job_directory, monkeypatch, change):
    first = source / "k=0" / "0.parquet"
    original = StagingDirectory.save_checkpoint
    change_input = {
        "rewritten": lambda: make_files(source, 1, seed=1),
        "touched": lambda: os.utime(first, (1, 1)),
        "removed": lambda: first.unlink(missing_ok=True),
    }[change]

    def save_checkpoint(*args):
        original(*args)
        change_input()

    monkeypatch.setattr(StagingDirectory, "save_checkpoint", save_checkpoint)
    with pytest.raises(ss.StorageError, match=r"0\.parquet( changed during|: it does not exist)"):
        ss.scale(source, job_directory / "out", threads=1)
    assert [path.name for path in job_directory.iterdir()] == [STAGING_NAME]


def test_input_changed_between_passes_raises(source, job_directory, monkeypatch):
    original = StagingDirectory.recover_checkpoints

    def recover_checkpoints(*args):
        make_files(source, seed=1)
        return original(*args)

    monkeypatch.setattr(StagingDirectory, "recover_checkpoints", recover_checkpoints)
    with pytest.raises(ss.StorageError, match="changed during the job"):
        ss.scale(source, job_directory / "out")
    assert read_tree(job_directory) == {}


@pytest.mark.parametrize("is_single_file", [False, True])
def test_replaced_output_keeps_its_permissions(source, job_directory, is_single_file):
    source = source / "k=0" / "0.parquet" if is_single_file else source
    ss.scale(source, job_directory / "out")
    for path in job_directory.iterdir():
        path.chmod(0o700)
    ss.scale(source, job_directory / "out", "minmax", overwrite=True)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in job_directory.iterdir()]
    assert modes == [0o700] * (2 if is_single_file else 3)


def test_unwritable_scaler_fails_before_fit(source, job_directory, monkeypatch):
    (job_directory / "file").touch()
    monkeypatch.delattr("streamscale.fitting.fit.fit_model")
    with pytest.raises(ss.StorageError, match=r"file/s\.json"):
        ss.scale(source, job_directory / "out", save=job_directory / "file" / "s.json")
    assert read_tree(job_directory) == {"file": b""}


def test_file_added_during_commit_is_not_deleted(source, job_directory, monkeypatch):
    ss.scale(source, job_directory / "out")
    original = Commit.store_plan

    def store_plan(commit):
        original(commit)
        (job_directory / "out" / "k=0" / "notes.txt").write_text("mine")

    with monkeypatch.context() as patch:
        patch.setattr(Commit, "store_plan", store_plan)
        with pytest.raises(ss.ExistsError, match="move that away"):
            ss.scale(source, job_directory / "out", "minmax", overwrite=True)
    with pytest.raises(ss.ExistsError, match="move that away"):
        ss.scale(source, job_directory / "out", overwrite=True)
    (foreign_file,) = job_directory.rglob("notes.txt")
    foreign_file.unlink()
    ss.scale(source, job_directory / "out", overwrite=True)
    assert sorted(os.listdir(job_directory)) == [
        ".out.streamscale-manifest",
        "out",
        "out.scaler.json",
    ]


def test_only_hadoop_checksum_of_replaced_file_is_removed(source, job_directory):
    (job_directory / "out").write_text("previous")
    (job_directory / ".out.crc").write_bytes(b"crc\0\0\0\2\0")
    (job_directory / ".out.scaler.json.crc").write_text("mine")
    ss.scale(source / "k=0" / "0.parquet", job_directory / "out", overwrite=True)
    assert sorted(os.listdir(job_directory)) == [".out.scaler.json.crc", "out", "out.scaler.json"]


def test_macos_sync_flushes_drive_cache(job_directory, monkeypatch):
    import fcntl

    flushed = []
    monkeypatch.setattr("streamscale.storage.disk.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda file, command: flushed.append((os.fstat(file), command))
    )
    publish_file(Location.parse(job_directory / "small"), b"data", overwrite=False)
    expected = {(path.stat().st_ino, 51) for path in (job_directory, job_directory / "small")}
    assert expected <= {(status.st_ino, command) for status, command in flushed}
