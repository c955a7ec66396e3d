"""Exact comparison of two operands.

Fixed-width types are compared in NumPy, so a simple filter imports neither polars nor
`pyarrow.compute`. Integers, decimals and temporal values are all integers times a rational unit.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from streamscale.columnar import numbers
from streamscale.columnar.numbers import Mask, pack_booleans, unpack_booleans
from streamscale.columnar.predicate import temporal
from streamscale.columnar.predicate.operands import (
    EQUALITY_OPERATORS,
    MIRRORED_OPERATORS,
    OPERATORS,
    Category,
    Literal,
    Operand,
    Vector,
    find_valid,
    round_to_float,
    validate_categories,
)
from streamscale.errors import OptionError

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def compare_operands(operator: str, left: Operand, right: Operand, row_count: int) -> pa.Array:
    """Apply the SQL `operator`. The result has `row_count` rows, and is null for null or NaN."""
    validate_categories(left, right)
    if Category.NULL in (left.category, right.category):
        return pa.nulls(row_count, pa.bool_())
    if isinstance(left, Literal):
        if isinstance(right, Vector):
            return compare_operands(MIRRORED_OPERATORS[operator], right, left, row_count)
        return compare_operands(operator, left.to_vector(row_count), right, row_count)

    if Category.OTHER in (left.category, right.category):
        from streamscale.columnar.predicate.polars_expressions import compare_in_polars

        if isinstance(right, Literal):
            right = right.to_vector(row_count)
        return compare_in_polars(operator, left, right)
    if isinstance(right, Literal):
        return pack_booleans(_compare_with_literal(operator, left, right), find_valid(left.array))
    matches = _compare_vectors(operator, left, right)
    return pack_booleans(matches, find_valid(left.array, right.array))


def find_in_set(operand: Operand, items: Sequence[Operand]) -> pa.Array | None:
    """Evaluate IN as one set lookup. Return None unless all are integers, or all plain text."""
    literals = [item for item in items if isinstance(item, Literal)]
    if isinstance(operand, Literal) or len(literals) < len(items):
        return None
    if any(literal.category is not operand.category for literal in literals):
        return None
    values = [literal.value for literal in literals]
    if types.is_integer(operand.array.type):
        integers = numbers.view_as_numpy(operand.array)
        limits = np.iinfo(integers.dtype)
        members = [int(value) for value in values if value.is_integer()]
        members = [member for member in members if limits.min <= member <= limits.max]
        matches = np.isin(integers, np.array(members, integers.dtype))
    elif operand.category is Category.TEXT and not any(map(temporal.is_iso_timestamp, values)):
        from streamscale.columnar.predicate.text import find_text

        matches = find_text(operand.array, values)
    else:
        return None
    return pack_booleans(matches, find_valid(operand.array))


def _compare_with_literal(operator: str, left: Vector, literal: Literal) -> Mask:
    if left.category is Category.TEXT:
        return _compare_text_with_literal(operator, left, literal)
    if left.category is Category.TIMESTAMP:
        return _compare_with_timestamp(operator, left, literal)
    if left.category is Category.TIME:
        number = temporal.parse_time(literal)
    elif literal.category is Category.TEXT:
        number = Fraction(literal.value.lower() == "true")
    else:
        number = Fraction(literal.value)
    if types.is_floating(left.array.type):
        return _compare_with_float(
            operator, numbers.view_as_numpy(left.array), round_to_float(number)
        )
    return _compare_with_fraction(operator, left.array, number)


def _compare_with_float(operator: str, values: NDArray[Any], number: float) -> Mask:
    """Round `number` to the precision of `values`, so that a float32 0.1 equals the literal 0.1."""
    with np.errstate(over="ignore"):
        threshold = values.dtype.type(number)
    if np.isinf(threshold) or threshold == 0:
        threshold = np.float64(number)
    return np.asarray(OPERATORS[operator](values, threshold))


def _compare_with_fraction(operator: str, array: pa.Array, number: Fraction) -> Mask:
    """Compare an integer, decimal, boolean or temporal `array` with `number`, exactly."""
    integers, unit = _to_integers(array)
    threshold = number / unit
    if operator in EQUALITY_OPERATORS and not threshold.is_integer():
        return np.full(len(array), operator == "<>")
    rounded = math.ceil(threshold) if operator in ("<", ">=") else math.floor(threshold)
    return np.asarray(OPERATORS[operator](integers, rounded))


def _compare_with_timestamp(operator: str, left: Vector, literal: Literal) -> Mask:
    timestamp = temporal.parse_timestamp(literal)
    array = left.array
    if timestamp.offset_seconds is None:
        array = _to_local_time(array)
    elif timestamp.offset_seconds and not _has_time_zone(array):
        raise temporal.make_offset_error(left.sql, literal)
    return _compare_with_fraction(operator, array, timestamp.seconds)


def _compare_text_with_literal(operator: str, left: Vector, literal: Literal) -> Mask:
    from streamscale.columnar.predicate import text

    is_typed = literal.category is Category.TIMESTAMP
    is_ordering = operator not in EQUALITY_OPERATORS
    if literal.is_collated or not (is_typed or temporal.is_iso_timestamp(literal.value)):
        if is_ordering:
            text.validate_text_order(operator, left, literal)
        return text.compare_text(operator, left, literal)

    has_offset = temporal.parse_timestamp(literal).offset_seconds is not None
    timestamps = text.parse_timestamps(
        left, literal if has_offset else None, is_strict=is_typed or is_ordering
    )
    matches = _compare_with_timestamp(operator, timestamps, literal)
    if (is_timestamp := numbers.get_validity_mask(timestamps.array)) is not None:
        matches[~is_timestamp] = operator == "<>"
    return matches


def _compare_vectors(operator: str, left: Vector, right: Vector) -> Mask:
    if Category.TEXT in (left.category, right.category):
        from streamscale.columnar.predicate import text

        if left.category is right.category:
            if operator not in EQUALITY_OPERATORS:
                text.validate_text_order(operator, left, right)
            return text.compare_text(operator, left, right)
        if left.category is Category.TEXT:
            left = text.parse_timestamps(left)
        else:
            right = text.parse_timestamps(right)

    compare = OPERATORS[operator]
    if types.is_floating(left.array.type) or types.is_floating(right.array.type):
        return np.asarray(compare(numbers.to_floats(left.array), numbers.to_floats(right.array)))
    left_integers, left_unit = _to_integers(_to_common_clock(left, right))
    right_integers, right_unit = _to_integers(_to_common_clock(right, left))
    ratio = left_unit / right_unit
    left_integers = _multiply_exactly(left_integers, ratio.numerator)
    right_integers = _multiply_exactly(right_integers, ratio.denominator)
    return np.asarray(compare(left_integers, right_integers))


def _to_common_clock(operand: Vector, other: Vector) -> pa.Array:
    """Return the values of `operand`, in local time if only it has a time zone."""
    if not _has_time_zone(operand.array) or _has_time_zone(other.array):
        return operand.array
    if types.is_timestamp(other.array.type) and not other.is_constant:
        raise OptionError(
            f"where compares {operand.sql}, which has the time zone {operand.array.type.tz}, with "
            f"{other.sql}, which has none; give it one with dt.replace_time_zone in a polars "
            "expression"
        )
    return _to_local_time(operand.array)


def _has_time_zone(array: pa.Array) -> bool:
    return types.is_timestamp(array.type) and array.type.tz is not None


def _to_local_time(array: pa.Array) -> pa.Array:
    if not _has_time_zone(array) or array.type.tz == "UTC":
        return array
    import pyarrow.compute as pc

    return pc.local_timestamp(array)


def _to_integers(array: pa.Array) -> tuple[NDArray[Any], Fraction]:
    """Return integers and their unit. The unit of a temporal type is in seconds."""
    dtype = array.type
    if types.is_integer(dtype):
        return numbers.view_as_numpy(array), Fraction(1)
    if types.is_boolean(dtype):
        return unpack_booleans(array).view(np.uint8), Fraction(1)
    if types.is_decimal(dtype):
        return _read_unscaled_decimals(array), Fraction(10) ** -dtype.scale
    if types.is_date32(dtype):
        unit = Fraction(temporal.SECONDS_PER_DAY)
    elif types.is_date64(dtype):
        unit = Fraction(1, _TICKS_PER_SECOND["ms"])
    else:
        unit = Fraction(1, _TICKS_PER_SECOND[dtype.unit])
    storage_type = pa.int32() if dtype.byte_width == 4 else pa.int64()
    return numbers.view_as_numpy(array.view(storage_type)), unit


def _read_unscaled_decimals(array: pa.Array) -> NDArray[Any]:
    """Return machine integers if all values fit in 64 bits, and Python integers otherwise."""
    if len(array) == 0:
        return np.empty(0, np.int64)
    width = array.type.byte_width
    data = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    words = data.view(f"<i{min(width, 8)}").reshape(len(array), -1)
    if (words[:, 1:] == words[:, :1] >> 63).all():
        return words[:, 0]
    integers: NDArray[Any] = words[:, -1].astype(object)
    for index in reversed(range(words.shape[1] - 1)):
        integers = (integers << 64) + words[:, index].astype(np.uint64).astype(object)
    return integers


def _multiply_exactly(integers: NDArray[Any], factor: int) -> NDArray[Any]:
    """Return `integers * factor`, as Python integers if int64 would overflow."""
    if factor == 1:
        return integers
    magnitude = max(-int(integers.min(initial=0)), int(integers.max(initial=1)))
    fits_int64 = magnitude * factor <= np.iinfo(np.int64).max
    return np.asarray(integers.astype(np.int64 if fits_int64 else object) * factor)
