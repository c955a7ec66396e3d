import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import streamscale as ss
from tests.oracles import READERS, to_float_array


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "x": rng.normal(size=300_000),
            "s": rng.choice(["a", "b"], 300_000),
            "n": rng.integers(0, 9, 300_000),
        }
    )


def write_arrow_dataset(table, directory):
    pq.write_table(table, directory / "in")
    return ds.dataset(directory / "in")


def write_ipc_file(table, directory):
    feather.write_feather(table, directory / "in.arrow")
    return directory / "in.arrow"


def write_ipc_stream(table, directory):
    with pa.ipc.new_stream(directory / "in.arrows", table.schema) as writer:
        writer.write_table(table)
    return directory / "in.arrows"


def write_csv(table, directory):
    pl.from_arrow(table).write_csv(directory / "in.csv")
    return directory / "in.csv"


SOURCE_FACTORIES = {
    "lazy frame": lambda table, _: pl.from_arrow(table).lazy().filter(pl.col("n") >= 0),
    "dataset": write_arrow_dataset,
    "ipc file": write_ipc_file,
    "ipc stream": write_ipc_stream,
    "csv": write_csv,
    "relation": lambda table, _: duckdb.connect().from_arrow(table),
    "pandas": lambda table, _: table.to_pandas(),
}


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_every_source_type_supports_fit_and_transform(table, tmp_path, source_type):
    source = SOURCE_FACTORIES[source_type](table, tmp_path)
    scaler = ss.scale(source, tmp_path / "out", {"x": "robust"})
    low, median, high = np.percentile(table["x"], [25, 50, 75])
    expected = (table["x"].to_numpy() - median) / (high - low)
    for reader in READERS.values():
        result = reader(tmp_path / "out")
        np.testing.assert_array_equal(result["x"], expected)
        assert result["s"].cast(pa.string()).equals(table["s"])
    assert pq.read_table(tmp_path / "out", filters=[("x", ">", 2)]).num_rows == (expected > 2).sum()
    query = scaler.scan(source).filter(pl.col("s") == "a").select("x").head(5)
    assert query.collect()["x"].to_list() == expected[np.array(table["s"]) == "a"][:5].tolist()

    scaler.transform_files(source, tmp_path / "again", threads=1)
    assert (tmp_path / "again").read_bytes() == (tmp_path / "out").read_bytes()


def test_arrow_dataset_partition_keys_are_not_scaled(write, tmp_path):
    for year in (2020, 2021):
        write({"x": [year]}, f"in/year={year}/0.parquet")
    ss.scale(ds.dataset(tmp_path / "in", partitioning="hive"), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").rows() == [(-1, 2020), (1, 2021)]


def test_csv_directory_is_written_as_parquet_directory(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.csv").write_text("x;zip\n1;01001\n")
    (tmp_path / "in" / "b.tsv").write_text("x\tzip\n3.0\t01002\n")
    ss.scale(tmp_path / "in", tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").rows() == [(-1, "01001"), (1, "01002")]


def test_pandas_index_is_written_to_output(tmp_path):
    frame = pd.DataFrame({"x": [1, 3]}, pd.Index([70, 50], name="id"))
    ss.scale(frame, tmp_path / "out")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), frame.assign(x=[-1.0, 1.0]))


def test_empty_query_writes_valid_file(tmp_path):
    ss.fit({"x": 1}).transform_files(pl.LazyFrame({"x": [1]}).filter(False), tmp_path / "out")
    assert len(to_float_array(pq.read_table(tmp_path / "out")["x"])) == 0


def test_query_and_ipc_errors_are_translated(tmp_path):
    with pytest.raises(ss.DataError, match="the source cannot be read"):
        ss.fit(pl.LazyFrame({"x": ["a"]}).cast(pl.Int8))
    (tmp_path / "in.arrow").write_bytes(b"ARROW1" + bytes(99))
    with pytest.raises(ss.FormatError, match=r"in\.arrow"):
        ss.fit(tmp_path / "in.arrow")


class SingleUseStream:
    def __init__(self, table):
        self._reader = table.to_reader(1000)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("make_stream", [SingleUseStream, pa.Table.to_reader])
def test_single_use_stream_supports_exactly_one_pass(table, tmp_path, make_stream):
    stream = make_stream(table)
    scaler = ss.fit(stream)
    assert scaler == ss.fit(make_stream(table))
    assert scaler.rows == 300_000
    assert scaler.transform_files(make_stream(table), tmp_path / "complete").rows == 300_000
    assert pa.table(scaler.transform(make_stream(table))).equals(scaler.transform(table))
    with pytest.raises(ss.DataError, match="no rows"):
        scaler.transform_files(stream, tmp_path / "out")
    with pytest.raises(ss.DataError, match="second pass"):
        ss.fit(make_stream(table), "robust")
    with pytest.raises(ss.DataError, match="second pass"):
        ss.scale(make_stream(table), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sampling_list_lengths_does_not_consume_stream():
    table = pa.table({"v": [[1.0, 2.0], [3.0, 6.0]] * 200_000})
    assert ss.fit(table.to_reader(1000), columns="v").stats["count"].to_list() == [400_000] * 2


def test_transform_of_relation_returns_relation():
    relation = duckdb.sql("SELECT 2 * range + 1 AS x, 'a' AS s FROM range(2)")
    scaler = ss.fit(relation)
    assert scaler.transform(relation).fetchall() == [(-1, "a"), (1, "a")]
    assert scaler.transform(relation.filter("x > 9")).fetchall() == []


def test_shards_cover_stream_with_nondeterministic_order():
    scaler = ss.fit({"x": 0})
    shuffled = "SELECT range::DOUBLE AS x FROM range(1000) ORDER BY random()"
    shards = (scaler.batches(duckdb.sql(shuffled), 64, shard=(i, 3)) for i in range(3))
    actual = np.concatenate([batch for shard in shards for batch in shard])
    assert sorted(actual.ravel()) == [*range(1000)]
