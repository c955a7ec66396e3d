"""Decoding a Parquet file with pyarrow, for the chunks that the page kernels do not support."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.errors import FormatError
from streamscale.parquet.footer import Footer
from streamscale.parquet.format import PhysicalType
from streamscale.parquet.kernels.error_messages import ROW_COUNT_MISMATCH
from streamscale.parquet.page_batches import read_page_header
from streamscale.parquet.transcoding import find_wide_delta_leaves, transcode_row_group
from streamscale.storage.readers import Reader

ARROW_BATCH_VALUES = 1 << 18
"""The default number of values in a record batch, over all of its columns."""

_MAX_PREBUFFERED_BYTES = 32 << 20
_MAX_UNBUFFERED_FILE_BYTES = 4 << 20
_MAX_DICTIONARY_HEADER_BYTES = 256


class ArrowReader:
    """Reads leaf columns as Arrow record batches. Threads can share one instance."""

    def __init__(self, reader: Reader, footer: Footer) -> None:
        self._reader = reader
        self._footer = footer
        self._thread_state = threading.local()  # a `pq.ParquetFile` is not thread-safe

    def iter_batches(
        self, row_group: int, leaf_indices: Sequence[int], max_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Read `row_group` in batches of up to `max_rows`. A struct keeps only `leaf_indices`."""
        remaining_rows = int(self._footer.row_counts[row_group])
        if not remaining_rows:
            return
        file, index_in_file = self._open_row_group(row_group, leaf_indices)
        batches = file.reader.iter_batches(
            max_rows, [index_in_file], leaf_indices, use_threads=False
        )
        for batch in batches:
            remaining_rows -= batch.num_rows
            yield batch
        if remaining_rows:
            raise FormatError(ROW_COUNT_MISMATCH)

    def iter_lazy_batches(
        self, row_group: int, leaf_index: int, max_rows: int
    ) -> Iterator[tuple[int, Callable[[], pa.RecordBatch]]]:
        """Yield the row count of each batch of one chunk, and a function that returns the batch.

        If the chunk fits in one batch, that function decodes it, and so can run on another thread.
        """
        row_count = int(self._footer.row_counts[row_group])
        batches = self.iter_batches(row_group, [leaf_index], max_rows)
        if row_count <= max_rows:
            yield row_count, partial(_concatenate_batches, batches)
        else:
            for batch in batches:
                yield len(batch), partial(_concatenate_batches, [batch])

    def estimate_row_count(
        self, value_count: int, row_group: int, leaf_indices: Sequence[int]
    ) -> int:
        """Estimate how many rows of `row_group` hold `value_count` values of `leaf_indices`.

        Every 8 bytes of strings count as one more value. The result is at least 1.
        """
        row_count = int(self._footer.row_counts[row_group])
        if not row_count:
            return 1
        chunks = self._footer.column_metadata[row_group, leaf_indices]
        total_values = chunks["count"].sum(dtype=float)
        for index in np.flatnonzero(chunks["type"] == PhysicalType.BYTE_ARRAY).tolist():
            # The stored size understates a dictionary whose entries many rows repeat.
            entry_bytes = self._estimate_entry_bytes(row_group, leaf_indices[index])
            expanded_bytes = int(chunks["count"][index]) * entry_bytes
            total_values += max(chunks["raw_size"][index], expanded_bytes) / 8
        return max(int(value_count * row_count / max(total_values, 1)), 1)

    def _estimate_entry_bytes(self, row_group: int, leaf_index: int) -> int:
        """Return the mean size of the entries in a chunk's dictionary, or 0 if it has none."""
        chunk_offset = int(self._footer.chunk_offsets[row_group, leaf_index])
        data_offset = int(self._footer.column_metadata[row_group, leaf_index]["data_offset"])
        if data_offset <= chunk_offset:
            return 0
        max_bytes = min(data_offset - chunk_offset, _MAX_DICTIONARY_HEADER_BYTES)
        page = read_page_header(self._reader, chunk_offset, max_bytes)
        if page is None:
            raise FormatError("the header of a dictionary page is malformed")
        return max(int(page["raw_size"]), 0) // max(int(page["count"]), 1)

    def _open_row_group(
        self, row_group: int, leaf_indices: Sequence[int]
    ) -> tuple[pq.ParquetFile, int]:
        """Return a file with `leaf_indices` of `row_group`, and the row group's index in it."""
        reader = self._reader
        footer = self._footer
        wide_leaves = find_wide_delta_leaves(footer, row_group, leaf_indices)
        if wide_leaves:
            data = transcode_row_group(reader, footer, row_group, leaf_indices, wide_leaves)
            return pq.ParquetFile(data), 0
        is_small = footer.chunk_sizes[row_group, leaf_indices].sum() <= _MAX_PREBUFFERED_BYTES
        if is_small and len(leaf_indices) > 1 and not reader.location.is_local:
            return self._open_file(pre_buffer=True), row_group
        if not hasattr(self._thread_state, "file"):
            self._thread_state.file = self._open_file(pre_buffer=False)
        return self._thread_state.file, row_group

    def _open_file(self, *, pre_buffer: bool) -> pq.ParquetFile:
        """Open the file. `pre_buffer` coalesces and overlaps reads, but keeps every byte read."""
        # A read buffer grows to whatever size a page header claims, so a small file gets none.
        is_small = self._reader.size <= _MAX_UNBUFFERED_FILE_BYTES
        return pq.ParquetFile(
            self._reader.to_arrow_file(),
            metadata=self._footer.arrow_metadata,
            pre_buffer=pre_buffer,
            buffer_size=0 if is_small else self._reader.buffer_size,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=self._footer.schema.int96_unit,
        )


def _concatenate_batches(batches: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    """Return `batches` as one batch, without a copy if there is only one."""
    first_batch, *other_batches = batches
    return pa.concat_batches([first_batch, *other_batches]) if other_batches else first_batch
