"""Errors about values, each with the line of an example. They read the file again, slowly."""

from collections.abc import Collection, Sequence
from itertools import batched
from typing import NamedTuple

import pyarrow as pa
from pyarrow import types

from streamscale.columnar.strings import build_string_array
from streamscale.errors import DataError
from streamscale.messages import format_option
from streamscale.sources.csv.columns import NONCANONICAL_NUMBER, ColumnFormat, convert_column
from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.evidence import ColumnEvidence
from streamscale.sources.csv.number_formats import (
    WORD_FORMS,
    Notation,
    classify_value,
    get_form,
    is_number,
)
from streamscale.sources.csv.summary_rows import is_summary_label
from streamscale.sources.csv.table import TextTable
from streamscale.sources.csv.text import Row, format_skip_lines

_MAX_HEADER_ROW_INDEX = 10
_MAX_SHOWN_CHARACTERS = 60
_ROWS_PER_CONVERSION = 1024


class Conflict(NamedTuple):
    """Why a column cannot be read in the type that it appears or is expected to have."""

    notations: Collection[Notation] | None
    """Those of the offending values; None for a noncanonical group key."""
    cause: str
    suggestion: str | None
    """None if it depends on the row."""


def format_type_option(name: str, column_type: str) -> str:
    """Return the option that declares `column_type` for column `name`."""
    return format_option("column_types", {name: column_type})


def create_conflict_error(
    tables: Sequence[TextTable],
    name: str,
    conflict: Conflict,
    evidence: ColumnEvidence,
    numeric_names: Collection[str],
    context: TextContext,
) -> DataError:
    """Return the error for `conflict` in column `name`, with the line of its first example.

    `tables` has one entry for each file. `numeric_names` are the numeric columns of the dataset.
    """
    table = tables[evidence.noncanonical_key_file]
    if conflict.notations is not None:
        table = tables[min(evidence.first_files[notation] for notation in conflict.notations)]
    column_index = table.names.index(name)
    for row_index, row in enumerate(table.iter_rows()):
        value = row.get_field(column_index)
        if _is_example(value, conflict, context):
            suggestion = conflict.suggestion
            if suggestion is None:
                suggestion = _build_word_suggestion(
                    table, row_index, row, value, numeric_names, context
                )
            return _create_value_error(table, row, name, conflict.cause, suggestion, context)
    return DataError(f"{table.file.location}: a value in column {name!r} {conflict.cause}")


def create_conversion_error(
    table: TextTable, name: str, column_format: ColumnFormat, context: TextContext
) -> DataError:
    """Return the error for the first value of the column that `convert_column` rejects."""
    column_index = table.names.index(name)
    dtype = column_format.dtype
    if declared_type := context.get_declared_type(name):
        cause = f"is not of the declared type {declared_type}"
    else:
        cause = f"is not of the type {dtype} that the column has in the training data"
    suggestion = "correct it"
    if types.is_integer(dtype):
        suggestion += f", give {format_type_option(name, 'float64')}"
    elif types.is_temporal(dtype):
        example = "date(%d.%m.%Y)" if types.is_date(dtype) else "timestamp(%d.%m.%Y %H:%M)"
        suggestion += f", give the column's format as in {format_type_option(name, example)}"

    def is_convertible(rows: Sequence[Row]) -> bool:
        values = build_string_array(row.get_field(column_index) for row in rows).cast(pa.string())
        try:
            convert_column(values, column_format, context.missing_values)
        except ValueError:
            return False
        return True

    for rows in batched(table.iter_rows(), _ROWS_PER_CONVERSION, strict=False):
        if is_convertible(rows):
            continue
        for row in rows:
            if not is_convertible([row]):
                return _create_value_error(table, row, name, cause, suggestion, context)
    return DataError(f"{table.file.location}: column {name!r} {cause}; {suggestion}")


def _is_example(value: str, conflict: Conflict, context: TextContext) -> bool:
    """Return whether `value` is one of those that cause `conflict`."""
    if conflict.notations is None:
        return NONCANONICAL_NUMBER.search(value) is not None
    return classify_value(value, context.missing_values) in conflict.notations


def _create_value_error(
    table: TextTable, row: Row, name: str, cause: str, suggestion: str, context: TextContext
) -> DataError:
    """Return the error for the value of column `name` in `row`."""
    value = row.get_field(table.names.index(name))[:_MAX_SHOWN_CHARACTERS]
    expected_type = context.get_expected_type(name)
    text_option = format_type_option(name, "string")
    if expected_type is None:
        suggestion += f", or keep the column as text with {format_option('exclude', name)}"
    elif name not in context.request.explicit_names and text_option not in suggestion:
        suggestion += f", or keep the column as text with {text_option}"
    location = table.file.location
    return DataError(
        f"{location}, line {row.line}: {value!r} in column {name!r} {cause}; {suggestion}"
    )


def _build_word_suggestion(
    table: TextTable,
    row_index: int,
    row: Row,
    value: str,
    numeric_names: Collection[str],
    context: TextContext,
) -> str:
    """List the corrections for the word `value` in a numeric column, the likeliest first."""
    fields = zip(table.names, row.fields, strict=False)
    cells = {field for name, field in fields if name in numeric_names}
    is_data = any(map(is_number, cells)) and not is_summary_label(value)
    is_only_word = sum(get_form(cell) in WORD_FORMS for cell in cells) == 1
    fits_flag = value.isprintable() and len(value) <= _MAX_SHOWN_CHARACTERS
    fits_flag &= set(value).isdisjoint(",=")

    suggestions = ["correct it"]
    if not is_data:
        suggestions = [f"give {format_skip_lines(row.line, row.last_line)} if the row is no data"]
    if (is_data or is_only_word) and fits_flag:
        verb = "fit again with" if context.stored_types else "give"
        suggestions.append(f"{verb} {format_option('missing_values', value)} if it means no value")
    if not is_data and row_index < _MAX_HEADER_ROW_INDEX and row.line > 1:
        suggestions.append(f"give {format_skip_lines(1, row.line - 1)} if it is the header")
    if row_index == 0 and not table.header:
        suggestions.append(f"give {format_option('header', True)} if it is a name")
    return ", ".join(suggestions)
