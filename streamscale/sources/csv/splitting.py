"""Which separator splits a text file, how many fields its table has, and where it starts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product, takewhile
from statistics import multimode

from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.header import (
    detect_header,
    get_columns,
    has_expected_names,
    resolve_header,
)
from streamscale.sources.csv.number_formats import (
    NUMBER_FORMS,
    WORD_FORMS,
    Form,
    get_form,
    is_number,
)
from streamscale.sources.csv.text import MAX_ROW_BYTES, SPACE, Row, TextFile

_SEPARATORS = ("\t", ";", "|", ",", SPACE)  # the first of equals wins
_SAMPLE_LINE_COUNT = 100
_COMMENT = re.compile(r"\s*#(?![\da-fA-F]+$)")  # not #7 or #ff0000


@fast_dataclass
class SplitSample:
    """The first rows of a file, as one separator splits them."""

    separator: str
    escape: str | None
    rows: list[Row]
    width: int
    start: int
    """The index of the table's first row."""
    has_wide_header: bool = False
    """Whether rows omit trailing fields that the header has."""
    has_row_names: bool = False

    def get_fields(self, start: int) -> list[list[str]]:
        return [row.fields for row in self.rows[start:]]

    def is_plausible(self) -> bool:
        """Return whether the separator gives several columns.

        Spaces count as separators only in rows with numbers, and not in one like `1 234`.
        """
        last = self.rows[-1].fields
        is_one_number = self.start > 0 and is_number(" ".join(last))
        has_numbers = any(map(is_number, last)) and not is_one_number
        return self.width > 1 and (self.separator != SPACE or has_numbers)

    def count_flaws(self) -> tuple[int, ...]:
        """Count ragged rows, titles, the absence of numbers, and words; the worst comes first."""
        ragged_count = 0
        if not self.has_wide_header:
            ragged_count = sum(len(row) != self.width for row in self.get_fields(self.start + 1))
        forms = [get_form(field) for field in self.rows[-1].fields]
        word_count = sum(form in WORD_FORMS for form in forms)
        return ragged_count, self.start, NUMBER_FORMS.isdisjoint(forms), word_count


def find_best_sample(file: TextFile, separator: str | None, context: TextContext) -> SplitSample:
    """Parse the first lines with `separator`, or if None with the one that fits them best."""
    lines = _read_first_lines(file)
    escapes = [None, "\\"] if any('\\"' in line for _, line in lines) else [None]
    present = [s for s in _SEPARATORS if s == SPACE or any(s in line for _, line in lines)]
    splits = []
    errors = []
    for candidate, escape in product([separator] if separator else present, escapes):
        try:
            rows = list(file.iter_rows(lines, candidate, escape))
        except FormatError as error:
            errors.append(error)
            continue
        if rows:
            split = SplitSample(candidate, escape, rows, *_find_width_and_start(rows))
            split = (
                _find_wide_header(split, context) or _find_row_names(split, lines, context) or split
            )
            if separator or split.is_plausible():
                splits.append(split)
    if splits:
        return min(splits, key=SplitSample.count_flaws)
    if not separator:
        return find_best_sample(file, ",", context)
    raise errors[0] if errors else FormatError(f"{file.location} is empty")


def is_comment(fields: Sequence[str]) -> bool:
    return _COMMENT.match(fields[0]) is not None


def count_filled(fields: Sequence[str]) -> int:
    """Count the fields, without the empty ones at the end."""
    return next(i for i in range(len(fields), 0, -1) if fields[i - 1].strip())


def can_omit_row_names(split: SplitSample) -> bool:
    """Return whether the row above the table could name all of its columns but the first."""
    if split.start == 0:
        return False
    names, first, *below = split.get_fields(split.start - 1)
    if is_comment(names) or not count_filled(names) == len(names) == split.width - 1:
        return False
    is_rectangular = all(len(fields) == split.width for fields in (first, *below))
    return is_rectangular and any(map(is_number, first)) and not detect_header(first, below, ())


def _find_width_and_start(sample: list[Row]) -> tuple[int, int]:
    """Return the field count of the table in `sample`, and the index of its first row."""
    rows = [row.fields for row in sample]
    comments = list(takewhile(is_comment, rows[:-1]))
    later = rows[(len(comments) + len(rows)) // 2 :]
    widths = Counter(map(len, rows))
    width = max(multimode(map(len, later)), key=lambda width: (widths[width], width))
    top = max((i + 1 for i, fields in enumerate(comments) if len(fields) != width), default=0)

    # Separators may trail on the header alone, on the rows alone, or on titles too.
    used = max(count_filled(fields) for fields in later if len(fields) == width)
    full = next(i for i in count(top) if used <= count_filled(rows[i]) <= width)
    has_numbers = any(is_number(field) for fields in later for field in fields)
    if has_numbers and not any(map(is_number, rows[full])) and detect_header(rows[full], later, ()):
        return width, full
    return width, next((i for i in range(top, full) if len(rows[i]) == width), full)


def _find_wide_header(split: SplitSample, context: TextContext) -> SplitSample | None:
    """Find a header above rows that omit their trailing fields."""
    if split.separator == SPACE:
        return None  # the omitted field of such a row could be any
    for index in range(split.start + 1):
        header, *below = split.get_fields(index)
        is_wide = count_filled(header) > split.width
        if index == split.start:
            is_wide = len(set(map(len, below))) > 1
        if is_comment(header) or not is_wide:
            continue
        if max(map(len, below)) > len(header) or detect_header(below[0], below[1:], ()):
            continue
        has_numeric_column = any(map(_contains_only_numbers, get_columns(below, split.width)))
        if has_numeric_column and resolve_header(header, below, context) is not False:
            width = max(count_filled(header), *map(len, below))
            return replace(split, width=width, start=index, has_wide_header=True)
    return None


def _find_row_names(
    split: SplitSample, lines: Sequence[tuple[int, str]], context: TextContext
) -> SplitSample | None:
    """Find the header of R's `write.table`, which has no field for the row names."""
    if context.read_options.header is False or not can_omit_row_names(split):
        return None
    header, *rows = split.rows[split.start - 1 :]
    line_texts = dict(lines)
    is_quoted = all(line_texts[row.line].startswith('"') for row in (header, *rows))
    # Under a header that is one field short, unquoted commas may be decimal marks.
    are_row_numbers = split.separator != "," and all(
        row.fields[0] == str(number) for number, row in enumerate(rows, 1)
    )
    if len(header.fields) == 1:  # this could be a title
        is_quoted &= all(row.fields[0].isdecimal() for row in rows)
        are_row_numbers = False
    is_expected = split.separator != "," and has_expected_names(header.fields, context)
    if is_quoted or are_row_numbers or is_expected:
        return replace(split, start=split.start - 1, has_row_names=True)
    return None


def _contains_only_numbers(column: Sequence[str]) -> bool:
    forms = set(map(get_form, column)) - {Form.MISSING}
    return bool(forms) and forms <= NUMBER_FORMS


def _read_first_lines(file: TextFile) -> list[tuple[int, str]]:
    """Return enough lines to show the table. They end within quotes only if one is never closed."""
    lines = []
    row_count = 0
    size = 0
    quote_count = 0
    for number, line in file.iter_lines():
        lines.append((number, line))
        quote_count += line.replace('\\"', "").count('"')
        size += len(line)
        is_row_end = quote_count % 2 == 0
        if is_row_end and line.strip(' \t",;|') and not _COMMENT.match(line):
            row_count += 1
        if (row_count >= _SAMPLE_LINE_COUNT and is_row_end) or size > 2 * MAX_ROW_BYTES:
            break
    return lines
