"""Fitting all columns of a wide array or sparse matrix as one `ColumnSet`.

The array is read as a single vector column, so no Python code runs for each of its columns.
"""

from dataclasses import replace
from typing import Any

from streamscale.columnar.array_chunks import is_array, is_sparse
from streamscale.columnar.dimensions import find_axis
from streamscale.columnar.row_selection import RowRules
from streamscale.errors import DataError
from streamscale.execution.workers import Workers
from streamscale.fitting.fit import fit_model, summarize_dataset
from streamscale.fitting.merging import merge_models
from streamscale.fitting.operations import build_initial_plan
from streamscale.fitting.selection import Selection, build_column_request
from streamscale.model.model import STACKED_NAME, Model
from streamscale.model.plan import VECTOR, Plan
from streamscale.model.steps import Mask
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.sources.dataset import open_dataset
from streamscale.tuning import get_tuning


def try_fit_wide_array(
    data: Any, options: FitOptions, read_options: ReadOptions, previous_model: Model | None = None
) -> Model | None:
    """Fit on `data`, or add it to `previous_model`, as one `ColumnSet`.

    Return None if the columns must be fitted one by one: `data` is not a wide array, `options`
    distinguish between columns, or a column must be skipped or named in an error.
    """
    width = _get_array_width(data, options.axis)
    if width < get_tuning().min_wide_array_columns or not _is_uniform_across_columns(options):
        return None
    if previous_model and len(previous_model.column_set or ()) != width:
        return None

    plan = Plan(STACKED_NAME, "float64", VECTOR, width)
    request = replace(build_column_request(options), array_plans=[plan])
    with Workers(read_options) as workers:
        dataset = open_dataset(data, workers, request)
        dtype = str(dataset.sources[0].schema.fields[STACKED_NAME].type_name)
        selection = _select_stacked_column(replace(plan, dtype=dtype), options)
        try:
            if previous_model:
                added_model = summarize_dataset(dataset, options, selection, workers)
                model = merge_models([previous_model.stack_columns(), added_model])
            else:
                model = fit_model(dataset, options, selection, workers)
        except DataError:
            return None
    return model.unstack_columns()


def _get_array_width(data: Any, axis: int) -> int:
    """Return the length of the feature `axis`, or 0 if `data` is not an array with that axis."""
    if not (is_array(data) or is_sparse(data)):
        return 0
    rank = len(data.shape)
    if rank < 2:
        return 0
    axis_index = find_axis(data, axis)
    if not -rank <= axis_index < rank:
        return 0
    return int(data.shape[axis_index])


def _is_uniform_across_columns(options: FitOptions) -> bool:
    """Return whether `options` name no column, and give all the same method and sentinels."""
    if options.columns is not None or options.where is not None or options.missing_texts:
        return False
    if options.exclude or options.label or options.key_names or options.weights:
        return False
    patterns = {pattern for pattern, _ in (*options.method, *options.missing_values)}
    return patterns == {ALL_COLUMNS}


def _select_stacked_column(plan: Plan, options: FitOptions) -> Selection:
    """Return a selection of only `plan`, with the method and sentinels of all columns."""
    method = options.default_method
    sentinels = dict(options.missing_values).get(ALL_COLUMNS)
    if sentinels:
        plan = replace(plan, steps=(Mask(tuple(map(float, sentinels))),))
    if any(operation.is_norm for operation in options.get_pipeline(method)):
        plan = replace(plan, norm_group=plan.name)
    return Selection(
        plans=[build_initial_plan(plan, method, options)],
        methods=[method],
        binary_candidates=(),
        labels=(),
        skipped_columns={},
        paths={plan.name: (plan.name,)},
        rules=RowRules(),
    )
