"""Mapping the rows of a column chunk to its pages, so that threads can divide a large chunk."""

import os
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamscale.errors import FormatError
from streamscale.model.array_types import Ints, Records
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.error_messages import DICTIONARY_NOT_FIRST, ROW_COUNT_MISMATCH
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE
from streamscale.parquet.page_batches import ChunkScanner, PageBatch, mask_index_pages
from streamscale.parquet.page_decoding import find_row_starts
from streamscale.storage.readers import Reader


class PageBoundaries(NamedTuple):
    """Cumulative totals over the data pages scanned so far. Entry `i` covers pages before `i`."""

    offsets: list[int]
    """Relative to the start of the chunk. The first is the size of the dictionary page, if any."""
    raw_sizes: list[int]
    level_counts: list[int]
    started_rows: list[int]
    decoded_bytes: list[int]
    index_page_counts: list[int]


class PageLocator:
    """A thread-safe index of the pages of one chunk, built as far as any caller has needed.

    Page headers can only be read in order, so all threads share one scan.

    Args:
        chunk: A CHUNK table of one record.
        row_count: The number of rows in the chunk's row group.
        list_size: The length of each row's list, if the column has a fixed-size list type.
    """

    def __init__(self, chunk: Records, row_count: int, list_size: int | None) -> None:
        chunk = chunk.copy()
        chunk["route"] = DECODE
        self._scanner = ChunkScanner(chunk)
        self._lock = threading.Lock()
        self._row_count = row_count
        levels_per_row = (list_size or 0) if chunk["max_repetition"][0] else 1
        has_uniform_rows = chunk["count"][0] == row_count * levels_per_row
        self._levels_per_row = levels_per_row if has_uniform_rows else 0  # 0 if rows differ
        self._boundaries = PageBoundaries([0], [0], [0], [0], [0], [0])
        self._starts_mid_row: list[bool] = []  # for each data page
        self._dictionary_raw_size = 0

    def trim_chunk(self, reader: Reader, chunk: Records, rows: range) -> None:
        """Modify the CHUNK record `chunk` so that it covers only the pages that hold `rows`."""
        boundaries = self._boundaries
        started_rows = boundaries.started_rows
        self._scan_until(reader, lambda: started_rows[-1] > rows.stop)
        start_page = bisect_right(started_rows, rows.start) - 1
        stop_page = bisect_left(started_rows, rows.stop)
        while (  # the last row may continue in later pages
            stop_page < len(self._starts_mid_row)
            and started_rows[stop_page] == rows.stop
            and self._starts_mid_row[stop_page]
        ):
            stop_page += 1

        def sum_pages(cumulative_totals: list[int]) -> int:
            return cumulative_totals[stop_page] - cumulative_totals[start_page]

        dictionary_size = 0
        dictionary_raw_size = 0
        if sum_pages(boundaries.index_page_counts):
            dictionary_size = boundaries.offsets[0]
            dictionary_raw_size = self._dictionary_raw_size
        chunk["dictionary_size"] = dictionary_size
        chunk["gap"] = boundaries.offsets[start_page] - dictionary_size
        chunk["size"] = dictionary_size + sum_pages(boundaries.offsets)
        chunk["raw_size"] = dictionary_raw_size + sum_pages(boundaries.raw_sizes)
        chunk["count"] = sum_pages(boundaries.level_counts)
        chunk["rows"] = sum_pages(started_rows)
        chunk["skip"] = rows.start - started_rows[start_page]
        chunk["take"] = len(rows)

    def find_page_start(self, reader: Reader, row: int) -> int:
        """Return the first row at or after `row` that starts a page, or else the row count."""
        started_rows = self._boundaries.started_rows
        self._scan_until(reader, lambda: started_rows[-1] >= row)
        return started_rows[bisect_left(started_rows, row)]

    def find_stop_row(self, reader: Reader, start_row: int, max_bytes: int) -> int:
        """Return the end of a range of rows from `start_row` that decodes to about `max_bytes`.

        The range ends at a page boundary, unless its first page alone is too large.
        """
        started_rows = self._boundaries.started_rows
        decoded_bytes = self._boundaries.decoded_bytes
        self._scan_until(reader, lambda: started_rows[-1] > start_row)
        start_page = bisect_right(started_rows, start_row) - 1
        byte_limit = decoded_bytes[start_page] + max_bytes
        self._scan_until(reader, lambda: decoded_bytes[-1] > byte_limit)
        stop_page = bisect_right(decoded_bytes, byte_limit) - 1
        if stop_page > start_page:
            return started_rows[stop_page]
        page_row_count = started_rows[start_page + 1] - started_rows[start_page]
        page_bytes = decoded_bytes[start_page + 1] - decoded_bytes[start_page]
        row_count = max(page_row_count * max_bytes // page_bytes, 1)
        return min(start_row + row_count, started_rows[start_page + 1])

    def _scan_until(self, reader: Reader, is_done: Callable[[], bool]) -> None:
        """Extend the boundaries until `is_done()` or the end of the chunk.

        The lists only grow, so the caller can then read the entries it needs without the lock.
        """
        scanner = self._scanner
        with self._lock:
            while scanner.remaining_values and not is_done():
                scanned_bytes = scanner.scanned_bytes
                remaining_values = scanner.remaining_values
                try:
                    self._append_pages(scanner.read_next_batch(reader), scanned_bytes)
                except BaseException:  # rewind, so that the next thread gets the same error
                    scanner.scanned_bytes = scanned_bytes
                    scanner.remaining_values = remaining_values
                    raise
            missing_rows = self._row_count - self._boundaries.started_rows[-1]
            if missing_rows < 0 or (missing_rows > 0 and not scanner.remaining_values):
                raise FormatError(ROW_COUNT_MISMATCH)

    def _append_pages(self, batch: PageBatch, batch_offset: int) -> None:
        """Record the pages of `batch`, which starts `batch_offset` bytes into the chunk."""
        boundaries = self._boundaries
        pages = batch.pages
        page_stops = batch_offset + pages["levels"] + pages["size"]
        if pages["kind"][0] == DICTIONARY_PAGE and batch_offset == 0:
            boundaries.offsets[0] = int(page_stops[0])
            self._dictionary_raw_size = int(pages["raw_size"][0])
            pages = pages[1:]
            page_stops = page_stops[1:]
        if (pages["kind"] == DICTIONARY_PAGE).any():
            raise FormatError(DICTIONARY_NOT_FIRST)
        level_counts = pages["count"]
        started_rows, starts_mid_row = self._count_started_rows(batch, level_counts)
        for cumulative_totals, page_amounts in (
            (boundaries.raw_sizes, pages["raw_size"]),
            (boundaries.level_counts, level_counts),
            (boundaries.decoded_bytes, np.maximum(pages["raw_size"], 8 * level_counts)),
            (boundaries.index_page_counts, mask_index_pages(pages)),
        ):
            cumulative_totals.extend((cumulative_totals[-1] + np.cumsum(page_amounts)).tolist())
        boundaries.offsets.extend(page_stops.tolist())
        boundaries.started_rows.extend(started_rows.tolist())
        self._starts_mid_row += starts_mid_row
        batch.arena.release_to_pool()

    def _count_started_rows(self, batch: PageBatch, level_counts: Ints) -> tuple[Ints, list[bool]]:
        """Return, per data page, the rows started by its end and whether it starts within a row.

        `level_counts` has the value count of each data page of `batch`.
        """
        level_stops = np.cumsum(level_counts)
        level_starts = level_stops - level_counts
        if self._levels_per_row:  # this avoids decompressing the levels
            first_level = self._boundaries.level_counts[-1]
            started_rows = -(-(first_level + level_stops) // self._levels_per_row)
            return started_rows, ((first_level + level_starts) % self._levels_per_row > 0).tolist()
        row_starts = find_row_starts(batch)
        started_rows = self._boundaries.started_rows[-1] + row_starts.searchsorted(level_stops)
        next_row_starts = row_starts[row_starts.searchsorted(level_starts)]
        return started_rows, ((next_row_starts > level_starts) | (level_counts == 0)).tolist()


def get_shared_locator(
    footer: Footer, row_group: int, leaf_index: int, list_size: int | None = None
) -> PageLocator:
    """Return the locator of one column chunk that all threads of this process share."""
    return _create_locator(weakref.ref(footer), row_group, leaf_index, list_size, os.getpid())


@lru_cache(maxsize=4096)
def _create_locator(
    footer_reference: weakref.ref[Footer],
    row_group: int,
    leaf_index: int,
    list_size: int | None,
    process_id: int,
) -> PageLocator:
    """Create a locator. `process_id` is only a cache key: a fork may copy a lock that is held."""
    footer = footer_reference()
    assert footer is not None
    chunk = footer.build_chunk_table(np.array([row_group]), np.array([leaf_index]))[0]
    return PageLocator(chunk, int(footer.row_counts[row_group]), list_size)
