"""Reading byte ranges of a file that must not change meanwhile."""

import mmap
import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamscale.errors import FormatError, StorageError
from streamscale.kernels.gather import copy_ranges
from streamscale.model.array_types import Bytes, Ints
from streamscale.storage import system_calls
from streamscale.storage.block_digests import (
    BLOCK_BYTES,
    BlockDigests,
    get_block_digests,
    hash_blocks,
)
from streamscale.storage.location import Location
from streamscale.storage.object_stores import open_object, retry_when_throttled
from streamscale.storage.stores import get_store, map_requests

TAIL_BYTES = 8 << 10  # more than most Parquet footers
_REQUEST_BYTES = 8 << 20
_MAX_PREFETCH_REQUESTS = 8
_MAX_PREFETCH_BYTES = 3 * _REQUEST_BYTES  # including the request that is being consumed
_MAX_GAP_BYTES = 128 << 10  # fetching a gap of this size is faster than another request
_INODE_PREFIX = " inode="
_MIN_KERNEL_FILE_COUNT = 2  # so that a job on one file loads no kernel for its system calls


class Reader(ABC):
    """An open file. Threads may share the reader of a local file, but not that of an object."""

    location: Location
    size: int
    version_tag: str
    """Differs once the file has changed. It is only compared for equality."""
    block_digests: BlockDigests | None = None
    """If set, receives the digest of every complete block that is read."""
    buffer_size: int
    """The number of bytes that pyarrow should read at once."""

    def read(self, offset: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self.read_into(out, offset)
        return out.tobytes()

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out` with the bytes at `offset`. Raise FormatError if the file is too short."""
        filled_bytes = 0
        while filled_bytes < len(out):
            byte_count = 0
            if offset + filled_bytes < self.size:
                with self.location.translate_io_errors("read"):
                    byte_count = self._read_available(out[filled_bytes:], offset + filled_bytes)
            if byte_count == 0:
                raise FormatError("it ends before its footer says")
            filled_bytes += byte_count
        self._hash_blocks(out, offset)

    def _hash_blocks(self, data: Bytes, offset: int) -> None:
        if self.block_digests is not None:
            hash_blocks(self.block_digests, data, offset, self.size)

    def read_ranges(self, ranges: Ints, out: Bytes) -> None:
        """Fill `out[start:stop]` for each row `(file_offset, start, stop)` of `ranges`."""
        for file_offset, start, stop in ranges.tolist():
            self.read_into(out[start:stop], file_offset)

    def prefetch_ranges(self, starts: Ints, sizes: Ints) -> None:  # noqa: B027
        """Announce the byte ranges that are read next, so that they can be fetched in advance."""

    @abstractmethod
    def to_arrow_file(self) -> pa.NativeFile: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _read_available(self, out: Bytes, offset: int) -> int:
        """Read at most `len(out)` bytes at `offset` into `out`, and return their count."""


@contextmanager
def open_reader(location: Location, version_tag: str | None = None) -> Iterator[Reader]:
    """Open a file. Raise StorageError if `version_tag` is passed and is not the file's."""
    with location.translate_io_errors("read"):
        reader = _DiskReader(location) if location.is_local else _ObjectReader(location)
    with closing(reader):
        if version_tag is not None:
            _validate_same_version(location, version_tag, reader.version_tag)
            reader.block_digests = get_block_digests(str(location), version_tag)
        try:
            yield reader
        except Exception:
            # A file that seems corrupt has more likely been changed while it was read.
            check_unchanged(location, reader.version_tag)
            raise


def read_tail(location: Location, size: int) -> bytes:
    """Return the last `TAIL_BYTES` of a file of `size` bytes, or its Parquet footer if longer."""
    store = get_store(location)
    start = max(size - TAIL_BYTES, 0)
    tail = store.read_range(location, start, size - start)
    footer_length = parse_footer_length(tail)
    if len(tail) < footer_length <= size:
        return store.read_range(location, size - footer_length, footer_length)
    return tail


def parse_footer_length(tail: bytes) -> int:
    """Return the length of a Parquet footer with its 8-byte trailer, or 0 for other formats."""
    if not tail.endswith(b"PAR1"):
        return 0
    return int.from_bytes(tail[-8:-4], "little") + 8


def read_files(versions: Sequence[tuple[Location, str]], out: Bytes, bounds: Ints) -> None:
    """Read all of file `i` into `out[bounds[i] : bounds[i + 1]]`, which has its size.

    `versions` has each file's location and version tag. Raise StorageError if one has changed.
    """
    actual_versions = try_read_tails([location for location, _ in versions], out, bounds)
    for (location, version_tag), actual_version, (start, stop) in zip(
        versions, actual_versions, pairwise(bounds.tolist()), strict=True
    ):
        size = stop - start
        if actual_version != (size, version_tag):
            with open_reader(location, version_tag) as reader:
                reader.read_into(out[start:stop], 0)
        elif (digests := get_block_digests(str(location), version_tag)) is not None:
            hash_blocks(digests, out[start:stop], 0, size)


def try_read_tails(
    locations: Sequence[Location], out: Bytes, bounds: Ints
) -> list[tuple[int, str] | None]:
    """Read the end of file `i`, or all of it if that fits, into `out[bounds[i] : bounds[i + 1]]`.

    Return each file's size and version tag, or None for one that needs `open_reader`.
    """
    if not _can_use_kernels(locations):
        return [None] * len(locations)
    statuses = system_calls.read_tails([location.path for location in locations], out, bounds)
    return [status and _describe_version(*status) for status in statuses]


def read_versions(locations: Sequence[Location]) -> list[tuple[int, str]]:
    """Return each file's size and version tag, without reading its content."""
    if not _can_use_kernels(locations):
        return map_requests(_read_version, locations, locations[0]) if locations else []
    statuses = system_calls.read_statuses([location.path for location in locations])
    return [
        _describe_version(*status) if status else _read_version(location)
        for location, status in zip(locations, statuses, strict=True)
    ]


def check_unchanged(location: Location, version_tag: str) -> None:
    """Raise StorageError if the file no longer has `version_tag`."""
    check_all_unchanged([(location, version_tag)])


def check_all_unchanged(versions: Sequence[tuple[Location, str]]) -> None:
    """Raise StorageError unless the file at each location in `versions` still has its tag."""
    actual_versions = read_versions([location for location, _ in versions])
    for (location, expected_tag), (_, actual_tag) in zip(versions, actual_versions, strict=True):
        if actual_tag != expected_tag:
            _validate_same_version(location, expected_tag, actual_tag)


def _can_use_kernels(locations: Sequence[Location]) -> bool:
    has_enough_files = len(locations) >= _MIN_KERNEL_FILE_COUNT
    is_local = not any(location.store for location in locations)
    return has_enough_files and is_local and system_calls.is_supported()


def _read_version(location: Location) -> tuple[int, str]:
    with location.translate_io_errors("read"):
        if location.is_local:
            return _describe_status(os.stat(location.path))
        with closing(_ObjectReader(location)) as reader:
            return reader.size, reader.version_tag


def _validate_same_version(location: Location, expected_tag: str, actual_tag: str) -> None:
    # The workers of one job may see one file through mounts that number inodes differently.
    if expected_tag.partition(_INODE_PREFIX)[0] != actual_tag.partition(_INODE_PREFIX)[0]:
        raise StorageError(
            f"{location} changed during the job; run it again once the file is final"
        )


def _describe_status(status: os.stat_result) -> tuple[int, str]:
    return _describe_version(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _describe_version(size: int, modified_ns: int, changed_ns: int, inode: int) -> tuple[int, str]:
    """Return a local file's size and version tag."""
    # Two files that are written in one clock tick have equal times, but different inodes.
    return size, f"{size}-{modified_ns}-{changed_ns}{_INODE_PREFIX}{inode}"


class MemoryReader(Reader):
    """Reads from a buffer as if it were a file."""

    buffer_size = 0

    def __init__(self, data: pa.Buffer) -> None:
        self.location = Location("memory")
        self.size = len(data)
        self.version_tag = ""
        self._data = data

    def read_ranges(self, ranges: Ints, out: Bytes) -> None:
        copy_ranges(np.frombuffer(self._data, np.uint8), ranges, out)

    def _read_available(self, out: Bytes, offset: int) -> int:
        data = np.frombuffer(self._data, np.uint8)[offset : offset + len(out)]
        out[: len(data)] = data
        return len(data)

    def to_arrow_file(self) -> pa.NativeFile:
        return pa.BufferReader(self._data)

    def close(self) -> None:
        pass


class _DiskReader(Reader):
    buffer_size = 64 << 10

    def __init__(self, location: Location) -> None:
        self.location = location
        self._file = open(location.path, "rb", buffering=0)  # noqa: SIM115
        self.size, self.version_tag = _describe_status(os.fstat(self._file.fileno()))
        self._seek_lock = threading.Lock()

    def _read_available(self, out: Bytes, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out.data], offset)
        with self._seek_lock:
            self._file.seek(offset)
            return self._file.readinto(out.data)

    def to_arrow_file(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self.location.path))

    def close(self) -> None:
        self._file.close()


class _ObjectReader(Reader):
    """Reads from an object store, and fetches announced ranges on background threads."""

    buffer_size = 4 << 20

    @retry_when_throttled
    def __init__(self, location: Location) -> None:
        self.location = location
        self._file = open_object(location)
        self.size = self._file.size()
        metadata = {key.lower(): value for key, value in self._file.metadata().items()}
        version = metadata.get("etag") or location.filesystem.get_file_info(location.key).mtime_ns
        if isinstance(version, bytes):
            version = version.hex()
        self.version_tag = f"{self.size}-{version}"
        self._fetch_bytes = retry_when_throttled(self._file.read_at)
        self._pool = ThreadPoolExecutor(_MAX_PREFETCH_REQUESTS)
        self._request_ranges: list[tuple[int, int]] = []
        self._future_by_index: dict[int, Future[Bytes]] = {}

    def prefetch_ranges(self, starts: Ints, sizes: Ints) -> None:
        self._future_by_index = {}
        self._request_ranges = []
        for start, stop in _merge_nearby_ranges(starts, sizes):
            # The file's ends complete its first and last block, which then need no other request.
            if self.block_digests is not None and start <= _MAX_GAP_BYTES:
                start = 0
            if self.block_digests is not None and self.size - stop <= _MAX_GAP_BYTES:
                stop = self.size
            self._request_ranges += _divide_into_requests(start, stop)

    def _read_available(self, out: Bytes, offset: int) -> int:
        index = bisect_right(self._request_ranges, (offset, self.size + 1)) - 1
        is_announced = index >= 0 and offset < self._request_ranges[index][1]
        if is_announced:
            self._submit_requests(index)
            request_start, _ = self._request_ranges[index]
            response = self._future_by_index[index].result()
            self._hash_blocks(response, request_start)
            data = response[offset - request_start :][: len(out)]
        else:
            data = np.frombuffer(self._fetch_bytes(len(out), offset), np.uint8)
        out[: len(data)] = data
        return len(data)

    def _submit_requests(self, first_index: int) -> None:
        """Start the request `first_index` and the next few, and drop the responses far from it."""
        # The previous response stays, since a page that straddles two reads is read again.
        self._future_by_index = {
            index: future
            for index, future in self._future_by_index.items()
            if -1 <= index - first_index <= _MAX_PREFETCH_REQUESTS
        }
        next_ranges = self._request_ranges[first_index : first_index + _MAX_PREFETCH_REQUESTS]
        total_bytes = 0
        for index, (start, stop) in enumerate(next_ranges, first_index):
            size = stop - start
            total_bytes += size
            if total_bytes > _MAX_PREFETCH_BYTES:
                break
            if index not in self._future_by_index:
                self._future_by_index[index] = self._pool.submit(self._fetch_range, start, size)

    @retry_when_throttled
    def _fetch_range(self, start: int, size: int) -> Bytes:
        # malloc would retain a freed response in the heap of each thread that has received one.
        response = np.frombuffer(mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY), np.uint8)
        return response[: self._file.get_stream(start, size).readinto(response)]

    def to_arrow_file(self) -> pa.NativeFile:
        return self._file

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._future_by_index = {}


def _divide_into_requests(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Return ranges of equal size, within half of `_REQUEST_BYTES` if there are several."""
    request_count = max(round((stop - start) / _REQUEST_BYTES), 1)
    offsets = (start + (stop - start) * i // request_count for i in range(1, request_count))
    # A request ends at a block boundary, since a split block could not be hashed.
    return pairwise([start, *(offset - offset % BLOCK_BYTES for offset in offsets), stop])


def _merge_nearby_ranges(starts: Ints, sizes: Ints) -> list[list[int]]:
    """Return sorted `[start, stop]` ranges that cover the input, bridging small gaps."""
    merged_ranges: list[list[int]] = []
    for start, size in sorted(zip(starts.tolist(), sizes.tolist(), strict=True)):
        stop = start + size
        if merged_ranges and start <= merged_ranges[-1][1] + _MAX_GAP_BYTES:
            merged_ranges[-1][1] = max(merged_ranges[-1][1], stop)
        else:
            merged_ranges.append([start, stop])
    return merged_ranges
