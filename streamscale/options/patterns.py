"""Column patterns: an option names a column exactly, or by a glob."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from streamscale.errors import ColumnError
from streamscale.messages import format_names, format_suggestion
from streamscale.options.fields import ALL_COLUMNS

_WILDCARD = re.compile(r"[*?\[]")


def is_match(name: str, pattern: str) -> bool:
    """Return whether the column `name` equals `pattern`, or matches it as a glob."""
    return name == pattern or fnmatchcase(name, pattern)


def expand_pattern(option_name: str, pattern: str, column_names: Collection[str]) -> list[str]:
    """Return the `column_names` that match `pattern`, which is not a glob if it is one of them.

    If none matches, raise a ColumnError that names `option_name` as the origin of the pattern.
    """
    if pattern in column_names:
        return [pattern]
    if pattern == ALL_COLUMNS:
        return list(column_names)
    if _WILDCARD.search(pattern):
        matches = [name for name in column_names if fnmatchcase(name, pattern)]
        if matches:
            return matches
    raise build_column_error(option_name, pattern, column_names)


def expand_patterns(
    option_name: str, patterns: Iterable[str], column_names: Collection[str]
) -> list[str]:
    """Return the results of `expand_pattern` for all `patterns`, in order and without repeats."""
    matches = []
    for pattern in patterns:
        matches += expand_pattern(option_name, pattern, column_names)
    return list(dict.fromkeys(matches))


def build_column_error(
    option_name: str, pattern: str, column_names: Collection[str]
) -> ColumnError:
    """Return the error for an option whose `pattern` matches none of `column_names`."""
    hint = format_suggestion(pattern, column_names)
    if not hint:
        hint = f"; the columns are {format_names(column_names)}"
    return ColumnError(f"{option_name} names {pattern!r}, which matches no column{hint}")
