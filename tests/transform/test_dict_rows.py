"""A single dict row gives what it would give in a table."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss

ROWS = [
    {"price": 1.0, "v": [1.0, 10.0, 5.0], "w": [2.0, 3.0], "name": "a"},
    {"price": 3.0, "v": [3.0, 30.0, 6.0], "w": [5.0, 1.0], "name": "b"},
    {"price": 8.0, "v": [4.0, 70.0, 9.0], "w": [7.0, 4.0], "name": "c"},
]
FEATURES = ["v", "price", "w"]


@pytest.mark.parametrize("sequence_type", [list, tuple, np.array])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", ["standard", "quantile", "log | minmax", "standard | l2", "l1"])
def test_row_with_vectors_matches_table(method, dtype, sequence_type):
    scaler = ss.fit(ROWS, {"v": method, "w": method, "price": "standard"}, dtype=dtype)
    expected = scaler.transform(pa.Table.from_pylist(ROWS)).to_pylist()
    assert [scaler.transform(row | {"v": sequence_type(row["v"])}) for row in ROWS] == expected


def test_normalized_list_may_change_its_length_between_rows():
    scaler = ss.fit(ROWS, "l1", columns="v")
    results = [scaler.transform({"v": values})["v"] for values in ([1, 3], [2], [], [1, 3])]
    assert results == [[0.25, 0.75], [1], [], [0.25, 0.75]]


def test_wrong_vector_lengths_raise_even_if_their_sum_matches():
    scaler = ss.fit(ROWS, columns=FEATURES)
    with pytest.raises(ss.DataError, match=r"'v'|'w'"):
        scaler.transform({"price": 1.0, "v": [1.0, 2.0], "w": [1.0, 2.0, 3.0]})


@pytest.mark.parametrize("name", ["price", "v"])
def test_null_or_absent_feature_is_filled_as_among_other_rows(name):
    scaler = ss.fit(ROWS, "fill(mean) | minmax", columns=FEATURES)
    null_row = ROWS[0] | {name: None}
    absent_row = {key: value for key, value in ROWS[0].items() if key != name}
    expected = scaler.transform([null_row, ROWS[1]])[0]
    assert expected[name] is not None
    for row in (null_row, absent_row):
        assert scaler.transform(row) == expected
        assert scaler.transform([row, row]) == [expected, expected]
        assert scaler.transform([row, ROWS[1]])[0] == expected


@pytest.mark.parametrize("key", ["Price", "prise", "price_in_dollars"])
def test_misspelled_feature_is_not_filled(key):
    scaler = ss.fit(ROWS, "fill(mean) | minmax", columns=FEATURES)
    with pytest.raises(ss.ColumnError, match="'price'"):
        scaler.transform({key: 1.0, "v": None, "w": None})


def test_absent_label_and_group_key_are_not_filled():
    rows = [{"k": "a", "x": 1, "y": 0}, {"k": "a", "x": 3, "y": 4}]
    method = {"x": "fill(0) | standard", "y": "fill(0) | standard"}
    scaler = ss.fit(rows, method, label="y", by="k", on_unseen="global")
    assert scaler.transform({"k": "a", "x": 3}) == {"k": "a", "x": 1}
    with pytest.raises(ss.ColumnError, match="'k'"):
        scaler.transform({"x": 3})


def test_pandas_index_level_is_never_scaled():
    frame = pa.table({"x": [1.0, 3], "y": [2.0, 4]}).to_pandas()
    with pytest.raises(ss.ColumnError, match="'y'"):
        ss.fit(frame).transform(frame.set_index("y"))
