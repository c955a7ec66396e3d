"""One block of a text column: counting the notations of its values, and converting them.

A column may be compact, and only its entries are then examined and converted.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.compact import count_entry_uses, count_nulls, get_entries, replace_entries
from streamscale.columnar.numbers import get_validity_mask, view_as_numpy, wrap_as_arrow
from streamscale.columnar.strings import build_string_array
from streamscale.model.array_types import Bytes, Codes
from streamscale.sources.csv.evidence import NotationCounts
from streamscale.sources.csv.kernels.numbers import MAX_EXACT_INTEGER
from streamscale.sources.csv.number_formats import (
    CURRENCY_PATTERN,
    DIGIT_GROUP_SEPARATORS,
    MISSING_TEXTS,
    OTHER_MARK,
    Form,
    Notation,
    classify_shape,
)

NONCANONICAL_NUMBER = re.compile(r"^\s*(\+[\d.,]|-?0\d)|\d[eE][-+]?\d|[.,]\d+0\s*$")
"""Matches a number that can be written more briefly, other than `1.0` for 1."""

_MAX_SHAPES = 1000  # a numeric column has far fewer
_TRIAL_CAST_ROWS = 16
_MISSING_TEXT_ARRAY = build_string_array(MISSING_TEXTS)
_ZERO = np.uint8(ord("0"))
_ONE = np.uint8(ord("1"))
_NINE = np.uint8(ord("9"))


class ColumnFormat(NamedTuple):
    """How the text of a column is converted."""

    dtype: pa.DataType
    decimal_mark: str | None = None
    time_format: str | None = None
    has_fractions: bool = False
    """Whether an integer may be written like `7.0`."""
    needs_range_check: bool = False
    """Whether the conversion to an integer type may fail."""


class _DistinctText(NamedTuple):
    values: pa.Array
    repeat_counts: Any
    null_count: int


def compute_max_magnitude(numbers: pa.Array) -> float:
    """Return the largest absolute value, or NaN. The parser stores zero for a null."""
    values = view_as_numpy(get_entries(numbers))
    return float(np.maximum(-float(values.min(initial=0)), values.max(initial=0)))


def cast_if_plain(column: pa.Array, dtype: pa.DataType, decimal_mark: str) -> pa.Array:
    """Return a text `column` as int64 or float64 `dtype` if it has only plain numbers.

    Otherwise it is unchanged. This is much faster than `count_notations`. A bare cast would also
    accept 007, 0x1F and nan.
    """
    text = get_entries(column)
    if dtype == pa.int64():
        offsets = _get_offsets(text)
        multibyte_offsets = offsets[:-1][np.diff(offsets) > 1]
        if _ZERO in _get_data(text)[multibyte_offsets]:
            return column
    elif decimal_mark != ".":
        return column
    try:
        numbers = text.cast(dtype)
    except pa.ArrowInvalid:
        return column
    is_exact = compute_max_magnitude(numbers) < MAX_EXACT_INTEGER
    return replace_entries(column, numbers) if is_exact else column


def count_notations(
    columns: Iterable[pa.Array], missing_texts: Collection[str]
) -> Iterator[NotationCounts]:
    """Count the values of each of the text `columns`, and its distinct values, by notation."""
    # Most of the cost is per call, so columns with few distinct values are classified together.
    group: list[_DistinctText] = []
    value_count = 0
    for distinct_text in map(_find_distinct_text, columns):
        if group and value_count + len(distinct_text.values) > _MAX_SHAPES:
            yield from _count_group_notations(group, missing_texts)
            group = []
            value_count = 0
        group.append(distinct_text)
        value_count += len(distinct_text.values)
    if group:
        yield from _count_group_notations(group, missing_texts)


def _find_distinct_text(column: pa.Array) -> _DistinctText:
    if isinstance(column, pa.DictionaryArray):
        values = column.dictionary
        repeat_counts = count_entry_uses(column)
    else:
        values, counts = column.value_counts().flatten()
        repeat_counts = view_as_numpy(counts)
    return _DistinctText(values, repeat_counts, count_nulls(column))


def _count_group_notations(
    group: Sequence[_DistinctText], missing_texts: Collection[str]
) -> Iterator[NotationCounts]:
    values = pa.concat_arrays([text.values for text in group])
    shapes = _compute_shapes(_normalize_text(values, missing_texts)).dictionary_encode()
    notations = list(map(classify_shape, shapes.dictionary[:_MAX_SHAPES].to_pylist()))
    notations.append(Notation(Form.WORD))  # stands for all further shapes
    distinct_notations = list(dict.fromkeys(notations))
    index_by_shape = np.array(list(map(distinct_notations.index, notations)))
    notation_indices = index_by_shape.take(view_as_numpy(shapes.indices), mode="clip")
    if (is_valid := get_validity_mask(shapes)) is not None:
        notation_indices[~is_valid] = len(distinct_notations)  # missing values are not counted

    start = 0
    for text in group:
        indices = notation_indices[start : start + len(text.values)]
        start += len(text.values)
        counts = NotationCounts(text.null_count)
        for counter, weights in (
            (counts.values, text.repeat_counts),
            (counts.distinct_values, None),
        ):
            totals = np.bincount(indices, weights).astype(np.int64).tolist()
            counter.update(
                {
                    notation: total
                    for notation, total in zip(distinct_notations, totals, strict=False)
                    if total
                }
            )
        yield counts


def has_noncanonical_number(text: pa.Array) -> bool:
    distinct_text = get_entries(text).unique()
    return bool(pc.match_substring_regex(distinct_text, NONCANONICAL_NUMBER.pattern).true_count)


def convert_column(
    column: pa.Array, column_format: ColumnFormat, missing_texts: Collection[str]
) -> pa.Array:
    """Convert a block of a column, or raise ValueError if a value does not fit the format."""
    values = get_entries(column)
    if values.type == column_format.dtype:
        return column
    if column_format.dtype == pa.null():
        return pa.nulls(len(column))
    return replace_entries(column, _convert_values(values, column_format, missing_texts))


def _convert_values(
    values: pa.Array, column_format: ColumnFormat, missing_texts: Collection[str]
) -> pa.Array:
    dtype = column_format.dtype
    is_integer = pa.types.is_integer(dtype)
    if values.type == pa.string() and dtype != pa.string():
        text = _normalize_text(values, missing_texts)
        if dtype == pa.bool_():
            return text.cast(dtype)
        if pa.types.is_temporal(dtype):
            return _parse_times(text, dtype, column_format.time_format)
        parsed_type = dtype if is_integer and not column_format.has_fractions else pa.float64()
        values = _parse_numbers(text, parsed_type, column_format.decimal_mark or ".")
    return values.cast(dtype, safe=is_integer)


def _parse_numbers(text: pa.Array, dtype: pa.DataType, decimal_mark: str) -> pa.Array:
    """Parse numbers that may have units, thousands separators or accounting signs."""
    if decimal_mark == ".":
        with suppress(pa.ArrowInvalid):
            text[:_TRIAL_CAST_ROWS].cast(dtype)  # a cast that fails on every row is slow
            return text.cast(dtype)
    encoded = text.dictionary_encode()
    distinct = pc.replace_substring_regex(encoded.dictionary, "[(−]", "-")
    distinct = pc.replace_substring_regex(distinct, f"(?i){CURRENCY_PATTERN}", "")
    ignored_characters = rf"[\s{DIGIT_GROUP_SEPARATORS}%)+{OTHER_MARK[decimal_mark]}]"
    distinct = pc.replace_substring_regex(distinct, ignored_characters, "")
    distinct = pc.replace_substring_regex(distinct, "^(.*)-$", r"-\1")
    distinct = pc.replace_substring(distinct, ",", ".")
    return distinct.cast(dtype).take(encoded.indices)


def _parse_times(text: pa.Array, dtype: pa.DataType, time_format: str | None) -> pa.Array:
    """Parse ISO 8601 or `time_format`. Times with an offset are converted to UTC."""
    if time_format is None:
        try:
            return text.cast(dtype)
        except pa.ArrowInvalid:
            if pa.types.is_date(dtype):
                raise
            return text.cast(pa.timestamp(dtype.unit, "UTC")).cast(dtype)

    # pyarrow's strptime turns 31 February into a day of March, and has no %f.
    encoded = text.dictionary_encode()
    times = [datetime.strptime(value, time_format) for value in encoded.dictionary.to_pylist()]
    if pa.types.is_timestamp(dtype):
        times = [time.astimezone(UTC) if time.tzinfo else time for time in times]
    naive_times = np.array([time.replace(tzinfo=None) for time in times], "datetime64[us]")
    timestamps = wrap_as_arrow(naive_times.view(np.int64)).view(pa.timestamp("us"))
    return timestamps.cast(dtype).take(encoded.indices)


def _normalize_text(text: pa.Array, missing_texts: Collection[str]) -> pa.Array:
    """Strip whitespace, and replace `MISSING_TEXTS` and `missing_texts` with null."""
    text = pc.utf8_trim_whitespace(text)
    is_missing = pc.is_in(pc.ascii_lower(text), _MISSING_TEXT_ARRAY)
    if missing_texts:
        is_missing = pc.or_(is_missing, pc.is_in(text, build_string_array(missing_texts)))
    return pc.if_else(is_missing, pa.nulls(len(text), text.type), text)


def _compute_shapes(text: pa.Array) -> pa.Array:
    """Replace each digit with 1, except a leading 0 or 9, which alone can change a notation."""
    data = _get_data(text)
    is_digit = data - _ZERO < 10
    follows_digit = np.insert(is_digit, 0, False)
    follows_digit[_get_offsets(text)] = False
    is_preserved = ~is_digit | (~follows_digit[:-1] & ((data == _ZERO) | (data == _NINE)))
    buffers = [*text.buffers()[:2], pa.py_buffer(np.where(is_preserved, data, _ONE))]
    return pa.Array.from_buffers(text.type, len(text), buffers)


def _get_offsets(text: pa.Array) -> Codes:
    """Return the offset buffer of a `string` array that is not a slice."""
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1)


def _get_data(text: pa.Array) -> Bytes:
    return np.frombuffer(text.buffers()[2], np.uint8)
