"""Functions that write the input files, each with one library and layout."""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from bench.tables import BLOCK_ROWS, TableFactory, create_noise_factory, generate_blocks, make_trips

LINEITEM_ROWS_PER_SCALE = 6_000_000
ARRAY_WIDTH = 64
ARRAY_CHUNK_ROWS = 1 << 15
SPARSE_WIDTH = 20_000
SPARSE_VALUES_PER_ROW = 50


@dataclass(frozen=True)
class WriteRequest:
    path: Path
    row_count: int
    size_factor: float
    seed: int
    origin: Path | None
    """The file to convert, for a writer that generates no rows itself."""


type Writer = Callable[[WriteRequest], None]


def create_file_writer(
    make_table: TableFactory, row_group_rows: int = BLOCK_ROWS, **parquet_options: object
) -> Writer:
    def write_file(request: WriteRequest) -> None:
        tables = generate_blocks(make_table, request.row_count, request.seed, row_group_rows)
        first_table = next(tables)
        with pq.ParquetWriter(request.path, first_table.schema, **parquet_options) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)

    return write_file


def create_directory_writer(make_table: TableFactory, rows_per_file: int) -> Writer:
    def write_directory(request: WriteRequest) -> None:
        request.path.mkdir()
        tables = generate_blocks(make_table, request.row_count, request.seed, rows_per_file)
        for index, table in enumerate(tables):
            pq.write_table(table, request.path / f"part-{index:05}.parquet")

    return write_directory


def write_month_partitions(request: WriteRequest) -> None:
    rows_per_month = math.ceil(request.row_count / 12)
    tables = generate_blocks(make_trips, request.row_count, request.seed, rows_per_month)
    for month, table in enumerate(tables, 1):
        partition = request.path / f"month={month}"
        partition.mkdir(parents=True)
        pq.write_table(table, partition / "part.parquet")


def write_many_columns(request: WriteRequest) -> None:
    """Write 2,000 rows. The size factor applies to the column count."""
    make_table = create_noise_factory(round(10_000 * request.size_factor))
    pq.write_table(next(generate_blocks(make_table, 2000, request.seed)), request.path)


def write_npy(request: WriteRequest) -> None:
    shape = (request.row_count, ARRAY_WIDTH)
    fill_array(np.lib.format.open_memmap(request.path, "w+", np.float32, shape), request.seed)


def write_zarr(request: WriteRequest) -> None:
    import zarr

    shape = (request.row_count, ARRAY_WIDTH)
    chunks = (ARRAY_CHUNK_ROWS, ARRAY_WIDTH)
    array = zarr.create_array(request.path, shape=shape, chunks=chunks, dtype="float32")
    fill_array(array, request.seed)


def fill_array(array: np.ndarray, seed: int) -> None:
    rng = np.random.default_rng(seed)
    row_count, width = array.shape
    column_scales = np.arange(1, width + 1, dtype=np.float32)
    for start in range(0, row_count, ARRAY_CHUNK_ROWS):
        stop = min(start + ARRAY_CHUNK_ROWS, row_count)
        array[start:stop] = rng.random((stop - start, width), np.float32) * column_scales


def write_sparse_matrix(request: WriteRequest) -> None:
    """Write a CSR matrix in which each row has one value in each equal range of columns."""
    from scipy import sparse

    rng = np.random.default_rng(request.seed)
    range_width = SPARSE_WIDTH // SPARSE_VALUES_PER_ROW
    shape = (request.row_count, SPARSE_VALUES_PER_ROW)
    column_indices = rng.integers(range_width, size=shape, dtype=np.int32)
    column_indices += np.arange(0, SPARSE_WIDTH, range_width, dtype=np.int32)
    row_starts = np.arange(0, column_indices.size + 1, SPARSE_VALUES_PER_ROW, dtype=np.int32)
    values = rng.exponential(size=column_indices.size)
    matrix = sparse.csr_matrix((values, column_indices.ravel(), row_starts))
    sparse.save_npz(request.path, matrix, compressed=False)


def write_lineitem(request: WriteRequest) -> None:
    program = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or "tpchgen-cli"
    scale = request.row_count / LINEITEM_ROWS_PER_SCALE
    with tempfile.TemporaryDirectory(dir=request.path.parent) as directory:
        command = [program, "parquet", "-T", "lineitem", "-s", str(scale), "-o", directory]
        subprocess.run(command, check=True, capture_output=True)
        Path(directory, "lineitem.parquet").rename(request.path)


def write_one_row_group(request: WriteRequest) -> None:
    table = pq.read_table(request.origin)
    pq.write_table(table, request.path, len(table), store_decimal_as_integer=True)


def write_with_polars(request: WriteRequest) -> None:
    pl.scan_parquet(request.origin).sink_parquet(request.path)


def write_csv(request: WriteRequest) -> None:
    frame = pl.scan_parquet(request.origin).head(request.row_count)
    frame.sink_csv(request.path, datetime_format="%Y-%m-%d %H:%M:%S")


def write_with_duckdb(request: WriteRequest) -> None:
    import duckdb

    duckdb.execute("SET enable_progress_bar = false")
    duckdb.read_parquet(str(request.origin)).write_parquet(str(request.path))


def write_with_spark(request: WriteRequest) -> None:
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as spark:
        spark.read.parquet(str(request.origin)).write.parquet(str(request.path))
    for checksum_file in request.path.glob(".*.crc"):  # polars would try to read them
        checksum_file.unlink()
