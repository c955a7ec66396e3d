import random
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.columnar.numbers import to_floats
from tests.interop.exports.test_sql import run_in_duckdb


@pytest.mark.parametrize(
    "decimal_type",
    [pa.decimal64(18, 4), pa.decimal128(38, 0), pa.decimal128(38, 18), pa.decimal256(76, 40)],
)
@pytest.mark.parametrize("digits", [3, 18, 76])
def test_decimal_converts_as_unscaled_integer_over_power_of_ten(decimal_type, digits):
    rng = random.Random(0)
    max_digits = min(digits, decimal_type.precision)
    bounds = (10 ** rng.randint(1, max_digits) - 1 for _ in range(3000))
    integers = [rng.randint(-bound, bound) for bound in bounds]
    values = pa.array(
        [Decimal(f"{integer}e-{decimal_type.scale}") for integer in integers], decimal_type
    )
    assert to_floats(values).tolist() == [
        float(n) / float(10**decimal_type.scale) for n in integers
    ]


@pytest.mark.parametrize("decimal_type", [pa.decimal128(38, 18), pa.decimal128(18, 14)])
@pytest.mark.parametrize("sentinel", ["9999.9", "-999.99", "1234.567"])
def test_decimal_sentinel_is_masked_at_any_scale(write, tmp_path, decimal_type, sentinel):
    table = pa.table({"x": pa.array(map(Decimal, ["1", "3", sentinel]), decimal_type)})
    source = write(table, store_decimal_as_integer=True)
    scaler = ss.scale(source, tmp_path / "out", missing_values=float(sentinel))
    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [-1, 1, None]
    assert scaler.transform(table)["x"].to_pylist() == [-1, 1, None]
    assert pl.from_arrow(table).select(scaler.to_polars())["x"].to_list() == [-1, 1, None]
    assert run_in_duckdb(scaler.to_sql("data"), table)["x"].to_pylist() == [-1, 1, None]
