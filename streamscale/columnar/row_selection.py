"""Applying `where`, `weights` and `by` to a batch, which gives a permutation of its rows.

`columnar.groups` is imported lazily, so that a job without groups does not import
`pyarrow.compute`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.numbers import Mask
from streamscale.errors import DataError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.row_order import RowIndices, assign_row_indices, scatter_rows, sort_rows
from streamscale.model.array_types import Codes, Floats, Ints
from streamscale.model.groups import GroupKeys, KeyType

if TYPE_CHECKING:
    from streamscale.columnar.groups import GroupIndex
    from streamscale.columnar.predicate import Predicate

type GroupIdResolver = Callable[[GroupIndex], Ints]
"""A function from the distinct groups of a batch to their group IDs."""


@fast_dataclass
class RowPermutation:
    """An order of the selected rows of a batch in which each group's rows are contiguous."""

    destinations: RowIndices
    """Each row's index in the new order, or -1 for a row that is excluded."""
    group_stops: Ints
    """The index in the new order at which each group's rows end."""
    group_ids: Ints
    """The ID of each of those groups, ascending, so that statistics are accessed sequentially."""
    weights: Floats | None
    """The sample weights, in the new order."""

    @property
    def row_count(self) -> int:
        """The number of selected rows."""
        return int(self.group_stops.max(initial=0))

    def expand_to_items(self, item_counts: Ints) -> RowPermutation:
        """Return the permutation of list items, where row `i` has `item_counts[i]` of them."""
        is_selected = self.destinations >= 0
        permuted_counts = np.zeros(self.row_count + 1, np.int64)
        permuted_counts[self.destinations[is_selected] + 1] = item_counts[is_selected]
        new_offsets = np.cumsum(permuted_counts)
        old_offsets = np.cumsum(item_counts) - item_counts
        shifts = new_offsets[self.destinations] - old_offsets
        destinations = _allocate_row_indices(int(item_counts.sum()))
        destinations[:] = np.arange(len(destinations)) + shifts.repeat(item_counts)
        destinations[~is_selected.repeat(item_counts)] = -1
        weights = None
        if self.weights is not None:
            weights = self.weights.repeat(permuted_counts[1:])
        return RowPermutation(destinations, new_offsets[self.group_stops], self.group_ids, weights)

    def select_rows(self, row_mask: Mask) -> RowPermutation:
        """Return the permutation of the rows in `row_mask`. It requires no filter or weights."""
        destinations = self.destinations[row_mask]
        is_occupied = np.zeros(self.row_count + 1, np.int64)
        is_occupied[destinations + 1] = 1
        new_indices = np.cumsum(is_occupied)
        group_stops = new_indices[self.group_stops]
        destinations[:] = new_indices[destinations]
        return RowPermutation(destinations, group_stops, self.group_ids, None)


@fast_dataclass
class RowRules:
    """The options that group, filter and weight the rows of a job."""

    by: tuple[str, ...] = ()
    where: Any = None
    """SQL text, a polars expression or a `Predicate`."""
    weights: str | None = None

    @cached_property
    def filter_columns(self) -> tuple[str, ...]:
        """The names of the columns that `evaluate_filter` reads."""
        if self.where is None:
            return ()
        return self._predicate.column_names

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The names of the columns that `build_permutation` reads. If empty, none is needed."""
        names = [*self.by, *self.filter_columns]
        if self.weights:
            names.append(self.weights)
        return tuple(dict.fromkeys(names))

    def evaluate_filter(self, batch: pa.RecordBatch) -> Mask:
        """Return whether each row of `batch` satisfies `where`."""
        return self._predicate.evaluate_batch(batch)

    def build_permutation(
        self,
        batch: pa.RecordBatch,
        resolve_group_ids: GroupIdResolver | None,
        partition_types: Sequence[KeyType] | None = None,
        filter_mask: Mask | None = None,
    ) -> RowPermutation:
        """Return the permutation of the rows that satisfy `where` and have a positive weight.

        Args:
            resolve_group_ids: None to put all rows in group 0.
            partition_types: The type of each key in `by`, if its values are given as text.
            filter_mask: The result of `evaluate_filter`, if the caller has it. `batch` then needs
                only the keys and the weights.
        """
        is_selected, weights = self._select_rows(batch, filter_mask)
        selected_count = int(np.count_nonzero(is_selected))
        excludes_rows = selected_count < batch.num_rows

        if resolve_group_ids:
            keys = batch.select(self.by).columns
            if excludes_rows:
                row_indices = np.flatnonzero(is_selected)
                keys = [take_rows(key, row_indices) for key in keys]
            grouping = _sort_rows_by_keys(keys, resolve_group_ids, partition_types)
            destinations = grouping.destinations
            if excludes_rows:
                destinations = _enumerate_selected_rows(is_selected)
                destinations[row_indices] = grouping.destinations
            group_stops = grouping.group_stops
            group_ids = grouping.group_ids
        else:
            destinations = _enumerate_selected_rows(is_selected)
            group_stops = np.array([selected_count])
            group_ids = np.zeros(1, np.int64)

        if weights is not None and (resolve_group_ids or excludes_rows):
            permuted_weights = numbers.allocate_array(selected_count)
            scatter_rows(weights[:, None], destinations, permuted_weights[None])
            weights = permuted_weights
        return RowPermutation(destinations, group_stops, group_ids, weights)

    def _select_rows(
        self, batch: pa.RecordBatch, filter_mask: Mask | None
    ) -> tuple[Mask, Floats | None]:
        """Return which rows are selected, and the weights of all rows."""
        if filter_mask is None and self.where is not None:
            filter_mask = self.evaluate_filter(batch)
        if filter_mask is None:
            filter_mask = np.ones(batch.num_rows, bool)
        if not self.weights:
            return filter_mask, None
        weights = numbers.to_floats(batch.column(self.weights))
        self._validate_weights(weights, filter_mask)
        return filter_mask & (weights > 0), weights

    def _validate_weights(self, weights: Floats, filter_mask: Mask) -> None:
        is_valid = (weights >= 0) & (weights < np.inf)
        invalid_weights = weights[filter_mask & ~is_valid]
        if len(invalid_weights):
            weight = invalid_weights[0]
            description = "missing" if np.isnan(weight) else f"{weight:g}"
            raise DataError(
                f"a weight in column {self.weights!r} is {description}; weights must be finite "
                "and non-negative, so correct it, or exclude such rows with where"
            )

    @cached_property
    def _predicate(self) -> Predicate:
        from streamscale.columnar.predicate import Predicate

        return Predicate.from_where(self.where)


def take_rows(array: pa.Array, row_indices: Ints) -> pa.Array:
    """Return `array[row_indices]`, also for string views, which have no `take` kernel."""
    if pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    return array.take(numbers.wrap_as_arrow(row_indices))


def sort_rows_by_group(row_group_ids: Codes, group_count: int) -> RowPermutation:
    """Return the permutation of all rows. Each of `row_group_ids` is below `group_count`."""
    row_count = len(row_group_ids)
    if group_count > row_count:  # the sort must then take no time proportional to `group_count`
        return _sort_rows_by_code(np.arange(row_count, dtype=np.int32), row_group_ids)
    permutation = _sort_rows_by_code(row_group_ids, np.arange(group_count))
    has_rows = np.diff(permutation.group_stops, prepend=0) > 0
    return RowPermutation(
        permutation.destinations,
        permutation.group_stops[has_rows],
        permutation.group_ids[has_rows],
        weights=None,
    )


def get_group_index(group_keys: GroupKeys | None) -> GroupIndex | None:
    """Return the index of a model's `group_keys`, or None for a model without groups."""
    if group_keys is None:
        return None
    from streamscale.columnar.groups import GroupIndex

    return GroupIndex.from_keys(group_keys)


def create_fitted_resolver(
    fitted_groups: GroupIndex, by: tuple[str, ...], on_unseen: str
) -> GroupIdResolver:
    """Return a resolver that assigns the group IDs of a finished fit.

    An unseen group raises `DataError` if `on_unseen` is "error", and otherwise gets the ID 0.
    """

    def resolve_group_ids(batch_groups: GroupIndex) -> Ints:
        group_ids = fitted_groups.find_ids(batch_groups)
        if on_unseen == "error" and not group_ids.all():
            unseen_group = batch_groups.describe_group(int(group_ids.argmin()), by)
            raise DataError(
                f"the group {unseen_group} was not in the training data; fit with "
                "on_unseen='global' to scale such groups with the statistics of all rows"
            )
        return group_ids

    return resolve_group_ids


def _allocate_row_indices(row_count: int) -> RowIndices:
    """Return an uninitialized index for each row, of the smallest type that kernels take."""
    dtype = np.int32 if row_count <= np.iinfo(np.int32).max else np.int64
    return numbers.allocate_array(row_count, dtype=dtype)


def _enumerate_selected_rows(is_selected: Mask) -> RowIndices:
    """Return each row's index among the selected rows, or -1 if it is not selected."""
    destinations = _allocate_row_indices(len(is_selected))
    assign_row_indices(numbers.as_readonly(is_selected.view(np.uint8)), destinations)
    return destinations


def _sort_rows_by_keys(
    keys: Sequence[pa.Array],
    resolve_group_ids: GroupIdResolver,
    partition_types: Sequence[KeyType] | None,
) -> RowPermutation:
    from streamscale.columnar.groups import GroupIndex

    batch_groups, codes = GroupIndex.from_columns(keys, partition_types)
    return _sort_rows_by_code(codes, resolve_group_ids(batch_groups))


def _sort_rows_by_code(codes: Codes, group_id_by_code: Ints | Codes) -> RowPermutation:
    """Return the permutation of rows whose group IDs are `group_id_by_code[codes]`."""
    is_present = np.zeros(group_id_by_code.max(initial=0) + 1, bool)
    is_present[group_id_by_code] = True
    group_ids = np.flatnonzero(is_present)
    rank_by_id = np.empty(len(is_present), np.int32)
    rank_by_id[group_ids] = np.arange(len(group_ids))

    destinations = _allocate_row_indices(len(codes))
    group_stops = np.zeros(len(group_ids), np.int64)
    sort_rows(numbers.as_readonly(codes), rank_by_id[group_id_by_code], group_stops, destinations)
    return RowPermutation(destinations, group_stops, group_ids, weights=None)
