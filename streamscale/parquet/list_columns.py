"""Decoding a column of numeric lists to its items and row lengths."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.errors import FormatError
from streamscale.kernels.gather import gather_values
from streamscale.model.array_types import Bytes, Floats, Ints
from streamscale.parquet.kernels.error_messages import (
    EMPTY_LIST_HAS_ITEMS,
    LIST_STARTS_MID_ROW,
    ROW_COUNT_MISMATCH,
)
from streamscale.parquet.kernels.layout import select_dictionaries_to_drop
from streamscale.parquet.kernels.records import DICTIONARY_PAGE
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.page_decoding import (
    decode_codes,
    decode_definition_levels,
    decode_values,
    find_row_starts,
)

_MAX_DEFERRED_ITEMS = 1 << 18


class ListPages:
    """The decoded pages of a `batch` whose chunks all belong to one list column.

    A definition level of at least `item_level` is an item, `item_level - 1` is an empty list,
    and a lower one is a null list. A version 1 page may end within a row. The items before the
    first row that starts in the batch are its leading items.
    """

    def __init__(self, batch: PageBatch, item_level: int) -> None:
        self._batch = batch
        self._item_level = item_level
        select_dictionaries_to_drop(batch.pages, batch.chunks)
        self.decoded = decode_values(batch)
        self.row_starts = find_row_starts(batch)
        """The index of each row's first level, followed by the number of levels."""
        self.leading_item_count = int(self.row_starts[0])
        self.lengths = self.row_starts[1:] - self.row_starts[:-1]
        """The number of items that each row has in these pages, or -1 for a null list."""
        self.definition_levels: Bytes | None = None
        """None if every level has a value of its own, so that the decoded values are the items."""
        has_dictionary = batch.pages["kind"][0] == DICTIONARY_PAGE
        if has_dictionary or len(self.decoded.values) < self.row_starts[-1]:
            self._measure_itemless_lists()

    def gather_items(self, start: int, stop: int) -> Floats:
        """Return the items among the levels from `start` to `stop`, with NaN for a null item.

        They may be a view of the batch's arena. Only a single chunk can be read in part.
        """
        if self.definition_levels is None:
            return self.decoded.values[start:stop]
        chunks = self._batch.chunks
        take_counts = np.array([stop - start]) if len(chunks) == 1 else chunks["count"].copy()
        codes = decode_codes(self._batch, self.decoded, np.full(len(chunks), start), take_counts)
        if self.lengths.min(initial=1) <= 0:
            codes = codes[self.definition_levels[start:stop] >= self._item_level]
        items = numbers.allocate_array(len(codes))
        gather_values(np.append(self.decoded.values, np.nan), codes, items)
        return items

    def _measure_itemless_lists(self) -> None:
        """Decode the definition levels, and correct the `lengths` of null and empty lists."""
        levels = self.definition_levels = decode_definition_levels(self._batch)
        first_levels = levels[self.row_starts[:-1]].astype(np.int64)
        itemless_lengths = np.maximum(first_levels - self._item_level + 1, -1)
        self.lengths = np.where(first_levels >= self._item_level, self.lengths, itemless_lengths)
        item_count = self.leading_item_count + np.maximum(self.lengths, 0).sum()
        if item_count != np.count_nonzero(levels >= self._item_level):
            raise FormatError(EMPTY_LIST_HAS_ITEMS)


def decode_lists(batch: PageBatch, item_level: int) -> tuple[Floats, Ints]:
    """Decode the requested rows of `batch`, which has all pages of its chunks.

    Return their concatenated items and their lengths, as `ListPages` describes them.
    """
    chunks = batch.chunks
    pages = ListPages(batch, item_level)
    _validate_first_row(batch, pages)
    if len(pages.lengths) != chunks["rows"].sum():
        raise FormatError(ROW_COUNT_MISMATCH)
    rows = _get_requested_rows(batch)
    items = pages.gather_items(int(pages.row_starts[rows.start]), int(pages.row_starts[rows.stop]))
    return items, pages.lengths[rows.start : rows.stop]


def iter_unordered_lists(
    batches: Iterable[PageBatch], item_level: int
) -> Iterator[tuple[Floats, Ints]]:
    """Yield the items and lengths of the requested rows of `batches`, and release their arenas.

    The last row of a page range may continue in the next. It is copied, and yielded out of order.
    """
    deferred_rows: list[Floats] = []
    row_count = 0  # of the rows that earlier batches of the same chunk have started
    is_row_open = False
    for batch in batches:
        pages = ListPages(batch, item_level)
        if not batch.first_level_index:
            _validate_first_row(batch, pages)
            row_count = 0
        rows = _get_requested_rows(batch)
        if pages.leading_item_count and row_count - 1 in rows:
            if not is_row_open:
                raise FormatError(EMPTY_LIST_HAS_ITEMS)
            leading_items = pages.gather_items(0, pages.leading_item_count)
            deferred_rows[-1] = np.concatenate([deferred_rows[-1], leading_items])

        start = min(max(rows.start - row_count, 0), len(pages.lengths))
        stop = min(max(rows.stop - row_count, 0), len(pages.lengths))
        row_count += len(pages.lengths)
        is_last = batch.first_level_index + pages.row_starts[-1] == batch.chunks["count"].sum()
        if is_last and row_count != batch.chunks["rows"].sum():
            raise FormatError(ROW_COUNT_MISMATCH)
        if start < stop:
            if sum(map(len, deferred_rows)) > _MAX_DEFERRED_ITEMS:
                yield _concatenate_rows(deferred_rows)
                deferred_rows = []
            items = pages.gather_items(int(pages.row_starts[start]), int(pages.row_starts[stop]))
            lengths = pages.lengths[start:stop]
            is_row_open = not is_last and lengths[-1] > 0
            if is_row_open:
                deferred_rows.append(items[-lengths[-1] :].copy())
                items = items[: -lengths[-1]]
                lengths = lengths[:-1]
            yield items, lengths
        batch.arena.release_to_pool()
    if deferred_rows:
        yield _concatenate_rows(deferred_rows)


def build_list_array(items: Floats, lengths: Ints) -> pa.Array:
    """Wrap the result of `decode_lists` as an Arrow array, without copying `items`."""
    offsets = numbers.wrap_as_arrow(np.concatenate([[0], np.cumsum(np.maximum(lengths, 0))]))
    validity = pa.py_buffer(np.packbits(lengths >= 0, bitorder="little"))
    return pa.Array.from_buffers(
        pa.large_list(pa.float64()),
        len(lengths),
        [validity, offsets.buffers()[1]],
        children=[numbers.wrap_as_arrow(items)],
    )


def _concatenate_rows(rows: Sequence[Floats]) -> tuple[Floats, Ints]:
    return np.concatenate(rows), np.array([len(row) for row in rows], np.int64)


def _get_requested_rows(batch: PageBatch) -> range:
    """Return the requested rows, among all rows that start in the chunks of `batch`."""
    first_row = int(batch.chunks["skip"][0])
    return range(first_row, first_row + int(batch.chunks["take"].sum()))


def _validate_first_row(batch: PageBatch, pages: ListPages) -> None:
    if pages.leading_item_count and not batch.chunks["gap"][0]:  # a later page may start in a row
        raise FormatError(LIST_STARTS_MID_ROW)
