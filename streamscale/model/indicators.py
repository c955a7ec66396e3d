"""The names and the type of the columns that `fill(value, indicator=True)` adds."""

from collections.abc import Collection, Iterable

from streamscale.errors import DataError

INDICATOR_SUFFIX = "_missing"
INDICATOR_DTYPE = "int8"
"""An integer type, so that a later fit recognizes the column as binary, and does not scale it."""


def validate_indicator_names(indicator_names: Collection[str], data_names: Iterable[str]) -> None:
    """Raise DataError if the data already has a column with the name of an indicator."""
    if not indicator_names:
        return
    existing_names = set(data_names)
    for name in indicator_names:
        if name in existing_names:
            raise DataError(
                f"fill(indicator=True) adds the column {name!r}, which the data already has; "
                "rename or drop that column or, if the data is already scaled, use the original"
            )
