"""Values outside 0 and 1 in a binary column are counted and kept."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_range_of_binary_column_is_counted(write, tmp_path, use_dictionary):
    scaler = ss.fit(pa.table({"b": [0, 1]}), "minmax")
    later = pa.table({"b": pa.array([-1, 0, None, 500, 500], pa.int16())})
    source = write(later, use_dictionary=use_dictionary)
    counts = scaler.transform_files(source, tmp_path / "out.parquet").columns["b"]
    assert (counts.below, counts.above) == (1, 2)
    assert pq.read_table(tmp_path / "out.parquet").equals(later)
