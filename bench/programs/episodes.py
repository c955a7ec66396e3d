"""The peers for the statistics of vector columns in many files, with exact quantiles.

Both hold all values in memory, and spread the positions over the cores.
"""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.job import Job

STATISTICS_KEY = "statistics by position"


def compute_with_polars(job: Job) -> None:
    import polars as pl

    frame = pl.scan_parquet(f"{job.source}/*.parquet", hive_partitioning=False)
    frame = frame.select(job.columns).collect()
    # A struct of positions is faster than `explode` and `group_by`, or `arr.get` for each.
    positions = frame.select(
        pl.col(name).arr.to_struct().name.prefix_fields(name).struct.unnest()
        for name in job.columns
    )
    x = pl.all()
    moments = (x.min(), x.max(), x.mean(), x.std(ddof=0))
    rows = [positions.select(moment).row(0) for moment in moments]
    quantiles = positions.select(x.quantile(job.quantiles, "linear")).row(0)
    write_statistics(job, [[*first, *rest] for *first, rest in zip(*rows, quantiles, strict=True)])


def compute_with_numpy(job: Job) -> None:
    """Read with pyarrow, which is passed buffers because `to_numpy` would import pandas."""
    import numpy as np
    import pyarrow.parquet as pq

    def read_file(path: str) -> np.ndarray:
        table = pq.ParquetFile(f"{job.source}/{path}").read(job.columns, use_threads=False)
        items = (np.from_dlpack(column.chunk(0).flatten()) for column in table.columns)
        return np.concatenate([values.reshape(len(table), -1).T for values in items])

    def summarize_position(position: int) -> list[float]:
        values = np.concatenate([matrix[position] for matrix in matrices])
        values.sort()  # it uses SIMD, and so is faster than the partitions of `np.quantile`
        ranks = np.multiply(job.quantiles, len(values) - 1)
        lower = values[np.floor(ranks).astype(int)]
        upper = values[np.ceil(ranks).astype(int)]
        quantiles = lower + (upper - lower) * (ranks % 1)
        return list(map(float, (values[0], values[-1], values.mean(), values.std(), *quantiles)))

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        matrices = list(pool.map(read_file, job.files))
        write_statistics(job, list(pool.map(summarize_position, range(len(matrices[0])))))


def write_statistics(job: Job, rows: Sequence[Sequence[Any]]) -> None:
    """Write a row for each position, with its minimum, maximum, mean, std and quantiles."""
    Path(job.output).write_text(json.dumps({STATISTICS_KEY: rows}))
