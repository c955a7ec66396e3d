"""Comparisons of text, which may represent dates or numbers that do not sort as text does."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar import numbers
from streamscale.columnar.numbers import Mask, unpack_booleans
from streamscale.columnar.predicate import temporal
from streamscale.columnar.predicate.operands import OPERATORS, Literal, Operand, Vector
from streamscale.columnar.strings import build_string_array
from streamscale.errors import DataError, OptionError

_FUNCTION_NAMES = {
    "=": "equal",
    "<>": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_UNSORTABLE_DATE_PATTERN = (
    r"(?i)^\s*(?:\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})"  # 31.12.2016, 6/1/17
    r"|\d\d?[-/](?:19|20)\d\d"  # 6/2017
    r"|\d{4}[-/.](?:\d[-/.]\d\d?|\d\d[-/.]\d)"  # 2017-6-1
    rf"|(?:\d\d?\.?[-/ ]?)?{_MONTH}\.?[-/ ]?(?:\d\d?,? )?\d{{2,4}}"  # 1 Jun 2017, June 1, 2017
    r")(?:[ T,].*)?$"
)
# Longer runs of digits are no numbers: a hexadecimal hash may have no letter by chance.
_NUMBER_PATTERN = r"^-?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)$"


def compare_text(operator: str, left: Vector, right: Operand) -> Mask:
    """Compare by code point."""
    if isinstance(right, Literal):
        right_values = build_string_array([right.value])[0]
    else:
        right_values = _to_large_string(right.array)
    arguments = [_to_large_string(left.array), right_values]
    return unpack_booleans(pc.call_function(_FUNCTION_NAMES[operator], arguments))


def find_text(array: pa.Array, values: Sequence[str]) -> Mask:
    """Return whether each string of `array` is one of `values`."""
    return unpack_booleans(pc.is_in(_to_large_string(array), build_string_array(values)))


def validate_text_order(operator: str, left: Vector, right: Operand) -> None:
    """Raise OptionError if the text represents dates or numbers whose order is another."""
    if isinstance(right, Literal) and (right.is_collated or _has_equal_digit_counts(left, right)):
        return
    distinct = _find_distinct(left)
    validate_no_unsortable_date(distinct)
    if isinstance(right, Vector):
        validate_no_unsortable_date(_find_distinct(right))
    elif temporal.is_iso_timestamp(right.value):
        parse_timestamps(distinct)
        return
    elif re.match(_UNSORTABLE_DATE_PATTERN, right.value):
        raise OptionError(
            f"where compares {left.sql} with {right.sql} as text, which is not the order of "
            "dates; write the date in ISO format, as in '2020-03-01'"
        )
    if isinstance(right, Vector):
        _validate_number_order(operator, left, right)
    elif re.match(_NUMBER_PATTERN, right.value):
        _validate_number_order(operator, distinct, right.to_vector(len(distinct.array)))


def validate_no_unsortable_date(operand: Vector) -> None:
    array = _to_large_string(operand.array)
    is_date = unpack_booleans(pc.match_substring_regex(array, _UNSORTABLE_DATE_PATTERN))
    if is_date.any():
        raise _make_date_error(operand.sql, array[is_date.argmax()].as_py())


def parse_timestamps(
    operand: Vector, literal_with_offset: Literal | None = None, *, is_strict: bool = True
) -> Vector:
    """Return ISO text as timestamps: in UTC given `literal_with_offset`, else on its own clock.

    Other text raises OptionError if `is_strict`, and is null otherwise.
    """
    encoded = _to_large_string(operand.array).dictionary_encode()
    distinct = encoded.dictionary
    parts = pc.extract_regex(distinct, temporal.ISO_TIMESTAMP_PATTERN)
    if parts.null_count and is_strict:
        raise _make_date_error(operand.sql, distinct.filter(parts.is_null())[0].as_py())
    if parts.null_count:
        validate_no_unsortable_date(Vector(operand.sql, distinct))
    local_text, _, offset_text = parts.flatten()
    try:
        timestamps = local_text.cast(pa.timestamp("us"))
    except pa.ArrowInvalid as error:
        raise OptionError(f"where cannot read {operand.sql} as dates: {error}") from error
    if literal_with_offset:
        timestamps = _convert_to_utc(timestamps, offset_text, operand, literal_with_offset)
    return Vector(operand.sql, timestamps.take(encoded.indices), operand.is_constant)


def parse_partition_values(name: str, array: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Convert the text of a partition directory to `dtype`, which its table declares."""
    try:
        if pa.types.is_timestamp(dtype):
            return parse_timestamps(Vector(name, array)).array.cast(dtype)
        return array.cast(dtype)
    except pa.ArrowException as error:
        raise DataError(f"partition key {name!r} cannot be read as {dtype}: {error}") from error


def _convert_to_utc(
    timestamps: pa.Array, offset_text: pa.Array, operand: Vector, literal: Literal
) -> pa.Array:
    encoded = offset_text.dictionary_encode()
    offsets = [temporal.parse_offset(text) for text in encoded.dictionary.to_pylist()]
    if None in offsets and temporal.parse_timestamp(literal).offset_seconds:
        raise temporal.make_offset_error(operand.sql, literal)
    seconds = numbers.wrap_as_arrow(np.array([offset or 0 for offset in offsets], np.int64))
    durations = seconds.view(pa.duration("s")).take(encoded.indices)
    return pc.subtract(timestamps, durations).view(pa.timestamp("us", "UTC"))


def _has_equal_digit_counts(operand: Vector, literal: Literal) -> bool:
    """Return whether all are digit strings of one length, which sort as their numbers do."""
    array = _to_large_string(operand.array).drop_null()
    if not literal.value.isdecimal() or pc.ascii_is_decimal(array).false_count:
        return False
    return bool((numbers.view_as_numpy(pc.binary_length(array)) == len(literal.value)).all())


def _validate_number_order(operator: str, left: Vector, right: Vector) -> None:
    """Raise OptionError if `operator` gives another result for text than for its numbers."""
    left_array = _to_large_string(left.array)
    right_array = _to_large_string(right.array)
    are_numbers = pc.and_(
        pc.match_substring_regex(left_array, _NUMBER_PATTERN),
        pc.match_substring_regex(right_array, _NUMBER_PATTERN),
    )
    left = Vector(left.sql, left_array.filter(are_numbers))
    right = Vector(right.sql, right_array.filter(are_numbers))
    left_numbers = numbers.view_as_numpy(left.array.cast(pa.float64()))
    right_numbers = numbers.view_as_numpy(right.array.cast(pa.float64()))
    numeric_result = OPERATORS[operator](left_numbers, right_numbers)
    differs = numeric_result != compare_text(operator, left, right)
    # Long codes of equal length sort alike either way, although float64 merges them.
    lengths_differ = pc.not_equal(pc.binary_length(left.array), pc.binary_length(right.array))
    differs &= unpack_booleans(lengths_differ) | (left_numbers != right_numbers)
    if differs.any():
        left_text = left.array[differs.argmax()].as_py()
        right_text = right.array[differs.argmax()].as_py()
        raise OptionError(
            f"where compares {left.sql} by order, but it is text, and {left_text!r} {operator} "
            f"{right_text!r} has another result for text than for numbers; write "
            f"CAST({left.sql} AS DOUBLE) {operator} {right_text} to compare numbers, or "
            f'{left.sql} {operator} {right_text!r} COLLATE "C" to compare text'
        )


def _make_date_error(sql: str, value: str) -> OptionError:
    name = sql.strip('"`')
    date_format = _infer_date_format(value)
    return OptionError(
        f"where compares text as dates, but {name!r} holds {value!r}, which is no ISO date; for a "
        f'text file give its format, as in column_types={{"{name}": "date({date_format})"}}; '
        f"otherwise convert it, as in STRPTIME({sql}, '{date_format}'), or use "
        f"NULLIF({sql}, {value!r}) if that value means that the date is missing"
    )


def _infer_date_format(value: str) -> str:
    """Return a format like that of `value`, as an example for an error message."""
    match = re.match(r"(\d+)([-/.])\d+[-/.](\d+)", value)
    if not match:
        return "%d.%m.%Y"
    first, separator, last = match.groups()
    year = "%Y" if len(last) == 4 else "%y"
    if len(first) == 4:
        return separator.join(["%Y", "%m", "%d"])
    if separator == "/" and int(first) <= 12:
        return separator.join(["%m", "%d", year])
    return separator.join(["%d", "%m", year])


def _find_distinct(operand: Vector) -> Vector:
    return Vector(operand.sql, _to_large_string(operand.array).unique())


def _to_large_string(array: pa.Array) -> pa.Array:
    return array.cast(pa.large_string())
