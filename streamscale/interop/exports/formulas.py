"""The export formulas of each step and its inverse, with the arithmetic of `kernels.steps`.

Databases raise an error for the logarithm of a negative number, and may evaluate a branch that is
not taken, so every subexpression of a formula must be defined for every row.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from streamscale.interop.exports.expressions import Term, select_where
from streamscale.interop.exports.knots import KnotTable
from streamscale.interop.exports.lookup import ParameterLookup
from streamscale.interop.exports.numerics import (
    LARGE_MAGNITUDE,
    SMALL_MAGNITUDE,
    allow_overflow,
    apply_if_finite,
    clip_below,
    clip_to_range,
    compute_asinh,
    compute_exp,
    compute_expm1,
    compute_log1p,
    compute_sinh,
    is_above,
    is_finite,
    is_in,
    reduce_pairwise,
)
from streamscale.interop.exports.sections import apply_section_step
from streamscale.interop.exports.special import (
    compute_box_cox,
    compute_normal_quantile,
    compute_normal_rank,
    compute_yeo_johnson,
    invert_box_cox,
    invert_yeo_johnson,
    look_up_exponent,
)
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model import steps
from streamscale.model.array_types import Floats
from streamscale.model.plan import VECTOR, Plan
from streamscale.model.steps import Step, Steps

type Formula = Callable[[Term, Any, ParameterLookup], Term]
"""Takes the input, the step and the lookup, and returns the output."""

_FORMULAS: dict[str, Formula] = {}
_INVERSE_PREFIX = "inverse_"


def register_formula(step_name: str, *, inverse: bool = False) -> Callable[[Formula], Formula]:
    """Return a decorator that registers the formula of the step `step_name`, or of its inverse."""

    def add_formula(formula: Formula) -> Formula:
        _FORMULAS[_INVERSE_PREFIX + step_name if inverse else step_name] = formula
        return formula

    return add_formula


def invert_steps(forward_steps: Steps) -> Steps:
    """Return steps that undo `forward_steps`. An export treats them like any others."""
    return tuple(
        _derive_inverse_type(type(step))(*step.parameters)  # type: ignore[arg-type]
        for step in reversed(forward_steps)
    )


@cache
def _derive_inverse_type(step_type: type[Step]) -> type[Step]:
    attributes = {"name": _INVERSE_PREFIX + step_type.name, "domain_lower_bound": None}
    return type(f"Inverse{step_type.__name__}", (step_type,), attributes)


def apply_step(x: Term, step: Step, lookup: ParameterLookup) -> Term:
    """Return the term for `step` applied to `x`, which fails for a value outside its domain."""
    if isinstance(step, steps.SectionStep):
        return apply_section_step(x, step, lookup.section_keys)
    magnitude = _propagate_magnitude(x.magnitude, step)
    lower_bound = step.domain_lower_bound
    if lower_bound is not None:
        message = f"{step.name} needs values above {lower_bound:g} in {lookup.column_description}"
        x = Term("fail if", x <= lower_bound, message, x)
    result = _FORMULAS[step.name](x, step, lookup)
    result.magnitude = magnitude
    return result


def apply_steps_to_row(
    values: Sequence[Term], steps_by_value: Sequence[Steps], lookups: Sequence[ParameterLookup]
) -> list[Term]:
    """Return the results for the `values` that one row has in a norm group or a vector.

    Each value has its own steps and lookup. The steps must have the same types in the same order.
    """
    compute_max = partial(reduce_pairwise, partial(Term, "greater"))
    compute_sum = partial(reduce_pairwise, operator.add)
    for parallel_steps in zip(*steps_by_value, strict=True):
        if isinstance(parallel_steps[0], steps.NormalizeAcrossColumns):
            values = _normalize_values(values, parallel_steps[0], compute_max, compute_sum)
        else:
            values = list(map(apply_step, values, parallel_steps, lookups))
    return list(values)


def mask_sentinels(
    result: Term, x: Term, plan: Plan, build_dtype_test: Callable[[str], Term | None]
) -> Term:
    """Return `result`, or null where `x`, the input as float64, is a sentinel of `plan`.

    Sentinels are compared in the input's own type. `build_dtype_test` returns the term for whether
    the input has a given float type, or None if the engine lacks that type.
    """
    if not plan.sentinels:
        return result
    exact_sentinels = plan.list_stored_sentinels("float64")
    is_sentinel = is_in(x, exact_sentinels)
    for dtype in ("float32", "float16"):
        rounded_sentinels = [
            value for value in plan.list_stored_sentinels(dtype) if value not in exact_sentinels
        ]
        has_dtype = build_dtype_test(dtype) if rounded_sentinels else None
        if has_dtype is not None:
            is_sentinel |= is_in(x, rounded_sentinels) & has_dtype
    return select_where(is_sentinel, None, result)


def _propagate_magnitude(magnitude: Floats, step: Step) -> Floats:
    """Return `Term.magnitude` for the output of `step`, given that of its input."""
    size = max(len(magnitude), step.stat_count)
    match step:
        case steps.Affine():
            total = np.resize(magnitude, size) + np.resize(np.abs(step.offset), size)
            with np.errstate(over="ignore"):
                magnitude = total / np.resize(np.abs(step.scale), size)
        case steps.ScaleToRange():
            magnitude = np.resize(magnitude, size) * np.resize(np.abs(step.high - step.low), size)
    return magnitude


@register_formula("fill")
def _build_fill(x: Term, step: steps.Fill, lookup: ParameterLookup) -> Term:
    return select_where(Term("is missing", x), lookup(step.value), x)


@register_formula("indicator")
def _build_indicator(x: Term, step: Step, lookup: ParameterLookup) -> Term:
    return select_where(Term("is missing", x), 1.0, 0.0)


@register_formula("clip")
@register_formula("training_range", inverse=True)
def _build_clip(x: Term, step: steps.Clip, lookup: ParameterLookup) -> Term:
    return clip_to_range(x, lookup(step.low), lookup(step.high))


@register_formula("affine")
def _build_affine(x: Term, step: steps.Affine, lookup: ParameterLookup) -> Term:
    return (x - lookup(step.offset)) / lookup(step.scale)


@register_formula("affine", inverse=True)
def _invert_affine(y: Term, step: steps.Affine, lookup: ParameterLookup) -> Term:
    return y * lookup(step.scale) + lookup(step.offset)


@register_formula("stretch")
def _build_scale_to_range(x: Term, step: steps.ScaleToRange, lookup: ParameterLookup) -> Term:
    widths = step.high - step.low
    width = lookup(widths)
    y = x * width + lookup(step.low)
    if (widths + step.low == step.high).all():  # then rounding can neither miss nor exceed `high`
        return y
    high = lookup(step.high)
    y_from_high = (x - 1.0) * width + high  # unlike `high` itself, it has the right derivative
    return select_where(x.is_equal(1.0) | ((x < 1.0) & (y > high)), y_from_high, y)


@register_formula("stretch", inverse=True)
def _invert_scale_to_range(y: Term, step: steps.ScaleToRange, lookup: ParameterLookup) -> Term:
    return (y - lookup(step.low)) / lookup(step.high - step.low)


@register_formula("log")
def _build_log(x: Term, step: Step, lookup: ParameterLookup) -> Term:
    return Term("log", x)


@register_formula("log", inverse=True)
def _invert_log(y: Term, step: Step, lookup: ParameterLookup) -> Term:
    return allow_overflow(y, compute_exp)


@register_formula("log1p")
def _build_log1p(x: Term, step: Step, lookup: ParameterLookup) -> Term:
    return apply_if_finite(x, compute_log1p)


@register_formula("log1p", inverse=True)
def _invert_log1p(y: Term, step: Step, lookup: ParameterLookup) -> Term:
    return allow_overflow(y, compute_expm1)


@register_formula("asinh")
def _build_asinh(x: Term, step: Step, lookup: ParameterLookup) -> Term:
    return apply_if_finite(x, compute_asinh)


@register_formula("asinh", inverse=True)
def _invert_asinh(y: Term, step: Step, lookup: ParameterLookup) -> Term:
    return compute_sinh(y)


@register_formula("squash")
def _build_squash(x: Term, step: steps.Squash, lookup: ParameterLookup) -> Term:
    low = lookup(-step.bound)
    high = lookup(step.bound)
    saturation = LARGE_MAGNITUDE * step.bound
    x = clip_to_range(x, lookup(-saturation), lookup(saturation))
    ratio = clip_below(Term("abs", x), lookup(SMALL_MAGNITUDE * step.bound)) / high
    return clip_to_range(x / Term("sqrt", ratio * ratio + 1.0), low, high)


@register_formula("squash", inverse=True)
def _invert_squash(y: Term, step: steps.Squash, lookup: ParameterLookup) -> Term:
    bound = lookup(step.bound)
    is_in_range = Term("abs", y) < bound
    safe_y = select_where(is_in_range, y, 0.0)
    ratio = safe_y / bound
    x = safe_y / Term("sqrt", (1.0 - ratio) * (ratio + 1.0))
    infinity = select_where(y < 0.0, -math.inf, select_where(is_above(y, 0.0), math.inf, y))
    return select_where(is_in_range, x, infinity)


@register_formula("curve")
def _build_quantile_curve(x: Term, step: steps.QuantileCurve, lookup: ParameterLookup) -> Term:
    knots = KnotTable.from_curve(step, x)

    def compute_rank(x: Term) -> Term:
        position = lookup.locate_among_knots(x, knots)
        rank = position / lookup(np.maximum(step.knot_counts - 1.0, 1.0))
        has_rank_zero = x <= lookup(knots.upper_edges[:, 0])
        is_below_maximum = x < lookup(knots.lower_edges[:, -1])
        return select_where(has_rank_zero, 0.0, select_where(is_below_maximum, rank, 1.0))

    return apply_if_finite(x, compute_rank)


@register_formula("curve", inverse=True)
def _invert_quantile_curve(y: Term, step: steps.QuantileCurve, lookup: ParameterLookup) -> Term:
    def compute_quantile(rank: Term) -> Term:
        position = clip_to_range(rank, 0.0, 1.0) * lookup(step.knot_counts.astype(np.float64) - 1)
        return lookup.interpolate_knots(position, KnotTable.from_curve(step, y))

    return apply_if_finite(y, compute_quantile)


@register_formula("probit")
def _build_probit(x: Term, step: steps.Probit, lookup: ParameterLookup) -> Term:
    def compute_score(x: Term) -> Term:
        max_rank = lookup(1 - step.margin)
        rank = select_where(x > max_rank, max_rank, clip_below(x, lookup(step.margin)))
        return compute_normal_quantile(rank)

    return apply_if_finite(x, compute_score)


@register_formula("probit", inverse=True)
def _invert_probit(y: Term, step: steps.Probit, lookup: ParameterLookup) -> Term:
    wide_margins = step.margin * 1.00001  # wide enough for a margin that was stored as float32

    def compute_rank(score: Term) -> Term:
        rank = compute_normal_rank(score)
        upper_rank = select_where(rank > lookup(1 - wide_margins), 1.0, rank)
        return select_where(rank < lookup(wide_margins), 0.0, upper_rank)

    return apply_if_finite(y, compute_rank)


@register_formula("power")
def _build_power(x: Term, step: steps.Power, lookup: ParameterLookup) -> Term:
    return apply_if_finite(x, lambda x: compute_yeo_johnson(x, step, lookup))


@register_formula("power", inverse=True)
def _invert_power(y: Term, step: steps.Power, lookup: ParameterLookup) -> Term:
    y_at_low, y_at_high = _transform_extremes(step)

    def is_rounded_extreme(y: Term, y_at_extreme: Floats, exceeds_extreme: Term) -> Term:
        magnitudes = np.abs(y_at_extreme)
        float32_error = lookup(magnitudes * 2e-7)
        tolerance = select_where(exceeds_extreme, float32_error, lookup(magnitudes * 1e-15))
        return Term("abs", y - lookup(y_at_extreme)) <= tolerance

    def invert_finite(y: Term) -> Term:
        low = lookup(step.low)
        high = lookup(step.high)
        x = invert_yeo_johnson(y, step, lookup)
        upper_x = select_where(is_rounded_extreme(y, y_at_high, x > high), high, x)
        return select_where(is_rounded_extreme(y, y_at_low, x < low), low, upper_x)

    return apply_if_finite(y, invert_finite)


def _transform_extremes(step: steps.Power) -> Floats:
    """Return the forward kernel's results for `step.low` and for `step.high`, as two rows."""
    forward_step = steps.Power(step.exponent, step.anchor, step.low, step.high)
    plan = Plan("", "float64", VECTOR, step.stat_count, (forward_step,))
    extremes = np.column_stack([step.low, step.high])
    blocks = Blocks.from_matrix(extremes, stat_index=np.arange(step.stat_count))
    StepEvaluator.from_plans([plan]).apply(blocks)
    return extremes.T


@register_formula("boxcox")
def _build_boxcox(x: Term, step: steps.BoxCox, lookup: ParameterLookup) -> Term:
    anchor = lookup(step.anchor)
    exponent = look_up_exponent(step.exponent, lookup)
    return apply_if_finite(x, lambda x: compute_box_cox(Term("log", x / anchor), exponent))


@register_formula("boxcox", inverse=True)
def _invert_boxcox(y: Term, step: steps.BoxCox, lookup: ParameterLookup) -> Term:
    def invert_finite(y: Term) -> Term:
        log_ratio = invert_box_cox(y, look_up_exponent(step.exponent, lookup))
        return allow_overflow(log_ratio, compute_exp) * lookup(step.anchor)

    return apply_if_finite(y, invert_finite)


@register_formula("normalize")
@register_formula("normalize_across")
def _build_normalize(x: Term, step: steps.Normalize, lookup: ParameterLookup) -> Term:
    """Normalize the list, or the row of a matrix, of which `x` is an element."""

    def aggregate_list(name: str, terms: Sequence[Term]) -> Term:
        return Term(name, *terms, x.enclosing_list)

    compute_max = partial(aggregate_list, "max")
    compute_sum = partial(aggregate_list, "sum")
    return _normalize_values([x], step, compute_max, compute_sum)[0]


def _normalize_values(
    values: Sequence[Term],
    step: steps.Normalize,
    compute_max: Callable[[Sequence[Term]], Term],
    compute_sum: Callable[[Sequence[Term]], Term],
) -> list[Term]:
    """Divide `values` by their norm. The two functions aggregate one term for each value."""
    magnitudes = [select_where(is_finite(x), Term("abs", x), 0.0) for x in values]
    max_magnitude = compute_max(magnitudes)
    prescale = select_where(max_magnitude > 0.0, max_magnitude, 1.0)  # keeps the squares in range
    ratios = [magnitude / prescale for magnitude in magnitudes]
    if step.order[0] == 1:
        norm = select_where(max_magnitude > 0.0, compute_sum(ratios), 1.0)
    else:
        squares = [select_where(ratio < 1e-100, 0.0, ratio * ratio) for ratio in ratios]
        norm = Term("sqrt", select_where(max_magnitude > 0.0, compute_sum(squares), 1.0))
    return [x / prescale / norm for x in values]
