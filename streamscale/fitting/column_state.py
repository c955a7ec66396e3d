"""One training column part-way through a fit: what an operation may use to fit its steps."""

from collections.abc import Mapping
from dataclasses import field, replace

import numpy as np
from numpy.typing import NDArray

from streamscale.accumulators import moments
from streamscale.accumulators.requests import RequestGenerator, map_requests, request_moments
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.quantile_samples import Samples, transform_samples
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.array_types import Floats, Records
from streamscale.model.plan import Plan
from streamscale.model.steps import Clip, Fill, Scope, Step, Steps
from streamscale.options.fit import FitOptions
from streamscale.options.operations import MAX_QUANTILE_COUNT

_MAX_ROUNDING_ULPS = 8  # a spread of at most this many units in the last place counts as 0


@fast_dataclass
class ColumnState:
    """A column's training values after the steps of `plan`, followed by `steps`.

    Arrays have an entry for each of `stat_count` statistics: one per group and vector position.
    """

    plan: Plan
    """Holds the steps that the first pass applied."""
    options: FitOptions
    stat_count: int
    budget_bytes: int
    """The column's part of the memory budget of a pass."""
    cached_moments: Records | None
    """The moments of the values, or None if computing them takes another pass."""
    steps: Steps = ()
    """The steps fitted since the first pass."""
    max_knots: int = MAX_QUANTILE_COUNT
    """A bound on the knots of each quantile curve, in addition to the method's `n`."""
    samples: Samples = ()
    """Of the values before any step. A fit by group has none."""
    stored_quantiles: Mapping[float, Floats] = field(default_factory=dict)
    """By probability, those of the option `quantiles`. They too precede any step."""

    @property
    def moments(self) -> Records:
        """The cached moments. After `with_steps`, call `ensure_moments` first."""
        assert self.cached_moments is not None
        return self.cached_moments

    @property
    def value_range(self) -> Floats:
        """The maximum minus the minimum, or 0 if that is only rounding error."""
        return self.compute_spread(self.moments["min"], self.moments["max"])

    def ensure_moments(self) -> RequestGenerator[ColumnState]:
        """Return this state with its moments, which are requested unless they are cached."""
        if self.cached_moments is not None:
            return self
        table = yield from self.submit_requests(request_moments(self.stat_count))
        return replace(self, cached_moments=table)

    def with_steps(self, *steps: Step) -> ColumnState:
        """Return the state of the column after `steps` are applied as well."""
        table = self.cached_moments
        for step in steps:
            # The moments after a fill follow from the missing count, unless rows have weights.
            if isinstance(step, Fill) and table is not None and not self.options.weights:
                table = moments.fill_missing(table, step.value)
            else:
                table = None
        return replace(self, cached_moments=table, steps=self.steps + steps)

    def submit_requests[Result](
        self, generator: RequestGenerator[Result]
    ) -> RequestGenerator[Result]:
        """Delegate to `generator`, making its requests apply to the values after `self.steps`."""
        return map_requests(generator, lambda request: replace(request, steps=self.steps))

    def request_quantiles(self, *probabilities: float) -> RequestGenerator[Floats]:
        """Return exact quantiles, with a row per probability and a column per statistic."""
        from streamscale.accumulators.quantiles import request_exact_quantiles

        plan = self.plan.with_arithmetic_steps(self.plan.arithmetic_steps + self.steps)
        if not plan.arithmetic_steps and self.stored_quantiles.keys() >= set(probabilities):
            return np.array([self.stored_quantiles[probability] for probability in probabilities])
        samples = transform_samples(self.samples, plan)
        generator = request_exact_quantiles(
            self.moments, np.array(probabilities), self.budget_bytes, samples
        )
        quantiles = yield from self.submit_requests(generator)
        return quantiles.T

    def broadcast_scalar(self, value: float) -> Floats:
        """Return `value` once for each statistic."""
        return np.full(self.stat_count, float(value))

    def compute_spread(self, low: Floats, high: Floats, spread: Floats | None = None) -> Floats:
        """Return `spread`, by default `high - low`, or 0 where those differ only by rounding."""
        is_constant = self._is_rounding_error(low, high)
        if spread is None:
            spread = high - low
        return np.where(is_constant, 0.0, spread)

    def _is_rounding_error(self, low: Floats, high: Floats) -> NDArray[np.bool_]:
        """Return where `high - low` is within the precision of the stored type or of float64."""
        steps = self.plan.arithmetic_steps + self.steps
        dtype = self.plan.dtype
        is_float = dtype in ("float32", "float64")  # integers and decimals are exact
        if all(isinstance(step, Fill | Clip) for step in steps):
            return is_within_rounding(low, high, dtype) if is_float else low == high

        is_error = is_within_rounding(low, high, "float64")
        if is_float:
            # The stored type's precision applies in the original units. A norm has no inverse.
            bounds = np.column_stack([low, high])
            if all(step.scope is not Scope.ROW for step in steps):
                plan = self.plan.with_arithmetic_steps(steps)
                inverse = StepEvaluator.from_plans([plan], inverse=True)
                inverse.apply(Blocks.from_matrix(bounds, 0, np.arange(self.stat_count)))
            is_error |= is_within_rounding(bounds[:, 0], bounds[:, 1], dtype)
        return is_error


def is_within_rounding(low: Floats, high: Floats, dtype: str) -> NDArray[np.bool_]:
    """Return where `low` and `high` differ by no more than a few ULPs of the float `dtype`."""
    # np.spacing overflows at the largest float. Its predecessor has the same ULP.
    max_magnitude = np.nextafter(np.finfo(dtype).max, 0)
    magnitude = np.minimum(np.maximum(np.abs(low), np.abs(high)), max_magnitude)
    ulp: Floats = np.spacing(magnitude.astype(dtype))
    return np.abs(high - low) <= _MAX_ROUNDING_ULPS * ulp
