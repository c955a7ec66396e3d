"""Running the competitors of a workload in turn, each from the same state of the machine."""

import json
import mmap
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from bench import agreement
from bench.backends import LocalBackend
from bench.competitors import (
    BASELINE,
    COPY,
    DIRECT_COPY,
    START_UP,
    STREAMSCALE_NAME,
    Competitor,
    build_python_competitor,
)
from bench.datasets import DataDirectory
from bench.job import Job
from bench.results import Measurement, Result
from bench.workload_types import Workload

ROOT = Path(__file__).parents[1]
STOPWATCH_COMMAND = [sys.executable, "-I", "-S", str(ROOT / "bench/stopwatch.py")]
# Some hosts set these to work around old OpenBLAS builds. They would slow the peers' NumPy.
SLOW_BLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
PEER_TIMEOUT_FACTOR = 1.5  # of the fastest peer's time
DEFAULT_TIMEOUT_SECONDS = 300
MAX_RUN_COUNT = 5


class CompetitorError(Exception):
    """A competitor's process failed."""


@dataclass(frozen=True)
class Settings:
    data: DataDirectory
    package_directory: Path
    """The directory from which streamscale is imported."""
    baseline_directory: Path | None
    min_seconds: float
    """A competitor is run again until its runs have taken this long."""
    prepares_machine: bool = True


def measure_workload(workload: Workload, settings: Settings) -> Result:
    """Run every competitor. Exceptions are not raised, but listed in the result's `errors`."""
    result = Result()
    environment = {
        name: value for name, value in os.environ.items() if name not in SLOW_BLAS_VARIABLES
    }
    environment["PYTHONPATH"] = os.pathsep.join([str(settings.package_directory), str(ROOT)])
    environment.setdefault("NUMBA_CACHE_DIR", str(settings.data.kernel_directory))
    try:
        result.input_bytes = measure_size(settings.data.ensure_dataset(workload.dataset))
        with workload.backend(settings.data.path, environment) as backend:
            backend.start_servers()
            WorkloadRunner(workload, settings, backend, result).run_all()
    except Exception as error:
        result.errors.append(f"{type(error).__name__}: {error}")
    return result


class WorkloadRunner:
    """Fills `result` with the measurements of one workload."""

    def __init__(
        self, workload: Workload, settings: Settings, backend: LocalBackend, result: Result
    ) -> None:
        self._workload = workload
        self._settings = settings
        self._backend = backend
        self._result = result
        self._runs_by_name = defaultdict[str, list[Measurement]](list)
        self._elapsed_seconds = defaultdict[str, float](float)
        self._expected_sample: agreement.OutputSample | None = None
        self._has_uncompressed_output = False

    def run_all(self) -> None:
        competitors = list(self._workload.competitors)
        if BASELINE in competitors and not self._settings.baseline_directory:
            competitors.remove(BASELINE)
        if self._workload.has_floor:
            competitors += [START_UP, COPY]
            if self._locate_input(COPY).is_file():
                competitors.append(DIRECT_COPY)
        self._run_round(competitors)
        if self._has_uncompressed_output:  # the peers may then skip compression too
            uncompressed_peers = [
                competitor.with_options(f"{competitor.name}, raw", codec="uncompressed")
                for competitor in competitors
                if competitor.is_peer
            ]
            self._run_round(uncompressed_peers)
            competitors += uncompressed_peers
        for _ in range(MAX_RUN_COUNT - 1):
            self._run_round(list(filter(self._should_repeat, competitors)))
        if self._workload.profiles_passes:
            profiler = build_python_competitor(STREAMSCALE_NAME, "cores:profile_passes")
            values = self._execute_job(profiler, self._prepare_job(profiler))
            self._result.pass_metrics = values["pass_metrics"]

    def _run_round(self, competitors: list[Competitor]) -> None:
        for competitor in competitors:
            try:
                self._add_run(competitor)
            except CompetitorError as error:
                self._result.errors.append(f"{competitor.name} failed: {error}")
                self._result.measurements.pop(competitor.name, None)

    def _add_run(self, competitor: Competitor) -> None:
        job = self._prepare_job(competitor)
        if job.step == "transform" and not job.container and not Path(job.scaler).exists():
            self._execute_job(competitor, Job(**vars(job) | {"step": "fit", "output": job.scaler}))

        kernel_files = self._list_kernel_files()
        run, job = self._measure_run(competitor)
        if not competitor.is_peer and self._list_kernel_files() != kernel_files:
            run, job = self._measure_run(competitor)  # the first run included compilation

        runs = self._runs_by_name[competitor.name]
        if not runs and not run.timed_out and competitor.is_checked:
            run = replace(run, output_bytes=self._check_output(competitor, job))
        runs.append(run)
        self._result.measurements[competitor.name] = summarize_runs(runs)

    def _measure_run(self, competitor: Competitor) -> tuple[Measurement, Job]:
        start_time = time.perf_counter()
        job = self._prepare_job(competitor)
        if self._settings.prepares_machine:
            prepare_machine(self._locate_input(competitor))
        if competitor.setup:
            competitor.setup(job, partial(self._execute_job, competitor))
        timeout = None
        if not self._runs_by_name[competitor.name] and not job.container:
            timeout = self._compute_peer_timeout(competitor)
        run = Measurement(competitor.is_peer, **self._execute_job(competitor, job, timeout))
        self._elapsed_seconds[competitor.name] += time.perf_counter() - start_time
        return run, job

    def _check_output(self, competitor: Competitor, job: Job) -> int:
        """Compare the output with the first competitor's, and return its size in bytes."""
        output = self._backend.fetch_output(job.output)
        sample = agreement.sample_output(output)
        self._expected_sample = self._expected_sample or sample
        tolerance = self._workload.tolerance
        if difference := agreement.describe_difference(self._expected_sample, sample, tolerance):
            self._result.errors.append(f"{competitor.name} disagrees: {difference}")
        if competitor.name == STREAMSCALE_NAME:
            self._has_uncompressed_output = agreement.has_uncompressed_column(output, job.columns)
        return measure_size(output)

    def _compute_peer_timeout(self, competitor: Competitor) -> float | None:
        """Return the seconds after which a peer is clearly not the fastest.

        Return None for a competitor whose time is needed in any case.
        """
        reference_names = {target.reference_name for target in self._workload.targets}
        fastest_peer = self._result.fastest_peer
        if not competitor.is_peer or competitor.name in reference_names or not fastest_peer:
            return None
        return PEER_TIMEOUT_FACTOR * self._result.measurements[fastest_peer].seconds

    def _should_repeat(self, competitor: Competitor) -> bool:
        measurement = self._result.measurements.get(competitor.name)
        timeout = self._compute_peer_timeout(competitor) or DEFAULT_TIMEOUT_SECONDS
        if not measurement or measurement.timed_out or measurement.seconds > timeout:
            return False
        return self._elapsed_seconds[competitor.name] < self._settings.min_seconds

    def _locate_input(self, competitor: Competitor) -> Path:
        return self._settings.data.ensure_dataset(competitor.dataset or self._workload.dataset)

    def _prepare_job(self, competitor: Competitor) -> Job:
        """Return the competitor's job, after removing any earlier output."""
        dataset = competitor.dataset or self._workload.dataset
        source = self._locate_input(competitor)
        default_suffix = "" if source.is_dir() else ".parquet"
        suffix = self._workload.output_suffix or default_suffix
        attributes = {
            "source": self._backend.prepare_source(source),
            "output": self._backend.prepare_output(f"result{suffix}"),
            "scaler": str(self._backend.scratch_directory / f"{competitor.name}.scaler"),
            "files": sorted(str(file.relative_to(source)) for file in source.rglob("*.parquet")),
            "columns": dataset.columns,
            "codec": dataset.codec,
        }
        attributes |= self._backend.job_options | self._workload.options | competitor.options
        return Job(**attributes)

    def _execute_job(self, competitor: Competitor, job: Job, timeout: float | None = None) -> dict:
        """Return the stopwatch's measurements, overridden by any that the program took itself."""
        environment = self._backend.environment | competitor.environment
        if competitor == BASELINE:
            environment["PYTHONPATH"] = str(self._settings.baseline_directory)
        timeout_argument = str(timeout or DEFAULT_TIMEOUT_SECONDS)
        process = subprocess.run(
            [*STOPWATCH_COMMAND, timeout_argument, *competitor.build_command(job)],
            cwd=self._backend.scratch_directory,
            env=environment,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise CompetitorError(process.stderr.strip().rpartition("\n")[-1] or process.returncode)
        json_lines = [line for line in process.stdout.split("\n") if line.startswith("{")]
        values = json.loads(json_lines.pop())
        if values["timed_out"] and not timeout:
            raise CompetitorError(f"it did not finish in {DEFAULT_TIMEOUT_SECONDS} s")
        if json_lines:
            values |= json.loads(json_lines[-1])
        return values

    def _list_kernel_files(self) -> set[Path]:
        return set(Path(self._backend.environment["NUMBA_CACHE_DIR"]).glob("*/*"))


def summarize_runs(runs: list[Measurement]) -> Measurement:
    summary = replace(
        runs[0],
        seconds=median(run.seconds for run in runs),
        cpu_seconds=median(run.cpu_seconds for run in runs),
        run_count=len(runs),
    )
    if summary.peak_bytes is None:
        return replace(summary, allocated_bytes=None)
    return replace(
        summary,
        peak_bytes=max(run.peak_bytes for run in runs),
        allocated_bytes=max(run.allocated_bytes for run in runs),
    )


def prepare_machine(source: Path) -> None:
    """Read the input into the page cache, flush dirty pages, and touch and free some memory.

    A virtual machine's first touch of a page can cost ten times a later one. Without the last
    step, that cost would fall on whichever competitor uses the most memory and page cache.
    """
    buffer = bytearray(1 << 20)
    for file in list_files(source):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
    os.sync()
    input_bytes = measure_size(source)
    working_bytes = min(4 * input_bytes + (1 << 28), 1 << 30)
    with mmap.mmap(-1, input_bytes + working_bytes, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        write_every_page(memory)


def write_every_page(memory: mmap.mmap) -> None:
    first_bytes = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    with ThreadPoolExecutor() as pool:
        pool.map(lambda part: part.fill(1), np.array_split(first_bytes, os.cpu_count()))


def list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for file in path.rglob("*") if file.is_file()]


def measure_size(path: Path) -> int:
    """Return the bytes of a file, or of all files below a directory."""
    return sum(file.stat().st_size for file in list_files(path))
