"""Small jobs that together call every kernel with every signature that it can get.

`streamscale compile` runs one shard of the jobs in each of its processes, which then print the
paths of the kernel files. A new code path needs a job here; tests/cli/test_compiling.py finds gaps.

Each job takes the table of `build_sample_table`, and an empty temporary directory.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import streamscale as ss
from streamscale.accumulators import moments
from streamscale.columnar.numbers import as_readonly
from streamscale.jit import cache
from streamscale.kernels import affine, norms, sparse
from streamscale.kernels.blocks import RUN
from streamscale.options.operations import OPERATION_SPECS

type OptionSets = tuple[dict[str, Any], ...]

ROW_COUNT = 20_000
FLOAT_DTYPES: tuple[Any, ...] = ("float64", "float32", "float16")
INTEGER_DTYPES = ("int64", "int32", "int16", "uint8", "uint32", "uint64")
VECTOR_COLUMNS = ["fixed", "list", "null_items"]
METHODS = (
    *("minmax(-1, 1)", "robust", "mad", "quantile", "quantile(normal)", "power", "boxcox"),
    "fill(median) | winsorize | log1p | standard",
    *(spec.elementwise.example for spec in OPERATION_SPECS.values() if spec.elementwise),
)
FIT_OPTION_SETS: OptionSets = (
    {},
    {"dtype": "float32", "clip": True},
    {"missing_values": [1], "dtype": "float16"},
    {"method": "fill(0) | log1p | standard"},
    {"where": "key = 1"},
    {"weights": "key"},
    {"by": "key"},
    {"by": ["key", "text", "flag"], "on_unseen": "global", "where": "flag", "weights": "weight"},
    {"by": "text", "method": "robust"},
)
LARGE_FILE_OPTION_SETS: OptionSets = (
    {"method": "robust"},
    {"by": "key", "where": "flag", "missing_values": [1]},
)
DIAGNOSTICS_OPTION_SETS: OptionSets = ({}, {"by": "key"}, {"weights": "weight"})
PARQUET_LAYOUTS: OptionSets = (
    {},
    {"use_dictionary": False, "compression": "zstd", "write_page_index": True},
    {"dictionary_pagesize_limit": 4096, "compression": "none", "data_page_version": "1.0"},
    {"row_group_size": ROW_COUNT // 8, "write_page_checksum": True, "data_page_version": "2.0"},
    {
        "use_dictionary": False,
        "store_decimal_as_integer": True,
        "column_encoding": {
            "x_int64": "DELTA_BINARY_PACKED",
            "x_float64": "BYTE_STREAM_SPLIT",
            "x_dense": "BYTE_STREAM_SPLIT",
        },
    },
)


def build_sample_table() -> pa.Table:
    """Return a table with scalar features named `x_*`, vectors, group keys and weights."""
    rng = np.random.default_rng(0)
    repeated_values = rng.integers(1, 50, ROW_COUNT)
    is_null = rng.random(ROW_COUNT) < 0.1
    distinct_values = rng.lognormal(size=ROW_COUNT)
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(rng.random(ROW_COUNT * 4, np.float32)), 4)
    nullable_columns = {
        f"x_{dtype}": pa.array(repeated_values.astype(dtype), mask=is_null)
        for dtype in (*FLOAT_DTYPES, *INTEGER_DTYPES)
    }
    return pa.table(
        {
            **nullable_columns,
            "x_dense": distinct_values,
            "x_dense32": distinct_values.astype(np.float32),
            "x_full": repeated_values,
            "x_decimal": nullable_columns["x_float64"].cast(pa.decimal128(12, 2)),
            "x_long_decimal": nullable_columns["x_float64"].cast(pa.decimal128(30, 2)),
            "key": repeated_values % 3 + 1,
            "text": (repeated_values % 4).astype(str),
            "flag": repeated_values > 9,
            "weight": distinct_values,
            "fixed": vectors,
            "list": vectors.cast(pa.list_(pa.float64())),
            "null_items": pa.FixedSizeListArray.from_arrays(
                pa.concat_arrays([nullable_columns["x_float32"]] * 2), 2
            ),
        }
    )


def write_source(table: pa.Table, directory: Path, **parquet_options: Any) -> Path:
    """Write `table` as a Parquet file in `directory`, and return its path."""
    path = directory / "data.parquet"
    pq.write_table(table, path, **parquet_options)
    return path


def apply_to_file(scaler: ss.Scaler, source: Path, directory: Path) -> None:
    """Transform `source` into a new file under `directory`, and read it as batches."""
    output = Path(tempfile.mkdtemp(dir=directory), "scaled.parquet")
    scaler.transform_files(source, output)
    for shuffle, dtype in product((False, True), FLOAT_DTYPES):
        list(scaler.batches(source, 1000, shuffle=shuffle, dtype=dtype))
    list(scaler.batches(source, 1000, label="key"))


def scale_parquet_layout(layout: dict[str, Any], table: pa.Table, directory: Path) -> None:
    """Scale a file that pyarrow wrote with the options in `layout`."""
    source = write_source(table, directory, **layout)
    for options in FIT_OPTION_SETS:
        apply_to_file(ss.fit(source, columns="x_*", **options), source, directory)
    for columns in ("x_int*", "x_dense", "x_dense32"):  # batches of one type take other paths
        apply_to_file(ss.fit(source, columns=columns), source, directory)
    for method in ("standard", "l2"):
        apply_to_file(ss.fit(source, method, columns=VECTOR_COLUMNS), source, directory)
    ss.fit(source, columns="x_*").transform_files(source, directory / "out", compression="lz4")


def scale_with_all_methods(table: pa.Table, directory: Path) -> None:
    """Scale a file with every operation, and invert the result."""
    source = write_source(table, directory)
    scaled = directory / "scaled"
    restored = directory / "restored"
    for method in METHODS:
        scaler = ss.scale(source, scaled, method, columns="x_*", overwrite=True)
        scaler.inverse_transform_files(scaled, restored, overwrite=True)
    ss.scale(source, scaled, {"x_dense*": "l2"}, columns="x_dense*", overwrite=True)
    scaler = ss.scale(source, scaled, columns="x_*", overwrite=True)
    scaler.inverse_transform_files(scaled, restored, overwrite=True, dtype="original")


def scale_other_files(table: pa.Table, directory: Path) -> None:
    """Scale a partitioned dataset, many small files, and files that polars wrote."""
    partitioned = directory / "partitioned"
    for index in range(8):
        partition = partitioned / f"part={index}"
        partition.mkdir(parents=True)
        write_source(table.slice(index * 100, 100), partition)
    ss.scale(partitioned, directory / "scaled", columns="x_*", by="part", where="part < 9")

    small_files = directory / "small"  # small files with one schema are rewritten in batches
    small_files.mkdir()
    for index in range(40):
        rows = table.drop_columns(VECTOR_COLUMNS).slice(index * 100, 100)
        pq.write_table(rows, small_files / f"{index}.parquet")
    for index, options in enumerate(FIT_OPTION_SETS):
        ss.scale(small_files, directory / f"small-{index}", columns="x_*", **options)

    frame = pl.DataFrame(table.select(["x_dense", "x_int64", "text"]))
    frame = frame.with_columns(text="shop " + pl.col("text"))  # a CSV file's digits are numbers
    frame = frame.with_columns(note="note " + pl.col("x_dense").cast(pl.String))  # distinct text
    frame.write_csv(directory / "data.csv", quote_style="non_numeric")
    frame.write_ipc(directory / "data.arrow")
    frame.write_parquet(directory / "data.parquet")
    for extension in ("csv", "arrow", "parquet"):
        source = directory / f"data.{extension}"
        ss.scale(source, directory / f"from-{extension}.parquet")
        for method, key in product(METHODS, (None, "text")):  # on read-only views of Arrow arrays
            ss.fit(source, method, by=key)


def scale_large_file(table: pa.Table, directory: Path) -> None:
    """Scale a file that needs several tasks, several quantile passes, and a shuffle on disk."""
    names = [*(f"x_{dtype}" for dtype in INTEGER_DTYPES), "key", "flag"]
    large_table = pa.concat_tables([table.select(names)] * 100)
    row_count = len(large_table)
    large_table = large_table.append_column("x_dense", [np.random.default_rng(0).random(row_count)])
    source = write_source(large_table, directory, row_group_size=row_count * 3 // 4)
    for options in LARGE_FILE_OPTION_SETS:
        ss.scale(source, directory / "out", columns="x_*", overwrite=True, **options)
    for columns, dtype in product(("x_*int*", "x_*"), FLOAT_DTYPES):
        list(ss.fit(source, columns=columns).batches(source, 1 << 16, shuffle=True, dtype=dtype))


def scale_frames(table: pa.Table, directory: Path) -> None:
    """Scale Arrow tables, polars frames and single rows in memory."""
    frame = pl.DataFrame(table.drop_columns("x_float16"))
    for data in (table, frame):
        for options in FIT_OPTION_SETS:
            ss.fit(data, columns="x_*", **options).transform(data)
        for method in ("standard", "l2"):
            ss.fit(data, method, columns=VECTOR_COLUMNS).transform(data)
    frame_without_nulls = frame.select(pl.col("^x_.*$").fill_null(1))  # scaled without a copy
    for dtype in (None, "float32"):
        ss.fit(frame_without_nulls, dtype=dtype).transform(frame_without_nulls)
    for key_dtype in (pl.Int32, pl.Int64):
        ss.fit(frame.cast({"key": key_dtype}), columns="x_dense", by="key")
    scaler = ss.fit(frame.lazy(), columns="x_*")
    scaler.transform(frame.lazy()).collect()
    scaler.transform(frame.row(0, named=True))
    list(scaler.batches(frame, 1000, shuffle=True))
    list(scaler.batches(frame, 1000, window=4, shuffle=True))


def scale_cross_sections(table: pa.Table, directory: Path) -> None:
    """Scale with `over=` a frame, and a file whose groups span row groups."""
    table = table.sort_by("key")
    source = write_source(table, directory, row_group_size=ROW_COUNT // 8)
    for operation in ("rank", "standard", "mad"):
        method = f"{operation}(over=key)"
        scaler = ss.scale(source, directory / operation, method, columns="x_*", missing_values=[1])
        scaler.transform(table)


def scale_arrays(table: pa.Table, directory: Path) -> None:
    """Scale NumPy arrays of each dtype, memory layout and writability."""
    values = np.random.default_rng(0).random((ROW_COUNT, 4)) * 100
    for dtype, is_writable in product(("float64", "float32", "int64"), (True, False)):
        matrix = values.astype(dtype)
        for array in (matrix, np.asfortranarray(matrix), matrix[:, ::2], matrix[:, 0].copy()):
            array.flags.writeable = is_writable
            scaler = ss.fit(array)
            scaler.inverse_transform(scaler.transform(array))
    for dtype, output_dtype in product(("float64", "float32", "uint8"), (np.float64, np.float32)):
        matrix = values.astype(dtype)
        scaler = ss.fit(matrix, dtype=output_dtype)
        scaler.transform(matrix)
        list(scaler.batches(matrix, 1000))
    for method in ("standard", "asinh | standard"):
        ss.fit(values, method).transform(values[0])


def call_sparse_kernels(table: pa.Table, directory: Path) -> None:
    """Call the kernels for sparse matrices directly, since a build has no SciPy."""
    float_dtypes = (np.float64, np.float32)
    index_dtypes = (np.int32, np.int64)
    zeros = np.zeros(1, np.int64)  # each kernel gets a copy, which it may overwrite
    for dtype, output_dtype, index_dtype in product(float_dtypes, float_dtypes, index_dtypes):
        data = as_readonly(np.ones(1, dtype))
        indices = as_readonly(np.zeros(1, index_dtype))
        sparse.accumulate_column_sums(data, indices, np.zeros((1, 6)))
        sparse.count_column_entries(indices, zeros.copy())
        sparse.sort_by_column(data, indices, zeros.copy(), np.ones(1), zeros.copy())
        affine.transform_sparse(data, indices, np.ones(1), np.ones(1, output_dtype))
    sparse.compute_moments_with_zeros(np.zeros((1, 6)), 1, moments.create_table(1))
    norms.normalize_sparse_rows(np.ones(1), np.zeros(1, RUN), zeros.copy(), np.zeros((2, 1)), True)


def run_diagnostics(table: pa.Table, directory: Path) -> None:
    """Check for drift, write a report, and update a scaler."""
    source = write_source(table, directory)
    for options in DIAGNOSTICS_OPTION_SETS:
        scaler = ss.fit(source, columns="x_*", **options)
        scaler.check(source)
        scaler.report(Path(tempfile.mkdtemp(dir=directory), "report.html"), source)
        scaler.update(table)


JOBS: tuple[Callable[[pa.Table, Path], None], ...] = (
    partial(scale_parquet_layout, PARQUET_LAYOUTS[0]),
    scale_with_all_methods,
    *(partial(scale_parquet_layout, layout) for layout in PARQUET_LAYOUTS[1:]),
    scale_other_files,
    scale_large_file,
    scale_frames,
    scale_cross_sections,
    scale_arrays,
    call_sparse_kernels,
    run_diagnostics,
)


def run_shard(shard_index: int, shard_count: int) -> None:
    """Run every `shard_count`-th job, and print the path of each kernel file that was used."""
    for job in JOBS[shard_index::shard_count]:
        with tempfile.TemporaryDirectory() as directory:
            job(build_sample_table(), Path(directory))
    print(*cache.used_files, sep="\n")


if __name__ == "__main__":
    run_shard(*map(int, sys.argv[1:]))
