"""Vectors and the fields of structs."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import preprocessing

import streamscale as ss
from tests.oracles import READERS, assert_same_table

MATRIX = np.random.default_rng(0).normal(np.arange(5), np.arange(1, 6), (400, 5))


@pytest.mark.parametrize(
    "arrow_type",
    [
        pa.list_(pa.float64()),
        pa.large_list(pa.float64()),
        pa.list_(pa.float64(), 5),
        pa.list_(pa.field("e", pa.float64(), False)),
    ],
)
@pytest.mark.parametrize(
    ("method", "oracle"),
    [
        ("standard", preprocessing.scale),
        ("robust", preprocessing.robust_scale),
        ("l1", lambda matrix: preprocessing.normalize(matrix, "l1")),
        ("l2", preprocessing.normalize),
    ],
)
def test_vector_column_matches_sklearn(write, tmp_path, arrow_type, method, oracle):
    table = pa.table({"v": pa.array([None, *MATRIX.tolist()], arrow_type), "id": range(401)})
    source = write(table, row_group_size=150, write_page_index=True)
    ss.scale(source, tmp_path / "out", method, columns="v")
    scaler = ss.load(tmp_path / "out.scaler.json")
    result = pq.read_table(tmp_path / "out")
    assert result.schema.types == pq.read_schema(source).types
    for reader in READERS.values():
        null, *rows = reader(tmp_path / "out")["v"].to_pylist()
        assert null is None
        np.testing.assert_allclose(rows, oracle(MATRIX), atol=1e-12)
    assert scaler.transform(table[3:])["v"].to_pylist() == result["v"][3:].to_pylist()
    assert scaler.scan(source).collect()["v"].to_list() == result["v"].to_pylist()
    assert scaler.transform({"v": MATRIX[0].tolist()})["v"] == result["v"][1].as_py()


def test_ragged_lists_support_only_norms(scaled):
    lists = [[3, 4], [], None, [0, 0, 0], [None, 2, 7], [3e200, 4e200]]
    assert scaled(lists, method={"x": "l2"}, missing_values=7) == [
        [0.6, 0.8], [], None, [0, 0, 0], [None, 1, None], pytest.approx([0.6, 0.8]),
    ]  # fmt: skip
    with pytest.raises(ss.DataError, match=r"in\.parquet: .*'x'.*\b2\b.*\b0\b.*l1"):
        scaled(lists, columns="x")


def test_inverse_of_norm_raises():
    row = {"v": [3.0, 4.0]}
    with pytest.raises(ss.OptionError, match="invert"):
        ss.fit(row, {"v": "l2"}).inverse_transform(row)


def test_vectors_are_scaled_per_group():
    frame = pl.DataFrame({"g": [1, 2, 1, 2, 2], "v": [[1, 10], [5, 0], [3, 30], [7, 2], None]})
    scaler = ss.fit(frame, columns="v", by="g")
    assert scaler.transform(frame)["v"].to_list() == [[-1, -1], [-1, -1], [1, 1], [1, 1], None]
    assert scaler.stats.select("position", "mean", "missing").rows() == [(0, 4, 1), (1, 10.5, 1)]


@pytest.mark.parametrize("nullable", [True, False])
@pytest.mark.parametrize("options", [{}, {"missing_values": -1}, {"by": "s.label"}])
def test_struct_field_is_scaled_within_its_struct(write, tmp_path, nullable, options):
    def build_table(numbers, arrow_type, is_nullable):
        inner_type = pa.struct([pa.field("n", arrow_type, is_nullable)])
        struct_type = pa.struct({"label": pa.string(), "in": inner_type, "other": pa.int8()})
        rows = [None if n is None else {"label": "a", "in": {"n": n}, "other": 5} for n in numbers]
        return pa.table({"s": pa.array(rows, struct_type)})

    source = build_table([1, None, 3], pa.int32(), nullable)
    scaler = ss.scale(write(source), tmp_path / "out", columns="s.in.n", **options)
    expected = build_table([-1, None, 1], pa.float64(), nullable or "missing_values" in options)
    assert_same_table(pq.read_table(tmp_path / "out"), expected)
    assert_same_table(scaler.transform(source), expected)
    assert scaler.scan(write(source)).collect().equals(pl.from_arrow(expected))
