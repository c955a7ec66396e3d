"""Output locks on a file system without `flock`, such as Lustre or some NFS mounts."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import streamscale as ss
from streamscale.storage import locks
from streamscale.storage.location import Location

fcntl = pytest.importorskip("fcntl")

KILLED_JOB = """
import errno, fcntl, os, signal, socket, sys
from streamscale.storage.location import Location
from streamscale.output.transaction import OutputTransaction

def raise_flock_error(*arguments):
    raise OSError(errno.ENOSYS, "flock")

fcntl.flock = raise_flock_error
socket.gethostname = lambda: "another-host"
with OutputTransaction(Location.parse(sys.argv[1]), False).lock_and_recover():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get, autouse=True)
def disable_flock(request, monkeypatch, tune):
    def raise_flock_error(*arguments):
        raise OSError(request.param, "flock")

    monkeypatch.setattr(fcntl, "flock", raise_flock_error)
    tune(heartbeat_interval_seconds=0.05)


def test_lock_of_killed_job_is_reclaimed(write, tmp_path, tune):
    source = write({"x": [1, 3]})
    output = tmp_path / "out.parquet"
    assert subprocess.call([sys.executable, "-c", KILLED_JOB, output]) == -signal.SIGKILL
    (lease,) = (tmp_path / ".out.parquet.streamscale/lease").iterdir()
    os.utime(lease, (2**32, 2**32))  # the other host's clock is far ahead

    tune(lease_timeout_seconds=0.1)
    ss.scale(source, output)
    assert sorted(os.listdir(tmp_path)) == [source.name, output.name, f"{output.name}.scaler.json"]


def test_lock_of_running_job_is_respected(write, tmp_path):
    source = write({"x": [1, 3]})
    output = tmp_path / "out.parquet"
    staging_directory = tmp_path / ".out.parquet.streamscale"
    staging_directory.mkdir()
    with locks.lock_output(Location.parse(staging_directory), Location.parse(output)) as check_lock:
        with pytest.raises(ss.ExistsError):
            ss.scale(source, output)
        check_lock()
    assert not output.exists()
    assert not any(staging_directory.iterdir())
