"""Independent implementations that give expected results, and independent readers of outputs."""

from fractions import Fraction

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.preprocessing import QuantileTransformer

from streamscale.tuning import override_tuning

READERS = {
    "pyarrow": pq.read_table,
    "pandas": lambda path: pa.table(pq.read_table(path).to_pandas().reset_index(drop=True)),
    "polars": lambda path: pl.read_parquet(path, hive_partitioning=False).to_arrow(),
    "duckdb": lambda path: duckdb.connect().read_parquet(str(path)).to_arrow_table(),
}


def to_float_array(column):
    """Convert an Arrow `column` to float64 through Python's numbers, with NaN for null."""
    values = [np.nan if value is None else float(value) for value in column.to_pylist()]
    return np.array(values, np.float64)


def compute_exact_moments(values):
    """Return the mean and the population variance of `values`, as fractions."""
    values = [Fraction(float(value)) for value in values]
    mean = sum(values) / len(values)
    return mean, sum((value - mean) ** 2 for value in values) / len(values)


def split_footer(data):
    """Return the bytes of the Parquet file `data` that precede its footer, and the footer."""
    footer_offset = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:footer_offset], data[footer_offset:-8]


def read_file_metadata(path):
    """Return the FileMetaData struct of a Parquet file, decoded by fastparquet's Thrift reader."""
    from fastparquet.cencoding import from_buffer

    _, footer = split_footer(path.read_bytes())
    return from_buffer(footer, "FileMetaData")


def assert_same_column(actual, expected):
    """Assert equal types and values. NaN equals NaN, and null equals only null."""
    assert actual.type == expected.type
    assert actual.equals(expected) or repr(actual.to_pylist()) == repr(expected.to_pylist())


def assert_same_table(actual, expected):
    assert actual.column_names == expected.column_names
    for actual_column, expected_column in zip(actual.columns, expected.columns, strict=True):
        assert_same_column(actual_column, expected_column)


def force_pyarrow_route():
    """Return a context manager within which pyarrow decodes every column chunk."""
    return override_tuning(uses_page_kernels=False)


def fit_peer(peer, values):
    """Fit the scikit-learn transformer `peer` to `values`, and return it.

    Since version 1.10, QuantileTransformer does not interpolate its quantiles, so it gets NumPy's.
    """
    peer.fit(values)
    if isinstance(peer, QuantileTransformer):
        peer.quantiles_ = np.nanpercentile(values, peer.references_ * 100, axis=0)
    return peer
