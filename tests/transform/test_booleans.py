"""A boolean column is a feature with the values 0 and 1 if it is named, and else is unchanged."""

import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

TABLE = pa.table(
    {
        "is_named": [True, False, None, False, True],
        "is_other": [True, False, True, True, None],
        "x": [1.0, 2.0, 3.0, 4.0, 5.0],
    }
)
EXPECTED = [1, -1, None, -1, 1]


@pytest.mark.parametrize("options", [{"columns": "is_named"}, {"method": {"is_named": "standard"}}])
@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow, pa.Table.to_pandas])
def test_named_boolean_is_scaled_in_frames(convert, options):
    frame = convert(TABLE)
    scaler = pickle.loads(pickle.dumps(ss.fit(frame, **options)))
    result = scaler.transform(frame)
    assert pa.table(result)["is_named"].to_pylist() == EXPECTED
    assert pa.table(result)["is_other"] == TABLE["is_other"]
    restored = pa.table(scaler.inverse_transform(result, dtype="original"))
    assert restored["is_named"] == TABLE["is_named"]


@pytest.mark.parametrize("name", ["in.parquet", "in.csv"])
def test_named_boolean_is_scaled_in_files_and_batches(tmp_path, name):
    pq.write_table(TABLE, tmp_path / "in.parquet")
    pl.from_arrow(TABLE).write_csv(tmp_path / "in.csv")
    scaler = ss.scale(tmp_path / name, tmp_path / "out.parquet", columns=["is_named", "x"])
    assert pq.read_table(tmp_path / "out.parquet")["is_named"].to_pylist() == EXPECTED
    assert scaler.scan(tmp_path / name).collect()["is_named"].to_list() == EXPECTED
    (batch,) = scaler.batches(tmp_path / name, 5)
    np.testing.assert_array_equal(batch[:, 0], np.array(EXPECTED, float))
    assert scaler.transform({"is_named": False, "x": 3}) == {"is_named": -1, "x": 0}


def test_globs_and_defaults_skip_booleans():
    assert ss.fit(TABLE).left["is_named"] == "boolean"
    assert ss.fit(TABLE, columns=["x", "is_*"]).columns == ["x"]


def test_boolean_in_place_of_numbers_is_an_error():
    scaler = ss.fit(TABLE)
    with pytest.raises(ss.DataError, match="boolean"):
        scaler.transform(pa.table({"x": [True]}))


@pytest.mark.parametrize("name", ["in.parquet", "in.csv"])
def test_scaler_from_given_statistics_accepts_booleans(tmp_path, name):
    pq.write_table(TABLE, tmp_path / "in.parquet")
    pl.from_arrow(TABLE).write_csv(tmp_path / "in.csv")
    scaler = ss.from_stats({"is_named": {"mean": [0.5], "std": [0.5]}})
    scaler.transform_files(tmp_path / name, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["is_named"].to_pylist() == EXPECTED
    assert scaler.scan(tmp_path / name).collect()["is_named"].to_list() == EXPECTED
    (batch,) = scaler.batches(tmp_path / name, 5)
    np.testing.assert_array_equal(batch[:, 0], np.array(EXPECTED, float))


@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow, pa.Table.to_pandas])
def test_scaler_from_sklearn_accepts_the_booleans_of_its_training_data(tmp_path, convert):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    table = TABLE.drop_null()
    fitted = preprocessing.StandardScaler().fit(table.to_pandas())
    expected = fitted.transform(table.to_pandas())
    scaler = ss.from_sklearn(fitted)
    np.testing.assert_allclose(pa.table(scaler.transform(convert(table))).to_pandas(), expected)
    pq.write_table(table, tmp_path / "in.parquet")
    scaler.transform_files(tmp_path / "in.parquet", tmp_path / "out.parquet")
    np.testing.assert_allclose(pl.read_parquet(tmp_path / "out.parquet"), expected)
