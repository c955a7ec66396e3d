"""Assigns rows to shards. The assignment ignores the seed, so workers need not agree on one.

There are three strategies:

- By content, for a query, whose rows may come in another order each time.
- By row ranges, when all row counts are known. A shard reads only its row groups.
- Interleaved otherwise. Every shard reads all rows, and keeps one in every `shard_count`.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.row_selection import RowRules
from streamscale.dataloader.splits import (
    BatchColumns,
    LoaderSplit,
    count_source_rows,
    iter_loader_splits,
    list_row_indices,
)
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Bytes, Ints
from streamscale.sources.dataset import Dataset
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.source import Source

# If the data is sorted, a shard with fewer row groups than this is not representative of it.
_MIN_SHUFFLED_ROW_GROUPS = 16
_UNKNOWN_ROW_COUNT = 1 << 62  # larger than any real count, so it is a valid `stop`
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

type RowSelection = tuple[LoaderSplit, Ints]
"""A split, and the indices of its rows that belong to the shard."""


@fast_dataclass
class Shard:
    """Part `index` of `count` disjoint parts of a dataset's samples, which are rows or windows."""

    index: int
    count: int
    sizes: Sequence[int] | None = None
    """The size of every shard. By default they are equal, and the first take the remainder."""

    def get_min_size(self, sample_count: int) -> int:
        return min(self.sizes) if self.sizes else sample_count // self.count

    def select_range(self, sample_count: int, assigned_size: int = 0) -> range:
        """Return this shard's consecutive part of `range(sample_count)`.

        The first `assigned_size * count` samples are omitted, since each shard has as many of them.
        """
        if self.sizes:
            start = sum(self.sizes[: self.index])
            size = self.sizes[self.index]
        else:
            base_size, remainder = divmod(sample_count, self.count)
            start = self.index * base_size + min(self.index, remainder)
            size = base_size + 1 if self.index < remainder else base_size
        start += (self.count - self.index) * assigned_size
        return range(start, start + size - assigned_size)


def select_from_cycles(cycles: Ints, shard: Shard) -> Ints:
    """Return the number that `shard` takes from each of `cycles` of `shard.count` numbers.

    Each cycle is rotated by a hash of its index, so that periodic data does not bias a shard.
    """
    return cycles * shard.count + (_hash_integers(cycles) + shard.index) % shard.count


def has_stable_order(dataset: Dataset) -> bool:
    """Return whether `dataset` has the same rows in the same order each time it is read."""
    source = dataset.sources[0]
    return source.select_shard(list(source.schema.fields), shard_index=0, shard_count=2) is None


@fast_dataclass
class _Segment:
    """The rows from `start` to `stop` of those that match `where` in a source or a row group."""

    source: Source
    columns: BatchColumns
    row_groups: range | None = None
    start: int = 0
    stop: int = _UNKNOWN_ROW_COUNT
    match_bitmap: Bytes | None = None
    """A bit for each row, if `where` was evaluated in advance and only some rows matched."""

    @property
    def is_counted(self) -> bool:
        return self.stop != _UNKNOWN_ROW_COUNT

    def iter_selections(self, thread_count: int) -> Iterator[RowSelection]:
        split_offset = 0
        match_count = 0
        for split in iter_loader_splits(self.source, self.row_groups, self.columns, thread_count):
            matching_rows = self._find_matching_rows(split, split_offset)
            row_indices = matching_rows[max(self.start - match_count, 0) : self.stop - match_count]
            if len(row_indices):
                yield split, row_indices
            split_offset += len(split)
            match_count += len(matching_rows)
            if match_count >= self.stop:
                return

    def _find_matching_rows(self, split: LoaderSplit, split_offset: int) -> Ints:
        """Return the rows that match `where` in `split`, which follows `split_offset` rows."""
        if self.columns.rules.where is not None:
            return np.flatnonzero(split.evaluate_filter())
        if self.match_bitmap is None:
            return list_row_indices(len(split))
        byte_offset, bit_offset = divmod(split_offset, 8)
        bits = np.unpackbits(self.match_bitmap[byte_offset:], count=bit_offset + len(split))
        return np.flatnonzero(bits[bit_offset:].view(bool))

    def with_row_count(self, thread_count: int) -> _Segment:
        """Return this segment with a known `stop`, and with `where` replaced by a bitmap.

        Only the columns that `where` tests are read.
        """
        if self.is_counted:
            return self
        if self.columns.rules.where is None:
            return replace(self, stop=count_source_rows(self.source, self.row_groups, thread_count))
        filter_columns = BatchColumns.without_features((), self.columns.rules)
        splits = iter_loader_splits(self.source, self.row_groups, filter_columns, thread_count)
        bitmap, row_count = _pack_masks(split.evaluate_filter() for split in splits)
        match_count = int(np.bitwise_count(bitmap).sum())
        return replace(
            self,
            columns=replace(self.columns, rules=RowRules()),
            stop=match_count,
            match_bitmap=bitmap if 0 < match_count < row_count else None,
        )


class ShardReader:
    """Reads `columns` from any shard of `dataset`."""

    def __init__(self, dataset: Dataset, columns: BatchColumns, thread_count: int) -> None:
        self._columns = columns
        self._thread_count = thread_count
        self._source_segments: list[_Segment] = []
        self._row_group_segments: list[_Segment] | None = None
        for source in dataset.sources:
            partition_matches = evaluate_partition_filter(source, columns.rules)
            if partition_matches is None:  # `where` depends on the rows
                self._source_segments.append(_create_source_segment(source, columns))
            elif partition_matches:
                unfiltered_columns = replace(columns, rules=RowRules())
                self._source_segments.append(_create_source_segment(source, unfiltered_columns))
        self._has_stable_order = has_stable_order(dataset) or not self._source_segments

    def count_samples(self) -> int | None:
        """Return the number of matching rows, or None for a query or a stream.

        This evaluates `where` once and for all, so that reading the rows later needs no polars.
        """
        if not self._has_stable_order:
            return None
        segments = self._source_segments
        if not all(segment.is_counted for segment in segments):
            segments = [
                segment.with_row_count(self._thread_count)
                for segment in self._get_row_group_segments()
            ]
            self._row_group_segments = segments
        return sum(segment.stop for segment in segments)

    def count_query_shard(self, shard: Shard) -> int:
        """Return the number of matching rows in `shard` of a query or a stream, by reading it."""
        return self._select_by_content(shard).with_row_count(self._thread_count).stop

    def read_shard(self, shard: Shard, rng: np.random.Generator | None) -> Generator[RowSelection]:
        """Yield a shard's rows. With `rng`, its row groups come in random order where possible."""
        is_shuffled = rng is not None
        if shard.count == 1:
            segments = self._source_segments
            if is_shuffled or self._row_group_segments:
                segments = self._get_row_group_segments()
        elif not self._has_stable_order:
            segments = [self._select_by_content(shard)]
        else:
            if self._columns.rules.where is not None:
                self.count_samples()
            segments = [segment for segment in self._get_row_group_segments() if segment.stop]
            is_counted = all(segment.is_counted for segment in segments)
            has_few_row_groups = len(segments) < _MIN_SHUFFLED_ROW_GROUPS * shard.count
            if not is_counted or (is_shuffled and has_few_row_groups):
                yield from _iter_interleaved(segments, shard, self._thread_count)
                return
            segments = _select_row_ranges(segments, shard)
        if rng is not None:
            segments = [segments[index] for index in rng.permutation(len(segments))]
        for segment in segments:
            if segment.stop > 0:
                yield from segment.iter_selections(self._thread_count)

    def _get_row_group_segments(self) -> list[_Segment]:
        if self._row_group_segments is None:
            self._row_group_segments = [
                row_group_segment
                for source_segment in self._source_segments
                for row_group_segment in _split_by_row_group(source_segment)
            ]
        return self._row_group_segments

    def _select_by_content(self, shard: Shard) -> _Segment:
        """Return a shard of the dataset's only source, which is a query or a stream."""
        (segment,) = self._source_segments
        names = [name for name in self._columns.names if name in segment.source.schema.fields]
        shard_source = segment.source.select_shard(names, shard.index, shard.count)
        assert shard_source is not None
        return replace(segment, source=shard_source)


def _create_source_segment(source: Source, columns: BatchColumns) -> _Segment:
    """Return a segment for all of `source`. Parquet and text files know their row counts."""
    row_count = _UNKNOWN_ROW_COUNT
    if source.location and columns.rules.where is None:
        row_count = getattr(source, "row_count", _UNKNOWN_ROW_COUNT)
    return _Segment(source, columns, stop=row_count)


def _split_by_row_group(segment: _Segment) -> list[_Segment]:
    row_counts = segment.source.list_row_group_row_counts()
    if not row_counts:
        return [segment]
    if not segment.is_counted:
        row_counts = [_UNKNOWN_ROW_COUNT] * len(row_counts)
    return [
        replace(segment, row_groups=range(index, index + 1), stop=row_count)
        for index, row_count in enumerate(row_counts)
    ]


def _pack_masks(masks: Iterable[NDArray[np.bool_]]) -> tuple[Bytes, int]:
    """Return the concatenation of `masks` as a bitmap, and its length in bits."""
    packed_masks = []
    pending_bits = np.empty(0, bool)
    bit_count = 0
    for mask in masks:
        bit_count += len(mask)
        bits = np.append(pending_bits, mask)
        aligned_length = len(bits) - len(bits) % 8
        packed_masks.append(np.packbits(bits[:aligned_length]))
        pending_bits = bits[aligned_length:]
    return np.concatenate([*packed_masks, np.packbits(pending_bits)]), bit_count


def _select_row_ranges(segments: Sequence[_Segment], shard: Shard) -> list[_Segment]:
    """Assign row groups to shards round-robin, and split some to give each shard its size."""
    shard_range = shard.select_range(sum(segment.stop for segment in segments))
    round_robin_order = sorted(range(len(segments)), key=lambda index: index % shard.count)
    segment_by_index = {}
    segment_offset = 0
    for index in round_robin_order:
        segment = segments[index]
        start = max(shard_range.start - segment_offset, 0)
        stop = min(shard_range.stop - segment_offset, segment.stop)
        if start < stop:
            segment_by_index[index] = replace(segment, start=start, stop=stop)
        segment_offset += segment.stop
    return [segment_by_index[index] for index in sorted(segment_by_index)]


def _iter_interleaved(
    segments: Sequence[_Segment], shard: Shard, thread_count: int
) -> Iterator[RowSelection]:
    """Yield one row from each cycle of `shard.count` rows, and then a part of the remainder."""
    row_count = min(sum(segment.stop for segment in segments), _UNKNOWN_ROW_COUNT)
    cycle_count = shard.get_min_size(row_count)
    remainder = shard.select_range(row_count, cycle_count)
    start = 0
    for segment in segments:
        for split, row_indices in segment.iter_selections(thread_count):
            stop = start + len(row_indices)
            cycles = np.arange(start // shard.count, min(-(-stop // shard.count), cycle_count))
            positions = select_from_cycles(cycles, shard)
            positions = np.append(positions, np.arange(remainder.start, min(remainder.stop, stop)))
            positions = positions[(positions >= start) & (positions < stop)]
            if len(positions):
                yield split, row_indices[positions - start]
            start = stop


def _hash_integers(values: Ints) -> Ints:
    """Return a 32-bit hash of each of `values`."""
    hashes = values.astype(np.uint64) * _FIBONACCI_HASH_MULTIPLIER
    hashes = (hashes ^ (hashes >> 32)) * _FIBONACCI_HASH_MULTIPLIER
    return (hashes >> 32).astype(np.int64)
