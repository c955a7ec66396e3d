"""The footer of a rewritten file: the input's footer, with every stale field replaced.

A batch of small files that was read as one file is also written to one sink, in sections: the
column chunks of all files, then each type of index, then the footers. `split_files` separates them.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from streamscale.kernels.arena import Arena
from streamscale.kernels.gather import copy_ranges
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet import format as structs
from streamscale.parquet.footer import (
    FIRST_OFFSET,
    TRAILER_BYTES,
    Footer,
    sum_by_index,
    to_bitmask,
    write_footer,
)
from streamscale.parquet.kernels.records import COPY, DECODE, RLE
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.rewrite.schema import RewrittenSchema
from streamscale.parquet.thrift import NO_SPAN, ThriftBuffer
from streamscale.storage.sinks import Sink
from streamscale.version import __version__


def split_files(sink_data: Bytes, section_sizes: Ints, arena: Arena) -> list[Bytes]:
    """Return the content of each file of a batch, assembled in `arena`.

    `sink_data` is all that `rewrite_file` wrote, and `section_sizes` is its result: the bytes that
    each file has in each section, of shape (sections, files).
    """
    # The magic number at offset 0 is one more section, which all files share.
    file_count = section_sizes.shape[1]
    sizes = np.vstack([np.full(file_count, FIRST_OFFSET), section_sizes])
    source_starts = np.zeros_like(sizes)
    source_stops = FIRST_OFFSET + np.cumsum(section_sizes).reshape(section_sizes.shape)
    source_starts[1:] = source_stops - section_sizes

    # The targets are ordered by file, so they have the shape (files, sections).
    arena_offset = arena.allocate_bytes(int(sizes.sum()))
    target_stops = arena_offset + np.cumsum(sizes.T).reshape(sizes.T.shape)
    target_starts = target_stops - sizes.T
    ranges = np.stack([source_starts.T, target_starts, target_stops], axis=-1).reshape(-1, 3)
    copy_ranges(sink_data, ranges, arena.bytes)
    file_ranges = zip(target_starts[:, 0], target_stops[:, -1], strict=True)
    return [arena.bytes[start:stop] for start, stop in file_ranges]


class FooterBuilder:
    """Builds the footer of each output file, for the row groups `row_group_indices` of the input.

    Call `update_chunk_metadata`, then `add_section` for each type of index, then `write_footers`.

    Attributes, each with an entry for each column chunk, in output order:
        column_chunks, column_metadata: The COLUMN_CHUNK and COLUMN_METADATA records.
        file_indices: The index of the chunk's file.
        sink_offset_shifts: What converts an offset in the sink to one in the output file.
        input_offset_shifts: What converts an offset in the input file to one in the output file.
    """

    def __init__(
        self, input_footer: Footer, row_group_indices: Ints, schema: RewrittenSchema
    ) -> None:
        self._input_footer = input_footer
        self._schema = schema
        encoded = input_footer.thrift.data
        self._thrift = ThriftBuffer(encoded, spare_bytes=16 * len(encoded) + (32 << 10))
        self._leaf_count = len(schema.input_leaves)
        self._file_count = len(input_footer.file_metadata)
        self._row_groups = input_footer.row_groups.take(row_group_indices)
        self._row_group_files = input_footer.file_indices[row_group_indices]
        self._section_sizes: list[Ints] = []
        input_leaf_count = len(input_footer.schema.leaves)
        input_indices = (
            row_group_indices[:, None] * input_leaf_count + schema.input_leaves
        ).ravel()
        self.column_chunks = input_footer.column_chunks.take(input_indices)
        self.column_metadata = input_footer.column_metadata.take(input_indices)
        self.file_indices = np.repeat(self._row_group_files, self._leaf_count)
        if schema.appended_paths:
            appended = self.column_metadata.reshape(-1, self._leaf_count)[:, input_leaf_count:]
            appended["source"] = NO_SPAN
            appended["key_value_metadata"] = NO_SPAN
            appended["path_in_schema"] = self._thrift.append_strings(schema.appended_paths)

    def add_section(self, chunk_indices: Ints, sizes: Ints) -> Ints:
        """Register a section that has `sizes[i]` bytes for each chunk `chunk_indices[i]`.

        Return the offset of each of these parts in its output file.
        """
        file_indices = self.file_indices[chunk_indices]
        size_by_file = sum_by_index(file_indices, sizes, self._file_count)
        section_start_by_file = FIRST_OFFSET + sum(self._section_sizes)
        preceding_size_by_file = np.cumsum(size_by_file) - size_by_file
        self._section_sizes.append(size_by_file)
        offsets_in_section = np.cumsum(sizes) - sizes
        shift_by_file = section_start_by_file - preceding_size_by_file
        return offsets_in_section + shift_by_file[file_indices]  # type: ignore[no-any-return]

    def update_chunk_metadata(self, chunks: Records, written_chunks: Records) -> None:
        """Update ColumnMetaData from each planned CHUNK and the WRITTEN_CHUNK that it became."""
        self._update_offsets(chunks, written_chunks)
        metadata = self.column_metadata
        is_rewritten = chunks["route"] != COPY
        metadata["size"] = written_chunks["size"]
        np.copyto(metadata["raw_size"], written_chunks["raw_size"], where=is_rewritten)
        np.copyto(metadata["count"], written_chunks["count"], where=is_rewritten)
        np.copyto(metadata["codec"], chunks["new_codec"], where=is_rewritten)

        changed = np.flatnonzero(chunks["column"] >= 0)
        metadata["type"][changed] = self._schema.physical_types[chunks["column"][changed]]
        metadata["encodings"][changed] = written_chunks["encodings"][changed] | to_bitmask(RLE)
        metadata["size_statistics"][changed] = NO_SPAN
        metadata["encoding_stats"][changed] = NO_SPAN
        replaced_count = len(self._schema.changed_leaves) - len(self._schema.appended_paths)
        is_indicator = (chunks["column"] >= replaced_count) & (chunks["route"] == DECODE)
        metadata["statistics"][changed] = self._encode_statistics(
            written_chunks.take(changed),
            float_widths=chunks["new_width"][changed],
            is_int32=is_indicator[changed],
            input_null_counts=chunks["stated_nulls"][changed],
        )
        metadata["statistics"][self._find_truncated_statistics(chunks)] = NO_SPAN

    def write_footers(
        self, sink: Sink, key_values_by_file: Sequence[Mapping[bytes, bytes]]
    ) -> Ints:
        """Write the footer of each file. Return the section sizes, of shape (sections, files)."""
        spans = self._encode_footers(key_values_by_file)
        for start, stop in spans.tolist():
            write_footer(sink, self._thrift.data[start:stop])
        footer_sizes = spans["stop"] - spans["start"] + TRAILER_BYTES
        return np.array([*self._section_sizes, footer_sizes])

    def _update_offsets(self, chunks: Records, written_chunks: Records) -> None:
        """Register the section of the column chunks, and point their metadata into it."""
        output_starts = self.add_section(np.arange(len(chunks)), written_chunks["size"])
        input_starts = chunks["start"] - self._input_footer.file_offsets[self.file_indices]
        self.sink_offset_shifts = output_starts - written_chunks["start"]
        self.input_offset_shifts = output_starts - input_starts

        metadata = self.column_metadata
        is_copied = chunks["route"] == COPY
        has_dictionary = np.where(
            is_copied,
            metadata["dictionary_offset"] == input_starts,
            written_chunks["start"] < written_chunks["data_start"],
        )
        copied_data_offsets = np.where(
            metadata["data_offset"] >= FIRST_OFFSET,
            metadata["data_offset"] + self.input_offset_shifts,
            output_starts,
        )
        rewritten_data_offsets = written_chunks["data_start"] + self.sink_offset_shifts
        metadata["data_offset"] = np.where(is_copied, copied_data_offsets, rewritten_data_offsets)
        metadata["dictionary_offset"] = np.where(has_dictionary, output_starts, ABSENT)
        metadata["index_page_offset"] = ABSENT
        self.column_chunks["file_offset"] = 0  # deprecated
        self._row_groups["file_offset"] = output_starts[:: max(self._leaf_count, 1)]

    def _encode_statistics(
        self,
        written_chunks: Records,
        float_widths: Ints,
        is_int32: Records,
        input_null_counts: Ints,
    ) -> Records:
        """Encode a Statistics struct for each of `written_chunks`, and return the spans.

        `float_widths` is each chunk's bytes per value, or 0 for a type that is not a float, which
        gets empty statistics unless `is_int32`. `input_null_counts` is used where the levels were
        not decoded.
        """
        statistics = structs.STATISTICS.create_records(len(written_chunks))
        is_float = float_widths > 0
        is_uncounted = written_chunks["uncounted"] != 0
        null_counts = np.where(is_uncounted, input_null_counts, written_chunks["nulls"])
        statistics["nulls"] = np.where(is_float | is_int32, null_counts, ABSENT)
        statistics["nans"] = np.where(is_float, written_chunks["nans"], ABSENT)

        # Readers disagree about the order of NaN, so a chunk with NaN or infinity has no extremes.
        has_values = written_chunks["min"] <= written_chunks["max"]
        has_extremes = has_values & (written_chunks["irregular"] == 0)
        statistics["is_min_value_exact"][has_extremes] = 1
        statistics["is_max_value_exact"][has_extremes] = 1
        # The specification requires -0.0 as a zero minimum, and +0.0 as a zero maximum.
        extremes = {"min": -(0.0 - written_chunks["min"]), "max": written_chunks["max"] + 0.0}
        masks = {f"<f{width}": float_widths == width for width in (2, 4, 8)} | {"<i4": is_int32}
        for dtype, has_dtype in masks.items():
            indices = np.flatnonzero(has_extremes & has_dtype)
            if not len(indices):
                continue
            for name, values in extremes.items():
                spans = self._thrift.append_values(values[indices].astype(dtype))
                statistics[name][indices] = spans
                if dtype != "<f2":  # old readers would compare float16 values as byte strings
                    statistics[f"legacy_{name}"][indices] = spans
        return self._thrift.write_structs(structs.STATISTICS, statistics)

    def _find_truncated_statistics(self, chunks: Records) -> Ints:
        """Return the indices of unchanged chunks with an extreme that is shorter than its type.

        Such statistics would make a reader fail.
        """
        indices = np.flatnonzero((chunks["column"] < 0) & (chunks["width"] > 0))
        offsets = self.column_metadata["statistics"]["start"][indices]
        statistics = self._thrift.read_structs(structs.STATISTICS, offsets)
        widths = chunks["width"][indices]
        is_truncated = np.zeros(len(indices), bool)
        for name in ("min", "max", "legacy_min", "legacy_max"):
            spans = statistics[name]
            is_truncated |= (spans["start"] != ABSENT) & (spans["stop"] - spans["start"] < widths)
        return indices[is_truncated]

    def _encode_footers(self, key_values_by_file: Sequence[Mapping[bytes, bytes]]) -> Records:
        """Encode the FileMetaData of each file, and return the spans."""
        thrift = self._thrift
        files = self._input_footer.file_metadata.copy()
        files["row_groups"] = self._encode_row_groups()
        files["rows"] = sum_by_index(self._row_group_files, self._row_groups["rows"], len(files))
        files["schema"] = thrift.append_bytes(self._schema.encoded_elements)
        if self._schema.encoded_column_orders:
            files["column_orders"] = thrift.append_bytes(self._schema.encoded_column_orders)
        else:
            files["column_orders"] = NO_SPAN
        files["key_value_metadata"] = structs.write_key_values(thrift, key_values_by_file)
        # Readers use created_by to distrust the statistics of old writers, so it is kept. The
        # exception is fastparquet, which makes assumptions about files that have its name.
        if b"fastparquet" in self._input_footer.created_by:
            files["created_by"] = thrift.append_bytes(f"streamscale version {__version__}".encode())
        return thrift.write_structs(structs.FILE_METADATA, files)

    def _encode_row_groups(self) -> Records:
        """Encode the list of RowGroup of each file, and return the spans.

        Each level of nesting adds a copy of the footer to the buffer, so the records of each level
        are deleted once they are encoded.
        """
        thrift = self._thrift
        row_groups = self._row_groups
        shape = (len(row_groups), self._leaf_count)
        compressed_sizes = self.column_metadata["size"].reshape(shape).sum(axis=1)
        row_groups["total_compressed_size"] = compressed_sizes
        row_groups["total_byte_size"] = self.column_metadata["raw_size"].reshape(shape).sum(axis=1)
        self.column_chunks["metadata"] = thrift.write_structs(
            structs.COLUMN_METADATA, self.column_metadata
        )
        del self.column_metadata
        chunk_counts = np.full(len(row_groups), self._leaf_count)
        row_groups["chunks"] = thrift.write_lists(
            structs.COLUMN_CHUNK, self.column_chunks, chunk_counts
        )
        del self.column_chunks
        row_groups["ordinal"] = ABSENT  # only encryption needs it
        self._truncate_sorting_columns()
        row_group_counts = np.bincount(self._row_group_files, minlength=self._file_count)
        return thrift.write_lists(structs.ROW_GROUP, row_groups, row_group_counts)

    def _truncate_sorting_columns(self) -> None:
        """Remove the first changed column, and all after it, from each list of sorting_columns.

        A transform may map distinct values to one, and then the later sort keys are out of order.
        """
        spans = self._row_groups["sorting_columns"]
        if (spans["start"] == ABSENT).all():
            return
        sort_keys, key_counts = self._thrift.read_lists(structs.SORTING_COLUMN, spans["start"])
        row_group_indices = np.repeat(np.arange(len(spans)), key_counts)
        first_key_indices = np.cumsum(key_counts) - key_counts
        is_changed = np.isin(sort_keys["leaf_index"], self._schema.changed_leaves)
        # A key is valid if the number of changed keys has not risen since the start of its list.
        changed_counts = np.r_[0, np.cumsum(is_changed)]
        is_valid = changed_counts[1:] == changed_counts[first_key_indices][row_group_indices]
        valid_counts = np.bincount(row_group_indices[is_valid], minlength=len(spans))
        spans[:] = self._thrift.write_lists(
            structs.SORTING_COLUMN, sort_keys[is_valid], valid_counts
        )
        spans[valid_counts == 0] = NO_SPAN
