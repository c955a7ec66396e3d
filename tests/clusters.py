"""Real `dask scheduler` and `dask worker` processes on loopback, and data to give them."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamscale as ss
from tests.support import ROOT

# Without a dashboard Dask still serves HTTP, by default on every interface.
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Dask:
    def __init__(self, folder):
        self.folder, self._processes = folder, []

    def start(self):
        from distributed import Client

        contact = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", contact)
        wait_until(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
        self.address = json.loads(contact.read_text())["address"]
        self.client = Client(self.address, timeout=5, set_as_default=False)

    def add_workers(self, count):
        total = len(self.client.nthreads()) + count
        for _ in range(count):
            options = "--no-nanny", "--nthreads", "1", "--local-directory", self.folder
            self._start("worker", self.address, *options)
        self.client.wait_for_workers(total, timeout=120)

    def stop(self):
        if hasattr(self, "client"):
            self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *_LOOPBACK]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}  # workers run the tests' functions
        with open(self.folder / "log", "a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self._processes.append(process)
        return process


@contextmanager
def dask_cluster(folder, workers):
    dask = Dask(folder)
    try:
        dask.start()
        if workers:
            dask.add_workers(workers)
        yield dask
    finally:
        dask.stop()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def write_parts(folder, files=36, rows=300):
    """Enough files for several tasks in every pass."""
    rng = np.random.default_rng(7)
    for i in range(files):
        table = {
            "x": pa.array(rng.lognormal(i / 20, 1, rows), mask=rng.random(rows) < 0.1),
            "y": rng.normal(1e6, 0.1, rows).astype(np.float32),
            "n": rng.integers(-1, 9, rows),
            "shop": rng.choice(["a", "b", "c"], rows),
            "v": rng.normal(size=(rows, 2)).tolist(),
        }
        (path := folder / f"day={i % 3}" / f"{i:02}.parquet").parent.mkdir(
            parents=True, exist_ok=True
        )
        pq.write_table(pa.table(table), path, row_group_size=rows // 2)
    return folder


def contents(path):
    """The bytes of a file, or of every file in a folder, but for manifests, which hold tags."""
    files = [path] if path.is_file() else filter(os.path.isfile, path.rglob("*"))
    files = [file for file in files if not file.name.endswith("streamscale-manifest")]
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def scale_into(folder, source, **options):
    """All that a job leaves in a folder of its own: the output, the scaler and any litter."""
    ss.scale(source, folder / "out", **options)
    return contents(folder)


LINEAR = ("standard", "minmax", "max", "mean", "maxabs")
EVERY_OPTION = {
    **{method: {"method": method} for method in (*LINEAR, "robust", "quantile", "power")},
    **{method: {"method": method, "columns": "v"} for method in ("l1", "l2")},
    "vectors": {"columns": ["v", "x"], "ddof": 1},
    "mixed": {"method": {"x": "power", "y": "robust"}, "quantile_range": (10, 90)},
    "range": {"feature_range": (-1, 1), "clip": True, "dtype": "float32", "exclude": "y"},
    "normal": {"method": "quantile", "n_quantiles": 50, "output_distribution": "normal"},
    "winsorize": {"winsorize": (0.05, 0.95), "on_inf": "skip"},
    "sentinels": {"missing_values": {"n": -1}, "compression": "zstd"},
    "groups": {"by": ["shop", "day"], "on_unseen": "global"},
    "robust groups": {"method": "robust", "by": "shop"},
    "where and weights": {"where": "n > 0 and day < 2", "weights": "n"},
    "parts": {"part_size": 1},
}
