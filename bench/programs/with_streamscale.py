"""streamscale's Python interfaces to files. Its command line is in `bench.competitors`."""

import streamscale as ss
from bench.job import BATCH_ROWS, Job
from bench.programs.training import drain_batches


def scan_and_sink(job: Job) -> None:
    from bench.programs.with_polars import write_frame

    write_frame(job, fit_scaler(job).scan(job.source), job.output)


def run_query(job: Job) -> None:
    from bench.programs.with_polars import write_group_means

    write_group_means(job, fit_scaler(job).scan(job.source))


def run_training_loop(job: Job) -> None:
    if job.step == "fit":
        fit_scaler(job).save(job.output)
        return
    drain_batches(job, ss.load(job.scaler).batches(job.source, BATCH_ROWS, shuffle=job.shuffle))


def fit_zarr(job: Job) -> None:
    import numpy as np
    import zarr

    array = zarr.open_array(job.source, mode="r")
    np.save(job.output, ss.fit(array).transform(array[:1]))


def fit_scaler(job: Job) -> ss.Scaler:
    return ss.fit(job.source, **job.fit_options)
