"""Files that polars reads, although their footer is incomplete or pyarrow rejects them."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.parquet import format as structs
from streamscale.parquet.footer import Footer, to_bitmask
from streamscale.parquet.kernels.records import PLAIN, RLE
from streamscale.sources.parquet.source import ParquetSource
from streamscale.storage.readers import MemoryReader


def assert_read_like_polars(path, frame=None, **options):
    """Compare the fit, output and scan of `path` with those of the frame that polars reads."""
    frame = pl.read_parquet(path) if frame is None else frame
    scaler = ss.fit(path, **options)
    assert_frame_equal(scaler.stats, ss.fit(frame, **options).stats)
    expected = scaler.transform(frame)
    output = path.with_name("output.parquet")
    scaler.transform_files(path, output, overwrite=True)
    assert_frame_equal(pl.read_parquet(output).select(scaler.columns), expected[scaler.columns])
    assert_frame_equal(scaler.scan(path).collect(), expected)
    return pl.read_parquet(output), expected


def replace_footer_encodings(path, encodings):
    data = path.read_bytes()
    footer = Footer(MemoryReader(pa.py_buffer(data)))
    thrift = footer.thrift
    footer.column_metadata["encodings"] = encodings
    chunks = footer.column_chunks[0]
    chunks["metadata"] = thrift.write_structs(structs.COLUMN_METADATA, footer.column_metadata[0])
    footer.row_groups["chunks"] = thrift.write_lists(structs.COLUMN_CHUNK, chunks)
    footer.file_metadata["row_groups"] = thrift.write_lists(structs.ROW_GROUP, footer.row_groups)
    encoded = thrift.get_bytes(thrift.write_structs(structs.FILE_METADATA, footer.file_metadata)[0])
    path.write_bytes(data[: footer.offset] + encoded + structs.build_trailer(encoded))


@pytest.mark.parametrize("listed_encodings", [to_bitmask(RLE), to_bitmask(PLAIN, RLE)])
@pytest.mark.parametrize("options", [{}, {"by": "key", "where": "delta > 9 AND label = 'keep'"}])
def test_page_encodings_that_the_footer_omits(listed_encodings, options, tmp_path):
    numbers = np.arange(300)
    table = pa.table(
        {
            "delta": numbers * 3 % 101,
            "split": pa.array(numbers / 7, mask=numbers % 9 == 0),
            "dictionary": numbers % 5 / 2,
            "label": np.where(numbers % 3, "keep", "drop"),
            "key": np.where(numbers % 2, "odd", "even"),
        }
    )
    column_encoding = {
        "delta": "DELTA_BINARY_PACKED",
        "split": "BYTE_STREAM_SPLIT",
        "label": "DELTA_BYTE_ARRAY",
        "key": "DELTA_LENGTH_BYTE_ARRAY",
    }
    path = tmp_path / "source.parquet"
    pq.write_table(table, path, use_dictionary=["dictionary"], column_encoding=column_encoding)
    replace_footer_encodings(path, listed_encodings)
    assert_frame_equal(*assert_read_like_polars(path, pl.from_arrow(table), **options))


@pytest.fixture
def duckdb_v2_file(tmp_path):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 5000).astype(np.int32)
    table = pa.table(
        {
            "x": np.arange(5000) / 3,
            "signed": pa.array(values, mask=values % 7 == 0),
            "unsigned": values.view(np.uint32),
            "vector": values.reshape(-1, 1).tolist(),
            "key": np.where(values % 2, "odd", "even"),
        }
    )
    path = tmp_path / "source.parquet"
    relation = duckdb.from_arrow(table).select("* REPLACE (vector::INT[] AS vector)")
    relation.query("source", f"COPY source TO '{path}' (PARQUET_VERSION v2, ROW_GROUP_SIZE 2048)")
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"columns": "x"}, {"where": "signed > 0", "by": "key"}, {"method": "l2"}],
    ids=str,
)
def test_duckdb_v2_deltas_of_full_range_int32(duckdb_v2_file, options):
    assert_frame_equal(*assert_read_like_polars(duckdb_v2_file, **options))


def test_duckdb_v2_deltas_in_batches(duckdb_v2_file):
    scaler = ss.fit(duckdb_v2_file, columns=["signed", "vector"])
    frame = pl.read_parquet(duckdb_v2_file)
    ((features, extra),) = scaler.batches(duckdb_v2_file, 5000, extra="unsigned")
    np.testing.assert_array_equal(features, next(scaler.batches(frame, 5000)))
    np.testing.assert_array_equal(extra["unsigned"], frame["unsigned"])


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
@pytest.mark.parametrize("options", [{}, {"where": "x > 1"}], ids=str)
def test_unscaled_128_bit_integers_are_preserved(dtype, options, tmp_path):
    frame = pl.DataFrame({"hash": pl.Series([1, None, 2**126], dtype=dtype), "x": [1, 2, 6]})
    frame = frame.with_columns(nested=pl.struct(a="x", b=pl.concat_list("hash")))
    path = tmp_path / "source.parquet"
    frame.write_parquet(path)
    scaler = ss.fit(path, **options)
    expected = frame.with_columns(scaler.transform(frame.select("x")))
    scaler.transform_files(path, tmp_path / "output.parquet")
    assert_frame_equal(pl.read_parquet(tmp_path / "output.parquet"), expected)
    assert_frame_equal(scaler.scan(path).collect(), expected)
    assert_frame_equal(scaler.transform(pl.scan_parquet(path)).collect(), expected)
    scaler.transform_files(pl.scan_parquet(path), tmp_path / "query.parquet")
    assert pl.read_parquet(tmp_path / "query.parquet")["hash"].to_list() == [1, None, 2**126]


def test_tensor_column_with_where_is_read_in_large_batches(tmp_path, monkeypatch):
    tensors = np.random.default_rng(0).random((100_000, 4, 4), np.float32)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    path = tmp_path / "source.parquet"
    pq.write_table(pa.table({"tensor": column, "step": np.arange(len(tensors))}), path)
    batch_lengths = []
    read_batches = ParquetSource.iter_scan_batches

    def record_batches(*arguments):
        for batch in read_batches(*arguments):
            batch_lengths.append(len(batch))
            yield batch

    monkeypatch.setattr(ParquetSource, "iter_scan_batches", record_batches)
    assert ss.fit(path, columns="tensor", where="step >= 10").rows == 99_990
    assert sum(batch_lengths) == 100_000
    assert len(batch_lengths) < 20
