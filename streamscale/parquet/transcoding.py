"""Re-encoding the column chunks that pyarrow cannot decode.

DuckDB computes the deltas of 32-bit integers in 64 bits, so they may be 33 bits wide.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from streamscale.model.array_types import Bytes, Records
from streamscale.parquet import format as structs
from streamscale.parquet.footer import Footer, to_bitmask
from streamscale.parquet.kernels.records import DECODE, DELTA_BINARY_PACKED, UNCOMPRESSED
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.page_batches import read_page_batch
from streamscale.parquet.page_decoding import prepare_plain_pages
from streamscale.parquet.thrift import ThriftBuffer
from streamscale.storage.readers import Reader


def find_wide_delta_leaves(footer: Footer, row_group: int, leaves: Sequence[int]) -> list[int]:
    """Return the `leaves` whose chunk in `row_group` may hold deltas of more than 32 bits."""
    if not footer.created_by.startswith(b"DuckDB"):
        return []
    wide_leaves = []
    for leaf in leaves:
        chunk = footer.column_metadata[row_group, leaf]
        if chunk["type"] != structs.PhysicalType.INT32:
            continue
        if not chunk["encodings"] & to_bitmask(DELTA_BINARY_PACKED):
            continue
        (statistics,) = footer.thrift.read_structs(
            structs.STATISTICS, np.array([chunk["statistics"]["start"]])
        )
        minimum, maximum = (
            int.from_bytes(footer.thrift.get_bytes(statistics[name]), "little", signed=True)
            for name in ("min", "max")
        )
        if not 0 < maximum - minimum < 2**31:
            wide_leaves.append(leaf)
    return wide_leaves


def transcode_row_group(
    reader: Reader, footer: Footer, row_group: int, leaves: Sequence[int], wide_leaves: list[int]
) -> pa.Buffer:
    """Return a file with one row group that holds `leaves`, with `wide_leaves` in PLAIN pages."""
    stream = pa.BufferOutputStream()
    stream.write(structs.MAGIC)
    metadata = footer.column_metadata[row_group].copy()
    for leaf in leaves:
        chunk = metadata[leaf]
        if leaf in wide_leaves:
            data = _encode_plain(reader, footer, row_group, leaf)
            chunk["codec"] = UNCOMPRESSED
        else:
            start = int(footer.chunk_offsets[row_group, leaf])
            size = int(footer.chunk_sizes[row_group, leaf])
            data = np.frombuffer(reader.read(start, size), np.uint8)
        # pyarrow also finds a dictionary page at the data offset.
        chunk["data_offset"] = stream.tell()
        chunk["dictionary_offset"] = ABSENT
        chunk["size"] = len(data)
        stream.write(data)
    encoded_footer = _encode_footer(footer, row_group, metadata)
    stream.write(encoded_footer)
    stream.write(structs.build_trailer(encoded_footer))
    return stream.getvalue()


def _encode_footer(footer: Footer, row_group: int, metadata: Records) -> bytes:
    """Return a copy of `footer` with only `row_group`, whose chunks have the new `metadata`."""
    thrift = ThriftBuffer(footer.thrift.data)
    column_chunks = footer.column_chunks[row_group].copy()
    column_chunks["metadata"] = thrift.write_structs(structs.COLUMN_METADATA, metadata)
    row_groups = footer.row_groups[row_group : row_group + 1].copy()
    row_groups["chunks"] = thrift.write_lists(structs.COLUMN_CHUNK, column_chunks)
    row_groups["ordinal"] = ABSENT
    file = footer.file_metadata[:1].copy()
    file["row_groups"] = thrift.write_lists(structs.ROW_GROUP, row_groups)
    file["rows"] = footer.row_counts[row_group]
    return thrift.get_bytes(thrift.write_structs(structs.FILE_METADATA, file)[0])


def _encode_plain(reader: Reader, footer: Footer, row_group: int, leaf: int) -> Bytes:
    """Return the pages of one column chunk, re-encoded as PLAIN and uncompressed."""
    from streamscale.parquet.rewrite import page_encoding

    chunks = footer.build_chunk_table(np.array([row_group]), np.array([leaf])).reshape(-1)
    chunks["route"] = DECODE
    chunks["new_codec"] = UNCOMPRESSED
    batch = read_page_batch(reader, chunks)
    prepare_plain_pages(batch)
    batch.pages["fresh"] = batch.pages["body"] != ABSENT
    encoded_pages = page_encoding.finalize_pages(batch)
    data = np.empty(encoded_pages.size_bytes, np.uint8)
    encoded_pages.copy_to(data)
    return data
