"""The Parquet schema of a rewritten file. It is cached, because a dataset's files share it."""

from collections import defaultdict
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints, Records
from streamscale.parquet import format as structs
from streamscale.parquet.footer import Footer
from streamscale.parquet.format import Repetition
from streamscale.parquet.kernels.thrift import STOP
from streamscale.parquet.rewrite.changes import ColumnChange, apply_change_to_field
from streamscale.parquet.schema import FileSchema, find_leaf_elements
from streamscale.parquet.thrift import NO_SPAN, ZERO_OFFSET, ThriftBuffer
from streamscale.storage.readers import MemoryReader

_MAP_CONVERTED_TYPES = (1, 2)  # MAP and MAP_KEY_VALUE
_TYPE_FIELDS = ("type", "type_length", "converted_type", "scale", "precision")
_EMPTY_STRUCT = bytes([STOP])


@fast_dataclass
class RewrittenSchema:
    encoded_elements: bytes
    """The footer's list of SchemaElement."""
    encoded_column_orders: bytes
    """The footer's list of ColumnOrder, or empty if it has none."""
    changed_leaves: Ints
    """For each change, the index of its leaf in the output."""
    input_leaves: Ints
    """For each leaf of the output, the index of the input leaf from which it is made."""
    physical_types: Ints
    """For each change, the new physical type."""
    becomes_optional: Records
    """For each change, whether the leaf changes from required to optional."""
    appended_paths: list[bytes]
    """The encoded path_in_schema of each appended leaf."""


def rewrite_schema(footer: Footer, changes: tuple[ColumnChange, ...]) -> RewrittenSchema:
    """Return the schema of `footer` with the types and repetitions that result from `changes`."""
    return _apply_changes(footer.schema, footer.signature.column_orders, changes)


@lru_cache(maxsize=16)
def _apply_changes(
    schema: FileSchema, encoded_column_orders: bytes, changes: tuple[ColumnChange, ...]
) -> RewrittenSchema:
    thrift = ThriftBuffer(schema.encoded_elements)
    elements, _ = thrift.read_lists(structs.SCHEMA_ELEMENT, ZERO_OFFSET)
    changed_leaves = np.array(
        [schema.leaf_index_by_path[change.path] for change in changes], np.int64
    )
    appended_fields = [
        apply_change_to_field(schema.arrow.field(change.path[0]), change)
        for change in changes
        if change.appended_name
    ]
    input_leaves = np.arange(len(schema.leaves) + len(appended_fields))
    appended_paths: list[bytes] = []
    if appended_fields:
        appended_count = len(appended_fields)
        input_leaves[-appended_count:] = changed_leaves[-appended_count:]
        changed_leaves[-appended_count:] = range(len(schema.leaves), len(input_leaves))
        elements, appended_paths = _append_fields(thrift, elements, appended_fields)
    leaf_element_indices = find_leaf_elements(elements)
    changed_elements = leaf_element_indices[changed_leaves]

    element_indices_by_type: dict[pa.DataType, list[int]] = defaultdict(list)
    types_and_indices = zip(
        [change.value_type for change in changes], changed_elements.tolist(), strict=True
    )
    for arrow_type, pairs in groupby(types_and_indices, itemgetter(0)):  # hashing a type is slow
        element_indices_by_type[arrow_type] += [element_index for _, element_index in pairs]
    for arrow_type, element_indices in element_indices_by_type.items():
        template, logical_type = _build_element_template(arrow_type)
        for name in _TYPE_FIELDS:
            elements[name][element_indices] = template[name]
        logical_type_span = thrift.append_bytes(logical_type) if logical_type else NO_SPAN
        elements["logical_type"][element_indices] = logical_type_span

    adds_nulls = np.array([change.adds_nulls for change in changes], bool)
    is_required = elements["repetition_type"][changed_elements] == Repetition.REQUIRED
    becomes_optional = adds_nulls & is_required & ~_mask_map_keys(elements, changed_elements)
    elements["repetition_type"][changed_elements[becomes_optional]] = Repetition.OPTIONAL

    (elements_span,) = thrift.write_lists(structs.SCHEMA_ELEMENT, elements)
    return RewrittenSchema(
        encoded_elements=thrift.get_bytes(elements_span),
        encoded_column_orders=_reset_column_orders(
            encoded_column_orders, changed_leaves, input_leaves, len(schema.leaves)
        ),
        changed_leaves=changed_leaves,
        input_leaves=input_leaves,
        physical_types=elements["type"][changed_elements],
        becomes_optional=becomes_optional,
        appended_paths=appended_paths,
    )


def _append_fields(
    thrift: ThriftBuffer, elements: Records, fields: list[pa.Field]
) -> tuple[Records, list[bytes]]:
    """Return `elements` followed by those of the top-level `fields`, and their encoded paths."""
    template = _build_empty_footer(fields)
    start, _ = thrift.append_bytes(template.schema.encoded_elements)
    new_elements, _ = thrift.read_lists(structs.SCHEMA_ELEMENT, np.array([start]))
    elements = np.concatenate([elements, new_elements[1:]])  # element 0 is the root
    elements["num_children"][0] += len(fields)
    path_spans = template.column_metadata["path_in_schema"][0]
    return elements, list(map(template.thrift.get_bytes, path_spans))


def _mask_map_keys(elements: Records, element_indices: Ints) -> Records:
    """Return which of the leaves `elements[element_indices]` are map keys, which stay required.

    A key directly follows its map and the map's repeated group.
    """
    follows_map = np.isin(elements["converted_type"][element_indices - 2], _MAP_CONVERTED_TYPES)
    follows_repeated = elements["repetition_type"][element_indices - 1] == Repetition.REPEATED
    return follows_map & follows_repeated & (element_indices > 2)  # type: ignore[no-any-return]


def _reset_column_orders(
    encoded_orders: bytes, changed_leaves: Ints, input_leaves: Ints, input_leaf_count: int
) -> bytes:
    """Return the list of ColumnOrder with TYPE_ORDER for `changed_leaves`, as their statistics use.

    Return empty bytes if the list is absent, or if its length is not `input_leaf_count`.
    """
    if not encoded_orders:
        return b""
    thrift = ThriftBuffer(encoded_orders)
    orders, _ = thrift.read_lists(structs.COLUMN_ORDER, ZERO_OFFSET)
    if len(orders) != input_leaf_count:
        return b""
    orders = orders.take(input_leaves)
    orders["source"][changed_leaves] = NO_SPAN  # drops any other member of the union
    orders["type_order"][changed_leaves] = thrift.append_bytes(_EMPTY_STRUCT)
    (span,) = thrift.write_lists(structs.COLUMN_ORDER, orders)
    return thrift.get_bytes(span)


@cache
def _build_element_template(arrow_type: pa.DataType) -> tuple[Records, bytes]:
    """Return pyarrow's SCHEMA_ELEMENT for `arrow_type`, and its encoded LogicalType."""
    schema = _build_empty_footer([pa.field("leaf", arrow_type)]).schema
    (element,) = schema.leaf_elements
    return element, ThriftBuffer(schema.encoded_elements).get_bytes(element["logical_type"])


def _build_empty_footer(fields: list[pa.Field]) -> Footer:
    """Return the footer that pyarrow writes for `fields`, with one row group of no rows."""
    stream = pa.BufferOutputStream()
    arrays = [pa.nulls(0, field.type) for field in fields]
    pq.write_table(pa.Table.from_arrays(arrays, schema=pa.schema(fields)), stream)
    return Footer(MemoryReader(stream.getvalue()))
