# ruff: noqa: F401, F811
import itertools
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import streamscale as ss
from streamscale.cli import run
from streamscale.output import incremental
from tests.s3 import s3
from tests.storage.faults import (
    kill_process,
    raise_interrupt,
    read_tree,
    run_with_fault,
    select_subtree,
)
from tests.storage.proxy import Proxy, run_in_subprocess
from tests.stores import azure_store, gcs_store, s3_store, store

SAMPLES = Path(__file__).with_name("samples")
MANIFEST = ".out.streamscale-manifest"
NAMES = ["a.parquet", "day=1/a.parquet", "day=1/b.parquet", "day=2/hour=0/a.parquet"]

# A snapshot has the version of each source file that exists at the time of one run.
SNAPSHOTS = st.lists(
    st.dictionaries(st.sampled_from(NAMES), st.integers(0, 2), min_size=1), min_size=2, max_size=3
)
EVERY_CHANGE = [{NAMES[0]: 0, NAMES[1]: 0, NAMES[3]: 0}, {NAMES[0]: 0, NAMES[1]: 1, NAMES[2]: 0}]


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(pa.table({"x": [0.0, 10.0]}))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_parquet(name, version):
    """Return a file whose versions differ in one marker value, and have the same size and tail."""
    columns = {"x": [0.0, 1.0 + version, float("nan"), 10.0], "name": [name] * 4}
    table = pa.table(columns | {"padding": [bytes(9000)] * 4})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none")
    return sink.getvalue().to_pybytes()


def write_snapshot(snapshot, directory=Path("in")):
    """Make `directory` contain the files of `snapshot`, touching only those that differ."""
    for file in directory.rglob("*.parquet"):
        if file.relative_to(directory).as_posix() not in snapshot:
            file.unlink()
    for name, version in snapshot.items():
        file = directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_bytes() != encode_parquet(name, version):
            file.write_bytes(encode_parquet(name, version))
            os.utime(file, (1, 1))  # as `cp -p` and `rsync -a` leave it


def compute_marker_values(snapshot):
    return {f"/{name}": (1.0 + version - 5) / 5 for name, version in snapshot.items()}


def read_marker_values(tree):
    """Return the scaled marker value of each output file in `tree`."""
    files = select_subtree(tree, "out").items()
    tables = {
        path: pq.read_table(pa.BufferReader(data)) for path, data in files if path != "/_SUCCESS"
    }
    assert all(table["name"].to_pylist() == [path[1:]] * 4 for path, table in tables.items())
    return {path: table["x"][1].as_py() for path, table in tables.items()}


def check_interrupted(tree, before, snapshot):
    now = read_marker_values(tree)
    after = compute_marker_values(snapshot)
    assert now.items() <= before.items() | after.items()
    assert "out/_SUCCESS" not in tree or now in (before, after)
    assert before.items() & after.items() <= now.items()


def get_changes(report):
    return report.added, report.replaced, report.removed, report.unchanged


def read_output_versions():
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("out").rglob("*.*")
    }


def restore_directory(directory, copy):
    shutil.rmtree(directory)
    shutil.copytree(copy, directory)


@given(SNAPSHOTS)
@example(EVERY_CHANGE)
@settings(max_examples=1)
def test_incremental_run_recovers_from_kill_at_any_local_step(scaler, snapshots):
    with TemporaryDirectory() as root:
        source = Path(root, "in")
        job_directory = Path(root, "job")
        saved = Path(root, "s.json")
        scaler.save(saved)
        job_directory.mkdir()
        command = [
            "transform",
            saved,
            source,
            "-o",
            job_directory / "out",
            "--incremental",
            "--overwrite",
        ]
        for number, snapshot in enumerate(snapshots):
            before = read_marker_values(read_tree(job_directory))
            write_snapshot(snapshot, source)
            copy = shutil.copytree(job_directory, Path(root, f"copy{number}"))
            for step in itertools.count():
                restore_directory(job_directory, copy)
                is_done = run_with_fault(command, kill_process, step=step) is None
                check_interrupted(read_tree(job_directory), before, snapshot)
                assert run(list(map(str, command))) == 0
                assert read_marker_values(read_tree(job_directory)) == compute_marker_values(
                    snapshot
                ), step
                assert sorted(os.listdir(job_directory)) == [MANIFEST, "out"]
                assert (job_directory / "out" / "_SUCCESS").exists()
                if is_done:
                    break
            scaler.transform_files(
                source, job_directory / "out", overwrite=True
            )  # passes the ownership check


def test_incremental_run_recovers_from_kill_at_any_request(scaler, store, tune):
    tune(lease_timeout_seconds=0)
    first, snapshot = EVERY_CHANGE
    write_snapshot(first)
    scaler.transform_files("in", store.build_uri("out"), incremental=True)
    write_snapshot(snapshot)
    options = {"incremental": True, "overwrite": True}
    with Proxy(store.port) as proxy:
        states = proxy.record_states(store)
        scaler.save("s.json")
        flags = ["--incremental", "--overwrite", "--threads", "1"]
        run_in_subprocess(
            "transform", "s.json", "in", "-o", store.route_through(proxy).build_uri("out"), *flags
        )
        proxy.shutdown()
    assert len(states) > 10
    for state in states.values():
        check_interrupted(state, compute_marker_values(first), snapshot)
        store.restore(state)
        scaler.transform_files("in", store.build_uri("out"), **options)
        tree = store.read_objects()
        assert read_marker_values(tree) == compute_marker_values(snapshot)
        assert sorted(tree) == [
            "out/_SUCCESS",
            *sorted(f"out/{name}" for name in snapshot),
        ]


def test_source_changed_during_interrupted_commit_is_detected(scaler, s3_store, monkeypatch):
    bucket = s3_store.create_sibling()
    write_snapshot({"a.parquet": 0})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("streamscale.output.commit.Commit.apply_plan", lambda _: raise_interrupt())
        scaler.transform_files("in", bucket.build_uri("out"), incremental=True)
    snapshot = {"a.parquet": 1}
    write_snapshot(snapshot)
    scaler.transform_files("in", bucket.build_uri("out"), incremental=True, overwrite=True)
    assert read_marker_values(bucket.read_objects()) == compute_marker_values(snapshot)


def test_store_object_is_compared_by_etag_and_content(scaler, s3_store):
    bucket = s3_store.create_sibling()
    arguments = (bucket.build_uri("in"), bucket.build_uri("out"))
    bucket.put("in/a.parquet", encode_parquet("a.parquet", 0))
    scaler.transform_files(*arguments)
    fitted = ss.fit(bucket.build_uri("in"))
    assert scaler.transform_files(*arguments, incremental=True).rows == 0
    assert fitted.update(bucket.build_uri("in"), incremental=True).rows == 4

    bucket.put("in/a.parquet", encode_parquet("a.parquet", 1))
    assert scaler.transform_files(*arguments, incremental=True, overwrite=True).replaced == 1
    with pytest.raises(ss.DataError, match=r"a\.parquet"):
        fitted.update(bucket.build_uri("in"), incremental=True)


def test_partly_downloaded_object_is_never_counted_twice(s3_store, write):
    values = np.random.default_rng(0).random((2, 300_000))
    data = write({"x": values[0], "y": values[1]}).read_bytes()
    bucket = s3_store.create_sibling()
    bucket.put("in/a.parquet", data)
    fitted = ss.fit(bucket.build_uri("in"), columns="x")
    assert fitted.update(bucket.build_uri("in"), incremental=True).rows == 300_000
    bucket.put("in/copy.parquet", data)
    with pytest.raises(ss.DataError, match="copy"):
        fitted.update(bucket.build_uri("in"), incremental=True)
    with pytest.raises(ss.DataError):
        ss.merge(fitted, ss.fit("in.parquet", columns="x"))


@given(SNAPSHOTS, st.sampled_from([None, 1]))
@settings(max_examples=25)
def test_report_counts_changes_and_data_loss_requires_overwrite(scaler, snapshots, part_size):
    with TemporaryDirectory() as root:
        source = Path(root, "in")
        output = Path(root, "out")
        before = {}
        for snapshot in snapshots:
            write_snapshot(snapshot, source)
            added = snapshot.keys() - before.keys()
            removed = before.keys() - snapshot.keys()
            unchanged = snapshot.items() & before.items()
            replaced = len(snapshot) - len(added) - len(unchanged)
            options = {"incremental": True, "part_size": part_size}
            if removed or replaced:
                previous_tree = read_tree(Path(root))
                with pytest.raises(ss.DataError, match=r"(is gone|has changed).*overwrite=True"):
                    scaler.transform_files(source, output, **options)
                assert read_tree(Path(root)) == previous_tree
            report = scaler.transform_files(
                source, output, overwrite=bool(removed or replaced), **options
            )
            assert get_changes(report) == (len(added), replaced, len(removed), len(unchanged))
            full = Path(root, "full")
            scaler.transform_files(source, full, overwrite=True, part_size=part_size)
            assert read_tree(output).keys() == read_tree(full).keys()
            for file in full.rglob("*.parquet"):
                assert pl.read_parquet(file).equals(
                    pl.read_parquet(output / file.relative_to(full))
                )
            before = snapshot


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_new_file_is_added_without_opening_old_files(scaler, suffix, monkeypatch):
    def add_source(name):
        frame = pl.DataFrame({"x": [0.0, 10.0]})
        file = f"in/{name}.{suffix}"
        getattr(frame, f"write_{suffix.replace('arrow', 'ipc')}")(file)

    os.mkdir("in")
    add_source("old")
    ss.scale("in", "out")
    before = read_output_versions()
    add_source("new")
    original = incremental.open_files
    opened = []

    def open_files(*args):
        opened.extend(file.relative_path for file in args[-1])
        return original(*args)

    monkeypatch.setattr(incremental, "open_files", open_files)
    report = ss.load("out.scaler.json").transform_files("in", "out", incremental=True)
    assert (get_changes(report), report.files, report.rows) == ((1, 0, 0, 1), 2, 2)
    assert opened == [f"new.{suffix}"]
    assert before.items() < read_output_versions().items()


def test_touched_source_is_not_rewritten(scaler):
    write_snapshot({"a.parquet": 0})
    scaler.transform_files("in", "out", incremental=True)
    os.utime("in/a.parquet")
    reports = [scaler.transform_files("in", "out", incremental=True) for _ in range(2)]
    assert [(get_changes(report), report.rows) for report in reports] == [((0, 0, 0, 1), 0)] * 2


def test_small_source_is_compared_by_content(scaler, write):
    write({"x": [0.0, 1.0, 9.0]}, "in/a.parquet")
    scaler.transform_files("in", "out")
    write({"x": [0.0, 1.0, 9.0]}, "in/a.parquet")
    assert scaler.transform_files("in", "out", incremental=True).rows == 0
    write({"x": [0.0, 2.0, 9.0]}, "in/a.parquet")
    os.utime("out/a.parquet", (2e9, 2e9))
    with pytest.raises(ss.DataError, match="has changed"):
        scaler.transform_files("in", "out", incremental=True)


def test_older_directory_with_other_data_is_detected(scaler, write):
    write({"x": [1.0]}, "in/a.parquet")
    write({"x": [2.0]}, "other/a.parquet")
    scaler.transform_files("in", "out")
    with pytest.raises(ss.DataError, match="has changed"):
        scaler.transform_files("other", "out", incremental=True)


@pytest.mark.parametrize("change", ["scaler", "dtype"])
def test_directory_never_mixes_two_transforms(scaler, change):
    write_snapshot({"a.parquet": 0})
    scaler.transform_files("in", "out", incremental=True)
    write_snapshot({"a.parquet": 0, "b.parquet": 0})
    other = ss.fit("in", "minmax") if change == "scaler" else scaler
    options = {"incremental": True, "dtype": "float32" if change == "dtype" else None}
    before = read_tree(Path())
    with pytest.raises(ss.DataError, match=r"by the scaler|the options have"):
        other.transform_files("in", "out", **options)
    assert read_tree(Path()) == before
    assert get_changes(other.transform_files("in", "out", overwrite=True, **options)) == (
        1,
        1,
        0,
        0,
    )
    assert len({pl.read_parquet(file)["x"][1] for file in Path("out").glob("*.parquet")}) == 1


@pytest.mark.parametrize("name", ["notes.txt", "a.parquet", "b.parquet"])
def test_foreign_file_is_never_removed(scaler, name):
    write_snapshot({"a.parquet": 0})
    scaler.transform_files("in", "out", incremental=True)
    shutil.copy("in/a.parquet", f"out/{name}")
    write_snapshot({"b.parquet": 0})
    before = read_tree(Path())
    with pytest.raises(ss.ExistsError, match="did not put there"):
        scaler.transform_files("in", "out", incremental=True, overwrite=True)
    assert read_tree(Path()) == before


def test_deleted_output_is_rewritten(scaler):
    snapshot = dict.fromkeys(NAMES, 0)
    write_snapshot(snapshot)
    scaler.transform_files("in", "out")
    os.remove(f"out/{NAMES[3]}")
    os.remove("out/_SUCCESS")
    assert get_changes(scaler.transform_files("in", "out", incremental=True)) == (1, 0, 0, 3)
    assert read_marker_values(read_tree(Path())) == compute_marker_values(snapshot)
    assert os.path.exists("out/_SUCCESS")


def test_new_file_may_lack_column_but_not_change_its_case(write):
    write({"x": [0.0, 2.0], "y": [0.0, 2.0]}, "in/a.parquet")
    scaler = ss.scale("in", "out")
    write({"x": [1.0]}, "in/b.parquet")
    assert scaler.transform_files("in", "out", incremental=True).added == 1
    write({"x": [1.0], "Y": [1.0]}, "in/c.parquet")
    with pytest.raises(ss.DataError, match="calls it 'Y'"):
        scaler.transform_files("in", "out", incremental=True)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_output_of_any_format_version_is_extended(version):
    shutil.copytree(SAMPLES / version / "out", "out")
    shutil.copytree(SAMPLES / "in", "in")
    scaler = ss.load(SAMPLES / version / "out.scaler.json")
    shutil.copytree("in/day=1", "in/day=3")
    reports = [scaler.transform_files("in", "out", incremental=True) for _ in range(2)]
    assert [get_changes(report) for report in reports] == [(1, 0, 0, 2), (0, 0, 0, 3)]
    assert reports[1].rows == 0
    assert pl.read_parquet("out")["x"].to_list() == [-1, -1, 1, 1, -1, -1]


def test_partly_replaced_directory_is_not_read(scaler):
    first, snapshot = EVERY_CHANGE
    write_snapshot(first)
    scaler.transform_files("in", "out")
    scaler.save("s.json")
    write_snapshot(snapshot)
    paths = [Path(name).absolute() for name in ("s.json", "in", "out")]
    command = ["transform", *paths[:2], "-o", paths[2], "--incremental", "--overwrite"]
    assert run_with_fault(command, kill_process, path_suffix="out/day=1/b.parquet") == -9
    with pytest.raises(ss.DataError, match="without _SUCCESS"):
        ss.fit("out")


def test_unsupported_incremental_jobs_are_rejected(scaler):
    write_snapshot({"a.parquet": 0})
    with pytest.raises(ss.OptionError, match="incremental requires files"):
        scaler.transform_files(pa.table({"x": [1.0]}), "out", incremental=True)
    with pytest.raises(ss.OptionError, match="never written to"):
        scaler.transform_files("in", "in/out", incremental=True)
    with pytest.raises(ss.ExistsError, match="adds to a directory"):
        scaler.transform_files("in/*.parquet", "in/a.parquet", incremental=True, overwrite=True)
    with pytest.raises((ss.OptionError, TypeError), match="incremental"):
        ss.scale("in", "out", incremental=True)
    assert sorted(read_tree(Path())) == ["in", "in/a.parquet"]


def test_update_command_counts_each_file_once(write, capsys):
    days = np.random.default_rng(0).normal(size=(3, 20))
    update = ["update", "s.json", "in", "-o", "s.json", "--json"]
    write({"x": days[0]}, "in/day=0/a.parquet")
    assert run(["fit", "in", "-o", "s.json"]) == 0
    for day in (1, 2, 2):  # the last run sees the same file again
        write({"x": days[day]}, f"in/day={day}/a.parquet")
        before = Path("s.json").read_bytes()
        assert run([*update, "--incremental"]) == run([*update, "--overwrite"]) == 1
        assert Path("s.json").read_bytes() == before
        capsys.readouterr()
        assert run([*update, "--incremental", "--overwrite"]) == 0
        assert json.loads(capsys.readouterr().out)["rows"] == 20 * (day + 1)
    stats = ss.load("s.json").update("in", incremental=True).stats
    assert stats.select("mean", "std").row(0) == pytest.approx((days.mean(), days.std()))
    assert run(["update", "s.json", "in", "-o", "in/s.json", "--incremental"]) == 2
