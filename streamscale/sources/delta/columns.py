"""How the columns of a data file become those of its Delta table.

A file may have been written before a column was added, dropped, renamed or widened, and may hold
hidden columns. With column mapping, its columns are found by physical name or by field ID.
"""

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyarrow import types

from streamscale.columnar.schema import is_list
from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_COLUMN_ID = b"delta.columnMapping.id"
_PARQUET_FIELD_ID = b"PARQUET:field_id"


@fast_dataclass
class Projection:
    """How one column of the table, or one field within a column, is made from a file."""

    field: pa.Field
    stored_name: str | None = None
    """None if the file lacks it, so that its values are null."""
    children: Sequence[Projection] = ()
    is_identity: bool = False
    """Whether the file has it under the table's name, and in the table's type."""

    def project_array(self, stored: pa.Array | None, row_count: int) -> pa.Array:
        """Return the values in the type of `field`."""
        dtype = self.field.type
        if stored is None or types.is_null(stored.type):
            return pa.nulls(row_count, dtype)
        if not self.children:
            # Delta's timestamps have microseconds, to which INT96 values are truncated.
            return stored.cast(dtype, safe=not types.is_timestamp(dtype))
        null_mask = stored.is_null() if stored.null_count else None
        if types.is_struct(dtype):
            arrays = [child._apply_to_struct(stored) for child in self.children]
            return pa.StructArray.from_arrays(arrays, fields=list(dtype), mask=null_mask)
        if types.is_fixed_size_list(stored.type):
            stored = stored.cast(pa.list_(stored.type.value_field))
        # Arrow takes a null mask only with offsets that are not a slice.
        offsets = pa.concat_arrays([stored.offsets]).cast(pa.int32())
        values = self.children[0].project_array(stored.values, len(stored.values))
        if types.is_map(dtype):
            keys = values.field(0)
            return pa.MapArray.from_arrays(offsets, keys, values.field(1), dtype, mask=null_mask)
        return pa.ListArray.from_arrays(offsets, values, dtype, mask=null_mask)

    def _apply_to_struct(self, struct: pa.StructArray) -> pa.Array:
        if self.stored_name is None:
            return self.project_array(None, len(struct))
        return self.project_array(struct.field(self.stored_name), len(struct))


def plan_projections(
    table_fields: Iterable[pa.Field], stored_fields: Iterable[pa.Field], mapping_mode: str
) -> list[Projection]:
    """Return a projection for each of `table_fields`, from among `stored_fields`."""
    stored_fields = list(stored_fields)
    if mapping_mode == "id":
        by_key = {_get_metadata(stored, _PARQUET_FIELD_ID): stored for stored in stored_fields}
        if by_key.keys() == {""}:
            raise FormatError("the table maps columns by ID, and the file has no field IDs")
    else:
        by_key = {stored.name.casefold(): stored for stored in stored_fields}

    projections = []
    for field in table_fields:
        stored = by_key.get(_get_lookup_key(field, mapping_mode))
        if stored is None:
            projections.append(Projection(_remove_mapping(field).with_nullable(True)))
        else:
            projections.append(_plan_projection(field, stored, mapping_mode))
    return projections


def is_identity(projections: Sequence[Projection], stored_fields: Iterable[pa.Field]) -> bool:
    """Return whether the file has exactly the table's fields, in the same order."""
    names = [projection.field.name for projection in projections]
    has_same_names = names == [stored.name for stored in stored_fields]
    return has_same_names and all(projection.is_identity for projection in projections)


def _plan_projection(field: pa.Field, stored: pa.Field, mapping_mode: str) -> Projection:
    dtype = field.type
    children: list[Projection] = []
    if types.is_struct(dtype) and types.is_struct(stored.type):
        children = plan_projections(dtype, stored.type, mapping_mode)
        has_same_type = is_identity(children, stored.type)
        dtype = pa.struct(child.field for child in children)
    elif is_list(dtype) and is_list(stored.type):
        children = [_plan_element(dtype.value_field, stored.type.value_field, mapping_mode)]
        has_same_type = children[0].is_identity and types.is_list(stored.type)
        dtype = pa.list_(children[0].field)
    elif types.is_map(dtype) and types.is_map(stored.type):
        key = _plan_element(dtype.key_field, stored.type.key_field, mapping_mode)
        item = _plan_element(dtype.item_field, stored.type.item_field, mapping_mode)
        has_same_type = key.is_identity and item.is_identity
        dtype = pa.map_(key.field, item.field)
        children = [Projection(dtype.field(0), children=[key, item])]
    else:
        has_same_type = stored.type == dtype
        dtype = _remove_mapping(field).type
    # Spark marks every column of a file as optional, whatever the table declares.
    result = pa.field(field.name, dtype, field.nullable or stored.nullable)
    return Projection(result, stored.name, children, has_same_type and stored.name == field.name)


def _plan_element(field: pa.Field, stored: pa.Field, mapping_mode: str) -> Projection:
    """Plan a list's element, or a map's key or value, whose name is the writer's choice."""
    return _plan_projection(field.with_name(stored.name), stored, mapping_mode)


def _get_lookup_key(field: pa.Field, mapping_mode: str) -> str:
    if mapping_mode == "id":
        return _get_metadata(field, _COLUMN_ID) or field.name
    name = field.name
    if mapping_mode == "name":
        name = _get_metadata(field, _PHYSICAL_NAME) or name
    return str(name).casefold()  # Delta's column names are case-insensitive


def _get_metadata(field: pa.Field, key: bytes) -> str:
    return str((field.metadata or {}).get(key, b"").decode())


def _remove_mapping(field: pa.Field) -> pa.Field:
    """Return the field without metadata at any depth."""
    dtype = field.type
    if types.is_struct(dtype):
        dtype = pa.struct(map(_remove_mapping, dtype))
    elif types.is_map(dtype):
        dtype = pa.map_(_remove_mapping(dtype.key_field), _remove_mapping(dtype.item_field))
    elif is_list(dtype):
        dtype = pa.list_(_remove_mapping(dtype.value_field))
    return pa.field(field.name, dtype, field.nullable)
