"""The keys and parameters of groups, as a table of literals that the query joins."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain, product

from sqlglot import exp

from streamscale.interop.exports.dialects import Dialect
from streamscale.interop.exports.expressions import Term, select_where, wrap_expression
from streamscale.interop.exports.scope import UNSEEN_GROUP_MESSAGE, build_unsupported_error
from streamscale.interop.exports.sql_keys import KeyMatch, build_key_match
from streamscale.interop.exports.sql_nodes import (
    Node,
    build_binary,
    build_call,
    build_column,
    build_concatenation,
    build_identifier,
    build_is_null,
)
from streamscale.interop.exports.sql_stages import StagedQuery
from streamscale.model.array_types import Floats
from streamscale.model.groups import GLOBAL_GROUP_ID, GroupKeys
from streamscale.model.model import Model

_MAX_GROUP_COUNT = 100_000
_TABLE_ALIAS = "_groups"


class GroupTable:
    """A VALUES table with a row for each combination of the literals of a group's keys.

    `select_column` returns a column of the data by its name. Joined values are named in the
    current stage of `query`.
    """

    def __init__(
        self,
        model: Model,
        groups: GroupKeys,
        dialect: Dialect,
        select_column: Callable[[str], Node],
        query: StagedQuery,
    ) -> None:
        if len(groups) > _MAX_GROUP_COUNT:
            feature = f"more than {_MAX_GROUP_COUNT:,} groups"
            raise build_unsupported_error(dialect.title, feature, "export to polars")
        self._dialect = dialect
        self._query = query
        self._columns: list[Sequence[float | str]] = []
        self._row_group_ids: list[int] = []
        self._join_conditions: list[Node] = []

        key_names = model.options.by
        key_matches = [
            build_key_match(name, select_column(name), key_type, dict.fromkeys(keys), dialect)
            for name, key_type, keys in zip(key_names, groups.types, groups.columns, strict=True)
        ]
        self._add_key_columns(groups, key_matches)

        self._fails_on_unseen = model.options.on_unseen == "error"
        joined_key = query.add_value(self._join_conditions[0].expression)
        self._is_unseen = build_is_null(joined_key)
        self._failure = self._build_unseen_failure([select_column(name) for name in key_names])

    def add_parameter(self, entries: Floats) -> Term:
        """Add a column for `entries`, which is indexed by group ID, and return each row's entry."""
        entry = self._add_column(entries[self._row_group_ids].tolist())
        if not self._fails_on_unseen:
            global_entry = self._dialect.build_literal(entries[GLOBAL_GROUP_ID])
            entry = build_call("COALESCE", entry, global_entry)
        return wrap_expression(self._query.add_value(entry))

    def add_unseen_check(self, result: Term) -> Term:
        """Return `result`, made to fail for a row of an unseen group if `on_unseen` is "error"."""
        if not self._fails_on_unseen:
            return result
        is_unseen = wrap_expression(self._is_unseen)
        return select_where(is_unseen, wrap_expression(self._failure), result)

    def build_join(self) -> exp.Join:
        """Return the LEFT JOIN of the table. Call it after the last `add_parameter`."""
        literal_columns = [map(self._dialect.build_literal, column) for column in self._columns]
        rows = [exp.Tuple(expressions=list(row)) for row in zip(*literal_columns, strict=True)]
        column_names = []
        # SQLite cannot name the columns of VALUES, so all dialects use the names that it assigns.
        if self._dialect.name != "sqlite":
            numbers = range(1, len(self._columns) + 1)
            column_names = [build_identifier(f"column{number}") for number in numbers]
        alias = exp.TableAlias(this=exp.to_identifier(_TABLE_ALIAS), columns=column_names)
        condition = reduce(partial(build_binary, exp.And), self._join_conditions)
        return exp.Join(this=exp.Values(expressions=rows, alias=alias), side="LEFT", on=condition)

    def _add_key_columns(self, groups: GroupKeys, key_matches: Sequence[KeyMatch]) -> None:
        """Create the table's rows with their keys, and the conditions that join on those."""
        rows = []
        for group_id, keys in enumerate(zip(*groups.columns, strict=True), 1):
            literals_by_key = [
                key_match.literals[key] for key_match, key in zip(key_matches, keys, strict=True)
            ]
            for literals in product(*literals_by_key):
                self._row_group_ids.append(group_id)
                rows.append(tuple(chain.from_iterable(literals)))

        operands = [operand for key_match in key_matches for operand in key_match.operands]
        for operand, values in zip(operands, zip(*rows, strict=True), strict=True):
            self._join_conditions.append(build_binary(exp.EQ, operand, self._add_column(values)))

        for key_match, stored_keys in zip(key_matches, groups.columns, strict=True):
            if key_match.exact_text is not None:
                texts = [stored_keys[group_id - 1] or "" for group_id in self._row_group_ids]
                stored_text = self._add_column(texts)
                row_text = build_call("COALESCE", key_match.exact_text, stored_text)
                self._join_conditions.append(build_binary(exp.EQ, row_text, stored_text))

    def _build_unseen_failure(self, key_columns: Sequence[Node]) -> Node:
        """Return an expression that aborts the query and shows the row's `key_columns`."""
        dialect = self._dialect
        parts = [dialect.build_literal(UNSEEN_GROUP_MESSAGE)]
        for index, column in enumerate(key_columns):
            if index > 0:
                parts.append(dialect.build_literal(", "))
            text = dialect.fill_template(dialect.to_text, column)
            parts.append(build_call("COALESCE", text, dialect.build_literal("null")))
        return dialect.fill_template(dialect.raise_error, build_concatenation(*parts))

    def _add_column(self, values: Sequence[float | str]) -> Node:
        """Add a column with a value for each row of the table, and return a reference to it."""
        self._columns.append(values)
        return build_column(_TABLE_ALIAS, f"column{len(self._columns)}")
