"""The PyTorch module gives the results of `transform` and `inverse_transform`."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.interop.exports import cases
from tests.interop.exports.cases import assert_close, build_matrix

torch = pytest.importorskip("torch")

FORWARD_CASES = {
    **cases.SCALARS,
    **{f"by {name}": case for name, case in cases.GROUPS.items()},
    **{f"vector {name}": case for name, case in cases.VECTORS.items()},
    "grouped vectors": cases.GROUPED_VECTORS,
}
SMOOTH_METHODS = [
    "standard",
    "minmax(-0.3, 0.1)",
    "asinh | squash(3)",
    "affine(-20, 1) | log",
    "affine(0, 20) | log1p",
    "affine(-20, 1) | boxcox",
    "power",
]
TRAIN = np.random.default_rng(0).normal([1, -3, 0], [2, 1, 1], (50, 3))
MIXED_METHOD = {"0": "fill(0) | asinh | standard", "1": "quantile(normal)", "2": "power"}
SHOPS = pl.DataFrame({"shop": list("aabb"), "x": [0.0, 2.0, 10.0, 30.0], "y": [0.0, 4.0, 5.0, 7.0]})


def find_groups(case, table):
    return case.scaler.find_group_indices(table) if "by" in case.options else None


@pytest.mark.parametrize("case", FORWARD_CASES.values(), ids=FORWARD_CASES)
def test_forward_matches_transform(case):
    names = case.scaler.columns
    features = torch.tensor(build_matrix(case.test, names))
    actual = case.scaler.to_torch(dtype="float64")(features, find_groups(case, case.test))
    expected = case.scaler.transform(case.test, dtype="float64")
    assert_close(actual.numpy(), build_matrix(expected, names))


@pytest.mark.parametrize("case", cases.INVERSES.values(), ids=cases.INVERSES)
def test_inverse_matches_inverse_transform(case):
    names = case.scaler.columns
    scaled = torch.tensor(build_matrix(case.scaled, names))
    actual = case.scaler.to_torch(clip=case.clip).inverse(scaled, find_groups(case, case.scaled))
    assert_close(actual.numpy(), build_matrix(case.expected, names))


@pytest.mark.parametrize("case", cases.NORMS.values(), ids=cases.NORMS)
def test_single_ragged_column_spans_the_last_axis(case):
    rows = [[3, -4, 1], [0, 0, 0], [1e200, 1e200, 0], [9, np.nan, 2], [np.inf, 1, 2]]
    expected = case.scaler.transform(pa.table({"v": rows}))["v"].to_pylist()
    assert_close(case.scaler.to_torch()(torch.tensor(np.array(rows))).numpy(), expected)


@pytest.mark.parametrize("method", [*SMOOTH_METHODS, "l2", "quantile(normal, n=9)"])
def test_gradients_match_finite_differences(method):
    module = ss.fit(TRAIN, method).to_torch()
    x = torch.tensor(np.vstack([TRAIN[:3] * 0.9, [0, -3, 0]]), requires_grad=True)
    assert torch.autograd.gradcheck(module, x)
    if method != "l2":
        assert torch.autograd.gradcheck(module.inverse, module(x).detach().requires_grad_())


def test_gradient_at_the_training_maximum_is_the_slope():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    ss.fit(np.array([0.0, 4.0]), "minmax(-0.3, 0.1)").to_torch()(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.1, 0.1])


def test_power_gradient_is_accurate_far_from_zero():
    train = 1e6 + np.random.default_rng(0).lognormal(9, 1, 200)
    x = torch.tensor(train[:5], requires_grad=True)
    assert torch.autograd.gradcheck(ss.fit(train, "power").to_torch(), x, eps=1e-2, atol=0)


@pytest.mark.parametrize("method", ["l2", "l1", "power | fill(0)", "quantile", "log1p | fill(0)"])
def test_missing_values_and_zero_rows_leave_gradients_finite(method):
    x = torch.tensor([[0.0, 0.0, 0.0], [1.0, np.nan, 2.0]], requires_grad=True)
    ss.fit(np.abs(TRAIN), method).to_torch()(x).nansum().backward()
    assert x.grad.isfinite().all()


def test_leading_axes_and_feature_axis():
    x = torch.tensor(TRAIN[:24])
    module = ss.fit(TRAIN, MIXED_METHOD).to_torch()
    assert torch.equal(module(x.reshape(2, 3, 4, 3)), module(x).reshape(2, 3, 4, 3))
    assert_close(module(x[0]).numpy(), module(x)[0].numpy())
    assert module(x[:0]).shape == (0, 3)

    images = np.random.default_rng(0).integers(0, 256, (5, 3, 4, 3), np.uint8)
    mean = images.mean((0, 2, 3), keepdims=True)
    expected = (images - mean) / images.std((0, 2, 3), keepdims=True)
    actual = ss.fit(images, axis=1).to_torch()(torch.tensor(images))
    torch.testing.assert_close(actual, torch.tensor(expected).float())


def test_label_inverts_predictions_of_any_shape():
    scaler = ss.fit(SHOPS, {"y": "standard"}, label="y", by="shop")
    module = scaler.to_torch(columns="y")
    groups = scaler.find_group_indices(["b", "a"])
    assert module.inverse(torch.ones(2), groups).tolist() == [7, 4]
    assert module.inverse(torch.ones(2, 3), groups).tolist() == [[7] * 3, [4] * 3]
    assert scaler.to_torch()(torch.tensor([[30.0], [0.0]]), groups).tolist() == [[1], [-1]]


def test_group_index_applies_to_a_whole_sequence():
    scaler = ss.fit(SHOPS, "minmax", by="shop", on_unseen="global")
    groups = torch.as_tensor(scaler.find_group_indices({"shop": ["b", "new"]}))
    assert groups.tolist() == [1, -1]
    actual = scaler.to_torch()(torch.tensor([30.0, 7.0]).expand(2, 2, 2), groups)
    assert (actual == 1).all()


def test_group_indices_accept_each_kind_of_keys():
    table = pl.DataFrame({"k": [7, 7, 3, 3], "x": [0.0, 1, 2, 5]})
    scaler = ss.fit(table, by="k")
    expected = [scaler.group_stats["k"].to_list().index(key) for key in ("7", "7", "3", "3")]
    keys = table["k"]
    for data in (table, table.to_pandas(), table.to_dicts(), keys, keys.to_list(), keys.to_torch()):
        assert scaler.find_group_indices(data).tolist() == expected
    assert scaler.find_group_indices({"k": 3}).tolist() == expected[2]
    assert scaler.find_group_indices([]).tolist() == []
    with pytest.raises(ss.DataError, match="k='4'"):
        scaler.find_group_indices([4])
    with pytest.raises(ss.ColumnError, match="'k'"):
        scaler.find_group_indices({"x": [1.0]})


@pytest.mark.parametrize(
    ("x", "groups", "error_type", "message"),
    [
        (torch.ones(2, 3), [0, 1], ss.DataError, "shape"),
        (np.ones((2, 2)), [0, 1], ss.UnsupportedError, "tensor"),
        (torch.ones(2, 2), None, ss.OptionError, "groups"),
        (torch.ones(2, 2), [0, 1, 1], ss.DataError, "groups"),
        (torch.ones(2, 2), [0.0, 1.0], ss.DataError, "groups"),
        (torch.ones(2, 2), [0, 2], RuntimeError, "groups"),
        (torch.ones(2, 2), [0, -1], RuntimeError, "groups"),
    ],
)
def test_invalid_input_raises(x, groups, error_type, message):
    with pytest.raises(error_type, match=message):
        ss.fit(SHOPS, by="shop").to_torch()(x, groups)


@pytest.mark.parametrize("operation", cases.OUTSIDE)
def test_value_outside_domain_raises(operation):
    with pytest.raises(RuntimeError, match=f"{operation} needs values above"):
        cases.OUTSIDE[operation].scaler.to_torch()(torch.tensor([2.0, -1.0]))


def test_unsupported_scalers_are_rejected():
    with pytest.raises(ss.OptionError, match="over="):
        ss.fit(SHOPS, "rank(over=shop)").to_torch()
    with pytest.raises(ss.OptionError, match="l2"):
        ss.fit(TRAIN, "l2").to_torch().inverse(torch.ones(3))
    with pytest.raises(ss.OptionError, match="compute_dtype"):
        ss.fit(TRAIN, "quantile").to_torch(compute_dtype="float32")


@pytest.mark.parametrize("columns", [["x", "y"], ["y"]])
def test_indicators_follow_the_features(columns):
    method = {"x": "standard", "y": "fill(mean, indicator=True) | standard"}
    scaler = ss.fit(SHOPS, method, missing_values=-999.9)
    module = scaler.to_torch(columns=columns)
    features = np.array([[1, -999.9], [2, np.nan], [3, 5]], np.float32)[:, -len(columns) :]
    scaled = module(torch.tensor(features))
    assert scaled[:, -1].tolist() == [1, 1, 0]
    assert_close(scaled.numpy(), scaler.transform(features, columns=columns), pa.float32())
    assert module.inverse(scaled)[:, -1].tolist() == pytest.approx([4, 4, 5])


@pytest.mark.parametrize("compute_dtype", ["float32", "float64"])
def test_large_offset_is_accurate_in_float32_and_after_casts(compute_dtype):
    train = 16_000_000 + np.array([0.0, 1, 1, 3, 6])
    expected = torch.tensor((train - train.mean()) / train.std())
    x = torch.tensor(train).float()
    module = ss.fit(train).to_torch(compute_dtype=compute_dtype)
    torch.testing.assert_close(module(x), expected.float())

    model = torch.nn.Sequential(module)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        scaled = model.to(dtype)(x)
        torch.testing.assert_close(scaled, expected.to(dtype))
        assert torch.equal(module.inverse(scaled), x)


def test_autocast_does_not_round_the_input():
    module = ss.fit(TRAIN + 1e5, MIXED_METHOD).to_torch()
    x = torch.tensor(TRAIN + 1e5).float()
    with torch.autocast("cpu", torch.bfloat16):
        actual = module(x)
    assert torch.equal(actual, module(x))


def test_buffers_that_were_cast_directly_raise():
    module = ss.fit(TRAIN).to_torch()
    for buffer in module.buffers():
        buffer.data = buffer.half()
    with pytest.raises(ss.OptionError, match="mixed precision"):
        module(torch.ones(3))


@pytest.mark.parametrize("method", ["standard", MIXED_METHOD])
def test_state_dict_holds_every_statistic(method):
    trained = ss.fit(TRAIN, method).to_torch()
    module = ss.fit(np.arange(50.0)[:, None].repeat(3, 1), method).to_torch()
    module.to("meta").to_empty(device="cpu").load_state_dict(trained.state_dict())
    x = torch.tensor(TRAIN)
    assert not list(module.parameters())
    for restored in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(restored(x), trained(x))
        assert torch.equal(restored.inverse(x), trained.inverse(x))


def test_module_runs_on_the_meta_device():
    method = {"x": "log1p | quantile", "y": "power"}
    module = ss.fit(SHOPS, method, by="shop", missing_values=-1).to_torch().to("meta")
    x = torch.empty(5, 7, 2, device="meta")
    groups = torch.empty(5, dtype=torch.int64, device="meta")
    result = module.inverse(module(x, groups), groups)
    assert (result.device.type, result.shape, result.dtype) == ("meta", x.shape, x.dtype)


def test_operation_count_is_independent_of_column_count():
    def count_operations(width):
        module = ss.fit(np.random.default_rng(0).normal(size=(9, width)), "minmax").to_torch()
        return len(torch.export.export(module, (torch.ones(2, width),)).graph.nodes)

    assert count_operations(1000) == count_operations(2)


def test_module_compiles_to_one_graph():
    scaler = ss.fit(SHOPS, {"x": "log1p | standard", "y": "quantile"}, by="shop")
    module = scaler.to_torch()
    x = torch.tensor([[1.0, 3.0], [20.0, 6.0]], requires_grad=True)

    def round_trip(x, groups):
        return module.inverse(module(x, groups), groups)

    result = torch.compile(round_trip, backend="aot_eager", fullgraph=True)(x, torch.tensor([0, 1]))
    torch.testing.assert_close(result, x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], torch.ones(2, 2))


def test_exported_program_runs_without_streamscale(tmp_path):
    module = ss.fit(SHOPS, {"x": "log1p | minmax", "y": "quantile"}, by="shop").to_torch()
    example = (torch.ones(3, 2), torch.zeros(3, dtype=torch.int64))
    rows = {0: torch.export.Dim("rows")}
    for name, transform in {"forward": module, "inverse": module.inverse}.items():
        program = torch.export.export(transform, example, dynamic_shapes=(rows, rows))
        torch.export.save(program, tmp_path / f"{name}.pt2")
    code = """
import sys, torch
sys.modules["streamscale"] = None
groups = torch.tensor([1, 0])
scaled = torch.export.load("forward.pt2").module()(torch.tensor([[30.0, 6], [0, 1]]), groups)
print(scaled.tolist(), torch.export.load("inverse.pt2").module()(scaled, groups).tolist())
"""
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert stdout.strip() == "[[1.0, 0.5], [0.0, 0.25]] [[30.0, 6.0], [0.0, 1.0]]"


def test_errors_for_group_keys_of_windows_name_the_remedy():
    scaler = ss.fit(pa.table({"shop": ["a", "a"], "x": [0.0, 2.0]}), by="shop")
    predictions = torch.tensor([[-1.0, 1.0]])
    with pytest.raises(ss.DataError, match="find_group_indices"):
        scaler.to_torch().inverse(predictions, ["a"])
    with pytest.raises(ss.DataError, match="first value"):
        scaler.find_group_indices({"shop": [["a", "a"]]})
    batch = {"shop": ["a"], "x": predictions}
    with pytest.raises(ss.DataError, match=r"columns=\{'x': 'x'\}"):
        scaler.inverse_transform(batch)
    assert scaler.inverse_transform(batch, columns={"x": "x"})["x"].tolist() == [[0, 2]]
