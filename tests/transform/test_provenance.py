"""Data that carries its provenance is neither scaled twice nor inverted in original units."""

import json

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import streamscale as ss

TABLE = pa.table({"x": [1.0, 3.0], "y": [10.0, 30.0]})
READERS = {
    "table": pq.read_table,
    "batch": lambda path: pq.read_table(path).to_batches()[0],
    "stream": lambda path: pq.read_table(path).to_reader(),
    "lazy": pl.scan_parquet,
    "relation": lambda path: duckdb.read_parquet(str(path)),
    "sql": lambda path: duckdb.sql(f"SELECT * FROM '{path}' WHERE x < 9"),
}
DATASET_READERS = {
    "dataset": ds.dataset,
    "in_memory_dataset": lambda path: ds.dataset(pq.read_table(path)),
}


def to_dict(data):
    return pa.table(data.collect() if isinstance(data, pl.LazyFrame) else data).to_pydict()


@pytest.fixture
def scaler():
    return ss.fit(TABLE)


@pytest.fixture
def source(tmp_path):
    pq.write_table(TABLE, tmp_path / "source.parquet")
    return tmp_path / "source.parquet"


@pytest.fixture
def output(scaler, source, tmp_path):
    scaler.transform_files(source, tmp_path / "output.parquet")
    return tmp_path / "output.parquet"


@pytest.mark.parametrize("reader", READERS)
def test_transform_of_an_output_requires_rescale(reader, scaler, output):
    with pytest.raises(ss.DataError, match=r"'x'.*rescale"):
        scaler.transform(READERS[reader](output))
    assert to_dict(scaler.transform(READERS[reader](output), rescale=True))["x"] == [-3, -1]
    assert to_dict(scaler.inverse_transform(READERS[reader](output))) == TABLE.to_pydict()


@pytest.mark.parametrize("reader", READERS | DATASET_READERS)
def test_files_and_batches_of_an_output_require_rescale(reader, scaler, output, tmp_path):
    read = (READERS | DATASET_READERS)[reader]
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(read(output), tmp_path / "twice.parquet")
    assert not (tmp_path / "twice.parquet").exists()
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.batches(read(output), 2)


@pytest.mark.parametrize("reader", READERS)
def test_results_carry_their_provenance(reader, scaler, source, tmp_path):
    def transform():
        return scaler.transform(READERS[reader](source))

    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform(transform())
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(transform(), tmp_path / "twice.parquet")
    with pytest.raises(ss.DataError, match=r"'x'.*inverted"):
        scaler.inverse_transform(scaler.inverse_transform(transform()))
    with pytest.raises(ss.DataError, match="'x'"):
        ss.fit(TABLE, "minmax").inverse_transform(transform())
    assert to_dict(scaler.transform(scaler.inverse_transform(transform())))["x"] == [-1, 1]


def test_scan_carries_its_provenance_through_further_operations(scaler, source, tmp_path):
    query = scaler.scan(source).filter(pl.col("x") > 0).with_columns(z=1)
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(query, tmp_path / "twice.parquet")
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform(pl.concat([pl.scan_parquet(source), query.drop("z")]))
    scaler.inverse_transform_files(query, tmp_path / "restored.parquet")
    assert pl.read_parquet(tmp_path / "restored.parquet")["y"].to_list() == [30]


def test_transformed_relations_can_be_joined(scaler):
    first, second = (scaler.transform(duckdb.from_arrow(TABLE)) for _ in range(2))
    assert len(first.join(second, "x")) == 2


def test_data_without_provenance_is_scaled(scaler, output):
    frame = pl.read_parquet(output)
    assert scaler.transform(frame)["x"].to_list() == [-3, -1]
    assert scaler.transform(frame.to_numpy())[:, 0].tolist() == [-3, -1]


@pytest.mark.parametrize("reader", READERS)
def test_inverse_rejects_unscaled_column(reader, scaler, source, tmp_path):
    output = tmp_path / "output.parquet"
    scaler.transform_files(source, output, exclude="y")
    with pytest.raises(ss.DataError, match=r"'y'.*exclude"):
        scaler.inverse_transform(READERS[reader](output))
    with pytest.raises(ss.DataError, match=r"'y'.*exclude"):
        scaler.inverse_transform_files(output, tmp_path / "restored.parquet")
    restored = scaler.inverse_transform(READERS[reader](output), exclude="y")
    assert to_dict(restored) == TABLE.to_pydict()


def test_version_1_file_shows_its_unscaled_columns(scaler, output, tmp_path):
    columns = json.loads(pq.read_schema(output).metadata[b"streamscale"])["columns"]
    record = json.dumps({"version": 1, "columns": {"x": columns["x"]}})
    table = pa.table({"x": [-1.0, 1.0], "y": [10.0, 30.0]}, metadata={"streamscale": record})
    pq.write_table(table, tmp_path / "old.parquet")
    with pytest.raises(ss.DataError, match="'y'"):
        scaler.inverse_transform_files(tmp_path / "old.parquet", tmp_path / "new.parquet")
    scaler.inverse_transform_files(tmp_path / "old.parquet", tmp_path / "new.parquet", exclude="y")
    assert pq.read_table(tmp_path / "new.parquet") == TABLE


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".npy"])
def test_inverse_of_files_is_not_applied_twice(suffix, tmp_path):
    data = np.array([[1.0, 10.0], [3.0, 30.0]]) if suffix == ".npy" else TABLE
    scaler = ss.fit(data)
    scaled, restored, again = (tmp_path / f"{name}{suffix}" for name in "abc")
    scaler.transform_files(data, scaled)
    scaler.inverse_transform_files(scaled, restored)
    with pytest.raises(ss.DataError, match="inverted"):
        scaler.inverse_transform_files(restored, again)
    scaler.transform_files(restored, again)
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(again, scaled, overwrite=True)


def test_added_labels_and_aliases_are_inverted_once(scaler, tmp_path):
    scaled = scaler.transform(TABLE.select(["x"]), columns="x")
    scaled = scaled.append_column("y", [[-1.0, 1.0]]).append_column("prediction", [[0.0, 2.0]])
    restored = scaler.inverse_transform(scaler.inverse_transform(scaled, columns="x"), columns="y")
    assert restored.select(["x", "y"]) == TABLE
    restored = scaler.inverse_transform(restored, columns={"prediction": "y"})
    assert restored["prediction"].to_pylist() == [20, 40]
    with pytest.raises(ss.DataError, match="'prediction'"):
        scaler.inverse_transform(restored, columns={"prediction": "y"})

    pq.write_table(scaled, tmp_path / "labelled.parquet")
    scaler.inverse_transform_files(tmp_path / "labelled.parquet", tmp_path / "restored.parquet")
    assert pq.read_table(tmp_path / "restored.parquet")["y"] == TABLE["y"]


def test_replaced_column_is_inverted_with_rescale(scaler):
    scaled = scaler.transform(TABLE, exclude="y").set_column(1, "y", [[0.0, 1.0]])
    assert scaler.inverse_transform(scaled, rescale=True)["y"].to_pylist() == [20, 30]


@pytest.mark.parametrize("selection", ["list", "glob", "directory"])
def test_scaled_file_is_detected_in_scan_of_many_files(selection, scaler, tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    paths = [directory / f"part-{index}.parquet" for index in range(4)]
    for path in [*paths[:-1], directory / "other.parquet"]:
        pq.write_table(TABLE, path)
    scaler.transform_files(TABLE, paths[-1])
    sources = {"list": paths, "glob": directory / "part-*", "directory": directory}
    query = pl.scan_parquet(sources[selection])
    for action in (scaler.transform, ss.fit):
        with pytest.raises(ss.DataError, match="'x'"):
            action(query)
    assert scaler.transform(pl.scan_parquet(paths[:-1])).collect().height == 6
