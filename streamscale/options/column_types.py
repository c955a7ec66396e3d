"""The types that `column_types` can declare for the columns of text files."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from streamscale.errors import OptionError
from streamscale.messages import format_option_name
from streamscale.options.fields import ValueType
from streamscale.options.value_types import parse_column_name, require_valid

TEMPORAL_TYPES = ("date", "timestamp")
_INTEGER_TYPES = [f"{prefix}int{bits}" for prefix in ("", "u") for bits in (8, 16, 32, 64)]
_TYPE_NAMES = ("string", "bool", *_INTEGER_TYPES, "float32", "float64", *TEMPORAL_TYPES)
_TYPE_ALIASES = {
    "str": "string",
    "text": "string",
    "large_string": "string",
    "boolean": "bool",
    "int": "int64",
    "float": "float64",
    "double": "float64",
    "date32[day]": "date",
    "datetime": "timestamp",
    "timestamp[us]": "timestamp",
}
_TYPE_WITH_FORMAT = re.compile(r"(date|timestamp)\((.+)\)")
_YEAR_DIRECTIVE = re.compile("%[YyGFDcx]")
_SAMPLE_TIME = datetime(2001, 11, 23, tzinfo=UTC)


def _parse_column_types(value: Any) -> tuple[tuple[str, str], ...]:
    """Return the sorted pairs of column name and normalized type."""
    require_valid(isinstance(value, Mapping))
    pairs = [
        (parse_column_name(name), normalize_column_type(dtype)) for name, dtype in value.items()
    ]
    return tuple(sorted(pairs))


def normalize_column_type(dtype: object) -> str:
    """Return the canonical name of a type, given as text or as a Python, NumPy or Arrow type."""
    text = str(getattr(dtype, "__name__", dtype)).strip()
    type_name, time_format = split_column_type(text)
    if time_format:
        _validate_time_format(time_format)
        return text
    if type_name == "float" and not isinstance(dtype, str | type):
        return "float32"  # Arrow's name for it
    type_name = _TYPE_ALIASES.get(type_name.lower(), type_name.lower())
    if type_name not in _TYPE_NAMES:
        raise OptionError(
            f"{format_option_name('column_types')} has the unknown type {text!r}; use one of "
            f"{', '.join(_TYPE_NAMES)}, date(FORMAT) or timestamp(FORMAT)"
        )
    return type_name


def split_column_type(column_type: str) -> tuple[str, str | None]:
    """Split `date(%d.%m.%Y)` into the type's name and its format."""
    if match := _TYPE_WITH_FORMAT.fullmatch(column_type):
        return match[1], match[2]
    return column_type, None


def _validate_time_format(time_format: str) -> None:
    try:
        require_valid(_YEAR_DIRECTIVE.search(time_format))
        datetime.strptime(_SAMPLE_TIME.strftime(time_format), time_format)
    except ValueError, re.PatternError:
        raise OptionError(
            f"{format_option_name('column_types')} has the invalid format {time_format!r}; use the "
            "directives of strptime, including a year, as in date(%d.%m.%Y)"
        ) from None


COLUMN_TYPES = ValueType(
    annotation="Mapping[Any, Any]",
    description="a mapping from column names to types",
    parse=_parse_column_types,
    flag_syntax="type_rules",
    metavar="NAME=TYPE",
)
