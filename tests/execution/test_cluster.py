import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale import cli, version
from streamscale.execution.progress import show_progress_bar
from streamscale.execution.workers import Workers
from streamscale.fitting.first_pass import FirstPassAccumulator
from streamscale.options.read import ReadOptions
from streamscale.output.writer import OutputWriter
from streamscale.tuning import override_tuning
from tests.clusters import (
    EVERY_OPTION,
    read_files,
    run_dask_cluster,
    scale_into,
    wait_until,
    write_parts,
)
from tests.s3 import bucket, s3  # noqa: F401
from tests.support import COMMAND, ROOT, read_code_blocks

pytest.importorskip("distributed")

LAST_FILE = "day=2/35.parquet"


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def dask(tmp_path_factory, s3):  # noqa: F811
    """Two workers, which inherit the S3 server's endpoint and keys."""
    with run_dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as started:
        yield started


@pytest.fixture
def client(dask):
    missing_count = 2 - len(dask.client.nthreads())
    if missing_count:
        dask.add_workers(missing_count)
    return dask.client


@contextmanager
def patch_workers(client, install_patch, *arguments, workers=None):
    """Call `install_patch(monkeypatch, *arguments)` on `workers`, and undo it on exit."""
    client.run(_apply_patch, install_patch, arguments, workers=workers)
    try:
        yield
    finally:
        client.run(_remove_patches, on_error="ignore")


_patches = pytest.MonkeyPatch()


def _apply_patch(install_patch, arguments):
    install_patch(_patches, *arguments)


def _remove_patches():
    _patches.undo()


def install_write_hook(patch, hook, *arguments):
    """Call `hook(relative_path, *arguments)` when an output file is opened and still empty."""
    original = OutputWriter._rewrite_parquet

    def rewrite_parquet(writer, files, *args):
        for file in files:
            hook(file.relative_path, *arguments)
        return original(writer, files, *args)

    patch.setattr(OutputWriter, "_rewrite_parquet", rewrite_parquet)


def kill_worker_once(path, marker_file):
    if path.endswith("20.parquet") and not marker_file.exists():
        marker_file.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def install_crash_in_fit(patch, marker_file):
    original = FirstPassAccumulator.update_from_source

    def update_from_source(accumulator, source, *args):
        kill_worker_once(source.label, marker_file)
        original(accumulator, source, *args)

    patch.setattr(FirstPassAccumulator, "update_from_source", update_from_source)


def raise_disk_full(path):
    if path == LAST_FILE:
        raise ss.StorageError("no space left on device")


def mark_and_wait(path, marker_file, seconds):
    marker_file.touch()
    time.sleep(seconds)


def simulate_unmount(patch, directory):
    original = os.stat

    def get_status(path, *args, **kwargs):
        return original(str(path).replace(str(directory), "/unmounted"), *args, **kwargs)

    patch.setattr(os, "stat", get_status)


def simulate_old_version(patch):
    patch.setattr(version, "__version__", "0.0.1")


def count_executed_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("options", EVERY_OPTION.values(), ids=EVERY_OPTION)
def test_cluster_output_matches_local_output(client, source_directory, tmp_path, options):
    before = count_executed_tasks(client)
    actual = scale_into(tmp_path / "remote", source_directory, executor=client, **options)
    assert actual == scale_into(tmp_path / "local", source_directory, **options)
    assert count_executed_tasks(client) > before


def test_update_and_inverse_run_on_cluster(client, source_directory, tmp_path):
    scaler = ss.fit(source_directory / "day=0")
    assert scaler.update(source_directory / "day=1", executor=client) == scaler.update(
        source_directory / "day=1"
    )
    scaled = tmp_path / "scaled"
    scaler.transform_files(source_directory, scaled)
    remote = scaler.inverse_transform_files(scaled, tmp_path / "remote", executor=client)
    local = scaler.inverse_transform_files(scaled, tmp_path / "local")
    assert (remote.rows, remote.columns) == (local.rows, local.columns)
    assert read_files(tmp_path / "remote") == read_files(tmp_path / "local")


def test_large_file_is_split_by_row_groups(client, write, tmp_path):
    values = np.random.default_rng(0).normal(size=2_000_000)
    source = write({"x": values}, row_group_size=125_000, use_dictionary=False)
    before = count_executed_tasks(client)
    scaler = ss.fit(source, executor=client)
    assert scaler == ss.fit(source)
    assert count_executed_tasks(client) - before >= 4

    actual = scale_into(tmp_path / "remote", source, executor=client, part_size=4_500_000)
    assert actual == scale_into(tmp_path / "local", source, part_size=4_500_000)
    files = sorted((tmp_path / "remote" / "out").glob("*.parquet"))
    assert len(files) == 4
    scaled = np.concatenate([pq.read_table(file)["x"] for file in files])
    np.testing.assert_allclose(scaled, (values - values.mean()) / values.std(), atol=1e-12)
    assert scale_into(tmp_path / "a", source, executor=client) == scale_into(tmp_path / "b", source)


def test_small_files_share_tasks(client, write, tmp_path):
    for i in range(320):
        write({"x": [i, 0.5]}, f"in/{i}.parquet")
    before = count_executed_tasks(client)
    ss.scale(tmp_path / "in", tmp_path / "out", executor=client)
    assert count_executed_tasks(client) - before < 320 / 5


def test_small_tasks_are_batched_and_return_results_in_order(client, tmp_path):
    marker_files = [tmp_path / str(index) for index in range(100)]
    before = count_executed_tasks(client)
    with Workers(ReadOptions(executor=client)) as workers:
        results = list(workers.run_tasks(MarkerTask(file, 0) for file in marker_files))
    assert results == marker_files
    assert all(file.exists() for file in marker_files)
    assert 8 <= count_executed_tasks(client) - before <= 16


def test_large_scaler_is_sent_once(client, write, tmp_path, monkeypatch):
    for i in range(16):
        keys = np.arange(i * 4000, (i + 1) * 4000).repeat(2)
        write({"k": keys, "x": np.sin(np.arange(len(keys)) + i)}, f"in/{i}.parquet")
    scaler = ss.fit(tmp_path / "in", by="k")
    sent_bytes = []

    def submit(*call, submit=client.submit, **options):
        sent_bytes.append(sum(len(part) for part in call if isinstance(part, bytes)))
        return submit(*call, **options)

    monkeypatch.setattr(client, "submit", submit)
    scaler.transform_files(tmp_path / "in", tmp_path / "remote", executor=client)
    scaler.transform_files(tmp_path / "in", tmp_path / "local")
    assert read_files(tmp_path / "remote") == read_files(tmp_path / "local")
    assert max(sent_bytes) > 2_000_000
    assert sum(sent_bytes) - max(sent_bytes) < 100_000


def test_workers_read_and_write_object_store(client, s3, bucket, tmp_path):  # noqa: F811
    source_directory = write_parts(tmp_path / "parts", 4)
    s3.upload(source_directory, f"{bucket}/in")
    ss.scale(f"{bucket}/in", f"{bucket}/job/out", "robust", executor=client)
    actual = {key: data for key, data in s3.read_objects(f"{bucket}/job").items() if data}
    expected = scale_into(tmp_path / "local", source_directory, method="robust")
    del actual["out.scaler.json"], expected["out.scaler.json"]  # they have version tags
    assert actual == {key: data for key, data in expected.items() if data}
    scalers = f"{bucket}/job/out.scaler.json", tmp_path / "local" / "out.scaler.json"
    assert ss.load(scalers[0]) == ss.load(scalers[1])
    assert "_SUCCESS" in s3.read_objects(f"{bucket}/job/out")


def test_command_accepts_scheduler_address(dask, client, source_directory, tmp_path):
    before = count_executed_tasks(client)
    output = tmp_path / "remote" / "out"
    command = [*COMMAND, "scale", source_directory, "-o", output, "--cluster", dask.address]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert read_files(tmp_path / "remote") == scale_into(tmp_path / "local", source_directory)
    assert count_executed_tasks(client) > before


def test_command_names_unreachable_scheduler(source_directory, tmp_path, capsys, tune):
    tune(cluster_connect_timeout_seconds=0.2)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        assert (
            cli.run(["fit", str(source_directory), "-o", str(tmp_path / "s"), "--cluster", address])
            == 1
        )
    assert f"cannot reach a Dask scheduler at {address}" in capsys.readouterr().err


def test_progress_bar_reaches_total(client, source_directory, tmp_path, monkeypatch, capsys):
    bars = {}

    @contextmanager
    def record_progress(title, total, is_enabled):
        steps = []
        bars[title] = total, steps
        with show_progress_bar(title, total, is_enabled) as advance_bar:

            def record_step(size):
                steps.append(size)
                advance_bar(size)

            yield record_step

    monkeypatch.setattr("streamscale.execution.workers.show_progress_bar", record_progress)
    ss.scale(source_directory, tmp_path / "out", "robust", executor=client, progress=True)
    stderr = capsys.readouterr().err
    for title in ("fitting", "refining", "writing"):
        total, steps = bars[title]
        assert title in stderr
        assert sum(steps) == total
        assert len(steps) > 1


def test_task_uses_one_thread(client, write, tmp_path):
    def measure_cpu_seconds():
        import psutil

        return {
            thread.id: thread.user_time + thread.system_time
            for thread in psutil.Process().threads()
        }

    rng = np.random.default_rng(0)
    for i in range(4):
        write({"x": rng.lognormal(size=600_000), "n": rng.integers(0, 9, 600_000)}, f"in/{i}.pq")
    (worker, *_) = client.nthreads()

    class SingleWorkerExecutor:
        submit = client.get_executor(workers=[worker], pure=False).submit

    task_thread_id = SingleWorkerExecutor.submit(threading.get_native_id).result()
    event_loop_thread_id = client.run(threading.get_native_id)[worker]
    before = client.run(measure_cpu_seconds)[worker]
    options = {"method": {"x": "power", "n": "robust"}, "where": "n > 0"}
    ss.scale(tmp_path / "in", tmp_path / "out", executor=SingleWorkerExecutor(), **options)
    seconds_by_thread = {
        key: seconds - before.get(key, 0)
        for key, seconds in client.run(measure_cpu_seconds)[worker].items()
    }
    task_seconds = seconds_by_thread.pop(task_thread_id)
    del seconds_by_thread[event_loop_thread_id]
    assert sum(seconds_by_thread.values()) < task_seconds / 4


@pytest.mark.parametrize("hidden_directory", ["in", "job"])
def test_worker_without_directory_access_is_named(client, write, tmp_path, hidden_directory):
    source = write({"x": [1, 2]}, "in/a.parquet")
    worker = max(client.nthreads())
    message = f"worker {worker} cannot run the job: it cannot see {tmp_path / hidden_directory}"
    before = count_executed_tasks(client)
    with (
        patch_workers(client, simulate_unmount, tmp_path / hidden_directory, workers=[worker]),
        pytest.raises(ss.ClusterError, match=re.escape(message)),
    ):
        ss.scale(source, tmp_path / "job" / "out.parquet", executor=client)
    assert count_executed_tasks(client) - before == (
        hidden_directory == "job"
    )  # which reads the footer
    assert not (tmp_path / "job").exists()


def test_worker_with_other_version_is_named(client, source_directory):
    before = count_executed_tasks(client)
    worker = max(client.nthreads())
    message = f"worker {worker} cannot run the job: it has streamscale 0.0.1, not"
    with (
        patch_workers(client, simulate_old_version, workers=[worker]),
        pytest.raises(ss.ClusterError, match=re.escape(message)),
    ):
        ss.fit(source_directory, executor=client)
    assert count_executed_tasks(client) == before


@dataclass
class MarkerTask:
    """Creates `marker_file` after a delay, or fails if that is None."""

    marker_file: Path | None
    delay_seconds: float = 0.3
    size = 0

    def __call__(self):
        if self.marker_file is None:
            raise ss.DataError("bad data")
        time.sleep(self.delay_seconds)
        self.marker_file.touch()
        return self.marker_file


def run_tasks(client, *steps):
    with Workers(ReadOptions(executor=client)) as workers, workers.start_phase():
        list(workers.run_tasks(steps))


def test_version_of_late_worker_is_checked(client, tmp_path):
    message = r"worker tcp://127\.0\.0\.1:\d+ cannot run the job: it has streamscale 0\.0\.1"
    with patch_workers(client, simulate_old_version), pytest.raises(ss.ClusterError, match=message):
        run_tasks(client, MarkerTask(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def test_no_task_outlives_failed_job(client, tmp_path):
    with pytest.raises(ss.DataError, match="bad data"):
        run_tasks(client, MarkerTask(None), MarkerTask(tmp_path / "ended"))
    assert (tmp_path / "ended").exists()


def test_data_error_is_propagated_and_leaves_no_files(client, write, tmp_path):
    for i in range(20):
        write({"x": [1.0, np.inf if i == 7 else 2.0]}, f"in/{i}.parquet")
    with pytest.raises(ss.DataError, match=r"7\.parquet: .*'x'.*infinit"):
        ss.scale(tmp_path / "in", tmp_path / "out", executor=client)
    assert os.listdir(tmp_path) == ["in"]


def test_failed_job_publishes_nothing_and_resumes(client, source_directory, tmp_path):
    scaler = ss.fit(source_directory)
    output = tmp_path / "job" / "out"
    with patch_workers(client, install_write_hook, raise_disk_full), pytest.raises(ss.StorageError):
        scaler.transform_files(source_directory, output, executor=client)
    assert not output.exists()

    assert scaler.transform_files(source_directory, output, executor=client).reused > 0
    scaler.transform_files(source_directory, tmp_path / "expected" / "out")
    assert read_files(tmp_path / "job") == read_files(tmp_path / "expected")


def test_sigint_ends_command_without_traceback(dask, client, source_directory, tmp_path):
    marker_file = tmp_path / "writing"
    output = tmp_path / "job" / "out"
    command = [*COMMAND, "scale", source_directory, "-o", output, "--cluster", dask.address]
    with (
        patch_workers(client, install_write_hook, mark_and_wait, marker_file, 0.2),
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job,
    ):
        wait_until(marker_file.exists)
        job.send_signal(signal.SIGINT)
        assert job.communicate()[1].strip() == "streamscale: interrupted"
    assert not output.exists()
    actual = scale_into(tmp_path / "job", source_directory, executor=client)
    assert actual == scale_into(tmp_path / "expected", source_directory)


def test_manual_examples_run(dask, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    blocks = [
        (language, code)
        for language, code, skipped in read_code_blocks("docs/cluster.md")
        if skipped
    ]
    assert len(blocks) == 2
    for language, code in blocks:
        code = code.replace("tcp://scheduler:8786", dask.address)
        before = count_executed_tasks(client)
        if language == "python":
            exec(code, {})
        else:
            assert cli.run(shlex.split(code)[1:]) == 0
        assert count_executed_tasks(client) > before


@pytest.mark.parametrize(
    "install_patch", [(install_crash_in_fit,), (install_write_hook, kill_worker_once)]
)
def test_killed_worker_does_not_change_output(client, source_directory, tmp_path, install_patch):
    with patch_workers(client, *install_patch, tmp_path / "died"):
        actual = scale_into(tmp_path / "remote", source_directory, executor=client)
    assert len(client.nthreads()) == 1
    assert actual == scale_into(tmp_path / "local", source_directory)


def test_job_fails_without_workers_or_scheduler(source_directory, tmp_path):
    with run_dask_cluster(tmp_path, workers=0) as empty_cluster:
        with (
            override_tuning(worker_timeout_seconds=0),
            pytest.raises(ss.ClusterError, match="has had no worker"),
        ):
            ss.fit(source_directory, executor=empty_cluster.client)
        threading.Timer(0.3, empty_cluster.scheduler.kill).start()
        with pytest.raises(ss.ClusterError, match="the workers failed"):
            ss.fit(source_directory, executor=empty_cluster.client)
    with pytest.raises(ss.ClusterError, match="the workers failed"):
        ss.fit(source_directory, executor=empty_cluster.client)
