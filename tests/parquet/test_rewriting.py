"""The footer and the indexes of a rewritten file must describe its contents correctly."""

import base64
import json
import math
import operator
import struct
from contextlib import contextmanager

import duckdb
import fastparquet
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fastparquet.cencoding import from_buffer

import streamscale as ss
from tests.oracles import read_file_metadata, split_footer
from tests.support import append_footer_trailer

WRITERS = {
    "pyarrow with indexes": lambda table, path: pq.write_table(
        table,
        path,
        row_group_size=9000,
        max_rows_per_page=500,
        write_page_index=True,
        bloom_filter_options=dict.fromkeys(table.column_names, True),
        use_dictionary=["repeated"],
    ),
    "pyarrow with page statistics": lambda table, path: pq.write_table(
        table, path, row_group_size=9000, max_rows_per_page=500, data_page_version="1.0"
    ),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(
        path, row_group_size=9000, data_page_size=4000
    ),
    "duckdb": lambda table, path: (
        duckdb.connect().from_arrow(table).write_parquet(str(path), row_group_size=10_240)
    ),
    "fastparquet": lambda table, path: fastparquet.write(
        str(path), table.to_pandas(), row_group_offsets=9000
    ),
}
COMPARISONS = {">": operator.gt, "=": operator.eq, "<": operator.lt}


@contextmanager
def patch_footer(path):
    """Yield the FileMetaData of `path`, and write it back after the block has modified it."""
    file_metadata = read_file_metadata(path)
    yield file_metadata
    body, _ = split_footer(path.read_bytes())
    path.write_bytes(body + append_footer_trailer(bytes(file_metadata.to_bytes())))


def read_column_metadata(path, column_index=0):
    """Return the ColumnMetaData of a column in the first row group."""
    return read_file_metadata(path).row_groups[0].columns[column_index].meta_data


def parse_page_header(data, offset):
    return from_buffer(data[offset : offset + 200], "PageHeader")


def build_sorted_table():
    ids = np.arange(40_000)
    return pa.table({"repeated": ids // 100, "id": ids, "unique_value": ids * 1.5})


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"missing_values": -1}])
def test_pushed_down_filters_select_the_correct_rows(tmp_path, writer, options):
    source = tmp_path / "in.parquet"
    output = tmp_path / "out.parquet"
    WRITERS[writer](build_sorted_table(), source)

    expected = ss.scale(source, output, exclude="id", **options).transform(build_sorted_table())

    assert fastparquet.ParquetFile(str(output)).to_pandas().equals(expected.to_pandas())
    for name in expected.column_names:
        value = expected[name][25_123].as_py()
        for symbol, compare in COMPARISONS.items():
            expected_ids = expected.filter(compare(pc.field(name), value))["id"].to_pylist()
            filters = [(name, symbol, value)]
            assert pq.read_table(output, filters=filters)["id"].to_pylist() == expected_ids
            assert pd.read_parquet(output, filters=filters)["id"].tolist() == expected_ids
            polars_frame = pl.scan_parquet(output).filter(compare(pl.col(name), value)).collect()
            assert polars_frame["id"].to_list() == expected_ids
            sql_condition = f"{name} {symbol} CAST('{value!r}' AS DOUBLE)"
            relation = duckdb.connect().read_parquet(str(output)).filter(sql_condition)
            assert [row_id for (row_id,) in relation.select("id").fetchall()] == expected_ids


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"missing_values": -1}])
def test_offset_indexes_locate_the_pages(tmp_path, options):
    source = tmp_path / "in"
    output = tmp_path / "out"
    WRITERS["pyarrow with indexes"](build_sorted_table(), source)

    ss.scale(source, output, exclude="id", **options)

    data = output.read_bytes()
    for row_group in read_file_metadata(output).row_groups:
        for chunk in row_group.columns:
            is_unscaled = chunk.meta_data.path_in_schema == ["id"]
            is_copied = is_unscaled and "compression" not in options
            assert (chunk.meta_data.bloom_filter_offset is not None) == is_unscaled
            assert (chunk.column_index_offset is not None) == is_copied

            offset = chunk.meta_data.data_page_offset
            row_count = 0
            offset_index = from_buffer(data[chunk.offset_index_offset :], "OffsetIndex")
            for location in offset_index.page_locations:
                assert (location.offset, location.first_row_index) == (offset, row_count)
                header = parse_page_header(data, offset)
                row_count += (header.data_page_header_v2 or header.data_page_header).num_values
                offset += location.compressed_page_size
            assert row_count == row_group.num_rows


def test_page_headers_drop_stale_statistics(write, tmp_path):
    def read_page_statistics(path):
        offset = read_column_metadata(path).data_page_offset
        return parse_page_header(path.read_bytes(), offset).data_page_header.statistics

    source = write(build_sorted_table(), data_page_version="1.0")
    ss.scale(source, tmp_path / "out")
    assert read_page_statistics(source) is not None
    assert read_page_statistics(tmp_path / "out") is None


def test_unscaled_chunk_keeps_its_bytes(write, tmp_path):
    def read_id_chunk(path):
        chunk = read_column_metadata(path, column_index=1)
        return path.read_bytes()[chunk.dictionary_page_offset :][: chunk.total_compressed_size]

    source = write(build_sorted_table())
    ss.scale(source, tmp_path / "out", exclude="id")
    assert read_id_chunk(tmp_path / "out") == read_id_chunk(source)


@pytest.mark.parametrize(
    ("scaled_column", "expected_indices"), [("repeated", []), ("id", [0]), ("unique_value", [0, 1])]
)
def test_sorting_columns_are_truncated_at_first_scaled_column(
    write, tmp_path, scaled_column, expected_indices
):
    sorting_columns = [pq.SortingColumn(index) for index in range(3)]
    source = write(build_sorted_table(), row_group_size=9000, sorting_columns=sorting_columns)

    ss.scale(source, tmp_path / "out", columns=scaled_column)

    metadata = pq.read_metadata(tmp_path / "out")
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        assert [column.column_index for column in row_group.sorting_columns] == expected_indices


def test_zero_extremes_bound_both_signed_zeros(write, tmp_path):
    ss.scale(write({"x": [5.0, 5.0]}), tmp_path / "out")
    statistics = read_column_metadata(tmp_path / "out").statistics
    assert statistics.min_value == struct.pack("<d", -0.0)
    assert statistics.max_value == struct.pack("<d", 0.0)


def test_unused_dictionary_entries_are_ignored(tmp_path):
    source = tmp_path / "in"
    categorical = pd.Categorical([1.0, 3.0], categories=[1e300, 1.0, 3.0, math.inf])
    fastparquet.write(str(source), pd.DataFrame({"x": categorical}))

    scaler = ss.fit(source, columns="x", dtype="float32")
    report = scaler.transform_files(source, tmp_path / "out")

    assert scaler.stats.select("min", "max", "mean").row(0) == (1, 3, 2)
    assert (report.columns["x"].outside, report.columns["x"].infinite) == (0, 0)
    statistics = pq.read_metadata(tmp_path / "out").row_group(0).column(0).statistics
    assert (statistics.min, statistics.max) == (-1, 1)
    assert pd.read_parquet(tmp_path / "out")["x"].tolist() == [-1, 1]


def test_nan_extremes_and_zero_num_rows_in_footer_are_ignored(write, tmp_path):
    source = write({"x": [1.0, 3.0]})
    with patch_footer(source) as file_metadata:
        file_metadata.num_rows = 0
        statistics = file_metadata.row_groups[0].columns[0].meta_data.statistics
        statistics.min_value = statistics.max_value = struct.pack("<d", math.nan)

    scaler = ss.scale(source, tmp_path / "out")

    assert scaler.stats.select("count", "min", "max").row(0) == (2, 1, 3)
    assert pq.read_metadata(tmp_path / "out").num_rows == 2


def test_understated_chunk_sizes_of_old_parquet_mr_are_accepted(write, tmp_path):
    source = write({"x": [1, 3], "s": ["a", "b"]}, data_page_version="1.0")
    with patch_footer(source) as file_metadata:
        file_metadata.created_by = "parquet-mr version 1.2.8"
        for chunk in file_metadata.row_groups[0].columns:
            chunk.meta_data.total_compressed_size -= 13

    ss.scale(source, tmp_path / "out")

    assert pl.read_parquet(tmp_path / "out").rows() == [(-1, "a"), (1, "b")]


def test_empty_row_groups_and_empty_files_are_transformed(write, tmp_path):
    table = pa.table({"x": [1, 3], "s": ["a", "b"]})
    with pq.ParquetWriter(tmp_path / "in", table.schema) as writer:
        for row_group in (table[:0], table, table[:0]):
            writer.write_table(row_group)
    scaler = ss.scale(tmp_path / "in", tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").rows() == [(-1, "a"), (1, "b")]

    empty_source = write(table[:0])
    empty_output = tmp_path / "empty"
    scaler.transform_files(empty_source, empty_output)
    assert pq.read_table(empty_output).schema.types == [pa.float64(), pa.string()]
    assert pl.read_parquet(empty_output).height == 0
    assert duckdb.connect().read_parquet(str(empty_output)).fetchall() == []
    with pytest.raises(ss.DataError, match="no rows"):
        ss.fit(empty_source)


@pytest.mark.parametrize("index_name", [None, "index"])
@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "category"])
def test_pandas_reads_its_index_and_float_columns(tmp_path, index_name, dtype):
    index = pd.Index([30, 10, 20], name=index_name)
    pd.DataFrame({"x": pd.array([1, None, 3], dtype)}, index).to_parquet(tmp_path / "in")

    scaler = ss.scale(tmp_path / "in", tmp_path / "out", method={"x": "standard"})

    assert scaler.columns == ["x"]
    expected = pd.DataFrame({"x": [-1, np.nan, 1]}, index)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), expected)


def test_embedded_schemas_are_updated_or_dropped(write, tmp_path):
    spark_key = b"org.apache.spark.sql.parquet.row.metadata"
    spark_field = {"name": "x", "type": "integer", "nullable": False, "metadata": {}}
    input_metadata = {
        spark_key: json.dumps({"type": "struct", "fields": [spark_field]}),
        b"parquet.avro.schema": b"{}",
        b"owner": b"us",
    }
    field = pa.field("x", pa.int32(), nullable=False, metadata={"PARQUET:field_id": "7"})
    source = write(pa.table({"x": [1, 3]}, pa.schema([field], input_metadata)))

    ss.scale(source, tmp_path / "out", missing_values=9)

    footer_metadata = pq.read_metadata(tmp_path / "out").metadata
    encoded_schema = base64.b64decode(footer_metadata[b"ARROW:schema"])
    arrow_schema = pa.ipc.read_schema(pa.py_buffer(encoded_schema))
    assert arrow_schema.field("x").equals(pa.field("x", pa.float64()))
    assert read_file_metadata(tmp_path / "out").schema[1].field_id == 7
    expected_spark_field = spark_field | {"type": "double", "nullable": True}
    for metadata in (footer_metadata, arrow_schema.metadata):
        assert json.loads(metadata[spark_key])["fields"] == [expected_spark_field]
        assert metadata[b"owner"] == b"us"
        assert b"parquet.avro.schema" not in metadata


def test_compression_applies_to_every_column(write, tmp_path):
    ss.scale(write(build_sorted_table()), tmp_path / "out", exclude="id", compression="zstd")
    row_group = pq.read_metadata(tmp_path / "out").row_group(0)
    assert {row_group.column(index).compression for index in range(3)} == {"ZSTD"}


@pytest.mark.parametrize("options", [{}, {"missing_values": 9}])
def test_every_page_is_compressed_in_file_from_old_parquet_cpp(write, tmp_path, options):
    source = write({"x": [1.0, 3.0]}, use_dictionary=False, data_page_version="1.0")
    with patch_footer(source) as file_metadata:
        file_metadata.created_by = "parquet-cpp version 1.5.1"

    ss.scale(source, tmp_path / "out", **options)

    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [-1, 1]
