"""Work on data in memory. It is timed inside the process, since start-up would dominate."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from bench.job import Job

RUN_COUNT = 3
CHECKED_ROW_COUNT = 1000
SINGLE_ROW_CALL_COUNT = 2000

CONTAINERS = {
    "array": lambda frame: frame.to_numpy(order="c", writable=True),
    "fortran": lambda frame: frame.to_numpy(order="fortran", writable=True),
    "polars": lambda frame: frame,
    "pandas": lambda frame: frame.to_pandas(),
    "row": lambda frame: frame,
}


def measure_streamscale(job: Job) -> dict:
    import streamscale as ss

    return measure_step(job, ss.fit, lambda frame: frame.row(0, named=True))


def measure_stream_scaler(job: Job) -> dict:
    from streamscale.sklearn import StreamScaler

    return measure_step(job, StreamScaler(method=job.method).fit)


def measure_sparse_matrix(job: Job) -> dict:
    import streamscale as ss

    return measure_step(job, lambda matrix: ss.fit(matrix, "standard(center=False)"))


def measure_sklearn(job: Job) -> dict:
    from sklearn.preprocessing import StandardScaler

    if job.container == "row":  # its fastest form is an array, which has no names to check
        return measure_step(
            job,
            lambda frame: StandardScaler().fit(frame.to_numpy()),
            lambda frame: frame.head(1).to_numpy(),
        )
    output_type = job.container if job.container in ("polars", "pandas") else "default"
    scaler = StandardScaler(with_mean=job.container != "sparse")
    return measure_step(job, scaler.set_output(transform=output_type).fit)


def measure_polars(job: Job) -> dict:
    data = load_data(job)
    scaled = (pl.all() - pl.all().mean()) / pl.all().std(ddof=0)
    if job.container == "pandas":
        return measure_calls(job, lambda: pl.from_pandas(data).select(scaled).to_pandas())
    return measure_calls(job, lambda: data.select(scaled))


def load_data(job: Job) -> Any:
    if job.container == "sparse":
        from scipy.sparse import load_npz

        return load_npz(job.source)
    return CONTAINERS[job.container](pl.read_parquet(job.source).rechunk())


def measure_step(
    job: Job, fit: Callable[[Any], Any], select_row: Callable[[pl.DataFrame], Any] | None = None
) -> dict:
    """Time `job.step` with the scaler that `fit` returns. `select_row` serves one-row jobs."""
    data = load_data(job)
    scaler = fit(data)
    if job.container == "row":
        row = select_row(data)
        return measure_calls(job, lambda: scaler.transform(row), SINGLE_ROW_CALL_COUNT)
    if job.step == "fit":
        return measure_calls(
            job, lambda: fit(data), compute_rows=lambda: scaler.transform(data[:CHECKED_ROW_COUNT])
        )
    if job.step == "transform":
        return measure_calls(job, lambda: scaler.transform(data))
    return measure_calls(job, lambda: fit(data).transform(data))


def measure_calls(
    job: Job,
    function: Callable[[], Any],
    call_count: int = 1,
    compute_rows: Callable[[], Any] | None = None,
) -> dict:
    """Return the best time of `function`, after saving its result, or that of `compute_rows`."""
    save_sample(job, (compute_rows or function)())
    start_cpu_time = time.process_time()
    run_seconds = timeit.repeat(function, number=call_count, repeat=RUN_COUNT)
    cpu_seconds = (time.process_time() - start_cpu_time) / RUN_COUNT
    return {
        "seconds": min(run_seconds) / call_count,
        "cpu_seconds": cpu_seconds / call_count,
        "peak_bytes": None,
    }


def save_sample(job: Job, result: Any) -> None:
    if job.container == "sparse":
        result = result[:CHECKED_ROW_COUNT, :CHECKED_ROW_COUNT].toarray()
    elif isinstance(result, dict):
        result = [list(result.values())]
    rows = np.array(result)
    np.save(job.output, rows[:: max(1, len(rows) // CHECKED_ROW_COUNT)])
