"""Row groups that are encoded from Arrow tables."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.parquet.footer import Footer
from streamscale.parquet.format import STATISTICS
from streamscale.storage.readers import MemoryReader


def write_unscaled(table, path, **options):
    """Write `table`, followed by the only scaled column, and open the result."""
    scaler = ss.fit(pa.table({"scaled": [1.0, 2.0]}))
    table = table.append_column("scaled", pa.array(np.ones(len(table))))
    scaler.transform_files(table, path, **options)
    return pq.ParquetFile(path)


def test_only_distinct_floats_are_written_without_dictionary(tmp_path):
    noise = np.random.default_rng(0).random(5000)
    table = pa.table(
        {
            "noise": pa.array(noise, mask=noise < 0.1),
            "prices": noise.round(2),
            "a.b": noise.round(1).astype(str),
        }
    )
    file = write_unscaled(table, tmp_path / "output.parquet")
    chunks = map(file.metadata.row_group(0).column, range(3))
    assert [chunk.has_dictionary_page for chunk in chunks] == [False, True, True]
    assert file.read(table.column_names) == table


def create_values(type_name, rng, row_count):
    if "string" in type_name:
        characters = rng.choice(list("ab\0é"), (row_count, 20), p=[0.85, 0.05, 0.05, 0.05])
        sizes = rng.integers(0, 21, row_count)
        return np.array(["".join(characters[i, :size]) for i, size in enumerate(sizes)], object)
    dtype = np.dtype(type_name)
    if dtype.kind == "f":
        return rng.normal(size=row_count).astype(dtype)
    return rng.integers(0, 256, row_count * dtype.itemsize, np.uint8).view(dtype)


def create_column(type_name, pattern, rng, row_count):
    values = create_values(type_name, rng, row_count)
    if pattern in ("repeated", "repeated with nulls"):
        values = rng.choice(values[:20], row_count)
    if pattern == "zero":
        values[:] = "" if "string" in type_name else 0
    null_fraction = {"nulls": 0.5, "repeated with nulls": 0.001, "only nulls": 1}.get(pattern, 0)
    return pa.array(values, type_name, mask=rng.random(row_count) < null_fraction)


@pytest.mark.parametrize(
    ("row_count", "compression"),
    [(1, None), (70, "none"), (3000, "zstd"), (3000, "lz4"), (3000, "gzip")],
)
def test_flat_chunks_match_those_of_pyarrow(row_count, compression, tmp_path):
    rng = np.random.default_rng(row_count)
    type_names = ["int8", "int16", "int32", "int64", "uint32", "float32", "float64"]
    type_names += ["string", "large_string"]
    patterns = ["distinct", "repeated", "nulls", "repeated with nulls", "only nulls", "zero"]
    columns = {
        f"{type_name} {pattern}": create_column(type_name, pattern, rng, row_count)
        for type_name in type_names
        for pattern in patterns
    }
    table = pa.table(columns)
    table = table.add_column(1, "struct", pa.repeat({"a": True, "b": False}, row_count))
    required_field = pa.field("é" * 100, pa.int64(), nullable=False)
    table = table.append_column(required_field, pa.array(np.arange(row_count)))
    pq.write_table(table, tmp_path / "expected.parquet")
    output = tmp_path / "output.parquet"
    file = write_unscaled(table, output, compression=compression)

    assert file.read(table.column_names) == table
    assert pl.read_parquet(output, columns=table.column_names).equals(pl.DataFrame(table))
    duckdb_table = duckdb.read_parquet(str(output)).to_arrow_table()
    assert duckdb_table.select(list(columns)).to_pydict() == table.select(list(columns)).to_pydict()
    expected_row_group = pq.read_metadata(tmp_path / "expected.parquet").row_group(0)
    for index in range(expected_row_group.num_columns):
        chunk = file.metadata.row_group(0).column(index)
        expected_chunk = expected_row_group.column(index)
        assert chunk.path_in_schema == expected_chunk.path_in_schema
        # repr distinguishes the signs of zero.
        assert repr(chunk.statistics.to_dict()) == repr(expected_chunk.statistics.to_dict())


@pytest.mark.parametrize("distinct_count", [3, 1500])
def test_long_strings_span_pages_and_have_no_extremes(distinct_count, tmp_path):
    texts = [f"{index % distinct_count:>5000}" if index % 7 else None for index in range(1500)]
    table = pa.table({"text": pa.chunked_array([texts[:400], texts[400:]])})[3:]
    file = write_unscaled(table, tmp_path / "output.parquet")
    chunk = file.metadata.row_group(0).column(0)
    assert chunk.has_dictionary_page == (distinct_count == 3)
    assert not chunk.statistics.has_min_max
    assert file.read(["text"]) == table


def read_nan_counts(path):
    footer = Footer(MemoryReader(pa.py_buffer(path.read_bytes())))
    offsets = footer.column_metadata["statistics"]["start"][0].copy()
    return footer.thrift.read_structs(STATISTICS, offsets)["nans"].tolist()


@pytest.mark.parametrize("source_type", ["table", "lazy", "stream"])
def test_chunks_with_nan_have_a_nan_count_and_no_extremes(source_type, tmp_path):
    values = [1.0, np.nan, None, 3.0]
    frame = pl.DataFrame({"x": values, "unscaled": values, "finite": [1.0, None, 2.5, 3.0]})
    sources = {
        "table": frame.to_arrow(),
        "lazy": frame.lazy(),
        "stream": frame.to_arrow().to_reader(),
    }
    output = tmp_path / "output.parquet"
    ss.fit(frame, exclude="unscaled").transform_files(sources[source_type], output)

    row_group = pq.read_metadata(output).row_group(0)
    statistics = [row_group.column(index).statistics for index in range(3)]
    assert [chunk.has_min_max for chunk in statistics] == [False, False, True]
    assert [chunk.null_count for chunk in statistics] == [1, 1, 1]
    assert read_nan_counts(output) == [1, 1, 0]
    for name in ("x", "unscaled"):
        assert len(duckdb.read_parquet(str(output)).filter(f"{name} > 100")) == 1


def test_nan_is_counted_in_nested_leaves(tmp_path):
    table = pa.table(
        {
            "x": [1.0, 2.0],
            "struct": [{"a": 1.0, "b": np.nan}, None],
            "list": [[np.nan, np.nan, None], None],
            "map": pa.array([[(1.0, np.nan)], None], pa.map_(pa.float32(), pa.float64())),
            "dictionary": pa.array([np.nan, np.nan]).dictionary_encode(),
        }
    )
    ss.fit(table, columns="x").transform_files(table, tmp_path / "output.parquet")
    assert read_nan_counts(tmp_path / "output.parquet") == [0, 0, 1, 2, 0, 1, 2]
