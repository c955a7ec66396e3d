"""The steps of a column's plan: fitted functions that kernels and exports evaluate.

A parameter is an array with an entry for each position of the column. In a step that was fitted
by group, those entries are followed by the entries of each group. An index into such an array is
a `stat_index`.
"""

from dataclasses import field, fields
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats, Ints
from streamscale.options.fields import FLOAT_TYPES
from streamscale.options.operations import OPERATION_SPECS, OperationSpec

MAD_TO_STD = 1.4826  # for normally distributed data


class Scope(IntEnum):
    """What a step's result depends on, besides the input value."""

    VALUE = 0
    """Nothing else, so it is enough to transform the entries of a dictionary."""
    GROUP = 1
    """The group of the value's row."""
    ROW = 2
    """Other values of the same row."""
    SECTION = 3
    """The values of the same column in the row's cross-section: its group of `over=`."""


def _create_field(*, stored_key: str, is_parameter: bool = True) -> Any:
    """Return a dataclass field that scaler files store under `stored_key`."""
    return field(metadata={"stored_key": stored_key, "is_parameter": is_parameter})


@fast_dataclass(eq=False)
class Step:
    """The base class of steps.

    Scaler files store `name` and the fields' stored keys. `Model.identity` hashes `name` and the
    parameters in the order of the fields. None of those may change.
    """

    name: ClassVar[str]
    scope: ClassVar[Scope] = Scope.VALUE
    # `ElementwiseSpec` describes these. The step of an element-wise operation copies its values.
    has_inverse: ClassVar[bool] = True
    domain_lower_bound: ClassVar[float | None] = None
    has_asymptote: ClassVar[bool] = False
    numpy_functions: ClassVar[tuple[str, str] | None] = None

    def __init_subclass__(cls) -> None:
        spec = OPERATION_SPECS.get(getattr(cls, "name", ""))
        if spec and spec.elementwise:
            cls.has_inverse = spec.elementwise.has_inverse
            cls.domain_lower_bound = spec.elementwise.domain_lower_bound
            cls.has_asymptote = spec.elementwise.has_asymptote
            cls.numpy_functions = spec.elementwise.numpy_functions

    def __post_init__(self) -> None:
        for name in self._list_parameter_names():
            getattr(self, name).setflags(write=False)

    @classmethod
    def list_stored_keys(cls) -> list[str]:
        """Return the key of each field in a scaler file, in the order of the constructor."""
        return [key for key, _ in cls._list_stored_fields()]

    def to_stored_fields(self) -> dict[str, Any]:
        """Return the value of each field by its key in a scaler file."""
        return {key: getattr(self, attribute) for key, attribute in self._list_stored_fields()}

    @property
    def parameters(self) -> list[Floats]:
        """The fields that are arrays, in the order of the constructor."""
        return [getattr(self, name) for name in self._list_parameter_names()]

    @property
    def stat_count(self) -> int:
        """The length of each parameter, or 1 for a step without parameters."""
        names = self._list_parameter_names()
        return len(getattr(self, names[0])) if names else 1

    def is_valid(self) -> bool:
        """Return whether the kernels can evaluate the step with these parameters."""
        return all(np.isfinite(parameter).all() for parameter in self.parameters)

    @classmethod
    @cache
    def _list_stored_fields(cls) -> list[tuple[str, str]]:
        """Return the stored key and the attribute name of each field."""
        return [(item.metadata["stored_key"], item.name) for item in fields(cls)]

    @classmethod
    @cache
    def _list_parameter_names(cls) -> list[str]:
        return [item.name for item in fields(cls) if item.metadata["is_parameter"]]


@fast_dataclass(eq=False)
class Mask(Step):
    """Makes sentinels missing. It comes first, since they are compared in the data's own type."""

    name = "mask"
    has_inverse = False
    sentinels: tuple[float, ...] = _create_field(stored_key="sentinels", is_parameter=False)


@fast_dataclass(eq=False)
class Fill(Step):
    """Replaces null and NaN with `value`."""

    name = "fill"
    value: Floats = _create_field(stored_key="value")


@fast_dataclass(eq=False)
class Clip(Step):
    """Clamps values, infinities included, to `low` and `high`. Either bound may be infinite."""

    name = "clip"
    low: Floats = _create_field(stored_key="low")
    high: Floats = _create_field(stored_key="high")

    def is_valid(self) -> bool:
        return bool(((self.low <= self.high) & (self.low < np.inf) & (self.high > -np.inf)).all())


@fast_dataclass(eq=False)
class Squash(Step):
    """Computes x / √(1 + (x / bound)²), which maps infinities to ±`bound`."""

    name = "squash"
    bound: Floats = _create_field(stored_key="bound")

    def is_valid(self) -> bool:
        return super().is_valid() and bool((self.bound > 0).all())


@fast_dataclass(eq=False)
class QuantileCurve(Step):
    """Computes a value's rank, from 0 to 1, by interpolating between evenly ranked `knots`.

    A value that equals several knots gets their middle rank. `knots` has a row for each
    `stat_index`. A group with few rows has few knots, and its row is padded with NaN.
    """

    name = "curve"
    knots: Floats = _create_field(stored_key="knots")

    @property
    def knot_counts(self) -> Ints:
        return (~np.isnan(self.knots)).sum(axis=1)

    def is_valid(self) -> bool:
        gaps = np.diff(self.knots)
        is_padding = np.isnan(self.knots[:, 1:])
        is_sorted = ((gaps >= 0) & (gaps < np.inf)) | is_padding
        return bool(np.isfinite(self.knots[:, 0]).all() and is_sorted.all())


@fast_dataclass(eq=False)
class Probit(Step):
    """Computes the normal quantile of a rank, after clamping it to `margin` and 1 − `margin`."""

    name = "probit"
    margin: Floats = _create_field(stored_key="margin")

    def is_valid(self) -> bool:
        return bool(((self.margin >= 1e-10) & (self.margin < 0.5)).all())


@fast_dataclass(eq=False)
class Power(Step):
    """Computes the Yeo-Johnson transform ψ with λ = `exponent`, relative to `anchor`.

    For an anchor a ≥ 0 it is (ψ(x) − ψ(a)) / (1 + a)^λ, and for a < 0 it is
    (ψ(x) − ψ(a)) / (1 − a)^(2 − λ). Only the inverse uses `low` and `high`, the extremes of the
    training data: ψ can be so flat there that rounding loses them.
    """

    name = "power"
    has_asymptote = True
    exponent: Floats = _create_field(stored_key="exponent")
    anchor: Floats = _create_field(stored_key="anchor")
    low: Floats = _create_field(stored_key="low")
    high: Floats = _create_field(stored_key="high")


@fast_dataclass(eq=False)
class BoxCox(Step):
    """Computes ((x / anchor)^λ − 1) / λ with λ = `exponent`, or log(x / anchor) where λ is 0."""

    name = "boxcox"
    domain_lower_bound = 0.0
    has_asymptote = True
    exponent: Floats = _create_field(stored_key="exponent")
    anchor: Floats = _create_field(stored_key="anchor")

    def is_valid(self) -> bool:
        return super().is_valid() and bool((self.anchor > 0).all())


@fast_dataclass(eq=False)
class Affine(Step):
    """Computes (x − offset) / scale."""

    name = "affine"
    offset: Floats = _create_field(stored_key="offset")
    scale: Floats = _create_field(stored_key="scale")

    def is_valid(self) -> bool:
        return super().is_valid() and bool(self.scale.all())


@fast_dataclass(eq=False)
class ScaleToRange(Step):
    """Computes x · (high − low) + low, and maps 1 to exactly `high`."""

    name = "stretch"
    low: Floats = _create_field(stored_key="low")
    high: Floats = _create_field(stored_key="high")

    def is_valid(self) -> bool:
        return super().is_valid() and bool((self.low < self.high).all())


@fast_dataclass(eq=False)
class Normalize(Step):
    """Divides each list by the norm of its finite values. `order` is 1 or 2."""

    name = "normalize"
    has_inverse = False
    scope = Scope.ROW
    order: Floats = _create_field(stored_key="order")

    def is_valid(self) -> bool:
        return bool(np.isin(self.order, (1, 2)).all())


@fast_dataclass(eq=False)
class NormalizeAcrossColumns(Normalize):
    """Normalizes the vector of a row's values at all positions of the columns of a norm group."""

    name = "normalize_across"


@fast_dataclass(eq=False)
class SectionStep(Step):
    """The base class of steps that take their statistics from each cross-section of the data.

    Their parameters are settings, with 0 and 1 for False and True. A divisor of 0 is replaced by 1.
    """

    scope = Scope.SECTION
    has_inverse = False

    def is_valid(self) -> bool:
        return all(((values >= 0) & (values <= 1)).all() for values in self.parameters)


class SectionRank(SectionStep):
    """Computes the average rank from 1, divided by the number of values that are not missing."""

    name = "section_rank"


@fast_dataclass(eq=False)
class SectionStandard(SectionStep):
    """Computes (x − mean) / standard deviation."""

    name = "section_standard"
    center: Floats = _create_field(stored_key="center")
    scale: Floats = _create_field(stored_key="scale")
    ddof: Floats = _create_field(stored_key="ddof")


class SectionMinMax(SectionStep):
    """Computes (x − min) / (max − min)."""

    name = "section_minmax"


@fast_dataclass(eq=False)
class SectionRobust(SectionStep):
    """Computes (x − median) / the difference between the quantiles `high` and `low`."""

    name = "section_robust"
    low: Floats = _create_field(stored_key="low")
    high: Floats = _create_field(stored_key="high")
    center: Floats = _create_field(stored_key="center")
    scale: Floats = _create_field(stored_key="scale")


class SectionMad(SectionStep):
    """Computes (x − median) / (`MAD_TO_STD` · median |x − median|)."""

    name = "section_mad"


@fast_dataclass(eq=False)
class AbsoluteDeviation(Step):
    """Computes |x − center|. The fit of `mad` uses it; no plan stores it."""

    name = "distance"
    has_inverse = False
    center: Floats = _create_field(stored_key="center")


@fast_dataclass(eq=False)
class TrainingRange(Step):
    """A step whose inverse clamps values to `low` and `high`. It has no forward function.

    An inverse with `clip` undoes it last. No scaler file stores it.
    """

    name = "training_range"
    low: Floats = _create_field(stored_key="low")
    high: Floats = _create_field(stored_key="high")


@fast_dataclass(eq=False)
class Cast(Step):
    """Rounds the result to the float type named `type`. It comes last."""

    name = "cast"
    type: str = _create_field(stored_key="type", is_parameter=False)

    def is_valid(self) -> bool:
        return self.type in FLOAT_TYPES


class _GeneratedStep(Step):
    """The base class of steps whose parameters are the settings of the operation called `name`."""

    def is_valid(self) -> bool:
        accepts = OPERATION_SPECS[self.name].accepts
        parameters = [parameter.tolist() for parameter in self.parameters]
        return all(accepts(*settings) for settings in zip(*parameters, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle finds a class by its name in the module, which a generated class does not have.
        return create_step, (self.name, *self.parameters)


def _generate_step_type(spec: OperationSpec) -> type[Step]:
    """Return a class for an element-wise operation, with a parameter for each setting."""
    namespace = {setting: _create_field(stored_key=setting) for setting in spec.defaults}
    namespace |= {"name": spec.name, "__annotations__": dict.fromkeys(spec.defaults, Floats)}
    return fast_dataclass(eq=False)(type(spec.name.capitalize(), (_GeneratedStep,), namespace))


def _collect_arithmetic_step_types() -> dict[str, type[Step]]:
    defined_types: list[type[Step]] = [
        *(Fill, Clip, Squash, QuantileCurve, Probit, Power, BoxCox),
        *(Affine, ScaleToRange, Normalize, NormalizeAcrossColumns),
        *(SectionRank, SectionStandard, SectionMinMax, SectionRobust, SectionMad),
    ]
    step_types = {step_type.name: step_type for step_type in defined_types}
    for spec in OPERATION_SPECS.values():
        if spec.elementwise and spec.name not in step_types:
            step_types[spec.name] = _generate_step_type(spec)
    return step_types


def create_step(name: str, *parameters: Floats) -> Step:
    """Return the arithmetic step that has the stored name `name`."""
    return ARITHMETIC_STEP_TYPES[name](*parameters)


type Steps = tuple[Step, ...]

ARITHMETIC_STEP_TYPES = _collect_arithmetic_step_types()
"""By stored name, the steps that may stand between a mask and a cast, in any order."""
STEP_TYPES: dict[str, type[Step]] = {**ARITHMETIC_STEP_TYPES, Mask.name: Mask, Cast.name: Cast}
"""By stored name, all steps that a scaler file may contain."""
