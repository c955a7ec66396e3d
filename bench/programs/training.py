"""The training loop that every competitor of a `batches` workload feeds."""

from collections.abc import Iterable, Iterator

import numpy as np

from bench.job import BATCH_ROWS, Job

CHECKED_BATCH_INTERVAL = 500  # so that checking costs the loop nothing


def split_blocks(job: Job, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the rows of large blocks as batches, shuffled within each block if the job says so."""
    rng = np.random.default_rng(0)
    for block in blocks:
        if job.shuffle:
            block = np.ascontiguousarray(block).take(rng.permutation(len(block)), axis=0)
        for start in range(0, len(block), BATCH_ROWS):
            yield block[start : start + BATCH_ROWS]


def drain_batches(job: Job, batches: Iterable[np.ndarray]) -> None:
    """Iterate over all batches, and save a sample. Of shuffled ones, only the shape can agree."""
    sampled_batches = []
    row_count = 0
    for index, batch in enumerate(batches):
        row_count += len(batch)
        if index % CHECKED_BATCH_INTERVAL == 0:
            sampled_batches.append(batch.copy())
    if job.shuffle:
        np.save(job.output, [[row_count, sampled_batches[0].shape[1]]])
    else:
        np.save(job.output, np.concatenate(sampled_batches))
