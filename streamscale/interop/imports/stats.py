"""A model from known statistics: means, standard deviations, extremes and quantiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamscale.accumulators import moments
from streamscale.accumulators.requests import RequestGenerator
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting import operations
from streamscale.fitting.column_policy import resolve_column_rules
from streamscale.fitting.column_state import ColumnState
from streamscale.interop.imports.model import build_imported_model
from streamscale.interop.imports.stats_files import read_stats
from streamscale.interop.stats_formats import Stats
from streamscale.messages import format_count, format_names
from streamscale.model.array_types import Floats
from streamscale.model.model import Column, Model
from streamscale.model.plan import VECTOR, Plan
from streamscale.model.steps import Affine, Fill, Step, Steps
from streamscale.options.fields import pop_options
from streamscale.options.fit import FitOptions
from streamscale.options.operations import RequiredStatistics
from streamscale.options.pipeline import Operation, Pipeline, get_stateless_prefix
from streamscale.options.quantiles import format_quantile_name
from streamscale.options.type_checks import is_instance
from streamscale.options.value_types import parse_column_name

_QUANTILE_OPERATION_NAMES = ("robust", "percentile", "winsorize", "fill")


def from_stats(stats: Any, statistics: Mapping[str, Any], arguments: dict[str, Any]) -> Model:
    """Return the model that `stats` defines, or else the `statistics` that are not None.

    `stats` is None, or a source for `read_stats`. `arguments` are options of a fit. Their
    `columns` selects among `stats`, or names the entries of unnamed `statistics`.
    """
    column_names = pop_options(FitOptions, {"columns": arguments.pop("columns")}).columns
    statistics = {name: value for name, value in statistics.items() if value is not None}
    skipped_columns: dict[str, str] = {}
    if stats is None:
        statistics_by_column = _group_by_column(statistics, column_names)
    elif statistics:
        raise OptionError(f"stats has all statistics, so omit {' and '.join(statistics)}")
    else:
        statistics_by_column, skipped_columns = read_stats(stats, column_names)
    if arguments["method"] is None:
        arguments["method"] = _choose_default_method(statistics_by_column)
    options = pop_options(FitOptions, arguments)

    names = list(statistics_by_column)
    method_by_name = resolve_column_rules("method", options.method, names)
    methods = [method_by_name.get(name, options.default_method) for name in names]
    pipelines = list(map(options.get_pipeline, methods))
    if stats is not None:
        _validate_original_units(pipelines)
    plans = list(map(_build_plan, names, statistics_by_column.values(), pipelines))
    model = build_imported_model(plans, methods, options, skipped_columns)
    columns = map(_add_training_range, model.columns, statistics_by_column.values(), pipelines)
    return replace(model, columns=tuple(columns))


def _group_by_column(statistics: Mapping[str, Any], column_names: Sequence[str] | None) -> Stats:
    """Return the arguments in `statistics` by column. See `_parse_statistic` for their forms."""
    if not statistics:
        raise OptionError("from_stats requires stats, mean and std, min and max, or q01 and q99")
    values_by_statistic = {
        statistic: _parse_statistic(statistic, value, column_names)
        for statistic, value in statistics.items()
    }
    return {
        name: {statistic: values[name] for statistic, values in values_by_statistic.items()}
        for name in _list_column_names(values_by_statistic)
    }


def _choose_default_method(statistics_by_column: Stats) -> str:
    names = {name for statistics in statistics_by_column.values() for name in statistics}
    if names & {"mean", "std"}:
        return "standard"
    if names & {"q01", "q99"}:
        return "percentile(1, 99)"
    return "minmax"


def _find_unit_change(pipeline: Pipeline) -> Operation | None:
    """Return an operation that changes the values before the first fitted one receives them."""
    prefix = get_stateless_prefix(pipeline)
    if len(prefix) == len(pipeline):
        return None
    return next((operation for operation in prefix if operation.name != "fill"), None)


def _validate_original_units(pipelines: Sequence[Pipeline]) -> None:
    for pipeline in pipelines:
        if operation := _find_unit_change(pipeline):
            raise OptionError(
                "stats describes the original values, and the method requires the statistics "
                f"after {operation}; use fit"
            )


def _add_training_range(
    column: Column, statistics: Mapping[str, Floats], pipeline: Pipeline
) -> Column:
    """Return `column` with the given extremes, by which an inverse can clip its results."""
    if not statistics.keys() >= {"min", "max"} or _find_unit_change(pipeline):
        return column
    table = column.moments.copy()
    table["min"] = statistics["min"]
    table["max"] = statistics["max"]
    return replace(column, moments=table)


def _parse_statistic(
    statistic: str, value: Any, column_names: Sequence[str] | None
) -> dict[str, Floats]:
    """Return each column's number, or a vector's numbers, from the argument named `statistic`."""
    if is_instance(value, "polars", "DataFrame") and len(value) == 1:
        value = value.row(0, named=True)
    if isinstance(value, Mapping) and column_names is not None:
        raise OptionError(f"{statistic} names its own columns, so omit columns=")
    try:
        if hasattr(value, "items") and column_names is None:  # a mapping or a pandas Series
            return {
                parse_column_name(name): np.array(numbers, np.float64)
                for name, numbers in value.items()
            }
        numbers = np.atleast_1d(np.asarray(value, np.float64).squeeze())
    except TypeError, ValueError:
        raise OptionError(
            f"{statistic} must be numbers, or a mapping from column names to numbers"
        ) from None

    if column_names is None:
        column_names = [str(index) for index in range(len(numbers))]
    if numbers.shape != (len(column_names),):
        raise DataError(
            f"{statistic} has the shape {numbers.shape}, but must have one number for each of "
            f"{format_count(len(column_names), 'column')}"
        )
    return dict(zip(column_names, numbers, strict=True))


def _list_column_names(values_by_statistic: Mapping[str, Mapping[str, Floats]]) -> list[str]:
    """Return the column names, which every statistic must have."""
    names = list(dict.fromkeys(name for values in values_by_statistic.values() for name in values))
    for statistic, values in values_by_statistic.items():
        if missing_names := [name for name in names if name not in values]:
            raise DataError(
                f"{statistic} has no entry for {format_names(missing_names)}, but another "
                "statistic has"
            )
    return names


def _build_plan(name: str, statistics: Mapping[str, Floats], pipeline: Pipeline) -> Plan:
    """Return the plan of column `name`. Each of its `statistics` is a scalar or a vector."""
    shape, *other_shapes = {values.shape for values in statistics.values()}
    if other_shapes or len(shape) > 1 or 0 in shape:
        raise DataError(
            f"the statistics of column {name!r} must be single numbers, or lists of one length"
        )
    statistics = {statistic: np.atleast_1d(values) for statistic, values in statistics.items()}
    if np.any(statistics.get("std", 0) < 0):
        raise DataError(f"column {name!r} has a std below 0")
    if np.any(statistics.get("min", -np.inf) > statistics.get("max", np.inf)):
        raise DataError(f"column {name!r} has a min above its max")
    _validate_pipeline(pipeline)

    plan = Plan(name, "float64")
    if shape == (1,):  # LeRobot describes a scalar in this way, and also a list of one number
        plan = replace(plan, accepts_lists=True)
    elif shape:
        plan = Plan(name, "float64", VECTOR, *shape)
    steps: Steps = ()
    for operation in pipeline:
        steps += tuple(map(_replace_zero_scale, _build_steps(operation, plan, statistics)))
    return plan.with_arithmetic_steps(steps)


def _validate_pipeline(pipeline: Pipeline) -> None:
    """Reject a pipeline that one set of statistics does not determine."""
    supported_statistics = (RequiredStatistics.NONE, RequiredStatistics.MOMENTS)
    for operation in pipeline:
        is_supported = operation.required_statistics in supported_statistics
        is_supported |= operation.name in _QUANTILE_OPERATION_NAMES
        needs_rows = operation.is_norm or operation.over
        if needs_rows or not is_supported:
            raise OptionError(f"{operation} cannot be built from given statistics; use fit")

    fitted_indices = [
        index for index, operation in enumerate(pipeline) if not operation.is_stateless
    ]
    if not fitted_indices:
        return
    # The statistics describe the input of the first fitted operation. Only a fill keeps them valid.
    last_fitted = pipeline[fitted_indices[-1]]
    for operation in reversed(pipeline[fitted_indices[0] : fitted_indices[-1]]):
        if operation.name != "fill":
            raise OptionError(f"{last_fitted} requires the statistics after {operation}; use fit")


def _build_steps(operation: Operation, plan: Plan, statistics: Mapping[str, Floats]) -> Steps:
    """Return the steps of `operation` for a column with `statistics`."""
    if operation.is_stateless:
        return operations.build_stateless_steps(operation, plan)
    if operation.required_statistics is RequiredStatistics.QUANTILES:
        state = _GivenQuantiles(
            plan, FitOptions(), plan.width, 0, None, operation=operation, statistics=statistics
        )
        return _run_without_requests(operations.fit_operation(operation, state))

    _require_statistics(operation, operation.required_moments, plan, statistics)
    statistics = {name: statistics[name] for name in operation.required_moments}
    if operation.name == "fill":
        return (Fill(statistics["mean"]),)
    if operation.name == "standard":
        offset = statistics.get("mean", np.zeros(plan.width))
        scale = statistics.get("std", np.ones(plan.width))
        return (Affine(offset, scale),)
    moments_table = moments.create_table(plan.width)
    moments_table["min"] = -np.inf  # for operations that do not require a minimum
    for name, values in statistics.items():
        moments_table[name] = values
    moments_state = ColumnState(plan, FitOptions(), plan.width, 0, moments_table)
    return _run_without_requests(operations.fit_operation(operation, moments_state))


@fast_dataclass(kw_only=True)
class _GivenQuantiles(ColumnState):
    """A column whose quantiles for `operation` are among the given `statistics`."""

    operation: Operation
    statistics: Mapping[str, Floats]

    def request_quantiles(self, *probabilities: float) -> RequestGenerator[Floats]:
        names = list(map(format_quantile_name, probabilities))
        _require_statistics(self.operation, names, self.plan, self.statistics)
        quantiles = np.array([self.statistics[name] for name in names])
        if (quantiles[0] > quantiles[-1]).any():
            raise DataError(f"column {self.plan.name!r} has a {names[0]} above its {names[-1]}")
        yield from ()
        # Estimates from a histogram can exceed the range, which gives a constant some spread.
        low = self.statistics.get("min", -np.inf)
        clipped_quantiles: Floats = np.clip(quantiles, low, self.statistics.get("max", np.inf))
        return clipped_quantiles


def _run_without_requests(generator: RequestGenerator[Steps]) -> Steps:
    try:
        next(generator)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("given statistics cannot serve a request")


def _require_statistics(
    operation: Operation, names: Sequence[str], plan: Plan, statistics: Mapping[str, Floats]
) -> None:
    if missing_names := [name for name in names if name not in statistics]:
        raise OptionError(
            f"{operation} requires {' and '.join(missing_names)}, which column {plan.name!r} "
            f"lacks; choose a method that requires only {', '.join(statistics)}"
        )


def _replace_zero_scale(step: Step) -> Step:
    if not isinstance(step, Affine):
        return step
    return Affine(step.offset.copy(), np.where(step.scale == 0, 1.0, step.scale))
