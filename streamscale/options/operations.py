"""The operations that a method can contain, such as `log1p` or `robust(10, 90)`.

Each is declared once, as an `OperationSpec`. The parser, the command's help, the step types, the
scaler file, the imports and exports and the warnings all read `OPERATION_SPECS`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import field
from enum import Enum
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass

MAX_QUANTILE_COUNT = 100_000
_MAX_RANGE_MAGNITUDE = 1e300  # keeps the width of minmax's range finite

REQUIRED = object()
"""The default of a setting that must be written out."""

type Settings = Mapping[str, Any]


class RequiredStatistics(Enum):
    """The statistics of the training data that an operation needs. Messages show the values."""

    NONE = "no statistics"
    MOMENTS = "moments"
    QUANTILES = "exact quantiles"
    LIKELIHOOD = "a likelihood over all rows"


@fast_dataclass(kw_only=True)
class ElementwiseSpec:
    """A monotonic function of one value, whose only parameters are the operation's settings.

    The operation becomes one step of the same name. The step's class is generated from this spec,
    unless `model/steps.py` defines one.
    """

    example: str
    """A method that runs the operation on positive values, by which its kernels are precompiled."""
    has_inverse: bool = True
    domain_lower_bound: float | None = None
    """If set, a value that is not above it is an error."""
    has_asymptote: bool = False
    """Whether the results approach a limit, past which the inverse is infinite."""
    numpy_functions: tuple[str, str] | None = None
    """The names in NumPy of the function and its inverse, for conversion to and from sklearn."""


@fast_dataclass
class OperationSpec:
    """The syntax and the properties of one operation."""

    name: str
    """The name in a method. Scaler files store it."""
    required_statistics: RequiredStatistics | Callable[[Settings], RequiredStatistics] = (
        RequiredStatistics.NONE
    )
    defaults: Settings = field(default_factory=dict)
    """The default of each setting, in positional order."""
    accepts: Callable[..., bool] = lambda: True
    """Takes the settings as keywords, and returns whether they are valid."""
    usage: str = "no settings"
    """The valid settings, as a phrase that follows "takes" in an error message."""
    elementwise: ElementwiseSpec | None = None
    norm_order: int | None = None
    """1 or 2, if the operation divides each row or list by its norm of that order."""
    preserves_zero: bool | Callable[[Settings], bool] = False
    """Whether 0 maps to 0 for any training data, so that sparse input stays sparse."""
    required_moments: tuple[str, ...] | Callable[[Settings], tuple[str, ...]] = ()
    """Those of "mean", "std", "min" and "max" from which the operation can be fitted."""
    is_bounding: bool = False
    """Whether it holds values within bounds, and so can make an infinity finite."""
    is_linear_in_moments: bool = False
    """Whether it maps present values linearly, with coefficients from settings or moments."""
    accepts_over: bool = False
    """Whether `over=` makes it take its statistics from each group of the transformed data."""

    @property
    def scales_by_extremes(self) -> bool:
        """Whether the divisor is derived from the minimum or the maximum."""
        return not callable(self.required_moments) and "max" in self.required_moments


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_interval(low: Any, high: Any, minimum: float, maximum: float) -> bool:
    """Return whether `low` and `high` are numbers with `minimum <= low < high <= maximum`."""
    if not (_is_finite_number(low) and _is_finite_number(high)):
        return False
    return bool(minimum <= low < high <= maximum)


def _has_boolean_switches(center: Any, scale: Any) -> bool:
    return isinstance(center, bool) and isinstance(scale, bool)


def _has_clip_bounds(low: Any, high: Any) -> bool:
    """Return whether at least one bound is set, and those that are set are finite and in order."""
    bounds = []
    if low != -math.inf:
        bounds.append(low)
    if high != math.inf:
        bounds.append(high)
    return bool(bounds and all(map(_is_finite_number, bounds)) and low <= high)


def _has_quantile_settings(distribution: Any, n: Any) -> bool:
    return distribution in ("uniform", "normal") and type(n) is int and 2 <= n <= MAX_QUANTILE_COUNT


def _has_fill_settings(value: Any, indicator: Any) -> bool:
    return (value in ("mean", "median") or _is_finite_number(value)) and isinstance(indicator, bool)


def _get_fill_statistics(settings: Settings) -> RequiredStatistics:
    if settings["value"] == "mean":
        return RequiredStatistics.MOMENTS
    if settings["value"] == "median":
        return RequiredStatistics.QUANTILES
    return RequiredStatistics.NONE


def _list_standard_moments(settings: Settings) -> tuple[str, ...]:
    moment_by_switch = {"center": "mean", "scale": "std"}
    return tuple(moment for switch, moment in moment_by_switch.items() if settings[switch])


_SPECS = (
    OperationSpec(
        "standard",
        RequiredStatistics.MOMENTS,
        defaults={"center": True, "scale": True},
        accepts=_has_boolean_switches,
        usage="center and scale, as True or False",
        preserves_zero=lambda settings: not settings["center"],
        required_moments=_list_standard_moments,
        accepts_over=True,
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "minmax",
        RequiredStatistics.MOMENTS,
        defaults={"low": 0, "high": 1},
        accepts=lambda low, high: _is_interval(
            low, high, -_MAX_RANGE_MAGNITUDE, _MAX_RANGE_MAGNITUDE
        ),
        usage="two numbers, the lower first",
        accepts_over=True,
        required_moments=("min", "max"),
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "max",
        RequiredStatistics.MOMENTS,
        preserves_zero=True,
        required_moments=("max",),
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "mean",
        RequiredStatistics.MOMENTS,
        required_moments=("mean", "min", "max"),
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "maxabs",
        RequiredStatistics.MOMENTS,
        preserves_zero=True,
        required_moments=("min", "max"),
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "robust",
        RequiredStatistics.QUANTILES,
        defaults={"low": 25, "high": 75, "center": True, "scale": True},
        accepts=lambda low, high, center, scale: (
            _is_interval(low, high, 0, 100) and _has_boolean_switches(center, scale)
        ),
        usage=(
            "two percentiles from 0 to 100, the lower first; and center and scale, as True or False"
        ),
        preserves_zero=lambda settings: not settings["center"],
        accepts_over=True,
    ),
    OperationSpec("mad", RequiredStatistics.QUANTILES, accepts_over=True),
    OperationSpec("rank", usage="only over, as in rank(over=date)", accepts_over=True),
    OperationSpec(
        "percentile",
        RequiredStatistics.QUANTILES,
        defaults={"low": 1, "high": 99},
        accepts=lambda low, high: _is_interval(low, high, 0, 100),
        usage="two percentiles from 0 to 100, the lower first",
    ),
    OperationSpec(
        "quantile",
        RequiredStatistics.QUANTILES,
        defaults={"distribution": "uniform", "n": 1000},
        accepts=_has_quantile_settings,
        usage=f"uniform or normal, and n from 2 to {MAX_QUANTILE_COUNT:,}",
    ),
    OperationSpec("power", RequiredStatistics.LIKELIHOOD),
    OperationSpec("boxcox", RequiredStatistics.LIKELIHOOD),
    OperationSpec(
        "winsorize",
        RequiredStatistics.QUANTILES,
        defaults={"low": 0.01, "high": 0.99},
        accepts=lambda low, high: _is_interval(low, high, 0, 1),
        usage="two quantiles from 0 to 1, the lower first",
        is_bounding=True,
    ),
    OperationSpec(
        "fill",
        _get_fill_statistics,
        defaults={"value": REQUIRED, "indicator": False},
        accepts=_has_fill_settings,
        usage="a number, mean or median, as in fill(0); and indicator, as True or False",
        elementwise=ElementwiseSpec(example="fill(1)", has_inverse=False),
        preserves_zero=True,
        required_moments=("mean",),
        is_linear_in_moments=True,
    ),
    OperationSpec(
        "clip",
        defaults={"low": -math.inf, "high": math.inf},
        accepts=_has_clip_bounds,
        usage="one bound or both, the lower first, as in clip(low=0) or clip(-5, 5)",
        elementwise=ElementwiseSpec(example="clip(1, 9)", has_inverse=False),
        preserves_zero=lambda settings: settings["low"] <= 0 <= settings["high"],
        is_bounding=True,
    ),
    OperationSpec(
        "log",
        elementwise=ElementwiseSpec(
            example="log", domain_lower_bound=0.0, numpy_functions=("log", "exp")
        ),
    ),
    OperationSpec(
        "log1p",
        elementwise=ElementwiseSpec(
            example="log1p", domain_lower_bound=-1.0, numpy_functions=("log1p", "expm1")
        ),
        preserves_zero=True,
    ),
    OperationSpec(
        "asinh",
        elementwise=ElementwiseSpec(example="asinh", numpy_functions=("arcsinh", "sinh")),
        preserves_zero=True,
    ),
    OperationSpec(
        "squash",
        defaults={"b": REQUIRED},
        accepts=lambda b: _is_finite_number(b) and b > 0,
        usage="a bound above 0, as in squash(3)",
        elementwise=ElementwiseSpec(example="squash(3)", has_asymptote=True),
        preserves_zero=True,
        is_bounding=True,
    ),
    OperationSpec(
        "affine",
        defaults={"offset": 0, "scale": 1},
        accepts=lambda offset, scale: (
            _is_finite_number(offset) and _is_finite_number(scale) and scale != 0
        ),
        usage="an offset, and a scale other than 0",
        elementwise=ElementwiseSpec(example="affine(1, 2)"),
        preserves_zero=lambda settings: settings["offset"] == 0,
        is_linear_in_moments=True,
    ),
    OperationSpec("l1", norm_order=1, preserves_zero=True),
    OperationSpec("l2", norm_order=2, preserves_zero=True),
    OperationSpec("none", preserves_zero=True),
)
OPERATION_SPECS = {spec.name: spec for spec in _SPECS}
