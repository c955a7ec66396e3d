"""`where`: parsed once, type-checked against a schema, and evaluated on batches."""

from collections.abc import Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyarrow import types

from streamscale.columnar.numbers import Mask, unpack_booleans
from streamscale.columnar.predicate.nodes import (
    Computed,
    Node,
    evaluate_condition,
    iter_column_names,
)
from streamscale.columnar.predicate.operands import Category, get_category
from streamscale.columnar.predicate.parser import parse_condition
from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.schema import unify_types


@fast_dataclass(eq=False)
class Predicate:
    where: Any
    """SQL text or a polars expression."""
    column_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The dataset's type of each tested column, once the predicate is bound."""

    @classmethod
    def from_where(cls, where: Any) -> Predicate:
        """Return `where` if it is a predicate already, and an unbound predicate otherwise."""
        return where if isinstance(where, Predicate) else cls(where)

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        names = tuple(dict.fromkeys(iter_column_names(self._root)))
        if not names:
            raise OptionError("where must name the columns that it tests")
        return names

    def bind_types(self, column_types: Mapping[str, pa.DataType]) -> Predicate:
        """Return the predicate for a dataset. Raise OptionError if operand types do not match."""
        bound = replace(self, column_types=column_types)
        # Evaluating zero rows applies every type rule, so no separate checker can disagree.
        empty_arrays = [pa.nulls(0) for _ in self.column_names]
        bound.evaluate_batch(pa.RecordBatch.from_arrays(empty_arrays, self.column_names))
        return bound

    def evaluate_batch(self, batch: pa.RecordBatch) -> Mask:
        """Return whether the condition is true for each row. Null counts as false."""
        arrays = []
        for name in self.column_names:
            array = batch.column(name)
            arrays.append(conform_array(name, array, self.column_types.get(name, array.type)))
        batch = pa.RecordBatch.from_arrays(arrays, self.column_names)
        return unpack_booleans(evaluate_condition(self._root, batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return Predicate, (self.where, self.column_types)

    @cached_property
    def _root(self) -> Node:
        if isinstance(self.where, str):
            return parse_condition(self.where)
        from streamscale.columnar.predicate.polars_expressions import PolarsExpression

        return Computed(str(self.where), PolarsExpression(self.where), {})


def conform_array(name: str, array: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Convert one file's column to the dataset's `dtype`, unless that changes no value.

    A column that the file lacks has the null type, and a partition key may be text.
    """
    if types.is_dictionary(dtype):
        dtype = dtype.value_type
    if types.is_null(array.type):
        return pa.nulls(len(array), dtype)
    is_text = get_category(array.type) is Category.TEXT
    expects_text = get_category(dtype) is Category.TEXT
    if is_text and not expects_text:
        from streamscale.columnar.predicate.text import parse_partition_values

        return parse_partition_values(name, array, dtype)
    is_widened = types.is_floating(dtype) or (expects_text and not is_text)
    if is_widened and array.type != dtype and unify_types(dtype, array.type) == dtype:
        return array.cast(dtype, safe=False)
    return array
