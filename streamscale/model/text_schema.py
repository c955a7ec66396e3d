"""How the columns of a dataset's text files are written. It holds no value of any column.

The columns' Arrow types are in `DatasetSchema.columns`, which binary files share.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.options.column_types import normalize_column_type, split_column_type


@fast_dataclass
class TextColumn:
    """How the values of one column are written."""

    declared_type: str | None = None
    """The column's entry in `column_types`."""
    decimal_mark: str | None = None
    """None if no value depends on it."""
    unit: str | None = None
    """A currency or `%`; empty for plain numbers, and None if the column holds no numbers."""
    is_zero_padded: bool = False
    """Whether the column holds only numbers, of which some have leading zeros."""
    is_numeric_key: bool = False
    """Whether the column is a key of `by` whose values were inferred to be numbers."""

    def merge(self, other: TextColumn, name: str) -> TextColumn:
        """Return the format of both columns together, or raise DataError if they conflict."""
        _validate_equal(name, "unit", self.unit, other.unit, "convert the values of one of them")
        suggestion = f"update one scaler with the other's files and {format_option('decimal')}"
        _validate_equal(name, "decimal mark", self.decimal_mark, other.decimal_mark, suggestion)
        suggestion = f"update one scaler with the other's files and {format_option('column_types')}"
        _validate_equal(name, "format", self.time_format, other.time_format, suggestion)
        return TextColumn(
            declared_type=other.declared_type or self.declared_type,
            decimal_mark=self.decimal_mark or other.decimal_mark,
            unit=other.unit if self.unit is None else self.unit,
            is_zero_padded=self.is_zero_padded or other.is_zero_padded,
            is_numeric_key=self.is_numeric_key or other.is_numeric_key,
        )

    @property
    def time_format(self) -> str | None:
        return split_column_type(self.declared_type or "")[1]


@fast_dataclass
class TextSchema:
    """How the text files of one dataset are written."""

    columns: Mapping[str, TextColumn] = field(default_factory=dict)
    column_names: tuple[str, ...] | None = None
    """The names of the fields of a file without a header; None if every file had one."""
    decimal_option: str | None = None
    """The `decimal` option of the fit."""

    def merge(self, other: TextSchema) -> TextSchema:
        """Return the schema of both datasets together, or raise DataError if they conflict."""
        if self.column_names and other.column_names and self.column_names != other.column_names:
            raise DataError(
                f"the text files without a header have the columns {list(self.column_names)} in "
                f"one dataset and {list(other.column_names)} in the other; fit both with the "
                f"same {format_option('column_names')}"
            )
        columns = dict(self.columns)
        for name, column in other.columns.items():
            columns[name] = columns.get(name, column).merge(column, name)
        column_names = self.column_names or other.column_names
        return TextSchema(columns, column_names, self.decimal_option or other.decimal_option)

    def to_json(self) -> dict[str, Any]:
        columns = [
            {
                "name": name,
                "declared_type": column.declared_type,
                "decimal_mark": column.decimal_mark,
                "unit": column.unit,
                "zero_padded": column.is_zero_padded,
                "numeric_key": column.is_numeric_key,
            }
            for name, column in self.columns.items()
        ]
        return {
            "columns": columns,
            "column_names": list(self.column_names or ()),
            "decimal": self.decimal_option,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> TextSchema:
        """Raise ValueError for a document that `to_json` cannot have returned."""
        match document:
            case {
                "columns": list(columns),
                "column_names": list(names),
                "decimal": None | "." | "," as decimal_option,
            } if _has_distinct_names(names):
                return cls(dict(map(_decode_column, columns)), tuple(names) or None, decimal_option)
        raise ValueError("the text schema has no valid columns, column_names and decimal")


def _decode_column(document: object) -> tuple[str, TextColumn]:
    """Return the name and the format of one entry of `columns`, or raise ValueError."""
    match document:
        case {
            "name": str(name),
            "declared_type": None | str() as declared_type,
            "decimal_mark": None | "." | "," as decimal_mark,
            "unit": None | str() as unit,
            "zero_padded": bool(is_zero_padded),
            "numeric_key": bool(is_numeric_key),
        } if declared_type is None or _is_column_type(declared_type):
            return name, TextColumn(
                declared_type, decimal_mark, unit, is_zero_padded, is_numeric_key
            )
    raise ValueError(f"the text schema has the invalid column {document!r}")


def _is_column_type(text: str) -> bool:
    """Return whether `text` is a valid value of `column_types`, in its normalized form."""
    try:
        return normalize_column_type(text) == text
    except OptionError:
        return False


def _has_distinct_names(names: list[Any]) -> bool:
    return all(isinstance(name, str) and name for name in names) and len(set(names)) == len(names)


def _validate_equal(
    name: str, attribute: str, first: str | None, second: str | None, suggestion: str
) -> None:
    """Raise DataError if two datasets give the column `name` different values of `attribute`."""
    if first is not None and second is not None and first != second:
        raise DataError(
            f"column {name!r} has the {attribute} {first!r} in one dataset and {second!r} in the "
            f"other; {suggestion}"
        )
