"""The options for reading a dataset."""

import codecs
import re
from collections.abc import Iterable, Set
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.column_types import COLUMN_TYPES
from streamscale.options.cpus import count_usable_cpus
from streamscale.options.fields import ValueType, declare_option, get_option_specs
from streamscale.options.value_types import (
    BOOLEAN,
    build_choice_type,
    build_integer_type,
    parse_column_name,
    parse_text,
    require_valid,
)

_MAX_THREAD_COUNT = 4096
# Printable ASCII other than the double quote, and the control characters that serve as separators.
_SEPARATOR_PATTERN = r"space|[\t -!#-~\x01\x1f]"


def _parse_executor(value: Any) -> Any:
    require_valid(hasattr(value, "submit"))
    return value


def _parse_line_ranges(value: Any) -> tuple[range, ...]:
    """Parse line numbers given as `2`, `"1-5"`, `"1,3"`, `range(1, 6)`, or a list of those."""
    if isinstance(value, str):
        items = value.split(",")
    elif isinstance(value, Iterable) and not isinstance(value, range):
        items = list(value)
    else:
        items = [value]
    return tuple(map(_parse_line_range, items))


def _parse_line_range(value: Any) -> range:
    if isinstance(value, range):
        lines = value
    else:
        first, dash, last = str(value).partition("-")
        if not dash:
            last = first
        lines = range(int(first), int(last) + 1)
    require_valid(len(lines) > 0 and lines.start > 0 and lines.step > 0)
    return lines


def _parse_separator(value: Any) -> str:
    separator = parse_text(value)
    if separator in ("\\t", "tab"):
        return "\t"
    require_valid(re.fullmatch(_SEPARATOR_PATTERN, separator))
    return separator


def _parse_encoding(value: Any) -> str:
    try:
        "a".encode(value)  # unlike codecs.lookup, this rejects binary codecs such as base64
    except LookupError:
        raise ValueError from None
    return codecs.lookup(value).name


def _parse_header_names(value: Any) -> tuple[str, ...]:
    require_valid(not isinstance(value, Set))  # a set has no order
    names = tuple(map(parse_column_name, [value] if isinstance(value, str) else value))
    require_valid(all(names) and 0 < len(names) == len(set(names)))
    return names


_EXECUTOR = ValueType(
    "Executor", "a concurrent.futures.Executor or a Dask Client", _parse_executor, flag_syntax=None
)
_SEPARATOR = ValueType(
    "str", "one ASCII character, 'tab' or 'space'", _parse_separator, metavar="CHARACTER"
)
_ENCODING = ValueType("str", "the name of a text encoding", _parse_encoding, metavar="NAME")
_LINE_RANGES = ValueType(
    "Lines", "line numbers from 1, or ranges such as '1-5'", _parse_line_ranges, "list", "N,A-B"
)
_HEADER_NAMES = ValueType(
    "Names", "a list of distinct, non-empty names", _parse_header_names, "list", "A,B"
)


@fast_dataclass
class ReadOptions:
    """Where the work runs, and how CSV files are parsed. Only CSV options have a stored name."""

    threads: int = declare_option(
        build_integer_type(1, _MAX_THREAD_COUNT),
        "The number of threads.",
        default=0,
        default_text="all usable CPUs",
    )
    executor: Any = declare_option(
        _EXECUTOR, "The concurrent.futures.Executor or Dask client that runs the tasks."
    )
    progress: bool | None = declare_option(
        BOOLEAN, "Show a progress bar.", default_text="on a terminal"
    )
    separator: str | None = declare_option(
        _SEPARATOR,
        "The field separator of a CSV file: a character, tab or space.",
        default_text="detected",
        stored_name="separator",
    )
    decimal: str | None = declare_option(
        build_choice_type(".", ","),
        "The decimal mark of ambiguous numbers in a CSV file.",
        default_text="detected",
        stored_name="decimal",
    )
    encoding: str | None = declare_option(
        _ENCODING, "The text encoding of a CSV file.", default_text="utf-8", stored_name="encoding"
    )
    header: bool | None = declare_option(
        BOOLEAN, "Whether a CSV file has a header.", default_text="detected", stored_name="header"
    )
    skip_lines: tuple[range, ...] | None = declare_option(
        _LINE_RANGES, "The lines of a CSV file to skip, numbered from 1.", stored_name="skip_lines"
    )
    column_types: tuple[tuple[str, str], ...] | None = declare_option(
        COLUMN_TYPES,
        "The types of CSV columns, such as string or date(%d.%m.%Y).",
        default_text="inferred",
        stored_name="column_types",
    )
    column_names: tuple[str, ...] | None = declare_option(
        _HEADER_NAMES,
        "The column names of a CSV file without a header.",
        stored_name="column_names",
    )

    def __post_init__(self) -> None:
        if not self.threads:
            object.__setattr__(self, "threads", count_usable_cpus())

    @property
    def csv_options(self) -> dict[str, Any]:
        """The CSV options that are set, by stored name. The digests of outputs include them."""
        values = {}
        for name, spec in get_option_specs(ReadOptions).items():
            value = getattr(self, name)
            if spec.stored_name and value is not None:
                values[spec.stored_name] = value
        return values
