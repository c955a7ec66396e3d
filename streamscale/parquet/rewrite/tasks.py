"""Dividing a rewrite into tasks, each of which reads, transforms and encodes a batch of pages.

The tasks may run on any threads, and their results are written in order.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from streamscale.model.array_types import Ints, Records
from streamscale.parquet.arrow_reader import ArrowReader
from streamscale.parquet.column_reader import ColumnReader, RowRangePlanner
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.records import COPY, DECODE, PAGE, SPLICE
from streamscale.parquet.page_batches import (
    PageBatch,
    group_chunks,
    iter_page_ranges,
    read_page_batch,
)
from streamscale.parquet.rewrite import page_encoding
from streamscale.parquet.rewrite.by_values import transform_by_values
from streamscale.parquet.rewrite.changes import ChunkTransform, RowGroupTransform
from streamscale.parquet.rewrite.page_writer import CopiedChunks, EncodedPages
from streamscale.parquet.rewrite.splicing import Splicer
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

type TaskResults = Sequence[EncodedPages | CopiedChunks]
type RewriteTask = Callable[[], TaskResults]
type _PendingBatch = Callable[[], PageBatch]
"""Transforms a page batch that has already been read, and returns it."""

_MAX_BATCHES_WITHOUT_LOOKAHEAD = 4
_MIN_ROWS_TO_PREPARE = 1 << 16


class TaskPlanner:
    """Creates the tasks that write `chunks`, the CHUNK records of `row_group_indices`.

    `chunks` is in output order. A row group's position is its index in `row_group_indices`.
    `input_leaves` has the index in the input of each leaf of the output.
    """

    def __init__(
        self,
        reader: Reader,
        footer: Footer,
        transform: ChunkTransform,
        chunks: Records,
        row_group_indices: Ints,
        input_leaves: Ints,
    ) -> None:
        self._reader = reader
        self._footer = footer
        self._transform = transform
        self._chunks = chunks
        self._row_group_indices = row_group_indices
        self._row_counts = footer.row_counts[row_group_indices]
        self._row_offsets: list[int] = [0, *self._row_counts.cumsum().tolist()]
        self._input_leaves = input_leaves
        self._leaf_count = len(input_leaves)
        appended_count = self._leaf_count - len(footer.schema.leaves)
        self._first_appended_change = len(transform.changes) - appended_count
        self._task_bytes = get_tuning().rewrite_task_bytes
        self._arrow_reader = ArrowReader(reader, footer)
        self._splicer = Splicer(self._arrow_reader, footer, transform)
        self._row_transform_by_position: dict[int, RowGroupTransform] = {}
        # Values in row order take several times their output size. Every pooled arena then grows
        # that large, so no result may keep one while it waits for the sink.
        self._detaches_results = bool(chunks["by_rows"].any())

    def iter_tasks(self) -> Iterator[RewriteTask]:
        """Yield the tasks in output order."""
        chunks = self._chunks
        # Spliced chunks and long copies have their own tasks. The chunks between are batched.
        unbatched_ranges = [(i, i + 1) for i in np.flatnonzero(chunks["route"] == SPLICE).tolist()]
        if self._reader.location.is_local:
            unbatched_ranges += _find_copy_ranges(chunks, min_bytes=self._task_bytes * 3 // 4)

        previous_stop = 0
        for start, stop in sorted(unbatched_ranges):
            yield from self._iter_batched_tasks(previous_stop, start)
            if chunks["route"][start] == SPLICE:
                position, leaf_index = divmod(start, self._leaf_count)
                row_group_index = int(self._row_group_indices[position])
                yield from self._splicer.iter_tasks(
                    chunks[start:stop],
                    start,
                    row_group_index,
                    int(self._input_leaves[leaf_index]),
                    self._row_offsets[position],
                )
            else:  # the sink does the copying, so the task only returns its description
                yield partial(list, [CopiedChunks(self._reader, chunks[start:stop], start)])
            previous_stop = stop
        yield from self._iter_batched_tasks(previous_stop, len(chunks))

    def _iter_batched_tasks(self, start: int, stop: int) -> Iterator[RewriteTask]:
        """Yield the tasks for `chunks[start:stop]`, in batches of about `rewrite_task_bytes`."""
        groups = group_chunks(self._chunks[start:stop], self._task_bytes)
        for group_start, group_stop, batch_count in groups:
            yield from self._iter_group_tasks(start + group_start, start + group_stop, batch_count)

    def _iter_group_tasks(self, start: int, stop: int, batch_count: int) -> Iterator[RewriteTask]:
        """Yield the tasks for `chunks[start:stop]`, which make about `batch_count` page batches.

        If that is more than 1, the range is a single large chunk.
        """
        reader = self._reader
        chunks = self._chunks[start:stop]
        row_transforms = {
            i: self._get_row_transform((start + i) // self._leaf_count)
            for i in chunks["by_rows"].nonzero()[0].tolist()
        }
        if row_transforms:
            next_position = (stop - 1) // self._leaf_count + 1
            if self._should_prepare_groups(next_position):
                yield partial(_prepare_groups, self._get_row_transform(next_position))

        if batch_count == 1 and reader.location.is_local:
            yield partial(self._rewrite_chunks, row_transforms, start, stop)
            return

        transform_batch = partial(self._transform_batch, row_transforms)
        pending_batches: Iterator[_PendingBatch]
        if batch_count == 1:
            batch = read_page_batch(reader, chunks, start)
            pending_batches = iter([partial(transform_batch, batch)])
        else:
            batches = iter_page_ranges(reader, chunks, start, batch_count)
            if row_transforms and chunks["max_repetition"][0]:
                from streamscale.parquet.rewrite.by_rows import iter_unpacked_pages

                row_count = int(self._row_counts[start // self._leaf_count])
                unpacked = iter_unpacked_pages(batches, row_transforms[0], row_count)
                pending_batches = (pages.transform_pages for pages in unpacked)
            else:
                pending_batches = (partial(transform_batch, batch) for batch in batches)
        # An object store prefetches only for sequential reads, so this thread reads all batches.
        deferred_count = batch_count if reader.location.is_local else 0
        sequential_batches = _SequentialBatches(pending_batches, self._finalize_batch)
        yield from sequential_batches.iter_tasks(deferred_count)

    def _rewrite_chunks(
        self, row_transforms: Mapping[int, RowGroupTransform], start: int, stop: int
    ) -> TaskResults:
        """Read, transform and encode `chunks[start:stop]` as one page batch."""
        batch = read_page_batch(self._reader, self._chunks[start:stop], start)
        return [self._finalize_batch(self._transform_batch(row_transforms, batch))]

    def _finalize_batch(self, batch: PageBatch) -> EncodedPages:
        encoded = page_encoding.finalize_pages(batch)
        return encoded.detach_from_arena() if self._detaches_results else encoded

    def _get_row_transform(self, position: int) -> RowGroupTransform:
        """Return the transform of the row group at `position`. The latest two are cached."""
        cache = self._row_transform_by_position
        if position not in cache:
            for stale_position in cache.keys() - {position - 1}:
                del cache[stale_position]
            cache[position] = self._transform.create_row_group_transform(
                range(self._row_offsets[position], self._row_offsets[position + 1]),
                self._iter_context_batches(int(self._row_group_indices[position])),
            )
        return cache[position]

    def _should_prepare_groups(self, position: int) -> bool:
        """Return whether to compute the groups of the row group at `position` in an earlier task.

        Otherwise all tasks of that row group would wait while the first one computes them.
        """
        if position >= len(self._row_counts) or position in self._row_transform_by_position:
            return False
        return bool(self._row_counts[position] >= _MIN_ROWS_TO_PREPARE)

    def _iter_context_batches(self, row_group_index: int) -> Iterator[pa.RecordBatch]:
        """Yield a row group's context columns, from the page kernels if possible, else pyarrow."""
        reader = self._reader
        paths = self._transform.context_columns or ()
        batch_rows = self._transform.context_batch_rows
        if paths and reader.location.is_local and all(len(path) == 1 for path in paths):
            names = [name for (name,) in paths]
            column_reader = ColumnReader(reader, self._footer, paths, keep_types=True)
            planner = RowRangePlanner(
                reader, self._footer, np.array([row_group_index]), [column_reader]
            )
            if planner.is_readable[0]:
                all_rows = range(self._footer.row_counts[row_group_index])
                for row_range in planner.iter_row_ranges(batch_rows, all_rows):
                    yield pa.RecordBatch.from_arrays(column_reader.read_arrays(row_range), names)
                return
        leaves = self._splicer.context_leaves
        yield from self._arrow_reader.iter_batches(row_group_index, leaves, batch_rows)

    def _transform_batch(
        self, row_transforms: Mapping[int, RowGroupTransform], batch: PageBatch
    ) -> PageBatch:
        """Transform and encode the DECODE chunks of `batch`, and return it.

        `row_transforms` has an entry for each `by_rows` chunk, by its index in `batch.chunks`.
        """
        is_appended_chunk = batch.chunks["column"] >= self._first_appended_change
        if not is_appended_chunk.any():
            return self._transform_replaced_chunks(row_transforms, batch)
        from streamscale.parquet.rewrite.indicators import encode_indicators

        is_appended = is_appended_chunk[batch.pages["chunk"]]
        appended = replace(batch, pages=batch.pages.compress(is_appended))
        page_arrays = [encode_indicators(appended, self._transform.find_missing)]
        if not is_appended.all():
            others = replace(batch, pages=batch.pages.compress(~is_appended))
            page_arrays.append(self._transform_replaced_chunks(row_transforms, others).pages)
        batch.pages = _merge_pages(page_arrays)
        return batch

    def _transform_replaced_chunks(
        self, row_transforms: Mapping[int, RowGroupTransform], batch: PageBatch
    ) -> PageBatch:
        """Implement `_transform_batch` for a batch without pages of appended columns."""
        chunks = batch.chunks
        if not row_transforms:
            if DECODE in chunks["route"].tolist():
                transform_by_values(batch, self._transform.transform_chunk_blocks)
            return batch

        from streamscale.parquet.rewrite.by_rows import UnpackedPages, iter_unpacked_pages

        # Each `by_rows` chunk is transformed separately, and all other chunks together.
        is_by_rows = chunks["by_rows"][batch.pages["chunk"]] != 0
        other_chunks = replace(batch, pages=batch.pages.compress(~is_by_rows))
        if (chunks["route"] == DECODE).sum() > len(row_transforms):
            transform_by_values(other_chunks, self._transform.transform_chunk_blocks)
        page_arrays = [other_chunks.pages]
        first_pages = batch.pages["chunk"].searchsorted(np.arange(len(chunks) + 1))
        for i, row_transform in row_transforms.items():
            chunk_batch = replace(batch, pages=batch.pages[first_pages[i] : first_pages[i + 1]])
            if chunks["max_repetition"][i]:
                position = (batch.first_chunk_index + i) // self._leaf_count
                row_count = int(self._row_counts[position])
                (unpacked,) = iter_unpacked_pages([chunk_batch], row_transform, row_count)
            else:
                unpacked = UnpackedPages(chunk_batch, row_transform)
            page_arrays.append(unpacked.transform_pages().pages)

        batch.pages = _merge_pages(page_arrays)
        return batch


def _merge_pages(page_arrays: Sequence[Records]) -> Records:
    """Return the PAGE records of all `page_arrays` in the order of their chunks."""
    # Concatenating bytes avoids NumPy's slow promotion of record dtypes.
    pages = np.concatenate([array.view(np.uint8) for array in page_arrays]).view(PAGE)
    return pages.take(pages["chunk"].argsort(kind="stable"))


def _find_copy_ranges(chunks: Records, min_bytes: int) -> list[tuple[int, int]]:
    """Return the index range of each run of adjacent COPY chunks of at least `min_bytes`."""
    is_copied = chunks["route"] == COPY
    start_offsets = chunks["start"]
    stop_offsets = start_offsets + chunks["size"]
    joins_next = is_copied[:-1] & is_copied[1:] & (stop_offsets[:-1] == start_offsets[1:])
    first_indices = np.flatnonzero(is_copied & np.append(True, ~joins_next))
    last_indices = np.flatnonzero(is_copied & np.append(~joins_next, True))
    is_long = stop_offsets[last_indices] - start_offsets[first_indices] >= min_bytes
    starts = first_indices[is_long].tolist()
    stops = (last_indices[is_long] + 1).tolist()
    return list(zip(starts, stops, strict=True))


def _prepare_groups(row_transform: RowGroupTransform) -> TaskResults:
    """Run `prepare_groups` as a task, which writes no pages."""
    row_transform.prepare_groups()
    return []


class _SequentialBatches:
    """Shares the page batches of one column chunk among tasks, although they are read in order.

    A thread that needs a batch advances the iterator `pending_batches` up to it, under a lock. The
    number of batches is known only once the iterator ends.
    """

    def __init__(
        self,
        pending_batches: Iterator[_PendingBatch],
        finalize_batch: Callable[[PageBatch], EncodedPages],
    ) -> None:
        self._finalize_batch = finalize_batch
        self._pending_batches = pending_batches
        self._lock = threading.Lock()
        self._batch_by_index: dict[int, _PendingBatch] = {}
        self._read_count = 0

    def iter_tasks(self, deferred_count: int) -> Iterator[RewriteTask]:
        """Yield tasks that together cover all batches.

        The first `deferred_count` batches, an estimate of the total, are read by their tasks. The
        calling thread reads any further ones, to find out whether they exist.
        """
        if 0 < deferred_count <= _MAX_BATCHES_WITHOUT_LOOKAHEAD:
            # The last task takes all remaining batches, so that the calling thread never waits.
            last_index = deferred_count - 1
            for batch_index in range(last_index):
                yield partial(self._encode_batches, [batch_index])
            yield partial(self._encode_batches, itertools.count(last_index))
            return
        batch_index = 0
        while batch_index < deferred_count or self._read_through(batch_index):
            yield partial(self._encode_batches, [batch_index])
            batch_index += 1

    def _encode_batches(self, batch_indices: Iterable[int]) -> list[EncodedPages]:
        """Transform and encode these batches, up to the first one that does not exist."""
        return [
            self._finalize_batch(self._batch_by_index.pop(batch_index)())
            for batch_index in itertools.takewhile(self._read_through, batch_indices)
        ]

    def _read_through(self, batch_index: int) -> bool:
        """Read the batches up to and including `batch_index`, and return whether it exists."""
        with self._lock:
            while self._read_count <= batch_index:
                pending_batch = next(self._pending_batches, None)
                if pending_batch is None:
                    return False
                self._batch_by_index[self._read_count] = pending_batch
                self._read_count += 1
            return True
