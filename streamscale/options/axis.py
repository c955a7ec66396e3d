"""The `axis` option: the index of an array's feature axis, or the name of a dimension."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

from streamscale.options.fields import ValueType
from streamscale.options.value_types import parse_text, require_valid

_MAX_RANK = 64


class NamedAxis(int):
    """The index of an axis, with the name of the xarray dimension that it was in training.

    An array without dimension names uses the index, so readers may treat it as any other `int`.
    """

    name: str
    labels: tuple[str, ...]
    """The dimension's coordinates as text, if they are strings or numbers."""
    has_index: bool
    """False if only the name was given, and no array has been seen."""

    def __new__(cls, index: int | None, name: str = "", labels: Sequence[str] = ()) -> Self:
        axis = super().__new__(cls, -1 if index is None else index)
        axis.name = name
        axis.labels = tuple(labels)
        axis.has_index = index is not None
        return axis

    def __repr__(self) -> str:
        return repr(self.name)


def encode_axis(axis: int) -> int | dict[str, Any]:
    """Return the form that a scaler file stores, which `AXIS` parses."""
    if not isinstance(axis, NamedAxis):
        return axis
    index = int(axis) if axis.has_index else None
    return {"index": index, "name": axis.name, "labels": list(axis.labels)}


def _parse_axis(value: Any) -> int:
    if isinstance(value, NamedAxis):
        return value
    if isinstance(value, str):
        return NamedAxis(None, parse_text(value))
    if isinstance(value, Mapping):
        require_valid(value.keys() == {"index", "name", "labels"})
        index = None if value["index"] is None else _parse_index(value["index"])
        return NamedAxis(index, str(value["name"]), list(map(str, value["labels"])))
    return _parse_index(value)


def _parse_index(value: Any) -> int:
    index = operator.index(value)
    require_valid(-_MAX_RANK <= index < _MAX_RANK)
    return index


AXIS = ValueType(
    annotation="int | str",
    description=f"an integer from {-_MAX_RANK} to {_MAX_RANK - 1}, or a dimension's name",
    parse=_parse_axis,
    flag_syntax="integer",
    metavar="N",
)
