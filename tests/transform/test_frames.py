"""In-memory transforms return the type of their input, and match file outputs exactly."""

import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.oracles import assert_same_table, to_float_array

ROW_COUNT = 150_000


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {
        "wide": np.where(rng.random(ROW_COUNT) < 0.01, np.nan, rng.lognormal(size=ROW_COUNT)),
        "text": rng.choice(["a", "b"], ROW_COUNT),
        "narrow": rng.normal(size=ROW_COUNT).astype(np.float32),
        "integer": pa.array(rng.integers(0, 99, ROW_COUNT), mask=rng.random(ROW_COUNT) < 0.1),
    }
    return pa.table(columns)


@pytest.mark.parametrize(
    "method", ["standard", "minmax", "max", "mean", "maxabs", "robust", "quantile", "power"]
)
def test_in_memory_transforms_match_file_output_exactly(write, tmp_path, table, method):
    source = write(table)
    scaler = ss.scale(source, tmp_path / "out", method, missing_values={"integer": 7})
    expected = pq.read_table(tmp_path / "out")
    expected_matrix = np.column_stack(
        [expected[name].to_numpy().astype(float) for name in scaler.columns]
    )
    matrix = np.column_stack([table[name].to_numpy().astype(float) for name in scaler.columns])

    assert_same_table(scaler.transform(table)[:999], expected[:999])
    for frame in (scaler.transform(pl.from_arrow(table)), scaler.scan(source).collect()):
        assert frame.equals(pl.from_arrow(expected))
    pd.testing.assert_frame_equal(
        scaler.transform(table.to_pandas()), expected.to_pandas(), check_exact=True
    )
    for order in "CF":
        result = scaler.transform(np.asarray(matrix, order=order))
        assert result.flags[f"{order}_CONTIGUOUS"]
        np.testing.assert_array_equal(result, expected_matrix)
    for index, row in enumerate(table[:200].to_pylist()):
        assert repr(scaler.transform(row)) == repr(expected[index : index + 1].to_pylist()[0])
        np.testing.assert_array_equal(scaler.transform(matrix[index]), expected_matrix[index])


def test_fit_statistics_match_across_containers(write, table):
    expected = ss.fit(write(table)).stats.drop("column", "method")
    matrix = table.drop("text").to_pandas().to_numpy()
    frame = pl.from_arrow(table)
    for data in (
        table,
        table.to_batches()[0],
        frame,
        frame.lazy(),
        table.to_pandas(),
        matrix,
        np.asfortranarray(matrix),
    ):
        np.testing.assert_allclose(
            ss.fit(data).stats.drop("column", "method"), expected, rtol=0, atol=1e-12
        )


def test_inputs_are_not_modified():
    matrix = np.array([[1.0, 9], [3, 8]])
    frame = pd.DataFrame(matrix, copy=False)
    row = {"0": 1.0, "1": 9.0}
    scaler = ss.fit(matrix, missing_values=8, winsorize=(0.1, 0.9))
    for data in (matrix, frame, row, pa.table({"0": matrix[0], "1": matrix[1]})):
        scaler.inverse_transform(scaler.transform(data))
    assert (matrix.tolist(), row) == ([[1, 9], [3, 8]], {"0": 1, "1": 9})


def test_pandas_index_labels_and_nullable_dtypes_are_preserved():
    index = pd.MultiIndex.from_arrays([[5, 5, 5], ["a", "a", "b"]])
    others = {"object": np.array([{}, "x", 1], object), "category": pd.Categorical([1, 2, 1])}
    frame = pd.DataFrame(
        {
            0: pd.array([1, None, 3], "Int64"),
            "arrow": pd.array([1, None, 3], "float32[pyarrow]"),
            "plain": [1, 2, 3],
        }
        | others,
        index,
    )
    frame.attrs["unit"] = "m"
    scaler = ss.fit(frame, "minmax")
    expected = frame.copy()
    expected[0] = pd.array([0, None, 1], "Float64")
    expected["arrow"] = pd.array([0, None, 1], "float32[pyarrow]")
    expected["plain"] = [0, 0.5, 1]
    result = scaler.transform(frame)
    pd.testing.assert_frame_equal(result, expected)
    assert result.attrs == {"unit": "m"}
    pd.testing.assert_frame_equal(scaler.inverse_transform(result, dtype="original"), frame)


@pytest.mark.parametrize("make_frame", [pa.table, pa.record_batch, pl.DataFrame, pd.DataFrame])
def test_frame_columns_are_matched_by_name(make_frame):
    scaler = ss.fit(make_frame({"a": [1, 3], "b": [10, 30]}))
    data = make_frame({"b": [30], "extra": [5], "a": [1]})
    result = scaler.transform(data)
    assert type(result) is type(data)
    assert pa.table(result).to_pylist() == [{"b": 1, "extra": 5, "a": -1}]
    assert pa.table(scaler.transform(data[:0])).schema.field("a").type == pa.float64()
    with pytest.raises(ss.ColumnError, match="'b'"):
        scaler.transform(make_frame({"a": [1]}))
    assert pa.table(scaler.transform(make_frame({"a": [1]}), columns="a")).to_pylist() == [
        {"a": -1}
    ]
    with pytest.raises(ss.DataError, match=r"'a'.*text"):
        scaler.transform(make_frame({"a": ["1"], "b": [1]}))


def test_lazy_transform_supports_projection_pushdown(write):
    source = write({"a": [1, 3], "b": [10, 30], "c": [0, 0]})
    scaler = ss.fit(source)
    for query in (scaler.transform(pl.scan_parquet(source)), scaler.scan(source)):
        assert "PROJECT 1/3 COLUMNS" in query.select("b").explain()
        assert query.select("b").filter(pl.col("b") > 0).collect(engine="streaming").rows() == [
            (1,)
        ]


def test_column_names_are_not_polars_patterns(write):
    source = write({"*": [1, 3], "^a$": [3, 1], "a": ["x", "y"]})
    assert ss.fit(source).scan(source).collect().rows() == [(-1, 1, "x"), (1, -1, "y")]


def test_array_width_must_match_scaler():
    scaler = ss.fit(np.array([[1, 10], [3, 30]], np.float32))
    assert scaler.transform(np.array([[3, 10]] * 2, ">i2")).tolist() == [[1, -1]] * 2
    assert scaler.transform(np.ones((0, 2))).dtype == np.float32
    masked = np.ma.array([[3, 10]], mask=[[False, True]])
    np.testing.assert_array_equal(scaler.transform(masked), [[1, np.nan]])
    with pytest.raises(ss.DataError, match=r"\b3\b.*\b2\b.*scaler\.columns"):
        scaler.transform(np.ones((2, 3)))


@pytest.mark.parametrize("data", [[[1, 2]], np.array(["1"]), 3, "a.parquet"])
def test_unsupported_data_type_raises(data):
    with pytest.raises(ss.UnsupportedError):
        ss.fit(np.eye(2)).transform(data)


def test_inverse_returns_floats_or_original_types(write, tmp_path):
    columns = {
        "int": pa.array([-7, None, 100], pa.int8()),
        "unsigned": pa.array([0, 2**32 - 1, 5], pa.uint32()),
        "half": pa.array(np.array([0.1, 2, 3], np.float16)),
        "single": pa.array([1, 2, 4], pa.float32()),
        "money": [Decimal("19.99"), Decimal("-0.07"), None],
    }
    source = write(columns)
    scaler = ss.scale(source, tmp_path / "out", "minmax", feature_range=(-1, 3), dtype="float64")
    scaler.inverse_transform_files(tmp_path / "out", tmp_path / "floats")
    scaler.inverse_transform_files(tmp_path / "out", tmp_path / "original", dtype="original")
    assert pq.read_table(tmp_path / "original").equals(pq.read_table(source))
    assert pl.read_parquet(tmp_path / "original").equals(pl.read_parquet(source))
    result = pq.read_table(tmp_path / "floats")
    assert result.schema.types == [pa.float64()] * 3 + [pa.float32(), pa.float64()]
    np.testing.assert_allclose(to_float_array(result["money"]), [19.99, -0.07, np.nan])
    with pytest.raises(ss.DataError, match=r"'int'.*dtype"):
        scaler.inverse_transform({"int": 50.0}, columns="int", dtype="original")


def test_scaler_is_immutable_and_picklable():
    scaler = ss.fit(np.eye(3), "quantile")
    scaler.transform(np.ones(3))
    scaler.columns.clear()
    with pytest.raises(AttributeError):
        scaler.columns = []
    assert pickle.loads(pickle.dumps(scaler)) == scaler != ss.fit(np.eye(3))
    assert scaler.columns == ["0", "1", "2"]


@pytest.mark.parametrize("width", [1, 7, 8, 19])
@pytest.mark.parametrize("dtype", ["f8", "f4", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_of_any_width_and_layout(width, dtype, order):
    values = np.random.default_rng(0).normal(np.arange(width), 2, (40_003, width))
    array = np.asarray(values, dtype, order=order)
    exact = array.astype(float)
    actual = ss.fit(array).transform(array)
    np.testing.assert_allclose(actual, (exact - exact.mean(0)) / exact.std(0), rtol=0, atol=1e-6)


def test_dict_rows_accept_any_null_and_arbitrary_other_values():
    scaler = ss.fit(
        [{"x": 1, "s": {"a": 10}, "tags": [1, "a"]}, {"x": 3, "s": {"a": 30}}], columns=["x", "s.a"]
    )
    rows = [
        {"x": pd.NA, "s": None, "tags": [1, "a"]},
        {"x": np.int8(3), "s": {"a": 10, "b": {1, 2}}},
        {"x": 1, "s": {"a": None}},
    ]
    before = repr(rows)
    expected = [rows[0] | {"x": None}, {"x": 1, "s": {"a": -1, "b": {1, 2}}}, rows[2] | {"x": -1}]
    assert scaler.transform(rows) == [*map(scaler.transform, rows)] == expected
    assert repr(rows) == before
    assert scaler.transform([]) == []
    with pytest.raises(ss.ColumnError, match="'x'"):
        scaler.transform([{"s": None}])


def test_pandas_sparse_and_numeric_object_columns_are_scaled(tmp_path):
    frame = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray([0, 2, 0, 2], fill_value=0),
            "object": np.array([1, 3.0, None, pd.NA], object),
            "text": np.array(["1", "2", "3", "4"], object),
        }
    )
    expected = [[-1, 1, -1, 1], [-1, 1, np.nan, np.nan]]
    scaler = ss.scale(frame, tmp_path / "out")
    assert ss.fit(frame).columns == scaler.columns == ["sparse", "object"]
    for result in (scaler.transform(frame), pd.read_parquet(tmp_path / "out")):
        np.testing.assert_array_equal(result[scaler.columns].to_numpy().T, expected)


@pytest.mark.parametrize(
    "series",
    [
        pd.Series([1, 3], ["a", "b"], name="x"),
        pd.Series([1, 3]),
        pl.Series("x", [1, 3]),
        pl.Series([1, 3]),
        pa.array([1, 3]),
        pa.chunked_array([[1], [3]]),
    ],
)
def test_transform_of_series_returns_series(series):
    for scaler in (ss.fit(series), ss.fit(pa.table({"x": [1, 3]})), ss.fit(np.array([1, 3]))):
        result = scaler.transform(series)
        assert type(result).__name__ in (type(series).__name__, "DoubleArray")
        assert np.asarray(result).tolist() == [-1, 1]
        assert getattr(result, "name", None) == getattr(series, "name", None)


def test_pandas_row_series_is_transformed_as_row():
    frame = pd.DataFrame({"x": [1, 3], "y": [5, 7]})
    assert ss.fit(frame, columns="x").transform(frame.iloc[1]).to_dict() == {"x": 1, "y": 7}


def test_mixed_number_classes_form_one_column():
    rows = [{"x": Decimal(1)}, {"x": np.array(3.0)}, {"x": None}]
    assert ss.fit(rows).transform(rows) == [{"x": -1}, {"x": 1}, {"x": None}]
    assert ss.fit(pd.DataFrame({"x": [Decimal(1), 3], "huge": [2**70, 1]})).columns == ["x"]


def test_named_series_selects_its_column():
    frame = pl.DataFrame({"x": [1, 3], "y": [7, 5]})
    scaler = ss.fit(frame)
    assert scaler.inverse_transform(scaler.transform(frame["y"])).to_list() == [7, 5]
    with pytest.raises(ss.ColumnError, match="'x'"):
        scaler.transform(pl.Series("z", [1]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("input_dtype", ["f2", "f4", "f8", "i1", "i4", "i8", "u8"])
def test_affine_fast_path_matches_file_output(write, tmp_path, input_dtype, dtype):
    values = np.random.default_rng(0).uniform(0, 99, 1000).astype(input_dtype)
    table = pa.table({"x": pa.array(values, mask=values > 90)})
    scaler = ss.scale(write(table), tmp_path / "out", dtype=dtype)
    assert scaler.transform(table[3:]).equals(pq.read_table(tmp_path / "out")[3:])
    assert scaler.transform(pa.table({"x": [np.inf]}))["x"].to_pylist() == [np.inf]
    if dtype == "float32":
        with pytest.raises(ss.DataError, match="float32"):
            scaler.transform(pa.table({"x": [1e300]}))


@pytest.mark.parametrize("by", [(), "k"])
def test_null_vectors_are_not_materialized(by):
    rows = 100_000
    width = 512
    vectors = [None] * rows
    for row, value in {5: 1.0, 6: 10.0, 7: 3.0, rows - 2: 30.0}.items():
        vectors[row] = [value] * width
    table = pa.table({"v": vectors, "k": np.arange(rows) % 2})
    ss.fit(table[:9], columns="v", by=by).transform(table[:9])  # excludes one-time allocations
    tracemalloc.start()
    scaler = ss.fit(table, columns="v", by=by, threads=1)
    actual = scaler.transform(table, threads=1)["v"].drop_null().to_pylist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * rows * width / 10
    assert scaler.stats["missing"].to_list() == [rows - 4] * width
    values = np.array([1, 10, 3, 30])
    expected = [-1, -1, 1, 1] if by else (values - values.mean()) / values.std()
    np.testing.assert_allclose(actual, np.repeat(expected, width).reshape(4, width))


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Int64, pl.UInt8])
@pytest.mark.parametrize(
    "build_query",
    [
        lambda query: query,
        lambda query: query.drop_nulls(),
        lambda query: query.filter(pl.col("x") == 49),
        lambda query: query.with_columns(x=pl.lit(49, query.collect_schema()["x"])),
    ],
    ids=["nulls", "no nulls", "one row", "constant"],
)
def test_lazy_affine_step_divides_exactly(engine, dtype, build_query):
    """49 times the reciprocal of 49 is not 1, and polars multiplies by it where it can."""
    frame = pl.DataFrame({"x": pl.Series([*range(50), None], dtype=dtype)})
    scaler = ss.fit(frame, "minmax")
    query = build_query(frame.lazy())
    result = scaler.transform(query).collect(engine=engine)
    assert result.equals(scaler.transform(query.collect()))
    assert result["x"].max() == 1
