"""The temporary file of a shuffle: a sequence of segments, each sorted by random bucket.

Reading a bucket takes a system call for each segment, and nothing else is done per segment. Packed
rows are therefore converted to one codebook as they are written.
"""

import io
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import IO

import numpy as np

from streamscale.columnar.numbers import allocate_array
from streamscale.dataloader.arrays import Array, concatenate_arrays
from streamscale.dataloader.chunks import Chunk, count_rows
from streamscale.dataloader.packing import MergedCodebook, PackedMatrix, Repacker, count_words
from streamscale.dataloader.permutations import draw_seed, shuffle_outputs
from streamscale.execution.prefetch import prefetch_results
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.shuffling import shuffle_words
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.storage import system_calls


@fast_dataclass
class _StoredArray:
    """The index of one array in consecutive segments."""

    bucket_sizes: Ints
    """The number of rows in each bucket, over all of those segments."""
    file_offsets: Ints
    """For each segment, a row with the start of each bucket and then the end of the last."""
    fields: Records | None
    """If set, the file has words with these bit fields instead of feature values."""


class BucketFile:
    """Stores rows in random buckets of `file`. Call `write_segments` once, before any read.

    `template` is a chunk with no rows, which supplies each array's dtype and row shape.
    """

    def __init__(self, file: IO[bytes], bucket_count: int, template: Chunk) -> None:
        self.byte_count = 0
        self._file = file
        self._bucket_count = bucket_count
        self._template = template
        self._file_lock = threading.Lock()
        self._codebook = MergedCodebook(template[0].dtype)
        self._stored_arrays: list[list[_StoredArray]] = []

    @property
    def row_count(self) -> int:
        return sum(int(stored.bucket_sizes.sum()) for stored in self._stored_arrays[0])

    @property
    def is_packed(self) -> bool:
        """Whether the features of every segment are packed."""
        return _are_packed(self._stored_arrays[0])

    def write_segments(
        self, segments: Iterable[list[Chunk]], rng: np.random.Generator, thread_count: int
    ) -> None:
        """Store each list of chunks in `segments`, on `thread_count` background threads."""
        tasks = map(partial(self._create_write_task, rng), segments)
        with closing(prefetch_results(tasks, thread_count, spare_task_count=1)) as results:
            self._stored_arrays = [_merge_indexes(arrays) for arrays in zip(*results, strict=True)]
        self._file.flush()

    def read_buckets(self, buckets: range) -> Chunk:
        """Return the rows in `buckets`, in file order."""
        chunk = []
        for template, stored_arrays in zip(self._template, self._stored_arrays, strict=True):
            parts = [self._read_rows(stored, buckets, template) for stored in stored_arrays]
            if len(parts) == 1:
                chunk += parts
            elif _are_packed(stored_arrays):
                chunk.append(self._codebook.concatenate_matrices(parts))  # type: ignore[arg-type]
            else:
                chunk.append(concatenate_arrays(parts))
        return tuple(chunk)

    def _create_write_task(
        self, rng: np.random.Generator, chunks: list[Chunk]
    ) -> Callable[[], list[_StoredArray]]:
        """Do the steps that depend on the order of the segments, and return a task for the rest."""
        features = [chunk[0] for chunk in chunks]
        repacker = None
        is_packed = all(isinstance(array, PackedMatrix) for array in features)
        if is_packed and not self._codebook.is_full:
            repacker = self._codebook.merge_codebooks(features)
        # Dividing shuffled rows by multinomial counts gives each an independent, uniform bucket.
        probabilities = np.full(self._bucket_count, 1 / self._bucket_count)
        bucket_sizes = rng.multinomial(sum(map(count_rows, chunks)), probabilities)
        return partial(self._write_segment, chunks, repacker, bucket_sizes, draw_seed(rng))

    def _write_segment(
        self, chunks: list[Chunk], repacker: Repacker | None, bucket_sizes: Ints, seed: int
    ) -> list[_StoredArray]:
        """Shuffle the rows of `chunks` and append them. `repacker` converts packed features."""
        stored_arrays = []
        outputs = list(zip(*chunks, strict=True))
        if repacker is not None:
            words = repacker.repack_matrices(outputs.pop(0))
            shuffle_words(seed, words)
            stored_arrays.append(self._append_array(words, bucket_sizes, repacker.fields))
        for array in shuffle_outputs(outputs, seed):
            stored_arrays.append(self._append_array(array, bucket_sizes, None))
        chunks.clear()  # the generator of segments still refers to the list
        return stored_arrays

    def _append_array(
        self, array: Array, bucket_sizes: Ints, fields: Records | None
    ) -> _StoredArray:
        """Append `array`, whose rows are in bucket order, to the file."""
        row_offsets = np.cumulative_sum(bucket_sizes, include_initial=True)
        if array.dtype.hasobject:
            pickles = [pickle.dumps(bucket) for bucket in np.split(array, row_offsets[1:-1])]
            data = memoryview(b"".join(pickles))
            byte_offsets = np.cumsum([0, *map(len, pickles)])
        else:
            data = array.reshape(-1).view(np.uint8).data
            byte_offsets = row_offsets * (array.nbytes // len(array))
        with self._file_lock:
            start = self.byte_count
            self.byte_count += self._file.write(data)
        return _StoredArray(bucket_sizes, start + byte_offsets[None], fields)

    def _read_rows(
        self, stored: _StoredArray, buckets: range, template: Array
    ) -> Array | PackedMatrix:
        """Return the rows of `stored` that are in `buckets`."""
        starts = stored.file_offsets[:, buckets.start].copy()
        data = self._read_bytes(starts, stored.file_offsets[:, buckets.stop] - starts)
        if stored.fields is not None:
            words = data.view(np.uint64).reshape(-1, count_words(stored.fields))
            return PackedMatrix(self._codebook.get_codebook(stored.fields), words)
        if template.dtype.hasobject:
            stream = io.BytesIO(data.data)
            pickle_count = len(starts) * len(buckets)
            bucket_arrays: list[Array] = [pickle.load(stream) for _ in range(pickle_count)]
            return np.concatenate(bucket_arrays)
        row_count = stored.bucket_sizes[buckets.start : buckets.stop].sum()
        return np.ndarray((row_count, *template.shape[1:]), template.dtype, data)

    def _read_bytes(self, starts: Ints, sizes: Ints) -> Bytes:
        """Return the concatenation of `sizes[i]` bytes at each file offset `starts[i]`."""
        data = allocate_array(int(sizes.sum()), dtype=np.uint8)
        descriptor = self._file.fileno()
        if system_calls.is_supported() and system_calls.read_ranges(
            descriptor, starts, sizes, data
        ):
            return data
        # After a failure of the kernel, this repeats the reads and raises their error.
        with self._file_lock:
            for start, out in zip(starts, np.split(data, np.cumsum(sizes[:-1])), strict=True):
                self._file.seek(start)
                self._file.readinto(out)  # type: ignore[attr-defined]
        return data


def _merge_indexes(stored_arrays: Iterable[_StoredArray]) -> list[_StoredArray]:
    """Combine those consecutive `stored_arrays` that have the same `fields`."""
    merged_arrays = []
    for _, group in groupby(stored_arrays, key=lambda stored: id(stored.fields)):
        members = list(group)
        bucket_sizes = np.sum([stored.bucket_sizes for stored in members], axis=0)
        file_offsets = np.concatenate([stored.file_offsets for stored in members])
        merged_arrays.append(_StoredArray(bucket_sizes, file_offsets, members[0].fields))
    return merged_arrays


def _are_packed(stored_arrays: Sequence[_StoredArray]) -> bool:
    return all(stored.fields is not None for stored in stored_arrays)
