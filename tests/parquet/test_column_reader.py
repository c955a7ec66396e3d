"""`ColumnReader` compared with pyarrow: on every key type, on public files, and in a store."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.columnar.columns import get_struct_field
from streamscale.parquet.column_reader import ColumnReader, RowRange, RowRangePlanner
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE, SPLICE
from streamscale.parquet.page_batches import read_page_header
from streamscale.sources.parquet.source import ParquetSource
from streamscale.storage.location import Location
from tests.s3 import bucket, s3  # noqa: F401
from tests.support import CORPUS, needs_corpus

CORPUS_FILES = sorted(path for path in CORPUS.rglob("*.parquet") if path.stat().st_size < 1 << 20)

VALUES_BY_TYPE = {
    pa.int8(): [-128, 5],
    pa.uint16(): [65535, 5],
    pa.uint32(): [2**32 - 1, 5],
    pa.int64(): [2**62 + 1, 2**62],
    pa.uint64(): [2**64 - 1, 2**64 - 2],
    pa.float32(): [0.1, 0.25],
    pa.float64(): [0.1, 0.25],
    pa.bool_(): [True, False],
    pa.date32(): [dt.date(1960, 1, 2), dt.date(2024, 1, 2)],
    pa.time32("s"): [dt.time(1, 2, 3), dt.time(4)],
    pa.timestamp("s"): [1_700_000_001, 1_700_000_000],
    pa.timestamp("ns", "Asia/Tokyo"): [2**60 + 1, 2**60],
    pa.duration("us"): [-(2**60) - 1, -(2**60)],
    pa.decimal128(15, 2): [Decimal("-9999999999999.99"), Decimal("-9999999999999.98")],
    pa.large_string(): ["", "温度"],
    pa.string_view(): ["a text of more than twelve bytes", "b"],
    pa.dictionary(pa.int8(), pa.string()): ["b", "a"],
}


def open_source(path):
    return ParquetSource.from_location(Location.parse(path))


def read_with_kernels(source, field):
    """Return `field` as an array for each of a few row ranges, or None if it needs pyarrow."""
    with source.open_file() as (reader, footer):
        column_reader = ColumnReader(reader, footer, [field.path], keep_types=not field.is_list)
        row_groups = np.flatnonzero(footer.row_counts)
        planner = RowRangePlanner(reader, footer, row_groups, [column_reader])
        if not planner.is_readable.all():
            return None
        arrays = []
        max_rows = source.row_count // 3 + 1
        for row_range in planner.iter_row_ranges(max_rows, range(source.row_count)):
            if field.is_list:
                arrays += column_reader.read_arrays(row_range)
            else:
                (column,) = column_reader.iter_dictionary_columns(row_range)
                arrays.append(column.decode_rows())
        return arrays


def assert_lists_equal(actual, expected, label):
    """Compare as float64, where a null item of `expected` must be NaN in `actual`."""
    rows = expected.cast(pa.large_list(pa.float64()), safe=False).to_pylist()
    expected_rows = [row and [np.nan if item is None else item for item in row] for row in rows]
    assert repr(actual.to_pylist()) == repr(expected_rows), label


def assert_scalars_equal(actual, expected, label):
    assert actual.is_null().equals(expected.is_null()), label
    assert actual.cast(pa.large_string()).equals(expected.cast(pa.large_string())), label


@needs_corpus
def test_corpus_columns_match_pyarrow():
    column_count = 0
    list_column_count = 0
    for path in CORPUS_FILES:
        try:
            source = open_source(path)
            is_large = source.footer.column_metadata["raw_size"].sum() > 1 << 24
            if is_large or "bad" in path.parent.name:
                continue
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
        except ss.FormatError, pa.ArrowException, OSError:
            continue
        for name, field in source.schema.fields.items():
            if name in source.schema.duplicate_names:
                continue
            arrays = read_with_kernels(source, field)
            if not arrays:
                continue
            actual = pa.chunked_array(arrays).combine_chunks()
            expected = get_struct_field(table[field.path[0]].combine_chunks(), field.path[1:])
            if field.is_list:
                assert_lists_equal(actual, expected, (path, name))
                list_column_count += 1
            else:
                assert_scalars_equal(actual, expected, (path, name))
            column_count += 1
    assert column_count > 300
    assert list_column_count > 5


@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize("arrow_type", VALUES_BY_TYPE, ids=str)
def test_typed_columns_match_pyarrow(write, arrow_type, use_dictionary):
    array = pa.array([*VALUES_BY_TYPE[arrow_type], None] * 9, arrow_type)
    path = write({"key": array}, use_dictionary=use_dictionary)
    with open_source(path).open_file() as (reader, footer):
        column_reader = ColumnReader(reader, footer, [("key",)], keep_types=True)
        (column,) = column_reader.iter_dictionary_columns(RowRange(np.array([0]), range(1, 26)))
    expected = pl.Series(pq.read_table(path)["key"].combine_chunks()[1:26])
    assert pl.Series(column.decode_rows()).equals(expected, check_dtypes=True)
    assert pl.Series(column.to_compact_array()).to_list() == expected.to_list()


def test_decoder_is_selected_per_chunk(write):
    table = {"plain": ["a", "b"], "delta": ["a", "b"]}
    path = write(table, use_dictionary=False, column_encoding={"delta": "DELTA_BYTE_ARRAY"})
    with open_source(path).open_file() as (reader, footer):
        column_reader = ColumnReader(reader, footer, [("plain",), ("delta",)], keep_types=True)
        assert column_reader.describe_chunks(np.array([0]))["route"].tolist() == [[DECODE, SPLICE]]


def test_page_header_is_parsed_without_its_payload(write):
    path = write({"x": np.arange(1000.0)})
    with open_source(path).open_file() as (reader, footer):
        offset = int(footer.chunk_offsets[0, 0])
        page = read_page_header(reader, offset, max_bytes=64)
        assert (page["kind"], page["count"], page["raw_size"]) == (DICTIONARY_PAGE, 1000, 8000)
        header_size = int(page["header_size"])
        assert read_page_header(reader, offset, max_bytes=header_size) is not None
        assert read_page_header(reader, offset, max_bytes=header_size - 1) is None


@pytest.mark.parametrize(
    "tuning",
    [{}, {"max_prefetched_chunk_factor": 1, "row_range_bytes": 1000}],
    ids=["page_kernels", "pyarrow"],
)
def test_object_store_rows_match_local_rows(write, s3, bucket, tune, tuning):  # noqa: F811
    tune(**tuning)
    rng = np.random.default_rng(0)
    table = {
        "x": rng.normal(size=900),
        "v": rng.normal(size=(900, 3)).tolist(),
        "key": rng.choice(["a", "b", "c"], 900),
    }
    path = write(table, row_group_size=200)
    uri = f"{bucket}/in.parquet"
    s3.put(uri, path.read_bytes())

    def read_first_batch(source, fit_options):
        scaler = ss.fit(source, columns=["x", "v"], **fit_options)
        return next(scaler.batches(source, 900, where="key <> 'c'"))

    for fit_options in ({}, {"by": "key", "where": "key <> 'c'"}):
        expected = read_first_batch(path, fit_options)
        np.testing.assert_allclose(read_first_batch(uri, fit_options), expected, atol=1e-12)
