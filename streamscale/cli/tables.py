"""Plain-text tables. Printing them with rich would double the run time of `show`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import click

from streamscale.messages import escape_control_characters

MAX_LINE_WIDTH = 100

_MAX_FIRST_COLUMN_WIDTH = 24  # applies only if the table would be too wide
_COLUMN_GAP = "  "


class _TableColumn(NamedTuple):
    cells: list[str]
    """The heading, and then one cell for each row."""
    is_text: bool


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a blank line and a table, with text aligned left and numbers right.

    Columns without any value are omitted. To fit `MAX_LINE_WIDTH`, a very long first or last cell
    is printed on a separate line.
    """
    columns = _format_columns(headings, rows)
    widths = [max(map(len, column.cells)) for column in columns]
    min_table_width = sum(widths[:-1]) + len(_COLUMN_GAP) * len(widths) + len(headings[-1])
    if len(columns) > 1 and min_table_width > MAX_LINE_WIDTH:
        cell_widths = map(len, columns[0].cells)
        widths[0] = max(width for width in cell_widths if width <= _MAX_FIRST_COLUMN_WIDTH)

    aligned_columns = map(_align_cells, columns, widths)
    lines = [""]
    for cells in zip(*aligned_columns, strict=True):
        lines += _format_row(list(cells), widths[0], can_wrap_last=columns[-1].is_text)
    click.echo("\n".join(lines))


def _format_columns(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[_TableColumn]:
    """Return the columns that have at least one non-empty cell."""
    columns = []
    for heading, values in zip(headings, zip(*rows, strict=True), strict=False):
        cells = list(map(_format_cell, values))
        if any(cells):
            is_text = any(isinstance(value, str) for value in values)
            columns.append(_TableColumn([heading, *cells], is_text))
    return columns


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e6 <= abs(value) < 1e12 else f"{value:,.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return escape_control_characters(value)


def _align_cells(column: _TableColumn, width: int) -> list[str]:
    align = str.ljust if column.is_text else str.rjust
    return [align(cell, width) for cell in column.cells]


def _format_row(cells: list[str], first_column_width: int, *, can_wrap_last: bool) -> list[str]:
    """Return the one to three lines of a row of aligned `cells`."""
    lines = []
    if len(cells[0]) > first_column_width:
        lines.append(cells[0])
        cells[0] = " " * first_column_width
    line = _COLUMN_GAP.join(cells).rstrip()
    if len(line) > MAX_LINE_WIDTH and can_wrap_last and len(cells) > 1 and cells[-1].strip():
        lines.append(_COLUMN_GAP.join(cells[:-1]).rstrip())
        line = _COLUMN_GAP + cells[-1].rstrip()
    lines.append(line)
    return lines
