"""Columns whose fields repeat, which are parsed, fitted, scaled and written as dictionaries."""

import math

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.sources.csv.spool import Spool
from tests.sources.text.support import open_file, read_table

ROW_COUNT = 3000


@pytest.fixture
def table():
    """Return columns that repeat in all blocks, in only some, and in none."""
    rng = np.random.default_rng(0)
    rows = np.arange(ROW_COUNT)

    def add_nulls(values):
        return pa.array(values, mask=rng.random(ROW_COUNT) < 0.1)

    return pa.table(
        {
            "count": add_nulls(rng.integers(-3, 9, ROW_COUNT)),
            "price": add_nulls(rng.choice([0.5, 2.25, 1234567.125, 1234567.625], ROW_COUNT)),
            "partly": np.where(rows // 700 % 2, rng.normal(size=ROW_COUNT), 0.5),
            "early": pa.array(rng.integers(0, 4, ROW_COUNT), mask=rows > 500),
            "flag": rng.integers(0, 2, ROW_COUNT),
            "city": add_nulls(rng.choice(["Oslo", "São Paulo", 'a "long", name'], ROW_COUNT)),
            "is_open": add_nulls(rng.random(ROW_COUNT) < 0.5),
            "note": [f"note {row}" for row in rows],
        }
    )


@pytest.fixture
def source(tmp_path, table, tune):
    tune(csv_first_read_bytes=16 << 10, csv_block_bytes=16 << 10, min_fit_task_bytes=32 << 10)
    pyarrow.csv.write_csv(table, tmp_path / "data.csv")
    return tmp_path / "data.csv"


def test_only_repeating_columns_are_compact(source, table):
    file = open_file(source)
    batch = next(file.iter_compact_batches(None, None, 1))
    plain_names = [field.name for field in batch.schema if not pa.types.is_dictionary(field.type)]
    assert plain_names == ["note"]
    assert read_table(file) == table


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "robust", "dtype": "float32"},
        {"method": "fill(mean) | minmax"},
        {"method": "clip(0, 2) | standard"},
        {"missing_values": {"count": 0}},
        {"by": "city"},
        {"method": "l2"},
        {"columns": "partly"},
    ],
    ids=str,
)
def test_output_equals_that_of_a_table(tmp_path, source, table, options):
    ss.scale(source, tmp_path / "out.parquet", **options)
    actual = pq.read_table(tmp_path / "out.parquet")
    expected = ss.fit(table, **options).transform(table)
    assert actual.schema.types == expected.schema.types
    for name in table.column_names:
        assert actual[name].to_pylist() == pytest.approx(expected[name].to_pylist(), abs=1e-6)


def test_footer_statistics_describe_the_rows(tmp_path, source):
    output = tmp_path / "out.parquet"
    ss.scale(source, output, exclude="count")
    file = pq.ParquetFile(output)
    for group_index in range(file.num_row_groups):
        for index, column in enumerate(file.read_row_group(group_index).columns):
            statistics = file.metadata.row_group(group_index).column(index).statistics
            values = column.drop_null().to_pylist()
            assert statistics.null_count == column.null_count
            assert (statistics.min, statistics.max) == (min(values), max(values))
    assert duckdb.read_parquet(str(output)).to_arrow_table().to_pydict() == file.read().to_pydict()


def test_results_do_not_depend_on_the_spool_or_the_threads(tmp_path, source, monkeypatch):
    ss.scale(source, tmp_path / "expected.parquet", threads=1)
    monkeypatch.setattr(Spool, "can_replay", lambda *_: False)
    ss.scale(source, tmp_path / "actual.parquet", threads=3)
    actual, expected = (tmp_path / f"{name}.parquet" for name in ("actual", "expected"))
    assert pq.read_table(actual) == pq.read_table(expected)


def test_values_out_of_range_are_counted_by_row(tmp_path):
    (tmp_path / "data.csv").write_text("x\n" + "-5\n1\n7\n7\n" * 100)
    scaler = ss.fit(pa.table({"x": [0, 2, 3]}))
    report = scaler.transform_files(tmp_path / "data.csv", tmp_path / "out.parquet")
    counts = report.columns["x"]
    assert (counts.below, counts.above) == (100, 200)


def test_equal_values_share_an_entry_but_zeros_keep_their_signs(tmp_path):
    rows = '0,a,0.0,NA\n1,"a",-0.0,\n5,b,0.00,NA\n' * 50
    (tmp_path / "data.csv").write_text("x,text,zero,empty\n" + rows)
    output = tmp_path / "out.parquet"
    ss.scale(tmp_path / "data.csv", output, columns="x", column_types={"empty": "float64"})
    result = pq.read_table(output, read_dictionary=["text"])
    assert result["text"].chunk(0).dictionary.to_pylist() == ["a", "b"]
    assert [math.copysign(1, zero) for zero in result["zero"].to_pylist()] == [1, -1, 1] * 50
    assert result["empty"].null_count == 150
