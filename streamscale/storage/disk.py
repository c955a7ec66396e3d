"""The store for local and mounted file systems."""

import errno
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from streamscale.storage.interface import DirectoryFilter, Entry, EntryType, Store
from streamscale.storage.location import Location

_MAX_INDIVIDUAL_SYNCS = 16  # more than this take longer than one sync of the whole file system
_O_BINARY = getattr(os, "O_BINARY", 0)


class DiskStore(Store):
    has_atomic_writes = False

    @property
    def max_file_bytes(self) -> float:
        return math.inf

    def get_entry(self, location: Location) -> Entry:
        try:
            return _create_entry("", os.stat(location.path), os.path.islink(location.path))
        except FileNotFoundError, NotADirectoryError:
            return Entry("", EntryType.ABSENT)

    def walk_directory(self, directory: Location, should_enter: DirectoryFilter) -> Iterator[Entry]:
        # Each item has a path prefix, and the real paths from the root down to that directory.
        pending: list[tuple[str, list[str]]] = [("", [os.path.realpath(directory.path)])]
        while pending:
            prefix, real_ancestors = pending.pop()
            with os.scandir((directory / prefix).path) as listing:
                children = sorted(listing, key=lambda child: child.name)
            while children:
                child = children.pop()  # it retains its status, which takes 0.6 kB
                entry = _get_child_entry(prefix + child.name, child)
                yield entry
                if entry.entry_type is not EntryType.DIRECTORY or not should_enter(entry.path):
                    continue
                real_path = os.path.join(real_ancestors[-1], child.name)
                if entry.is_link:
                    real_path = os.path.realpath(real_path)
                if real_path not in real_ancestors:  # symbolic links may form a cycle
                    pending.append((f"{entry.path}/", [*real_ancestors, real_path]))

    def read(self, file: Location, limit: int | None = None) -> bytes:
        with open(file.path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            return stream.read(size if limit is None else min(size, limit))

    def read_range(self, file: Location, start: int, size: int) -> bytes:
        descriptor = os.open(file.path, os.O_RDONLY | _O_BINARY)
        try:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def write(self, file: Location, *chunks: bytes | memoryview, durable: bool = True) -> None:
        # `open` would make three more system calls, and each releases and reacquires the GIL.
        descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _O_BINARY, 0o666)
        try:
            for chunk in chunks:
                remaining = memoryview(chunk)
                while remaining:
                    written_bytes = os.write(descriptor, remaining)
                    remaining = remaining[written_bytes:]
            if durable:
                sync_file(descriptor)
        finally:
            os.close(descriptor)

    def make_directory(self, directory: Location) -> None:
        os.makedirs(directory.path, exist_ok=True)

    def move_file(self, file: Location, target: Location) -> None:
        os.replace(file.path, target.path)

    def remove_file(self, file: Location) -> None:
        with suppress(FileNotFoundError):
            os.unlink(file.path)

    def remove_if_empty(self, directory: Location) -> None:
        with suppress(OSError):
            os.rmdir(directory.path)

    def copy_permissions(self, previous: Location, replacement: Location) -> None:
        import shutil

        if self.get_entry_type(previous) is self.get_entry_type(replacement):
            with suppress(PermissionError):  # some mounts have no permissions to set
                shutil.copymode(previous.path, replacement.path)

    def sync_locations(self, *locations: Location) -> None:
        if sys.platform == "linux" and len(locations) > _MAX_INDIVIDUAL_SYNCS:
            _sync_path(locations[0].path, _sync_file_system)
            return
        for location in locations:
            # Only `sync_file` flushes the drive's cache, and once at the end is enough.
            _sync_path(location.path, sync_file if location is locations[-1] else os.fsync)


def sync_file(descriptor: int) -> None:
    """Make an open file's content durable, even against a power failure."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the bytes in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # network mounts
                raise


def _get_child_entry(relative_path: str, child: os.DirEntry[str]) -> Entry:
    """Return the entry for `child`, of type OTHER if it is a broken link or was just removed."""
    is_link = child.is_symlink()
    try:
        return _create_entry(relative_path, child.stat(), is_link)
    except OSError as error:
        if not is_link and not isinstance(error, FileNotFoundError):
            raise
        return Entry(relative_path, EntryType.OTHER, is_link=is_link)


def _create_entry(relative_path: str, status: os.stat_result, is_link: bool) -> Entry:
    if stat.S_ISREG(status.st_mode):
        entry_type = EntryType.FILE
    elif stat.S_ISDIR(status.st_mode):
        entry_type = EntryType.DIRECTORY
    else:
        entry_type = EntryType.OTHER
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns)  # Windows's ctime is the creation time
    return Entry(relative_path, entry_type, status.st_size, status.st_mtime_ns, changed_ns, is_link)


def _sync_path(path: str, sync_descriptor: Callable[[int], None]) -> None:
    """Open the file or directory at `path`, and pass its descriptor to `sync_descriptor`."""
    if sys.platform == "win32" and os.path.isdir(path):  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network mounts cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def _sync_file_system(descriptor: int) -> None:
    """Sync the whole file system that contains the open file. Only Linux has this call."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
