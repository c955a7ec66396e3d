"""A column chunk gains a dictionary if its values repeat, and loses it if they do not."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.parquet.rewrite.splicing import Splicer
from tests.oracles import READERS, assert_same_table

ARROW_READER_NAMES = ("pyarrow", "polars", "duckdb")


def read_encodings(path):
    """Return the encodings of the first column chunk."""
    return set(pq.read_metadata(path).row_group(0).column(0).encodings)


@pytest.mark.parametrize("distinct_count", [1, *(2**bit_width + 1 for bit_width in range(17))])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_indices_of_every_bit_width_round_trip(
    write, tmp_path, distinct_count, dtype, use_dictionary
):
    row_count = 9 * distinct_count + 11
    rng = np.random.default_rng(distinct_count)
    values = rng.permutation(np.arange(row_count) % distinct_count).astype(dtype)
    source = write({"x": values, "key": np.zeros(row_count, int)}, use_dictionary=use_dictionary)
    output = tmp_path / "out.parquet"

    ss.scale(source, output, "minmax", by="key")

    assert "RLE_DICTIONARY" in read_encodings(output)
    for read_table in READERS.values():
        assert np.array_equal(read_table(output)["x"], values / dtype(max(distinct_count - 1, 1)))


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
def test_grouped_struct_field_keeps_its_levels(write, tmp_path, monkeypatch, page_version):
    monkeypatch.delattr(Splicer, "iter_tasks")  # a fallback to pyarrow fails the test
    structs = [{"x": 1}, None, {"x": 4}, {"x": None}, {"x": 4}, {"x": 8}]
    source = write({"s": structs * 50, "key": list("aaabbb") * 50}, data_page_version=page_version)

    ss.scale(source, tmp_path / "out.parquet", "max", columns="s.x", by="key")

    expected = [{"x": 0.25}, None, {"x": 1.0}, {"x": None}, {"x": 0.5}, {"x": 1.0}] * 50
    for name in ARROW_READER_NAMES:
        assert READERS[name](tmp_path / "out.parquet")["s"].to_pylist() == expected


@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distinct_values_are_written_plain(write, tmp_path, dtype, use_dictionary):
    values = np.random.default_rng(0).random(5000, dtype)
    output = tmp_path / "out.parquet"
    ss.scale(write({"x": values}, use_dictionary=use_dictionary), output, "squash(1e30)")
    assert read_encodings(output) == {"PLAIN", "RLE"}
    assert np.array_equal(pq.read_table(output)["x"], values)


def test_polars_file_gains_dictionaries_and_stays_small(tmp_path):
    source = tmp_path / "in"
    output = tmp_path / "out"
    polars_output = tmp_path / "polars"
    frame = pl.DataFrame({"x": np.random.default_rng(0).lognormal(2, 1, 200_000).round(2)})
    frame.with_columns(fee=pl.when(pl.col("x") > 3).then(2.5)).write_parquet(source)

    expected = ss.scale(source, output).transform(pl.read_parquet(source))
    expected.write_parquet(polars_output)

    assert "RLE_DICTIONARY" in read_encodings(output) - read_encodings(source)
    assert output.stat().st_size <= 1.1 * polars_output.stat().st_size
    for name in ARROW_READER_NAMES:
        assert_same_table(READERS[name](output), expected.to_arrow())


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_all_null_pages_and_later_plain_pages_keep_their_rows(write, tmp_path, compression):
    values = np.random.default_rng(0).integers(-1, 5, 400_000)
    values[65_000:140_000] = -1
    values[-1] = 8  # not in the output's dictionary
    source = write({"x": values}, write_page_index=True)
    output = tmp_path / "out.parquet"

    scaler = ss.scale(source, output, "minmax", missing_values=[-1], compression=compression)

    assert "RLE_DICTIONARY" in read_encodings(output)
    expected = pa.table({"x": pa.array(values / 8, mask=values == -1)})
    for name in ARROW_READER_NAMES:
        assert_same_table(READERS[name](output), expected)
    assert pq.read_table(output, filters=[("x", "=", 1.0)]).num_rows == 1
    assert pl.scan_parquet(output).filter(x=1.0).collect().height == 1
    assert duckdb.connect().read_parquet(str(output)).filter("x = 1").fetchall() == [(1.0,)]

    restored = tmp_path / "restored.parquet"
    scaler.inverse_transform_files(output, restored)
    expected_values = [None if value < 0 else value for value in values]
    assert pq.read_table(restored)["x"].to_pylist() == expected_values


def test_dictionary_of_list_items_preserves_signed_zeros_and_nan(write, tmp_path):
    vectors = [[0.0, -0.0, 3.0, 4.0], None, [], [np.nan, 2.0]] * 50
    output = tmp_path / "out.parquet"

    ss.scale(write({"x": vectors}), output, "l2", columns=["x"])

    assert "RLE_DICTIONARY" in read_encodings(output)
    expected = [[0.0, -0.0, 0.6, 0.8], None, [], [np.nan, 1.0]] * 50
    for name in ARROW_READER_NAMES:
        assert repr(READERS[name](output)["x"].to_pylist()) == repr(expected)
