"""Builders of sqlglot expressions that are the same in every dialect."""

import math
from collections.abc import Sequence
from typing import Any

from sqlglot import exp

Node = Any
"""A sqlglot expression. Trees share nodes, so a node must not be modified once it is built."""

ELEMENT_NAME = "_element"
"""The parameter of the lambda in `build_list_transform`."""

_PRECEDENCE = {
    exp.Or: 1,
    exp.And: 2,
    exp.LT: 3,
    exp.LTE: 3,
    exp.EQ: 3,
    exp.Add: 4,
    exp.Sub: 4,
    exp.Mul: 5,
    exp.Div: 5,
}


def build_identifier(name: str) -> Node:
    return exp.Identifier(this=name, quoted=True)


def build_column(table: str, name: str) -> Node:
    """Return `table.name`. SQLite would take the unqualified name of an absent column as text."""
    return exp.Column(this=build_identifier(name), table=exp.to_identifier(table))


def build_alias(value: Node, name: str) -> Node:
    return exp.Alias(this=value, alias=build_identifier(name))


def build_call(function_name: str, *arguments: Node) -> Node:
    """Return a function call that sqlglot will not translate."""
    return exp.Anonymous(this=function_name, expressions=list(arguments))


def build_float_cast(value: Node, dtype: str) -> Node:
    """Return `value` cast to `dtype`, which is "float32" or "float64"."""
    sql_type = "FLOAT" if dtype == "float32" else "DOUBLE"
    return exp.Cast(this=value, to=exp.DataType.build(sql_type))


def wrap_operand(value: Node) -> Node:
    """Return `value`, in parentheses if it is a binary operation."""
    return exp.Paren(this=value) if type(value) in _PRECEDENCE else value


def build_is_null(value: Node) -> Node:
    return exp.Is(this=wrap_operand(value), expression=exp.Null())


def build_binary(node_type: Any, left: Node, right: Node, **flags: bool) -> Node:
    """Return a binary operation, with the parentheses that keep the order of float arithmetic."""
    precedence = _PRECEDENCE[node_type]
    if _PRECEDENCE.get(type(left), math.inf) < precedence:
        left = exp.Paren(this=left)
    if _PRECEDENCE.get(type(right), math.inf) <= precedence:
        right = exp.Paren(this=right)
    return node_type(this=left, expression=right, **flags)


def build_concatenation(first: Node, *others: Node) -> Node:
    """Return the strings joined by `||`."""
    result = first
    for other in others:
        result = exp.DPipe(this=result, expression=other)
    return result


def build_case(condition: Node, if_true: Node, if_false: Node) -> Node:
    """Return a CASE. If `if_false` is a CASE too, its branches are merged instead of nested."""
    branch = exp.If(this=condition, true=if_true)
    if isinstance(if_false, exp.Case) and not if_false.this:
        return exp.Case(ifs=[branch, *if_false.args["ifs"]], default=if_false.args.get("default"))
    return exp.Case(ifs=[branch], default=if_false)


def build_window(function: Node, keys: Sequence[Node], order_key: Node = None) -> Node:
    """Return `function` over the rows with the same `keys`, up to and including `order_key`."""
    order = None
    if order_key is not None:
        order = exp.Order(expressions=[exp.Ordered(this=order_key, nulls_first=False)])
    window = exp.Window(this=function, partition_by=list(keys), order=order)
    return build_float_cast(window, "float64")


def build_list_transform(body: Node, lists: Node) -> Node:
    """Return the list of `body` for each element of `lists`, which `body` calls `ELEMENT_NAME`."""
    function = exp.Lambda(this=body, expressions=[exp.to_identifier(ELEMENT_NAME)], colon=True)
    return build_call("LIST_TRANSFORM", lists, function)
