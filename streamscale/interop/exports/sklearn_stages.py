"""Builders of scikit-learn transformers whose fitted attributes are set from steps.

`row_count` is always the number of training rows, which becomes `n_samples_seen_`.
"""

from typing import Any

import numpy as np
from scipy import special, stats
from sklearn import preprocessing
from sklearn.impute import MissingIndicator, SimpleImputer

from streamscale.model.array_types import Floats
from streamscale.model.steps import (
    Affine,
    BoxCox,
    Clip,
    Power,
    Probit,
    QuantileCurve,
    Squash,
    Step,
)
from streamscale.options.pipeline import Operation

# scikit-learn keeps ranks this far from 0 and 1, and treats a value this near an end as that end.
_BOUNDS_THRESHOLD = 1e-7
# The cancellation of an offset that is this many times the scale leaves ten significant digits.
_MAX_OFFSET_TO_SCALE_RATIO = 1e6


def build_validator() -> Any:
    """Return an identity that checks a frame's names, rejects infinities and outputs an array."""
    scaler = preprocessing.StandardScaler(with_mean=False, with_std=False)
    return _set_attributes(scaler, mean_=None, var_=None, scale_=None)


def build_imputer(missing_value: float, fill_values: Floats) -> Any:
    """Return an imputer that replaces `missing_value` with each column's entry of `fill_values`."""
    present_value = 1.0 if missing_value == 0 else 0.0
    example = np.full((1, len(fill_values)), present_value)
    imputer = SimpleImputer(missing_values=missing_value).fit(example)
    return _set_attributes(imputer, statistics_=fill_values)


def build_indicator_stages(sentinels: list[float], width: int) -> list[Any]:
    """Return the transformers that mark NaN and `sentinels`. A MissingIndicator marks one value."""
    *other_values, marked_value = np.nan, *sentinels
    transformers = [build_imputer(value, np.full(width, marked_value)) for value in other_values]
    indicator = MissingIndicator(missing_values=marked_value, features="all")
    # The validator converts a column of objects to floats, or else its None would not be marked.
    return [build_validator(), *transformers, indicator.fit(np.zeros((1, width)))]


def build_clipper(low: Any, high: Any) -> Any:
    """Return a transformer that clips to `low` and `high`, either of which may be None."""
    return _build_function_transformer(np.clip, a_min=low, a_max=high)


def build_elementwise_stages(step: Step) -> list[Any]:
    """Return the transformers for a `step` that is a NumPy function, such as `log`."""
    function, inverse = (getattr(np, name) for name in step.numpy_functions or ())
    transformer = _build_function_transformer(function, inverse)
    if step.domain_lower_bound is None:
        return [transformer]
    # Below its domain NumPy gives NaN. At the bound it gives −∞, which the validator rejects.
    return [build_clipper(step.domain_lower_bound, None), transformer, build_validator()]


def build_squash_stages(squash: Squash, row_count: int) -> list[Any]:
    """Return the transformers for bound · sin(arctan(x / bound)), which equals `squash`."""
    return [
        _build_divider(squash.bound, row_count),
        _build_function_transformer(np.arctan, np.tan),
        _build_function_transformer(np.sin, np.arcsin),
        _build_divider(1 / squash.bound, row_count),
    ]


def build_linear_scaler(affine: Affine, operation: Operation, row_count: int) -> Any:
    """Return a scaler for `affine`, of the class that a user would expect for `operation`."""
    if operation.name == "robust":
        quantile_range = (operation.settings["low"], operation.settings["high"])
        scaler = preprocessing.RobustScaler(quantile_range=quantile_range)
        return _set_attributes(scaler, center_=affine.offset, scale_=affine.scale)
    if operation.name == "maxabs" and not affine.offset.any():
        return _set_attributes(
            preprocessing.MaxAbsScaler(),
            max_abs_=affine.scale,
            scale_=affine.scale,
            n_samples_seen_=row_count,
        )
    if _can_use_min_max_scaler(affine, operation):
        return build_min_max_scaler(affine, operation, row_count, clip=False)
    return build_standard_scaler(affine, row_count)


def build_standard_scaler(affine: Affine, row_count: int) -> Any:
    """Return a StandardScaler for `affine`."""
    with np.errstate(over="ignore"):
        variance = affine.scale**2
    return _set_attributes(
        preprocessing.StandardScaler(),
        mean_=affine.offset,
        scale_=affine.scale,
        var_=variance,
        n_samples_seen_=np.int64(row_count),
    )


def is_clipped_min_max(clip: Clip, affine: Affine, operation: Operation) -> bool:
    """Return whether `operation` is a minmax that maps the bounds of `clip` to its range's ends."""
    if not _can_use_min_max_scaler(affine, operation):
        return False
    bounds = np.array([clip.low, clip.high]).T
    scaled_bounds = (bounds - affine.offset[:, None]) / affine.scale[:, None]
    feature_range = [operation.settings["low"], operation.settings["high"]]
    return np.allclose(scaled_bounds, feature_range, rtol=1e-10, atol=1e-10)


def build_min_max_scaler(
    affine: Affine, operation: Operation, row_count: int, *, clip: bool
) -> Any:
    """Return a MinMaxScaler for `affine`, with the feature range of the minmax `operation`."""
    low = operation.settings["low"]
    high = operation.settings["high"]
    data_min = affine.offset + low * affine.scale
    data_range = (high - low) * affine.scale
    return _set_attributes(
        preprocessing.MinMaxScaler((low, high), clip=clip),
        scale_=1 / affine.scale,
        min_=-affine.offset / affine.scale,
        data_min_=data_min,
        data_max_=data_min + data_range,
        data_range_=data_range,
        n_samples_seen_=row_count,
    )


def build_quantile_transformer(curve: QuantileCurve, output_distribution: str) -> Any:
    """Return a QuantileTransformer with the knots of `curve`."""
    knot_count = curve.knots.shape[1]
    transformer = preprocessing.QuantileTransformer(
        n_quantiles=knot_count, output_distribution=output_distribution
    )
    ranks = np.linspace(0, 1, knot_count)
    return _set_attributes(
        transformer, quantiles_=curve.knots.T, references_=ranks, n_quantiles_=knot_count
    )


def build_normal_score_stages(curve: QuantileCurve, probit: Probit) -> list[Any]:
    """Return the transformers for `curve` followed by `probit`."""
    if (probit.margin == _BOUNDS_THRESHOLD).all() and _supports_bounds_threshold(curve.knots):
        return [build_quantile_transformer(curve, "normal")]
    return [
        build_quantile_transformer(curve, "uniform"),
        build_clipper(probit.margin, 1 - probit.margin),
        _build_function_transformer(special.ndtri, special.ndtr),
    ]


def build_power_stages(power: Power | BoxCox, affine: Affine, row_count: int) -> list[Any]:
    """Return the transformers for `power` followed by `affine`."""
    transformers = []
    output_affine = remove_anchor(power, affine)
    if not is_precise(output_affine):  # for Box-Cox, dividing by the anchor first is equivalent
        transformers.append(_build_divider(power.anchor, row_count))
        output_affine = affine
    method = "box-cox" if isinstance(power, BoxCox) else "yeo-johnson"
    power_transformer = _set_attributes(
        preprocessing.PowerTransformer(method),
        lambdas_=power.exponent,
        _scaler=build_standard_scaler(output_affine, row_count),
    )
    return [*transformers, power_transformer]


def remove_anchor(power: Power | BoxCox, affine: Any) -> Affine:
    """Return what replaces `affine` if `power` is the plain transform, without its anchor."""
    anchors = power.anchor
    exponents = power.exponent
    with np.errstate(all="ignore"):
        if isinstance(power, BoxCox):
            origin = special.boxcox(anchors, exponents)
            unit = anchors**exponents
        else:
            origin = np.concatenate(list(map(stats.yeojohnson, anchors[:, None], exponents)))
            unit = (1 + np.abs(anchors)) ** np.where(anchors < 0, 2 - exponents, exponents)
        return Affine(origin + affine.offset * unit, affine.scale * unit)


def is_precise(affine: Affine) -> bool:
    """Return whether subtracting the offset of `affine` keeps enough significant digits."""
    if not affine.is_valid():
        return False
    return bool((abs(affine.offset) / _MAX_OFFSET_TO_SCALE_RATIO < abs(affine.scale)).all())


def _can_use_min_max_scaler(affine: Affine, operation: Operation) -> bool:
    # MinMaxScaler multiplies before it subtracts, which loses precision for data far from zero.
    return operation.name == "minmax" and is_precise(affine) and bool((affine.scale > 0).all())


def _supports_bounds_threshold(knots: Floats) -> bool:
    """Return whether QuantileTransformer finds the ends of each row of `knots` correctly.

    It adds an absolute threshold to the values, which fails for tiny values and for huge ones.
    """
    min_distance = 100 * _BOUNDS_THRESHOLD
    ends = knots[:, [0, -1]]
    distances_to_end = np.minimum(knots - ends[:, :1], ends[:, 1:] - knots)
    has_knot_near_end = ((distances_to_end > 0) & (distances_to_end < min_distance)).any()
    has_wide_range = (np.diff(knots).sum(axis=1) > min_distance).all()
    is_threshold_representable = (ends + _BOUNDS_THRESHOLD > ends).all()
    return bool(has_wide_range and is_threshold_representable and not has_knot_near_end)


def _build_divider(divisor: Floats, row_count: int) -> Any:
    return build_standard_scaler(Affine(0 * divisor, divisor), row_count)


def _build_function_transformer(function: Any, inverse: Any = None, **arguments: Any) -> Any:
    return preprocessing.FunctionTransformer(
        function, inverse, check_inverse=False, feature_names_out="one-to-one", kw_args=arguments
    )


def _set_attributes(transformer: Any, **attributes: Any) -> Any:
    """Set fitted `attributes` on `transformer` and return it. Arrays are copied, to be writable."""
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = value.copy()
        setattr(transformer, name, value)
    return transformer
