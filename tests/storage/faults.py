"""Fault injection: runs a command in a subprocess that fails before a given file-system step."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.cli import run
from streamscale.output.manifest import MANIFEST_SUFFIX

_MODIFYING_AUDIT_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}
_UNCAUGHT_ERROR_STATUS = 99
_FAULT_NOT_REACHED_STATUS = 100


def make_files(directory, count=3, rows=50, seed=0):
    """Write `count` Parquet files of `rows` rows in two partitions, and return `directory`."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        path = directory / f"k={index % 2}" / f"{index}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": rng.random(rows), "y": rng.random(rows)}), path)
    return directory


def read_tree(directory):
    """Return the bytes of each file and None for each directory, by relative path.

    Manifests are omitted, since their version tags differ between runs.
    """
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
        if not path.name.endswith(MANIFEST_SUFFIX)
    }


def select_subtree(tree, prefix):
    """Return the files of `tree` at or below the path `prefix`, by the rest of their paths."""
    return {
        path.removeprefix(prefix): data
        for path, data in tree.items()
        if f"{path}/".startswith(f"{prefix}/") and data is not None and not path.endswith("/")
    }


def select_output_and_scaler(tree):
    """Return the files of the output `out` in `tree`, and the bytes of its scaler or None."""
    return select_subtree(tree, "out"), tree.get("out.scaler.json")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_interrupt():
    raise KeyboardInterrupt


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_with_fault(arguments, fault, *, step=0, path_suffix=""):
    """Run the command `arguments`, and call `fault` before its file-system change number `step`.

    Only changes to paths that end with `path_suffix` are counted; an fsync has the path "sync".
    Return the exit status, or None if the command succeeded with fewer steps.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.storage.warm"])
    args = (list(map(str, arguments)), fault, step, path_suffix)
    process = context.Process(target=_run_instrumented, args=args)
    process.start()
    process.join()
    return None if process.exitcode == _FAULT_NOT_REACHED_STATUS else process.exitcode


def _run_instrumented(arguments, fault, fault_step, path_suffix):
    step_counter = itertools.count()
    original_fsync = os.fsync

    def count_step(path):
        is_counted = "__pycache__" not in path and path.endswith(path_suffix)
        if is_counted and next(step_counter) == fault_step:
            fault()

    def handle_audit_event(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event in _MODIFYING_AUDIT_EVENTS:
            path = args[1] if event == "os.rename" else args[0]
            count_step(str(path))

    def count_fsync(descriptor):
        count_step("sync")
        original_fsync(descriptor)

    os.fsync = count_fsync
    sys.addaudithook(handle_audit_event)
    try:
        status = run([*arguments, "--threads", "1"])
    except BaseException:
        status = _UNCAUGHT_ERROR_STATUS
    if status == 0 and next(step_counter) <= fault_step:
        status = _FAULT_NOT_REACHED_STATUS
    os._exit(status)
