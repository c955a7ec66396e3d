"""xarray's `DataArray`: an array whose axes have names."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamscale.errors import DataError, OptionError
from streamscale.messages import format_names
from streamscale.model.array_types import Ints
from streamscale.model.indicators import INDICATOR_SUFFIX
from streamscale.options.axis import NamedAxis
from streamscale.options.fit import FitOptions
from streamscale.options.type_checks import is_instance

# These describe the values before they were transformed, and netCDF readers would apply them.
_VALUE_ATTRIBUTES = {
    "_FillValue",
    "actual_range",
    "add_offset",
    "missing_value",
    "scale_factor",
    "units",
    "valid_max",
    "valid_min",
    "valid_range",
}


def is_data_array(data: object) -> bool:
    return is_instance(data, "xarray", "DataArray")


def bind_axis(options: FitOptions, training_data: Any) -> FitOptions:
    """Return the options with the index, name and labels of a `DataArray`'s feature dimension."""
    axis = options.axis
    if not is_data_array(training_data):
        if isinstance(axis, NamedAxis):
            raise OptionError(
                f"axis={axis.name!r} names a dimension, which only an xarray DataArray has; give "
                "the index of an array's axis"
            )
        return options
    index = find_axis(training_data, axis)
    rank = training_data.ndim
    if rank < 2 or not -rank <= index < rank:
        return replace(options, axis=index if rank > 1 else -1)
    dimension = training_data.dims[index]
    labels = _get_labels(training_data, dimension)
    return replace(options, axis=NamedAxis(index, str(dimension), labels))


def find_axis(data: Any, axis: int) -> int:
    """Return the index of the feature axis: by name in a `DataArray`, and otherwise `axis`."""
    if not isinstance(axis, NamedAxis):
        return axis
    if not is_data_array(data):
        if not axis.has_index and len(data.shape) > 1:
            raise OptionError(
                f"the scaler's axis is the dimension {axis.name!r}, and the array has no "
                "dimension names; pass an xarray DataArray"
            )
        return int(axis)
    names = list(map(str, data.dims))
    if axis.name not in names:
        raise DataError(
            f"axis is the dimension {axis.name!r}, and the DataArray has only "
            f"{format_names(names)}; give axis one of those, or rename the dimension of the "
            f"features to {axis.name!r}"
        )
    index = names.index(axis.name)
    labels = _get_labels(data, data.dims[index])
    if len(labels) == len(axis.labels) and labels != axis.labels:
        raise DataError(
            f"the dimension {axis.name!r} has the coordinates {format_names(labels)}, and had "
            f"{format_names(axis.labels)} in training; select those with data.sel, in that order, "
            "or remove the coordinates with data.drop_vars to match by index"
        )
    return index


def wrap_result(values: Any, original: Any, indicator_features: Ints) -> Any:
    """Return `values` as a `DataArray` with the dimensions and coordinates of `original`.

    `indicator_features` has the feature of each missing-value indicator at the end of `values`.
    """
    if values.shape != original.shape:
        original = _resize_features(original, values.shape, indicator_features)
    result = original.copy(deep=False, data=values)
    result.encoding = {}  # it may pack the values as integers
    result.attrs = {
        key: value for key, value in original.attrs.items() if key not in _VALUE_ATTRIBUTES
    }
    return result


def _resize_features(data: Any, shape: tuple[int, ...], indicator_features: Ints) -> Any:
    """Return a `DataArray` of `shape` with the coordinates of `data`, and those of indicators."""
    import xarray as xr

    if len(shape) != data.ndim:
        raise DataError(
            "fill(indicator=True) needs a last dimension of length 1 in the DataArray of a single "
            "column, to hold the indicator; add one with expand_dims('feature', -1)"
        )
    (axis,) = np.flatnonzero(np.not_equal(shape, data.shape))
    dimension = data.dims[axis]
    feature_count = shape[axis] - len(indicator_features)
    features = np.append(np.arange(feature_count), indicator_features)
    coordinates = data.coords.to_dataset().isel({dimension: features}, missing_dims="ignore").coords
    labels = _get_labels(data, dimension)
    if labels and not _is_numeric(data.coords[dimension]):
        indicator_labels = [labels[index] + INDICATOR_SUFFIX for index in indicator_features]
        coordinates = coordinates.assign({dimension: [*labels[:feature_count], *indicator_labels]})
    return xr.DataArray(np.broadcast_to(0, shape), coordinates, data.dims, data.name, data.attrs)


def _get_labels(data: Any, dimension: object) -> tuple[str, ...]:
    """Return the coordinates of `dimension` as text, if they are strings or numbers."""
    if dimension not in data.coords:
        return ()
    labels = data.coords[dimension].to_numpy().tolist()
    if _is_numeric(data.coords[dimension]):
        # Six digits are the same whether a file stores them as integers, float32 or float64.
        return tuple(f"{label:.6g}" for label in labels)
    return tuple(labels) if all(isinstance(label, str) for label in labels) else ()


def _is_numeric(coordinates: Any) -> bool:
    return coordinates.dtype.kind in "iuf"
