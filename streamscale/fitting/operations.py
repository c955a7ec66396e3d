"""Turns each operation into steps, from its settings and a column's statistics.

A fit function takes a `ColumnState` and the operation's settings. One that needs more than the
moments is a generator: it yields statistics requests, which are served by passes over the data
that all columns share. A scale of 0 means that the column has no spread; the caller replaces it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from streamscale.accumulators import moments
from streamscale.accumulators.requests import RequestGenerator
from streamscale.errors import DataError
from streamscale.fitting.column_state import ColumnState
from streamscale.fitting.knots import count_rows
from streamscale.kernels.step_evaluator import build_domain_error
from streamscale.model.plan import RAGGED, Plan, get_float_dtype
from streamscale.model.steps import (
    MAD_TO_STD,
    AbsoluteDeviation,
    Affine,
    BoxCox,
    Clip,
    Fill,
    Normalize,
    NormalizeAcrossColumns,
    Power,
    Probit,
    QuantileCurve,
    ScaleToRange,
    SectionMad,
    SectionMinMax,
    SectionRank,
    SectionRobust,
    SectionStandard,
    Steps,
    create_step,
)
from streamscale.options.fit import NO_METHOD, FitOptions
from streamscale.options.pipeline import Operation, Pipeline, get_stateless_prefix

_RANK_MARGIN = 1e-7  # scikit-learn's, which bounds normal scores at ±5.2


def build_initial_plans(
    plans: Iterable[Plan], methods: Iterable[str], options: FitOptions
) -> list[Plan]:
    """Return `build_initial_plan` for each of `plans`. Similar columns share their steps."""
    steps_by_key: dict[object, Steps] = {}
    initial_plans = []
    for plan, method in zip(plans, methods, strict=True):
        key = (method, plan.dtype, plan.shape, plan.width, plan.steps)
        if key not in steps_by_key:
            steps_by_key[key] = build_initial_plan(plan, method, options).steps
        initial_plans.append(plan.with_steps(steps_by_key[key]))
    return initial_plans


def build_initial_plan(plan: Plan, method: str, options: FitOptions) -> Plan:
    """Return `plan` with the cast and with those steps of `method` that precede any statistics."""
    steps: Steps = ()
    for operation in get_stateless_prefix(options.get_pipeline(method)):
        steps += build_stateless_steps(operation, plan, options.ddof)
    output_dtype: str | None = options.dtype or get_float_dtype(plan.dtype)
    if method == NO_METHOD and not plan.dtype.startswith("float"):
        output_dtype = None
    if steps or plan.steps:
        plan = plan.with_arithmetic_steps(steps)
    return plan.with_cast(output_dtype)


def requires_transformed_moments(initial_plan: Plan, pipeline: Pipeline) -> bool:
    """Return whether the first pass must also compute moments after the steps of `initial_plan`.

    A later operation may need those moments, and a bounding one decides whether an infinity in
    the data is an error.
    """
    if not initial_plan.arithmetic_steps or not initial_plan.steps_before_sections:
        return False
    return any(not operation.is_stateless or operation.spec.is_bounding for operation in pipeline)


def build_stateless_steps(operation: Operation, plan: Plan, ddof: int = 0) -> Steps:
    """Return the steps of an operation that needs no training data, for the column of `plan`."""
    spec = operation.spec
    if operation.over:
        return _build_section_steps(operation, plan.width, ddof)
    if spec.norm_order is not None:
        norm_type = Normalize if plan.shape == RAGGED else NormalizeAcrossColumns
        return (norm_type(np.full(plan.width, float(spec.norm_order))),)
    if spec.elementwise is not None:
        settings = operation.settings
        settings.pop("indicator", None)  # it adds a column, and is no parameter of the step
        parameters = [np.full(plan.width, float(value)) for value in settings.values()]
        return (create_step(spec.name, *parameters),)
    return ()


def _build_section_steps(operation: Operation, width: int, ddof: int) -> Steps:
    """Return the steps of an operation with `over=`, for `width` stacked columns."""
    settings = {name: np.full(width, float(value)) for name, value in operation.settings.items()}
    match operation.name:
        case "rank":
            return (SectionRank(),)
        case "mad":
            return (SectionMad(),)
        case "standard":
            return (SectionStandard(**settings, ddof=np.full(width, float(ddof))),)
        case "robust":
            settings["low"] /= 100
            settings["high"] /= 100
            return (SectionRobust(**settings),)
    if operation.settings == operation.spec.defaults:
        return (SectionMinMax(),)
    return SectionMinMax(), ScaleToRange(**settings)


def fit_operation(operation: Operation, column: ColumnState) -> RequestGenerator[Steps]:
    """Return the steps of an operation that needs statistics. `column` must have its moments."""
    result = FIT_FUNCTIONS[operation.name](column, **operation.settings)
    if isinstance(result, tuple):
        return result
    steps: Steps = yield from result
    return steps


def _fit_standard(column: ColumnState, center: bool = True, scale: bool = True) -> Steps:
    table = column.moments
    std = moments.compute_std(table, column.options.ddof)
    spread = column.compute_spread(table["min"], table["max"], std)
    offset = table["mean"] if center else column.broadcast_scalar(0)
    divisor = spread if scale else column.broadcast_scalar(1)
    return (Affine(offset, divisor),)


def _fit_minmax(column: ColumnState, low: float, high: float) -> Steps:
    to_unit_range = Affine(column.moments["min"], column.value_range)
    if (low, high) == (0, 1):
        return (to_unit_range,)
    return to_unit_range, ScaleToRange(column.broadcast_scalar(low), column.broadcast_scalar(high))


def _fit_max(column: ColumnState) -> Steps:
    table = column.moments
    if ((table["max"] <= 0) & (table["min"] < 0)).any():
        raise DataError(
            f"column {column.plan.name!r} has no positive value, so the method max would divide it "
            "by zero or by a negative number; use the method maxabs"
        )
    return (Affine(column.broadcast_scalar(0), table["max"]),)


def _fit_mean(column: ColumnState) -> Steps:
    return (Affine(column.moments["mean"], column.value_range),)


def _fit_maxabs(column: ColumnState) -> Steps:
    max_magnitude = np.maximum(-column.moments["min"], column.moments["max"])
    return (Affine(column.broadcast_scalar(0), max_magnitude),)


def _fit_robust(
    column: ColumnState, low: float, high: float, center: bool, scale: bool
) -> RequestGenerator[Steps]:
    lower, median, upper = yield from column.request_quantiles(low / 100, 0.5, high / 100)
    offset = median if center else column.broadcast_scalar(0)
    divisor = column.compute_spread(lower, upper) if scale else column.broadcast_scalar(1)
    return (Affine(offset, divisor),)


def _fit_mad(column: ColumnState) -> RequestGenerator[Steps]:
    """Center on the median, and scale by the median absolute deviation from it."""
    (median,) = yield from column.request_quantiles(0.5)
    deviations = yield from column.with_steps(AbsoluteDeviation(median)).ensure_moments()
    (mad,) = yield from deviations.request_quantiles(0.5)
    return (Affine(median, column.compute_spread(median, median + mad, MAD_TO_STD * mad)),)


def _fit_percentile(column: ColumnState, low: float, high: float) -> RequestGenerator[Steps]:
    """Map the percentiles `low` and `high` to −1 and 1."""
    lower, upper = yield from column.request_quantiles(low / 100, high / 100)
    midpoint = lower + (upper - lower) / 2
    return (Affine(midpoint, column.compute_spread(lower, upper) / 2),)


def _fit_quantile(column: ColumnState, distribution: str, n: int) -> RequestGenerator[Steps]:
    """Fit a curve of at most `n` knots, followed by a probit for the normal `distribution`."""
    from streamscale.accumulators.quantiles import request_exact_quantiles

    table = column.moments
    knot_counts = np.clip(count_rows(table), 1, min(n, column.max_knots))[:, None]
    knot_indices = np.arange(knot_counts.max())
    ranks = np.where(knot_indices < knot_counts - 1, knot_indices * (1 / (knot_counts - 1)), 1.0)
    ranks = ranks * 100 / 100  # scikit-learn converts to percentages; this gives the same bits
    requests = request_exact_quantiles(table, ranks, column.budget_bytes)
    knots = yield from column.submit_requests(requests)
    knots = np.maximum.accumulate(knots, axis=1)
    knots = np.where(column.value_range[:, None] == 0, table["max"][:, None], knots)
    curve = QuantileCurve(np.where(knot_indices < knot_counts, knots, np.nan))
    if distribution == "uniform":
        return (curve,)
    return curve, Probit(column.broadcast_scalar(_RANK_MARGIN))


def _fit_power(column: ColumnState) -> RequestGenerator[Steps]:
    """Fit the Yeo-Johnson transform by maximum likelihood, and standardize its output."""
    from streamscale.accumulators.likelihood import request_power_parameters

    table = column.moments
    has_values = table["count"] > 0
    low = np.where(has_values, table["min"], 0.0)
    high = np.where(has_values, table["max"], 0.0)
    requests = request_power_parameters(low, np.where(column.value_range > 0, high, low))
    exponent, anchor = (yield from column.submit_requests(requests)).T
    step = Power(exponent, anchor, low, high)
    transformed_column = yield from column.with_steps(step).ensure_moments()
    return step, *_fit_standard(transformed_column)


def _fit_boxcox(column: ColumnState) -> RequestGenerator[Steps]:
    """Fit the Box-Cox transform by maximum likelihood, and standardize its output.

    λ does not depend on the unit. With the minimum as the unit, Box-Cox of x is Yeo-Johnson of
    x − 1, so the same search serves both.
    """
    from streamscale.accumulators.likelihood import request_power_parameters

    table = column.moments
    has_spread = column.value_range > 0
    minimum = table["min"].min()
    if minimum <= 0:
        raise build_domain_error(column.plan.name, BoxCox, minimum)
    unit = np.where(has_spread, table["min"], 1.0)
    shifted_max = np.where(has_spread, (table["max"] - unit) / unit, 0.0)
    shifted_column = column.with_steps(Affine(unit, unit))
    requests = request_power_parameters(0 * shifted_max, shifted_max)
    exponent, shifted_anchor = (yield from shifted_column.submit_requests(requests)).T
    step = BoxCox(exponent, unit * (1 + shifted_anchor))
    transformed_column = yield from column.with_steps(step).ensure_moments()
    return step, *_fit_standard(transformed_column)


def _fit_winsorize(column: ColumnState, low: float, high: float) -> RequestGenerator[Steps]:
    lower, upper = yield from column.request_quantiles(low, high)
    return (Clip(lower, upper),)


def _fit_fill(column: ColumnState, value: str, indicator: bool) -> RequestGenerator[Steps]:
    """Fit `fill(mean)` or `fill(median)`. A fill with a number is stateless."""
    if value == "mean":
        return (Fill(column.moments["mean"]),)
    (median,) = yield from column.request_quantiles(0.5)
    return (Fill(median),)


FIT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "standard": _fit_standard,
    "minmax": _fit_minmax,
    "max": _fit_max,
    "mean": _fit_mean,
    "maxabs": _fit_maxabs,
    "robust": _fit_robust,
    "mad": _fit_mad,
    "percentile": _fit_percentile,
    "quantile": _fit_quantile,
    "power": _fit_power,
    "boxcox": _fit_boxcox,
    "winsorize": _fit_winsorize,
    "fill": _fit_fill,
}
"""The fit function of each operation that needs statistics, by `OperationSpec.name`."""
