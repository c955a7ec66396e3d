"""A query that reads training and held-out files is rejected, as their directory is."""

import duckdb
import polars as pl
import pyarrow.dataset as ds
import pytest

import streamscale as ss


def write_files(directory, training_path, held_out_path, copies=1):
    for index in range(copies):
        for path, values in ((training_path, [1.0, 3.0]), (held_out_path, [50.0, 70.0])):
            pl.DataFrame({"x": values}).write_parquet(directory / path.format(index), mkdir=True)
    return directory


@pytest.fixture(params=[1, 3], ids=["two_files", "six_files"])
def partitions(request, tmp_path):
    return write_files(tmp_path, "split=train/{}.parquet", "split=test/{}.parquet", request.param)


def open_queries(directory):
    return [
        pl.scan_parquet(directory),
        ds.dataset(directory, partitioning="hive"),
        duckdb.sql(f"FROM '{directory}/**/*.parquet'"),
    ]


def test_queries_of_both_partitions_are_rejected(partitions):
    lazy, dataset, relation = open_queries(partitions)
    queries = [
        *(lazy, lazy.select("x"), lazy.filter(pl.col("x") > 2)),
        *(dataset, ds.dataset(partitions), dataset.filter(ds.field("x") > 2)),
        *(relation, relation.select("x"), relation.filter("x > 2")),
        pl.scan_parquet(partitions / "*" / "*.parquet"),
        duckdb.read_parquet(str(partitions)),
    ]
    for query in queries:
        with pytest.raises(ss.DataError, match="split=test"):
            ss.fit(query)
    for query in open_queries(partitions):
        with pytest.raises(ss.DataError, match="split=test"):
            ss.fit(query, where="x > 2")


def test_queries_of_the_training_rows_are_fitted(partitions):
    lazy, dataset, relation = open_queries(partitions)
    queries = [
        lazy.filter(split="train"),
        lazy.filter(split="train").select("x"),
        lazy.filter(pl.col("x") < 9),
        dataset.filter(ds.field("split") == "train"),
        dataset.filter(ds.field("x") < 9),
        relation.filter("split = 'train'"),
        relation.filter("split <> 'test'").select("x"),
    ]
    for query in queries:
        assert ss.fit(query).stats["mean"].to_list() == [2]
    for query in open_queries(partitions):
        assert ss.fit(query, where="split = 'train'").stats["mean"].to_list() == [2]


def test_listed_sources_are_fitted_together(partitions):
    directories = [partitions / "split=train", partitions / "split=test"]
    queries = [
        pl.scan_parquet([directory / "*.parquet" for directory in directories]),
        pl.concat(map(pl.scan_parquet, directories)),
        ds.dataset([ds.dataset(directory) for directory in directories]),
        duckdb.read_parquet([f"{directory}/*.parquet" for directory in directories]),
    ]
    for query in queries:
        assert ss.fit(query).stats["mean"].to_list() == [31]


@pytest.mark.parametrize(
    "name",
    ["held_out", "heldout", "hold_out", "hold-out", "HoldOut", "unseen", "out_of_sample", "valset"],
)
def test_held_out_file_names_are_rejected(name, tmp_path):
    write_files(tmp_path, "train.parquet", f"{name}.parquet")
    for source in (tmp_path, *open_queries(tmp_path)):
        with pytest.raises(ss.DataError, match=name):
            ss.fit(source)


@pytest.mark.parametrize("name", ["household_output", "latest", "data"])
def test_other_file_names_are_not_held_out(name, tmp_path):
    assert ss.fit(write_files(tmp_path, "train.parquet", f"{name}.parquet")).rows == 4


def test_filter_that_cannot_be_traced_to_files_is_rejected(tmp_path):
    write_files(tmp_path, "train.parquet", "held_out.parquet")
    pattern = f"{tmp_path}/*.parquet"
    for query in (
        pl.scan_parquet(pattern).filter(pl.col("x") > 0),
        duckdb.read_parquet(pattern).filter("x > 0"),
    ):
        with pytest.raises(ss.DataError, match="held_out"):
            ss.fit(query)
    with pytest.raises(ss.DataError, match="held_out"):
        ss.fit(pl.scan_parquet(pattern), where="x > 0")
