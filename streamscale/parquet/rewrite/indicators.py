"""The route for an appended column that has 1 where a scalar column is missing, and otherwise 0.

The source chunk is read a second time, at the end of its row group. Its pages are replaced by a
dictionary of 0 and 1, and by indices of at most one bit each.
"""

from collections.abc import Callable

import numpy as np

from streamscale.columnar.numbers import Mask
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Records
from streamscale.parquet.kernels.records import (
    DATA_PAGE,
    DICTIONARY_PAGE,
    PAGE,
    PLAIN,
    RLE,
    RLE_DICTIONARY,
)
from streamscale.parquet.kernels.thrift import ABSENT
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.page_decoding import decode_codes, decode_definition_levels, decode_values
from streamscale.parquet.rewrite.flat_pages import encode_mask

_DICTIONARY_BODY = np.array([0, 1], "<i4").tobytes()
_BIT_WIDTH = b"\x01"
_ZEROED_FIELDS = (
    *("repetition_size", "definition_size", "levels", "prefix", "repetition_prefix"),
    *("carried", "irregular", "nans"),
)


def encode_indicators(batch: PageBatch, find_missing: Callable[[Blocks], Mask]) -> Records:
    """Return the new PAGE records for the chunks of `batch.pages`, with one data page for each.

    `find_missing` returns a mask of the decoded values that are NaN or sentinels.
    """
    data_pages = batch.pages.compress(batch.pages["kind"] != DICTIONARY_PAGE)
    row_counts = np.bincount(data_pages["chunk"], data_pages["count"]).astype(np.int64)
    chunk_indices = np.flatnonzero(row_counts)
    row_counts = row_counts[chunk_indices]
    is_missing = _find_missing_rows(batch, find_missing, chunk_indices, row_counts)
    masks = np.split(is_missing, np.cumsum(row_counts)[:-1])
    missing_counts = np.array(list(map(np.count_nonzero, masks)))

    pages = _create_page_pairs(chunk_indices)
    dictionary_pages, index_pages = pages.T
    dictionary_pages["body"] = batch.arena.append_bytes(_DICTIONARY_BODY)
    dictionary_pages["body_size"] = len(_DICTIONARY_BODY)
    bodies = [_BIT_WIDTH + encode_mask(mask) for mask in masks]
    body_sizes = np.array(list(map(len, bodies)))
    first_offset = batch.arena.append_bytes(b"".join(bodies))
    index_pages["body"] = first_offset + np.cumsum(body_sizes) - body_sizes
    index_pages["body_size"] = body_sizes
    index_pages["count"] = row_counts
    index_pages["present"] = row_counts
    index_pages["min"] = missing_counts == row_counts
    index_pages["max"] = missing_counts > 0
    if batch.first_level_index:  # an earlier range of the chunk's pages wrote the dictionary
        pages = pages[:, 1].copy()
    return pages.reshape(-1)


def _find_missing_rows(
    batch: PageBatch,
    find_missing: Callable[[Blocks], Mask],
    chunk_indices: Records,
    row_counts: Records,
) -> Mask:
    """Return the concatenated masks of the chunks at `chunk_indices`, which have `row_counts`."""
    blocks = decode_values(batch)
    is_missing_value = find_missing(blocks)
    if is_missing_value.any():
        is_missing_code = np.append(is_missing_value, True)  # the last code is that of a null
        return is_missing_code.take(decode_codes(batch, blocks))
    # Only nulls are missing, so the dictionary indices need not be decoded.
    levels = decode_definition_levels(batch)
    max_levels = batch.chunks["max_definition"][chunk_indices].astype(np.uint8)
    return levels < max_levels.repeat(row_counts)


def _create_page_pairs(chunk_indices: Records) -> Records:
    """Return a dictionary page and a data page without bodies, in a row for each chunk."""
    words = np.full((len(chunk_indices), 2 * PAGE.itemsize // 8), ABSENT)
    pages: Records = words.view(PAGE)
    for name in _ZEROED_FIELDS:
        pages[name] = 0
    pages["chunk"] = chunk_indices[:, None]
    pages["kind"] = (DICTIONARY_PAGE, DATA_PAGE)
    pages["encoding"] = (PLAIN, RLE_DICTIONARY)
    pages["level_encoding"] = RLE
    pages["repetition_encoding"] = RLE
    pages["count"] = 2
    pages["counted"] = 1
    pages["fresh"] = 1
    pages["min"] = np.inf
    pages["max"] = -np.inf
    return pages
