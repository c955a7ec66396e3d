"""The bins of the report's histograms. They follow from the training range, before any read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamscale.accumulators import moments
from streamscale.kernels.bins import AXIS, FIRST_BIN_INDEX
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.array_types import Floats, Records
from streamscale.model.model import Column
from streamscale.model.plan import RAGGED, Plan, is_integer_dtype
from streamscale.model.steps import Affine, ScaleToRange, Scope

MAX_BAR_COUNT = 40
# Normalized values are anywhere in [−1, 1], so they get fine bins, which are cropped afterwards.
_LIST_NORM_BIN_COUNT = 1 << 15
_COLUMN_NORM_BIN_COUNT = 1 << 11


class _Axis(NamedTuple):
    """The fields of `AXIS`, without `offset`."""

    low: float
    high: float
    start: float
    stop: float
    bin_count: int


def build_axes(
    columns: Sequence[Column], moment_tables: Sequence[Records], plans: Sequence[Plan]
) -> Records:
    """Return a row of `AXIS` records for the raw `columns`, and a row for the results of `plans`.

    `moment_tables` holds each column's training moments, with group rows if rows are grouped.
    """
    raw_axes = [_build_raw_axis(column) for column in columns]
    scaled_axes = list(map(_build_scaled_axis, plans, raw_axes, moment_tables))
    axes = np.array([(*axis, 0) for axis in raw_axes + scaled_axes], AXIS)
    counter_counts = FIRST_BIN_INDEX + axes["bin_count"]
    axes["offset"] = np.cumsum(counter_counts) - counter_counts
    return axes.reshape(2, -1)


def _build_raw_axis(column: Column) -> _Axis:
    low = float(column.moments["min"].min())
    high = float(column.moments["max"].max())
    if not is_integer_dtype(column.plan.dtype):
        return _build_uniform_axis(low, high, MAX_BAR_COUNT)
    # Every bin covers equally many integers, or the histogram would show aliasing.
    integer_count = high - low + 1
    bin_width = math.ceil(integer_count / MAX_BAR_COUNT)
    bin_count = math.ceil(integer_count / bin_width)
    start = low - 0.5
    return _Axis(low, high, start, start + bin_count * bin_width, bin_count)


def _build_scaled_axis(plan: Plan, raw_axis: _Axis, table: Records) -> _Axis:
    """Return an axis that covers the results of `plan` for the training moments in `table`."""
    steps = plan.arithmetic_steps
    if table.size == 1 and all(isinstance(step, Affine | ScaleToRange) for step in steps):
        # One linear function maps the raw bins exactly. Sorting handles a negative scale.
        bounds = np.array([[raw_axis.low, raw_axis.high, raw_axis.start, raw_axis.stop]])
        _apply_plan(plan, bounds)
        low, high, start, stop = np.sort(bounds.reshape(2, 2)).ravel().tolist()
        return _Axis(low, high, start, stop, raw_axis.bin_count)

    table = moments.fill_empty_groups(table).reshape(-1)
    norm_indices = [index for index, step in enumerate(steps) if step.scope == Scope.ROW]
    if norm_indices:
        plan = plan.with_arithmetic_steps(steps[norm_indices[-1] + 1 :])
        probe_values = np.tile([-1, 1e-9, 1], (len(table), 1))
        bin_count = _LIST_NORM_BIN_COUNT if plan.shape == RAGGED else _COLUMN_NORM_BIN_COUNT
    else:
        # A step may fill a missing value with a number outside the training range.
        nan_if_missing = np.where(table["missing"] > 0, np.nan, table["min"])
        probe_values = np.column_stack([table["min"], table["max"], nan_if_missing])
        bin_count = MAX_BAR_COUNT
    _apply_plan(plan, probe_values)
    if len(table) > plan.width:
        probe_values = probe_values[plan.width :]  # the global row applies only to unseen groups
    finite_values = probe_values[np.isfinite(probe_values)]
    if not len(finite_values):
        return _build_uniform_axis(0, 0, bin_count)
    return _build_uniform_axis(finite_values.min(), finite_values.max(), bin_count)


def _build_uniform_axis(low: float, high: float, bin_count: int) -> _Axis:
    return _Axis(low, high, low, high, bin_count if low < high else 1)


def _apply_plan(plan: Plan, values: Floats) -> None:
    """Transform row `i` of `values` in place, with the parameters of statistic `i`."""
    blocks = Blocks.from_matrix(values, 0, np.arange(len(values)))
    StepEvaluator.from_plans([plan], strict=False).apply(blocks)
