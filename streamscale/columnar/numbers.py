"""Conversion between Arrow and NumPy arrays of numbers or booleans.

pyarrow's conversions are not used, because they import pandas, which takes longer than a small job.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray
from pyarrow import types

from streamscale.kernels import floats, row_order
from streamscale.model.array_types import Floats

type Mask = NDArray[np.bool_]

_NUMBER_DTYPE_CODES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPE_BY_TYPE_ID = {
    pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _NUMBER_DTYPE_CODES)
}


def view_as_numpy(array: pa.Array) -> NDArray[Any]:
    """Return a view of a primitive array's data buffer. Null entries have arbitrary values."""
    dtype = _DTYPE_BY_TYPE_ID[array.type.id]
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def wrap_as_arrow(values: NDArray[Any], is_valid: Mask | None = None) -> pa.Array:
    """Return `values` as an Arrow array, without a copy if possible, null where not `is_valid`."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    buffers = [_pack_bitmap(is_valid), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def pack_booleans(values: Mask, is_valid: Mask | None = None) -> pa.Array:
    """Return `values` as an Arrow boolean array that is null where not `is_valid`."""
    buffers = [_pack_bitmap(is_valid), _pack_bitmap(values)]
    return pa.Array.from_buffers(pa.bool_(), len(values), buffers)


def unpack_booleans(array: pa.Array) -> Mask:
    """Return where the boolean `array` is true, which excludes its nulls."""
    if array.null_count == len(array):
        return np.zeros(len(array), bool)
    values = _unpack_bitmap(array, buffer_index=1)
    if array.null_count:
        values &= _unpack_bitmap(array, buffer_index=0)
    return values


def get_validity_mask(array: pa.Array) -> Mask | None:
    """Return where `array` is not null, or None if it has no nulls."""
    if not array.null_count:
        return None
    if types.is_null(array.type):
        return np.zeros(len(array), bool)
    return _unpack_bitmap(array, buffer_index=0)


def allocate_array(*shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return an uninitialized array from Arrow's pool, which avoids the page faults of malloc."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = pa.allocate_buffer(dtype.itemsize * math.prod(shape))
    return np.frombuffer(buffer, dtype).reshape(shape)


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Return `array` without dictionary encoding, if it has any."""
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def to_floats(array: pa.Array) -> Floats:
    """Return a float64 copy of a numeric `array`, with NaN for null."""
    array = decode_dictionary(array)
    length = len(array)
    if array.null_count == length:
        return np.full(length, np.nan)
    values = allocate_array(length)
    if types.is_decimal(array.type):
        width = array.type.byte_width
        data = np.frombuffer(array.buffers()[1], np.uint8, length * width, array.offset * width)
        floats.convert_arrow_decimals(as_readonly(data), width, float(10**array.type.scale), values)
    elif types.is_boolean(array.type):
        values[:] = _unpack_bitmap(array, buffer_index=1)
    else:
        values[:] = view_as_numpy(array)
    if array.null_count:
        validity_bitmap = as_readonly(np.frombuffer(array.buffers()[0], np.uint8))
        row_order.fill_nulls(values, validity_bitmap, array.offset)
    return values


def from_floats(values: Floats, is_valid: Mask | None, arrow_type: pa.DataType) -> pa.Array:
    """Round `values` to `arrow_type`. Raise `ArrowInvalid` if one is outside its range."""
    if types.is_boolean(arrow_type):
        is_number = ~np.isnan(values)
        return pack_booleans(values > 0.5, is_number if is_valid is None else is_valid & is_number)
    if not types.is_floating(arrow_type):
        if types.is_integer(arrow_type):
            values = np.rint(values)
        return wrap_as_arrow(values, is_valid).cast(arrow_type)
    dtype = _DTYPE_BY_TYPE_ID[arrow_type.id]
    if dtype == values.dtype:
        return wrap_as_arrow(values, is_valid)
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
    if arrow_type == pa.float16() and (np.isinf(narrowed) != np.isinf(values)).any():
        raise pa.ArrowInvalid("a value is too large")
    return wrap_as_arrow(narrowed, is_valid)


def as_readonly(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view, so that a kernel is not compiled for writable arrays as well."""
    view = array.view()
    view.setflags(write=False)
    return view


def _pack_bitmap(mask: Mask | None) -> pa.Buffer | None:
    if mask is None:
        return None
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _unpack_bitmap(array: pa.Array, buffer_index: int) -> Mask:
    """Return the bits of one of the buffers of `array`, for the rows of its slice."""
    byte_offset, bit_offset = divmod(array.offset, 8)
    bitmap = np.frombuffer(array.buffers()[buffer_index], np.uint8)[byte_offset:]
    bits = np.unpackbits(bitmap, count=bit_offset + len(array), bitorder="little")
    return bits[bit_offset:].view(bool)
