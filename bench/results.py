"""Measurements, and the local file that collects them over any number of runs."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil

from bench.competitors import COPY, DIRECT_COPY, START_UP, STREAMSCALE_NAME
from bench.datasets import DataDirectory
from streamscale import __version__

LIBRARIES = (
    *("numba", "numpy", "pyarrow", "polars", "duckdb", "datafusion"),
    *("scikit-learn", "pandas", "dask", "dask-ml", "zarr", "moto", "pyspark"),
)


@dataclass(frozen=True)
class Measurement:
    """One competitor's median times and largest memory over `run_count` runs."""

    is_peer: bool
    seconds: float
    cpu_seconds: float
    peak_bytes: int | None
    """None for in-memory work, where the data itself would dominate."""
    allocated_bytes: int | None
    """The peak without memory-mapped files."""
    timed_out: bool
    """Whether it was stopped once it could not be the fastest peer."""
    output_bytes: int | None = None
    run_count: int = 1


@dataclass
class Result:
    """All measurements of one workload, by competitor name."""

    input_bytes: int = 0
    measurements: dict[str, Measurement] = field(default_factory=dict)
    pass_metrics: dict[str, list[float]] = field(default_factory=dict)
    """For each metric of `programs/cores.py`, its value in the fit and in the transform."""
    errors: list[str] = field(default_factory=list)

    @property
    def fastest_peer(self) -> str | None:
        seconds_by_name = {
            name: measurement.seconds
            for name, measurement in self.measurements.items()
            if measurement.is_peer and not measurement.timed_out
        }
        return min(seconds_by_name, key=seconds_by_name.get, default=None)

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over streamscale's."""
        if self.errors or not self.fastest_peer:
            return None
        return 1 / self.compute_ratio("seconds")

    @property
    def floor_seconds(self) -> float | None:
        """The time of streamscale's start-up plus that of the fastest copy of the input."""
        if START_UP.name not in self.measurements:
            return None
        copy_names = self.measurements.keys() & {COPY.name, DIRECT_COPY.name}
        copy_seconds = min(self.measurements[name].seconds for name in copy_names)
        return self.measurements[START_UP.name].seconds + copy_seconds

    def compute_ratio(self, metric: str, reference_name: str | None = None) -> float:
        """Return streamscale's `metric` over a competitor's, by default the fastest peer's.

        Raises KeyError if one of the two was not measured.
        """
        measurement = self.measurements[STREAMSCALE_NAME]
        reference = self.measurements[reference_name or self.fastest_peer]
        return getattr(measurement, metric) / getattr(reference, metric)


def load_results(path: Path) -> dict[str, Result]:
    results = {}
    for workload_name, entry in read_document(path)["workloads"].items():
        measurements = {
            name: Measurement(**values) for name, values in entry.pop("measurements").items()
        }
        results[workload_name] = Result(**entry, measurements=measurements)
    return results


def save_result(data: DataDirectory, workload_name: str, result: Result) -> None:
    """Add or replace one workload's result."""
    workloads = read_document(data.results_path)["workloads"]
    workloads[workload_name] = asdict(result)
    document = {"machine": describe_machine(data), "workloads": workloads}
    data.results_path.write_text(json.dumps(document))


def read_document(path: Path) -> dict:
    if not path.exists():
        return {"machine": {}, "workloads": {}}
    return json.loads(path.read_text())


def describe_machine(data: DataDirectory) -> dict[str, str]:
    model_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = model_match[1] if model_match else platform.machine()
    memory_gibibytes = psutil.virtual_memory().total / 2**30
    # The metadata of an editable install keeps the version that it was installed with.
    versions = [f"streamscale {__version__}", *(f"{name} {version(name)}" for name in LIBRARIES)]
    return {
        "Hardware": f"{cpu_name}, {os.cpu_count()} cores, {memory_gibibytes:.0f} GiB of memory",
        "System": f"{platform.system()}, Python {platform.python_version()}",
        "Versions": ", ".join(versions),
        "Inputs": f"`--seed {data.seed} --size {data.size_factor:g}`",
    }
