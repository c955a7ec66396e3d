"""Comparing an output with the file that would replace it, when no manifest describes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.model.schema import unify_types
from streamscale.parquet.footer import translate_parquet_errors
from streamscale.serialization.footer_record import FooterRecord
from streamscale.sources.discovery import NPY, get_format_by_name
from streamscale.storage.location import Location
from streamscale.storage.readers import open_reader

_BATCH_VALUES = 1 << 18
_MAX_BATCH_ROWS = 1 << 12


class Difference(Enum):
    NONE = auto()
    SCHEMA = auto()
    """The new file keeps every value, and has more columns or wider types."""
    VALUES = auto()


def compare_outputs(old: Location, new: Location) -> Difference:
    """Return how the staged file `new` differs from the existing output `old`."""
    if get_format_by_name(old.name) == NPY:
        from streamscale.sources.npy import has_same_content

        return Difference.NONE if has_same_content(old, new) else Difference.VALUES

    with (
        _open_parquet(old) as old_file,
        _open_parquet(new) as new_file,
        translate_parquet_errors(old),
    ):
        old_scalers = FooterRecord.from_metadata(old_file.metadata.metadata).scalers
        new_scalers = FooterRecord.from_metadata(new_file.metadata.metadata).scalers
        if not old_scalers.items() <= new_scalers.items():
            return Difference.VALUES
        old_schema = old_file.schema_arrow
        new_schema = new_file.schema_arrow
        has_same_schema = old_schema.equals(new_schema)
        if not (has_same_schema or _is_widened(old_schema, new_schema)):
            return Difference.VALUES
        if old_file.metadata.num_rows != new_file.metadata.num_rows:
            return Difference.VALUES
        for old_batch, new_batch in _iter_batch_pairs(old_file, new_file):
            if not has_same_schema:
                new_batch = new_batch.select(old_schema.names)
                old_batch = old_batch.cast(new_batch.schema, safe=False)
            if not _has_equal_values(old_batch, new_batch):
                return Difference.VALUES
    if has_same_schema and old_scalers == new_scalers:
        return Difference.NONE
    return Difference.SCHEMA


@contextmanager
def _open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    with translate_parquet_errors(location), open_reader(location) as reader:
        yield pq.ParquetFile(reader.to_arrow_file(), buffer_size=reader.buffer_size)


def _is_widened(old_schema: pa.Schema, new_schema: pa.Schema) -> bool:
    """Return whether `new_schema` can represent every value of `old_schema`."""
    for old_field in old_schema:
        index = new_schema.get_field_index(old_field.name)
        if index < 0:
            return False
        new_field = new_schema.field(index)
        if unify_types(new_field.type, old_field.type) != new_field.type:
            return False
        if old_field.nullable and not new_field.nullable:
            return False
    return True


def _iter_batch_pairs(
    first: pq.ParquetFile, second: pq.ParquetFile
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """Yield batches of the same rows from two files with the same row count."""
    row_count = min(_BATCH_VALUES // max(second.metadata.num_columns, 1) + 1, _MAX_BATCH_ROWS)
    second_batches = second.iter_batches(row_count, use_threads=False)
    second_batch = None
    for first_batch in first.iter_batches(row_count, use_threads=False):
        while len(first_batch):
            second_batch = second_batch or next(second_batches)
            length = min(len(first_batch), len(second_batch))
            yield first_batch[:length], second_batch[:length]
            first_batch = first_batch[length:]
            second_batch = second_batch[length:]


def _has_equal_values(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    if first.equals(second):
        return True
    # pyarrow's comparison fails on NaN, and that of polars does not.
    import polars as pl

    names = list(map(str, range(first.num_columns)))
    first_frame = pl.DataFrame(first.rename_columns(names))
    return first_frame.equals(pl.DataFrame(second.rename_columns(names)))
