"""The option `quantiles`, and the names of its statistics, such as q01."""

import re
from typing import Any

from streamscale.options.fields import ValueType
from streamscale.options.value_types import is_collection, require_valid

QUANTILE_NAME_PATTERN = re.compile(r"q\d\d+")

_MAX_NAME_DIGITS = 9  # so that rounding error, as in 0.1 + 0.2, does not appear in a name


def format_quantile_name(probability: float) -> str:
    """Return "q" and at least two decimals of `probability`: q01, q50, q005, q999.

    The name of 1 is q100, which is unique since no other name has a zero as its last of three.
    """
    integer_part, decimals = f"{probability:.{_MAX_NAME_DIGITS}f}".split(".")
    if integer_part == "1":
        return "q100"
    return "q" + decimals.rstrip("0").ljust(2, "0")


def _parse_probabilities(value: Any) -> tuple[float, ...]:
    items = value if is_collection(value) else [value]
    probabilities = sorted({float(item) + 0.0 for item in items})  # adding 0 turns −0 into 0
    require_valid(all(0 <= probability <= 1 for probability in probabilities))
    require_valid(len(set(map(format_quantile_name, probabilities))) == len(probabilities))
    return tuple(probabilities)


PROBABILITIES = ValueType(
    annotation="Probabilities",
    description=f"fractions from 0 to 1 that differ within {_MAX_NAME_DIGITS} decimals",
    parse=_parse_probabilities,
    flag_syntax="list",
    metavar="P,Q",
)
