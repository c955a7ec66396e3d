"""Exports a scaler as polars expressions, which hold no Python function and so can be serialized.

Where a function takes `group_id`, that is the expression for each row's group, or None for a
scaler without groups.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
from polars import selectors

from streamscale.columnar.polars import is_selector_pattern, select_column
from streamscale.columnar.schema import Path
from streamscale.interop.exports.expressions import Term, Value, wrap_expression
from streamscale.interop.exports.formulas import apply_step, mask_sentinels
from streamscale.interop.exports.indicators import build_indicator_plans
from streamscale.interop.exports.knots import KnotTable
from streamscale.interop.exports.lookup import ParameterLookup
from streamscale.interop.exports.polars_keys import look_up_key
from streamscale.interop.exports.polars_terms import (
    build_failure_check,
    translate_in_stages,
    translate_inline,
)
from streamscale.interop.exports.scope import (
    UNSEEN_GROUP_MESSAGE,
    build_unsupported_error,
    group_by_norm,
    group_by_root,
    select_export_columns,
    select_position,
)
from streamscale.interop.exports.sections import build_section_keys
from streamscale.model.array_types import Floats
from streamscale.model.groups import GLOBAL_GROUP_ID, GroupKeys
from streamscale.model.model import Model
from streamscale.model.plan import RAGGED, SCALAR, Plan
from streamscale.model.steps import Normalize, Scope, Steps
from streamscale.options.fields import parse_options
from streamscale.options.transform import ExportOptions

_POLARS_TYPES = {
    "float16": pl.Float16,
    "float32": pl.Float32,
    "float64": pl.Float64,
    "int8": pl.Int8,
}
_NULL_LIST = pl.lit(None, pl.List(pl.Int8))  # in a coalesce, any other numeric type prevails


def to_polars(model: Model, **options: Any) -> list[pl.Expr]:
    """Return an expression for each top-level column that the scaler changes or adds."""
    (export_options,) = parse_options(options, ExportOptions)
    columns = select_export_columns(model, export_options)
    group_id = _build_group_id(model, model.groups) if model.groups else None
    results: dict[Path, pl.Expr] = {}
    for plans in group_by_norm(columns):
        paths = [model.paths.get(plan.name, (plan.name,)) for plan in plans]  # an alias has none
        results.update(zip(paths, _transform_paths(model, plans, paths, group_id), strict=True))
    expressions = _build_replacements((), results)

    indicator_plans = build_indicator_plans(columns, export_options)
    for name, plan in indicator_plans.items():
        path = model.paths.get(plan.name, (plan.name,))
        expressions.append(_transform_paths(model, [plan], [path], None)[0].alias(name))
    if indicator_plans:
        # It selects nothing, or makes polars reject a duplicate instead of overwriting a column.
        expressions.append(selectors.by_name(list(indicator_plans), require_all=False).as_expr())
    return expressions


def _transform_paths(
    model: Model, plans: Sequence[Plan], paths: Sequence[Path], group_id: pl.Expr | None
) -> list[pl.Expr]:
    """Return the results of `plans`, a norm group or one column, whose inputs are at `paths`."""
    if len(plans) == 1 and len(paths[0]) == 1 and plans[0].name in model.options.label:
        results = [_transform_optional_label(plans[0], group_id)]
    else:
        results = _transform_columns(plans, list(map(_select_path, paths)), group_id)
    if plans[0].scope is not Scope.SECTION:
        return results
    keys = build_section_keys(model, lambda name: wrap_expression(_select_path(model.paths[name])))
    return [result.over(list(map(translate_inline, keys))) for result in results]


def _select_path(path: Path) -> pl.Expr:
    """Return the column or struct field at `path`."""
    root_name, *field_names = path
    value = select_column(root_name)
    for name in field_names:
        if is_selector_pattern(name):
            feature = f"the field {name!r}, which it interprets as a pattern"
            raise build_unsupported_error("polars", feature, "rename it")
        value = value.struct.field(name)
    return value


def _build_replacements(parent: Path, results: Mapping[Path, pl.Expr]) -> list[pl.Expr]:
    """Return the children of `parent` that contain `results`, whose paths are relative to it."""
    replacements = []
    for name, child_results in group_by_root(results).items():
        if () in child_results:
            replacement = child_results[()]
        else:
            path = (*parent, name)
            fields = _build_replacements(path, child_results)
            replacement = _select_path(path).struct.with_fields(fields)
        replacements.append(replacement.alias(name))
    return replacements


def _transform_optional_label(plan: Plan, group_id: pl.Expr | None) -> pl.Expr:
    """Return the scaled label, as an expression that polars drops if the frame lacks the column."""
    selected = selectors.by_name(plan.name, require_all=False).as_expr()
    label = pl.coalesce(selected, None if plan.shape == SCALAR else _NULL_LIST)
    (result,) = _transform_columns([plan], [label], group_id)
    # An expression on a selector that selects nothing is dropped.
    return pl.when(selected.is_null() | True).then(result)


def _transform_columns(
    plans: Sequence[Plan], inputs: Sequence[pl.Expr], group_id: pl.Expr | None
) -> list[pl.Expr]:
    """Return the results for a norm group or one column. A column of lists is always alone."""
    first_plan = plans[0]
    if first_plan.shape != SCALAR:
        results = [_transform_lists(first_plan, inputs[0], group_id)]
    elif first_plan.norm_group is None:
        x = _mask_input(first_plan, inputs[0])
        lookup = _build_lookup(first_plan, 0, group_id)
        results = [_cast_result(first_plan, _apply_steps(x, first_plan.arithmetic_steps, lookup))]
    else:
        row = pl.concat_list(translate_inline(x) for x in map(_mask_input, plans, inputs))
        row = _transform_row([(plan, 0) for plan in plans], row, group_id)
        results = [_cast_result(plan, row.list.get(index)) for index, plan in enumerate(plans)]
    if group_id is None:
        return results
    # Evaluating `group_id` makes an unseen group an error even if all groups have equal parameters.
    return [pl.when(group_id >= GLOBAL_GROUP_ID).then(result) for result in results]


def _apply_steps(x: Term, steps: Steps, lookup: ParameterLookup) -> pl.Expr:
    for step in steps:
        x = apply_step(x, step, lookup)
    return translate_in_stages(x)


def _transform_row(
    elements: Sequence[tuple[Plan, int]], row: pl.Expr, group_id: pl.Expr | None
) -> pl.Expr:
    """Transform the list `row`, which has a value for each plan and position in `elements`.

    The plans must have the same types of step in the same order.
    """
    first_plan = elements[0][0]
    stop = 0
    for is_norm, run in groupby(first_plan.arithmetic_steps, lambda s: isinstance(s, Normalize)):
        steps = tuple(run)
        start = stop
        stop += len(steps)
        if is_norm:
            row = _apply_steps_to_elements(first_plan, steps, row)
            continue
        values = []
        for index, (plan, position) in enumerate(elements):
            x = wrap_expression(pl.field("row").list.get(index))
            if start > 0:  # a norm precedes these steps
                x = Term("inexact", x)
            lookup = _build_lookup(plan, position, group_id)
            values.append(_apply_steps(x, plan.arithmetic_steps[start:stop], lookup))
        row = pl.struct(row=row).struct.with_fields(row=pl.concat_list(values)).struct.field("row")
    return row


def _apply_steps_to_elements(plan: Plan, steps: Steps, lists: pl.Expr) -> pl.Expr:
    """Apply `steps` one at a time, since an expression inside a list cannot name its parts."""
    lookup = _build_lookup(plan, 0, None)
    for step in steps:
        result = apply_step(Term(pl.element), step, lookup)
        lists = lists.list.eval(translate_inline(result))
    return lists


def _transform_lists(plan: Plan, column: pl.Expr, group_id: pl.Expr | None) -> pl.Expr:
    """Return the results for a `column` of lists or fixed-size arrays, as lists."""
    lists = column.cast(pl.dtype_of(column).inner_dtype().wrap_in_list())
    lists = lists.list.eval(translate_inline(_mask_input(plan, pl.element())))
    if plan.shape == RAGGED or plan.keeps_dtype:
        lists = _apply_steps_to_elements(plan, plan.arithmetic_steps, lists)
        return lists.list.eval(_cast_result(plan, pl.element()))

    lists = lists.list.to_array(plan.width).arr.to_list()  # fails for a list of another length
    if plan.fills_nulls:
        lists = lists.fill_null(pl.lit([None] * plan.width, pl.List(pl.Float64)))
    lists = _transform_row([(plan, position) for position in range(plan.width)], lists, group_id)
    lists = lists.cast(pl.List(_POLARS_TYPES[plan.output_dtype]))
    if plan.fills_nulls:
        return lists
    return pl.when(column.is_not_null()).then(lists)


def _mask_input(plan: Plan, value: pl.Expr) -> Term:
    """Return `value` with null for sentinels, as float64 unless the plan keeps its type."""

    def build_dtype_test(dtype: str) -> Term:
        # A literal takes the float type of the other operand, and is rounded to it.
        rounded_tenth = (value * 0 + 0.1).cast(pl.Float64)
        return wrap_expression(rounded_tenth == float(np.dtype(dtype).type(0.1)))

    x = wrap_expression(value.cast(pl.Float64))
    result = wrap_expression(value) if plan.keeps_dtype else x
    return mask_sentinels(result, x, plan, build_dtype_test)


def _cast_result(plan: Plan, result: pl.Expr) -> pl.Expr:
    return result if plan.keeps_dtype else result.cast(_POLARS_TYPES[plan.output_dtype])


def _build_lookup(plan: Plan, position: int, group_id: pl.Expr | None) -> ParameterLookup:
    """Return the lookup for the values at `position` of the column of `plan`."""
    group_id_term = wrap_expression(group_id)

    def select_entry(parameter: Floats) -> Value:
        entries = select_position(parameter, plan, position)
        if len(entries) == 1:
            return float(entries[0])
        return _gather_entry(entries, group_id_term)

    def locate_among_knots(x: Term, all_knots: KnotTable) -> Term:
        knots = all_knots.select_rows(slice(position, None, plan.width))
        if len(knots.values) > 1:
            row_start = group_id_term * float(knots.values.shape[1])
            return knots.build_binary_search(x, row_start, _gather_entry)
        edges = pl.lit(pl.Series(knots.lower_edges[0, 1:]))
        index = Term(partial(edges.search_sorted, side="right"), x)
        return knots.interpolate_position(x, index, 0.0, _gather_entry)

    def interpolate_knots(knot_position: Term, all_knots: KnotTable) -> Term:
        knots = all_knots.select_rows(slice(position, None, plan.width))
        row_start: Value = 0.0
        if len(knots.values) > 1:
            row_start = group_id_term * float(knots.values.shape[1])
        return knots.interpolate_value(knot_position, row_start, _gather_entry)

    description = f"column {plan.name!r}"
    return ParameterLookup(description, select_entry, locate_among_knots, interpolate_knots)


def _gather_entry(table: Floats, index: Term) -> Term:
    return Term(lambda index: pl.lit(pl.Series(table)).gather(index.cast(pl.Int64)), index)


def _build_group_id(model: Model, groups: GroupKeys) -> pl.Expr:
    """Return the expression for each row's group, counted from 1, that heeds `on_unseen`."""
    key_names = model.options.by
    nested_names = [name for name in key_names if len(model.paths[name]) > 1]
    if nested_names:
        feature = f"groups by the field {nested_names[0]!r}"
        raise build_unsupported_error("polars", feature, "make the key a top-level column")

    row_keys = list(map(look_up_key, key_names, groups.types, groups.columns))
    key_schema = {str(index): pl.String for index in range(len(key_names))}
    stored_keys = pl.DataFrame(list(groups.columns), key_schema, orient="col")
    group_id = _join_keys(row_keys).replace_strict(
        stored_keys.select(_join_keys([pl.col(name) for name in key_schema])).to_series(),
        pl.int_range(1, len(groups) + 1, eager=True),
        default=GLOBAL_GROUP_ID,
    )
    if model.options.on_unseen == "global":
        return group_id
    key_text = pl.concat_str([key.fill_null("null") for key in row_keys], separator=", ")
    is_unseen = group_id == GLOBAL_GROUP_ID
    return build_failure_check(is_unseen, UNSEEN_GROUP_MESSAGE + key_text, group_id)


def _join_keys(keys: Sequence[pl.Expr]) -> pl.Expr:
    """Join string `keys`, each after its length, so that none can mimic a boundary or null."""
    return pl.concat_str(
        pl.format("{}:{}", key.str.len_bytes(), key).fill_null(":") for key in keys
    )
