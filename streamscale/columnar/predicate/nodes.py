"""The syntax tree of a condition, and its evaluation in SQL's three-valued logic."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.numbers import pack_booleans, unpack_booleans
from streamscale.columnar.predicate.comparisons import compare_operands, find_in_set
from streamscale.columnar.predicate.operands import Category, Literal, Operand, Vector, find_valid
from streamscale.errors import OptionError

if TYPE_CHECKING:
    from streamscale.columnar.predicate.polars_expressions import PolarsExpression


class Column(NamedTuple):
    sql: str
    name: str


class Computed(NamedTuple):
    """An operand that polars computes, such as a function call or arithmetic."""

    sql: str
    expression: PolarsExpression
    conditions: Mapping[str, Node]
    """The conditions nested in it, by the names of the columns that replace them."""


class Operation(NamedTuple):
    sql: str
    operator: str
    """A comparison operator, AND, OR, NOT, IN, IS NULL or IS TRUE."""
    operands: Sequence[Node]


type Node = Column | Literal | Computed | Operation


def iter_column_names(node: Node) -> Iterator[str]:
    match node:
        case Column():
            yield node.name
        case Computed():
            for name in node.expression.column_names:
                yield from iter_column_names(node.conditions.get(name, Column(name, name)))
        case Operation():
            for operand in node.operands:
                yield from iter_column_names(operand)


def evaluate_condition(node: Node, batch: pa.RecordBatch) -> pa.Array:
    """Return a boolean array. Raise OptionError if `node` has another type."""
    operand = _evaluate_vector(node, batch)
    if operand.category not in (Category.BOOLEAN, Category.NULL):
        raise OptionError(
            f"where must be true or false for each row, but {operand.sql} is {operand.category}; "
            "compare it with a value"
        )
    return operand.array


def _evaluate_vector(node: Node, batch: pa.RecordBatch) -> Vector:
    operand = _evaluate_operand(node, batch)
    if isinstance(operand, Literal):
        return operand.to_vector(batch.num_rows)
    return operand


def _evaluate_operand(node: Node, batch: pa.RecordBatch) -> Operand:
    match node:
        case Literal():
            return node
        case Column():
            return Vector(node.sql, numbers.decode_dictionary(batch.column(node.name)))
        case Computed():
            for name, condition in node.conditions.items():
                batch = batch.append_column(name, evaluate_condition(condition, batch))
            is_constant = not node.expression.column_names
            return Vector(node.sql, node.expression.evaluate_batch(batch), is_constant)
        case Operation():
            return Vector(node.sql, _evaluate_operation(node, batch))


def _evaluate_operation(node: Operation, batch: pa.RecordBatch) -> pa.Array:
    match node.operator:
        case "AND":
            return _invert_booleans(
                _combine_or([_invert_booleans(array) for array in _evaluate_all(node, batch)])
            )
        case "OR":
            return _combine_or(_evaluate_all(node, batch))
        case "NOT":
            return _invert_booleans(evaluate_condition(node.operands[0], batch))
        case "IS TRUE":
            return pack_booleans(unpack_booleans(evaluate_condition(node.operands[0], batch)))
        case "IS NULL":
            valid = find_valid(_evaluate_vector(node.operands[0], batch).array)
            return pack_booleans(np.zeros(batch.num_rows, bool) if valid is None else ~valid)

    left, *others = (_evaluate_operand(operand, batch) for operand in node.operands)
    if node.operator != "IN":
        return compare_operands(node.operator, left, others[0], batch.num_rows)
    if (matches := find_in_set(left, others)) is not None:
        return matches
    return _combine_or([compare_operands("=", left, item, batch.num_rows) for item in others])


def _evaluate_all(node: Operation, batch: pa.RecordBatch) -> list[pa.Array]:
    return [evaluate_condition(operand, batch) for operand in node.operands]


def _invert_booleans(array: pa.Array) -> pa.Array:
    return pack_booleans(~unpack_booleans(array), find_valid(array))


def _combine_or(arrays: Sequence[pa.Array]) -> pa.Array:
    """Return true where any array is true, and otherwise null where any is null."""
    is_true = unpack_booleans(arrays[0])
    for array in arrays[1:]:
        is_true |= unpack_booleans(array)
    valid = find_valid(*arrays)
    return pack_booleans(is_true, None if valid is None else valid | is_true)
