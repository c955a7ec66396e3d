"""Turning chunks of rows into chunks of windows, which are copied only when a batch is built.

The input has the rows that the windows cover, in order, and its last array marks the rows that
start a window. Storing every window for a shuffle would multiply the data by the window's length,
so the rows are cut into overlapping blocks instead, each of which has some complete windows. The
blocks are shuffled uniformly, and then the windows of a pool of many blocks are.
"""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from streamscale.dataloader.arrays import WindowArray, gather_rows
from streamscale.dataloader.chunks import (
    Chunk,
    concatenate_chunks,
    count_row_bytes,
    count_rows,
    expand_chunk,
    peek_template,
    slice_chunk,
)
from streamscale.dataloader.permutations import create_permutation
from streamscale.dataloader.shuffling import shuffle_chunks
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints
from streamscale.tuning import get_tuning

_MIN_UNCOPIED_LENGTHS = 4  # a shorter chunk is joined whole to the rows that precede it
_TARGET_BLOCKS_PER_POOL = 1024
_MAX_SPANS_PER_BLOCK = 4  # not counting the overlap with the next block


@fast_dataclass
class WindowShape:
    """The rows of a window in each array of a batch."""

    length: int
    horizon: int
    stride: int
    target_index: int | None
    """The input array whose last `horizon` rows are `y`: 0 for features, 1 for labels, or None."""

    @property
    def span(self) -> int:
        """The number of consecutive rows that one window needs."""
        return self.length + self.horizon

    def select_windows(self, arrays: Chunk, starts: Ints) -> Chunk:
        """Return `X`, any `y` and the extra columns of the windows at the rows `starts`."""
        windows = [WindowArray.from_rows(arrays[0], starts, self.length)]
        if self.target_index is not None:
            windows.append(
                WindowArray.from_rows(
                    arrays[self.target_index][self.length :], starts, self.horizon
                )
            )
        extra_arrays = arrays[1 + (self.target_index or 0) :]
        windows += [WindowArray.from_rows(array, starts, self.span) for array in extra_arrays]
        return tuple(windows)


def slide_windows(chunks: Iterable[Chunk], shape: WindowShape) -> Generator[Chunk]:
    """Yield the windows of `chunks` in order."""
    for (*arrays, is_start), stop in _iter_overlapping(chunks, shape.span, step=1):
        yield shape.select_windows(tuple(arrays), np.flatnonzero(is_start[:stop]))


def shuffle_windows(
    chunks: Iterable[Chunk],
    shape: WindowShape,
    rng: np.random.Generator,
    shuffle_bytes: int,
    thread_count: int,
) -> Generator[Chunk]:
    """Yield the windows of `chunks` in random order. The parameters are as in `shuffle_chunks`."""
    template, chunks = peek_template(chunks)
    if not template:
        return
    pool_bytes = min(get_tuning().shuffle_pool_bytes, shuffle_bytes)
    pool_row_count = pool_bytes // count_row_bytes(template)
    # A block has the windows that start in its first `step` rows. Short blocks mix better, and
    # long ones store fewer rows twice.
    step = pool_row_count // _TARGET_BLOCKS_PER_POOL - shape.span
    step = min(max(step, shape.span), _MAX_SPANS_PER_BLOCK * shape.span)
    block_length = step + shape.span - 1
    padding = tuple(np.zeros((block_length, *array.shape[1:]), array.dtype) for array in template)
    blocks = _iter_blocks(chain(chunks, [padding]), block_length, step)
    shuffle_pool = partial(_shuffle_pool_windows, shape)
    yield from shuffle_chunks(blocks, rng, shuffle_bytes, thread_count, shuffle_pool)


def _shuffle_pool_windows(shape: WindowShape, pool: Chunk, seed: int) -> Chunk:
    """Return the windows of the blocks in `pool`, in random order."""
    *block_arrays, is_start = expand_chunk(pool)
    step = is_start.shape[1]
    starts = np.flatnonzero(is_start)
    starts += starts // step * (shape.span - 1)  # the overlaps of the preceding blocks
    starts = gather_rows(starts, create_permutation(len(starts), seed))
    arrays = tuple(array.reshape(-1, *array.shape[2:]) for array in block_arrays)
    return shape.select_windows(arrays, starts)


def _iter_overlapping(
    chunks: Iterable[Chunk], length: int, step: int
) -> Iterator[tuple[Chunk, int]]:
    """Yield pairs `(chunk, stop)` that cover each range of `length` rows at a multiple of `step`.

    The ranges of a pair start at the rows `range(0, stop, step)` of its chunk, which is contiguous.
    """
    pending_chunks: list[Chunk] = []
    for new_chunk in chunks:
        # Only the ranges that start in the pending rows need a copy that joins both chunks.
        pending_row_count = sum(map(count_rows, pending_chunks))
        joined_stop = -(-pending_row_count // step) * step
        joined_row_count = joined_stop - step + length - pending_row_count
        if pending_row_count and count_rows(new_chunk) > _MIN_UNCOPIED_LENGTHS * length:
            head = slice_chunk(new_chunk, 0, joined_row_count)
            yield concatenate_chunks([*pending_chunks, head]), joined_stop
            new_chunk = slice_chunk(new_chunk, joined_stop - pending_row_count, None)
            pending_chunks = []
        chunk = tuple(map(np.ascontiguousarray, concatenate_chunks([*pending_chunks, new_chunk])))
        range_count = max((count_rows(chunk) - length) // step + 1, 0)
        stop = range_count * step
        pending_chunks = [slice_chunk(chunk, stop, None)]
        if range_count:
            yield chunk, stop


def _iter_blocks(chunks: Iterable[Chunk], block_length: int, step: int) -> Iterator[Chunk]:
    """Yield chunks in which each row is a block. The start marks cover its first `step` rows."""
    for (*arrays, is_start), stop in _iter_overlapping(chunks, block_length, step):
        starts = np.arange(0, stop, step)
        blocks = [WindowArray.from_rows(array, starts, block_length) for array in arrays]
        yield *blocks, WindowArray.from_rows(is_start, starts, step)
