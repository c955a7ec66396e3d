"""The competitors' programs. Each module runs a `Job` with one library, and imports no other."""

import json
from collections.abc import Callable
from pathlib import Path

from bench.job import Job

type Statistics = dict[str, tuple[float, float]]
"""The result of a peer's linear fit: each column's offset and scale."""


def run_step(
    job: Job, fit: Callable[[Job], Statistics], transform: Callable[[Job, Statistics], None]
) -> None:
    """Run the fit, the transform or both, as `job.step` says."""
    if job.step == "fit":
        Path(job.output).write_text(json.dumps(fit(job)))
    elif job.step == "transform":
        transform(job, json.loads(Path(job.scaler).read_text()))
    else:
        transform(job, fit(job))
