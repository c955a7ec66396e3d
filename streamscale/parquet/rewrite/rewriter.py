"""Rewriting a Parquet file with new values in some columns, and minimal work on the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.arena import free_idle_arenas
from streamscale.model.array_types import Ints, Records
from streamscale.parquet import codecs
from streamscale.parquet import format as structs
from streamscale.parquet.footer import (
    DICTIONARY_ENCODINGS,
    FIRST_OFFSET,
    Footer,
    is_supported_codec,
    to_bitmask,
)
from streamscale.parquet.kernels import encoding
from streamscale.parquet.kernels.records import (
    BYTE_STREAM_SPLIT,
    COPY,
    DECODE,
    DELTA_BINARY_PACKED,
    DENSE_ENCODINGS,
    RECOMPRESS,
    SNAPPY,
    SPLICE,
    UNCOMPRESSED,
)
from streamscale.parquet.page_batches import MAX_UNSPLIT_FACTOR, estimate_decoded_bytes
from streamscale.parquet.page_decoding import mask_decodable_chunks
from streamscale.parquet.rewrite.changes import ChunkTransform, ColumnChange
from streamscale.parquet.rewrite.copy_validation import validate_copied_chunks
from streamscale.parquet.rewrite.footer import FooterBuilder
from streamscale.parquet.rewrite.indexes import write_indexes
from streamscale.parquet.rewrite.page_encoding import MAX_COMPRESSED_FRACTION
from streamscale.parquet.rewrite.page_writer import PageWriter
from streamscale.parquet.rewrite.schema import RewrittenSchema, rewrite_schema
from streamscale.parquet.rewrite.tasks import RewriteTask, TaskPlanner, TaskResults
from streamscale.storage.readers import Reader
from streamscale.storage.sinks import Sink
from streamscale.tuning import get_tuning

_FLOAT_WIDTHS = {pa.float16().id: 2, pa.float32().id: 4, pa.float64().id: 8}  # by type ID
_MIN_INCOMPRESSIBLE_BYTES = 4 << 10  # a smaller chunk's ratio does not predict its output's
_MIN_PLAIN_SIZE_FRACTION = 0.7
_LARGE_FOOTER_CHUNKS = 2_000
# Working memory per value, including its levels, as a dictionary code or as a float64.
_BYTES_PER_CODE = 5
_BYTES_PER_GATHERED_VALUE = 10
_BYTES_PER_FLOAT32_VALUE = 4
_BYTES_PER_CONVERTED_VALUE = 12  # deltas and byte streams are first copied as PLAIN pages


@fast_dataclass
class RewriteRequest:
    transform: ChunkTransform
    row_groups: range
    """The indices of the input's row groups to write."""
    key_values_by_file: Sequence[dict[bytes, bytes]]
    """The new key-value metadata of each file that the input's `Footer` covers."""
    compression: str | None = None
    """The name of a codec for all column chunks, or None to keep the codec of each."""


def rewrite_file(
    reader: Reader,
    footer: Footer,
    request: RewriteRequest,
    sink: Sink,
    run_tasks: Callable[[Iterable[RewriteTask]], Iterator[TaskResults]],
    report_progress: Callable[[int], None],
) -> Ints:
    """Write the file of `reader` and `footer` to `sink`, with the changes in `request`.

    `run_tasks` calls tasks, possibly in parallel, and yields their results in order.
    `report_progress` receives each number of input bytes that is finished.

    Return the section sizes that `split_files` needs if `footer` covers several files.
    """
    row_group_indices = np.array(request.row_groups, np.int64)
    row_group_indices = row_group_indices[footer.row_counts[row_group_indices] > 0]
    schema = rewrite_schema(footer, request.transform.changes)
    replaced_leaves = schema.changed_leaves[schema.changed_leaves < len(footer.schema.leaves)]
    validate_copied_chunks(reader, footer, row_group_indices, replaced_leaves)
    chunks = _plan_chunks(footer, row_group_indices, schema, request)
    # An appended chunk is read from the byte range of an earlier one.
    is_read_directly = (chunks["route"] != SPLICE) & (chunks["column"] < len(replaced_leaves))
    reader.prefetch_ranges(chunks["start"][is_read_directly], chunks["size"][is_read_directly])

    sink.write(structs.MAGIC)
    has_offset_index = bool((footer.column_chunks["offset_index_offset"] >= FIRST_OFFSET).any())
    page_writer = PageWriter(sink, len(chunks), records_pages=has_offset_index)
    tasks = TaskPlanner(
        reader, footer, request.transform, chunks, row_group_indices, schema.input_leaves
    ).iter_tasks()
    for results in run_tasks(tasks):
        report_progress(sum(map(page_writer.write_result, results)))
        del results  # a page batch references its arena and the table of all chunks
    sink.wait_for_fills()  # deferred writes may still use `reader`

    if len(chunks) > _LARGE_FOOTER_CHUNKS:
        free_idle_arenas()  # so that the footer does not add to the peak memory
    footer_builder = FooterBuilder(footer, row_group_indices, schema)
    footer_builder.update_chunk_metadata(chunks, page_writer.written_chunks)
    write_indexes(reader, footer, footer_builder, chunks, page_writer)
    del chunks, page_writer, tasks
    return footer_builder.write_footers(sink, request.key_values_by_file)


def _plan_chunks(
    footer: Footer, row_group_indices: Ints, schema: RewrittenSchema, request: RewriteRequest
) -> Records:
    """Return a CHUNK for each column chunk in output order, with its route and its new codec."""
    chunks = footer.build_chunk_table(row_group_indices, schema.input_leaves)
    chunks["column"] = -1
    chunks["route"] = COPY

    changed_chunks = chunks.take(schema.changed_leaves, axis=1)
    _describe_changes(changed_chunks, footer, row_group_indices, schema, request.transform.changes)
    request.transform.assign_routes(changed_chunks, footer.row_counts[row_group_indices])
    _plan_decoding(changed_chunks)
    replaced_count = len(schema.changed_leaves) - len(schema.appended_paths)
    _route_appended_chunks(changed_chunks[:, replaced_count:])
    chunks[:, schema.changed_leaves] = changed_chunks

    _split_bytes_of_delta_chunks(chunks)
    chunks = chunks.reshape(-1)
    _assign_codecs(chunks, request.compression)
    return chunks


def _describe_changes(
    chunks: Records,
    footer: Footer,
    row_group_indices: Ints,
    schema: RewrittenSchema,
    changes: Sequence[ColumnChange],
) -> None:
    """Set the fields on which the route depends, in `chunks` of shape (row groups, changes)."""
    input_leaves = schema.input_leaves[schema.changed_leaves]
    repetition_types = footer.schema.leaf_elements["repetition_type"][input_leaves]
    chunks["column"] = np.arange(len(changes))
    chunks["new_width"] = [_FLOAT_WIDTHS.get(change.value_type.id, 0) for change in changes]
    chunks["is_optional"] = repetition_types == structs.Repetition.OPTIONAL
    chunks["becomes_optional"] = schema.becomes_optional
    chunks["adds_nulls"] = [change.adds_nulls for change in changes]
    chunks["fills_nulls"] = chunks["is_optional"] * [change.fills_nulls for change in changes]

    all_offsets = footer.column_metadata["statistics"]["start"]
    offsets = all_offsets[row_group_indices[:, None], input_leaves]
    statistics = footer.thrift.read_structs(structs.STATISTICS, offsets.reshape(-1))
    encoding.read_footer_statistics(footer.thrift.data, statistics, chunks.reshape(-1))


def _plan_decoding(chunks: Records) -> None:
    """Set `drops_dictionary`, `slot_size` and `needs_counts` in chunks that have their route."""
    task_bytes = get_tuning().rewrite_task_bytes
    is_decoded = chunks["route"] == DECODE
    non_null_counts = chunks["count"] - np.maximum(chunks["stated_nulls"], 0)
    is_smaller_as_plain = non_null_counts * chunks["width"] < chunks["raw_size"]
    chunks["drops_dictionary"] = (
        is_decoded
        & (chunks["by_rows"] == 0)
        & (chunks["encodings"] & DICTIONARY_ENCODINGS != 0)
        & is_smaller_as_plain
        & (chunks["raw_size"] <= task_bytes)
        & np.isin(chunks["width"], (4, 8))
    )

    needs_codes = chunks["adds_nulls"] | chunks["fills_nulls"] | chunks["by_rows"]
    is_widened = _mask_mostly_plain_chunks(chunks) & (chunks["width"] < 8)
    is_gathered = chunks["drops_dictionary"] | (chunks["max_repetition"] > 0) | is_widened
    value_bytes = np.where(is_gathered, _BYTES_PER_GATHERED_VALUE, needs_codes * _BYTES_PER_CODE)
    value_bytes[is_widened & (chunks["allows_float32"] == 1)] = _BYTES_PER_FLOAT32_VALUE
    # Such a chunk holds its stored pages, its dictionary and its PLAIN values at once. A large one
    # keeps the lower estimate, so that it is not split.
    is_small_expanded = (chunks["drops_dictionary"] == 1) & (chunks["raw_size"] < task_bytes // 4)
    value_bytes = np.where(is_small_expanded, 3 * chunks["width"], value_bytes)
    is_converted = chunks["encodings"] & DENSE_ENCODINGS != 0
    value_bytes[is_converted] = _BYTES_PER_CONVERTED_VALUE
    chunks["slot_size"] = np.where(is_decoded, value_bytes, 0)

    # A chunk uses the footer's null count only if none of its page batches counts its own nulls.
    is_split = estimate_decoded_bytes(chunks) > MAX_UNSPLIT_FACTOR * task_bytes
    chunks["needs_counts"] |= chunks["fills_nulls"] | (chunks["adds_nulls"] & is_split)


def _route_appended_chunks(chunks: Records) -> None:
    """Route the `chunks` of appended columns, whose values depend on no other column or row."""
    is_decoded = mask_decodable_chunks(chunks) & (chunks["max_repetition"] == 0)
    chunks["route"] = np.where(is_decoded, DECODE, SPLICE)
    chunks["by_rows"] = 0
    chunks["drops_dictionary"] = 0
    chunks["slot_size"] = _BYTES_PER_CODE * is_decoded


def _split_bytes_of_delta_chunks(chunks: Records) -> None:
    """List BYTE_STREAM_SPLIT, and so write it, for the delta-encoded chunks that become floats.

    Not every reader supports that encoding, so only a row group that already has it gains more.
    `chunks` has the shape (row groups, leaves).
    """
    encodings = chunks["encodings"]
    row_group_encodings = np.bitwise_or.reduce(encodings, axis=1, keepdims=True)
    has_deltas = (encodings & to_bitmask(DELTA_BINARY_PACKED) != 0) & (chunks["new_width"] > 0)
    encodings |= has_deltas * (row_group_encodings & to_bitmask(BYTE_STREAM_SPLIT))


def _assign_codecs(chunks: Records, compression: str | None) -> None:
    """Set `new_codec`. An unchanged chunk is recompressed if `compression` names another codec."""
    old_codecs = chunks["codec"]
    is_supported = is_supported_codec(old_codecs)
    if compression:
        new_codec = codecs.CODEC_BY_NAME[compression]
        chunks["new_codec"] = new_codec
        is_unchanged = chunks["column"] < 0
        chunks["route"][is_unchanged & is_supported & (old_codecs != new_codec)] = RECOMPRESS
    else:
        chunks["new_codec"] = np.where(is_supported, old_codecs, SNAPPY)
        chunks["new_codec"][_mask_incompressible_chunks(chunks)] = UNCOMPRESSED
    np.copyto(chunks["new_codec"], old_codecs, where=chunks["route"] == COPY)


def _mask_mostly_plain_chunks(chunks: Records) -> Records:
    """Return a mask of the chunks that have no dictionary, or are nearly as large as without it."""
    plain_size_threshold = _MIN_PLAIN_SIZE_FRACTION * chunks["count"] * chunks["width"]
    lacks_dictionary = chunks["encodings"] & DICTIONARY_ENCODINGS == 0
    return lacks_dictionary | (chunks["raw_size"] > plain_size_threshold)  # type: ignore[no-any-return]


def _mask_incompressible_chunks(chunks: Records) -> Records:
    """Return a mask of the changed PLAIN chunks that their codec barely shrank.

    Their transformed values would not compress any better, unless deltas become byte streams.
    """
    size_threshold = np.maximum(
        MAX_COMPRESSED_FRACTION * chunks["raw_size"], _MIN_INCOMPRESSIBLE_BYTES
    )
    deltas_and_streams = to_bitmask(DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT)
    return (  # type: ignore[no-any-return]
        (chunks["new_width"] > 0)
        & (chunks["encodings"] & deltas_and_streams != deltas_and_streams)
        & (chunks["new_width"] <= chunks["width"])
        & _mask_mostly_plain_chunks(chunks)
        & (chunks["size"] > size_threshold)
    )
