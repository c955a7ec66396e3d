"""Whether a table's first row is its header, and what its columns are called."""

import re
from collections.abc import Collection, Sequence
from itertools import count, pairwise

from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.number_formats import (
    AMBIGUOUS_FORMS,
    FRACTION_FORMS,
    NUMBER_FORMS,
    WORD_FORMS,
    Form,
    get_form,
    is_number,
)

_NAME = re.compile(r"[#%$€£]|.*\w.*", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_RULE = re.compile(r"[-–—=_+:\s]*[-–—=_][-–—=_+:\s]*")
_YEARS = range(1800, 2200)
_FRACTION_FORMS = {*FRACTION_FORMS, *AMBIGUOUS_FORMS.values()}
_SAMPLE_ROW_COUNT = 20
_OUTLIER_RATIO = 5
_MIN_DESCENDING_LENGTH = 6  # shorter rows of data often descend by chance

type Fields = Sequence[str]


def resolve_header(first: Fields, below: Sequence[Fields], context: TextContext) -> bool | None:
    """Return whether the row `first` is the header of the rows `below`, or None if unclear.

    The options and the stored schema take precedence over `detect_header`.
    """
    if context.read_options.header is not None:
        return context.read_options.header
    if has_expected_names(first, context):
        return True
    is_header = detect_header(first, below, context.missing_values)
    if is_header is not None:
        return is_header
    if context.column_names:
        is_pandas_header = _is_index_sequence(first) and not context.read_options.column_names
        return None if is_pandas_header else False
    words = [field.strip() for field in first if not is_number(field)]
    return True if any(word in context.stored_types for word in words) else None


def has_expected_names(fields: Fields, context: TextContext) -> bool:
    """Return whether `fields` are names from `column_names` or from the training data."""
    names = [field.strip() for field in fields if field.strip()]
    expected_names = list(context.column_names or context.stored_types)
    if context.column_names or any(map(is_number, names)):
        # Data may hold some of these names by chance, but hardly all of them in order.
        if names == expected_names:
            return True
        return sorted(names) == sorted(expected_names) and not any(map(is_number, names))
    return len(set(names)) == len(names) and set(names) <= set(expected_names)


def detect_header(
    first: Fields, below: Sequence[Fields], missing_texts: Collection[str]
) -> bool | None:
    """Return whether the row `first` is the header of the rows `below`, or None if unclear.

    docs/csv.md lists the rules.
    """
    first = [field.strip() for field in first]
    numbers = [field for field in first if get_form(field, missing_texts) in NUMBER_FORMS]
    words = [field for field in first if get_form(field, missing_texts) in WORD_FORMS]
    columns = get_columns(below[-_SAMPLE_ROW_COUNT:], len(first))
    forms = [[get_form(field, missing_texts) for field in column] for column in columns]
    pairs = zip(first, forms, strict=True)
    above_numbers = [field for field, column in pairs if _is_mostly_numbers(column)]
    names = {field for field in above_numbers if _NAME.fullmatch(field)}.intersection(words)
    is_indexed = not first[0] and bool(below) and below[0][0] in ("0", "1")
    if not numbers:
        has_gaps = above_numbers or len(words) < sum(map(bool, first))
        return True if names or is_indexed or not has_gaps else None

    if len(names) > len(numbers) or _is_year_sequence(numbers):
        return True
    are_floats = all(map(_FRACTION_FORMS.issuperset, forms))
    if _is_index_sequence(numbers) and (is_indexed or (are_floats and len(numbers) > 2)):
        return True
    if _is_index_sequence(first) and (len(first) > 1 or are_floats):
        return None
    is_named = is_indexed or any(word[0].isalpha() for word in words)
    is_distinctive = len(first) > 2 and not all(map(_is_ascending, below))
    if names or (_is_ascending(first) and (is_named or is_distinctive)):
        return None
    if _is_descending_axis(first) and not all(map(_is_descending_axis, below)):
        return None
    return None if _is_outlier_row(first, columns) else False


def get_columns(rows: Sequence[Fields], column_count: int) -> list[list[str]]:
    """Transpose the first `column_count` fields of `rows`, which may be shorter."""
    return [[row[i] for row in rows if i < len(row)] for i in range(column_count)]


def is_column_number_row(fields: Fields) -> bool:
    """Match `(1),(2)` under the header of a printed table. To an accountant that is -1, -2."""
    numbers = [field.strip() for field in fields if is_number(field)]
    labels = [f"({i})" for i in range(1, len(fields) + 1)]
    return bool(numbers) and numbers in (labels[: len(numbers)], labels[-len(numbers) :])


def is_horizontal_rule(fields: Fields) -> bool:
    """Match a row of dashes. A single `-` or `--` is a missing value instead."""
    filled = [field for field in fields if field.strip()]
    is_long = len(filled) > 1 or len("".join(filled).strip()) > 2
    return is_long and all(map(_RULE.fullmatch, filled))


def create_column_names(header: Fields) -> list[str]:
    """Turn empty and repeated names into `column3` and `name_1`."""
    requested = [name or f"column{i}" for i, name in enumerate(header)]
    taken = set(requested)
    names = dict[str, None]()
    for name in requested:
        alternatives = (other for i in count(1) if (other := f"{name}_{i}") not in taken)
        distinct = next(alternatives) if name in names else name
        taken.add(distinct)
        names[distinct] = None
    return list(names)


def _is_mostly_numbers(column: Sequence[Form]) -> bool:
    return sum(form in NUMBER_FORMS for form in column) >= max(
        1, sum(form in WORD_FORMS for form in column)
    )


def _is_index_sequence(fields: Fields) -> bool:
    """Match `0,1,2`, as pandas names the columns of an array."""
    return all(field.strip() == str(i) for i, field in enumerate(fields))


def _is_year(field: str) -> bool:
    return field.isdecimal() and len(field) == 4 and int(field) in _YEARS


def _is_year_sequence(numbers: Fields) -> bool:
    """Match consecutive years, or three or more in even steps, in either direction."""
    if not all(map(_is_year, numbers)):
        return False
    steps = {int(second) - int(first) for first, second in pairwise(numbers)}
    if len(steps) != 1 or steps == {0}:
        return False
    return len(numbers) > 2 or steps <= {1, -1}


def _parse_plain_numbers(fields: Fields) -> list[float]:
    return [float(field.replace(",", ".")) for field in fields if _PLAIN_NUMBER.fullmatch(field)]


def _is_ascending(fields: Fields) -> bool:
    """Match numbers that ascend as names do: `name,50,90`, or wavelengths above a spectrum."""
    numbers = _parse_plain_numbers(fields)
    return bool(numbers) and all(first < second for first, second in pairwise(numbers))


def _is_descending_axis(fields: Fields) -> bool:
    """Match numbers such as wavenumbers, which descend in even steps or through many fields."""
    steps = [first - second for first, second in pairwise(_parse_plain_numbers(fields))]
    if len(steps) < 2 or min(steps) <= 0:
        return False
    return len(steps) + 1 >= _MIN_DESCENDING_LENGTH or max(steps) < 1.05 * min(steps)


def _is_outlier_row(first: Fields, columns: Sequence[Fields]) -> bool:
    """Return whether `first` has distinct numbers, most of which do not resemble their columns."""
    pairs = [pair for pair in zip(first, columns, strict=True) if _PLAIN_NUMBER.fullmatch(pair[0])]
    if len(pairs) < 2 or len({field for field, _ in pairs}) < len(pairs):
        return False
    return 2 * sum(_is_outlier(field, column) for field, column in pairs) > len(pairs)


def _is_outlier(field: str, column: Fields) -> bool:
    """Return whether the number `field` is an integer among fractions, or far above `column`."""
    forms = set(map(get_form, column)) - {Form.MISSING}
    if forms and forms <= _FRACTION_FORMS and get_form(field) is Form.INTEGER:
        return True
    magnitudes = list(map(abs, _parse_plain_numbers(column)))
    (number,) = _parse_plain_numbers([field])
    return bool(magnitudes) and abs(number) > _OUTLIER_RATIO * max(*magnitudes, 1)
