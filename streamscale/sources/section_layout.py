"""Finding the cross-sections of files and streams: the consecutive rows that share a key."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar.numbers import Mask
from streamscale.errors import DataError
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_names
from streamscale.model.array_types import Codes, Ints
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Source

if TYPE_CHECKING:  # it imports `pyarrow.compute`, which a job without groups does not need
    from streamscale.columnar.groups import GroupIndex

_KEY_TASK_BYTES = 64 << 20  # of all columns, of which a task reads only the keys


@fast_dataclass(eq=False)
class SectionLayout:
    """The cross-sections of consecutive files, whose rows are numbered as one sequence."""

    section_bounds: Ints
    """The first row of each cross-section, followed by the end of the last one."""
    sources: Sequence[Source]
    source_bounds: Ints
    """The first row of each of `sources`, followed by the end of the last one."""

    @classmethod
    def from_sources(
        cls, sources: Iterable[Source], key_names: Sequence[str], workers: Workers
    ) -> SectionLayout:
        """Read the keys of the files `sources`. Raise DataError if a group is not contiguous."""
        sources = sorted(sources, key=_get_natural_sort_key)
        tasks = [task for source in sources for task in _plan_key_tasks(source, key_names)]
        tracker = SectionTracker(key_names)
        section_starts = []
        stop_by_label = {}
        row_count = 0
        with workers.start_phase():
            for task, runs in zip(tasks, workers.run_tasks(tasks), strict=True):
                with task.source.add_label_to_errors():
                    section_starts.append(row_count + runs.starts[tracker.add_runs(runs.keys)])
                row_count += runs.row_count
                stop_by_label[task.source.label] = row_count
        section_bounds = np.concatenate([*section_starts, [row_count]])
        return cls(section_bounds, sources, np.array([0, *stop_by_label.values()]))

    def are_adjacent(self, sources: Sequence[Source]) -> bool:
        """Return whether each of `sources` directly follows the one before it."""
        indices = [self._index_by_label[source.label] for source in sources]
        return indices == list(range(indices[0], indices[0] + len(indices)))

    def get_rows(self, sources: Sequence[Source], row_groups: range | None = None) -> range:
        """Return the rows of adjacent `sources`, or those of the `row_groups` of a single one."""
        index = self._index_by_label[sources[0].label]
        rows = range(self.source_bounds[index], self.source_bounds[index + len(sources)])
        if row_groups and (row_counts := sources[0].list_row_group_row_counts()):
            return rows[sum(row_counts[: row_groups.start]) : sum(row_counts[: row_groups.stop])]
        return rows

    def get_section_bounds(self, rows: range) -> Ints:
        """Return the bounds of the cross-sections that overlap `rows`, which is not empty."""
        return self.section_bounds[_find_overlapping_bounds(self.section_bounds, rows)]

    def find_sources(self, rows: range) -> Sequence[Source]:
        """Return the files that hold `rows`."""
        bounds = _find_overlapping_bounds(self.source_bounds, rows)
        return self.sources[bounds.start : bounds.stop - 1]

    def select_sources(self, sources: Sequence[Source]) -> SectionLayout:
        """Return the layout of `sources` and of the files that share a cross-section with them."""
        indices = [self._index_by_label[source.label] for source in sources]
        start = min(indices)
        stop = max(indices) + 1
        rows = range(self.source_bounds[start], self.source_bounds[stop])
        section_bounds = np.array([rows.start])
        if rows:
            section_bounds = self.get_section_bounds(rows)
            section_rows = range(section_bounds[0], section_bounds[-1])
            bounds = _find_overlapping_bounds(self.source_bounds, section_rows)
            start = min(start, bounds.start)
            stop = max(stop, bounds.stop - 1)
        source_bounds = self.source_bounds[start : stop + 1]
        return SectionLayout(section_bounds, self.sources[start:stop], source_bounds)

    @cached_property
    def _index_by_label(self) -> dict[str, int]:
        return {source.label: index for index, source in enumerate(self.sources)}


def _find_overlapping_bounds(bounds: Ints, rows: range) -> slice:
    """Return the slice of `bounds` from the last at or before `rows` to the first after them."""
    start = int(bounds.searchsorted(rows.start, "right")) - 1
    return slice(start, int(bounds.searchsorted(rows.stop)) + 1)


def _get_natural_sort_key(source: Source) -> list[str | int]:
    """Return a key by which `part.10.parquet` follows `part.9.parquet`, as its rows do."""
    parts = re.split(r"([0-9]+)", source.label)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class SectionTracker:
    """Follows the keys `key_names` of consecutive rows, and raises DataError if one recurs."""

    def __init__(self, key_names: Sequence[str]) -> None:
        from streamscale.columnar.groups import GroupIndex

        self._key_names = key_names
        self.keys = GroupIndex.create_empty(len(key_names))
        """The key of each cross-section so far."""

    def add_runs(self, run_keys: GroupIndex) -> Mask:
        """Add runs of rows that have one key each. Return which of them start a cross-section."""
        if not len(run_keys):
            return np.zeros(0, bool)
        last_id = len(self.keys)
        self.keys, section_ids = self.keys.merge_groups(run_keys)
        increments = np.diff(section_ids, prepend=last_id)
        if increments.min() < 0:
            group = run_keys.describe_group(int(np.argmax(increments < 0)), self._key_names)
            raise DataError(
                f"the rows of the group {group} are not contiguous, which over= requires of files "
                f"and streams; sort the data by {format_names(self._key_names)}, or transform it "
                "as a frame in memory"
            )
        return increments > 0

    def add_batch(self, source: Source, batch: pa.RecordBatch) -> Ints:
        """Add a non-empty `batch` of `source`. Return the rows that start a cross-section."""
        keys, codes = encode_keys(source, batch, self._key_names)
        run_starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
        return run_starts[self.add_runs(keys.take_groups(codes[run_starts]))]


def encode_keys(
    source: Source, batch: pa.RecordBatch, key_names: Sequence[str]
) -> tuple[GroupIndex, Codes]:
    """Return what `GroupIndex.from_columns` does for the keys of `batch`, a batch of `source`."""
    from streamscale.columnar.groups import GroupIndex

    arrays = [source.get_leaf_array(batch, name) for name in key_names]
    return GroupIndex.from_columns(arrays, source.get_partition_key_types(key_names))


def align_to_sections(
    source: Source, batches: Iterable[pa.RecordBatch], key_names: Sequence[str]
) -> Iterator[tuple[pa.RecordBatch, Ints]]:
    """Yield the rows of `batches` as batches of complete cross-sections, with their bounds."""
    tracker = SectionTracker(key_names)
    pending: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        section_starts = tracker.add_batch(source, batch)
        if not len(section_starts):
            pending.append(batch)
            continue
        last_start = int(section_starts[-1])
        if pending or last_start:
            bounds = np.union1d([0], sum(map(len, pending)) + section_starts)
            yield pa.concat_batches([*pending, batch[:last_start]]), bounds
        pending = [batch[last_start:]]
    if pending:
        yield pa.concat_batches(pending), np.array([0, sum(map(len, pending))])


class _KeyRuns(NamedTuple):
    """The runs of equal keys in `row_count` rows."""

    row_count: int
    starts: Ints
    keys: GroupIndex


@fast_dataclass(eq=False)
class _KeyTask:
    """Finds the runs of equal keys in `row_groups` of `source`, or in all rows if that is None."""

    source: Source
    row_groups: range | None
    key_names: Sequence[str]
    size = 0

    def __call__(self) -> _KeyRuns:
        source = self.source
        stored_names = [name for name in self.key_names if name in source.schema.fields]
        # Some readers count no rows if no column is read.
        field_names = stored_names or source.schema.arrow.names[:1]
        tracker = SectionTracker(self.key_names)
        starts = [np.zeros(0, np.int64)]
        row_count = 0
        with source.add_label_to_errors():
            for batch in filter(len, source.iter_batches(field_names, self.row_groups, 1)):
                starts.append(row_count + tracker.add_batch(source, batch))
                row_count += len(batch)
        return _KeyRuns(row_count, np.concatenate(starts), tracker.keys)


def _plan_key_tasks(source: Source, key_names: Sequence[str]) -> list[_KeyTask]:
    if not isinstance(source, ParquetSource):
        return [_KeyTask(source, None, key_names)]
    splits = source.plan_output_splits(_KEY_TASK_BYTES)
    return [_KeyTask(source, split.index_range, key_names) for split in splits]
