"""pyarrow and NumPy: the loop that people write for embeddings.

It passes buffers, because pyarrow's conversions to and from NumPy would import pandas.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bench.job import Job
from bench.programs.arrow_loop import read_batches, write_batches

VECTOR_BATCH_ROWS = 2000  # 6 MB of vectors, which stay in cache


def scale_vectors(job: Job) -> None:
    (name,) = job.columns
    scale_matrix = normalize_rows if job.method == "l2" else fit_standardization(job, name)

    def scale_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        values = scale_matrix(to_matrix(batch[name]))
        items = pa.Array.from_buffers(pa.float32(), values.size, [None, pa.py_buffer(values)])
        field = batch.schema.field(name)
        list_buffers = batch[name].buffers()[: field.type.num_buffers]
        vectors = pa.Array.from_buffers(field.type, len(batch), list_buffers, children=[items])
        return batch.set_column(batch.schema.get_field_index(name), field, vectors)

    batches = map(scale_batch, read_batches(job, VECTOR_BATCH_ROWS))
    write_batches(job, batches, dictionary_columns=[])


def to_matrix(vectors: pa.Array) -> np.ndarray:
    return np.from_dlpack(vectors.flatten()).reshape(len(vectors), -1)


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.sqrt(np.einsum("ij,ij->i", matrix, matrix))[:, None]


def fit_standardization(job: Job, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that standardizes each position of the vectors in the column `name`."""
    row_count = 0
    total = np.float64(0)
    squares = np.float64(0)
    for batch in read_batches(job, VECTOR_BATCH_ROWS, [name]):
        matrix = to_matrix(batch[name])
        row_count += len(matrix)
        total = total + matrix.sum(axis=0)
        squares = squares + np.einsum("ij,ij->j", matrix, matrix)
    mean = (total / row_count).astype(np.float32)
    std = np.sqrt(squares / row_count - mean**2).astype(np.float32)
    return lambda matrix: (matrix - mean) / std
