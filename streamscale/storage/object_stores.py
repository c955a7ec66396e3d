"""Object stores through `pyarrow.fs`, with workarounds for each of its file systems."""

import ctypes
import errno
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from typing import Any

from streamscale.storage.interface import DirectoryFilter, Entry, EntryType, Store
from streamscale.storage.location import Location
from streamscale.tuning import MIB, get_tuning

_UPLOAD_PART_BYTES = 10 * MIB  # fixed by pyarrow
_COPY_BUFFER_BYTES = 32 * MIB
_MAX_SEPARATE_LISTINGS = 8  # for more subdirectories, one recursive listing is faster
_INITIAL_BACKOFF_SECONDS = 0.5
_RETRY_TIMEOUT_SECONDS = 30
_MAX_CLIENT_RETRY_SECONDS = 6
_THROTTLING_PATTERN = re.compile(r"Azure Error: \[\w*\] (429|503) ")
_ENTRY_TYPE_BY_ARROW_NAME = {
    "NotFound": EntryType.ABSENT,
    "File": EntryType.FILE,
    "Directory": EntryType.DIRECTORY,
}


def retry_when_throttled[**Parameters, Result](
    request: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap `request` to retry with exponential backoff while Azure responds with 429 or 503.

    Azure's is the only client whose retries pyarrow cannot configure.
    """

    @wraps(request)
    def send_with_retries(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        waited_seconds = 0.0
        while True:
            start_time = time.monotonic()
            try:
                return request(*args, **kwargs)
            except OSError as error:
                # A long upload may fail at its end, so count only the time of the client's retries.
                retry_seconds = min(time.monotonic() - start_time, _MAX_CLIENT_RETRY_SECONDS)
                waited_seconds += retry_seconds + backoff_seconds
                is_throttled = _THROTTLING_PATTERN.search(str(error))
                if waited_seconds > _RETRY_TIMEOUT_SECONDS or not is_throttled:
                    raise
            time.sleep(backoff_seconds * random.uniform(0.5, 1))
            backoff_seconds *= 2

    return send_with_retries


def create_object_store(location: Location) -> ObjectStore:
    store_class = _STORE_CLASS_BY_TYPE_NAME.get(location.filesystem.type_name, _HierarchicalStore)
    return store_class()


class ObjectStore(Store):
    """A store in which a directory is only a common prefix of keys."""

    has_atomic_writes = True
    _max_upload_bytes = math.inf

    @property
    def max_file_bytes(self) -> float:
        return get_tuning().max_upload_bytes or self._max_upload_bytes

    @retry_when_throttled
    def get_entry(self, location: Location) -> Entry:
        entry = _create_entry("", location.filesystem.get_file_info(location.key))
        # pyarrow misses a directory on GCS if its listing fails, and on Azure `a/` beside `a-b/`.
        if entry.entry_type is EntryType.ABSENT and self._has_children(location):
            return Entry("", EntryType.DIRECTORY)
        return entry

    def walk_directory(self, directory: Location, should_enter: DirectoryFilter) -> Iterator[Entry]:
        return self._walk_by_level(directory, "", should_enter)

    def _walk_by_level(
        self, root: Location, prefix: str, should_enter: DirectoryFilter
    ) -> Iterator[Entry]:
        """Walk `root / prefix` with one request per directory, while there are few of those.

        This way a glob does not list a whole bucket.
        """
        children = self._list_entries(root, prefix, recursive=False)
        yield from children
        subdirectories = {
            child.path
            for child in children
            if child.entry_type is EntryType.DIRECTORY and should_enter(child.path)
        }
        if len(subdirectories) > _MAX_SEPARATE_LISTINGS:
            yield from self._walk_recursive_listing(root, prefix, subdirectories, should_enter)
        else:
            for path in sorted(subdirectories):
                yield from self._walk_by_level(root, path, should_enter)

    def _walk_recursive_listing(
        self, root: Location, prefix: str, start_paths: set[str], should_enter: DirectoryFilter
    ) -> Iterator[Entry]:
        """Walk the directories `start_paths`, using one recursive listing of `root / prefix`."""
        listed_entries = self._list_entries(root, prefix, recursive=True)
        entries = set(listed_entries)
        for entry in listed_entries:  # a listing may omit the directories
            parent_path = entry.path.rpartition("/")[0]
            while parent_path:
                entries.add(Entry(parent_path, EntryType.DIRECTORY))
                parent_path = parent_path.rpartition("/")[0]
        entered_paths = set(start_paths)
        for entry in sorted(entries, key=attrgetter("path")):
            if entry.path.rpartition("/")[0] in entered_paths:
                yield entry
                if entry.entry_type is EntryType.DIRECTORY and should_enter(entry.path):
                    entered_paths.add(entry.path)

    def _has_children(self, directory: Location) -> bool:
        return any(self.walk_directory(directory, lambda _: False))

    @retry_when_throttled
    def _list_entries(self, root: Location, prefix: str, *, recursive: bool) -> list[Entry]:
        """Return the entries of `root / prefix` in sorted order, with paths relative to `root`."""
        from pyarrow.fs import FileSelector

        selector = FileSelector((root / prefix).key, allow_not_found=True, recursive=recursive)
        root_key = root.key
        entries = []
        for file_info in root.filesystem.get_file_info(selector):
            relative_path = file_info.path.removeprefix(root_key).strip("/")
            if relative_path != prefix:
                entries.append(_create_entry(relative_path, file_info))
        return sorted(entries, key=attrgetter("path"))

    @retry_when_throttled
    def read(self, file: Location, limit: int | None = None) -> bytes:
        with open_object(file) as stream:
            size = stream.size() if limit is None else min(stream.size(), limit)
            if size == 0:
                return b""
            return bytes(stream.read_at(size, 0))

    @retry_when_throttled
    def read_range(self, file: Location, start: int, size: int) -> bytes:
        with open_object(file) as stream:
            if start >= stream.size():
                return b""
            return bytes(stream.read_at(size, start))

    @retry_when_throttled
    def write(self, file: Location, *chunks: bytes | memoryview, durable: bool = True) -> None:
        stream = file.filesystem.open_output_stream(file.key, compression=None)
        try:
            for chunk in chunks:
                stream.write(chunk)
        finally:
            close_upload(stream)

    def make_directory(self, directory: Location) -> None:
        """Do nothing. pyarrow's `create_dir` would also create a bucket whose name is mistyped."""

    def move_file(self, file: Location, target: Location) -> None:
        retry_when_throttled(file.filesystem.copy_file)(file.key, target.key)
        self.remove_file(file)

    @retry_when_throttled
    def remove_file(self, file: Location) -> None:
        with suppress(FileNotFoundError):
            file.filesystem.delete_file(file.key)

    def remove_if_empty(self, directory: Location) -> None:
        """Do nothing, since pyarrow can remove a directory marker only recursively."""

    def remove_directory_markers(self, staging_directory: Location) -> None:
        """Remove a staging directory recursively. It must contain only the caller's lease."""
        assert staging_directory.name.endswith(".streamscale"), staging_directory
        with suppress(FileNotFoundError):
            staging_directory.filesystem.delete_dir(staging_directory.key)

    def copy_permissions(self, previous: Location, replacement: Location) -> None:
        """Do nothing, since the bucket's policy controls access."""

    def sync_locations(self, *locations: Location) -> None:
        """Do nothing, since an object is durable once it is visible."""


class _S3Store(ObjectStore):
    _max_upload_bytes = 10_000 * _UPLOAD_PART_BYTES

    def get_entry(self, location: Location) -> Entry:
        try:
            return _create_entry("", location.filesystem.get_file_info(location.key))
        except OSError as error:
            # A policy limited to `a/*` denies access to the key `a`, and to keys that are absent.
            if error.errno != errno.EACCES and "ACCESS_DENIED" not in str(error):
                raise
            if self._has_children(location):
                return Entry("", EntryType.DIRECTORY)
            siblings = self.walk_directory(location.parent, lambda _: False)
            if not location.name or location.name in (sibling.path for sibling in siblings):
                raise
            return Entry("", EntryType.ABSENT)

    def move_file(self, file: Location, target: Location) -> None:
        if self.get_size(file) <= get_tuning().s3_max_copy_bytes:
            file.filesystem.move(file.key, target.key)
        else:
            self._copy_through_client(file, target)
            self.remove_file(file)

    def _copy_through_client(self, file: Location, target: Location) -> None:
        """Download and upload an object that is too large for a server-side copy."""
        try:
            with (
                file.filesystem.open_input_stream(file.key, compression=None) as download,
                file.filesystem.open_output_stream(target.key, compression=None) as upload,
            ):
                while data := download.read(_COPY_BUFFER_BYTES):
                    upload.write(data)
                    upload.flush()
        except BaseException:
            self.remove_file(target)  # pyarrow completes even a truncated upload
            raise


class _GcsStore(ObjectStore):
    _max_upload_bytes = 5 << 40

    def walk_directory(self, directory: Location, should_enter: DirectoryFilter) -> Iterator[Entry]:
        """Always list recursively, since pyarrow's listing of one level omits the directories."""
        return self._walk_recursive_listing(directory, "", {""}, should_enter)

    def remove_directory_markers(self, staging_directory: Location) -> None:
        """Do nothing, since pyarrow creates no markers on GCS."""


class _AzureStore(ObjectStore):
    """Moves by copying, since pyarrow's `move` requires a hierarchical namespace."""

    has_atomic_writes = False  # pyarrow's upload first truncates the blob
    _max_upload_bytes = 50_000 * _UPLOAD_PART_BYTES

    def remove_directory_markers(self, staging_directory: Location) -> None:
        """Do nothing: pyarrow would send a batch, which fails under a shared access signature."""


class _HierarchicalStore(ObjectStore):
    """A remote file system with real directories: HDFS, and the file systems of fsspec."""

    has_atomic_writes = False

    def make_directory(self, directory: Location) -> None:
        directory.filesystem.create_dir(directory.key)

    def move_file(self, file: Location, target: Location) -> None:
        file.filesystem.move(file.key, target.key)


_STORE_CLASS_BY_TYPE_NAME = {"s3": _S3Store, "gcs": _GcsStore, "abfs": _AzureStore}


def open_object(file: Location) -> Any:
    """Return a `pyarrow.NativeFile` for random access to `file`."""
    stream = file.filesystem.open_input_file(file.key)
    if stream.closed:  # on GCS, the only sign that the request for its content has failed
        raise OSError(errno.EIO, "it changed, or could not be fetched, as it was opened")
    return stream


def close_upload(stream: Any) -> None:
    """Close a pyarrow output stream, which completes the upload."""
    try:
        stream.close()
    except OSError as error:
        if "Azure Error" in str(error):
            # pyarrow's destructor would close it again, and log its URL with the access token.
            # Leak a reference, so that it is not destroyed even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
        raise


def _create_entry(relative_path: str, file_info: Any) -> Entry:
    """Convert a `pyarrow.fs.FileInfo`."""
    entry_type = _ENTRY_TYPE_BY_ARROW_NAME.get(file_info.type.name, EntryType.OTHER)
    if entry_type is not EntryType.FILE:
        return Entry(relative_path, entry_type)
    modified_ns = file_info.mtime_ns or 0
    return Entry(relative_path, entry_type, file_info.size, modified_ns, modified_ns)
