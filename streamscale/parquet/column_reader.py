"""`ColumnReader`, through which fits, diagnostics and data loaders decode Parquet columns.

The reader chooses a decoder for each column chunk: the page kernels if they support it, and
otherwise pyarrow. Kernel results are either unordered, where a dictionary is only counted, or
aligned by row across columns for a `RowRange`, which a `RowRangePlanner` chooses.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.arena import Arena
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.gather import gather_values
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.records import DECODE, SPLICE, TEXT
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.page_batches import (
    PageBatch,
    estimate_decoded_bytes,
    iter_page_batches,
    read_page_batch,
)
from streamscale.parquet.page_decoding import (
    add_omitted_text_encodings,
    decode_blocks,
    decode_codes,
    decode_values,
    mask_decodable_chunks,
)
from streamscale.parquet.page_locator import PageLocator, get_shared_locator
from streamscale.parquet.schema import ColumnPath, FileSchema
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning

if TYPE_CHECKING:
    from streamscale.parquet.dictionary_columns import DictionaryColumn

_MIN_BYTES_PER_ROW = 64  # for a row's codes, group key and position in a permutation


@fast_dataclass
class RowRange:
    """Consecutive rows of one row group, or all rows of several."""

    row_groups: Ints
    rows: range
    """Counted from the start of the first row group."""


@fast_dataclass
class NumericColumns:
    """Scalar columns as float64. Column `c` has the value `values[codes[c, row]]` in a row."""

    arena: Arena
    """Owns all the arrays. The caller releases it."""
    column_indices: range
    """Which of the reader's columns these are."""
    blocks: Blocks
    """The dictionary entries and PLAIN values of each column. Some may be unused by the rows."""
    values: Floats
    """The memory of `blocks.values`, followed by one NaN per column that represents its nulls."""
    codes: Indices


class ColumnReader:
    """Reads some leaf columns of a Parquet file.

    Args:
        reader: The file's bytes.
        footer: The file's metadata.
        paths: The columns to read. A column index is a position in this sequence.
        keep_types: Whether to decode to the columns' Arrow types, and not to float64.
    """

    def __init__(
        self,
        reader: Reader,
        footer: Footer,
        paths: Sequence[ColumnPath],
        *,
        keep_types: bool = False,
    ) -> None:
        self._reader = reader
        self._footer = footer
        self._paths = paths
        self._keep_types = keep_types
        self._leaf_indices = _find_first_leaves(footer.schema, tuple(paths))
        self._last_split_row_group: tuple[int, Records] | None = None

    def __len__(self) -> int:
        return len(self._paths)

    def describe_chunks(self, row_groups: Ints) -> Records:
        """Return a CHUNK table of shape (row groups, columns), with a decoder chosen for each.

        The route of a chunk is DECODE for the page kernels, or SPLICE for pyarrow.
        """
        footer = self._footer
        chunks = footer.build_chunk_table(row_groups, self._leaf_indices)
        if self._keep_types:
            from streamscale.parquet.dictionary_columns import set_lossless_storage

            for column, leaf_index in enumerate(self._leaf_indices):
                physical_types = footer.column_metadata["type"][row_groups, leaf_index]
                arrow_type = self._get_arrow_type(column)
                set_lossless_storage(chunks[:, column], physical_types, arrow_type)
            if self._reader.location.is_local:
                add_omitted_text_encodings(self._reader, chunks)
        chunks["route"] = np.where(mask_decodable_chunks(chunks), DECODE, SPLICE)
        chunks["column"] = np.arange(len(self))
        chunks["rows"] = chunks["take"] = footer.row_counts[row_groups, None]
        return chunks

    def get_page_locator(self, row_group: int, column: int) -> PageLocator:
        """Return the shared index of the pages of `column` in `row_group`."""
        leaf_index = int(self._leaf_indices[column])
        list_size = None
        if self._footer.schema.leaves["max_repetition"][leaf_index]:
            list_size = getattr(self._get_arrow_type(column), "list_size", None)
        return get_shared_locator(self._footer, row_group, leaf_index, list_size)

    def locate_rows(self, row_range: RowRange) -> Records:
        """Return a CHUNK table of shape (columns, row groups) of the pages for `row_range`."""
        row_group = int(row_range.row_groups[0])
        is_single_row_group = len(row_range.row_groups) == 1
        if not is_single_row_group or len(row_range.rows) >= self._footer.row_counts[row_group]:
            return self.describe_chunks(row_range.row_groups).T.copy()

        cached = self._last_split_row_group
        if cached is None or cached[0] != row_group:
            cached = row_group, self.describe_chunks(row_range.row_groups).T
            self._last_split_row_group = cached
        chunks = cached[1].copy()
        for column, chunk in enumerate(chunks[:, 0]):
            locator = self.get_page_locator(row_group, column)
            locator.trim_chunk(self._reader, chunk, row_range.rows)
        return chunks

    def iter_unordered_blocks(self, chunks: Records) -> Iterator[tuple[Blocks, int]]:
        """Decode `chunks` without row order: a dictionary yields its entries and their counts.

        `chunks` is a flat selection from `describe_chunks`, of scalar columns with the route
        DECODE. Yield blocks, which are valid until the next iteration, and their stored size.
        """
        self._reader.prefetch_ranges(chunks["start"], chunks["size"])
        for batch in iter_page_batches(self._reader, chunks):
            yield decode_blocks(batch), batch.source_bytes
            batch.arena.release_to_pool()

    def iter_unordered_lists(self, column: int, chunks: Records) -> Iterator[tuple[Floats, Ints]]:
        """Decode the requested rows of `chunks` of the list `column`, in no particular order.

        Yield items and row lengths, as `iter_list_columns` does.
        """
        from streamscale.parquet.list_columns import iter_unordered_lists

        self._reader.prefetch_ranges(chunks["start"], chunks["size"])
        chunks["slot_size"] = np.where(chunks["allows_float32"], 4, 8)
        batches = iter_page_batches(self._reader, chunks)
        return iter_unordered_lists(batches, self._get_item_level(column, chunks))

    def iter_numeric_columns(
        self, row_range: RowRange, *, all_at_once: bool = False
    ) -> Iterator[NumericColumns]:
        """Decode `row_range` of scalar columns, a few MB of columns at a time or `all_at_once`."""
        if not self:
            return
        chunks = self.locate_rows(row_range)
        row_count = len(row_range.rows)
        step_starts = [0]
        if not all_at_once:
            column_bytes = estimate_decoded_bytes(chunks).sum(axis=1) + 4 * row_count
            step_numbers = np.cumsum(column_bytes) // get_tuning().decode_step_bytes
            step_starts = np.flatnonzero(np.diff(step_numbers, prepend=-1)).tolist()
        for start, stop in pairwise([*step_starts, len(chunks)]):
            batch, blocks, codes = self._decode_scalars(chunks[start:stop])
            # Take a new view of the values, since decoding the codes may have moved the arena.
            value_count = len(blocks.values)
            values_stop = batch.values_offset + 8 * (value_count + stop - start)
            values = batch.arena.bytes[batch.values_offset : values_stop].view(np.float64)
            values[value_count:] = np.nan
            blocks = Blocks(values[:value_count], blocks.runs, blocks.weights)
            codes = codes.reshape(-1, row_count)
            yield NumericColumns(batch.arena, range(start, stop), blocks, values, codes)

    def iter_dictionary_columns(self, row_range: RowRange) -> Iterator[DictionaryColumn]:
        """Decode `row_range` of each column in turn. The reader must have `keep_types`."""
        from streamscale.parquet.dictionary_columns import DictionaryColumn

        if not self:
            return
        for column, chunks in enumerate(self.locate_rows(row_range)):
            batch, blocks, codes = self._decode_scalars(chunks)
            arrow_type = self._get_arrow_type(column)
            yield DictionaryColumn.from_page_batch(batch, blocks.values, codes, arrow_type)
            batch.arena.release_to_pool()

    def iter_list_columns(self, row_range: RowRange) -> Iterator[tuple[Floats, Ints]]:
        """Decode `row_range` of each list column in turn, to its items and its row lengths.

        A null item is NaN, and a null list has length -1. The items are valid until the next
        iteration.
        """
        if not self:
            return
        for column, chunks in enumerate(self.locate_rows(row_range)):
            with self.open_lists(column, chunks) as lists:
                yield lists

    @contextmanager
    def open_lists(self, column: int, chunks: Records) -> Iterator[tuple[Floats, Ints]]:
        """Decode `chunks` of the list `column` to items, valid within the block, and lengths."""
        from streamscale.parquet.list_columns import decode_lists

        batch = self._read_pages(chunks)
        yield decode_lists(batch, self._get_item_level(column, chunks))
        batch.arena.release_to_pool()

    def read_arrays(self, row_range: RowRange) -> list[pa.Array]:
        """Decode `row_range` to an Arrow array per column. Columns must be all lists or all not.

        With `keep_types`, an array may be dictionary-encoded. Otherwise it holds float64, with NaN
        for nulls.
        """
        if self._keep_types:
            return [column.to_compact_array() for column in self.iter_dictionary_columns(row_range)]
        if self._footer.schema.leaves["max_repetition"][self._leaf_indices].any():
            from streamscale.parquet.list_columns import build_list_array

            list_columns = self.iter_list_columns(row_range)
            return [build_list_array(items.copy(), lengths) for items, lengths in list_columns]
        arrays = []
        for columns in self.iter_numeric_columns(row_range):
            for codes in columns.codes:
                values = numbers.allocate_array(len(codes))
                gather_values(columns.values, codes, values)
                arrays.append(numbers.wrap_as_arrow(values))
            columns.arena.release_to_pool()
        return arrays

    def _decode_scalars(self, chunks: Records) -> tuple[PageBatch, Blocks, Indices]:
        """Read `chunks` of consecutive columns, and return their values and each row's code."""
        chunks = chunks.reshape(-1)
        chunks["column"] -= chunks["column"][0]
        batch = self._read_pages(chunks)
        blocks = decode_values(batch)
        codes = decode_codes(
            batch,
            blocks,
            skip_counts=chunks["skip"].copy(),
            take_counts=chunks["take"].copy(),
            null_offsets=chunks["column"].copy(),
        )
        return batch, blocks, codes

    def _read_pages(self, chunks: Records) -> PageBatch:
        self._reader.prefetch_ranges(chunks["start"], chunks["size"])
        return read_page_batch(self._reader, chunks)

    def _get_item_level(self, column: int, chunks: Records) -> int:
        """Return the lowest definition level at which the list `column` has an item."""
        has_nullable_items = self._get_arrow_type(column).value_field.nullable
        return int(chunks["max_definition"][0] - has_nullable_items)

    def _get_arrow_type(self, column: int) -> pa.DataType:
        """Return the type of `column`. Without `keep_types`, an extension type is unwrapped."""
        schema = self._footer.schema.arrow
        top_level_name, *struct_field_names = self._paths[column]
        arrow_type = schema.field(schema.get_all_field_indices(top_level_name)[0]).type
        for name in struct_field_names:
            arrow_type = arrow_type.field(name).type
        if self._keep_types:
            return arrow_type
        return getattr(arrow_type, "storage_type", arrow_type)


class RowRangePlanner:
    """Divides row groups into row ranges that several column readers can decode in bounded memory.

    Args:
        reader: The file's bytes.
        footer: The file's metadata.
        row_groups: The row groups to divide. None may be empty.
        column_readers: All readers that will decode each range.
        row_width: The number of values that the caller allocates per row, even for a null list.

    Attributes:
        is_readable: For each row group, whether the page kernels decode all of its chunks. pyarrow
            must read the other row groups.
        max_level_counts: For each row group, the greatest value count among its chunks.
        can_split_row_groups: False for an object store, where locating a page would fetch all
            earlier pages twice.
    """

    def __init__(
        self,
        reader: Reader,
        footer: Footer,
        row_groups: Ints,
        column_readers: Sequence[ColumnReader],
        row_width: int = 1,
    ) -> None:
        tuning = get_tuning()
        self._reader = reader
        self._row_groups = row_groups
        self._row_counts = footer.row_counts[row_groups]
        self._max_range_bytes = tuning.row_range_bytes
        # The columns of lists or strings, and the decoded size of the largest in each row group.
        self._variable_width_columns: list[tuple[ColumnReader, int]] = []
        self._variable_width_bytes = np.zeros(len(row_groups), np.int64)
        self.is_readable = np.ones(len(row_groups), bool)
        self.max_level_counts = self._row_counts.copy()
        for column_reader in column_readers:
            if column_reader:
                self._add_columns(column_reader)

        self.can_split_row_groups = reader.location.is_local
        if not self.can_split_row_groups:
            row_bytes = max(8 * row_width, _MIN_BYTES_PER_ROW)
            required_bytes = np.maximum(self._variable_width_bytes, row_bytes * self._row_counts)
            max_bytes = tuning.max_prefetched_chunk_factor * tuning.row_range_bytes
            self.is_readable &= required_bytes <= max_bytes

    def iter_row_ranges(self, max_rows: int, requested_rows: range) -> Iterator[RowRange]:
        """Yield ranges of about `max_rows` rows at most that cover the readable row groups.

        `requested_rows` must be all rows, unless the planner has a single row group.
        """
        is_partial = len(requested_rows) < self._row_counts.sum()
        can_split = self.can_split_row_groups
        pending_row_groups: list[int] = []
        pending_rows = 0
        pending_bytes = 0
        table = np.stack([self._row_groups, self._row_counts, self._variable_width_bytes], axis=1)
        for row_group, row_count, byte_count in table[self.is_readable].tolist():
            would_overflow = (
                pending_rows + row_count > max_rows
                or pending_bytes + byte_count > self._max_range_bytes
            )
            if pending_row_groups and (would_overflow or not can_split):
                yield RowRange(np.array(pending_row_groups), range(pending_rows))
                pending_row_groups = []
                pending_rows = 0
                pending_bytes = 0
            exceeds_memory = byte_count > self._max_range_bytes
            if is_partial or (can_split and (row_count > max_rows or exceeds_memory)):
                rows = requested_rows if is_partial else range(row_count)
                yield from self._split_row_group(row_group, rows, max_rows, exceeds_memory)
            else:
                pending_row_groups.append(row_group)
                pending_rows += row_count
                pending_bytes += byte_count
        if pending_row_groups:
            yield RowRange(np.array(pending_row_groups), range(pending_rows))

    def _add_columns(self, column_reader: ColumnReader) -> None:
        """Update the per-row-group attributes with the chunks of `column_reader`."""
        chunks = column_reader.describe_chunks(self._row_groups)
        self.is_readable &= (chunks["route"] == DECODE).all(axis=1)
        level_counts = chunks["count"].max(axis=1, initial=0)
        self.max_level_counts = np.maximum(self.max_level_counts, level_counts)
        is_variable_width = (chunks["max_repetition"] > 0) | (chunks["storage"] == TEXT)
        for column in np.flatnonzero(is_variable_width.any(axis=0)).tolist():
            self._variable_width_columns.append((column_reader, column))
        chunk_bytes = np.maximum(chunks["raw_size"], 8 * chunks["count"])
        max_chunk_bytes = chunk_bytes.max(axis=1, initial=0, where=is_variable_width)
        self._variable_width_bytes = np.maximum(self._variable_width_bytes, max_chunk_bytes)

    def _split_row_group(
        self, row_group: int, rows: range, max_rows: int, exceeds_memory: bool
    ) -> Iterator[RowRange]:
        """Divide `rows` evenly. If `exceeds_memory`, also limit each range by its decoded size."""
        locators = []
        if exceeds_memory:
            locators = [
                column_reader.get_page_locator(row_group, column)
                for column_reader, column in self._variable_width_columns
            ]
        while rows:
            range_count = math.ceil(len(rows) / max_rows)
            stop = rows.start + math.ceil(len(rows) / range_count)
            for locator in locators:
                stop_row = locator.find_stop_row(self._reader, rows.start, self._max_range_bytes)
                stop = min(stop, stop_row)
            yield RowRange(np.array([row_group]), range(rows.start, stop))
            rows = range(stop, rows.stop)


@lru_cache(maxsize=4)  # all splits of a wide file repeat the same call
def _find_first_leaves(schema: FileSchema, paths: tuple[ColumnPath, ...]) -> Ints:
    """Return the index of the first leaf at each of `paths`. Callers must not modify the result."""
    return np.array([schema.find_leaf_indices(path)[0] for path in paths], np.int64)
