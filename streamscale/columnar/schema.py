"""An Arrow schema, with a classification of each field by whether and how it can be scaled."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import field
from functools import cache
from typing import Any

import pyarrow as pa
from pyarrow import types

from streamscale.columnar.declared_types import (
    CATEGORICAL,
    PANDAS_INDEX,
    DeclaredType,
    parse_declared_types,
)
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.plan import BOOLEAN_DTYPE, NULL_DTYPE

type Path = tuple[str, ...]

_LIST_SKIP_REASON = "a list of numbers; name it to scale it"
_STRUCT_FIELD = DeclaredType("a struct's field")
_FLOAT_NAMES_BY_TYPE_ID = {
    pa.float16().id: "float16",
    pa.float32().id: "float32",
    pa.float64().id: "float64",
}
# Each description of a non-numeric column, with a pattern for the start of its type's name.
_NON_NUMERIC_TYPE_PATTERNS = {
    "text": "string|large_string|string_view",
    "binary": "binary|large_binary|binary_view|fixed_size_binary",
    "boolean": "bool",
    "a date or time": "date|time",
    "a duration": "duration|month_day_nano_interval",
    "a struct": "struct",
    "a map": "map",
    "a tensor with permuted axes": "extension<arrow.fixed_shape_tensor",
    "a list": "list|large_list|fixed_size_list",
}


@fast_dataclass(slots=True)
class Field:
    """A column, or a field within a struct column."""

    path: Path
    """The column's name, followed by the names of nested struct fields."""
    type_name: str | None
    """The type of its numbers, such as "int32", or None if it cannot be scaled."""
    is_list: bool = False
    list_size: int | None = None
    """The length of its innermost lists, if their type fixes it."""
    skip_reason: str | None = None
    """A description of a field that is not scaled by default; None for plain numbers."""
    is_nested: bool = False
    """Whether it is a tensor or a list of lists, whose innermost lists are its vectors."""

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers. Booleans can be scaled too, but only if they are named."""
        return self.type_name not in (None, BOOLEAN_DTYPE)

    @property
    def needs_exact_name(self) -> bool:
        """Whether a glob skips it. Globs match lists and struct fields, but not labels."""
        return self.skip_reason not in (None, _STRUCT_FIELD.description, _LIST_SKIP_REASON)


@fast_dataclass(eq=False)
class Schema:
    arrow: pa.Schema
    fields: dict[str, Field]
    """All columns by name, and all struct fields by dotted name."""
    duplicate_names: frozenset[str] = field(default_factory=frozenset)
    """The names that several columns share."""

    @classmethod
    def from_arrow(cls, arrow: pa.Schema, unconverted: Mapping[str, str] | None = None) -> Schema:
        """Classify the fields of `arrow`.

        `unconverted` has the skip reason of each further column that was not converted to Arrow.
        """
        declared_types = parse_declared_types(arrow.metadata or {})
        fields: dict[str, Field] = {}
        duplicate_names = set()
        non_numeric_columns = []
        for column in arrow:
            name = column.name
            path = (name,)
            if name.startswith("__index_level_"):
                declared_types[path] = PANDAS_INDEX
            if name in fields:
                duplicate_names.add(name)
            column_field = _classify_field(column, path, declared_types.get(path))
            if name not in fields or column_field.type_name:
                fields[name] = column_field
            if not column_field.type_name:
                non_numeric_columns.append(column)

        # A column named `a.b` takes precedence over the field `b` of a struct `a`.
        for column in non_numeric_columns:
            for child in _iter_struct_fields(column, (column.name,), declared_types):
                fields.setdefault(".".join(child.path), child)
        for name, skip_reason in (unconverted or {}).items():
            fields[name] = Field((name,), None, skip_reason=skip_reason)
        return cls(arrow, fields, frozenset(duplicate_names))

    def __getstate__(self) -> dict[str, Any]:
        # pyarrow's own pickling renames the item field of a fixed-size list.
        return vars(self) | {"arrow": self.arrow.serialize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, arrow=pa.ipc.read_schema(state["arrow"]))


def get_numeric_type_name(arrow_type: pa.DataType) -> str | None:
    """Return a name such as "float32" for a numeric, boolean or null type, or else None."""
    if name := _FLOAT_NAMES_BY_TYPE_ID.get(arrow_type.id):
        return name
    if types.is_dictionary(arrow_type):
        return get_numeric_type_name(arrow_type.value_type)
    if types.is_integer(arrow_type) or types.is_decimal(arrow_type) or arrow_type == pa.bool_():
        return str(arrow_type)
    if types.is_null(arrow_type):
        return NULL_DTYPE
    return None


@cache
def parse_arrow_type(type_name: str) -> pa.DataType:
    """Return the type for a name from `get_numeric_type_name`, such as "decimal128(9, 2)"."""
    if type_name == BOOLEAN_DTYPE:
        return pa.bool_()
    factory_name, _, argument_text = type_name.rstrip(")").partition("(")
    arguments = [int(number) for number in argument_text.split(",") if number]
    return getattr(pa, factory_name)(*arguments)


def is_list(arrow_type: pa.DataType) -> bool:
    return bool(
        types.is_list(arrow_type)
        or types.is_large_list(arrow_type)
        or types.is_fixed_size_list(arrow_type)
    )


def is_tensor(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.FixedShapeTensorType)


def _classify_field(column: pa.Field, path: Path, declared_type: DeclaredType | None) -> Field:
    arrow_type = column.type
    skip_reason = declared_type.description if declared_type else None
    if b"ARROW:extension:name" in (column.metadata or ()):
        return Field(path, None, skip_reason="an extension type")
    if declared_type and not declared_type.is_scalable:
        return Field(path, None, skip_reason=skip_reason)

    if type_name := get_numeric_type_name(arrow_type):
        if type_name == BOOLEAN_DTYPE and declared_type is not PANDAS_INDEX:
            skip_reason = _describe_non_numeric_type(arrow_type)
        if skip_reason is None and types.is_dictionary(arrow_type):
            skip_reason = CATEGORICAL.description
        return Field(path, type_name, skip_reason=skip_reason)

    vector_type = _get_vector_type(arrow_type)
    if is_list(vector_type) and (type_name := get_numeric_type_name(vector_type.value_type)):
        if type_name == BOOLEAN_DTYPE:
            skip_reason = _describe_non_numeric_type(arrow_type)
        elif declared_type in (None, _STRUCT_FIELD):
            skip_reason = _LIST_SKIP_REASON
        return Field(
            path,
            type_name,
            is_list=True,
            list_size=getattr(vector_type, "list_size", None),
            skip_reason=skip_reason,
            is_nested=vector_type is not arrow_type,
        )

    if declared_type is not PANDAS_INDEX:
        skip_reason = _describe_non_numeric_type(arrow_type)
    return Field(path, None, skip_reason=skip_reason)


def _get_vector_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the innermost list type of a tensor or nested list, and otherwise `arrow_type`."""
    if is_tensor(arrow_type) and arrow_type.shape and min(arrow_type.shape) > 0:
        permutation = arrow_type.permutation
        if permutation and permutation[-1] != len(arrow_type.shape) - 1:
            return arrow_type  # another axis is stored innermost, so vectors are not contiguous
        return pa.list_(arrow_type.value_type, arrow_type.shape[-1])
    if is_list(arrow_type) and is_list(arrow_type.value_type):
        return _get_vector_type(arrow_type.value_type)
    return arrow_type


def _describe_non_numeric_type(arrow_type: pa.DataType) -> str:
    if types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    type_name = str(arrow_type)
    for description, pattern in _NON_NUMERIC_TYPE_PATTERNS.items():
        if re.match(pattern, type_name):
            return description
    return "not a number"


def _iter_struct_fields(
    parent: pa.Field, path: Path, declared_types: dict[Path, DeclaredType]
) -> Iterator[Field]:
    """Yield the fields within `parent` at any depth, and add them to `declared_types`."""
    if not types.is_struct(parent.type):
        return
    parent_type = declared_types.get(path, _STRUCT_FIELD)
    inherited_type = _STRUCT_FIELD if parent_type.is_scalable else parent_type
    for child in parent.type:
        child_path = (*path, child.name)
        declared_type = declared_types.setdefault(child_path, inherited_type)
        yield _classify_field(child, child_path, declared_type)
        yield from _iter_struct_fields(child, child_path, declared_types)
