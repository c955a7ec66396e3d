"""Merging models into the one that a fit on all of their data would give."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from streamscale.accumulators import moments
from streamscale.columnar.row_selection import get_group_index
from streamscale.errors import DataError, OptionError
from streamscale.fitting.first_pass import FirstPassAccumulator
from streamscale.fitting.fit import classify_columns
from streamscale.fitting.knots import count_rows
from streamscale.fitting.operations import build_initial_plan
from streamscale.fitting.sampling import merge_column_sketches
from streamscale.fitting.selection import sort_by_patterns
from streamscale.fitting.step_fitting import fit_steps, reject_pass
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.messages import format_count, format_option
from streamscale.model.array_types import Records
from streamscale.model.counted_files import CountedFileIndex, encode_entries, parse_entries
from streamscale.model.model import Column, Model, SkipCode
from streamscale.model.plan import RAGGED, promote_dtypes
from streamscale.model.schema import merge_serialized_schemas
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.fit import SHORTHAND_OPTIONS, FitOptions
from streamscale.options.pipeline import find_multipass_reason


def find_unmergeable_reason(model: Model) -> str | None:
    """Return why the model's statistics cannot be merged, or None if they can."""
    options = model.options
    if options.quantiles:
        return f"{format_option('quantiles')} stores exact quantiles"
    columns = model.stack_columns().columns
    for method in dict.fromkeys(_get_requested_method(column, options) for column in columns):
        reason = find_multipass_reason(options.get_pipeline(method), weighted=bool(options.weights))
        if reason:
            return reason
    return None


def validate_mergeable(model: Model) -> None:
    """Raise OptionError if a method of `model` rules out `update` and `merge`."""
    reason = find_unmergeable_reason(model)
    if reason:
        raise OptionError(
            f"{reason}, which cannot be merged across datasets; fit once on the full dataset"
        )


def merge_models(models: Sequence[Model]) -> Model:
    """Combine the statistics of `models`, and fit the steps again from them."""
    first_model = models[0]
    for model in models:
        validate_mergeable(model)
        _validate_equal_options(first_model.options, model.options)
    file_entries = _merge_file_entries(models)
    _validate_equal_norm_groups(models)

    paths = {name: path for model in models for name, path in model.paths.items()}
    column_by_name = _unify_columns(models)
    skipped_columns, skip_codes = _merge_skipped_columns(models, column_by_name)
    names = [name for name in paths if name in column_by_name and name not in skipped_columns]
    columns = [column_by_name[name] for name in _sort_merged_names(first_model, names)]
    if not columns:
        # This raises the error that a fit would.
        return classify_columns(replace(first_model, columns=(), skipped_columns=skipped_columns))

    accumulator = _accumulate_moments(models, columns)
    sketches = merge_column_sketches(models, columns)
    merged_columns = tuple(
        replace(
            column,
            moments=accumulator.get_moments(index),
            prepared_moments=accumulator.get_prepared_moments(index),
            sketch=sketches[index],
        )
        for index, column in enumerate(columns)
    )
    merged_model = Model(
        options=first_model.options,
        columns=merged_columns,
        skipped_columns=skipped_columns,
        paths=paths,
        row_count=sum(model.row_count for model in models),
        groups=accumulator.group_keys,
        file_entries=file_entries,
        serialized_schema=merge_serialized_schemas([model.serialized_schema for model in models]),
        skip_codes=skip_codes,
    )
    return fit_steps(classify_columns(merged_model), reject_pass)


def _get_requested_method(column: Column, options: FitOptions) -> str:
    """Return the method from `options`. More data may show that a binary column needs it."""
    return options.default_method if column.may_be_binary else column.method


def _validate_equal_options(first: FitOptions, second: FitOptions) -> None:
    """Raise OptionError if the two differ in anything that affects the statistics."""
    # Each model may have its own filter for training rows, and its own text for equal methods.
    ignored_names = {"where"}
    if _canonicalize_methods(first) == _canonicalize_methods(second):
        ignored_names.update(("method", *SHORTHAND_OPTIONS))
    for option in fields(FitOptions):
        if option.name in ignored_names:
            continue
        first_value = _canonicalize_option(first, option.name)
        second_value = _canonicalize_option(second, option.name)
        if first_value != second_value:
            raise _build_mismatch_error(option.name, first_value, second_value)


def _canonicalize_option(options: FitOptions, name: str) -> Any:
    """Return the value of the option `name`, in a form that ignores the order of its items."""
    value = getattr(options, name)
    if name in ("method", "missing_values"):
        return dict(value)
    if name in ("columns", "exclude", "label") and value:
        return sorted(value)
    return value


def _canonicalize_methods(options: FitOptions) -> dict[str, object]:
    """Return the canonical method for each pattern of the option `method`."""
    method_by_pattern = {ALL_COLUMNS: options.default_method} | dict(options.method)
    return {
        pattern: _canonicalize_method(method, options)
        for pattern, method in method_by_pattern.items()
    }


def _canonicalize_method(method: str, options: FitOptions) -> object:
    """Return a value that is equal for equivalent methods, such as `minmax` and `minmax(0, 1)`."""
    return [(operation.name, operation.settings) for operation in options.get_pipeline(method)]


def _build_mismatch_error(subject: str, first_value: object, second_value: object) -> OptionError:
    return OptionError(
        f"the scalers were fitted with different {subject} ({first_value!r} and "
        f"{second_value!r}); fit them with the same options"
    )


def _merge_file_entries(models: Sequence[Model]) -> frozenset[str]:
    """Return the file entries of all `models`. Raise DataError if two have counted one file."""
    index = CountedFileIndex()
    merged_files = []
    for model in models:
        files = parse_entries(model.file_entries)
        duplicate_count = sum(map(index.has_duplicate, files))
        if duplicate_count:
            raise DataError(
                f"{format_count(duplicate_count, 'file')} would be counted twice, since the "
                "scalers have both counted them; merge scalers that were fitted on different files"
            )
        index.extend(files)
        merged_files += files
    return encode_entries(merged_files)


def _validate_equal_norm_groups(models: Sequence[Model]) -> None:
    memberships = set()
    for model in models:
        plans = (column.plan for column in model.columns if column.plan.norm_group)
        memberships.add(frozenset((plan.name, plan.norm_group) for plan in plans))
    if len(memberships) > 1:
        raise DataError(
            "l1 or l2 spans other columns in each dataset; give all datasets the same columns"
        )


def _unify_columns(models: Sequence[Model]) -> dict[str, Column]:
    """Return every column of `models`, with the plan that a first pass over all data would use.

    The statistics are still those of the first model that has the column.
    """
    options = models[0].options
    column_by_name: dict[str, Column] = {}
    for model in models:
        for column in model.columns:
            unified = column_by_name.setdefault(column.name, column)
            _validate_compatible_columns(unified, options, column, model.options)
            method = _get_requested_method(unified, options)
            dtype = promote_dtypes(unified.plan.dtype, column.plan.dtype)
            plan = build_initial_plan(replace(unified.plan, dtype=dtype), method, options)
            column_by_name[column.name] = replace(unified, plan=plan, method=method)
    return column_by_name


def _validate_compatible_columns(
    first: Column, first_options: FitOptions, second: Column, second_options: FitOptions
) -> None:
    """Raise unless two models' columns of one name have the same shape, method and sentinels."""
    name = first.name
    if (first.plan.shape, first.plan.width) != (second.plan.shape, second.plan.width):
        raise DataError(f"column {name!r} holds lists of another length in each dataset")
    first_method = _get_requested_method(first, first_options)
    second_method = _get_requested_method(second, second_options)
    canonical_method = _canonicalize_method(first_method, first_options)
    if canonical_method != _canonicalize_method(second_method, second_options):
        raise _build_mismatch_error(f"methods for column {name!r}", first_method, second_method)
    if first.plan.sentinels != second.plan.sentinels:
        subject = f"missing_values for column {name!r}"
        raise _build_mismatch_error(subject, first.plan.sentinels, second.plan.sentinels)


def _merge_skipped_columns(
    models: Sequence[Model], column_by_name: Mapping[str, Column]
) -> tuple[dict[str, str], dict[str, SkipCode]]:
    """Return the reasons and the codes of the columns that the merged model skips.

    `column_by_name` holds the columns that any model scales. One of those is skipped if another
    model found integers in it that float64 cannot represent.
    """
    scaled_names = set(column_by_name)
    skipped_columns: dict[str, str] = {}
    skip_codes: dict[str, SkipCode] = {}
    for model in models:
        for name, reason in model.skipped_columns.items():
            code = model.skip_codes.get(name)
            if code == SkipCode.INTEGER_PRECISION:
                scaled_names.discard(name)
                skipped_columns.pop(name, None)
            if name in scaled_names and code != SkipCode.NO_VALUES:
                raise DataError(
                    f"column {name!r} is scaled in one dataset, but in another is {reason}"
                )
            if name not in scaled_names and name not in skipped_columns:
                skipped_columns[name] = reason
                if code:
                    skip_codes[name] = code
    return skipped_columns, skip_codes


def _sort_merged_names(first_model: Model, names: Sequence[str]) -> list[str]:
    """Order `names` as in `first_model`, with each new name where a fit would put it."""
    index_by_name = {column.name: index for index, column in enumerate(first_model.columns)}
    sort_keys = {}
    preceding_index = -1
    for name in sort_by_patterns(dict.fromkeys(names), first_model.options.columns):
        preceding_index = index_by_name.get(name, preceding_index)
        is_new = name not in index_by_name
        sort_keys[name] = (preceding_index, is_new)
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _accumulate_moments(models: Sequence[Model], columns: Sequence[Column]) -> FirstPassAccumulator:
    """Add up the moments that each of `models` has for the merged `columns`."""
    plans = [column.plan for column in columns]
    has_prepared_moments = [column.prepared_moments is not None for column in columns]
    accumulator = FirstPassAccumulator(plans, has_prepared_moments, len(models[0].options.by))
    for model in models:
        column_by_name = {column.name: column for column in model.columns}
        tables = []
        prepared_tables = []
        for column in columns:
            model_column = column_by_name.get(column.name) or _build_null_column(model, column)
            tables.append(model_column.moments)
            if model_column.prepared_moments is not None:
                prepared_tables.append(model_column.prepared_moments)
        table = np.concatenate(tables + prepared_tables, axis=1)
        accumulator.add_moments(get_group_index(model.groups), table)
    accumulator.sum_groups()
    return accumulator


def _build_null_column(model: Model, column: Column) -> Column:
    """Return `column`, which `model` lacks, with the moments of a null in each row of `model`."""
    reference = model.columns[0]
    table = moments.create_table((len(reference.moments), column.plan.width))
    if column.plan.shape != RAGGED:
        if reference.plan.shape == RAGGED:  # its moments count list items, not rows
            table["missing"] = model.row_count
        else:
            table["missing"] = count_rows(reference.moments[:, :1])

    if column.prepared_moments is None:
        return replace(column, moments=table)
    if not column.plan.fills_nulls:
        return replace(column, moments=table, prepared_moments=table)
    if model.options.weights or (model.groups and reference.plan.shape == RAGGED):
        raise DataError(
            f"one dataset has no values of column {column.name!r}, and the weight of its rows "
            "after fill is unknown; fit once on the full dataset"
        )
    return replace(column, moments=table, prepared_moments=_fill_null_moments(column, table))


def _fill_null_moments(column: Column, table: Records) -> Records:
    """Return the moments `table` with each missing value replaced as the column's steps do."""
    missing_value = Blocks.from_matrix(np.full((1, 1), np.nan))
    StepEvaluator.from_plans([column.plan]).apply(missing_value)
    return moments.fill_missing(table.reshape(-1), missing_value.values).reshape(table.shape)
