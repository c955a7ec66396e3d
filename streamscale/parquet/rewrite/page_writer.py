"""Writing encoded pages to a sink in order, and recording the location of each chunk and page."""

import math
from functools import partial

import numpy as np

from streamscale.columnar.numbers import allocate_array
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Bytes, Records
from streamscale.parquet.format import PAGE_HEADER_FIELD_MAPS
from streamscale.parquet.kernels import framing
from streamscale.parquet.kernels.records import DATA_PAGE, DATA_PAGE_V2, WRITTEN_CHUNK
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.thrift import view_as_int64_rows
from streamscale.storage.readers import Reader
from streamscale.storage.sinks import Sink

_MAX_COPY_BYTES = 6 << 20
_UNSET_OFFSET = np.iinfo(np.int64).max  # the identity of `min`
# The fields of PAGE from which an offset index is built.
_PAGE_SUMMARY_FIELDS = ["chunk", "offset", "length", "rows", "count"]
_PAGE_SUMMARY = np.dtype([(name, np.int64) for name in _PAGE_SUMMARY_FIELDS])


@fast_dataclass
class EncodedPages:
    """A batch whose pages are compressed and have their headers."""

    batch: PageBatch
    size_bytes: int
    """The total size of the pages in the output, including their headers."""
    data: Bytes | None = None
    """The bytes to write, if the arena of `batch` has been released already."""

    @classmethod
    def from_page_batch(cls, batch: PageBatch) -> EncodedPages:
        """Encode the page headers of `batch`, whose payloads must be final."""
        pages = batch.pages
        out_offset = batch.arena.allocate_bytes(len(pages) * framing.MAX_HEADER_BYTES)
        size_bytes = framing.write_headers(
            batch.arena.bytes, pages, view_as_int64_rows(pages), PAGE_HEADER_FIELD_MAPS, out_offset
        )
        return cls(batch, size_bytes)

    def detach_from_arena(self) -> EncodedPages:
        """Return a copy that holds only the bytes to write, and release the arena."""
        data = allocate_array(self.size_bytes, dtype=np.uint8)
        self.copy_to(data)
        return EncodedPages(self.batch, self.size_bytes, data)

    def copy_to(self, out: Bytes) -> None:
        """Copy the pages into `out`, which has `size_bytes` bytes, and release their arena."""
        framing.concatenate_pages(self.batch.arena.bytes, self.batch.pages, out)
        self.batch.arena.release_to_pool()


@fast_dataclass
class CopiedChunks:
    """Adjacent column chunks of a local file, which are read directly into the sink's buffers."""

    reader: Reader
    chunks: Records
    first_chunk_index: int
    """The index of `chunks[0]` among all chunks of the output."""


def create_written_chunks(chunk_count: int) -> Records:
    """Return WRITTEN_CHUNK records to which no page was added yet."""
    written_chunks = np.zeros(chunk_count, WRITTEN_CHUNK)
    written_chunks["start"] = _UNSET_OFFSET
    written_chunks["data_start"] = _UNSET_OFFSET
    written_chunks["min"] = np.inf
    written_chunks["max"] = -np.inf
    return written_chunks


class PageWriter:
    """Appends the pages of `chunk_count` column chunks to `sink`.

    `get_data_pages` is available only if `records_pages`.
    """

    def __init__(self, sink: Sink, chunk_count: int, *, records_pages: bool = False) -> None:
        self.sink = sink
        self.written_chunks = create_written_chunks(chunk_count)
        """The totals of each chunk. Offsets are positions in the sink."""
        self._records_pages = records_pages
        self._page_summaries = [np.empty(0, _PAGE_SUMMARY)]

    def write_result(self, result: EncodedPages | CopiedChunks) -> int:
        """Append a result of a rewrite task, and return how many input bytes it covers."""
        if isinstance(result, EncodedPages):
            return self._write_pages(result)
        return self._copy_chunks(result)

    def get_data_pages(self) -> Records:
        """Return the location and the counts of each non-empty data page, except in copied chunks.

        The field "chunk" is an index into `written_chunks`.
        """
        return np.concatenate(self._page_summaries)

    def _write_pages(self, encoded: EncodedPages) -> int:
        pages = encoded.batch.pages
        first_chunk_index = encoded.batch.first_chunk_index
        framing.assign_offsets(pages, self.sink.tell(), self.written_chunks[first_chunk_index:])
        if encoded.data is None:
            self.sink.write_deferred(encoded.size_bytes, encoded.copy_to)
        else:
            self.sink.write(encoded.data)
        if self._records_pages:
            is_data_page = (pages["kind"] == DATA_PAGE) | (pages["kind"] == DATA_PAGE_V2)
            data_pages = pages.compress(is_data_page & (pages["count"] > 0))
            summaries = data_pages[_PAGE_SUMMARY_FIELDS].astype(_PAGE_SUMMARY)
            summaries["chunk"] += first_chunk_index
            self._page_summaries.append(summaries)
        return encoded.batch.source_bytes

    def _copy_chunks(self, copied: CopiedChunks) -> int:
        chunks = copied.chunks
        input_offset = int(chunks["start"][0])
        total_size = int(chunks["size"].sum())
        written_chunks = self.written_chunks[copied.first_chunk_index :][: len(chunks)]
        written_chunks["start"] = chunks["start"] + (self.sink.tell() - input_offset)
        written_chunks["size"] = chunks["size"]

        read_count = math.ceil(total_size / _MAX_COPY_BYTES)
        read_size = math.ceil(total_size / read_count)
        for copied_size in range(0, total_size, read_size):
            read_into = partial(copied.reader.read_into, offset=input_offset + copied_size)
            self.sink.write_deferred(min(read_size, total_size - copied_size), read_into)
        return total_size
