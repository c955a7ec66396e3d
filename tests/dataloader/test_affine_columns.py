"""Batches of PLAIN columns whose method is affine, which are scaled in a single pass."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import streamscale as ss


@pytest.mark.parametrize("dtype", [None, "float32", "float64"])
@pytest.mark.parametrize("special_value", [1.0, np.nan, np.inf, None])
@pytest.mark.parametrize("first_type", ["float16", "float32", "float64", "int16", "uint64"])
def test_batches_match_transform_files(write, tmp_path, dtype, special_value, first_type):
    rng = np.random.default_rng(0)
    columns = {
        "a": rng.uniform(0, 999, 500).astype(first_type),
        "b": rng.normal(size=500).astype(np.float32),
    }
    scaler = ss.fit(pa.table(columns))
    columns["b"] = pa.array([*columns["b"][:-1].tolist(), special_value], pa.float32())
    path = write(pa.table(columns), use_dictionary=False, row_group_size=300)
    features = np.concatenate(list(scaler.batches(path, 64, dtype=dtype)))

    scaler.transform_files(path, tmp_path / "out.parquet", dtype=dtype)
    scaled = pq.read_table(tmp_path / "out.parquet")
    expected = np.column_stack([column.to_numpy() for column in scaled.columns])
    assert_array_equal(features, expected, strict=True)


def test_overflow_is_an_error():
    scaler = ss.fit(pa.table({"a": [0.0, 1.0], "b": [0.0, 1.0]}))
    table = pa.table({"a": [0.0, 1.0], "b": [0.0, 1e300]})
    with pytest.raises(ss.DataError, match="'b'"):
        list(scaler.batches(table, 2, dtype="float32"))
