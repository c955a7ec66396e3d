"""Conversion between rows as dicts and Arrow tables. Unused keys may hold any object."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.errors import DataError
from streamscale.messages import format_suggestion
from streamscale.model.groups import KeyType
from streamscale.model.keys import canonicalize_key
from streamscale.model.plan import SCALAR, Plan
from streamscale.options.type_checks import is_instance
from streamscale.sources.column_request import ColumnRequest

type Row = Mapping[Any, Any]


def is_row_sequence(data: object) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data)


def convert_all_keys(
    rows: Sequence[Row], is_required: Callable[[str], bool]
) -> tuple[pa.Table, dict[str, str]]:
    """Return a table with a column for each key, and the skip reason of each inconvertible key.

    Raises:
        DataError: If a key is inconvertible, and `is_required` holds for its name.
    """
    arrays = {}
    skip_reasons = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        name = str(key)
        try:
            arrays[name] = convert_to_array(name, (row.get(key) for row in rows))
        except DataError:
            if is_required(name):
                raise
            skip_reasons[name] = "of mixed types"
    return pa.table(arrays), skip_reasons


def convert_named_keys(rows: Sequence[Row], names: Collection[str]) -> pa.Table:
    """Return a table of those `names` that some row has. `a.b` may be the key `b` of a dict `a`."""
    arrays = {}
    for name in names:
        key_paths = [find_key_path(row, name) for row in rows]
        if any(key_paths):
            arrays[name] = convert_to_array(name, map(get_nested_value, rows, key_paths))
    return pa.table(arrays)


def convert_to_array(name: str, values: Iterable[Any]) -> pa.Array:
    """Return the Python `values` as an Arrow array, or raise an error that names column `name`."""
    values = list(map(_normalize_value, values))
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError) as error:
        if all(isinstance(value, Real | Decimal | None) for value in values):
            with suppress(OverflowError):
                return _convert_numbers(values)
        raise DataError(f"the values of {name!r} have no common type: {error}") from error


def add_null_features(
    table: pa.Table, rows: Sequence[Row], plans: Iterable[Plan], request: ColumnRequest
) -> pa.Table:
    """Add a typed column for each plan with a fill whose values are null or absent in all `rows`.

    A single row is then filled as it would be among others. A label stays absent. So does a
    feature, which is then an error, if the rows have a new key that looks like its name misspelled.
    """
    feature_names = {plan.name for plan in request.array_plans or ()}
    present_names = set(table.column_names)
    for plan in plans:
        if not plan.fills_nulls:
            continue
        dtype = pa.null() if plan.shape == SCALAR else pa.list_(pa.float64())
        if plan.name not in present_names:
            if plan.name in feature_names and not _has_similar_key(plan.name, rows, request):
                table = table.append_column(plan.name, pa.nulls(len(rows), dtype))
        elif pa.types.is_null(table[plan.name].type):
            index = table.schema.get_field_index(plan.name)
            table = table.set_column(index, plan.name, pa.nulls(len(rows), dtype))
    return table


def replace_values(
    rows: Sequence[Row], values_by_name: Mapping[str, Sequence[Any]]
) -> list[dict[Any, Any]]:
    """Return copies of `rows` in which each column of `values_by_name` has its new value."""
    new_rows = [dict(row) for row in rows]
    for name, values in values_by_name.items():
        for row, value in zip(new_rows, values, strict=True):
            key_path = find_key_path(row, name)
            if not key_path:
                if value is not None:
                    row[name] = value
            elif ".".join(map(str, key_path)) == name:  # otherwise its parent is null, and stays so
                set_nested_value(row, key_path, value)
    return new_rows


def _has_similar_key(name: str, rows: Sequence[Row], request: ColumnRequest) -> bool:
    """Return whether `rows` have a key that resembles `name` and is unknown to the scaler."""
    training_names = request.schema.columns.names if request.schema else ()
    keys = {str(key) for row in rows for key in row}
    new_keys = keys.difference(request.required_names or (), training_names)
    has_suffix = any(key.startswith(f"{name}_") for key in new_keys)
    return has_suffix or bool(format_suggestion(name, new_keys))


def find_key_path(row: Row, name: str) -> list[Any]:
    """Return the keys that lead to the dotted `name`, or an empty list if `row` lacks it.

    The path ends early if it reaches a null.
    """
    if name in row:
        return [name]
    for key in row:
        if str(key) == name:
            return [key]
    for dot in re.finditer(r"\.", name):
        parent_key = name[: dot.start()]
        if parent_key not in row:
            continue
        parent = row[parent_key]
        if _normalize_value(parent) is None:
            return [parent_key]
        if isinstance(parent, Mapping) and (subpath := find_key_path(parent, name[dot.end() :])):
            return [parent_key, *subpath]
    return []


def get_nested_value(row: Row, key_path: Sequence[Any]) -> Any:
    if not key_path:
        return None
    value = row
    for key in key_path:
        value = value[key]
    return value


def set_nested_value(row: dict[Any, Any], key_path: Sequence[Any], value: Any) -> None:
    """Set `value` in `row`. Nested dicts are copied first, since they belong to the caller."""
    parent = row
    for key in key_path[:-1]:
        parent[key] = dict(parent[key])
        parent = parent[key]
    parent[key_path[-1]] = value


def _convert_numbers(values: Sequence[Any]) -> pa.Array:
    """Convert numbers for which Arrow infers no type. A group key must keep all of its digits."""
    non_null_values = [value for value in values if value is not None]
    if all(isinstance(value, Integral) and 0 <= int(value) < 2**64 for value in non_null_values):
        return pa.array([None if value is None else int(value) for value in values], pa.uint64())
    decimals = list(map(_convert_to_decimal, values))
    floats = [None if value is None else float(value) for value in values]
    if decimals != list(map(_convert_to_decimal, floats)):
        with suppress(pa.ArrowException, TypeError):  # an infinity, or more than 76 digits
            return pa.array(decimals)
    return pa.array(floats)


def _convert_to_decimal(number: Any) -> Decimal | None:
    """Return the exact value that `number` has as a group key, or None for NaN."""
    if number is None or math.isnan(number):
        return None
    if isinstance(number, Decimal):
        return number
    if isinstance(number, Integral):
        return Decimal(int(number))
    return Decimal(canonicalize_key(repr(float(number)), KeyType.TEXT, KeyType.NUMBER) or "")


def _normalize_value(value: Any) -> Any:
    """Return `value` in a form that `pa.array` accepts, with None for pandas' NA and NaT."""
    if isinstance(value, np.ndarray) and not value.ndim:
        return value.tolist()
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return list(map(_normalize_value, value))
    if isinstance(value, Mapping):
        return {str(key): _normalize_value(item) for key, item in value.items()}
    if any(is_instance(value, "pandas.api.typing", name) for name in ("NAType", "NaTType")):
        return None
    return value
