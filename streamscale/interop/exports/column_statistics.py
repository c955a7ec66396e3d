"""The statistics of scalar columns over all rows, as scikit-learn's StandardScaler has them."""

import math

from streamscale.accumulators import moments
from streamscale.interop.exports.linear import summarize_as_affine
from streamscale.model.model import Column, Model
from streamscale.model.plan import SCALAR


class ColumnStatistics:
    """Computes each statistic of one column on access. An unknown statistic is NaN."""

    def __init__(self, column: Column, ddof: int) -> None:
        self._column = column
        self._moments = column.moments[0, 0]
        self._ddof = ddof

    @property
    def mean(self) -> float:
        return float(self._moments["mean"]) if self._moments["count"] else math.nan

    @property
    def variance(self) -> float:
        return float(moments.compute_std(self._moments, self._ddof) ** 2)

    @property
    def scale(self) -> float:
        """The divisor of the column's linear steps."""
        affine = summarize_as_affine(self._column.plan, self._column.moments.size)
        return float(affine.scale[0]) if affine else math.nan

    @property
    def total_weight(self) -> float:
        return float(self._moments["weight"])


def get_column_statistics(model: Model) -> dict[str, ColumnStatistics]:
    """Return the statistics of each scalar column of `model`, by name."""
    return {
        column.name: ColumnStatistics(column, model.options.ddof)
        for column in model.columns
        if column.plan.shape == SCALAR
    }
