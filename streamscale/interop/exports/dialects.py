"""The differences between databases that sqlglot does not translate."""

import math
import re
from collections.abc import Callable
from functools import partial

import sqlglot
from sqlglot import exp

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.sql_nodes import (
    Node,
    build_binary,
    build_call,
    build_case,
    build_concatenation,
    build_float_cast,
    build_identifier,
    build_is_null,
    build_list_transform,
    build_window,
    wrap_operand,
)
from streamscale.messages import format_suggestion

# One part of a table's name: in double quotes, in backticks, or unquoted.
_NAME_PART_PATTERN = r'"((?:[^"]|"")+)"|`([^`]+)`|([^."`][^.]*)'
_TABLE_NAME_PATTERN = rf"(?:{_NAME_PART_PATTERN})(?:\.(?:{_NAME_PART_PATTERN})){{,2}}"
_UTC_OFFSET_PATTERN = ":[0-9.]+[-+Z]"


@fast_dataclass(kw_only=True)
class Dialect:
    """One database's SQL. The string fields after `title` are templates for `fill_template`."""

    name: str
    """Its name in sqlglot."""
    title: str
    """Its name in error messages."""
    raise_error: str
    """Aborts the query with an error that shows :x."""
    to_number: str = "TRY_CAST(CAST(:x AS STRING) AS DOUBLE)"
    """:x as a number, or null. By way of text, a float32 0.1 becomes the 0.1 of a stored key."""
    to_text: str = "CAST(:x AS STRING)"
    is_text: str = "TYPEOF(:x) = 'STRING'"
    """Whether :x has a string type."""
    is_exact_number: str = "NOT LOWER(CAST(:x AS STRING)) LIKE '%e%'"
    """Whether the text of the number :x shows all of its digits, as that of a float may not."""
    significant_digits: str = "TRIM(REPLACE(:x, '.', ''), '+-0')"
    """The digits of the text :x, without the sign, the point and the outer zeros."""
    to_epoch_microseconds: str | None = None
    """The date or timestamp :x in microseconds since 1970, in UTC if it has a time zone."""
    is_nan: str = "ISNAN(:x)"
    is_float32: str | None = None
    """Whether :x has that type; None if the database lacks it."""
    list_length: str | None = None
    """The length of the list :x; None if lists cannot be scaled by position."""

    supports_nested_updates: bool = False
    """Whether struct fields can be replaced, and lists of any length transformed."""
    supports_select_replace: bool = False
    """Whether it has SELECT * REPLACE."""
    supports_empty_natural_join: bool = True
    """Whether NATURAL JOIN accepts tables with no column in common."""
    inlines_subqueries: bool = False
    """Whether it copies a subquery's expressions to wherever they are used, however often."""
    is_case_insensitive: bool = True
    """Whether quoted names that differ only in case are the same name."""
    max_query_characters: float = math.inf
    max_select_columns: float = math.inf

    def fill_template(self, template: str, x: Node) -> Node:
        """Parse `template`, with `x` in place of `:x`."""
        return exp.replace_placeholders(sqlglot.parse_one(template, self.name), x=wrap_operand(x))

    def build_literal(self, value: float | str | None) -> Node:
        """Return a literal for null, a string or a float64."""
        if value is None:
            return exp.Null()
        if isinstance(value, str):
            return exp.Literal.string(value)
        text = repr(float(value))
        if self.name == "sqlite":
            text = text.replace("inf", "9e999")
        elif math.isinf(value) or self.name == "snowflake":
            return build_float_cast(exp.Literal.string(text), "float64")
        if "e" not in text:  # without an exponent it would be a decimal, with decimal arithmetic
            text = f"{text.removesuffix('.0')}e0"
        return exp.Literal(this=text, is_string=False)

    def build_failure(self, message: Node, value: Node) -> Node:
        """Return an expression that aborts the query with "`message`, not `value`".

        With a constant alone, the database could raise the error while it plans the query.
        """
        value_text = self.fill_template(self.to_text, value)
        full_message = build_concatenation(message, self.build_literal(", not "), value_text)
        return self.fill_template(self.raise_error, full_message)

    def build_list_item(self, lists: Node, position: int) -> Node:
        """Return the element of `lists` at `position`, which counts from 0."""
        first_index = sqlglot.Dialect.get_or_raise(self.name).INDEX_OFFSET
        # sqlglot would add the offset to a literal index again, but not to a variable.
        return exp.Bracket(this=lists, expressions=[exp.var(str(first_index + position))])

    def parse_table_name(self, text: str) -> exp.Table:
        """Parse `[[catalog.]schema.]table`, where quotes preserve dots and case in a name."""
        if not isinstance(text, str) or not re.fullmatch(_TABLE_NAME_PATTERN, text):
            raise OptionError(
                f'table must be a name such as houses, sales.houses or "a.b", not {text!r}'
            )
        sqlglot_dialect = sqlglot.Dialect.get_or_raise(self.name)
        parts = []
        for double_quoted, backticked, unquoted in re.findall(_NAME_PART_PATTERN, text):
            if unquoted.isidentifier() and not self.is_case_insensitive:
                identifier = exp.Identifier(this=unquoted, quoted=False)
                name = sqlglot_dialect.normalize_identifier(identifier).name
            else:
                name = double_quoted.replace('""', '"') or backticked or unquoted
            parts.append(build_identifier(name))
        return exp.Table(**dict(zip(("this", "db", "catalog"), reversed(parts), strict=False)))

    @property
    def operators(self) -> dict[str, Callable[..., Node]]:
        """The builder of each operator that a `Term` can name."""
        sqlglot_dialect = sqlglot.Dialect.get_or_raise(self.name)
        # Both operands are floats and no divisor is zero, so the dialect's plain `/` is correct.
        division_flags = {
            "typed": sqlglot_dialect.TYPED_DIVISION,
            "safe": sqlglot_dialect.SAFE_DIVISION,
        }
        return {
            "+": partial(build_binary, exp.Add),
            "-": partial(build_binary, exp.Sub),
            "*": partial(build_binary, exp.Mul),
            "/": partial(build_binary, exp.Div, **division_flags),
            "<": partial(build_binary, exp.LT),
            "<=": partial(build_binary, exp.LTE),
            "=": partial(build_binary, exp.EQ),
            "and": partial(build_binary, exp.And),
            "or": partial(build_binary, exp.Or),
            "where": build_case,
            "fail if": self._build_failure_check,
            "is missing": self._build_is_missing,
            "greater": partial(build_call, "MAX" if self.name == "sqlite" else "GREATEST"),
            "abs": partial(build_call, "ABS"),
            "log": partial(build_call, "LN"),
            "exp": partial(build_call, "EXP"),
            "sqrt": partial(build_call, "SQRT"),
            "floor": partial(build_call, "FLOOR"),
            "window count": lambda x, *keys: build_window(build_call("COUNT", x), keys),
            "window mean": lambda x, *keys: build_window(build_call("AVG", x), keys),
            "window min": lambda x, *keys: build_window(build_call("MIN", x), keys),
            "window max": lambda x, *keys: build_window(build_call("MAX", x), keys),
            "window min rank": lambda x, *keys: build_window(build_call("RANK"), keys, x),
            "window max rank": lambda x, *keys: build_window(build_call("COUNT", x), keys, x),
            "sum": lambda body, lists: build_call("LIST_SUM", build_list_transform(body, lists)),
            "max": lambda body, lists: build_call("LIST_MAX", build_list_transform(body, lists)),
        }

    def _build_failure_check(self, condition: Node, message: Node, x: Node) -> Node:
        return build_case(condition, self.build_failure(message, x), x)

    def _build_is_missing(self, x: Node) -> Node:
        return build_binary(exp.Or, build_is_null(x), self.fill_template(self.is_nan, x))


_DIALECTS = (
    Dialect(
        name="duckdb",
        title="DuckDB",
        raise_error="ERROR(:x)",
        to_epoch_microseconds=(
            f"CAST(CASE WHEN REGEXP_MATCHES(CAST(:x AS TEXT), '{_UTC_OFFSET_PATTERN}')"
            " THEN EPOCH_US(TRY_CAST(CAST(:x AS TEXT) AS TIMESTAMPTZ))"
            " ELSE EPOCH_US(TRY_CAST(CAST(:x AS TEXT) AS TIMESTAMP)) END AS DOUBLE)"
        ),
        is_text="(TYPEOF(:x) = 'VARCHAR' OR TYPEOF(:x) LIKE 'ENUM%')",
        is_float32="TYPEOF(:x) = 'FLOAT'",
        list_length="LEN(:x)",
        supports_nested_updates=True,
        supports_select_replace=True,
        supports_empty_natural_join=False,
    ),
    Dialect(
        name="postgres",
        title="PostgreSQL",
        raise_error="CAST(:x AS DOUBLE PRECISION)",
        to_number=(
            "CASE WHEN CAST(:x AS TEXT) ~ '^(-?[0-9]+[.]?[0-9]*(e[-+]?[0-9]+)?|NaN)$'"
            " THEN CAST(CAST(:x AS TEXT) AS DOUBLE PRECISION) END"
        ),
        to_epoch_microseconds=(
            f"CAST(1000000 * CASE WHEN CAST(:x AS TEXT) ~ '{_UTC_OFFSET_PATTERN}'"
            " THEN EXTRACT(EPOCH FROM CAST(CAST(:x AS TEXT) AS TIMESTAMPTZ))"
            " ELSE EXTRACT(EPOCH FROM CAST(CAST(:x AS TEXT) AS TIMESTAMP)) END"
            " AS DOUBLE PRECISION)"
        ),
        is_nan=":x = 'NaN'",
        is_text="CAST(PG_TYPEOF(:x) AS TEXT) IN ('text', 'character varying', 'character')",
        significant_digits="BTRIM(REPLACE(:x, '.', ''), '+-0')",
        is_float32="CAST(PG_TYPEOF(:x) AS TEXT) = 'real'",
        list_length="CARDINALITY(:x)",
        inlines_subqueries=True,
        is_case_insensitive=False,
        max_select_columns=1600,
    ),
    Dialect(
        name="sqlite",
        title="SQLite",
        raise_error="JSON_TYPE('0', :x)",
        to_number=(
            "CASE WHEN CAST(:x AS REAL) = :x OR CAST(:x AS INTEGER) = :x THEN CAST(:x AS REAL) END"
        ),
        is_text="TYPEOF(:x) = 'text'",
        is_exact_number="(TYPEOF(:x) <> 'real' AND NOT :x LIKE '%e%')",
        to_epoch_microseconds=(
            "STRFTIME('%s', :x) * 1e6 + CASE SUBSTR(:x, 20, 1)"
            " WHEN '.' THEN ROUND(CAST(SUBSTR(:x, 20) AS REAL) * 1e6) ELSE 0 END"
        ),
        is_nan="FALSE",
        inlines_subqueries=True,
        max_select_columns=2000,
    ),
    Dialect(
        name="spark",
        title="Spark",
        raise_error="RAISE_ERROR(:x)",
        is_text="TYPEOF(:x) = 'string'",
        significant_digits="BTRIM(REPLACE(:x, '.', ''), '+-0')",
        is_float32="TYPEOF(:x) = 'float'",
        list_length="SIZE(:x)",
    ),
    Dialect(
        name="bigquery",
        title="BigQuery",
        raise_error="ERROR(:x)",
        is_nan="IS_NAN(:x)",
        supports_select_replace=True,
        supports_empty_natural_join=False,
        max_query_characters=1_024_000,
        max_select_columns=10_000,
    ),
    Dialect(
        name="snowflake",
        title="Snowflake",
        raise_error="CAST(:x AS DOUBLE)",
        is_text="TYPEOF(TO_VARIANT(:x)) = 'VARCHAR'",
        is_nan=":x = 'NaN'",
        supports_select_replace=True,
        is_case_insensitive=False,
    ),
)
DIALECTS = {dialect.name: dialect for dialect in _DIALECTS}


def get_dialect(name: str) -> Dialect:
    """Return the dialect called `name`, in any case, or raise `OptionError`."""
    key = str(name).lower().replace("postgresql", "postgres")
    if key not in DIALECTS:
        suggestion = format_suggestion(key, DIALECTS) or f"; the dialects are {', '.join(DIALECTS)}"
        raise OptionError(f"there is no dialect {name!r}{suggestion}")
    return DIALECTS[key]
