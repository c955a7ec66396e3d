"""Conversion between dicts of columns and Arrow tables, and telling such a dict from a row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.schema import is_list
from streamscale.errors import DataError
from streamscale.model.plan import SCALAR, VECTOR, Plan
from streamscale.options.type_checks import is_instance
from streamscale.sources import dict_rows
from streamscale.sources.memory import is_series

type KeyPath = tuple[Any, ...]


def find_key_paths(data: Mapping[Any, Any], names: Iterable[str]) -> dict[str, KeyPath]:
    """Return the keys that lead to each of `names` in `data`, or to the column of its structs."""
    key_paths = {}
    for name in names:
        root_name = name.partition(".")[0]
        if key_path := dict_rows.find_key_path(data, name):
            key_paths[name] = tuple(key_path)
        elif root_name in data and _holds_structs(data[root_name]):
            key_paths[name] = (root_name,)
    return key_paths


def join_keys(key_path: KeyPath) -> str:
    """Return the name of the column at `key_path`."""
    return ".".join(map(str, key_path))


def _holds_structs(value: Any) -> bool:
    return is_sequence(value) and any(isinstance(item, Mapping) for item in value)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a list, a tuple, a series, or a NumPy array with an axis."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) or is_series(value)


def are_columns(value_by_name: Mapping[str, Any], plans: Sequence[Plan]) -> bool:
    """Return whether a dict's features and keys, `value_by_name`, are columns and not one row.

    A row may hold a vector, a matrix of vectors, or a list of predictions. Where it could be
    either, both readings give the same numbers.
    """
    values = value_by_name.values()
    if not values or not all(map(is_sequence, values)):
        return False
    list_plans = {plan.name: plan for plan in plans if plan.shape != SCALAR or plan.accepts_lists}
    if not value_by_name.keys() <= list_plans.keys():
        return True  # a row has no list for a scalar feature or a key
    has_equal_lengths = len(set(map(len, values))) == 1
    return has_equal_lengths and not any(
        _is_one_vector(value, list_plans[name]) for name, value in value_by_name.items()
    )


def _is_one_vector(value: Any, plan: Plan) -> bool:
    if plan.shape == SCALAR:
        return False
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.ndim == 1
    if is_series(value):
        return not is_list(convert_column(plan.name, value).type)
    item = next((item for item in value if item is not None), None)
    if item is None:  # only its length can show that these are null vectors
        return plan.shape != VECTOR or len(value) == plan.width
    return not (is_sequence(item) or isinstance(item, Mapping))


def convert_columns(column_by_name: Mapping[str, Any]) -> pa.Table:
    """Return the table of these sequences, which must have equal lengths."""
    (first_name, first_column), *other_items = column_by_name.items()
    for name, column in other_items:
        if len(column) != len(first_column):
            raise DataError(
                f"the columns of a dict must have equal lengths, but {first_name!r} has "
                f"{len(first_column):,} values and {name!r} has {len(column):,}"
            )
    return pa.table({name: convert_column(name, column) for name, column in column_by_name.items()})


def convert_column(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    """Return the sequence `column` as Arrow. Each further axis of an array is a level of lists."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if is_instance(column, "polars", "Series"):
        return column.to_arrow()
    is_numpy = isinstance(column, np.ndarray)
    try:
        array = pa.array(column.reshape(-1) if is_numpy else column)
    except pa.ArrowException, OverflowError:
        return dict_rows.convert_to_array(name, column)  # slower, but accepts more values
    if is_numpy:
        if 0 in column.shape[1:]:
            raise DataError(f"column {name!r} has the shape {column.shape}, with an empty vector")
        for length in reversed(column.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def restore_column(result: pa.ChunkedArray, column: Any) -> Any:
    """Return `result` in the type of `column`, from which it was computed."""
    if isinstance(column, np.ndarray):
        array = result.combine_chunks()
        while column.dtype != object and is_list(array.type):
            array = array.flatten()
        return array.to_numpy(zero_copy_only=False, writable=True).reshape(column.shape)
    if is_instance(column, "polars", "Series"):
        return type(column)(column.name, result)
    if is_instance(column, "pandas", "Series"):
        return result.to_pandas().set_axis(column.index).rename(column.name)
    if isinstance(column, pa.Array):
        return result.combine_chunks()
    if isinstance(column, pa.ChunkedArray):
        return result
    return tuple(result.to_pylist()) if isinstance(column, tuple) else result.to_pylist()
