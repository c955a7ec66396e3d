"""Builds a query in stages: CTEs, each of which selects the previous one and adds named values."""

from collections.abc import Iterable, Mapping, Sequence

from sqlglot import exp

from streamscale.interop.exports.dialects import Dialect
from streamscale.interop.exports.expressions import (
    Term,
    Translator,
    count_inlined_leaves,
    plan_stages,
)
from streamscale.interop.exports.scope import build_unsupported_error
from streamscale.interop.exports.sql_nodes import Node, build_alias, build_column, build_float_cast

INPUT_ALIAS = "t"
"""The alias by which each stage refers to its input."""

_MAX_STAGE_VALUES_PER_COLUMN = 8
_MIN_BATCH_COLUMNS = 50
_MAX_INLINED_LEAVES = 100  # of one result, that a database may create by merging the stages


class StagedQuery:
    """A query on `table`. Its generated names are distinct from `reserved_names`."""

    def __init__(self, dialect: Dialect, table: exp.Table, reserved_names: Iterable[str]) -> None:
        self._dialect = dialect
        self._input = table
        """The relation that the next stage selects from."""
        self._name_prefix = "_scaling"
        lowercase_names = [name.lower() for name in (*reserved_names, table.name)]
        while any(name.startswith(self._name_prefix) for name in lowercase_names):
            self._name_prefix = f"_{self._name_prefix}"
        self._stages: list[exp.CTE] = []
        self._named_values: list[Node] = []
        self._staged_value_count = 0

    def add_value(self, value: Node) -> Node:
        """Name `value` in the current stage, and return the reference that later stages use."""
        name = f"{self._name_prefix}_{len(self._named_values) + 1}"
        self._named_values.append(build_alias(value, name))
        return build_column(INPUT_ALIAS, name)

    def finish_stage(self, *joins: Node) -> None:
        """Append a stage with all input columns and the values added since the previous stage."""
        input_columns = exp.Column(this=exp.Star(), table=exp.to_identifier(INPUT_ALIAS))
        stage = self._select_from_input(
            input_columns, *self._named_values[self._staged_value_count :]
        )
        stage.set("joins", list(joins))
        self._staged_value_count = len(self._named_values)
        self._append_stage(stage)

    def add_optional_column(self, name: str) -> None:
        """Append a stage that adds the numeric column `name`, as nulls, if the table lacks it."""
        nulls = exp.select(build_alias(build_float_cast(exp.Null(), "float64"), name))
        stage = self._select_from_input(exp.Star())
        if self._dialect.supports_empty_natural_join:
            stage.set("joins", [exp.Join(this=nulls.subquery("n"), method="NATURAL", side="LEFT")])
        else:
            side = "FULL" if self._dialect.name == "bigquery" else None
            no_rows = nulls.limit(0).subquery()
            stage = exp.Union(
                this=stage, expression=no_rows, by_name=True, side=side, distinct=False
            )
        self._append_stage(stage)

    def build_select(
        self,
        results: Mapping[str, Term],
        output_names: Sequence[str] | None,
        new_columns: Mapping[str, Term],
    ) -> Node:
        """Return the complete query, in which `results` replace the columns of the same names.

        `output_names` lists all columns of the table. If it is None, the query uses SELECT *.
        `new_columns` follow all of those.
        """
        translator = Translator(self._dialect.operators, self._dialect.build_literal)
        self._stage_common_subexpressions([*results.values(), *new_columns.values()], translator)
        replacements = {
            name: build_alias(translator.translate_term(result), name)
            for name, result in results.items()
        }
        appended = [
            build_alias(translator.translate_term(result), name)
            for name, result in new_columns.items()
        ]
        if output_names is None:
            temporary_columns = [exp.column(value.args["alias"]) for value in self._named_values]
            star = exp.Star(except_=temporary_columns, replace=list(replacements.values()))
            query = self._select_from_input(star, *appended)
        else:
            columns = [
                replacements.get(name) or build_column(INPUT_ALIAS, name) for name in output_names
            ]
            query = self._select_from_input(*columns, *appended)
            self._validate_width(self._prune_stage_columns(query))
        if self._stages:
            query.set("with_", exp.With(expressions=self._stages))
        return query

    def _stage_common_subexpressions(self, results: list[Term], translator: Translator) -> None:
        """Append the stages that `results` need, and make `translator` refer to their values."""
        dialect = self._dialect
        needs_fence = (
            dialect.inlines_subqueries and count_inlined_leaves(results) > _MAX_INLINED_LEAVES
        )
        # Computing a batch of results at a time keeps each stage within the dialect's width.
        spare_column_count = dialect.max_select_columns - len(results)
        max_batch_size = max(spare_column_count / _MAX_STAGE_VALUES_PER_COLUMN, _MIN_BATCH_COLUMNS)
        batch_size = int(min(len(results), max_batch_size))
        for start in range(0, len(results), batch_size):
            batch = results[start : start + batch_size]
            stages = plan_stages(batch, translator.translations)
            if stages and start + batch_size < len(results):
                stages.append(batch)  # later stages then carry the results, not their inputs
            for terms in stages:
                translator.translations |= {
                    term: self.add_value(translator.translate_term(term)) for term in terms
                }
                self.finish_stage()
                if needs_fence:  # an OFFSET keeps the optimizer from inlining the stage
                    offset = exp.Offset(expression=exp.Literal.number(0))
                    self._stages[-1].this.set("offset", offset)

    def _select_from_input(self, *values: Node) -> Node:
        self._input.set("alias", exp.TableAlias(this=exp.to_identifier(INPUT_ALIAS)))
        return exp.Select(expressions=list(values), from_=exp.From(this=self._input))

    def _append_stage(self, stage: Node) -> None:
        name = f"{self._name_prefix}_stage_{len(self._stages) + 1}"
        self._stages.append(exp.CTE(this=stage, alias=exp.TableAlias(this=exp.to_identifier(name))))
        self._input = exp.table_(name)

    def _prune_stage_columns(self, query: Node) -> int:
        """Make each stage select only what the next one reads, and return the widest row's size."""
        widths = [len(query.expressions)]
        consumer = query
        for cte in reversed(self._stages):
            stage = cte.this
            if not isinstance(stage, exp.Select) or len(stage.expressions) == 1:
                break  # a stage of `add_optional_column`
            references = consumer.find_all(exp.Column)
            used_names = dict.fromkeys(
                column.name for column in references if column.table == INPUT_ALIAS
            )
            value_by_name = {value.alias: value for value in stage.expressions[1:]}
            columns = [
                value_by_name.get(name) or build_column(INPUT_ALIAS, name) for name in used_names
            ]
            stage.set("expressions", columns)
            widths.append(len(columns))
            widths += [len(row.expressions) for row in stage.find_all(exp.Tuple)]
            consumer = stage
        return max(widths)

    def _validate_width(self, column_count: int) -> None:
        max_column_count = self._dialect.max_select_columns
        if column_count > max_column_count:
            raise build_unsupported_error(
                self._dialect.title,
                f"this scaler in the {max_column_count:,} columns that a SELECT may have, as it "
                f"needs {column_count:,}",
                "export some of its columns at a time, or export to DuckDB or polars",
            )
