"""Arrays on disk: a blockwise NumPy loop, and Dask's arrays."""

import numpy as np

from bench.job import Job

BLOCK_BYTES = 1 << 20  # stays in cache


def scale_npy(job: Job) -> None:
    array = np.load(job.source, mmap_mode="r")
    block_rows = BLOCK_BYTES // array[0].nbytes
    blocks = [
        np.asarray(array[start : start + block_rows]) for start in range(0, len(array), block_rows)
    ]
    total = np.zeros(array.shape[1])
    squares = np.zeros(array.shape[1])
    for block in blocks:
        total = total + block.sum(axis=0)
        squares = squares + np.einsum("ij,ij->j", block, block)
    mean = total / len(array)
    std = np.sqrt(squares / len(array) - mean**2).astype(array.dtype)
    mean = mean.astype(array.dtype)
    with open(job.output, "wb") as file:  # faster than filling a memmap
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        for block in blocks:
            scaled = block - mean
            scaled /= std
            file.write(scaled)


def fit_zarr(job: Job) -> None:
    import dask.array as da

    array = da.from_zarr(job.source)
    first_row, mean, std = da.compute(array[:1], array.mean(axis=0), array.std(axis=0))
    np.save(job.output, (first_row - mean) / std)
