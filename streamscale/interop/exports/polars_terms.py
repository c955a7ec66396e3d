"""Translates terms to polars expressions."""

import operator
from collections.abc import Callable
from typing import Any

import polars as pl

from streamscale.columnar.polars import divide_exactly
from streamscale.interop.exports.expressions import (
    Term,
    Translator,
    plan_stages,
    sort_topologically,
)


def build_failure_check(condition: pl.Expr, message: pl.Expr, result: pl.Expr) -> pl.Expr:
    """Return an expression that is `result`, and fails with `message` where `condition` is true.

    A polars expression cannot raise an error, except that a failed cast shows its input.
    """
    return pl.coalesce(pl.when(condition).then(message).cast(pl.Int32), result)


_OPERATORS: dict[str, Callable[..., pl.Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide_exactly,
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "where": lambda condition, if_true, if_false: (
        pl.when(condition).then(if_true).otherwise(if_false)
    ),
    "fail if": build_failure_check,
    "inexact": lambda x: x,
    "is missing": lambda x: x.is_nan().fill_null(True),
    "abs": pl.Expr.abs,
    "floor": pl.Expr.floor,
    "log": pl.Expr.log,
    "exp": pl.Expr.exp,
    "sqrt": pl.Expr.sqrt,
    "sum": lambda element, _: element.sum(),
    "max": lambda element, _: element.max(),
    # A window cannot read the fields of a stage, so the caller puts one `over` around the result.
    "window count": lambda x: x.count().cast(pl.Float64),
    "window mean": pl.Expr.mean,
    "window min": pl.Expr.min,
    "window max": pl.Expr.max,
    "window min rank": lambda x: x.rank("min").cast(pl.Float64),
    "window max rank": lambda x: x.rank("max").cast(pl.Float64),
}


def _build_literal(value: Any) -> pl.Expr:
    return pl.lit(value, pl.Float64 if isinstance(value, float) else None)


def translate_inline(result: Term) -> pl.Expr:
    """Return one expression for `result`, which repeats its common subexpressions."""
    expression: pl.Expr = Translator(_OPERATORS, _build_literal).translate_term(result)
    return expression


def translate_in_stages(result: Term) -> pl.Expr:
    """Return an expression for `result` that computes each common subexpression once.

    An expression can name its parts only as the fields of a struct, so each stage adds fields.
    """
    stages = plan_stages([result])
    if not stages:
        return translate_inline(result)

    translator = Translator(_OPERATORS, _build_literal)

    def build_fields(stage_index: int, terms: list[Term]) -> dict[str, Any]:
        """Return `terms` as named fields, to which their later translations then refer."""
        term_by_name = {f"{stage_index}_{index}": term for index, term in enumerate(terms)}
        fields = {name: translator.translate_term(term) for name, term in term_by_name.items()}
        translator.translations |= {term: pl.field(name) for name, term in term_by_name.items()}
        return fields

    inputs = [term for term in sort_topologically([result]) if not term.arguments]
    fields = build_fields(0, inputs)
    struct: pl.Expr = pl.struct(**fields)
    for stage_index, terms in enumerate([*stages, [result]], 1):
        fields = build_fields(stage_index, terms)
        struct = struct.struct.with_fields(**fields)
    (result_name,) = fields
    return struct.struct.field(result_name)
