"""The table within a text file: its separator, its header, and the lines above it."""

from dataclasses import replace

from streamscale.messages import format_count, format_option
from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.header import (
    create_column_names,
    is_column_number_row,
    is_horizontal_rule,
    resolve_header,
)
from streamscale.sources.csv.number_formats import is_number
from streamscale.sources.csv.splitting import (
    SplitSample,
    can_omit_row_names,
    count_filled,
    find_best_sample,
    is_comment,
)
from streamscale.sources.csv.table import TextTable
from streamscale.sources.csv.text import SPACE, Row, TextFile, format_skip_lines
from streamscale.storage.location import Location


def find_table(location: Location, context: TextContext) -> TextTable:
    """Detect the separator, the title lines and the header of the text file at `location`."""
    read_options = context.read_options
    file = TextFile(location, read_options.encoding or "utf-8", read_options.skip_lines or ())
    split = find_best_sample(file, read_options.separator, context)
    _validate_no_rule(file, split)
    has_header = split.has_row_names or _resolve_has_header(file, split, context)
    if not has_header:
        split = _extend_to_ragged_rows(split, context)
    _validate_titles(file, split, has_header)

    first = split.rows[split.start]
    header = []
    names = list(context.column_names or ())
    skipped_above = range(1, first.line)
    if has_header:
        names = [field.strip() for field in first.fields]
        if split.has_row_names:
            names.insert(0, "")
        skipped_above = range(1, first.last_line + 1)
    names = [*names, *[""] * split.width][: split.width]
    if has_header:
        header = names
    if data_rows := split.rows[split.start + has_header :]:
        _validate_no_column_number_row(file, data_rows[0])

    return TextTable(
        file=replace(file, skipped_lines=[*filter(None, [*file.skipped_lines, skipped_above])]),
        separator=split.separator,
        escape=split.escape,
        header=header,
        names=create_column_names(names),
        header_lines=range(first.line, skipped_above.stop),
        has_row_names=split.has_row_names,
    )


def _resolve_has_header(file: TextFile, split: SplitSample, context: TextContext) -> bool:
    """Return whether the first row of the table is its header, or raise if that is unclear."""
    first = split.rows[split.start]
    _validate_header_is_complete(file, split, context)
    has_header = resolve_header(first.fields, split.get_fields(split.start + 1), context)
    if has_header is None:
        raise file.create_line_error(
            first.line,
            f"this may be the header or data; give {format_option('header', True)} or "
            f"{format_option('header', False)}, or {format_skip_lines(1, first.last_line)} if it "
            "is a title",
        )
    return has_header


def _validate_header_is_complete(file: TextFile, split: SplitSample, context: TextContext) -> None:
    """Raise FormatError if the row above the table may be a title, or a header one field short."""
    if not can_omit_row_names(split) or (split.width == 2 and context.read_options.header is None):
        return
    above = split.rows[split.start - 1]
    if any(map(is_number, above.fields)):
        return
    names = ["row", *(field.strip() for field in above.fields)]
    raise file.create_line_error(
        above.line,
        f"{format_count(len(above.fields), 'field')}, where the rows below have {split.width}; "
        f"give {format_skip_lines(1, above.last_line)} if it is a title, and also "
        f"{format_option('column_names', names)} if it is a header that omits the row names",
    )


def _extend_to_ragged_rows(split: SplitSample, context: TextContext) -> SplitSample:
    """Extend a table without a header to the rows that omit, or add, trailing fields."""
    if split.separator == SPACE:
        return split
    widths = set(map(len, split.get_fields(split.start)))
    start = split.start
    while start > 0:
        above = split.rows[start - 1].fields
        if is_comment(above) or len(above) not in widths or not any(map(is_number, above)):
            break
        start -= 1
    width = split.width
    for fields in split.get_fields(start):
        is_expected = len(fields) == len(context.column_names or ())
        if is_expected or not any(map(is_number, fields[split.width :])):
            width = max(width, len(fields))
    return replace(split, start=start, width=width)


def _validate_titles(file: TextFile, split: SplitSample, has_header: bool) -> None:
    """Raise FormatError if the lines above the table may be part of it."""
    titles = [row.fields for row in split.rows[: split.start] if not is_comment(row.fields)]
    if not titles:
        return
    number_count = sum(is_number(field) for fields in titles for field in fields)
    if has_header and number_count <= 1 and max(map(count_filled, titles)) <= split.width:
        return
    alternative = "name every column"
    if split.separator == "," and max(map(len, titles)) == 1:
        option = format_option("separator", ";")
        alternative = f"give {option} if it is one column with decimal commas"
    first = split.rows[split.start]
    raise file.create_line_error(
        first.line,
        f"{format_count(len(first.fields), 'field')}, unlike the lines above; give "
        f"{format_skip_lines(1, first.line - 1)} "
        f"if they are no part of the table, or {alternative}",
    )


def _validate_no_rule(file: TextFile, split: SplitSample) -> None:
    """Raise FormatError for a row of dashes under the header, which would be a row of nulls."""
    below = split.rows[split.start + 1 :]
    if below and is_horizontal_rule(below[0].fields):
        option = format_skip_lines(below[0].line, below[0].last_line)
        raise file.create_line_error(
            below[0].line, f"this row of dashes is not data; give {option}"
        )


def _validate_no_column_number_row(file: TextFile, row: Row) -> None:
    if is_column_number_row(row.fields):
        option = format_skip_lines(row.line, row.last_line)
        suggestion = f"give {option}, or write its numbers with a minus sign"
        raise file.create_line_error(
            row.line, f"this row may only number the columns; {suggestion}"
        )
