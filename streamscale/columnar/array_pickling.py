"""Pickles file-backed arrays by path, so that a worker process reopens them."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.errors import UnsupportedError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.type_checks import is_instance


@fast_dataclass
class _ArrayReference:
    """An object that unpickles as `open_array(*arguments)`."""

    open_array: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.open_array, self.arguments


def make_picklable(array: Any) -> Any:
    """Return the object to pickle in place of `array`. Zarr arrays pickle by path already."""
    if is_instance(array, "h5py", "Dataset"):
        return _create_hdf5_reference(array)
    if type(array) in (np.ndarray, np.memmap):
        return _create_memmap_reference(array)
    return array


def _create_hdf5_reference(dataset: Any) -> _ArrayReference:
    file = dataset.file
    if file.driver == "core" or not dataset.name or not os.path.isfile(file.filename):
        raise UnsupportedError(
            f"worker processes cannot reopen the HDF5 dataset {dataset.name!r} in "
            f"{file.filename!r}; open its file by an absolute path, or use num_workers=0"
        )
    file.flush()
    return _ArrayReference(_open_hdf5_dataset, (os.path.abspath(file.filename), dataset.name))


def _open_hdf5_dataset(path: str, name: str) -> Any:
    import h5py  # type: ignore[import-untyped, import-not-found, unused-ignore]

    # The parent process holds an exclusive lock if it opened the file for writing.
    return h5py.File(path, "r", locking=False)[name]


def _create_memmap_reference(array: NDArray[Any]) -> Any:
    """Return a reference if `array` is a view of a file's current contents, or else `array`."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    # A copy-on-write mapping may hold changes that the file lacks.
    if not isinstance(root, np.memmap) or root.mode == "c" or not array.size:
        return array
    if root.filename is None or not os.path.isfile(root.filename):
        return array
    offset = root.offset + array.ctypes.data - root.ctypes.data
    layout = (array.shape, array.dtype, offset, array.strides)
    return _ArrayReference(_open_memmap, (root.filename, *layout))


def _open_memmap(
    path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
