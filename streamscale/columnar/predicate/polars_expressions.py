"""The parts of a condition that polars evaluates: SQL functions, arithmetic, and expressions."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property

import polars as pl
import pyarrow as pa
from polars import selectors

from streamscale.columnar import numbers
from streamscale.columnar.polars import to_polars_frame, validate_polars_after_fork
from streamscale.columnar.predicate.operands import (
    EQUALITY_OPERATORS,
    MIRRORED_OPERATORS,
    OPERATORS,
    Category,
    Literal,
    Operand,
    Vector,
    validate_categories,
)
from streamscale.columnar.predicate.text import validate_text_order
from streamscale.columnar.predicate.tokens import make_syntax_error
from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import get_first_line

type Comparison = tuple[str, pl.Expr, pl.Expr]

_BETWEEN_OPERATORS = {
    "both": (">=", "<="),
    "left": (">=", "<"),
    "right": (">", "<="),
    "none": (">", "<"),
}


@fast_dataclass(eq=False)
class PolarsExpression:
    expression: pl.Expr
    is_sql: bool = False
    """In SQL text NaN is null and narrow integers do not wrap. An expression has polars' rules."""

    @classmethod
    def from_sql(cls, sql: str) -> PolarsExpression:
        try:
            expression = pl.sql_expr(sql)
        except pl.exceptions.PolarsError as error:
            raise make_syntax_error(get_first_line(error)) from error
        # polars takes a trailing word for an alias, so `x > 10k` would mean `x > 10`.
        alias = expression.meta.output_name(raise_if_undetermined=False) or ""
        has_alias = not expression.meta.undo_aliases().meta.eq(expression)
        if has_alias and sql.endswith(alias) and not sql.endswith(f".{alias}"):
            raise make_syntax_error(f"{alias!r} is unexpected at the end of {sql!r}")
        return cls(expression, is_sql=True)

    @cached_property
    def column_names(self) -> list[str]:
        if self.expression.meta.has_multiple_outputs():
            raise OptionError("where must name the columns that it tests")
        return list(dict.fromkeys(self.expression.meta.root_names()))

    def evaluate_batch(self, batch: pa.RecordBatch) -> pa.Array:
        validate_polars_after_fork()
        with _translate_polars_errors():
            frame = self._to_frame(batch)
            self._validate_row_wise(frame.schema)
            for operator, left, right in self._comparisons:
                _validate_comparison(operator, left, right, frame)
            return _compute_array(self.expression, frame)

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return list(_find_comparisons(self.expression))

    def _to_frame(self, batch: pa.RecordBatch) -> pl.DataFrame:
        if not self.column_names:
            return pl.DataFrame(height=batch.num_rows)
        frame = to_polars_frame(batch.select(self.column_names))
        if not self.is_sql:
            return frame
        return frame.with_columns(
            selectors.float().fill_nan(None),
            selectors.categorical().cast(pl.String),
            (selectors.integer() - selectors.by_dtype(pl.UInt64)).cast(pl.Int64),
            selectors.by_dtype(pl.UInt64).cast(pl.Int128),
        )

    def _validate_row_wise(self, schema: pl.Schema) -> None:
        """Reject a mean or a row number, which would be that of a batch and not of the dataset."""
        meta = self.expression.meta
        is_length_preserving = not self.column_names or meta.is_length_preserving(schema=schema)
        if not (is_length_preserving and meta.is_row_separable(schema=schema)):
            raise OptionError(
                "where must judge each row by that row alone; for anything else, "
                "filter a polars LazyFrame and fit on that"
            )


def compare_in_polars(operator: str, left: Vector, right: Vector) -> pa.Array:
    """Compare binary or nested values."""
    batch = pa.record_batch([left.array, right.array], ["left", "right"])
    return PolarsExpression(OPERATORS[operator](pl.col("left"), pl.col("right"))).evaluate_batch(
        batch
    )


@contextmanager
def _translate_polars_errors() -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise OptionError(f"where cannot be applied: {get_first_line(error)}") from error


def _compute_array(expression: pl.Expr, frame: pl.DataFrame) -> pa.Array:
    # Unlike `select`, `with_columns` broadcasts a constant to the height of the frame.
    series = frame.with_columns(result=expression)["result"]
    if series.dtype in (pl.Int128, pl.UInt128):  # Arrow has no such type
        series = series.cast(pl.Decimal(38, 0))
    return numbers.decode_dictionary(series.rechunk().to_arrow())


def _find_comparisons(expression: pl.Expr) -> Iterator[Comparison]:
    """Yield each comparison in the tree. polars exposes a node's inputs, but not its operator."""
    inputs = expression.meta.pop()[::-1]
    if len(inputs) == 2:
        for operator, build in OPERATORS.items():
            if expression.meta.eq(build(*inputs)):
                yield operator, inputs[0], inputs[1]
        if any(map(expression.meta.eq, [pl.Expr.eq_missing(*inputs), pl.Expr.ne_missing(*inputs)])):
            yield "=", inputs[0], inputs[1]
    elif len(inputs) == 3:
        subject, lower, upper = inputs
        for closed, (lower_operator, upper_operator) in _BETWEEN_OPERATORS.items():
            if expression.meta.eq(subject.is_between(lower, upper, closed)):  # type: ignore[arg-type]
                yield lower_operator, subject, lower
                yield upper_operator, subject, upper
    for child in inputs:
        yield from _find_comparisons(child)


def _validate_comparison(operator: str, left: pl.Expr, right: pl.Expr, frame: pl.DataFrame) -> None:
    """Apply the type rules of SQL text to a comparison that polars will evaluate."""
    if left.meta.is_literal():
        if not right.meta.is_literal():
            _validate_comparison(MIRRORED_OPERATORS[operator], right, left, frame)
        return
    try:
        left_operand = _compute_vector(left, frame.clear())
        right_operand = _compute_operand(right, frame.clear())
    except pl.exceptions.PolarsError:
        return  # the operands exist only in a nested scope, such as that of `list.eval`
    categories = {left_operand.category, right_operand.category}
    if Category.OTHER in categories:
        return
    validate_categories(left_operand, right_operand)
    if categories != {Category.TEXT} or operator in EQUALITY_OPERATORS:
        return
    is_enum = isinstance(frame.clear().select(left).to_series().dtype, pl.Enum)
    if not is_enum:
        validate_text_order(operator, _compute_vector(left, frame), _compute_operand(right, frame))


def _compute_operand(expression: pl.Expr, frame: pl.DataFrame) -> Operand:
    if expression.meta.is_literal():
        match pl.select(expression).to_series().to_list():
            case [bool(value)]:
                return Literal(repr(value), Category.BOOLEAN, value)
            case [int(value)]:
                return Literal(repr(value), Category.NUMBER, Fraction(value))
            case [str(value)]:
                return Literal(repr(value), Category.TEXT, value)
    return _compute_vector(expression, frame)


def _compute_vector(expression: pl.Expr, frame: pl.DataFrame) -> Vector:
    description = expression.meta.output_name() if expression.meta.is_column() else str(expression)
    return Vector(description, _compute_array(expression, frame))
