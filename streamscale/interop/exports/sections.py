"""The export formulas of the steps with `over=`, as terms of window functions.

They use only the windows that every database has, so a quantile is found from ranks.
"""

from collections.abc import Callable, Sequence

import pyarrow as pa

from streamscale.interop.exports.expressions import Term, Value, select_where
from streamscale.interop.exports.numerics import is_finite
from streamscale.model import steps
from streamscale.model.model import Model


def build_section_keys(model: Model, select_column: Callable[[str], Term]) -> list[Term]:
    """Return the keys of the model's `over`. In a key of floats, NaN becomes null."""
    keys = []
    for name in model.options.over:
        key = select_column(name)
        keys.append(_replace_nan(key) if _is_float_column(model, name) else key)
    return keys


def _is_float_column(model: Model, name: str) -> bool:
    if model.schema is None:
        return False
    columns = model.schema.columns
    index = columns.get_field_index(name)
    return index >= 0 and bool(pa.types.is_floating(columns.field(index).type))


def apply_section_step(x: Term, step: steps.SectionStep, keys: Sequence[Term]) -> Term:
    """Return the term for `step` applied to `x`, within the rows that have the same `keys`."""
    if isinstance(step, steps.SectionRank):
        values = _Window(_replace_nan(x), keys)
        rank_sum = Term("window min rank", values.x, *keys) + values.max_rank
        rank = rank_sum / select_where(values.count > 0.0, values.count * 2.0, 1.0)
        return select_where(Term("is missing", x), x, rank)
    finite_values = _Window(select_where(is_finite(x), x, None), keys)
    offset, scale = _build_parameters(step, finite_values)
    if isinstance(scale, Term):
        scale = select_where(scale > 0.0, scale, 1.0)
    # The parameters are null in a group that has only NaN and infinities.
    return select_where(is_finite(x), (x - offset) / scale, x)


def _replace_nan(x: Term) -> Term:
    return select_where(Term("is missing", x), None, x)


class _Window:
    """The values of `x` other than null, in the rows that have the same `keys` as a row."""

    def __init__(self, x: Term, keys: Sequence[Term]) -> None:
        self.x = x
        self.keys = keys
        self.count = Term("window count", x, *keys)
        self.min = Term("window min", x, *keys)
        self.max = Term("window max", x, *keys)
        self.max_rank = Term("window max rank", x, *keys)
        """The number of values that are at most `x`."""

    def compute_quantile(self, probability: float) -> Term:
        """Interpolate linearly between the two nearest values."""
        position = (self.count - 1.0) * probability
        lower_index = Term("floor", position)
        lower = self._find_first_value(self.max_rank > lower_index)
        upper = self._find_first_value(position + 1.0 <= self.max_rank)
        return lower + (upper - lower) * (position - lower_index)

    def _find_first_value(self, condition: Term) -> Term:
        return Term("window min", select_where(condition, self.x, None), *self.keys)


def _build_parameters(step: steps.SectionStep, values: _Window) -> tuple[Value, Value]:
    """Return the offset and the scale of `step` for `values`."""
    match step:
        case steps.SectionStandard():
            # The computed mean of equal values may differ from them.
            mean = Term("window mean", values.x, *values.keys)
            mean = select_where(values.min < values.max, mean, values.min)
            deviation = values.x - mean
            variance = Term("window mean", deviation * deviation, *values.keys)
            if step.ddof[0]:
                divisor = select_where(values.count > 1.0, values.count - 1.0, 1.0)
                variance = variance * values.count / divisor
            return mean if step.center[0] else 0.0, Term("sqrt", variance) if step.scale[0] else 1.0
        case steps.SectionMinMax():
            return values.min, values.max - values.min
        case steps.SectionRobust():
            median = values.compute_quantile(0.5)
            low = values.compute_quantile(float(step.low[0]))
            high = values.compute_quantile(float(step.high[0]))
            return median if step.center[0] else 0.0, high - low if step.scale[0] else 1.0
        case steps.SectionMad():
            median = values.compute_quantile(0.5)
            deviations = _Window(Term("abs", values.x - median), values.keys)
            return median, deviations.compute_quantile(0.5) * steps.MAD_TO_STD
    raise AssertionError(f"{step.name} is not a linear step on cross-sections")
