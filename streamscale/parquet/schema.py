"""The schema of a Parquet file: the Arrow type of each column, and the storage of each leaf.

A leaf is a primitive field of the schema tree. Each row group has one column chunk per leaf.
"""

import base64
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.columnar.declared_types import normalize_declarations
from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Bytes, Records
from streamscale.parquet import format as structs
from streamscale.parquet.arrow_schema import EmbeddedSchema
from streamscale.parquet.format import PhysicalType, Repetition
from streamscale.parquet.kernels.records import BIG_ENDIAN, CHUNK, REAL, SIGNED, UNSIGNED
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.thrift import ZERO_OFFSET, ThriftBuffer

MAX_COLUMNS = 200_000
MAX_NESTING_DEPTH = 100
ARROW_SCHEMA_KEY = b"ARROW:schema"

type ColumnPath = tuple[str, ...]
"""A column's name, then the names of nested struct fields. It ends at a list or a map."""
type KeyValuePairs = tuple[tuple[bytes, bytes], ...]

_ELEMENTS_PER_LIST_COLUMN = 3
_STORAGE_AND_WIDTH_BY_TYPE = {
    PhysicalType.INT32: (SIGNED, 4),
    PhysicalType.INT64: (SIGNED, 8),
    PhysicalType.FLOAT: (REAL, 4),
    PhysicalType.DOUBLE: (REAL, 8),
}
# Comparing IDs is several times faster than the functions of `pa.types`.
_FLOAT16_TYPE_ID = pa.float16().id
_UNSIGNED_TYPE_IDS = {create().id for create in (pa.uint8, pa.uint16, pa.uint32, pa.uint64)}
_DECIMAL_TYPE_IDS = {
    create(1).id for create in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
}


@fast_dataclass(eq=False)
class FileSchema:
    arrow: pa.Schema
    """Its metadata contains only the column types that pandas, Spark or Hugging Face declare."""
    leaves: Records
    """A CHUNK record for each leaf, with the fields that all of the leaf's chunks share."""
    leaf_index_by_path: dict[ColumnPath, int]
    """The index of the first leaf at each path."""
    encoded_elements: Bytes
    """The footer's list of SchemaElement."""
    leaf_elements: Records
    """The SCHEMA_ELEMENT record of each leaf. Its spans refer to `encoded_elements`."""
    embedded_fields: bytes
    """The serialized fields of the file's embedded Arrow schema; empty if it has none."""
    int96_unit: str
    """The time unit in which INT96 timestamps are read."""
    int96_columns: frozenset[str]
    """The top-level columns that contain an INT96 timestamp."""

    @cached_property
    def matches_embedded_schema(self) -> bool:
        """Whether the file embeds an Arrow schema that equals `arrow`."""
        if not self.embedded_fields:
            return False
        return bool(self.arrow.equals(pa.ipc.read_schema(pa.py_buffer(self.embedded_fields))))

    def find_leaf_indices(self, path: ColumnPath) -> list[int]:
        """Return the index of the leaf at `path` or, for a struct, that of each field within it."""
        if path in self.leaf_index_by_path:
            return [self.leaf_index_by_path[path]]
        return [
            leaf_index
            for leaf_path, leaf_index in self.leaf_index_by_path.items()
            if leaf_path[: len(path)] == path
        ]


def extract_embedded_schemas(key_values: Mapping[bytes, bytes]) -> tuple[bytes, KeyValuePairs]:
    """Return the serialized Arrow fields and other libraries' type declarations in `key_values`.

    Entries that vary among the files of one dataset, such as row counts, are removed.
    """
    arrow_fields, declarations = _split_arrow_schema(key_values.get(ARROW_SCHEMA_KEY, b""))
    return arrow_fields, declarations or normalize_declarations(key_values)


@lru_cache(maxsize=16)
def _split_arrow_schema(encoded_schema: bytes) -> tuple[bytes, KeyValuePairs]:
    """Return the serialized fields of an embedded schema, and the declarations in its metadata."""
    if not encoded_schema:
        return b"", ()
    schema = EmbeddedSchema.decode(encoded_schema).schema
    arrow_fields = schema.remove_metadata().serialize().to_pybytes()
    return arrow_fields, normalize_declarations(schema.metadata or {})


@lru_cache(maxsize=16)
def parse_file_schema(
    encoded_elements: bytes, arrow_fields: bytes, declarations: KeyValuePairs
) -> FileSchema:
    """Parse a footer's list of SchemaElement, with the result of `extract_embedded_schemas`."""
    thrift = ThriftBuffer(encoded_elements)
    (element_count,) = thrift.read_list_lengths(ZERO_OFFSET)
    _validate_column_count(element_count // _ELEMENTS_PER_LIST_COLUMN)  # before allocating
    elements, _ = thrift.read_lists(structs.SCHEMA_ELEMENT, ZERO_OFFSET)
    leaf_element_indices = find_leaf_elements(elements)
    _validate_column_count(len(leaf_element_indices))
    leaf_elements = elements[leaf_element_indices]

    int96_leaves = np.flatnonzero(leaf_elements["type"] == PhysicalType.INT96).tolist()
    int96_unit = _select_int96_unit(int96_leaves, arrow_fields)
    arrow_schema = _convert_to_arrow_schema(thrift, arrow_fields, int96_unit)
    paths, arrow_types = _list_leaves(arrow_schema)
    if len(paths) != len(leaf_elements):
        raise FormatError(
            f"the schema is malformed: {len(leaf_elements):,} primitive elements "
            f"give {len(paths):,} Arrow leaves"
        )

    leaves = np.zeros(len(paths), CHUNK)
    max_levels = _compute_max_levels(elements)[leaf_element_indices]
    leaves["max_definition"], leaves["max_repetition"] = max_levels.T
    _describe_storage(leaves, leaf_elements, arrow_types)

    if declarations:
        arrow_schema = arrow_schema.with_metadata(dict(declarations))
    else:
        arrow_schema = arrow_schema.remove_metadata()
    return FileSchema(
        arrow=arrow_schema,
        leaves=leaves,
        leaf_index_by_path={paths[index]: index for index in reversed(range(len(paths)))},
        encoded_elements=thrift.data,
        leaf_elements=leaf_elements,
        embedded_fields=arrow_fields,
        int96_unit=int96_unit,
        int96_columns=frozenset(paths[leaf_index][0] for leaf_index in int96_leaves),
    )


def find_leaf_elements(elements: Records) -> Records:
    """Return the indices of the primitive fields among the SCHEMA_ELEMENT records `elements`."""
    return np.flatnonzero((elements["num_children"] <= 0) & (elements["type"] != ABSENT))


def _validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise FormatError(f"the schema exceeds the limit of {MAX_COLUMNS:,} columns")


def _select_int96_unit(int96_leaves: Sequence[int], arrow_fields: bytes) -> str:
    """Return "ns" if `arrow_fields` declare it for every leaf in `int96_leaves`, otherwise "us".

    Nanoseconds overflow outside the years 1677 to 2262, and 9999-12-31 is a common end date.
    """
    if not int96_leaves or not arrow_fields:
        return "us"
    _, declared_types = _list_leaves(pa.ipc.read_schema(pa.py_buffer(arrow_fields)))
    type_by_leaf = dict(enumerate(declared_types))
    for leaf_index in int96_leaves:
        if getattr(type_by_leaf.get(leaf_index), "unit", None) != "ns":
            return "us"
    return "ns"


def _convert_to_arrow_schema(
    thrift: ThriftBuffer, arrow_fields: bytes, int96_unit: str
) -> pa.Schema:
    """Return the Arrow schema for the list of SchemaElement that fills `thrift`.

    pyarrow knows the legacy list layouts and the embedded types, so it parses a file with that
    schema and no rows.
    """
    file_metadata = structs.FILE_METADATA.create_records(1)
    file_metadata["version"] = 1
    file_metadata["rows"] = 0
    file_metadata["schema"] = (0, len(thrift.data))
    no_row_groups = structs.ROW_GROUP.create_records(0)
    file_metadata["row_groups"] = thrift.write_lists(structs.ROW_GROUP, no_row_groups)
    key_values = {ARROW_SCHEMA_KEY: base64.b64encode(arrow_fields)} if arrow_fields else {}
    file_metadata["key_value_metadata"] = structs.write_key_values(thrift, [key_values])
    empty_file = structs.wrap_footer_as_file(structs.encode_file_metadata(thrift, file_metadata))
    reader = pq.ParquetReader()  # a `ParquetFile` would also index the path of each leaf
    reader.open(
        empty_file,
        schema_depth_limit=MAX_NESTING_DEPTH,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=True,
    )
    return reader.schema_arrow


def _compute_max_levels(elements: Records) -> Records:
    """Return the maximum definition and repetition level of each element, in two columns.

    `elements` is the schema tree in depth-first order, as the footer stores it.
    """
    repetition_types = elements["repetition_type"].copy()
    repetition_types[:1] = Repetition.REQUIRED  # that of the root is ignored
    if ((repetition_types < Repetition.REQUIRED) | (repetition_types > Repetition.REPEATED)).any():
        raise FormatError("the schema is malformed: a repetition_type is invalid")
    parents: list[int] = []
    pending_parents = [0]  # a stack, with an entry for each child that is still to come
    for index, child_count in enumerate(elements["num_children"].tolist()):
        if not pending_parents:
            raise FormatError("the schema is malformed: an element has no parent")
        parents.append(pending_parents.pop())
        if child_count > 0:
            pending_parents += [index] * child_count

    increments = np.column_stack(
        [repetition_types != Repetition.REQUIRED, repetition_types == Repetition.REPEATED]
    )
    max_levels = increments.astype(np.int64)
    parent_indices = ancestors = np.array(parents, np.int64)
    while ancestors.any():
        max_levels += increments[ancestors]
        ancestors = parent_indices[ancestors]
    return max_levels


def _list_leaves(schema: pa.Schema) -> tuple[list[ColumnPath], list[pa.DataType]]:
    """Return the paths and the types of the leaves of `schema`, in Parquet's order."""
    paths = []
    leaf_types = []

    def add_leaves(arrow_type: pa.DataType, path: ColumnPath) -> None:
        arrow_type = getattr(arrow_type, "storage_type", arrow_type)
        if not arrow_type.num_fields and not pa.types.is_nested(arrow_type):
            paths.append(path)
            leaf_types.append(arrow_type)
            return
        for child in map(arrow_type.field, range(arrow_type.num_fields)):
            add_leaves(child.type, (*path, child.name) if pa.types.is_struct(arrow_type) else path)

    for field in schema:
        add_leaves(field.type, (field.name,))
    return paths, leaf_types


def _describe_storage(
    leaves: Records, elements: Records, arrow_types: Sequence[pa.DataType]
) -> None:
    """Set `storage`, `width` and `divisor` in the CHUNK records of the leaf `elements`.

    They are the number representation (0 if only pyarrow decodes it), the bytes per value, and
    the power of ten by which a decimal's integer is divided.
    """
    storages = leaves["storage"]
    widths = leaves["width"]
    leaves["divisor"] = 1
    for physical_type, (storage, width) in _STORAGE_AND_WIDTH_BY_TYPE.items():
        has_type = elements["type"] == physical_type
        storages[has_type] = storage
        widths[has_type] = width
    for index, arrow_type in enumerate(arrow_types):
        type_id = arrow_type.id
        if type_id in _UNSIGNED_TYPE_IDS:
            storages[index] = UNSIGNED
        elif type_id == _FLOAT16_TYPE_ID:
            storages[index] = REAL
            widths[index] = 2
        elif type_id in _DECIMAL_TYPE_IDS:
            leaves["divisor"][index] = float(10**arrow_type.scale)
            if elements["type"][index] == PhysicalType.FIXED_LEN_BYTE_ARRAY:
                storages[index] = BIG_ENDIAN
                widths[index] = elements["type_length"][index]
