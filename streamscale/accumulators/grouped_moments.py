"""The moments of several features, over all rows and for each of a growing number of groups."""

from collections.abc import Sequence

import numpy as np

from streamscale.accumulators import moments
from streamscale.model.array_types import Ints, Records

_MIN_MAPPED_TABLE_BYTES = 8 << 20
_MAX_HEAP_BLOCK_BYTES = 32 << 20


class GroupedMoments:
    """One table per feature, with a global row, a row per group, and a column per position.

    The tables are consecutive in `records`, so that a feature's runs access memory in order.
    A feature for which `is_grouped` is false uses only its global row. One with 0 positions takes
    no memory, and adds nothing when it is merged.
    """

    def __init__(self, position_counts: Ints, is_grouped: Sequence[bool]) -> None:
        self._position_counts = position_counts
        self._is_grouped = is_grouped
        self._row_count = 1
        self._row_capacity = 1
        self.records = moments.create_table(int(position_counts.sum()))
        self.offsets = np.cumsum(position_counts) - position_counts
        """The index in `records` at which each feature's table starts."""

    def __getitem__(self, feature_index: int) -> Records:
        """Return a view of one feature's table."""
        start = self.offsets.item(feature_index)
        position_count = self._position_counts.item(feature_index)
        stop = start + self._row_count * position_count
        return self.records[start:stop].reshape(self._row_count, position_count)

    def gather_global_rows(self, feature_count: int) -> Records:
        """Return the global rows of the first `feature_count` tables, as one read-only table."""
        position_counts = self._position_counts[:feature_count]
        first_positions = np.cumsum(position_counts) - position_counts
        shifts = np.repeat(self.offsets[:feature_count] - first_positions, position_counts)
        table: Records = self.records.take(np.arange(len(shifts)) + shifts)
        table.setflags(write=False)
        return table

    def reserve_groups(self, group_count: int) -> None:
        """Grow the tables to `group_count` groups. This may replace `records` and `offsets`."""
        if group_count >= self._row_capacity:
            old_tables = self._list_tables()
            # A first batch often has nearly all groups, so it gets only a small margin.
            row_capacity = max(group_count * 65 // 64, self._row_capacity * 9 // 8) + 1
            self.offsets = self.offsets // self._row_capacity * row_capacity
            self.records = _create_mapped_table(row_capacity * int(self._position_counts.sum()))
            self._row_capacity = row_capacity
            for feature_index, table in enumerate(old_tables):
                self[feature_index][:] = table
        self._row_count = group_count + 1

    def merge(self, other: GroupedMoments, group_ids: Ints | None) -> None:
        """Merge in `other`, whose groups belong in the rows `group_ids`; None if it has none."""
        if group_ids is None:
            moments.merge_tables(self.records, other.records)
        else:
            self._merge_grouped_tables(other._list_tables(), group_ids)

    def add_table(self, table: Records, group_ids: Ints | None) -> None:
        """Merge in the tables of all features, joined along axis 1. See `merge` for `group_ids`."""
        if group_ids is None:
            moments.merge_tables(self.records, table)
        else:
            tables = np.split(table, np.cumsum(self._position_counts)[:-1], axis=1)
            self._merge_grouped_tables(tables, group_ids)

    def sum_groups(self) -> None:
        """Merge every group's row into the global row. Call it once, after the last update."""
        if self._row_count == 1:
            return
        global_row_indices = np.zeros(self._row_count - 1, np.int64)
        for table in self._list_tables():
            _merge_rows(table, table[1:], global_row_indices)

    def _list_tables(self) -> list[Records]:
        return [self[index] for index in range(len(self._position_counts))]

    def _merge_grouped_tables(self, tables: Sequence[Records], group_ids: Ints) -> None:
        for feature_index, table in enumerate(tables):
            if not table.size:
                continue
            if self._is_grouped[feature_index]:
                _merge_rows(self[feature_index], table[1:], group_ids)
            else:
                moments.merge_tables(self[feature_index], table[:1])


def _create_mapped_table(record_count: int) -> Records:
    """Return an empty table whose memory, if it is large, returns to the system once it is freed.

    glibc keeps freed blocks in the heap of each thread, unless they are larger than 32 MiB.
    """
    if record_count * moments.MOMENTS.itemsize < _MIN_MAPPED_TABLE_BYTES:
        return moments.create_table(record_count)
    reserved_count = max(record_count, _MAX_HEAP_BLOCK_BYTES // moments.MOMENTS.itemsize + 1)
    table = np.empty(reserved_count, moments.MOMENTS)[:record_count]  # the rest is never resident
    moments.clear_table(table)
    return table


def _merge_rows(table: Records, other_table: Records, row_indices: Ints) -> None:
    """Merge row `i` of `other_table` into row `row_indices[i]` of `table`."""
    position_count = other_table.shape[1]
    indices = row_indices[:, None] * position_count + np.arange(position_count)
    moments.merge_tables(table, other_table, indices)


def flatten_group_moments(table: Records) -> Records:
    """Return a flat copy of the moments in `table`, with the global row 0 made empty."""
    table = table.copy()
    table[0] = moments.create_table(1)
    return table.reshape(-1)
