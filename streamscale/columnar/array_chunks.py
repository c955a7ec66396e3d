"""Chunked access to any object with a shape, a dtype and slicing, a few MB at a time."""

import math
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.array_pickling import make_picklable
from streamscale.columnar.numbers import allocate_array
from streamscale.errors import UnsupportedError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.type_checks import is_instance
from streamscale.tuning import get_tuning

type ArrayChunk = tuple[slice, ...]
"""The region of an array that is read at once: a slice for each axis."""

_MIN_CHUNK_ROWS = 64  # each feature of a chunk has a fixed cost

_array_io_lock = threading.Lock()  # netCDF, for example, crashes if two threads call it


@fast_dataclass
class ArrayAdapter:
    """A uniform interface to NumPy, HDF5, Zarr, Dask, xarray and similar arrays."""

    data: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    """The numeric dtype that values are treated as, which may differ from `data.dtype`."""
    chunk_shape: tuple[int, ...]
    """The shape of its storage chunks; all ones if it has none."""
    axis_order: tuple[int, ...]
    """Its axes, from the outermost in memory to the innermost."""
    is_thread_safe: bool = True

    @classmethod
    def from_array(cls, data: Any) -> ArrayAdapter:
        data = _unwrap_array(data)
        shape = tuple(map(int, data.shape))
        stored_dtype = data.dtype
        if not isinstance(stored_dtype, np.dtype):
            stored_dtype = np.asarray(data[:0]).dtype
        dtype = get_numeric_dtype(stored_dtype)
        if is_instance(data, "numpy.ma", "MaskedArray") and dtype.kind != "f":
            dtype = np.dtype(np.float64)  # masked values are read as NaN

        is_numpy = isinstance(data, np.ndarray)
        axis_order = list(range(len(shape)))
        if is_numpy:
            axis_order.sort(key=lambda axis: -abs(data.strides[axis]))
        return cls(
            data=data,
            shape=shape,
            dtype=dtype,
            chunk_shape=_get_chunk_shape(data, "read_chunk_sizes"),
            axis_order=tuple(axis_order),
            is_thread_safe=is_numpy or is_instance(data, "zarr", "Array"),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"data": make_picklable(self.data)}

    @property
    def full_chunk(self) -> ArrayChunk:
        """The chunk that covers the entire array."""
        return tuple(slice(0, length) for length in self.shape)

    @property
    def write_chunk_shape(self) -> tuple[int, ...]:
        """The shape of the unit of writing: a shard if the array has any, or a storage chunk."""
        return _get_chunk_shape(self.data, "write_chunk_sizes")

    def read(self, chunk: ArrayChunk) -> NDArray[Any]:
        """Return the values of `chunk`, with NaN for masked values."""
        with self._get_lock():
            values = np.asanyarray(self.data[chunk])
        if is_instance(values, "numpy.ma", "MaskedArray"):
            float_dtype = np.result_type(values, np.float16)
            values = np.ma.filled(values.astype(float_dtype), np.nan)
        return np.asarray(values)

    def write(self, chunk: ArrayChunk, values: NDArray[Any]) -> None:
        with self._get_lock():
            self.data[chunk] = values

    def iter_chunks(
        self, region: ArrayChunk, feature_axis: int | None, unsplit_axes: Collection[int] = ()
    ) -> Iterator[ArrayChunk]:
        """Yield chunks that cover `region` in memory order. Each spans all of `unsplit_axes`."""
        lengths = [max(bounds.stop - bounds.start, 1) for bounds in region]
        steps = self._compute_chunk_steps(lengths, feature_axis, unsplit_axes)
        slices_by_axis = [_split_slice(region[axis], steps[axis]) for axis in self.axis_order]
        inverse_order = _invert_permutation(self.axis_order)
        for slices in product(*slices_by_axis):
            yield tuple(slices[index] for index in inverse_order)

    def reshape_to_3d(self, values: NDArray[Any], feature_axis: int | None) -> NDArray[Any]:
        """Reshape a chunk's `values` to (outer axes, features, inner axes), in memory order."""
        values = values.transpose(self.axis_order)
        if feature_axis is None:
            return values.reshape(1, 1, -1)
        index = self.axis_order.index(feature_axis)
        return values.reshape(math.prod(values.shape[:index]), values.shape[index], -1)

    def allocate_chunk(self, chunk: ArrayChunk, dtype: np.dtype) -> NDArray[Any]:
        """Return an uninitialized array with the shape of `chunk` and this array's memory order."""
        shape = [chunk[axis].stop - chunk[axis].start for axis in self.axis_order]
        if chunk == self.full_chunk:  # it may be returned to the user, so NumPy must own it
            buffer = np.empty(shape, dtype)
        else:
            buffer = allocate_array(*shape, dtype=dtype.name)
        return buffer.transpose(_invert_permutation(self.axis_order))

    def _compute_chunk_steps(
        self, lengths: Sequence[int], feature_axis: int | None, unsplit_axes: Collection[int]
    ) -> list[int]:
        """Return a chunk's length along each axis, for a region with these `lengths`."""
        tuning = get_tuning()
        max_values = tuning.max_array_chunk_values
        steps = list(map(min, self.chunk_shape, lengths))
        for axis in unsplit_axes:
            steps[axis] = lengths[axis]
        if unsplit_axes:
            # A row of tall storage chunks may be the entire array, so shrink the other axes.
            for axis in self.axis_order:
                if axis not in unsplit_axes:
                    reduced_step = steps[axis] * max_values // math.prod(steps)
                    steps[axis] = max(min(reduced_step, steps[axis]), 1)

        feature_count = 1 if feature_axis is None else lengths[feature_axis]
        target_values = max(tuning.array_chunk_values, _MIN_CHUNK_ROWS * feature_count)
        target_values = min(target_values, max_values)
        # Grow by multiples of a storage chunk, from the innermost axis outward.
        for axis in reversed(self.axis_order):
            factor = max(target_values // math.prod(steps), 1)
            steps[axis] = min(steps[axis] * factor, lengths[axis])
            if steps[axis] < lengths[axis]:
                break
        return steps

    def _get_lock(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.is_thread_safe else _array_io_lock


def is_array(data: object) -> bool:
    """Return whether `data` is a dense array. A series is not: it has a name and nulls."""
    if is_instance(data, "xarray", "DataArray"):
        return True
    is_series = is_instance(data, "pandas", "Series") or is_instance(data, "polars", "Series")
    is_frame = is_instance(data, "pandas", "DataFrame") or hasattr(type(data), "__arrow_c_stream__")
    if is_series or is_frame or is_sparse(data) or isinstance(data, np.generic):
        return False
    return all(hasattr(data, name) for name in ("__getitem__", "dtype", "shape"))


def is_sparse(data: object) -> bool:
    return is_instance(data, "scipy.sparse", "sparray") or is_instance(
        data, "scipy.sparse", "spmatrix"
    )


def get_numeric_dtype(stored_dtype: np.dtype) -> np.dtype:
    """Return `stored_dtype` in native byte order, or float64 for booleans and long doubles."""
    if stored_dtype.kind not in "fiub":
        raise UnsupportedError(f"an array must hold numbers, not {stored_dtype}")
    if stored_dtype.kind == "b" or stored_dtype.itemsize > 8:
        return np.dtype(np.float64)
    return stored_dtype.newbyteorder("=")


def _unwrap_array(data: Any) -> Any:
    """Return the object to slice for `data`, with at least one axis."""
    if isinstance(data, np.matrix):
        data = np.asarray(data)
    if is_instance(data, "xarray", "DataArray"):
        # A variable with an encoding may still be in its file, and `data.data` would load it.
        data = data.variable if data.encoding else data.data
    if not len(data.shape):
        data = np.asanyarray(data).reshape(1)
    return data


def _get_chunk_shape(data: Any, zarr_property: str) -> tuple[int, ...]:
    """Return the largest chunk size along each axis. Zarr and Dask list the size of every chunk."""
    property_name = zarr_property if is_instance(data, "zarr", "Array") else "chunks"
    sizes = getattr(data, property_name, None)
    if not sizes:
        return (1,) * len(data.shape)
    return tuple(int(np.max(size, initial=1)) for size in sizes)


def _invert_permutation(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _split_slice(bounds: slice, step: int) -> list[slice]:
    starts = range(bounds.start, bounds.stop, step)
    return [slice(start, min(start + step, bounds.stop)) for start in starts]
