"""The schema of a whole dataset, and how the schemas of its files are unified."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import reduce

import pyarrow as pa
from pyarrow import types

from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.serialized_schema import SerializedSchema
from streamscale.model.text_schema import TextSchema

type ColumnKey = tuple[str, int]
"""A column's name, and how many earlier columns of its file have the same name."""

_ANY_INTEGER = pa.decimal128(20, 0)  # holds both int64 and uint64


@fast_dataclass
class DatasetSchema:
    """The column types, partition key types and text formats that all files are read against."""

    columns: pa.Schema
    """The columns that the files hold."""
    partition_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    text: TextSchema | None = None
    """None if no file is text."""

    def to_arrow(self) -> pa.Schema:
        """Return the columns, followed by the partition keys that no file holds."""
        names = set(self.columns.names)
        keys = [(key, dtype) for key, dtype in self.partition_types.items() if key not in names]
        return pa.schema([*self.columns, *keys])

    def without_partition_keys(self, keys: Collection[str]) -> DatasetSchema:
        remaining = {key: dtype for key, dtype in self.partition_types.items() if key not in keys}
        return replace(self, partition_types=remaining)

    def serialize(self) -> SerializedSchema:
        """Return the form that a scaler stores. It omits metadata, which may list categories."""
        columns = pa.schema(map(_remove_metadata, self.columns))
        partition_keys = pa.schema(self.partition_types)
        return SerializedSchema(
            columns.serialize().to_pybytes(), partition_keys.serialize().to_pybytes(), self.text
        )

    @classmethod
    def deserialize(cls, serialized: SerializedSchema) -> DatasetSchema:
        """Undo `serialize`. Raise FormatError if `serialized` comes from a damaged scaler file."""
        try:
            columns = pa.ipc.read_schema(pa.py_buffer(serialized.columns))
            partition_keys = pa.ipc.read_schema(pa.py_buffer(serialized.partition_keys))
        except (pa.ArrowException, OSError) as error:
            raise FormatError(f"the scaler's 'schema' is not an Arrow schema: {error}") from error
        partition_types = {key.name: key.type for key in partition_keys}
        return cls(columns, partition_types, serialized.text)

    def merge(self, other: DatasetSchema) -> DatasetSchema:
        """Return the schema of both datasets together."""
        partition_types = dict(self.partition_types)
        for key, dtype in other.partition_types.items():
            existing_type = partition_types.get(key, dtype)
            partition_types[key] = unify_types(existing_type, dtype) or pa.string()
        text = self.text or other.text
        if self.text and other.text:
            text = self.text.merge(other.text)
        return DatasetSchema(unify_schemas([self.columns, other.columns]), partition_types, text)


def merge_serialized_schemas(schemas: Sequence[SerializedSchema | None]) -> SerializedSchema | None:
    """Return the schema of all datasets together, or None if one of `schemas` is unknown."""
    available_schemas = [schema for schema in schemas if schema is not None]
    if len(available_schemas) < len(schemas):
        return None
    return reduce(
        DatasetSchema.merge, map(DatasetSchema.deserialize, available_schemas)
    ).serialize()


def unify_schemas(schemas: Iterable[pa.Schema], stored: pa.Schema | None = None) -> pa.Schema:
    """Return a schema with every column of `schemas`, in a type that holds all of its values.

    `stored` supplies the type of all-null columns, and the column order if the files disagree.
    A column whose types have no common type keeps the first one.
    """
    distinct: list[pa.Schema] = []
    for schema in schemas:
        if not any(map(schema.equals, distinct)):
            distinct.append(schema)
    stored_fields = index_fields(stored) if _requires_stored_schema(distinct, stored) else {}
    if len(distinct) == 1 and not stored_fields:
        return distinct[0].remove_metadata()

    distinct.sort(key=len, reverse=True)
    fields: dict[ColumnKey, pa.Field] = {}
    occurrences = Counter[ColumnKey]()
    for schema in distinct:
        for key, column in index_fields(schema).items():
            fields[key] = _unify_fields(fields.get(key, column), column)
            occurrences[key] += 1
    for key, column in fields.items():
        if types.is_null(column.type) and key in stored_fields:
            column = column.with_type(stored_fields[key].type)
        fields[key] = column.with_nullable(column.nullable or occurrences[key] < len(distinct))

    keys = list(fields)
    if any(schema.names != distinct[0].names for schema in distinct):
        keys = [key for key in stored_fields | fields if key in fields]
    return pa.schema(fields[key] for key in keys)


def unify_types(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both, or None if there is none."""
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if types.is_dictionary(first) or types.is_dictionary(second):
        return unify_types(_get_value_type(first), _get_value_type(second))
    if _is_text(first) != _is_text(second):
        text_type, other_type = sorted((first, second), key=_is_text, reverse=True)
        if types.is_primitive(other_type) or types.is_decimal(other_type):
            return text_type
    if types.is_string_view(first) or types.is_string_view(second):
        return pa.large_string() if _is_text(first) and _is_text(second) else None
    if pa.uint64() in (first, second) and any(map(types.is_signed_integer, (first, second))):
        return _ANY_INTEGER
    if types.is_date(first) != types.is_date(second):
        timestamps = [dtype for dtype in (first, second) if types.is_timestamp(dtype)]
        return timestamps[0] if timestamps and timestamps[0].tz is None else None
    pair = [pa.schema([("", first)]), pa.schema([("", second)])]
    try:
        return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def index_fields(schema: pa.Schema) -> dict[ColumnKey, pa.Field]:
    """Return the fields by a key that is unique even if several have the same name."""
    name_counts = Counter[str]()
    fields = {}
    for column in schema:
        fields[column.name, name_counts[column.name]] = column
        name_counts[column.name] += 1
    return fields


def _requires_stored_schema(schemas: Sequence[pa.Schema], stored: pa.Schema | None) -> bool:
    """Return whether `stored` can decide a column order or a type that `schemas` leave open."""
    if stored is None or not schemas:
        return False
    return len(schemas) > 1 or pa.null() in schemas[0].types


def _unify_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    unified = first.with_type(unify_types(first.type, second.type) or first.type)
    return unified.with_nullable(first.nullable or second.nullable)


def _get_value_type(dtype: pa.DataType) -> pa.DataType:
    return dtype.value_type if types.is_dictionary(dtype) else dtype


def _is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _remove_metadata(column: pa.Field) -> pa.Field:
    """Remove the metadata of `column` and of all fields nested in it."""
    dtype = column.type
    if not dtype.num_fields and column.metadata is None:
        return column
    if types.is_struct(dtype):
        column = column.with_type(pa.struct(map(_remove_metadata, dtype)))
    elif types.is_large_list(dtype):
        column = column.with_type(pa.large_list(_remove_metadata(dtype.value_field)))
    elif types.is_list(dtype) or types.is_fixed_size_list(dtype):
        list_size = getattr(dtype, "list_size", -1)
        column = column.with_type(pa.list_(_remove_metadata(dtype.value_field), list_size))
    return column.remove_metadata()
