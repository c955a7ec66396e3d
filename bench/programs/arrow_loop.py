"""The pyarrow loop that scikit-learn and NumPy need to read and write a file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from bench.job import Job


def read_batches(
    job: Job, batch_rows: int, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    # With the default, `pre_buffer`, the whole file stays in memory.
    return pq.ParquetFile(job.source, pre_buffer=False).iter_batches(batch_rows, columns=columns)


def write_batches(
    job: Job, batches: Iterator[pa.RecordBatch], dictionary_columns: Iterable[str]
) -> None:
    first_batch = next(batches)
    codec = job.codec.replace("uncompressed", "none")
    options = {"compression": codec, "use_dictionary": list(dictionary_columns)}
    with pq.ParquetWriter(job.output, first_batch.schema, **options) as writer:
        for batch in chain([first_batch], batches):
            writer.write_batch(batch)
