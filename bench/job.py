"""The job that every competitor of a workload runs, and the entry point of those in Python.

Timed processes import this module, so it imports little.
"""

import json
import pkgutil
import sys
from types import SimpleNamespace

BATCH_ROWS = 4096


class Job(SimpleNamespace):
    source: str
    output: str
    scaler: str  # the path of the result of an earlier fit
    files: list[str]  # the relative paths in `source`, if that is a directory
    columns: list[str]  # empty for every column
    codec: str
    step = "scale"  # or one of its halves: "fit", "transform"
    method = "standard"
    by: str | None = None
    where: str | None = None
    weights: str | None = None
    missing_values: list[float] | None = None
    winsorize: tuple[float, float] | None = None
    quantiles: tuple[float, ...] | None = None
    shuffle = False
    stride = 1  # between windows
    threads: int | None = None
    cluster: str | None = None
    container: str | None = None  # the type of in-memory data
    flags: tuple[str, ...] = ()  # further flags for streamscale's command

    @property
    def fit_options(self) -> dict[str, object]:
        """The options of streamscale's `fit` that this job sets."""
        names = (
            "method",
            "columns",
            "by",
            "where",
            "weights",
            "missing_values",
            "winsorize",
            "quantiles",
        )
        return {name: getattr(self, name) for name in names if getattr(self, name)}


if __name__ == "__main__":
    function_name, job_path = sys.argv[1:]
    with open(job_path) as file:
        job = Job(**json.load(file))
    program = pkgutil.resolve_name(f"bench.programs.{function_name}")
    # A program returns the measurements that it takes itself, if any.
    print(json.dumps(program(job) or {}))
