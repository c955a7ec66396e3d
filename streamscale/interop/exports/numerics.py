"""Terms for the numeric functions that engines lack, or that they define differently."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

from streamscale.interop.exports.expressions import Term, Value, define_function, select_where

SMALL_MAGNITUDE = 1e-9
"""Below it, 1 + x² rounds to 1."""
LARGE_MAGNITUDE = 1e9
"""Above it, 1 + x² rounds to x²."""

# PostgreSQL raises an error where exp overflows or underflows, so it gets no such argument.
_MAX_EXP_ARGUMENT = 709.78
_MIN_EXP_ARGUMENT = -708.0
_MIN_EXPM1_ARGUMENT = -40.0  # its exponential vanishes beside 1
_MIN_NORMAL_FLOAT16 = 2.0**-14
_FLOAT16_SUBNORMAL_SHIFT = 1.5 * 2.0**28  # its last bit in float64 is float16's least subnormal
_FLOAT16_SPLIT_FACTOR = 2.0**42 + 1  # Veltkamp's split, which keeps 11 significant bits


def is_finite(x: Term) -> Term:
    return Term("abs", x) < math.inf


def is_in(x: Term, values: Iterable[Value]) -> Term:
    return reduce_pairwise(operator.or_, [x.is_equal(value) for value in values])


def apply_if_finite(x: Term, function: Callable[[Term], Term]) -> Term:
    """Return `function(x)` for a finite `x`, and otherwise `x`, which `function` never sees."""
    condition = is_finite(x)
    return select_where(condition, function(select_where(condition, x, 1.0)), x)


def is_above(x: Term, bound: Value) -> Term:
    """Return `x > bound`, but false for NaN, which polars and most databases order last."""
    return (x > bound) & (x <= math.inf)


def allow_overflow(x: Term, exponential: Callable[[Term], Term]) -> Term:
    """Return `exponential(x)`, or infinity where exp(x) would overflow."""
    overflows = is_above(x, _MAX_EXP_ARGUMENT)
    return select_where(overflows, math.inf, exponential(select_where(overflows, 0.0, x)))


def clip_below(x: Term, low: Value) -> Term:
    return select_where(x < low, low, x)


def clip_to_range(x: Term, low: Value, high: Value) -> Term:
    """Clamp `x` to `low` and `high`, either of which may be infinite. NaN is kept."""
    result = x
    if high != math.inf:
        result = select_where(is_above(x, high), high, x)
    if low != -math.inf:
        result = select_where(x < low, low, result)
    return result


def reduce_pairwise(combine: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    """Combine `terms` in a balanced tree, since databases limit the depth of an expression."""
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    left = reduce_pairwise(combine, terms[:middle])
    right = reduce_pairwise(combine, terms[middle:])
    return combine(left, right)


@define_function("log1p")
def compute_log1p(x: Term) -> Term:
    """Return log(1 + x) by Kahan's formula, which cancels the rounding error of 1 + x."""
    one_plus_x = x + 1.0
    corrected_log = Term("log", one_plus_x) * (x / (one_plus_x - 1.0))
    return select_where(one_plus_x.is_equal(1.0), x, corrected_log)


def compute_exp(x: Term) -> Term:
    """Return exp(x), or 0 where that is subnormal."""
    exp_x = Term("exp", clip_below(x, _MIN_EXP_ARGUMENT))
    return select_where(x < _MIN_EXP_ARGUMENT, 0.0, exp_x)


@define_function("expm1")
def compute_expm1(x: Term) -> Term:
    """Return exp(x) − 1 by Kahan's formula, which cancels the rounding error of exp(x)."""
    x = clip_below(x, _MIN_EXPM1_ARGUMENT)
    exp_x = Term("exp", x)
    return select_where(exp_x.is_equal(1.0), x, (exp_x - 1.0) * (x / Term("log", exp_x)))


@define_function("asinh")
def compute_asinh(x: Term) -> Term:
    """Return the inverse hyperbolic sine of a finite `x`."""
    magnitude = Term("abs", x)
    safe_magnitude = select_where(
        magnitude < SMALL_MAGNITUDE,
        1.0,
        select_where(magnitude > LARGE_MAGNITUDE, 1.0, magnitude),
    )
    square = safe_magnitude * safe_magnitude
    general_result = compute_log1p(safe_magnitude + square / (Term("sqrt", square + 1.0) + 1.0))
    asymptotic_result = Term("log", clip_below(magnitude, 1.0)) + math.log(2)
    unsigned_result = select_where(magnitude > LARGE_MAGNITUDE, asymptotic_result, general_result)
    sign = select_where(x < 0.0, -1.0, 1.0)
    return select_where(magnitude < SMALL_MAGNITUDE, x, unsigned_result * sign)


@define_function("sinh")
def compute_sinh(x: Term) -> Term:
    """Return the hyperbolic sine from expm1, which keeps the digits of a small `x`."""

    def compute_unsigned_sinh(magnitude: Term) -> Term:
        growth = compute_expm1(magnitude)
        return (growth + growth / (growth + 1.0)) * 0.5

    return allow_overflow(Term("abs", x), compute_unsigned_sinh) * select_where(x < 0.0, -1.0, 1.0)


def evaluate_polynomial(coefficients: Sequence[float], x: Term) -> Term:
    """Apply Horner's rule to at least two `coefficients`, which start at the highest power."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def round_to_float16(x: Term) -> Term:
    """Return the nearest float16 as a float64, for an engine without that type."""

    def round_finite(x: Term) -> Term:
        subnormal = (x + _FLOAT16_SUBNORMAL_SHIFT) - _FLOAT16_SUBNORMAL_SHIFT
        scaled = x * _FLOAT16_SPLIT_FACTOR
        normal = scaled - (scaled - x)
        return select_where(Term("abs", x) < _MIN_NORMAL_FLOAT16, subnormal, normal)

    return apply_if_finite(x, round_finite)
