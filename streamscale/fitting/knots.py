"""Bounds on the knots of grouped quantile curves, which share a table as wide as the longest."""

from streamscale.errors import DataError
from streamscale.model.array_types import Floats, Records
from streamscale.model.model import Column
from streamscale.options.fit import FitOptions
from streamscale.options.operations import MAX_QUANTILE_COUNT
from streamscale.options.pipeline import Operation

_MAX_KNOTS_PER_COLUMN = 20_000_000


def count_rows(statistics: Records) -> Floats:
    """Return the row count, with missing and infinite values, for each of the moments."""
    row_counts: Floats = statistics["count"] + statistics["missing"] + statistics["infinite"]
    return row_counts


def get_max_knots(column: Column, options: FitOptions) -> int:
    """Return a bound that affects no group's curve, but only the curve over all rows."""
    group_statistics = column.moments[1:]
    if not len(group_statistics):
        return MAX_QUANTILE_COUNT
    max_group_rows = max(int(count_rows(group_statistics).max()), 2)
    # Only unseen groups and groups without values use the curve over all rows.
    if options.on_unseen == "error" and group_statistics["count"].all():
        return max_group_rows
    return max(max_group_rows, _MAX_KNOTS_PER_COLUMN // column.moments.size)


def validate_knot_count(column: Column, operation: Operation) -> None:
    """Raise DataError if the `quantile` operation needs too many knots for the column's groups."""
    curve_count = column.moments.size
    max_group_rows = int(count_rows(column.moments[1:]).max())
    knot_count = curve_count * min(operation.settings["n"], max_group_rows)
    if knot_count > _MAX_KNOTS_PER_COLUMN:
        raise DataError(
            f"{operation} would keep {knot_count:,} knots for the groups of column "
            f"{column.name!r}, above the limit of {_MAX_KNOTS_PER_COLUMN:,}; use fewer, as in "
            f"quantile(n={max(_MAX_KNOTS_PER_COLUMN // curve_count, 2)})"
        )
