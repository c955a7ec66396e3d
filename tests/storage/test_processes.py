"""The command as a real process, under signals, resource limits, a full disk and concurrency."""

import json
import os
import signal
import subprocess
import time

import pytest

import streamscale as ss
from streamscale.cli import run
from tests.storage.faults import make_files, read_tree
from tests.support import COMMAND

resource = pytest.importorskip("resource")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_files(tmp_path_factory.mktemp("in"), 300, 2000)


@pytest.fixture(scope="module")
def expected_tree(source, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("expected")
    ss.scale(source, output_directory / "out")
    return read_tree(output_directory)


def start_scale(source, output_directory, *options, **popen_options):
    command = [*COMMAND, "scale", source, "-o", output_directory / "out", *options]
    # A shell's background jobs ignore Ctrl-C, and their children inherit that.
    popen_options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    popen_options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen_options)


def wait_for_exit(process):
    """Return the exit status and standard error, without the notice about compilation."""
    errors = process.communicate(timeout=120)[1].splitlines()
    return process.returncode, "\n".join(line for line in errors if "compiling" not in line)


def wait_for_checkpoint(process, output_directory):
    """Wait for a checkpoint that is not empty, as it is while being written."""
    while not any(
        path.stat().st_size for path in output_directory.glob(".out.streamscale/receipts/*")
    ):
        assert process.poll() is None
        time.sleep(0.001)


def make_limit_setter(name, value):
    return lambda: resource.setrlimit(name, (value, value))


@pytest.mark.parametrize(
    ("signal_number", "expected_exit"),
    [
        (signal.SIGKILL, (-9, "")),
        (signal.SIGTERM, (143, "streamscale: terminated")),
        (signal.SIGINT, (130, "streamscale: interrupted")),
    ],
)
def test_signal_stops_job_within_one_second_and_job_resumes(
    source, expected_tree, tmp_path, capsys, signal_number, expected_exit
):
    process = start_scale(source, tmp_path)
    wait_for_checkpoint(process, tmp_path)
    process.send_signal(signal_number)
    process.wait(timeout=1)
    assert wait_for_exit(process) == expected_exit
    assert os.listdir(tmp_path) == [".out.streamscale"]
    assert run(["scale", str(source), "-o", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reused"] > 0
    assert read_tree(tmp_path) == expected_tree


@pytest.mark.parametrize("delay", [0, 0.4, 1.5])
def test_sigint_stops_compilation_within_one_second(source, tmp_path, delay):
    process = start_scale(
        source, tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cold")}
    )
    assert "compiling" in process.stderr.readline()
    time.sleep(delay)
    process.send_signal(signal.SIGINT)
    process.wait(timeout=1)
    assert wait_for_exit(process) == (130, "streamscale: interrupted")


def test_second_job_on_locked_output_fails_without_changes(source, expected_tree, tmp_path):
    first = start_scale(source, tmp_path)
    wait_for_checkpoint(first, tmp_path)
    first.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ss.ExistsError, match="another job is writing"):
            ss.scale(source, tmp_path / "out", "minmax", overwrite=True)
    finally:
        first.send_signal(signal.SIGCONT)
    assert wait_for_exit(first) == (0, "")
    assert read_tree(tmp_path) == expected_tree


def test_exactly_one_concurrent_job_succeeds(source, expected_tree, tmp_path):
    winner, *losers = sorted(map(wait_for_exit, [start_scale(source, tmp_path) for _ in range(3)]))
    assert winner == (0, "")
    for status, message in losers:
        assert status == 1
        assert "another job is writing" in message or "exists" in message
    assert read_tree(tmp_path) == expected_tree


def test_open_file_count_is_bounded(source, expected_tree, tmp_path):
    limit = make_limit_setter(resource.RLIMIT_NOFILE, 40)
    assert wait_for_exit(start_scale(source, tmp_path, "--threads", "2", preexec_fn=limit)) == (
        0,
        "",
    )
    assert read_tree(tmp_path) == expected_tree


@pytest.mark.parametrize("size", [0, 10_000, 1 << 20, 7 << 20])
def test_file_size_limit_preserves_previous_output(tmp_path, size):
    source = make_files(tmp_path / "in", 1, 600_000)
    output_directory = tmp_path / "job"
    ss.scale(source, output_directory / "out", "minmax")
    previous_tree = read_tree(output_directory)
    limit = make_limit_setter(resource.RLIMIT_FSIZE, size)
    status, message = wait_for_exit(
        start_scale(source, output_directory, "--overwrite", preexec_fn=limit)
    )
    assert (status, message) == (
        1,
        f"streamscale: cannot write {output_directory}/out/k=0/0.parquet: File too large",
    )
    assert read_tree(output_directory) == previous_tree


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    mount = f"mount -t tmpfs -o size=1m tmpfs '{mount_point}'"
    if subprocess.run(mount, shell=True, capture_output=True).returncode:
        pytest.skip("mounting is not allowed")
    yield mount_point
    subprocess.run(["umount", mount_point], check=True)


def test_disk_full_at_any_block_preserves_output_and_scaler(tmp_path, small_disk):
    source = make_files(tmp_path / "in", 3, 400)
    ss.scale(source, tmp_path / "expected" / "out")
    new_tree = read_tree(tmp_path / "expected")
    error_messages = set()
    for free_blocks in range(30):
        ss.scale(source, small_disk / "out", "minmax", overwrite=True)
        previous_tree = read_tree(small_disk)
        usage = os.statvfs(small_disk)
        (small_disk / ".filler").write_bytes(bytes((usage.f_bavail - free_blocks) * usage.f_frsize))
        try:
            ss.scale(source, small_disk / "out", overwrite=True)
            break
        except ss.StorageError as error:
            error_messages.add(str(error))
        (small_disk / ".filler").unlink()
        assert {
            path: data for path, data in read_tree(small_disk).items() if path[0] != "."
        } == previous_tree
        ss.scale(source, small_disk / "out", overwrite=True)
        assert read_tree(small_disk) == new_tree
    else:
        pytest.fail("the job failed even with 29 free blocks")
    assert len(error_messages) > 3
    assert all(message.endswith("No space left on device") for message in error_messages)


def test_scaler_can_be_saved_to_another_file_system(tmp_path, small_disk):
    ss.scale(make_files(tmp_path / "in"), tmp_path / "out", save=small_disk / "s.json")
    assert os.listdir(small_disk) == ["s.json"]


def test_mount_point_is_rejected_as_output(source, small_disk):
    with pytest.raises(ss.OptionError, match="name an output inside it"):
        ss.scale(source, small_disk)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_stdout_is_reported_in_one_line(tmp_path):
    with open("/dev/full", "w") as full_device:
        status, message = wait_for_exit(
            start_scale(make_files(tmp_path / "in"), tmp_path, stdout=full_device)
        )
    assert (status, message) == (1, "streamscale: [Errno 28] No space left on device")
