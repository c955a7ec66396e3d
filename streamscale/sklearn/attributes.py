"""The fitted attributes of scikit-learn's StandardScaler, computed from a scaler."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.scaler import Scaler


class StandardScalerAttributes:
    """Each attribute has one entry per input column, which is NaN if the statistic is unknown."""

    scaler_: Scaler
    with_mean: bool
    with_std: bool
    _input_names: list[str]

    # Each property reads `scaler_` first, so that it raises AttributeError before a fit.

    @property
    def mean_(self) -> NDArray[np.float64] | None:
        """Each input column's training mean, or NaN if the column is not scaled.

        It is None if both `with_mean` and `with_std` are false.
        """
        means = self._collect_statistic(lambda column: column.mean)
        return means if self.with_mean or self.with_std else None

    @property
    def var_(self) -> NDArray[np.float64] | None:
        """Each input column's training variance, or NaN if the column is not scaled.

        It is None if `with_std` is false.
        """
        variances = self._collect_statistic(lambda column: column.variance)
        return variances if self.with_std else None

    @property
    def scale_(self) -> NDArray[np.float64] | None:
        """Each input column's divisor, or NaN if the column is not scaled by a linear method.

        It is None if `with_std` is false.
        """
        scales = self._collect_statistic(lambda column: column.scale)
        return scales if self.with_std else None

    @property
    def n_samples_seen_(self) -> Any:
        """The total sample weight: one number, or an array if it differs between columns."""
        weights = self._collect_statistic(lambda column: column.total_weight)
        distinct_weights = np.unique(weights[~np.isnan(weights)])
        if len(distinct_weights) == 1:
            sample_counts = distinct_weights[0]
        else:
            sample_counts = np.nan_to_num(weights)
        has_fractions = (sample_counts % 1).any()
        return sample_counts if has_fractions else sample_counts.astype(np.int64)

    def _collect_statistic(self, get_statistic: Callable[[Any], float]) -> NDArray[np.float64]:
        """Apply `get_statistic` to the `ColumnStatistics` of each input column that has them."""
        statistics_by_name = self.scaler_._get_column_statistics()
        values = np.full(len(self._input_names), np.nan)
        for index, name in enumerate(self._input_names):
            if name in statistics_by_name:
                values[index] = get_statistic(statistics_by_name[name])
        return values
