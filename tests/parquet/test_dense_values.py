"""Dense floats and vectors keep their results on the paths that avoid float64 and transposition."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.tuning import override_tuning
from tests.oracles import READERS

ROW_COUNT = 700
LAYOUTS = {
    "dictionary, then plain": {"dictionary_pagesize_limit": 4096},
    "dictionary": {"dictionary_pagesize_limit": 1 << 24},
    "version 1": {"use_dictionary": False, "data_page_version": "1.0", "compression": "zstd"},
}


@pytest.fixture(autouse=True)
def small_batches():
    sizes = {"page_batch_bytes": 6000, "rewrite_task_bytes": 6000, "min_fit_task_bytes": 20_000}
    with override_tuning(**sizes, fit_task_cost_factor=0, max_small_file_bytes=0):
        yield


def make_matrix(width, dtype):
    """Return columns with different offsets, of which the first has a trend."""
    rng = np.random.default_rng(width)
    matrix = rng.standard_normal((ROW_COUNT, width)) + 1000 * np.arange(width)
    matrix[:, 0] += np.arange(ROW_COUNT)
    return matrix.astype(dtype)


def standardize(matrix):
    values = matrix.astype(np.float64)
    finite_values = np.where(np.isfinite(values), values, np.nan)
    return (values - np.nanmean(finite_values, 0)) / np.nanstd(finite_values, 0)


def write_vectors(path, matrix, layout, item_mask=None, row_mask=None):
    items = pa.array(matrix.ravel(), mask=item_mask)
    vectors = pa.FixedSizeListArray.from_arrays(items, matrix.shape[1], mask=row_mask)
    table = pa.table({"v": vectors.cast(pa.list_(items.type))})
    pq.write_table(table, path, data_page_size=1000, write_batch_size=100, **LAYOUTS[layout])
    return table


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [2, 7, 8, 21])
def test_row_major_array_matches_numpy(width, dtype):
    matrix = make_matrix(width, dtype)
    matrix[300, 1] = np.nan
    matrix[-1, -1] = np.inf

    scaled = ss.fit(matrix, dtype="float64", on_inf="skip").transform(matrix)

    np.testing.assert_allclose(scaled, standardize(matrix), atol=1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_vectors_match_numpy_and_memory(tmp_path, layout, dtype, has_nulls):
    matrix = make_matrix(21, dtype)
    matrix[400, 3] = np.inf
    is_null_item = (np.arange(matrix.size) % 5003 == 9) & has_nulls
    is_null_row = (np.arange(ROW_COUNT) % 311 == 5) & has_nulls
    source = tmp_path / "in.parquet"
    table = write_vectors(source, matrix, layout, is_null_item, pa.array(is_null_row))
    matrix.ravel()[is_null_item] = np.nan

    for method in ("l2", "standard"):
        scaler = ss.scale(
            source, tmp_path / f"{method}.parquet", method, columns="v", on_inf="skip"
        )
        output = pq.read_table(tmp_path / f"{method}.parquet")["v"]
        assert output.to_pylist() == scaler.transform(table)["v"].to_pylist()

    scaled = output.combine_chunks().flatten().to_numpy(zero_copy_only=False)
    np.testing.assert_allclose(scaled, standardize(matrix[~is_null_row]).ravel(), atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_float32_columns_match_numpy_and_memory(tmp_path, layout):
    matrix = make_matrix(3, np.float32)
    matrix[:, 2] = matrix[:, 2].round()
    matrix[::9, 1] = np.nan
    table = pa.table(
        {f"x{i}": pa.array(column, from_pandas=True) for i, column in enumerate(matrix.T)}
    )
    pq.write_table(table, tmp_path / "in.parquet", data_page_size=500, **LAYOUTS[layout])

    scaler = ss.scale(tmp_path / "in.parquet", tmp_path / "out.parquet")

    output = pq.read_table(tmp_path / "out.parquet")
    assert output.to_pydict() == scaler.transform(table).to_pydict()
    np.testing.assert_allclose(np.column_stack(output.columns), standardize(matrix), atol=1e-6)


@pytest.mark.parametrize("shape", ["scalar", "vector"])
def test_float32_overflow_is_an_error(tmp_path, shape):
    def write_file(name, matrix):
        if shape == "vector":
            write_vectors(tmp_path / name, matrix, "version 1")
        else:
            pq.write_table(pa.table({"v": matrix.ravel()}), tmp_path / name)
        return tmp_path / name

    matrix = make_matrix(2, np.float32) * np.float32(1e-10)
    scaler = ss.fit(write_file("train.parquet", matrix), columns="v")
    matrix[500, 1] = 1e38

    with pytest.raises(ss.DataError, match="float32"):
        scaler.transform_files(write_file("test.parquet", matrix), tmp_path / "out.parquet")


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("encoding", ["PLAIN", "BYTE_STREAM_SPLIT"])
def test_output_has_byte_streams_only_if_input_does(tmp_path, encoding, dtype, page_version):
    matrix = make_matrix(2, np.float64)
    matrix[:, 0] = np.rint(1000 * matrix[:, 0])
    matrix[100:350, 1] = np.nan  # gives a page of only nulls
    counters = matrix[:, 0].astype(np.int64)
    pq.write_table(
        pa.table({"counter": counters, "reading": pa.array(matrix[:, 1], from_pandas=True)}),
        tmp_path / "in.parquet",
        use_dictionary=False,
        column_encoding={"counter": "DELTA_BINARY_PACKED", "reading": encoding},
        compression="zstd",
        data_page_version=page_version,
        max_rows_per_page=101,
    )

    path = tmp_path / "out.parquet"
    ss.scale(tmp_path / "in.parquet", path, columns=["counter", "reading"], dtype=dtype)

    row_group = pq.read_metadata(path).row_group(0)
    for index in range(2):
        has_streams = "BYTE_STREAM_SPLIT" in row_group.column(index).encodings
        assert has_streams == (encoding == "BYTE_STREAM_SPLIT")
    for name in ("pyarrow", "polars", "duckdb"):
        actual = np.column_stack([column.to_numpy() for column in READERS[name](path).columns])
        np.testing.assert_allclose(actual, standardize(matrix), atol=1e-6)


def test_small_row_groups_drop_only_a_codec_that_saves_nothing(tmp_path):
    noise = np.random.default_rng(0).standard_normal(3000)
    matrix = np.column_stack([noise, np.arange(3000.0)])
    table = pa.table({"noise": matrix[:, 0], "ramp": matrix[:, 1]})
    pq.write_table(table, tmp_path / "input.parquet", row_group_size=1000)

    ss.scale(tmp_path / "input.parquet", tmp_path / "output.parquet")

    output = pq.ParquetFile(tmp_path / "output.parquet")
    for index in range(3):
        row_group = output.metadata.row_group(index)
        assert row_group.column(0).compression == "UNCOMPRESSED"
        assert row_group.column(1).compression == "SNAPPY"
    np.testing.assert_allclose(np.column_stack(output.read().columns), standardize(matrix))
