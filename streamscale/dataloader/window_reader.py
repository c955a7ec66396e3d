"""Assigns windows to shards, and reads the rows that a shard's windows cover.

Windows are numbered in the order of their first rows. A shard is a set of ranges of those numbers.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.row_selection import RowRules
from streamscale.dataloader.series import scan_series
from streamscale.dataloader.shards import Shard, has_stable_order, select_from_cycles
from streamscale.dataloader.splits import (
    BatchColumns,
    LoaderSplit,
    iter_loader_splits,
    list_row_indices,
)
from streamscale.dataloader.windows import WindowShape
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints
from streamscale.sources.dataset import Dataset

# A shuffled shard has about this many ranges of windows, so that it represents sorted data.
_RANGES_PER_SHUFFLED_SHARD = 64
# The rows that are read consecutively in a shuffle. The windows at their end need another split.
_MIN_SPLITS_PER_SECTION = 16

type WindowSelection = tuple[LoaderSplit, Ints, NDArray[np.bool_]]
"""A split, the indices of its rows that the windows cover, and which of those start a window."""


@fast_dataclass(eq=False)
class _WindowSet:
    """Ascending sequences of windows. Sequence `i` has `counts[i]`, from row `first_rows[i]` on."""

    first_rows: Ints
    counts: Ints
    stride: int

    def select_numbers(self, starts: Ints, stops: Ints) -> _WindowSet:
        """Return the windows whose numbers are in the ascending ranges from `starts` to `stops`."""
        offsets = np.cumulative_sum(self.counts, include_initial=True)
        cuts = np.sort(np.concatenate([offsets, starts, stops]))
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # `np.unique` would import `numpy.ma`
        numbers = cuts[:-1]
        is_selected = np.searchsorted(starts, numbers, "right") > stops.searchsorted(
            numbers, "right"
        )
        numbers = numbers[is_selected]
        sequences = np.searchsorted(offsets, numbers, "right") - 1
        first_rows = self.first_rows[sequences] + (numbers - offsets[sequences]) * self.stride
        return _WindowSet(first_rows, np.diff(cuts)[is_selected], self.stride)

    def select_rows(self, start_row: int, stop_row: int) -> _WindowSet:
        """Return the windows whose first rows are from `start_row` to `stop_row`."""
        start, stop = np.searchsorted(self.first_rows, [start_row, stop_row])
        sequences = slice(max(start - 1, 0), stop)
        first_rows = self.first_rows[sequences]
        skip_counts = np.maximum(-((first_rows - start_row) // self.stride), 0)
        stop_counts = np.minimum(-((first_rows - stop_row) // self.stride), self.counts[sequences])
        is_selected = skip_counts < stop_counts
        first_rows = first_rows + skip_counts * self.stride
        counts = stop_counts - skip_counts
        return _WindowSet(first_rows[is_selected], counts[is_selected], self.stride)

    @property
    def last_rows(self) -> Ints:
        """The first row of the last window of each sequence."""
        return self.first_rows + (self.counts - 1) * self.stride

    def list_first_rows(self) -> Ints:
        """Return the first row of every window."""
        return _concatenate_ranges(self.first_rows, self.counts, self.stride)

    def list_covered_rows(self, span: int, rows: range) -> Ints:
        """Return those of `rows` that are in a window of `span` rows, relative to `rows.start`."""
        if self.stride <= span:
            starts = self.first_rows
            stops = self.last_rows + span
        else:
            starts = self.list_first_rows()
            stops = starts + span
        stops = np.minimum(stops, np.append(starts[1:], rows.stop))  # sequences may overlap
        starts = np.maximum(starts, rows.start)
        counts = np.maximum(stops - starts, 0)
        if counts.sum() == len(rows):
            return list_row_indices(len(rows))
        return _concatenate_ranges(starts - rows.start, counts, step=1)


class WindowReader:
    """Reads `columns` for the windows of any shard of `dataset`.

    The constructor reads the columns `series_names` and those of `where`, and raises if a series is
    not contiguous or if there is no window.
    """

    def __init__(
        self,
        dataset: Dataset,
        columns: BatchColumns,
        shape: WindowShape,
        series_names: Sequence[str],
        thread_count: int,
    ) -> None:
        if not has_stable_order(dataset):
            raise OptionError(
                f"window does not support {dataset.sources[0].label}: a query or a stream may "
                "return its rows in another order each time; collect it, or write it to a file"
            )
        self._columns = replace(columns, rules=RowRules())
        self._span = shape.span
        self._thread_count = thread_count
        layout = scan_series(dataset, series_names, columns.rules, shape.span, thread_count)
        if not len(layout.run_starts):
            raise DataError(
                f"window={shape.length} and horizon={shape.horizon} need {shape.span:,} "
                "consecutive rows of one series, but the data has at most "
                f"{layout.max_run_length:,}; check series and where, or use a shorter window"
            )
        counts = (layout.run_lengths - shape.span) // shape.stride + 1
        self._windows = _WindowSet(layout.run_starts, counts, shape.stride)
        self._sources = layout.sources
        self._source_rows = layout.source_rows
        self._row_group_starts = [
            np.cumsum([rows.start, *source.list_row_group_row_counts()[:-1]])
            for source, rows in zip(layout.sources, layout.source_rows, strict=True)
        ]

    def count_samples(self) -> int:
        """Return the number of windows in all shards."""
        return int(self._windows.counts.sum())

    def read_shard(
        self, shard: Shard, rng: np.random.Generator | None
    ) -> Generator[WindowSelection]:
        """Yield the rows of the windows of `shard`. Those of each window are consecutive.

        With `rng`, sections of several row groups come in random order.
        """
        windows = self._select_shard(shard, is_shuffled=rng is not None)
        if rng is None:
            yield from self._read_windows(windows)
            return
        sections = self._list_sections()
        for index in rng.permutation(len(sections)):
            yield from self._read_windows(windows.select_rows(*sections[index]))

    def _select_shard(self, shard: Shard, *, is_shuffled: bool) -> _WindowSet:
        """Take one range from each cycle of `shard.count` equal ranges, then a part of the rest."""
        window_count = self.count_samples()
        common_size = shard.get_min_size(window_count) if is_shuffled else 0
        range_size = max(common_size // _RANGES_PER_SHUFFLED_SHARD, 1)
        cycle_count = common_size // range_size
        starts = select_from_cycles(np.arange(cycle_count), shard) * range_size
        remainder = shard.select_range(window_count, cycle_count * range_size)
        return self._windows.select_numbers(
            np.append(starts, remainder.start), np.append(starts + range_size, remainder.stop)
        )

    def _list_sections(self) -> list[tuple[int, int]]:
        """Divide all rows at the starts of row groups, and return each part's start and stop."""
        starts = np.concatenate(self._row_group_starts)
        section_rows = _MIN_SPLITS_PER_SECTION * self._columns.split_row_count
        _, first_indices = np.unique(starts // section_rows, return_index=True)
        return list(pairwise([*starts[first_indices].tolist(), self._source_rows[-1].stop]))

    def _read_windows(self, windows: _WindowSet) -> Iterator[WindowSelection]:
        for split, rows in self._iter_splits(windows):
            overlapping = windows.select_rows(rows.start - self._span + 1, rows.stop)
            if not len(overlapping.counts):
                continue
            row_indices = overlapping.list_covered_rows(self._span, rows)
            first_rows = windows.select_rows(rows.start, rows.stop).list_first_rows()
            is_start = np.zeros(len(rows), bool)
            is_start[first_rows - rows.start] = True
            if len(row_indices) < len(rows):
                is_start = is_start[row_indices]
            yield split, row_indices, is_start

    def _iter_splits(self, windows: _WindowSet) -> Iterator[tuple[LoaderSplit, range]]:
        """Yield the splits from the first of `windows` to the last, with their row numbers."""
        if not len(windows.counts):
            return
        start_row = int(windows.first_rows[0])
        stop_row = int(windows.last_rows[-1]) + self._span
        start_index = bisect_right(self._source_rows, start_row, key=lambda rows: rows.stop)
        stop_index = bisect_left(self._source_rows, stop_row, key=lambda rows: rows.start)
        for index in range(start_index, stop_index):
            source = self._sources[index]
            row_group_starts = self._row_group_starts[index]
            first_group = max(bisect_right(row_group_starts, start_row) - 1, 0)
            row_groups = None
            if len(row_group_starts) > 1:
                row_groups = range(first_group, bisect_left(row_group_starts, stop_row))
            row = int(row_group_starts[first_group])
            for split in iter_loader_splits(source, row_groups, self._columns, self._thread_count):
                yield split, range(row, row + len(split))
                row += len(split)
                if row >= stop_row:
                    return


def _concatenate_ranges(starts: Ints, counts: Ints, step: int) -> Ints:
    """Return `counts[i]` numbers from `starts[i]` on, `step` apart, for each `i` in turn."""
    offsets = np.cumulative_sum(counts, include_initial=True) * step
    numbers = np.arange(0, offsets[-1], step)
    numbers += np.repeat(starts - offsets[:-1], counts)
    return numbers
