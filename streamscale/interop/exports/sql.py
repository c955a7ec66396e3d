"""Exports a scaler as one SELECT statement."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sqlglot import ErrorLevel, exp

from streamscale.columnar.schema import Path
from streamscale.errors import ColumnError, OptionError
from streamscale.interop.exports.dialects import Dialect, get_dialect
from streamscale.interop.exports.expressions import Term, Value, select_where, wrap_expression
from streamscale.interop.exports.formulas import (
    apply_step,
    apply_steps_to_row,
    mask_sentinels,
)
from streamscale.interop.exports.indicators import build_indicator_plans
from streamscale.interop.exports.knots import KnotTable, select_by_threshold
from streamscale.interop.exports.lookup import ParameterLookup
from streamscale.interop.exports.numerics import round_to_float16
from streamscale.interop.exports.scope import (
    build_unsupported_error,
    group_by_norm,
    group_by_root,
    select_export_columns,
    select_position,
)
from streamscale.interop.exports.sections import build_section_keys
from streamscale.interop.exports.sql_groups import GroupTable
from streamscale.interop.exports.sql_nodes import (
    ELEMENT_NAME,
    Node,
    build_call,
    build_case,
    build_column,
    build_float_cast,
    build_identifier,
    build_is_null,
    build_list_transform,
)
from streamscale.interop.exports.sql_stages import INPUT_ALIAS, StagedQuery
from streamscale.messages import format_names
from streamscale.model.array_types import Floats
from streamscale.model.indicators import INDICATOR_DTYPE, validate_indicator_names
from streamscale.model.model import Model
from streamscale.model.plan import BOOLEAN_DTYPE, RAGGED, SCALAR, Plan
from streamscale.model.steps import QuantileCurve
from streamscale.options.fields import parse_options
from streamscale.options.transform import ExportOptions

_MAX_GROUP_KNOT_COUNT = 200_000  # over all groups; each takes about 100 characters
_FLOAT32_UNDERFLOW_THRESHOLD = 2.0**-150  # float32 rounds this magnitude to 0
_NESTED_DATA_SUGGESTION = "export to DuckDB or polars"


def to_sql(
    model: Model, table: str, dialect: str = "duckdb", *, table_columns: Any = None, **options: Any
) -> str:
    """Return a query that selects `table` with the scaler's columns scaled.

    `table_columns` lists the table's columns, if they are not those of the training data.
    `options` are the fields of `ExportOptions`.
    """
    sql_dialect = get_dialect(dialect)
    (export_options,) = parse_options(options, ExportOptions)
    columns = select_export_columns(model, export_options)
    table_column_names = _parse_table_columns(table_columns)
    if table_column_names is not None:
        absent_labels = set(model.options.label) - set(table_column_names)
        columns = [column for column in columns if column.name not in absent_labels]
    plans = [column.plan for column in columns]
    paths = dict(model.paths)
    for plan in plans:
        paths.setdefault(plan.name, (plan.name,))  # an alias has no stored path
    output_names = _resolve_output_names(paths, plans, sql_dialect, table_column_names)
    _validate_knot_count(plans, sql_dialect)

    query = StagedQuery(sql_dialect, sql_dialect.parse_table_name(table), paths)
    if table_column_names is None:
        for plan in plans:
            if _is_optional_label(plan, model):
                query.add_optional_column(plan.name)

    builder = _ResultBuilder(model, paths, sql_dialect, query)
    result_by_path: dict[Path, Term] = {}
    for group_plans in group_by_norm(columns):
        for plan, result in zip(group_plans, builder.transform_columns(group_plans), strict=True):
            result_by_path[paths[plan.name]] = result
    indicator_plans = build_indicator_plans(columns, export_options)
    validate_indicator_names(indicator_plans, output_names or ())
    indicators = {
        name: builder.transform_columns([plan])[0] for name, plan in indicator_plans.items()
    }
    if builder.group_table:
        query.finish_stage(builder.group_table.build_join())
    result_by_name = {
        name: _replace_fields((name,), results)
        for name, results in group_by_root(result_by_path).items()
    }

    has_curve = any(plan.find_step(QuantileCurve) for plan in plans)  # too long to pretty-print
    text: str = query.build_select(result_by_name, output_names, indicators).sql(
        sql_dialect.name, copy=False, pretty=not has_curve, unsupported_level=ErrorLevel.RAISE
    )
    _validate_query_text(text, sql_dialect)
    return text


def _is_optional_label(plan: Plan, model: Model) -> bool:
    """Return whether `plan` scales a label that the table may lack. A fill would invent one."""
    return (
        plan.name in model.options.label
        and plan.shape == SCALAR
        and model.paths.get(plan.name) == (plan.name,)
        and not (plan.fills_nulls or plan.keeps_dtype)
    )


class _ResultBuilder:
    """Builds the term for each column's result. `paths` has each column's path by its name."""

    def __init__(
        self, model: Model, paths: Mapping[str, Path], dialect: Dialect, query: StagedQuery
    ) -> None:
        self._paths = paths
        self._dialect = dialect
        self._section_keys = build_section_keys(
            model, lambda name: wrap_expression(self._select_column(name))
        )
        self.group_table = None
        if model.groups:
            self.group_table = GroupTable(model, model.groups, dialect, self._select_column, query)

    def transform_columns(self, plans: Sequence[Plan]) -> list[Term]:
        """Return the results for a norm group or one column. A column of lists is always alone."""
        dialect = self._dialect
        inputs = [self._select_column(plan.name) for plan in plans]
        if plans[0].shape == SCALAR:
            return self._transform_row([(plan, 0) for plan in plans], inputs)

        plan = plans[0]
        lists = inputs[0]
        if plan.shape == RAGGED and dialect.supports_nested_updates:
            return [self._transform_ragged_lists(plan, lists)]
        if plan.shape != RAGGED and dialect.list_length:
            positions = range(plan.width)
            items = [dialect.build_list_item(lists, position) for position in positions]
            results = self._transform_row([(plan, position) for position in positions], items)
            return [Term(partial(self._build_vector, plan, lists), *results)]
        feature = f"the scaling of the lists in {plan.name!r}"
        raise build_unsupported_error(dialect.title, feature, _NESTED_DATA_SUGGESTION)

    def _transform_row(
        self, elements: Sequence[tuple[Plan, int]], inputs: Sequence[Node]
    ) -> list[Term]:
        """Return the results for `inputs`, whose plans and positions are `elements`."""
        plans = [plan for plan, _ in elements]
        values = list(map(self._mask_input, plans, inputs))
        lookups = [self._build_lookup(plan, position) for plan, position in elements]
        results = apply_steps_to_row(values, [plan.arithmetic_steps for plan in plans], lookups)
        if self.group_table and not plans[0].keeps_dtype:
            results = list(map(self.group_table.add_unseen_check, results))
        return list(map(self._cast_result, plans, results))

    def _transform_ragged_lists(self, plan: Plan, column: Node) -> Term:
        """Apply the steps one at a time, since an expression in a lambda cannot name its parts."""
        element = exp.column(ELEMENT_NAME)
        lookup = self._build_lookup(plan, 0)
        lists = wrap_expression(column)
        lists = _map_elements(lists, self._mask_input(plan, element, lists))
        functions = [
            partial(apply_step, step=step, lookup=lookup) for step in plan.arithmetic_steps
        ]
        for function in (*functions, partial(self._cast_result, plan)):
            x = wrap_expression(element)
            x.enclosing_list = lists
            result = function(x)
            if result is not x:
                lists = _map_elements(lists, result)
        return lists

    def _mask_input(self, plan: Plan, value: Node, enclosing_list: Term | None = None) -> Term:
        """Return `value` with null for sentinels, as float64 unless the plan keeps its type."""
        dialect = self._dialect

        def build_dtype_test(dtype: str) -> Term | None:
            if dtype != "float32" or dialect.is_float32 is None:
                return None
            return wrap_expression(dialect.fill_template(dialect.is_float32, value))

        number = value
        if plan.dtype == BOOLEAN_DTYPE:  # most databases cannot cast it to a float directly
            number = exp.Cast(this=value, to=exp.DataType.build("INT"))
        x = wrap_expression(build_float_cast(number, "float64"))
        x.enclosing_list = enclosing_list
        result = wrap_expression(value) if plan.keeps_dtype else x
        return mask_sentinels(result, x, plan, build_dtype_test)

    def _cast_result(self, plan: Plan, result: Term) -> Term:
        """Round `result` to the plan's output type. SQL has no float16, so float32 holds that."""
        if plan.keeps_dtype or plan.output_dtype == "float64":
            return result
        if plan.output_dtype == INDICATOR_DTYPE:  # PostgreSQL has no smaller integer
            return Term(lambda x: exp.Cast(this=x, to=exp.DataType.build("SMALLINT")), result)
        if plan.output_dtype == "float16":
            result = round_to_float16(result)
        elif self._dialect.name == "postgres":  # it raises an error instead of rounding to 0
            result = select_where(Term("abs", result) <= _FLOAT32_UNDERFLOW_THRESHOLD, 0.0, result)
        return Term(partial(build_float_cast, dtype="float32"), result)

    def _select_column(self, name: str) -> Node:
        path = self._paths[name]
        if len(path) > 1 and not self._dialect.supports_nested_updates:
            feature = f"the struct's field {name!r}"
            raise build_unsupported_error(self._dialect.title, feature, _NESTED_DATA_SUGGESTION)
        return _select_path(path)

    def _build_lookup(self, plan: Plan, position: int) -> ParameterLookup:
        """Return the lookup for the values at `position` of the column of `plan`."""
        group_table = self.group_table

        def select_entry(parameter: Floats) -> Value:
            entries = select_position(parameter, plan, position)
            if group_table is None or len(entries) == 1:
                return float(entries[0])
            return group_table.add_parameter(entries)

        def select_group_tree(
            build_tree: Callable[[KnotTable, Term, int], Term], x: Term, knots: KnotTable
        ) -> Term:
            rows = range(position, len(knots.values), plan.width)
            tree_by_group = [build_tree(knots, x, row) for row in rows]
            if group_table is None or len(tree_by_group) == 1:
                return tree_by_group[0]
            group_ids = np.arange(float(len(tree_by_group)))
            group_id = group_table.add_parameter(group_ids)
            return select_by_threshold(group_id, group_ids.tolist(), tree_by_group)

        return ParameterLookup(
            f"column {plan.name!r}",
            select_entry,
            locate_among_knots=partial(select_group_tree, KnotTable.build_comparison_tree),
            interpolate_knots=partial(select_group_tree, KnotTable.build_interpolation_tree),
            section_keys=self._section_keys,
        )

    def _build_vector(self, plan: Plan, column: Node, *items: Node) -> Node:
        """Return the list of `items`, which fails if the list in `column` has another length."""
        dialect = self._dialect
        length = dialect.fill_template(str(dialect.list_length), column)
        has_expected_length = exp.EQ(this=length, expression=exp.Literal.number(len(items)))
        message = dialect.build_literal(f"column {plan.name!r} needs lists of {len(items)} values")
        failure = build_is_null(dialect.build_failure(message, length))  # typed as a boolean
        is_null_filled = exp.true() if plan.fills_nulls else exp.false()
        length_check = build_case(has_expected_length, exp.true(), failure)
        has_result = build_case(build_is_null(column), is_null_filled, length_check)
        return build_case(has_result, exp.Array(expressions=list(items)), exp.Null())


def _map_elements(lists: Term, body: Term) -> Term:
    """Return the list of `body` for each element of `lists`."""
    result = Term(build_list_transform, body, lists)
    result.enclosing_list = None
    return result


def _select_path(path: Path) -> Node:
    value = build_column(INPUT_ALIAS, path[0])
    for name in path[1:]:
        value = build_call("STRUCT_EXTRACT", value, exp.Literal.string(name))
    return value


def _replace_fields(path: Path, results: Mapping[Path, Term]) -> Term:
    """Return the value at `path` with `results`, whose paths are relative to it, in place."""
    if () in results:
        return results[()]
    results_by_field = group_by_root(results)

    def update_struct(*field_values: Node) -> Node:
        assignments = [
            exp.PropertyEQ(this=build_identifier(name), expression=value)
            for name, value in zip(results_by_field, field_values, strict=True)
        ]
        updated_struct = build_call("STRUCT_UPDATE", _select_path(path), *assignments)
        return build_case(build_is_null(_select_path(path)), exp.Null(), updated_struct)

    fields = [
        _replace_fields((*path, name), field_results)
        for name, field_results in results_by_field.items()
    ]
    return Term(update_struct, *fields)


def _parse_table_columns(table_columns: Any) -> list[str] | None:
    if table_columns is None:
        return None
    if not isinstance(table_columns, Iterable) or isinstance(table_columns, str):
        raise OptionError(f"table_columns must be a list of names, not {table_columns!r}")
    return list(map(str, table_columns))


def _resolve_output_names(
    paths: Mapping[str, Path],
    plans: Sequence[Plan],
    dialect: Dialect,
    table_columns: list[str] | None,
) -> list[str] | None:
    """Return the columns that the query lists, or None if it can use SELECT * REPLACE."""
    names = table_columns
    if names is None:
        names = [name for name, path in paths.items() if len(path) == 1]
    distinct_names = set(names)

    scaled_names = dict.fromkeys(paths[plan.name][0] for plan in plans)
    absent_names = [name for name in scaled_names if name not in distinct_names]
    if absent_names:
        raise ColumnError(
            f"the scaler has {format_names(absent_names)}, which table_columns lacks; select the "
            "columns to scale with columns"
        )
    if dialect.is_case_insensitive:
        lowercase_counts = Counter(name.lower() for name in distinct_names)
        colliding_names = [name for name in names if lowercase_counts[name.lower()] > 1]
        if colliding_names:
            feature = f"{format_names(colliding_names)}, as its names are case-insensitive"
            raise build_unsupported_error(dialect.title, feature, "rename them")
    if table_columns is None and dialect.supports_select_replace:
        return None
    return names


def _validate_knot_count(plans: Sequence[Plan], dialect: Dialect) -> None:
    """Raise if the curves that were fitted by group have too many knots for one query."""
    knot_count = 0
    for plan in plans:
        for step in plan.steps:
            if isinstance(step, QuantileCurve) and step.stat_count > plan.width:
                knot_count += int(step.knot_counts.sum())
    if knot_count > _MAX_GROUP_KNOT_COUNT:
        raise build_unsupported_error(
            dialect.title,
            f"the groups' {knot_count:,} knots, which are more than {_MAX_GROUP_KNOT_COUNT:,}",
            "fit fewer with quantile(n=...), or export to polars",
        )


def _validate_query_text(text: str, dialect: Dialect) -> None:
    forbidden_texts = ["\0"]
    if dialect.name == "spark":  # it substitutes ${name} before parsing, even between quotes
        forbidden_texts.append("${")
    for forbidden_text in forbidden_texts:
        if forbidden_text in text:
            feature = f"a name or key that contains {forbidden_text!r}"
            raise build_unsupported_error(dialect.title, feature, "rename it")
    if len(text) > dialect.max_query_characters:
        raise build_unsupported_error(
            dialect.title,
            f"this scaler in the {dialect.max_query_characters:,} characters that a query may have",
            "fit with fewer groups or a smaller n_quantiles, or export fewer columns",
        )
