"""Writing the Bloom filters and page indexes of a rewritten file.

A Bloom filter is copied if the chunk's values are unchanged, and a column index if its bytes are.
An offset index is shifted for a copied chunk, and rebuilt for any other.
"""

from collections.abc import Iterator

import numpy as np

from streamscale.errors import FormatError
from streamscale.model.array_types import Ints, Records
from streamscale.parquet import format as structs
from streamscale.parquet.footer import FIRST_OFFSET, Footer
from streamscale.parquet.kernels.records import COPY
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.rewrite.footer import FooterBuilder
from streamscale.parquet.rewrite.page_writer import PageWriter
from streamscale.parquet.thrift import ZERO_OFFSET, ThriftBuffer
from streamscale.storage.readers import Reader
from streamscale.storage.sinks import Sink

_MAX_BLOOM_HEADER_BYTES = 256
_MAX_READ_BYTES = 2 << 20


def write_indexes(
    reader: Reader,
    input_footer: Footer,
    footer_builder: FooterBuilder,
    chunks: Records,
    page_writer: PageWriter,
) -> None:
    """Write the indexes of `chunks` after the last row group, and point the new footer at them."""
    writer = _IndexWriter(reader, input_footer, footer_builder, page_writer.sink)
    column_metadata = footer_builder.column_metadata
    column_chunks = footer_builder.column_chunks
    is_copied = chunks["route"] == COPY
    if (column_metadata["bloom_filter_offset"] != ABSENT).any():
        writer.read_bloom_filter_lengths()
        writer.copy_indexes(column_metadata, "bloom_filter", is_valid=chunks["column"] < 0)
    if (column_chunks["column_index_offset"] != ABSENT).any():
        writer.copy_indexes(column_chunks, "column_index", is_valid=is_copied)
    has_offset_index = column_chunks["offset_index_offset"] >= FIRST_OFFSET
    if has_offset_index.any():
        writer.shift_offset_indexes(is_copied)
        writer.rebuild_offset_indexes(page_writer.get_data_pages(), chunks, has_offset_index)


class _IndexWriter:
    """Writes one section of indexes per call.

    `index_name` is "bloom_filter", "column_index" or "offset_index". The footer locates an index by
    the fields `{index_name}_offset` and `{index_name}_length` of `records`, which has one record
    for each column chunk.
    """

    def __init__(
        self, reader: Reader, input_footer: Footer, footer_builder: FooterBuilder, sink: Sink
    ) -> None:
        self._reader = reader
        self._builder = footer_builder
        self._sink = sink
        # For each chunk, the offset of its input file, and that of the footer within that file.
        self._file_offsets = input_footer.file_offsets[footer_builder.file_indices]
        self._footer_offsets = input_footer.footer_offsets[footer_builder.file_indices]

    def read_bloom_filter_lengths(self) -> None:
        """Set each absent bloom_filter_length from the filter's header. Older writers omit it."""
        offsets = self._builder.column_metadata["bloom_filter_offset"]
        lengths = self._builder.column_metadata["bloom_filter_length"]
        is_in_file = (offsets >= FIRST_OFFSET) & (offsets < self._footer_offsets)
        for i in np.flatnonzero(is_in_file & (lengths == ABSENT)).tolist():
            read_size = min(_MAX_BLOOM_HEADER_BYTES, self._footer_offsets[i] - offsets[i])
            data = self._reader.read(int(self._file_offsets[i] + offsets[i]), int(read_size))
            (header,) = ThriftBuffer(data).read_structs(structs.BLOOM_FILTER_HEADER, ZERO_OFFSET)
            lengths[i] = header["source"]["stop"] + header["num_bytes"]

    def copy_indexes(self, records: Records, index_name: str, is_valid: Records) -> None:
        """Copy the index of each chunk in the mask `is_valid`, and drop that of the others."""
        chunk_indices, offsets, lengths = self._pop_locations(records, index_name, is_valid)
        self._set_locations(records, index_name, chunk_indices, lengths)
        for data in self._iter_input_ranges(offsets, lengths):
            self._sink.write(data)

    def shift_offset_indexes(self, is_copied: Records) -> None:
        """Write the OffsetIndex of each chunk in the mask `is_copied`, with new page offsets."""
        chunk_indices, offsets, lengths = self._pop_locations(
            self._builder.column_chunks, "offset_index", is_copied
        )
        thrift = ThriftBuffer(b"".join(self._iter_input_ranges(offsets, lengths)))
        indexes = thrift.read_structs(structs.OFFSET_INDEX, np.cumsum(lengths) - lengths)
        list_offsets = indexes["page_locations"]["start"]
        locations, page_counts = thrift.read_lists(structs.PAGE_LOCATION, list_offsets)
        shifts = self._builder.input_offset_shifts[chunk_indices]
        locations["offset"] += np.repeat(shifts, page_counts)
        indexes["page_locations"] = thrift.write_lists(
            structs.PAGE_LOCATION, locations, page_counts
        )
        self._write_offset_indexes(chunk_indices, thrift, indexes)

    def rebuild_offset_indexes(
        self, pages: Records, chunks: Records, had_offset_index: Records
    ) -> None:
        """Write an OffsetIndex for each rewritten chunk in the mask `had_offset_index`.

        `pages` is the result of `PageWriter.get_data_pages`.
        """
        is_list_page = chunks["max_repetition"][pages["chunk"]] > 0
        row_counts = np.where(is_list_page, pages["rows"], pages["count"])
        gets_index = had_offset_index.copy()
        gets_index[pages["chunk"][row_counts < 0]] = False  # a version 1 page has no num_rows
        is_page_indexed = gets_index[pages["chunk"]]
        pages = pages[is_page_indexed]
        row_counts = row_counts[is_page_indexed]

        chunk_indices, first_pages, page_counts = np.unique(
            pages["chunk"], return_index=True, return_counts=True
        )
        preceding_rows = np.cumsum(row_counts) - row_counts
        rows_before_chunk = np.repeat(preceding_rows[first_pages], page_counts)
        locations = structs.PAGE_LOCATION.create_records(len(pages))
        locations["offset"] = pages["offset"] + self._builder.sink_offset_shifts[pages["chunk"]]
        locations["compressed_page_size"] = pages["length"]
        locations["first_row_index"] = preceding_rows - rows_before_chunk

        thrift = ThriftBuffer(b"")
        indexes = structs.OFFSET_INDEX.create_records(len(chunk_indices))
        indexes["page_locations"] = thrift.write_lists(
            structs.PAGE_LOCATION, locations, page_counts
        )
        self._write_offset_indexes(chunk_indices, thrift, indexes)

    def _write_offset_indexes(
        self, chunk_indices: Ints, thrift: ThriftBuffer, indexes: Records
    ) -> None:
        """Write an OFFSET_INDEX for each of `chunk_indices`. Their spans refer to `thrift`."""
        start = len(thrift.data)
        spans = thrift.write_structs(structs.OFFSET_INDEX, indexes)
        lengths = spans["stop"] - spans["start"]
        self._set_locations(self._builder.column_chunks, "offset_index", chunk_indices, lengths)
        self._sink.write(thrift.data[start:])

    def _pop_locations(
        self, records: Records, index_name: str, is_valid: Records
    ) -> tuple[Ints, Ints, Ints]:
        """Clear the location of this index for all chunks.

        Return the chunk indices, input offsets and lengths of those in the mask `is_valid`.
        """
        all_offsets = records[f"{index_name}_offset"]
        all_lengths = records[f"{index_name}_length"]
        chunk_indices = np.flatnonzero(is_valid & (all_offsets >= FIRST_OFFSET) & (all_lengths > 0))
        offsets = all_offsets[chunk_indices]
        lengths = all_lengths[chunk_indices]
        overlaps_footer = offsets > self._footer_offsets[chunk_indices] - lengths
        if overlaps_footer.any() or lengths.sum() > self._reader.size:
            raise FormatError(f"{index_name}_offset or {index_name}_length is outside the file")
        all_offsets[:] = ABSENT
        all_lengths[:] = ABSENT
        return chunk_indices, offsets + self._file_offsets[chunk_indices], lengths

    def _set_locations(
        self, records: Records, index_name: str, chunk_indices: Ints, lengths: Ints
    ) -> None:
        """Register a section of indexes with these `lengths`, and point `records` into it."""
        offsets = self._builder.add_section(chunk_indices, lengths)
        records[f"{index_name}_offset"][chunk_indices] = offsets
        records[f"{index_name}_length"][chunk_indices] = lengths

    def _iter_input_ranges(self, offsets: Ints, lengths: Ints) -> Iterator[bytes]:
        """Yield the bytes of these ranges of the input, in order. Adjacent ranges share a read."""
        self._reader.prefetch_ranges(offsets, lengths)
        stops = offsets + lengths
        starts_run = offsets != np.append(-1, stops)[:-1]
        ends_run = stops != np.append(offsets, -1)[1:]
        for start, stop in zip(offsets[starts_run].tolist(), stops[ends_run].tolist(), strict=True):
            for offset in range(start, stop, _MAX_READ_BYTES):
                yield self._reader.read(offset, min(stop - offset, _MAX_READ_BYTES))
