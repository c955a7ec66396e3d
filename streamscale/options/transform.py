"""The options of a transform or of its inverse."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.options.fields import FLOAT_TYPES, ValueType, declare_option
from streamscale.options.value_types import (
    BOOLEAN,
    COLUMN_NAMES,
    parse_column_name,
    parse_column_names,
    parse_float_type,
)


class ColumnAlias(NamedTuple):
    """A data column `name` that is transformed with the statistics of `scaler_column`.

    A typical alias is a prediction of `scaler_column`.
    """

    name: str
    scaler_column: str


def _parse_column_selection(value: Any) -> tuple[str | ColumnAlias, ...]:
    if not isinstance(value, Mapping):
        return parse_column_names(value)
    return tuple(
        ColumnAlias(parse_column_name(name), parse_column_name(scaler_column))
        for name, scaler_column in value.items()
    )


_COLUMN_SELECTION = ValueType(
    annotation="Names | Mapping[Any, Name]",
    description="column names or globs, or a mapping from the data's names to the scaler's",
    parse=_parse_column_selection,
    flag_syntax="list",
    metavar="A,B",
)
_OUTPUT_TYPE = ValueType(
    annotation="FloatType | Literal['original']",
    description="float16, float32, float64 or, for an inverse, original",
    parse=partial(parse_float_type, choices=(*FLOAT_TYPES, "original")),
    metavar="float16|32|64",
)
_COMPUTE_TYPE = ValueType(
    annotation="FloatType",
    description="float32 or float64",
    parse=partial(parse_float_type, choices=("float32", "float64")),
)


@fast_dataclass
class TransformOptions:
    """Which of a scaler's columns to transform, and to what type."""

    columns: tuple[str | ColumnAlias, ...] | None = declare_option(
        _COLUMN_SELECTION, "Use only these of the scaler's columns: names or globs."
    )
    exclude: tuple[str, ...] = declare_option(
        COLUMN_NAMES, "Do not transform these columns.", default=()
    )
    dtype: str | None = declare_option(
        _OUTPUT_TYPE,
        "The type of the results. An inverse also accepts original, the type in the training data.",
        default_text="as fitted",
    )


@fast_dataclass
class InverseOptions(TransformOptions):
    """The options of an inverse transform."""

    clip: bool = declare_option(
        BOOLEAN,
        "Clamp each result of the inverse to the training range of its column, group and position.",
        default=False,
    )


@fast_dataclass
class ExportOptions(InverseOptions):
    """The options of an export, which is either a transform or its inverse."""

    inverse: bool = declare_option(
        BOOLEAN, "Export the inverse, which converts results to original units.", default=False
    )

    def __post_init__(self) -> None:
        if self.clip and not self.inverse:
            raise OptionError(
                f"{format_option('clip', True)} requires {format_option('inverse', True)}"
            )


@fast_dataclass
class TorchOptions(InverseOptions):
    """The options of a PyTorch module, which has both a transform and its inverse."""

    compute_dtype: str = declare_option(
        _COMPUTE_TYPE,
        "The type of the buffers and the arithmetic; float32 is for devices without float64.",
        default="float64",
    )


def get_options_class(inverse: bool) -> type[TransformOptions]:
    """Return the class that declares the options of a transform or, if `inverse`, its inverse."""
    return InverseOptions if inverse else TransformOptions
