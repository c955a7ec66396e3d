"""The programs that a workload compares, and the command that starts each of them."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.datasets import ONE_MEGABYTE, Dataset
from bench.job import Job

STREAMSCALE_NAME = "streamscale"
STREAMSCALE_COMMAND = [sys.executable, "-m", "streamscale"]

type JobRunner = Callable[[Job], object]


@dataclass(frozen=True)
class Competitor:
    name: str
    build_command: Callable[[Job], list[str]]
    is_peer: bool = False
    """Whether it is another library that does the same job."""
    is_checked: bool = True
    """Whether its output must agree with the others'."""
    dataset: Dataset | None = None
    """Replaces the workload's dataset."""
    options: Mapping[str, object] = field(default_factory=dict)
    """Override the workload's options."""
    environment: Mapping[str, str] = field(default_factory=dict)
    setup: Callable[[Job, JobRunner], None] | None = None
    """Runs before each timed run, and may change the job."""

    def with_options(self, name: str, **options: object) -> Competitor:
        return replace(self, name=name, options={**self.options, **options})

    def with_dataset(self, name: str, dataset: Dataset) -> Competitor:
        return replace(self, name=name, dataset=dataset, is_checked=False)


def build_python_competitor(name: str, function_name: str) -> Competitor:
    """Return a competitor that calls `module:function` of `bench.programs` in a new process."""

    def build_command(job: Job) -> list[str]:
        job_path = Path(job.scaler).with_name("job.json")
        job_path.write_text(json.dumps(vars(job)))
        return [sys.executable, "-m", "bench.job", function_name, str(job_path)]

    return Competitor(name, build_command, is_peer=name != STREAMSCALE_NAME)


def build_streamscale_command(job: Job) -> list[str]:
    command = [*STREAMSCALE_COMMAND, job.step]
    options = {"threads": job.threads, "cluster": job.cluster}
    if job.step == "transform":
        command.append(job.scaler)
    else:
        options |= job.fit_options
    if job.source.endswith(".csv"):  # it has no codec to keep, so name the one that the peers use
        options["compression"] = job.codec
    flags = [_format_flag(name, value) for name, value in options.items() if value]
    return [*command, job.source, "-o", job.output, *flags, *job.flags]


def _format_flag(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"--{name.replace('_', '-')}={value}"


def build_show_command(job: Job) -> list[str]:
    if job.step == "fit":
        return build_streamscale_command(job)
    return [*STREAMSCALE_COMMAND, "show", job.scaler]


def scale_all_but_last_file(job: Job, run_job: JobRunner) -> None:
    """Make `job` an incremental run whose output lacks only the last source file."""
    source = Path(job.output).with_name("source")
    shutil.copytree(job.source, source, copy_function=os.link)
    job.source = str(source)
    job.flags = ("--incremental",)
    last_file = source / job.files[-1]
    moved_file = last_file.rename(source.with_name("last-file"))
    run_job(job)
    moved_file.rename(last_file)


STREAMSCALE = Competitor(STREAMSCALE_NAME, build_streamscale_command)
SHOW = Competitor(STREAMSCALE_NAME, build_show_command, is_checked=False)
HELP = Competitor(STREAMSCALE_NAME, lambda _: [*STREAMSCALE_COMMAND, "--help"], is_checked=False)
INCREMENTAL = replace(STREAMSCALE, setup=scale_all_but_last_file)
# No kernel can be cached in /dev/null, so each run is a first one.
FIRST_RUN = replace(STREAMSCALE, environment={"HOME": os.devnull, "NUMBA_CACHE_DIR": os.devnull})
BASELINE = Competitor("the baseline", build_streamscale_command)  # the release in --baseline

POLARS = build_python_competitor("polars", "with_polars:scale_table")
POLARS_POSITIONS = build_python_competitor("polars", "with_polars:scale_positions")
DUCKDB = build_python_competitor("DuckDB", "with_sql:scale_with_duckdb")
DATAFUSION = build_python_competitor("DataFusion", "with_sql:scale_with_datafusion_in_order")
DATAFUSION_UNORDERED = replace(
    build_python_competitor("DataFusion, unordered", "with_sql:scale_with_datafusion"),
    is_checked=False,
)
SKLEARN = build_python_competitor("scikit-learn", "with_sklearn:scale_table")
NUMPY = build_python_competitor("NumPy", "with_numpy:scale_vectors")
DASK_ML = build_python_competitor("dask-ml", "with_dask:scale_table")

COPY = Competitor("a copy", lambda job: ["cp", "-R", job.source, job.output], is_checked=False)
DIRECT_COPY = replace(
    build_python_competitor("a direct copy", "copying:copy_file"), is_peer=False, is_checked=False
)
START_UP = Competitor(
    "start-up",
    lambda job: [*STREAMSCALE_COMMAND, "scale", job.source, "-o", f"{job.output}.parquet"],
    is_checked=False,
    dataset=ONE_MEGABYTE,
    options={"step": "scale"},
)
IMPORT_NUMBA = Competitor(
    "import numba", lambda _: [sys.executable, "-c", "import numba"], is_checked=False
)
