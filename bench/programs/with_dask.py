"""Dask DataFrame with dask-ml's `StandardScaler`, on a running cluster."""

import dask.dataframe as dd
from dask_ml.preprocessing import StandardScaler
from distributed import Client

from bench.job import Job


def scale_table(job: Job) -> None:
    names = list(job.columns)
    with Client(job.cluster):
        frame = dd.read_parquet(job.source)
        scaler = StandardScaler().fit(frame[names])
        scaled = scaler.transform(frame[names])
        frame.assign(**{name: scaled[name] for name in names}).to_parquet(
            job.output,
            compression=job.codec,
            write_index=False,
            name_function=lambda index: f"part-{index:05}.parquet",
        )
