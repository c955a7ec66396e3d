"""The general route: pyarrow decodes a column chunk and encodes its new values.

The resulting pages are spliced into the output between those of the other routes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamscale.errors import FormatError
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Records
from streamscale.parquet.arrow_reader import ARROW_BATCH_VALUES, ArrowReader
from streamscale.parquet.footer import FIRST_OFFSET, Footer
from streamscale.parquet.kernels.records import DECODE, REAL, RECOMPRESS, UNCOMPRESSED
from streamscale.parquet.page_batches import parse_page_batch
from streamscale.parquet.page_decoding import decode_values
from streamscale.parquet.rewrite import page_encoding
from streamscale.parquet.rewrite.changes import (
    ChunkTransform,
    apply_change_to_field,
    get_storage_field,
)
from streamscale.parquet.rewrite.page_writer import EncodedPages

# A context has a fixed cost per batch, so batches that need one are larger.
_BATCH_VALUES_WITH_CONTEXT = 1 << 19
# With more context values in a row group, its contexts are computed again for each column.
_MAX_CACHED_CONTEXT_VALUES = 1 << 23


class Splicer:
    """Creates the tasks for the SPLICE chunks of one file."""

    def __init__(
        self, arrow_reader: ArrowReader, footer: Footer, transform: ChunkTransform
    ) -> None:
        self._arrow_reader = arrow_reader
        self._footer = footer
        self._transform = transform
        self._context_cache: dict[tuple[int, int], list[tuple[int, Any]]] = {}
        context_paths = transform.context_columns or ()
        self.context_leaves = [footer.schema.leaf_index_by_path[path] for path in context_paths]

    def iter_tasks(
        self,
        chunk: Records,
        chunk_index: int,
        row_group_index: int,
        leaf_index: int,
        row_offset: int,
    ) -> Iterator[Callable[[], list[EncodedPages]]]:
        """Yield a task for each batch of rows of one column chunk, in order.

        `chunk` is an array of one CHUNK, and `chunk_index` is its index among the output's chunks.
        The row group follows `row_offset` rows in the output.
        """
        batch_rows = self._compute_batch_rows(chunk, row_group_index, leaf_index)
        total_row_count = int(self._footer.row_counts[row_group_index])
        contexts = self._iter_contexts(row_group_index, batch_rows)
        batches = self._arrow_reader.iter_lazy_batches(row_group_index, leaf_index, batch_rows)
        first_row = 0
        for row_count, read_batch in batches:
            context = None
            if self._transform.context_columns is not None:
                context_row_count, context = next(contexts, (0, None))
                if context_row_count != row_count:
                    raise FormatError(
                        f"the columns of row group {row_group_index} have different row counts"
                    )
            yield partial(
                self._rewrite_batch,
                read_batch,
                self._transform.bind_context(
                    int(chunk["column"][0]), row_offset + first_row, context
                ),
                chunk=chunk.copy(),
                chunk_index=chunk_index,
                first_row=first_row,
                source_bytes=int(chunk["size"][0]) * row_count // total_row_count,
            )
            first_row += row_count

    def _compute_batch_rows(self, chunk: Records, row_group_index: int, leaf_index: int) -> int:
        """Return the number of rows per batch that bounds the decoded values of `chunk`."""
        has_context = self._transform.context_columns is not None
        max_values = _BATCH_VALUES_WITH_CONTEXT if has_context else ARROW_BATCH_VALUES
        estimated_rows = self._arrow_reader.estimate_row_count(
            max_values, row_group_index, [leaf_index]
        )
        # A null row has one level in the file, but Arrow pads a null fixed-size list to full size.
        change = self._transform.changes[chunk["column"][0]]
        arrow_type = get_storage_field(self._footer.schema.arrow, change.path).type
        values_per_null_row = max(change.values_per_null_row, getattr(arrow_type, "list_size", 1))
        return min(estimated_rows, max(max_values // values_per_null_row, 1))

    def _iter_contexts(self, row_group_index: int, batch_rows: int) -> Iterator[tuple[int, Any]]:
        """Yield the row count and the context of each batch of a row group's context columns."""
        leaves = self.context_leaves
        batches = self._arrow_reader.iter_batches(row_group_index, leaves, batch_rows)
        contexts = ((batch.num_rows, self._transform.build_context(batch)) for batch in batches)
        value_count = self._footer.column_metadata["count"][row_group_index, leaves].sum()
        if value_count > _MAX_CACHED_CONTEXT_VALUES:
            yield from contexts
            return
        cache_key = (row_group_index, batch_rows)
        if cache_key not in self._context_cache:
            self._context_cache = {cache_key: list(contexts)}
        yield from self._context_cache[cache_key]

    def _rewrite_batch(
        self,
        read_batch: Callable[[], pa.RecordBatch],
        context: Any,
        *,
        chunk: Records,
        chunk_index: int,
        first_row: int,
        source_bytes: int,
    ) -> list[EncodedPages]:
        """Transform the rows that `read_batch` returns, and encode them as pages.

        `chunk` is modified to describe pyarrow's pages. `first_row` is relative to the row group,
        and `source_bytes` is the part of the input that these rows count as in progress reports.
        """
        record_batch = read_batch()
        change_index = int(chunk["column"][0])
        array = self._transform.transform_array(change_index, record_batch.column(0), context)

        arena = Arena.acquire_from_pool()
        is_float = bool(chunk["new_width"][0])
        chunk["max_definition"] += chunk["becomes_optional"]
        chunk["count"] = self._encode_array(array, record_batch.schema.field(0), chunk, arena)
        chunk["size"] = arena.used_bytes
        chunk["codec"] = UNCOMPRESSED
        chunk["storage"] = REAL
        chunk["width"] = chunk["new_width"]
        chunk["divisor"] = 1
        chunk["route"] = DECODE if is_float else RECOMPRESS

        page_batch = parse_page_batch(arena, chunk, chunk_index)
        page_batch.source_bytes = source_bytes
        page_batch.first_level_index = first_row
        if is_float:  # decoding the floats again gives their statistics
            decode_values(page_batch)
            page_encoding.encode_values(page_batch)
            page_encoding.build_dictionaries(page_batch, is_encoded=True)
        return [page_encoding.finalize_pages(page_batch)]

    def _encode_array(
        self, array: pa.Array, input_field: pa.Field, chunk: Records, arena: Arena
    ) -> int:
        """Append pyarrow's pages for the transformed `array` to `arena`. Return num_values."""
        change = self._transform.changes[chunk["column"][0]]
        schema = pa.schema([apply_change_to_field(input_field, change)])
        data, metadata = encode_plain_file(pa.Table.from_arrays([array], schema=schema))
        leaf = metadata.schema.column(0)
        max_levels = (leaf.max_definition_level, leaf.max_repetition_level)
        if change.appended_name:  # pyarrow also derived its schema
            chunk["max_definition"], chunk["max_repetition"] = max_levels
        expected_levels = (int(chunk["max_definition"][0]), int(chunk["max_repetition"][0]))
        if max_levels != expected_levels:
            raise FormatError(
                f"the nesting of column {'.'.join(change.path)!r} cannot be preserved: its maximum "
                f"definition and repetition levels are {expected_levels}, but pyarrow writes "
                f"{max_levels}"
            )
        column_metadata = metadata.row_group(0).column(0)
        pages_stop = FIRST_OFFSET + column_metadata.total_compressed_size
        arena.append_bytes(data[FIRST_OFFSET:pages_stop])
        return int(column_metadata.num_values)


def encode_plain_file(table: pa.Table) -> tuple[pa.Buffer, pq.FileMetaData]:
    """Encode `table` as one row group of uncompressed PLAIN version 1 pages.

    Every reader supports such pages. Return the file and its metadata.
    """
    stream = pa.BufferOutputStream()
    collected_metadata: list[pq.FileMetaData] = []
    pq.write_table(
        table,
        stream,
        row_group_size=max(table.num_rows, 1),
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        data_page_version="1.0",
        store_schema=False,
        metadata_collector=collected_metadata,
    )
    return stream.getvalue(), collected_metadata[0]
