"""A PyTorch tensor comes back as a tensor on the same device, alone or in a dict."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss

torch = pytest.importorskip("torch")

TRAIN = pa.table({"robot": [1, 1], "speed": [0.0, 4e5], "joints": [[0.0, 1.0], [2.0, 5.0]]})
FEATURES = ["speed", "joints"]


@pytest.mark.parametrize(
    ("dtype", "scaled_dtype", "restored_dtype"),
    [
        (torch.float64, torch.float64, torch.float64),
        (torch.float32, torch.float32, torch.float32),
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.uint8, torch.float32, torch.float32),
    ],
)
def test_result_has_the_type_of_the_tensor(dtype, scaled_dtype, restored_dtype):
    scaler = ss.fit(TRAIN, columns=FEATURES)
    x = torch.tensor([[0, 2, 4]], dtype=dtype)
    scaled = scaler.transform(x)
    torch.testing.assert_close(scaled, torch.tensor([[-1, 1, 0.5]], dtype=scaled_dtype))
    torch.testing.assert_close(scaler.inverse_transform(scaled), x.to(restored_dtype))
    assert scaler.transform(x, dtype=torch.float64).dtype == torch.float64


def test_result_stays_on_the_meta_device():
    scaler = ss.fit(TRAIN, columns=FEATURES)
    result = scaler.transform(torch.empty(7, 3, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (7, 3))
    batch = {"speed": torch.empty(7, device="meta"), "joints": torch.empty(7, 2, device="meta")}
    assert scaler.transform(batch)["joints"].device.type == "meta"


def test_tensor_fills_out():
    out = np.empty(3)
    assert ss.fit(TRAIN, columns=FEATURES).transform(torch.tensor([0, 2, 4]), out=out) is out
    assert out.tolist() == [-1, 1, 0.5]


@pytest.mark.parametrize("by", [None, "robot"])
@pytest.mark.parametrize("leading_shape", [(), (1,), (2,)])
def test_row_or_batch_of_tensors(by, leading_shape):
    method = {"speed": "standard", "joints": "fill(0, indicator=True) | standard"}
    scaler = ss.fit(TRAIN, method, columns=FEATURES, by=by)
    data = {
        "robot": torch.ones(leading_shape, dtype=torch.int64),
        "speed": torch.zeros(leading_shape, dtype=torch.float64),
        "joints": torch.tensor([np.nan, 4]).expand(*leading_shape, 2),
    }
    result = scaler.transform(data)
    expected = {
        "robot": data["robot"],
        "speed": torch.full(leading_shape, -1, dtype=torch.float64),
        "joints": torch.tensor([-1, 0.5]).expand(*leading_shape, 2),
        "joints_missing": torch.tensor([1, 0], dtype=torch.int8).expand(*leading_shape, 2),
    }
    torch.testing.assert_close(result, expected)
    assert result["robot"] is data["robot"]


def test_gradient_is_never_dropped_silently():
    scaler = ss.fit(TRAIN, columns="speed")
    x = torch.zeros(2, requires_grad=True)
    for data in (x, {"speed": x}, {"speed": x[0]}):
        with pytest.raises(ss.UnsupportedError, match="to_torch"):
            scaler.transform(data)
    with torch.no_grad():
        assert scaler.transform(x).tolist() == [-1, -1]


def test_sparse_tensor_is_rejected():
    with pytest.raises(ss.UnsupportedError, match="sparse"):
        ss.fit(TRAIN, columns=FEATURES).transform(torch.eye(3).to_sparse())
