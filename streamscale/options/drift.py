"""The thresholds above which `Scaler.check` reports drift."""

import math

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import declare_option
from streamscale.options.value_types import build_number_type

_FRACTION = build_number_type(0, 1)._replace(metavar="FRACTION")


@fast_dataclass
class DriftThresholds:
    """A change is drift if it exceeds its threshold and is statistically significant."""

    max_outside: float = declare_option(
        _FRACTION, "The largest fraction of values outside the training range.", default=0.01
    )
    max_shift: float = declare_option(
        build_number_type(0),
        "The largest shift of the mean, in standard deviations.",
        default=0.25,
        metavar="STDS",
    )
    max_spread: float = declare_option(
        build_number_type(1),
        "The largest factor by which the standard deviation may grow or shrink.",
        default=1.5,
        metavar="FACTOR",
    )
    max_shape: float | None = declare_option(
        _FRACTION,
        "The largest change in the fraction of values below any one value.",
        default_text="0.1, or derived from the limits on shift and spread",
    )
    max_missing: float = declare_option(
        _FRACTION, "The largest change in the fraction of missing values.", default=0.05
    )
    max_unseen: float = declare_option(
        _FRACTION,
        "The largest fraction of rows in groups that were not in the training data.",
        default=0.01,
    )
    significance: float = declare_option(
        build_number_type(1e-300, 1),
        "The accepted probability of a false positive. At 1, only the thresholds apply.",
        default=0.001,
        metavar="P",
    )

    @property
    def shape_threshold(self) -> float:
        """`max_shape`, or else a default of about 0.1.

        The default is the largest distance between the CDFs of two normal distributions that
        differ by `max_shift` or by `max_spread`.
        """
        if self.max_shape is not None:
            return self.max_shape
        shift_distance = math.erf(self.max_shift / math.sqrt(8))
        std_ratio = min(max(self.max_spread, 1.001), 1e6)
        # The distance is largest where the two densities intersect.
        intersection = math.sqrt(math.log(std_ratio) / (std_ratio**2 - 1))
        spread_distance = (math.erf(intersection * std_ratio) - math.erf(intersection)) / 2
        return max(shift_distance, spread_distance)
