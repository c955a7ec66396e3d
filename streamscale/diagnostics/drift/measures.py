"""One column's drift metrics: for each group against its own training rows, and combined.

A combined metric weights the groups as the new data does, so a changed mix does not affect it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from streamscale.accumulators.moments import compute_std, count_all_values
from streamscale.diagnostics.drift import significance
from streamscale.diagnostics.drift.accumulator import ObservedStatistics
from streamscale.diagnostics.drift.significance import NegLogPValues, SampleSizes
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats, Records


@fast_dataclass
class Metric:
    """The size of one kind of change, and its significance. NaN means not measurable."""

    per_group: Floats
    """A row per group and a column per position."""
    combined: Floats
    """An entry per position."""
    neg_log_p_values: NegLogPValues


@fast_dataclass
class ColumnComparison:
    """One column's old (training) and new statistics, for the groups that both have."""

    old: Records
    observed: ObservedStatistics
    list_counts: tuple[int, int] | None
    """For a column with `l1` or `l2`, the old and the new number of rows."""

    @property
    def new(self) -> Records:
        return self.observed.moments

    def compute_metrics(self) -> dict[str, Metric]:
        """Return a metric for each kind of finding that needs only moments."""
        shift, spread = self._measure_shift_and_spread()
        return {
            "outside": self._measure_outside(),
            "shift": shift,
            "spread": spread,
            "missing": self._measure_missing(),
            "infinite": self._measure_fraction_change(*self._compute_fractions("infinite")),
        }

    def get_sample_sizes(self, old_count: Any, new_count: Any) -> SampleSizes:
        """Convert counts of values to sample sizes. The values of one list are not independent."""
        if not self.list_counts:
            return SampleSizes(old_count, new_count)
        old_list_count, new_list_count = self.list_counts
        return SampleSizes(
            np.minimum(old_count, old_list_count),
            np.where(new_count > 0, np.minimum(new_count, new_list_count), new_list_count),
        )

    @cached_property
    def _finite_sizes(self) -> SampleSizes:
        return self.get_sample_sizes(self.old["count"], self.new["count"])

    @cached_property
    def _extremes_result(self) -> NegLogPValues:
        clipped = self.observed.clipped_moments
        return significance.compare_extremes(self.old, self.new, clipped, self._finite_sizes)

    @cached_property
    def _weighted_sizes(self) -> SampleSizes:
        """The sample sizes, divided by Kish's design effect if rows have weights.

        A scaler does not store the moments of its weights, so the new weights represent both.
        """
        weights = self.observed.weight_moments
        if not weights["count"].any():
            return self._finite_sizes
        effect = 1 + weights["squares"] / weights["count"] / weights["mean"] ** 2
        effect = np.fmax(effect, _compute_group_average(effect, weights["count"]))
        return SampleSizes(self._finite_sizes.old / effect, self._finite_sizes.new / effect)

    def _measure_outside(self) -> Metric:
        fractions = self.observed.outside_counts / self.new["count"]
        fractions = np.where(self.old["count"] > 0, fractions, np.nan)
        result = significance.compare_outside_fraction(fractions, self._finite_sizes)
        return Metric(
            fractions,
            _compute_group_average(fractions, self.new["count"]),
            result.take_maximum(self._extremes_result),
        )

    def _measure_shift_and_spread(self) -> tuple[Metric, Metric]:
        new = self.new
        old_std = compute_std(self.old, 0)
        old_std[(old_std == 0) | (new["count"] == 0)] = np.nan
        shifts = significance.compute_mean_difference(self.old, new) / old_std
        combined_shift = _compute_group_average(shifts, new["weight"])
        shift = Metric(shifts, combined_shift, self._run_test(significance.compare_means))

        std_ratios = np.sqrt(new["squares"] / new["weight"]) / old_std
        variance_ratios = std_ratios**2 + (shifts - combined_shift) ** 2
        combined_ratio = np.sqrt(_compute_group_average(variance_ratios, new["weight"]))
        spread = Metric(
            np.where(new["count"] > 1, std_ratios, np.nan),
            np.where(new["count"].sum(axis=0) > 1, combined_ratio, np.nan),
            self._run_test(significance.compare_spreads),
        )
        return shift, spread

    def _run_test(
        self, compare: Callable[[Records, Records, SampleSizes], NegLogPValues]
    ) -> NegLogPValues:
        """Return the most significant result for the raw values, clipped values and extremes."""
        raw_result = compare(self.old, self.new, self._weighted_sizes)
        clipped_result = compare(self.old, self.observed.clipped_moments, self._weighted_sizes)
        result = raw_result.take_maximum(self._extremes_result)
        # Clipping biases each group slightly, so it must not contribute to the combined result.
        return NegLogPValues(np.fmax(result.per_group, clipped_result.per_group), result.combined)

    def _measure_missing(self) -> Metric:
        old_fraction, new_fraction = self._compute_fractions("missing")
        if self.list_counts:
            old_list_count, new_list_count = self.list_counts
            length = self.observed.list_length
            if not count_all_values(self.new).any():
                new_fraction = np.ones_like(new_fraction)
            elif length > 0:
                # A null list has no values to count, so it shows only as a lower total.
                old_fraction = _compute_missing_fraction(self.old, old_list_count * length)
                new_fraction = _compute_missing_fraction(self.new, new_list_count * length)
        return self._measure_fraction_change(old_fraction, new_fraction)

    def _compute_fractions(self, field: str) -> tuple[Floats, Floats]:
        """Return the old and the new count in `field`, as fractions of all values."""
        old_fraction = self.old[field] / count_all_values(self.old)
        new_fraction = self.new[field] / count_all_values(self.new)
        return old_fraction, new_fraction

    def _measure_fraction_change(self, old_fraction: Floats, new_fraction: Floats) -> Metric:
        sizes = self.get_sample_sizes(count_all_values(self.old), count_all_values(self.new))
        changes = new_fraction - old_fraction
        result = significance.compare_fractions(old_fraction, new_fraction, sizes)
        return Metric(changes, _compute_group_average(changes, sizes.new), result)


def compute_mix_change(old_counts: Floats, new_counts: Floats) -> Floats:
    """Return the fraction of new rows that would have to change group to restore the old mix.

    Both arrays are indexed by group ID. Row 0 of `new_counts` counts the unseen groups.
    """
    old_fractions = old_counts[1:] / old_counts[1:].sum(axis=0)
    new_fractions = new_counts / new_counts.sum(axis=0)
    distance: Floats = abs(new_fractions[1:] - old_fractions).sum(axis=0) + new_fractions[0]
    return distance / 2


def _compute_missing_fraction(table: Records, expected_count: float) -> Floats:
    """Return the fraction of `expected_count` values that are neither finite nor infinite."""
    present_count: Floats = table["count"] + table["infinite"]
    return np.maximum(1 - present_count / expected_count, 0)


def _compute_group_average(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of `values` over groups (axis 0), ignoring NaN."""
    weights = np.where(np.isnan(values), 0, weights)
    weights = weights / weights.sum(axis=0)
    average: Floats = (np.where(np.isnan(values), 0, values) * weights).sum(axis=0)
    return average
