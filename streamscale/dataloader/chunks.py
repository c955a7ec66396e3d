"""Chunks: any number of scaled rows, as a feature matrix followed by any other arrays."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

from streamscale.dataloader.arrays import (
    allocate_like,
    concatenate_arrays,
    expand_array,
    get_row_bytes,
)

_EXPANSION_BYTES = 1 << 19  # the size of an L2 cache

type Chunk = tuple[Any, ...]
"""A `ChunkArray` for each output, with equal row counts. Only the first may be packed."""


def count_rows(chunk: Chunk) -> int:
    return len(chunk[0])


def count_row_bytes(chunk: Chunk) -> int:
    """Return the size of one row of all arrays, in expanded form."""
    return sum(map(get_row_bytes, chunk))


def peek_template(chunks: Iterable[Chunk]) -> tuple[Chunk, Iterator[Chunk]]:
    """Return the first of `chunks` with no rows, or () if there is none, and then all `chunks`."""
    chunks = iter(chunks)
    first_chunks = list(islice(chunks, 1))
    template = tuple(allocate_like(array, 0) for chunk in first_chunks for array in chunk)
    return template, chain(iter(first_chunks), chunks)  # `iter` frees the list once it is consumed


def expand_chunk(chunk: Chunk) -> Chunk:
    return tuple(map(expand_array, chunk))


def slice_chunk(chunk: Chunk, start: int, stop: int | None) -> Chunk:
    return tuple([array[start:stop] for array in chunk])


def concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return tuple(map(concatenate_arrays, zip(*chunks, strict=True)))


def expand_chunks(chunks: Iterable[Chunk], batch_size: int) -> Generator[Chunk]:
    """Yield the same rows in expanded form, one or a few batches of `batch_size` at a time.

    The result stays in the cache, and small batches share the fixed cost of an expansion.
    """
    template, chunks = peek_template(chunks)
    if template:
        batch_count = max(_EXPANSION_BYTES // (batch_size * count_row_bytes(template)), 1)
        yield from map(expand_chunk, rebatch_chunks(chunks, repeat(batch_count * batch_size)))


def rebatch_chunks(chunks: Iterable[Chunk], row_counts: Iterator[int]) -> Iterator[Chunk]:
    """Yield the same rows in chunks of `row_counts` rows, until either iterable is exhausted.

    The last chunk may be shorter. Rows are copied only where an output spans several inputs.
    """
    missing_row_count = next(row_counts, 0)
    if missing_row_count == 0:
        return
    pending_slices: list[Chunk] = []
    for chunk in chunks:
        start = 0
        chunk_row_count = count_rows(chunk)
        while start + missing_row_count <= chunk_row_count:
            stop = start + missing_row_count
            pending_slices.append(slice_chunk(chunk, start, stop))
            output_chunk = concatenate_chunks(pending_slices)
            pending_slices = []
            yield output_chunk
            start = stop
            missing_row_count = next(row_counts, 0)
            if missing_row_count == 0:
                return
        if start < chunk_row_count:
            pending_slices.append(slice_chunk(chunk, start, None))
            missing_row_count -= chunk_row_count - start
    if pending_slices:
        yield concatenate_chunks(pending_slices)
