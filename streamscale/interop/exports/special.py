"""Terms for the normal distribution and the power transforms, as in `kernels.special`."""

import math
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from streamscale.interop.exports.expressions import Term, Value, define_function, select_where
from streamscale.interop.exports.lookup import ParameterLookup
from streamscale.interop.exports.numerics import (
    allow_overflow,
    clip_below,
    clip_to_range,
    compute_expm1,
    compute_log1p,
    evaluate_polynomial,
)
from streamscale.kernels.special import CENTRAL_COEFFICIENTS, TAIL_COEFFICIENTS
from streamscale.model.array_types import Floats
from streamscale.model.steps import Power

_NEAR_ZERO_EXPONENT = 2.0**-100  # as Box-Cox's λ, it gives the logarithm, which is the limit at 0
_MIN_NORMAL_SCORE = 1e-20  # its rank rounds to 0.5, and its square does not underflow
_MAX_NORMAL_SCORE = 6.5  # its tail probability is below the least margin of a probit
_TAIL_POLE = 4.0
_TAIL_DEGREE = 16


@define_function("normal quantile")
def compute_normal_quantile(rank: Term) -> Term:
    """Invert the normal distribution function, for a `rank` at least 1e-10 from 0 and 1."""
    centered_rank = rank - 0.5
    central_argument = 0.425 * 0.425 - centered_rank * centered_rank
    central_result = centered_rank * _evaluate_rational(CENTRAL_COEFFICIENTS, central_argument)
    tail_probability = select_where(centered_rank < 0.0, rank, 1.0 - rank)
    tail_depth = Term("sqrt", 0.0 - Term("log", tail_probability))
    sign = select_where(centered_rank < 0.0, -1.0, 1.0)
    tail_result = _evaluate_rational(TAIL_COEFFICIENTS, tail_depth - 1.6) * sign
    return select_where(Term("abs", centered_rank) <= 0.425, central_result, tail_result)


def _evaluate_rational(coefficients: Sequence[Sequence[float]], x: Term) -> Term:
    numerator, denominator = coefficients
    return evaluate_polynomial(numerator, x) / evaluate_polynomial(denominator, x)


@define_function("normal rank")
def compute_normal_rank(score: Term) -> Term:
    """Return the normal distribution function of a finite `score`. Few engines have erfc."""
    z = clip_to_range(Term("abs", score), _MIN_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    tail_ratio = evaluate_polynomial(_fit_tail_polynomial(), (z - _TAIL_POLE) / (z + _TAIL_POLE))
    tail_probability = Term("exp", z * z * -0.5) * tail_ratio
    return select_where(score < 0.0, tail_probability, 1.0 - tail_probability)


@cache
def _fit_tail_polynomial() -> list[float]:
    """Return the coefficients of P(Z > z) · exp(z² / 2) in t = (z − pole) / (z + pole).

    The function is so smooth in t that interpolating it is accurate to about 1e-15.
    """

    def compute_tail_ratio(t: float) -> float:
        z = _TAIL_POLE * (1 + t) / (1 - t)
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2)

    domain = (-1.0, (_MAX_NORMAL_SCORE - _TAIL_POLE) / (_MAX_NORMAL_SCORE + _TAIL_POLE))
    series = Chebyshev.interpolate(np.vectorize(compute_tail_ratio), _TAIL_DEGREE, domain)
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef[::-1]]


def look_up_exponent(exponents: Floats, lookup: ParameterLookup) -> Value:
    """Return the value's Box-Cox λ, which is never 0, so that it can be a divisor."""
    return lookup(_replace_zeros(exponents))


def _replace_zeros(exponents: Floats) -> Floats:
    return np.where(exponents == 0, _NEAR_ZERO_EXPONENT, exponents)


def compute_box_cox(log_x: Term, exponent: Value) -> Term:
    """Return the Box-Cox transform of the value whose logarithm is `log_x`."""
    return compute_expm1(log_x * exponent) / exponent


def invert_box_cox(y: Term, exponent: Value) -> Term:
    """Return the logarithm of the value that maps to `y`. It is infinite past the asymptote."""
    product = y * exponent
    is_in_range = product > -1.0
    logarithm = compute_log1p(select_where(is_in_range, product, 0.0))
    return select_where(is_in_range, logarithm, -math.inf) / exponent


def compute_yeo_johnson(x: Term, step: Power, lookup: ParameterLookup) -> Term:
    """Return the result of `step` for a finite `x`."""
    signs, anchors, exponents = _mirror_negative_anchors(step)
    sign = lookup(signs)
    x = x * sign
    positive_part = clip_below(x, 0.0)
    one_plus_anchor = lookup(1 + anchors)
    growth = (positive_part - lookup(anchors)) / one_plus_anchor
    log_ratio = select_where(
        growth > -0.5,
        compute_log1p(clip_below(growth, -0.5)),
        Term("log", (positive_part + 1.0) / one_plus_anchor),
    )
    above_zero = compute_box_cox(log_ratio, look_up_exponent(exponents, lookup))

    log1p_negative_part = compute_log1p(select_where(x < 0.0, 0.0 - x, 0.0))
    below_zero = compute_box_cox(log1p_negative_part, look_up_exponent(2 - exponents, lookup))
    rescale_factor = lookup(_compute_finite_exp(-exponents * np.log1p(anchors)))
    return (above_zero - below_zero * rescale_factor) * sign


def invert_yeo_johnson(y: Term, step: Power, lookup: ParameterLookup) -> Term:
    """Return the x that `step` maps to a finite `y`. Both signs of x share one logarithm."""
    signs, anchors, exponents = _mirror_negative_anchors(step)
    exponents = _replace_zeros(exponents)
    log_anchors = np.log1p(anchors)
    with np.errstate(over="ignore"):
        y_at_zero = lookup(np.expm1(-exponents * log_anchors) / exponents)
    sign = lookup(signs)
    y = y * sign
    is_negative = y < y_at_zero
    rescale_factor = lookup(_compute_finite_exp(exponents * log_anchors))
    below_zero = select_where(is_negative, y_at_zero - y, 0.0) * rescale_factor
    exponent = select_where(is_negative, look_up_exponent(2 - exponents, lookup), lookup(exponents))
    log_ratio = invert_box_cox(select_where(is_negative, below_zero, y), exponent)

    # Far below the anchor, x is computed from 0 instead, since the anchor would cancel its digits.
    is_near_zero = log_ratio <= -0.5
    log1p_x = clip_below(log_ratio + lookup(log_anchors), 0.0)
    growth = allow_overflow(select_where(is_near_zero, log1p_x, log_ratio), compute_expm1)
    x_from_anchor = growth * lookup(1 + anchors) + lookup(anchors)
    x = select_where(is_negative, 0.0 - growth, select_where(is_near_zero, growth, x_from_anchor))
    return x * sign


def _mirror_negative_anchors(step: Power) -> tuple[Floats, Floats, Floats]:
    """Return the sign of each anchor, and the anchor and λ that apply to x times that sign."""
    is_negative = step.anchor < 0
    exponents = np.where(is_negative, 2 - step.exponent, step.exponent)
    return np.where(is_negative, -1.0, 1.0), np.abs(step.anchor), exponents


def _compute_finite_exp(x: Floats) -> Floats:
    """Return exp(x), or the largest float where it overflows, so that a product with 0 is 0."""
    with np.errstate(over="ignore"):
        return np.asarray(np.minimum(np.exp(x), sys.float_info.max))
