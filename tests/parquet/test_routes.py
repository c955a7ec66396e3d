"""Any file that pyarrow can write, compared with scikit-learn and with the pyarrow route."""

import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing

import streamscale as ss
from streamscale.tuning import override_tuning
from tests.oracles import (
    READERS,
    assert_same_column,
    assert_same_table,
    force_pyarrow_route,
    to_float_array,
)

INTEGER_TYPES = [
    getattr(pa, f"{prefix}{bit_width}")()
    for prefix in ("int", "uint")
    for bit_width in (8, 16, 32, 64)
]
DECIMAL_TYPES = [
    pa.decimal32(7, 2),
    pa.decimal64(15, 3),
    pa.decimal128(30, 4),
    pa.decimal256(50, 1),
]
NUMERIC_TYPES = [*INTEGER_TYPES, pa.float16(), pa.float32(), pa.float64(), *DECIMAL_TYPES]
ORACLES = {
    "standard": preprocessing.scale,
    "minmax": preprocessing.minmax_scale,
    "maxabs": preprocessing.maxabs_scale,
    "robust": preprocessing.robust_scale,
    "mean": lambda x: (x - np.nanmean(x)) / (np.nanmax(x) - np.nanmin(x)),
    "max": lambda x: x / np.nanmax(x),
}


def generate_column(arrow_type, row_count, distinct_count, null_fraction, rng):
    indices = rng.integers(0, distinct_count, row_count)
    if rng.random() < 0.3:
        indices.sort()  # gives long runs
    if pa.types.is_floating(arrow_type):
        values = rng.normal(3, 10, distinct_count).astype(arrow_type.to_pandas_dtype())[indices]
        values[rng.random(row_count) < null_fraction / 4] = np.nan
    else:
        low = 0 if pa.types.is_unsigned_integer(arrow_type) else -100
        high = 127 if arrow_type.bit_width == 8 else 30_000
        values = rng.integers(low, high, distinct_count)[indices]
    is_null = rng.random(row_count) < null_fraction
    is_null[: int(row_count * null_fraction / 2)] = True  # gives whole pages of nulls
    # Every column has at least two distinct values.
    values[-2:] = [1, 101]
    is_null[-2:] = False
    if pa.types.is_decimal(arrow_type):
        values = [Decimal(int(value)).scaleb(-arrow_type.scale) for value in values]
    return pa.array(values, arrow_type, mask=is_null, from_pandas=False)


@st.composite
def draw_file(draw):
    """Return a table with a numeric column `x` between two others, and options to write it."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    arrow_type = draw(st.sampled_from(NUMERIC_TYPES))
    row_count = draw(st.sampled_from([2, 9, 300, 5000]))
    null_fraction = draw(st.sampled_from([0, 0, 0.1, 0.9]))
    distinct_count = draw(st.sampled_from([1, 2, 3, 7, 15, 200, 3000]))
    values = generate_column(arrow_type, row_count, distinct_count, null_fraction, rng)
    field = pa.field("x", arrow_type, nullable=null_fraction > 0 or draw(st.booleans()))
    strings = [f"r{row % 50}" for row in range(row_count)]
    lists = [[1] * (row % 3) for row in range(row_count)]
    schema = pa.schema([("before", pa.string()), field, ("after", pa.list_(pa.int8()))])
    table = pa.table([strings, values, lists], schema)

    encodings = ["dictionary", "dictionary", "PLAIN", "BYTE_STREAM_SPLIT"]
    if arrow_type in INTEGER_TYPES:
        encodings += ["DELTA_BINARY_PACKED", "DELTA_BINARY_PACKED"]
    encoding = draw(st.sampled_from(encodings))
    write_options = {
        "compression": draw(st.sampled_from(["none", "snappy", "zstd", "gzip", "lz4", "brotli"])),
        "data_page_version": draw(st.sampled_from(["1.0", "2.0"])),
        "row_group_size": draw(st.sampled_from([row_count // 3 + 1, row_count])),
        "max_rows_per_page": draw(st.sampled_from([37, 1000, 20_000])),
        "dictionary_pagesize_limit": draw(st.sampled_from([256, 1 << 20])),
        "use_dictionary": encoding == "dictionary",
        "column_encoding": None if encoding == "dictionary" else {"x": encoding},
        "write_statistics": draw(st.booleans()),
        "write_page_index": draw(st.booleans()),
        "write_page_checksum": draw(st.booleans()),
        "store_decimal_as_integer": draw(st.booleans()),
    }
    return table, write_options


def assert_output_is_consistent(path, input_table):
    """Assert that nulls and other columns are kept, and that readers and statistics agree."""
    actual = pq.read_table(path)
    assert actual["x"].is_null().equals(input_table["x"].is_null())
    assert actual.drop("x").equals(input_table.drop("x"))
    for name in ("polars", "duckdb"):
        assert_same_column(READERS[name](path)["x"], actual["x"])

    file = pq.ParquetFile(path)
    for index in range(file.num_row_groups):
        column = file.read_row_group(index)["x"]
        statistics = file.metadata.row_group(index).column(1).statistics
        values = to_float_array(column.drop_null())
        assert statistics.null_count == column.null_count
        assert statistics.has_min_max == (len(values) > 0 and not np.isnan(values).any())
        if statistics.has_min_max:
            assert (statistics.min, statistics.max) == (values.min(), values.max())


@given(
    draw_file(),
    st.sampled_from(sorted(ORACLES)),
    st.sampled_from([None, None, "none", "snappy", "zstd", "lz4", "gzip"]),
    st.sampled_from([500, 1 << 20]),
)
def test_scaled_file_matches_scikit_learn(file, method, compression, batch_bytes):
    table, write_options = file
    with (
        tempfile.TemporaryDirectory() as directory,
        override_tuning(page_batch_bytes=batch_bytes, rewrite_task_bytes=batch_bytes),
    ):
        source = Path(directory, "in")
        output = Path(directory, "out")
        pyarrow_output = Path(directory, "pyarrow")
        pq.write_table(table, source, **write_options)
        scaler = ss.scale(source, output, method, compression=compression)
        with force_pyarrow_route():
            scaler.transform_files(source, pyarrow_output)

        actual = pq.read_table(output, page_checksum_verification=True)
        values = to_float_array(table["x"])
        is_float32 = table["x"].type == pa.float32()
        assert actual["x"].type == (pa.float32() if is_float32 else pa.float64())
        tolerance = 1e-6 if is_float32 else 1e-11
        np.testing.assert_allclose(
            to_float_array(actual["x"]), ORACLES[method](values), rtol=tolerance, atol=tolerance
        )
        assert scaler.stats["missing"][0] == np.isnan(values).sum()
        assert_same_table(pq.read_table(pyarrow_output), actual)
        assert_same_table(scaler.transform(table), actual)
        assert_output_is_consistent(output, table)


@given(draw_file(), st.sampled_from([1, 2, 40]), st.sampled_from([None, None, "none", "zstd"]))
def test_file_scaled_by_group_matches_polars(file, group_count, compression):
    table, write_options = file
    keys = np.random.default_rng(group_count).integers(0, group_count, len(table))
    table = table.append_column("key", [keys])
    values = to_float_array(table["x"])
    frame = pl.DataFrame({"x": values, "key": keys}, nan_to_null=True)
    one_row_per_group = pl.DataFrame({"x": 1.0, "key": range(group_count)})
    training = pl.concat([frame.tail(len(table) // 2 + 1), one_row_per_group])
    scaler = ss.fit(training, "maxabs", by="key")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in")
        output = Path(directory, "out")
        pq.write_table(table, source, **write_options)
        report = scaler.transform_files(source, output, compression=compression)
        with force_pyarrow_route():
            pyarrow_report = scaler.transform_files(source, Path(directory, "pyarrow"))

        assert pyarrow_report.columns == report.columns
        actual = pq.read_table(output, page_checksum_verification=True)
        max_by_group = training.group_by("key").agg(pl.col("x").abs().max()).sort("key")
        expected = values / max_by_group["x"].to_numpy()[keys]
        np.testing.assert_array_equal(to_float_array(actual["x"]), expected)
        assert_output_is_consistent(output, table)


@pytest.mark.parametrize("distinct_count", [2**bit_width + 1 for bit_width in range(18)])
def test_indices_of_every_bit_width_are_counted(write, distinct_count):
    rng = np.random.default_rng(distinct_count)
    values = rng.integers(0, distinct_count, 3 * distinct_count + 1001) ** 2
    stats = ss.fit(write({"x": values}, dictionary_pagesize_limit=1 << 24)).stats
    expected = (values.mean(), values.std())
    assert stats.select("mean", "std").row(0) == pytest.approx(expected, rel=1e-12)


def test_large_chunks_are_written_in_order_on_any_thread_count(write, tmp_path):
    rng = np.random.default_rng(0)
    row_count = 3_000_000
    table = pa.table(
        {
            "repeated": rng.integers(0, 40_000, row_count),
            "noise": rng.random(row_count),
            "unscaled": rng.random(row_count),
        }
    )
    source = write(table, row_group_size=row_count, write_page_index=True)
    outputs = {thread_count: tmp_path / f"{thread_count}.parquet" for thread_count in (1, 2, 5)}

    scalers = {
        ss.scale(source, output, exclude="unscaled", threads=thread_count)
        for thread_count, output in outputs.items()
    }

    assert len(scalers) == 1
    assert pq.read_table(outputs[1]).equals(scalers.pop().transform(table))
    assert len({output.read_bytes() for output in outputs.values()}) == 1


@pytest.mark.parametrize("row_count", [40, 5000, 8192, 8193])
def test_incompressible_snappy_pages_are_decoded(write, tmp_path, row_count):
    values = np.random.default_rng(row_count).random(row_count)
    schema = pa.schema([pa.field("x", pa.float64(), nullable=False)])
    source = write(pa.table([values], schema), use_dictionary=False, data_page_version="1.0")
    ss.scale(source, tmp_path / "out", compression="zstd")
    actual = pq.read_table(tmp_path / "out")["x"]
    np.testing.assert_allclose(actual, preprocessing.scale(values), rtol=0, atol=1e-12)


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32(), 11), pa.large_list(pa.float64())])
@pytest.mark.parametrize("method", ["standard", "l2"])
def test_rare_null_and_ragged_lists_match_in_memory_transform(write, tmp_path, list_type, method):
    rows = np.random.default_rng(0).integers(1, 99, (90_000, 11)).tolist()
    rows[40_000] = None
    rows[60_000][3] = None
    if method == "l2" and pa.types.is_large_list(list_type):  # ragged, with the same value count
        rows[80_001].append(rows[80_000].pop())
    table = pa.table({"v": pa.array(rows, list_type)})
    source = write(table, row_group_size=10_000, write_page_index=True)

    scaler = ss.scale(source, tmp_path / "out", {"v": method})

    assert pq.read_table(tmp_path / "out").to_pylist() == scaler.transform(table).to_pylist()
