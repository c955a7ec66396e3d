"""The route for transforms that depend on a value's row or list position, such as with groups."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from streamscale.errors import FormatError
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.gather import gather_values
from streamscale.model.array_types import Bytes, Floats, Ints
from streamscale.parquet.kernels.error_messages import EMPTY_LIST_HAS_ITEMS, LIST_STARTS_MID_ROW
from streamscale.parquet.kernels.records import DICTIONARY_PAGE, PLAIN
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.list_columns import ListPages
from streamscale.parquet.page_batches import PageBatch, mask_index_pages
from streamscale.parquet.page_decoding import (
    decode_codes,
    decode_definition_levels,
    decode_values,
    get_decoded_values,
)
from streamscale.parquet.rewrite import page_encoding
from streamscale.parquet.rewrite.changes import RowGroupTransform


class UnpackedPages:
    """The pages of one column chunk in a batch, decoded to a value for each row or list item.

    A version 1 page of a list column may end within a row. The items before the first row that
    starts in the batch are its leading items.
    """

    _list_lengths: Ints
    """For a list column, the lengths of the non-null lists that start in these pages."""
    _leading_item_count: int

    def __init__(self, batch: PageBatch, transform: RowGroupTransform) -> None:
        self._batch = batch
        self._transform = transform
        self._chunk = batch.chunks[batch.pages["chunk"][0]]
        self._change_index = int(self._chunk["column"])
        self._is_list = bool(self._chunk["max_repetition"])
        self._item_level = 0
        """The lowest definition level at which a list has an item."""
        self._levels: Bytes | None = None
        if self._is_list:
            self._unpack_lists()
        else:
            self._decoded = decode_values(batch)
            self._levels = decode_definition_levels(batch)
            self.row_count = len(self._levels)
            """The number of rows that start in these pages."""
            self._value_count = self.row_count
            """The number of values to transform: rows or list items, including null ones."""

        self._has_dictionary = bool(batch.pages["kind"][0] == DICTIONARY_PAGE)
        self._data_pages = batch.pages[1:] if self._has_dictionary else batch.pages
        if self._is_list and self._levels is not None:
            self._gather_in_row_order()

    def transform_pages(self) -> PageBatch:
        """Transform the values, encode the pages, and return the batch that has them."""
        batch = self._batch
        if self._is_list:
            items = self._values[self._leading_item_count :][: self._list_lengths.sum()]
            self._transform.transform_lists(self._change_index, items, self._list_lengths)
            return self._encode_values()

        rows = range(batch.first_level_index, batch.first_level_index + self.row_count)
        codes = None
        if self._can_keep_dictionary():
            codes = decode_codes(batch, self._decoded)
            fills_nulls = bool(self._chunk["fills_nulls"])
            dictionary = self._transform.transform_dictionary(
                self._change_index, rows, self._build_lookup_table(), codes, fills_nulls
            )
            if dictionary is not None:
                return self._encode_dictionary(dictionary, codes)
        self._gather_in_row_order(codes)
        self._transform.transform_scalars(self._change_index, rows, self._values)
        return self._encode_values()

    def transform_split_row(self, following: Sequence[UnpackedPages]) -> None:
        """If the last row continues in the `following` batches, transform all its items now.

        `transform_pages` then skips that row.
        """
        continuations = [pages._values[: pages._leading_item_count] for pages in following]
        if not any(map(len, continuations)):
            return
        if not len(self._list_lengths):
            raise FormatError(EMPTY_LIST_HAS_ITEMS)
        segments = [self._values[self._value_count - self._list_lengths[-1] :], *continuations]
        self._list_lengths = self._list_lengths[:-1]
        items = np.concatenate(segments)
        self._transform.transform_lists(self._change_index, items, np.array([len(items)]))
        start = 0
        for segment in segments:
            segment[:] = items[start : start + len(segment)]
            start += len(segment)

    @property
    def _values(self) -> Floats:
        """The values in row order, once `_gather_in_row_order` has run."""
        return get_decoded_values(self._batch, self._value_count)

    @property
    def _definition_levels(self) -> Bytes:
        """The levels. Those of lists without nulls are decoded only if they are needed."""
        if self._levels is None:
            self._levels = decode_definition_levels(self._batch)
        return self._levels

    def _can_keep_dictionary(self) -> bool:
        """Return whether the entries can be transformed instead of the values."""
        if not self._has_dictionary or self._batch.follows_value_pages:
            return False
        # One entry cannot stand both for nulls that are filled and for structs that stay null.
        if self._chunk["fills_nulls"] and self._chunk["max_definition"] > 1:
            return False
        return bool(mask_index_pages(self._data_pages).all())

    def _unpack_lists(self) -> None:
        """Decode the pages of a list column, and find the lengths of its non-null lists."""
        self._item_level = int(self._chunk["max_definition"] - self._chunk["is_optional"])
        pages = ListPages(self._batch, self._item_level)
        if pages.leading_item_count and not self._batch.first_level_index:
            raise FormatError(LIST_STARTS_MID_ROW)
        self._decoded = pages.decoded
        self._levels = pages.definition_levels
        self._list_lengths = pages.lengths[pages.lengths >= 0]
        self._leading_item_count = pages.leading_item_count
        self.row_count = len(pages.lengths)
        self._value_count = self._leading_item_count + int(self._list_lengths.sum())

    def _build_lookup_table(self) -> Floats:
        """Return the decoded values, followed by NaN for the code of a null."""
        table = get_decoded_values(self._batch, len(self._decoded.values) + 1)
        table[-1] = np.nan
        return table

    def _gather_in_row_order(self, codes: Indices | None = None) -> None:
        """Make `_values` valid, and remove the dictionary page from the batch.

        `codes` is the result of `decode_codes`, if the caller has it already.
        """
        batch = self._batch
        has_nulls = self._data_pages["present"].sum() != self._value_count
        if mask_index_pages(self._data_pages).any() or has_nulls:
            if codes is None:
                codes = decode_codes(batch, self._decoded)
            if self._value_count < len(codes):
                codes = codes[self._definition_levels >= self._item_level]
            # Allocation invalidates views of the arena, so it precedes the lookup table.
            gathered_offset = batch.arena.allocate_bytes(8 * (self._value_count + 1))
            lookup_table = self._build_lookup_table()
            batch.values_offset = gathered_offset
            batch.value_type = np.float64  # which `rebuild_pages` requires
            gather_values(lookup_table, codes, self._values)
        else:  # the values are in order already, after the entries of an unused dictionary
            entry_count = len(self._decoded.values) - self._value_count
            batch.values_offset += entry_count * self._decoded.values.itemsize
        batch.pages = self._data_pages

    def _encode_values(self) -> PageBatch:
        """Encode `_values` as the batch's pages, with a new dictionary if they repeat."""
        batch = self._batch
        non_null_counts = batch.pages["present"]
        if non_null_counts.sum() == self._value_count and not self._chunk["adds_nulls"]:
            batch.pages["first"] = non_null_counts.cumsum() - non_null_counts
            batch.pages["encoding"] = PLAIN
        else:
            levels = self._definition_levels
            if self._value_count < len(levels):  # a null or empty list has a level but no value
                is_item = levels >= self._item_level
                codes = is_item.cumsum(dtype=np.uint32) - is_item
            else:
                codes = np.arange(len(levels), dtype=np.uint32)
            page_encoding.rebuild_pages(batch, levels, codes, null_code=self._value_count)
        page_encoding.encode_values(batch)
        page_encoding.build_dictionaries(batch, is_encoded=True)
        return batch

    def _encode_dictionary(self, dictionary: Blocks, indices: Indices) -> PageBatch:
        """Encode the transformed `dictionary`, and the rows' `indices`, as the batch's pages."""
        batch = self._batch
        entry_count = len(dictionary.values)
        batch.values_offset = batch.arena.allocate_bytes(8 * (entry_count + 1))
        get_decoded_values(batch, entry_count)[:] = dictionary.values
        dictionary_page = batch.pages[0]
        dictionary_page["first"] = 0
        dictionary_page["count"] = dictionary_page["present"] = entry_count
        page_encoding.rebuild_pages(batch, self._definition_levels, indices, null_code=entry_count)
        page_encoding.encode_values(batch, dictionary.weights)
        return batch


def iter_unpacked_pages(
    batches: Iterable[PageBatch], transform: RowGroupTransform, expected_row_count: int
) -> Iterator[UnpackedPages]:
    """Unpack the `batches` of one chunk of a list column, so that they transform independently.

    A batch is yielded only after any row that continues beyond it has been transformed.
    """
    row_count = 0
    pending: list[UnpackedPages] = []  # the last batch in which a row started, and those after it
    for batch in batches:
        unpacked = UnpackedPages(batch, transform)
        pending.append(unpacked)
        row_count += unpacked.row_count
        if unpacked.row_count:
            pending[0].transform_split_row(pending[1:])
            yield from pending[:-1]
            pending = [unpacked]
    if row_count != expected_row_count:
        raise FormatError(
            f"a column chunk has {row_count:,} rows, but its row group has {expected_row_count:,}"
        )
    pending[0].transform_split_row(pending[1:])
    yield from pending
