"""Copying a flat Arrow column into an arena as version 1 pages, and computing its statistics."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar.compact import get_codes
from streamscale.columnar.numbers import (
    allocate_array,
    as_readonly,
    get_validity_mask,
    view_as_numpy,
)
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Codes, Ints, Records
from streamscale.parquet.kernels import string_encoding
from streamscale.parquet.kernels.index_pages import LEVEL_SIZE_BYTES, write_index_page
from streamscale.parquet.kernels.records import DATA_PAGE, DICTIONARY_PAGE, PAGE, PLAIN, RLE
from streamscale.parquet.kernels.rle_encoding import compute_bit_width, compute_run_capacity
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.kernels.validity import write_validity_levels

_PAGE_BYTES = 1 << 20  # a page has less than twice this, if its values are of similar sizes
_MAX_EXTREME_BYTES = 4096  # as in pyarrow, longer strings are omitted from the footer
_MAX_INDEX_BITS = 15
_MAX_BUCKET_COUNT = 1 << _MAX_INDEX_BITS

_EMPTY_PAGE = np.zeros(1, PAGE)
_EMPTY_PAGE["kind"] = DATA_PAGE
_EMPTY_PAGE["encoding"] = PLAIN
_EMPTY_PAGE["level_encoding"] = _EMPTY_PAGE["repetition_encoding"] = RLE
_EMPTY_PAGE["crc"] = ABSENT
_EMPTY_PAGE["counted"] = _EMPTY_PAGE["fresh"] = 1


class ChunkPages(NamedTuple):
    """The uncompressed pages of one column chunk."""

    pages: Records
    extremes: tuple[bytes, bytes] | None
    """The minimum and the maximum, encoded as in the Statistics struct."""
    nan_count: int = ABSENT


def write_column_pages(
    arena: Arena, column: pa.ChunkedArray, is_nullable: bool, dtype: np.dtype | None
) -> ChunkPages:
    """Write the pages of `column`, whose values are stored as `dtype`, or for None are strings.

    Strings get a dictionary if they repeat. Numbers get theirs later, from `build_dictionaries`.
    """
    if dtype is not None:
        pages = _create_pages(len(column), len(column) * dtype.itemsize)
        return _write_number_pages(arena, pages, column, is_nullable, dtype)
    pages = _create_pages(len(column), column.nbytes)
    _write_string_pages(arena, pages, column, is_nullable)
    pages = _try_string_dictionary(arena, pages)
    return ChunkPages(pages, _find_string_extremes(arena, pages))


def write_compact_pages(
    arena: Arena, arrays: Sequence[pa.DictionaryArray], dtype: np.dtype | None
) -> ChunkPages:
    """Write one dictionary for the compact `arrays` of a nullable column, and a page for each."""
    all_entries = pa.concat_arrays([array.dictionary for array in arrays])
    merged = all_entries.dictionary_encode()
    if not len(merged.dictionary):
        nulls = pa.nulls(sum(map(len, arrays)), all_entries.type)
        return write_column_pages(arena, pa.chunked_array([nulls]), True, dtype)
    index_by_entry = view_as_numpy(merged.indices).copy()
    if (is_valid := get_validity_mask(merged)) is not None:
        index_by_entry[~is_valid] = -1

    pages = _EMPTY_PAGE.repeat(1 + len(arrays))
    entries = pa.chunked_array([merged.dictionary])
    if dtype is None:
        _write_string_pages(arena, pages[:1], entries, False)
        chunk_pages = ChunkPages(pages, _find_string_extremes(arena, pages[:1]))
    else:
        dictionary_page = _write_number_pages(arena, pages[:1], entries, False, dtype)
        chunk_pages = dictionary_page._replace(pages=pages)
    pages["kind"][0] = DICTIONARY_PAGE

    for page_index, array in enumerate(arrays, 1):
        index_by_code = index_by_entry[: len(array.dictionary)]
        index_by_entry = index_by_entry[len(index_by_code) :]
        _write_index_page(arena, pages[page_index:], get_codes(array), index_by_code, len(entries))
    if chunk_pages.nan_count > 0:  # that is the count of entries, and not of rows
        nan_count = sum(array.dictionary_decode().is_nan().true_count for array in arrays)
        return chunk_pages._replace(nan_count=nan_count)
    return chunk_pages


def _write_index_page(
    arena: Arena, pages: Records, codes: Any, index_by_code: Codes, entry_count: int
) -> None:
    """Allocate the body of `pages[0]` and the workspaces, and call `write_index_page`."""
    row_count = len(codes)
    capacity = compute_run_capacity(row_count, 1)
    capacity += compute_run_capacity(row_count, compute_bit_width(entry_count))
    pages["body"][0] = arena.allocate_bytes(capacity)
    offset = arena.allocate_bytes(5 * row_count)
    indices = arena.bytes[offset : offset + 4 * row_count].view(np.uint32)
    is_valid = arena.bytes[offset + 4 * row_count : arena.used_bytes]
    arena.used_bytes = write_index_page(
        arena.bytes, pages, codes, index_by_code, entry_count, is_valid, indices
    )


def _write_number_pages(
    arena: Arena, pages: Records, column: pa.ChunkedArray, is_nullable: bool, dtype: np.dtype
) -> ChunkPages:
    """Divide `column` among the PLAIN `pages`."""
    candidates = []
    nan_count = 0
    for page, arrays, levels in _split_into_pages(pages, column, is_nullable):
        value_bytes = sum(map(len, arrays)) * dtype.itemsize
        start = _allocate_body(arena, page, levels, value_bytes)
        if value_bytes:
            values = arena.bytes[start : start + value_bytes].view(dtype)
            np.concatenate(list(map(view_as_numpy, arrays)), out=values)
            candidates += [values.min(), values.max()]
            if math.isnan(candidates[-1]):
                nan_count += int(np.count_nonzero(np.isnan(values)))

    extremes = None
    if candidates and not nan_count:  # readers disagree about the order of NaN
        # The specification requires -0.0 as a zero minimum, and +0.0 as a zero maximum.
        minimum = min(candidates) or dtype.type(-0.0)
        maximum = max(candidates) or dtype.type(0.0)
        extremes = (minimum.tobytes(), maximum.tobytes())
    return ChunkPages(pages, extremes, nan_count if dtype.kind == "f" else ABSENT)


def _write_string_pages(
    arena: Arena, pages: Records, column: pa.ChunkedArray, is_nullable: bool
) -> None:
    """Divide `column` among the PLAIN `pages`."""
    for page, arrays, levels in _split_into_pages(pages, column, is_nullable):
        offsets_by_array = list(map(_copy_offsets, arrays))
        content_bytes = sum(int(offsets[-1] - offsets[0]) for offsets in offsets_by_array)
        prefix_bytes = string_encoding.SIZE_PREFIX_BYTES * sum(map(len, arrays))
        start = _allocate_body(arena, page, levels, prefix_bytes + content_bytes)
        for array, offsets in zip(arrays, offsets_by_array, strict=True):
            contents = as_readonly(np.frombuffer(array.buffers()[2] or b"", np.uint8))
            start = string_encoding.write_plain_strings(offsets, contents, arena.bytes, start)


def _create_pages(row_count: int, byte_count: int) -> Records:
    return _EMPTY_PAGE.repeat(min(max(byte_count // _PAGE_BYTES, 1), row_count))


def _split_into_pages(
    pages: Records, column: pa.ChunkedArray, is_nullable: bool
) -> Iterator[tuple[Any, list[pa.Array], bytes]]:
    """Divide `column` evenly. Yield each page with its non-null values and its encoded levels."""
    for index, page in enumerate(pages):
        start = len(column) * index // len(pages)
        stop = len(column) * (index + 1) // len(pages)
        rows = column.slice(start, stop - start) if len(pages) > 1 else column
        page["count"] = len(rows)
        page["present"] = len(rows) - rows.null_count
        arrays = rows.chunks
        levels = b""
        if rows.null_count:
            array = pa.concat_arrays(arrays)
            arrays = [array.drop_null()]
            levels = _encode_levels(get_validity_mask(array))
        elif is_nullable:
            levels = _encode_levels_without_nulls(len(rows))
        yield page, list(filter(len, arrays)), levels


def _allocate_body(arena: Arena, page: Any, levels: bytes, value_bytes: int) -> int:
    """Give `page` a body that starts with `levels`, and return the offset of its values."""
    padding_bytes = -len(levels) % 8  # NumPy is slow on unaligned values
    start = arena.allocate_bytes(padding_bytes + len(levels) + value_bytes) + padding_bytes
    arena.bytes.data[start : start + len(levels)] = levels
    page["body"] = start
    page["prefix"] = len(levels)
    page["body_size"] = len(levels) + value_bytes
    return start + len(levels)


def _encode_levels(is_valid: Any) -> bytes:
    """Return the definition levels of a version 1 page, preceded by their size."""
    levels = encode_mask(is_valid)
    return len(levels).to_bytes(LEVEL_SIZE_BYTES, "little") + levels


def encode_mask(mask: Any) -> bytes:
    """Encode the boolean `mask` in Parquet's RLE/bit-packing hybrid, with a bit width of 1."""
    out = np.empty(compute_run_capacity(len(mask), 1), np.uint8)
    size = write_validity_levels(mask.view(np.uint8), out)
    return out[:size].tobytes()


@lru_cache(16)
def _encode_levels_without_nulls(row_count: int) -> bytes:
    return _encode_levels(np.ones(row_count, bool))


def _copy_offsets(strings: pa.Array) -> Ints:
    dtype = np.dtype(np.int64 if pa.types.is_large_string(strings.type) else np.int32)
    start = strings.offset * dtype.itemsize
    offsets = allocate_array(len(strings) + 1, dtype=np.int64)
    offsets[:] = np.frombuffer(strings.buffers()[1], dtype, len(offsets), start)
    return offsets


def _try_string_dictionary(arena: Arena, plain_pages: Records) -> Records:
    """Return a dictionary page and index pages, or `plain_pages` if they are smaller."""
    value_count = int(plain_pages["present"].sum())
    capacity = string_encoding.MAX_DICTIONARY_BYTES + int(plain_pages["prefix"].sum())
    capacity += sum(
        compute_run_capacity(n, _MAX_INDEX_BITS) for n in plain_pages["present"].tolist()
    )
    out_offset = arena.allocate_bytes(capacity)
    bucket_count = min(1 << value_count.bit_length(), _MAX_BUCKET_COUNT)
    buckets_offset = arena.allocate_bytes(8 * bucket_count)
    indices_offset = arena.allocate_bytes(4 * value_count)
    buckets = arena.bytes[buckets_offset:][: 8 * bucket_count].view(np.int64)
    buckets[:] = 0
    indices = arena.bytes[indices_offset:][: 4 * value_count].view(np.uint32)
    pages = np.concatenate([_EMPTY_PAGE, plain_pages])
    stop = string_encoding.build_string_dictionary(arena.bytes, pages, buckets, indices, out_offset)
    arena.used_bytes = stop or out_offset
    return pages if stop else plain_pages


def _find_string_extremes(arena: Arena, pages: Records) -> tuple[bytes, bytes] | None:
    data = arena.bytes
    candidates = []
    plain_pages = pages[(pages["encoding"] == PLAIN) & (pages["body_size"] > pages["prefix"])]
    for body, prefix, body_size in plain_pages[["body", "prefix", "body_size"]].tolist():
        offsets = string_encoding.find_string_extremes(data, body + prefix, body + body_size)
        min_start, min_stop, max_start, max_stop = offsets
        candidates += [data[min_start:min_stop].tobytes(), data[max_start:max_stop].tobytes()]
    if not candidates:
        return None
    extremes = (min(candidates), max(candidates))
    return extremes if max(map(len, extremes)) <= _MAX_EXTREME_BYTES else None
