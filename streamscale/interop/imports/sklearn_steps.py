"""The steps that match each of scikit-learn's transformer classes.

A converter takes a fitted `transformer`, the `index` of one of its input columns, and the `feature`
at that index. It returns the feature with the transformer's steps appended.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.impute import SimpleImputer

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.steps import (
    STEP_TYPES,
    Affine,
    BoxCox,
    Clip,
    Fill,
    Power,
    Probit,
    QuantileCurve,
    ScaleToRange,
    Step,
    Steps,
)

# For normal scores, scikit-learn treats a value this close to an end of the range as that end.
_BOUNDS_THRESHOLD = 1e-7
# With a larger `min_`, the rounding of MinMaxScaler's formula is visible in its results.
_MAX_INEXACT_SHIFT = 1e4
_STEP_BY_FUNCTION = {
    getattr(np, step_type.numpy_functions[0]): step_type()
    for step_type in STEP_TYPES.values()
    if step_type.numpy_functions
}


@fast_dataclass
class Feature:
    """A column, with the operations of the transformers that it has passed through so far."""

    name: str
    operations: tuple[str, ...] = ()
    """The text of each operation, for the column's method."""
    steps: Steps = ()
    exact_steps: Steps | None = ()
    """Equivalent steps that round exactly as scikit-learn does, or None if there are none."""

    def append_operation(self, operation: str, steps: Steps, exact_steps: Steps | None) -> Feature:
        """Return the feature after one more `operation`."""
        all_exact_steps = None
        if self.exact_steps is not None and exact_steps is not None:
            all_exact_steps = self.exact_steps + exact_steps
        return Feature(
            self.name, (*self.operations, operation), self.steps + steps, all_exact_steps
        )

    def with_exact_steps(self) -> Feature:
        """Return the feature with `exact_steps` as its steps, if it has them."""
        return self if self.exact_steps is None else replace(self, steps=self.exact_steps)


def build_step[StepType: Step](step_type: type[StepType], *parameters: float) -> StepType:
    """Return a step for a scalar column, from one number for each of its parameters."""
    return step_type(*np.array(parameters, np.float64)[:, None])


def build_mismatch_error(transformer: Any, setting: str) -> OptionError:
    """Return the error for a `setting` of `transformer` that no steps reproduce."""
    return OptionError(
        f"from_sklearn cannot match a {type(transformer).__name__} with {setting}; use fit on the "
        "training data"
    )


def _append_centering(
    feature: Feature, name: str, settings: Sequence[str], offset: Any, scale: Any
) -> Feature:
    """Append the operation `name`, which computes (x − offset) / scale. None disables a term."""
    settings = list(settings)
    if offset is None:
        offset = 0
        settings.append("center=False")
    if scale is None:
        scale = 1
        settings.append("scale=False")
    operation = f"{name}({', '.join(settings)})" if settings else name
    steps = (build_step(Affine, offset, scale),)
    return feature.append_operation(operation, steps, exact_steps=steps)


def _convert_standard_scaler(transformer: Any, index: int, feature: Feature) -> Feature:
    offset = transformer.mean_[index] if transformer.with_mean else None
    scale = transformer.scale_[index] if transformer.with_std else None
    return _append_centering(feature, "standard", [], offset, scale)


def _convert_robust_scaler(transformer: Any, index: int, feature: Feature) -> Feature:
    low, high = transformer.quantile_range
    settings = []
    if low < high and (low, high) != (25, 75):
        settings = [f"{low:g}", f"{high:g}"]
    offset = None if transformer.center_ is None else transformer.center_[index]
    scale = None if transformer.scale_ is None else transformer.scale_[index]
    return _append_centering(feature, "robust", settings, offset, scale)


def _convert_max_abs_scaler(transformer: Any, index: int, feature: Feature) -> Feature:
    scale = transformer.scale_[index]
    steps: Steps = (build_step(Affine, 0, scale),)
    if getattr(transformer, "clip", False):
        steps = (build_step(Clip, -scale, scale), *steps)
    return feature.append_operation("maxabs", steps, exact_steps=steps)


def _convert_min_max_scaler(transformer: Any, index: int, feature: Feature) -> Feature:
    """Convert MinMaxScaler, which computes x · factor + shift."""
    low, high = transformer.feature_range
    factor = np.float64(transformer.scale_[index])
    shift = np.float64(transformer.min_[index])
    exact_steps: Steps = (build_step(ScaleToRange, 0, factor), build_step(Affine, -shift, 1))
    steps: Steps = (build_step(Affine, -shift / factor, 1 / factor),)
    if abs(shift) > _MAX_INEXACT_SHIFT:
        steps = exact_steps
    if transformer.clip:
        clip = build_step(Clip, low, high)
        steps += (clip,)
        exact_steps += (clip,)
    operation = "minmax" if (low, high) == (0, 1) else f"minmax({float(low)}, {float(high)})"
    return feature.append_operation(operation, steps, exact_steps)


def _convert_quantile_transformer(transformer: Any, index: int, feature: Feature) -> Feature:
    knots = np.maximum.accumulate(transformer.quantiles_[:, index], dtype=np.float64)
    knot_gaps = np.diff(knots)
    if not len(knot_gaps):
        raise build_mismatch_error(transformer, "a single quantile")
    if not knot_gaps.all():  # the rank jumps at a tie, so the last bit of a value matters
        if feature.exact_steps is None:
            setting = f"tied quantiles of {feature.name!r} after {feature.operations[-1]}"
            raise build_mismatch_error(transformer, setting)
        feature = feature.with_exact_steps()
    curve = QuantileCurve(knots[None])
    if transformer.output_distribution == "uniform":
        return feature.append_operation("quantile", (curve,), exact_steps=None)

    distances_to_end = np.minimum(knots - knots[0], knots[-1] - knots)
    is_within_threshold = (distances_to_end > 0) & (distances_to_end < _BOUNDS_THRESHOLD)
    # At a huge end, the threshold is lost to rounding. That matters if the end is tied.
    ends = knots[[0, -1]]
    is_threshold_lost = (ends + _BOUNDS_THRESHOLD == ends) & (knot_gaps[[0, -1]] == 0)
    if is_within_threshold.any() or is_threshold_lost.any():
        setting = f"normal scores of values as tiny or huge as those of {feature.name!r}"
        raise build_mismatch_error(transformer, setting)
    probit = build_step(Probit, _BOUNDS_THRESHOLD - np.spacing(1))
    return feature.append_operation("quantile(normal)", (curve, probit), exact_steps=None)


def _convert_power_transformer(transformer: Any, index: int, feature: Feature) -> Feature:
    affine = build_step(Affine, 0, 1)
    if transformer.standardize:
        scaler = transformer._scaler  # these statistics have no public name
        affine = build_step(Affine, scaler.mean_[index], scaler.scale_[index])
    exponent = transformer.lambdas_[index]
    feature = feature.with_exact_steps()
    # The anchors 1 and 0 give the plain Box-Cox and Yeo-Johnson transforms.
    if transformer.method == "box-cox":
        box_cox = build_step(BoxCox, exponent, 1)
        return feature.append_operation("boxcox", (box_cox, affine), exact_steps=None)
    yeo_johnson = build_step(Power, exponent, 0, 0, 0)
    return feature.append_operation("power", (yeo_johnson, affine), exact_steps=None)


def _convert_imputer(transformer: Any, index: int, feature: Feature) -> Feature:
    sentinel = transformer.missing_values
    fill_value = transformer.statistics_[index]
    fills_nan = isinstance(sentinel, float) and np.isnan(sentinel)
    if transformer.add_indicator or isinstance(fill_value, str) or not fills_nan:
        raise build_mismatch_error(
            transformer, "indicators, text, or missing_values other than NaN"
        )
    steps = (build_step(Fill, fill_value),)
    return feature.append_operation(f"fill({float(fill_value)})", steps, exact_steps=steps)


def _convert_function_transformer(transformer: Any, index: int, feature: Feature) -> Feature:
    if transformer.func is None:
        return feature
    step = _STEP_BY_FUNCTION.get(transformer.func)
    if step is None or transformer.kw_args:
        function_names = ", ".join(function.__name__ for function in _STEP_BY_FUNCTION)
        raise build_mismatch_error(transformer, f"a function other than NumPy's {function_names}")
    return feature.append_operation(step.name, (step,), exact_steps=None)


CONVERTERS: dict[type, Callable[[Any, int, Feature], Feature]] = {
    preprocessing.StandardScaler: _convert_standard_scaler,
    preprocessing.MinMaxScaler: _convert_min_max_scaler,
    preprocessing.MaxAbsScaler: _convert_max_abs_scaler,
    preprocessing.RobustScaler: _convert_robust_scaler,
    preprocessing.QuantileTransformer: _convert_quantile_transformer,
    preprocessing.PowerTransformer: _convert_power_transformer,
    preprocessing.FunctionTransformer: _convert_function_transformer,
    SimpleImputer: _convert_imputer,
}
