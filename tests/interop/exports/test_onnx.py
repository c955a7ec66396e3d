"""The ONNX export gives the results of `transform`."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.errors import OptionError
from tests.interop.exports import cases
from tests.interop.exports.cases import assert_close, build_matrix


def run_model(model, features):
    onnx.checker.check_model(model, full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {model.graph.input[0].name: features})[0]


@pytest.mark.parametrize("case", cases.SCALARS.values(), ids=cases.SCALARS)
def test_graph_matches_transform(case):
    names = case.scaler.columns
    features = build_matrix(case.test, names)
    actual = run_model(case.scaler.to_onnx(), features)
    assert actual.dtype == case.scaler.transform(features).dtype
    for values, name in zip(actual.T, names, strict=True):
        expected = case.expected[name]
        assert_close(values, expected.to_pylist(), expected.type)


@pytest.mark.parametrize("case", cases.VECTORS.values(), ids=cases.VECTORS)
def test_vector_has_one_matrix_column_per_position(case):
    features = np.array([[1, 10], [3, np.nan], [9999, 80]])
    assert_close(run_model(case.scaler.to_onnx(), features), case.scaler.transform(features))


@pytest.mark.parametrize("case", cases.NORMS.values(), ids=cases.NORMS)
def test_single_ragged_column_spans_the_matrix(case):
    rows = [[3, -4, 1], [0, 0, 0], [1e200, 1e200, 0], [9, np.nan, 2], [np.inf, 1, 2]]
    expected = case.scaler.transform(pa.table({"v": rows}))["v"].to_pylist()
    assert_close(run_model(case.scaler.to_onnx(), np.array(rows)), expected)


def test_float32_scaler_has_float32_input_and_output():
    features = np.array([[16777114], [16777215]], np.float32)
    actual = run_model(ss.fit(features).to_onnx(), features)
    assert (actual.dtype, actual.tolist()) == (np.float32, [[-1], [1]])


def test_options_select_columns_and_types():
    scaler = cases.SCALARS["sentinels"].scaler
    model = scaler.to_onnx(columns="double", input_type=np.float32, dtype="float32")
    assert [model.graph.input[0].name, model.graph.output[0].name] == ["features", "scaled"]
    actual = run_model(model, np.array([[-999.9], [1.5]], np.float32))
    assert actual.dtype == np.float32
    assert_close(actual, [[np.nan], [0]])
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["columns"]) == ["double"]
    with pytest.raises(OptionError, match="input_type"):
        scaler.to_onnx(input_type="int64")


def test_node_count_is_independent_of_column_count():
    data = np.random.default_rng(0).normal(size=(9, 300))
    narrow_graph = ss.fit(data[:, :2]).to_onnx().graph
    wide_graph = ss.fit(data).to_onnx().graph
    assert len(narrow_graph.node) == len(wide_graph.node)


def test_groups_and_ragged_column_among_others_are_rejected():
    with pytest.raises(OptionError, match="groups"):
        cases.UNSEEN.scaler.to_onnx()
    scaler = ss.fit(pa.table({"v": [[1.0]], "x": [1]}), method={"v": "l2"})
    with pytest.raises(OptionError, match=r"l2 .*'v'"):
        scaler.to_onnx()


@pytest.mark.parametrize("operation", cases.OUTSIDE)
def test_value_outside_domain_raises(operation):
    with pytest.raises(Exception, match=f"{operation} needs values above"):
        run_model(cases.OUTSIDE[operation].scaler.to_onnx(), np.array([[2.0], [-1.0]]))


def test_matrix_columns_follow_the_columns_option():
    table = pa.table({"a": [0, 2], "y": [0, 9], "b": [0, 20]})
    scaler = ss.fit(table, {"y": "minmax"}, columns=["b", "a"], label="y")
    features = np.array([[30.0, 1.0]])
    assert run_model(scaler.to_onnx(), features).tolist() == [[2, 0]]
    assert scaler.to_sklearn().transform(pa.table({"b": [30], "a": [1]})).tolist() == [[2, 0]]


@pytest.mark.parametrize("method", ["power", "asinh | standard"])
def test_constant_column_has_rank_zero_after_inexact_operation(method):
    features = np.tile([-7.3, 3.0, 1234.5, 7e8], (5, 1))
    scaler = ss.fit(features, f"{method} | quantile")
    assert not scaler.transform(features).any()
    assert not run_model(scaler.to_onnx(), features).any()
    assert run_model(scaler.to_onnx(), features + 0.001).all()
