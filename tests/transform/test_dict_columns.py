"""A dict of columns gives what a table would give, in the containers that it came in."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss

COLUMNS = {
    "shop": ["a", "a", "b", "b"],
    "count": [0, 4, 10, 30],
    "joints": [[0.0, 1.0], [2.0, 5.0], [1.0, 0.0], [3.0, 8.0]],
}
EXPECTED = COLUMNS | {"count": [-1.0, 1.0] * 2, "joints": [[-1.0, -1.0], [1.0, 1.0]] * 2}


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(pa.table(COLUMNS), columns=["count", "joints"], by="shop")


@pytest.fixture
def dataset():
    return pytest.importorskip("datasets").Dataset.from_dict(COLUMNS)


@pytest.mark.parametrize(
    ("convert", "to_list"),
    [
        (list, list),
        (tuple, list),
        (np.array, np.ndarray.tolist),
        (pl.Series, pl.Series.to_list),
        (pa.array, pa.Array.to_pylist),
        (lambda values: pa.array(values).to_pandas(), lambda series: pa.array(series).to_pylist()),
    ],
)
def test_each_column_keeps_its_container(scaler, convert, to_list):
    data = {name: convert(values) for name, values in COLUMNS.items()}
    result = scaler.transform(data)
    assert {name: to_list(column) for name, column in result.items()} == EXPECTED
    assert type(result["joints"]) is type(data["joints"])
    assert result["shop"] is data["shop"]
    assert to_list(data["count"]) == COLUMNS["count"]
    assert to_list(scaler.inverse_transform(result)["joints"]) == COLUMNS["joints"]


@pytest.mark.parametrize("row_count", [0, 1, 2])
@pytest.mark.parametrize("convert", [list, np.array])
def test_short_batch_is_not_taken_for_a_row(convert, row_count):
    scaler = ss.fit(pa.table({"x": [0, 2], "y": [0, 4]}))
    result = scaler.transform({"x": convert([2] * row_count), "y": convert([0] * row_count)})
    assert [list(result["x"]), list(result["y"])] == [[1] * row_count, [-1] * row_count]


def test_vectors_alone_are_a_row_or_a_batch_by_their_rank():
    scaler = ss.fit(pa.table({"v": [[0.0, 0.0], [2.0, 4.0]]}), {"v": "fill(0) | minmax"})
    assert scaler.transform({"v": np.array([1.0, 1.0])}) == {"v": [0.5, 0.25]}
    assert scaler.transform({"v": [None, None]}) == {"v": [0, 0]}
    assert scaler.transform({"v": [None]}) == {"v": [[0, 0]]}
    assert scaler.transform({"v": [None, [1, 1]]}) == {"v": [[0, 0], [0.5, 0.25]]}
    sequences = scaler.transform({"v": np.ones((2, 3, 2))})["v"]
    np.testing.assert_array_equal(sequences, np.broadcast_to([0.5, 0.25], (2, 3, 2)))


def test_row_with_a_scalar_key_keeps_its_matrix(scaler):
    row = {"shop": "a", "count": 4, "joints": COLUMNS["joints"][:2]}
    assert scaler.transform(row) == row | {"count": 1, "joints": EXPECTED["joints"][:2]}


def test_missing_values_and_indicators():
    method = {"x": "minmax", "y": "fill(0, indicator=True) | minmax"}
    scaler = ss.fit(pa.table({"x": [0, 2], "y": [0, 4]}), method, missing_values=-1)
    result = scaler.transform({"x": [-1, None, 1], "y": np.ma.array([-1, 4, 4], mask=[0, 1, 0])})
    assert result["x"] == [None, None, 0.5]
    assert [result["y"].tolist(), result["y_missing"].tolist()] == [[0, 0, 1], [1, 1, 0]]


def test_struct_fields_in_rows_or_in_nested_columns():
    structs = [{"n": 0.0, "tag": "a"}, {"n": 4.0, "tag": "b"}]
    scaler = ss.fit(pa.table({"s": structs}), "minmax", columns="s.n")
    assert scaler.transform({"s": structs}) == {"s": [structs[0], {"n": 1, "tag": "b"}]}
    nested = {"s": {"n": [0, 2]}}
    assert scaler.transform(nested) == {"s": {"n": [0, 0.5]}}
    assert nested == {"s": {"n": [0, 2]}}


def test_cross_sections_are_rejected():
    scaler = ss.fit(pa.table(COLUMNS), "rank(over=shop)", columns="count")
    with pytest.raises(ss.OptionError, match="over="):  # a loader's batch has partial groups
        scaler.transform(COLUMNS)


def test_invalid_columns_raise(scaler):
    with pytest.raises(ss.DataError, match="equal lengths"):
        scaler.transform(COLUMNS | {"count": [1]})
    with pytest.raises(ss.DataError, match="'count'"):
        scaler.transform(COLUMNS | {"count": list("abcd")})
    with pytest.raises(ss.ColumnError, match="'Count'"):
        scaler.transform({name.replace("count", "Count"): COLUMNS[name] for name in COLUMNS})


@pytest.mark.parametrize("format_name", [None, "numpy", "torch"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_hugging_face_map(scaler, dataset, format_name, batch_size):
    if format_name:
        pytest.importorskip(format_name)
    dataset = dataset.with_format(format_name)
    assert dataset.map(scaler.transform, batched=True, batch_size=batch_size).to_dict() == EXPECTED


def test_hugging_face_map_of_integers_whose_first_results_are_integers():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [0, 4, 1, 3]})
    scaler = ss.fit(dataset.data.table, "minmax")
    scaled = dataset.map(scaler.transform, batched=True, batch_size=2, try_original_type=False)
    assert scaled.to_dict() == {"x": [0, 1, 0.25, 0.75]}


def test_hugging_face_with_transform(scaler, dataset):
    dataset = dataset.with_transform(scaler.transform)
    assert dataset[:] == EXPECTED
    assert dataset[1] == {name: values[1] for name, values in EXPECTED.items()}
