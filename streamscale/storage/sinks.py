"""Writing a new file sequentially, with the copying and the I/O on background threads."""

import errno
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from streamscale.kernels.arena import ALIGNMENT, Arena
from streamscale.model.array_types import Bytes
from streamscale.storage.disk import sync_file
from streamscale.storage.location import Location
from streamscale.storage.object_stores import close_upload
from streamscale.storage.stores import get_store

type FillFunction = Callable[[Bytes], object]
"""Writes one segment of a file into its argument, a buffer of exactly that segment's size."""

_MIN_DEFERRED_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
_MIN_DIRECT_IO_BYTES = 256 << 10
_MAX_WRITER_THREADS = 8
_WRITE_ALIGNMENT = 512 << 10  # with only `ALIGNMENT`, a virtual disk was about 15% slower
_MIN_BACKGROUND_SYNC_BYTES = 8 << 20
_UPLOAD_FLUSH_BYTES = 32 << 20


class FileArena(Arena):
    """An arena for encoded bytes. It has a separate pool, since decoded pages are far larger."""


class Sink(Protocol):
    """An append-only file."""

    def tell(self) -> int: ...

    def write(self, data: Any) -> None:
        """Append the buffer `data`, which must not change afterwards."""

    def write_deferred(self, size: int, fill: FillFunction) -> None:
        """Append `size` bytes, which `fill` produces. It may be called later, on any thread."""

    def wait_for_fills(self) -> None:
        """Return once every `fill` function has been called."""


class MemorySink:
    """A sink for files so small that many are built in memory at once."""

    def __init__(self) -> None:
        self.arena = FileArena.acquire_from_pool()

    def tell(self) -> int:
        return self.arena.used_bytes

    def write(self, data: Any) -> None:
        data = np.frombuffer(data, np.uint8)
        self.write_deferred(len(data), partial(np.copyto, src=data))

    def write_deferred(self, size: int, fill: FillFunction) -> None:
        start = self.arena.used_bytes
        self.arena.allocate_bytes(size)
        self.arena.used_bytes = start + size  # without the padding that aligns an allocation
        fill(self.arena.bytes[start : start + size])

    def wait_for_fills(self) -> None:
        pass


@contextmanager
def open_sink(
    location: Location,
    reported_location: Location,
    thread_count: int = 1,
    *,
    syncs_early: bool = False,
) -> Iterator[Sink]:
    """Create a file at `location`, and make it durable if the block exits without an error.

    Errors name `reported_location`, the final destination of a staged file. `thread_count` is the
    number of threads that produce the data. With `syncs_early`, a file on a local disk is also
    synced while it is written.
    """
    sink: _FileSink
    with reported_location.translate_io_errors("write"):
        if location.is_local:
            sink = _DiskSink(location, reported_location, thread_count, syncs_early)
        else:
            sink = _ObjectSink(location, reported_location)
    with closing(sink):
        yield sink
        sink.finish_file()


class _Segment(NamedTuple):
    size: int
    fill: FillFunction


class _FileSink(ABC):
    """Groups segments into batches, which writer threads fill and write.

    With one writer thread, `_write_bytes` is called in the order of the offsets.
    """

    def __init__(self, reported_location: Location, writer_count: int = 1) -> None:
        self._reported_location = reported_location
        self._max_pending_batches = max(writer_count, 2)
        self._pool = ThreadPoolExecutor(writer_count, "streamscale")
        self._pending_batches: deque[Future[None]] = deque()
        self._segments: list[_Segment] = []
        self._batch_offset = 0
        self._file_size = 0
        self._previous_remainder: Future[Bytes] | None = None

    def tell(self) -> int:
        return self._file_size

    def write(self, data: Any) -> None:
        data = np.frombuffer(data, np.uint8)
        while len(data):
            free_bytes = _BATCH_BYTES - (self._file_size - self._batch_offset)
            segment_data = data[:free_bytes]
            data = data[free_bytes:]
            self._segments.append(_Segment(len(segment_data), partial(np.copyto, src=segment_data)))
            self._file_size += len(segment_data)
            if self._file_size - self._batch_offset >= _BATCH_BYTES:
                self._submit_batch()

    def write_deferred(self, size: int, fill: FillFunction) -> None:
        if size < _MIN_DEFERRED_BYTES:
            data = np.empty(size, np.uint8)
            fill(data)
            self.write(data)
        else:
            self._segments.append(_Segment(size, fill))
            self._file_size += size
            self._submit_batch()

    def wait_for_fills(self) -> None:
        while self._pending_batches:
            self._pending_batches.popleft().result()

    def finish_file(self) -> None:
        """Write the last batch, and return once every byte is durable."""
        self.wait_for_fills()
        self._write_batch(self._batch_offset, self._segments, self._previous_remainder, None)
        with self._reported_location.translate_io_errors("write"):
            self._make_durable()

    def close(self) -> None:
        self._pool.shutdown()

    def _submit_batch(self) -> None:
        if len(self._pending_batches) >= self._max_pending_batches:
            self._pending_batches.popleft().result()
        remainder: Future[Bytes] = Future()
        future = self._pool.submit(
            self._write_batch,
            self._batch_offset,
            self._segments,
            self._previous_remainder,
            remainder,
        )
        self._pending_batches.append(future)
        self._batch_offset = self._file_size
        self._segments = []
        self._previous_remainder = remainder

    def _write_batch(
        self,
        offset: int,
        segments: list[_Segment],
        previous_remainder: Future[Bytes] | None,
        remainder: Future[Bytes] | None,
    ) -> None:
        """Fill `segments`, which begin at `offset` in the file, and write them.

        Writes start at multiples of `_WRITE_ALIGNMENT`. So a batch passes the bytes after the last
        such offset to the next one in `remainder`, which is None for the last batch, and prepends
        those of `previous_remainder`, which is None for the first.
        """
        prefix_size = offset % _WRITE_ALIGNMENT
        try:
            arena = FileArena.acquire_from_pool()
            arena.allocate_bytes(prefix_size + sum(segment.size for segment in segments))
            data = arena.bytes
            stop = prefix_size
            for segment in segments:
                segment.fill(data[stop : stop + segment.size])
                stop += segment.size
            if previous_remainder is not None:
                data[:prefix_size] = previous_remainder.result()
            if remainder is not None:
                aligned_stop = stop - stop % _WRITE_ALIGNMENT
                remainder.set_result(data[aligned_stop:stop].copy())
                stop = aligned_stop
        finally:
            if remainder is not None:
                remainder.cancel()  # if it was never set, the next batch must not wait for it
        with self._reported_location.translate_io_errors("write"):
            self._write_bytes(data[:stop], offset - prefix_size)
        arena.release_to_pool()

    @abstractmethod
    def _write_bytes(self, data: Bytes, offset: int) -> None: ...

    @abstractmethod
    def _make_durable(self) -> None: ...


class _BackgroundSyncer:
    """Syncs a file while it is being written, whenever the disk would otherwise be idle.

    Direct writes may reach only the device's cache. That of a virtual disk holds gigabytes, and
    flushing it takes longer than filling it.
    """

    def __init__(self, descriptor: int, is_enabled: bool) -> None:
        self._descriptor = descriptor
        self._is_enabled = is_enabled
        self._pool = ThreadPoolExecutor(1, "streamscale")
        self._lock = threading.Lock()
        self._active_write_count = 0
        self._unsynced_bytes = 0
        self._sync: Future[None] = Future()
        self._sync.set_result(None)

    @contextmanager
    def track_write(self, byte_count: int) -> Iterator[None]:
        """Enclose a write of `byte_count` bytes. The last of concurrent writes may start a sync."""
        with self._lock:
            self._active_write_count += 1
        yield
        with self._lock:
            self._active_write_count -= 1
            self._unsynced_bytes += byte_count
            is_idle = not self._active_write_count and self._sync.done()
            if self._is_enabled and is_idle and self._unsynced_bytes >= _MIN_BACKGROUND_SYNC_BYTES:
                self.wait_for_sync()
                self._unsynced_bytes = 0
                self._sync = self._pool.submit(os.fsync, self._descriptor)

    def wait_for_sync(self) -> None:
        """Raise the error of the latest sync, which the system does not report a second time."""
        self._sync.result()

    def close(self) -> None:
        self._pool.shutdown()


class _DiskSink(_FileSink):
    """A local file, whose writes bypass the page cache where they can."""

    def __init__(
        self, location: Location, reported_location: Location, thread_count: int, syncs_early: bool
    ) -> None:
        self._open_files = ExitStack()
        file = open(location.path, "xb", buffering=0)  # noqa: SIM115
        self._file = self._open_files.enter_context(file)
        self._direct_descriptor: int | None = None
        with suppress(AttributeError, OSError):  # the platform or file system has no direct I/O
            self._direct_descriptor = os.open(location.path, os.O_WRONLY | os.O_DIRECT)
            self._open_files.callback(os.close, self._direct_descriptor)
        # Only block devices have a major number. A FUSE mount may upload the file on each sync.
        is_block_device = sys.platform == "linux" and os.major(os.fstat(file.fileno()).st_dev) > 0
        syncer = _BackgroundSyncer(file.fileno(), is_enabled=syncs_early and is_block_device)
        self._syncer = self._open_files.enter_context(closing(syncer))
        writer_count = 1
        if hasattr(os, "pwrite"):
            writer_count = min(2 + thread_count // 4, _MAX_WRITER_THREADS)
        super().__init__(reported_location, writer_count)

    def _write_bytes(self, data: Bytes, offset: int) -> None:
        aligned_size = len(data) - len(data) % ALIGNMENT
        with self._syncer.track_write(len(data)):
            written_bytes = self._write_direct(data[:aligned_size], offset)
            self._write_buffered(data[written_bytes:], offset + written_bytes)

    def _write_direct(self, data: Bytes, offset: int) -> int:
        """Write with direct I/O if that is possible, and return the number of bytes written."""
        descriptor = self._direct_descriptor
        if descriptor is None or len(data) < _MIN_DIRECT_IO_BYTES:
            return 0
        try:
            return os.pwrite(descriptor, data.data, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._direct_descriptor = None
            return 0

    def _write_buffered(self, data: Bytes, offset: int) -> None:
        descriptor = self._file.fileno()
        written_bytes = 0
        while written_bytes < len(data):
            remaining = data[written_bytes:].data
            if hasattr(os, "pwrite"):
                written_bytes += os.pwrite(descriptor, remaining, offset + written_bytes)
            else:
                written_bytes += self._file.write(remaining)
        if written_bytes >= _MIN_DIRECT_IO_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the write-back.
            os.posix_fadvise(descriptor, offset, written_bytes, os.POSIX_FADV_DONTNEED)

    def _make_durable(self) -> None:
        self._syncer.wait_for_sync()
        sync_file(self._file.fileno())

    def close(self) -> None:
        super().close()
        self._open_files.close()


class _ObjectSink(_FileSink):
    """Uploads to an object store, on one thread."""

    def __init__(self, location: Location, reported_location: Location) -> None:
        self._stream = location.filesystem.open_output_stream(location.key, compression=None)
        self._max_bytes = get_store(location).max_file_bytes
        super().__init__(reported_location)

    def _write_bytes(self, data: Bytes, offset: int) -> None:
        stop = offset + len(data)
        if stop > self._max_bytes:  # the store would reject the upload only at its end
            raise OSError(
                errno.EFBIG,
                f"the store accepts at most {self._max_bytes / 2**30:.1f} GiB in one file; split "
                "the source into several files, or write to a local disk",
            )
        self._stream.write(data.data)
        if offset // _UPLOAD_FLUSH_BYTES != stop // _UPLOAD_FLUSH_BYTES:
            self._stream.flush()  # pyarrow would queue upload parts without limit

    def _make_durable(self) -> None:
        close_upload(self._stream)
        pa.default_memory_pool().release_unused()  # it would retain the buffers of the parts

    def close(self) -> None:
        super().close()
        with suppress(OSError):  # this fails only after another error, which is the one to report
            close_upload(self._stream)
