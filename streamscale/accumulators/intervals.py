"""The accumulator of one pass for exact quantiles: the values inside some intervals."""

from functools import partial

import numpy as np

from streamscale.accumulators.requests import StatisticsRequest
from streamscale.kernels import intervals as kernels
from streamscale.kernels.arena import Arena
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.intervals import AT_LOW, BIN, COLLECT, COLLECTED_VALUE
from streamscale.kernels.selection import select_order_statistics
from streamscale.model.array_types import Floats, Ints, Records

VALUE_BYTES = 8
COUNTER_BYTES = 8 * (kernels.COUNTER_COUNT + 1)
"""The memory of one interval in each accumulator, besides its bins and values."""


class _ScratchArena(Arena):
    """Holds the values that one kernel call collects, until their number is known."""


class IntervalTable:
    """The intervals of one pass, which all of its tasks share.

    Args:
        intervals: `INTERVAL` records, sorted by statistic and then by value. Their `offset` is
            assigned here.
        stat_indices: The statistic of each interval.
        stat_count: The number of statistics, including those without an interval.
    """

    def __init__(self, intervals: Records, stat_indices: Ints, stat_count: int) -> None:
        is_collected = intervals["mode"] == COLLECT
        for mask in (is_collected, ~is_collected):
            sizes = intervals["size"][mask]
            intervals["offset"][mask] = np.cumsum(sizes) - sizes
        self.records = intervals
        self.bounds = np.stack([intervals["low"], intervals["high"]])
        self.stat_offsets = np.searchsorted(stat_indices, np.arange(stat_count + 1))
        """Statistic `s` has the intervals `stat_offsets[s] : stat_offsets[s + 1]`."""
        self.value_capacity = int(intervals["size"][is_collected].sum())
        self.bin_count = int(intervals["size"][~is_collected].sum())

    @property
    def value_capacities(self) -> Ints:
        """The number of values that each interval can collect."""
        return np.where(self.records["mode"] == COLLECT, self.records["size"], 0)

    def build_request(self, state_bytes: int) -> StatisticsRequest:
        """Return the request for these intervals. Its caller holds `state_bytes` meanwhile."""
        return StatisticsRequest(
            partial(IntervalAccumulator, self),
            size_bytes=len(self.records) * COUNTER_BYTES + self.bin_count * BIN.itemsize,
            merged_bytes=self.value_capacity * VALUE_BYTES + state_bytes,
        )


class IntervalAccumulator:
    """Counts the values inside the intervals of `table`, and bins or collects them.

    A task keeps a list of the values that it collects. Only the accumulator that the others are
    merged into needs the full capacity of every interval.
    """

    def __init__(self, table: IntervalTable) -> None:
        self._table = table
        self.counts = np.zeros((len(table.records), kernels.COUNTER_COUNT), np.int64)
        self.bins = np.zeros(table.bin_count, BIN)
        self.bins["min"] = np.inf
        self.bins["max"] = -np.inf
        self._pending_chunks: list[Records] = []
        self._pending_count = 0
        self._stored_values: Floats | None = None
        self._stored_counts = np.zeros(len(table.records), np.int64)

    def update(self, blocks: Blocks) -> None:
        table = self._table
        arena = _ScratchArena.acquire_from_pool()
        scratch_bytes = min(len(blocks.values), table.value_capacity) * COLLECTED_VALUE.itemsize
        arena.allocate_bytes(scratch_bytes)
        scratch = arena.bytes[:scratch_bytes].view(COLLECTED_VALUE)
        record_count = kernels.update_intervals(
            blocks.values,
            blocks.weights,
            blocks.runs,
            table.stat_offsets,
            table.bounds,
            table.records,
            self.counts,
            self.bins,
            scratch,
        )
        if record_count:
            # Copying bytes is much faster than copying records.
            chunk = scratch[:record_count].view(np.uint8).copy()
            self._pending_chunks.append(chunk.view(COLLECTED_VALUE))
            self._pending_count += record_count
        arena.release_to_pool()
        # A pending value takes twice the memory of a stored one, and a task may read all rows.
        if self._pending_count > table.value_capacity // 2:
            self._store_pending_chunks()

    def merge(self, other: IntervalAccumulator) -> None:
        self.counts += other.counts
        if len(self.bins):
            self.bins["count"] += other.bins["count"]
            np.minimum(self.bins["min"], other.bins["min"], out=self.bins["min"])
            np.maximum(self.bins["max"], other.bins["max"], out=self.bins["max"])
        self._pending_chunks += other._list_chunks()
        self._store_pending_chunks()

    def select_collected(self, interval_indices: Ints, ranks: Ints) -> Floats:
        """Return the value at each of `ranks` among the values of a collected interval.

        `interval_indices` is broadcast against `ranks`.
        """
        stored_values = self._store_pending_chunks()
        intervals = self._table.records[interval_indices]
        interior_ranks = ranks - self.counts[interval_indices, AT_LOW]
        results = np.where(interior_ranks < 0, intervals["low"], intervals["high"])
        is_interior = interior_ranks >= 0
        is_interior &= interior_ranks < self._stored_counts[interval_indices]

        value_indices = (intervals["offset"] + interior_ranks)[is_interior]
        order = value_indices.argsort(kind="stable")
        sorted_intervals = np.broadcast_to(interval_indices, ranks.shape)[is_interior][order]
        starts = self._table.records["offset"][sorted_intervals]
        stops = starts + self._stored_counts[sorted_intervals]
        values = np.empty(len(order))
        select_order_statistics(stored_values, starts, stops, value_indices[order], values)
        results.put(np.flatnonzero(is_interior)[order], values)
        return results

    def _store_pending_chunks(self) -> Floats:
        """Move the pending values to their intervals' slices of one array, and return it."""
        table = self._table
        if self._stored_values is None:
            self._stored_values = np.empty(table.value_capacity)
        for chunk in self._pending_chunks:
            kernels.store_collected(chunk, table.records, self._stored_counts, self._stored_values)
        self._pending_chunks = []
        self._pending_count = 0
        return self._stored_values

    def _list_chunks(self) -> list[Records]:
        """Return all collected values, pending or stored, as `COLLECTED_VALUE` records."""
        if self._stored_values is None:
            return self._pending_chunks
        table = self._table
        stops = table.records["offset"] + self._stored_counts
        is_used = np.arange(table.value_capacity) < np.repeat(stops, table.value_capacities)
        chunk = np.empty(self._stored_counts.sum(), COLLECTED_VALUE)
        chunk["value"] = self._stored_values[is_used]
        chunk["interval_index"] = np.repeat(np.arange(len(table.records)), self._stored_counts)
        chunk["repeat_count"] = 1
        return [*self._pending_chunks, chunk]
