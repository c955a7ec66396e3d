"""Conversion of one Arrow column to blocks, and of transformed blocks back to a column.

A leaf is the array that holds a feature's numbers: a column, or a field within a struct column.
`column_index` is the feature's index among the plans of a job, which its runs carry.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.lists import (
    Nesting,
    build_list_array,
    compute_offsets,
    get_list_items,
    get_list_lengths,
)
from streamscale.columnar.matrices import transpose_into
from streamscale.columnar.row_selection import RowPermutation
from streamscale.columnar.schema import Path
from streamscale.errors import DataError
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, WEIGHTED, Blocks, InterleavedBlocks
from streamscale.kernels.row_order import gather_rows, scatter_rows
from streamscale.model.array_types import Floats, Ints
from streamscale.model.plan import RAGGED, SCALAR, Plan


def get_struct_field(array: pa.Array, path: Path) -> pa.Array:
    """Return the nested field at `path`, which is null wherever an enclosing struct is."""
    for name in path:
        array = array.flatten()[array.type.get_field_index(name)]
    return array


def replace_struct_field(
    array: pa.Array,
    path: Path,
    output_type: pa.DataType,
    transform_leaf: Callable[[pa.Array, pa.DataType], pa.Array],
) -> pa.Array:
    """Return `array` as `output_type`, with the nested field at `path` transformed.

    `transform_leaf` takes that field and its type within `output_type`. If `path` is empty, it
    takes `array` itself.
    """
    if not path:
        return transform_leaf(array, output_type)
    index = output_type.get_field_index(path[0])
    field = output_type.field(index)
    new_child = replace_struct_field(array.flatten()[index], path[1:], field.type, transform_leaf)
    # A required field must hold a value even under a null struct.
    if not field.nullable and not pa.types.is_nested(new_child.type) and new_child.null_count:
        new_child = new_child.fill_null(0)
    children = [array.field(i) for i in range(output_type.num_fields)]
    children[index] = new_child
    null_mask = array.is_null() if array.null_count else None
    return pa.StructArray.from_arrays(children, fields=list(output_type), mask=null_mask)


def read_blocks(
    leaf: pa.Array,
    plan: Plan,
    column_index: int,
    permutation: RowPermutation | None,
    allow_view: bool = False,
) -> Blocks:
    """Return the numbers of `leaf` as blocks, in the order of `permutation` if there is one.

    With `allow_view`, the blocks may be a read-only view of the memory of `leaf`.
    """
    nesting = Nesting.from_array(leaf, keep_vectors=plan.shape != SCALAR)
    leaf = nesting.inner
    permutation = nesting.expand_permutation(permutation)
    if allow_view and permutation is None and leaf.type == pa.float64() and not leaf.null_count:
        values = numbers.view_as_numpy(leaf)
        if values.flags.aligned:
            return Blocks.from_matrix(numbers.as_readonly(values)[None], column_index)
    if pa.types.is_nested(leaf.type):
        items = numbers.to_floats(get_list_items(leaf))
        return build_list_blocks(items, get_list_lengths(leaf), plan, column_index, permutation)
    if plan.shape == SCALAR:
        matrix = numbers.to_floats(leaf)[:, None]
    else:  # the list column is absent or entirely null
        matrix = np.full((len(leaf), plan.width), np.nan)
    return _build_position_blocks(matrix, column_index, permutation)


def build_list_blocks(
    items: Floats, lengths: Ints, plan: Plan, column_index: int, permutation: RowPermutation | None
) -> Blocks:
    """Return blocks for lists with the concatenated `items`, whose memory they may share.

    `lengths` has the length of each list, or -1 for a null list.
    """
    if plan.shape != RAGGED:
        matrix = _stack_vectors(items, lengths, plan)
        return _build_position_blocks(matrix, column_index, permutation)
    if permutation is not None:  # a norm has no groups, so the permutation only filters rows
        is_selected = permutation.destinations >= 0
        items = items[np.repeat(is_selected, np.maximum(lengths, 0))]
        lengths = lengths[is_selected]
    return _build_vector_blocks(items, lengths, column_index)


def view_list_blocks(items: Floats, lengths: Ints, plan: Plan, column_index: int) -> Blocks:
    """Return a view of non-null lists with the concatenated `items`, for moments and samples."""
    matrix = items[:, None] if plan.shape == RAGGED else _stack_vectors(items, lengths, plan)
    return InterleavedBlocks.from_rows(matrix, column_index, np.arange(matrix.shape[1]))


def stack_lists(items: Floats, lengths: Ints, width: int, name: str, ragged_hint: str) -> Floats:
    """Return a matrix with a row for each list. A null list, of length -1, gives a row of NaN.

    Raises:
        DataError: If a list of column `name` has another length than `width`. The message ends
            with `ragged_hint`.
    """
    other_lengths = lengths[(lengths >= 0) & (lengths != width)]
    if len(other_lengths):
        raise DataError(
            f"column {name!r} has lists of {width} and of {other_lengths[0]} values, {ragged_hint}"
        )
    non_null_rows = items.reshape(-1, width)
    if len(non_null_rows) == len(lengths):
        return non_null_rows
    matrix = np.full((len(lengths), width), np.nan)
    matrix[lengths >= 0] = non_null_rows
    return matrix


class PermutedValues:
    """Row-ordered `values` as blocks, with a run for each vector or for each group and position.

    `lengths` is None for scalars. Otherwise `values` are the items of lists with these lengths,
    with -1 for a null list.
    """

    def __init__(
        self,
        values: Floats,
        lengths: Ints | None,
        plan: Plan,
        column_index: int,
        permutation: RowPermutation | None,
    ) -> None:
        self._permutation = permutation
        self.matrix: Floats | None = None
        """The values by row and position, or None for a norm. It is a view if no list is null."""
        if lengths is not None and plan.shape == RAGGED:
            self.blocks = _build_vector_blocks(values, lengths, column_index)
            return
        if lengths is None:
            self.matrix = values[:, None]
        else:
            self.matrix = _stack_vectors(values, lengths, plan)
        self.blocks = _build_position_blocks(self.matrix, column_index, permutation)

    def restore_row_order(self) -> None:
        """Copy the transformed values of `blocks` back into `matrix`."""
        if self.matrix is None:
            return
        values_by_position = self.blocks.values.reshape(self.matrix.shape[::-1])
        if self._permutation is not None:
            gather_rows(values_by_position, self._permutation.destinations, self.matrix)
        elif not np.may_share_memory(values_by_position, self.matrix):
            transpose_into(values_by_position, self.matrix)


class LeafBlocks:
    """A copy of a leaf as `blocks`, to transform in place and convert back with `to_array`."""

    def __init__(
        self, leaf: pa.Array, plan: Plan, column_index: int, permutation: RowPermutation | None
    ) -> None:
        self._plan = plan
        self._nesting = Nesting.from_array(leaf, keep_vectors=plan.shape != SCALAR)
        items = self._nesting.inner
        permutation = self._nesting.expand_permutation(permutation)

        self._lengths: Ints | None = None
        block_lengths = None
        if pa.types.is_nested(items.type):
            self._lengths = block_lengths = get_list_lengths(items)
            transforms_null_lists = plan.fills_nulls or plan.norm_group or plan.shape == RAGGED
            # Null lists may be nearly all rows, and each would take a full row of the blocks.
            if items.null_count and not transforms_null_lists:
                is_valid_list = block_lengths >= 0
                block_lengths = block_lengths[is_valid_list]
                if permutation is not None:
                    permutation = permutation.select_rows(is_valid_list)
            items = get_list_items(items)

        items = numbers.decode_dictionary(items)
        self._values = numbers.to_floats(items)
        self._is_valid = numbers.get_validity_mask(items)
        self._was_nan = np.isnan(self._values) if plan.adds_nulls else None
        self._permuted = PermutedValues(
            self._values, block_lengths, plan, column_index, permutation
        )
        self.blocks = self._permuted.blocks

    def to_array(self, output_type: pa.DataType) -> pa.Array:
        """Return the transformed values as an array of `output_type`, nested as the leaf was."""
        values, lengths = self._restore_values()
        inner_type = self._nesting.get_inner_type(output_type)
        number_type = inner_type if lengths is None else inner_type.value_type
        try:
            array = numbers.from_floats(values, self._compute_validity(values), number_type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"column {self._plan.name!r} does not fit its original type ({error}); omit dtype "
                "to get floats"
            ) from error
        if lengths is not None:
            array = build_list_array(array, lengths, inner_type)
        return self._nesting.rebuild_array(array, output_type)

    def _restore_values(self) -> tuple[Floats, Ints | None]:
        """Return the transformed values in row order, and the lengths of their lists if any."""
        self._permuted.restore_row_order()
        matrix = self._permuted.matrix
        lengths = self._lengths
        if matrix is None:
            return self._values, lengths
        if lengths is not None:
            if self._plan.fills_nulls:  # a null vector is filled too, as it was in the fit
                lengths = np.full(len(lengths), self._plan.width)
            elif matrix.size != self._values.size:
                matrix = matrix[lengths >= 0]
        return matrix.reshape(-1), lengths

    def _compute_validity(self, values: Floats) -> numbers.Mask | None:
        """Return which of the transformed `values` are not null, or None if none is null."""
        if self._plan.fills_nulls:
            return None
        if self._was_nan is None:
            return self._is_valid
        is_sentinel = np.isnan(values) > self._was_nan
        if not is_sentinel.any():
            return self._is_valid
        if self._is_valid is None:
            return ~is_sentinel
        return self._is_valid & ~is_sentinel


def _stack_vectors(items: Floats, lengths: Ints, plan: Plan) -> Floats:
    hint = "so it cannot be scaled by position; the methods l1 and l2 accept ragged lists"
    return stack_lists(items, lengths, plan.width, plan.name, hint)


def _build_vector_blocks(items: Floats, lengths: Ints, column_index: int) -> Blocks:
    """Return a view of `items` with a run for each list."""
    offsets = compute_offsets(lengths)
    runs = np.zeros(len(lengths), RUN)
    runs["start"] = offsets[:-1]
    runs["stop"] = offsets[1:]
    runs["column"] = column_index
    return Blocks(items, runs, NO_WEIGHTS)


def _build_position_blocks(
    matrix: Floats, column_index: int, permutation: RowPermutation | None
) -> Blocks:
    """Return the rows × positions `matrix` with a run for each position of each group.

    With one position and no `permutation`, the result is a view of `matrix`.
    """
    position_count = matrix.shape[1]
    positions = np.arange(position_count)
    if permutation is None:
        if position_count == 1:
            return Blocks.from_matrix(matrix.T, column_index)
        transposed = numbers.allocate_array(*matrix.T.shape)
        transpose_into(matrix, transposed)
        return Blocks.from_matrix(transposed, column_index, positions)

    row_count = permutation.row_count
    values = numbers.allocate_array(position_count * row_count)
    values_by_position = values.reshape(position_count, row_count)
    scatter_rows(np.ascontiguousarray(matrix), permutation.destinations, values_by_position)

    group_stops = permutation.group_stops
    position_offsets = positions[:, None] * row_count
    runs = np.zeros((position_count, len(group_stops)), RUN)
    runs["start"] = position_offsets + np.r_[0, group_stops][:-1]
    runs["stop"] = position_offsets + group_stops
    runs["column"] = column_index
    runs["slot"] = permutation.group_ids * position_count + positions[:, None]
    weights = NO_WEIGHTS
    if permutation.weights is not None:
        runs["kind"] = WEIGHTED
        weights = np.tile(permutation.weights, position_count)
    return Blocks(values, runs.reshape(-1), weights)
