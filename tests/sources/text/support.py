"""Helpers for the tests of text files."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import HealthCheck, settings

from streamscale.cli import run
from streamscale.execution.workers import Workers
from streamscale.options.fields import pop_options
from streamscale.options.read import ReadOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import open_dataset

CLEAN = "name,price,count\nAnn,1234.5,1\nBob,,2\nZoë,-0.25,3\n"


VALUES = {"name": ["Ann", "Bob", "Zoë"], "price": [1234.5, None, -0.25], "count": [1, 2, 3]}


LONG_ROW_COUNT = 12_000  # beyond the layout sample, and many blocks long


PROPERTY_SETTINGS = settings(
    max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def set_block_size(tune, size):
    tune(csv_first_read_bytes=size, csv_block_bytes=size)


def open_file(path, exclude=(), named=(), missing=(), threads=1, **options):
    request = ColumnRequest(exclude.__contains__, None, explicit_names=named, missing_texts=missing)
    with Workers(pop_options(ReadOptions, options | {"threads": threads})) as workers:
        return open_dataset(path, workers, request).sources[0]


def read_table(file, threads=1):
    result = pa.Table.from_batches(file.iter_batches(None, None, threads), file.schema.arrow)
    result.validate(full=True)
    assert result.num_rows == file.row_count
    parsed_again = replace(file, spool=None).iter_batches(None, None, threads)
    assert pa.Table.from_batches(parsed_again, file.schema.arrow) == result
    return result


def read_values(file):
    return read_table(file).to_pydict()


def format_column(*cells, separator=","):
    """Return the text of a CSV file whose column `x` holds `cells`."""
    return f"row{separator}x\n" + "".join(f"{i}{separator}{x}\n" for i, x in enumerate(cells))


def format_long_column(repeated_cell, last_cell, **options):
    return format_column(*[repeated_cell] * LONG_ROW_COUNT, last_cell, **options)


def scale_file(tmp_path, name, *flags):
    run(["scale", str(tmp_path / name), "-o", str(tmp_path / "out.parquet"), *flags])
    return pq.read_table(tmp_path / "out.parquet").to_pydict()
