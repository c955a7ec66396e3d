"""A text file as a source."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.batches import compute_batch_row_count
from streamscale.columnar.numbers import allocate_array, decode_dictionary
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Bytes, Ints
from streamscale.sources.csv.columns import ColumnFormat, convert_column
from streamscale.sources.csv.spool import Spool
from streamscale.sources.csv.table import BLANK_ROW_COLUMN, ParseHints, TextTable
from streamscale.sources.source import Scan, Split, track_progress
from streamscale.sources.streams import StreamSource
from streamscale.storage.readers import open_reader


@fast_dataclass(frozen=False, kw_only=True)
class CsvSource(StreamSource):
    """A text file. Its `formats` are those of its dataset, and were verified for every row."""

    row_count: int
    drops_blank_rows: bool
    table: TextTable
    block_sizes: Ints
    has_block_offsets: bool
    """Whether blocks can be read in any order. See `FileScan`."""
    formats: Mapping[str, ColumnFormat]
    parse_hints: ParseHints
    """The columns that the parser converts if the file is parsed again."""
    missing_values: Collection[str]
    spool: Spool | None

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        """Return ranges of blocks. They do not depend on the spool, which other processes lack."""
        if not self.has_block_offsets or self.size <= target_bytes:
            return [Split(self.size)]
        offsets = np.cumsum(np.r_[0, self.block_sizes])
        boundaries = np.searchsorted(offsets, range(0, offsets[-1], target_bytes)).tolist()
        return [
            Split(int(offsets[stop] - offsets[start]), range(start, stop))
            for start, stop in pairwise([*boundaries, len(self.block_sizes)])
            if start < stop
        ]

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        for batch in self.iter_compact_batches(field_names, index_range, thread_count):
            # Short fields take several times their size once they are decoded.
            max_row_count = compute_batch_row_count([pa.float64()] * batch.num_columns) or 1
            part_count = max(len(batch) // max_row_count, 1)
            bounds = [len(batch) * index // part_count for index in range(part_count + 1)]
            for start, stop in pairwise(bounds):
                yield _decode_batch(batch[start:stop])

    def iter_compact_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        names = self.list_root_columns(field_names)
        if self.spool and self.spool.omitted_names.isdisjoint(names):
            blocks = self.spool.iter_blocks(index_range or range(len(self.block_sizes)))
        else:
            texts = self._read_blocks(index_range) if index_range else self.table.iter_blocks()
            blocks = self.table.map_blocks(self._parse_block, texts, thread_count)
        batches = (self._convert_block(block, names) for block in blocks)
        return track_progress(filter(len, batches), self.size / max(self.row_count, 1))

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if scan.rules.column_names:
            return super().iter_blocks(scan, split, resolve_group_ids)
        column_indices = range(len(scan.plans))
        field_names = self.list_scan_fields(scan, column_indices)
        batches = self.iter_compact_batches(field_names, split.index_range, scan.thread_count)
        return self.convert_to_blocks(batches, scan, column_indices, None)

    def _read_blocks(self, indices: range) -> Iterator[Bytes]:
        """Yield the text of the blocks at `indices`, without reading the earlier ones."""
        if indices.start == 0:
            yield from islice(self.table.iter_blocks(), 1)
            indices = indices[1:]
        offset = self.size - int(self.block_sizes[indices.start :].sum())
        with open_reader(self.table.file.location, self.version_tag) as reader:
            for size in self.block_sizes[indices.start : indices.stop].tolist():
                block = allocate_array(size, dtype=np.uint8)
                reader.read_into(block, offset)
                offset += size
                yield block

    def _parse_block(self, block: Bytes) -> pa.RecordBatch:
        return self.table.parse_block(block, self.parse_hints).batch

    def _convert_block(self, block: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
        arrays = [
            convert_column(array, self.formats[name], self.missing_values)
            for name, array in zip(names, block.select(names).columns, strict=True)
        ]
        batch = pa.RecordBatch.from_arrays(arrays, names)
        if self.drops_blank_rows and block[BLANK_ROW_COLUMN].true_count:
            # In a compact column, the filter could leave an unused entry.
            return _decode_batch(batch).filter(pc.invert(block[BLANK_ROW_COLUMN]))
        return batch


def _decode_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    arrays = list(map(decode_dictionary, batch.columns))
    return pa.RecordBatch.from_arrays(arrays, batch.schema.names)
