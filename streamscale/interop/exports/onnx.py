"""Exports a scaler as an ONNX graph of standard operators, from one matrix to another."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamscale.errors import OptionError, require_extra
from streamscale.interop.exports.expressions import (
    Term,
    Translator,
    select_where,
    sort_topologically,
    wrap_expression,
)
from streamscale.interop.exports.formulas import apply_step
from streamscale.interop.exports.indicators import build_indicator_plans, list_source_indices
from streamscale.interop.exports.matrices import (
    MatrixPart,
    compute_original_order,
    partition_matrix,
)
from streamscale.interop.exports.numerics import is_in
from streamscale.interop.exports.scope import select_export_columns, validate_matrix_export
from streamscale.model.array_types import Floats
from streamscale.model.model import Model
from streamscale.model.plan import RAGGED, Plan, get_float_dtype
from streamscale.options.fields import parse_options
from streamscale.options.transform import ExportOptions, TransformOptions
from streamscale.options.value_types import parse_float_type
from streamscale.transform.transformer import Transformer
from streamscale.version import __version__

with require_extra("onnx"):
    from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

# These versions are old enough for the runtimes that are in service.
_OPSET_VERSION = 17
_IR_VERSION = 8
_TENSOR_NAMES = ("features", "scaled")  # the input and the output; an inverse swaps them
_TENSOR_TYPES = {
    "float16": TensorProto.FLOAT16,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
    "int64": TensorProto.INT64,
}
_OP_TYPE_BY_OPERATOR = {
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "<": "Less",
    "<=": "LessOrEqual",
    "=": "Equal",
    "and": "And",
    "or": "Or",
    "where": "Where",
    "abs": "Abs",
    "floor": "Floor",
    "log": "Log",
    "exp": "Exp",
    "sqrt": "Sqrt",
}


def to_onnx(model: Model, *, input_type: Any = None, **options: Any) -> ModelProto:
    """Return a graph that takes a matrix of `input_type`. `options` are of `ExportOptions`."""
    (export_options,) = parse_options(options, ExportOptions)
    inverse = export_options.inverse
    columns = select_export_columns(model, export_options, features_only=True)
    validate_matrix_export("ONNX", model, columns)
    plans = [column.plan for column in columns]
    transformer = Transformer(model, export_options, inverse=inverse, features_only=True)
    output_dtype = transformer.matrix_dtype.name
    if input_type is not None:
        input_dtype = _parse_input_type(input_type)
    elif inverse:
        selection = TransformOptions(export_options.columns, export_options.exclude)
        input_dtype = Transformer(model, selection, features_only=True).matrix_dtype.name
    else:
        input_dtype = _get_training_dtype(plans)

    input_name, output_name = reversed(_TENSOR_NAMES) if inverse else _TENSOR_NAMES
    graph = _GraphBuilder(input_name, output_name)
    result = _transform_matrix(graph, plans, input_dtype, output_dtype)
    indicator_plans = list(build_indicator_plans(columns, export_options).values())
    if indicator_plans:
        indicators = _build_indicators(graph, plans, indicator_plans, input_dtype, output_dtype)
        result = graph.call_operator("Concat", result, indicators, axis=1)

    input_width: int | str = sum(plan.width for plan in plans)
    output_width: int | str = sum(plan.width for plan in (*plans, *indicator_plans))
    if plans[0].shape == RAGGED:
        input_width = "width"
        output_width = "output_width" if indicator_plans else "width"
    onnx_model = graph.build_model(result, input_dtype, output_dtype, input_width, output_width)
    column_names = json.dumps([plan.name for plan in plans])
    helper.set_model_props(onnx_model, {"columns": column_names, "scaler": model.identity})
    return onnx_model


def _get_training_dtype(plans: Sequence[Plan]) -> str:
    """Return float32 if all scaled columns had that type, and otherwise float64."""
    dtypes = {get_float_dtype(plan.dtype) for plan in plans if not plan.keeps_dtype}
    return "float32" if dtypes == {"float32"} else "float64"


def _parse_input_type(input_type: Any) -> str:
    try:
        return parse_float_type(input_type)
    except ValueError:
        raise OptionError(
            f"input_type must be float16, float32 or float64, not {input_type!r}"
        ) from None


def _transform_matrix(
    graph: _GraphBuilder, plans: Sequence[Plan], input_dtype: str, output_dtype: str
) -> Term:
    """Return the term for the output matrix. More columns with the same steps add no nodes."""
    parts = partition_matrix(plans)
    matrix = graph.cast_tensor(wrap_expression(graph.input_name), "float64")
    if len(parts) == 1:
        return _transform_part(graph, matrix, parts[0], input_dtype, output_dtype)

    results = []
    for part in parts:
        x = graph.call_operator("Gather", matrix, np.array(part.indices), axis=1)
        results.append(_transform_part(graph, x, part, input_dtype, output_dtype))
    concatenated = graph.call_operator("Concat", *results, axis=1)
    return graph.call_operator("Gather", concatenated, compute_original_order(parts), axis=1)


def _build_indicators(
    graph: _GraphBuilder,
    plans: Sequence[Plan],
    indicator_plans: list[Plan],
    input_dtype: str,
    output_dtype: str,
) -> Term:
    """Return the term for the matrix of `indicator_plans`, for an input that holds `plans`."""
    part = MatrixPart(indicator_plans, list_source_indices(plans, indicator_plans))
    x = graph.cast_tensor(wrap_expression(graph.input_name), "float64")
    if len(indicator_plans) < len(plans):
        x = graph.call_operator("Gather", x, np.array(part.indices), axis=1)
    return _transform_part(graph, x, part, input_dtype, output_dtype)


def _transform_part(
    graph: _GraphBuilder, x: Term, part: MatrixPart, input_dtype: str, output_dtype: str
) -> Term:
    """Return the results for `x`, the float64 matrix of the columns of `part`."""
    sentinel_rows = part.build_sentinel_rows(input_dtype)
    if sentinel_rows.size:
        x = select_where(is_in(x, map(graph.create_row, sentinel_rows)), None, x)

    lookup = part.build_lookup(graph.create_row, graph.gather_entry, folds_constants=True)
    for step in part.steps:
        x = apply_step(x, step, lookup)

    # A column whose type is narrower than the matrix's is rounded to its own type first.
    for dtype in ("float16", "float32"):
        has_dtype = np.array([plan.output_dtype == dtype for plan in part.plan_by_position])
        if dtype != output_dtype and has_dtype.any():
            rounded = graph.cast_tensor(graph.cast_tensor(x, dtype), "float64")
            x = select_where(graph.create_row(has_dtype), rounded, x)
    return graph.cast_tensor(x, output_dtype)


class _GraphBuilder:
    """Translates terms to nodes. The translation of a term is the name of its output tensor."""

    def __init__(self, input_name: str, output_name: str) -> None:
        self.input_name = input_name
        self._output_name = output_name
        self._nodes: list[NodeProto] = []
        self._constants: dict[object, TensorProto] = {}

    def call_operator(self, op_type: str, *inputs: Any, **attributes: Any) -> Term:
        return Term(partial(self._add_node, op_type, **attributes), *inputs)

    def cast_tensor(self, x: Term, dtype: str) -> Term:
        return self.call_operator("Cast", x, to=_TENSOR_TYPES[dtype])

    def gather_entry(self, table: Floats, index: Term) -> Term:
        return self.call_operator("Gather", table, self.cast_tensor(index, "int64"))

    def create_row(self, values: Any) -> Term:
        """Return a constant with an entry for each column, which is broadcast over the rows."""
        return Term(partial(self._add_constant, values))

    def build_model(
        self,
        result: Term,
        input_dtype: str,
        output_dtype: str,
        input_width: int | str,
        output_width: int | str,
    ) -> ModelProto:
        """Return the model whose output is `result`. A width that is a string is variable."""
        translator = Translator(self._build_operators(), self._translate_constant)
        for term in sort_topologically([result]):
            translator.translate_term(term)
        self._nodes[-1].output[0] = self._output_name
        input_names = {name for node in self._nodes for name in node.input}
        graph = helper.make_graph(
            self._nodes,
            "scaler",
            [
                helper.make_tensor_value_info(
                    self.input_name, _TENSOR_TYPES[input_dtype], ["rows", input_width]
                )
            ],
            [
                helper.make_tensor_value_info(
                    self._output_name, _TENSOR_TYPES[output_dtype], ["rows", output_width]
                )
            ],
            [constant for constant in self._constants.values() if constant.name in input_names],
        )
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
            ir_version=_IR_VERSION,
            producer_name="streamscale",
            producer_version=__version__,
        )

    def _build_operators(self) -> dict[str, Callable[..., str]]:
        add_node = self._add_node
        operators: dict[str, Callable[..., str]] = {
            operator: partial(add_node, op_type)
            for operator, op_type in _OP_TYPE_BY_OPERATOR.items()
        }
        operators["max"] = lambda x, _: add_node("ReduceMax", x, axes=[1])
        operators["sum"] = lambda x, _: add_node("ReduceSum", x, self._add_constant([1]))
        operators["is missing"] = lambda x: add_node("Not", add_node("Equal", x, x))
        operators["fail if"] = self._add_failure_check
        return operators

    def _translate_constant(self, value: Any) -> str:
        """Return the name of a tensor for `value`. A string is an error message, and is kept."""
        return value if isinstance(value, str) else self._add_constant(value)

    def _add_failure_check(self, condition: str, message: str, x: str) -> str:
        """Add nodes that return `x`, and fail with `message` where `condition` is true.

        ONNX has no operator that raises. An index out of bounds is an error, in which the runtime
        shows the node's name. A runtime that does not check indices returns NaN.
        """
        index = self._add_node("Cast", condition, to=TensorProto.INT64)
        zeros = self._add_node("Gather", self._add_constant([0.0]), index)
        self._nodes[-1].name += f": {message}"
        nan_on_failure = self._add_node("Where", condition, self._add_constant(None), x)
        return self._add_node("Add", nan_on_failure, zeros)

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = f"scaler_{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _add_constant(self, value: Any) -> str:
        """Return the name of an initializer for `value`. A tensor has no null, so None is NaN."""
        array = np.asarray(np.nan if value is None else value)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"scaler_constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(array, name)
        return self._constants[key].name
