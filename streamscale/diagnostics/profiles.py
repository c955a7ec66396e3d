"""A column's training statistics over all rows, as scalars for warnings and the report."""

import numpy as np

from streamscale.accumulators import moments
from streamscale.diagnostics.formatting import compute_digit_count, format_number, format_percent
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.linear import compose_linear_steps, is_linear
from streamscale.messages import format_count
from streamscale.model.array_types import Records
from streamscale.model.model import Column
from streamscale.model.plan import RAGGED, VECTOR
from streamscale.model.steps import Clip, Fill

STATISTIC_TITLES = ("count", "missing", "min", "max", "mean", "std")
_MIN_SAMPLE_SIZE = 30


@fast_dataclass
class ColumnProfile:
    """The global statistics of `column`. The positions of a vector are pooled."""

    column: Column
    finite_count: int
    missing_count: int
    infinite_count: int
    min: float
    max: float
    mean: float
    std: float

    @classmethod
    def from_column(cls, column: Column, ddof: int) -> ColumnProfile:
        table = column.moments[0]
        weights = table["weight"]
        pooled = moments.create_table(1)
        pooled["weight"] = weights.sum()
        pooled["min"] = table["min"].min()
        pooled["max"] = table["max"].max()
        with np.errstate(all="ignore"):
            mean = float(table["mean"] @ (weights / weights.sum()))
            pooled["squares"] = (table["squares"] + weights * (table["mean"] - mean) ** 2).sum()
        return cls(
            column,
            finite_count=int(table["count"].sum()),
            missing_count=int(table["missing"].sum()),
            infinite_count=int(table["infinite"].sum()),
            min=float(pooled["min"][0]),
            max=float(pooled["max"][0]),
            mean=mean,
            std=float(moments.compute_std(pooled, ddof)[0]),
        )

    @property
    def missing_fraction(self) -> float:
        return self.missing_count / (self.finite_count + self.missing_count + self.infinite_count)

    @property
    def sketch(self) -> Records | None:
        """The table of the column's sketches, unless its sample is too small to show a shape."""
        table = self.column.sketch
        if table is None or table["sample_size"][0] < _MIN_SAMPLE_SIZE:
            return None
        return table

    def describe_type(self) -> str:
        """Return text such as "float32" or "384 positions of float32"."""
        plan = self.column.plan
        if plan.shape == VECTOR:
            return f"{format_count(plan.width, 'position')} of {plan.dtype}"
        if plan.shape == RAGGED:
            return f"lists of {plan.dtype}"
        return plan.dtype

    def format_formula(self) -> str:
        """Return the transform as text such as "(x − 7) / 5".

        The result is empty if the transform is not one offset and one scale, or if those are
        just the mean and the standard deviation.
        """
        all_steps = self.column.plan.arithmetic_steps
        steps = [step for step in all_steps if not isinstance(step, Fill | Clip)]
        if not steps or any(step.stat_count > 1 or not is_linear(step) for step in steps):
            return ""
        affine = compose_linear_steps(steps, 1)
        offset = float(affine.offset[0])
        scale = float(affine.scale[0])
        if offset == self.mean and scale in (self.std, 1):
            return ""
        sign = "+" if offset < 0 else "−"
        offset_text = format_number(abs(offset), compute_digit_count(self.min, self.max))
        return f"(x {sign} {offset_text}) / {format_number(scale)}"

    def format_statistics(self) -> list[str]:
        """Return a table cell for each of STATISTIC_TITLES."""
        digits = compute_digit_count(self.min, self.max)
        return [
            f"{self.finite_count:,}",
            format_percent(self.missing_fraction),
            format_number(self.min, digits),
            format_number(self.max, digits),
            format_number(self.mean, digits),
            format_number(self.std),
        ]
