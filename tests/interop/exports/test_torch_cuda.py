"""Modules and tensors on a CUDA device. This file needs only NumPy, pyarrow, PyTorch and pytest."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

DEVICE = "cuda"
VALUES = np.random.default_rng(0).lognormal([0, 3], 1, (200, 2))
TABLE = pa.table({"shop": np.arange(200) % 4, "x": VALUES[:, 0], "y": VALUES[:, 1]})
INVERTIBLE_METHODS = [
    "standard",
    "log | minmax(-1, 1)",
    "fill(0) | log1p | robust | squash(9)",
    "asinh",
    "quantile(normal, n=20)",
    "power",
    "boxcox",
]


def build_matrix(table):
    return torch.tensor(np.column_stack([table["x"], table["y"]]), device=DEVICE)


@pytest.mark.parametrize("method", [*INVERTIBLE_METHODS, "standard | l2"])
def test_module_matches_transform(method):
    scaler = ss.fit(TABLE, method, by="shop", missing_values=-1)
    module = scaler.to_torch().to(DEVICE)
    groups = scaler.find_group_indices(TABLE)
    x = build_matrix(TABLE).requires_grad_()
    scaled = module(x, groups)
    torch.testing.assert_close(scaled, build_matrix(scaler.transform(TABLE)), rtol=1e-9, atol=1e-9)
    assert torch.autograd.grad(scaled.sum(), x)[0].isfinite().all()
    if method in INVERTIBLE_METHODS:
        torch.testing.assert_close(module.inverse(scaled, groups), x, rtol=1e-7, atol=1e-7)


def test_half_precision_model_keeps_a_large_offset():
    train = 16_000_000 + np.array([0.0, 1, 1, 3, 6])
    expected = torch.tensor((train - train.mean()) / train.std(), device=DEVICE)
    x = torch.tensor(train, device=DEVICE).float()
    module = ss.fit(train).to_torch().to(DEVICE)
    with torch.autocast(DEVICE):
        torch.testing.assert_close(module(x), expected.float())
    torch.testing.assert_close(module.to(DEVICE, torch.float16)(x), expected.half())


def test_compiled_and_exported_modules_match():
    module = ss.fit(VALUES, {"0": "log | standard", "1": "quantile(normal)"}).to_torch().to(DEVICE)
    x = build_matrix(TABLE).float()
    torch.testing.assert_close(torch.compile(module, fullgraph=True)(x), module(x))
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))


def test_transform_returns_tensors_on_the_device():
    scaler = ss.fit(TABLE, columns=["x", "y"])
    x = build_matrix(TABLE)
    expected = (x - x.mean(0)) / x.std(0, correction=0)
    torch.testing.assert_close(scaler.transform(x), expected)
    torch.testing.assert_close(scaler.transform({"x": x[:, 0], "y": x[:, 1]})["y"], expected[:, 1])
