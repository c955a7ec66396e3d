"""Finding the runs of a dataset, in one pass over its series keys and the columns of `where`.

A run is a maximal sequence of consecutive rows that belong to one series and match `where`.
Rows are numbered over all sources, including those that do not match.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.columnar.numbers import view_as_numpy
from streamscale.columnar.row_selection import RowRules, take_rows
from streamscale.dataloader.splits import (
    BatchColumns,
    LoaderSplit,
    count_source_rows,
    iter_loader_splits,
    list_row_indices,
)
from streamscale.errors import DataError
from streamscale.execution.prefetch import prefetch_results
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Codes, Ints
from streamscale.sources.dataset import Dataset
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.source import Source

if TYPE_CHECKING:
    from streamscale.columnar.groups import GroupIndex


@fast_dataclass(eq=False)
class SeriesLayout:
    """The result of `scan_series`."""

    sources: list[Source]
    """In the order of their rows. Those that `where` excludes by partition keys are omitted."""
    source_rows: list[range]
    run_starts: Ints
    run_lengths: Ints
    max_run_length: int
    """Over all runs, including those that were too short to keep."""


@fast_dataclass(eq=False)
class _SplitRuns:
    """The runs of one split, as if it were the whole dataset."""

    source: Source | None
    """None for a file that `where` excludes by its partition keys."""
    row_count: int
    starts: Ints
    stops: Ints
    keys: GroupIndex | None = None
    key_indices: Codes | None = None
    """For each run, an index into `keys`."""


def scan_series(
    dataset: Dataset,
    key_names: Sequence[str],
    rules: RowRules,
    min_run_length: int,
    thread_count: int,
) -> SeriesLayout:
    """Return the runs of at least `min_run_length` rows. Raise if a series is not contiguous."""
    tasks = (
        task
        for source in _sort_sources(dataset)
        for task in _iter_scan_tasks(source, key_names, rules)
    )
    joiner = _RunJoiner(key_names, min_run_length)
    sources: list[Source] = []
    source_rows: list[range] = []
    row_count = 0
    with closing(prefetch_results(tasks, thread_count if thread_count > 1 else 0)) as results:
        for split_runs in results:
            rows = range(row_count, row_count + split_runs.row_count)
            row_count = rows.stop
            joiner.add_split(split_runs, rows.start)
            if sources and split_runs.source is sources[-1]:
                source_rows[-1] = range(source_rows[-1].start, rows.stop)
            elif split_runs.source is not None:
                sources.append(split_runs.source)
                source_rows.append(rows)
    run_starts, run_stops = joiner.finish_runs()
    run_lengths = run_stops - run_starts
    return SeriesLayout(sources, source_rows, run_starts, run_lengths, joiner.max_run_length)


def _sort_sources(dataset: Dataset) -> list[Source]:
    """Order files by the given path that lists them, and then with `month=2` before `month=10`."""
    root_indices = {root: index for index, root in enumerate(dataset.discovery.roots)}
    root_by_location = {file.location: file.root for file in dataset.discovery.files}

    def get_sort_key(source: Source) -> list[int | str]:
        if source.location is None:
            return []
        parts = re.split(r"([0-9]+)", source.location.path)
        path_key = [int(part) if index % 2 else part for index, part in enumerate(parts)]
        return [root_indices[root_by_location[source.location]], *path_key]

    return sorted(dataset.sources, key=get_sort_key)


def _iter_scan_tasks(
    source: Source, key_names: Sequence[str], rules: RowRules
) -> Iterator[partial[_SplitRuns]]:
    """Yield a task for each split of `source`, or a single one if no column has to be read."""
    partition_matches = evaluate_partition_filter(source, rules)
    if partition_matches is False:  # its rows are a gap, whose length does not matter
        no_rows = np.empty(0, np.int64)
        yield partial(_SplitRuns, None, 1, no_rows, no_rows)
        return
    if partition_matches:
        rules = RowRules()
    if not key_names and rules.where is None:
        if row_count := count_source_rows(source, None, thread_count=1):
            yield partial(_SplitRuns, source, row_count, np.array([0]), np.array([row_count]))
        return
    columns = BatchColumns.without_features(key_names, rules)
    for split in iter_loader_splits(source, None, columns, thread_count=1):
        yield partial(_find_split_runs, split)


def _find_split_runs(split: LoaderSplit) -> _SplitRuns:
    source = split.source
    if split.columns.rules.where is None:
        rows = list_row_indices(len(split))
    else:
        rows = np.flatnonzero(split.evaluate_filter())
    if not len(rows):
        return _SplitRuns(source, len(split), rows, rows)
    is_start = np.zeros(len(rows), bool)
    is_start[0] = True
    if len(rows) < len(split):
        is_start[1:] = np.diff(rows) > 1
    keys = None
    key_indices = None
    if split.columns.typed_names:
        keys, key_indices = _mark_key_changes(split, rows, is_start)
    start_indices = np.flatnonzero(is_start)
    stops = np.append(rows[start_indices[1:] - 1], rows[-1]) + 1
    return _SplitRuns(source, len(split), rows[start_indices], stops, keys, key_indices)


def _mark_key_changes(
    split: LoaderSplit, rows: Ints, is_start: NDArray[np.bool_]
) -> tuple[GroupIndex, Codes]:
    """Set `is_start` for each of `rows` whose series key differs from that of the previous one.

    Return the keys in order of appearance, and an index into them for each start.
    """
    from streamscale.columnar.groups import GroupIndex

    source = split.source
    key_names = split.columns.typed_names
    batch = split.read_record_batch(with_features=False)
    arrays = [source.get_leaf_array(batch, name) for name in key_names]
    if len(rows) < len(split):
        arrays = [take_rows(array, rows) for array in arrays]
    # Comparing neighbors is far cheaper than hashing, which is left for the rows that may differ.
    is_candidate = is_start.copy()
    for array in arrays:
        is_candidate[1:] |= _mask_possible_changes(array)
    candidates = np.flatnonzero(is_candidate)
    if len(candidates) < len(rows):
        arrays = [take_rows(array, candidates) for array in arrays]
    with source.add_label_to_errors():
        key_types = source.get_partition_key_types(key_names)
        keys, key_indices = GroupIndex.from_columns(arrays, key_types)
    is_start[candidates[1:]] |= key_indices[1:] != key_indices[:-1]
    return keys, key_indices[is_start[candidates]]


def _mask_possible_changes(array: pa.Array) -> NDArray[np.bool_]:
    """Return, for each row but the first, False if it is known to equal the previous row."""
    if pa.types.is_dictionary(array.type):
        array = array.indices
    if array.null_count or not pa.types.is_integer(array.type):
        return np.ones(len(array) - 1, bool)
    values = view_as_numpy(array)
    return np.asarray(values[1:] != values[:-1])


class _RunJoiner:
    """Joins the runs of consecutive splits, and keeps those of at least `min_run_length` rows."""

    def __init__(self, key_names: Sequence[str], min_run_length: int) -> None:
        self.max_run_length = 0
        self._key_names = key_names
        self._min_run_length = min_run_length
        self._seen_keys: GroupIndex | None = None
        self._kept_runs: list[Ints] = []
        # The last run so far, which the next split may continue. It is initially empty.
        self._open_run = np.zeros((2, 1), np.int64)
        self._open_series_id = 0

    def add_split(self, split_runs: _SplitRuns, first_row: int) -> None:
        new_runs = first_row + np.stack([split_runs.starts, split_runs.stops])
        if not new_runs.size:
            return
        series_ids = self._assign_series_ids(split_runs)
        starts, stops = np.concatenate([self._open_run, new_runs], axis=1)
        is_boundary = (starts[1:] != stops[:-1]) | (series_ids[1:] != series_ids[:-1])
        runs = np.stack([starts[np.append(True, is_boundary)], stops[np.append(is_boundary, True)]])
        self._keep_long_runs(runs[:, :-1])
        self._open_run = runs[:, -1:]
        self._open_series_id = series_ids[-1]

    def finish_runs(self) -> Ints:
        """Return the starts and the stops of the kept runs."""
        self._keep_long_runs(self._open_run)
        return np.concatenate(self._kept_runs, axis=1)

    def _keep_long_runs(self, runs: Ints) -> None:
        lengths = runs[1] - runs[0]
        self.max_run_length = int(lengths.max(initial=self.max_run_length))
        self._kept_runs.append(runs[:, lengths >= self._min_run_length])

    def _assign_series_ids(self, split_runs: _SplitRuns) -> Ints:
        """Return the series ID of the open run, and then that of each run of `split_runs`."""
        keys = split_runs.keys
        if keys is None or split_runs.source is None:
            return np.zeros(1 + len(split_runs.starts), np.int64)
        if self._seen_keys is None:
            self._seen_keys = keys.create_empty(len(self._key_names))
        self._seen_keys, id_by_key = self._seen_keys.merge_groups(keys)
        series_ids = np.append(self._open_series_id, id_by_key[split_runs.key_indices])
        # IDs are assigned in order of appearance, so they decrease only where a series returns.
        returning_ids = series_ids[1:][np.diff(series_ids) < 0]
        if len(returning_ids):
            series = self._seen_keys.describe_group(int(returning_ids[0]) - 1, self._key_names)
            raise DataError(
                f"the rows of the series {series} are not contiguous: in {split_runs.source.label} "
                f"they resume after those of another series; sort the data by "
                f"{', '.join(self._key_names)} and then by time, or name other keys with series= "
                "(series=[] for a single series)"
            )
        return series_ids
