"""Sentinels, fills, groups and lists in the page kernels, compared with NumPy and with pyarrow."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fastparquet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastparquet.cencoding import from_buffer
from hypothesis import given
from hypothesis import strategies as st

import streamscale as ss
from streamscale.parquet.rewrite.splicing import Splicer
from streamscale.transform.batch_transformer import BatchTransformer
from streamscale.tuning import override_tuning
from tests.oracles import READERS, assert_same_table, force_pyarrow_route, read_file_metadata
from tests.support import append_footer_trailer

SENTINEL = -7
VECTOR_WIDTH = 3
# Thrift field IDs that fastparquet has no name for.
NAN_COUNT_FIELD_ID = 9
SIZE_STATISTICS_FIELD_ID = 16

WRITE_OPTIONS = st.fixed_dictionaries(
    {
        "compression": st.sampled_from(["none", "snappy", "zstd"]),
        "data_page_version": st.sampled_from(["1.0", "2.0"]),
        "row_group_size": st.sampled_from([2500, 10**6]),
        "max_rows_per_page": st.sampled_from([37, 1000]),
        "dictionary_pagesize_limit": st.sampled_from([256, 1 << 20]),
        "use_dictionary": st.booleans(),
        "write_statistics": st.booleans(),
        "write_page_index": st.booleans(),
        "write_page_checksum": st.booleans(),
    }
)
TASK_BYTES = st.sampled_from([100, 700, 1 << 20])
DTYPES = st.sampled_from([None, None, "float32", "float16"])


@contextmanager
def require_page_kernels(task_bytes=1 << 20):
    """Fail if a column chunk falls back to pyarrow within the block."""
    with (
        override_tuning(rewrite_task_bytes=task_bytes, max_in_memory_group_ids=1000),
        mock.patch.object(Splicer, "iter_tasks", side_effect=AssertionError),
    ):
        yield


def generate_mask(rng, length, fraction):
    """Return a random mask that starts with pages of True, and ends with two rows of False."""
    mask = rng.random(length) < fraction
    mask[: int(length * fraction / 2)] = True
    mask[-2 * VECTOR_WIDTH :] = False
    return mask


@st.composite
def draw_table(draw, shapes):
    """Return a table with the columns `x` and `key`, and the shape of `x`, one of `shapes`."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.sampled_from(shapes))
    row_count = draw(st.sampled_from([7, 300, 6000]))
    value_type = draw(st.sampled_from([pa.int32(), pa.float32(), pa.float64()]))
    fractions = st.sampled_from([0, 0.01, 0.5])
    null_value_fraction = draw(fractions)
    null_row_fraction = draw(fractions)
    sentinel_fraction = draw(fractions)

    if shape in ("scalar", "fixed_size_list"):
        null_row_fraction = 0
    is_null_row = generate_mask(rng, row_count, null_row_fraction)
    if shape == "ragged_list":
        list_lengths = rng.integers(0, 9, row_count)
    else:
        list_lengths = np.full(row_count, VECTOR_WIDTH)
    list_lengths[-2:] = VECTOR_WIDTH
    list_offsets = np.r_[0, np.cumsum(list_lengths * ~is_null_row)]
    value_count = row_count if shape in ("scalar", "struct") else list_offsets[-1]

    values = rng.integers(1, draw(st.sampled_from([3, 40, 10**6])), value_count)
    values[generate_mask(rng, value_count, sentinel_fraction)] = SENTINEL
    values = values.astype(value_type.to_pandas_dtype())
    if pa.types.is_floating(value_type):
        values[generate_mask(rng, value_count, null_value_fraction / 4)] = np.nan
    is_null_value = generate_mask(rng, value_count, null_value_fraction)
    column = pa.array(values, mask=is_null_value, from_pandas=False)

    leaf_field = pa.field("x", value_type, null_value_fraction > 0 or draw(st.booleans()))
    item_field = leaf_field.with_name("element")
    row_mask = pa.array(is_null_row)
    if shape == "struct":
        column = pa.StructArray.from_arrays([column], fields=[leaf_field], mask=row_mask)
    elif shape == "fixed_size_list":
        column = pa.FixedSizeListArray.from_arrays(column, type=pa.list_(item_field, VECTOR_WIDTH))
    elif shape != "scalar":
        column = pa.ListArray.from_arrays(list_offsets, column, pa.list_(item_field), mask=row_mask)
    keys = rng.integers(0, draw(st.sampled_from([1, 4, 200])), row_count)
    field = leaf_field if shape == "scalar" else pa.field("x", column.type)
    return pa.table([column, keys], pa.schema([field, ("key", pa.int64())])), shape


def assert_routes_agree(table, write_options, task_bytes, method, column_name="x", **fit_options):
    """Assert that the page kernels, pyarrow and an in-memory transform give the same result.

    The scaler is fitted on half of the rows, so that the report has out-of-range counts.
    """
    scaler = ss.fit(table[len(table) // 2 :], method, columns=column_name, **fit_options)
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in")
        kernel_output = Path(directory, "kernels")
        pyarrow_output = Path(directory, "pyarrow")
        pq.write_table(table, source, **write_options)
        with require_page_kernels(task_bytes):
            report = scaler.transform_files(source, kernel_output)
        with force_pyarrow_route():
            assert scaler.transform_files(source, pyarrow_output).columns == report.columns

        actual = pq.read_table(kernel_output, page_checksum_verification=True)
        assert_same_table(actual, pq.read_table(pyarrow_output))
        assert repr(actual.to_pylist()) == repr(scaler.transform(table).to_pylist())
        for name in ("polars", "duckdb"):
            assert repr(READERS[name](kernel_output).to_pylist()) == repr(actual.to_pylist())
        assert_statistics_match_values(kernel_output)


def assert_statistics_match_values(path):
    file = pq.ParquetFile(path)
    for index, row_group in enumerate(read_file_metadata(path).row_groups):
        leaf = file.read_row_group(index)["x"].combine_chunks()
        if pa.types.is_struct(leaf.type):
            leaf = leaf.flatten()[0]
        elif pa.types.is_nested(leaf.type):
            leaf = leaf.flatten()
        values = leaf.drop_null().to_numpy()
        column_metadata = row_group.columns[0].meta_data
        statistics = column_metadata.statistics
        assert statistics.null_count == column_metadata.num_values - len(values)
        assert statistics.contents[NAN_COUNT_FIELD_ID] == np.isnan(values).sum()
        if len(values) and np.isfinite(values).all():
            extremes = np.frombuffer(statistics.min_value + statistics.max_value, values.dtype)
            assert extremes.tolist() == [values.min(), values.max()]


@given(
    draw_table(["scalar", "struct"]),
    WRITE_OPTIONS,
    TASK_BYTES,
    st.sampled_from(["squash(9)", "fill(0) | log1p | standard", "fill(mean) | asinh"]),
    st.sampled_from([{}, {"by": "key", "on_unseen": "global"}]),
    DTYPES,
)
def test_routes_agree_on_sentinels_fills_and_groups(
    table_and_shape, write_options, task_bytes, method, group_options, dtype
):
    table, shape = table_and_shape
    column_name = "x.x" if shape == "struct" else "x"
    fit_options = {"missing_values": SENTINEL, "dtype": dtype, **group_options}
    assert_routes_agree(table, write_options, task_bytes, method, column_name, **fit_options)


METHODS_BY_LIST_SHAPE = {
    "fixed_size_list": ["l2", "fill(2) | l1", "fill(1) | standard", "max"],
    "list": ["l2", "fill(2) | l1", "minmax", "max"],
    "ragged_list": ["l2", "fill(2) | l1", "l1", "l1"],
}


@given(
    draw_table(list(METHODS_BY_LIST_SHAPE)),
    WRITE_OPTIONS,
    TASK_BYTES,
    st.integers(0, 3),
    st.sampled_from([{}, {"missing_values": SENTINEL}]),
)
def test_routes_agree_on_lists(
    table_and_shape, write_options, task_bytes, method_index, fit_options
):
    table, shape = table_and_shape
    method = METHODS_BY_LIST_SHAPE[shape][method_index]
    assert_routes_agree(table, write_options, task_bytes, method, **fit_options)


@pytest.mark.parametrize("nullable", [False, True])
def test_null_struct_is_neither_filled_nor_in_statistics(nullable):
    struct_type = pa.struct([pa.field("x", pa.int32(), nullable)])
    structs = pa.array([None, {"x": 2}, {"x": 5}] * 100, struct_type)
    table = pa.table({"x": structs, "key": [0] * 300})
    assert_routes_agree(table, {}, 1 << 20, "fill(0) | max", "x.x", by="key")


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_sentinels_become_null_and_nan_stays_nan(write, tmp_path, use_dictionary):
    values = pa.array(np.array([1, SENTINEL, np.nan, 3] * 50), from_pandas=False)
    source = write({"x": values}, use_dictionary=use_dictionary)
    with require_page_kernels():
        ss.scale(source, tmp_path / "out", missing_values=SENTINEL)
    actual = pq.read_table(tmp_path / "out")["x"].to_pylist()
    assert repr(actual) == repr([-1.0, None, np.nan, 1.0] * 50)


def test_chunk_without_sentinel_keeps_its_index_pages(write, tmp_path):
    def read_chunk_tail(path, row_group_index):
        chunk = pq.read_metadata(path).row_group(row_group_index).column(0)
        stop = chunk.dictionary_page_offset + chunk.total_compressed_size
        return path.read_bytes()[stop - 200 : stop]

    values = np.random.default_rng(0).integers(1, 30, 4000)
    values[-5] = SENTINEL
    source = write({"x": values}, row_group_size=2000)
    output = tmp_path / "out"

    ss.scale(source, output, missing_values=SENTINEL)

    assert read_chunk_tail(output, 0) == read_chunk_tail(source, 0)
    assert read_chunk_tail(output, 1) != read_chunk_tail(source, 1)


def test_fill_value_outside_domain_raises_only_if_there_is_a_null(write, tmp_path):
    scaler = ss.fit(pa.table({"x": [1.0, 2.0]}), "fill(-1) | log")
    scaler.transform_files(write({"x": [1.0, 2.0] * 9}, write_statistics=False), tmp_path / "out")
    with pytest.raises(ss.DataError, match=r"(?=.*'x')(?=.*\blog\b)(?=.*-1)"):
        scaler.transform_files(write({"x": [1.0, None] * 9}), tmp_path / "other")


def write_pages_that_split_rows(path, matrix, values_per_page):
    """Write `matrix` as a list column whose version 1 pages end within rows, like old pyarrow."""
    item_field = pa.field("element", pa.float64(), nullable=False)
    schema = pa.schema([pa.field("x", pa.list_(item_field), nullable=False)])
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table([list(matrix)], schema), path, data_page_version="1.0", **options)
    file_metadata = read_file_metadata(path)
    header = from_buffer(path.read_bytes()[4:], "PageHeader")

    repetition_levels = np.arange(matrix.size) % matrix.shape[1] > 0
    definition_levels = np.ones(matrix.size, bool)
    pages = b""
    for start in range(0, matrix.size, values_per_page):
        page_slice = slice(start, start + values_per_page)
        values = matrix.reshape(-1)[page_slice]
        payload = b""
        for levels in (repetition_levels, definition_levels):
            packed = np.packbits(levels[page_slice], bitorder="little").tobytes()
            bit_packed_run = bytes([2 * len(packed) + 1]) + packed
            payload += len(bit_packed_run).to_bytes(4, "little") + bit_packed_run
        payload += values.tobytes()
        header.compressed_page_size = header.uncompressed_page_size = len(payload)
        header.data_page_header.num_values = len(values)
        pages += bytes(header.to_bytes()) + payload

    chunk = file_metadata.row_groups[0].columns[0].meta_data
    chunk.total_compressed_size = chunk.total_uncompressed_size = len(pages)
    chunk.contents.pop(SIZE_STATISTICS_FIELD_ID, None)
    path.write_bytes(b"PAR1" + pages + append_footer_trailer(bytes(file_metadata.to_bytes())))


@pytest.mark.parametrize(("width", "values_per_page"), [(7, 100), (1500, 400)])
def test_rows_that_span_pages_are_transformed_together(tmp_path, width, values_per_page):
    matrix = np.random.default_rng(0).normal(size=(12_000 // width, width))
    source = tmp_path / "in"
    write_pages_that_split_rows(source, matrix, values_per_page)
    assert np.array_equal(pq.read_table(source)["x"].to_pylist(), matrix)
    training = matrix[:4]
    expected_by_method = {
        "l2": matrix / np.linalg.norm(matrix, axis=1, keepdims=True),
        "standard": (matrix - training.mean(axis=0)) / training.std(axis=0),
    }

    reports = {}
    for method, expected in expected_by_method.items():
        with require_page_kernels(task_bytes=700):
            scaler = ss.fit(pa.table({"x": list(training)}), {"x": method})
            reports[method] = scaler.transform_files(source, tmp_path / method)
        np.testing.assert_allclose(pq.read_table(tmp_path / method)["x"].to_pylist(), expected)
    assert reports["standard"].columns["x"].above == (matrix > training.max(axis=0)).sum()


def can_fastparquet_read(path):
    """Return whether fastparquet reads the same values from `path` as pyarrow."""
    try:
        actual = fastparquet.ParquetFile(str(path)).to_pandas()
        pd.testing.assert_frame_equal(actual, pd.read_parquet(path), check_dtype=False)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("select_route", [require_page_kernels, force_pyarrow_route])
@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [{}, {"by": "key"}, {"missing_values": 2}, {"method": "fill(0) | max"}, {"columns": "v"}],
    ids=str,
)
def test_fastparquet_reads_output_if_it_reads_input(
    write, tmp_path, select_route, use_dictionary, page_version, options
):
    rng = np.random.default_rng(0)
    columns = {"key": ["a", "b"] * 2500, "without_nulls": rng.integers(1, 400, 5000) / 2}
    columns["x"] = pa.array(rng.integers(1, 9, 5000) / 2, mask=rng.random(5000) < 0.1)
    if page_version == "1.0":
        columns["v"] = list(rng.integers(1, 9, (5000, VECTOR_WIDTH)) / 2)
    elif "columns" in options:
        options = {"columns": "x"}
    source = write(columns, data_page_version=page_version, use_dictionary=use_dictionary)

    with select_route():
        ss.scale(source, tmp_path / "out", **options)

    assert can_fastparquet_read(source) or page_version == "2.0"
    assert can_fastparquet_read(tmp_path / "out") or not can_fastparquet_read(source)


@pytest.mark.parametrize(
    ("list_size", "method"),
    [(-1, "fill(0) | standard"), (768, "standard")],
    ids=["filled", "fixed"],
)
def test_pyarrow_route_bounds_batches_of_null_vectors(write, tmp_path, list_size, method):
    batch_lengths = []
    transform_array = BatchTransformer.transform_array

    def record_length(transformer, change_index, array, context):
        batch_lengths.append(len(array))
        return transform_array(transformer, change_index, array, context)

    rows = [None] * 5000 + [[1.0] * 768, [3.0] * 768]
    vectors = pa.array(rows, pa.list_(pa.float32(), list_size))
    table = pa.table({"x": vectors, "key": [1] * len(rows)})
    scaler = ss.fit(table[-2:], method, columns="x", by="key")

    with mock.patch.object(BatchTransformer, "transform_array", record_length):
        scaler.transform_files(write(table), tmp_path / "out")

    assert sum(batch_lengths) == len(rows)
    assert max(batch_lengths) * 768 <= 1 << 19
