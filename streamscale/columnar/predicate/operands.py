"""The operands of a comparison, their type categories, and which categories are comparable."""

import operator
from collections.abc import Callable
from enum import StrEnum
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamscale.columnar import numbers
from streamscale.columnar.numbers import Mask, pack_booleans
from streamscale.columnar.strings import build_string_array
from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
EQUALITY_OPERATORS = ("=", "<>")
MIRRORED_OPERATORS = {"=": "=", "<>": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
"""The operator that gives the same result when the operands are swapped."""


class Category(StrEnum):
    """A family of mutually comparable types. Its value is used in error messages."""

    NULL = "null"
    BOOLEAN = "a boolean"
    NUMBER = "a number"
    TEXT = "text"
    TIMESTAMP = "a date or timestamp"
    TIME = "a time of day"
    DURATION = "a duration"
    OTHER = "a binary or nested value"


_MISMATCH_SUGGESTIONS = {
    Category.TIMESTAMP: "write a date in quotes, as in {sql} < '2020-03-01', or compare a part of "
    "it, as in EXTRACT(year FROM {sql}) < 2020; a polars expression takes a datetime.date",
    Category.TIME: "write a time in quotes, as in {sql} < '12:30:00'",
    Category.DURATION: "write an interval, as in {sql} < INTERVAL '30 days'",
    Category.BOOLEAN: "compare {sql} with TRUE or FALSE, and join comparisons with AND",
    Category.TEXT: "put the value in single quotes, or compare numbers with CAST({sql} AS DOUBLE)",
    Category.NUMBER: "write a number without quotes, or compare text with CAST({sql} AS VARCHAR)",
}


@fast_dataclass
class Vector:
    """An operand with one value for each row."""

    sql: str
    array: pa.Array
    is_constant: bool = False

    @property
    def category(self) -> Category:
        return get_category(self.array.type)


@fast_dataclass
class Literal:
    sql: str
    category: Category
    value: Any = None
    """A `Fraction` for a number, a `bool`, or a `str` for text and for a timestamp."""
    is_collated: bool = False
    """Whether `COLLATE "C"` requests the order of characters, whatever the text represents."""

    def to_vector(self, row_count: int) -> Vector:
        if self.value is None:
            array = pa.nulls(row_count)
        elif isinstance(self.value, str):
            array = pa.repeat(build_string_array([self.value])[0], row_count)
        elif isinstance(self.value, Fraction):
            array = numbers.wrap_as_arrow(np.full(row_count, round_to_float(self.value)))
        else:
            array = pack_booleans(np.full(row_count, self.value))
        return Vector(self.sql, array, is_constant=True)


type Operand = Vector | Literal


def get_category(dtype: pa.DataType) -> Category:
    if types.is_dictionary(dtype):
        return get_category(dtype.value_type)
    if types.is_null(dtype):
        return Category.NULL
    if types.is_boolean(dtype):
        return Category.BOOLEAN
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_decimal(dtype):
        return Category.NUMBER
    if types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype):
        return Category.TEXT
    if types.is_date(dtype) or types.is_timestamp(dtype):
        return Category.TIMESTAMP
    if types.is_time(dtype):
        return Category.TIME
    if types.is_duration(dtype):
        return Category.DURATION
    return Category.OTHER


def validate_categories(left: Operand, right: Operand) -> None:
    """Raise OptionError unless `left` and `right` are comparable."""
    if left.category is right.category or _is_coercible(left, right) or _is_coercible(right, left):
        return
    message = (
        f"where cannot be applied: it compares {left.sql}, which is {left.category}, with "
        f"{right.sql}, which is {right.category}"
    )
    for category, suggestion in _MISMATCH_SUGGESTIONS.items():
        for operand in (left, right):
            if isinstance(operand, Vector) and operand.category is category:
                raise OptionError(f"{message}; {suggestion.format(sql=operand.sql)}")
    raise OptionError(f"{message}; convert one of them with CAST")


def _is_coercible(operand: Operand, other: Operand) -> bool:
    """Return whether `operand` has exactly one meaning in the category of `other`."""
    if operand.category is Category.NULL:
        return True
    if operand.category is Category.TEXT and other.category in (Category.TIMESTAMP, Category.OTHER):
        return True
    if not isinstance(operand, Literal):
        return False
    match operand.category, other.category:
        case Category.TEXT, Category.TIME:
            return True
        case Category.TEXT, Category.BOOLEAN:
            return operand.value.lower() in ("true", "false")
        case Category.NUMBER, Category.BOOLEAN:
            return operand.value in (0, 1)
        case Category.BOOLEAN, Category.NUMBER:
            return isinstance(other, Vector) and types.is_integer(other.array.type)
    return False


def round_to_float(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return np.inf if number > 0 else -np.inf


def find_valid(*arrays: pa.Array) -> Mask | None:
    """Return where no array is null or NaN, or None if that is everywhere."""
    masks = [numbers.get_validity_mask(array) for array in arrays]
    masks += [
        ~np.isnan(numbers.view_as_numpy(array)) for array in arrays if types.is_floating(array.type)
    ]
    valid = None
    for mask in masks:
        if mask is not None:
            valid = mask if valid is None else valid & mask
    return valid
