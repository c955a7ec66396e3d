"""Integer columns whose training values are all 0 or 1.

Such a column is not scaled, but it keeps the fills and the clipping that the options ask for.
"""

from dataclasses import replace

import numpy as np

from streamscale.accumulators import moments
from streamscale.model.array_types import Floats, Records
from streamscale.model.model import Column
from streamscale.model.plan import is_integer_dtype
from streamscale.model.steps import Clip, Fill, Step
from streamscale.options.fit import NO_METHOD, FitOptions

# It holds 0 and 1 exactly, and does not widen a batch of float32 features.
_DEFAULT_OUTPUT_TYPE = "float32"


def is_binary_column(column: Column, options: FitOptions) -> bool:
    """Return whether `column` keeps its values of 0 and 1, in place of being scaled."""
    if not (column.may_be_binary and is_integer_dtype(column.plan.dtype)):
        return False
    (global_moments,) = column.moments[0]
    if not (global_moments["min"] >= 0 and global_moments["max"] <= 1):
        return False
    pipeline = options.get_pipeline(options.default_method)
    has_fill = any(operation.name == "fill" for operation in pipeline)
    return not (global_moments["missing"] and has_fill)


def fit_binary_column(column: Column, options: FitOptions) -> Column:
    """Return `column` with only those steps of its method that fill or clip."""
    step_by_text: dict[str, Step] = {}
    if options.clip:
        step_by_text |= _make_clip(0, 1)
    for operation in options.get_pipeline(options.default_method):
        if operation.name == "fill":
            value = _get_fill_value(operation.settings["value"], column.moments)
            step_by_text.setdefault(str(operation), Fill(value))
        elif operation.name == "clip":
            # The bounds may be in scaled units, where they could merge 0 and 1.
            low = min(operation.settings["low"], 0)
            high = max(operation.settings["high"], 1)
            step_by_text |= _make_clip(low, high)
        elif operation.spec.is_bounding:
            step_by_text |= _make_clip(0, 1)

    plan = column.plan.with_arithmetic_steps(tuple(step_by_text.values()))
    if not step_by_text:
        return replace(column, method=NO_METHOD, plan=plan.with_cast(None))
    plan = plan.with_cast(options.dtype or _DEFAULT_OUTPUT_TYPE)
    return replace(column, method=" | ".join(step_by_text), plan=plan)


def _make_clip(low: float, high: float) -> dict[str, Step]:
    """Return a clip step, keyed by its text in a method."""
    return {f"clip({low}, {high})": Clip(np.full(1, float(low)), np.full(1, float(high)))}


def _get_fill_value(setting: float | str, statistics: Records) -> Floats:
    """Return the value for `fill(setting)`: a constant, "mean" or "median".

    The latter two come from the moments in `statistics`, for all rows and then for each group.
    """
    if not isinstance(setting, str):
        return np.full(1, float(setting))
    table = moments.fill_empty_groups(statistics).reshape(-1)
    if setting == "mean":
        return np.array(table["mean"])
    # The median of zeros and ones is the more frequent of the two, or 0.5 in a tie.
    one_count = np.rint(table["mean"] * table["count"])
    return np.asarray((np.sign(2 * one_count - table["count"]) + 1) / 2)
