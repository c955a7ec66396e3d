"""Fitting the steps of each column's plan, starting from the moments of the first pass.

An operation that needs more statistics yields a request. One pass over the data serves the
requests of all columns.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from streamscale.accumulators import moments
from streamscale.accumulators.grouped_moments import flatten_group_moments
from streamscale.accumulators.requests import RequestGenerator
from streamscale.errors import DataError
from streamscale.fitting.binary import is_binary_column
from streamscale.fitting.column_state import ColumnState
from streamscale.fitting.knots import get_max_knots
from streamscale.fitting.operations import build_stateless_steps, fit_operation
from streamscale.fitting.quantile_samples import Samples
from streamscale.fitting.scheduling import PassRunner, run_generators
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.messages import format_option
from streamscale.model.array_types import Floats, Records
from streamscale.model.model import Column, ColumnSet, Model
from streamscale.model.plan import Plan
from streamscale.model.stacking import group_stackable_indices
from streamscale.model.steps import Affine, Clip, Scope, Step, Steps
from streamscale.options.fit import NO_METHOD, FitOptions
from streamscale.options.pipeline import Pipeline, find_multipass_reason, get_stateless_prefix
from streamscale.options.quantiles import format_quantile_name
from streamscale.tuning import get_tuning

_NO_SAMPLES: Mapping[str, Samples] = {}


def reject_pass(*arguments: object) -> NoReturn:
    """Serve as the `PassRunner` for methods that need only the moments of the first pass."""
    raise AssertionError("a single-pass method requested another pass over the data")


def fit_steps(
    model: Model, run_pass: PassRunner, samples: Mapping[str, Samples] = _NO_SAMPLES
) -> Model:
    """Return `model` with complete plans. Its own hold only the steps of the first pass.

    `samples`, by column name, let exact quantiles take fewer passes.
    """
    options = model.options
    budget_bytes = get_tuning().accumulator_budget_bytes // len(model.columns)
    columns = list(model.columns)
    pending = {
        index: column
        for index, column in enumerate(columns)
        if not is_binary_column(column, options)
    }
    fitted: dict[int, Column] = {}
    if model.groups is None:
        fitted = _fit_column_sets(pending, options)
    remaining = {index: column for index, column in pending.items() if index not in fitted}
    fitted |= _fit_columns(
        remaining, options, run_pass, budget_bytes, samples, has_groups=model.groups is not None
    )
    for index, column in fitted.items():
        columns[index] = column
    return replace(model, columns=tuple(columns))


def _fit_column_sets(columns: Mapping[int, Column], options: FitOptions) -> dict[int, Column]:
    """Fit those of `columns` that can be stacked and need no further pass. Keys are indices.

    Thousands of columns then take as many NumPy calls as one does.
    """
    fitted: dict[int, Column] = {}
    for indices in group_stackable_indices(columns.items()):
        pipeline = options.get_pipeline(columns[indices[0]].method)
        if find_multipass_reason(pipeline, weighted=bool(options.weights)):
            continue
        column_set = ColumnSet.from_columns([columns[index] for index in indices])
        # After an error the caller fits these columns one by one, so that the error names one.
        with suppress(DataError):
            stacked = _fit_columns({0: column_set.stacked}, options, reject_pass)[0]
            fitted_set = replace(column_set, stacked=stacked)
            zero_spread_counts = fitted_set.list_zero_spread_counts()
            for index, steps, zero_spread_count in zip(
                indices, fitted_set.iter_column_steps(), zero_spread_counts, strict=True
            ):
                fitted[index] = columns[index].with_fitted_steps(steps, zero_spread_count)
    return fitted


def _fit_columns(
    columns: Mapping[int, Column],
    options: FitOptions,
    run_pass: PassRunner,
    budget_bytes: int = 0,
    samples: Mapping[str, Samples] = _NO_SAMPLES,
    *,
    has_groups: bool = False,
) -> dict[int, Column]:
    """Fit `columns`, which are keyed by index, first on all rows together and then by group.

    `budget_bytes` is the memory for the accumulators of each column.
    """
    # Entries without values give NaN and are replaced. All others are validated.
    with np.errstate(all="ignore"):
        fitters = {}
        for index, column in columns.items():
            _validate_domains(column.plan, column.moments)
            fitters[index] = _ColumnFitter(
                column, options, budget_bytes, samples=samples.get(column.name, ())
            )
        _run_fitters(fitters, run_pass, by_group=False)
        if has_groups:
            for index, column in columns.items():
                global_steps = fitters[index].state.steps
                fitters[index] = _ColumnFitter(column, options, budget_bytes, global_steps)
            _run_fitters(fitters, run_pass, by_group=True)
        return {index: fitter.build_column() for index, fitter in fitters.items()}


class _ColumnFitter:
    """Fits the operations of one column's method in order.

    Without `global_steps`, it fits all rows together. Given the steps from such a fit, it fits
    each group, and uses their parameters for groups without values.
    """

    def __init__(
        self,
        column: Column,
        options: FitOptions,
        budget_bytes: int,
        global_steps: Steps | None = None,
        samples: Samples = (),
    ) -> None:
        table = column.moments if column.prepared_moments is None else column.prepared_moments
        table = table[0] if global_steps is None else flatten_group_moments(table)
        max_knots = get_max_knots(column, options)
        stored_quantiles = {
            probability: column.quantiles[format_quantile_name(probability)][: len(table)]
            for probability in options.quantiles
        }
        self.state = ColumnState(
            column.plan,
            options,
            len(table),
            budget_bytes,
            table,
            max_knots=max_knots,
            stored_quantiles=stored_quantiles,
            samples=samples,
        )
        pipeline = options.get_pipeline(column.method)
        self.remaining_operations: Pipeline = pipeline[len(get_stateless_prefix(pipeline)) :]
        self._column = column
        self._options = options
        self._global_steps = global_steps
        self._has_zero_spread: NDArray[np.bool_] | bool = False

    def fit_through_next_norm(self) -> RequestGenerator[None]:
        """Fit operations up to and including a norm, which its whole group must reach together."""
        while self.remaining_operations:
            operation = self.remaining_operations[0]
            self.remaining_operations = self.remaining_operations[1:]
            if operation.is_stateless:
                steps = build_stateless_steps(operation, self.state.plan, self._options.ddof)
            else:
                self.state = yield from self.state.ensure_moments()
                steps = yield from fit_operation(operation, self.state)
                steps = self._finalize_steps(steps)
            self.state = self.state.with_steps(*steps)
            if operation.is_norm:
                return

    def _finalize_steps(self, steps: Steps) -> Steps:
        """Replace the parameters of empty groups and divisors of 0, and validate the rest."""
        final_steps = []
        for index, step in enumerate(steps, start=len(self.state.steps)):
            if self._global_steps is not None:
                step = _fill_empty_groups(step, self._global_steps[index], self.state.moments)
            if isinstance(step, Affine) and not step.scale.all():
                is_zero = step.scale == 0
                self._has_zero_spread = self._has_zero_spread | is_zero
                step = Affine(step.offset, np.where(is_zero, 1.0, step.scale))
            if not step.is_valid():
                raise _build_invalid_step_error(self.state)
            final_steps.append(step)
        return tuple(final_steps)

    def build_column(self) -> Column:
        """Return the column with its complete plan, once all operations are fitted."""
        column = self._column
        steps = column.plan.arithmetic_steps + self.state.steps
        if self._options.clip and not self._options.winsorize and column.method != NO_METHOD:
            # This clip changes no training value, so the later steps stay valid.
            table = moments.fill_empty_groups(column.moments).reshape(-1)
            steps = (Clip(table["min"], table["max"]), *steps)
        plan = column.plan.with_arithmetic_steps(steps)
        _validate_domains(plan, column.moments)
        return replace(
            column,
            plan=plan,
            zero_spread_count=int(np.sum(self._has_zero_spread)),
            has_zero_spread=self._has_zero_spread,
        )


def _run_fitters(
    fitters: Mapping[int, _ColumnFitter], run_pass: PassRunner, *, by_group: bool
) -> None:
    """Advance `fitters`, which are keyed by column index, until all operations are fitted."""
    while any(fitter.remaining_operations for fitter in fitters.values()):
        norm_group_steps = {
            index: fitter.state.steps
            for index, fitter in fitters.items()
            if fitter.state.plan.norm_group
        }
        generators = {index: fitter.fit_through_next_norm() for index, fitter in fitters.items()}
        run_generators(generators, run_pass, norm_group_steps, by_group=by_group)


def _fill_empty_groups(step: Step, global_step: Step, table: Records) -> Step:
    """Return `step` with the parameters of `global_step` wherever the count in `table` is 0."""
    empty_indices = np.flatnonzero(table["count"] == 0)

    def fill_parameter(parameter: Floats, global_parameter: Floats) -> Floats:
        padding = [(0, 0)]
        if parameter.ndim == 2:  # quantile knots, of which the groups may have fewer
            padding.append((0, global_parameter.shape[1] - parameter.shape[1]))
        filled = np.pad(parameter, padding, constant_values=np.nan)
        filled[empty_indices] = global_parameter[empty_indices % len(global_parameter)]
        return filled

    return type(step)(*map(fill_parameter, step.parameters, global_step.parameters))


def _validate_domains(plan: Plan, table: Records) -> None:
    """Raise DataError if a training value is outside the domain of a step, such as `log`.

    Steps before a norm or `over` are monotonic, so it is enough to transform each minimum and
    maximum in the moments `table`, and a missing value.
    """
    steps = tuple(takewhile(lambda step: step.scope < Scope.ROW, plan.arithmetic_steps))
    if all(step.domain_lower_bound is None for step in steps):
        return
    table = table.reshape(-1)
    stat_indices = np.arange(len(table))
    if table["count"][plan.width :].any():
        # Every training row is transformed by its group's parameters, not by the global ones.
        stat_indices = stat_indices[plan.width :]
    nonempty_indices = stat_indices[table["count"][stat_indices] > 0]
    missing_indices = stat_indices[table["missing"][stat_indices] > 0]

    evaluator = StepEvaluator.from_plans([plan.with_arithmetic_steps(steps)])
    extremes = np.column_stack([table["min"][nonempty_indices], table["max"][nonempty_indices]])
    evaluator.apply(Blocks.from_matrix(extremes, 0, nonempty_indices))
    missing_values = np.full((len(missing_indices), 1), np.nan)
    evaluator.apply(Blocks.from_matrix(missing_values, 0, missing_indices))


def _build_invalid_step_error(state: ColumnState) -> DataError:
    """Explain why a step that was fitted on `state` has parameters that are not finite."""
    table = state.moments
    name = state.plan.name
    if ((table["weight"] <= state.options.ddof) & (table["min"] < table["max"])).any():
        return DataError(
            f"the weights of column {name!r} sum to at most 1, for which the variance with "
            f"{format_option('ddof', 1)} is undefined; use {format_option('ddof', 0)}"
        )
    return DataError(
        f"column {name!r} ranges from {table['min'].min():g} to {table['max'].max():g}, so float64 "
        "cannot hold the statistics of its method; change its unit, or use the method maxabs"
    )
