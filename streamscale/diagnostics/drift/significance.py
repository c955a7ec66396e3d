"""Significance tests of the hypothesis that old and new rows come from one distribution.

Under it, the two samples are a random split of their union, whatever its shape. So tail bounds
for sampling without replacement apply, and need only the moments and extremes in a scaler.

Arrays have a row per group and a column per position. "Old" is the training data, and `old` and
`new` are tables of moments unless a name says otherwise.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats, Records

_TESTS_PER_STATISTIC = 6  # outside, shift, spread, shape, missing and infinite


@fast_dataclass
class NegLogPValues:
    """The result of a test. A value of `s` means a p-value of at most about exp(−s)."""

    per_group: Floats
    combined: Floats
    """For all groups at once, so that small changes in the same direction accumulate."""

    def take_maximum(self, other: NegLogPValues) -> NegLogPValues:
        """Return the more significant of two results, element by element."""
        return NegLogPValues(
            np.fmax(self.per_group, other.per_group), np.fmax(self.combined, other.combined)
        )


@fast_dataclass
class SampleSizes:
    """The effective numbers of independent observations in the old and the new data."""

    old: Floats
    new: Floats

    def compute_pooled_mean(self, old_mean: Floats, new_mean: Floats) -> Floats:
        return (self.old * old_mean + self.new * new_mean) / (self.old + self.new)


def is_significant(
    neg_log_p_values: Floats, significance: float, column_count: int
) -> NDArray[np.bool_]:
    """Compare one column's results with the level `significance`. A level of 1 passes them all.

    The Bonferroni correction divides the level among `column_count` columns, the tests of each,
    and the entries of `neg_log_p_values`.
    """
    if significance == 1:
        return np.ones(neg_log_p_values.shape, bool)
    test_count = _TESTS_PER_STATISTIC * column_count * neg_log_p_values.size
    return neg_log_p_values > math.log(test_count) - math.log(significance)


def compare_fractions(
    old_fraction: Floats, new_fraction: Floats, sizes: SampleSizes, *, increase_only: bool = False
) -> NegLogPValues:
    """Test two means of values in [0, 1]. `increase_only` makes the test one-sided."""
    pooled = sizes.compute_pooled_mean(old_fraction, new_fraction)
    old_divergence = _compute_divergence(old_fraction, pooled)
    new_divergence = _compute_divergence(new_fraction, pooled)
    per_group = sizes.old * old_divergence + sizes.new * new_divergence

    # The Mantel-Haenszel sum over groups, with Bennett's bound for its tail.
    excess = np.nansum(sizes.new * (new_fraction - pooled), axis=0)
    total_size = sizes.old + sizes.new
    degrees_of_freedom = np.maximum(total_size - 1, total_size / 2)
    variance = np.nansum(pooled * (1 - pooled) * sizes.old * sizes.new / degrees_of_freedom, axis=0)
    combined = (variance + abs(excess)) * np.log1p(abs(excess) / variance) - abs(excess)
    if increase_only:
        return NegLogPValues(per_group * (new_fraction > old_fraction), combined * (excess > 0))
    return NegLogPValues(per_group, combined)


def compare_outside_fraction(outside_fraction: Floats, sizes: SampleSizes) -> NegLogPValues:
    """Test the fraction of new values outside the old range.

    n values divide a distribution into n + 1 intervals of equal expected probability, and two of
    those are outside the range.
    """
    interval_count = np.where(sizes.old > 0, np.maximum(sizes.old, 1) + 1, np.nan)
    interval_sizes = SampleSizes(interval_count, sizes.new)
    return compare_fractions(
        2 / interval_count, outside_fraction, interval_sizes, increase_only=True
    )


def compare_extremes(
    old: Records, new: Records, new_clipped: Records, sizes: SampleSizes
) -> NegLogPValues:
    """Test how far the new extremes exceed the old range, assuming tails no heavier than Cauchy's.

    A test on ranks cannot reject a few values, however extreme they are. `new_clipped` holds the
    moments of the new values after clipping to the old range.
    """
    old_range = old["max"] - old["min"]
    range_ratio = np.maximum(new["max"] - old["min"], old["max"] - new["min"]) / old_range
    # The variance that clipping removes estimates the number of such values. Each adds evidence,
    # up to the estimated number of old values near the ends of the old range.
    excess_variance = _compute_variance(new) - _compute_variance(new_clipped)
    new_extreme_count = excess_variance * sizes.new / (range_ratio * old_range) ** 2
    old_extreme_count = _compute_variance(old) * sizes.old / old_range**2
    extreme_count = np.fmax(np.minimum(new_extreme_count, old_extreme_count), 1)
    per_group = extreme_count * np.log(range_ratio * sizes.old / (4 * sizes.new))
    per_group = np.where((old_range > 0) & (range_ratio > 1), per_group, 0)
    return NegLogPValues(per_group, per_group.max(axis=0) - np.log(len(per_group)))


def compare_means(old: Records, new: Records, sizes: SampleSizes) -> NegLogPValues:
    """Test the difference of the means, by reducing it to a difference of fractions."""
    pooled = _PooledMoments.from_moments(old, new, sizes)
    # Among distributions with this variance and extreme, a two-point one has the heaviest tail
    # (Hoeffding). The relevant extreme is on the side of the smaller sample's mean.
    direction = np.sign(np.where(sizes.new <= sizes.old, pooled.new_mean, pooled.old_mean))
    extreme = np.where(direction > 0, pooled.distance_to_max, pooled.distance_to_min)
    variance = sizes.compute_pooled_mean(pooled.old_mean_square, pooled.new_mean_square)

    def compute_extreme_fraction(mean: Floats) -> Floats:
        """Return the fraction of two-point values at `extreme` in a sample with this `mean`."""
        fraction: Floats = (variance + extreme * direction * mean) / (variance + extreme**2)
        return np.clip(fraction, 0, 1)

    two_point_result = compare_fractions(
        compute_extreme_fraction(pooled.old_mean), compute_extreme_fraction(pooled.new_mean), sizes
    )
    bounded_result = compare_fractions(
        pooled.distance_to_min + pooled.old_mean, pooled.distance_to_min + pooled.new_mean, sizes
    )
    return NegLogPValues(two_point_result.per_group, bounded_result.combined)


def compare_spreads(old: Records, new: Records, sizes: SampleSizes) -> NegLogPValues:
    """Test the difference of the mean squared deviations from the pooled mean."""
    pooled = _PooledMoments.from_moments(old, new, sizes)
    max_square = np.maximum(pooled.distance_to_max, pooled.distance_to_min) ** 2
    return compare_fractions(
        pooled.old_mean_square / max_square, pooled.new_mean_square / max_square, sizes
    )


def compute_mean_difference(old: Records, new: Records) -> Floats:
    """Return the new mean minus the old one, including the rounding residuals of both."""
    difference: Floats = (new["mean"] - old["mean"]) + (new["residual"] - old["residual"])
    return difference


@fast_dataclass
class _PooledMoments:
    """Both samples, measured from their pooled mean in units of their pooled range."""

    distance_to_min: Floats
    distance_to_max: Floats
    old_mean: Floats
    new_mean: Floats
    old_mean_square: Floats
    new_mean_square: Floats

    @classmethod
    def from_moments(cls, old: Records, new: Records, sizes: SampleSizes) -> _PooledMoments:
        pooled_min = np.minimum(old["min"], new["min"])
        pooled_range = np.maximum(old["max"], new["max"]) - pooled_min
        mean_difference = compute_mean_difference(old, new) / pooled_range
        old_mean = -mean_difference * sizes.new / (sizes.old + sizes.new)
        new_mean = old_mean + mean_difference
        distance_to_min = (old["mean"] - pooled_min + old["residual"]) / pooled_range - old_mean
        return cls(
            distance_to_min=distance_to_min,
            distance_to_max=1 - distance_to_min,
            old_mean=old_mean,
            new_mean=new_mean,
            old_mean_square=_compute_variance(old) / pooled_range**2 + old_mean**2,
            new_mean_square=_compute_variance(new) / pooled_range**2 + new_mean**2,
        )


def _compute_variance(table: Records) -> Floats:
    """Return the population variance, or NaN where the sum of squares has overflowed."""
    return np.where(np.isfinite(table["squares"]), table["squares"] / table["weight"], np.nan)


def _compute_divergence(observed: Floats, expected: Floats) -> Floats:
    """Return the Kullback-Leibler divergence between Bernoulli distributions with these means."""
    success_term = _compute_entropy_term(observed, expected)
    failure_term = _compute_entropy_term(1 - observed, 1 - expected)
    return success_term + failure_term


def _compute_entropy_term(p: Floats, q: Floats) -> Floats:
    """Return p log(p / q), or 0 where rounding has made either 0 or negative. NaN stays NaN."""
    return np.where((p > 0) & (q > 0), p * np.log(p / q), 0 * p)
