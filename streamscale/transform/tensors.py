"""PyTorch tensors as input and output. Import this module only once a tensor has been seen."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamscale.errors import UnsupportedError

_NUMPY_FLOAT_TYPES = (torch.float16, torch.float32, torch.float64)


def select_result_dtype(dtype: torch.dtype, is_inverse: bool) -> torch.dtype:
    """Return the default type of the results for an input of `dtype`.

    Values in original units may exceed the range and precision of a 16-bit float.
    """
    if not dtype.is_floating_point:
        return torch.float32
    return torch.promote_types(dtype, torch.float32) if is_inverse else dtype


def select_dtype_option(tensors: Iterable[Tensor], is_inverse: bool) -> str:
    """Return the value of the option `dtype` that holds the results for each of `tensors`."""
    dtypes = {select_result_dtype(tensor.dtype, is_inverse) for tensor in tensors}
    if dtypes == {torch.float16}:
        return "float16"
    return "float64" if torch.float64 in dtypes else "float32"


def convert_to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Return the values of `tensor`, which are copied only if NumPy cannot view them."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            "transform and inverse_transform are not differentiable, and the tensor requires a "
            "gradient; use scaler.to_torch(), or pass tensor.detach()"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("cannot scale a sparse, nested or quantized tensor; make it dense")
    if tensor.is_meta:  # it has a shape and no values, like its result
        return np.broadcast_to(np.nan, tensor.shape)
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOAT_TYPES:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def convert_from_numpy(
    result: NDArray[Any], tensor: Tensor, *, is_inverse: bool, has_dtype_option: bool
) -> Tensor:
    """Return the `result` for `tensor` on its device. Without the option, floats get its type."""
    result_tensor = torch.from_numpy(result)
    if result_tensor.is_floating_point() and not has_dtype_option:
        result_tensor = result_tensor.to(select_result_dtype(tensor.dtype, is_inverse))
    return result_tensor.to(tensor.device)
