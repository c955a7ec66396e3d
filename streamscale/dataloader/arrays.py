"""The arrays of a chunk: NumPy arrays, and two compact forms that are expanded when needed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.numbers import allocate_array, as_readonly
from streamscale.dataloader.packing import PackedMatrix
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.batches import copy_windows
from streamscale.model.array_types import Ints

type Array = NDArray[Any]


class SlidingWindows:
    """All windows of `length` consecutive `rows`, which must be C-contiguous."""

    def __init__(self, rows: Array, length: int) -> None:
        self.rows = rows
        self.window_shape = (length, *rows.shape[1:])
        self._row_bytes = get_row_bytes(rows)
        self._window_bytes = length * self._row_bytes
        self._data = None
        if not rows.dtype.hasobject:
            self._data = as_readonly(rows.reshape(-1).view(np.uint8))

    def gather_windows(self, starts: Ints) -> Array:
        """Return a copy of the windows whose first rows are `starts`."""
        # Unlike Arrow's pool, malloc reuses the memory of the last batch, which is in the cache.
        out = np.empty((len(starts), *self.window_shape), self.rows.dtype)
        self.scatter_windows(starts, np.arange(len(starts)), out)
        return out

    def scatter_windows(self, starts: Ints, destinations: Ints, out: Array) -> None:
        """Set `out[destinations]` to the windows whose first rows are `starts`."""
        if self._data is None:
            out[destinations] = self.rows[starts[:, None] + np.arange(self.window_shape[0])]
        else:
            out_bytes = np.ndarray((len(out), self._window_bytes), np.uint8, out)
            copy_windows(self._data, self._row_bytes, starts, destinations, out_bytes)


@fast_dataclass(eq=False)
class WindowArray:
    """The array of those `windows` whose first rows are `starts`."""

    windows: SlidingWindows
    starts: Ints

    @classmethod
    def from_rows(cls, rows: Array, starts: Ints, length: int) -> WindowArray:
        return cls(SlidingWindows(rows, length), starts)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts), *self.windows.window_shape

    @property
    def dtype(self) -> np.dtype:
        return self.windows.rows.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: slice) -> WindowArray:
        return WindowArray(self.windows, self.starts[indices])


type ChunkArray = Array | PackedMatrix | WindowArray


def get_row_bytes(array: ChunkArray) -> int:
    """Return the size of `array[0]` in expanded form."""
    return array.dtype.itemsize * math.prod(array.shape[1:])


def allocate_like(array: ChunkArray, row_count: int) -> Array:
    """Return `row_count` uninitialized rows with the dtype and row shape of `array`."""
    return allocate_array(row_count, *array.shape[1:], dtype=array.dtype)


def expand_array(array: ChunkArray) -> Array:
    """Return `array` as a plain NumPy array."""
    if isinstance(array, PackedMatrix):
        return array.unpack_rows()
    if isinstance(array, WindowArray):
        return array.windows.gather_windows(array.starts)
    return array


def gather_rows(array: Array, row_indices: Array) -> Array:
    """Return `array[row_indices]`."""
    out = allocate_like(array, len(row_indices))
    return array.take(row_indices, axis=0, out=out, mode="clip")  # the default mode buffers `out`


def concatenate_arrays(arrays: Sequence[ChunkArray]) -> Array:
    """Return the rows of all `arrays`, in expanded form."""
    out = allocate_like(arrays[0], sum(map(len, arrays)))
    return np.concatenate(list(map(expand_array, arrays)), out=out)


def scatter_into(array: ChunkArray, destinations: Ints, out: Array) -> None:
    """Perform `out[destinations] = array`, where `out` is C-contiguous."""
    if isinstance(array, WindowArray):
        array.windows.scatter_windows(array.starts, destinations, out)
    elif out.ndim > 1 and not out.dtype.hasobject:
        rows = np.ascontiguousarray(expand_array(array))
        _view_rows_as_items(out)[destinations] = _view_rows_as_items(rows)
    else:
        out[destinations] = array


def _view_rows_as_items(array: Array) -> Array:
    """Return a 1-D view of `array`. NumPy copies a row far faster as a single item."""
    row_bytes = get_row_bytes(array)
    return array.reshape(-1).view("u8" if row_bytes == 8 else f"V{row_bytes}")
