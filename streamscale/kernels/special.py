"""Special functions of one value: the normal quantile, and the power transforms."""

import math

from streamscale.jit.compiler import subroutine

# Wichura's algorithm AS 241. Each table holds the coefficients of a numerator and a denominator,
# highest power first.
# fmt: off
CENTRAL_COEFFICIENTS = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
)
TAIL_COEFFICIENTS = (
    (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
)
# fmt: on


@subroutine
def compute_normal_quantile(rank: float) -> float:
    """Invert the normal distribution function, for a `rank` at least 1e-10 from 0 and 1."""
    centered_rank = rank - 0.5
    if abs(centered_rank) <= 0.425:
        argument = 0.425 * 0.425 - centered_rank * centered_rank
        return centered_rank * _evaluate_rational(CENTRAL_COEFFICIENTS, argument)
    tail_depth = math.sqrt(-math.log(min(rank, 1 - rank)))
    return math.copysign(_evaluate_rational(TAIL_COEFFICIENTS, tail_depth - 1.6), centered_rank)


@subroutine
def _evaluate_rational(coefficients: tuple[tuple[float, ...], ...], x: float) -> float:
    """Return the ratio of two polynomials at `x`, by Horner's rule."""
    numerator = 0.0
    denominator = 0.0
    for i in range(len(coefficients[0])):
        numerator = numerator * x + coefficients[0][i]
        denominator = denominator * x + coefficients[1][i]
    return numerator / denominator


@subroutine
def compute_yeo_johnson(x: float, exponent: float, anchor: float) -> float:
    """Return the Yeo-Johnson transform of `x`, shifted to be 0 at `anchor` and rescaled to match.

    Standardizing undoes the shift and the rescaling. They keep data far from zero from
    overflowing, or from rounding to a single value.
    """
    sign = 1.0
    if anchor < 0:  # ψ(−x) with 2 − λ equals −ψ(x) with λ
        sign = -1.0
        x = -x
        exponent = 2 - exponent
        anchor = -anchor
    if x >= 0:
        growth = (x - anchor) / (1 + anchor)
        log_ratio = math.log1p(growth) if growth > -0.5 else math.log((1 + x) / (1 + anchor))
        return sign * compute_box_cox(log_ratio, exponent)
    log_anchor = math.log1p(anchor)
    below_zero = compute_box_cox(math.log1p(-x), 2 - exponent) * math.exp(-exponent * log_anchor)
    return sign * (compute_box_cox(-log_anchor, exponent) - below_zero)


@subroutine
def invert_yeo_johnson(y: float, exponent: float, anchor: float) -> float:
    """Return the x for which `compute_yeo_johnson(x, exponent, anchor)` is `y`."""
    sign = 1.0
    if anchor < 0:
        sign = -1.0
        y = -y
        exponent = 2 - exponent
        anchor = -anchor
    log_anchor = math.log1p(anchor)
    y_at_zero = compute_box_cox(-log_anchor, exponent)
    if y >= y_at_zero:
        log_ratio = invert_box_cox(y, exponent)
        if log_ratio > -0.5:
            return sign * (anchor + (1 + anchor) * math.expm1(log_ratio))
        return sign * math.expm1(max(log_ratio + log_anchor, 0.0))
    below_zero = (y_at_zero - y) * math.exp(exponent * log_anchor)
    return -sign * math.expm1(invert_box_cox(below_zero, 2 - exponent))


@subroutine
def compute_box_cox(log_x: float, exponent: float) -> float:
    """Return the Box-Cox transform of the value whose logarithm is `log_x`."""
    if exponent == 0:
        return log_x
    return math.expm1(exponent * log_x) / exponent


@subroutine
def invert_box_cox(y: float, exponent: float) -> float:
    """Return the logarithm of the value that maps to `y`. It is infinite past the asymptote."""
    if exponent == 0:
        return y
    return math.log1p(max(exponent * y, -1.0)) / exponent
