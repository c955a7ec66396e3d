"""Fitting a model on a dataset: the first pass, classifying the columns, and fitting the steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamscale.accumulators.requests import Accumulator, StatisticsRequest
from streamscale.columnar.row_selection import get_group_index
from streamscale.errors import DataError
from streamscale.execution.workers import Workers
from streamscale.fitting.binary import fit_binary_column, is_binary_column
from streamscale.fitting.column_state import is_within_rounding
from streamscale.fitting.first_pass import run_first_pass
from streamscale.fitting.knots import validate_knot_count
from streamscale.fitting.later_passes import run_later_pass
from streamscale.fitting.leakage import (
    validate_no_mixed_splits,
    validate_no_scaled_among_raw,
    validate_query_splits,
)
from streamscale.fitting.operations import requires_transformed_moments
from streamscale.fitting.passes import strip_arithmetic_steps
from streamscale.fitting.quantile_samples import Samples, choose_sample_size
from streamscale.fitting.selection import NO_VALUES_REASON, Selection
from streamscale.fitting.step_fitting import fit_steps
from streamscale.messages import format_names, format_option
from streamscale.model.model import Column, Model, SkipCode
from streamscale.model.plan import VECTOR, Plan, is_integer_dtype
from streamscale.model.steps import Steps
from streamscale.options.fit import FitOptions, validate_quantile_units
from streamscale.options.operations import RequiredStatistics
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Scan

INTEGER_PRECISION_REASON = "integers beyond ±2⁵³, which float64 would merge"
_MAX_EXACT_INTEGER = 2**53
_MAX_GROUP_COUNTS = {
    RequiredStatistics.QUANTILES: 100_000,
    RequiredStatistics.LIKELIHOOD: 20_000,
}
_MAX_NAMES_PER_REASON = 4


def fit_model(
    dataset: Dataset, options: FitOptions, selection: Selection, workers: Workers
) -> Model:
    """Fit the columns in `selection`, with as many passes over `dataset` as their methods need."""
    model, samples = _summarize_with_samples(dataset, options, selection, workers)
    model = classify_columns(model)
    if model.groups:
        _validate_group_count(model, len(model.groups))
        _validate_vector_groups(model)
    plans = [column.plan for column in model.columns]

    def run_pass(
        plans: Sequence[Plan],
        requests: Mapping[int, StatisticsRequest],
        norm_group_steps: Mapping[int, Steps],
        by_group: bool,
    ) -> Mapping[int, Accumulator]:
        rules = selection.rules if by_group else replace(selection.rules, by=())
        groups = get_group_index(model.groups) if by_group else None
        return run_later_pass(
            dataset,
            Scan(plans, rules),
            requests,
            norm_group_steps,
            groups,
            workers,
            skips_infinities=options.on_inf == "skip",
        )

    if options.quantiles:
        from streamscale.fitting.stored_quantiles import add_quantiles

        original_plans = [strip_arithmetic_steps(plan) for plan in plans]
        model = add_quantiles(model, partial(run_pass, original_plans), samples)
    fitted_model = fit_steps(model, partial(run_pass, plans), samples)
    dataset.check_unchanged(workers)
    return fitted_model


def summarize_dataset(
    dataset: Dataset, options: FitOptions, selection: Selection, workers: Workers
) -> Model:
    """Run the first pass. Return a model with moments, whose plans have only stateless steps."""
    model, _ = _summarize_with_samples(dataset, options, selection, workers)
    return model


def _summarize_with_samples(
    dataset: Dataset, options: FitOptions, selection: Selection, workers: Workers
) -> tuple[Model, dict[str, Samples]]:
    """Return the result of `summarize_dataset`, and any samples for quantiles by column name."""
    if options.where is None:
        validate_no_mixed_splits(dataset.discovery)
    validate_quantile_units(options)
    if not selection.plans:
        raise build_no_columns_error(selection.skipped_columns)
    names = [plan.name for plan in selection.plans]
    validate_no_scaled_among_raw(dataset.sources, names)
    validate_query_splits(dataset, selection.rules)
    dataset.validate_name_case([*names, *selection.rules.column_names, *options.over])

    plans_and_methods = list(zip(selection.plans, selection.methods, strict=True))
    needs_prepared_moments = [
        requires_transformed_moments(plan, options.get_pipeline(method))
        for plan, method in plans_and_methods
    ]
    scan = Scan(selection.plans, selection.rules)
    sample_size = choose_sample_size(options, selection.plans, selection.methods, dataset.size)
    accumulator = run_first_pass(
        dataset, scan, needs_prepared_moments, options.on_inf, workers, sample_size
    )
    if options.where is not None:
        # Only now is it known which files have rows that match the filter.
        validate_no_mixed_splits(dataset.discovery, accumulator.file_totals.row_counts)

    sketches = accumulator.build_sketches()
    columns = tuple(
        Column(
            plan,
            method,
            accumulator.get_moments(index),
            accumulator.get_prepared_moments(index),
            may_be_binary=plan.name in selection.binary_candidates,
            sketch=sketches[index],
        )
        for index, (plan, method) in enumerate(plans_and_methods)
    )
    model = Model(
        options=replace(options, by=selection.rules.by, label=selection.labels),
        columns=columns,
        skipped_columns=selection.skipped_columns,
        paths=selection.paths,
        row_count=accumulator.row_count,
        groups=accumulator.group_keys,
        file_entries=accumulator.file_totals.build_entries(dataset, names, options.where),
        serialized_schema=dataset.serialize_schema([*selection.rules.column_names, *options.over]),
        skip_codes=selection.skip_codes,
    )
    return model, accumulator.build_quantile_samples()


def classify_columns(model: Model) -> Model:
    """Skip the columns whose moments show them to be empty or too large, and fit the binary ones.

    Raise DataError if such a column cannot be skipped, or if no row or no column remains.
    """
    options = model.options
    if not model.row_count:
        raise _build_no_rows_error(options)
    columns = []
    skipped_columns = dict(model.skipped_columns)
    skip_codes = dict(model.skip_codes)
    explicit_names = options.column_patterns
    for column in model.columns:
        is_explicit = column.name in explicit_names
        reason = _find_skip_reason(column, is_explicit)
        if reason is None:
            if is_binary_column(column, options):
                column = fit_binary_column(column, options)
            columns.append(column)
        elif is_explicit:
            raise DataError(f"column {column.name!r} cannot be scaled: {reason.text}")
        elif column.plan.norm_group:
            raise DataError(f"column {column.name!r} cannot be scaled: {reason.text}; exclude it")
        else:
            skipped_columns[column.name] = reason.text
            if reason.code:
                skip_codes[column.name] = reason.code
    if not columns:
        raise build_no_columns_error(skipped_columns)
    return replace(
        model, columns=tuple(columns), skipped_columns=skipped_columns, skip_codes=skip_codes
    )


class _SkipReason(NamedTuple):
    text: str
    code: SkipCode | None = None


def _find_skip_reason(column: Column, is_explicit: bool) -> _SkipReason | None:
    """Return why the column's training values rule out scaling it, if they do.

    `is_explicit` is whether the options select the column by its exact name.
    """
    counts = column.moments["count"][0]
    nonempty_position_count = np.count_nonzero(counts)
    if not nonempty_position_count:
        return _SkipReason(NO_VALUES_REASON, SkipCode.NO_VALUES)
    if nonempty_position_count < len(counts):
        # More data cannot complete it, since the other positions' statistics are discarded.
        return _SkipReason(f"{NO_VALUES_REASON} at position {counts.argmin()}")
    if _has_integer_precision_loss(column, is_explicit):
        return _SkipReason(INTEGER_PRECISION_REASON, SkipCode.INTEGER_PRECISION)
    return None


def _has_integer_precision_loss(column: Column, is_explicit: bool) -> bool:
    """Return whether the column's integers are too large to be processed as float64.

    A column that is selected by name (`is_explicit`) is accepted if the loss is harmless.
    """
    plan = column.plan
    if not is_integer_dtype(plan.dtype):
        return False
    table = column.moments[0]
    if max(-table["min"].min(), table["max"].max()) < _MAX_EXACT_INTEGER:
        return False
    if not is_explicit:
        return True
    if plan.keeps_dtype:
        return bool(plan.sentinels)  # without sentinels, the column is copied
    return bool(is_within_rounding(table["min"], table["max"], "float64").any())


def _validate_vector_groups(model: Model) -> None:
    """Reject one list for each group: every position of a group would have a single value."""
    for column in model.columns:
        pipeline = model.options.get_pipeline(column.method)
        if column.plan.shape != VECTOR or all(operation.is_stateless for operation in pipeline):
            continue
        if column.moments[1:]["count"].max() <= 1:
            raise DataError(
                f"column {column.name!r} has one list for each group of {format_option('by')} "
                f"({format_names(model.options.by)}), and lists are scaled position by position, "
                "so every value would become the same constant. To scale each series by its own "
                f"statistics, give it a row for each value, as with explode({column.name!r}) in "
                "polars or pandas. To scale each position over all series, omit "
                f"{format_option('by')}"
            )


def _validate_group_count(model: Model, group_count: int) -> None:
    """Raise DataError if an operation does not support `group_count` groups."""
    max_quantile_groups = _MAX_GROUP_COUNTS[RequiredStatistics.QUANTILES]
    if model.options.quantiles and group_count > max_quantile_groups:
        raise DataError(
            f"there are {group_count:,} groups, and {format_option('quantiles')} is limited to "
            f"{max_quantile_groups:,}; use fewer groups"
        )
    for column in model.columns:
        if is_binary_column(column, model.options):
            continue
        for operation in model.options.get_pipeline(column.method):
            max_group_count = _MAX_GROUP_COUNTS.get(operation.required_statistics)
            if max_group_count is not None and group_count > max_group_count:
                raise DataError(
                    f"there are {group_count:,} groups, and {operation}, which requires "
                    f"{operation.required_statistics.value}, is limited to {max_group_count:,}; "
                    "use fewer groups, or a linear method"
                )
            if operation.name == "quantile":
                validate_knot_count(column, operation)


def _build_no_rows_error(options: FitOptions) -> DataError:
    if options.where is not None:
        return DataError(f"no row matches where: {options.where}")
    if options.weights:
        return DataError("there are no rows to fit on with a weight above 0")
    return DataError("there are no rows to fit on")


def build_no_columns_error(skipped_columns: Mapping[str, str]) -> DataError:
    """Return the error for a fit without columns. `skipped_columns` maps names to reasons."""
    names_by_reason = defaultdict(list)
    for name, reason in skipped_columns.items():
        names_by_reason[reason].append(name)
    details = ", ".join(
        f"{format_names(names, _MAX_NAMES_PER_REASON)} ({reason})"
        for reason, names in names_by_reason.items()
    )
    return DataError(f"there is no numeric column to scale: {details or 'there are no columns'}")
