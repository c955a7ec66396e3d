"""The interface between the rewriter and its caller: which columns change, and their new values."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from streamscale.columnar.numbers import Mask
from streamscale.columnar.schema import is_tensor
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.schema import ColumnPath


@fast_dataclass
class ColumnChange:
    """A numeric column, struct field or list of numbers that gets new values."""

    path: ColumnPath
    value_type: pa.DataType
    """The type of the new numbers. For a list, that of its items."""
    adds_nulls: bool
    """Whether a number that the transform changes to NaN becomes null."""
    fills_nulls: bool = False
    """Whether a null is replaced with the transform's result for NaN."""
    values_per_null_row: int = 1
    """The number of values that a null row takes in memory during the transform."""
    appended_name: str | None = None
    """If set, the new values form a last column of this name, and are 1 where a value at `path` is
    missing, and otherwise 0. Such changes follow all others."""

    def __hash__(self) -> int:
        return hash(self.path)  # pyarrow formats a type as text to hash it


class RowGroupTransform(Protocol):
    """Transforms the `by_rows` column chunks of one row group. All methods are thread-safe.

    `change_index` is an index into `ChunkTransform.changes`, and `rows` is relative to the row
    group. A null is passed as NaN.
    """

    def prepare_groups(self) -> None:
        """Compute the group of each row now, instead of during the first transform."""

    def transform_scalars(self, change_index: int, rows: range, values: Floats) -> None:
        """Transform `values`, which has one value for each of `rows`, in place."""

    def transform_lists(self, change_index: int, values: Floats, list_lengths: Ints) -> None:
        """Transform `values`, the concatenated items of non-null lists, in place."""

    def transform_dictionary(
        self, change_index: int, rows: range, entries: Floats, indices: Indices, fills_nulls: bool
    ) -> Blocks | None:
        """Return a transformed dictionary with its use counts, and renumber `indices` to match.

        `indices` has an index into `entries` for each of `rows`. The last entry is NaN and stands
        for null; it counts as used only if `fills_nulls`. If `rows` do not start at 0, the result
        must have the same entries as that for the first rows of the chunk.

        Return None, with `indices` unchanged, if a dictionary is not worthwhile.
        """


class ChunkTransform(Protocol):
    """Computes the new values of a file's column chunks. All methods are thread-safe.

    A column is identified by its index in `changes`. An in-place transform stores NULL_MARKER_BITS
    in each value that is to become null.
    """

    @property
    def changes(self) -> tuple[ColumnChange, ...]: ...

    @property
    def context_batch_rows(self) -> int:
        """The number of rows in each batch for `create_row_group_transform`."""

    @property
    def context_columns(self) -> Sequence[ColumnPath] | None:
        """Other columns on which a row's new values depend, or None if values are independent."""

    def assign_routes(self, chunks: Records, row_counts: Ints) -> None:
        """Set `route`, `by_rows` and `needs_counts` in CHUNK records of (row groups, changes)."""

    def transform_chunk_blocks(self, blocks: Blocks) -> None:
        """Transform the values of `blocks` in place."""

    def find_missing(self, blocks: Blocks) -> Mask:
        """Return a mask of the missing values of `blocks`, which may be overwritten."""

    def create_row_group_transform(
        self, rows: range, context_batches: Iterator[pa.RecordBatch]
    ) -> RowGroupTransform:
        """Return the transform for a row group whose context columns `context_batches` yields.

        `rows` are those of the row group, counted from the first row of the output.
        """

    def build_context(self, batch: pa.RecordBatch) -> Any:
        """Return the `context` argument of `transform_array` for a batch of the context columns."""

    def bind_context(self, change_index: int, first_row: int, context: Any) -> Any:
        """Return `context` for one change, in a batch that starts at the output's `first_row`."""

    def transform_array(self, change_index: int, array: pa.Array, context: Any, /) -> pa.Array:
        """Return the top-level column `array` with the change `changes[change_index]` applied."""


def get_storage_field(schema: pa.Schema, path: ColumnPath) -> pa.Field:
    """Return the field at `path`, with an extension type replaced by its storage type."""
    field = schema.field(path[0])
    for name in path[1:]:
        field = field.type.field(name)
    storage_type = getattr(field.type, "storage_type", None)
    return field if storage_type is None else field.with_type(storage_type)


def apply_changes_to_schema(schema: pa.Schema, changes: Sequence[ColumnChange]) -> pa.Schema:
    """Return `schema` with the types and the nullability that result from `changes`."""
    fields = list(schema)
    for change in changes:
        index = schema.get_field_index(change.path[0])
        new_field = apply_change_to_field(fields[index], change)
        if change.appended_name:
            fields.append(new_field)
        else:
            fields[index] = new_field
    return pa.schema(fields, schema.metadata)


def apply_change_to_field(field: pa.Field, change: ColumnChange) -> pa.Field:
    """Return the top-level `field` with the type and the nullability that result from `change`."""
    if not change.appended_name:
        return _apply_change_at_path(field, change.path[1:], change)
    for name in change.path[1:]:
        field = field.type.field(name)
    new_type = _apply_change_at_path(field, (), change).type
    return pa.field(change.appended_name, new_type, nullable=new_type != change.value_type)


def _apply_change_at_path(field: pa.Field, subpath: ColumnPath, change: ColumnChange) -> pa.Field:
    """Apply `change` to the struct field at `subpath` within `field`; if empty, to `field`."""
    old_type = field.type
    if old_type == change.value_type and (field.nullable or not change.adds_nulls):
        return field
    if subpath:
        children = list(old_type)
        for index, child in enumerate(children):
            if child.name == subpath[0]:
                children[index] = _apply_change_at_path(child, subpath[1:], change)
        return field.with_type(pa.struct(children))
    if is_tensor(old_type):
        tensor_type = pa.fixed_shape_tensor(
            change.value_type, old_type.shape, old_type.dim_names, old_type.permutation
        )
        return field.with_type(tensor_type)
    if not pa.types.is_nested(old_type):
        return field.with_type(change.value_type).with_nullable(field.nullable or change.adds_nulls)
    item_field = _apply_change_at_path(old_type.value_field, (), change)
    if pa.types.is_large_list(old_type):
        return field.with_type(pa.large_list(item_field))
    return field.with_type(pa.list_(item_field, getattr(old_type, "list_size", -1)))
