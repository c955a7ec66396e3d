"""The value types that several options share. Each parses what a user passes."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

from streamscale.options.fields import FLOAT_TYPES, ExpressionText, ValueType
from streamscale.options.type_checks import is_instance


def require_valid(condition: object) -> None:
    """Raise ValueError unless `condition` is true. `pop_options` supplies the message."""
    if not condition:
        raise ValueError


def is_collection(value: object) -> bool:
    """Return whether `value` holds several items. A string counts as one item."""
    return isinstance(value, Iterable) and not isinstance(value, str)


def parse_text(value: object) -> str:
    """Return `value` if it is a non-empty string."""
    if not isinstance(value, str) or not value:
        raise ValueError
    return value


def parse_column_name(value: Any) -> str:
    """Return a column name as a string. pandas and NumPy columns may be named by an integer."""
    if isinstance(value, str):
        return str(value)
    return str(operator.index(value))


def parse_column_names(value: Any) -> tuple[str, ...]:
    """Return one name or several as a tuple without duplicates."""
    names = value if is_collection(value) else [value]
    return tuple(dict.fromkeys(map(parse_column_name, names)))


def parse_float_type(value: Any, choices: Collection[str] = FLOAT_TYPES) -> str:
    """Return the name of a float type of any supported library, if it is in `choices`."""
    name = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
    if name == "float" and not isinstance(value, type | str):
        name = "float32"  # "float" is Arrow's name for this type
    name = {"double": "float64", "float": "float64", "halffloat": "float16"}.get(name, name)
    require_valid(name in choices)
    return name


def _parse_boolean(value: Any) -> bool:
    require_valid(value in (True, False))
    return bool(value)


def _parse_filter(value: Any) -> Any:
    if is_instance(value, "polars", "Expr") or isinstance(value, ExpressionText):
        return value
    return parse_text(value)


BOOLEAN = ValueType("bool", "True or False", _parse_boolean, "switch")
COLUMN_NAME = ValueType("Name", "a column name", parse_column_name, metavar="COLUMN")
COLUMN_NAMES = ValueType("Names", "column names or globs", parse_column_names, "list", "A,B")
FILTER = ValueType("Filter", "a polars expression or SQL text", _parse_filter, metavar="SQL")


def build_choice_type(*choices: str) -> ValueType:
    """Return the type of a string that is one of `choices`."""

    def parse_choice(value: str) -> str:
        require_valid(value in choices)
        return value

    return ValueType(
        annotation=f"Literal{list(choices)}",
        description="one of " + ", ".join(map(repr, choices)),
        parse=parse_choice,
        metavar="|".join(choices),
    )


def build_integer_type(minimum: int, maximum: float = math.inf) -> ValueType:
    """Return the type of an integer from `minimum` to `maximum`, inclusive."""

    def parse_integer(value: Any) -> int:
        integer = operator.index(value)
        require_valid(minimum <= integer <= maximum)
        return integer

    description = f"an integer of at least {minimum}"
    if maximum < math.inf:
        description = f"an integer from {minimum} to {maximum:,}"
    return ValueType("int", description, parse_integer, "integer", "N")


def build_number_type(minimum: float, maximum: float = math.inf) -> ValueType:
    """Return the type of a float from `minimum` to `maximum`, inclusive."""

    def parse_number(value: Any) -> float:
        number = float(value)
        require_valid(minimum <= number <= maximum)
        return number

    description = f"a number of at least {minimum:g}"
    if maximum < math.inf:
        description = f"a number from {minimum:g} to {maximum:g}"
    return ValueType("float", description, parse_number, "number", "X")


def build_range_type(minimum: float, maximum: float) -> ValueType:
    """Return the type of a pair `(low, high)` with `minimum <= low < high <= maximum`."""

    def parse_range(value: Iterable[float]) -> tuple[float, float]:
        require_valid(is_collection(value))
        low, high = map(float, value)
        require_valid(minimum <= low < high <= maximum)
        return low, high

    description = "two numbers, the lower first"
    if minimum == 0:  # other bounds only prevent overflow
        description += f", from 0 to {maximum:g}"
    return ValueType("tuple[float, float]", description, parse_range, "pair", "LOW,HIGH")
