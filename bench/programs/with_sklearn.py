"""scikit-learn: a `partial_fit` loop where the scaler has one, otherwise all rows in memory."""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.base import TransformerMixin
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler

from bench.job import BATCH_ROWS, Job
from bench.programs.arrow_loop import read_batches, write_batches
from bench.programs.training import drain_batches, split_blocks

BLOCK_ROWS = 1 << 17
IN_MEMORY_SCALERS = {
    "quantile": QuantileTransformer(subsample=None, copy=False),
    "power": PowerTransformer(copy=False),
}


def scale_table(job: Job) -> None:
    schema = pq.read_schema(job.source)
    names = list(job.columns or schema.names)
    scaler = fit_scaler(job, names)

    def scale_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        values = scaler.transform(to_matrix(batch.select(names)))
        for name, column in zip(names, values.T, strict=True):
            array = pa.array(column, from_pandas=batch[name].null_count > 0)  # NaN back to null
            batch = batch.set_column(schema.get_field_index(name), name, array)
        return batch

    # The tables in which every column is scaled hold only noise, which no dictionary shrinks.
    dictionary_columns = schema.names if job.columns else []
    write_batches(job, map(scale_batch, read_batches(job, BLOCK_ROWS)), dictionary_columns)


def run_training_loop(job: Job) -> None:
    if job.step == "fit":
        Path(job.output).write_bytes(pickle.dumps(fit_scaler(job, job.columns)))
        return
    scaler = pickle.loads(Path(job.scaler).read_bytes())
    # Scaling large blocks and splitting them is faster than scaling each batch.
    raw_blocks = read_batches(job, 8 * BATCH_ROWS, job.columns)
    blocks = (scaler.transform(to_matrix(block)) for block in raw_blocks)
    drain_batches(job, split_blocks(job, blocks))


def fit_scaler(job: Job, names: list[str]) -> TransformerMixin:
    if job.method in IN_MEMORY_SCALERS:
        table = pq.read_table(job.source, columns=names)
        return IN_MEMORY_SCALERS[job.method].fit(to_matrix(table))
    scaler = StandardScaler(copy=False)
    for batch in read_batches(job, BLOCK_ROWS, names):
        scaler.partial_fit(to_matrix(batch))
    return scaler


def to_matrix(data: pa.RecordBatch | pa.Table) -> np.ndarray:
    """Return a column-major matrix, which is the faster both to fill and to reduce."""
    columns = [column.cast(pa.float64()).to_numpy(zero_copy_only=False) for column in data.columns]
    return np.stack(columns).T
