"""`fill(value, indicator=True)` in files: the appended columns, as several readers see them."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

METHOD = "fill(mean, indicator=True) | standard"
SENTINEL = -99
ROW_COUNT = 3000


def make_table(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    floats = rng.normal(size=row_count)
    floats[rng.random(row_count) < 0.1] = np.nan
    codes = rng.choice([SENTINEL, 3, 5, 8], row_count)
    columns = {
        "floats": pa.array(floats, mask=rng.random(row_count) < 0.2),
        "key": rng.choice(["a", "b"], row_count),
        "counts": pa.array(rng.integers(2, 40, row_count), mask=rng.random(row_count) < 0.3),
        "codes": codes,
        "complete": rng.normal(size=row_count).astype(np.float32),
    }
    schema = pa.table(columns).schema
    return pa.table(columns, schema.set(3, schema.field("codes").with_nullable(False)))


def compute_indicators(table):
    frame = table.select(["floats", "counts", "codes", "complete"]).to_pandas()
    is_missing = frame.isna() | (frame == SENTINEL)
    return {f"{name}_missing": is_missing[name].astype(int).tolist() for name in frame}


def assert_output_matches(output, table, by=None):
    """The output must be that of a plain fill, followed by the indicators."""
    expected = compute_indicators(table)
    assert output.column_names == [*table.column_names, *expected]
    assert output.select(list(expected)).to_pydict() == expected
    plain = ss.fit(table, "fill(mean) | standard", missing_values=SENTINEL, by=by)
    for name in plain.columns:
        np.testing.assert_allclose(output[name], plain.transform(table)[name], atol=1e-6)


@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize(
    "write_options",
    [
        {},
        {"use_dictionary": False, "compression": "none", "row_group_size": 701},
        {"data_page_version": "2.0", "data_page_size": 256, "write_batch_size": 100},
        {"write_page_index": True, "write_page_checksum": True, "store_schema": False},
    ],
)
def test_parquet_output_has_indicators_for_every_reader(tmp_path, write_options, by):
    table = make_table()
    pq.write_table(table, tmp_path / "in.parquet", **write_options)
    output = tmp_path / "out.parquet"
    ss.scale(tmp_path / "in.parquet", output, METHOD, missing_values=SENTINEL, by=by)

    assert_output_matches(pq.read_table(output, page_checksum_verification=True), table, by)
    assert_output_matches(pl.read_parquet(output).to_arrow(), table, by)
    assert_output_matches(duckdb.sql(f"from '{output}'").to_arrow_table(), table, by)
    assert pq.read_schema(output).field("codes_missing") == pa.field("codes_missing", "int8", False)
    row_group = pq.read_metadata(output).row_group(0)
    statistics = [row_group.column(index).statistics for index in (5, 8)]
    assert [(item.min, item.max, item.null_count) for item in statistics] == [(0, 1, 0), (0, 0, 0)]
    assert row_group.column(5).total_compressed_size < ROW_COUNT / 8 + 100


def test_chunks_that_span_several_tasks(tmp_path, tune):
    table = make_table()
    pq.write_table(table, tmp_path / "in.parquet", data_page_size=256, write_batch_size=99)
    tune(rewrite_task_bytes=2048)
    ss.scale(tmp_path / "in.parquet", tmp_path / "out.parquet", METHOD, missing_values=SENTINEL)
    assert_output_matches(pq.read_table(tmp_path / "out.parquet"), table)


def test_chunks_that_only_pyarrow_decodes(tmp_path, tune):
    table = make_table()
    pq.write_table(table, tmp_path / "in.parquet")
    tune(uses_page_kernels=False)
    ss.scale(tmp_path / "in.parquet", tmp_path / "out.parquet", METHOD, missing_values=SENTINEL)
    assert_output_matches(pq.read_table(tmp_path / "out.parquet"), table)


@pytest.mark.parametrize("suffix", ["csv", "arrow"])
def test_text_input_and_other_output_formats(tmp_path, suffix):
    table = make_table(200)
    pl.from_arrow(table).write_csv(tmp_path / "in.csv")
    for name in ("out.parquet", f"out.{suffix}"):
        ss.scale(tmp_path / "in.csv", tmp_path / name, METHOD, missing_values=SENTINEL)
    read_output = pl.read_csv if suffix == "csv" else pl.read_ipc
    assert_output_matches(read_output(tmp_path / f"out.{suffix}").to_arrow(), table)
    assert_output_matches(pq.read_table(tmp_path / "out.parquet"), table)


def test_small_files_and_an_absent_column(tmp_path):
    (tmp_path / "in").mkdir()
    parts = [make_table(50, seed) for seed in range(6)]
    parts[5] = parts[5].drop_columns("counts")
    for index, part in enumerate(parts):
        pq.write_table(part, tmp_path / f"in/{index}.parquet")
    ss.scale(tmp_path / "in", tmp_path / "out", METHOD, missing_values=SENTINEL)
    output = pq.read_table(tmp_path / "out")
    assert_output_matches(output, pa.concat_tables(parts, promote_options="default"))
    assert output["counts_missing"].to_pylist()[-50:] == [1] * 50


def test_lists_and_struct_fields(tmp_path):
    table = pa.table(
        {
            "vector": pa.array([[1, None], None, [np.nan, 4], [3, 5]], pa.list_(pa.float32())),
            "ragged": [[1.0], None, [], [None, 2.0, 3.0]],
            "point": [{"x": 1.0}, None, {"x": None}, {"x": 3.0}],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    methods = {"vector": METHOD, "ragged": "fill(0, indicator=True)", "point.x": METHOD}
    scaler = ss.fit(table, methods)
    scaler.transform_files(tmp_path / "in.parquet", tmp_path / "out.parquet")
    expected = {
        "vector_missing": [[0, 1], [1, 1], [1, 0], [0, 0]],
        "ragged_missing": [[0], None, [], [1, 0, 0]],
        "point.x_missing": [0, 1, 1, 0],
    }
    assert pq.read_table(tmp_path / "out.parquet").select([3, 4, 5]).to_pydict() == expected
    assert pl.read_parquet(tmp_path / "out.parquet")[:, 3:].to_dict(as_series=False) == expected
    assert scaler.transform(table).select([3, 4, 5]).to_pydict() == expected


def test_embedded_schemas_include_the_indicators(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({7: [1.0, None, 3.0]}, index=[4, 2, 9]))
    spark_key = b"org.apache.spark.sql.parquet.row.metadata"
    spark_field = {"name": "7", "type": "double", "nullable": True, "metadata": {}}
    spark_schema = json.dumps({"type": "struct", "fields": [spark_field]})
    table = table.replace_schema_metadata(table.schema.metadata | {spark_key: spark_schema})
    pq.write_table(table, tmp_path / "in.parquet")
    ss.scale(tmp_path / "in.parquet", tmp_path / "out.parquet", METHOD)
    frame = pd.read_parquet(tmp_path / "out.parquet")
    assert frame["7_missing"].to_dict() == {4: 0, 2: 1, 9: 0}
    fields = json.loads(pq.read_metadata(tmp_path / "out.parquet").metadata[spark_key])["fields"]
    assert fields[1] == spark_field | {"name": "7_missing", "type": "byte"}


def test_inverse_refit_and_second_transform_of_an_output(tmp_path):
    table = make_table(200)
    scaler = ss.fit(table, METHOD, missing_values=SENTINEL)
    output = tmp_path / "out.parquet"
    scaler.transform_files(table, output)
    expected = compute_indicators(table)

    scaler.inverse_transform_files(output, tmp_path / "back.parquet")
    restored = pq.read_table(tmp_path / "back.parquet")
    assert restored.select(list(expected)).to_pydict() == expected
    np.testing.assert_allclose(restored["complete"], table["complete"], atol=1e-6)
    refitted = ss.fit(output).transform(pq.read_table(output), rescale=True)
    assert refitted.select(list(expected)).to_pydict() == expected
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(output, tmp_path / "twice.parquet")
    with pytest.raises(ss.DataError, match="floats_missing"):
        scaler.transform_files(tmp_path / "back.parquet", tmp_path / "twice.parquet")
    with pytest.raises(ss.DataError, match="floats_missing"):
        ss.fit(tmp_path / "back.parquet", METHOD)
    assert not (tmp_path / "twice.parquet").exists()


def test_incremental_run_rewrites_outputs_that_lack_the_indicators(tmp_path):
    (tmp_path / "in").mkdir()
    table = make_table(100)
    pq.write_table(table, tmp_path / "in/0.parquet")
    for method in ("fill(mean) | standard", METHOD):
        scaler = ss.fit(table, method, missing_values=SENTINEL)
        scaler.transform_files(tmp_path / "in", tmp_path / "out", incremental=True, overwrite=True)
    assert_output_matches(pq.read_table(tmp_path / "out"), table)
