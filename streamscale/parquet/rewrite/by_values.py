"""The route for transforms that depend only on the value itself.

A dictionary's entries are transformed, and its index pages are kept. Only a column chunk that gains
or loses nulls gets new levels.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streamscale.kernels.blocks import REPEATED, Blocks
from streamscale.model.array_types import Records
from streamscale.parquet.kernels import encoding, rebuilding
from streamscale.parquet.page_batches import PageBatch
from streamscale.parquet.page_decoding import (
    count_entry_uses,
    decode_codes,
    decode_definition_levels,
    decode_values,
    get_decoded_values,
)
from streamscale.parquet.rewrite import page_encoding

type BlockTransform = Callable[[Blocks], None]
"""Modifies the values of its argument."""


def transform_by_values(batch: PageBatch, transform: BlockTransform) -> None:
    """Apply `transform` to the values of the DECODE chunks in `batch`, and encode their pages."""
    chunks = batch.chunks
    page_encoding.build_dictionaries(batch, is_encoded=False)
    blocks = decode_values(batch)

    needs_counts = np.zeros(len(chunks), bool)
    if encoding.select_chunks_to_count(
        batch.pages, chunks, blocks.values, blocks.weights, needs_counts
    ):
        count_entry_uses(batch, blocks, needs_counts)
        # Counting may have reallocated the arena.
        blocks = replace(blocks, values=get_decoded_values(batch, len(blocks.values)))
    transform(blocks)

    fills = page_encoding.create_empty_fills(batch)
    may_change_nulls = (chunks["adds_nulls"] | chunks["fills_nulls"]).any()
    if may_change_nulls:
        _compute_fill_values(batch, transform, fills)
        _rebuild_changed_chunks(batch, blocks, fills)
    page_encoding.encode_values(batch, blocks.weights, fills)


def _compute_fill_values(batch: PageBatch, transform: BlockTransform, fills: Records) -> None:
    """Store the result of `transform` for NaN in `fills`, for each chunk that fills its nulls.

    The NaN is weighted by the chunk's null count, so it raises no error in a chunk without nulls.
    """
    chunks = batch.chunks
    is_filled = (chunks["fills_nulls"] == 1) & (chunks["by_rows"] == 0)
    if not is_filled.any():
        return
    pages = batch.pages.compress(is_filled[batch.pages["chunk"]])
    page_null_counts = pages["count"] - pages["present"]
    null_counts = np.bincount(pages["chunk"], weights=page_null_counts, minlength=len(chunks))
    blocks = Blocks.from_matrix(np.full((is_filled.sum(), 1), np.nan), chunks["column"][is_filled])
    blocks.runs["kind"] = REPEATED
    transform(replace(blocks, weights=null_counts[is_filled].astype(np.float64)))
    fills["value"][is_filled] = blocks.values
    fills["is_entry"] = is_filled


def _rebuild_changed_chunks(batch: PageBatch, blocks: Blocks, fills: Records) -> None:
    """Rebuild the pages of the chunks that gain or lose nulls, given the transformed `blocks`."""
    is_chunk_selected = np.zeros(len(batch.chunks), bool)
    rebuilding.select_chunks_to_rebuild(batch.pages, batch.chunks, blocks.values, is_chunk_selected)
    if not is_chunk_selected.any():
        return
    is_page_selected = is_chunk_selected[batch.pages["chunk"]]
    selection = replace(batch, pages=batch.pages.compress(is_page_selected))
    codes = decode_codes(selection, blocks)
    definition_levels = decode_definition_levels(selection)
    page_encoding.rebuild_pages(selection, definition_levels, codes, len(blocks.values), fills)
    batch.pages.put(is_page_selected.nonzero(), selection.pages)
