import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pytest

import streamscale as ss
from streamscale import version
from streamscale.execution.workers import Workers, report_progress
from streamscale.options.read import ReadOptions
from streamscale.output.writer import OutputWriter
from tests.clusters import EVERY_OPTION, read_files, scale_into, write_parts

SPAWN = multiprocessing.get_context("spawn")


@dataclass
class FunctionTask:
    function: Any
    size: int = 1

    def __call__(self):
        return self.function()


class DuplicatingExecutor(ThreadPoolExecutor):
    """Runs every task twice concurrently, as when a slow worker is presumed dead."""

    def submit(self, *call):
        def run_twice():
            with ThreadPoolExecutor(2) as pool:
                first = pool.submit(*call)
                second = pool.submit(*call)
            return first.result() and second.result()

        return super().submit(run_twice)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def process_pool():
    with ProcessPoolExecutor(2, SPAWN) as pool:
        yield pool


@pytest.mark.parametrize("options", EVERY_OPTION.values(), ids=EVERY_OPTION)
def test_executors_match_single_thread_output(source_directory, process_pool, tmp_path, options):
    expected = scale_into(tmp_path / "one", source_directory, threads=1, **options)
    assert (
        scale_into(tmp_path / "processes", source_directory, executor=process_pool, **options)
        == expected
    )
    with ThreadPoolExecutor(3) as threads:
        assert (
            scale_into(tmp_path / "threads", source_directory, executor=threads, **options)
            == expected
        )


@pytest.mark.parametrize(
    ("suffix", "write_table"), [("csv", pa.csv.write_csv), ("arrow", pa.feather.write_feather)]
)
def test_csv_and_ipc_sources_run_in_processes(process_pool, tmp_path, suffix, write_table):
    source = tmp_path / "in"
    source.mkdir()
    for i in range(3):
        table = pa.table({"x": np.random.default_rng(i).normal(size=500), "s": ["a"] * 500})
        write_table(table, str(source / f"{i}.{suffix}"))
    expected = scale_into(tmp_path / "local", source)
    assert scale_into(tmp_path / "remote", source, executor=process_pool) == expected


def test_in_memory_data_does_not_use_executor():
    class UnusableExecutor:
        submit = None

    table = pa.table({"x": [1.0, 2.0, 4.0]})
    assert ss.fit(table, executor=UnusableExecutor()) == ss.fit(table)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_forking_pool_does_not_hang_in_polars(source_directory):
    script = """
import multiprocessing, sys, polars as pl, streamscale as ss
from concurrent.futures import ProcessPoolExecutor
pl.select(pl.int_range(10**6)).to_series().shuffle().sort()
with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    for options in ({"where": "n > 2 and x < 5"}, {"by": "shop"}):
        assert ss.fit(sys.argv[1], **options) == ss.fit(sys.argv[1], executor=pool, **options)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, source_directory], start_new_session=True
    ) as job:
        try:
            assert job.wait(timeout=90) == 0
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise


@pytest.mark.parametrize("method", ["standard", "robust"])
def test_duplicated_tasks_do_not_change_output(source_directory, tmp_path, method):
    with DuplicatingExecutor(2) as executor:
        actual = scale_into(tmp_path / "twice", source_directory, method=method, executor=executor)
    assert actual == scale_into(tmp_path / "once", source_directory, method=method)


def install_crash_on_last_file():
    original = OutputWriter._rewrite_parquet

    def rewrite_parquet(writer, files, *args):
        if files[-1].relative_path == "day=2/35.parquet":
            os._exit(1)
        return original(writer, files, *args)

    OutputWriter._rewrite_parquet = rewrite_parquet


def test_broken_pool_publishes_nothing_and_job_resumes(source_directory, process_pool, tmp_path):
    scaler = ss.fit(source_directory)
    output = tmp_path / "job" / "out"
    with (
        ProcessPoolExecutor(1, SPAWN, install_crash_on_last_file) as pool,
        pytest.raises(ss.ClusterError, match="running the job again resumes it"),
    ):
        scaler.transform_files(source_directory, output, executor=pool)
    assert not output.exists()

    assert scaler.transform_files(source_directory, output, executor=process_pool).reused > 0
    scaler.transform_files(source_directory, tmp_path / "expected" / "out")
    assert read_files(tmp_path / "job") == read_files(tmp_path / "expected")


def test_shut_down_pool_raises_cluster_error(source_directory):
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(ss.ClusterError, match="after shutdown"):
        ss.fit(source_directory, executor=pool)


def test_version_mismatch_names_worker(source_directory, monkeypatch):
    monkeypatch.setattr(version, "__version__", "0.0.1")
    message = r"a worker on \S+ cannot run the job: it has streamscale 0\.0\.1, not"
    with ThreadPoolExecutor(1) as pool, pytest.raises(ss.ClusterError, match=message):
        ss.fit(source_directory, executor=pool)


def test_results_are_ordered_with_bounded_pending_tasks():
    created_indices = []

    def iter_tasks():
        for i in range(30):
            created_indices.append(i)
            yield FunctionTask(lambda i=i: time.sleep(0.002 * (i % 3)) or i)

    with ThreadPoolExecutor(2) as pool, Workers(ReadOptions(executor=pool)) as workers:
        for expected, result in zip(range(30), workers.run_tasks(iter_tasks()), strict=True):
            assert result == expected
            assert len(created_indices) - result <= 4


def test_file_tasks_run_concurrently_and_share_threads():
    barrier = threading.Barrier(2, timeout=20)

    def run_file_task(start):
        barrier.wait()
        return list(workers.run_subtasks(partial(int, start + i) for i in range(20)))

    with Workers(ReadOptions(threads=2)) as workers:
        results = workers.run_file_tasks(
            [partial(run_file_task, start) for start in (0, 20, 40, 60)]
        )
    assert sum(results, []) == list(range(80))  # noqa: RUF017


def test_large_files_are_written_concurrently(write, tmp_path, monkeypatch):
    barrier = threading.Barrier(2, timeout=20)
    original = OutputWriter.write_file

    def write_file(*args):
        barrier.wait()
        return original(*args)

    for name in "ab":
        source = write({"x": np.random.default_rng(ord(name)).random(1000)}, f"in/{name}.parquet")
    scaler = ss.fit(source)
    scaler.transform_files(source.parent, tmp_path / "one" / "out", threads=1)
    monkeypatch.setattr(OutputWriter, "write_file", write_file)
    scaler.transform_files(source.parent, tmp_path / "two" / "out", threads=2)
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


def test_failure_stops_running_tasks_before_raising():
    started = threading.Event()
    ended = threading.Event()

    def raise_data_error():
        started.wait()
        raise ss.DataError("bad")

    def run_until_cancelled():
        started.set()
        try:
            while True:
                report_progress(0)
                time.sleep(0.01)
        finally:
            ended.set()

    with (
        Workers(ReadOptions(threads=2)) as workers,
        pytest.raises(ss.DataError),
        workers.start_phase(),
    ):
        list(workers.run_tasks([FunctionTask(raise_data_error), FunctionTask(run_until_cancelled)]))
    assert ended.is_set()


def test_progress_bar_is_hidden_by_default_without_terminal(source_directory, capsys):
    ss.fit(source_directory)
    assert capsys.readouterr() == ("", "")
    ss.fit(source_directory, progress=True)
    out, err = capsys.readouterr()
    assert (out, "fitting" in err) == ("", True)
