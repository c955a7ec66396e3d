"""A uniform shuffle of more rows than fit in memory.

A pool is a chunk small enough to shuffle in memory. Each row of each pool goes to a random bucket
in a temporary file, and the buckets are read back a pool at a time and permuted. A sliding buffer
would need no file, but it leaves sorted data sorted on any scale beyond the buffer's size.
"""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise, repeat, starmap

import pyarrow as pa
from numpy.random import Generator as RandomGenerator

from streamscale.dataloader.arrays import get_row_bytes
from streamscale.dataloader.bucket_file import BucketFile
from streamscale.dataloader.chunks import (
    Chunk,
    concatenate_chunks,
    count_row_bytes,
    count_rows,
    peek_template,
    rebatch_chunks,
    slice_chunk,
)
from streamscale.dataloader.packing import PackedMatrix
from streamscale.dataloader.permutations import draw_seed, shuffle_outputs
from streamscale.errors import StorageError, StreamscaleError
from streamscale.execution.prefetch import prefetch_results
from streamscale.kernels.arena import free_idle_arenas
from streamscale.kernels.shuffling import shuffle_words
from streamscale.tuning import get_tuning

_SEGMENTS_PER_POOL = 3  # larger segments take fewer reads, but several are in memory at once
_MAX_POOLS_PER_SEGMENT = 2  # one chunk that is not packed makes its whole segment expand

type PoolShuffler = Callable[[Chunk, int], Chunk]
"""Returns the samples of a pool, in the random order that a seed determines."""


def _shuffle_rows(pool: Chunk, seed: int) -> Chunk:
    """Return `pool` in random order. Packed features are shuffled in place."""
    features = pool[0]
    outputs = [[array] for array in pool]
    if not isinstance(features, PackedMatrix):
        return tuple(shuffle_outputs(outputs, seed))
    shuffle_words(seed, features.words)
    return features, *shuffle_outputs(outputs[1:], seed)


def shuffle_chunks(
    chunks: Iterable[Chunk],
    rng: RandomGenerator,
    shuffle_bytes: int,
    thread_count: int,
    shuffle_pool: PoolShuffler = _shuffle_rows,
) -> Generator[Chunk]:
    """Yield the rows of `chunks`, uniformly shuffled about `shuffle_bytes` at a time.

    `thread_count` is the number of background threads, and may be 0. `shuffle_pool` is the last
    step, and runs on those threads.
    """
    template, chunks = peek_template(chunks)
    if not template:
        return
    pool_bytes = get_tuning().shuffle_pool_bytes
    pool_row_count = max(min(pool_bytes, shuffle_bytes) // count_row_bytes(template), 1)
    bucket_count = max(shuffle_bytes // pool_bytes, 1)
    if bucket_count == 1:
        pools = rebatch_chunks(chunks, repeat(pool_row_count))
        tasks = (partial(shuffle_pool, pool, draw_seed(rng)) for pool in pools)
        yield from prefetch_results(tasks, thread_count)
        return

    # Each pending result, and each thread's heap, takes the memory of a pool.
    file_thread_count = -(-thread_count // 2)
    slices = _iter_slices(chunks, pool_row_count)
    while first_slices := list(_take_chunks(slices, pool_row_count + 1)):
        if sum(map(count_rows, first_slices)) <= pool_row_count:  # the remaining rows fit in memory
            yield shuffle_pool(concatenate_chunks(first_slices), draw_seed(rng))
            return
        file_slices = _take_chunks(chain(iter(first_slices), slices), bucket_count * pool_row_count)
        del first_slices
        try:
            # The file has no name, so no crash leaves it behind and no other process can put a
            # pickle in it.
            with tempfile.TemporaryFile() as file:
                bucket_file = BucketFile(file, bucket_count, template)
                segments = _group_into_segments(file_slices, pool_row_count)
                bucket_file.write_segments(segments, rng, file_thread_count)
                # Reading allocates other sizes, so it would not reuse the memory of writing.
                free_idle_arenas()
                pa.default_memory_pool().release_unused()
                tasks = (
                    partial(_read_pool, bucket_file, buckets, shuffle_pool, draw_seed(rng))
                    for buckets in _divide_buckets(bucket_file, bucket_count, pool_row_count)
                )
                yield from prefetch_results(tasks, file_thread_count, spare_task_count=1)
        except OSError as error:
            if isinstance(error, StreamscaleError):
                raise
            raise StorageError(
                f"cannot write the rows to shuffle to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a larger disk, or lower shuffle_bytes"
            ) from error


def _iter_slices(chunks: Iterable[Chunk], max_row_count: int) -> Iterator[Chunk]:
    for chunk in chunks:
        for start in range(0, count_rows(chunk), max_row_count):
            yield slice_chunk(chunk, start, start + max_row_count)


def _take_chunks(chunks: Iterator[Chunk], min_row_count: int) -> Iterator[Chunk]:
    """Yield from `chunks` until at least `min_row_count` rows have been yielded."""
    row_count = 0
    for chunk in chunks:
        row_count += count_rows(chunk)
        yield chunk
        if row_count >= min_row_count:
            return


def _group_into_segments(chunks: Iterable[Chunk], pool_row_count: int) -> Iterator[list[Chunk]]:
    """Yield consecutive `chunks` to store together, so that no read of a bucket is tiny."""
    min_byte_count = _get_segment_bytes()
    segment: list[Chunk] = []
    row_count = 0
    byte_count = 0
    for chunk in chunks:
        segment.append(chunk)
        row_count += count_rows(chunk)
        for array in chunk:
            stored_array = array.words if isinstance(array, PackedMatrix) else array
            byte_count += len(array) * get_row_bytes(stored_array)
        if byte_count >= min_byte_count or row_count >= _MAX_POOLS_PER_SEGMENT * pool_row_count:
            yield segment
            segment = []
            row_count = 0
            byte_count = 0
    if segment:
        yield segment


def _get_segment_bytes() -> int:
    return max(get_tuning().shuffle_pool_bytes // _SEGMENTS_PER_POOL, 1)


def _divide_buckets(
    bucket_file: BucketFile, bucket_count: int, pool_row_count: int
) -> Iterator[range]:
    """Yield the buckets of each chunk to read. A packed chunk may have more rows than a pool."""
    read_count = min(-(-bucket_file.row_count // pool_row_count), bucket_count)
    if bucket_file.is_packed:
        read_count = min(read_count, -(-bucket_file.byte_count // _get_segment_bytes()))
    bounds = [bucket_count * index // read_count for index in range(read_count + 1)]
    return starmap(range, pairwise(bounds))


def _read_pool(
    bucket_file: BucketFile, buckets: range, shuffle_pool: PoolShuffler, seed: int
) -> Chunk:
    return shuffle_pool(bucket_file.read_buckets(buckets), seed)
