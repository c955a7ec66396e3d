"""Splitting Arrow lists, nested lists and tensors into items and lengths, and rebuilding them.

In an array of lengths, -1 stands for a null list.
"""

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.row_selection import RowPermutation
from streamscale.columnar.schema import is_list, is_tensor
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints


def get_list_lengths(lists: pa.Array) -> Ints:
    """Return the length of each list, or -1 for a null list."""
    list_size = getattr(lists.type, "list_size", None)
    if list_size is None:
        lengths = np.diff(numbers.view_as_numpy(lists.offsets))
    else:
        lengths = np.full(len(lists), list_size)
    is_valid = numbers.get_validity_mask(lists)
    if is_valid is not None:
        lengths = np.where(is_valid, lengths, -1)
    return lengths.astype(np.int64)


def get_list_items(lists: pa.Array) -> pa.Array:
    """Return the concatenated items of the non-null lists, as a view if no list is null."""
    if lists.null_count:
        return lists.flatten()
    list_size = getattr(lists.type, "list_size", None)
    if list_size is not None:
        return lists.values.slice(lists.offset * list_size, len(lists) * list_size)
    if not len(lists):
        return lists.values[:0]
    offsets = numbers.view_as_numpy(lists.offsets)
    return lists.values[offsets[0] : offsets[-1]]


def compute_offsets(lengths: Ints) -> Ints:
    """Return the index of each list's first item, followed by the total number of items."""
    return np.concatenate([[0], np.cumsum(np.maximum(lengths, 0))])


def build_list_array(items: pa.Array, lengths: Ints, list_type: pa.DataType) -> pa.Array:
    """Return lists of `list_type`. This inverts `get_list_items` and `get_list_lengths`."""
    is_null = lengths < 0
    null_mask = numbers.pack_booleans(is_null) if is_null.any() else None
    if getattr(list_type, "list_size", 0) and null_mask is None:  # a cast would copy the items
        return pa.FixedSizeListArray.from_arrays(items, type=list_type)
    offsets = numbers.wrap_as_arrow(compute_offsets(lengths))
    return pa.LargeListArray.from_arrays(offsets, items, mask=null_mask).cast(list_type)


def flatten_nested_lists(array: pa.Array) -> pa.Array:
    """Return a tensor or nested list `array` with one flat list per row; others are unchanged."""
    is_nested_list = is_list(array.type) and is_list(array.type.value_type)
    if not is_nested_list and not is_tensor(array.type):
        return array
    nesting = Nesting.from_array(array, keep_vectors=False)
    return build_list_array(nesting.inner, nesting.inner_counts, pa.large_list(nesting.inner.type))


@fast_dataclass
class Nesting:
    """A column split into its innermost vectors or numbers, and the list levels around those."""

    inner: pa.Array
    """The innermost vectors or numbers of all rows, concatenated."""
    level_lengths: tuple[Ints, ...] = ()
    """The list lengths at each level, starting with the outermost."""

    @classmethod
    def from_array(cls, array: pa.Array, *, keep_vectors: bool) -> Nesting:
        """Remove the list levels of `array`, except the innermost one if `keep_vectors`."""
        level_lengths = []
        if is_tensor(array.type):
            vector_width = array.type.shape[-1]
            lengths = get_list_lengths(array.storage)
            array = get_list_items(array.storage)
            if keep_vectors:
                array = pa.FixedSizeListArray.from_arrays(array, vector_width)
                lengths = lengths // vector_width
            level_lengths.append(lengths)
        while is_list(array.type) and (is_list(array.type.value_type) or not keep_vectors):
            level_lengths.append(get_list_lengths(array))
            array = get_list_items(array)
        return cls(array, tuple(level_lengths))

    @property
    def inner_counts(self) -> Ints:
        """The number of elements of `inner` in each row, or -1 for a null row."""
        row_lengths, *deeper_lengths = self.level_lengths
        row_offsets = compute_offsets(row_lengths)
        for lengths in deeper_lengths:
            row_offsets = compute_offsets(lengths)[row_offsets]
        return np.where(row_lengths < 0, -1, np.diff(row_offsets))

    def expand_permutation(self, permutation: RowPermutation | None) -> RowPermutation | None:
        """Convert a permutation of the column's rows to one of the elements of `inner`."""
        if permutation is None or not self.level_lengths:
            return permutation
        return permutation.expand_to_items(np.maximum(self.inner_counts, 0))

    def get_inner_type(self, column_type: pa.DataType) -> pa.DataType:
        """Return the type that `inner` has within a column of `column_type`."""
        if is_tensor(column_type):
            if is_list(self.inner.type):
                return pa.list_(column_type.value_type, column_type.shape[-1])
            return column_type.value_type
        inner_type = column_type
        for _ in self.level_lengths:
            inner_type = inner_type.value_type
        return inner_type

    def rebuild_array(self, inner: pa.Array, column_type: pa.DataType, depth: int = 0) -> pa.Array:
        """Wrap a new `inner` in the list levels from `depth` on, to give `column_type`."""
        if is_tensor(column_type):
            storage_type = column_type.storage_type
            items = get_list_items(inner) if is_list(inner.type) else inner
            lengths = np.where(self.level_lengths[0] < 0, -1, storage_type.list_size)
            storage = build_list_array(items, lengths, storage_type)
            return pa.ExtensionArray.from_storage(column_type, storage)
        if depth == len(self.level_lengths):
            return inner
        items = self.rebuild_array(inner, column_type.value_type, depth + 1)
        return build_list_array(items, self.level_lengths[depth], column_type)
