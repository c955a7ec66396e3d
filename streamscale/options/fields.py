"""Option declarations, and the parsing of keyword arguments into option dataclasses.

An option is one dataclass field, created by `declare_option`. Its command-line flag
(`cli/flags.py`), its entry in `help()` (`signatures.py`) and its typed keyword (`keywords.py`)
are all derived from that field.
"""

from collections.abc import Callable, Mapping
from dataclasses import field, fields
from functools import cache
from typing import Any, Literal, NamedTuple

from streamscale.errors import OptionError, UnsupportedError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option_name

FLOAT_TYPES = ("float16", "float32", "float64")
ALL_COLUMNS = "*"

type FlagSyntax = Literal[
    "text",
    "switch",
    "integer",
    "number",
    "list",
    "pair",
    "size",
    "method_rules",
    "sentinel_rules",
    "type_rules",
]
"""How a value is written on the command line. `cli/flags.py` has a parser for each syntax."""


class ValueType(NamedTuple):
    """The values that an option accepts."""

    annotation: str
    """The type of the keyword argument, as source code that uses the names in `types.py`."""
    description: str
    """Completes the error message "NAME must be ..."."""
    parse: Callable[[Any], Any]
    """Returns the normalized value, or raises TypeError or ValueError."""
    flag_syntax: FlagSyntax | None = "text"
    """None if the command line cannot express the value, so that the option has no flag."""
    metavar: str | None = None
    """The placeholder for the value in `--help`."""


@fast_dataclass
class ExpressionText:
    """The text of a polars expression, as a scaler file stores it. It cannot be evaluated."""

    text: str

    def __str__(self) -> str:
        return self.text


class OptionSpec(NamedTuple):
    """The arguments of `declare_option`."""

    value_type: ValueType
    help: str
    default: Any
    default_text: str | None
    metavar: str | None
    stored_name: str | None

    @property
    def keyword_default(self) -> Any:
        """The default in a signature: a value that has the same effect as omitting the option."""
        return None if self.default_text else self.default


def declare_option(
    value_type: ValueType,
    help: str,
    *,
    default: Any = None,
    default_text: str | None = None,
    metavar: str | None = None,
    stored_name: str | None = None,
) -> Any:
    """Return the dataclass field of an option. The field's name is the keyword and the flag.

    Parameters
    ----------
    value_type
        The values that the option accepts, and their parser.
    help
        The description in `--help` and in `help()`.
    default
        The field's value if the option is omitted or None.
    default_text
        What help shows as the default, if `default` only marks a value that is derived later.
    metavar
        The placeholder in `--help`, if the value type's own is too general.
    stored_name
        The option's key in scaler files and digests, if it is stored. It must never change.
    """
    spec = OptionSpec(value_type, help, default, default_text, metavar, stored_name)
    return field(default=default, metadata={"spec": spec})


@cache
def get_option_specs(options_class: type) -> Mapping[str, OptionSpec]:
    """Return the declaration of each option of `options_class`, by name."""
    return {option.name: option.metadata["spec"] for option in fields(options_class)}


def pop_options[Options](options_class: type[Options], arguments: dict[str, Any]) -> Options:
    """Remove the options of `options_class` from `arguments`, and return them validated.

    A value of None selects the option's default.
    """
    values = {}
    for name, spec in get_option_specs(options_class).items():  # type: ignore[arg-type]
        value = arguments.pop(name, None)
        if value is not None:
            values[name] = _parse_value(name, value, spec.value_type)
    return options_class(**values)


def parse_options(arguments: Mapping[str, Any], *options_classes: type[Any]) -> list[Any]:
    """Return one instance of each of `options_classes`, and reject any other keyword argument."""
    remaining_arguments = dict(arguments)
    instances = [
        pop_options(options_class, remaining_arguments) for options_class in options_classes
    ]
    if remaining_arguments:
        raise _build_unknown_option_error(next(iter(remaining_arguments)), options_classes)
    return instances


def _parse_value(option_name: str, value: Any, value_type: ValueType) -> Any:
    try:
        return value_type.parse(value)
    except OptionError:  # a ValueError that already has a specific message
        raise
    except TypeError, ValueError, OverflowError:
        raise OptionError(
            f"{format_option_name(option_name)} must be {value_type.description}, not {value!r}"
        ) from None


def _build_unknown_option_error(name: str, options_classes: tuple[type, ...]) -> UnsupportedError:
    from streamscale.options.synonyms import suggest_option

    valid_names: list[str] = []
    for options_class in options_classes:
        valid_names.extend(get_option_specs(options_class))
    message = f"{name!r} is not an option here"
    if suggested_name := suggest_option(name, valid_names):
        message += f"; did you mean {suggested_name!r}?"
    return UnsupportedError(message)
