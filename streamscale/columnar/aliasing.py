"""Whether two arrays use the same storage, by whatever path, link or object they were opened."""

import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from streamscale.options.type_checks import is_instance


def may_share_storage(data: Any, out: Any) -> bool:
    """Return whether writing to `out` may change `data`."""
    targets = list(_iter_backing_arrays(out))
    return any(
        _is_aliased(source, target) for source in _iter_backing_arrays(data) for target in targets
    )


def list_backing_files(data: Any) -> list[str]:
    """Return the local files that hold the values of a memmap, an HDF5 dataset or a wrapper."""
    paths = (path for array in _iter_backing_arrays(data) for path in _list_paths(array))
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _iter_backing_arrays(data: Any) -> Iterator[Any]:
    """Yield `data`, and the arrays that it wraps or is computed from."""
    yield data
    if is_instance(data, "xarray", "DataArray"):
        # The public `data` would load a lazy variable, and nothing public names its Zarr store.
        yield from _iter_backing_arrays(data.variable._data)
    elif is_instance(data, "xarray.backends", "BackendArray") and hasattr(data, "get_array"):
        yield data.get_array()
    elif type(data).__module__.startswith("xarray.") and hasattr(data, "array"):
        yield from _iter_backing_arrays(data.array)
    elif is_instance(data, "dask.array", "Array"):
        for node in data.__dask_graph__().values():
            value = getattr(node, "value", node)
            if hasattr(value, "shape"):
                yield from _iter_backing_arrays(value)
    elif is_instance(data, "torch", "Tensor") and data.device.type == "cpu":
        with suppress(TypeError):  # NumPy lacks some of its types
            yield data.detach().numpy()


def _is_aliased(source: Any, target: Any) -> bool:
    if source is target:
        return True
    if is_instance(source, "zarr", "Array") and is_instance(target, "zarr", "Array"):
        return _is_same_zarr_array(source, target)
    are_in_memory = isinstance(source, np.ndarray) and isinstance(target, np.ndarray)
    if are_in_memory and np.may_share_memory(source, target):
        return True
    are_hdf5 = is_instance(source, "h5py", "Dataset") and is_instance(target, "h5py", "Dataset")
    if are_hdf5 and source.id == target.id:
        return True
    if not _has_common_path(source, target):
        return False
    # One HDF5 file holds many datasets, and a virtual one may refer to any of them.
    if are_hdf5 and not (source.is_virtual or target.is_virtual):
        return _get_hdf5_address(source) == _get_hdf5_address(target)
    return True


def _has_common_path(source: Any, target: Any) -> bool:
    return any(
        os.path.samefile(source_path, target_path)
        for source_path in _list_paths(source)
        for target_path in _list_paths(target)
    )


def _list_paths(array: Any) -> list[str]:
    """Return the existing local files or directories in which the array itself is stored."""
    paths: list[Any] = []
    if isinstance(array, np.ndarray):
        while isinstance(array.base, np.ndarray):
            array = array.base
        paths = [getattr(array, "filename", None)]
    elif is_instance(array, "h5py", "Dataset"):
        paths = [array.file.filename]
        if array.is_virtual:
            directory = os.path.dirname(array.file.filename)
            paths += [os.path.join(directory, part.file_name) for part in array.virtual_sources()]
    elif is_instance(array, "zarr", "Array") and is_instance(
        array.store, "zarr.storage", "LocalStore"
    ):
        paths = [array.store.root / array.path]
    elif is_instance(array, "xarray", "DataArray"):
        paths = [array.encoding.get("source")]
    return [os.fspath(path) for path in paths if path and os.path.exists(path)]


def _get_hdf5_address(dataset: Any) -> int:
    import h5py  # type: ignore[import-untyped, import-not-found, unused-ignore]

    return int(h5py.h5o.get_info(dataset.id).addr)


def _is_same_zarr_array(source: Any, target: Any) -> bool:
    if source.store_path == target.store_path:
        return True
    if _list_paths(source) and _list_paths(target):
        return _has_common_path(source, target)
    if source.dtype != target.dtype or source.write_chunk_sizes != target.write_chunk_sizes:
        return False
    if is_instance(target.store, "zarr.storage", "ZipStore"):  # it cannot delete a key
        is_zip = is_instance(source.store, "zarr.storage", "ZipStore")
        is_same_file = is_zip and os.path.samefile(source.store.path, target.store.path)
        return is_same_file and source.path == target.path
    return _is_marker_visible(source, target)


def _is_marker_visible(source: Any, target: Any) -> bool:
    """Return whether a temporary key that is written beside `target` appears beside `source`.

    Nothing else identifies the storage behind a wrapper, a dict, or two URLs of one bucket.
    """
    from zarr.core.buffer import default_buffer_prototype
    from zarr.core.sync import sync

    key = f".streamscale-{uuid.uuid4().hex}"
    marker = target.store_path / key
    sync(marker.set(default_buffer_prototype().buffer.from_bytes(b"marker")))
    try:
        return bool(sync((source.store_path / key).exists()))
    finally:
        sync(marker.delete())
