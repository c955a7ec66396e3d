"""The kernel of each step and of its inverse. Most are generated from a scalar function.

A kernel takes `(values, runs, row_offsets, table)`, and transforms `values` in place. The
parameters of a column are the rows `row_offsets[column] : row_offsets[column + 1]` of `table`,
and a column without rows is skipped.

Only `fill` changes a NaN, and only `clip` and `squash` make an infinity finite. The logarithms
return −∞ outside their domain, which `limits.find_run_outside_domain` checks beforehand.
"""

import math
from collections.abc import Callable

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, kernel, subroutine
from streamscale.kernels.blocks import select_run_values
from streamscale.kernels.floats import SEARCH_BATCH_SIZE, search_sorted
from streamscale.kernels.special import (
    compute_box_cox,
    compute_normal_quantile,
    compute_yeo_johnson,
    invert_box_cox,
    invert_yeo_johnson,
)
from streamscale.model.array_types import Floats, Ints, Records

type StepKernel = Callable[[Floats, Records, Ints, Floats], None]
type ScalarFunction = Callable[..., float]

FORWARD_KERNELS: dict[str, StepKernel] = {}
"""The kernel of each step, by `Step.name`."""
INVERSE_KERNELS: dict[str, StepKernel] = {}

_SQUASH_SATURATION_RATIO = 1e9  # above it, 1 + ratio² rounds to ratio² in float64


def register_kernel(step_name: str, *, inverse: bool = False) -> Callable[[StepKernel], StepKernel]:
    """Return a decorator that registers a kernel for the step `step_name`, or for its inverse."""

    def add_kernel(step_kernel: StepKernel) -> StepKernel:
        kernels = INVERSE_KERNELS if inverse else FORWARD_KERNELS
        kernels[step_name] = step_kernel
        return step_kernel

    return add_kernel


def generate_kernel(
    step_name: str, *, inverse: bool = False
) -> Callable[[ScalarFunction], StepKernel]:
    """Return a decorator that replaces a scalar function with a registered kernel.

    The function takes a value and then the step's parameters, in the order of its fields.
    """

    def build_kernel(function: ScalarFunction) -> StepKernel:
        scalar_function = subroutine(function)
        load_parameters = _PARAMETER_LOADERS[function.__code__.co_argcount - 1]

        def transform_runs(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
            for run in runs:
                x, row = select_run_values(values, run, row_offsets)
                parameters = load_parameters(table, row)
                for i in range(len(x)):
                    x[i] = scalar_function(x[i], *parameters)

        transform_runs.__name__ = function.__name__
        transform_runs.__qualname__ = function.__qualname__
        return register_kernel(step_name, inverse=inverse)(kernel(transform_runs))

    return build_kernel


@subroutine
def _load_no_parameters(table: Floats, row: int) -> tuple[()]:
    return ()


@subroutine
def _load_one_parameter(table: Floats, row: int) -> tuple[float]:
    return (table[row, 0],)


@subroutine
def _load_two_parameters(table: Floats, row: int) -> tuple[float, float]:
    return table[row, 0], table[row, 1]


@subroutine
def _load_three_parameters(table: Floats, row: int) -> tuple[float, float, float]:
    return table[row, 0], table[row, 1], table[row, 2]


# Indexed by the parameter count. A tuple stays in registers, so the loop over a run vectorizes.
_PARAMETER_LOADERS: tuple[Callable[[Floats, int], tuple[float, ...]], ...] = (
    _load_no_parameters,
    _load_one_parameter,
    _load_two_parameters,
    _load_three_parameters,
)


@generate_kernel("fill")
def apply_fill(x: float, value: float) -> float:
    return value if np.isnan(x) else x


@register_kernel("training_range", inverse=True)
@generate_kernel("clip")
def apply_clip(x: float, low: float, high: float) -> float:
    if x < low:
        return low
    return high if x > high else x


@generate_kernel("affine")
def apply_affine(x: float, offset: float, scale: float) -> float:
    return (x - offset) / scale


@generate_kernel("affine", inverse=True)
def invert_affine(y: float, offset: float, scale: float) -> float:
    return y * scale + offset


@generate_kernel("stretch")
def apply_scale_to_range(x: float, low: float, high: float) -> float:
    y = x * (high - low) + low
    if x == 1 or (x < 1 and y > high):  # rounding could miss `high`, or exceed it
        return high
    return y


@generate_kernel("stretch", inverse=True)
def invert_scale_to_range(y: float, low: float, high: float) -> float:
    return (y - low) / (high - low)


@generate_kernel("log")
def apply_log(x: float) -> float:
    return -np.inf if x <= 0 else math.log(x)


@generate_kernel("log", inverse=True)
def invert_log(y: float) -> float:
    return math.exp(y)


@generate_kernel("log1p")
def apply_log1p(x: float) -> float:
    return -np.inf if x <= -1 else math.log1p(x)


@generate_kernel("log1p", inverse=True)
def invert_log1p(y: float) -> float:
    return math.expm1(y)


@generate_kernel("asinh")
def apply_asinh(x: float) -> float:
    return math.asinh(x)


@generate_kernel("asinh", inverse=True)
def invert_asinh(y: float) -> float:
    return math.sinh(y)


@generate_kernel("squash")
def apply_squash(x: float, bound: float) -> float:
    ratio = x / bound
    y = x / math.sqrt(1 + ratio * ratio)
    is_at_bound = (abs(ratio) > _SQUASH_SATURATION_RATIO) | (abs(y) > bound)
    return math.copysign(bound, x) if is_at_bound else y


@generate_kernel("squash", inverse=True)
def invert_squash(y: float, bound: float) -> float:
    ratio = y / bound
    return y / math.sqrt(max((1 - ratio) * (1 + ratio), 0.0))


@generate_kernel("distance")
def apply_absolute_deviation(x: float, center: float) -> float:
    return abs(x - center)


@generate_kernel("boxcox")
def apply_boxcox(x: float, exponent: float, anchor: float) -> float:
    if not abs(x) < np.inf:
        return x
    return -np.inf if x <= 0 else compute_box_cox(math.log(x / anchor), exponent)


@generate_kernel("boxcox", inverse=True)
def invert_boxcox(y: float, exponent: float, anchor: float) -> float:
    if not abs(y) < np.inf:
        return y
    return anchor * math.exp(invert_box_cox(y, exponent))


@generate_kernel("probit")
def apply_probit(rank: float, margin: float) -> float:
    if not abs(rank) < np.inf:
        return rank
    return compute_normal_quantile(min(max(rank, margin), 1 - margin))


@generate_kernel("probit", inverse=True)
def invert_probit(y: float, margin: float) -> float:
    if not abs(y) < np.inf:
        return y
    wide_margin = margin * 1.00001  # wide enough for a margin that was stored as float32
    rank = math.erfc(-y / math.sqrt(2.0)) / 2
    if rank < wide_margin:
        return 0.0
    return 1.0 if rank > 1 - wide_margin else rank


@generate_kernel("power")
def apply_power(x: float, exponent: float, anchor: float) -> float:
    if not abs(x) < np.inf:
        return x
    return compute_yeo_johnson(x, exponent, anchor)


# The remaining kernels have a variable number of parameters, or precompute values for each run.


@register_kernel("power", inverse=True)
@kernel
def invert_power(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
    for run in runs:
        y, row = select_run_values(values, run, row_offsets)
        exponent = table[row, 0]
        anchor = table[row, 1]
        low = table[row, 2]
        high = table[row, 3]
        y_at_low = compute_yeo_johnson(low, exponent, anchor)
        y_at_high = compute_yeo_johnson(high, exponent, anchor)
        for i in range(len(y)):
            if abs(y[i]) < np.inf:
                x = invert_yeo_johnson(y[i], exponent, anchor)
                # A result that exceeds an extreme only by float32's rounding is that extreme.
                if abs(y[i] - y_at_low) <= abs(y_at_low) * (2e-7 if x < low else 1e-15):
                    x = low
                elif abs(y[i] - y_at_high) <= abs(y_at_high) * (2e-7 if x > high else 1e-15):
                    x = high
                y[i] = x


@register_kernel("mask")
@kernel
def apply_mask(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
    """Replace each value that equals one of the sentinels in its row of `table` with NaN."""
    for run in runs:
        x, row = select_run_values(values, run, row_offsets)
        for sentinel in table[row]:
            for i in range(len(x)):
                x[i] = np.nan if x[i] == sentinel else x[i]


@register_kernel("curve")
@kernel
def apply_quantile_curve(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
    left_indices = allocate_on_stack(SEARCH_BATCH_SIZE, np.int64)
    for run in runs:
        run_values, row = select_run_values(values, run, row_offsets)
        knots = table[row, : _count_knots(table[row])]
        for start in range(0, len(run_values), SEARCH_BATCH_SIZE):
            x = run_values[start : start + SEARCH_BATCH_SIZE]
            search_sorted(knots, x, left_indices)
            for i in range(len(x)):
                if abs(x[i]) < np.inf:
                    x[i] = _compute_rank(knots, x[i], left_indices[i])


@register_kernel("curve", inverse=True)
@kernel
def invert_quantile_curve(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
    for run in runs:
        y, row = select_run_values(values, run, row_offsets)
        knots = table[row, : _count_knots(table[row])]
        for i in range(len(y)):
            if abs(y[i]) < np.inf:
                position = min(max(y[i], 0.0), 1.0) * (len(knots) - 1)
                left = int(position)
                right = min(left + 1, len(knots) - 1)
                y[i] = knots[left] + (position - left) * (knots[right] - knots[left])


@subroutine
def _count_knots(padded_knots: Floats) -> int:
    """Return the number of entries before the padding of NaN."""
    if np.isnan(padded_knots[-1]):
        return int(np.searchsorted(padded_knots, np.inf))
    return len(padded_knots)


@subroutine
def _compute_rank(knots: Floats, value: float, left: int) -> float:
    """Return the rank of `value`, from 0 to 1. `left` indexes the last knot not above `value`."""
    if value <= knots[0]:
        return 0.0
    if value >= knots[-1]:
        return 1.0
    if knots[left - 1] == value:  # a tie gets the middle position of the equal knots
        position = (np.searchsorted(knots, value) + left) / 2
    else:
        position = left + (value - knots[left]) / (knots[left + 1] - knots[left])
    return position / (len(knots) - 1)
