"""Where a workload runs: on the local disk, against an S3 server, or on a Dask cluster.

Servers listen on loopback only, and are stopped after each workload.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pyarrow.fs

from bench.datasets import reset_directory

LOOPBACK = "127.0.0.1"
START_TIMEOUT_SECONDS = 60


class LocalBackend(ExitStack):
    def __init__(self, parent_directory: Path, environment: dict[str, str]) -> None:
        super().__init__()
        temporary_directory = tempfile.TemporaryDirectory(dir=parent_directory)
        self.scratch_directory = Path(self.enter_context(temporary_directory))
        self.environment = environment
        self.job_options: dict[str, object] = {}

    def start_servers(self) -> None:
        pass

    def prepare_source(self, path: Path) -> str:
        """Make the input at `path` available to jobs, and return its path or URI."""
        return str(path)

    def prepare_output(self, name: str) -> str:
        """Remove earlier outputs, and return the path or URI of the next one."""
        return str(reset_directory(self.scratch_directory / "output") / name)

    def fetch_output(self, output: str) -> Path:
        return Path(output)

    def launch_server(self, module_name: str, *arguments: str) -> None:
        server = subprocess.Popen(
            [sys.executable, "-m", module_name, *arguments],
            cwd=self.scratch_directory,
            env=self.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.enter_context(server)
        self.callback(server.terminate)


class S3Backend(LocalBackend):
    BUCKET = "bench"

    def start_servers(self) -> None:
        port = find_free_port()
        endpoint = f"http://{LOOPBACK}:{port}"
        # Nothing of the user's own account may reach a benchmark.
        for name in [name for name in self.environment if name.startswith("AWS_")]:
            del self.environment[name]
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.environment |= {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.launch_server("moto.server", "--host", LOOPBACK, "--port", str(port))
        wait_for_port(port)
        self.filesystem = pyarrow.fs.S3FileSystem(
            access_key="bench",
            secret_key="bench",
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
        )
        self.filesystem.create_dir(self.BUCKET)

    def prepare_source(self, path: Path) -> str:
        key = f"{self.BUCKET}/{path.name}"
        if self.filesystem.get_file_info(key).type == pyarrow.fs.FileType.NotFound:
            pyarrow.fs.copy_files(str(path), key, destination_filesystem=self.filesystem)
        return f"s3://{key}"

    def prepare_output(self, name: str) -> str:
        self.filesystem.delete_dir_contents(f"{self.BUCKET}/output", missing_dir_ok=True)
        return f"s3://{self.BUCKET}/output/{name}"

    def fetch_output(self, output: str) -> Path:
        local_directory = reset_directory(self.scratch_directory / "output")
        key = output.removeprefix("s3://")
        pyarrow.fs.copy_files(key, str(local_directory), source_filesystem=self.filesystem)
        return local_directory


class DaskBackend(LocalBackend):
    """A scheduler, and a single-threaded worker for each core."""

    def start_servers(self) -> None:
        from distributed import Client

        port = find_free_port()
        worker_count = os.cpu_count()
        address = f"tcp://{LOOPBACK}:{port}"
        flags = ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        self.launch_server("dask", "scheduler", "--port", str(port), *flags)
        for _ in range(worker_count):
            self.launch_server("dask", "worker", address, "--nthreads", "1", "--no-nanny", *flags)
        with Client(address, timeout=START_TIMEOUT_SECONDS) as client:
            client.wait_for_workers(worker_count, timeout=START_TIMEOUT_SECONDS)
            # A cluster outlives its jobs, so its imports count for no competitor.
            modules = "dask.dataframe, dask_ml.preprocessing, streamscale.jobs.scaling"
            client.run(exec, f"import {modules}", {})
        self.job_options = {"cluster": address}


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"no server listens on port {port} after {START_TIMEOUT_SECONDS} s")
