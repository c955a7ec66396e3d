"""The options of `Scaler.unscale_coefficients`."""

from collections.abc import Mapping
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import ValueType, declare_option
from streamscale.options.value_types import is_collection


def parse_name_list(value: Any) -> tuple[str, ...]:
    """Return one name or several as strings. Duplicates stay, since each has a coefficient."""
    names = value if is_collection(value) else [value]
    return tuple(map(str, names))


_NAME_LIST = ValueType("Names", "column names or globs", parse_name_list)
# The keys of a group can only be validated against a scaler.
_GROUP = ValueType("Mapping[str, Any]", "a mapping", parse=lambda group: group)


@fast_dataclass
class CoefficientOptions:
    """Which columns the coefficients of a linear model belong to."""

    columns: tuple[str, ...] | None = declare_option(
        _NAME_LIST,
        "The model's features, in the order of its coefficients.",
        default_text="the scaler's features",
    )
    target: tuple[str, ...] = declare_option(
        _NAME_LIST, "The scaled column or columns that the model predicts.", default=()
    )
    unscaled: tuple[str, ...] = declare_option(
        _NAME_LIST, "The columns that the model received in their original units.", default=()
    )
    group: Mapping[str, Any] | None = declare_option(
        _GROUP, "For a scaler with groups, the key of the group that the model was fitted on."
    )
